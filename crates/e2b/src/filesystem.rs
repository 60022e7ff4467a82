//! Describes, lists, makes, moves and removes files.

use axum::http::StatusCode;
use marcot::api::{FileInfo, FileKind, ListFiles, MakeDir, MoveFile, RemoveFile, StatFile};
use serde::Deserialize;
use serde_json::{Value, json};

use crate::accounts::Actor;
use crate::failure::{Failure, Result, found};

/// Every request about files.
#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Subject {
    #[serde(alias = "source")]
    pub path: String,
    destination: String,
    depth: u32,
    pub recursive: bool,
    pub include_entry: bool,
}

pub fn file_name(path: &str) -> &str {
    path.rsplit('/').find(|name| !name.is_empty()).unwrap_or("/")
}

/// As Go prints a mode, which is what envd does.
fn permissions(file: &FileInfo) -> String {
    let kind = match file.kind {
        FileKind::File => "-",
        FileKind::Directory => "d",
        FileKind::Symlink => "L",
        FileKind::Fifo => "p",
        FileKind::Socket => "S",
        FileKind::CharDevice => "Dc",
        FileKind::BlockDevice => "D",
    };
    let bit = |(letter, place): (char, u32)| if file.mode & (0o400 >> place) == 0 { '-' } else { letter };
    kind.chars().chain("rwxrwxrwx".chars().zip(0..).map(bit)).collect()
}

impl Actor {
    pub async fn info(&self, path: &str, follow: bool) -> Result<FileInfo> {
        Ok(self.sandbox.client.send(StatFile { at: self.at(path), follow }).await?)
    }

    pub async fn entries(&self, files: Vec<FileInfo>) -> Result<Vec<Value>> {
        let sandbox = &self.sandbox;
        let (users, groups) =
            tokio::try_join!(sandbox.database("/etc/passwd"), sandbox.database("/etc/group"))?;
        let mut entries = Vec::new();
        for file in files {
            let (path, is_link) = (&file.path.path, file.kind == FileKind::Symlink);
            // A link has the type of what it points to.
            let target =
                if is_link { self.info(path, true).await.map_or(file.kind, |it| it.kind) } else { file.kind };
            let kind = match target {
                FileKind::Directory => "FILE_TYPE_DIRECTORY",
                FileKind::Symlink => "FILE_TYPE_SYMLINK",
                _ => "FILE_TYPE_FILE",
            };
            entries.push(json!({
                "name": file_name(path),
                "path": path,
                "type": kind,
                "size": file.size.to_string(),
                "mode": file.mode & 0o777,
                "permissions": permissions(&file),
                "owner": users.name(file.uid),
                "group": groups.name(file.gid),
                // Protobuf's calendar starts at the year 1.
                "modifiedTime": file.modified.max(jiff::Timestamp::constant(-62_135_596_800, 0)),
                "isSymlink": is_link,
                "symlinkTarget": file.target,
            }));
        }
        Ok(entries)
    }

    async fn entry(&self, path: &str) -> Result<Value> {
        Ok(json!({ "entry": self.entries(vec![self.info(path, false).await?]).await?.pop() }))
    }

    pub async fn stat(&self, request: Subject) -> Result<Value> {
        self.entry(&request.path).await
    }

    pub async fn list(&self, request: Subject) -> Result<Value> {
        let list = ListFiles { at: self.at(&request.path), depth: Some(request.depth.max(1)) };
        let list = self.sandbox.client.send(list).await?;
        if list.truncated {
            return Err(Failure::invalid("there are too many files for one listing; use a smaller depth"));
        }
        Ok(json!({ "entries": self.entries(list.entries).await? }))
    }

    async fn make_dirs(&self, path: &str) -> Result<()> {
        self.sandbox.client.send(MakeDir { at: self.at(path), mode: None, parents: true }).await?;
        Ok(())
    }

    pub async fn make_dir(&self, Subject { path, .. }: Subject) -> Result<Value> {
        match found(self.info(&path, true).await)?.map(|it| (it.kind, it.path.path)) {
            None => self.make_dirs(&path).await?,
            Some((FileKind::Directory, path)) => {
                return Err(Failure::new(StatusCode::CONFLICT, format!("{path} exists")));
            }
            Some((_, path)) => return Err(Failure::invalid(format!("{path} exists, and is no directory"))),
        }
        self.entry(&path).await
    }

    pub async fn rename(&self, request: Subject) -> Result<Value> {
        let to = self.absolute(&request.destination);
        self.info(&request.path, false).await?;
        self.make_dirs(&format!("{to}/..")).await?;
        let at = self.at(&request.path);
        self.sandbox.client.send(MoveFile { at, to: to.as_str().into(), if_absent: false }).await?;
        self.entry(&to).await
    }

    /// What is not there counts as removed.
    pub async fn remove(&self, request: Subject) -> Result<()> {
        if request.path.is_empty() {
            return Err(Failure::invalid("name the path to remove"));
        }
        let removed =
            self.sandbox.client.send(RemoveFile { at: self.at(&request.path), recursive: true }).await;
        found(removed).map(drop)
    }
}
