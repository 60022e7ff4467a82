//! The list of images: their names, and the operations that touch nothing else.

use marcot_api::{self as api, Code, Done, Error, ImageInfo, Result, Size};
use marcot_store::{Catalog, ImageRow};
use serde::{Deserialize, Serialize};

use crate::digest::Digest;
use crate::oci::{self, Descriptor};
use crate::reference::{Local, Reference, Version};
use crate::{Image, Images};

/// Shorter hexadecimal words are too often names: `db`, `cd`, `ace`.
const SHORTEST_ID: usize = 4;

/// What an image's row remembers about where it has been.
#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Record {
    /// Of the manifests that it came or went with, the latest first.
    pub digests: Vec<Digest>,
    pub upstream: Vec<Upstream>,
}

/// A layer as a registry has it. marcot could not compress it to the same bytes.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub struct Upstream {
    pub registry: String,
    pub repository: String,
    pub diff_id: Digest,
    pub blob: Descriptor,
}

impl Upstream {
    /// Nothing, if an OCI manifest has no type for the blob.
    pub fn new(at: &Reference, diff_id: Digest, blob: &Descriptor) -> Option<Upstream> {
        let media_type = match blob.media_type.as_str() {
            oci::DOCKER_GZIP_LAYER => oci::GZIP_LAYER,
            known @ (oci::LAYER | oci::GZIP_LAYER | oci::ZSTD_LAYER) => known,
            _ => return None,
        };
        let blob = Descriptor::new(media_type, blob.digest, blob.size);
        Some(Upstream { registry: at.registry.clone(), repository: at.repository.clone(), diff_id, blob })
    }
}

impl Record {
    /// A record is only ever a short cut, so one that cannot be read is empty.
    pub fn of(row: Option<&ImageRow>) -> Record {
        row.and_then(|row| serde_json::from_str(&row.record).ok()).unwrap_or_default()
    }
}

/// Lists an image under these names, and adds to what is known about it.
pub fn register(catalog: &Catalog, image: &Image, mut record: Record, names: &[String]) -> Result<ImageRow> {
    fn append<T: PartialEq>(all: &mut Vec<T>, mut more: Vec<T>) {
        more.retain(|item| !all.contains(item));
        all.append(&mut more);
    }
    let old = Record::of(catalog.image(&image.id)?.as_ref());
    append(&mut record.digests, old.digests);
    append(&mut record.upstream, old.upstream);
    catalog.add_image(&image.id, image.object, &serde_json::to_string(&record).map_err(Error::internal)?)?;
    names.iter().try_for_each(|name| catalog.name_image(name, &image.id))?;
    catalog.image(&image.id)?.ok_or_else(|| Error::internal("an image was gone at once"))
}

/// The image that a name, a digest or the start of an id means, and the name if it was one.
pub fn find(catalog: &Catalog, text: &str) -> Result<Option<(ImageRow, Option<String>)>> {
    let digits = text.strip_prefix("sha256:").unwrap_or(text);
    let is_id =
        digits.len() >= SHORTEST_ID && digits.bytes().all(|byte| matches!(byte, b'0'..=b'9' | b'a'..=b'f'));
    let (name, version) = match (Local::parse(text)?, Reference::parse(text)) {
        (Some(local), _) => (local.to_string(), None),
        (None, Ok(reference)) => (reference.to_string(), Some(reference.version)),
        (None, Err(_)) if is_id => (String::new(), None),
        (None, Err(error)) => return Err(error),
    };
    if let Some(row) = catalog.image_named(&name)? {
        return Ok(Some((row, Some(name))));
    }
    let mut rows = match version {
        Some(Version::Digest(digest)) => {
            let row =
                catalog.images()?.into_iter().find(|row| Record::of(Some(row)).digests.contains(&digest));
            return Ok(row.map(|row| (row, None)));
        }
        _ if is_id => catalog.images()?,
        _ => return Ok(None),
    };
    rows.retain(|row| row.id.strip_prefix("sha256:").is_some_and(|id| id.starts_with(digits)));
    match rows.len() {
        0 if digits.len() == 64 || digits != text => Err(not_found(text)),
        0 | 1 => Ok(rows.pop().map(|row| (row, None))),
        count => Err(Error::new(Code::Ambiguous, format!("the ids of {count} images start with {digits}"))
            .hint("give more of the id")),
    }
}

pub fn not_found(text: &str) -> Error {
    Error::new(Code::NotFound, format!("there is no image {text} in the store"))
        .hint("`marcot image ls` lists what is there, and `marcot image pull` brings one in")
}

impl Images {
    pub fn list(&self) -> Result<api::Images> {
        let _lease = self.store.begin()?;
        let rows = self.store.read(Catalog::images)?;
        Ok(api::Images { images: rows.into_iter().map(|row| self.describe(row)).collect::<Result<_>>()? })
    }

    pub fn inspect(&self, request: &api::ImageInspect) -> Result<ImageInfo> {
        let _lease = self.store.begin()?;
        let found = self.store.read(|catalog| find(catalog, &request.image))?;
        self.describe(found.ok_or_else(|| not_found(&request.image))?.0)
    }

    pub fn tag(&self, request: &api::ImageTag) -> Result<ImageInfo> {
        let name = Reference::parse_name(&request.name)?.to_string();
        let batch = self.store.begin()?;
        let (image, _) = self.at_hand(&batch, &request.image)?;
        self.describe(batch.commit(|catalog| register(catalog, &image, Record::default(), &[name]))?)
    }

    /// An image goes with its last name. The next collection frees what no node needs of it.
    pub fn remove(&self, request: &api::ImageRemove) -> Result<Done> {
        self.store.write(|catalog| match find(catalog, &request.image)? {
            Some((row, Some(name))) if row.names.len() > 1 => catalog.unname_image(&name),
            Some((row, _)) => catalog.remove_image(&row.id),
            None => Err(not_found(&request.image)),
        })?;
        Ok(Done {})
    }

    /// It collects garbage, which waits for every batch; so the caller must hold none.
    pub fn prune(&self, request: &api::ImagePrune) -> Result<api::Pruned> {
        let removed = self.store.write(|catalog| {
            // A sandbox may have its image with another configuration, so layers are compared.
            let mut in_use = Vec::new();
            for sandbox in catalog.sandboxes()?.iter().filter(|_| request.all) {
                for node in [sandbox.base, sandbox.head] {
                    in_use.push(Image::load(&self.store, catalog.node(node)?.image)?.diff_ids);
                }
            }
            let mut removed = Vec::new();
            for row in catalog.images()? {
                let unused =
                    || Image::load(&self.store, row.object).map(|image| !in_use.contains(&image.diff_ids));
                if row.names.is_empty() || (request.all && unused()?) {
                    catalog.remove_image(&row.id)?;
                    removed.push(row.id);
                }
            }
            Ok(removed)
        })?;
        Ok(api::Pruned { removed, freed: self.store.gc()?.freed })
    }

    pub(crate) fn describe(&self, row: ImageRow) -> Result<ImageInfo> {
        let image = Image::load(&self.store, row.object)?;
        Ok(ImageInfo {
            digest: Record::of(Some(&row)).digests.first().map(Digest::to_string),
            id: row.id,
            names: row.names,
            architecture: image.architecture,
            added: row.added,
            size: Size(self.store.totals(image.tree)?.bytes),
            layers: image.diff_ids.iter().map(Digest::to_string).collect(),
            config: image.config,
        })
    }
}
