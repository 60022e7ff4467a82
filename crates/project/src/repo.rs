//! A checkout as it stands, with git's metadata made anew.
//!
//! The metadata lies beside the workspace and not in it, so that a diff of the workspace shows only work. It has
//! the history of HEAD, the branches and tags in that history, and the index.

use std::hash::{DefaultHasher, Hash, Hasher};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::sync::{Arc, LazyLock};

use marcot::link::Link;
use marcot_api::{Code, Create, Error, FileKind, Include, Result, WORKSPACE};

use crate::git::{Checkout, Scratch, items};
use crate::host::{as_path, join};
use crate::import::{Content, Files, stamp};

/// Where git's metadata is in the guest.
pub(crate) const GIT_DIR: &str = "/workspace.git";
/// Where the host's objects are mounted for a live worktree.
const HOST_OBJECTS: &str = "/workspace.objects";
/// The labels that tell `apply` where the checkout and the live worktree are.
pub(crate) const REPO_LABEL: &str = "marcot.repo";
pub(crate) const WORKTREE_LABEL: &str = "marcot.worktree";
/// The two directories of the import.
const WORK: &str = "work";
const GIT: &str = "git";

/// Files that git makes in a scratch repository, when the first of them is wanted.
type Making = Arc<LazyLock<Result<Scratch>, Box<dyn FnOnce() -> Result<Scratch> + Send>>>;

fn lazily(make: impl FnOnce() -> Result<Scratch> + Send + 'static) -> Making {
    Arc::new(LazyLock::new(Box::new(make)))
}

fn made(making: &Making, name: String) -> Content {
    let making = making.clone();
    Content::Made(Arc::new(move || {
        LazyLock::force(&making).as_ref().map(|it| it.join(&name)).map_err(Error::clone)
    }))
}

/// Leaves `out.pack` and `out.idx`. It keeps the deltas that there are, and looks for no others.
fn pack(scratch: &Scratch, flags: &str, input: &[u8]) -> Result<()> {
    let git = scratch.git(&format!("pack-objects --quiet --window=0 --delta-base-offset{flags}"));
    let name = git.arg(scratch.join("out")).input(input)?.line()?.unwrap_or_default();
    for end in ["pack", "idx"] {
        fs_err::rename(scratch.join(format!("out-{name}.{end}")), scratch.join(format!("out.{end}")))?;
    }
    Ok(())
}

/// Copies the index without the parts that name host paths or other files, and packs what only it refers to.
fn rebuild_index(checkout: &Checkout, head: Option<&str>) -> Result<Scratch> {
    let scratch = checkout.scratch()?;
    for entry in fs_err::read_dir(checkout.index.parent().unwrap_or(&checkout.index))? {
        let entry = entry?;
        if entry.file_name().as_bytes().starts_with(b"sharedindex.") {
            fs_err::copy(entry.path(), scratch.join("git").join(entry.file_name()))?;
        }
    }
    fs_err::copy(&checkout.index, scratch.join("git/index"))?;
    scratch
        .git("update-index --no-split-index --no-untracked-cache --no-fsmonitor --force-write-index")
        .run()?;
    let list = scratch.git("rev-list --objects --no-object-names --missing=allow-any --indexed-objects");
    let staged = head.iter().fold(list, |list, head| list.arg(format!("^{head}^{{tree}}"))).run()?;
    pack(&scratch, "", &staged).map(|()| scratch)
}

struct Listing<'a> {
    link: &'a Link,
    files: Files,
}

impl Listing<'_> {
    /// `at` is the repository's place below the workspace, and `git` that of its metadata below the top one's.
    fn add(&mut self, checkout: &Checkout, at: &[u8], git: &[u8], borrows: bool) -> Result<()> {
        let work = join(WORK.as_bytes(), at);
        let (paths, metadata) = std::thread::scope(|scope| {
            let paths =
                scope.spawn(|| checkout.git("ls-files -z --cached --others --exclude-standard").run());
            let metadata = self.add_metadata(checkout, &join(GIT.as_bytes(), git), borrows);
            (paths.join().map_err(|_| Error::internal("listing files panicked")), metadata)
        });
        metadata?;
        self.files.add(&checkout.top, b"", &work)?;
        let pointer = [b"gitdir: ", &join(GIT_DIR.as_bytes(), git)[..], b"\n"].concat();
        self.files.make(&join(&work, b".git"), None, Content::Bytes(pointer));
        let (paths, mut last) = (paths??, None);
        for path in items(&paths).map(|path| path.strip_suffix(b"/").unwrap_or(path)) {
            // A submodule, or a repository that was merely put there. One in conflict is listed thrice.
            if self.files.add(&checkout.top, path, &work)?
                && checkout.top.has(&join(path, b".git"))
                && last.replace(path) != Some(path)
            {
                let inner = Checkout::open(&checkout.top.join(path))?;
                if inner.prefix.is_empty() {
                    self.add(&inner, &join(at, path), &join(git, &join(b"modules", path)), false)?;
                }
            }
        }
        Ok(())
    }

    fn add_metadata(&mut self, checkout: &Checkout, dir: &[u8], borrows: bool) -> Result<()> {
        let (mut checkout, head) = (checkout.clone(), checkout.commit("HEAD")?);
        let branch = checkout.git("symbolic-ref --quiet HEAD").attempt()?;
        let mut refs = Vec::new();
        if let Some(head) = &head {
            let list = checkout.git("for-each-ref").arg("--format=%(objectname) %(refname)");
            let mut packs = std::fs::read_dir(checkout.objects.join("pack")).into_iter().flatten().flatten();
            let is_partial = packs.any(|it| it.file_name().as_bytes().ends_with(b".promisor"));
            if is_partial {
                let top = checkout.top.path().display();
                self.link.notice(format!("{top} is a partial clone, so the guest has no commit before HEAD"));
                checkout.shallow = format!("{head}\n").into();
            }
            let among = if is_partial { "--points-at" } else { "--merged" };
            refs = list.arg(among).arg(head).arg("refs/heads").arg("refs/tags").run()?;
        }
        let mut put =
            |name: &str, stamp, content| self.files.make(&join(dir, name.as_bytes()), stamp, content);
        let pointer = match branch {
            Some(branch) => [b"ref: ", &branch[..]].concat(),
            None => format!("{}\n", head.as_deref().unwrap_or_default()).into(),
        };
        put("HEAD", None, Content::Bytes(pointer));
        put("config", None, Content::Bytes(checkout.plain_config().into()));
        put("packed-refs", None, Content::Bytes(refs.clone()));
        ["refs/heads", "refs/tags", "objects/pack"].iter().for_each(|dir| put(dir, None, Content::None));
        if !checkout.shallow.is_empty() {
            put("shallow", None, Content::Bytes(checkout.shallow.clone()));
        }
        if borrows {
            put("objects/info/alternates", None, Content::Bytes(format!("{HOST_OBJECTS}\n").into()));
        }

        let mut packs = Vec::new();
        if let Ok(index) = rustix::fs::stat(&checkout.index) {
            let stamp = stamp(&index).map(|stamp| format!("{stamp} {head:?}"));
            let (checkout, head) = (checkout.clone(), head.clone());
            let making = lazily(move || rebuild_index(&checkout, head.as_deref()));
            put("index", stamp.clone(), made(&making, "git/index".into()));
            packs.push((1, stamp, making));
        }
        if let Some(head) = head {
            let tips = refs.split(|byte| *byte == b'\n').filter_map(|line| line.get(..head.len()));
            let tips: Vec<u8> = tips.chain([head.as_bytes()]).flat_map(|tip| [tip, b"\n"].concat()).collect();
            let mut hasher = DefaultHasher::new();
            (&tips, &checkout.shallow).hash(&mut hasher);
            let making = lazily(move || {
                let scratch = checkout.scratch()?;
                // A sparse checkout of a partial clone lacks even some of HEAD's files.
                let missing = if checkout.shallow.is_empty() { "" } else { " --missing=allow-any" };
                pack(&scratch, &format!(" --revs{missing}"), &tips).map(|()| scratch)
            });
            packs.push((2, Some(format!("{head} {:x}", hasher.finish())), making));
        }
        for (number, stamp, making) in packs.iter().filter(|_| !borrows) {
            for end in ["pack", "idx"] {
                let name = format!("objects/pack/pack-{number:064x}.{end}");
                put(&name, stamp.clone(), made(making, format!("out.{end}")));
            }
        }
        Ok(())
    }
}

/// Writes the working files of an import into a directory of the host.
fn write_out(files: &Files, dir: &Path) -> Result<()> {
    for (entry, content) in files.entries.iter().zip(&files.contents) {
        let Ok(path) = as_path(&entry.path.0).strip_prefix(WORK).map(|path| dir.join(path)) else { continue };
        match (content, &entry.target) {
            (_, Some(target)) => fs_err::os::unix::fs::symlink(as_path(&target.0), &path)?,
            (Content::Bytes(bytes), _) => fs_err::write(&path, bytes)?,
            (Content::Host(from, name, _), _) if entry.kind == FileKind::File => {
                let mut file = std::fs::File::from(fs_err::File::create_new(&path)?);
                std::io::copy(&mut from.file(name)?.0, &mut file)?;
                file.set_permissions(PermissionsExt::from_mode(entry.mode & 0o777))?;
                file.set_modified(entry.modified.into())?;
            }
            _ => fs_err::create_dir_all(&path)?,
        }
    }
    Ok(())
}

/// Fails unless `dir` can become a live worktree.
pub(crate) fn check_worktree(link: &Link, dir: &Path) -> Result<()> {
    if link.client.is_remote() {
        return Err(Error::new(
            Code::Unsupported,
            "a sandbox on another host cannot mount a worktree of this one",
        )
        .hint("leave out --worktree; `marcot sync --watch` keeps a directory up to date"));
    }
    if std::fs::read_dir(dir).map_or_else(|_| dir.exists(), |mut entries| entries.next().is_some()) {
        return Err(Error::new(Code::AlreadyExists, format!("{} is not an empty directory", dir.display()))
            .hint("give --worktree a new directory"));
    }
    Ok(())
}

/// Makes `create` start with the checkout in the workspace, or with a copy of it in `worktree` mounted there.
pub(crate) fn include(
    link: &Link,
    checkout: &Checkout,
    worktree: Option<&Path>,
    create: &mut Create,
) -> Result<()> {
    // A chain of alternates names host paths, which lead nowhere in the guest.
    let borrows = worktree.is_some() && !checkout.objects.join("info/alternates").exists();
    let mut listing = Listing { link, files: Files::default() };
    listing.add(checkout, b"", b"", borrows)?;
    listing.files.refuse_secrets(&create.options)?;
    let tree = listing.files.send(link, "repo", checkout.top.path())?.tree;
    create.include.splice(
        ..0,
        [(WORK, WORKSPACE, worktree.is_some()), (GIT, GIT_DIR, true)].map(|(from, to, replace)| Include {
            tree: tree.clone(),
            from: from.into(),
            to: to.into(),
            replace,
        }),
    );
    let (options, text) = (&mut create.options, |path: PathBuf| path.to_string_lossy().into_owned());
    options.labels.insert(REPO_LABEL.into(), text(checkout.top.path().into()));
    if let Some(dir) = worktree {
        write_out(&listing.files, dir)?;
        let dir = text(fs_err::canonicalize(dir)?);
        options.mounts.push(format!("{dir}:{WORKSPACE}"));
        options.labels.insert(WORKTREE_LABEL.into(), dir);
    }
    if borrows {
        options.mounts.push(format!("{}:{HOST_OBJECTS}:ro", text(fs_err::canonicalize(&checkout.objects)?)));
    }
    Ok(())
}
