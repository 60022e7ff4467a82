//! A layer's tar, whose headers are given right checksums. It must come out again byte for byte, and lie over
//! another tree as a sound one.

use std::io::Write;

use marcot_image::tar::{Ending, Names, apply, export, import};
use tar::{Builder, EntryType, Header};

use crate::scratch::{Scratch, accepted, read_tree, sample, with_store};

fn header(kind: EntryType, size: usize) -> Header {
    let mut header = Header::new_gnu();
    header.set_entry_type(kind);
    header.set_size(size as u64);
    header
}

fn tar(fill: impl FnOnce(&mut Builder<Vec<u8>>) -> std::io::Result<()>) -> Vec<u8> {
    let mut builder = Builder::new(Vec::new());
    fill(&mut builder).unwrap();
    let mut tar = builder.into_inner().unwrap();
    // One block marks the end, and the fuzzer would spend its time on the other.
    tar.truncate(tar.len() - 512);
    tar
}

fn file(builder: &mut Builder<Vec<u8>>, path: &str, content: &[u8]) -> std::io::Result<()> {
    builder.append_data(&mut header(EntryType::Regular, content.len()), path, content)
}

pub fn seeds() -> Vec<Vec<u8>> {
    let (scratch, mut exported) = (Scratch::new(), Vec::new());
    let batch = scratch.store.begin().unwrap();
    export(&batch, sample(&batch, 1), &mut exported).unwrap();
    let whiteouts = tar(|it| {
        ["symlink/new", "dir/.wh..wh..opq", ".wh.link"].iter().try_for_each(|path| file(it, path, b""))
    });
    let long_names =
        tar(|it| it.append_link(&mut header(EntryType::Symlink, 0), "d/".repeat(60) + "l", "../".repeat(40)));
    let pax_sparse = tar(|it| {
        it.append_pax_extensions([
            ("GNU.sparse.size", &b"9000"[..]),
            ("GNU.sparse.map", b"10,2,8000,2"),
            ("mtime", b"-1.5"),
        ])?;
        file(it, "holes", b"abcd")
    });
    let gnu_sparse = tar(|it| {
        let mut header = header(EntryType::GNUSparse, 2);
        let gnu = header.as_gnu_mut().unwrap();
        gnu.set_real_size(9000);
        gnu.sparse[0].set_offset(4096);
        gnu.sparse[0].set_length(2);
        it.append_data(&mut header, "holes", &b"ab"[..])
    });
    vec![exported, whiteouts, long_names, pax_sparse, gnu_sparse]
}

pub fn run(input: &[u8]) -> bool {
    let mut tar = input.to_vec();
    for block in tar.as_chunks_mut::<512>().0.iter_mut().filter(|block| block[257..].starts_with(b"ustar")) {
        let mut header = Header::from_byte_slice(block).clone();
        header.set_cksum();
        *block = *header.as_bytes();
    }
    with_store(|store| {
        let batch = store.begin().unwrap();
        let layer = accepted(import(&batch, Ending::Any, |feed| Ok(feed.write_all(&tar)?)))?;
        let mut again = Vec::new();
        layer.write(&batch, &mut again).unwrap();
        assert!(again == tar);
        let tree = accepted(apply(&batch, &layer, Some(sample(&batch, 0)), Names::Whiteouts))?;
        Some(read_tree(&batch, tree).unwrap())
    })
    .is_some()
}
