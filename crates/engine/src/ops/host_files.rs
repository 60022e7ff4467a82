//! Volumes and models.

use marcot_api::{Done, Request, Result};
use marcot_model::Models;
use serde_json::Value;

use crate::io::Events;
use crate::{Engine, json};

impl Engine {
    pub(crate) fn models(&self, events: &Events) -> Models {
        Models::new(&self.home.root.join("models"), events.reporter())
    }

    /// Each sandbox that has a model, and that model.
    fn model_users(&self) -> Result<Vec<(String, String)>> {
        Ok(self.sandboxes()?.into_iter().filter_map(|it| Some((it.name, it.record.options.model?))).collect())
    }

    pub(super) fn perform_on_host_files(&self, request: Request, events: &Events) -> Result<Value> {
        use Request as R;
        let (done, models) = (|()| Done {}, self.models(events));
        match request {
            R::VolumeCreate(it) => json(self.create_volume(it)),
            R::VolumeList(_) => json(self.list_volumes()),
            R::VolumeInspect(it) => json(self.inspect_volume(&it.name)),
            R::VolumeRemove(it) => json(self.remove_volume(&it.name).map(done)),
            R::ModelPull(it) => json(models.pull(&it.model, &self.model_users()?)),
            R::ModelList(_) => json(models.list(&self.model_users()?)),
            R::ModelRemove(it) => json(models.remove(&it.model, &self.model_users()?).map(done)),
            R::ModelPrune(it) => json(models.prune(it.all, &self.model_users()?)),
            other => self.perform_on_images(other, events),
        }
    }
}
