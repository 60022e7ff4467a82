//! Each test has a store, a Docker configuration and an environment of its own.

mod credentials;
mod disks;
mod faults;
mod layers;
mod names;
mod out;
mod registry;
mod servers;
mod sources;

use std::collections::{BTreeMap, HashMap};
use std::ffi::OsString;
use std::fs;
use std::io::{Read, Write};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::{Arc, Mutex};

use marcot_api::{Code, Error, Event, Pull, Result};
use marcot_store::{Batch, Editor, Entry, Kind, Meta, Special, Store, Time, TreeId};
use rand::{RngCore, SeedableRng};
use serde_json::{Value, json};
use tar::{EntryType, Header};

use crate::digest::Digest;
use crate::oci::{self, Descriptor, Platform};
use crate::{Image, Images};

/// `cap_net_raw` and `cap_dac_override`, with a newline among the bytes.
const CAPABILITY: &[u8] = b"\x01\0\0\x02\n\x20\0\0\0\0\0\0\0\0\0\0\0\0\0\0";
/// `user::rw-, user:0:r--, group::r--, mask::r--, other::r--`
const ACL: &[u8] = b"\x02\0\0\0\x01\0\x06\0\xff\xff\xff\xff\x02\0\x04\0\0\0\0\0\x04\0\x04\0\xff\xff\xff\xff\
                     \x10\0\x04\0\xff\xff\xff\xff\x20\0\x04\0\xff\xff\xff\xff";

struct World {
    dir: tempfile::TempDir,
    store: Store,
    images: Images,
    env: Arc<Mutex<HashMap<String, OsString>>>,
    events: Arc<Mutex<Vec<Event>>>,
}

impl World {
    fn new() -> World {
        let dir = tempfile::tempdir().unwrap();
        let home = dir.path().join("my home");
        let store = Store::open(&home.join("store")).unwrap();
        let (env, events) = (Arc::<Mutex<HashMap<_, _>>>::default(), Arc::<Mutex<Vec<_>>>::default());
        let (variables, seen) = (env.clone(), events.clone());
        let images = Images {
            env: Arc::new(move |name| variables.lock().unwrap().get(name).cloned()),
            ..Images::new(store.clone(), &home, Arc::new(move |event| seen.lock().unwrap().push(event)))
        };
        let world = World { dir, store, images, env, events };
        world.set("DOCKER_CONFIG", world.path("docker"));
        world
    }

    fn set(&self, name: &str, value: impl Into<OsString>) {
        self.env.lock().unwrap().insert(name.into(), value.into());
    }

    fn path(&self, name: &str) -> String {
        self.dir.path().join(name).display().to_string()
    }

    fn write(&self, name: &str, content: impl AsRef<[u8]>) -> String {
        let path = self.path(name);
        fs::create_dir_all(Path::new(&path).parent().unwrap()).unwrap();
        fs::write(&path, content).unwrap();
        path
    }

    fn try_ensure(&self, image: &str) -> Result<Image> {
        self.images.ensure(&self.store.begin()?, image, Pull::Missing)
    }

    fn ensure(&self, image: &str) -> Image {
        self.try_ensure(image).unwrap()
    }

    /// Imports an image of these uncompressed layers.
    fn stack(&self, layers: &[Vec<u8>]) -> Result<Image> {
        let mut blobs = Blobs::default();
        let top = blobs.image(layers, <[u8]>::to_vec, json!({}));
        self.try_ensure(&blobs.layout(self, &top.digest.short(), &[top]))
    }

    fn rootfs(&self, tar: &[u8]) -> Result<Image> {
        self.try_ensure(&format!("rootfs:{}", self.write(&Digest::of(tar).short(), tar)))
    }

    /// The tasks that were begun since the last call. Nothing is read or fetched without one.
    fn tasks(&self) -> Vec<String> {
        let events = std::mem::take(&mut *self.events.lock().unwrap());
        let finished = events.into_iter().filter_map(|event| match event {
            Event::Progress(progress) if progress.finished => Some(progress.task),
            _ => None,
        });
        finished.collect()
    }

    fn names(&self) -> Vec<Vec<String>> {
        self.images.list().unwrap().images.into_iter().map(|image| image.names).collect()
    }

    fn entry(&self, tree: TreeId, path: impl AsRef<[u8]>) -> Entry {
        self.store.lookup(tree, path.as_ref()).unwrap().unwrap()
    }

    /// `dir/`, `file=content` or `link->target` for each path.
    fn outline(&self, tree: TreeId) -> Vec<String> {
        let mut lines = Vec::new();
        let visit = |path: &[u8], entry: &Entry| {
            let rest = match &entry.kind {
                Kind::Dir(_) => "/".into(),
                Kind::File(blob) => format!("={}", self.store.read_blob(*blob)?.escape_ascii()),
                Kind::Special(Special::Symlink(target)) => format!("->{}", target.escape_ascii()),
                Kind::Special(special) => format!(" {special:?}"),
            };
            lines.push(format!("{}{rest}", path.escape_ascii()));
            Ok(())
        };
        self.store.walk(tree, b"", visit).unwrap();
        lines.split_off(1)
    }

    /// All that there is to know about each path, but where its holes are.
    fn facts(&self, tree: TreeId) -> BTreeMap<String, Facts> {
        let (mut facts, mut first_names) = (BTreeMap::new(), HashMap::new());
        let visit = |path: &[u8], entry: &Entry| {
            let path = path.escape_ascii().to_string();
            let content = match &entry.kind {
                Kind::Dir(_) => "directory".into(),
                Kind::File(blob) => Digest::of(&self.store.read_blob(*blob)?).short(),
                Kind::Special(special) => format!("{special:?}"),
            };
            let first_name = entry
                .link
                .map_or(&path, |_| first_names.entry(entry.clone()).or_insert(path.clone()))
                .clone();
            facts.insert(path, Facts { content, first_name, meta: entry.meta.clone() });
            Ok(())
        };
        self.store.walk(tree, b"", visit).unwrap();
        facts.remove("");
        facts
    }

    /// Runs a shell script in the test's directory.
    fn sh(&self, script: &str) -> Vec<u8> {
        let mut command = Command::new("sh");
        command.args(["-ec", script]).current_dir(&self.dir).env("DOCKER_CONFIG", self.path("docker"));
        let output = command.env("REGISTRY_AUTH_FILE", self.path("docker/config.json")).output().unwrap();
        assert!(output.status.success(), "{script}: {}", String::from_utf8_lossy(&output.stderr));
        output.stdout
    }
}

#[derive(Debug, PartialEq)]
struct Facts {
    content: String,
    first_name: String,
    meta: Meta,
}

#[track_caller]
fn assert_same(one: &BTreeMap<String, Facts>, other: &BTreeMap<String, Facts>) {
    for path in one.keys().chain(other.keys()) {
        assert_eq!(one.get(path), other.get(path), "{path}");
    }
}

#[track_caller]
fn assert_fails<T>(result: Result<T>, code: Code, words: &str) -> Error {
    let Err(error) = result else { panic!("no error with {words:?}") };
    assert!(error.code == code && error.message.contains(words), "{error:?}");
    error
}

fn is_root() -> bool {
    rustix::process::geteuid().is_root()
}

fn debian_tar() -> PathBuf {
    let default = || Path::new(env!("CARGO_MANIFEST_DIR")).join("../../target/fixtures");
    std::env::var_os("MARCOT_FIXTURES").map_or_else(default, PathBuf::from).join("debian.tar")
}

fn noise(seed: u64, length: usize) -> Vec<u8> {
    let mut bytes = vec![0; length];
    rand::rngs::SmallRng::seed_from_u64(seed).fill_bytes(&mut bytes);
    bytes
}

fn gzip(bytes: &[u8]) -> Vec<u8> {
    let mut encoder = flate2::write::GzEncoder::new(Vec::new(), flate2::Compression::fast());
    encoder.write_all(bytes).unwrap();
    encoder.finish().unwrap()
}

fn zstd(bytes: &[u8]) -> Vec<u8> {
    zstd::encode_all(bytes, 1).unwrap()
}

fn xz(bytes: &[u8]) -> Vec<u8> {
    let mut packed = Vec::new();
    liblzma::read::XzEncoder::new(bytes, 0).read_to_end(&mut packed).unwrap();
    packed
}

/// A tar that is not written by the code under test, and whose names nobody checks.
struct Tar(tar::Builder<Vec<u8>>);

impl Tar {
    /// From lines like those of [`World::outline`], and `link=>target` for a hard link.
    fn of(lines: &[&str]) -> Vec<u8> {
        lines.iter().fold(Tar::new(), |tar, line| tar.line(line)).finish()
    }

    fn new() -> Tar {
        Tar(tar::Builder::new(Vec::new()))
    }

    fn line(self, line: &str) -> Tar {
        let link = |arrow, kind| line.split_once(arrow).map(|(path, target)| (path, target, kind));
        match (link("=>", EntryType::Link).or(link("->", EntryType::Symlink)), line.split_once('=')) {
            (Some((path, target, kind)), _) => {
                self.add(path, kind, b"", |header| header.set_link_name_literal(target).unwrap())
            }
            (_, Some((path, content))) => self.add(path, EntryType::Regular, content.as_bytes(), |_| ()),
            _ => self.add(line, EntryType::Directory, b"", |header| header.set_mode(0o755)),
        }
    }

    fn pax(mut self, records: &[(&str, &[u8])]) -> Tar {
        self.0.append_pax_extensions(records.iter().copied()).unwrap();
        self
    }

    fn add(
        mut self,
        path: impl AsRef<[u8]>,
        kind: EntryType,
        content: &[u8],
        edit: impl FnOnce(&mut Header),
    ) -> Tar {
        let path = path.as_ref();
        if path.len() > 100 {
            self = self.add("././@LongLink", EntryType::GNULongName, path, (|_| ()) as fn(&mut Header));
        }
        let mut header = Header::new_gnu();
        header.as_old_mut().name.iter_mut().zip(path).for_each(|(slot, byte)| *slot = *byte);
        header.set_entry_type(kind);
        header.set_mode(0o644);
        header.set_size(content.len() as u64);
        edit(&mut header);
        header.set_cksum();
        self.0.append(&header, content).unwrap();
        self
    }

    fn finish(self) -> Vec<u8> {
        self.0.into_inner().unwrap()
    }
}

/// The blobs of some images, which can be written as a layout or served as a registry.
#[derive(Clone, Default)]
struct Blobs(BTreeMap<Digest, Vec<u8>>);

impl Blobs {
    fn add(&mut self, media_type: &str, content: Vec<u8>) -> Descriptor {
        let descriptor = Descriptor::of(media_type, &content);
        self.0.insert(descriptor.digest, content);
        descriptor
    }

    /// `fields` go into its configuration.
    fn image(&mut self, layers: &[Vec<u8>], compress: fn(&[u8]) -> Vec<u8>, fields: Value) -> Descriptor {
        let diff_ids: Vec<_> = layers.iter().map(|layer| Digest::of(layer)).collect();
        let rootfs = json!({ "type": "layers", "diff_ids": diff_ids });
        let mut config = json!({ "os": "linux", "architecture": Platform::host(), "rootfs": rootfs });
        config.as_object_mut().unwrap().extend(fields.as_object().unwrap().clone());
        let config = self.add(oci::CONFIG, oci::encode(&config).unwrap());
        let layer = |blob: Vec<u8>| match blob[..] {
            [0x1f, ..] => self.add(oci::GZIP_LAYER, blob),
            [0x28, ..] => self.add(oci::ZSTD_LAYER, blob),
            _ => self.add(oci::LAYER, blob),
        };
        let layers: Vec<_> = layers.iter().map(|layer| compress(layer)).map(layer).collect();
        let manifest =
            json!({ "schemaVersion": 2, "mediaType": oci::MANIFEST, "config": config, "layers": layers });
        self.add(oci::MANIFEST, oci::encode(&manifest).unwrap())
    }

    fn index(&mut self, entries: &[Descriptor]) -> Descriptor {
        let index = json!({ "schemaVersion": 2, "mediaType": oci::INDEX, "manifests": entries });
        self.add(oci::INDEX, oci::encode(&index).unwrap())
    }

    /// Gives the IMAGE form for it.
    fn layout(&self, world: &World, name: &str, entries: &[Descriptor]) -> String {
        for (digest, content) in &self.0 {
            world.write(&format!("{name}/blobs/sha256/{}", digest.hex()), content);
        }
        world.write(&format!("{name}/oci-layout"), r#"{"imageLayoutVersion":"1.0.0"}"#);
        world.write(
            &format!("{name}/index.json"),
            json!({ "schemaVersion": 2, "manifests": entries }).to_string(),
        );
        format!("oci:{}", world.path(name))
    }
}

fn tagged(mut entry: Descriptor, tag: &str) -> Descriptor {
    entry.annotations.insert(oci::TAG.into(), tag.into());
    entry
}

fn meta(mode: u16) -> Meta {
    Meta { mode, mtime: Time { seconds: 1_700_000_000, nanos: 123_456_789 }, ..Meta::default() }
}

/// Adds `odd/` to a tree, with every kind of file and of metadata.
fn add_oddities(batch: &Batch, editor: &mut Editor) -> Result<()> {
    let file = |meta, content: &[u8]| batch.put_blob(content).map(|blob| Entry::file(meta, blob));
    let with = |name: &str, value: &[u8]| Meta {
        xattrs: [(name.as_bytes().to_vec().into(), value.to_vec().into())].into(),
        ..meta(0o644)
    };
    let link = |target: String| Entry::special(meta(0o777), Special::Symlink(target.into_bytes().into()));
    editor.dir(b"odd", Meta { mode: 0o2775, ..with("user.on a directory", b"1") })?;
    editor.dir(b"odd/empty", meta(0o1777))?;
    editor.set(b"odd/setuid", file(meta(0o4755), b"s")?)?;
    editor.set(b"odd/owned", file(Meta { uid: 70_000, gid: 3_000_000, ..meta(0o640) }, b"o")?)?;
    editor.set(b"odd/capable", file(with("security.capability", CAPABILITY), b"c")?)?;
    editor.set(b"odd/acl", file(with("system.posix_acl_access", ACL), b"a")?)?;
    editor.set(b"odd/back\\slash \xff\n", file(meta(0o644), b"")?)?;
    editor.set(b"odd/-before the dot", file(meta(0o644), &noise(1, 300_000))?)?;
    editor.set(&[&b"odd/"[..], &[b'n'; 255]].concat(), file(meta(0o644), &noise(2, 4096))?)?;
    editor.link(b"odd/twin", b"odd/setuid")?;
    editor.link(b"odd/triplet", b"odd/setuid")?;
    editor.set(b"odd/short", link("setuid".into()))?;
    editor.set(b"odd/long", link("x/".repeat(2047) + "x"))?;
    editor.set(b"odd/fifo", Entry::special(meta(0o600), Special::Fifo))?;
    editor.set(b"odd/char", Entry::special(meta(0o600), Special::Char { major: 300, minor: 70_000 }))?;
    editor.set(b"odd/block", Entry::special(meta(0o600), Special::Block { major: 259, minor: 999 }))
}

/// A file with data at these offsets, and otherwise holes.
fn sparse(batch: &Batch, size: u64, runs: &[(u64, usize)]) -> Result<Entry> {
    let (mut blob, mut at) = (batch.blob_writer(), 0);
    for &(start, length) in runs {
        blob.hole(start - at)?;
        blob.write_all(&noise(start, length))?;
        at = start + length as u64;
    }
    blob.hole(size - at)?;
    Ok(Entry::file(meta(0o644), blob.finish()?))
}
