use std::os::unix::fs::{MetadataExt, PermissionsExt, symlink};
use std::path::Path;

use tar::{EntryType, Header};
use tempfile::TempDir;

use super::archive::Packer;
use super::extract::Extractor;
use super::*;

/// Each entry is `dir/`, `file=content`, `link->target`, `hard=>target` or `device!`, with no check of its names.
fn tar(entries: &[&str]) -> Vec<u8> {
    let mut tar = tar::Builder::new(Vec::new());
    for entry in entries {
        let marks = [
            ("->", EntryType::Symlink),
            ("=>", EntryType::Link),
            ("=", EntryType::Regular),
            ("!", EntryType::Char),
        ];
        let marked = marks.into_iter().find_map(|(mark, kind)| Some((entry.split_once(mark)?, kind)));
        let ((path, rest), kind) = marked.unwrap_or(((entry, ""), EntryType::Directory));
        let (content, target) = if kind == EntryType::Regular { (rest, "") } else { ("", rest) };
        let mut header = Header::new_gnu();
        header.as_old_mut().name[..path.len()].copy_from_slice(path.as_bytes());
        header.set_link_name_literal(target).unwrap();
        header.set_entry_type(kind);
        header.set_size(content.len() as u64);
        header.set_mode(0o6755);
        header.set_uid(0);
        header.set_gid(0);
        header.set_device_major(1).unwrap();
        header.set_device_minor(3).unwrap();
        header.set_cksum();
        tar.append(&header, content.as_bytes()).unwrap();
    }
    tar.into_inner().unwrap()
}

/// A directory `out` to copy to, beside a directory `victim` that must never change.
struct Host(TempDir);

impl Host {
    fn new() -> Host {
        let host = Host(TempDir::new().unwrap());
        fs_err::create_dir(host.path("out")).unwrap();
        fs_err::create_dir(host.path("victim")).unwrap();
        fs_err::write(host.path("victim/secret"), "safe").unwrap();
        host
    }

    fn path(&self, path: &str) -> PathBuf {
        self.0.path().join(path)
    }

    fn copy(&self, source: &str, to: &str, tar: impl Read) -> Result<()> {
        let stamp = |path| {
            self.path(path).metadata().map(|it| (it.mode(), it.nlink(), it.modified().unwrap())).unwrap()
        };
        let before = ["victim", "victim/secret"].map(stamp);
        let source = Source::of(source.as_bytes());
        let result = Extractor::new(&self.path(to), &source, false, &|_| {}).and_then(|mut extractor| {
            archive::read(tar, source.top(), &mut extractor)?;
            extractor.finish()
        });
        assert_eq!(["victim", "victim/secret"].map(stamp), before);
        assert_eq!(self.list("victim"), ["secret=safe"]);
        assert_eq!(fs_err::read_dir(self.0.path()).unwrap().count(), 2);
        result
    }

    /// What is below a directory, written as for [`tar`].
    fn list(&self, directory: &str) -> Vec<String> {
        let mut listing = Listing::default();
        walk::read(&self.path(directory), false, &mut listing, &|skipped| panic!("{skipped}")).unwrap();
        listing.0.split_off(1)
    }
}

#[derive(Default)]
struct Listing(Vec<String>);

impl Sink for Listing {
    fn put(&mut self, item: &Item, content: &mut dyn Read) -> Result<()> {
        let path = |names: &Names| names.join(&b'/').escape_ascii().to_string();
        self.0.push(match &item.kind {
            Kind::Directory => format!("{}/", path(&item.names)),
            Kind::File { .. } => format!("{}={}", path(&item.names), io::read_to_string(content)?),
            Kind::Symlink { target } => format!("{}->{}", path(&item.names), target.escape_ascii()),
            Kind::HardLink { to } => format!("{}=>{}", path(&item.names), path(to)),
            Kind::Fifo | Kind::Device { .. } => format!("{}!", path(&item.names)),
        });
        Ok(())
    }
}

#[test]
fn the_rules_are_dockers() {
    let (file, directory, content) = (tar(&["f=1"]), tar(&["d/", "d/f=1"]), tar(&["./", "./f=1"]));
    for (source, tar, to, added) in [
        ("/f", &file, "new", Some(&["new=1"][..])),
        ("/f", &file, "new/", None),
        ("/f", &file, "new/f", None),
        ("/f", &file, "file", Some(&["file=1"])),
        ("/f", &file, "file/", None),
        ("/f", &file, "dir", Some(&["dir/f=1"])),
        ("/f/", &file, "dir", None),
        ("/d", &directory, "new", Some(&["new/", "new/f=1"])),
        ("/d", &directory, "new/", Some(&["new/", "new/f=1"])),
        ("/d", &directory, "file", None),
        ("/d", &directory, "dir", Some(&["dir/d/", "dir/d/f=1"])),
        ("/d/", &directory, "dir/.", Some(&["dir/d/", "dir/d/f=1"])),
        ("/d/.", &content, "dir", Some(&["dir/f=1"])),
        ("/d/.", &content, "new", Some(&["new/", "new/f=1"])),
        ("/", &content, "dir", Some(&["dir/f=1"])),
    ] {
        let host = Host::new();
        fs_err::create_dir(host.path("out/dir")).unwrap();
        fs_err::write(host.path("out/file"), "0").unwrap();
        let result = host.copy(source, &format!("out/{to}"), &tar[..]);
        let mut new = host.list("out");
        new.retain(|entry| entry != "dir/" && entry != "file=0");
        assert_eq!(result.is_ok(), added.is_some(), "{source} to {to}: {result:?}");
        assert_eq!(new, added.unwrap_or_default(), "{source} to {to}");
    }
}

#[test]
fn no_entry_gets_out() {
    for entries in [
        &["other=x"][..],
        &["d/", "other=x"],
        &["d/", "d/../other=x"],
        &["d/", "d/../../victim/secret=x"],
        &["d/", "VICTIM/secret=x"],
        &["d/f=x"],
        &["d->VICTIM", "d/secret=x"],
        &["d->VICTIM", "d/", "d/secret=x"],
        &["d/", "d->VICTIM", "d/secret=x"],
        &["d/", "d/l->../../victim", "d/l/secret=x"],
        &["d/", "d/l->VICTIM", "d/l/", "d/l/secret=x"],
        &["d/", "d/l/", "d/l->VICTIM", "d/l/secret=x"],
        &["d/", "d/h=>VICTIM/secret"],
        &["d/", "d/h=>d/../../victim/secret"],
        &["d/", "d/l->VICTIM", "d/h=>d/l/secret"],
        &["d=>d"],
        &["d!"],
        &[],
    ] {
        let host = Host::new();
        let victim = host.path("victim").display().to_string();
        let entries: Vec<_> = entries.iter().map(|entry| entry.replace("VICTIM", &victim)).collect();
        let tar = tar(&entries.iter().map(String::as_str).collect::<Vec<_>>());
        assert!(host.copy("/d", "out", &tar[..]).is_err(), "{entries:?}");
        assert!(
            host.list("out").iter().all(|entry| entry.starts_with('d') && !entry.contains(".marcot")),
            "{entries:?}"
        );
    }
}

#[test]
fn links_in_the_archive_are_replaced_and_not_followed() {
    let host = Host::new();
    let tar = tar(&["d/", "d/a->../../victim/secret", "d/b=>d/a", "d/a=1", "d/b=2", "d/b=>d/b"]);
    host.copy("/d", "out", &tar[..]).unwrap();
    assert_eq!(host.list("out"), ["d/", "d/a=1", "d/b=2"]);
}

#[test]
fn links_in_the_destination_are_not_followed() {
    let host = Host::new();
    symlink("../victim", host.path("out/dir")).unwrap();
    symlink("../victim/secret", host.path("out/soft")).unwrap();
    assert!(host.copy("/dir", "out", &tar(&["dir/", "dir/secret=x"])[..]).is_err());
    assert!(host.copy("/.", "out", &tar(&["./", "h=>dir/secret"])[..]).is_err());
    assert!(host.copy("/secret", "out/dir", &tar(&["secret=x"])[..]).is_err());
    assert!(host.copy("/secret", "out/soft", &tar(&["secret=x"])[..]).is_err());
    host.copy("/soft", "out", &tar(&["soft=x"])[..]).unwrap();
    assert_eq!(host.list("out"), ["dir->../victim", "soft=x"]);
}

#[test]
fn a_slash_asks_to_follow_a_link_at_the_destination() {
    let host = Host::new();
    symlink(".", host.path("out/here")).unwrap();
    host.copy("/f", "out/here/", &tar(&["f=1"])[..]).unwrap();
    assert_eq!(host.list("out"), ["f=1", "here->."]);
}

#[test]
fn devices_and_setuid_bits_stay_behind() {
    let host = Host::new();
    fs_err::set_permissions(host.path("out"), PermissionsExt::from_mode(0o700)).unwrap();
    host.copy("/d/.", "out", &tar(&["./", "d/", "d/f=1", "d/null!"])[..]).unwrap();
    assert_eq!(host.list("out"), ["d/", "d/f=1"]);
    let modes = ["out", "out/d", "out/d/f"].map(|path| host.path(path).metadata().unwrap().mode() & 0o7777);
    assert_eq!(modes, [0o700, 0o755, 0o755]);
}

struct Failing;

impl Read for Failing {
    fn read(&mut self, _: &mut [u8]) -> io::Result<usize> {
        Err(Error::new(Code::GuestFailed, "it died").into())
    }
}

#[test]
fn a_copy_that_is_cut_off_leaves_the_old_file() {
    let host = Host::new();
    fs_err::write(host.path("out/f"), "old").unwrap();
    let tar = tar(&[&format!("f={}", "x".repeat(1000))]);
    for length in [0, 100, 512, 1000, 1512, 1536] {
        assert_eq!(host.copy("/f", "out", &tar[..length]).unwrap_err().code, Code::Corrupt, "{length}");
        assert_eq!(host.list("out"), ["f=old"]);
    }
    for length in [0, 1000, tar.len()] {
        assert_eq!(host.copy("/f", "out", tar[..length].chain(Failing)).unwrap_err().code, Code::GuestFailed);
        assert_eq!(host.list("out"), ["f=old"]);
    }
}

#[test]
fn endless_headers_and_trailers_are_refused() {
    for kind in [EntryType::GNULongName, EntryType::XHeader, EntryType::XGlobalHeader] {
        let mut header = Header::new_gnu();
        header.set_entry_type(kind);
        header.set_size(1 << 40);
        header.set_cksum();
        let endless = header.as_bytes().chain(io::repeat(b'a'));
        assert_eq!(Host::new().copy("/f", "out", endless).unwrap_err().code, Code::LimitExceeded);
    }
    assert!(Host::new().copy("/f", "out", tar(&["f=1"]).chain(io::repeat(0))).is_err());
}

struct Packing(Packer<Vec<u8>>);

impl Sink for Packing {
    fn put(&mut self, item: &Item, content: &mut dyn Read) -> Result<()> {
        self.0.add(item, content, |names| [&[b"top".to_vec()], names].concat().join(&b'/'))
    }
}

#[test]
fn a_tree_survives_the_way_in_and_out() {
    let (from, to) = (Host::new(), Host::new());
    let long = from.path("out").join("n".repeat(200));
    fs_err::create_dir(&long).unwrap();
    fs_err::write(long.join(std::ffi::OsStr::from_bytes(b"\xff\n")), "x".repeat(CHUNK + 1)).unwrap();
    fs_err::write(long.join("empty"), "").unwrap();
    fs_err::hard_link(long.join("empty"), from.path("out/z")).unwrap();
    symlink(format!(".//{}/", "t".repeat(150)), from.path("out/link")).unwrap();
    rustix::fs::mkfifoat(rustix::fs::CWD, from.path("out/fifo"), rustix::fs::Mode::RUSR).unwrap();
    fs_err::set_permissions(&long, PermissionsExt::from_mode(0o750)).unwrap();
    std::fs::File::open(&long)
        .unwrap()
        .set_modified(std::time::UNIX_EPOCH + std::time::Duration::from_secs(7))
        .unwrap();

    let mut packing = Packing(Packer::new(Vec::new()));
    walk::read(&from.path("out"), false, &mut packing, &|_| {}).unwrap();
    to.copy("/top", "out", &packing.0.finish().unwrap()[..]).unwrap();

    assert_eq!(to.list("out/top"), from.list("out"));
    assert_eq!(walk::size(&from.path("out"), false), Ok(CHUNK as u64 + 1));
    let copy = to.path("out/top").join(Path::new(long.file_name().unwrap())).metadata().unwrap();
    assert_eq!((copy.mode() & 0o7777, copy.mtime()), (0o750, 7));
}

#[test]
fn holes_keep_their_places() {
    let host = Host::new();
    let kind = Kind::File { size: 7, data: vec![1..2, 4..6] };
    let item = Item { names: Names::new(), kind, mode: 0o644, uid: 0, gid: 0, mtime: 0 };
    let mut extractor = Extractor::new(&host.path("out"), &Source::of(b"/f"), false, &|_| {}).unwrap();
    extractor.put(&item, &mut &b"abc"[..]).unwrap();
    extractor.finish().unwrap();
    let mut packing = Packing(Packer::new(Vec::new()));
    packing.put(&item, &mut &b"abc"[..]).unwrap();
    host.copy("/top", "out", &packing.0.finish().unwrap()[..]).unwrap();
    assert_eq!(host.list("out"), ["f=\0a\0\0bc\0", "top=\0a\0\0bc\0"]);
}

#[test]
fn a_directory_is_below_itself_and_not_below_its_neighbour() {
    assert!(
        rules::is_below(b"/a/b/", b"/a/.") && rules::is_below(b"/a", b"/a") && rules::is_below(b"/a", b"/")
    );
    assert!(
        !rules::is_below(b"/ab", b"/a")
            && !rules::is_below(b"/", b"/a")
            && !rules::is_below(b"/a/../b", b"/a")
    );
}
