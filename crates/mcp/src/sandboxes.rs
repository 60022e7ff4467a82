//! Tools that make, list and remove sandboxes.

use marcot::api::{self, Code, ImageInspect, ImagePull, Options, SandboxInfo};
use marcot::{Error, Grant, Result};
use schemars::JsonSchema;
use serde::Deserialize;

use crate::clip::{clip, short};
use crate::tool::{LABEL, Tool, Turn};

fn summary(info: &SandboxInfo) -> String {
    let SandboxInfo { name, state, image, options, config, .. } = info;
    let dir = options.workdir.as_ref().or(config.workdir.as_ref()).map_or("/", String::as_str);
    let keeps = match info.history {
        api::History::Machine => "undo restores files and processes",
        api::History::Files => "undo restores files and ends processes",
        api::History::Manual | api::History::Off => "no undo",
    };
    format!("{name}: {state}, image {image}, directory {dir}, at node {}; {keeps}", short(&info.head))
}

/// Make a sandbox: an isolated Linux machine with its own files, in which the other tools work. It lasts until
/// you remove it.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Create {
    /// A container image, such as python:3.13-slim or node:22. Leave it out for the user's default.
    image: Option<String>,
    /// Letters, digits, `.`, `_` and `-`. Default: one is made up.
    name: Option<String>,
}

impl Turn {
    /// The settings of a sandbox are the user's, but its image is the model's choice, and gets nothing of the host.
    async fn admit(&self, image: &str) -> Result<()> {
        if Grant::for_image(image)?.is_some() {
            return Err(Error::new(
                Code::PermissionDenied,
                "an image cannot be a path on the user's machine",
            )
            .hint("name one in a registry, or leave it out"));
        }
        // A server fences its callers in by itself.
        if !self.client().is_remote() && self.ask(ImageInspect { image: image.into() }).await.is_err() {
            self.client().restricted([])?.send(ImagePull { image: image.into() }).await?;
        }
        Ok(())
    }
}

impl Tool for Create {
    async fn run(self, turn: &Turn) -> Result<String> {
        let default = &turn.config().default_image;
        let none =
            || Error::invalid("the user has set no default image").hint("name one, such as python:3.13-slim");
        let image = self.image.or(default.clone()).ok_or_else(none)?;
        let mut request =
            api::Create { name: self.name, options: turn.config().defaults.clone(), ..Default::default() };
        request.options.labels.entry(LABEL.into()).or_default();
        let node = api::Log { reference: Some(image.clone()), limit: Some(1), ..Default::default() };
        if default.as_ref() != Some(&image) {
            turn.admit(&image).await?;
        } else if turn.ask(ImageInspect { image: image.clone() }).await.is_err()
            && turn.ask(node).await.is_ok()
        {
            request.from = Some(image.clone());
        }
        request.image = request.from.is_none().then_some(image);
        let made = turn.ask(request).await.map_err(|error| match error.code {
            Code::AlreadyExists => error.hint("choose another name"),
            _ => error,
        })?;
        Ok(format!("Created {}", summary(&made)))
    }
}

/// List your sandboxes, among them those that the user has prepared for you.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct List {}

impl Tool for List {
    async fn run(self, turn: &Turn) -> Result<String> {
        let all = turn.sandboxes().await?;
        if all.is_empty() {
            return Ok("You have no sandbox yet; `create` makes one.".into());
        }
        Ok(clip(&all.iter().map(summary).collect::<Vec<_>>().join("\n"), 16_000))
    }
}

/// Copy a sandbox into a new, independent one, in a moment and however big it is. Use it to try two approaches
/// side by side, or to look at an earlier state while the original goes on.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Fork {
    /// The sandbox to copy.
    sandbox: String,
    /// A node's id from `history`, or `base` for the start. Default: the sandbox as it is now.
    node: Option<String>,
    /// The copy's name. Default: one is made up.
    name: Option<String>,
}

impl Tool for Fork {
    async fn run(self, turn: &Turn) -> Result<String> {
        let parent = turn.sandbox(&self.sandbox).await?;
        let reference = match self.node {
            Some(node) => turn.reference(&parent, &node).await?,
            None => parent.name,
        };
        let options = Options { labels: parent.labels, ..Options::default() };
        let made = turn.ask(api::Fork { reference, name: self.name, options, ..Default::default() }).await?;
        Ok(made.sandboxes.iter().map(|fork| format!("Created {}", summary(fork))).collect())
    }
}

/// End a sandbox's processes and remove it, when you have no more use for it. You cannot undo this.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Remove {
    /// The sandbox's name.
    sandbox: String,
}

impl Tool for Remove {
    async fn run(self, turn: &Turn) -> Result<String> {
        let sandbox = turn.sandbox(&self.sandbox).await?.name;
        turn.ask(api::Remove { sandbox, force: true, purge: false }).await?;
        Ok(format!("Removed {}", self.sandbox))
    }
}
