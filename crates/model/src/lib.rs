//! Pulls GGUF models, and serves each to all the sandboxes that use it.
//!
//! A model is a directory named for the hash of its name, with its files and a manifest. The manifest comes
//! last, so a directory without one is a pull that was cut off. Whoever changes a directory holds its lock.

mod hub;
mod name;
mod server;

use std::fs::{File, TryLockError};
use std::io::{self, Read};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use marcot_api::{Code, Error, Event, ModelInfo, Pruned, Reporter, Result, Size, Timestamp, is_model_file};
use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};

use crate::hub::{Content, Hub};
use crate::name::Name;
pub use crate::server::{Lease, SERVE_MODEL, keep_server};

/// The name by which a guest reaches its model, on port 80.
pub const HOST: &str = "model.marcot.internal";
const MANIFEST: &str = "model.json";
const SERVERS: &str = "servers";
const PART: &str = "part";

/// Each sandbox that has a model, and that model's name.
pub type Users = [(String, String)];

#[derive(Serialize, Deserialize)]
struct Manifest {
    /// `OWNER/REPOSITORY/FILE.gguf`.
    name: String,
    pulled: Timestamp,
    /// Of each part.
    contents: Vec<Content>,
}

/// The models of one home.
pub struct Models {
    dir: PathBuf,
    report: Reporter,
}

/// What a guest's commands need in order to find the model. OpenAI's clients insist on a key.
pub fn environment(model: &str) -> [(String, String); 3] {
    let variables = [
        ("BASE_URL", format!("http://{HOST}/v1")),
        ("API_KEY", "marcot".into()),
        ("MODEL", alias(model).into()),
    ];
    variables.map(|(name, value)| (format!("OPENAI_{name}"), value))
}

/// The model's name in the API. It tells of no path of the host.
fn alias(model: &str) -> &str {
    base_name(model).trim_end_matches(".gguf")
}

fn base_name(path: &str) -> &str {
    path.rsplit('/').next().unwrap_or(path)
}

fn sandboxes_with(name: &str, users: &Users) -> Vec<String> {
    users.iter().filter(|(_, model)| model == name).map(|(sandbox, _)| sandbox.clone()).collect()
}

fn key(name: &str) -> String {
    hex::encode(&Sha256::digest(name)[..8])
}

fn entries(dir: &Path) -> impl Iterator<Item = PathBuf> + use<> {
    std::fs::read_dir(dir).into_iter().flatten().flatten().map(|entry| entry.path())
}

fn require_gguf(path: &Path) -> Result<()> {
    let mut magic = Vec::new();
    if fs_err::metadata(path)?.is_file() {
        fs_err::File::open(path)?.take(4).read_to_end(&mut magic)?;
    }
    if magic == b"GGUF" {
        Ok(())
    } else {
        Err(Error::invalid(format!("{} is not a GGUF file", path.display())))
    }
}

impl Manifest {
    fn read(dir: &Path) -> Option<Manifest> {
        serde_json::from_slice(&std::fs::read(dir.join(MANIFEST)).ok()?).ok()
    }
}

impl Models {
    pub fn new(dir: &Path, report: Reporter) -> Models {
        Models { dir: dir.into(), report }
    }

    fn notice(&self, message: String) {
        (self.report)(Event::Notice { message });
    }

    fn directories(&self) -> impl Iterator<Item = PathBuf> {
        entries(&self.dir).filter(|dir| !dir.ends_with(SERVERS))
    }

    fn manifests(&self) -> Vec<Manifest> {
        let mut manifests: Vec<_> = self.directories().filter_map(|dir| Manifest::read(&dir)).collect();
        manifests.sort_by(|a, b| a.name.cmp(&b.name));
        manifests
    }

    /// The whole name of a model that has been pulled.
    fn find(&self, model: &str) -> Result<String> {
        let (name, manifests) = (Name::parse(model)?, self.manifests());
        let files =
            manifests.iter().filter_map(|it| it.name.strip_prefix(&name.repository)?.strip_prefix('/'));
        let file = name.choose(files, "on this host").map_err(|mut error| {
            error.hint.get_or_insert_with(|| {
                "`marcot model ls` lists the models, and `marcot model pull` gets one".into()
            });
            error
        })?;
        Ok(format!("{}/{file}", name.repository))
    }

    /// The name under which a sandbox keeps `model`. One of the hub is pulled if it is missing.
    pub fn ensure(&self, model: &str) -> Result<String> {
        if is_model_file(model) {
            require_gguf(model.as_ref()).map_err(|error| error.context("--model"))?;
            let path = std::path::absolute(model)?.into_os_string().into_string();
            return path.map_err(|path| Error::invalid(format!("--model: {} is not UTF-8", path.display())));
        }
        self.find(model).or_else(|_| Ok(self.pull(model, &[])?.name))
    }

    /// Has a name from [`Models::ensure`] served, and waits until the server answers.
    pub fn serve(&self, model: &str) -> Result<Lease> {
        let file = match is_model_file(model) {
            true => model.into(),
            false => self.dir.join(key(&self.find(model)?)).join(base_name(model)),
        };
        require_gguf(&file)?;
        server::join(&self.server(model), &file, alias(model), &self.report)
    }

    fn server(&self, model: &str) -> PathBuf {
        self.dir.join(SERVERS).join(key(model))
    }

    pub fn pull(&self, model: &str, users: &Users) -> Result<ModelInfo> {
        let (name, hub) = (Name::parse(model)?, Hub::new(self.report.clone()));
        let (repository, listing) = (&name.repository, hub.list(&name.repository)?);
        let first = name.choose(listing.siblings.iter().map(|it| &*it.rfilename), "on the hub")?;
        let content = |file: &String| {
            let listed =
                listing.siblings.iter().find(|it| it.rfilename == *file).and_then(|it| it.lfs.clone());
            listed.filter(|it| hex::decode(&it.sha256).is_ok_and(|hash| hash.len() == 32)).ok_or_else(|| {
                Error::new(
                    Code::Unsupported,
                    format!("the hub lists no SHA-256 for {file}, so it cannot be verified"),
                )
                .hint("download it yourself, and give --model its path")
            })
        };
        let (files, name) = (name::parts(first), format!("{repository}/{first}"));
        let contents = files.iter().map(content).collect::<Result<Vec<_>>>()?;

        let dir = self.dir.join(key(&name));
        let _lock = self.wait_for_lock(&dir, &name)?;
        let is_whole = |(file, content): (&String, &Content)| {
            dir.join(base_name(file)).metadata().is_ok_and(|it| it.len() == content.size)
        };
        let known = Manifest::read(&dir)
            .filter(|it| it.contents == contents && files.iter().zip(&contents).all(is_whole));
        if let Some(manifest) = known {
            return Ok(self.info(manifest, users));
        }
        let part = |content: &Content| dir.join(&content.sha256).with_extension(PART);
        for (file, content) in files.iter().zip(&contents) {
            hub.download((repository, &listing.sha, file), content, &part(content))?;
        }
        // An earlier version is in use until the whole of this one is there.
        for (file, content) in files.iter().zip(&contents) {
            fs_err::rename(part(content), dir.join(base_name(file)))?;
        }
        let (manifest, draft) =
            (Manifest { name, pulled: Timestamp::now(), contents }, dir.join(MANIFEST).with_extension(PART));
        fs_err::write(&draft, serde_json::to_vec(&manifest).map_err(Error::internal)?)?;
        fs_err::File::open(&draft)?.sync_all()?;
        fs_err::rename(draft, dir.join(MANIFEST))?;
        dir.ancestors().take(2).try_for_each(|dir| File::open(dir)?.sync_all())?;
        Ok(self.info(manifest, users))
    }

    fn wait_for_lock(&self, dir: &Path, name: &str) -> Result<File> {
        loop {
            fs_err::create_dir_all(dir)?;
            let lock = File::from(fs_err::File::open(dir)?);
            if lock.try_lock().is_err() {
                self.notice(format!("waiting for another marcot, which is working on {name}"));
                lock.lock()?;
            }
            // That one may have removed it.
            if lock.metadata()?.nlink() > 0 {
                return Ok(lock);
            }
        }
    }

    fn info(&self, manifest: Manifest, users: &Users) -> ModelInfo {
        ModelInfo {
            sha256: manifest.contents.first().map(|it| it.sha256.clone()).unwrap_or_default(),
            size: Size(manifest.contents.iter().map(|it| it.size).sum()),
            pulled: manifest.pulled,
            sandboxes: sandboxes_with(&manifest.name, users),
            serving: server::is_running(&self.server(&manifest.name)),
            name: manifest.name,
        }
    }

    pub fn list(&self, users: &Users) -> Result<marcot_api::Models> {
        Ok(marcot_api::Models {
            models: self.manifests().into_iter().map(|it| self.info(it, users)).collect(),
        })
    }

    pub fn remove(&self, model: &str, users: &Users) -> Result<()> {
        let name = self.find(model)?;
        let users = sandboxes_with(&name, users);
        if !users.is_empty() {
            return Err(Error::new(Code::Busy, format!("model {name} is in use by {}", users.join(", ")))
                .hint("`marcot rm` the sandboxes first"));
        }
        let dir = self.dir.join(key(&name));
        let _lock = self.wait_for_lock(&dir, &name)?;
        erase(&dir, |_| true).map(drop)
    }

    /// Leaves alone what is being pulled.
    pub fn prune(&self, all: bool, users: &Users) -> Result<Pruned> {
        let mut pruned = Pruned { removed: Vec::new(), freed: Size(0) };
        for dir in self.directories() {
            let lock = File::from(fs_err::File::open(&dir)?);
            match lock.try_lock() {
                Err(TryLockError::WouldBlock) => continue,
                locked => locked.map_err(io::Error::from)?,
            }
            let name = Manifest::read(&dir).map(|it| it.name);
            let goes = name.as_ref().is_none_or(|name| all && sandboxes_with(name, users).is_empty());
            pruned.freed.0 += erase(&dir, |file| goes || file.extension().is_some_and(|it| it == PART))?;
            pruned.removed.extend(name.filter(|_| goes));
        }
        pruned.removed.sort();
        Ok(pruned)
    }
}

/// Removes the files that are `unwanted`, the manifest first, and the directory if none is left. Returns their size.
fn erase(dir: &Path, unwanted: impl Fn(&Path) -> bool) -> Result<u64> {
    let (mut files, mut freed) = (Vec::from_iter(entries(dir).filter(|file| unwanted(file))), 0);
    files.sort_by_key(|file| !file.ends_with(MANIFEST));
    for file in files {
        freed += fs_err::metadata(&file)?.len();
        fs_err::remove_file(file)?;
    }
    let _ = std::fs::remove_dir(dir);
    Ok(freed)
}
