//! Prices the use of AWS Lambda MicroVMs, from a dated table. It knows nothing of AWS's API.

mod size;
#[cfg(test)]
mod tests;

use std::collections::BTreeMap;
use std::time::Duration;

use jiff::Timestamp;
use jiff::civil::Date;
use jiff::tz::TimeZone;
use marcot_api::{Basis, Bill, CostItem, Error, EstimateCost, Money, Result};
use rust_decimal::Decimal;
use rust_decimal::prelude::ToPrimitive;
use serde::{Deserialize, Serialize};

pub use crate::size::Baseline;

/// A snapshot's storage is billed for at least this long.
pub const LEAST_STORAGE: Duration = Duration::from_secs(7 * 24 * 3600);
const FRESH_DAYS: i32 = 90;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Deserialize)]
#[serde(rename_all = "snake_case")]
enum Item {
    Cpu,
    Memory,
    SnapshotRead,
    SnapshotWrite,
    SnapshotStorage,
    Build,
}

impl Item {
    fn name_and_unit(self) -> (&'static str, &'static str) {
        match self {
            Item::Cpu => ("cpu", "vCPU-second"),
            Item::Memory => ("memory", "GB-second"),
            Item::SnapshotRead => ("snapshot_read", "GB"),
            Item::SnapshotWrite => ("snapshot_write", "GB"),
            Item::SnapshotStorage => ("snapshot_storage", "GB-hour"),
            Item::Build => ("build", "build"),
        }
    }
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Rates {
    date: Date,
    regions: Vec<String>,
    #[serde(default)]
    prices: BTreeMap<Item, Money>,
    #[serde(default)]
    architectures: BTreeMap<String, BTreeMap<Item, Money>>,
}

impl Rates {
    /// Those in the file that `MARCOT_RATES` names, or else the ones that are built in.
    pub fn load() -> Result<Rates> {
        match std::env::var_os("MARCOT_RATES").filter(|path| !path.is_empty()) {
            Some(path) => (|| Rates::parse(&fs_err::read_to_string(&path)?))()
                .map_err(|error| error.context("cannot use the rates in MARCOT_RATES")),
            None => Rates::parse(include_str!("../rates.toml")),
        }
    }

    fn parse(text: &str) -> Result<Rates> {
        let wrong = |problem: &str| Error::invalid(problem).hint("docs/cost.md shows a rate table");
        let rates: Rates = toml::from_str(text).map_err(|error| wrong(error.message()))?;
        if rates.regions.is_empty() { Err(wrong("it names no region")) } else { Ok(rates) }
    }

    fn price(&self, item: Item, architecture: &str) -> Option<Decimal> {
        let own = self.architectures.get(architecture).and_then(|prices| prices.get(&item));
        own.or(self.prices.get(&item)).map(|price| price.0)
    }

    /// For how long this much money runs a machine. None if that has no price.
    pub fn time_for(&self, money: Money, machine: &Machine) -> Option<Duration> {
        let part = |item, quantity: Decimal| self.price(item, &machine.architecture)?.checked_mul(quantity);
        let (cpu, memory) =
            (part(Item::Cpu, machine.size.cpus())?, part(Item::Memory, machine.size.gigabytes())?);
        let seconds = money.0.max(Decimal::ZERO).checked_div(cpu.saturating_add(memory));
        Some(Duration::from_secs(seconds.and_then(|it| it.floor().to_u64()).unwrap_or(u64::MAX)))
    }
}

/// What the prices of a MicroVM, or of its image, depend on.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Machine {
    pub size: Baseline,
    pub architecture: String,
}

/// What is paid for.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Use {
    Launch,
    Running(Duration),
    Suspension,
    Resumption,
    /// A snapshot is kept for this long, in all.
    Stored(Duration),
    Build,
}

/// A bill in the making.
pub struct Tally<'a> {
    rates: &'a Rates,
    items: Vec<CostItem>,
}

impl<'a> Tally<'a> {
    pub fn new(rates: &'a Rates) -> Tally<'a> {
        Tally { rates, items: Vec::new() }
    }

    pub fn add(&mut self, subject: &str, machine: &Machine, (what, times, basis): (Use, u64, Basis)) {
        let seconds = |time: Duration| Decimal::new(time.as_millis().try_into().unwrap_or(i64::MAX), 3);
        let gigabytes = machine.size.gigabytes();
        let quantities = match what {
            Use::Launch | Use::Resumption => vec![(Item::SnapshotRead, gigabytes)],
            Use::Suspension => vec![(Item::SnapshotWrite, gigabytes)],
            Use::Running(time) => {
                vec![
                    (Item::Cpu, machine.size.cpus() * seconds(time)),
                    (Item::Memory, gigabytes * seconds(time)),
                ]
            }
            Use::Stored(time) => {
                let hours = (seconds(time.max(LEAST_STORAGE)) / Decimal::from(3600)).round_dp(6);
                vec![(Item::SnapshotStorage, gigabytes * hours)]
            }
            Use::Build => vec![(Item::Build, Decimal::ONE)],
        };
        for (item, each) in quantities.into_iter().filter(|(_, each)| times > 0 && !each.is_zero()) {
            let ((name, unit), quantity) =
                (item.name_and_unit(), each.saturating_mul(times.into()).normalize());
            let price = self.rates.price(item, &machine.architecture);
            let amount = price.map(|price| Money(price.saturating_mul(quantity).normalize()));
            let is_alike = |it: &&mut CostItem| {
                (&*it.subject, &*it.item, it.basis, it.amount.is_some())
                    == (subject, name, basis, price.is_some())
            };
            match self.items.iter_mut().find(is_alike) {
                Some(known) => {
                    known.quantity = known.quantity.saturating_add(quantity).normalize();
                    known.amount = known.amount.zip(amount).map(|(old, new)| plus(old, new));
                }
                None => {
                    let (subject, item, unit) = (subject.into(), name.into(), unit.into());
                    self.items.push(CostItem { subject, item, quantity, unit, basis, amount });
                }
            }
        }
    }

    /// Of the items that have a price.
    pub fn sum(&self) -> Money {
        self.items.iter().filter_map(|it| it.amount).fold(Money::default(), plus)
    }

    pub fn bill(self, region: &str, now: Timestamp) -> Bill {
        let Rates { date, regions, .. } = self.rates;
        let unpriced = self.items.iter().filter(|it| it.amount.is_none()).map(|it| &it.item);
        let mut warnings: Vec<_> = std::collections::BTreeSet::from_iter(unpriced)
            .into_iter()
            .map(|item| format!("there is no price for `{item}`, so the total leaves it out"))
            .collect();
        if regions.iter().all(|it| it != region) {
            warnings.push(format!("the rates are those of {}, and {region} costs more", regions[0]));
        }
        let lower_bound = !warnings.is_empty();
        let age = (now.to_zoned(TimeZone::UTC).date() - *date).get_days();
        if age > FRESH_DAYS {
            warnings
                .push(format!("the rates are from {date}, {age} days ago; MARCOT_RATES can name newer ones"));
        }
        let is_known = self.items.is_empty() || self.items.iter().any(|it| it.amount.is_some());
        let (total, region, rates_date) = (is_known.then(|| self.sum()), region.into(), date.to_string());
        Bill { items: self.items, total, lower_bound, region, rates_date, warnings }
    }
}

fn plus(a: Money, b: Money) -> Money {
    Money(a.0.saturating_add(b.0).normalize())
}

/// An architecture as Rust calls it. Which there are is not for marcot to say.
pub fn architecture(name: Option<&str>) -> String {
    match &*name.unwrap_or("aarch64").to_ascii_lowercase() {
        "arm" | "arm64" | "arm_64" => "aarch64".into(),
        "amd64" | "x86" | "x86-64" => "x86_64".into(),
        other => other.into(),
    }
}

pub fn estimate(request: &EstimateCost, rates: &Rates, now: Timestamp) -> Result<Bill> {
    let machine = Machine {
        size: Baseline::of(request.size)?,
        architecture: architecture(request.architecture.as_deref()),
    };
    let suspended = request.suspended.unwrap_or_default().0;
    let suspensions = u64::from(request.suspensions.unwrap_or((!suspended.is_zero()).into()));
    if suspensions == 0 && !suspended.is_zero() {
        return Err(Error::invalid("it is to be suspended for a time, and yet never suspended")
            .hint("leave out --suspensions, or --suspended"));
    }
    let (count, mut tally) = (u64::from(request.count.unwrap_or(1)), Tally::new(rates));
    for (what, times) in [
        (Use::Running(request.running.map_or(Duration::from_secs(3600), |it| it.0)), 1),
        (Use::Launch, 1),
        (Use::Suspension, suspensions),
        (Use::Resumption, suspensions),
        (Use::Stored(suspended), suspensions.min(1)),
    ] {
        tally.add("sandbox", &machine, (what, times * count, Basis::Projected));
    }
    for what in request.image.iter().flat_map(|kept| [Use::Build, Use::Stored(kept.0)]) {
        tally.add("image", &machine, (what, 1, Basis::Projected));
    }
    Ok(tally.bill(request.region.as_ref().unwrap_or(&rates.regions[0]), now))
}
