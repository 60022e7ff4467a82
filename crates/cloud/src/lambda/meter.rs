//! What a sandbox has used, and the limit on that.
//!
//! AWS tells when a MicroVM began and ended, and not when it was suspended. The marcot inside counts that in its
//! hooks, and clients note its count in the record whenever they pass by. What came later is projected.

use std::collections::BTreeMap;
use std::time::Duration;

use marcot_api::{Basis, Bill, CloudImage, Code, Error, Money, ReportCost, Result, Span, Timestamp};
use marcot_cost::{Rates, Tally, Use};
use serde::{Deserialize, Serialize};

use super::LONGEST_LIFE;
use super::account::{Account, between};
use super::bucket::{Record, gone};
use super::microvm::State;
use super::recipe::machine_of;

/// A sandbox is stopped when its money would last for less than this.
pub(super) const MARGIN: Duration = Duration::from_secs(10);

/// One MicroVM of a sandbox.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(super) struct Life {
    pub id: String,
    pub endpoint: String,
    pub started: Timestamp,
    /// When the platform ends it, at the latest.
    pub deadline: Timestamp,
    /// After how long without a request the platform suspends it.
    pub idle: Span,
    pub ended: Option<Timestamp>,
    /// The last one. None until its marcot has answered.
    pub reading: Option<Reading>,
}

#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub(super) struct Reading {
    pub at: Timestamp,
    /// Those that were over by then.
    pub suspensions: u32,
    pub suspended: Span,
    /// It was told to suspend just afterwards.
    pub asleep: bool,
}

/// An image that has been deleted.
#[derive(Serialize, Deserialize)]
pub(super) struct RetiredImage {
    pub image: CloudImage,
    pub deleted: Timestamp,
}

impl Life {
    pub fn end(&mut self, when: Timestamp) {
        self.ended.get_or_insert(when.min(self.deadline));
    }

    fn uses(&self, now: Timestamp) -> Vec<(Use, u64, Basis)> {
        use Basis::{Measured, Projected};
        let Reading { at, suspensions, suspended: Span(suspended), asleep } =
            self.reading.unwrap_or(Reading { at: self.started, ..Reading::default() });
        let (rest, suspensions) =
            (between(at, self.ended.unwrap_or(now.min(self.deadline))), u64::from(suspensions));
        // Until it has been idle for long enough, it is sure to run.
        let (awake, basis) = match asleep {
            true => (Duration::ZERO, Measured),
            false if rest <= self.idle.0 => (rest, Measured),
            false => (self.idle.0, Projected),
        };
        let last = u64::from(asleep || basis == Projected);
        vec![
            (Use::Running(between(self.started, at).saturating_sub(suspended)), 1, Measured),
            (Use::Running(awake), 1, basis),
            (Use::Launch, 1, Measured),
            (Use::Suspension, suspensions, Measured),
            (Use::Resumption, suspensions, Measured),
            (Use::Suspension, last, basis),
            (Use::Stored(suspended + rest - awake), last.max(suspensions.min(1)), basis),
        ]
    }
}

impl Record {
    fn add_to(&self, tally: &mut Tally, now: Timestamp) {
        self.lives
            .iter()
            .flat_map(|life| life.uses(now))
            .for_each(|it| tally.add(&self.name, &self.machine, it));
    }

    /// For how long it may run on, after `next`.
    pub fn time_left(&self, next: Option<Use>) -> Result<Duration> {
        let Some(most) = self.max_cost.filter(|it| !it.0.is_zero()) else { return Ok(LONGEST_LIFE) };
        let (rates, name) = (Rates::load()?, &self.name);
        let mut tally = Tally::new(&rates);
        self.add_to(&mut tally, Timestamp::now());
        let spent = tally.sum();
        next.into_iter().for_each(|it| tally.add(name, &self.machine, (it, 1, Basis::Projected)));
        match rates.time_for(Money(most.0 - tally.sum().0), &self.machine) {
            None => Err(Error::new(Code::Unsupported, format!("--max-cost cannot hold: {} has no price", self.machine.architecture))
                .hint("MARCOT_RATES can name a table that has one")),
            Some(time) if time > MARGIN => Ok(time.min(LONGEST_LIFE)),
            Some(_) if self.lives.is_empty() => Err(Error::new(Code::LimitExceeded, format!("--max-cost {most} does not pay for a launch"))
                .hint("`marcot cost estimate` tells what a run costs")),
            Some(_) => Err(Error::new(Code::LimitExceeded, format!("{name} has cost {spent}, and cannot go on within its --max-cost of {most}"))
                .hint(format!("unless it was disposable its files are kept, and `marcot --on lambda update {name} --max-cost USD` raises the limit"))),
        }
    }
}

impl Account {
    pub async fn report(&self, ReportCost { names }: &ReportCost) -> Result<Bill> {
        let (rates, mut records, mut images) = (Rates::load()?, Vec::new(), Vec::new());
        let mut retired: Vec<Record> = Vec::new();
        for name in names {
            let before = records.len() + retired.len();
            records.extend(self.bucket.record(name).await?);
            retired.extend(
                self.bucket
                    .all(&format!("ledger/sandboxes/{name}"))
                    .await?
                    .into_iter()
                    .filter(|it: &Record| it.name == *name),
            );
            if records.len() + retired.len() == before {
                return Err(gone(name));
            }
        }
        if names.is_empty() {
            (records, retired) = (self.bucket.records().await?, self.bucket.all("ledger/sandboxes").await?);
            images = self.bucket.all("ledger/images").await?;
            let kept = self.images().await?.into_iter().filter(|it| it.state != "DELETING");
            images.extend(kept.map(|image| RetiredImage { image, deleted: Timestamp::now() }));
        }
        for record in &mut records {
            let token = record.token.clone();
            let Some(life) = record.lives.last_mut().filter(|it| it.ended.is_none()) else { continue };
            match self.state(life).await? {
                State::Ended { when, .. } => life.end(when),
                // A request puts its suspension off, so it is asked only if the record does not say enough.
                State::Running
                    if life
                        .reading
                        .is_none_or(|it| it.asleep || between(it.at, Timestamp::now()) > life.idle.0) =>
                {
                    life.reading = self.read_meter(life, &token).await.ok().or(life.reading);
                }
                _ => {}
            }
        }
        let (now, mut tally) = (Timestamp::now(), Tally::new(&rates));
        let all: BTreeMap<_, _> = records.iter().chain(&retired).map(|it| ((&it.name, &it.id), it)).collect();
        all.values().for_each(|record| record.add_to(&mut tally, now));
        for RetiredImage { image, deleted } in &images {
            let Some(machine) = machine_of(&image.name) else { continue };
            tally.add(&image.name, &machine, (Use::Build, 1, Basis::Measured));
            tally.add(
                &image.name,
                &machine,
                (Use::Stored(between(image.created, *deleted)), 1, Basis::Measured),
            );
        }
        Ok(tally.bill(&self.region, now))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Of a MicroVM that began at 0, was read at 1000 after 400 s of suspension, and is looked at later.
    fn uses(asleep: bool, now: i64) -> String {
        let (at, seconds) = (|it| Timestamp::from_second(it).unwrap(), |it| Span(Duration::from_secs(it)));
        let reading = Some(Reading { at: at(1000), suspensions: 2, suspended: seconds(400), asleep });
        let (id, endpoint) = Default::default();
        let life = Life {
            id,
            endpoint,
            started: at(0),
            deadline: at(28_800),
            idle: seconds(300),
            ended: None,
            reading,
        };
        let uses = life
            .uses(at(now))
            .into_iter()
            .filter(|it| it.1 > 0 && it.0 != Use::Launch && it.0 != Use::Resumption);
        uses.map(|(what, times, basis)| format!("{times} {what:?} {basis:?}")).collect::<Vec<_>>().join(", ")
    }

    #[test]
    fn time_is_measured_as_far_as_it_is_known_and_projected_from_there() {
        let known = "1 Running(600s) Measured";
        assert_eq!(
            uses(false, 1200),
            format!("{known}, 1 Running(200s) Measured, 2 Suspension Measured, 1 Stored(400s) Measured")
        );
        assert_eq!(
            uses(true, 2000),
            format!(
                "{known}, 1 Running(0ns) Measured, 2 Suspension Measured, 1 Suspension Measured, 1 Stored(1400s) Measured"
            )
        );
        assert_eq!(
            uses(false, 99_000),
            format!(
                "{known}, 1 Running(300s) Projected, 2 Suspension Measured, 1 Suspension Projected, 1 Stored(27900s) Projected"
            )
        );
    }
}
