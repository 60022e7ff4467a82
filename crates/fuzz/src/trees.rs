//! The objects of a tree, which get the right hashes whatever they hold. Each part is a count of references, the
//! numbers of the earlier parts that they lead to, and a payload. The last part is the root.
//!
//! Nobody may panic over them, and what a bundle's check accepts must be readable.

use marcot_store::{Hash, NodeId, Object, Store, TreeId};
use serde_json::json;

use crate::scratch::{Scratch, accepted, facts, read_tree, sample, with_store};
use crate::{SEPARATOR, bundles, length, split};

/// Returns the number of the object's part.
fn flatten(store: &Store, hash: Hash, parts: &mut Vec<Vec<u8>>) -> u8 {
    let object = store.get(hash).unwrap();
    let refs: Vec<u8> = object.refs.iter().map(|hash| flatten(store, *hash, parts)).collect();
    parts.push([&length(&refs)[..1], &refs, &object.payload].concat());
    u8::try_from(parts.len() - 1).unwrap()
}

pub fn seeds() -> Vec<Vec<u8>> {
    let scratch = Scratch::new();
    let batch = scratch.store.begin().unwrap();
    let seed = |devices| {
        let mut parts = Vec::new();
        flatten(&batch, sample(&batch, devices).0, &mut parts);
        parts.join(SEPARATOR)
    };
    // The second has a directory of several pages.
    vec![seed(1), seed(65)]
}

pub fn run(input: &[u8]) -> bool {
    let (mut objects, mut hashes) = (Vec::new(), Vec::<Hash>::new());
    for part in split(input) {
        let parsed = part.split_first().and_then(|(count, rest)| rest.split_at_checked((*count).into()));
        let (numbers, payload) = parsed.unwrap_or_default();
        let refs = numbers.iter().filter_map(|number| hashes.get(usize::from(*number)).copied()).collect();
        let object = Object { refs, payload: payload.into() };
        hashes.push(object.hash());
        objects.push(object);
    }
    let tree = TreeId(hashes[hashes.len() - 1]);
    let id = NodeId::from_bytes(*tree.0.as_bytes().first_chunk().unwrap());
    let mut frames = vec![
        format!("M{}", json!({"heads": [id], "tags": [], "requires": []})).into_bytes(),
        format!("N{}", json!({"id": id, "parents": [], "tree": tree, "image": tree, "facts": facts()}))
            .into(),
    ];
    for Object { refs, payload } in &objects {
        let count = u32::try_from(refs.len()).unwrap().to_le_bytes();
        let refs: Vec<u8> = refs.iter().flat_map(|hash| *hash.as_bytes()).collect();
        frames.push([&b"O"[..], &count, &length(payload), &refs, payload].concat());
    }
    with_store(|store| {
        let is_loaded = bundles::load(store, &bundles::assemble(frames.iter().map(Vec::as_slice)));
        let batch = store.begin().unwrap();
        for object in &objects {
            batch.put(&object.refs, &object.payload).unwrap();
        }
        let read = read_tree(&batch, tree);
        assert!(!is_loaded || read.is_ok(), "{read:?}");
        accepted(read);
        is_loaded
    })
}
