//! Bundles: nodes, tags and their objects in one stream.

mod frames;
mod read;
mod write;

use marcot_api::{BundleInfo, NodeFacts, Size, TagInfo};
use serde::{Deserialize, Serialize};

pub(crate) use self::read::{MAX_NODE_BYTES, MAX_OBJECTS, check_ratio};
use crate::{Hash, NodeId, TreeId};

/// The version of the bundles that this build writes, and the newest that it reads.
pub const BUNDLE_VERSION: u32 = 1;

/// What loading a bundle did.
#[derive(Clone, Debug, PartialEq)]
pub struct Loaded {
    pub info: BundleInfo,
    /// How many nodes came without their machine state, because it was not trusted.
    pub untrusted_machines: u64,
}

#[derive(Serialize, Deserialize)]
pub(crate) struct Manifest {
    pub heads: Vec<NodeId>,
    pub tags: Vec<(String, NodeId)>,
    /// The nodes whose files the reader must have.
    pub requires: Vec<NodeId>,
}

#[derive(Serialize, Deserialize)]
pub(crate) struct BundledNode {
    pub id: NodeId,
    /// Those that the reader does not have are passed over.
    pub parents: Vec<NodeId>,
    pub tree: TreeId,
    pub image: Hash,
    pub machine: Option<Hash>,
    pub facts: NodeFacts,
}

impl Manifest {
    pub fn info(&self, nodes: usize, size: u64) -> BundleInfo {
        BundleInfo {
            heads: self.heads.iter().map(NodeId::to_string).collect(),
            tags: self
                .tags
                .iter()
                .map(|(name, node)| TagInfo { name: name.clone(), node: node.to_string() })
                .collect(),
            nodes: nodes as u64,
            size: Size(size),
        }
    }
}
