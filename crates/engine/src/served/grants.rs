//! What an operator can let callers have of the host.

use std::fmt;
use std::path::PathBuf;
use std::str::FromStr;
use std::sync::Arc;

use marcot_api::{Code, Error, Result, SecretHost, SecretSource};

/// Something of the host that a restricted client may use. It reads and prints as for `marcot serve --grant`.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Grant {
    /// `all`: whatever the host's user may do.
    All,
    /// `namespace`: the backend that shares the host's kernel.
    Namespace,
    /// `host-network`: rules for the host and for private addresses, published ports, resolvers and proxies of the
    /// caller's choice, and registries at private addresses.
    HostNetwork,
    /// `registry-credentials`: the host's logins.
    RegistryCredentials,
    /// `admin`: kernels, models, machine state from bundles, and the end of a quarantine.
    Admin,
    /// `path:PATH`: this very path. Nothing below it is granted, since a guest could put a link there.
    Path(PathBuf),
    /// `path:PATH:ro`: the same, for reading only.
    ReadPath(PathBuf),
    /// `secret:SOURCE@HOST`, or without a host for any use, in which case callers can learn the value.
    Secret { source: String, host: Option<String> },
}

const WORDS: [(&str, Grant); 5] = [
    ("all", Grant::All),
    ("namespace", Grant::Namespace),
    ("host-network", Grant::HostNetwork),
    ("registry-credentials", Grant::RegistryCredentials),
    ("admin", Grant::Admin),
];

impl FromStr for Grant {
    type Err = Error;

    fn from_str(text: &str) -> Result<Grant> {
        Ok(match text.split_once(':').filter(|(_, rest)| !rest.is_empty()) {
            Some(("path", rest)) => match rest.strip_suffix(":ro") {
                Some(path) => Grant::ReadPath(std::path::absolute(path)?),
                None => Grant::Path(std::path::absolute(rest)?),
            },
            Some(("secret", rest)) => {
                let (source, host) =
                    rest.rsplit_once('@').map_or((rest, None), |(it, host)| (it, Some(host)));
                let (mut source, host) =
                    (source.parse::<SecretSource>()?, host.map(str::parse::<SecretHost>).transpose()?);
                source.anchor(&std::env::current_dir()?);
                Grant::Secret { source: source.to_string(), host: host.map(|host| host.to_string()) }
            }
            _ => WORDS.into_iter().find(|(word, _)| *word == text).map(|it| it.1).ok_or_else(|| {
                let words = WORDS.map(|it| it.0).join(", ");
                Error::invalid(format!("a grant is one of {words}, path:PATH[:ro] and secret:SOURCE[@HOST]"))
            })?,
        })
    }
}

impl fmt::Display for Grant {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Grant::Path(path) => write!(f, "path:{}", path.display()),
            Grant::ReadPath(path) => write!(f, "path:{}:ro", path.display()),
            Grant::Secret { source, host: None } => write!(f, "secret:{source}"),
            Grant::Secret { source, host: Some(host) } => write!(f, "secret:{source}@{host}"),
            word => f.write_str(WORDS.iter().find(|it| it.1 == *word).map_or("", |it| it.0)),
        }
    }
}

impl Grant {
    /// What a caller needs to make a sandbox from this IMAGE, if that is a file of the host.
    pub fn for_image(image: &str) -> Result<Option<Grant>> {
        Ok(marcot_image::HostImage::parse(image)?.map(|it| Grant::ReadPath(it.path().into())))
    }

    fn covers(&self, wanted: &Grant) -> bool {
        match (self, wanted) {
            (Grant::All, _) => true,
            (Grant::Path(ours), Grant::Path(path) | Grant::ReadPath(path))
            | (Grant::ReadPath(ours), Grant::ReadPath(path)) => {
                // A sandbox's record may have it with its links resolved. The caller's path is never looked up.
                ours == path || ours.canonicalize().is_ok_and(|ours| ours == *path)
            }
            (Grant::Secret { source: ours, host: None }, Grant::Secret { source, .. }) => ours == source,
            _ => self == wanted,
        }
    }
}

/// A grant, and what it is needed for.
pub(super) type Need = (Grant, String);

pub(crate) struct Grants {
    pub(super) granted: Vec<Grant>,
    /// Restricting a client again can only take away.
    pub(super) within: Option<Arc<Grants>>,
}

impl Grants {
    pub(super) fn has(&self, wanted: &Grant) -> bool {
        self.granted.iter().any(|it| it.covers(wanted))
            && self.within.as_ref().is_none_or(|it| it.has(wanted))
    }

    pub(super) fn cover(&self, needs: Vec<Need>) -> Result<()> {
        let Some((grant, what)) = needs.into_iter().find(|need| !self.has(&need.0)) else { return Ok(()) };
        let grant = marcot_api::shell_words(&[grant.to_string()]);
        Err(Error::new(Code::PermissionDenied, format!("this server does not grant {what}"))
            .hint(format!("its operator can allow that with `marcot serve --grant {grant}`")))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_grant_covers_what_it_names_and_no_more() {
        for (granted, wanted, covered) in [
            ("all", "secret:env:KEY", true),
            ("admin", "all", false),
            ("host-network", "namespace", false),
            ("path:/srv/data/", "path:/srv/data:ro", true),
            ("path:/srv/data:ro", "path:/srv/data", false),
            ("path:/srv/data", "path:/srv/data/link", false),
            ("path:/srv/data", "path:/srv/data/..", false),
            ("secret:env:KEY", "secret:env:KEY@a.example", true),
            ("secret:env:KEY@A.example", "secret:env:KEY@a.example", true),
            ("secret:env:KEY@a.example", "secret:env:KEY@b.example", false),
            ("secret:env:KEY@a.example", "secret:env:KEY", false),
            ("secret:env:KEY", "secret:env:OTHER", false),
        ] {
            let (granted, parsed) = (granted.parse::<Grant>().unwrap(), wanted.parse::<Grant>().unwrap());
            assert_eq!((granted.covers(&parsed), &*parsed.to_string()), (covered, wanted), "{granted}");
        }
    }

    #[test]
    fn restricting_again_gives_nothing_back() {
        let outer = Grants { granted: vec![Grant::Admin], within: None };
        let inner = Grants { granted: vec![Grant::All], within: Some(outer.into()) };
        assert!(inner.has(&Grant::Admin) && !inner.has(&Grant::Namespace));
    }
}
