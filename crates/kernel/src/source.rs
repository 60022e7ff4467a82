//! Turns each kind of source into the parts of a kernel.

use std::io;
use std::path::{Path, PathBuf};

use marcot_api::{Code, Error, KernelSource, Reporter, Result};
use sha2::{Digest, Sha256};

use crate::apt::Apt;
use crate::compression::read_all;
use crate::deb;
use crate::download::download;
use crate::elf::Image;
use crate::modules::{Available, Selection};

const BY_FILE: &str = "give a kernel with `marcot kernel install FILE_OR_URL`";

/// Where the host's kernels and package sources are.
#[derive(Clone)]
pub struct Host {
    pub root: PathBuf,
    /// In place of apt's own configuration.
    pub apt_config: Option<PathBuf>,
}

impl Default for Host {
    fn default() -> Host {
        Host { root: "/".into(), apt_config: None }
    }
}

/// All that is kept of a kernel.
pub struct Parts {
    pub release: String,
    pub source: String,
    pub elf: Vec<u8>,
    pub selection: Selection,
}

pub struct Fetcher<'a> {
    pub host: &'a Host,
    pub scratch: &'a Path,
    pub report: &'a Reporter,
}

impl Fetcher<'_> {
    pub fn fetch(&self, source: &KernelSource) -> Result<Parts> {
        match source {
            KernelSource::Auto => self.auto(),
            KernelSource::Package { name } => self.package(name.as_deref()),
            KernelSource::Host { release } => self.host(release.as_deref()),
            KernelSource::Build { package, path, set } => {
                self.build(package.as_deref(), path.as_deref(), set)
            }
            KernelSource::File { path, sha256, modules } => {
                let expected = sha256.as_deref().map(parse_sha256).transpose()?;
                let source = format!("file {}", std::path::absolute(path)?.display());
                self.file(path, expected, modules.as_deref(), source).map_err(|e| e.context(path.display()))
            }
            KernelSource::Url { url, sha256 } => {
                let (expected, shown) = (parse_sha256(sha256)?, without_secrets(url));
                let path = self.scratch.join("download");
                download(url, &path, "kernel", crate::compression::MAX_FILE, self.report)
                    .and_then(|()| self.file(&path, Some(expected), None, format!("url {shown}")))
                    .map_err(|error| error.context(shown))
            }
        }
    }

    fn auto(&self) -> Result<Parts> {
        let mut message = "found no guest kernel".to_owned();
        let attempts: [(&str, &dyn Fn() -> Result<Parts>); 2] = [
            ("the distribution's package", &|| self.package(None)),
            ("the host's kernel", &|| self.host(None)),
        ];
        for (what, attempt) in attempts {
            match attempt() {
                Err(error) if error.code != Code::NoSpace => {
                    message += &format!("\n  {what}: {error}");
                    message.extend(error.hint.map(|hint| format!(" ({hint})")));
                }
                outcome => return outcome,
            }
        }
        Err(Error::new(Code::MissingDependency, message)
            .hint(format!("mend one of these, or {BY_FILE}; `--backend namespace` needs no kernel")))
    }

    fn file(
        &self,
        path: &Path,
        sha256: Option<[u8; 32]>,
        modules: Option<&Path>,
        source: String,
    ) -> Result<Parts> {
        if let Some(expected) = sha256 {
            let mut digest = Sha256::new();
            io::copy(&mut fs_err::File::open(path)?, &mut digest)?;
            let actual = <[u8; 32]>::from(digest.finalize());
            if actual != expected {
                let message =
                    format!("its SHA-256 is {}, not {}", hex::encode(actual), hex::encode(expected));
                return Err(
                    Error::new(Code::Corrupt, message).hint("check the hash, and fetch the file again")
                );
            }
        }
        let mut available = Available::new(self.scratch)?;
        let image = Image::parse(&match deb::is_package(path)? {
            true => deb::unpack(path, &mut available)?.ok_or_else(no_image)?,
            false => read_all(fs_err::File::open(path)?)?,
        })?;
        match modules {
            Some(dir) if dir.join(&image.release).is_dir() => {
                available.add_directory(&dir.join(&image.release))?
            }
            Some(package) if package.is_file() => drop(deb::unpack(package, &mut available)?),
            Some(dir) => available.add_directory(dir)?,
            None => {}
        }
        Ok(Parts { selection: available.select(&image)?, release: image.release, elf: image.elf, source })
    }

    fn package(&self, name: Option<&str>) -> Result<Parts> {
        let mut apt = Apt::new(self)?;
        let packages = apt.download(name)?;
        let source = format!("package {}", packages[0].name);
        let mut available = Available::new(self.scratch)?;
        let mut image = None;
        for package in &packages {
            image =
                image.or(deb::unpack(&package.path, &mut available).map_err(|e| e.context(&package.name))?);
        }
        let image = image.ok_or_else(no_image).and_then(|file| Image::parse(&file));
        let image = image.map_err(|error| error.context(&source))?;
        let mut selection = available.select(&image);
        // Ubuntu keeps the rarer drivers in a large package that is best left alone.
        let extra = format!("linux-modules-extra-{}", image.release);
        if selection.as_ref().is_err_and(|error| error.code == Code::MissingDependency)
            && apt.knows(&extra)?
        {
            deb::unpack(&apt.download_alone(&extra)?.path, &mut available)?;
            selection = available.select(&image);
        }
        Ok(Parts { selection: selection?, release: image.release, elf: image.elf, source })
    }

    /// The named release, or else the newest that will do.
    fn host(&self, release: Option<&str>) -> Result<Parts> {
        let modules = self.host.root.join("lib/modules");
        let entries = std::fs::read_dir(&modules).into_iter().flatten().flatten();
        let mut releases: Vec<_> = entries.filter_map(|entry| entry.file_name().into_string().ok()).collect();
        releases.retain(|found| release.is_none_or(|wanted| wanted == found));
        releases.sort_by_key(|release| std::cmp::Reverse(version_key(release)));
        let mut first_error = None;
        for release in releases {
            let dir = modules.join(&release);
            let places = [self.host.root.join(format!("boot/vmlinuz-{release}")), dir.join("vmlinuz")];
            let Some(path) = places.iter().find(|path| path.exists()) else { continue };
            let error = match self.file(path, None, Some(&dir), format!("host {}", path.display())) {
                Ok(parts) => return Ok(parts),
                Err(error) if error.code == Code::PermissionDenied => error.hint(format!(
                    "copy it with `sudo cat {} > vmlinuz`, then `marcot kernel install vmlinuz --modules {}`",
                    path.display(),
                    dir.display()
                )),
                Err(error) => error.context(path.display()),
            };
            first_error.get_or_insert(error);
        }
        Err(first_error.unwrap_or_else(|| {
            let which = release.map(|release| format!(" {release}")).unwrap_or_default();
            Error::new(Code::NotFound, format!("/boot and /lib/modules hold no kernel{which}"))
                .hint(format!("install one on the host, or {BY_FILE}"))
        }))
    }
}

/// Orders versions by the numbers in them.
pub fn version_key(version: &str) -> Vec<u64> {
    version.split(|c: char| !c.is_ascii_digit()).filter_map(|digits| digits.parse().ok()).collect()
}

fn parse_sha256(text: &str) -> Result<[u8; 32]> {
    hex::FromHex::from_hex(text.trim_start_matches("sha256:")).map_err(|_| {
        Error::invalid(format!("`{text}` is not a SHA-256"))
            .hint("give the 64 digits that `sha256sum` prints")
    })
}

/// A URL's user, password and query may be secret, and a source is kept and shown.
fn without_secrets(url: &str) -> String {
    let url = url.split(['?', '#']).next().unwrap_or_default();
    let Some((scheme, rest)) = url.split_once("://") else { return url.into() };
    let authority = rest.split('/').next().unwrap_or_default();
    format!("{scheme}://{}", &rest[authority.rfind('@').map_or(0, |at| at + 1)..])
}

fn no_image() -> Error {
    Error::invalid("the package holds no kernel image").hint("give a package such as linux-image-RELEASE")
}
