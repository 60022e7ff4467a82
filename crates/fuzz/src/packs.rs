//! The file of a store's one pack. Each object comes back right or not at all, and `fsck` names just the rest.

use std::collections::BTreeSet;
use std::path::PathBuf;

use marcot_api::Code;
use marcot_store::sweep::Heap;

use crate::scratch::{Scratch, commit, sample};

fn filled() -> Scratch {
    let scratch = Scratch::new();
    let batch = scratch.store.begin().unwrap();
    commit(&batch, sample(&batch, 10), Vec::new(), None);
    scratch
}

thread_local! {
    static FILLED: Scratch = filled();
}

fn pack(scratch: &Scratch) -> PathBuf {
    scratch.store.dir().join("packs/1")
}

pub fn seeds() -> Vec<Vec<u8>> {
    vec![std::fs::read(pack(&filled())).unwrap()]
}

pub fn run(input: &[u8]) -> bool {
    FILLED.with(|scratch @ Scratch { store, .. }| {
        std::fs::write(pack(scratch), input).unwrap();
        store.trim();
        let mut unreadable = BTreeSet::new();
        for listed in store.survey().unwrap().1 {
            match store.get(listed.hash) {
                Ok(object) => assert_eq!(object.hash(), listed.hash),
                Err(error) => {
                    assert!(error.code == Code::Corrupt && unreadable.insert(listed.hash.to_string()))
                }
            }
        }
        let damage = store.fsck().unwrap().damage;
        assert_eq!(BTreeSet::from_iter(damage.into_iter().map(|damage| damage.object)), unreadable);
        unreadable.is_empty()
    })
}
