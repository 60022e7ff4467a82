//! Opens a session with a server: TCP, TLS if the URL says so, and a WebSocket.

use std::os::fd::{AsFd, OwnedFd};
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use futures_util::{FutureExt, StreamExt};
use marcot_api::{Code, Error, Result};
use rustix::net::RecvFlags;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::TcpStream;
use tokio_rustls::TlsConnector;
use tokio_rustls::rustls::{self, ClientConfig, RootCertStore};
use tokio_tungstenite::WebSocketStream;
use tokio_tungstenite::tungstenite::client::IntoClientRequest;
use tokio_tungstenite::tungstenite::http::{HeaderMap, HeaderValue, Uri};
use tokio_tungstenite::tungstenite::protocol::WebSocketConfig;
use tokio_tungstenite::tungstenite::{self};

use super::message::Down;

const PATIENCE: Duration = Duration::from_secs(30);

pub(crate) trait Stream: AsyncRead + AsyncWrite + Send + Sync + Unpin {}

impl<T: AsyncRead + AsyncWrite + Send + Sync + Unpin> Stream for T {}

pub(crate) struct Link {
    pub(super) socket: WebSocketStream<Box<dyn Stream>>,
    /// A tunnel has none.
    descriptor: Option<OwnedFd>,
}

impl Link {
    /// Whether nothing has come since its last call, not even its end. The runtime may not have looked.
    pub(super) fn is_quiet(&mut self) -> bool {
        let Some(descriptor) = &self.descriptor else { return self.socket.next().now_or_never().is_none() };
        let peeked = rustix::net::recv(descriptor, &mut [0], RecvFlags::PEEK | RecvFlags::DONTWAIT);
        matches!(peeked, Err(rustix::io::Errno::AGAIN))
    }
}

pub(crate) struct Address {
    /// For messages.
    pub url: String,
    /// Of the handshake.
    pub headers: HeaderMap,
    session: Uri,
    tls: bool,
}

impl Address {
    pub fn new(url: &str, token: &str) -> Result<Address> {
        let url = url.trim().trim_end_matches('/');
        let wrong = || {
            Error::invalid("the server's URL is not http://HOST[:PORT] or https://HOST[:PORT]")
                .hint("`marcot serve --listen` prints it; the token goes in MARCOT_TOKEN")
        };
        let rest = url.strip_prefix("http").filter(|_| !url.contains(['@', '?', '#'])).ok_or_else(wrong)?;
        let session: Uri = format!("ws{rest}/v1/session").parse().map_err(|_| wrong())?;
        let tls = match (session.scheme_str(), session.host()) {
            (Some("ws"), Some(_)) => false,
            (Some("wss"), Some(_)) => true,
            _ => return Err(wrong()),
        };
        if token.trim().is_empty() {
            return Err(Error::new(Code::Unauthorized, format!("there is no token for {url}"))
                .hint("set MARCOT_TOKEN to the one that the server has, or keeps in $MARCOT_HOME/token"));
        }
        let mut authorization = HeaderValue::try_from(format!("Bearer {}", token.trim()))
            .map_err(|_| Error::invalid("the token has a control character"))?;
        authorization.set_sensitive(true);
        let mut headers = HeaderMap::new();
        headers.insert("authorization", authorization);
        Ok(Address { url: url.into(), headers, session, tls })
    }

    /// A `tunnel` stands in for the connection to the URL.
    pub async fn dial(&self, tunnel: Option<Box<dyn Stream>>) -> Result<Link> {
        let dial = async {
            let (stream, descriptor) = match tunnel {
                Some(stream) => (stream, None),
                None => self.connect().await.map(|(stream, descriptor)| (stream, Some(descriptor)))?,
            };
            Ok(Link { socket: self.greet(stream).await?, descriptor })
        };
        let dialled = tokio::time::timeout(PATIENCE, dial).await;
        dialled.unwrap_or_else(|_| Err(self.unreachable("it does not answer")))
    }

    fn unreachable(&self, cause: impl std::fmt::Display) -> Error {
        Error::new(Code::Network, format!("cannot reach {}: {cause}", self.url))
            .hint("check --host or MARCOT_HOST, and that `marcot serve --listen` runs there")
    }

    async fn connect(&self) -> Result<(Box<dyn Stream>, OwnedFd)> {
        static CONNECTOR: OnceLock<TlsConnector> = OnceLock::new();
        let host = self.session.host().unwrap_or_default().trim_matches(['[', ']']);
        let port = self.session.port_u16().unwrap_or(if self.tls { 443 } else { 80 });
        let tcp = TcpStream::connect((host, port)).await.map_err(|error| self.unreachable(error))?;
        tcp.set_nodelay(true)?;
        let descriptor = tcp.as_fd().try_clone_to_owned()?;
        if !self.tls {
            return Ok((Box::new(tcp), descriptor));
        }
        let name = host.to_owned().try_into().map_err(|error| self.unreachable(error))?;
        let secured = CONNECTOR.get_or_init(connector).connect(name, tcp).await.map_err(|error| {
            self.unreachable(error).hint("for a private authority, name its file in SSL_CERT_FILE")
        })?;
        Ok((Box::new(secured), descriptor))
    }

    async fn greet(&self, stream: Box<dyn Stream>) -> Result<WebSocketStream<Box<dyn Stream>>> {
        let mut request = (&self.session).into_client_request().map_err(Error::internal)?;
        request.headers_mut().extend(self.headers.clone());
        let config = WebSocketConfig::default().max_message_size(Some(1 << 30)).max_frame_size(Some(1 << 30));
        match tokio_tungstenite::client_async_with_config(request, stream, Some(config)).await {
            Ok((socket, _)) => Ok(socket),
            Err(tungstenite::Error::Http(response)) => {
                let said = response.body().as_ref().and_then(|it| serde_json::from_slice::<Down>(it).ok());
                Err(said.and_then(|it| it.error).unwrap_or_else(|| match response.status().as_u16() {
                    401 => Error::new(Code::Unauthorized, format!("{} refused the token", self.url)),
                    _ => self.unreachable(format_args!("it answered {}", response.status())),
                }))
            }
            Err(error) => Err(self.unreachable(error)),
        }
    }
}

fn connector() -> TlsConnector {
    let mut roots = RootCertStore::empty();
    roots.add_parsable_certificates(rustls_native_certs::load_native_certs().certs);
    let config = ClientConfig::builder_with_provider(rustls::crypto::aws_lc_rs::default_provider().into())
        .with_safe_default_protocol_versions()
        .expect("the provider has them")
        .with_root_certificates(roots);
    Arc::new(config.with_no_client_auth()).into()
}
