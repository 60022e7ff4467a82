//! Operations for a caller who is not the host's user, such as a client of `marcot serve`.

mod grants;
mod needs;
mod spool;

use std::sync::Arc;
use std::time::Duration;

use marcot_api::{Options, Request, Result, Started};
use marcot_image::Fence;
use serde_json::Value;

pub use self::grants::Grant;
pub(crate) use self::grants::Grants;
pub use self::spool::STREAM;
use self::spool::Spool;
use crate::{Engine, Io};

/// A server that has had no call for so long lets go of what a busy time made it hold.
const QUIET: Duration = Duration::from_secs(10);

impl Engine {
    /// The same home, for a caller who gets nothing of the host but what is granted.
    pub fn restricted(&self, grants: Vec<Grant>) -> Engine {
        let grants = Grants { granted: grants, within: self.grants.clone() };
        Engine { grants: Some(Arc::new(grants)), ..self.clone() }
    }

    /// As [`Engine::perform`], but within the grants, if there are any.
    pub async fn serve(self, mut request: Request, io: Io) -> Result<Value> {
        if self.grants.is_none() {
            return Box::pin(self.perform(request, io)).await;
        }
        let runs_command = matches!(request, Request::Run(_) | Request::Exec(_));
        let refused =
            |error: marcot_api::Error| if runs_command { error.started(Started::No) } else { error };
        self.admit_request(&request).map_err(refused)?;
        let store = self.store.clone();
        let reply = match Spool::for_request(&self, &mut request)? {
            Some(spool) => Box::pin(spool.perform(self, request, io)).await,
            None => Box::pin(self.perform(request, io)).await,
        };
        store.get().inspect(|store| store.rest_after(QUIET));
        reply
    }

    /// Fails unless the grants cover a request. A client that passes requests on to other marcots asks this
    /// itself, since those know nothing of its caller.
    pub fn admit_request(&self, request: &Request) -> Result<()> {
        self.grants.as_ref().map_or(Ok(()), |grants| grants.cover(needs::of_request(self, request)?))
    }

    /// The same for the settings of a sandbox that the caller is to make or to use, inherited ones and defaults
    /// included.
    pub fn admit_options(&self, options: &Options) -> Result<()> {
        self.grants.as_ref().map_or(Ok(()), |grants| grants.cover(needs::of_options(options)?))
    }

    pub(crate) fn fence(&self) -> Fence {
        let lacks = |grant| self.grants.as_ref().is_some_and(|grants| !grants.has(&grant));
        Fence {
            anonymous: lacks(Grant::RegistryCredentials),
            reaches: lacks(Grant::HostNetwork).then_some(marcot_gateway::is_public),
        }
    }
}
