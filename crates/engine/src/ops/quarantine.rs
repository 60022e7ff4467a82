//! Quarantine. The marker comes first and the evidence last, so whoever finds the one without the other, after
//! a crash, goes on from there.

use marcot_api::{
    Code, Error, LifecycleKind, NodeFacts, NodeKind, Quarantine, QuarantineInfo, Result, SandboxInfo, State,
    Timestamp,
};
use marcot_backend::Remains;
use marcot_store::{NewNode, Node};

use super::control::Asked;
use super::describe::new_facts;
use crate::io::{Events, Io};
use crate::logbook::Logbook;
use crate::sandbox::{Found, Layer, Record, Sandbox};
use crate::wire::Order;
use crate::{Engine, short};

impl Record {
    pub(crate) fn mark_quarantine(&mut self, reason: String) {
        self.quarantine.get_or_insert(QuarantineInfo { reason, since: Timestamp::now(), evidence: None });
        self.disposable = false;
    }
}

impl Sandbox {
    pub(crate) fn require_free(&self) -> Result<()> {
        let Some(QuarantineInfo { reason, .. }) = &self.record.quarantine else { return Ok(()) };
        let name = &self.name;
        Err(Error::new(Code::Quarantined, format!("sandbox {name} is in quarantine: {reason}")).hint(format!(
            "`marcot diff`, `cat` and `export` read its evidence, and `marcot quarantine {name} --release` frees it"
        )))
    }
}

impl Engine {
    /// Refuses to let anything run on a node of a sandbox in quarantine, or ever on evidence.
    pub(crate) fn require_free(&self, node: &Node) -> Result<()> {
        self.stored(&node.sandbox)?.map_or(Ok(()), |maker| maker.require_free())?;
        if node.facts.kind == NodeKind::Evidence {
            return Err(Error::new(
                Code::Quarantined,
                format!("node {} is a quarantine's evidence", short(node.id)),
            )
            .hint("it can be read with `marcot diff`, `cat` and `export`, but not started"));
        }
        Ok(())
    }

    pub(super) async fn quarantine(&self, request: Quarantine, events: &Events) -> Result<SandboxInfo> {
        let name = &request.sandbox;
        if request.reason.trim().is_empty() {
            return Err(Error::invalid("a quarantine needs a reason").hint("give one with --reason"));
        }
        self.detach(name)?;
        loop {
            let Asked::AtRest(mut sandbox, _lock) = self.insist(name, request.clone().into(), events).await?
            else {
                continue;
            };
            if sandbox.record.quarantine.is_none() {
                sandbox.record.mark_quarantine(request.reason.clone());
                self.save_durably(&sandbox)?;
                Logbook::new(&sandbox).event(LifecycleKind::Quarantined, &request.reason);
            }
            break;
        }
        self.go_on_with_quarantine(name, events).await
    }

    /// Captures the evidence of a sandbox that is marked, at rest and still without. Describes any sandbox.
    pub(super) async fn go_on_with_quarantine(&self, name: &str, events: &Events) -> Result<SandboxInfo> {
        let mut has_visited = false;
        loop {
            let is_unfinished =
                |it: &Sandbox| it.record.quarantine.as_ref().is_some_and(|it| it.evidence.is_none());
            let seen = self.sandbox(name)?;
            if !is_unfinished(&seen) {
                return Ok(seen.info());
            }
            let (mut sandbox, lock) = match self.claim(name).await? {
                Found::Live(sandbox) => return Ok(sandbox.info()),
                Found::Held(sandbox, lock) if is_unfinished(&sandbox) => (sandbox, lock),
                Found::Held(..) => continue,
            };
            // Whatever is left of its layer is read whole, and no saved process is revived.
            let has_layer = !matches!(sandbox.record.layer, Layer::None | Layer::Machine)
                && marcot_backend::remains(sandbox.record.backend, &sandbox.dir.guest()) != Remains::Nothing;
            sandbox.record.layer = if has_layer { Layer::Kept } else { Layer::None };
            sandbox.record.enter(State::Stopped, Some("quarantined".into()));
            let head = self.store()?.read(|catalog| catalog.node(sandbox.head))?;
            if has_layer
                && head.facts.kind != NodeKind::Evidence
                && !std::mem::replace(&mut has_visited, true)
            {
                if let Err(error) = self.visit_held(&sandbox, lock, Order::Evidence, Io::step(events)).await {
                    events.notice(format!(
                        "the evidence lacks what changed after node {}: {error}",
                        short(head.id)
                    ));
                }
                continue;
            }
            self.seal_evidence(sandbox, head)?;
        }
    }

    /// Makes the head evidence, if no visit has, and tags it so that it outlives the sandbox.
    fn seal_evidence(&self, mut sandbox: Sandbox, head: Node) -> Result<()> {
        self.store()?.write(|catalog| {
            let Some(quarantine) = &mut sandbox.record.quarantine else { return Ok(()) };
            let Node { mut id, tree, image, .. } = head;
            if head.facts.kind != NodeKind::Evidence {
                let message = Some(quarantine.reason.clone());
                let facts = NodeFacts { message, ..new_facts(NodeKind::Evidence, &sandbox.name) };
                let node = NewNode {
                    parents: vec![id],
                    tree,
                    image,
                    machine: None,
                    sandbox: sandbox.id.clone(),
                    facts,
                };
                id = catalog.add_node(node)?.id;
                catalog.set_head(&sandbox.id, id)?;
            }
            quarantine.evidence = Some(id.to_string());
            catalog.set_tag(&format!("evidence-{}", short(id)), id, true)?;
            sandbox.save(catalog)
        })?;
        self.store()?.sync()
    }

    pub(super) async fn release(&self, name: &str, events: &Events) -> Result<SandboxInfo> {
        self.go_on_with_quarantine(name, events).await?;
        let (mut sandbox, _lock) = match self.claim(name).await? {
            Found::Held(sandbox, lock) if sandbox.record.quarantine.is_some() => (sandbox, lock),
            Found::Live(sandbox) if sandbox.record.quarantine.is_some() => {
                return Err(Error::new(Code::Busy, format!("{name} is still being stopped"))
                    .hint("try again in a moment"));
            }
            _ => return Err(Error::new(Code::InvalidState, format!("sandbox {name} is not in quarantine"))),
        };
        sandbox.record.quarantine = None;
        sandbox.record.reason = Some("released from quarantine".into());
        self.store()?.write(|catalog| {
            // The evidence stays on a branch of its own.
            let head = catalog.node(sandbox.head)?;
            if let (NodeKind::Evidence, Some(parent)) = (head.facts.kind, head.parents.first()) {
                sandbox.head = *parent;
            }
            catalog.set_head(&sandbox.id, sandbox.head)?;
            sandbox.save(catalog)
        })?;
        self.store()?.sync()?;
        Logbook::new(&sandbox).event(LifecycleKind::Released, "");
        Ok(sandbox.info())
    }

    fn save_durably(&self, sandbox: &Sandbox) -> Result<()> {
        self.store()?.write(|catalog| sandbox.save(catalog))?;
        self.store()?.sync()
    }
}
