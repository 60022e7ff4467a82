//! AWS Lambda MicroVMs as a place. Each station is a record in S3, with one MicroVM at a time.

mod account;
mod bucket;
mod image;
mod meter;
mod microvm;
mod proxy;
mod recipe;
mod settings;
mod upkeep;

use std::time::{Duration, Instant};

use async_trait::async_trait;
use aws_sdk_lambdamicrovms::types::MicrovmState;
use marcot_api::{Backend, Code, Done, Error, Event, Reporter, Request, Result, Run, Timestamp, Update};
use marcot_cost::{Baseline, Machine, Rates, Tally, Use};
use serde_json::Value;
use tokio::sync::OnceCell;

pub(crate) use self::account::no_credentials;
use self::account::{Account, between, found};
use self::bucket::Record;
use self::microvm::{SETTLING, State};
use crate::{Door, Launch, Phase, Place, Station, Terms};

const API_PORT: i32 = 8080;
const HOOK_PORT: i32 = 9000;
/// Suspension included.
const LONGEST_LIFE: Duration = Duration::from_secs(8 * 3600);
/// How often a MicroVM that is in use hears from its client.
const TICK: Duration = Duration::from_secs(5);

/// The account that the environment names. It is first asked for anything when it is first needed.
pub struct Lambda(OnceCell<Account>);

/// Between two looks at something that began at `start`.
async fn pause(start: Instant, longest: Duration) {
    tokio::time::sleep((start.elapsed() / 5).clamp(Duration::from_millis(100), longest)).await;
}

fn json(reply: impl serde::Serialize) -> Result<Option<Value>> {
    serde_json::to_value(reply).map(Some).map_err(Error::internal)
}

impl Record {
    fn station(self, phase: Phase) -> Station {
        let life = self.lives.last().map(|it| it.id.clone()).unwrap_or_default();
        Station { name: self.name, id: self.id, life, token: self.token, phase, note: self.note }
    }

    /// Its client died before it had a MicroVM.
    fn is_stillborn(&self) -> bool {
        self.lives.is_empty() && between(self.created, Timestamp::now()) > SETTLING
    }
}

impl Account {
    /// A disposable one that has no MicroVM any more is removed here.
    async fn station(&self, record: Record) -> Result<Option<Station>> {
        let (why, is_over) = match record.lives.last() {
            None => ("it is being launched".into(), record.is_stillborn()),
            Some(life) => match self.state(life).await? {
                State::Running => return Ok(Some(record.station(Phase::Running))),
                State::Suspending | State::Suspended => return Ok(Some(record.station(Phase::Suspended))),
                State::Pending => ("its MicroVM is starting".into(), false),
                State::Ending => ("its MicroVM is ending".into(), !record.lasting),
                State::Ended { why, .. } => (format!("its MicroVM has ended: {why}"), !record.lasting),
            },
        };
        if is_over {
            self.remove(&record).await.map(|()| None)
        } else {
            Ok(Some(record.station(Phase::Down(why))))
        }
    }

    /// The part of an update that is the place's.
    async fn update(&self, Update { sandbox, options, .. }: &Update) -> Result<()> {
        if options.max_cost.is_some()
            && let Some(record) = self.bucket.record(sandbox).await?
        {
            self.bucket.change(sandbox, &record.id, |record| record.max_cost = options.max_cost).await?;
        }
        Ok(())
    }
}

impl Lambda {
    pub async fn open() -> Result<Lambda> {
        Ok(Lambda(OnceCell::new()))
    }

    async fn account(&self) -> Result<&Account> {
        self.0.get_or_try_init(Account::open).await
    }

    async fn own(&self, station: &Station) -> Result<(&Account, Record)> {
        let account = self.account().await?;
        Ok((account, account.bucket.own(&station.name, &station.id).await?))
    }

    async fn answer(&self, request: &Request, report: &Reporter) -> Result<Option<Value>> {
        use Request as R;
        match request {
            R::Create(create) | R::Run(Run { create, .. }) => settings::check(&create.options).map(|()| None),
            R::Fork(fork) => settings::check(&fork.options).map(|()| None),
            R::Update(update) => {
                settings::check(&update.options)?;
                self.account().await?.update(update).await.map(|()| None)
            }
            R::CloudBuild(it) => {
                let (size, account) = (Baseline::of(it.size)?, self.account().await?);
                let machine = Machine { size, architecture: account.settings.architecture.clone() };
                json(account.image(&machine, report).await?)
            }
            R::CloudList(it) => json(self.account().await?.inventory(it.all).await?),
            R::CloudSuspend(it) => {
                let account = self.account().await?;
                let record = account.alive(&it.name).await?;
                account.suspend(&record).await?;
                json(account.show(&record.life()?.id, Some(&record)).await?)
            }
            R::CloudResume(it) => {
                let account = self.account().await?;
                let record = account.wake(account.alive(&it.name).await?, report).await?;
                json(account.show(&record.life()?.id, Some(&record)).await?)
            }
            R::CloudTerminate(it) => json(self.account().await?.terminate_named(&it.name).await?),
            R::CloudKeep(it) => self.account().await?.keep(&it.name).await.and(json(Done {})),
            R::CloudClean(it) => json(self.account().await?.clean(it).await?),
            R::ReportCost(it) => json(self.account().await?.report(it).await?),
            R::EstimateCost(it) => json(marcot_cost::estimate(it, &Rates::load()?, Timestamp::now())?),
            _ => Ok(None),
        }
    }
}

#[async_trait]
impl Place for Lambda {
    async fn terms(&self) -> Result<Terms> {
        let remote = self.account().await?.settings.url("history");
        Ok(Terms { remote, backend: Backend::Namespace, confines: true, suspends: true })
    }

    async fn launch(
        &self,
        Launch { name, token, options, note }: Launch,
        report: &Reporter,
    ) -> Result<Station> {
        settings::check(&options)?;
        let (size, account) = (Baseline::for_guest(options.memory, options.cpus)?, self.account().await?);
        let mut record = Record {
            id: format!("{:032x}", rand::random::<u128>()),
            name,
            token,
            note,
            lasting: false,
            created: Timestamp::now(),
            machine: Machine { size, architecture: account.settings.architecture.clone() },
            image: String::new(),
            max_cost: options.max_cost,
            lives: Vec::new(),
            removed: None,
        };
        if record.time_left(Some(Use::Launch)).map(|_| options.max_cost.is_some_and(|it| !it.0.is_zero()))? {
            let warnings = Tally::new(&Rates::load()?).bill(&account.region, record.created).warnings;
            warnings
                .into_iter()
                .for_each(|it| report(Event::Notice { message: format!("--max-cost may fall short: {it}") }));
        }
        // This frees the name from a sandbox that was left behind.
        self.find(&record.name).await?;
        record.image = account.image(&record.machine, report).await?.arn;
        record.created = Timestamp::now();
        account.bucket.create(&record).await?;
        let launched = account.launch(&record, report).await;
        if launched.is_err()
            && let Err(error) = account.remove(&record).await
        {
            report(Event::Notice { message: format!("{error}; `marcot cloud clean` removes what is left") });
        }
        Ok(launched?.station(Phase::Running))
    }

    async fn find(&self, name: &str) -> Result<Option<Station>> {
        let account = self.account().await?;
        let Some(record) = account.bucket.record(name).await? else { return Ok(None) };
        account.station(record).await
    }

    async fn list(&self) -> Result<Vec<Station>> {
        let account = self.account().await?;
        let (microvms, mut stations) = (account.microvms().await?, Vec::new());
        for record in account.bucket.records().await? {
            stations.extend(
                match record.lives.last().and_then(|life| microvms.get(&life.id)).map(|it| &it.state) {
                    Some(MicrovmState::Running) => Some(record.station(Phase::Running)),
                    Some(MicrovmState::Suspended) => Some(record.station(Phase::Suspended)),
                    _ => account.station(record).await?,
                },
            );
        }
        Ok(stations)
    }

    async fn annotate(&self, station: &Station, note: &str, lasting: bool) -> Result<()> {
        let edit = |record: &mut Record| (record.note, record.lasting) = (note.into(), lasting);
        self.account().await?.bucket.change(&station.name, &station.id, edit).await.map(drop)
    }

    async fn wake(&self, station: &Station, report: &Reporter) -> Result<Station> {
        let (account, record) = self.own(station).await?;
        Ok(account.wake(record, report).await?.station(Phase::Running))
    }

    async fn door(&self, station: &Station) -> Result<Door> {
        let (account, record) = self.own(station).await?;
        account.door(&account.tend(record).await?).await
    }

    async fn remove(&self, station: &Station) -> Result<()> {
        let Some((account, record)) = found(self.own(station).await)? else { return Ok(()) };
        account.remove(&record).await
    }

    async fn suspend(&self, station: &Station) -> Result<()> {
        let (account, record) = self.own(station).await?;
        account.suspend(&record).await
    }

    async fn attend(&self, station: &Station) -> Error {
        loop {
            tokio::time::sleep(TICK).await;
            // Of any other failure the call itself will hear. What was told to suspend is not resumed from here.
            if let Ok((account, record)) = self.own(station).await
                && record.life().is_ok_and(|life| life.reading.is_none_or(|it| !it.asleep))
                && let Err(error @ Error { code: Code::LimitExceeded, .. }) = account.tend(record).await
            {
                return error;
            }
        }
    }

    async fn perform(&self, request: &Request, report: &Reporter) -> Option<Result<Value>> {
        self.answer(request, report).await.transpose()
    }
}
