//! The documents that describe images, in their OCI and Docker forms, as far as marcot uses them.

use std::collections::BTreeMap;
use std::io::Read;

use marcot_api::{Code, Error, Result};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Deserializer, Serialize};

use crate::digest::Digest;

pub const INDEX: &str = "application/vnd.oci.image.index.v1+json";
pub const MANIFEST: &str = "application/vnd.oci.image.manifest.v1+json";
pub const CONFIG: &str = "application/vnd.oci.image.config.v1+json";
pub const LAYER: &str = "application/vnd.oci.image.layer.v1.tar";
pub const GZIP_LAYER: &str = "application/vnd.oci.image.layer.v1.tar+gzip";
pub const ZSTD_LAYER: &str = "application/vnd.oci.image.layer.v1.tar+zstd";
pub const DOCKER_INDEX: &str = "application/vnd.docker.distribution.manifest.list.v2+json";
pub const DOCKER_MANIFEST: &str = "application/vnd.docker.distribution.manifest.v2+json";
pub const DOCKER_CONFIG: &str = "application/vnd.docker.container.image.v1+json";
pub const DOCKER_GZIP_LAYER: &str = "application/vnd.docker.image.rootfs.diff.tar.gzip";

/// The annotations that give an index's entry a tag, and a whole name.
pub const TAG: &str = "org.opencontainers.image.ref.name";
pub const NAME: &str = "io.containerd.image.name";

/// The directory of a layout that has its blobs.
pub const BLOBS: &str = "blobs/sha256";

/// A manifest, an index or a configuration. Registries refuse manifests over 4 MiB.
const MAX_DOCUMENT: u64 = 8 << 20;
/// How many manifests are read in search of this platform's.
const MAX_MANIFESTS: usize = 32;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Descriptor {
    #[serde(default)]
    pub media_type: String,
    pub digest: Digest,
    pub size: u64,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub platform: Option<Platform>,
    #[serde(default, deserialize_with = "or_default", skip_serializing_if = "BTreeMap::is_empty")]
    pub annotations: BTreeMap<String, String>,
}

impl Descriptor {
    pub fn new(media_type: &str, digest: Digest, size: u64) -> Descriptor {
        Descriptor {
            media_type: media_type.into(),
            digest,
            size,
            platform: None,
            annotations: BTreeMap::new(),
        }
    }

    pub fn of(media_type: &str, content: &[u8]) -> Descriptor {
        Descriptor::new(media_type, Digest::of(content), content.len() as u64)
    }

    /// False for attestations, signatures and other things that ride along in an index.
    pub fn may_be_image(&self) -> bool {
        ["", INDEX, MANIFEST, DOCKER_INDEX, DOCKER_MANIFEST].contains(&self.media_type.as_str())
            && !self.annotations.contains_key("vnd.docker.reference.type")
            && self.platform.as_ref().is_none_or(|platform| platform.os != "unknown")
    }
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Platform {
    pub os: String,
    pub architecture: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub variant: Option<String>,
}

impl Platform {
    /// This host's architecture, as Go calls it.
    pub fn host() -> &'static str {
        match std::env::consts::ARCH {
            "x86_64" => "amd64",
            "x86" => "386",
            "aarch64" => "arm64",
            "loongarch64" => "loong64",
            "powerpc64" if cfg!(target_endian = "little") => "ppc64le",
            "powerpc64" => "ppc64",
            other => other,
        }
    }

    pub fn runs_here(&self) -> bool {
        ["", "linux"].contains(&self.os.as_str())
            && ["", Platform::host(), std::env::consts::ARCH].contains(&self.architecture.as_str())
    }

    fn name(&self) -> String {
        let variant = self.variant.iter().map(|variant| format!("/{variant}")).collect::<String>();
        format!("{}/{}{variant}", self.os, self.architecture)
    }
}

/// A manifest or an index. Their fields tell them apart, which their media types often fail to do.
#[derive(Default, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Manifest {
    pub schema_version: u32,
    pub media_type: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub config: Option<Descriptor>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub layers: Option<Vec<Descriptor>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub manifests: Option<Vec<Descriptor>>,
}

impl Manifest {
    pub fn encode(config: &[u8], layers: Vec<Descriptor>) -> Result<Vec<u8>> {
        let (config, layers) = (Some(Descriptor::of(CONFIG, config)), Some(layers));
        encode(&Manifest { schema_version: 2, media_type: MANIFEST.into(), config, layers, manifests: None })
    }
}

/// An entry of a Docker archive's `manifest.json`. Its paths are the archive's.
#[derive(Serialize, Deserialize)]
#[serde(rename_all = "PascalCase")]
pub struct DockerEntry {
    pub config: String,
    #[serde(default, deserialize_with = "or_default")]
    pub repo_tags: Vec<String>,
    #[serde(default, deserialize_with = "or_default")]
    pub layers: Vec<String>,
}

/// Where manifests and configurations are fetched from. The caller checks their digests.
pub trait Documents {
    fn manifest(&self, digest: Digest) -> Result<Vec<u8>>;
    fn config(&self, digest: Digest) -> Result<Vec<u8>>;
}

/// The image for this platform.
pub struct Selected {
    pub config: Vec<u8>,
    pub layers: Vec<Descriptor>,
}

/// Finds this platform's image in or below a manifest.
pub fn select(from: &dyn Documents, top: Manifest) -> Result<Selected> {
    let (mut pending, mut others) = (Vec::new(), Vec::new());
    let mut manifest = top;
    for _ in 0..MAX_MANIFESTS {
        match manifest.config {
            _ if manifest.schema_version == 1 => {
                return Err(Error::new(
                    Code::Unsupported,
                    "it has a manifest of Docker's retired first format",
                )
                .hint("convert it with `skopeo copy --format oci`"));
            }
            Some(config)
                if ["", CONFIG, DOCKER_CONFIG, "application/octet-stream"].contains(&&*config.media_type) =>
            {
                let config = checked("its configuration", config.digest, from.config(config.digest))?;
                let platform: Platform = decode("its configuration", &config)?;
                if platform.runs_here() {
                    return Ok(Selected { config, layers: manifest.layers.unwrap_or_default() });
                }
                others.push(platform.name());
            }
            Some(config) => others.push(config.media_type),
            None => {
                let mut entries = manifest.manifests.unwrap_or_default();
                // The lowest variant asks least of the processor.
                entries.sort_by_key(|entry| {
                    (entry.platform.is_none(), entry.platform.clone().map(|it| it.variant))
                });
                for entry in entries.into_iter().rev().filter(Descriptor::may_be_image) {
                    match entry.platform {
                        Some(platform) if !platform.runs_here() => others.push(platform.name()),
                        _ => pending.push(entry.digest),
                    }
                }
            }
        }
        let Some(digest) = pending.pop() else { return Err(not_for_this_platform(others)) };
        manifest = decode("its manifest", &checked("its manifest", digest, from.manifest(digest))?)?;
    }
    Err(Error::new(
        Code::LimitExceeded,
        format!("none of its first {MAX_MANIFESTS} manifests is an image for this host"),
    ))
}

pub fn check_platform(platform: &Platform) -> Result<()> {
    if platform.runs_here() { Ok(()) } else { Err(not_for_this_platform(vec![platform.name()])) }
}

fn not_for_this_platform(mut others: Vec<String>) -> Error {
    others.sort();
    others.dedup();
    let here = format!("linux/{}", Platform::host());
    let only = if others.is_empty() { String::new() } else { format!(", only {}", others.join(", ")) };
    Error::new(Code::Unsupported, format!("it has no image for this platform ({here}){only}"))
        .hint(format!("use an image that was built for {here}"))
}

fn checked(what: &str, digest: Digest, content: Result<Vec<u8>>) -> Result<Vec<u8>> {
    let content = content.and_then(|content| digest.check(Digest::of(&content)).map(|()| content));
    content.map_err(|error| error.context(format_args!("{what} {}", digest.short())))
}

pub fn blob_path(digest: Digest) -> String {
    format!("{BLOBS}/{}", digest.hex())
}

pub fn read_document(from: impl Read) -> Result<Vec<u8>> {
    let mut content = Vec::new();
    if from.take(MAX_DOCUMENT + 1).read_to_end(&mut content)? as u64 > MAX_DOCUMENT {
        return Err(Error::new(
            Code::LimitExceeded,
            format!("a document is over {} MiB", MAX_DOCUMENT >> 20),
        ));
    }
    Ok(content)
}

pub fn decode<T: DeserializeOwned>(what: &str, json: &[u8]) -> Result<T> {
    serde_json::from_slice(json)
        .map_err(|error| Error::new(Code::Corrupt, format!("{what} is malformed: {error}")))
}

pub fn encode(value: &impl Serialize) -> Result<Vec<u8>> {
    serde_json::to_vec(value).map_err(Error::internal)
}

/// Go writes `null` for an empty list or map.
pub fn or_default<'de, D: Deserializer<'de>, T: Deserialize<'de> + Default>(from: D) -> Result<T, D::Error> {
    Ok(Option::deserialize(from)?.unwrap_or_default())
}
