//! A template's start and ready commands.

use std::time::{Duration, Instant};

use axum::http::StatusCode;
use marcot::api::{Attach, Command, Delivery, Exec, ExecResult, Size, Span};

use crate::failure::{Failure, Result};
use crate::sandbox::Sandbox;

/// The labels of an image: a shell command that starts with each boot, and one that succeeds once it is up.
const START: &str = "e2b.start";
const READY: &str = "e2b.ready";
const READY_LIMIT: Span = Span(Duration::from_secs(240));

impl Sandbox {
    pub fn is_start_command(&self, argv: &[String]) -> bool {
        self.info.config.labels.get(START).is_some_and(|script| argv == ["/bin/sh", "-c", script])
    }

    /// Runs the image's start command in a guest that has just booted, and waits until it is ready.
    pub async fn start_template(&self) -> Result<()> {
        let config = &self.info.config;
        let output = Delivery { collect: true, max_output: Some(Size(2048)) };
        let run = |script: &str, detach: bool| {
            let command = Command {
                argv: ["/bin/sh", "-c", script].map(Into::into).into(),
                env: self.variables(),
                user: Some(config.user.clone().unwrap_or_else(|| "0".into())),
                workdir: self.info.options.workdir.clone().map(Into::into),
                timeout: (!detach).then_some(READY_LIMIT),
                ..Command::default()
            };
            self.client.send(Exec { sandbox: self.id(), command, detach, output: output.clone(), id: None })
        };
        let failed = |what: String, it: ExecResult| {
            Failure::new(
                StatusCode::INTERNAL_SERVER_ERROR,
                format!("the template's {what}: {}{}", it.stdout, it.stderr),
            )
        };
        let job = match config.labels.get(START) {
            Some(script) => Some(run(script, true).await?.job),
            None => None,
        };
        let fails = async {
            if let Some(job) = job {
                let ended = self
                    .client
                    .send(Attach { sandbox: self.id(), job, offset: 0, output: output.clone() })
                    .await?;
                if let Some(code @ 1..) = ended.exit_code {
                    return Err(failed(format!("start command ended with exit code {code}"), ended));
                }
            }
            std::future::pending().await
        };
        let is_ready = async {
            let start = Instant::now();
            while let Some(script) = config.labels.get(READY) {
                match run(script, false).await? {
                    result if result.exit_code == Some(0) => break,
                    result if start.elapsed() > READY_LIMIT.0 => {
                        return Err(failed(format!("ready command still fails after {READY_LIMIT}"), result));
                    }
                    _ => tokio::time::sleep((start.elapsed() / 4).min(Duration::from_secs(1))).await,
                }
            }
            Ok(())
        };
        tokio::select! {
            failure = fails => failure,
            ready = is_ready => ready,
        }
    }
}
