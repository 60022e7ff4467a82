//! Fetches a URL.

use std::io::{Read, Write};
use std::path::Path;
use std::time::{Duration, Instant};

use marcot_api::{Code, Error, Event, Progress, Reporter, Result};
use ureq::tls::{Certificate, RootCerts, TlsConfig};

use crate::compression::too_large;

const ANSWER_TIMEOUT: Duration = Duration::from_secs(60);
const BODY_TIMEOUT: Duration = Duration::from_secs(30 * 60);
pub const PROGRESS_INTERVAL: Duration = Duration::from_millis(50);

/// A task's progress, which is reported as finished when this is dropped.
pub struct Meter<'a> {
    report: &'a Reporter,
    progress: Progress,
    reported: Instant,
}

impl<'a> Meter<'a> {
    pub fn start(report: &'a Reporter, task: &str, total: Option<u64>) -> Meter<'a> {
        let progress = Progress { task: task.into(), done: 0, total, finished: false };
        report(Event::Progress(progress.clone()));
        Meter { report, progress, reported: Instant::now() }
    }

    pub fn set(&mut self, done: u64) {
        self.progress.done = done;
        if self.reported.elapsed() >= PROGRESS_INTERVAL {
            self.reported = Instant::now();
            (self.report)(Event::Progress(self.progress.clone()));
        }
    }
}

impl Drop for Meter<'_> {
    fn drop(&mut self) {
        (self.report)(Event::Progress(Progress { finished: true, ..self.progress.clone() }));
    }
}

/// Fetches at most `limit` bytes, and reports the progress as that of `task`.
pub fn download(url: &str, to: &Path, task: &str, limit: u64, report: &Reporter) -> Result<()> {
    let roots = rustls_native_certs::load_native_certs().certs;
    let roots: Vec<_> = roots.iter().map(|root| Certificate::from_der(root).to_owned()).collect();
    let agent = ureq::Agent::config_builder()
        .tls_config(TlsConfig::builder().root_certs(RootCerts::new_with_certs(&roots)).build())
        .timeout_connect(Some(ANSWER_TIMEOUT))
        .timeout_recv_response(Some(ANSWER_TIMEOUT))
        .timeout_recv_body(Some(BODY_TIMEOUT))
        .build()
        .new_agent();
    let failed = |code, cause: &dyn std::fmt::Display| {
        Error::new(code, format!("the download failed: {cause}")).hint("check the address and the network")
    };
    let response = agent.get(url).call().map_err(|error| match error {
        ureq::Error::StatusCode(404 | 410) => failed(Code::NotFound, &error),
        ureq::Error::BadUri(_) | ureq::Error::Http(_) => failed(Code::InvalidArgument, &error),
        _ => failed(Code::Network, &error),
    })?;
    let mut meter = Meter::start(report, task, response.body().content_length());
    let mut body = response.into_body().into_reader();
    let mut file = fs_err::File::create(to)?;
    let mut buffer = vec![0; 1 << 16];
    let mut done = 0;
    while let count @ 1.. = body.read(&mut buffer).map_err(|error| failed(Code::Network, &error))? {
        done += count as u64;
        if done > limit {
            return Err(too_large(limit));
        }
        file.write_all(&buffer[..count])?;
        meter.set(done);
    }
    Ok(())
}
