//! The sizes that a MicroVM comes in.

use marcot_api::{Error, Result, Size};
use rust_decimal::Decimal;
use serde::{Deserialize, Serialize};

const MEBIBYTES: [u16; 5] = [512, 1024, 2048, 4096, 8192];
const MEBIBYTES_PER_CPU: u16 = 2048;
/// A guest has this many times what is billed.
const HEADROOM: u8 = 4;

/// The memory that is billed, in MiB.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Baseline(pub u16);

impl Baseline {
    const DEFAULT: Baseline = Baseline(2048);

    pub fn of(size: Option<Size>) -> Result<Baseline> {
        let Some(size) = size else { return Ok(Baseline::DEFAULT) };
        MEBIBYTES.into_iter().find(|it| u64::from(*it) << 20 == size.0).map(Baseline).ok_or_else(|| {
            Error::invalid(format!("no MicroVM has the size {size}")).hint("choose 512M, 1g, 2g, 4g or 8g")
        })
    }

    /// The smallest whose guest has this much.
    pub fn for_guest(memory: Option<Size>, cpus: Option<f64>) -> Result<Baseline> {
        if memory.is_none() && cpus.is_none() {
            return Ok(Baseline::DEFAULT);
        }
        let fits = |billed: &u16| {
            let guest = u32::from(*billed) * u32::from(HEADROOM);
            memory.is_none_or(|it| it.0 <= u64::from(guest) << 20)
                && cpus.is_none_or(|it| it <= f64::from(guest) / f64::from(MEBIBYTES_PER_CPU))
        };
        MEBIBYTES.into_iter().find(fits).map(Baseline).ok_or_else(|| {
            Error::invalid("no MicroVM is that large").hint("ask for --memory 32g and --cpus 16 at most")
        })
    }

    pub(crate) fn gigabytes(self) -> Decimal {
        Decimal::from(self.0) / Decimal::from(1024)
    }

    pub(crate) fn cpus(self) -> Decimal {
        Decimal::from(self.0) / Decimal::from(MEBIBYTES_PER_CPU)
    }
}
