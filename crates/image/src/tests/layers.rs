//! What a tar's members do to a tree.

use super::*;
use crate::layer::Layer;

#[track_caller]
fn assert_stack(layers: &[&[&str]], expected: &[&str]) {
    let world = World::new();
    let image = world.stack(&layers.iter().map(|lines| Tar::of(lines)).collect::<Vec<_>>()).unwrap();
    assert_eq!(world.outline(image.tree), expected);
}

fn tar_again(world: &World, image: &Image) -> Vec<u8> {
    let mut tar = Vec::new();
    Layer::load(&world.store, image.layers[0]).unwrap().write(&world.store, &mut tar).unwrap();
    tar
}

#[test]
fn whiteouts_remove_files_and_directories_of_lower_layers() {
    assert_stack(&[&["a=1", "b=2", "d/", "d/e/", "d/e/f=3"], &[".wh.a=", ".wh.d=", ".wh.never="]], &["b=2"]);
}

#[test]
fn a_whiteout_spares_what_its_own_layer_has_wherever_it_stands() {
    assert_stack(&[&["a=1", "d/old=1"], &["a=2", ".wh.a=", "d/new=2", ".wh.d="]], &["a=2", "d/", "d/new=2"]);
    assert_stack(&[&["a=1", "d/old=1"], &[".wh.a=", "a=2", ".wh.d=", "d/new=2"]], &["a=2", "d/", "d/new=2"]);
}

#[test]
fn an_opaque_directory_hides_only_lower_layers_wherever_its_mark_stands() {
    let lower: &[&str] = &["d/old=1", "d/sub/old=1", "other=1"];
    let expected = ["d/", "d/new=2", "d/sub/", "d/sub/new=2", "other=1"];
    assert_stack(&[lower, &["d/", "d/.wh..wh..opq=", "d/new=2", "d/sub/new=2"]], &expected);
    assert_stack(&[lower, &["d/", "d/new=2", "d/sub/new=2", "d/.wh..wh..opq="]], &expected);
    assert_stack(&[lower, &["new=2", ".wh..wh..opq="]], &["new=2"]);
}

#[test]
fn whiteouts_of_nothing_of_dots_and_of_aufs_do_nothing() {
    assert_stack(
        &[&["d/a=1"], &["d/.wh.=", "d/.wh..=", "d/.wh...=", ".wh..wh.plnk/", ".wh..wh.plnk/7=x"]],
        &["d/", "d/a=1"],
    );
}

#[test]
fn a_file_replaces_a_directory_and_the_reverse() {
    assert_stack(
        &[&["a/", "a/x=1", "b=1", "c=1"], &["a=2", "b/", "b/y=2", "c/d/z=2"]],
        &["a=2", "b/", "b/y=2", "c/", "c/d/", "c/d/z=2"],
    );
}

#[test]
fn a_layer_writes_and_deletes_through_a_link_unless_it_has_the_directory() {
    let lower: &[&str] = &["usr/bin/old=1", "usr/bin/gone=1", "bin->usr/bin"];
    assert_stack(
        &[lower, &["bin/new=2", "bin/.wh.gone="]],
        &["bin->usr/bin", "usr/", "usr/bin/", "usr/bin/new=2", "usr/bin/old=1"],
    );
    assert_stack(
        &[lower, &["bin/", "bin/.wh..wh..opq=", "bin/new=2"]],
        &["bin/", "bin/new=2", "usr/", "usr/bin/", "usr/bin/gone=1", "usr/bin/old=1"],
    );
}

#[test]
fn prefixes_missing_parents_and_empty_layers_are_harmless() {
    assert_stack(
        &[&[], &["./", "./a/b/c=1", ".//a/./d=2"], &[], &["a/b/"]],
        &["a/", "a/b/", "a/b/c=1", "a/d=2"],
    );
    assert_stack(&[], &[]);
    let world = World::new();
    let closed =
        Tar::new().add("./", EntryType::Directory, b"", |header| header.set_mode(0o700)).line("a/b=1");
    let image = world.stack(&[closed.finish(), Vec::new()]).unwrap();
    assert_eq!(
        (world.entry(image.tree, "").meta.mode, world.entry(image.tree, "a").meta.mode),
        (0o755, 0o755)
    );
}

#[test]
fn no_member_reaches_outside_the_root() {
    let world = World::new();
    let outside = world.path("outside");
    let through = format!("link->{outside}");
    let lines = [
        "../../up=1",
        "/absolute=2",
        "a->../../..",
        "b->a/a/..",
        "b/chained=3",
        &through,
        "link/x=4",
        "hard=>../../up",
    ];
    let tree = world.stack(&[Tar::of(&lines)]).unwrap().tree;
    for path in ["up", "absolute", "chained", "hard", &format!("{}/x", &outside[1..])] {
        assert!(matches!(world.entry(tree, path).kind, Kind::File(_)), "{path}");
    }
    assert!(!Path::new(&outside).exists());
    let secret = format!("stolen=>{}", world.write("secret", "host"));
    assert_fails(world.stack(&[Tar::of(&[&secret])]), Code::Corrupt, "hard link");
    assert_fails(
        world.stack(&[Tar::of(&["a->b", "b->a", "a/x=1"])]),
        Code::InvalidArgument,
        "symbolic links",
    );
}

#[test]
fn hard_links_hold_within_and_across_layers_and_a_new_file_leaves_its_group() {
    let world = World::new();
    let layers = [Tar::of(&["a=1", "b=>a", "c=>./a", "a=>a", "same=1"]), Tar::of(&["d=>b", "c=2", ".wh.a="])];
    let tree = world.stack(&layers).unwrap().tree;
    assert_eq!(world.outline(tree), ["b=1", "c=2", "d=1", "same=1"]);
    let firsts: Vec<_> = world.facts(tree).into_values().map(|facts| facts.first_name).collect();
    assert_eq!(firsts, ["b", "c", "b", "same"]);
}

#[test]
fn modes_owners_times_attributes_and_odd_names_are_kept() {
    let world = World::new();
    let long = format!("{}/{}", "d".repeat(200), "f".repeat(255));
    let tar = Tar::new()
        .pax(&[("SCHILY.xattr.security.capability", CAPABILITY), ("mtime", b"-1.25"), ("gid", b"4000000000")])
        .add("ping", EntryType::Regular, b"x", |header| {
            header.set_mode(0o104_755);
            header.set_uid(3_000_000);
        })
        .add(&long, EntryType::Regular, b"", |_| ())
        .add(b"a\\b\xff", EntryType::Fifo, b"", |_| ())
        .pax(&[("path", b"line\nbreak\xfe")])
        .line("ignored=");
    let tree = world.stack(&[tar.finish()]).unwrap().tree;
    let xattrs = [(b"security.capability".to_vec().into(), CAPABILITY.to_vec().into())].into();
    let mtime = Time { seconds: -2, nanos: 750_000_000 };
    assert_eq!(
        world.entry(tree, "ping").meta,
        Meta { mode: 0o4755, uid: 3_000_000, gid: 4_000_000_000, mtime, xattrs }
    );
    assert_eq!(world.outline(tree)[0], "a\\\\b\\xff Fifo");
    world.entry(tree, long);
    world.entry(tree, b"line\nbreak\xfe");
}

#[test]
fn nothing_in_an_image_steers_overlayfs() {
    let world = World::new();
    let names = ["trusted.overlay.opaque", "user.overlay.redirect", "com.apple.provenance", "user.kept"]
        .map(|name| format!("SCHILY.xattr.{name}"));
    let upper = Tar::new().pax(&names.each_ref().map(|name| (name.as_str(), &b"y"[..]))).line("d/");
    let upper = upper.add("d/gone", EntryType::Char, b"", |_| ());
    let tree = world.stack(&[Tar::of(&["d/gone=1", "d/old=1"]), upper.finish()]).unwrap().tree;
    assert_eq!(world.outline(tree), ["d/", "d/old=1"]);
    assert_eq!(Vec::from_iter(world.entry(tree, "d").meta.xattrs.into_keys()), [b"user.kept"]);
}

#[test]
fn every_format_of_gnu_tar_is_read_and_can_be_written_again_exactly() {
    let world = World::new();
    world.sh("mkdir in; cd in; echo short > plain; ln plain twin; ln -s $(printf %0150d 1) link; truncate -s 9M holes void
              for n in 1 2 3 4 5 6 7 8; do echo $n | dd of=holes bs=1M seek=$n conv=notrunc status=none; done");
    let contents = |tree| {
        Vec::from_iter(
            world.facts(tree).into_iter().map(|(path, facts)| (path, facts.content, facts.first_name)),
        )
    };
    let expected = contents(world.ensure(&format!("rootfs:{}", world.path("in"))).tree);
    for format in [
        "gnu",
        "oldgnu -V label",
        "pax --sparse-version=0.0",
        "pax --sparse-version=0.1",
        "pax --pax-option=comment=global",
    ] {
        let tar = world.sh(&format!("tar -S --format={format} -C in -c ."));
        let image = world.rootfs(&tar).unwrap();
        assert_eq!(contents(image.tree), expected, "{format}");
        assert!(world.store.totals(image.tree).unwrap().bytes < 1 << 20, "{format}");
        assert!(tar_again(&world, &image) == tar, "{format}");
    }
}

#[test]
fn a_layer_may_lack_its_end_or_have_bytes_after_it() {
    let world = World::new();
    let whole = Tar::of(&["a=12345"]);
    for tar in [whole[..517].to_vec(), whole[..1024].to_vec(), [&whole[..], b"trailing"].concat()] {
        let image = world.stack(std::slice::from_ref(&tar)).unwrap();
        assert_eq!((world.outline(image.tree), tar_again(&world, &image)), (vec!["a=12345".into()], tar));
    }
}

#[test]
fn a_real_root_is_written_again_exactly() {
    let world = World::new();
    let image = world.ensure(&format!("rootfs:{}", debian_tar().display()));
    let sum = world.sh(&format!("sha256sum '{}'", debian_tar().display()));
    assert_eq!(image.diff_ids[0].hex().as_bytes(), &sum[..64]);
    // Writing checks the digest.
    Layer::load(&world.store, image.layers[0]).unwrap().write(&world.store, std::io::sink()).unwrap();
}

#[test]
fn absurd_members_are_refused() {
    let world = World::new();
    let huge = Tar::new().add("x", EntryType::XHeader, b"", |header| header.set_size(1 << 40));
    assert_fails(world.rootfs(&huge.finish()), Code::LimitExceeded, "headers");
    assert_fails(world.rootfs(&Tar::of(&[&format!("{}=", "n".repeat(256))])), Code::LimitExceeded, "255");
    assert_fails(world.rootfs(&Tar::of(&[&format!("{}f=", "d/".repeat(3000))])), Code::LimitExceeded, "deep");
    let overlapping =
        Tar::new().pax(&[("GNU.sparse.size", b"9"), ("GNU.sparse.map", b"4,1,0,1")]).line("f=ab");
    assert_fails(world.rootfs(&overlapping.finish()), Code::Corrupt, "sparse");
    assert_fails(
        world.rootfs(&Tar::new().pax(&[("uid", b"4294967296")]).line("f=").finish()),
        Code::Corrupt,
        "id",
    );
    assert_eq!(world.names().len(), 0);
}

#[test]
fn damaged_headers_give_errors_or_trees_but_no_panic() {
    let world = World::new();
    let sparse: &[(&str, &[u8])] =
        &[("GNU.sparse.size", b"9"), ("GNU.sparse.map", b"0,1,4,1"), ("mtime", b"-1.5")];
    let whole = Tar::new().line("d/").pax(sparse).line("d/f=ab").line("l->d").line("l/h=>d/f").finish();
    let mut random = rand::rngs::SmallRng::seed_from_u64(7);
    let batch = world.store.begin().unwrap();
    for _ in 0..200 {
        let mut tar = whole.clone();
        let block = [0, 1, 2, 3, 5, 6][random.next_u32() as usize % 6] * 512;
        let bytes = b"\0 -./0179SLKxg=\n\x80\xff";
        for _ in 0..3 {
            tar[block + random.next_u32() as usize % if block == 1024 { 64 } else { 170 }] =
                bytes[random.next_u32() as usize % bytes.len()];
        }
        if block != 1024 {
            let mut header = Header::from_byte_slice(&tar[block..block + 512]).clone();
            header.set_cksum();
            tar[block..block + 512].copy_from_slice(header.as_bytes());
        }
        let layer = crate::layer::import(&batch, crate::layer::Ending::Any, |feed| Ok(feed.write_all(&tar)?));
        let tree = layer.and_then(|layer| {
            layer.write(&batch, std::io::sink()).unwrap();
            crate::layer::apply(&batch, &layer, None, crate::layer::Names::Whiteouts)
        });
        assert!(tree.is_ok() || tree.is_err_and(|error| error.code != Code::Internal));
    }
}
