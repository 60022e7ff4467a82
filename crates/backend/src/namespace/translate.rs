//! Edits between a tree, which has the guest's ids, and the host's disk.
//!
//! What the host cannot hold gets a stand-in on the way out: another owner, an empty file for a device, no
//! attribute. On the way back, a stand-in that is still in its place becomes what the previous tree had.

use std::io;

use marcot_protocol::ByteString;
use marcot_protocol::edit::{Edit, Meta, Sink, Special, TreePath};
use marcot_store::{Entry, Kind, Store, TreeId};

use super::ids::{IdMap, Ids};

const WHITEOUT: Special = Special::Char { major: 0, minor: 0 };

const CAPABILITY_REVISION_2: u8 = 2;
const CAPABILITY_REVISION_3: u8 = 3;
/// Revision 3 appends the id of the root for whom the capabilities count.
const CAPABILITY_LENGTH_2: usize = 20;
const ACL_USER: u16 = 2;
const ACL_GROUP: u16 = 8;

type Direction = fn(&IdMap, u32) -> Option<u32>;

/// An attribute with the ids of the other side, if it can be had there. Those that mean something to the host
/// (`trusted.*`, security labels, overlayfs's own) never cross.
pub fn attribute(ids: &Ids, direction: Direction, name: &[u8], value: &[u8]) -> Option<Vec<u8>> {
    let mut value = value.to_vec();
    match name {
        b"security.capability" => {
            let root = match (*value.get(3)?, value.split_at_checked(CAPABILITY_LENGTH_2)?.1) {
                (CAPABILITY_REVISION_2, []) => 0,
                (CAPABILITY_REVISION_3, root) => u32::from_le_bytes(root.try_into().ok()?),
                _ => return None,
            };
            let root = direction(&ids.uids, root)?;
            value.truncate(CAPABILITY_LENGTH_2);
            value[3] = if root == 0 { CAPABILITY_REVISION_2 } else { CAPABILITY_REVISION_3 };
            value.extend((root != 0).then_some(root.to_le_bytes()).into_iter().flatten());
        }
        b"system.posix_acl_access" | b"system.posix_acl_default" => {
            // After the version, each entry is a tag, permissions and an id.
            for entry in value.get_mut(4..)?.as_chunks_mut::<8>().0 {
                let map = match u16::from_le_bytes([entry[0], entry[1]]) {
                    ACL_USER => &ids.uids,
                    ACL_GROUP => &ids.gids,
                    _ => continue,
                };
                let id = entry.last_chunk_mut()?;
                *id = direction(map, u32::from_le_bytes(*id))?.to_le_bytes();
            }
        }
        _ if name.starts_with(b"user.") && (ids.privileged || !name.starts_with(b"user.overlay.")) => {}
        _ => return None,
    }
    Some(value)
}

fn translate_attributes(ids: &Ids, direction: Direction, meta: &mut Meta) {
    meta.xattrs.retain(|name, value| {
        attribute(ids, direction, name, value).map(|other| *value = other.into()).is_some()
    });
}

fn meta_of(edit: &mut Edit) -> Option<(&TreePath, &mut Meta)> {
    match edit {
        Edit::Dir { path, meta }
        | Edit::File { path, meta }
        | Edit::Rewrite { path, meta }
        | Edit::Special { path, meta, .. }
        | Edit::Touch { path, meta } => Some((path, meta)),
        Edit::Remove { .. } | Edit::Hole(_) | Edit::Link { .. } | Edit::Graft { .. } => None,
    }
}

/// Whether this is a device that only real root could make.
fn needs_stand_in(ids: &Ids, special: &Special) -> bool {
    !ids.privileged && matches!(special, Special::Char { .. } | Special::Block { .. }) && *special != WHITEOUT
}

/// Takes edits of a tree, for a sink that writes to disk.
pub struct ToHost<'a, S> {
    pub ids: &'a Ids,
    pub sink: S,
}

impl<S: Sink> Sink for ToHost<'_, S> {
    fn edit(&mut self, mut edit: Edit) -> io::Result<()> {
        if let Some((_, meta)) = meta_of(&mut edit) {
            let host = |map: &IdMap, id| map.to_host(map.shown(id)).expect("a shown id is mapped");
            (meta.uid, meta.gid) = (host(&self.ids.uids, meta.uid), host(&self.ids.gids, meta.gid));
            translate_attributes(self.ids, IdMap::to_host, meta);
        }
        self.sink.edit(match edit {
            Edit::Special { path, special, meta } if needs_stand_in(self.ids, &special) => {
                Edit::File { path, meta }
            }
            edit => edit,
        })
    }

    fn data(&mut self, data: &[u8]) -> io::Result<()> {
        self.sink.data(data)
    }
}

/// Takes edits that were read from disk, for a sink that builds a tree.
pub struct ToGuest<'a, S> {
    ids: &'a Ids,
    sink: S,
    store: &'a Store,
    previous: TreeId,
    /// A file where there was a device. It is still that device unless content follows.
    device: Option<(TreePath, Meta, Special)>,
}

impl<'a, S: Sink> ToGuest<'a, S> {
    pub fn new(ids: &'a Ids, store: &'a Store, previous: TreeId, sink: S) -> Self {
        ToGuest { ids, sink, store, previous, device: None }
    }

    pub fn finish(mut self) -> io::Result<S> {
        self.settle(false)?;
        Ok(self.sink)
    }

    fn settle(&mut self, has_content: bool) -> io::Result<()> {
        match self.device.take() {
            Some((path, meta, _)) if has_content => self.sink.edit(Edit::File { path, meta }),
            Some((path, meta, special)) => self.sink.edit(Edit::Special { path, special, meta }),
            None => Ok(()),
        }
    }

    fn restore(&self, meta: &mut Meta, before: Option<&Meta>) {
        let guest = |map: &IdMap, id, before: Option<u32>| {
            let id = map.to_guest(id).unwrap_or(0);
            before.filter(|before| map.shown(*before) == id).unwrap_or(id)
        };
        meta.uid = guest(&self.ids.uids, meta.uid, before.map(|before| before.uid));
        meta.gid = guest(&self.ids.gids, meta.gid, before.map(|before| before.gid));
        translate_attributes(self.ids, IdMap::to_guest, meta);
        for (name, value) in before.iter().flat_map(|before| &before.xattrs) {
            if attribute(self.ids, IdMap::to_host, name, value).is_none() {
                meta.xattrs.entry(ByteString::clone(name)).or_insert_with(|| value.clone());
            }
        }
    }
}

impl<S: Sink> Sink for ToGuest<'_, S> {
    fn edit(&mut self, mut edit: Edit) -> io::Result<()> {
        self.settle(matches!(edit, Edit::Hole(_)))?;
        let Some((path, meta)) = meta_of(&mut edit) else { return self.sink.edit(edit) };
        let before = self.store.lookup(self.previous, path)?;
        self.restore(meta, before.as_ref().map(|before| &before.meta));
        match (edit, before) {
            (
                Edit::File { path, meta } | Edit::Rewrite { path, meta },
                Some(Entry { kind: Kind::Special(special), .. }),
            ) if needs_stand_in(self.ids, &special) => {
                self.device = Some((path, meta, special));
                Ok(())
            }
            (edit, _) => self.sink.edit(edit),
        }
    }

    fn data(&mut self, data: &[u8]) -> io::Result<()> {
        self.settle(!data.is_empty())?;
        if data.is_empty() { Ok(()) } else { self.sink.data(data) }
    }
}
