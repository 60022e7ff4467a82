//! Bringing images in, and sending them out.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use marcot_api::{self as api, Code, Error, ImageInfo, Pull, Reporter, Result};
use marcot_store::{Batch, Hash, ImageRow, Store};

use crate::catalog::{Record, find, not_found, register};
use crate::digest::Digest;
use crate::local::{Found, Shelf};
use crate::record::{self, Tag};
use crate::reference::{self, Format, Layout, Local, Reference};
use crate::{Env, Image, output};

/// What an archive held: each image's object, the digest of its manifest, and its names.
const CONTENTS: Tag = *b"shelf1";
type Contents = Vec<(Hash, Option<Digest>, Vec<String>)>;

/// The images of one store. Each operation on images is a method.
#[derive(Clone)]
pub struct Images {
    pub(crate) store: Store,
    pub(crate) home: PathBuf,
    pub(crate) report: Reporter,
    pub(crate) env: Env,
    pub(crate) fence: crate::Fence,
}

impl Images {
    /// `home` is marcot's directory, for `certs.d` and for scratch files. This does no work.
    pub fn new(store: Store, home: &Path, report: Reporter) -> Images {
        let env = Arc::new(|name: &str| std::env::var_os(name).filter(|value| !value.is_empty()));
        Images { store, home: home.into(), report, env, fence: Default::default() }
    }

    /// The image that any IMAGE form means. One that has to be brought in is committed with `batch`, and listed.
    pub fn ensure(&self, batch: &Batch, image: &str, pull: Pull) -> Result<Image> {
        Ok(self.obtain(batch, image, pull)?.0)
    }

    pub fn pull(&self, request: &api::ImagePull) -> Result<ImageInfo> {
        let batch = self.store.begin()?;
        self.describe(self.obtain(&batch, &request.image, Pull::Always)?.1)
    }

    pub fn load(&self, request: &api::ImageLoad) -> Result<api::Images> {
        let name =
            request.name.as_deref().map(Reference::parse_name).transpose()?.map(|name| name.to_string());
        let local = match Local::parse(&request.source)? {
            Some(local) => local,
            None => {
                let path = reference::absolute(&request.source)?;
                let format = if path.is_dir() { Format::Oci } else { Format::OciArchive };
                Local::Layout(Layout { format, path, tag: None })
            }
        };
        let batch = self.store.begin()?;
        let found = match &local {
            Local::Layout(layout) => {
                self.contents(&batch, &local, layout).map_err(|error| explain(error, &local))?
            }
            _ => vec![Found {
                image: self.local(&batch, &local)?.0,
                digest: None,
                names: vec![local.to_string()],
            }],
        };
        if name.is_some() && found.iter().any(|other| other.image.id != found[0].image.id) {
            return Err(Error::new(
                Code::Ambiguous,
                format!("{local} holds {} images, and one name was given", found.len()),
            )
            .hint("choose one with `:TAG` after the path, or give no name"));
        }
        let mut rows: Vec<ImageRow> = Vec::new();
        batch.commit(|catalog| {
            for Found { image, digest, names } in found {
                let names = name.clone().map_or(names, |name| vec![name]);
                let record = Record { digests: Vec::from_iter(digest), ..Record::default() };
                rows.retain(|row| row.id != image.id);
                rows.push(register(catalog, &image, record, &names)?);
            }
            Ok(())
        })?;
        Ok(api::Images { images: rows.into_iter().map(|row| self.describe(row)).collect::<Result<_>>()? })
    }

    pub fn save(&self, request: &api::ImageSave) -> Result<ImageInfo> {
        let to = match Local::parse(&request.destination)? {
            Some(Local::Layout(layout)) => layout,
            Some(other) => return Err(no_destination(&other)),
            None => Layout {
                format: Format::OciArchive,
                path: reference::absolute(&request.destination)?,
                tag: None,
            },
        };
        output::check(&to)?;
        let batch = self.store.begin()?;
        let (image, row) = self.at_hand(&batch, &request.image)?;
        let written = self.write_out(&image, own_name(&request.image, &row), &to);
        written.map_err(|error| error.context(format_args!("cannot write {to}")))?;
        self.describe(row)
    }

    pub fn push(&self, request: &api::ImagePush) -> Result<ImageInfo> {
        let destination = request.destination.as_deref().map(Reference::parse_name).transpose()?;
        let batch = self.store.begin()?;
        let (image, row) = self.at_hand(&batch, &request.image)?;
        // No other of its names will do: that could publish it where nobody asked.
        let to = destination
            .or_else(|| own_name(&request.image, &row).filter(|name| is_spelled(name, &request.image)));
        let to = to.ok_or_else(|| {
            Error::invalid(format!("{} is not a name in a registry", request.image))
                .hint("give a destination: REGISTRY/NAME:TAG")
        })?;
        self.describe(self.push_to(&batch, &image, &row, &to)?)
    }

    pub(crate) fn push_to(
        &self,
        batch: &Batch,
        image: &Image,
        row: &ImageRow,
        to: &Reference,
    ) -> Result<ImageRow> {
        let record = self.upload(image, &Record::of(Some(row)).upstream, to);
        let record = record.map_err(|error| error.context(format_args!("cannot push {to}")))?;
        batch.commit(|catalog| register(catalog, image, record, &[]))
    }

    /// An image that is in the store or on this host.
    pub(crate) fn at_hand(&self, batch: &Batch, text: &str) -> Result<(Image, ImageRow)> {
        self.obtain(batch, text, Pull::Never).or_else(|error| {
            match batch.read(|catalog| find(catalog, text))? {
                // Its files are gone, but it is listed.
                Some((row, _)) if error.code == Code::NotFound => Ok((Image::load(batch, row.object)?, row)),
                _ => Err(error),
            }
        })
    }

    fn obtain(&self, batch: &Batch, text: &str, pull: Pull) -> Result<(Image, ImageRow)> {
        if let Some(local) = Local::parse(text)? {
            return self.local(batch, &local);
        }
        match batch.read(|catalog| find(catalog, text))? {
            // An id means the same wherever one asks.
            Some((row, name)) if pull != Pull::Always || (name.is_none() && !text.contains('@')) => {
                return Ok((Image::load(batch, row.object)?, row));
            }
            None if pull == Pull::Never => return Err(not_found(text)),
            _ => {}
        }
        let reference = Reference::parse(text)?;
        let (image, record) = self.download(batch, &reference).map_err(|error| {
            let error = error.context(format_args!("cannot pull {reference}"));
            match error.hint {
                None if error.code == Code::Corrupt => {
                    error.hint("pull again; if that fails too, the image must be pushed anew")
                }
                _ => error,
            }
        })?;
        let row = batch.commit(|catalog| register(catalog, &image, record, &[reference.to_string()]))?;
        Ok((image, row))
    }

    fn local(&self, batch: &Batch, local: &Local) -> Result<(Image, ImageRow)> {
        let name = local.to_string();
        let stamp = self.stamp(local).map_err(|error| explain(error, local))?;
        let key = stamp.key(&name);
        if let Some(object) = key.as_ref().map_or(Ok(None), |key| batch.memo(key))? {
            let image = Image::load(batch, object)?;
            let row = match batch.read(|catalog| catalog.image_named(&name))? {
                Some(row) if row.id == image.id => row,
                _ => batch.commit(|catalog| register(catalog, &image, Record::default(), &[name]))?,
            };
            return Ok((image, row));
        }
        stamp.settle();
        let Found { image, digest, .. } = self.import(batch, local).map_err(|error| explain(error, local))?;
        let row = batch.commit(|catalog| {
            key.iter().try_for_each(|key| catalog.set_memo(key, image.object))?;
            register(
                catalog,
                &image,
                Record { digests: Vec::from_iter(digest), ..Record::default() },
                &[name],
            )
        })?;
        Ok((image, row))
    }

    /// The images in a directory or archive, with the names that the store is to give them.
    fn contents(&self, batch: &Batch, local: &Local, layout: &Layout) -> Result<Vec<Found>> {
        let stamp = self.stamp(local)?;
        let key = stamp.key(&format!("all of {local}"));
        if let Some(object) = key.as_ref().map_or(Ok(None), |key| batch.memo(key))? {
            let found =
                |(object, digest, names)| Ok(Found { image: Image::load(batch, object)?, digest, names });
            return record::get::<Contents>(batch, CONTENTS, object)?.into_iter().map(found).collect();
        }
        stamp.settle();
        let shelf = Shelf::open(self, &layout.path)?;
        let mut found = layout
            .tag
            .as_deref()
            .map_or_else(|| shelf.all(batch), |tag| Ok(vec![shelf.one(batch, Some(tag))?]))?;
        let only = found.len() == 1;
        for Found { names, .. } in &mut found {
            let whole = names
                .iter()
                .filter(|label| label.contains([':', '/']))
                .filter_map(|label| Reference::parse(label).ok());
            let whole: Vec<_> = whole.map(|name| name.to_string()).collect();
            // A bare tag is no name, so such an image is named after where it is.
            let tag = if only { layout.tag.clone() } else { names.first().cloned() };
            let place = (only || tag.is_some()).then(|| Layout { tag, ..layout.clone() }.to_string());
            *names = if whole.is_empty() { Vec::from_iter(place) } else { whole };
        }
        if let Some(key) = key {
            let contents: Contents =
                found.iter().map(|it| (it.image.object, it.digest, it.names.clone())).collect();
            let object =
                record::put(batch, CONTENTS, &Vec::from_iter(contents.iter().map(|it| it.0)), &contents)?;
            batch.commit(|catalog| catalog.set_memo(&key, object))?;
        }
        Ok(found)
    }

    /// A file without a name, on the disk that has the store; `/tmp` may be memory.
    pub(crate) fn scratch_file(&self) -> Result<std::fs::File> {
        tempfile::tempfile_in(&self.home).map_err(|error| Error::from(error).context(self.home.display()))
    }
}

fn explain(error: Error, local: &Local) -> Error {
    let error = error.context(format_args!("cannot read {local}"));
    match error.hint {
        None if error.code == Code::Corrupt => error.hint("copy, download or build it again"),
        _ => error,
    }
}

pub(crate) fn no_destination(local: &Local) -> Error {
    Error::invalid(format!("an image cannot be written to {local}"))
        .hint("use oci:DIR[:TAG], oci-archive:FILE or docker-archive:FILE; `marcot export` writes a flat tar")
}

fn is_spelled(name: &Reference, text: &str) -> bool {
    Reference::parse_name(text).is_ok_and(|spelled| spelled == *name)
}

/// The name by which an image was asked for, or else another that it has.
fn own_name(text: &str, row: &ImageRow) -> Option<Reference> {
    let names = || row.names.iter().filter_map(|name| Reference::parse_name(name).ok());
    names().find(|name| is_spelled(name, text)).or_else(|| names().next())
}
