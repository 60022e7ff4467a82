//! Writes images to directories and archives. Nothing shows at the destination before it is whole.
//!
//! Layers go out uncompressed, as with `docker save`: their digests are then known beforehand.

use std::collections::HashSet;
use std::fs::Permissions;
use std::io::{self, BufWriter, Write};
use std::os::unix::fs::PermissionsExt;
use std::path::Path;

use marcot_api::{Error, Result};
use serde_json::{Value, json};

use crate::digest::Digest;
use crate::layer::Layer;
use crate::oci::{self, BLOBS, Descriptor, DockerEntry, Manifest, blob_path};
use crate::progress::Metered;
use crate::reference::{Format, Layout, Reference, Version, is_tag};
use crate::staged::{BUFFER_SIZE, Staged, TEMPORARY, unwritable};
use crate::tar::writer::Writer;
use crate::tar::{Member, Shape};
use crate::{Image, Images};

const OCI_LAYOUT: &[u8] = br#"{"imageLayoutVersion":"1.0.0"}"#;

fn shared() -> Permissions {
    Permissions::from_mode(0o666)
}

enum Content<'a> {
    Bytes(&'a [u8]),
    Layer(&'a Layer),
}

/// Fails if the tag after a destination's path cannot be one.
pub fn check(to: &Layout) -> Result<()> {
    labels(to, None).map(drop)
}

/// The tag and the whole name that the image gets there.
fn labels(to: &Layout, own_name: Option<Reference>) -> Result<(String, Option<Reference>)> {
    let name = match &to.tag {
        Some(tag) if to.format != Format::DockerArchive && is_tag(tag) => return Ok((tag.clone(), None)),
        Some(name) if to.format != Format::DockerArchive => {
            return Ok((name.clone(), Some(Reference::parse_name(name)?)));
        }
        Some(name) => Some(Reference::parse_name(name)?),
        None => own_name.filter(|_| to.format != Format::Oci),
    };
    Ok(match name {
        Some(Reference { version: Version::Tag(ref tag), .. }) => (tag.clone(), name),
        _ => ("latest".into(), None),
    })
}

impl Images {
    /// Gives the digest of the manifest.
    pub(crate) fn write_out(
        &self,
        image: &Image,
        own_name: Option<Reference>,
        to: &Layout,
    ) -> Result<Digest> {
        let (tag, name) = labels(to, own_name)?;
        let layers = image.load_layers(&self.store)?;
        let descriptor = |layer: &Layer| Descriptor::new(oci::LAYER, layer.diff_id, layer.size);
        let manifest = Manifest::encode(&image.json, layers.iter().map(descriptor).collect())?;
        let mut entry = Descriptor::of(oci::MANIFEST, &manifest);
        entry.annotations.insert(oci::TAG.into(), tag);
        entry.annotations.extend(name.as_ref().map(|name| (oci::NAME.into(), name.full())));

        let mut files: Vec<_> =
            layers.iter().map(|layer| (blob_path(layer.diff_id), Content::Layer(layer))).collect();
        files
            .extend([&image.json, &manifest].map(|json| (blob_path(Digest::of(json)), Content::Bytes(json))));
        files.push(("oci-layout".into(), Content::Bytes(OCI_LAYOUT)));
        let mut seen = HashSet::new();
        files.retain(|file| seen.insert(file.0.clone()));

        if to.format == Format::Oci {
            self.write_directory(&to.path, &files, &entry)?;
        } else {
            let index =
                oci::encode(&json!({ "schemaVersion": 2, "mediaType": oci::INDEX, "manifests": [&entry] }))?;
            let docker = oci::encode(&[DockerEntry {
                config: blob_path(Digest::of(&image.json)),
                repo_tags: name.iter().map(Reference::to_string).collect(),
                layers: layers.iter().map(|layer| blob_path(layer.diff_id)).collect(),
            }])?;
            let mut files = files;
            files.extend([
                ("index.json".into(), Content::Bytes(&index)),
                ("manifest.json".into(), Content::Bytes(&docker)),
            ]);
            self.write_archive(&to.path, &files)?;
        }
        Ok(entry.digest)
    }

    fn write_archive(&self, path: &Path, files: &[(String, Content)]) -> Result<()> {
        let pack = |out: &mut dyn Write| {
            let mut tar = Writer::new(out, u64::MAX);
            ["blobs", BLOBS].iter().try_for_each(|dir| tar.add(&Member::plain(dir, 0o755, Shape::Dir)))?;
            for (name, content) in files {
                let member = Member::plain(name, 0o644, Shape::file(content.size()));
                tar.add_with(&member, |_, out| Ok(self.write_content(content, out)?))?;
            }
            tar.finish()
        };
        if path.metadata().is_ok_and(|stat| !stat.is_file()) {
            // A pipe or a device is written to, and never replaced.
            return Ok(pack(&mut BufWriter::with_capacity(
                BUFFER_SIZE,
                fs_err::OpenOptions::new().write(true).open(path)?,
            ))?);
        }
        let mut file = Staged::new(path, shared())?;
        pack(&mut file)?;
        file.publish()
    }

    fn write_directory(&self, dir: &Path, files: &[(String, Content)], entry: &Descriptor) -> Result<()> {
        if !dir.exists() {
            let parent = dir.parent().unwrap_or(dir);
            let mut builder = tempfile::Builder::new();
            let new = builder.prefix(TEMPORARY).permissions(Permissions::from_mode(0o777)).tempdir_in(parent);
            let new = new.map_err(|error| unwritable(parent, &error))?;
            self.add_to_directory(new.path(), files, entry)?;
            match fs_err::rename(new.path(), dir) {
                // Somebody else was first.
                Err(error) if error.kind() == io::ErrorKind::DirectoryNotEmpty => {}
                other => return Ok(other?),
            }
        }
        self.add_to_directory(dir, files, entry)
    }

    /// The index comes last, so that readers see the old images or the new.
    fn add_to_directory(&self, dir: &Path, files: &[(String, Content)], entry: &Descriptor) -> Result<()> {
        let lock = fs_err::File::open(dir)?.into_parts().0;
        lock.lock()?;
        let index_path = dir.join("index.json");
        let mut index: serde_json::Map<String, Value> = if index_path.exists() {
            oci::decode("its index.json", &oci::read_document(fs_err::File::open(&index_path)?)?)?
        } else if dir.join("oci-layout").exists() || fs_err::read_dir(dir)?.next().is_none() {
            [("schemaVersion".into(), json!(2)), ("mediaType".into(), json!(oci::INDEX))]
                .into_iter()
                .collect()
        } else {
            return Err(Error::invalid("it is neither empty nor an OCI layout").hint("name a new directory"));
        };
        let mut entries = index.get("manifests").and_then(Value::as_array).cloned().unwrap_or_default();
        entries.retain(|other| other["annotations"][oci::TAG] != entry.annotations[oci::TAG]);
        entries.push(json!(entry));
        index.insert("manifests".into(), entries.into());
        let index = oci::encode(&index)?;

        let lacking = files.iter().filter(|(name, content)| {
            !dir.join(name).metadata().is_ok_and(|stat| stat.len() == content.size())
        });
        let mut staged = Vec::new();
        for (name, content) in lacking.chain([&("index.json".into(), Content::Bytes(&index))]) {
            let mut file = Staged::new(&dir.join("blob"), shared())?;
            self.write_content(content, &mut file)?;
            file.flush()?;
            staged.push(file.bound_for(dir.join(name)));
        }
        fs_err::create_dir_all(dir.join(BLOBS))?;
        staged.into_iter().try_for_each(Staged::publish)
    }

    fn write_content(&self, content: &Content, mut out: impl Write) -> Result<()> {
        match content {
            Content::Bytes(bytes) => Ok(out.write_all(bytes)?),
            Content::Layer(layer) => {
                let task = format!("layer {}", layer.diff_id.short());
                layer.write(&self.store, Metered::new(out, &self.report, task, Some(layer.size)))
            }
        }
    }
}

impl Content<'_> {
    fn size(&self) -> u64 {
        match self {
            Content::Bytes(bytes) => bytes.len() as u64,
            Content::Layer(layer) => layer.size,
        }
    }
}
