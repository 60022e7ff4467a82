//! Keeps a hold up.

use std::time::Duration;

use marcot_api::{Code, Done, Event, Hold, Input, Result};
use tokio::sync::oneshot;
use tokio::task::JoinHandle;
use tokio::time::{sleep, timeout};

use super::opening;
use crate::{Call, Client};

const RETRY: Duration = Duration::from_millis(500);
/// How long a server that may be gone has to take the end.
const FAREWELL: Duration = Duration::from_secs(5);

/// Sandboxes that are made with its id as their `hold` are removed when it is dropped, or the program dies.
///
/// If the connection to a server is lost, it takes the hold up again.
pub struct Holder {
    id: String,
    alive: oneshot::Sender<()>,
    task: JoinHandle<()>,
}

impl Client {
    /// Starts a hold. [`Client::create`] does that by itself.
    pub async fn hold(&self) -> Result<Holder> {
        let (call, id) = self.take_hold(Hold { linger: self.is_remote(), id: None }).await?;
        let (alive, dropped) = oneshot::channel();
        Ok(Holder { task: tokio::spawn(keep(self.clone(), id.clone(), call, dropped)), id, alive })
    }

    /// Waits until the hold is in place. Returns the call that keeps it up, and its id.
    pub(crate) async fn take_hold(&self, request: Hold) -> Result<(Call<Done>, String)> {
        let pick = |event| if let Event::Holding { hold } = event { Some(hold) } else { None };
        opening(self.call(request), pick).await
    }
}

async fn keep(client: Client, id: String, mut call: Call<Done>, mut dropped: oneshot::Receiver<()>) {
    loop {
        tokio::select! {
            _ = &mut dropped => {
                let _ = call.input().send(Input::End).await;
                return drop(timeout(FAREWELL, call.reply()).await);
            }
            () = async { while call.event().await.is_some() {} } => {}
        }
        if !call.reply().await.is_err_and(|error| client.is_remote() && error.code != Code::NotFound) {
            return;
        }
        sleep(RETRY).await;
        call = client.call(Hold { linger: true, id: Some(id.clone()) });
    }
}

impl Holder {
    /// For [`api::Create::hold`](crate::api::Create::hold) and [`api::Fork::hold`](crate::api::Fork::hold).
    pub fn id(&self) -> &str {
        &self.id
    }

    /// Whether the server gave it up while it could not reach this program.
    pub fn has_ended(&self) -> bool {
        self.task.is_finished()
    }

    /// Ends the hold, and waits until that is known. Its sandboxes go a moment later.
    pub async fn end(self) {
        drop(self.alive);
        let _ = self.task.await;
    }
}
