//! A release source: a signed `release.json`, and the programs that it names.

use std::collections::BTreeMap;
use std::env::consts::ARCH;
use std::io::Read;
use std::path::Path;
use std::sync::Arc;

use marcot_api::{Code, Error, Reporter, Result, Upgrade};
use marcot_image::Digest;
use minisign_verify::{PublicKey, Signature};
use semver::Version;
use serde::Deserialize;

const MANIFEST: &str = "release.json";
const MAX_MANIFEST: u64 = 1 << 20;

#[derive(Clone)]
pub(super) struct Source {
    /// A URL or a directory.
    place: String,
    key: PublicKey,
}

#[derive(Deserialize)]
struct Manifest {
    version: String,
    /// By architecture.
    programs: BTreeMap<String, Program>,
}

#[derive(Deserialize)]
struct Program {
    file: String,
    size: u64,
    digest: Digest,
}

/// Its signature has been verified.
pub(super) struct Release {
    pub version: Version,
    program: Program,
    source: Source,
}

fn read_key(key: &str) -> Result<PublicKey> {
    let from_file = || {
        let text = std::fs::read_to_string(key).ok()?;
        text.lines().find_map(|line| PublicKey::from_base64(line.trim_matches([' ', '\u{feff}'])).ok())
    };
    PublicKey::from_base64(key.trim()).ok().or_else(from_file).ok_or_else(|| {
        Error::invalid(format!("{key:.100} is neither a minisign public key nor a file with one"))
            .hint("give the publisher's key, which starts with RW")
    })
}

impl Source {
    pub fn of(request: &Upgrade) -> Result<Option<Source>> {
        match (&request.source, &request.key) {
            (Some(place), Some(key)) => Ok(Some(Source { place: place.clone(), key: read_key(key)? })),
            (Some(_), None) => {
                Err(Error::invalid("a release needs a key to verify it")
                    .hint("give the publisher's with --key"))
            }
            (None, _) if request.check => {
                Err(Error::invalid("--check needs a source").hint("give a URL or a directory"))
            }
            (None, _) => Ok(None),
        }
    }

    /// Copies at most `limit` bytes of one of its files.
    fn copy(&self, name: &str, to: &Path, limit: u64, report: &Reporter) -> Result<()> {
        if ["http://", "https://"].iter().any(|scheme| self.place.starts_with(scheme)) {
            let url = format!("{}/{name}", self.place.trim_end_matches('/'));
            return marcot_kernel::download(&url, to, name, limit, report)
                .map_err(|error| error.context(name));
        }
        let mut file = fs_err::File::open(Path::new(&self.place).join(name))?.take(limit);
        Ok(std::io::copy(&mut file, &mut fs_err::File::create(to)?).map(drop)?)
    }

    fn read(&self, name: &str) -> Result<Vec<u8>> {
        let (file, quiet) = (tempfile::NamedTempFile::new()?, Arc::new(|_| {}) as Reporter);
        self.copy(name, file.path(), MAX_MANIFEST, &quiet).map_err(|error| {
            error.hint(format!("a source is a URL or a directory with a signed {MANIFEST}"))
        })?;
        Ok(fs_err::read(file.path())?)
    }

    pub fn release(self) -> Result<Release> {
        let (manifest, signature) = (self.read(MANIFEST)?, self.read(&format!("{MANIFEST}.minisig"))?);
        let signature = Signature::decode(&String::from_utf8_lossy(&signature));
        signature.and_then(|signature| self.key.verify(&manifest, &signature, false)).map_err(|error| {
            Error::new(Code::Corrupt, format!("{MANIFEST} has no valid signature of this key: {error}"))
                .hint("check the key and the source; nothing was changed")
        })?;
        let unreadable =
            |error: &dyn std::fmt::Display| Error::new(Code::Corrupt, format!("{MANIFEST}: {error}"));
        let text = manifest.strip_prefix("\u{feff}".as_bytes()).unwrap_or(&manifest);
        let Manifest { version, mut programs } =
            serde_json::from_slice(text).map_err(|it| unreadable(&it))?;
        let version = version.parse().map_err(|it| unreadable(&format_args!("its version: {it}")))?;
        let program = programs.remove(ARCH).ok_or_else(|| {
            Error::new(Code::NotFound, format!("the release {version} has no program for {ARCH}"))
        })?;
        Ok(Release { version, program, source: self })
    }
}

impl Release {
    pub fn fetch(&self, to: &Path, report: &Reporter) -> Result<()> {
        let Program { file, size, digest } = &self.program;
        self.source.copy(file, to, *size, report).map_err(|error| match error.code {
            Code::PermissionDenied => error.hint("run it as the owner of the program's directory"),
            _ => error,
        })?;
        digest.check(Digest::of(&fs_err::read(to)?)).map_err(|error| {
            error
                .context(format_args!("{file} is not the program that was signed"))
                .hint("nothing was changed")
        })?;
        Ok(fs_err::File::open(to)?.sync_all()?)
    }
}
