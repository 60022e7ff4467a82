//! Lets somebody else carry the connections to certain names.

use std::io;
use std::sync::Arc;

use async_trait::async_trait;
use marcot_api::EgressVerdict;
use tokio::io::{AsyncRead, AsyncWrite};

use crate::flow::Flow;

pub trait Duplex: AsyncRead + AsyncWrite + Send + Unpin {}

impl<T: AsyncRead + AsyncWrite + Send + Unpin> Duplex for T {}

#[async_trait]
pub trait Interceptor: Send + Sync {
    /// Whether it takes a connection that the policy has allowed. `name` is in lower case, from SNI if `tls`,
    /// and else from the `Host` of the first request. Plain HTTP is offered only if the address came from the
    /// sandbox's lookup of that name; for TLS it is the upstream's certificate that must prove the name.
    ///
    /// After a change of configuration it is asked again, and connections that it no longer takes are cut.
    fn wants(&self, name: &str, port: u16, tls: bool) -> bool;

    /// Carries it. The gateway reads no more of it, so requests for another name must be refused here. An
    /// error becomes the verdict `failed` of the connection's record, with its text as the detail.
    async fn serve(&self, connection: Intercepted) -> io::Result<()>;
}

/// The connection counts as open for as long as `upstream` or `log` lives. Both streams fail once it is cut.
pub struct Intercepted {
    pub name: String,
    pub port: u16,
    pub tls: bool,
    /// From its first byte on. What was written is still delivered after it is dropped.
    pub guest: Box<dyn Duplex>,
    /// Connected, through the proxy if there is one, and unused.
    pub upstream: Box<dyn Duplex>,
    pub log: RequestLog,
}

/// Adds the requests of one connection to the audit.
#[derive(Clone)]
pub struct RequestLog(pub(crate) Arc<Flow>);

impl RequestLog {
    /// `detail` is such as `GET /path 200`. The bytes are counted in the connection's own record.
    pub fn record(&self, verdict: EgressVerdict, detail: String) {
        self.0.record_request(verdict, detail);
    }
}
