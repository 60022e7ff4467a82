//! Carries a guest's TLS connections to a secret's hosts.
//!
//! Each has one connection to the server, which speaks the same version of HTTP and ends with it.

use std::io;
use std::pin::pin;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};

use async_trait::async_trait;
use futures_util::FutureExt;
use futures_util::future::BoxFuture;
use http::header::{CONTENT_TYPE, UPGRADE};
use http::{HeaderValue, Method, Request, Response, StatusCode};
use hyper::body::Incoming;
use hyper::client::conn::{http1, http2};
use hyper::upgrade::OnUpgrade;
use hyper_util::rt::{TokioExecutor, TokioIo};
use marcot_api::EgressVerdict;
use marcot_gateway::{Duplex, Intercepted, Interceptor};
use rustls::pki_types::ServerName;
use rustls::sign::SingleCertAndKey;
use tokio_rustls::{LazyConfigAcceptor, TlsConnector};

use crate::keyring::goes_to;
use crate::reply::{self, Body};
use crate::{Authority, Keyring, Trust, headers, locked, trust, websocket};

const H2: &[u8] = b"h2";
const HTTP1: &[u8] = b"http/1.1";
/// What a server may send on one connection before the guest has read it.
const WINDOW: u32 = 2 << 20;

type Log = Box<dyn Fn(EgressVerdict, String) + Send + Sync>;

pub struct Proxy {
    keyring: Arc<Keyring>,
    trust: Mutex<Arc<Trust>>,
    authority: Mutex<Option<Authority>>,
}

impl Proxy {
    pub fn new(keyring: Arc<Keyring>) -> Arc<Proxy> {
        Arc::new(Proxy { keyring, trust: Mutex::default(), authority: Mutex::default() })
    }

    pub fn set_trust(&self, trust: Trust) {
        *locked(&self.trust) = trust.into();
    }

    pub fn set_authority(&self, authority: Authority) {
        *locked(&self.authority) = Some(authority);
    }

    /// `guest` starts with a TLS hello that names `host`.
    pub(crate) async fn carry(
        &self,
        (host, port): (String, u16),
        guest: Box<dyn Duplex>,
        server: Box<dyn Duplex>,
        log: Log,
    ) -> io::Result<()> {
        let carried = async {
            let hello = LazyConfigAcceptor::new(Default::default(), guest).await?;
            let offered = hello.client_hello().alpn().into_iter().flatten();
            let offered: Vec<_> = offered.filter(|it| [H2, HTTP1].contains(it)).map(<[u8]>::to_vec).collect();
            // Why the server cannot be used is told in HTTP, since a TLS alert would say nothing.
            let (server, driver) =
                (self.connect(&host, offered.clone(), server).await).unwrap_or_else(|error| {
                    (Server::Unusable(error.to_string()), std::future::pending().boxed())
                });
            let leaf = locked(&self.authority).as_mut().map(|authority| authority.leaf(&host));
            let leaf =
                leaf.ok_or_else(|| io::Error::other("the guest has not been given an authority"))??;
            let mut config = rustls::ServerConfig::builder_with_provider(trust::provider())
                .with_safe_default_protocol_versions()
                .map_err(io::Error::other)?
                .with_no_client_auth()
                .with_cert_resolver(Arc::new(SingleCertAndKey::from(leaf)));
            config.send_tls13_tickets = 0;
            config.alpn_protocols = match server {
                Server::Http1(_) => offered.into_iter().filter(|it| it == HTTP1).collect(),
                Server::Http2(_) => vec![H2.into()],
                Server::Unusable(_) => offered,
            };
            let guest = hello.into_stream(config.into()).await.map_err(|error| {
                io::Error::other(format!("the client may not trust the sandbox's authority: {error}"))
            })?;
            let (keyring, host) = (self.keyring.clone(), host.clone());
            let (is_upgrading, upgraded) = Default::default();
            Arc::new(Session { keyring, host, port, server, log, is_upgrading, upgraded })
                .run(guest, driver)
                .await
        };
        tokio::select! {
            biased;
            () = self.keyring.revoked(&host, port) => Ok(()),
            outcome = carried => outcome,
        }
    }

    /// Also returns what drives the connection, and ends with it.
    async fn connect(
        &self,
        host: &str,
        protocols: Vec<Vec<u8>>,
        stream: Box<dyn Duplex>,
    ) -> io::Result<(Server, BoxFuture<'static, ()>)> {
        let trust = locked(&self.trust).clone();
        let mut config =
            tokio::task::spawn_blocking(move || trust.config()).await?.map_err(io::Error::other)?;
        config.alpn_protocols = protocols;
        let name = ServerName::try_from(host.to_owned()).map_err(io::Error::other)?;
        let stream =
            TlsConnector::from(Arc::new(config)).connect(name, stream).await.map_err(|error| match error
                .get_ref()
                .and_then(|cause| cause.downcast_ref())
            {
                Some(rustls::Error::InvalidCertificate(_)) => io::Error::other(format!(
                    "{error}; if a private authority vouches for it, use --upstream-ca FILE"
                )),
                _ => error,
            })?;
        if stream.get_ref().1.alpn_protocol() == Some(H2) {
            let mut builder = http2::Builder::new(TokioExecutor::new());
            builder.initial_connection_window_size(WINDOW).initial_stream_window_size(WINDOW / 2);
            builder.max_header_list_size(256 << 10);
            let (sender, connection) =
                builder.handshake(TokioIo::new(stream)).await.map_err(io::Error::other)?;
            return Ok((Server::Http2(sender), connection.map(drop).boxed()));
        }
        let mut builder = http1::Builder::new();
        let handshake = builder.preserve_header_case(true).handshake(TokioIo::new(stream));
        let (sender, connection) = handshake.await.map_err(io::Error::other)?;
        Ok((Server::Http1(sender.into()), connection.with_upgrades().map(drop).boxed()))
    }
}

#[async_trait]
impl Interceptor for Proxy {
    fn wants(&self, name: &str, port: u16, tls: bool) -> bool {
        tls && self.keyring.has(|secret| goes_to(secret, name, port))
    }

    async fn serve(&self, connection: Intercepted) -> io::Result<()> {
        let Intercepted { name, port, guest, upstream, log, .. } = connection;
        self.carry(
            (name, port),
            guest,
            upstream,
            Box::new(move |verdict, detail| log.record(verdict, detail)),
        )
        .await
    }
}

enum Server {
    Http1(tokio::sync::Mutex<http1::SendRequest<Incoming>>),
    Http2(http2::SendRequest<Incoming>),
    Unusable(String),
}

/// One connection of the guest's, once TLS is up.
struct Session {
    keyring: Arc<Keyring>,
    host: String,
    port: u16,
    server: Server,
    log: Log,
    /// The last request asked for a WebSocket.
    is_upgrading: AtomicBool,
    /// The guest's side and the server's.
    upgraded: Mutex<Option<(OnUpgrade, OnUpgrade)>>,
}

impl Session {
    async fn run(
        self: Arc<Self>,
        guest: impl Duplex + 'static,
        driver: BoxFuture<'static, ()>,
    ) -> io::Result<()> {
        let mut builder = hyper_util::server::conn::auto::Builder::new(TokioExecutor::new());
        builder.http1().preserve_header_case(true).auto_date_header(false);
        builder.http2().auto_date_header(false).max_header_list_size(256 << 10).max_send_buf_size(128 << 10);
        let this = self.clone();
        let service = hyper::service::service_fn(move |request| this.clone().answer(request));
        let mut connection = pin!(builder.serve_connection_with_upgrades(TokioIo::new(guest), service));
        let mut driver = driver.fuse();
        // A guest that hangs up rudely is no failure, and the failures of requests have been recorded.
        let _ = tokio::select! {
            outcome = &mut connection => outcome,
            () = &mut driver => {
                if !self.is_upgrading.load(Ordering::Relaxed) {
                    connection.as_mut().graceful_shutdown();
                }
                connection.await
            }
        };
        let Some((guest, server)) = locked(&self.upgraded).take() else { return Ok(()) };
        let (guest, server) = tokio::try_join!(guest, server).map_err(io::Error::other)?;
        match websocket::relay(TokioIo::new(guest), TokioIo::new(server), self.keyring.patterns()).await {
            Err(error) if error.kind() == io::ErrorKind::Other => Err(error),
            _ => Ok(()),
        }
    }

    /// An error breaks the connection or the stream, as the server's did, so that clients retry as usual.
    async fn answer(self: Arc<Self>, mut request: Request<Incoming>) -> io::Result<Response<Body>> {
        // The query is left out, since it may hold another's credentials.
        let line = format!("{:.20} {:.200}", request.method().as_str(), request.uri().path());
        let refuse = |verdict, status: StatusCode, why: &str| {
            (self.log)(verdict, format!("{line} {}: {why}", status.as_u16()));
            let mut reply = Response::new(reply::whole(format!("marcot: {}: {why}\n", self.host)));
            *reply.status_mut() = status;
            reply.headers_mut().insert(CONTENT_TYPE, HeaderValue::from_static("text/plain"));
            Ok(reply)
        };
        let guest_side = hyper::upgrade::on(&mut request);
        let (mut head, body) = request.into_parts();
        if head.method == Method::CONNECT {
            return refuse(
                EgressVerdict::Denied,
                StatusCode::METHOD_NOT_ALLOWED,
                "a secret's host is no proxy",
            );
        }
        if !headers::is_for(&head, &self.host) {
            let why = "the request names another host than the connection";
            return refuse(EgressVerdict::Denied, StatusCode::MISDIRECTED_REQUEST, why);
        }
        let is_ours = |secret: &_| goes_to(secret, &self.host, self.port);
        self.keyring.renew(is_ours).await;
        headers::ask_for_the_readable(&mut head.headers);
        let is_upgrading = head.headers.contains_key(UPGRADE);
        self.is_upgrading.store(is_upgrading, Ordering::Relaxed);
        let (secrets, mut patterns) = (self.keyring.pick(|it| is_ours(&it.secret)), self.keyring.patterns());
        let used = headers::fill(&mut head.headers, &secrets, &mut patterns);

        let request = Request::from_parts(head, body);
        let sent = match &self.server {
            Server::Unusable(why) => return refuse(EgressVerdict::Failed, StatusCode::BAD_GATEWAY, why),
            Server::Http2(sender) => sender.clone().send_request(request).await,
            Server::Http1(sender) => {
                let mut sender = sender.lock().await;
                async { sender.ready().await.map(|()| sender.send_request(request))?.await }.await
            }
        };
        let with = if used.is_empty() { String::new() } else { format!(", with {}", used.join(" and ")) };
        let mut reply = sent.map_err(|error| {
            (self.log)(EgressVerdict::Failed, format!("{line}{with}: {error}"));
            io::Error::other(error)
        })?;
        let status = reply.status();
        (self.log)(EgressVerdict::Allowed, format!("{line} {}{with}", status.as_u16()));
        if status == StatusCode::UNAUTHORIZED {
            self.keyring.doubt(&used);
        }
        if status == StatusCode::SWITCHING_PROTOCOLS {
            if !is_upgrading || headers::items(reply.headers(), UPGRADE) != ["websocket"] {
                return Err(io::Error::other("the server switched to a protocol that nobody asked for"));
            }
            *locked(&self.upgraded) = Some((guest_side, hyper::upgrade::on(&mut reply)));
        }
        match reply::pass_on(reply, patterns).await {
            Err(error) => refuse(EgressVerdict::Failed, StatusCode::BAD_GATEWAY, &error.to_string()),
            passed => passed,
        }
    }
}
