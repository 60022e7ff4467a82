//! A bundle: as it is if it starts like one, and otherwise as frames that are given lengths and a checksum.

use marcot_api::{BundleCreate, BundleLoad};
use marcot_store::sweep::Heap;
use marcot_store::{Catalog, Store};

use crate::scratch::{Scratch, accepted, commit, discard_store, read_tree, sample, with_store};
use crate::{SEPARATOR, length, split};

const MAGIC: &[u8] = b"marcot bundle 1\n";

/// Each frame is a tag and its body.
pub(crate) fn assemble<'a>(frames: impl IntoIterator<Item = &'a [u8]>) -> Vec<u8> {
    let mut bundle = MAGIC.to_vec();
    for (tag, body) in frames.into_iter().filter_map(<[u8]>::split_first) {
        bundle.extend([&[*tag][..], &length(body), body].concat());
    }
    let checksum = blake3::hash(&bundle);
    [&bundle[..], b"E\x20\0\0\0", checksum.as_bytes()].concat()
}

pub(crate) fn load(store: &Store, bundle: &[u8]) -> bool {
    accepted(store.read_bundle(&BundleLoad { trust_machine: true, ..Default::default() }, bundle)).is_some()
}

pub fn seeds() -> Vec<Vec<u8>> {
    let (scratch, mut bundle) = (Scratch::new(), Vec::new());
    let batch = scratch.store.begin().unwrap();
    let (tree, machine) = (sample(&batch, 0), batch.put(&[], b"memory").unwrap());
    let base = commit(&batch, tree, Vec::new(), None);
    let side = commit(&batch, tree, vec![base], None);
    let head = commit(&batch, tree, vec![base, side], Some(machine));
    batch.write(|catalog| catalog.set_tag("tag", head, false)).unwrap();
    let request = BundleCreate { references: vec!["tag".into()], machine: true, ..Default::default() };
    batch.write_bundle(&request, &mut bundle).unwrap();

    let (mut frames, mut rest) = (Vec::new(), &bundle[MAGIC.len()..]);
    while let [tag @ (b'M' | b'N' | b'O' | b'S'), a, b, c, d, after @ ..] = rest {
        let body;
        (body, rest) = after.split_at(u32::from_le_bytes([*a, *b, *c, *d]) as usize);
        frames.push([&[*tag], body].concat());
    }
    vec![frames.join(SEPARATOR), bundle]
}

pub fn run(input: &[u8]) -> bool {
    let bundle = if input.starts_with(b"marcot") { input.to_vec() } else { assemble(split(input)) };
    let is_loaded = with_store(|store| {
        if !load(store, &bundle) {
            assert_eq!((store.read(Catalog::node_count).unwrap(), store.survey().unwrap().1.len()), (0, 0));
            return false;
        }
        assert_eq!(store.fsck().unwrap().damage, []);
        for node in store.read(Catalog::all_nodes).unwrap() {
            read_tree(&store.begin().unwrap(), node.tree).unwrap();
            let ancestors = store.read(|catalog| catalog.ancestors(&node.parents, None)).unwrap();
            assert!(ancestors.iter().all(|ancestor| ancestor.seq < node.seq));
        }
        true
    });
    if is_loaded {
        discard_store();
    }
    is_loaded
}
