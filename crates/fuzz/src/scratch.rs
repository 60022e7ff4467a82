//! What the targets that need a store share.

use std::cell::Cell;

use marcot_api::{Code, NodeFacts, Result};
use marcot_image::erofs;
use marcot_store::{
    Batch, ByteString, Editor, Entry, Hash, Kind, Meta, NewNode, NodeId, Special, Store, Time, Totals, TreeId,
};
use serde_json::json;
use tempfile::TempDir;

/// A few bytes can describe a tree that takes hours to read.
const WORTH_READING: Totals = Totals { entries: 500, bytes: 256 << 10 };
/// How many inputs share a store.
const USES: u32 = 200;

pub struct Scratch {
    pub store: Store,
    uses: u32,
    _dir: TempDir,
}

impl Scratch {
    pub fn new() -> Scratch {
        let dir = TempDir::new().unwrap();
        Scratch { store: Store::open(dir.path()).unwrap(), uses: 0, _dir: dir }
    }
}

thread_local! {
    static IDLE: Cell<Option<Scratch>> = const { Cell::new(None) };
}

/// Lends a store, in which earlier inputs may have left objects.
pub fn with_store<T>(work: impl FnOnce(&Store) -> T) -> T {
    let mut scratch = IDLE.take().filter(|scratch| scratch.uses < USES).unwrap_or_else(Scratch::new);
    let outcome = work(&scratch.store);
    scratch.uses += 1;
    IDLE.set(Some(scratch));
    outcome
}

/// Makes the next input get a new store.
pub fn discard_store() {
    IDLE.take();
}

/// Bad input is never the product's own fault.
pub fn accepted<T>(outcome: Result<T>) -> Option<T> {
    outcome.inspect_err(|error| assert_ne!(error.code, Code::Internal, "{error}")).ok()
}

pub fn meta() -> Meta {
    let xattrs = [(ByteString::from("user.a"), ByteString::from("b"))].into();
    Meta { mode: 0o4755, uid: 70_000, gid: 1, mtime: Time { seconds: -1, nanos: 2 }, xattrs }
}

/// A tree with every kind of entry, and this many devices in one directory.
pub fn sample(batch: &Batch, devices: u32) -> TreeId {
    let mut editor = Editor::new(batch, None).unwrap();
    let mut sparse = batch.blob_writer();
    std::io::Write::write_all(&mut sparse, b"start").unwrap();
    sparse.hole(1 << 30).unwrap();
    editor.dir(b"dir", meta()).unwrap();
    let mut set = |path: &str, entry| editor.set(path.as_bytes(), entry).unwrap();
    set("dir/file", Entry::file(meta(), batch.put_blob(&b"line\n".repeat(20)).unwrap()));
    set("sparse", Entry::file(Meta::default(), sparse.finish().unwrap()));
    set("symlink", Entry::special(Meta::default(), Special::Symlink(ByteString::from("dir"))));
    for minor in 0..devices {
        set(&format!("dir/{minor}"), Entry::special(Meta::default(), Special::Char { major: 1, minor }));
    }
    editor.link(b"link", b"dir/file").unwrap();
    editor.finish().unwrap()
}

pub fn facts() -> NodeFacts {
    let facts =
        json!({"kind": "snapshot", "sandbox": "", "created": "2020-01-01T00:00:00Z", "architecture": ""});
    serde_json::from_value(facts).unwrap()
}

pub fn commit(batch: &Batch, tree: TreeId, parents: Vec<NodeId>, machine: Option<Hash>) -> NodeId {
    let node = NewNode { parents, tree, image: tree.0, machine, sandbox: String::new(), facts: facts() };
    batch.commit(|catalog| catalog.add_node(node)).unwrap().id
}

/// Reads all of a tree, which must hold what its root says, and hands it to those who convert trees. Says whether
/// it was small enough for that.
pub fn read_tree(batch: &Batch, tree: TreeId) -> Result<bool> {
    let (stated, mut found) = (batch.totals(tree)?, Totals::default());
    if stated.entries > WORTH_READING.entries || stated.bytes > WORTH_READING.bytes {
        return Ok(false);
    }
    batch.walk(tree, b"", |path, entry| {
        assert_eq!(batch.lookup(tree, path)?.as_ref(), Some(entry));
        accepted(batch.resolve(tree, path, true));
        found.entries += u64::from(!path.is_empty());
        let Kind::File(blob) = entry.kind else { return Ok(()) };
        let reader = batch.blob_reader(blob);
        for extent in reader.extents()?.into_iter().filter(|extent| !extent.hole) {
            let mut content = vec![0; extent.length.try_into().unwrap()];
            found.bytes += reader.read_at(&mut content, extent.offset)? as u64;
        }
        Ok(())
    })?;
    assert_eq!(found, stated);

    let mut copy = Editor::new(batch, None)?;
    accepted(batch.send(None, tree, &mut copy).and_then(|()| batch.distance(tree, copy.finish()?)));
    accepted(marcot_image::tar::export(batch, tree, &mut vec![0; 64 << 10][..]));
    if let Some(disk) = accepted(erofs::build(batch, tree)) {
        erofs::Disk::open(Store::clone(batch), disk)?.read_at(&mut [0; 4096], 0)?;
    }
    Ok(true)
}
