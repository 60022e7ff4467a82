//! Passes HTTP requests, and connections that they upgrade, to a guest's port.

use std::time::Duration;

use axum::body::Body;
use axum::extract::Request;
use axum::http::header::{CONNECTION, COOKIE, HOST, UPGRADE};
use axum::http::{HeaderMap, HeaderValue, StatusCode, Uri, Version};
use axum::response::Response;
use bytes::BytesMut;
use hyper_util::rt::TokioIo;
use marcot::api::{Connect, Event, Input};
use tokio::io::{AsyncReadExt, AsyncWriteExt, DuplexStream};

use crate::E2b;
use crate::failure::{Failure, Result, found};
use crate::http::host;
use crate::keys::Purpose;
use crate::sandbox::Sandbox;

/// The code interpreter runs whatever it is sent, so its port is never public.
const INTERPRETER_PORT: u16 = 49999;
const BUFFER: usize = 128 << 10;
/// How long the guest has to take the last data, once the client has left.
const LINGER: Duration = Duration::from_secs(5);

/// Removes the headers that are about one hop, but for an upgrade.
fn next_hop(headers: &mut HeaderMap) {
    let upgrade = headers.remove(UPGRADE);
    let listed = headers.get_all(CONNECTION).iter().filter_map(|value| value.to_str().ok());
    let listed: Vec<_> =
        listed.flat_map(|names| names.split(',')).map(|name| name.trim().to_owned()).collect();
    let always = ["connection", "keep-alive", "proxy-connection", "te", "transfer-encoding"];
    listed.iter().map(String::as_str).chain(always).for_each(|name| drop(headers.remove(name)));
    if let Some(protocol) = upgrade {
        headers.insert(CONNECTION, HeaderValue::from_static("upgrade"));
        headers.insert(UPGRADE, protocol);
    }
}

impl Sandbox {
    async fn dial(&self, port: u16) -> Result<DuplexStream> {
        let mut call = self.client.call(Connect { sandbox: self.id(), port, address: None });
        loop {
            match call.event().await {
                Some(Event::Connected) => break,
                Some(_) => {}
                // The SDK looks for the words "port is not open".
                None => {
                    let why = call.reply().await.err().map(|error| error.message).unwrap_or_default();
                    let message = format!("the sandbox is running, but its port is not open: {why}");
                    return Err(Failure::new(StatusCode::BAD_GATEWAY, message));
                }
            }
        }
        let (ours, theirs) = tokio::io::duplex(BUFFER);
        let ((mut reader, mut writer), input) = (tokio::io::split(ours), call.input());
        let up = async move {
            let mut buffer = BytesMut::with_capacity(BUFFER);
            while reader.read_buf(&mut buffer).await.is_ok_and(|length| length > 0)
                && input.send(Input::Data { data: buffer.split().freeze() }).await.is_ok()
            {
                buffer.reserve(BUFFER);
            }
            let _ = input.send(Input::End).await;
            tokio::time::sleep(LINGER).await;
        };
        let down = async move {
            while let Some(event) = call.event().await {
                match event {
                    Event::Data { data } => writer.write_all(&data).await?,
                    Event::Ended => writer.shutdown().await?,
                    _ => {}
                }
            }
            std::io::Result::Ok(())
        };
        tokio::spawn(async move {
            tokio::select! {
                () = up => {}
                _ = down => {}
            }
        });
        Ok(theirs)
    }
}

impl E2b {
    /// As on E2B, a port is open to all who know the sandbox's id, unless its maker said otherwise.
    pub(crate) async fn forward(&self, id: &str, port: u16, mut request: Request) -> Result<Response> {
        let sandbox = found(self.find(id).await)?.ok_or_else(|| Failure::gone(id))?;
        let mut allowed =
            sandbox.settings.network.allow_public_traffic != Some(false) && port != INTERPRETER_PORT;
        for purpose in [Purpose::Envd, Purpose::Traffic] {
            if self.shows_token(request.headers(), id, purpose) {
                request.headers_mut().remove(purpose.header());
                allowed = true;
            }
        }
        if !allowed {
            let message =
                "this port is not public: send the sandbox's traffic token in E2B-Traffic-Access-Token";
            return Err(Failure::new(StatusCode::FORBIDDEN, message));
        }
        let sandbox = self.awake(sandbox, true).await?;
        sandbox.explain(pass(&sandbox, port, request).await).await
    }
}

async fn pass(sandbox: &Sandbox, port: u16, mut request: Request) -> Result<Response> {
    let mask = sandbox.settings.network.mask_request_host.as_ref();
    let host = mask.map_or_else(
        || host(&request).unwrap_or("localhost").into(),
        |mask| mask.replace("${PORT}", &port.to_string()),
    );
    let from_client = hyper::upgrade::on(&mut request);
    *request.uri_mut() = request.uri().path_and_query().cloned().map(Uri::from).unwrap_or_default();
    *request.version_mut() = Version::HTTP_11;
    let headers = request.headers_mut();
    next_hop(headers);
    headers.insert(HOST, host.parse().map_err(|_| Failure::invalid(format!("`{host}` is no host")))?);
    // HTTP/2 may split them, and HTTP/1.1 may not.
    let cookies: Vec<_> = headers.get_all(COOKIE).iter().map(HeaderValue::as_bytes).collect();
    if let (2.., Ok(joined)) = (cookies.len(), HeaderValue::from_bytes(&cookies.join(&b"; "[..]))) {
        headers.insert(COOKIE, joined);
    }

    let broken =
        |error| Failure::new(StatusCode::BAD_GATEWAY, format!("port {port} gave no HTTP reply: {error}"));
    let stream = TokioIo::new(sandbox.dial(port).await?);
    let (mut sender, connection) = hyper::client::conn::http1::handshake(stream).await.map_err(broken)?;
    tokio::spawn(connection.with_upgrades());
    let mut response = sender.send_request(request).await.map_err(broken)?;
    if response.status() == StatusCode::SWITCHING_PROTOCOLS {
        let from_guest = hyper::upgrade::on(&mut response);
        tokio::spawn(async move {
            if let Ok((client, guest)) = tokio::try_join!(from_client, from_guest) {
                let _ =
                    tokio::io::copy_bidirectional(&mut TokioIo::new(client), &mut TokioIo::new(guest)).await;
            }
        });
    }
    next_hop(response.headers_mut());
    *response.version_mut() = Version::HTTP_11;
    Ok(response.map(Body::new))
}
