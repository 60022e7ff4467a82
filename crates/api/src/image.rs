//! Images, registries and guest kernels.

use std::collections::BTreeMap;
use std::fmt;
use std::path::PathBuf;

use jiff::Timestamp;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::Size;

/// When a registry is asked for an image.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum Pull {
    #[default]
    Missing,
    Always,
    Never,
}

/// What an image says about running it.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct ImageConfig {
    pub entrypoint: Vec<String>,
    pub cmd: Vec<String>,
    /// Each is `NAME=VALUE`.
    pub env: Vec<String>,
    pub user: Option<String>,
    pub workdir: Option<String>,
    pub stop_signal: Option<String>,
    pub labels: BTreeMap<String, String>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct ImageInfo {
    /// The digest of its configuration.
    pub id: String,
    pub names: Vec<String>,
    /// Of the manifest that it came with.
    pub digest: Option<String>,
    pub architecture: String,
    /// When it came into the store.
    pub added: Timestamp,
    /// Of its files.
    pub size: Size,
    /// The digests of its uncompressed layers.
    pub layers: Vec<String>,
    pub config: ImageConfig,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Images {
    pub images: Vec<ImageInfo>,
}

/// Brings an image of any form into the store.
#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct ImagePull {
    pub image: String,
}

/// Reads an OCI or Docker archive, an OCI directory, or any other local form of image.
#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct ImageLoad {
    pub source: String,
    /// In place of the names that it carries.
    pub name: Option<String>,
}

/// Lists images.
#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct ImageList {}

/// Describes an image in the store.
#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct ImageInspect {
    pub image: String,
}

/// Gives an image another name.
#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct ImageTag {
    pub image: String,
    pub name: String,
}

/// Drops a name, or by id all of an image's names. No sandbox or node changes.
#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct ImageRemove {
    pub image: String,
}

/// Drops images that have no name, and frees their space.
#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct ImagePrune {
    /// Also named ones that no sandbox uses.
    #[serde(default)]
    pub all: bool,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Pruned {
    pub removed: Vec<String>,
    pub freed: Size,
}

/// Writes an image out.
#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct ImageSave {
    pub image: String,
    /// `oci:DIR[:TAG]`, `oci-archive:FILE`, `docker-archive:FILE`, or a file, for an archive that is both.
    pub destination: String,
}

/// Sends an image to a registry.
#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct ImagePush {
    pub image: String,
    /// Default: its own name.
    pub destination: Option<String>,
}

/// Makes an image of a node's files.
#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Commit {
    pub reference: String,
    /// A name, or an `oci:` or archive form.
    pub image: String,
    /// As one layer, and not as one on top of the base's.
    #[serde(default)]
    pub squash: bool,
    #[serde(default)]
    pub push: bool,
    pub message: Option<String>,
}

/// Checks credentials with a registry, and keeps them.
#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Login {
    /// Default: Docker Hub.
    pub registry: Option<String>,
    pub username: String,
    pub password: Password,
}

/// Text that does not print.
#[derive(Clone, Default, Serialize, Deserialize, JsonSchema)]
pub struct Password(pub String);

impl fmt::Debug for Password {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Password(…)")
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct LoggedIn {
    pub registry: String,
    /// The file or the credential helper that has them.
    pub kept_in: String,
}

/// Forgets a registry's credentials.
#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Logout {
    pub registry: Option<String>,
}

/// Where a guest kernel comes from.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(tag = "from", rename_all = "snake_case", deny_unknown_fields)]
pub enum KernelSource {
    /// The distribution's package, or failing that the host's kernel.
    #[default]
    Auto,
    /// The distribution's package, through the host's package manager.
    Package {
        name: Option<String>,
    },
    /// A kernel that is installed on the host.
    Host {
        release: Option<String>,
    },
    /// A kernel image or package.
    File {
        path: PathBuf,
        sha256: Option<String>,
        modules: Option<PathBuf>,
    },
    Url {
        url: String,
        sha256: String,
    },
    /// A small kernel, compiled on the host from the distribution's source.
    Build {
        /// The source package. Without it or `path`, the newest.
        package: Option<String>,
        /// A directory, archive or package of the source.
        path: Option<PathBuf>,
        /// Options of Linux, each `y`, `n` or a number, over marcot's own.
        #[serde(default)]
        set: BTreeMap<String, String>,
    },
}

/// Installs a guest kernel, which new guests then use.
#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct KernelInstall {
    #[serde(default)]
    pub source: KernelSource,
}

/// Lists guest kernels.
#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct KernelList {}

/// Checks every installed kernel against its hashes.
#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct KernelVerify {}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct KernelInfo {
    pub id: String,
    pub release: String,
    pub source: String,
    pub modules: Vec<String>,
    pub size: Size,
    /// New guests use this one.
    pub current: bool,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Kernels {
    pub kernels: Vec<KernelInfo>,
}
