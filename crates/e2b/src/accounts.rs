//! The guest's users. E2B runs commands as `user`, and starts relative paths at a user's home.

use axum::http::StatusCode;
use jiff::Timestamp;
use marcot::api::{Event, Input, Place, ReadFile, Upload};
use tar::{EntryType, Header};

use crate::failure::{Failure, Result, found};
use crate::sandbox::Sandbox;

const USER: &str = "user";
const HOME: &str = "/home/user";
const MAX_DATABASE: u64 = 8 << 20;

/// `/etc/passwd` or `/etc/group`.
pub struct Database(Vec<u8>);

impl Database {
    fn records(&self) -> impl Iterator<Item = Vec<&str>> {
        let lines = self.0.split(|byte| *byte == b'\n').filter_map(|line| str::from_utf8(line).ok());
        lines.map(|line| line.split(':').collect::<Vec<_>>()).filter(|fields| fields.len() > 2)
    }

    /// By name or by number.
    fn record(&self, key: &str) -> Option<Vec<&str>> {
        self.records().find(|fields| fields[0] == key || fields[2] == key)
    }

    pub fn name(&self, id: u32) -> String {
        let id = id.to_string();
        self.record(&id).map_or(id, |fields| fields[0].into())
    }

    fn home(&self, user: &str) -> Option<String> {
        let name = user.split(':').next()?;
        match self.record(name) {
            Some(fields) => {
                Some(fields.get(5).filter(|home| home.starts_with('/')).unwrap_or(&"/").to_string())
            }
            None => (name == "root" || name.parse::<u32>().is_ok()).then(|| "/".into()),
        }
    }

    fn with(mut self, line: &str) -> Vec<u8> {
        self.0.extend(self.0.last().is_some_and(|last| *last != b'\n').then_some(b'\n'));
        [&self.0, line.as_bytes(), b"\n"].concat()
    }
}

/// Who a request acts as, and where.
#[derive(Clone)]
pub struct Actor {
    pub sandbox: Sandbox,
    pub user: String,
    pub home: String,
}

impl Actor {
    /// With no `.` or `..` in it.
    pub fn absolute(&self, path: &str) -> String {
        let (start, path) = match path.strip_prefix('~') {
            Some(rest) if rest.is_empty() || rest.starts_with('/') => (&*self.home, rest),
            _ if path.starts_with('/') => ("", path),
            _ => (&*self.home, path),
        };
        let mut names = Vec::new();
        for name in start.split('/').chain(path.split('/')) {
            match name {
                "" | "." => {}
                ".." => drop(names.pop()),
                name => names.push(name),
            }
        }
        format!("/{}", names.join("/"))
    }

    pub fn at(&self, path: &str) -> Place {
        Place { sandbox: self.sandbox.id(), path: self.absolute(path).into(), user: Some(self.user.clone()) }
    }
}

impl Sandbox {
    fn as_root(&self, path: &str) -> Place {
        Place { sandbox: self.id(), path: path.into(), user: Some("0".into()) }
    }

    pub async fn database(&self, path: &str) -> Result<Database> {
        self.system_file(path).await.map(Database)
    }

    /// A file that is missing counts as empty.
    pub async fn system_file(&self, path: &str) -> Result<Vec<u8>> {
        let mut call =
            self.client.call(ReadFile { at: self.as_root(path), offset: 0, length: Some(MAX_DATABASE) });
        let mut content = Vec::new();
        while let Some(event) = call.event().await {
            if let Event::Data { data } = event {
                content.extend_from_slice(&data);
            }
        }
        found(call.reply().await).map(|_| content)
    }

    /// The named user, or else the default one.
    pub async fn actor(&self, user: Option<String>) -> Result<Actor> {
        let default = self.info.options.user.clone().unwrap_or_default();
        let (user, home) = match user.filter(|user| !user.is_empty() && *user != default) {
            None => (default, self.settings.home.clone()),
            Some(user) => {
                let unknown =
                    || Failure::new(StatusCode::UNAUTHORIZED, format!("the sandbox has no user `{user}`"));
                let home = self.database("/etc/passwd").await?.home(&user).ok_or_else(unknown)?;
                (user, home)
            }
        };
        Ok(Actor { sandbox: self.clone(), user, home })
    }

    /// Returns the default user and its home: the operator's, the image's, or else `user`, who is added if the
    /// image has none, and may use sudo.
    pub async fn provide_user(&self) -> Result<(String, String)> {
        let user = self.info.options.user.clone().or(self.info.config.user.clone());
        let user = user.filter(|user| !user.is_empty()).unwrap_or_else(|| USER.into());
        let users = self.database("/etc/passwd").await?;
        match users.home(&user) {
            Some(home) => return Ok((user, home)),
            None if user != USER => {
                return Err(Failure::invalid(format!("the template has no user `{user}`")));
            }
            None => {}
        }
        let groups = self.database("/etc/group").await?;
        let is_free = |id: &u64| [&users, &groups].iter().all(|it| it.record(&id.to_string()).is_none());
        let id =
            (1000..2000).find(is_free).ok_or_else(|| Failure::invalid("the template has no free user id"))?;

        let mut tar = tar::Builder::new(Vec::new());
        let mut add = |path: &str, mode: u32, owner: u64, content: Option<&[u8]>| {
            let mut header = Header::new_gnu();
            header.set_entry_type(if content.is_some() { EntryType::Regular } else { EntryType::Directory });
            header.set_size(content.unwrap_or_default().len() as u64);
            header.set_mode(mode);
            header.set_uid(owner);
            header.set_gid(owner);
            header.set_mtime(Timestamp::now().as_second().unsigned_abs());
            tar.append_data(&mut header, &path[1..], content.unwrap_or_default()).map_err(marcot::Error::from)
        };
        add("/etc/passwd", 0o644, 0, Some(&users.with(&format!("{USER}:*:{id}:{id}::{HOME}:/bin/bash"))))?;
        add("/etc/group", 0o644, 0, Some(&groups.with(&format!("{USER}:*:{id}:"))))?;
        add("/etc/sudoers.d/user", 0o440, 0, Some(b"user ALL=(ALL:ALL) NOPASSWD: ALL\n"))?;
        add(HOME, 0o755, id, None)?;
        let data = tar.into_inner().map_err(marcot::Error::from)?.into();

        let call = self.client.call(Upload { at: self.as_root("/"), owners: true, size: None });
        for input in [Input::Data { data }, Input::End] {
            // If it takes no more, its reply says why.
            let _ = call.input().send(input).await;
        }
        call.reply().await.map_err(|error| error.context("cannot add the account `user`"))?;
        Ok((user, HOME.into()))
    }
}
