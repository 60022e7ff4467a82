//! The operations of `marcot cloud`.

use std::collections::BTreeMap;

use aws_sdk_lambdamicrovms::types::MicrovmState;
use marcot_api::{
    CloudClean, CloudCleaned, CloudInventory, CloudResource, Code, Error, JobList, JobState, Microvm, Result,
    Timestamp,
};
use marcot_cost::LEAST_STORAGE;
use serde_json::json;

use super::TICK;
use super::account::{Account, between, timestamp};
use super::bucket::{Record, gone};
use super::image::name_of;
use super::meter::RetiredImage;
use super::microvm::{SETTLING, State};

fn owner<'a>(records: &'a [Record], id: &str) -> Option<&'a Record> {
    records.iter().find(|record| record.lives.iter().any(|life| life.id == id))
}

/// What a clean-up has done so far.
struct Sweep {
    dry_run: bool,
    done: CloudCleaned,
}

impl Sweep {
    fn leave(&mut self, kind: &str, name: &str, reason: impl Into<String>) {
        self.done.left.push(CloudResource { kind: kind.into(), name: name.into(), reason: reason.into() });
    }

    /// A failure does not stop the rest. Tells whether it is gone.
    async fn remove(
        &mut self,
        kind: &str,
        name: &str,
        reason: &str,
        work: impl Future<Output = Result<()>>,
    ) -> bool {
        if !self.dry_run
            && let Err(error) = work.await
        {
            self.done.failures += 1;
            self.leave(kind, name, error.message);
            return false;
        }
        self.done.removed.push(CloudResource { kind: kind.into(), name: name.into(), reason: reason.into() });
        true
    }
}

impl Account {
    pub async fn inventory(&self, all: bool) -> Result<CloudInventory> {
        let (microvms, records) = (self.microvms().await?, self.bucket.records().await?);
        let shown =
            microvms.into_values().filter(|it| all || it.state != MicrovmState::Terminated).map(|it| {
                Microvm {
                    sandbox: owner(&records, &it.microvm_id).map(|record| record.name.clone()),
                    state: it.state.to_string(),
                    image: name_of(&it.image_arn).into(),
                    started: timestamp(&it.started_at),
                    id: it.microvm_id,
                }
            });
        Ok(CloudInventory { microvms: shown.collect(), images: self.images().await? })
    }

    /// By a sandbox's name, or by the id of its present MicroVM.
    pub async fn named(&self, name: &str) -> Result<Record> {
        if let Some(record) = self.bucket.record(name).await? {
            return Ok(record);
        }
        let is_its = |record: &Record| record.lives.last().is_some_and(|life| life.id == name);
        self.bucket.records().await?.into_iter().find(is_its).ok_or_else(|| gone(name))
    }

    pub async fn show(&self, id: &str, record: Option<&Record>) -> Result<Microvm> {
        let seen = self
            .describe(id)
            .await?
            .ok_or_else(|| Error::new(Code::NotFound, format!("AWS no longer knows {id}")))?;
        let (state, image) = (seen.state.to_string(), name_of(&seen.image_arn).into());
        Ok(Microvm {
            id: id.into(),
            sandbox: record.map(|it| it.name.clone()),
            state,
            image,
            started: timestamp(&seen.started_at),
        })
    }

    /// It may be a stray one, but never one that is not of this bucket's images.
    pub async fn terminate_named(&self, name: &str) -> Result<Microvm> {
        let (id, record) = match self.named(name).await {
            Ok(record) => (record.life()?.id.clone(), Some(record)),
            Err(error) if error.code == Code::NotFound && self.microvms().await?.contains_key(name) => {
                (name.into(), None)
            }
            Err(error) => return Err(error),
        };
        self.terminate(&id).await?;
        self.until_terminated(&id).await?;
        self.show(&id, record.as_ref()).await
    }

    /// Refuses a MicroVM that has ended, since only the sandbox's next use can bring its files back.
    pub async fn alive(&self, name: &str) -> Result<Record> {
        let record = self.named(name).await?;
        match self.state(record.life()?).await? {
            State::Ending | State::Ended { .. } => {
                Err(Error::new(Code::InvalidState, format!("the MicroVM of {} has ended", record.name))
                    .hint(format!("`marcot --on lambda start {}` launches another", record.name)))
            }
            _ => Ok(record),
        }
    }

    pub async fn keep(&self, name: &str) -> Result<()> {
        let Record { name, id, token, .. } = self.alive(name).await?;
        loop {
            let life = self.tend(self.bucket.own(&name, &id).await?).await?;
            let mut reply = self.post(&life, &token, "/v1/jobs", json!({ "sandbox": name })).await?;
            // A sandbox that is not running has no list.
            let jobs = reply.get_mut("data").and_then(|it| serde_json::from_value::<JobList>(it.take()).ok());
            if jobs.is_none_or(|it| it.jobs.iter().all(|job| job.state != JobState::Running)) {
                return Ok(());
            }
            tokio::time::sleep(TICK).await;
        }
    }

    /// Whether it is a disposable sandbox that its client has left behind.
    async fn is_abandoned(&self, record: &Record) -> Result<bool> {
        let Some(life) = record.lives.last() else { return Ok(record.is_stillborn()) };
        Ok(!record.lasting
            && match self.state(life).await? {
                State::Ending | State::Ended { .. } => true,
                State::Running if life.reading.is_some() => self
                    .read_meter(life, &record.token)
                    .await
                    .is_err_and(|error| error.code == Code::GuestFailed),
                _ => false,
            })
    }

    pub async fn clean(&self, &CloudClean { all, dry_run }: &CloudClean) -> Result<CloudCleaned> {
        let (mut sweep, now) = (Sweep { dry_run, done: CloudCleaned::default() }, Timestamp::now());
        // In this order, so that a MicroVM which is launched meanwhile does not seem stray.
        let (microvms, records) = (self.microvms().await?, self.bucket.records().await?);
        let (mut kept, mut needed) = (Vec::new(), BTreeMap::new());
        for record in &records {
            let reason = if all { "--all" } else { "its client has left it behind" };
            if !all && !self.is_abandoned(record).await? {
                sweep.leave("sandbox", &record.name, "it exists");
            } else if sweep.remove("sandbox", &record.name, reason, self.remove(record)).await {
                continue;
            }
            needed.insert(name_of(&record.image), format!("the sandbox {} has it", record.name));
            kept.push(record.clone());
        }
        for (id, microvm) in microvms.iter().filter(|(_, it)| it.state != MicrovmState::Terminated) {
            let end = async {
                self.terminate(id).await?;
                self.until_terminated(id).await
            };
            let is_new = between(timestamp(&microvm.started_at), now) < SETTLING
                && microvm.state != MicrovmState::Terminating;
            if let Some(record) = kept.iter().find(|it| it.lives.last().is_some_and(|life| life.id == *id)) {
                sweep.leave("microvm", id, format!("the sandbox {} runs there", record.name));
            } else if !all && is_new && owner(&records, id).is_none() {
                sweep.leave("microvm", id, "it is new, and its client may yet record it");
            } else if sweep.remove("microvm", id, "no sandbox has it", end).await {
                continue;
            }
            needed.entry(name_of(&microvm.image_arn)).or_insert(format!("the MicroVM {id} has it"));
        }
        let images = self.images().await?;
        for image in images.iter().filter(|it| it.state != "DELETING") {
            let (name, has_failed) = (&*image.name, image.state.ends_with("FAILED"));
            let delete = async {
                self.delete_image(&image.arn).await?;
                let key = format!("ledger/images/{name}-{}", image.created.as_second());
                self.bucket.note(&key, &RetiredImage { image: image.clone(), deleted: now }).await
            };
            if let Some(reason) = needed.get(name) {
                sweep.leave("image", name, reason);
            } else if !all && !has_failed && between(image.created, now) < LEAST_STORAGE {
                sweep.leave("image", name, "its first week is paid for");
            } else if sweep
                .remove("image", name, if has_failed { "it failed" } else { "nothing has it" }, delete)
                .await
            {
                let group = format!("/aws/lambda-microvms/{name}");
                sweep.leave(
                    "log_group",
                    &group,
                    format!("AWS made it; aws logs delete-log-group --log-group-name {group}"),
                );
            }
        }
        for key in if all { self.bucket.keys("images").await? } else { Vec::new() } {
            let name = key.filename().unwrap_or_default().trim_end_matches(".zip");
            if images.iter().all(|image| image.name != name) {
                let url = self.settings.url(key.as_ref());
                sweep
                    .remove("objects", &url, "no image was made from it", self.bucket.delete(key.clone()))
                    .await;
            }
        }
        sweep.leave("objects", &self.settings.url("history"), "marcot never deletes from a remote");
        sweep.leave("objects", &self.settings.url("ledger"), "`marcot cost report` reads it");
        Ok(sweep.done)
    }
}
