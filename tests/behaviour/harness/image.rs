//! Makes OCI images of one layer.

use std::fs;
use std::io::{self, Read};
use std::path::{Path, PathBuf};

use serde_json::{Value, json};
use sha2::{Digest, Sha256};
use tar::{EntryType, Header};

use super::shared;

pub fn sha256(mut input: impl Read) -> String {
    let mut digest = Sha256::new();
    io::copy(&mut input, &mut digest).unwrap();
    format!("{:x}", digest.finalize())
}

pub struct Image {
    tar: tar::Builder<Vec<u8>>,
    /// In place of `tar`.
    layer: Option<PathBuf>,
    config: Value,
}

impl Image {
    /// It holds `/busybox`, which is static, and nothing else.
    pub fn one_binary() -> Image {
        let image = Image { tar: tar::Builder::new(Vec::new()), layer: None, config: json!({}) };
        image.file("busybox", 0o755, 0, &fs::read(&*shared::BUSYBOX).unwrap())
    }

    /// With `/bin/sh` and a few more programs.
    pub fn with_shell() -> Image {
        let link = |image: Image, name| image.symlink(&format!("bin/{name}"), "/busybox");
        ["sh", "cat", "echo", "id", "sleep", "stat"].into_iter().fold(Image::one_binary(), link)
    }

    pub(super) fn with_layer(tar: &Path) -> Image {
        Image { layer: Some(tar.into()), ..Image::one_binary() }
    }

    /// Docker's fields, such as `Entrypoint`.
    pub fn config(self, config: Value) -> Image {
        Image { config, ..self }
    }

    fn header(kind: EntryType, mode: u32, owner: u64, size: usize) -> Header {
        let mut header = Header::new_ustar();
        header.set_entry_type(kind);
        header.set_mode(mode);
        header.set_uid(owner);
        header.set_gid(owner);
        header.set_mtime(1_000_000_000);
        header.set_size(size as u64);
        header
    }

    pub fn file(mut self, path: &str, mode: u32, owner: u64, contents: &[u8]) -> Image {
        let mut header = Image::header(EntryType::Regular, mode, owner, contents.len());
        self.tar.append_data(&mut header, path, contents).unwrap();
        self
    }

    pub fn symlink(mut self, path: &str, target: &str) -> Image {
        self.tar.append_link(&mut Image::header(EntryType::Symlink, 0o777, 0, 0), path, target).unwrap();
        self
    }

    /// Gives the next entry an extended attribute.
    pub fn xattr(mut self, name: &str, value: &[u8]) -> Image {
        self.tar.append_pax_extensions([(format!("SCHILY.xattr.{name}").as_str(), value)]).unwrap();
        self
    }

    pub fn tar(self) -> Vec<u8> {
        self.tar.into_inner().unwrap()
    }

    /// Writes an OCI layout whose one tag is `latest`, and returns it as an IMAGE.
    pub fn write(self, dir: &Path) -> String {
        let blobs = dir.join("blobs/sha256");
        fs::create_dir_all(&blobs).unwrap();
        let describe = |kind: &str| {
            let new = blobs.join("new");
            let (hash, size) = (sha256(fs::File::open(&new).unwrap()), new.metadata().unwrap().len());
            fs::rename(new, blobs.join(&hash)).unwrap();
            json!({"mediaType": format!("application/vnd.oci.image.{kind}"), "digest": format!("sha256:{hash}"), "size": size})
        };
        let put = |kind: &str, bytes: &[u8]| {
            fs::write(blobs.join("new"), bytes).unwrap();
            describe(kind)
        };
        let layer = match &self.layer {
            Some(tar) => {
                fs::hard_link(tar, blobs.join("new"))
                    .or_else(|_| fs::copy(tar, blobs.join("new")).map(drop))
                    .unwrap();
                describe("layer.v1.tar")
            }
            None => put("layer.v1.tar", &self.tar.into_inner().unwrap()),
        };
        let architecture = std::env::consts::ARCH.replace("x86_64", "amd64").replace("aarch64", "arm64");
        let rootfs = json!({"type": "layers", "diff_ids": [layer["digest"]]});
        let config =
            json!({"architecture": architecture, "os": "linux", "config": self.config, "rootfs": rootfs});
        let manifest = json!({
            "schemaVersion": 2,
            "mediaType": "application/vnd.oci.image.manifest.v1+json",
            "config": put("config.v1+json", config.to_string().as_bytes()),
            "layers": [layer],
        });
        let mut manifest = put("manifest.v1+json", manifest.to_string().as_bytes());
        manifest["annotations"] = json!({"org.opencontainers.image.ref.name": "latest"});
        fs::write(dir.join("index.json"), json!({"schemaVersion": 2, "manifests": [manifest]}).to_string())
            .unwrap();
        fs::write(dir.join("oci-layout"), r#"{"imageLayoutVersion":"1.0.0"}"#).unwrap();
        format!("oci:{}", dir.display())
    }
}
