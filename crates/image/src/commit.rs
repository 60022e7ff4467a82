//! Makes an image of a tree.

use jiff::Timestamp;
use marcot_api::{self as api, Code, Error, ImageConfig, ImageInfo, Result};
use marcot_store::{Batch, Catalog, Entry, ImageRow, Kind, Meta, Special, TreeId};

use crate::catalog::{Record, register};
use crate::config::{Draft, Step};
use crate::images::no_destination;
use crate::layer::{self, Ending, Feed, Names, WHITEOUT};
use crate::progress::Metered;
use crate::reference::{Layout, Local, Reference};
use crate::tar::{Member, Packer, Shape};
use crate::{Image, Images, output};

enum Target {
    Name(Reference),
    Layout(Layout),
}

/// Lists a new image. Its base may be derived, and have no row; any image may know where its layers are.
pub(crate) fn enlist(
    catalog: &Catalog,
    image: &Image,
    mut record: Record,
    names: &[String],
) -> Result<ImageRow> {
    for known in catalog.images()?.iter().flat_map(|row| Record::of(Some(row)).upstream) {
        if image.diff_ids.contains(&known.diff_id) && !record.upstream.contains(&known) {
            record.upstream.push(known);
        }
    }
    register(catalog, image, record, names)
}

impl Images {
    /// Makes an image that shows `tree` and runs as `config` says, from the layers of `base` and one more.
    /// It is committed with `batch`.
    pub fn commit(
        &self,
        batch: &Batch,
        base: &Image,
        tree: TreeId,
        config: &ImageConfig,
        request: &api::Commit,
    ) -> Result<ImageInfo> {
        let target = match Local::parse(&request.image)? {
            None => Target::Name(Reference::parse_name(&request.image)?),
            Some(Local::Layout(layout)) if request.push => {
                return Err(Error::invalid(format!("{layout} cannot be pushed"))
                    .hint("with --push, give REGISTRY/NAME:TAG"));
            }
            Some(Local::Layout(layout)) => output::check(&layout).map(|()| Target::Layout(layout))?,
            Some(other) => return Err(no_destination(&other)),
        };

        let step =
            Step { by: "marcot commit", time: Some(Timestamp::now()), comment: request.message.as_deref() };
        let image = self.extend(batch, base, tree, config, request.squash, &step)?;

        let mut record = Record::default();
        let name = match &target {
            Target::Name(name) => name.to_string(),
            Target::Layout(to) => {
                let written = self.write_out(&image, None, to);
                record
                    .digests
                    .push(written.map_err(|error| error.context(format_args!("cannot write {to}")))?);
                to.to_string()
            }
        };
        let row = batch.commit(|catalog| enlist(catalog, &image, record, &[name]))?;
        match target {
            Target::Name(to) if request.push => {
                let pushed = self.push_to(batch, &image, &row, &to);
                self.describe(pushed.map_err(|error| error.context("the image is made, but not sent"))?)
            }
            _ => self.describe(row),
        }
    }

    /// `base` with one more layer, or with `squash` that layer alone.
    pub(crate) fn extend(
        &self,
        batch: &Batch,
        base: &Image,
        tree: TreeId,
        config: &ImageConfig,
        squash: bool,
        step: &Step,
    ) -> Result<Image> {
        let (lower, content) =
            if squash { (None, tree) } else { (Some(base.tree), batch.delta(base.tree, tree)?) };
        let layer = layer::import(batch, Ending::Any, |feed| self.pack(batch, content, feed))?;
        // The image's tree comes from the layer, so that it is what every other program sees.
        let tree = layer::apply(batch, &layer, lower, Names::Whiteouts)?;
        layer.remember(batch)?;
        let (layers, diff_ids): (&[_], &[_]) =
            if squash { (&[], &[]) } else { (&base.layers, &base.diff_ids) };
        let json = Draft::of(&base.json)?.run(config).add_layer(diff_ids, layer.diff_id, step).finish()?;
        Image::put(batch, tree, [layers, &[layer.object]].concat(), json)
    }

    /// Writes a tree, in which whiteouts are devices, as a layer.
    fn pack(&self, batch: &Batch, tree: TreeId, feed: &mut Feed) -> Result<()> {
        let mut packer = Packer::new(batch, Metered::new(feed, &self.report, "commit".into(), None));
        batch.walk(tree, b"", |path, entry| {
            let (dir, name) =
                path.split_at(path.iter().rposition(|&byte| byte == b'/').map_or(0, |slash| slash + 1));
            if name.starts_with(WHITEOUT) {
                let path = String::from_utf8_lossy(path);
                return Err(Error::new(
                    Code::Unsupported,
                    format!("no layer can hold /{path}: in one, such a name means a deletion"),
                )
                .hint("rename or remove it, and use --squash if the base has it; or use `marcot export`"));
            }
            match entry {
                _ if path.is_empty() => Ok(()),
                Entry { kind: Kind::Special(Special::Char { major: 0, minor: 0 }), .. } => {
                    let path = [dir, WHITEOUT, name].concat();
                    Ok(packer.tar.add(&Member { path, meta: Meta::default(), shape: Shape::file(0) })?)
                }
                _ => packer.add(path, entry),
            }
        })?;
        Ok(packer.tar.finish()?)
    }
}
