//! An image in the store.

use marcot_api::{Code, Error, ImageConfig, Result};
use marcot_store::{Batch, Editor, Hash, Store, TreeId};

use crate::config::{Config, Draft};
use crate::digest::Digest;
use crate::layer::{self, Layer, Names};
use crate::record::{self, Tag};

const IMAGE: Tag = *b"image1";

/// A configuration, its layers, and the tree that they make. It never changes, whatever becomes of its names.
#[derive(Clone, Debug)]
pub struct Image {
    /// Whoever refers to this keeps the whole image alive.
    pub object: Hash,
    /// `sha256:` and the digest of the configuration, as in Docker.
    pub id: String,
    pub tree: TreeId,
    pub config: ImageConfig,
    pub architecture: String,
    pub(crate) json: Vec<u8>,
    pub(crate) layers: Vec<Hash>,
    pub(crate) diff_ids: Vec<Digest>,
}

impl Image {
    pub fn load(store: &Store, object: Hash) -> Result<Image> {
        let (tree, layers, json): (TreeId, Vec<Hash>, String) = record::get(store, IMAGE, object)?;
        Image::new(object, tree, layers, json.into_bytes())
    }

    /// The same files with another run configuration, and so another id. It has no name, and lives as long
    /// as something refers to its object.
    pub fn derive(&self, batch: &Batch, config: &ImageConfig) -> Result<Image> {
        if *config == self.config {
            return Ok(self.clone());
        }
        Image::put(batch, self.tree, self.layers.clone(), Draft::of(&self.json)?.run(config).finish()?)
    }

    /// Lays the layers over one another.
    pub(crate) fn stack(batch: &Batch, layers: &[Layer], json: Vec<u8>) -> Result<Image> {
        let mut tree = None;
        for layer in layers {
            let applied = layer::apply(batch, layer, tree, Names::Whiteouts);
            tree = Some(
                applied.map_err(|error| error.context(format_args!("layer {}", layer.diff_id.short())))?,
            );
        }
        let tree = tree.map_or_else(|| Editor::new(batch, None)?.finish(), Ok)?;
        Image::put(batch, tree, layers.iter().map(|layer| layer.object).collect(), json)
    }

    pub(crate) fn put(batch: &Batch, tree: TreeId, layers: Vec<Hash>, json: Vec<u8>) -> Result<Image> {
        let text =
            str::from_utf8(&json).map_err(|_| Error::new(Code::Corrupt, "its configuration is not UTF-8"))?;
        let object = record::put(batch, IMAGE, &[&[tree.0][..], &layers].concat(), &(tree, &layers, text))?;
        Image::new(object, tree, layers, json)
    }

    pub(crate) fn load_layers(&self, store: &Store) -> Result<Vec<Layer>> {
        self.layers.iter().map(|&layer| Layer::load(store, layer)).collect()
    }

    fn new(object: Hash, tree: TreeId, layers: Vec<Hash>, json: Vec<u8>) -> Result<Image> {
        let config = Config::parse(&json)?;
        let (architecture, diff_ids) = (config.architecture.clone(), config.rootfs.diff_ids.clone());
        let id = Digest::of(&json).to_string();
        Ok(Image { object, id, tree, config: config.into_run(), architecture, json, layers, diff_ids })
    }
}
