use std::io::{BufRead, BufReader};
use std::os::unix::fs::FileExt;
use std::process::Stdio;

use super::*;

fn open_pack(store: &Store) -> std::fs::File {
    std::fs::OpenOptions::new().write(true).open(&pack_files(store)[0]).unwrap()
}

fn reboot(store: &Store) -> Store {
    std::fs::write(store.dir().join("boot"), "an earlier boot").unwrap();
    reopen(store)
}

#[test]
fn acknowledged_commits_survive_a_kill() {
    if let Some(dir) = child_dir() {
        let store = Store::open(&dir).unwrap();
        for seed in (0..1000).map(|round| u64::from(std::process::id()) * 1000 + round) {
            let node = commit(&store, "box", &noise(seed, 70_000));
            println!("\nacknowledged {} {seed}", node.tree);
            let batch = store.begin().unwrap();
            batch.put_blob(&noise(!seed, 70_000)).and_then(|_| batch.commit(|_| Ok(()))).unwrap();
            drop(batch);
            store.gc().unwrap();
        }
        return;
    }
    let (store, mut rng) = (fixture(), StdRng::seed_from_u64(0));
    create(&store, "box", None);
    for _ in 0..10 {
        let test = "tests::durability::acknowledged_commits_survive_a_kill";
        let mut child = child(&[], test, store.dir()).stdout(Stdio::piped()).spawn().unwrap();
        let lines = BufReader::new(child.stdout.take().unwrap()).lines().map(Result::unwrap);
        let mut acknowledged = lines.filter_map(|line| Some(line.strip_prefix("acknowledged ")?.to_owned()));
        let first = acknowledged.next().unwrap();
        std::thread::sleep(std::time::Duration::from_micros(rng.next_u64() % 60_000));
        child.kill().and_then(|()| child.wait()).unwrap();
        for line in acknowledged.chain([first]) {
            let (tree, seed) = line.split_once(' ').unwrap();
            assert!(cat(&store, tree.parse().unwrap(), "file") == noise(seed.parse().unwrap(), 70_000));
        }
        assert_sound(&store);
    }
    store.gc().unwrap();
    assert_eq!(pack_files(&store).len(), store.read(Catalog::packs).unwrap().len());
}

#[test]
fn after_power_loss_heads_fall_back_to_a_whole_node() {
    for seed in 0..12 {
        let (store, mut rng) = (fixture(), StdRng::seed_from_u64(seed));
        create(&store, "box", None);
        let synced = commit(&store, "box", b"synced");
        store.sync().unwrap();
        let durable = open_pack(&store).metadata().unwrap().len();
        let late =
            [0, 1, 2].map(|n| try_commit(&store, "box", &noise(n, 3000), Some(&noise(n + 9, 3000))).unwrap());
        store.write(|catalog| catalog.set_tag("late", late[2].id, false)).unwrap();

        let pack = open_pack(&store);
        let at = durable + rng.next_u64() % (pack.metadata().unwrap().len() - durable - 100);
        if seed % 2 == 0 { pack.set_len(at) } else { pack.write_all_at(&[0; 100], at) }.unwrap();
        let store = reboot(&store);

        assert_sound(&store);
        let whole = late.iter().rfind(|node| has_node(&store, node.id)).unwrap_or(&synced);
        assert_eq!(resolve(&store, "box").unwrap(), whole.id);
        assert_eq!(cat(&store, synced.tree, "file"), b"synced");
        for n in 0..3 {
            assert_eq!(cat(&store, commit(&store, "box", &noise(n, 3000)).tree, "file"), noise(n, 3000));
        }
        store.gc().unwrap();
        assert_sound(&store);
    }
}

#[test]
fn a_reboot_loses_nothing_that_reached_the_disk_and_drops_a_sandbox_of_which_nothing_did() {
    let store = fixture();
    create(&store, "box", None);
    let node = commit(&store, "box", b"unsynced");
    assert_eq!(resolve(&reboot(&store), "box").unwrap(), node.id);

    let store = fixture();
    create(&store, "box", None);
    std::fs::remove_file(&pack_files(&store)[0]).unwrap();
    let store = reboot(&store);
    assert_sound(&store);
    assert_eq!(code(resolve(&store, "box")), Code::NotFound);
}

#[test]
fn fsck_names_what_needs_a_damaged_object_and_putting_it_again_heals_it() {
    let store = fixture();
    create(&store, "box", None);
    let (content, chunk) = (noise(0, 5000), Object::hash_of(&[], &noise(0, 5000)));
    let node = commit(&store, "box", &content);
    commit(&store, "box", b"other");
    store
        .write(|catalog| catalog.add_image("id", node.tree.0, "").and(catalog.name_image("name", "id")))
        .unwrap();

    open_pack(&store).write_all_at(b"bad", u64::from(store.location(chunk).unwrap().offset) + 100).unwrap();
    assert_eq!(code(reopen(&store).get(chunk)), Code::Corrupt);
    for _ in 0..2 {
        let [damage] = &store.fsck().unwrap().damage[..] else { panic!("not one damaged object") };
        assert_eq!((&damage.object, &damage.nodes), (&chunk.to_string(), &vec![node.id.to_string()]));
        assert_eq!(damage.images, ["name"]);
    }
    commit(&store, "box", &content);
    assert_sound(&store);

    store.write(|catalog| catalog.run("DELETE FROM objects WHERE hash = ?", [chunk])).unwrap();
    assert_eq!(store.fsck().unwrap().damage[0].nodes.len(), 2);
}

#[test]
fn gc_collects_nothing_while_a_directory_cannot_be_read() {
    let store = fixture();
    create(&store, "box", None);
    let node = commit(&store, "box", b"content");
    open_pack(&store)
        .write_all_at(b"bad", u64::from(store.location(node.tree.0).unwrap().offset) + 10)
        .unwrap();
    assert_eq!(code(store.gc()), Code::Corrupt);
    assert!(store.has(Object::hash_of(&[], b"content")).unwrap());
    store.write(|catalog| catalog.remove_sandbox("box", true)).unwrap();
    store.gc().unwrap();
    assert_sound(&store);
}

#[test]
fn a_full_disk_fails_cleanly_and_can_be_emptied() {
    let Some(dir) = child_dir() else {
        let (dir, test) =
            (TempDir::new().unwrap(), "tests::durability::a_full_disk_fails_cleanly_and_can_be_emptied");
        let output = child(&["unshare", "--map-root-user", "--mount"], test, dir.path()).output().unwrap();
        let text = String::from_utf8_lossy(&output.stdout) + String::from_utf8_lossy(&output.stderr);
        return assert!(text.contains("1 passed"), "{text}");
    };
    rustix::mount::mount("tmpfs", &dir, "tmpfs", rustix::mount::MountFlags::empty(), c"size=16m").unwrap();
    let fill = |name: &str| assert!(std::fs::write(dir.join(name), vec![1; 16 << 20]).is_err());
    let store = Store::open(&dir.join("store")).unwrap();
    create(&store, "box", None);
    create(&store, "large", None);
    commit(&store, "large", &noise(0, 6 << 20));
    let size = store.size().unwrap();
    assert_eq!(code(try_commit(&store, "box", &noise(1, 12 << 20), None)), Code::NoSpace);
    assert_eq!(store.size().unwrap(), size);
    let head = commit(&store, "box", &noise(2, 3 << 20));

    fill("filler");
    assert_eq!(
        code(try_commit(&store, "box", b"fits in the pack, but not in the catalog", None)),
        Code::NoSpace
    );
    drop(store);
    let store = Store::open(&dir.join("store")).unwrap();
    assert_eq!(resolve(&store, "box").unwrap(), head.id);
    store.write(|catalog| catalog.remove_sandbox("large", true)).unwrap();
    assert!(store.gc().unwrap().freed.0 > 5 << 20);
    commit(&store, "box", &noise(3, 4 << 20));
    assert!(cat(&store, head.tree, "file") == noise(2, 3 << 20));
    assert_sound(&store);
}
