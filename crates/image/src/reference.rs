//! The ways to name an image.

use std::fmt;
use std::net::IpAddr;
use std::path::{Component, Path, PathBuf};

use marcot_api::{Error, Result};

use crate::digest::Digest;

pub const DOCKER_HUB: &str = "docker.io";
const FORMS: &str = "an image is [REGISTRY/]NAME[:TAG][@DIGEST], oci:DIR[:TAG], oci-archive:FILE, \
                     docker-archive:FILE, rootfs:DIR_OR_TAR or builtin:busybox";
const MAX_NAME: usize = 255;
const MAX_TAG: usize = 128;

/// An image on this host, outside the store. Paths are absolute.
#[derive(Clone, Debug, PartialEq)]
pub enum Local {
    Busybox,
    Rootfs(PathBuf),
    Layout(Layout),
}

/// A directory or archive of images, and which of them is meant.
#[derive(Clone, Debug, PartialEq)]
pub struct Layout {
    pub format: Format,
    pub path: PathBuf,
    pub tag: Option<String>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Format {
    Oci,
    OciArchive,
    DockerArchive,
}

impl Format {
    fn prefix(self) -> &'static str {
        match self {
            Format::Oci => "oci",
            Format::OciArchive => "oci-archive",
            Format::DockerArchive => "docker-archive",
        }
    }
}

impl Local {
    /// Nothing, if the text has none of the prefixes.
    pub fn parse(text: &str) -> Result<Option<Local>> {
        let Some((prefix, rest)) = text.split_once(':') else { return Ok(None) };
        let formats = [Format::Oci, Format::OciArchive, Format::DockerArchive];
        Ok(Some(match (prefix, formats.into_iter().find(|format| format.prefix() == prefix)) {
            ("builtin", _) if rest == "busybox" => Local::Busybox,
            ("builtin", _) => {
                return Err(Error::invalid(format!("there is no built-in image {rest:?}"))
                    .hint("the only one is builtin:busybox"));
            }
            ("rootfs", _) => Local::Rootfs(absolute(rest)?),
            (_, Some(format)) => {
                let (path, tag) = split_tag(rest);
                Local::Layout(Layout { format, path: absolute(path)?, tag: tag.map(String::from) })
            }
            _ => return Ok(None),
        }))
    }
}

/// The name under which the store lists it.
impl fmt::Display for Local {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Local::Busybox => f.write_str("builtin:busybox"),
            Local::Rootfs(path) => write!(f, "rootfs:{}", path.display()),
            Local::Layout(layout) => layout.fmt(f),
        }
    }
}

impl fmt::Display for Layout {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}:{}", self.format.prefix(), self.path.display())?;
        self.tag.iter().try_for_each(|tag| write!(f, ":{tag}"))
    }
}

/// The tag starts at the first colon that is not in the name of something that exists.
fn split_tag(text: &str) -> (&str, Option<&str>) {
    let in_a_name = |colon: usize| {
        let ends = text.match_indices([':', '/']).map(|end| end.0).chain([text.len()]);
        ends.filter(|&end| end > colon).any(|end| Path::new(&text[..end]).exists())
    };
    match text.match_indices(':').find(|colon| !in_a_name(colon.0)) {
        Some((colon, _)) => (&text[..colon], Some(&text[colon + 1..]).filter(|tag| !tag.is_empty())),
        None => (text, None),
    }
}

/// The shell expands no `~` behind a prefix, so that is done here.
pub fn absolute(path: &str) -> Result<PathBuf> {
    if path.is_empty() {
        return Err(Error::invalid("the image's path is empty").hint(FORMS));
    }
    let path = match (path.strip_prefix("~/"), std::env::home_dir()) {
        (Some(rest), Some(home)) => home.join(rest),
        _ => std::path::absolute(path)?,
    };
    Ok(path.components().filter(|part| *part != Component::CurDir).collect())
}

/// An image in a registry, with Docker's defaults filled in.
#[derive(Clone, Debug, PartialEq)]
pub struct Reference {
    pub registry: String,
    pub repository: String,
    pub version: Version,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Version {
    Tag(String),
    Digest(Digest),
}

impl Reference {
    pub fn parse(text: &str) -> Result<Reference> {
        let bad =
            |why: &str| Error::invalid(format!("{text:?} is not an image reference: {why}")).hint(FORMS);
        let bare = text.strip_prefix("docker://").unwrap_or(text);
        if bare.contains("://") {
            return Err(bad("it is a URL; leave out the scheme"));
        }
        if bare.starts_with(['/', '.', '~']) {
            return Err(bad("a path needs a prefix that says what is there"));
        }
        let (name, digest) = bare.split_once('@').map_or((bare, None), |(name, digest)| (name, Some(digest)));
        let (name, tag) =
            name.rsplit_once(':').filter(|(_, tag)| !tag.contains('/')).unwrap_or((name, "latest"));
        if !is_tag(tag) {
            return Err(bad(
                "a tag is up to 128 letters, digits, `_`, `.` and `-`, and starts with neither of the last two",
            ));
        }
        let version = match digest {
            Some(digest) => Version::Digest(digest.parse().map_err(|error: Error| bad(&error.message))?),
            None => Version::Tag(tag.into()),
        };
        let is_host = |first: &str| {
            first == "localhost" || first.contains(['.', ':']) || first.contains(char::is_uppercase)
        };
        let (registry, repository) = match name.split_once('/') {
            Some((first, rest)) if is_host(first) => {
                (registry(first).map_err(|error| bad(&error.message))?, rest)
            }
            _ => (DOCKER_HUB.into(), name),
        };
        if name.len() > MAX_NAME || !repository.split('/').all(is_component) {
            return Err(bad(
                "a name is up to 255 lowercase letters and digits, with `/`, `.`, `_` or `-` between them",
            ));
        }
        if name.len() == 64 && name.bytes().all(|byte| byte.is_ascii_hexdigit()) {
            return Err(bad("64 hexadecimal digits are an id"));
        }
        let library = if registry == DOCKER_HUB && !repository.contains('/') { "library/" } else { "" };
        Ok(Reference { registry, repository: format!("{library}{repository}"), version })
    }

    /// A name that can be given to an image.
    pub fn parse_name(text: &str) -> Result<Reference> {
        match (Local::parse(text)?, Reference::parse(text)) {
            (None, Ok(reference @ Reference { version: Version::Tag(_), .. })) => Ok(reference),
            (None, Err(error)) => Err(error),
            _ => Err(Error::invalid(format!("an image cannot be named {text:?}"))
                .hint("a name is [REGISTRY/]NAME[:TAG]")),
        }
    }

    /// With nothing left out.
    pub fn full(&self) -> String {
        format!("{}/{}{}{}", self.registry, self.repository, self.version.mark(), self.version)
    }
}

/// The short form that Docker shows, and under which the store lists it.
impl fmt::Display for Reference {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let name = self.repository.strip_prefix("library/").filter(|name| !name.contains('/'));
        let short = format!("{}{}{}", name.unwrap_or(&self.repository), self.version.mark(), self.version);
        let means_this = self.registry == DOCKER_HUB
            && matches!(Local::parse(&short), Ok(None))
            && Reference::parse(&short).as_ref() == Ok(self);
        f.write_str(&if means_this { short } else { self.full() })
    }
}

impl Version {
    fn mark(&self) -> char {
        if matches!(self, Version::Tag(_)) { ':' } else { '@' }
    }
}

impl fmt::Display for Version {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Version::Tag(tag) => tag.fmt(f),
            Version::Digest(digest) => digest.fmt(f),
        }
    }
}

/// The `HOST[:PORT]` of a registry, from that or from a URL.
pub fn registry(text: &str) -> Result<String> {
    let bare = text.trim().split_once("://").map_or(text.trim(), |(_, rest)| rest);
    let authority = bare.split('/').next().unwrap_or_default().to_ascii_lowercase();
    let (host, port) = split_port(&authority);
    let is_label = |label: &str| {
        !label.is_empty() && label.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-_".contains(&byte))
    };
    if !(host.split('.').all(is_label) || (host.starts_with('[') && address(host).is_some()))
        || port.is_some_and(|port| port.parse::<u16>().is_err())
    {
        return Err(Error::invalid(format!("{text:?} is not a registry's HOST[:PORT]")));
    }
    Ok(match authority.as_str() {
        "index.docker.io" | "registry-1.docker.io" => DOCKER_HUB.into(),
        _ => authority,
    })
}

pub fn split_port(authority: &str) -> (&str, Option<&str>) {
    match authority.rsplit_once(':') {
        Some((host, port)) if !port.ends_with(']') => (host, Some(port)),
        _ => (authority, None),
    }
}

/// The address that a URL's host spells, if it is no name.
pub fn address(host: &str) -> Option<IpAddr> {
    host.strip_prefix('[').map_or(Some(host), |rest| rest.strip_suffix(']'))?.parse().ok()
}

pub fn is_tag(tag: &str) -> bool {
    (1..=MAX_TAG).contains(&tag.len())
        && !tag.starts_with(['.', '-'])
        && tag.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"_.-".contains(&byte))
}

fn is_component(text: &str) -> bool {
    let plain = |c: char| c.is_ascii_lowercase() || c.is_ascii_digit();
    let is_separator = |run: &str| matches!(run, "." | "_" | "__") || run.bytes().all(|byte| byte == b'-');
    text.starts_with(plain) && text.ends_with(plain) && text.split(plain).all(is_separator)
}
