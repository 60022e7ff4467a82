use std::io::{self, Write};
use std::sync::{Arc, Mutex};

use base64::prelude::{BASE64_STANDARD, Engine};
use bytes::Bytes;
use futures_util::{SinkExt, StreamExt, stream};
use http::{HeaderMap, Request, Response};
use http_body_util::{BodyExt, StreamBody};
use hyper::body::{Frame, Incoming};
use hyper::client::conn::{http1, http2};
use hyper_util::rt::{TokioExecutor, TokioIo};
use marcot_api::{Secret, SecretValues};
use rustls::pki_types::CertificateDer;
use rustls::pki_types::pem::PemObject;
use tokio::io::DuplexStream;
use tokio::sync::Semaphore;
use tokio_rustls::{TlsAcceptor, TlsConnector, client};
use tokio_tungstenite::WebSocketStream;
use tokio_tungstenite::tungstenite::{self, Message, protocol};

use super::run;
use crate::reply::{Body, whole};
use crate::{Keyring, Proxy, Seed, Trust, placeholder, resolve, trust};

const VALUE: &str = "sk-live/4f+9a=Zq81-hunter2";
const HOST: &str = "api.test";
const BOTH: [&str; 2] = ["http/1.1", "h2"];

/// A proxy with the secrets `K` for [`HOST`] and `OTHER` for another, and the server behind it.
struct Rig {
    keyring: Arc<Keyring>,
    proxy: Arc<Proxy>,
    /// What the guest trusts.
    authority: String,
    acceptor: TlsAcceptor,
    server: Arc<Server>,
    log: Arc<Mutex<Vec<String>>>,
}

struct Server {
    seen: Mutex<Vec<HeaderMap>>,
    /// Each permit lets a stream send one more piece.
    pace: Semaphore,
}

fn gzip(bytes: &[u8]) -> Vec<u8> {
    let mut encoder = flate2::write::GzEncoder::new(Vec::new(), Default::default());
    encoder.write_all(bytes).unwrap();
    encoder.finish().unwrap()
}

impl Server {
    async fn answer(self: Arc<Self>, mut request: Request<Incoming>) -> http::Result<Response<Body>> {
        self.seen.lock().unwrap().push(request.headers().clone());
        let auth = request.headers().get("authorization").map_or("", |it| it.to_str().unwrap()).to_owned();
        let reply = Response::builder().header("x-echo", &auth);
        let pieces = |pieces: Vec<Frame<Bytes>>| StreamBody::new(stream::iter(pieces).map(Ok)).boxed_unsync();
        match request.uri().path() {
            "/body" => reply.body(whole(request.into_body().collect().await.unwrap().to_bytes())),
            "/big" => reply.body(whole([&".".repeat(1 << 20), &*auth].concat())),
            "/gzip" => {
                let packed = [gzip(".".repeat(1 << 20).as_bytes()), gzip(auth.as_bytes())].concat();
                let bytes = packed.chunks(7).map(|piece| Frame::data(piece.to_vec().into())).collect();
                reply.header("content-encoding", "gzip").body(pieces(bytes))
            }
            "/cut" => {
                reply.header("content-encoding", "gzip").body(whole(gzip(auth.as_bytes())[..20].to_vec()))
            }
            "/brotli" => reply.header("content-encoding", "br").body(whole(auth)),
            "/trailers" => {
                let trailers = HeaderMap::from_iter([("x-late".parse().unwrap(), auth.parse().unwrap())]);
                reply
                    .header("trailer", "x-late")
                    .body(pieces(vec![Frame::data("a".into()), Frame::trailers(trailers)]))
            }
            "/stream" => {
                let texts = ["one s".into(), format!("\n{}", &auth[..12]), format!("{}\n", &auth[12..])];
                let paced = stream::iter(texts).then(move |text| {
                    let this = self.clone();
                    async move {
                        this.pace.acquire().await.unwrap().forget();
                        Ok(Frame::data(text.into()))
                    }
                });
                reply.body(StreamBody::new(paced).boxed_unsync())
            }
            "/socket" => {
                let accept = tungstenite::handshake::derive_accept_key(
                    request.headers()["sec-websocket-key"].as_bytes(),
                );
                let upgrade = hyper::upgrade::on(&mut request);
                tokio::spawn(async move {
                    let stream = TokioIo::new(upgrade.await.unwrap());
                    let mut socket =
                        WebSocketStream::from_raw_socket(stream, protocol::Role::Server, None).await;
                    while let Some(Ok(Message::Text(text))) = socket.next().await {
                        socket.send(Message::Ping(auth.clone().into())).await.unwrap();
                        socket.send(format!("{text}{auth}").into()).await.unwrap();
                        let _pong = socket.next().await;
                    }
                });
                let reply = reply.status(101).header("connection", "upgrade").header("upgrade", "websocket");
                reply.header("sec-websocket-accept", accept).body(whole(""))
            }
            _ => reply.body(whole(auth)),
        }
    }
}

enum Client {
    Http1(http1::SendRequest<Body>),
    Http2(http2::SendRequest<Body>),
}

impl Client {
    /// With `K` as its `Authorization`, unless `headers` say otherwise.
    async fn send(
        &mut self,
        path: &str,
        headers: &[(&str, &str)],
        body: &str,
    ) -> hyper::Result<Response<Incoming>> {
        let request = match self {
            Client::Http1(_) => Request::post(path).header("host", HOST),
            Client::Http2(_) => Request::post(format!("https://{HOST}{path}")),
        };
        let mut request =
            request.header("authorization", placeholder("K")).body(whole(body.to_owned())).unwrap();
        for (name, value) in headers {
            request.headers_mut().insert(name.parse::<http::HeaderName>().unwrap(), value.parse().unwrap());
        }
        match self {
            Client::Http1(sender) => sender.ready().await.map(|()| sender.send_request(request))?.await,
            Client::Http2(sender) => sender.send_request(request).await,
        }
    }

    async fn get(&mut self, path: &str, headers: &[(&str, &str)]) -> Response<String> {
        let (head, body) = self.send(path, headers, "").await.unwrap().into_parts();
        Response::from_parts(
            head,
            String::from_utf8(body.collect().await.unwrap().to_bytes().into()).unwrap(),
        )
    }
}

impl Rig {
    /// The server's certificate is for `name`, and says that it is a CA, as OpenSSL makes them.
    async fn new(name: &str, is_trusted: bool) -> Rig {
        let (dir, key) = (tempfile::tempdir().unwrap(), rcgen::KeyPair::generate().unwrap());
        let mut params = rcgen::CertificateParams::new([name.into()]).unwrap();
        params.is_ca = rcgen::IsCa::Ca(rcgen::BasicConstraints::Unconstrained);
        let certificate = params.self_signed(&key).unwrap();
        fs_err::write(dir.path().join("ca"), certificate.pem()).unwrap();
        let config = rustls::ServerConfig::builder_with_provider(trust::provider());
        let config = config.with_safe_default_protocol_versions().unwrap().with_no_client_auth();
        let mut config = config.with_single_cert(vec![certificate.into()], key.into()).unwrap();
        config.alpn_protocols = BOTH.map(Into::into).into();

        let secrets =
            ["K=given@api.test", "OTHER=given@other.test"].map(|text| Secret::variable(text).unwrap());
        let values = SecretValues::from([("K".into(), VALUE.into()), ("OTHER".into(), "other-value".into())]);
        let keyring = Keyring::new(drop);
        keyring.change(&secrets, resolve(secrets.to_vec(), &values, &[]).await.unwrap());
        let proxy = Proxy::new(keyring.clone());
        proxy.set_trust(Trust::load(&Vec::from_iter(is_trusted.then(|| dir.path().join("ca")))).unwrap());
        // The guest has the certificate of an earlier run.
        let seed = || Seed::open(&dir.path().join("seed")).unwrap();
        let earlier = seed().authority("id").unwrap();
        proxy.set_authority(seed().recall(earlier.label()).unwrap());
        assert!(Seed::open(&dir.path().join("another")).unwrap().recall(earlier.label()).is_none());
        let server = Arc::new(Server { seen: Mutex::default(), pace: Semaphore::new(0) });
        let acceptor = Arc::new(config).into();
        Rig { keyring, proxy, authority: earlier.pem(), acceptor, server, log: Arc::default() }
    }

    async fn tls(&self, protocol: &str) -> client::TlsStream<DuplexStream> {
        let ((client, guest), (upstream, listener)) = (tokio::io::duplex(4096), tokio::io::duplex(4096));
        let (accepted, server) = (self.acceptor.accept(listener), self.server.clone());
        tokio::spawn(async move {
            let service = hyper::service::service_fn(|request| server.clone().answer(request));
            let builder = hyper_util::server::conn::auto::Builder::new(TokioExecutor::new());
            let _ = builder.serve_connection_with_upgrades(TokioIo::new(accepted.await?), service).await;
            io::Result::Ok(())
        });
        let (proxy, log) = (self.proxy.clone(), self.log.clone());
        let log = Box::new(move |verdict, detail| log.lock().unwrap().push(format!("{verdict} {detail}")));
        tokio::spawn(async move {
            proxy.carry((HOST.into(), 443), Box::new(guest), Box::new(upstream), log).await
        });

        let mut roots = rustls::RootCertStore::empty();
        roots.add(CertificateDer::from_pem_slice(self.authority.as_bytes()).unwrap()).unwrap();
        let config = rustls::ClientConfig::builder_with_provider(trust::provider());
        let config = config.with_safe_default_protocol_versions().unwrap();
        let mut config = config.with_root_certificates(roots).with_no_client_auth();
        config.alpn_protocols = vec![protocol.into()];
        TlsConnector::from(Arc::new(config)).connect(HOST.try_into().unwrap(), client).await.unwrap()
    }

    async fn client(&self, protocol: &str) -> Client {
        let stream = TokioIo::new(self.tls(protocol).await);
        if protocol == "h2" {
            let (sender, connection) = http2::handshake(TokioExecutor::new(), stream).await.unwrap();
            tokio::spawn(connection);
            return Client::Http2(sender);
        }
        let (sender, connection) = http1::handshake(stream).await.unwrap();
        tokio::spawn(connection);
        Client::Http1(sender)
    }

    fn last_seen(&self, header: &str) -> Option<String> {
        self.server.seen.lock().unwrap().last()?.get(header).map(|value| value.to_str().unwrap().into())
    }
}

fn over_both(test: impl AsyncFn(&Rig, &mut Client)) {
    for protocol in BOTH {
        run(async {
            let rig = Rig::new(HOST, true).await;
            test(&rig, &mut rig.client(protocol).await).await;
        });
    }
}

#[test]
fn the_value_goes_out_in_headers_and_comes_back_as_the_placeholder() {
    over_both(async |rig, client| {
        let (ours, other) = (placeholder("K"), placeholder("OTHER"));
        let reply = client.get("/a?private", &[("x-key", &format!("{ours}, {other}, {ours}"))]).await;
        assert_eq!(rig.last_seen("authorization").unwrap(), VALUE);
        assert_eq!(rig.last_seen("x-key").unwrap(), format!("{VALUE}, {other}, {VALUE}"));
        assert!(*reply.body() == ours && reply.headers()["x-echo"] == ours);
        assert_eq!(reply.headers()["content-length"], ours.len().to_string());
        assert_eq!(*rig.log.lock().unwrap(), ["allowed POST /a 200, with K"]);

        let body =
            client.send("/body", &[], &format!("{ours} {}", BASE64_STANDARD.encode(&ours))).await.unwrap();
        assert!(body.collect().await.unwrap().to_bytes().starts_with(ours.as_bytes()));
        let late =
            client.send("/trailers", &[("te", "trailers")], "").await.unwrap().collect().await.unwrap();
        assert_eq!(late.trailers().unwrap()["x-late"], ours);
    });
}

#[test]
fn basic_credentials_are_filled_and_echoed_as_they_were_sent() {
    over_both(async |rig, client| {
        let basic = |password: &str| format!("Basic {}", BASE64_STANDARD.encode(format!("git:{password}")));
        let reply = client.get("/", &[("authorization", &basic(&placeholder("K")))]).await;
        assert_eq!(
            (rig.last_seen("authorization"), reply.body()),
            (Some(basic(VALUE)), &basic(&placeholder("K")))
        );
    });
}

#[test]
fn long_and_compressed_replies_are_scrubbed_and_unreadable_ones_withheld() {
    over_both(async |rig, client| {
        for path in ["/big", "/gzip"] {
            let reply = client.get(path, &[("accept-encoding", "br, gzip;q=0.9, zstd")]).await;
            assert!(*reply.body() == ".".repeat(1 << 20) + &placeholder("K"), "{path}");
            assert!(!reply.headers().contains_key("content-encoding"));
            assert_eq!(rig.last_seen("accept-encoding").unwrap(), "gzip");
        }
        assert_eq!(client.get("/cut", &[]).await.status(), 502);
        let reply = client.get("/brotli", &[]).await;
        assert!(reply.status() == 502 && reply.body().contains("encoding"), "{reply:?}");
    });
}

#[test]
fn a_stream_is_passed_on_piece_by_piece() {
    over_both(async |rig, client| {
        let (mut body, mut text) =
            (client.send("/stream", &[], "").await.unwrap().into_body(), String::new());
        for so_far in ["one s".into(), "one s\n".into(), format!("one s\n{}\n", placeholder("K"))] {
            rig.server.pace.add_permits(1);
            while text.len() < so_far.len() {
                text += str::from_utf8(&body.frame().await.unwrap().unwrap().into_data().unwrap()).unwrap();
            }
            assert_eq!(text, so_far);
        }
    });
}

#[test]
fn a_request_for_another_host_is_not_sent() {
    over_both(async |rig, client| {
        for host in ["other.test", "api.test.other.test", "other.test@api.test", ""] {
            assert_eq!(client.get("/", &[("host", host)]).await.status(), 421, "{host}");
        }
        assert_eq!(rig.last_seen("authorization"), None);
        assert_eq!(client.get("/", &[("host", "API.test.:443")]).await.status(), 200);
    });
}

#[test]
fn a_server_that_does_not_prove_its_name_gets_nothing() {
    for ((name, is_trusted), protocol) in [(HOST, false), ("other.test", true)].into_iter().zip(BOTH) {
        run(async {
            let rig = Rig::new(name, is_trusted).await;
            let reply = rig.client(protocol).await.get("/", &[]).await;
            assert!(reply.status() == 502 && reply.body().contains("--upstream-ca"), "{reply:?}");
            assert_eq!(rig.last_seen("authorization"), None);
        });
    }
}

#[test]
fn a_websocket_gets_the_value_and_ends_when_secrets_are_cut() {
    run(async {
        use tungstenite::client::IntoClientRequest;
        let (rig, ours) = (Rig::new(HOST, true).await, placeholder("K"));
        let mut request = "wss://api.test/socket".into_client_request().unwrap();
        request.headers_mut().insert("authorization", ours.parse().unwrap());
        request.headers_mut().insert("sec-websocket-extensions", "permessage-deflate".parse().unwrap());
        let (mut socket, _) =
            tokio_tungstenite::client_async(request, rig.tls("http/1.1").await).await.unwrap();
        assert_eq!(rig.last_seen("authorization").unwrap(), VALUE);
        assert_eq!(rig.last_seen("sec-websocket-extensions"), None);
        // The second has the value across the end of a fragment.
        for text in [String::new(), "é".repeat((128 << 10) - 5)] {
            socket.send(text.as_str().into()).await.unwrap();
            assert_eq!(socket.next().await.unwrap().unwrap(), Message::Ping(ours.clone().into()));
            assert!(socket.next().await.unwrap().unwrap() == Message::from(text + &ours));
            socket.flush().await.unwrap();
        }
        rig.keyring.cut();
        assert!(socket.next().await.is_none_or(|message| message.is_err()));
    });
}

#[test]
fn a_removed_secret_ends_its_connections() {
    over_both(async |rig, client| {
        client.get("/", &[]).await;
        rig.keyring.change(&[Secret::variable("OTHER=given@other.test").unwrap()], Vec::new());
        assert!(client.send("/", &[], "").await.is_err());
        assert_eq!(rig.server.seen.lock().unwrap().len(), 1);
    });
}
