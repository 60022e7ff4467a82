//! The steps of a build that need no guest. A command's step is an `exec`, and its cache is `cache.put`.

use std::collections::BTreeMap;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::{ImageConfig, Text};

/// Gives a node with the files of an image in the store, and the same node for as long as that is cached.
#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct BuildFrom {
    /// An image's whole id. Default: the empty image.
    pub image: Option<String>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct BuildBase {
    pub node: String,
    pub config: ImageConfig,
    /// The image's `ExposedPorts`, `Volumes`, `Healthcheck`, `Shell` and `OnBuild`, as its configuration has them.
    pub other: BTreeMap<String, Value>,
}

/// Makes a node by copying into another, by the rules of a Dockerfile's COPY. If the same files have been copied
/// there before, whatever their times, it gives that node.
#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct BuildCopy {
    pub reference: String,
    /// With none, `to` is only made.
    pub sources: Vec<BuildSource>,
    /// An absolute path, which ends in `/` if it must be a directory.
    pub to: String,
    /// `USER[:GROUP]`. Default: each file keeps its owner.
    pub owner: Option<String>,
    pub mode: Option<u32>,
    /// A source that is a tar, compressed or not, stands for the directory that it holds.
    #[serde(default)]
    pub unpack: bool,
    #[serde(default)]
    pub no_cache: bool,
    /// The node's message.
    pub message: Option<String>,
}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[serde(tag = "from", rename_all = "snake_case", deny_unknown_fields)]
pub enum BuildSource {
    Node {
        reference: String,
        path: Text,
    },
    /// In a tree that `import` made. `name` is what a file is called in the destination.
    Import {
        tree: String,
        path: Text,
        name: Text,
    },
    Text {
        name: String,
        content: String,
    },
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct BuildStep {
    pub node: String,
    pub cached: bool,
}

/// Makes an image of a node's files with this configuration. The same node and configuration give the same image.
#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct BuildImage {
    pub reference: String,
    pub config: ImageConfig,
    /// As in [`BuildBase`].
    #[serde(default)]
    pub other: BTreeMap<String, Value>,
    pub author: Option<String>,
    #[serde(default)]
    pub names: Vec<String>,
}
