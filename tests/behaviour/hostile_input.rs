//! Decompression bombs and trees a million deep, at each door. Each is refused by name and leaves nothing.
//!
//! No test looks at a clock. Where it can, the input breaks off after the place at which it must be refused, so
//! that reading on gives another error.

use std::fs;

use marcot_store::{Batch, Directory, Hash, NewNode, Remote, Store, TreeId};
use serde_json::{Value, json};
use tar::{EntryType, Header};

use crate::harness::*;

cases! {
    [HOST]
        a_compressed_bomb_is_no_root_layer_or_archive,
        a_path_a_million_deep_is_in_no_root_or_layer,
        a_tar_is_refused_where_it_gets_too_deep,
        a_bomb_comes_in_by_no_bundle_or_remote,
        a_deep_tree_comes_in_by_no_bundle_or_remote,
        a_huge_file_of_a_remote_is_not_read_whole;
    [BACKENDS_AS_ROOT] an_upload_that_is_too_deep_or_too_large_harms_nothing;
    [NAMESPACE]
        a_deep_tree_in_a_guest_fails_its_captures_until_it_is_gone,
        a_guests_huge_hole_costs_the_store_nothing;
}

const MILLION: usize = 1_000_000;
const TERABYTE: u64 = 1 << 40;

/// Of the trees that take an object or a directory for each level. It is past every limit, and `make test-deep`
/// makes it a million.
fn depth() -> usize {
    std::env::var("MARCOT_DEPTH").map_or(11_000, |depth| depth.parse().unwrap())
}

fn assert_empty(t: &World) {
    let checked: Checked = t.marcot("fsck").data();
    assert_eq!((checked.objects, checked.nodes), (0, 0));
}

fn header(kind: EntryType, size: u64) -> Header {
    let mut header = Header::new_gnu();
    header.set_path("file").unwrap();
    header.set_entry_type(kind);
    header.set_size(size);
    header.set_mode(0o755);
    header.set_mtime(0);
    header.set_cksum();
    header
}

/// A tar of directories, each so many levels deep.
fn directories(depths: impl IntoIterator<Item = usize>) -> Vec<u8> {
    let mut tar = tar::Builder::new(Vec::new());
    for path in depths.into_iter().map(|depth| "d/".repeat(depth)) {
        tar.append_pax_extensions([("path", path.as_bytes())]).unwrap();
        tar.append(&header(EntryType::Directory, 0), &[][..]).unwrap();
    }
    tar.into_inner().unwrap()
}

/// An image in the directory `name`, whose one layer is the file `layer`.
fn layout(t: &World, name: &str, layer: &str) -> String {
    let dir = t.dir.join(name);
    let image = Image::one_binary().write(&dir);
    let blob = |of: &Value| dir.join("blobs").join(of["digest"].as_str().unwrap().replace(':', "/"));
    let put = |of: &mut Value, bytes: &[u8]| {
        (of["digest"], of["size"]) = (json!(format!("sha256:{}", sha256(bytes))), json!(bytes.len()));
        fs::write(blob(of), bytes).unwrap();
    };
    let read = |path| serde_json::from_slice::<Value>(&fs::read(path).unwrap()).unwrap();
    let mut index = read(dir.join("index.json"));
    let mut manifest = read(blob(&index["manifests"][0]));
    put(&mut manifest["layers"][0], &t.read(layer));
    put(&mut index["manifests"][0], manifest.to_string().as_bytes());
    fs::write(dir.join("index.json"), index.to_string()).unwrap();
    image
}

fn a_compressed_bomb_is_no_root_layer_or_archive(t: &World) {
    t.use_own_home("home");
    t.write("header", header(EntryType::Regular, TERABYTE).as_bytes());
    t.host_sh("gzip < header > start.gz; zstd -q header; head -c 32M /dev/zero | tee zeros | gzip > zeros.gz; zstd -q zeros");
    // Both formats let streams follow one another.
    t.write("bomb.gz", [t.read("start.gz"), t.read("zeros.gz").repeat(64)].concat());
    t.write("bomb.zst", [t.read("header.zst"), t.read("zeros.zst").repeat(64), b"rubbish".into()].concat());
    for image in ["rootfs:bomb.gz", &layout(t, "image", "bomb.zst"), "oci-archive:bomb.zst"] {
        let error = t.marcot(["image", "load", image]).fails(Code::LimitExceeded, "256 times its size");
        assert_has!(error.hint.unwrap(), "uncompressed");
    }
    assert_empty(t);
}

fn a_path_a_million_deep_is_in_no_root_or_layer(t: &World) {
    t.use_own_home("home");
    t.write("deep.tar", directories([MILLION]));
    for image in ["rootfs:deep.tar", &layout(t, "image", "deep.tar")] {
        t.marcot(["image", "load", image]).fails(Code::LimitExceeded, "2048 directories deep");
    }
    assert_empty(t);
}

/// The whole tar of a tree a million deep has a terabyte of paths.
fn a_tar_is_refused_where_it_gets_too_deep(t: &World) {
    t.use_own_home("home");
    let tar = directories(1..2100);
    t.write("deep.tar", &tar[..tar.len() - 3000]);
    t.marcot("image load rootfs:deep.tar").fails(Code::LimitExceeded, "2048 directories deep");
    assert_empty(t);
}

/// Writes `NAME.bundle`, and the remote `NAME`, whose tag `it` has what `make` returns as its tree and image.
fn publish(t: &World, name: &str, make: impl FnOnce(&Batch) -> (Hash, Hash)) {
    let store = Store::open(&t.dir.join(format!("{name}.store"))).unwrap();
    let batch = store.begin().unwrap();
    let (tree, image) = make(&batch);
    let facts = json!({"kind": "base", "sandbox": "", "created": Timestamp::now(), "architecture": ""});
    let facts = serde_json::from_value(facts).unwrap();
    let node =
        NewNode { parents: vec![], tree: TreeId(tree), image, machine: None, sandbox: String::new(), facts };
    batch.commit(|catalog| catalog.set_tag("it", catalog.add_node(node)?.id, false)).unwrap();

    let (references, file) = (vec!["it".to_owned()], t.dir.join(format!("{name}.bundle")));
    store
        .bundle_create(&BundleCreate { file, references: references.clone(), ..Default::default() })
        .unwrap();
    let remote = Remote::new(name, Box::new(Directory(t.dir.join(name))), std::sync::Arc::new(drop));
    store.push(&remote, &Push { references, ..Default::default() }).unwrap();
}

fn empty_tree(batch: &Batch) -> Hash {
    marcot_store::Editor::new(batch, None).unwrap().finish().unwrap().0
}

fn a_bomb_comes_in_by_no_bundle_or_remote(t: &World) {
    t.use_own_home("home");
    publish(t, "bomb", |batch| {
        let zeros = vec![0; marcot_store::MAX_OBJECT];
        let objects = Vec::from_iter((0..8).map(|less| batch.put(&[], &zeros[less..]).unwrap()));
        (empty_tree(batch), batch.put(&objects, b"").unwrap())
    });
    for words in ["bundle load bomb.bundle", "fetch ./bomb it"] {
        t.marcot(words).fails(Code::LimitExceeded, "8192 times its size");
    }
    assert_empty(t);
}

/// Unsigned LEB128.
fn number(number: usize) -> Vec<u8> {
    let (low, rest) = (number.to_le_bytes()[0], number >> 7);
    if rest == 0 { vec![low] } else { [vec![low | 0x80], self::number(rest)].concat() }
}

/// A tree of one directory in another, as `docs/formats.md` has it. Each says that it is at most `admitted` deep.
fn chain(batch: &Batch, admitted: usize) -> Hash {
    const META: [u8; 7] = [0; 7];
    let (mut entry, mut below) = ([&b"d\0"[..], &META].concat(), None);
    for height in (1..=depth()).map(|height| number(height.min(admitted))) {
        below = Some(batch.put(below.as_slice(), &[b"L\x01\x01d", &entry[..]].concat()).unwrap());
        entry = [&b"d\x01"[..], &height, b"\0", &height, b"\0", &META].concat();
    }
    batch.put(below.as_slice(), &[b"T", &entry[..]].concat()).unwrap()
}

fn a_deep_tree_comes_in_by_no_bundle_or_remote(t: &World) {
    t.use_own_home("home");
    for (name, admitted) in [("frank", usize::MAX), ("lying", 2000)] {
        publish(t, name, |batch| (chain(batch, admitted), empty_tree(batch)));
    }
    t.marcot("bundle load frank.bundle").fails(Code::LimitExceeded, "more than 2048 deep");
    t.marcot("fetch ./frank it").fails(Code::LimitExceeded, "more than 2048 deep");
    t.marcot("bundle load lying.bundle").fails(Code::Corrupt, "is not what refers to it says");
    t.marcot("fetch ./lying it").fails(Code::LimitExceeded, "more than 10240 deep");
    assert_empty(t);
}

fn a_huge_file_of_a_remote_is_not_read_whole(t: &World) {
    t.use_own_home("home");
    publish(t, "remote", |batch| (empty_tree(batch), empty_tree(batch)));
    // A fetch reads these from the last to the first.
    for file in ["indexes/", "deliveries/", "nodes/", "tags/", "format"] {
        t.host_sh(&format!("truncate -s 1G remote/{file}*"));
        assert_has!(t.marcot("fetch ./remote it").fails(Code::LimitExceeded, file).message, "is larger than");
    }
    assert_empty(t);
}

fn an_upload_that_is_too_deep_or_too_large_harms_nothing(t: &World) {
    let sb = t.sandbox_with("--disk 64m");
    let upload = |tar: Vec<u8>| sb.cp("-", &sb.at(".")).input(tar);
    upload(directories([MILLION])).fails(Code::InvalidArgument, "header is too large");
    upload(directories([MILLION / 4])).fails(Code::InvalidArgument, "too long");

    let mut sparse = header(EntryType::GNUSparse, 0);
    let (gnu, size) = (sparse.as_gnu_mut().unwrap(), TERABYTE);
    gnu.set_real_size(size);
    gnu.sparse[0].set_offset(size);
    gnu.sparse[0].set_length(0);
    sparse.set_cksum();
    upload([&sparse.as_bytes()[..], &[0; 1024]].concat()).fails(Code::NoSpace, "no space left");
    assert_eq!(sb.sh("ls -A"), "");
}

fn a_deep_tree_in_a_guest_fails_its_captures_until_it_is_gone(t: &World) {
    let sb = t.sandbox();
    let before = sb.node("touch kept");
    // No path may be that long, so the tree is moved to the bottom of a new one, again and again.
    let script = format!(
        "set -e; p=d$(printf '/d%.0s' $(seq 499)); mkdir top
         for n in $(seq {}); do mkdir -p $p; mv top $p; mv d top; done",
        depth() / 500
    );
    let result: ExecResult = sb.exec("", &script).data();
    assert_eq!((result.exit_code, result.node), (Some(0), None));
    assert_has!(result.capture_error.unwrap().message, "more than 2048");

    // It is taken apart from the top in the same way, by commands that end soon on a slow disk too.
    let peel = "p=top$(printf '/d%.0s' $(seq 499))/top
        for n in $(seq 100); do [ -e $p ] || break; mv $p rest; rm -r top; mv rest top; done";
    (0..depth() / 50_000).for_each(|_| drop(sb.exec("", peel).data::<ExecResult>()));
    let after = sb.node(&format!("{peel}; rm -r top; touch new"));
    assert_eq!(t.changes(&format!("{before} {after}")), ["A /work/new"]);
}

fn a_guests_huge_hole_costs_the_store_nothing(t: &World) {
    let sb = t.sandbox();
    let node = t.node(&sb.node(&format!("truncate -s {TERABYTE} hole")));
    assert!(node.facts.files > 0 && node.facts.size < Size(10_000), "{node:?}");
}
