//! Sizes, durations and signals, as people write them.

use std::borrow::Cow;
use std::fmt;
use std::str::FromStr;
use std::time::Duration;

use schemars::{JsonSchema, Schema, SchemaGenerator, json_schema};
use serde::{Deserialize, Deserializer, Serialize, Serializer};

use crate::{Error, Result};

/// Bytes. It reads as `512M`, `512MiB`, `2g` or `1.5GB`; every unit is a power of 1024.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize)]
pub struct Size(pub u64);

/// A duration. It reads as `30`, `30s`, `250ms`, `5m`, `1h30m` or `2d`, and is written as seconds.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Span(pub Duration);

/// A Linux signal. It reads as `TERM`, `SIGTERM`, `RTMIN+3` or `15`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
pub struct Signal(u8);

/// Splits a leading decimal number from what follows it.
fn number(text: &str) -> Option<(f64, &str)> {
    let end = text.find(|c: char| !c.is_ascii_digit() && c != '.').unwrap_or(text.len());
    Some((text[..end].parse().ok()?, text[end..].trim_start()))
}

impl FromStr for Size {
    type Err = Error;

    #[allow(clippy::cast_possible_truncation, reason = "checked to be in range; a part of a byte is dropped")]
    fn from_str(text: &str) -> Result<Size> {
        let parse = || {
            let (value, unit) = number(text.trim())?;
            let unit = unit.to_ascii_lowercase();
            let power = ["", "k", "m", "g", "t"].iter().zip(0..).find_map(|(prefix, power)| {
                let rest = unit.strip_prefix(prefix)?;
                (rest.is_empty() || rest == "b" || (power > 0 && (rest == "i" || rest == "ib")))
                    .then_some(power)
            })?;
            let bytes = value * 1024f64.powi(power);
            (bytes < 2f64.powi(62)).then_some(Size(bytes as u64))
        };
        parse().ok_or_else(|| Error::invalid(format!("`{text}` is not a size, such as 512M, 512MiB or 2g")))
    }
}

impl fmt::Display for Size {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let power = (self.0.max(1).ilog2() / 10).min(4);
        let value = format!("{:.1}", self.0 as f64 / (1u64 << (10 * power)) as f64);
        f.pad(&format!(
            "{} {}",
            value.trim_end_matches(".0"),
            ["B", "KiB", "MiB", "GiB", "TiB"][power as usize]
        ))
    }
}

impl FromStr for Span {
    type Err = Error;

    fn from_str(text: &str) -> Result<Span> {
        const UNITS: [(&str, f64); 5] =
            [("ms", 0.001), ("s", 1.0), ("m", 60.0), ("h", 3600.0), ("d", 86400.0)];
        const CENTURY: f64 = 100.0 * 365.0 * 86400.0;
        let parse = || {
            let (mut rest, mut seconds) = (text.trim(), 0.0);
            if let (bare, "") = number(rest)? {
                (rest, seconds) = ("", bare);
            }
            while !rest.is_empty() {
                let (value, after) = number(rest)?;
                let (unit, factor) = UNITS.iter().find(|(unit, _)| after.starts_with(unit))?;
                seconds += value * factor;
                rest = after[unit.len()..].trim_start();
            }
            (seconds <= CENTURY).then(|| Span(Duration::from_secs_f64(seconds)))
        };
        parse().ok_or_else(|| {
            Error::invalid(format!("`{text}` is not a duration, such as 30, 30s, 5m or 1h30m"))
        })
    }
}

impl fmt::Display for Span {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let seconds = self.0.as_secs();
        let text = match seconds {
            0 => format!("{}ms", self.0.as_millis()),
            1..60 => format!("{}s", format!("{:.1}", self.0.as_secs_f64()).trim_end_matches(".0")),
            _ => [(seconds / 3600, "h"), (seconds / 60 % 60, "m"), (seconds % 60, "s")]
                .iter()
                .filter(|(count, _)| *count > 0)
                .map(|(count, unit)| format!("{count}{unit}"))
                .collect(),
        };
        f.pad(&text)
    }
}

impl Serialize for Span {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.serialize_f64(self.0.as_secs_f64())
    }
}

const SIGNALS: [&str; 31] = [
    "HUP", "INT", "QUIT", "ILL", "TRAP", "ABRT", "BUS", "FPE", "KILL", "USR1", "SEGV", "USR2", "PIPE",
    "ALRM", "TERM", "STKFLT", "CHLD", "CONT", "STOP", "TSTP", "TTIN", "TTOU", "URG", "XCPU", "XFSZ",
    "VTALRM", "PROF", "WINCH", "IO", "PWR", "SYS",
];

impl Signal {
    pub const HUP: Signal = Signal(1);
    pub const INT: Signal = Signal(2);
    pub const KILL: Signal = Signal(9);
    pub const TERM: Signal = Signal(15);

    pub fn number(self) -> u8 {
        self.0
    }
}

impl FromStr for Signal {
    type Err = Error;

    fn from_str(text: &str) -> Result<Signal> {
        let upper = text.trim().to_ascii_uppercase();
        let name = upper.strip_prefix("SIG").unwrap_or(&upper);
        let relative = |base: &str, number: u8| match name.strip_prefix(base)? {
            "" => Some(number),
            offset => number.checked_add_signed(offset.parse().ok()?),
        };
        (1..)
            .zip(SIGNALS)
            .find_map(|(number, known)| (known == name).then_some(number))
            .or_else(|| relative("RTMIN", 34).or(relative("RTMAX", 64)).or(name.parse().ok()))
            .filter(|number| (1..=64).contains(number))
            .map(Signal)
            .ok_or_else(|| Error::invalid(format!("`{text}` is not a signal, such as TERM, SIGKILL or 2")))
    }
}

pub(crate) fn from_number_or_text<'de, D, T>(deserializer: D) -> Result<T, D::Error>
where
    D: Deserializer<'de>,
    T: FromStr<Err = Error>,
{
    let text = match serde_json::Value::deserialize(deserializer)? {
        serde_json::Value::String(text) => text,
        other => other.as_f64().map_or_else(|| other.to_string(), |number| number.to_string()),
    };
    text.parse::<T>().map_err(serde::de::Error::custom)
}

/// In JSON each of these is a number, or text as on the command line.
macro_rules! number_or_text {
    ($($name:ident: $description:literal),*) => {$(
        impl<'de> Deserialize<'de> for $name {
            fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
                from_number_or_text(deserializer)
            }
        }

        impl JsonSchema for $name {
            fn schema_name() -> Cow<'static, str> {
                stringify!($name).into()
            }

            fn json_schema(_: &mut SchemaGenerator) -> Schema {
                json_schema!({ "type": ["number", "string"], "description": $description })
            }
        }
    )*};
}

number_or_text!(
    Size: "Bytes, or text such as 512M.",
    Span: "Seconds, or text such as 1h30m.",
    Signal: "A signal's number, or its name."
);

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sizes_read_in_every_spelling() {
        for text in ["512M", "512MiB", "512mb", "0.5g", "536870912", "512 Mi"] {
            assert_eq!(text.parse(), Ok(Size(512 << 20)), "{text}");
        }
        for text in ["", "M", "-1", "1x", "1ib", "1,5g", "99999999999T"] {
            assert!(text.parse::<Size>().is_err(), "{text}");
        }
        assert_eq!(
            [Size(0), Size(1536), Size(2 << 30)].map(|size| size.to_string()),
            ["0 B", "1.5 KiB", "2 GiB"]
        );
    }

    #[test]
    fn durations_read_in_every_spelling() {
        for (text, millis) in [("30", 30_000), ("0.5s", 500), ("250ms", 250), ("1h30m", 5_400_000)] {
            assert_eq!(text.parse(), Ok(Span(Duration::from_millis(millis))), "{text}");
        }
        for text in ["", "s", "-1", "1h30", "5 minutes", "99999999999d"] {
            assert!(text.parse::<Span>().is_err(), "{text}");
        }
        assert_eq!(Span(Duration::from_secs(5400)).to_string(), "1h30m");
    }

    #[test]
    fn a_tiny_duration_survives_json() {
        let span = Span(Duration::from_nanos(250));
        assert_eq!(serde_json::from_str::<Span>(&serde_json::to_string(&span).unwrap()).unwrap(), span);
    }

    #[test]
    fn signals_read_by_name_and_number() {
        for (text, number) in [("term", 15), ("SIGKILL", 9), ("2", 2), ("SIGRTMIN+3", 37), ("RTMAX", 64)] {
            assert_eq!(text.parse(), Ok(Signal(number)), "{text}");
        }
        assert!("0".parse::<Signal>().is_err() && "SIGFOO".parse::<Signal>().is_err());
    }
}
