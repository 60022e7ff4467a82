//! Accepts connections, with or without TLS, for HTTP/1.1 and HTTP/2.

use std::convert::Infallible;
use std::os::fd::{AsFd, BorrowedFd};
use std::path::Path;
use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use axum::body::Body;
use axum::http::header::CONNECTION;
use axum::http::{HeaderValue, StatusCode, Version};
use hyper_util::rt::{TokioExecutor, TokioIo, TokioTimer};
use hyper_util::server::conn::auto;
use marcot::{Error, Result};
use marcot_engine::Fd;
use rustix::net::sockopt;
use rustix::process::{Resource, Rlimit};
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::{Notify, Semaphore};
use tokio_rustls::TlsAcceptor;
use tokio_util::either::Either;
use tokio_util::io::InspectReader;

use super::Site;
use crate::Config;
use crate::door::{Door, Ticket};

/// How long a new connection may take to bring its first request.
const FIRST_REQUEST: Duration = Duration::from_secs(20);
/// How long one may be idle afterwards. It is longer than clients and proxies tend to keep theirs.
const IDLE: Duration = Duration::from_secs(120);

pub struct Listener {
    tcp: TcpListener,
    tls: Option<TlsAcceptor>,
}

impl AsFd for Listener {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.tcp.as_fd()
    }
}

fn acceptor(chain: &Path, key: &Path) -> Result<TlsAcceptor> {
    let lacks = |path: &Path, what| Error::invalid(format!("{} holds no {what} in PEM form", path.display()));
    let certificates = CertificateDer::pem_slice_iter(&fs_err::read(chain)?).collect::<Result<Vec<_>, _>>();
    let certificates =
        certificates.ok().filter(|it| !it.is_empty()).ok_or_else(|| lacks(chain, "certificate"))?;
    let private =
        PrivateKeyDer::from_pem_slice(&fs_err::read(key)?).map_err(|_| lacks(key, "private key"))?;
    let mut config =
        rustls::ServerConfig::builder_with_provider(rustls::crypto::aws_lc_rs::default_provider().into())
            .with_safe_default_protocol_versions()
            .and_then(|builder| builder.with_no_client_auth().with_single_cert(certificates, private))
            .map_err(|error| {
                Error::invalid(format!("cannot use {} with {}: {error}", chain.display(), key.display()))
            })?;
    config.alpn_protocols = vec![b"h2".into(), b"http/1.1".into()];
    Ok(Arc::new(config).into())
}

impl Listener {
    /// A port alone, with or without a colon, is on loopback.
    pub async fn bind(address: &str, config: &Config, inherited: Option<Fd>) -> Result<Listener> {
        let tls = config.tls.as_ref().map(|(chain, key)| acceptor(chain, key)).transpose()?;
        if let Some(socket) = inherited {
            return Ok(Listener { tcp: TcpListener::from_std(socket.take())?, tls });
        }
        let port = address.trim_start_matches(':').parse::<u16>();
        let address = port.map_or_else(|_| address.into(), |port| format!("127.0.0.1:{port}"));
        let tcp = TcpListener::bind(&address).await.map_err(|error| {
            let error = Error::from(error).context(format_args!("cannot listen on {address}"));
            error.hint("give a free [ADDRESS:]PORT; port 0 picks one")
        })?;
        Ok(Listener { tcp, tls })
    }

    pub fn url(&self) -> Result<String> {
        Ok(format!("http{}://{}", if self.tls.is_some() { "s" } else { "" }, self.tcp.local_addr()?))
    }

    pub fn is_exposed(&self) -> Result<bool> {
        Ok(self.tls.is_none() && !self.tcp.local_addr()?.ip().is_loopback())
    }

    pub async fn run(self, site: Site, door: Door) {
        let (site, places) = (Arc::new(site), Arc::new(Semaphore::new(descriptors() / 2)));
        loop {
            // A crowd of connections waits outside, and leaves descriptors for the calls of those inside.
            let place = places.clone().acquire_owned().await;
            let (Ok((tcp, _)), ticket) = door.admit(|| self.tcp.accept()).await else {
                tokio::time::sleep(Duration::from_millis(100)).await;
                continue;
            };
            let (site, tls, door) = (site.clone(), self.tls.clone(), door.clone());
            tokio::spawn(async move {
                let asked = Arc::new(Notify::new());
                let _place = place;
                tokio::select! {
                    _ = converse((tcp, ticket), tls, site, door, asked.clone()) => {}
                    Err(_) = tokio::time::timeout(FIRST_REQUEST, asked.notified()) => {}
                }
            });
        }
    }
}

/// Raises the limit on open files as far as it goes, within reason.
fn descriptors() -> usize {
    const ENOUGH: u64 = 65536;
    let old = rustix::process::getrlimit(Resource::Nofile);
    let wanted = old.maximum.unwrap_or(ENOUGH).min(ENOUGH);
    if old.current.is_some_and(|current| current < wanted) {
        let _ = rustix::process::setrlimit(Resource::Nofile, Rlimit { current: Some(wanted), ..old });
    }
    wanted.try_into().unwrap_or(1024)
}

async fn converse(
    (tcp, ticket): (TcpStream, Ticket),
    tls: Option<TlsAcceptor>,
    site: Arc<Site>,
    door: Door,
    asked: Arc<Notify>,
) -> Option<()> {
    tcp.set_nodelay(true).ok()?;
    // A caller whose host has vanished must not hold its call for ever.
    sockopt::set_socket_keepalive(&tcp, true).and_then(|()| sockopt::set_tcp_keepidle(&tcp, IDLE)).ok()?;
    // The ticket stays with the stream, which an upgrade takes away from here.
    let tcp = InspectReader::new(tcp, move |_| _ = &ticket);
    let stream = match tls {
        Some(tls) => Either::Right(Box::new(tls.accept(tcp).await.ok()?)),
        None => Either::Left(tcp),
    };
    let is_multiplexed = Notify::new();
    let service = hyper::service::service_fn(|request: hyper::Request<hyper::body::Incoming>| {
        asked.notify_one();
        let (site, door, is_http2) = (site.clone(), door.clone(), request.version() == Version::HTTP_2);
        if is_http2 {
            is_multiplexed.notify_one();
        }
        async move {
            let mut response = site.answer(request.map(Body::new)).await;
            // Closing an idle connection would race with its next request, so it is closed behind an answer.
            if door.is_shut() && !is_http2 && response.status() != StatusCode::SWITCHING_PROTOCOLS {
                response.headers_mut().insert(CONNECTION, HeaderValue::from_static("close"));
            }
            Ok::<_, Infallible>(response)
        }
    });
    let mut builder = auto::Builder::new(TokioExecutor::new());
    builder.http1().timer(TokioTimer::new()).header_read_timeout(IDLE);
    builder.http2().timer(TokioTimer::new()).keep_alive_interval(IDLE);
    let mut connection = pin!(builder.serve_connection_with_upgrades(TokioIo::new(stream), service));
    tokio::select! {
        ended = &mut connection => return ended.ok(),
        _ = async { tokio::join!(is_multiplexed.notified(), door.until_shut(true)) } => {}
    }
    connection.as_mut().graceful_shutdown();
    connection.await.ok()
}
