//! Names nodes, deletes them, and carries them between homes.

use marcot_api::{
    BundleCreate, BundleInfo, BundleLoad, NodeKind, Request, Result, Snapshot, Tag, TagInfo, Tags,
};
use marcot_store::NewNode;

use super::describe::new_facts;
use crate::io::{Events, Io};
use crate::link::Approach;
use crate::sandbox::Layer;
use crate::wire::{Order, typed};
use crate::{Engine, spec};

impl Engine {
    pub(super) fn tag(&self, request: Tag) -> Result<TagInfo> {
        let node = self.store()?.write(|catalog| {
            let node = catalog.resolve(&request.reference)?;
            catalog.set_tag(&request.name, node, request.force).map(|()| node)
        })?;
        self.store()?.sync()?;
        Ok(TagInfo { name: request.name, node: node.to_string() })
    }

    pub(super) fn tags(&self) -> Result<Tags> {
        let tags = self.store()?.read(|catalog| catalog.tags())?.into_iter();
        Ok(Tags { tags: tags.map(|(name, node)| TagInfo { name, node: node.to_string() }).collect() })
    }

    pub(super) fn delete_node(&self, reference: &str) -> Result<()> {
        let node = self.node(reference)?;
        self.stored(&node.sandbox)?.map_or(Ok(()), |maker| maker.require_free())?;
        self.store()?.write(|catalog| catalog.delete_node(node.id))
    }

    pub(super) async fn snapshot(&self, request: Snapshot, io: Io) -> Result<marcot_api::Node> {
        let name = request.sandbox.clone();
        if request.machine && request.files {
            return Err(marcot_api::Error::invalid("a snapshot cannot be both --machine and --files"));
        }
        // A suspended sandbox is all in its head, and need not be woken.
        if let Approach::Held(sandbox, _lock) = self.approach(&name).await?
            && sandbox.record.layer == Layer::Machine
            && !request.files
        {
            let facts =
                marcot_api::NodeFacts { message: request.message, ..new_facts(NodeKind::Snapshot, &name) };
            let node = self.store()?.write(|catalog| {
                let marcot_store::Node { id, tree, image, machine, .. } = catalog.node(sandbox.head)?;
                let node = catalog.add_node(NewNode {
                    parents: vec![id],
                    tree,
                    image,
                    machine,
                    sandbox: sandbox.id.clone(),
                    facts,
                })?;
                catalog.set_head(&sandbox.id, node.id).map(|()| node)
            })?;
            return self
                .blocking(move |engine| engine.store()?.sync().and_then(|()| engine.describe(&node)))
                .await;
        }
        if request.machine {
            spec::require_memory(&self.sandbox(&name)?.record.options, "snapshot --machine")?;
        }
        typed(self.visit(&name, Order::Api(Request::Snapshot(request)), io).await?)
    }

    pub(super) fn bundle_create(&self, request: &BundleCreate) -> Result<BundleInfo> {
        self.store()?.bundle_create(request)
    }

    pub(super) fn bundle_load(&self, request: &BundleLoad, events: &Events) -> Result<BundleInfo> {
        let loaded = self.store()?.bundle_load(request)?;
        if loaded.untrusted_machines > 0 {
            let count = loaded.untrusted_machines;
            events.notice(format!(
                "{count} nodes came without their machine state; --trust-machine takes it too"
            ));
        }
        Ok(loaded.info)
    }
}
