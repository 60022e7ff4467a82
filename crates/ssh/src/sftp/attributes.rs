//! Files as SFTP describes them.

use marcot::api::{Account, FileInfo, FileKind, Place, SetAttributes, Timestamp};
use russh_sftp::protocol::{File, FileAttributes};

/// The type as `ls` shows it, and as `st_mode` has it.
fn file_type(kind: FileKind) -> (char, u32) {
    match kind {
        FileKind::Fifo => ('p', 0o010_000),
        FileKind::CharDevice => ('c', 0o020_000),
        FileKind::Directory => ('d', 0o040_000),
        FileKind::BlockDevice => ('b', 0o060_000),
        FileKind::File => ('-', 0o100_000),
        FileKind::Symlink => ('l', 0o120_000),
        FileKind::Socket => ('s', 0o140_000),
    }
}

pub fn of(info: &FileInfo) -> FileAttributes {
    let time = Some(u32::try_from(info.modified.as_second().max(0)).unwrap_or(u32::MAX));
    FileAttributes {
        size: Some(info.size),
        uid: Some(info.uid),
        gid: Some(info.gid),
        permissions: Some(file_type(info.kind).1 | info.mode),
        atime: time,
        mtime: time,
        ..FileAttributes::default()
    }
}

/// A directory's entry, with its line for `ls -l`.
pub fn listed(info: &FileInfo, account: &Account) -> File {
    let (filename, attrs) = (info.path.path.rsplit('/').next().unwrap_or_default().to_owned(), of(info));
    let owner =
        account.name.clone().filter(|_| info.uid == account.uid).unwrap_or_else(|| info.uid.to_string());
    let (kind, mode, time) =
        (file_type(info.kind).0, attrs.permissions(), info.modified.strftime("%b %e %H:%M"));
    let longname = format!("{kind}{mode}    1 {owner:<8} {:<8} {:>8} {time} {filename}", info.gid, info.size);
    File { filename, longname, attrs }
}

pub fn setting(at: Place, follow: bool, attrs: &FileAttributes) -> SetAttributes {
    let time = |seconds: Option<u32>| Timestamp::from_second(seconds?.into()).ok();
    SetAttributes {
        at,
        follow,
        mode: attrs.permissions.map(|mode| mode & 0o7777),
        uid: attrs.uid,
        gid: attrs.gid,
        size: attrs.size,
        modified: time(attrs.mtime),
        accessed: time(attrs.atime),
    }
}
