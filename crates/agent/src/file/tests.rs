//! The operations that change files, on a directory of the machine that runs the tests.

use std::ffi::OsStr;
use std::fs;
use std::io::{self, Read};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{MetadataExt, PermissionsExt, symlink};
use std::path::Path;
use std::time::{Duration, SystemTime};

use marcot_protocol::file::Condition;
use marcot_protocol::{Cause, Outcome};
use sha2::{Digest, Sha256};
use tar::{EntryType, Header};
use tempfile::TempDir;

use super::{pack, tree, unpack, write};

fn scratch() -> TempDir {
    crate::guest::open(false).unwrap();
    TempDir::new().unwrap()
}

fn bytes(path: &Path) -> &[u8] {
    path.as_os_str().as_bytes()
}

fn names(dir: &Path) -> Vec<String> {
    let mut names: Vec<_> =
        fs::read_dir(dir).unwrap().map(|entry| entry.unwrap().file_name().into_string().unwrap()).collect();
    names.sort();
    names
}

fn put(path: &Path, condition: Condition, content: impl Read) -> Outcome<()> {
    let options = write::Options { mode: None, parents: true, condition, size: None };
    write::write(bytes(path), &options, &mut io::BufReader::new(content)).map(drop)
}

/// Each entry is a type, a name, and a link's target or a file's content.
fn archive(entries: &[(EntryType, &str, &str)]) -> Vec<u8> {
    let mut builder = tar::Builder::new(Vec::new());
    for &(kind, name, text) in entries {
        let (content, target) = if kind.is_file() { (text, "") } else { ("", text) };
        let mut header = Header::new_gnu();
        header.as_old_mut().name[..name.len()].copy_from_slice(name.as_bytes());
        header.as_old_mut().linkname[..target.len()].copy_from_slice(target.as_bytes());
        header.set_entry_type(kind);
        header.set_mode(0o755);
        header.set_size(content.len() as u64);
        header.set_cksum();
        builder.append(&header, content.as_bytes()).unwrap();
    }
    builder.into_inner().unwrap()
}

fn extract(into: &Path, archive: &[u8]) -> Outcome<()> {
    unpack::unpack(bytes(into), false, None, &mut &archive[..])
}

#[test]
fn a_write_goes_through_a_link_and_keeps_the_mode() {
    let dir = scratch();
    let (link, file) = (dir.path().join("link"), dir.path().join("file"));
    symlink("file", &link).unwrap();
    put(&link, Condition::Absent, &b"one"[..]).unwrap();
    fs::set_permissions(&file, fs::Permissions::from_mode(0o751)).unwrap();
    put(&link, Condition::Sha256(Sha256::digest("one").into()), &b"two"[..]).unwrap();
    assert_eq!(fs::read(&file).unwrap(), b"two");
    assert_eq!(fs::metadata(&file).unwrap().mode() & 0o7777, 0o751);
    assert!(link.is_symlink());
    assert_eq!(names(dir.path()), ["file", "link"]);
}

#[test]
fn a_condition_is_checked_after_the_upload() {
    /// Writes the file itself while it is being uploaded.
    struct Rival<'a>(&'a Path);
    impl Read for Rival<'_> {
        fn read(&mut self, _: &mut [u8]) -> io::Result<usize> {
            fs::write(self.0, "rival").map(|()| 0)
        }
    }
    let dir = scratch();
    let file = dir.path().join("file");
    assert_eq!(put(&file, Condition::Absent, Rival(&file)).unwrap_err().cause, Cause::Condition);
    fs::write(&file, "old").unwrap();
    let unchanged = Condition::Sha256(Sha256::digest("old").into());
    assert_eq!(put(&file, unchanged, Rival(&file)).unwrap_err().cause, Cause::Condition);
    assert_eq!(fs::read(&file).unwrap(), b"rival");
    assert_eq!(names(dir.path()), ["file"]);
}

#[test]
fn an_abandoned_or_oversized_write_leaves_nothing() {
    let dir = scratch();
    let file = dir.path().join("file");
    // Reading a directory fails.
    put(&file, Condition::Always, b"start".chain(fs::File::open(dir.path()).unwrap())).unwrap_err();
    let options =
        write::Options { mode: None, parents: false, condition: Condition::Always, size: Some(u64::MAX) };
    let failure = write::write(bytes(&file), &options, &mut io::empty()).unwrap_err();
    assert_eq!(failure.errno, Some(libc::ENOSPC));
    assert!(names(dir.path()).is_empty());
}

#[test]
fn a_tree_survives_packing_and_unpacking() {
    let dir = scratch();
    let (from, to) = (dir.path().join("from"), dir.path().join("to"));
    let odd = Path::new(&"long".repeat(50)).join(OsStr::from_bytes(b"\xff\n\\"));
    let (content, target) = (b"0123456".repeat(100_000), format!("a//./{}/", "far".repeat(50)));
    let mtime = SystemTime::UNIX_EPOCH + Duration::from_secs(1_000_000);
    fs::create_dir_all(from.join(odd.parent().unwrap())).unwrap();
    fs::write(from.join(&odd), &content).unwrap();
    fs::set_permissions(from.join(&odd), fs::Permissions::from_mode(0o4750)).unwrap();
    fs::hard_link(from.join(&odd), from.join("twin")).unwrap();
    symlink(&target, from.join("link")).unwrap();
    for path in [from.join(&odd), from.clone()] {
        fs::File::open(path).unwrap().set_modified(mtime).unwrap();
    }

    let mut packed = Vec::new();
    let mut collect = |data| {
        packed.extend(data);
        Ok(())
    };
    pack::pack(bytes(&from), b"to", false, &mut collect).unwrap();
    // The second time, everything is in the way.
    for _ in 0..2 {
        extract(dir.path(), &packed).unwrap();
        let file = fs::metadata(to.join(&odd)).unwrap();
        assert!(fs::read(to.join(&odd)).unwrap() == content);
        assert_eq!((file.mode() & 0o7777, file.modified().unwrap(), file.nlink()), (0o4750, mtime, 2));
        assert_eq!(fs::metadata(to.join("twin")).unwrap().ino(), file.ino());
        assert_eq!(fs::read_link(to.join("link")).unwrap().as_os_str(), OsStr::new(&target));
        assert_eq!(fs::metadata(&to).unwrap().modified().unwrap(), mtime);
        assert_eq!(names(&to), names(&from));
    }
}

#[test]
fn no_entry_writes_outside_the_destination() {
    use EntryType::{Link, Regular, Symlink};
    let dir = scratch();
    let (inside, outside) = (dir.path().join("inside"), dir.path().join("outside"));
    fs::create_dir(&inside).unwrap();
    fs::write(&outside, "kept").unwrap();
    for entries in [
        &[(Regular, "../outside", "lost")][..],
        &[(Symlink, "up", ".."), (Regular, "up/outside", "lost")],
        &[(Symlink, "top", dir.path().to_str().unwrap()), (Regular, "top/new/file", "lost")],
        &[(Link, "twin", "up/outside")],
    ] {
        extract(&inside, &archive(entries)).unwrap_err();
    }
    extract(&inside, &archive(&[(Symlink, "file", "../outside"), (Regular, "/file", "new")])).unwrap();
    assert_eq!(fs::read(inside.join("file")).unwrap(), b"new");
    assert_eq!(fs::read(&outside).unwrap(), b"kept");
    assert_eq!(names(dir.path()), ["inside", "outside"]);
}

#[test]
fn a_directory_and_a_file_never_replace_each_other() {
    use EntryType::{Directory, Regular};
    let dir = scratch();
    extract(dir.path(), &archive(&[(Regular, "./dir/file", "")])).unwrap();
    let errno = |entry| extract(dir.path(), &archive(&[entry])).unwrap_err().errno;
    assert_eq!(errno((Regular, "dir", "")), Some(libc::EISDIR));
    assert_eq!(errno((Directory, "dir/file", "")), Some(libc::ENOTDIR));
    assert_eq!(names(dir.path()), ["dir"]);
}

#[test]
fn a_cut_or_endless_archive_is_refused() {
    let dir = scratch();
    let whole = archive(&[(EntryType::Regular, "file", "content")]);
    assert_eq!(extract(dir.path(), &whole[..515]).unwrap_err().cause, Cause::Invalid);

    let mut header = Header::new_gnu();
    header.set_entry_type(EntryType::GNULongName);
    header.set_size(1 << 40);
    header.set_cksum();
    let mut endless = header.as_bytes().chain(io::repeat(b'x'));
    assert_eq!(
        unpack::unpack(bytes(dir.path()), false, None, &mut endless).unwrap_err().cause,
        Cause::Invalid
    );
    assert!(names(dir.path()).is_empty());
}

#[test]
fn a_directory_gets_the_mode_that_was_asked_for() {
    let dir = scratch();
    let path = dir.path().join("a/b");
    assert_eq!(tree::make_dir(bytes(&path), None, false).unwrap_err().raw_os_error(), Some(libc::ENOENT));
    tree::make_dir(bytes(&path), Some(0o1777), true).unwrap();
    assert_eq!(fs::metadata(&path).unwrap().mode() & 0o7777, 0o1777);
    assert_eq!(tree::make_dir(bytes(&path), None, false).unwrap_err().raw_os_error(), Some(libc::EEXIST));
}

#[test]
fn removing_a_tree_follows_no_link() {
    let dir = scratch();
    let (doomed, kept) = (dir.path().join("doomed"), dir.path().join("kept"));
    tree::make_dir(bytes(&doomed.join("a/b")), None, true).unwrap();
    put(&kept.join("file"), Condition::Always, io::empty()).unwrap();
    symlink(&kept, doomed.join("a/link")).unwrap();
    assert_eq!(tree::remove(bytes(&doomed), false).unwrap_err().errno, Some(libc::ENOTEMPTY));
    tree::remove(bytes(&doomed), true).unwrap();
    assert_eq!(names(dir.path()), ["kept"]);
    assert_eq!(names(&kept), ["file"]);
}
