//! From a sandbox's options to the one ordered plan that both backends carry out. It is made anew for each
//! start, since the host's directories may have changed.

use std::io;
use std::path::{Path, PathBuf};

use marcot_api::{ASSETS_DIR, Code, Error, MountSource, Options, Result};
use marcot_backend::mounts::{Bind, Mount, Mounts, Source, open_source};
use marcot_store::TreeId;
use rustix::fs::{Gid, Mode, OFlags, Uid};
use rustix::io::Errno;

use super::git;
use crate::sandbox::Sandbox;
use crate::{Engine, graft, spec};

#[derive(Clone, Debug, PartialEq)]
struct Step {
    target: PathBuf,
    /// `None` is a tmpfs.
    source: Option<MountSource>,
    read_only: bool,
    /// Nobody has asked for it: it protects a repository.
    guard: bool,
}

impl Step {
    fn host(&self) -> Option<&Path> {
        match &self.source {
            Some(MountSource::Host(path)) => Some(path),
            _ => None,
        }
    }

    /// Where `place` in the guest is on the host, if this is a live mount that holds it.
    fn on_host(&self, place: &Path) -> Option<PathBuf> {
        Some(self.host()?.join(place.strip_prefix(&self.target).ok()?))
    }
}

/// Each step comes after those that it lies in.
pub(super) struct Plan(Vec<Step>);

impl Plan {
    /// The step whose files the guest sees at `place`, among the first `count`.
    fn at(&self, place: &Path, count: usize) -> Option<usize> {
        self.0[..count].iter().rposition(|step| place.starts_with(&step.target))
    }

    fn insert(&mut self, step: Step) {
        let place = self.0.partition_point(|other| other.target < step.target);
        self.0.insert(place, step);
    }

    /// Adds the guards of each writable directory, except where the user has mounted something.
    fn guard_repositories(&mut self) -> Result<()> {
        for outer in self.0.clone().iter().filter(|step| !step.read_only) {
            let Some(dir) = outer.host() else { continue };
            for (path, read_only) in git::guards(dir)? {
                let target = outer.target.join(&path);
                let seen = self.at(&target, self.0.len()).map(|index| &self.0[index]);
                let mut own = self.0.iter().rev().filter(|step| !step.guard);
                if own.find(|step| target.starts_with(&step.target)) == Some(outer)
                    && seen.is_some_and(|it| !it.read_only)
                {
                    self.insert(Step {
                        target,
                        source: Some(MountSource::Host(dir.join(path))),
                        read_only,
                        guard: true,
                    });
                }
            }
        }
        Ok(())
    }

    /// A directory is read-only for the guest only if no other mount shows it writable.
    fn check_read_only(&self) -> Result<()> {
        let hosts = |read_only| {
            let steps = self.0.iter().filter(move |step| step.read_only == read_only && !step.guard);
            steps.filter_map(|step| Some((step, step.host()?)))
        };
        for ((protected, dir), (outer, outer_dir)) in
            hosts(true).flat_map(|a| hosts(false).map(move |b| (a, b)))
        {
            let Ok(place) = dir.strip_prefix(outer_dir).map(|path| outer.target.join(path)) else { continue };
            let seen = self.at(&place, self.0.len()).map(|index| &self.0[index]);
            if seen.is_some_and(|seen| !seen.read_only && seen.on_host(&place).as_deref() == Some(dir)) {
                let (dir, target, place) =
                    (dir.display(), protected.target.display(), place.components().as_path().display());
                return Err(Error::new(
                    Code::Ambiguous,
                    format!("{dir} would be read-only at {target}, and writable at {place}"),
                )
                .hint("make both read-only, or leave one out"));
            }
        }
        Ok(())
    }

    pub fn notices(&self) -> Vec<String> {
        let list = |wanted: fn(&&Step) -> bool| {
            let targets = self.0.iter().filter(wanted).map(|step| step.target.display().to_string());
            Some(targets.collect::<Vec<_>>().join(", ")).filter(|list| !list.is_empty())
        };
        let outside =
            list(|step| step.source.is_some() && !step.guard && (!step.read_only || step.host().is_some()));
        let guarded = list(|step| step.guard && step.read_only);
        let outside = outside.map(|list| format!("live mounts and volumes are outside undo: {list}"));
        let guarded = guarded.map(|list| {
            format!("read-only, since git on the host runs what it finds there: {list}; with --repo the guest can commit")
        });
        outside.into_iter().chain(guarded).collect()
    }
}

impl Engine {
    /// Changes nothing.
    pub(super) fn plan(&self, options: &Options) -> Result<Plan> {
        let mut plan = Plan(Vec::new());
        for tmpfs in spec::tmpfs(options)? {
            plan.insert(Step { target: tmpfs.path.into(), source: None, read_only: false, guard: false });
        }
        for mount in super::of(options) {
            if let MountSource::Host(dir) = &mount.source {
                open_source(dir, OFlags::PATH | OFlags::DIRECTORY)
                    .map_err(|error| error.context(format_args!("-v {mount}")))?;
                self.check_source(dir)?;
            }
            let (target, read_only) = (mount.target.into(), mount.read_only);
            plan.insert(Step { target, source: Some(mount.source), read_only, guard: false });
        }
        plan.guard_repositories()?;
        plan.check_read_only()?;
        Ok(plan)
    }

    /// What a guest that starts from `tree` has mounted. Mount points in the host's directories are made.
    pub(crate) fn mounts(&self, sandbox: &Sandbox, tree: TreeId) -> Result<Mounts> {
        let assets = sandbox.record.assets.map(Source::Assets);
        let mut list =
            Vec::from_iter(assets.map(|source| Mount { target: ASSETS_DIR.into(), read_only: true, source }));
        if sandbox.record.options.mounts.is_empty() {
            return Ok(Mounts { list, ..Mounts::default() });
        }
        let plan = self.plan(&sandbox.record.options)?;
        // For each step, the entry of the list that carries it out.
        let mut entries = Vec::new();
        for (index, step) in plan.0.iter().enumerate() {
            let outer = plan.at(&step.target, index).filter(|outer| plan.0[*outer].host().is_some());
            if let Some(outer) = outer.filter(|_| !step.guard) {
                make_mount_point(&plan.0[outer], &step.target)?;
            }
            entries.push(outer.filter(|_| step.host().is_some()).map_or(list.len(), |outer| entries[outer]));
            let source = match (&step.source, list.get_mut(entries[index])) {
                (None, _) => continue,
                (
                    Some(MountSource::Host(dir)),
                    Some(Mount { target, source: Source::Host { inner, .. }, .. }),
                ) => {
                    let at = step.target.strip_prefix(target).map_err(Error::internal)?.into();
                    inner.push(Bind { source: dir.clone(), at, read_only: step.read_only });
                    continue;
                }
                (Some(MountSource::Host(dir)), _) => Source::Host { dir: dir.clone(), inner: Vec::new() },
                (Some(MountSource::Volume(name)), _) => self.volume(name)?.source(),
            };
            list.push(Mount { target: step.target.display().to_string(), read_only: step.read_only, source });
        }
        // A user that the guest lacks fails every command, with a better message.
        Ok(Mounts { list, user: graft::ids(self.store()?, tree, &sandbox.user(None)).unwrap_or_default() })
    }
}

/// Makes the directories that lead to `target` in a live mount. They belong to whoever owns what they are in.
fn make_mount_point(outer: &Step, target: &Path) -> Result<()> {
    let (Some(mut path), Ok(names)) = (outer.host().map(Path::to_owned), target.strip_prefix(&outer.target))
    else {
        return Ok(());
    };
    let open = |path: &Path| open_source(path, OFlags::RDONLY | OFlags::DIRECTORY);
    let mut make = || {
        for name in names {
            let (dir, owner) = open(&path)?;
            path.push(name);
            match rustix::fs::statat(&dir, name, rustix::fs::AtFlags::SYMLINK_NOFOLLOW) {
                Err(Errno::NOENT) if outer.read_only => {
                    return Err(Error::new(
                        Code::NotFound,
                        format!("the read-only mount has no {}", path.display()),
                    )
                    .hint("make that directory first"));
                }
                Err(Errno::NOENT) => {
                    rustix::fs::mkdirat(&dir, name, Mode::from_raw_mode(0o777)).map_err(io::Error::from)?
                }
                _ => continue,
            }
            // Only root can, and needs to.
            let _ = rustix::fs::fchown(
                open(&path)?.0,
                Some(Uid::from_raw(owner.st_uid)),
                Some(Gid::from_raw(owner.st_gid)),
            );
        }
        open(&path).map(drop)
    };
    make().map_err(|error| error.context(format_args!("cannot mount on {}", target.display())))
}
