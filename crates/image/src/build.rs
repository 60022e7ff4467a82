//! What a build needs of images: its base, the archives that it adds, and its result.

use std::collections::BTreeMap;
use std::io::{self, Read};

use jiff::Timestamp;
use marcot_api::{BuildImage, Error, ImageInfo, Result};
use marcot_store::{Batch, Blob, TreeId};
use serde_json::{Map, Value, json};

use crate::catalog::{Record, not_found};
use crate::commit::enlist;
use crate::compression::decompress;
use crate::config::{Draft, Step};
use crate::digest::Digest;
use crate::layer::{self, Ending, Names};
use crate::reference::Reference;
use crate::{Image, Images, oci};

/// What a configuration says about running an image, but marcot does not act on.
const OTHER: [&str; 5] = ["ExposedPorts", "Volumes", "Healthcheck", "Shell", "OnBuild"];

/// Fails unless an image can have this name.
pub fn check_name(name: &str) -> Result<()> {
    Reference::parse_name(name).map(drop)
}

/// The files in a tar, which may be compressed. Nothing, if the content is something else.
pub fn unpack(batch: &Batch, blob: Blob) -> Result<Option<TreeId>> {
    const MAGIC: std::ops::Range<usize> = 257..262;
    let mut start = [0; 512];
    let is_tar =
        decompress(batch.blob_reader(blob))?.read_exact(&mut start).is_ok() && start[MAGIC] == *b"ustar";
    if !is_tar {
        return Ok(None);
    }
    let layer = layer::import(batch, Ending::Marked, |feed| {
        Ok(feed.take_from(decompress(io::BufReader::new(batch.blob_reader(blob)))?)?)
    })?;
    layer::apply(batch, &layer, None, Names::Literal).map(Some)
}

impl Image {
    /// The image in the store that has this whole id, or with none the empty one.
    pub fn with_id(batch: &Batch, id: Option<&str>) -> Result<Image> {
        let Some(id) = id else {
            let mut json: Map<_, _> = oci::decode("a configuration", &Draft::new().finish()?)?;
            json.insert("rootfs".into(), json!({ "type": "layers", "diff_ids": [] }));
            return Image::stack(batch, &[], oci::encode(&json)?);
        };
        Image::load(batch, batch.read(|catalog| catalog.image(id))?.ok_or_else(|| not_found(id))?.object)
    }

    pub fn other_settings(&self) -> Result<BTreeMap<String, Value>> {
        let json: Value = oci::decode("the image's configuration", &self.json)?;
        let settings = OTHER.map(|key| (key.to_owned(), json["config"][key].clone()));
        Ok(settings.into_iter().filter(|(_, value)| !value.is_null()).collect())
    }
}

impl Images {
    /// As [`Images::commit`], with `time` as the image's.
    pub fn assemble(
        &self,
        batch: &Batch,
        base: &Image,
        (tree, time): (TreeId, Timestamp),
        request: &BuildImage,
    ) -> Result<ImageInfo> {
        let names = request.names.iter().map(|name| Ok(Reference::parse_name(name)?.to_string()));
        let names = names.collect::<Result<Vec<_>>>()?;
        if let Some(key) = request.other.keys().find(|key| !OTHER.contains(&key.as_str())) {
            return Err(Error::invalid(format!("`{key}` is none of {}", OTHER.join(", "))));
        }
        let mut json: Value =
            oci::decode("a configuration", &Draft::of(&base.json)?.run(&request.config).finish()?)?;
        for (key, value) in &request.other {
            json["config"][key] = value.clone();
        }
        if let Some(author) = &request.author {
            json["author"] = json!(author);
        }
        let base = Image { json: oci::encode(&json)?, ..base.clone() };
        let key = format!("build1:{}:{tree}:{time}", Digest::of(&base.json));
        let image = match batch.memo(&key)? {
            Some(object) => Image::load(batch, object)?,
            None => {
                let step = Step { by: "marcot build", time: Some(time), comment: None };
                self.extend(batch, &base, tree, &request.config, false, &step)?
            }
        };
        self.describe(batch.commit(|catalog| {
            catalog.set_memo(&key, image.object)?;
            enlist(catalog, &image, Record::default(), &names)
        })?)
    }
}
