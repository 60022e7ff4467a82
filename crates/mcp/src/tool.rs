//! The list of tools, and what all calls of them share.

use std::sync::{Mutex, PoisonError};

use marcot::api::{Code, Event, Inspect, List, Operation, SandboxInfo, Started};
use marcot::{Client, Error, Result};
use rmcp::RoleServer;
use rmcp::model::{CallToolResult, ContentBlock, JsonObject, ToolAnnotations};
use rmcp::service::RequestContext;
use schemars::JsonSchema;
use schemars::generate::SchemaSettings;
use serde::de::DeserializeOwned;
use serde_json::Value;

use crate::clip::clip;
use crate::{Config, Server, commands, files, history, sandboxes};

/// Marks the sandboxes that a model may see.
pub const LABEL: &str = "mcp";

/// A tool's arguments. Their doc comments are what the model reads.
pub trait Tool: DeserializeOwned + JsonSchema {
    async fn run(self, turn: &Turn) -> Result<String>;
}

/// What a tool may do, which clients use to decide whether to ask the user.
#[derive(PartialEq)]
enum Effect {
    Reads,
    /// What it changes can be undone.
    Changes,
    /// It also reaches the network.
    Reaches,
    Destroys,
}

macro_rules! tools {
    ($($name:literal: $arguments:ty, $effect:ident;)*) => {
        pub fn all() -> Vec<rmcp::model::Tool> {
            vec![$(describe::<$arguments>($name, Effect::$effect),)*]
        }

        impl Turn {
            pub async fn call(self, name: &str, arguments: JsonObject) -> Option<CallToolResult> {
                let result = match name {
                    $($name => self.perform::<$arguments>(arguments).await,)*
                    _ => return None,
                };
                Some(self.reply(result))
            }
        }
    };
}

tools! {
    "create": sandboxes::Create, Reaches;
    "list": sandboxes::List, Reads;
    "run": commands::Run, Reaches;
    "job": commands::Job, Changes;
    "read_file": files::Read, Reads;
    "write_file": files::Write, Changes;
    "edit_file": files::Edit, Changes;
    "history": history::History, Reads;
    "diff": history::Diff, Reads;
    "undo": history::Undo, Changes;
    "checkout": history::Checkout, Changes;
    "fork": sandboxes::Fork, Changes;
    "remove": sandboxes::Remove, Destroys;
}

/// Some models' APIs take only the plainest schemas: one type for each property, and no formats.
fn describe<T: Tool>(name: &'static str, effect: Effect) -> rmcp::model::Tool {
    let schema = SchemaSettings::default()
        .with(|it| it.meta_schema = None)
        .into_generator()
        .into_root_schema_for::<T>();
    let mut schema = schema.as_object().cloned().unwrap_or_default();
    let one_line = |text: &Value| text.as_str().unwrap_or_default().replace('\n', " ");
    let description = one_line(&schema.remove("description").unwrap_or_default());
    schema.remove("title");
    let properties = schema.entry("properties").or_insert_with(|| JsonObject::new().into());
    for property in properties.as_object_mut().into_iter().flat_map(|all| all.values_mut()) {
        property["description"] = one_line(&property["description"]).into();
        if let Some(kind) = property["type"].get(0).cloned() {
            property["type"] = kind;
        }
        property.as_object_mut().map(|it| it.remove("format"));
    }
    let hints =
        ToolAnnotations::new().read_only(effect == Effect::Reads).destructive(effect == Effect::Destroys);
    rmcp::model::Tool::new(name, description, schema)
        .with_annotations(hints.open_world(effect == Effect::Reaches))
}

/// One call of a tool.
pub struct Turn {
    server: Server,
    context: RequestContext<RoleServer>,
    /// What goes into the reply after the tool's own text.
    extras: Mutex<Vec<ContentBlock>>,
}

impl Turn {
    pub fn new(server: Server, context: RequestContext<RoleServer>) -> Turn {
        Turn { server, context, extras: Mutex::default() }
    }

    pub fn client(&self) -> &Client {
        &self.server.client
    }

    pub fn config(&self) -> &Config {
        &self.server.config
    }

    pub async fn cancelled(&self) {
        self.context.ct.cancelled().await;
    }

    pub fn add(&self, extra: ContentBlock) {
        self.extras.lock().unwrap_or_else(PoisonError::into_inner).push(extra);
    }

    pub fn note(&self, message: &str) {
        self.add(ContentBlock::text(format!("Note: {}", clip(message, 1000))));
    }

    /// Makes a call, and passes on its notices.
    pub async fn ask<O: Operation>(&self, request: O) -> Result<O::Reply> {
        let mut call = self.client().call(request);
        while let Some(event) = call.event().await {
            if let Event::Notice { message } = event {
                self.note(&message);
            }
        }
        call.reply().await
    }

    pub async fn sandboxes(&self) -> Result<Vec<SandboxInfo>> {
        Ok(self.ask(List { all: true, labels: vec![LABEL.into()], state: None }).await?.sandboxes)
    }

    /// A sandbox that the model may use. To it, the others do not exist.
    pub async fn sandbox(&self, name: &str) -> Result<SandboxInfo> {
        let found = match self.ask(Inspect { sandbox: name.into() }).await {
            Ok(info) if info.labels.contains_key(LABEL) => return Ok(info),
            Err(error) if error.code != Code::NotFound => error,
            _ => Error::new(Code::NotFound, format!("you have no sandbox named `{name}`"))
                .hint("`list` shows yours, and `create` makes one"),
        };
        Err(found.started(Started::No))
    }

    async fn perform<T: Tool>(&self, arguments: JsonObject) -> Result<String> {
        let tool = serde_json::from_value::<T>(arguments.into());
        tool.map_err(|error| Error::invalid(format!("wrong arguments: {error}")))?.run(self).await
    }

    fn reply(self, result: Result<String>) -> CallToolResult {
        let extras = self.extras.into_inner().unwrap_or_else(PoisonError::into_inner);
        let with = |text: String| [ContentBlock::text(text)].into_iter().chain(extras).collect();
        match result {
            Ok(text) => CallToolResult::success(with(text)),
            Err(error) => CallToolResult::error(with(explain(&error))),
        }
    }
}

/// A model must not take a failure of marcot for its command's output, nor believe that the work was done.
fn explain(error: &Error) -> String {
    let is_unclear =
        matches!(error.code, Code::Interrupted | Code::GuestFailed | Code::Internal | Code::Timeout);
    let verdict = match error.started {
        Some(Started::Yes) => "The command started, but its end is not known.",
        Some(Started::Unknown) => "It is not known whether the command ran; look before you repeat it.",
        None if is_unclear => "It is not known whether this took effect; look before you repeat it.",
        _ => "Nothing ran.",
    };
    let hint = error.hint.as_ref().map(|hint| format!("\nHint: {hint}")).unwrap_or_default();
    format!("{verdict} Error: {}{hint}", clip(&error.message, 2000))
}
