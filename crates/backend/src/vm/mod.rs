//! The `vm` backend.

use std::path::Path;
use std::sync::Arc;

use marcot_api::{Check, Code, Error, Result};

use crate::{Host, Launch, Machine, Remains};

pub(crate) async fn launch(_: &Host, _: Launch) -> Result<Arc<dyn Machine>> {
    Err(Error::new(Code::Unsupported, "this build has no vm backend"))
}

pub(crate) fn remains(_: &Path) -> Remains {
    Remains::Nothing
}

pub(crate) fn checks(_: &Host) -> Vec<Check> {
    Vec::new()
}
