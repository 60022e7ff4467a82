//! `supervise`.

use marcot_api::*;

use crate::Engine;
use crate::io::Events;

impl Engine {
    pub(super) async fn supervise(&self, _: Supervise, _: &Events) -> Result<Supervised> {
        Err(Error::new(Code::Unsupported, "this build cannot supervise"))
    }
}
