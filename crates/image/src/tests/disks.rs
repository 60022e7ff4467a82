//! Root disks, as erofs-utils and the host's kernel read them.

use std::os::unix::fs::FileExt;

use super::*;
use crate::erofs::{Disk, build};

/// Writes the disk to `disk`, in reads of an odd size, and has it checked.
fn dump(world: &World, tree: TreeId) -> Disk {
    let disk = Disk::open(world.store.clone(), build(&world.store.begin().unwrap(), tree).unwrap()).unwrap();
    let file = fs::File::create(world.path("disk")).unwrap();
    let mut buffer = vec![1; 99_991];
    for offset in (0..disk.len()).step_by(buffer.len()) {
        disk.read_at(&mut buffer, offset).unwrap();
        file.write_all_at(&buffer, offset).unwrap();
    }
    file.set_len(disk.len()).unwrap();
    world.sh("fsck.erofs disk");
    disk
}

fn make(world: &World, fill: impl FnOnce(&Batch, &mut Editor) -> Result<()>) -> TreeId {
    let batch = world.store.begin().unwrap();
    let mut editor = Editor::new(&batch, None).unwrap();
    fill(&batch, &mut editor).unwrap();
    let tree = editor.finish().unwrap();
    batch.commit(|catalog| catalog.pin("test", &tree.to_string(), &[tree.0])).unwrap();
    tree
}

/// Directories whose entries end at every distance from a block's end, one of many blocks, and sparse files.
fn add_shapes(batch: &Batch, editor: &mut Editor) -> Result<()> {
    let file = |number: u64, length| {
        Ok::<_, Error>(Entry::file(meta(0o644), batch.put_blob(&noise(number, length))?))
    };
    for last in (1..=255).step_by(9).chain(60..=70) {
        editor.dir(format!("d{last}").as_bytes(), meta(0o755))?;
        for name in (0..15).map(|number| format!("{number:0254}")).chain(["z".repeat(last)]) {
            editor.set(format!("d{last}/{name}").as_bytes(), file(0, 1)?)?;
        }
    }
    editor.dir(b"many", meta(0o755))?;
    (0..3000).try_for_each(|number| editor.set(format!("many/{number}").as_bytes(), file(number, 8)?))?;
    [4095, 4096, 4097]
        .into_iter()
        .try_for_each(|size| editor.set(format!("f{size}").as_bytes(), file(1, size)?))?;
    editor.set(b"hole", sparse(batch, 1 << 20, &[])?)?;
    editor.set(
        b"ragged",
        sparse(batch, (17 << 20) + 5, &[(5000, 10), (6000, 9000), (9 << 20, 70_000), (17 << 20, 5)])?,
    )?;
    editor.set(b"aligned", sparse(batch, 4 << 20, &[(1 << 20, 1 << 20)])?)
}

#[test]
fn erofs_utils_extract_the_same_contents() {
    let world = World::new();
    let tree = make(&world, add_shapes);
    assert!(dump(&world, tree).len() < 20 << 20);
    world.sh("fsck.erofs --extract=out --no-preserve disk");
    let compare = |path: &[u8], entry: &Entry| {
        let Kind::File(blob) = entry.kind else { return Ok(()) };
        let path = world.path(&format!("out/{}", path.escape_ascii()));
        let mut both = [fs::read(&path)?, world.store.read_blob(blob)?];
        // erofs-utils 1.5 leaves holes out of what it extracts.
        if blob.data < blob.size {
            both.iter_mut().for_each(|bytes| bytes.retain(|&byte| byte != 0));
        }
        assert!(both[0] == both[1], "{path}");
        Ok(())
    };
    world.store.walk(tree, b"", compare).unwrap();
}

/// Only root can mount, on a kernel that has EROFS. Elsewhere the behaviour suite's guests are the witness.
#[test]
fn every_kind_of_file_passes_fsck_and_where_root_can_mount_the_kernel_sees_the_same_tree() {
    let world = World::new();
    let tree = make(&world, |batch, editor| {
        add_shapes(batch, editor)?;
        add_oddities(batch, editor)?;
        let xattrs =
            (0..9).map(|number| (format!("trusted.{number}").into_bytes().into(), noise(number, 999).into()));
        let wordy = Meta { xattrs: xattrs.collect(), mtime: Time { seconds: -5, nanos: 0 }, ..meta(0o755) };
        editor.dir(b"", wordy.clone())?;
        editor.dir(b"wordy", wordy)?;
        editor.set(b"whiteout", Entry::special(meta(0), Special::Char { major: 0, minor: 0 }))
    });
    dump(&world, tree);
    let loops = Path::new("/dev/loop-control").exists();
    if !(is_root() && loops && fs::read_to_string("/proc/filesystems").unwrap().contains("erofs")) {
        return writeln!(
            std::io::stderr(),
            "note: this host cannot mount EROFS; fsck.erofs alone read the disk"
        )
        .unwrap();
    }
    let seen = world.sh(r#"mkdir mnt; unshare -m sh -ec 'mount -t erofs -o loop,ro disk mnt; cd mnt
        stat -c "%h %t:%T" . odd odd/twin whiteout > ../stat; tar --format=pax --xattrs --xattrs-include=* -cf ../seen.tar .'; cat stat"#);
    let mut expected = world.facts(tree);
    let directories =
        expected.iter().filter(|(path, facts)| !path.contains('/') && facts.content == "directory").count();
    assert_eq!(String::from_utf8(seen).unwrap(), format!("{} 0:0\n3 0:0\n3 0:0\n1 0:0\n", directories + 2));
    expected.remove("whiteout");
    assert_same(&world.facts(world.ensure(&format!("rootfs:{}", world.path("seen.tar"))).tree), &expected);
}

#[test]
fn an_empty_tree_is_one_block_with_zeros_after_it() {
    let world = World::new();
    let disk = dump(&world, make(&world, |_, _| Ok(())));
    assert_eq!(disk.len(), 4096);
    for offset in [4000, 1 << 40, u64::MAX] {
        let mut buffer = [1; 8192];
        disk.read_at(&mut buffer, offset).unwrap();
        assert_eq!(buffer, [0; 8192]);
    }
}

#[test]
fn a_disk_stores_no_content_and_is_the_same_in_any_store() {
    let build_anew = || {
        let world = World::new();
        let tree = make(&world, |batch, editor| {
            editor.set(b"terabyte", sparse(batch, 1 << 40, &[(1 << 39, 1)])?)?;
            editor.set(b"dense", sparse(batch, 4 << 20, &[(0, 4 << 20)])?)
        });
        let batch = world.store.begin().unwrap();
        let disk = build(&batch, tree).unwrap();
        assert!(batch.added() < 4096);
        assert_eq!(world.store.memo(&format!("erofs1:{tree}")).unwrap(), Some(disk));
        assert!(Disk::open(world.store.clone(), disk).unwrap().len() < 1 << 30);
        assert_fails(Disk::open(world.store.clone(), tree.0), Code::Corrupt, "kind");
        disk
    };
    assert_eq!(build_anew(), build_anew());
}

#[test]
fn a_disk_alone_keeps_its_bytes_through_a_collection() {
    let world = World::new();
    let tree = make(&world, add_oddities);
    let disk = dump(&world, tree);
    let object = build(&world.store.begin().unwrap(), tree).unwrap();
    world
        .store
        .write(|catalog| catalog.unpin_all("test").and(catalog.pin("guest", "disk", &[object])))
        .unwrap();
    world.store.gc().unwrap();
    let mut bytes = vec![0; disk.len().try_into().unwrap()];
    Disk::open(Store::open(world.store.dir()).unwrap(), object).unwrap().read_at(&mut bytes, 0).unwrap();
    assert!(bytes == fs::read(world.path("disk")).unwrap());
}
