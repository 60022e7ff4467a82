//! Reads and writes whole files, as streams.

use std::io::Write;
use std::pin::pin;

use axum::Json;
use axum::body::Body;
use axum::extract::{DefaultBodyLimit, FromRequest, Multipart, Request};
use axum::http::{Method, StatusCode};
use axum::response::{IntoResponse, Response};
use bytes::Bytes;
use flate2::write::GzDecoder;
use futures_util::{Stream, StreamExt, TryStreamExt, stream};
use marcot::Call;
use marcot::api::{Done, Event, Input, ReadFile, WriteFile};
use serde::Deserialize;
use serde_json::{Value, json};

use crate::E2b;
use crate::accounts::Actor;
use crate::failure::{Failure, Result};
use crate::filesystem::file_name;
use crate::http::{header, query};

/// So much gzip is unpacked at a time, which makes at most a thousand times as much.
const GZIP_STEP: usize = 4 << 10;
/// What a guest wrote is never shown as a page of this server.
const OPAQUE: [(&str, &str); 2] =
    [("content-type", "application/octet-stream"), ("x-content-type-options", "nosniff")];

#[derive(Deserialize)]
struct Target {
    path: Option<String>,
    username: Option<String>,
}

fn no_path() -> Failure {
    Failure::invalid("name the file in `path`")
}

/// The next piece of a file, and the call while there is more.
async fn piece(mut call: Call<Done>) -> marcot::Result<Option<(Bytes, Call<Done>)>> {
    while let Some(event) = call.event().await {
        if let Event::Data { data } = event {
            return Ok(Some((data, call)));
        }
    }
    call.reply().await.map(|_| None)
}

impl E2b {
    /// Finds the sandbox by trying each one's token on the signature.
    pub(crate) async fn transfer_signed(&self, request: Request) -> Result<Response> {
        let refusal =
            || Failure::new(StatusCode::UNAUTHORIZED, "no sandbox of this server has signed this URL");
        let signed = self.signature(&request)?.ok_or_else(refusal)?;
        let id = self.all().await?.iter().map(|sandbox| sandbox.id()).find(|id| signed(id));
        self.transfer(&id.ok_or_else(refusal)?, request).await
    }

    pub(crate) async fn transfer(&self, id: &str, request: Request) -> Result<Response> {
        let Target { path, username } = query(request.uri())?;
        let sandbox = self.running(id, true).await?;
        let answer = async {
            let actor = sandbox.actor(username).await?;
            match *request.method() {
                Method::GET => actor.download(&path.ok_or_else(no_path)?).await,
                Method::POST => Ok(Json(actor.upload(path, request).await?).into_response()),
                _ => Err(Failure::new(StatusCode::METHOD_NOT_ALLOWED, "/files takes GET and POST")),
            }
        };
        sandbox.explain(answer.await).await
    }
}

impl Actor {
    async fn download(&self, path: &str) -> Result<Response> {
        let call = self.sandbox.client.call(ReadFile { at: self.at(path), ..ReadFile::default() });
        // The first piece decides the status. A later failure cuts the reply off.
        let body = piece(call).await?.map_or_else(Body::empty, |(first, call)| {
            Body::from_stream(stream::iter([Ok(first)]).chain(stream::try_unfold(call, piece)))
        });
        Ok((OPAQUE, body).into_response())
    }

    async fn upload(&self, path: Option<String>, mut request: Request) -> Result<Vec<Value>> {
        let headers = request.headers();
        if headers.keys().any(|name| name.as_str().starts_with("x-metadata-")) {
            return Err(Failure::unserved("metadata on files", "keep it in a file of its own"));
        }
        let is_form = header(headers, "content-type").is_some_and(|kind| kind.starts_with("multipart/"));
        let gzip = match header(headers, "content-encoding") {
            None | Some("identity") => false,
            Some("gzip") if !is_form => true,
            Some(other) => {
                return Err(Failure::unserved(&format!("this upload in {other}"), "send it as it is"));
            }
        };
        if !is_form {
            let content = request.into_body().into_data_stream().map_err(Failure::invalid);
            return Ok(vec![self.write(&path.ok_or_else(no_path)?, content, gzip).await?]);
        }
        DefaultBodyLimit::disable().apply(&mut request);
        let mut form = Multipart::from_request(request, &()).await.map_err(Failure::invalid)?;
        let mut written = Vec::new();
        while let Some(field) = form.next_field().await.map_err(Failure::invalid)? {
            if field.name() != Some("file") {
                continue;
            }
            // A URL that is signed for one path writes no other.
            if path.is_some() && !written.is_empty() {
                return Err(Failure::invalid("with `path`, an upload has one file"));
            }
            let name = path.clone().or(field.file_name().map(|name| name.replace("%22", "\"")));
            written
                .push(self.write(&name.ok_or_else(no_path)?, field.map_err(Failure::invalid), false).await?);
        }
        Ok(written)
    }

    /// An upload that breaks off leaves the file as it was.
    async fn write(
        &self,
        path: &str,
        content: impl Stream<Item = Result<Bytes>>,
        gzip: bool,
    ) -> Result<Value> {
        let call =
            self.sandbox.client.call(WriteFile { at: self.at(path), parents: true, ..WriteFile::default() });
        let (input, mut content) = (call.input(), pin!(content));
        // If it takes no more, its reply says why. The rest is still read, or the client would not see that.
        let send = async |data: Bytes| drop(input.send(Input::Data { data }).await);
        let mut decoder = gzip.then(|| GzDecoder::new(Vec::new()));
        let damaged = |error| Failure::invalid(format!("the upload is no whole gzip stream: {error}"));
        while let Some(data) = content.try_next().await? {
            let Some(decoder) = &mut decoder else {
                send(data).await;
                continue;
            };
            for step in data.chunks(GZIP_STEP) {
                decoder.write_all(step).map_err(damaged)?;
                send(std::mem::take(decoder.get_mut()).into()).await;
            }
        }
        if let Some(decoder) = decoder {
            send(decoder.finish().map_err(damaged)?.into()).await;
        }
        let _ = input.send(Input::End).await;
        call.reply().await?;
        let path = self.absolute(path);
        Ok(json!({ "name": file_name(&path), "type": "file", "path": path }))
    }
}
