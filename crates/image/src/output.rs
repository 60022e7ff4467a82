//! Writes images to directories and archives. Nothing shows at the destination before it is whole.
//!
//! Layers go out uncompressed, as with `docker save`: their digests are then known beforehand.

use std::collections::HashSet;
use std::fs::Permissions;
use std::io::{self, BufWriter, Write};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use marcot_api::{Error, Result};
use marcot_store::Meta;
use serde_json::{Value, json};
use tempfile::{NamedTempFile, TempPath};

use crate::digest::Digest;
use crate::layer::Layer;
use crate::oci::{self, Descriptor, DockerEntry, Manifest};
use crate::progress::Metered;
use crate::reference::{Format, Layout, Reference, Version, is_tag};
use crate::tar::writer::Writer;
use crate::tar::{Member, Shape};
use crate::{Image, Images};

const OCI_LAYOUT: &[u8] = br#"{"imageLayoutVersion":"1.0.0"}"#;
const BLOBS: &str = "blobs/sha256";
const TEMPORARY: &str = ".marcot-";
const BUFFER_SIZE: usize = 1 << 18;

/// A file that takes its name only once it is whole and on the disk.
pub struct Staged {
    file: BufWriter<std::fs::File>,
    temporary: TempPath,
    path: PathBuf,
}

impl Staged {
    pub fn new(path: &Path, permissions: Permissions) -> Result<Staged> {
        // What a link leads to is replaced, and not the link.
        let path = path.canonicalize().unwrap_or_else(|_| path.into());
        let dir = path.parent().unwrap_or(&path);
        let file = tempfile::Builder::new().prefix(TEMPORARY).permissions(permissions).tempfile_in(dir);
        let (file, temporary) = NamedTempFile::into_parts(file.map_err(|error| unwritable(dir, &error))?);
        Ok(Staged { file: BufWriter::with_capacity(BUFFER_SIZE, file), temporary, path })
    }

    pub fn publish(mut self) -> Result<()> {
        self.file.flush()?;
        self.file.get_ref().sync_all()?;
        self.temporary
            .persist(&self.path)
            .map_err(|error| Error::from(error.error).context(self.path.display()))
    }
}

impl Write for Staged {
    fn write(&mut self, data: &[u8]) -> io::Result<usize> {
        self.file.write(data)
    }

    fn flush(&mut self) -> io::Result<()> {
        self.file.flush()
    }
}

/// Says it without the temporary's name, which would only confuse.
fn unwritable(dir: &Path, error: &io::Error) -> Error {
    let error =
        Error::from(io::Error::from(error.kind())).context(format_args!("cannot write in {}", dir.display()));
    if error.hint.is_some() {
        error
    } else {
        error.hint("choose a directory that exists and that you may write in")
    }
}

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

        let path_of = |digest: Digest| format!("{BLOBS}/{}", digest.hex());
        let mut files: Vec<_> =
            layers.iter().map(|layer| (path_of(layer.diff_id), Content::Layer(layer))).collect();
        files.extend([&image.json, &manifest].map(|json| (path_of(Digest::of(json)), Content::Bytes(json))));
        files.push(("oci-layout".into(), Content::Bytes(OCI_LAYOUT)));
        let mut seen = HashSet::new();
        files.retain(|file| seen.insert(file.0.clone()));

        if to.format == Format::Oci {
            self.write_directory(&to.path, &files, &entry)?;
        } else {
            let index =
                oci::encode(&json!({ "schemaVersion": 2, "mediaType": oci::INDEX, "manifests": [&entry] }))?;
            let docker = oci::encode(&[DockerEntry {
                config: path_of(Digest::of(&image.json)),
                repo_tags: name.iter().map(Reference::to_string).collect(),
                layers: layers.iter().map(|layer| path_of(layer.diff_id)).collect(),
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
            let member = |path: &str, mode, shape| Member {
                path: path.into(),
                meta: Meta { mode, ..Meta::default() },
                shape,
            };
            let mut tar = Writer::new(out, u64::MAX);
            ["blobs", BLOBS].iter().try_for_each(|dir| tar.add(&member(dir, 0o755, Shape::Dir)))?;
            for (name, content) in files {
                let member = member(name, 0o644, Shape::file(content.size()));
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
            staged.push(Staged { path: dir.join(name), ..file });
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
