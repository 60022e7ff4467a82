//! Waits for a station's Pod, and tells what holds it up.

use std::time::{Duration, Instant};

use k8s_openapi::api::batch::v1::Job;
use k8s_openapi::api::core::v1::Event;
use kube::ResourceExt;
use kube::api::ListParams;
use marcot_api::{Code, Error, Reporter, Result, Span};
use serde_json::json;
use tokio::io::{AsyncReadExt, AsyncWriteExt};

use super::Kubernetes;
use super::failure::{self, Trouble};
use super::objects::{Record, has_ended};
use crate::{Phase, Place, Station, Stream};

const POLL: (Duration, Duration) = (Duration::from_millis(100), Duration::from_secs(3));
/// For a marcot that has just been started to say that it is there.
const HEALTH: Duration = Duration::from_secs(5);

impl Kubernetes {
    /// Returns once the station's marcot answers. One that is lasting gets a new Job if it has none.
    pub(super) async fn start(&self, record: &Record, report: &Reporter) -> Result<Station> {
        let (began, mut told) = (Instant::now(), String::new());
        let (mut may_create, mut starting) = (record.lasting, None);
        loop {
            let mut pods = self.pods(&record.id).await?;
            let station = record.station(&pods);
            if station.phase == Phase::Running && self.answers(&station).await? {
                let job = self.job_of(record).await?.ok_or_else(|| failure::removed(&record.name))?;
                return self
                    .change_job(&job, json!({ "activeDeadlineSeconds": null }))
                    .await
                    .map(|()| station);
            }
            // The end of a Pod that this start has not seen on its way up is that of an earlier life.
            pods.retain(|pod| !has_ended(pod) || starting == Some(pod.name_any()));
            let trouble = match pods.first() {
                Some(pod) => {
                    let is_coming =
                        station.phase != Phase::Running && pod.metadata.deletion_timestamp.is_none();
                    starting = starting.or(is_coming.then(|| pod.name_any()));
                    failure::of_pod(pod)
                }
                None => match self.job_of(record).await? {
                    Some(job) => self.trouble_of(&job).await?,
                    None if may_create => {
                        match self.create_job(record).await {
                            // Another client's, or the old one on its way out.
                            Err(error) if error.code == Code::AlreadyExists => {}
                            created => may_create = created.map(|_| false)?,
                        }
                        Trouble::waiting("it has no Pod yet")
                    }
                    None => return Err(failure::removed(&record.name)),
                },
            };
            let error = trouble.error.context(format_args!("sandbox {}", record.name));
            if trouble.is_final {
                return Err(error);
            } else if began.elapsed() >= self.timeout {
                let message = format!("{} (waited for {})", error.message, Span(self.timeout));
                let hint = error.hint.unwrap_or("MARCOT_KUBERNETES_TIMEOUT sets how long it waits".into());
                return Err(Error::new(error.code, message).hint(hint));
            } else if error.code != Code::Timeout && told != error.message {
                told = error.message;
                report(marcot_api::Event::Notice { message: format!("{told}; waiting") });
            }
            tokio::time::sleep((began.elapsed() / 10).clamp(POLL.0, POLL.1)).await;
        }
    }

    /// Why a Job has no Pod. Only its events tell.
    async fn trouble_of(&self, job: &Job) -> Result<Trouble> {
        let about = format!("involvedObject.uid={},reason=FailedCreate", job.uid().unwrap_or_default());
        let events = self.all::<Event>(ListParams::default().fields(&about)).await?;
        let refusal = events.into_iter().filter_map(|event| event.message).next_back();
        Ok(refusal.map_or_else(|| Trouble::waiting("it has no Pod yet"), |it| failure::of_refusal(&it)))
    }

    /// A readiness probe would take a second longer, and go on for the Pod's whole life.
    async fn answers(&self, station: &Station) -> Result<bool> {
        let door = match self.door(station).await {
            Err(error) if error.code == Code::Network => return Ok(false),
            door => door?,
        };
        let ask = async {
            let mut stream: Box<dyn Stream> = match door.stream {
                Some(stream) => stream,
                None => {
                    Box::new(tokio::net::TcpStream::connect(door.url.trim_start_matches("http://")).await?)
                }
            };
            stream.write_all(b"GET /health HTTP/1.1\r\nHost: localhost\r\nConnection: close\r\n\r\n").await?;
            let mut status = [0; 12];
            stream.read_exact(&mut status).await.map(|_| status == *b"HTTP/1.1 200")
        };
        Ok(matches!(tokio::time::timeout(HEALTH, ask).await, Ok(Ok(true))))
    }
}
