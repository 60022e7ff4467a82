//! Reads OCI layouts and Docker archives. What is in one decides how it is read, and not what it is called.

use std::path::{Path, PathBuf};

use marcot_api::{Code, Error, Result};
use marcot_store::Batch;

use super::archive::Archive;
use crate::digest::Digest;
use crate::fetch::{self, Source, Stream};
use crate::oci::{self, Descriptor, DockerEntry, Documents, Manifest, blob_path};
use crate::reference::Reference;
use crate::{Image, Images};

/// An image, and what its source says about it.
pub struct Found {
    pub image: Image,
    pub digest: Option<Digest>,
    pub names: Vec<String>,
}

/// A directory or an archive that holds images.
pub struct Shelf<'a> {
    images: &'a Images,
    files: Files,
    items: Vec<Item>,
}

enum Files {
    Directory(PathBuf),
    Archive(Archive),
}

struct Item {
    /// Tags or whole names, as the source spells them.
    labels: Vec<String>,
    content: Content,
}

enum Content {
    /// The entries of the index that have these labels: one, or one for each platform.
    Oci(Vec<Descriptor>),
    Docker(DockerEntry),
}

pub fn index_of(dir: &Path) -> Result<PathBuf> {
    ["index.json", "manifest.json"]
        .iter()
        .map(|name| dir.join(name))
        .find(|path| path.exists())
        .ok_or_else(no_index)
}

fn no_index() -> Error {
    Error::invalid("it has neither an index.json nor a manifest.json")
        .hint("for a directory or tar that is a root file system, use `rootfs:`")
}

impl<'a> Shelf<'a> {
    pub fn open(images: &'a Images, path: &Path) -> Result<Shelf<'a>> {
        let files = match path.is_dir() {
            true => Files::Directory(path.into()),
            false => Files::Archive(Archive::open(images, path)?),
        };
        let mut items: Vec<Item> = Vec::new();
        if files.size("index.json").is_some() {
            let index: Manifest = oci::decode("its index.json", &files.document("index.json")?)?;
            for entry in index.manifests.into_iter().flatten().filter(Descriptor::may_be_image) {
                let labels: Vec<_> = [oci::NAME, oci::TAG]
                    .iter()
                    .filter_map(|&key| entry.annotations.get(key).cloned())
                    .collect();
                let joins = !labels.is_empty() || entry.platform.is_some();
                match items.iter_mut().find(|item| joins && item.labels == labels) {
                    Some(Item { content: Content::Oci(entries), .. }) => entries.push(entry),
                    _ => items.push(Item { labels, content: Content::Oci(vec![entry]) }),
                }
            }
        } else if files.size("manifest.json").is_some() {
            let entries: Vec<DockerEntry> =
                oci::decode("its manifest.json", &files.document("manifest.json")?)?;
            let item = |entry: DockerEntry| Item {
                labels: entry.repo_tags.clone(),
                content: Content::Docker(entry),
            };
            items.extend(entries.into_iter().map(item));
        } else {
            return Err(no_index());
        }
        if items.is_empty() {
            return Err(Error::new(Code::NotFound, "it holds no image"));
        }
        Ok(Shelf { images, files, items })
    }

    pub fn all(&self, batch: &Batch) -> Result<Vec<Found>> {
        self.items.iter().map(|item| self.import(batch, item)).collect()
    }

    /// The image with this tag or name. Without one: the only image, or else the one tagged `latest`.
    pub fn one(&self, batch: &Batch, tag: Option<&str>) -> Result<Found> {
        let wanted = tag.unwrap_or("latest");
        let name = Reference::parse(wanted).ok();
        let matching = |test: &dyn Fn(&str) -> bool| -> Vec<&Item> {
            self.items.iter().filter(|item| item.labels.iter().any(|label| test(label))).collect()
        };
        let choices = [
            self.items.iter().filter(|_| tag.is_none()).collect(),
            matching(&|label| label == wanted),
            matching(&|label| name.is_some() && Reference::parse(label).ok() == name),
            matching(&|label| label.rsplit_once(':').is_some_and(|(_, tag)| tag == wanted)),
        ];
        if let Some(choice) = choices.iter().find(|choice| choice.len() == 1) {
            return self.import(batch, choice[0]);
        }
        let labels: Vec<&str> = self.items.iter().flat_map(|item| &item.labels).map(String::as_str).collect();
        let error = match choices.iter().all(Vec::is_empty) {
            true => Error::new(Code::NotFound, format!("it has no image tagged {wanted}")),
            false => Error::new(Code::Ambiguous, format!("it holds {} images", self.items.len())),
        };
        Err(error.hint(match labels.is_empty() {
            true => "none has a tag; `marcot image load` takes all that are there".into(),
            false => format!("put `:` and one of these after the path: {}", labels.join(", ")),
        }))
    }

    fn import(&self, batch: &Batch, item: &Item) -> Result<Found> {
        let source = |name: String, digest, size| Source {
            digest,
            size,
            open: Box::new(move || self.files.open(&name)),
        };
        let (config, sources, digest): (_, Vec<_>, _) = match &item.content {
            Content::Docker(entry) => {
                let sources =
                    entry.layers.iter().map(|name| source(name.clone(), None, self.files.size(name)));
                let config = self.files.document(&entry.config)?;
                // Docker names the file after its digest.
                let stem =
                    entry.config.rsplit(['/', ':']).next().unwrap_or_default().trim_end_matches(".json");
                if let Ok(digest) = format!("sha256:{stem}").parse::<Digest>() {
                    digest.check(Digest::of(&config)).map_err(|error| error.context("its configuration"))?;
                }
                (config, sources.collect(), None)
            }
            Content::Oci(entries) => {
                let index = Manifest { manifests: Some(entries.clone()), ..Manifest::default() };
                let selected = oci::select(&self.files, index)?;
                let layer = |layer: &Descriptor| {
                    source(blob_path(layer.digest), Some(layer.digest), Some(layer.size))
                };
                let digest = (entries.len() == 1).then_some(entries[0].digest);
                (selected.config, selected.layers.iter().map(layer).collect(), digest)
            }
        };
        let image = fetch::image(batch, &self.images.report, config, &sources)?;
        Ok(Found { image, digest, names: item.labels.clone() })
    }
}

impl Files {
    fn size(&self, name: &str) -> Option<u64> {
        match self {
            Files::Archive(archive) => archive.get(name).map(|section| section.size),
            Files::Directory(dir) => {
                let inside = !name.starts_with('/') && name.split('/').all(|part| part != "..");
                let stat = inside.then(|| dir.join(name).metadata().ok()).flatten();
                stat.filter(|stat| stat.is_file()).map(|stat| stat.len())
            }
        }
    }

    fn open(&self, name: &str) -> Result<Stream<'_>> {
        let missing = || Error::new(Code::Corrupt, format!("the file {name} is missing"));
        match self {
            Files::Archive(archive) => Ok(Box::new(archive.get(name).ok_or_else(missing)?)),
            Files::Directory(_) if self.size(name).is_none() => Err(missing()),
            Files::Directory(dir) => Ok(Box::new(fs_err::File::open(dir.join(name))?)),
        }
    }

    fn document(&self, name: &str) -> Result<Vec<u8>> {
        oci::read_document(self.open(name)?)
    }
}

impl Documents for Files {
    fn manifest(&self, digest: Digest) -> Result<Vec<u8>> {
        self.document(&blob_path(digest))
    }

    fn config(&self, digest: Digest) -> Result<Vec<u8>> {
        self.document(&blob_path(digest))
    }
}
