//! The AWS Lambda MicroVMs that sandboxes run on, and their images.

use jiff::Timestamp;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::Size;

/// Builds the image that MicroVMs start from, unless one with the same content is there.
#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct CloudBuild {
    /// The memory that is billed: 512M, 1g, 2g, 4g or 8g. Default: 2g.
    pub size: Option<Size>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct CloudImage {
    pub name: String,
    pub arn: String,
    /// As AWS calls it.
    pub state: String,
    pub created: Timestamp,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Microvm {
    pub id: String,
    /// None if no sandbox's record names it.
    pub sandbox: Option<String>,
    /// As AWS calls it.
    pub state: String,
    /// The name of its image.
    pub image: String,
    pub started: Timestamp,
}

/// Lists marcot's MicroVMs and their images. It resumes none.
#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct CloudList {
    /// Also those that are terminated.
    #[serde(default)]
    pub all: bool,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct CloudInventory {
    pub microvms: Vec<Microvm>,
    pub images: Vec<CloudImage>,
}

macro_rules! by_name {
    ($($(#[$doc:meta])* $name:ident,)*) => {$(
        $(#[$doc])*
        #[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
        #[serde(deny_unknown_fields)]
        pub struct $name {
            /// A sandbox's name, or the id of its MicroVM.
            pub name: String,
        }
    )*};
}

by_name! {
    /// Suspends a MicroVM with all its processes. The next use resumes it.
    CloudSuspend,
    /// Resumes a suspended MicroVM.
    CloudResume,
    /// Ends a MicroVM. Its sandbox comes back on another at the next use, with its files.
    CloudTerminate,
    /// Keeps a MicroVM from being suspended, until no command runs in its sandbox.
    CloudKeep,
}

/// Removes what no sandbox needs: stray MicroVMs, and images that have failed or are unused and a week old.
#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct CloudClean {
    /// Removes every sandbox, MicroVM and image.
    pub all: bool,
    /// Only says what would be removed.
    pub dry_run: bool,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct CloudResource {
    /// `sandbox`, `microvm`, `image`, `log_group` or `objects`.
    pub kind: String,
    pub name: String,
    /// Why it was removed, or left.
    pub reason: String,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct CloudCleaned {
    pub removed: Vec<CloudResource>,
    /// What is still there, and may cost money.
    pub left: Vec<CloudResource>,
    /// How many of those should have been removed, and could not be.
    pub failures: u32,
}
