//! What sandboxes on AWS Lambda MicroVMs cost.

use std::fmt;
use std::str::FromStr;

use rust_decimal::Decimal;
use schemars::JsonSchema;
use serde::{Deserialize, Deserializer, Serialize};

use crate::units::from_number_or_text;
use crate::{Error, Result, Size, Span};

/// US dollars. It reads as `0.25` or `$3`, and in JSON is a string, so that no digit is lost.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize)]
pub struct Money(pub Decimal);

impl FromStr for Money {
    type Err = Error;

    fn from_str(text: &str) -> Result<Money> {
        let digits = text.trim().strip_prefix('$').unwrap_or(text.trim());
        let is_plain = digits.bytes().all(|byte| byte.is_ascii_digit() || byte == b'.');
        let amount = digits.parse().ok().filter(|_| is_plain);
        amount.map(Money).ok_or_else(|| Error::invalid(format!("`{text}` is not US dollars, such as 0.25")))
    }
}

impl fmt::Display for Money {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        // What is too small for five places is still not nothing.
        let rounded = Some(self.0.round_dp(5)).filter(|it| !it.is_zero()).unwrap_or(self.0);
        f.pad(&format!("${}", rounded.normalize()))
    }
}

impl<'de> Deserialize<'de> for Money {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Money, D::Error> {
        from_number_or_text(deserializer)
    }
}

/// Works out what Lambda MicroVMs would cost. It asks nothing of AWS.
#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct EstimateCost {
    /// How long each MicroVM runs. Default: an hour.
    pub running: Option<Span>,
    /// How long each is suspended, in all.
    pub suspended: Option<Span>,
    /// How often each is suspended and resumed. Default: once if there is `suspended`.
    pub suspensions: Option<u32>,
    /// How many MicroVMs there are. Default: 1.
    pub count: Option<u32>,
    /// The memory that is billed: 512M, 1g, 2g, 4g or 8g. Default: 2g.
    pub size: Option<Size>,
    /// `aarch64`, the default, or `x86_64`.
    pub architecture: Option<String>,
    /// Default: the first one in the rate table.
    pub region: Option<String>,
    /// Adds the building of an image, and its storage for this long.
    pub image: Option<Span>,
}

/// Works out what the sandboxes on Lambda MicroVMs have cost, removed ones included.
#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct ReportCost {
    /// Only the sandboxes of these names, and no images.
    pub names: Vec<String>,
}

/// Where a quantity comes from.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum Basis {
    /// Clocks and counters.
    Measured,
    /// A plan, or what follows from the settings where nobody was looking.
    Projected,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct CostItem {
    /// The sandbox or the image.
    pub subject: String,
    /// `cpu`, `memory`, `snapshot_read`, `snapshot_write`, `snapshot_storage` or `build`.
    pub item: String,
    /// A decimal number.
    #[schemars(with = "String")]
    pub quantity: Decimal,
    pub unit: String,
    pub basis: Basis,
    /// US dollars, as a decimal number. None where there is no price, which does not mean that it is free.
    #[schemars(with = "Option<String>")]
    pub amount: Option<Money>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Bill {
    pub items: Vec<CostItem>,
    /// US dollars, as a decimal number: the sum of the items that have a price. None if there are only others.
    #[schemars(with = "Option<String>")]
    pub total: Option<Money>,
    /// The true total is higher, as `warnings` explains.
    pub lower_bound: bool,
    pub region: String,
    /// When the rates were read, as YYYY-MM-DD.
    pub rates_date: String,
    pub warnings: Vec<String>,
}
