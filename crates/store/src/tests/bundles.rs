use marcot_api::{BundleCreate, BundleLoad};

use super::*;

fn request(references: &[&str]) -> BundleCreate {
    BundleCreate { references: references.iter().map(|&text| text.into()).collect(), ..Default::default() }
}

fn bundle(store: &Store, request: &BundleCreate) -> Vec<u8> {
    let mut bytes = Vec::new();
    assert_eq!(store.write_bundle(request, &mut bytes).unwrap().size.0, bytes.len() as u64);
    bytes
}

fn load(store: &Store, bytes: &[u8]) -> Result<Loaded> {
    store.read_bundle(&BundleLoad::default(), bytes)
}

/// Changes a bundle's frames, and gives it a right checksum.
fn reframe(bundle: &[u8], change: impl FnOnce(&mut Vec<(u8, Vec<u8>)>)) -> Vec<u8> {
    let (line, mut rest) = bundle.split_at(16);
    let mut frames = Vec::new();
    while let [tag @ (b'M' | b'N' | b'O' | b'S'), a, b, c, d, after @ ..] = rest {
        let body;
        (body, rest) = after.split_at(u32::from_le_bytes([*a, *b, *c, *d]) as usize);
        frames.push((*tag, body.to_vec()));
    }
    change(&mut frames);
    let frame =
        |tag, body: &[u8]| [&[tag][..], &u32::try_from(body.len()).unwrap().to_le_bytes(), body].concat();
    let bytes: Vec<u8> =
        line.iter().copied().chain(frames.iter().flat_map(|(tag, body)| frame(*tag, body))).collect();
    [bytes.clone(), frame(b'E', blake3::hash(&bytes).as_bytes())].concat()
}

fn assert_empty(store: &Store) {
    let checked = store.fsck().unwrap();
    assert_eq!((checked.objects, checked.nodes), (0, 0));
    assert!(pack_files(store).iter().all(|path| path.metadata().unwrap().len() == 0));
}

#[test]
fn a_graph_travels_with_its_ids_and_tags_and_without_sandboxes() {
    let (from, to, dir) = (fixture(), fixture(), TempDir::new().unwrap());
    let base = create(&from, "box", None);
    let undone = commit(&from, "box", &noise(0, 300_000));
    from.write(|catalog| catalog.set_head("box", base).and(catalog.set_tag("v1", undone.id, false))).unwrap();
    let head = commit(&from, "box", b"head");

    let file = dir.path().join("all.bundle");
    let info =
        from.bundle_create(&BundleCreate { file: file.clone(), all: true, ..Default::default() }).unwrap();
    assert_eq!(std::fs::read_dir(dir.path()).unwrap().count(), 1);
    let request = BundleLoad { file, ..Default::default() };
    for _ in 0..2 {
        assert_eq!(to.bundle_load(&request).unwrap().info, info);
    }
    let arrived = to.read(|catalog| catalog.node(head.id)).unwrap();
    assert_eq!((arrived.parents, arrived.facts), (head.parents, head.facts));
    assert!(cat(&to, undone.tree, "file") == noise(0, 300_000));
    assert_eq!(to.read(Catalog::sandboxes).unwrap(), []);
    assert_eq!(to.gc().unwrap().nodes, 0);

    to.write(|catalog| catalog.set_tag("v1", base, true)).unwrap();
    assert_eq!(code(to.bundle_load(&request)), Code::AlreadyExists);
    to.bundle_load(&BundleLoad { force: true, ..request }).unwrap();
    assert_eq!(resolve(&to, "v1").unwrap(), undone.id);
    let later = Timestamp::now() + jiff::SignedDuration::from_hours(25);
    assert_eq!(to.write(|catalog| catalog.thin(None, later)).unwrap().nodes, 1);
    assert_sound(&to);
}

#[test]
fn a_bundle_can_leave_out_history_and_what_the_other_side_has() {
    let (from, to) = (fixture(), fixture());
    let base = create(&from, "box", None);
    let first = commit(&from, "box", &noise(0, 100_000));
    let second = commit(&from, "box", b"small");
    let third = commit(&from, "box", &noise(0, 100_000));
    let increment = bundle(&from, &BundleCreate { have: vec!["box~2".into()], ..request(&["box"]) });
    assert!(increment.len() < 3000);
    let error = load(&to, &increment).unwrap_err();
    assert!(error.code == Code::NotFound && error.message.contains(&first.id.to_string()));
    assert_empty(&to);

    let shallow = bundle(&from, &BundleCreate { shallow: true, ..request(&["box~2"]) });
    assert_eq!(load(&to, &shallow).unwrap().info.nodes, 1);
    assert_eq!(load(&to, &increment).unwrap().info.heads, [third.id.to_string()]);
    load(&to, &bundle(&from, &request(&["box"]))).unwrap();
    let line = to.read(|catalog| catalog.ancestors(&[third.id], None)).unwrap();
    assert_eq!(Vec::from_iter(line.iter().map(|node| node.id)), [third.id, second.id, first.id, base]);
    assert_sound(&to);
}

#[test]
fn machine_state_is_written_when_asked_and_loaded_when_trusted() {
    let (from, to) = (fixture(), fixture());
    create(&from, "box", None);
    let node = try_commit(&from, "box", b"x", Some(&noise(0, 50_000))).unwrap();
    let machine = || to.read(|catalog| catalog.node(node.id)).unwrap().machine;
    assert!(bundle(&from, &request(&["box"])).len() < 5000);
    let bytes = bundle(&from, &BundleCreate { machine: true, ..request(&["box"]) });
    assert_eq!(load(&to, &bytes).unwrap().untrusted_machines, 1);
    assert!(machine().is_none() && !to.has(node.machine.unwrap()).unwrap());
    to.read_bundle(&BundleLoad { trust_machine: true, ..Default::default() }, &bytes[..]).unwrap();
    assert_eq!(machine(), node.machine);
    assert_sound(&to);
}

#[test]
fn a_damaged_cut_off_or_newer_bundle_is_refused_whole() {
    let (from, to) = (fixture(), fixture());
    create(&from, "box", None);
    commit(&from, "box", &b"text ".repeat(100));
    let bytes = bundle(&from, &request(&["box"]));
    for at in (0..bytes.len()).step_by(3) {
        let mut flipped = bytes.clone();
        flipped[at] ^= 0x40;
        assert_eq!(
            [code(load(&to, &flipped)), code(load(&to, &bytes[..at]))],
            [Code::Corrupt; 2],
            "byte {at}"
        );
    }
    assert_eq!(code(load(&to, &[&bytes[..], b"x"].concat())), Code::Corrupt);
    assert_eq!(code(load(&to, &[b"marcot bundle 2\n", &bytes[16..]].concat())), Code::Unsupported);
    assert_eq!(code(load(&to, &reframe(&bytes, |frames| drop(frames.pop())))), Code::Corrupt);
    let bomb = (b'O', from.0.records.encode(&[], &vec![0; MAX_OBJECT]).unwrap());
    assert_eq!(
        code(load(&to, &reframe(&bytes, |frames| frames.extend(vec![bomb; 1000])))),
        Code::LimitExceeded
    );
    assert_empty(&to);
}

#[test]
fn a_malformed_tree_under_right_hashes_is_refused_or_is_readable() {
    let (from, to) = (fixture(), fixture());
    create(&from, "box", None);
    let Node { tree, image, .. } = commit(&from, "box", b"content");
    let batch = from.begin().unwrap();
    let root = batch.get(tree.0).unwrap();
    let page = batch.get(root.refs[0]).unwrap();
    let load_with = |payload: &[u8]| {
        let tree = TreeId(batch.put(&[batch.put(&page.refs, payload)?], &root.payload)?);
        let facts = facts(NodeKind::Command, 0);
        let new = NewNode { parents: vec![], tree, image, machine: None, sandbox: "box".into(), facts };
        let node = batch.commit(|catalog| catalog.add_node(new))?;
        load(&to, &bundle(&from, &request(&[&node.id.to_string()]))).map(|_| tree)
    };
    let name = page.payload.windows(5).position(|bytes| bytes == b"\x04file").unwrap();
    for bad in [&b"\x02.."[..], b"\x04../x", b"\x00", b"\x02a\0"] {
        assert_eq!(
            code(load_with(&[&page.payload[..name], bad, &page.payload[name + 5..]].concat())),
            Code::Corrupt
        );
    }
    assert_empty(&to);
    for (at, byte) in (0..page.payload.len()).flat_map(|at| [0, 1, 0x7f, 0xff].map(|byte| (at, byte))) {
        let mut payload = page.payload.clone();
        payload[at] = byte;
        match load_with(&payload) {
            Ok(tree) => drop(model::view(&to, tree)),
            Err(error) => assert_eq!(error.code, Code::Corrupt),
        }
    }
}

/// The content of `/file` in the committed store and bundle.
fn fixture_content() -> Vec<u8> {
    (0..30_000).flat_map(|line| format!("{}\n", line % 7 * 1_000_003 + line / 3000).into_bytes()).collect()
}

/// A tree with every kind of object and entry.
fn fixture_tree(batch: &Batch) -> TreeId {
    let mut editor =
        Editor::new(batch, Some(with_files(batch, None, &[("file", &fixture_content())]).unwrap())).unwrap();
    let xattrs = [(ByteString::from("user.a"), ByteString::from("b"))].into();
    let odd = Meta { mode: 0o4755, uid: 70_000, gid: 1, mtime: Time { seconds: -1, nanos: 2 }, xattrs };
    editor.dir(b"many", odd.clone()).unwrap();
    for minor in 0..70 {
        editor
            .set(
                format!("many/{minor}").as_bytes(),
                Entry::special(meta(0), Special::Char { major: 1, minor }),
            )
            .unwrap();
    }
    let mut sparse = batch.blob_writer();
    sparse.hole(4096).and_then(|()| sparse.data(b"end")).unwrap();
    editor.set(b"sparse\xff", Entry::file(odd, sparse.finish().unwrap())).unwrap();
    editor.set(b"symlink", Entry::special(meta(0o777), Special::Symlink(ByteString::from("file")))).unwrap();
    editor.link(b"many/link", b"file").unwrap();
    editor.finish().unwrap()
}

#[test]
fn the_store_and_the_bundle_of_version_1_can_be_read() {
    let fixtures = std::path::Path::new(env!("CARGO_MANIFEST_DIR")).join("fixtures");
    let (dir, loaded, fresh) = (TempDir::new().unwrap(), fixture(), fixture());
    assert!(
        Command::new("cp")
            .arg("-r")
            .arg(fixtures.join("store-1"))
            .arg(dir.path())
            .status()
            .unwrap()
            .success()
    );
    let opened = Store::open(&dir.path().join("store-1")).unwrap();
    loaded.bundle_load(&BundleLoad { file: fixtures.join("bundle-1"), ..Default::default() }).unwrap();
    for store in [&opened, &loaded] {
        let node = store.read(|catalog| catalog.node(catalog.resolve("v1")?)).unwrap();
        // Equal ids mean that this build still cuts and encodes alike, and so shares objects with old stores.
        assert_eq!(node.tree, fixture_tree(&fresh.begin().unwrap()));
        assert!(cat(store, node.tree, "many/link") == fixture_content());
        create(store, "new", Some(node.id));
        commit(store, "new", b"more");
        store.gc().unwrap();
        assert_sound(store);
    }
    assert_eq!(resolve(&opened, "box").unwrap(), resolve(&opened, "v1").unwrap());
}
