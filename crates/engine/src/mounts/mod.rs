//! Live mounts, volumes and assets: the rules for them, and the plan that a backend carries out.

pub(crate) mod assets;
mod git;
mod plan;
pub(crate) mod volumes;

use std::path::{Component, Path, PathBuf};

use marcot_api::{Code, Error, Mount, MountSource, Options, Result};
use marcot_backend::mounts::open_source;
use rustix::fs::{FileType, OFlags};

use crate::io::Events;
use crate::{Engine, spec};

/// In the guest, marcot's own are these and all below them.
const RESERVED: [&str; 4] = ["/proc", "/sys", "/dev", "/run/marcot"];

/// The mounts of options that have been checked.
pub(crate) fn of(options: &Options) -> impl Iterator<Item = Mount> {
    options.mounts.iter().flat_map(|text| text.parse())
}

fn is_live(mount: &Mount) -> bool {
    matches!(mount.source, MountSource::Host(_))
}

/// A later mount replaces an earlier one on the same directory.
pub(crate) fn overlay(mut base: Vec<String>, over: Vec<String>) -> Vec<String> {
    let target = |text: &String| text.parse().ok().map(|mount: Mount| mount.target);
    base.retain(|old| over.iter().all(|new| target(new) != target(old)));
    base.extend(over);
    base
}

/// Checks what can be checked without looking at the host.
pub(crate) fn check(options: &Options) -> Result<()> {
    let mut targets: Vec<_> = spec::tmpfs(options)?.into_iter().map(|it| PathBuf::from(it.path)).collect();
    let mut volumes = Vec::new();
    for text in &options.mounts {
        let Mount { source, target, .. } = text.parse()?;
        let wrong = |problem: String| Err(Error::invalid(format!("-v {text}: {problem}")));
        if RESERVED.iter().any(|dir| Path::new(&target).starts_with(dir))
            || ["/etc", "/run"].contains(&&*target)
        {
            return wrong(format!("marcot itself manages {target}"));
        }
        if targets.contains(&PathBuf::from(&target)) {
            return wrong(format!("something else is mounted on {target} too"));
        }
        targets.push(target.into());
        if let MountSource::Volume(name) = source {
            if volumes.contains(&name) {
                return wrong("a sandbox can mount a volume only once".into());
            }
            volumes.push(name);
        }
    }
    options.assets.keys().try_for_each(|name| assets::check_name(name))
}

/// Why these mounts keep a machine's memory from being saved, if they do.
pub(crate) fn against_memory(options: &Options) -> Option<&'static str> {
    let disks = of(options).count() + usize::from(!options.assets.is_empty());
    match () {
        () if of(options).any(|it| is_live(&it)) => {
            Some("a live mount cannot be rolled back with its memory")
        }
        () if of(options).any(|it| !it.read_only) => {
            Some("a writable volume cannot be rolled back with its memory")
        }
        () => (disks > marcot_backend::vm::SPARE_DISKS)
            .then_some("saved memory has room for two volumes, or one and assets"),
    }
}

/// What to say when the head moves, if the guest may have written to a mount.
pub(crate) fn left_alone(options: &Options) -> Option<String> {
    let targets: Vec<_> = of(options).filter(|mount| !mount.read_only).map(|mount| mount.target).collect();
    (!targets.is_empty()).then(|| format!("mounts stay as they are: {}", targets.join(", ")))
}

/// Two sandboxes that write to the same files would not be independent.
pub(crate) fn check_fork(options: &Options) -> Result<()> {
    let Some(mount) = of(options).find(|mount| !mount.read_only) else { return Ok(()) };
    Err(Error::new(Code::Unsupported, format!("a fork cannot have the writable mount {mount}"))
        .hint(format!("give the fork -v {mount}:ro; or use `marcot create --from`, which inherits no mount")))
}

/// The directories that the mount points lie in. They belong in the first node, and the points in none.
pub(crate) fn parents(options: &Options) -> Vec<String> {
    let targets: Vec<_> = of(options).map(|mount| PathBuf::from(mount.target)).collect();
    let parents = targets.iter().filter_map(|target| target.parent());
    let outermost = parents.filter(|parent| targets.iter().all(|other| !parent.starts_with(other)));
    outermost.map(|parent| parent.display().to_string()).collect()
}

/// The path as it means the same from any directory. It must exist, be of this kind, and pass through no link.
fn anchor(path: &Path, kind: FileType) -> Result<String> {
    let path = std::path::absolute(path)?;
    let found = FileType::from_raw_mode(open_source(&path, OFlags::PATH)?.1.st_mode);
    let path = path.components().fold(PathBuf::new(), |mut path, part| {
        match part {
            Component::ParentDir => _ = path.pop(),
            part => path.push(part),
        }
        path
    });
    let wrong = |problem: &str| Error::invalid(format!("{} {problem}", path.display()));
    match path.to_str() {
        _ if found != kind && kind.is_dir() => {
            Err(wrong("is not a directory").hint("--asset and --copy bring in single files"))
        }
        _ if found != kind => Err(wrong("is not a regular file")),
        Some(text) if kind.is_dir() && text.contains(':') => Err(wrong("is ambiguous, since it has a colon")),
        Some(text) => Ok(text.into()),
        None => Err(wrong("is not UTF-8")),
    }
}

impl Engine {
    /// Checks the sources that a caller has named, and makes them independent of the caller's directory. A model
    /// that is missing is pulled.
    pub(crate) async fn anchor_sources(&self, mut options: Options, events: &Events) -> Result<Options> {
        if options.mounts.is_empty() && options.assets.is_empty() && options.model.is_none() {
            return Ok(options);
        }
        check(&options)?;
        let events = events.clone();
        self.blocking(move |engine| {
            engine.home.make()?;
            for text in &mut options.mounts {
                let mount = engine.anchor_mount(text.parse()?, &events);
                *text = mount.map_err(|error| error.context(format_args!("-v {text}")))?.to_string();
            }
            for (name, file) in &mut options.assets {
                let anchored = anchor(file.as_ref(), FileType::RegularFile);
                *file = anchored.map_err(|error| error.context(format_args!("--asset {name}")))?;
            }
            options.model = options.model.map(|model| engine.models(&events).ensure(&model)).transpose()?;
            engine.plan(&options)?.notices().into_iter().for_each(|notice| events.notice(notice));
            Ok(options)
        })
        .await
    }

    fn anchor_mount(&self, mut mount: Mount, events: &Events) -> Result<Mount> {
        match &mut mount.source {
            MountSource::Host(dir) => *dir = anchor(dir, FileType::Directory)?.into(),
            MountSource::Volume(name) => {
                let (found, is_here) = (self.volume(name), Path::new(name).is_dir());
                let directory = format!("for the directory, write ./{name}");
                match found {
                    Err(error) if is_here => {
                        return Err(
                            error.hint(format!("{directory}; for a volume, `marcot volume create {name}`"))
                        );
                    }
                    Ok(_) if is_here => events.notice(format!("mounting the volume {name}; {directory}")),
                    found => drop(found?),
                }
            }
        }
        Ok(mount)
    }

    /// Refuses a directory through which a guest would reach the host's kernel, or other sandboxes.
    fn check_source(&self, dir: &Path) -> Result<()> {
        let home = fs_err::canonicalize(&self.home.root)?;
        let problem = if ["/proc", "/sys", "/dev"].iter().any(|kernel| dir.starts_with(kernel)) {
            "belongs to the host's kernel".into()
        } else if home.starts_with(dir) || dir.starts_with(&home) {
            format!("overlaps marcot's own files in {}", home.display())
        } else {
            return Ok(());
        };
        Err(Error::invalid(format!("cannot mount {}: it {problem}", dir.display()))
            .hint("mount a narrower directory"))
    }
}
