//! Operations on the caller's own files, which the client makes out of those of the API.

use std::path::PathBuf;
use std::pin::Pin;

use marcot::api::operation::{Description, describe};
use marcot::api::{Error, Event, Result, SandboxInfo, Synced, Text};
use marcot::{Client, CopyFiles, Endpoint};
use marcot_dockerfile::{Build, Built};
use marcot_project::{Applied, Apply, Project, SyncDir};
use schemars::{JsonSchema, SchemaGenerator};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

type Work<'a> = Pin<Box<dyn Future<Output = Result<Value>> + Send + 'a>>;

macro_rules! operations {
    ($($name:literal: $request:ty => $reply:ty = $perform:path,)*) => {
        pub(crate) fn start<'a>(
            client: &'a Client,
            operation: &str,
            arguments: &'a str,
            report: impl FnMut(Event) + Send + 'static,
        ) -> Option<Work<'a>> {
            match operation {
                $($name => Some(Box::pin(async move {
                    let reply: $reply = $perform(client, crate::parse::<$request>(arguments)?, report).await?;
                    serde_json::to_value(reply).map_err(Error::internal)
                })),)*
                _ => None,
            }
        }

        /// The schemas of `marcot manifest`, and of the operations here.
        pub fn schemas() -> Value {
            let mut schemas = SchemaGenerator::default();
            let mut operations = describe(&mut schemas);
            $(operations.push(Description {
                name: $name,
                request: schemas.subschema_for::<$request>(),
                reply: schemas.subschema_for::<$reply>(),
            });)*
            json!({
                "operations": operations,
                "error": schemas.subschema_for::<Error>(),
                "event": schemas.subschema_for::<Event>(),
                "$defs": schemas.take_definitions(true),
            })
        }
    };
}

// These take the place of the API's operations that have the same name.
operations! {
    "create": Project => SandboxInfo = marcot_project::create,
    "apply": Apply => Applied = marcot_project::apply,
    "sync": SyncDir => Synced = marcot_project::sync,
    "build": Build => Built = marcot_dockerfile::build,
    "fs.copy_in": CopyIn => Copied = copy_in,
    "fs.copy_out": CopyOut => Copied = copy_out,
}

/// Copies a file or a directory of this program's into the sandbox, by the rules of `docker cp`.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
struct CopyIn {
    sandbox: String,
    source: PathBuf,
    destination: Text,
    /// Copies what a link at `source` points to.
    #[serde(default)]
    follow: bool,
    /// Keeps owners.
    #[serde(default)]
    owners: bool,
    /// Who writes. Default: the sandbox's user.
    user: Option<String>,
}

/// Copies a file or a directory out of the sandbox, by the rules of `docker cp`.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
struct CopyOut {
    sandbox: String,
    source: Text,
    destination: PathBuf,
    /// Copies what a link at `source` points to.
    #[serde(default)]
    follow: bool,
    /// Keeps owners.
    #[serde(default)]
    owners: bool,
}

#[derive(Serialize, JsonSchema)]
struct Copied {
    /// Of the files' content.
    size: u64,
    /// The node that copying in made, if history is on.
    node: Option<String>,
}

async fn copy(client: &Client, files: CopyFiles, report: impl FnMut(Event)) -> Result<Copied> {
    client.copy(files, report).await.map(|it| Copied { size: it.size, node: it.node })
}

async fn copy_in(client: &Client, request: CopyIn, report: impl FnMut(Event)) -> Result<Copied> {
    let CopyIn { sandbox, source, destination, follow, owners, user } = request;
    let (from, to) = (Endpoint::Host(source), Endpoint::Sandbox { name: sandbox, path: destination });
    copy(client, CopyFiles { from, to, follow, owners, user }, report).await
}

async fn copy_out(client: &Client, request: CopyOut, report: impl FnMut(Event)) -> Result<Copied> {
    let CopyOut { sandbox, source, destination, follow, owners } = request;
    let (from, to) = (Endpoint::Sandbox { name: sandbox, path: source }, Endpoint::Host(destination));
    copy(client, CopyFiles { from, to, follow, owners, user: None }, report).await
}
