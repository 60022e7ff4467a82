//! Lifecycle, supervisor and history.

#[allow(dead_code)]
mod io;

use std::path::{Path, PathBuf};

pub use io::{Caller, Io};
use marcot_api::{Code, Error, Request, Result};

#[derive(Clone)]
pub struct Engine;

pub fn default_home() -> Result<PathBuf> {
    Ok(PathBuf::new())
}

pub fn run_internal() {}

impl Engine {
    pub fn new(_: &Path) -> Result<Engine> {
        Ok(Engine)
    }

    pub async fn perform(self, _: Request, _: Io) -> Result<serde_json::Value> {
        Err(Error::new(Code::Unsupported, "this build has no engine"))
    }
}
