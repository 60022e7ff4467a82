use std::io::Read;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use super::*;

#[test]
fn objects_are_published_by_commit_and_by_nothing_else() {
    let store = fixture();
    let (batch, other) = (store.begin().unwrap(), reopen(&store));
    assert!(pack_files(&store).is_empty());
    let leaf = batch.put(&[], &noise(0, 1000)).unwrap();
    let top = batch.put(&[leaf], b"top").unwrap();
    assert_eq!(*store.get(top).unwrap(), Object { refs: vec![leaf], payload: b"top".to_vec() });
    assert_eq!(code(batch.commit(|catalog| catalog.pin("test", "key", &[Hash::default()]))), Code::Corrupt);
    assert!(!other.has(top).unwrap());

    batch.commit(|catalog| catalog.pin("test", "key", &[top, leaf])).unwrap();
    assert_eq!(other.pinned("test", "key").unwrap(), [top, leaf]);
    assert_eq!(other.get(leaf).unwrap().payload, noise(0, 1000));

    let size = pack_files(&store)[0].metadata().unwrap().len();
    batch.limit(batch.added() + 1500);
    batch.put(&[], &noise(0, 1000)).unwrap();
    let dropped = batch.put(&[], &noise(1, 1000)).unwrap();
    assert_eq!(code(batch.put(&[], &noise(2, 1000))), Code::LimitExceeded);
    drop(batch);
    assert!(!store.has(dropped).unwrap());
    assert_eq!(pack_files(&store)[0].metadata().unwrap().len(), size);
}

#[test]
fn short_lived_writers_share_one_pack_and_leave_a_short_log() {
    let store = fixture();
    create(&store, "box", None);
    for round in 0..100 {
        commit(&reopen(&store), "box", &noise(round, 100));
    }
    assert_eq!(pack_files(&store).len(), 1);
    assert!(store.dir().join("catalog-wal").metadata().unwrap().len() <= 1 << 20);
}

#[test]
fn a_newer_store_is_refused_untouched() {
    let dir = TempDir::new().unwrap();
    std::fs::write(dir.path().join("format"), "marcot store 2\n").unwrap();
    assert_eq!(code(Store::open(dir.path())), Code::Unsupported);
    assert_eq!(std::fs::read_dir(dir.path()).unwrap().count(), 1);
}

#[test]
fn many_can_make_one_store_at_once() {
    let dir = TempDir::new().unwrap();
    std::thread::scope(|scope| {
        for name in ["a", "b", "c", "d"] {
            scope.spawn(|| create(&Store::open(&dir.path().join("new store")).unwrap(), name, None));
        }
    });
}

#[test]
fn a_blob_depends_only_on_its_content_and_appending_stores_little() {
    let store = fixture();
    let (batch, mut content) = (store.begin().unwrap(), noise(0, 40 << 20));
    let blob = batch.put_blob(&content).unwrap();
    let mut writer = batch.blob_writer();
    content.chunks(77_777).for_each(|piece| writer.write_all(piece).unwrap());
    assert_eq!(writer.finish().unwrap(), blob);

    let before = batch.added();
    content.extend(b"one more line\n");
    content.splice(1000..1000, *b"and one near the start\n");
    let longer = batch.put_blob(&content).unwrap();
    assert!(batch.added() - before < 600_000);
    let mut read = Vec::new();
    batch.blob_reader(longer).read_to_end(&mut read).unwrap();
    assert!(read == content);
}

#[test]
fn blobs_with_holes_read_back_from_anywhere() {
    let store = fixture();
    let batch = store.begin().unwrap();
    for pieces in [0, 1, 2, 3, 33, 1500] {
        let (mut writer, mut content, mut extents) = (batch.blob_writer(), Vec::new(), Vec::new());
        let mut rng = StdRng::seed_from_u64(pieces);
        for piece in 0..pieces {
            let (length, hole) = (rng.next_u64() % 300 + 1, piece % 2 == 0);
            extents.push(Extent { offset: content.len() as u64, length, hole });
            let bytes = if hole { vec![0; to_usize(length)] } else { noise(piece, to_usize(length)) };
            match hole {
                true => writer.hole(1).and_then(|()| writer.hole(length - 1)).unwrap(),
                false => writer.write_all(&bytes).unwrap(),
            }
            content.extend(bytes);
        }
        let (mut reader, mut read) = (batch.blob_reader(writer.finish().unwrap()), Vec::new());
        assert_eq!(reader.extents().unwrap(), extents);
        reader.read_to_end(&mut read).unwrap();
        assert_eq!(read, content);
        for _ in 0..30 {
            let (offset, mut buffer) = (rng.next_u64() % (content.len() as u64 + 5), [1; 700]);
            let length = reader.read_at(&mut buffer, offset).unwrap();
            let rest = content.get(to_usize(offset)..).unwrap_or_default();
            assert_eq!(buffer[..length], rest[..rest.len().min(700)]);
        }
    }
}

#[test]
fn gc_frees_and_erases_what_was_purged_and_keeps_the_rest() {
    for kept_size in [1000, 4 << 20] {
        let store = fixture();
        let (secret, reader) = (noise(1, 200_000), reopen(&store));
        create(&store, "kept", None);
        create(&store, "purged-sandbox", None);
        let purged = commit(&store, "purged-sandbox", &secret);
        let kept = commit(&store, "kept", &noise(2, kept_size));
        store
            .write(|catalog| {
                catalog.set_memo("weak", purged.tree.0).and(catalog.set_memo("held", kept.tree.0))
            })
            .unwrap();
        reader.root(kept.tree).unwrap();

        store.write(|catalog| catalog.remove_sandbox("purged-sandbox", true)).unwrap();
        assert!(store.gc().unwrap().freed.0 > 190_000);
        for path in pack_files(&store)
            .into_iter()
            .chain(["catalog", "catalog-wal"].map(|name| store.dir().join(name)))
        {
            // Closing a descriptor of the catalog would drop this process's locks on it.
            let bytes = Command::new("cat").arg(&path).output().unwrap().stdout;
            assert!(
                !bytes.windows(14).any(|bytes| bytes == &secret[..14] || bytes == b"purged-sandbox"),
                "{path:?}"
            );
        }
        assert_eq!((store.memo("weak").unwrap(), store.memo("held").unwrap()), (None, Some(kept.tree.0)));
        assert!(cat(&reader, kept.tree, "file") == noise(2, kept_size));
        assert_eq!(store.gc().unwrap().objects, 0);
        commit(&store, "kept", &secret);
        assert_sound(&store);
    }
}

#[test]
fn gc_spares_garbage_that_a_live_batch_relies_on() {
    let store = fixture();
    let put = |batch: &Batch| batch.put(&[batch.put(&[], b"leaf").unwrap()], b"top").unwrap();
    let batch = store.begin().unwrap();
    let top = put(&batch);
    batch.commit(|_| Ok(())).unwrap();
    assert_eq!(code(store.gc_within(Duration::ZERO)), Code::Busy);
    batch.commit(|catalog| catalog.pin("test", "key", &[top])).unwrap();
    drop(batch);
    assert_eq!(store.gc().unwrap().objects, 0);

    store.write(|catalog| catalog.unpin_all("test")).unwrap();
    let old = store.begin().unwrap();
    assert_eq!((put(&old), old.added()), (top, 0));
    std::thread::scope(|scope| {
        let gc = scope.spawn(|| store.gc().unwrap());
        while store.dir().join("leases").metadata().unwrap().len() < 2 {
            std::thread::sleep(Duration::from_millis(2));
        }
        let _newer = store.begin().unwrap();
        old.commit(|catalog| catalog.pin("test", "key", &[top])).unwrap();
        drop(old);
        assert_eq!(gc.join().unwrap().objects, 0);
    });
    assert_sound(&store);
}

#[test]
fn gc_runs_beside_writers_that_keep_reviving_garbage() {
    let (store, done) = (fixture(), AtomicBool::new(false));
    let write = |name: &str, mut rng: StdRng| {
        let store = reopen(&store);
        while !done.load(Ordering::Relaxed) {
            create(&store, name, None);
            for _ in 0..3 {
                let content = noise(rng.next_u64() % 12, 100_000);
                let node = commit(&store, name, &content);
                store.trim();
                assert!(cat(&store, node.tree, "file") == content);
            }
            store.write(|catalog| catalog.remove_sandbox(name, true)).unwrap();
        }
    };
    std::thread::scope(|scope| {
        let writers = [("a", 1), ("b", 2)]
            .map(|(name, seed)| scope.spawn(move || write(name, StdRng::seed_from_u64(seed))));
        let mut collected = Ok(0);
        while collected.as_ref().is_ok_and(|&objects| objects < 300)
            && !writers.iter().any(|writer| writer.is_finished())
        {
            collected = store.gc().and_then(|gc| Ok(collected? + gc.objects));
        }
        done.store(true, Ordering::Relaxed);
        collected.unwrap();
    });
    assert_sound(&store);
}
