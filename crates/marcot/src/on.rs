//! The places where marcots can be launched.

use std::fmt;
use std::str::FromStr;

use marcot_api::{Error, Result};

/// An engine that runs a whole marcot for each sandbox. It reads and prints as for `--on`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum On {
    /// The cluster and namespace of the kubeconfig's context.
    Kubernetes,
    /// AWS Lambda MicroVMs.
    Lambda,
}

impl On {
    /// The one that `MARCOT_ON` names.
    pub fn from_env() -> Result<Option<On>> {
        let name = std::env::var("MARCOT_ON").ok().filter(|name| !name.is_empty());
        name.map(|name| name.parse().map_err(|error: Error| error.context("MARCOT_ON"))).transpose()
    }
}

impl FromStr for On {
    type Err = Error;

    fn from_str(text: &str) -> Result<On> {
        [On::Kubernetes, On::Lambda].into_iter().find(|on| on.to_string() == text).ok_or_else(|| {
            Error::invalid(format!("`{text}` is no place for sandboxes")).hint("give kubernetes or lambda")
        })
    }
}

impl fmt::Display for On {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            On::Kubernetes => "kubernetes",
            On::Lambda => "lambda",
        })
    }
}
