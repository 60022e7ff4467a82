//! The `namespace` backend.

use std::path::Path;
use std::sync::Arc;

use marcot_api::{Check, Code, Error, Result};

use crate::{Host, Launch, Machine, Remains};

pub(crate) async fn launch(_: &Host, _: Launch) -> Result<Arc<dyn Machine>> {
    Err(Error::new(Code::Unsupported, "this build has no namespace backend"))
}

pub(crate) fn remains(_: &Path) -> Remains {
    Remains::Nothing
}

pub(crate) fn checks(_: &Host) -> Vec<Check> {
    Vec::new()
}

pub(crate) fn prepare_process() -> Result<()> {
    Ok(())
}

/// Removes a directory that may hold a guest's files, whoever owns them. Nothing there is no error.
pub fn remove_tree(path: &Path) -> Result<()> {
    match fs_err::remove_dir_all(path) {
        Err(error) if error.kind() != std::io::ErrorKind::NotFound => Err(error.into()),
        _ => Ok(()),
    }
}
