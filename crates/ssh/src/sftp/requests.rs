//! Answers each kind of request.

use std::io;

use bytes::Bytes;
use marcot::api::{Code, FileKind, MakeDir, MakeLink, MoveFile, RemoveFile};
use marcot::{Error, Result};
use russh_sftp::de::from_bytes;
use russh_sftp::protocol::{
    Attrs, Data, Extended, ExtendedReply, File, FileAttributes, Handle, Name, Packet, StatusCode, Version,
};

use super::handles::MAX_HANDLES;
use super::{MAX_DATA, MAX_PACKET, Sftp, attributes};

const RENAME: &str = "posix-rename@openssh.com";
const HARD_LINK: &str = "hardlink@openssh.com";
const SET_LINK: &str = "lsetstat@openssh.com";
const LIMITS: &str = "limits@openssh.com";
/// So many of the longest names fit in a packet.
const NAMES_AT_ONCE: usize = 100;
/// The kernel's limit on the links in one path.
const LINK_LIMIT: usize = 40;

/// The library reads names as UTF-8. Whether it has had to replace a byte in the name that is about to be made.
fn is_mangled(request: &Packet, raw: &[u8]) -> bool {
    let names: &[&str] = match request {
        Packet::Open(it) => &[&it.filename],
        Packet::MkDir(it) => &[&it.path],
        Packet::Rename(it) => &[&it.newpath],
        Packet::Symlink(it) => &[&it.linkpath, &it.targetpath],
        _ => &[],
    };
    names.iter().any(|name| !name.is_ascii() && !raw.windows(name.len()).any(|part| part == name.as_bytes()))
}

fn unreadable(error: impl std::fmt::Display) -> Error {
    Error::invalid(format!("the request is malformed: {error}"))
}

impl Sftp<'_> {
    pub async fn answer(&mut self, id: u32, request: Packet, raw: &[u8]) -> Packet {
        if is_mangled(&request, raw) {
            return Packet::status(id, StatusCode::OpUnsupported, "the name is not UTF-8", "en");
        }
        if !matches!(request, Packet::Read(_) | Packet::Write(_)) {
            self.handles.flush().await;
        }
        self.perform(id, request).await.unwrap_or_else(|error| {
            let is_not_dir =
                |errno| io::Error::from_raw_os_error(errno).kind() == io::ErrorKind::NotADirectory;
            let status = match error.code {
                Code::NotFound => StatusCode::NoSuchFile,
                _ if error.errno.is_some_and(is_not_dir) => StatusCode::NoSuchFile,
                Code::PermissionDenied => StatusCode::PermissionDenied,
                Code::Unsupported => StatusCode::OpUnsupported,
                _ => StatusCode::Failure,
            };
            Packet::status(id, status, &error.message, "en")
        })
    }

    async fn perform(&mut self, id: u32, request: Packet) -> Result<Packet> {
        let login = self.login;
        let (done, end) = (|()| Packet::error(id, StatusCode::Ok), Packet::error(id, StatusCode::Eof));
        let handle = |handle| Packet::Handle(Handle { id, handle });
        let attrs = |info| Packet::Attrs(Attrs { id, attrs: attributes::of(&info) });
        let name = |name: String| {
            let file = File { filename: name.clone(), longname: name, attrs: FileAttributes::default() };
            Packet::Name(Name { id, files: vec![file] })
        };
        match request {
            Packet::Init(_) => {
                let extensions =
                    [RENAME, HARD_LINK, SET_LINK, LIMITS].map(|name| (name.into(), "1".into())).into();
                Ok(Packet::Version(Version { version: 3, extensions }))
            }
            Packet::Open(it) => self.open(it).await.map(handle),
            Packet::OpenDir(it) => self.open_dir(&it.path).await.map(handle),
            Packet::Close(it) => self.close(&it.handle).await.map(done),
            Packet::Read(it) => {
                let data = self.read(it).await?;
                Ok(if data.is_empty() { end } else { Packet::Data(Data { id, data }) })
            }
            Packet::Write(it) => self.write(it).await.map(done),
            Packet::ReadDir(it) => {
                let entries = &mut self.handles.get(&it.handle)?.entries;
                let next = entries.drain(entries.len().saturating_sub(NAMES_AT_ONCE)..);
                let files: Vec<_> = next.map(|info| attributes::listed(&info, &login.account)).collect();
                Ok(if files.is_empty() { end } else { Packet::Name(Name { id, files }) })
            }
            Packet::Stat(it) => login.stat(&it.path, true).await.map(attrs),
            Packet::Lstat(it) => login.stat(&it.path, false).await.map(attrs),
            Packet::Fstat(it) => login.stat(&self.handles.get(&it.handle)?.path, true).await.map(attrs),
            Packet::SetStat(it) => {
                self.change(attributes::setting(login.at(&it.path), true, &it.attrs)).await.map(done)
            }
            Packet::FSetStat(it) => self.set_open(&it.handle, &it.attrs).await.map(done),
            Packet::MkDir(it) => {
                let mode = it.attrs.permissions.map(|mode| mode & 0o7755);
                self.change(MakeDir { at: login.at(&it.path), mode, parents: false }).await.map(done)
            }
            Packet::Remove(it) => self.remove(&it.filename, false).await.map(done),
            Packet::RmDir(it) => self.remove(&it.path, true).await.map(done),
            Packet::Rename(it) => self.rename(&it.oldpath, &it.newpath, true).await.map(done),
            // OpenSSH sends the two names the other way round, and all clients have followed it.
            Packet::Symlink(it) => {
                let link = MakeLink { at: login.at(&it.targetpath), target: it.linkpath.into(), hard: false };
                self.change(link).await.map(done)
            }
            Packet::ReadLink(it) => {
                let target = login.stat(&it.path, false).await?.target;
                target.map(name).ok_or_else(|| Error::invalid(format!("{} is no link", it.path)))
            }
            Packet::RealPath(it) => self.real_path(&it.path).await.map(name),
            Packet::Extended(it) if it.request == LIMITS => {
                let limits = [MAX_PACKET, MAX_DATA, MAX_DATA, MAX_HANDLES];
                let data = limits.map(|limit| (limit as u64).to_be_bytes()).concat();
                Ok(Packet::ExtendedReply(ExtendedReply { id, data }))
            }
            Packet::Extended(it) => self.extended(it).await.map(done),
            _ => Ok(Packet::error(id, StatusCode::BadMessage)),
        }
    }

    async fn extended(&mut self, Extended { request, data, .. }: Extended) -> Result<()> {
        let (login, mut data) = (self.login, Bytes::from(data));
        let mut path = || {
            let name: Vec<u8> = from_bytes(&mut data).map_err(unreadable)?;
            String::from_utf8(name).map_err(|_| Error::new(Code::Unsupported, "the name is not UTF-8"))
        };
        match &*request {
            RENAME => self.rename(&path()?, &path()?, false).await,
            HARD_LINK => {
                let (target, at) = (login.absolute(&path()?).into(), login.at(&path()?));
                self.change(MakeLink { at, target, hard: true }).await
            }
            SET_LINK => {
                let (at, attrs) = (login.at(&path()?), from_bytes(&mut data).map_err(unreadable)?);
                self.change(attributes::setting(at, false, &attrs)).await
            }
            _ => Err(Error::new(Code::Unsupported, format!("{request} is not served"))),
        }
    }

    async fn remove(&mut self, path: &str, directory: bool) -> Result<()> {
        if (self.login.stat(path, false).await?.kind == FileKind::Directory) != directory {
            return Err(Error::invalid(format!(
                "{path} is {} directory",
                if directory { "no" } else { "a" }
            )));
        }
        self.change(RemoveFile { at: self.login.at(path), recursive: false }).await
    }

    async fn rename(&mut self, from: &str, to: &str, if_absent: bool) -> Result<()> {
        let (from, to) = (self.login.absolute(from), self.login.absolute(to));
        self.change(MoveFile { at: self.login.at(&from), to: to.as_str().into(), if_absent }).await?;
        self.handles.follow_rename(&from, &to);
        Ok(())
    }

    /// The path without links, `.` and `..`. Its last name need not exist.
    async fn real_path(&self, path: &str) -> Result<String> {
        let names = |path: &str| -> Vec<String> {
            path.rsplit('/').filter(|name| !["", "."].contains(name)).map(Into::into).collect()
        };
        let (mut left, mut real, mut links) = (names(&self.login.absolute(path)), String::new(), 0);
        while let Some(name) = left.pop() {
            if name == ".." {
                real.truncate(real.rfind('/').unwrap_or(0));
                continue;
            }
            let next = format!("{real}/{name}");
            match self.login.stat(&next, false).await.map(|info| info.target) {
                Ok(Some(_)) if links == LINK_LIMIT => {
                    return Err(Error::invalid(format!("{path}: too many links")));
                }
                Ok(Some(target)) => {
                    if target.starts_with('/') {
                        real.clear();
                    }
                    left.extend(names(&target));
                    links += 1;
                }
                Err(error) if error.code != Code::NotFound || !left.is_empty() => return Err(error),
                _ => real = next,
            }
        }
        Ok(if real.is_empty() { "/".into() } else { real })
    }
}
