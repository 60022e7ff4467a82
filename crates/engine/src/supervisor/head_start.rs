//! Spares a new `namespace` guest the unpacking of a repository that is all but unpacked already.

use marcot_api::Backend;
use marcot_store::{Batch, Node, TreeId};

use super::Supervisor;
use crate::sandbox::Layer;

impl Supervisor {
    /// The files to start the guest on, if it is quicker to rewrite those into `head`'s; and a lease on them.
    /// They are those of a first node, so that no guest's work is kept alive by another's root.
    pub(super) fn head_start(&self, head: &Node) -> Option<(TreeId, Batch)> {
        let sandbox = self.sandbox().clone();
        let record = &sandbox.record;
        let is_first = head.parents.is_empty() && record.layer == Layer::None;
        // A rewrite leaves alone what is ignored or mounted over, and its writes count against a limit.
        let can_rewrite = sandbox.track(true).ok()??.ignore.is_empty() && record.options.disk.is_none();
        if record.backend != Backend::Namespace || !is_first || !can_rewrite {
            return None;
        }
        let lease = self.store().begin().ok()?;
        let fits = |tree| lease.read(|catalog| catalog.is_first_tree(tree, head.image)).unwrap_or(false);
        let tree = marcot_backend::namespace::near(&self.host, record.image_tree, head.tree, fits)?;
        Some((tree, lease))
    }
}
