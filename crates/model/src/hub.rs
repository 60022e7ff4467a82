//! The client of a Hugging Face hub.

use std::fs::File;
use std::io::{self, Read, Seek, Write};
use std::path::Path;
use std::time::{Duration, Instant};

use marcot_api::{Code, Error, Event, Progress, Reporter, Result};
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};
use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};
use ureq::config::RedirectAuthHeaders;
use ureq::http::Response;
use ureq::tls::{Certificate, RootCerts, TlsConfig};

const ENDPOINT: &str = "https://huggingface.co";
const ANSWER_TIMEOUT: Duration = Duration::from_secs(60);
/// After this a download goes on over a new connection, which is also how a stalled one is found.
const BODY_TIMEOUT: Duration = Duration::from_secs(300);
/// How many requests in a row may fail to get further.
const ATTEMPTS: u32 = 3;
const MAX_LISTING: u64 = 64 << 20;
const PROGRESS_INTERVAL: Duration = Duration::from_millis(50);
const IN_PATH: &AsciiSet = &NON_ALPHANUMERIC.remove(b'/').remove(b'-').remove(b'_').remove(b'.');

#[derive(Deserialize)]
pub struct Listing {
    /// The commit, from which all parts are then taken.
    pub sha: String,
    pub siblings: Vec<Sibling>,
}

#[derive(Deserialize)]
pub struct Sibling {
    pub rfilename: String,
    pub lfs: Option<Content>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Content {
    pub sha256: String,
    pub size: u64,
}

pub struct Hub {
    agent: ureq::Agent,
    endpoint: String,
    token: Option<String>,
    report: Reporter,
}

fn network(cause: impl std::fmt::Display) -> Error {
    Error::new(Code::Network, format!("the hub failed: {cause}"))
        .hint("check the network and HF_ENDPOINT; the next pull goes on where this one stopped")
}

impl Hub {
    pub fn new(report: Reporter) -> Hub {
        let variable =
            |name| std::env::var(name).ok().map(|it| it.trim().to_owned()).filter(|it| !it.is_empty());
        let roots = rustls_native_certs::load_native_certs().certs;
        let roots: Vec<_> = roots.iter().map(|root| Certificate::from_der(root).to_owned()).collect();
        let config = ureq::Agent::config_builder()
            .tls_config(TlsConfig::builder().root_certs(RootCerts::new_with_certs(&roots)).build())
            .redirect_auth_headers(RedirectAuthHeaders::SameHost)
            .accept_encoding("identity")
            .timeout_connect(Some(ANSWER_TIMEOUT))
            .timeout_recv_body(Some(BODY_TIMEOUT))
            .timeout_global(Some(BODY_TIMEOUT + ANSWER_TIMEOUT));
        let endpoint = variable("HF_ENDPOINT").as_deref().unwrap_or(ENDPOINT).trim_end_matches('/').into();
        Hub { agent: config.build().new_agent(), endpoint, token: variable("HF_TOKEN"), report }
    }

    fn get(&self, path: &str, from: u64, what: &str) -> Result<Response<ureq::Body>> {
        let mut request = self.agent.get(format!("{}/{path}", self.endpoint));
        if let Some(token) = &self.token {
            request = request.header("authorization", format!("Bearer {token}"));
        }
        if from > 0 {
            request = request.header("range", format!("bytes={from}-"));
        }
        request.call().map_err(|error| match error {
            ureq::Error::StatusCode(404) => {
                Error::new(Code::NotFound, format!("the hub has no {what}")).hint("check its spelling")
            }
            // The hub does not tell a private repository from none.
            ureq::Error::StatusCode(401 | 403) => {
                Error::new(Code::Unauthorized, format!("the hub refuses {what}")).hint(
                    "check its spelling; a gated or private model needs a token with access in HF_TOKEN",
                )
            }
            ureq::Error::BadUri(_) | ureq::Error::Http(_) => {
                Error::invalid(format!("cannot ask the hub: {error}")).hint("check HF_ENDPOINT and HF_TOKEN")
            }
            error => network(error),
        })
    }

    pub fn list(&self, repository: &str) -> Result<Listing> {
        let response = self.get(&format!("api/models/{repository}?blobs=true"), 0, repository)?;
        let body =
            response.into_body().into_with_config().limit(MAX_LISTING).read_to_vec().map_err(network)?;
        serde_json::from_slice(&body)
            .map_err(|error| network(format_args!("its list of files makes no sense: {error}")))
    }

    /// Completes `to`, which may hold a beginning of the file, and checks it. A wrong file is removed.
    pub fn download(
        &self,
        (repository, commit, name): (&str, &str, &str),
        content: &Content,
        to: &Path,
    ) -> Result<()> {
        let path = utf8_percent_encode(&format!("{repository}/resolve/{commit}/{name}"), IN_PATH).to_string();
        let file = fs_err::File::options().read(true).write(true).create(true).open(to)?.into();
        let progress = Progress { task: name.into(), done: 0, total: Some(content.size), finished: false };
        let mut part =
            Part { file, hash: Sha256::new(), progress, report: &self.report, reported: Instant::now() };
        part.progress.done = io::copy(&mut part.file, &mut part.hash)?;

        let (mut furthest, mut failures) = (part.progress.done, 0);
        while part.progress.done < content.size {
            let fetched = self
                .get(&path, part.progress.done, name)
                .and_then(|response| part.extend(response, content.size));
            failures = if part.progress.done > furthest { 0 } else { failures + 1 };
            furthest = furthest.max(part.progress.done);
            match fetched {
                Err(error) if error.code != Code::Network || failures == ATTEMPTS => return Err(error),
                _ => std::thread::sleep(Duration::from_millis(250) * failures),
            }
        }
        if part.progress.done != content.size || hex::encode(part.hash.finalize_reset()) != content.sha256 {
            fs_err::remove_file(to)?;
            return Err(Error::new(
                Code::Corrupt,
                format!("{name} does not match the SHA-256 that the hub lists"),
            )
            .hint("the download was removed; pull it again"));
        }
        Ok(part.file.sync_all()?)
    }
}

/// A download so far. Dropping it ends its progress bar.
struct Part<'a> {
    file: File,
    hash: Sha256,
    progress: Progress,
    report: &'a Reporter,
    reported: Instant,
}

impl Part<'_> {
    fn extend(&mut self, response: Response<ureq::Body>, size: u64) -> Result<()> {
        let range = response.headers().get("content-range").and_then(|it| it.to_str().ok());
        if response.status() != 206 {
            // The server sends it all again.
            self.file.set_len(0)?;
            self.file.rewind()?;
            (self.hash, self.progress.done) = (Sha256::new(), 0);
        } else if !range.is_some_and(|range| range.starts_with(&format!("bytes {}-", self.progress.done))) {
            return Err(network("it sent another part of the file than was asked for"));
        }
        let (mut body, mut buffer) =
            (response.into_body().into_reader().take(size - self.progress.done), vec![0; 1 << 18]);
        while let count @ 1.. = body.read(&mut buffer).map_err(network)? {
            self.file.write_all(&buffer[..count])?;
            self.hash.update(&buffer[..count]);
            self.progress.done += count as u64;
            if self.reported.elapsed() >= PROGRESS_INTERVAL {
                self.reported = Instant::now();
                (self.report)(Event::Progress(self.progress.clone()));
            }
        }
        if self.progress.done < size { Err(network("the file was cut off")) } else { Ok(()) }
    }
}

impl Drop for Part<'_> {
    fn drop(&mut self) {
        (self.report)(Event::Progress(Progress { finished: true, ..self.progress.clone() }));
    }
}
