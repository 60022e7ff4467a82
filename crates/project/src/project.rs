//! Turns a project into the request that makes its sandbox.

use std::path::{Path, PathBuf};

use marcot::Client;
use marcot::link::{Link, in_background};
use marcot_api::{
    CommandLine, Create, Error, Event, Include, Options, Pull, Result, SandboxInfo, Text, WORKSPACE,
};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::git::Checkout;
use crate::host::{Dir, join};
use crate::import::Files;
use crate::setup::{Setup, Step};
use crate::{file, repo};

/// A sandbox with the caller's files in it. It is made in this order: the image, `copy`, `setup`, `repo`.
#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Project {
    /// A `marcot.yaml`. What else is given goes on top: single values replace, and lists and maps add.
    pub file: Option<PathBuf>,
    pub create: Create,
    /// A git checkout, which is put at `/workspace` as it stands.
    pub repo: Option<PathBuf>,
    /// A new directory for a copy of `repo`, which is mounted live, and so is outside undo.
    pub worktree: Option<PathBuf>,
    /// Each is `HOST_PATH:GUEST_PATH`.
    pub copy: Vec<String>,
    /// Commands whose results are cached.
    pub setup: Vec<Step>,
    /// What `run` runs by default.
    pub command: Option<CommandLine>,
}

/// What is left to do once the caller's files are in the store, and the set-up has run.
#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[non_exhaustive]
pub struct Prepared {
    pub create: Create,
    /// Empty unless the project names one.
    pub command: Vec<Text>,
}

pub async fn prepare(
    client: &Client,
    project: Project,
    report: impl FnMut(Event) + Send,
) -> Result<Prepared> {
    if project.file.is_none() && project.repo.is_none() && project.is_plain() {
        return Ok(Prepared { create: project.create, command: Vec::new() });
    }
    in_background(client, report, move |link| project.with_file()?.prepare(link, |_| Ok(()))).await
}

/// Makes the project's sandbox, and starts it.
pub async fn create(
    client: &Client,
    project: Project,
    report: impl FnMut(Event) + Send,
) -> Result<SandboxInfo> {
    in_background(client, report, move |link| project.with_file()?.create(link, |_| Ok(()))).await
}

/// `over` on top of `base`: single values replace, and maps and lists add.
pub(crate) fn overlay(base: Options, over: Options) -> Result<Options> {
    let as_json = |options| serde_json::to_value(options).map_err(Error::internal);
    let (mut merged, over) = (as_json(base)?, as_json(over)?);
    for (name, value) in over.as_object().into_iter().flatten() {
        let is_named = name.starts_with("secret");
        let key = |item: &Value| {
            item.as_str().filter(|_| is_named).map_or(item.clone(), |it| it.split('=').next().into())
        };
        match (&mut merged[name], value) {
            (_, Value::Null) => {}
            (Value::Array(list), Value::Array(more))
                if name != "entrypoint" && (name != "dns" || more.is_empty()) =>
            {
                list.retain(|old| more.iter().all(|new| key(new) != key(old)));
                list.extend(more.clone());
            }
            (Value::Object(map), Value::Object(more)) => map.extend(more.clone()),
            (old, new) => *old = new.clone(),
        }
    }
    serde_json::from_value(merged).map_err(Error::internal)
}

/// The guest's path is absolute, so the host's may have colons.
pub(crate) fn split_copy(text: &str) -> Result<(&str, &str)> {
    let at = text.rfind(":/").filter(|at| *at > 0).ok_or_else(|| {
        Error::invalid(format!("`{text}` is not HOST_PATH:GUEST_PATH"))
            .hint("the path in the guest is absolute, as in ./src:/app/src")
    })?;
    Ok((&text[..at], &text[at + 1..]))
}

/// Imports what a `copy` names, and gives the hash of that. A link is followed only if it is the very thing named.
fn copy(link: &Link, text: &str, options: &Options) -> Result<(Include, String)> {
    let (from, to) = split_copy(text)?;
    let (path, mut files) = (fs_err::canonicalize(from)?, Files::default());
    let name = match path.parent().zip(path.file_name()).filter(|_| !path.is_dir()) {
        Some((parent, name)) if path.is_file() => {
            files.add(&Dir::open(parent)?, name.as_encoded_bytes(), b"")?;
            let name = Text::from(Path::new(from).file_name().unwrap_or(name).to_owned());
            files.entries.iter_mut().skip(1).for_each(|entry| entry.path = name.clone());
            name
        }
        Some(_) => return Err(Error::invalid(format!("{from} is neither a file nor a directory"))),
        None => {
            let dir = Dir::open(&path)?;
            files.add(&dir, b"", b"")?;
            dir.walk(b"", |path, _| files.add(&dir, path, b""))?;
            Text::default()
        }
    };
    files.refuse_secrets(options)?;
    let stored = files.send(link, "copy", &path)?;
    Ok((Include { tree: stored.tree, from: name, to: to.into(), replace: false }, stored.digest))
}

impl Project {
    fn is_plain(&self) -> bool {
        self.worktree.is_none() && self.copy.is_empty() && self.setup.is_empty() && self.command.is_none()
    }

    /// Reads [`Project::file`], and gives the project that it and the rest make together.
    pub fn with_file(self) -> Result<Project> {
        let Some(path) = &self.file else { return Ok(self) };
        let (base, over) = (file::read(path)?, self.create);
        let has_start = over.image.is_some() || over.from.is_some();
        let create = Create {
            image: if has_start { over.image } else { base.create.image },
            from: if has_start { over.from } else { base.create.from },
            name: over.name.or(base.create.name),
            replace: over.replace || base.create.replace,
            pull: if over.pull == Pull::default() { base.create.pull } else { over.pull },
            options: overlay(base.create.options, over.options)?,
            ..over
        };
        Ok(Project {
            file: None,
            create,
            repo: self.repo.or(base.repo),
            worktree: self.worktree.or(base.worktree),
            copy: [base.copy, self.copy].concat(),
            setup: [base.setup, self.setup].concat(),
            command: self.command.or(base.command),
        })
    }

    pub(crate) fn create(
        self,
        link: &Link,
        first: impl FnOnce(&mut Setup) -> Result<()>,
    ) -> Result<SandboxInfo> {
        let worktree = self.worktree.clone();
        link.ask(self.prepare(link, first)?.create).inspect_err(|_| {
            // It was empty or missing a moment ago, and would stand in the way of the next attempt.
            worktree.into_iter().for_each(|dir| drop(std::fs::remove_dir_all(dir)));
        })
    }

    /// `first` may take steps before the project's own.
    fn prepare(self, link: &Link, first: impl FnOnce(&mut Setup) -> Result<()>) -> Result<Prepared> {
        let mut create = self.create;
        if create.image.is_some() == create.from.is_some() {
            return Err(Error::invalid("give either an image or --from")
                .hint("in marcot.yaml they are `image` and `from`"));
        }
        let checkout = self.repo.as_deref().map(Checkout::open).transpose()?;
        match (&self.worktree, &checkout) {
            (Some(_), None) => {
                return Err(Error::invalid("--worktree is a copy of --repo, which is not given"));
            }
            (Some(dir), _) => repo::check_worktree(link, dir)?,
            _ => {}
        }
        if let Some(checkout) = &checkout {
            let dir = join(WORKSPACE.as_bytes(), &checkout.prefix);
            create.options.workdir.get_or_insert(String::from_utf8_lossy(&dir).into());
        }
        let copies = self
            .copy
            .iter()
            .map(|text| copy(link, text, &create.options).map_err(|error| error.context("cannot copy")));
        let mut copies = copies.collect::<Result<Vec<_>>>()?;

        let options = create.options.clone();
        let mut setup = Setup::new(link, &mut create);
        first(&mut setup)?;
        for step in &self.setup {
            setup.take(step, &options, std::mem::take(&mut copies))?;
        }
        create.include.extend(copies.into_iter().map(|(include, _)| include));
        if let Some(checkout) = &checkout {
            repo::include(link, checkout, self.worktree.as_deref(), &mut create)?;
        }
        Ok(Prepared { create, command: self.command.as_ref().map(CommandLine::argv).unwrap_or_default() })
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn what_is_on_top_replaces_values_and_adds_to_lists() {
        let options = |value| serde_json::from_value::<Options>(value).unwrap();
        let base = json!({ "memory": "1g", "cpus": 2, "entrypoint": ["a"], "allow": ["x"], "env": { "A": "1", "B": "1" },
            "secrets": ["K=env:A@a.test", "L=env:A@a.test"] });
        let over = json!({ "cpus": 1, "entrypoint": [], "allow": ["y"], "env": { "B": "2" },
            "secrets": ["K=given@b.test"], "secret_values": { "K": "v" } });
        let both = json!({ "memory": "1g", "cpus": 1, "entrypoint": [], "allow": ["x", "y"], "env": { "A": "1", "B": "2" },
            "secrets": ["L=env:A@a.test", "K=given@b.test"], "secret_values": { "K": "v" } });
        assert_eq!(overlay(options(base), options(over)).unwrap(), options(both));
    }
}
