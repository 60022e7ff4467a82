//! `upgrade`.

use marcot_api::*;

use crate::Engine;
use crate::io::Events;

impl Engine {
    pub(super) async fn upgrade(&self, _: Upgrade, _: &Events) -> Result<Upgraded> {
        Err(Error::new(Code::Unsupported, "this build cannot upgrade"))
    }
}
