//! Nodes as the results of work.

use marcot_api::{Recall, Recalled, Remember, Result};

use crate::Engine;

impl Engine {
    pub(super) fn remember(&self, request: &Remember) -> Result<()> {
        self.store()?.begin()?.remember_node(&request.key, &self.node(&request.reference)?)
    }

    pub(super) fn recall(&self, request: &Recall) -> Result<Recalled> {
        Ok(Recalled { node: self.store()?.begin()?.recall_node(&request.key)?.map(|id| id.to_string()) })
    }
}
