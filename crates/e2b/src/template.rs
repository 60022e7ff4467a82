//! Templates: images, nodes, and snapshots, which are tags.

use axum::http::Uri;
use axum::response::Response;
use marcot::api::{DeleteTag, ImageInspect, ListTags, Log, Node, Snapshot, Tag};
use serde::Deserialize;
use serde_json::{Value, json};

use crate::control::Change;
use crate::failure::{Failure, Result, found};
use crate::sandbox::{Sandbox, random_hex};
use crate::{E2b, http, listing};

/// The snapshot `NAME:VERSION` is the tag `e2b.NAME.VERSION`.
const TAG_PREFIX: &str = "e2b.";
const DEFAULT_VERSION: &str = "default";
/// The message of a snapshot that its maker gave no name.
const UNNAMED: &str = "E2B snapshot";
const INTERPRETER: &str = "code-interpreter-v1";

/// What a template stands for.
#[derive(Default)]
pub struct Source {
    pub image: Option<String>,
    pub node: Option<String>,
    /// The node holds memory and processes.
    pub machine: bool,
}

fn tag_of(snapshot: &str) -> Option<String> {
    let (name, version) = snapshot.split_once(':').unwrap_or((snapshot, DEFAULT_VERSION));
    let is_word = |word: &str, more: &str| {
        !word.is_empty() && word.chars().all(|c| c.is_ascii_alphanumeric() || more.contains(c))
    };
    (is_word(name, "_-") && is_word(version, "_-.")).then(|| format!("{TAG_PREFIX}{name}.{version}"))
}

fn snapshot_info(tag: &str, node: &Node) -> Value {
    let id = tag.trim_start_matches(TAG_PREFIX).replacen('.', ":", 1);
    let names = Vec::from_iter((node.facts.message.as_deref() != Some(UNNAMED)).then_some(&id));
    json!({ "snapshotID": id, "names": names })
}

impl E2b {
    async fn node(&self, reference: Option<String>) -> Option<Node> {
        let log = Log { reference: Some(reference?), limit: Some(1), ..Log::default() };
        self.client.send(log).await.ok()?.nodes.pop()
    }

    /// A snapshot, an image that is here, a node, or else an image to be pulled.
    pub(crate) async fn resolve(&self, template: &str) -> Result<Source> {
        let name = match (template, &self.config.default_image) {
            ("base", Some(default)) => default,
            (name, _) => name,
        };
        let of_node = |node: Node| Source { node: Some(node.id), machine: node.machine, image: None };
        if let Some(node) = self.node(tag_of(name)).await {
            return Ok(of_node(node));
        }
        if self.client.send(ImageInspect { image: name.into() }).await.is_err() {
            if let Some(node) = self.node(Some(name.into())).await {
                return Ok(of_node(node));
            }
            // No registry is asked for a name that can only mean something of this server's.
            let remedy = match name {
                "base" => {
                    Some("name an image as the template, or give `marcot serve` a --default-image".into())
                }
                INTERPRETER => {
                    Some(format!("`marcot build -t {INTERPRETER} templates/code-interpreter` makes it"))
                }
                _ => name.ends_with(":default").then(|| "there is no such snapshot".into()),
            };
            if let Some(remedy) = remedy {
                return Err(Failure::not_found(format!("template {name} was not found: {remedy}")));
            }
        }
        Ok(Source { image: Some(name.into()), ..Source::default() })
    }

    pub(crate) async fn list_snapshots(&self, uri: &Uri) -> Result<Response> {
        #[derive(Deserialize)]
        struct Filter {
            #[serde(rename = "sandboxID")]
            sandbox: Option<String>,
            name: Option<String>,
        }
        let Filter { sandbox, name } = http::query(uri)?;
        let is_wanted = |tag: &str| match &name {
            Some(name) if name.contains(':') => tag_of(name).is_some_and(|it| it == tag),
            Some(name) => tag.starts_with(&format!("{TAG_PREFIX}{name}.")),
            None => tag.starts_with(TAG_PREFIX),
        };
        let mut items = Vec::new();
        for tag in self.client.send(ListTags {}).await?.tags {
            if is_wanted(&tag.name)
                && let Some(node) = self.node(Some(tag.node)).await
                && sandbox.as_ref().is_none_or(|sandbox| *sandbox == node.facts.sandbox)
            {
                items.push((node.facts.created, tag.name.clone(), snapshot_info(&tag.name, &node)));
            }
        }
        listing::page(uri, items)
    }

    pub(crate) async fn delete_snapshot(&self, id: &str) -> Result<()> {
        let missing = || Failure::not_found(format!("snapshot {id} was not found"));
        let name = tag_of(id).ok_or_else(missing)?;
        found(self.client.send(DeleteTag { name }).await)?.map(drop).ok_or_else(missing)
    }
}

impl Sandbox {
    /// With no word on `memory`, it keeps all that the backend can.
    pub async fn snapshot(&self, request: Change) -> Result<Value> {
        let message = request.name.as_ref().map_or(UNNAMED.into(), |name| format!("{UNNAMED} {name}"));
        let name = tag_of(&request.name.unwrap_or_else(|| random_hex()[..20].into())).ok_or_else(|| {
            Failure::invalid("a snapshot's name is NAME or NAME:VERSION, in letters, digits, `_` and `-`")
        })?;
        let (machine, files) = (request.memory == Some(true), request.memory == Some(false));
        let node =
            self.client.send(Snapshot { sandbox: self.id(), message: Some(message), machine, files }).await?;
        let tag = self.client.send(Tag { name, reference: node.id.clone(), force: true }).await?;
        Ok(snapshot_info(&tag.name, &node))
    }
}
