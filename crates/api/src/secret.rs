//! Secrets: where a value comes from, and where it may go.

use std::collections::BTreeMap;
use std::fmt;
use std::path::{Path, PathBuf};
use std::str::FromStr;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::{Error, Options, Result};

/// The value of a secret. Requests may carry one; no reply, record or log does.
#[derive(Clone, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(transparent)]
#[schemars(extend("writeOnly" = true))]
pub struct SecretValue(String);

/// Values by the name of their secret.
pub type SecretValues = BTreeMap<String, SecretValue>;

impl SecretValue {
    pub fn expose(&self) -> &str {
        &self.0
    }
}

impl<T: Into<String>> From<T> for SecretValue {
    fn from(value: T) -> SecretValue {
        SecretValue(value.into())
    }
}

impl fmt::Debug for SecretValue {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("<secret>")
    }
}

/// Where a secret's value comes from. All but [`SecretSource::Given`] use the authority of the host.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum SecretSource {
    /// `given`: the request's own `secret_values`.
    Given,
    /// `env:NAME`
    Env(String),
    /// `file:PATH`
    File(PathBuf),
    /// `dotenv:PATH#KEY`
    Dotenv { path: PathBuf, key: String },
    /// `vault:PATH#KEY`
    Vault { path: String, key: String },
    /// `helper:PROGRAM`
    Helper(PathBuf),
    /// `bedrock:REGION[#PROFILE]`: a bearer token for Amazon Bedrock, made from the host's AWS credentials.
    Bedrock { region: String, profile: Option<String> },
}

impl SecretSource {
    /// Makes a relative path start at `dir`. A helper without a `/` in its name is left to `PATH`.
    pub fn anchor(&mut self, dir: &Path) {
        match self {
            SecretSource::Helper(program) if !program.to_string_lossy().contains('/') => {}
            SecretSource::File(path) | SecretSource::Dotenv { path, .. } | SecretSource::Helper(path) => {
                *path = dir.join(&*path).components().collect();
            }
            _ => {}
        }
    }
}

/// No error here repeats its input, which by mistake may be the value itself.
impl FromStr for SecretSource {
    type Err = Error;

    fn from_str(text: &str) -> Result<SecretSource> {
        let (kind, rest) = text.split_once(':').unwrap_or((text, ""));
        let keyed = rest.rsplit_once('#').filter(|(path, key)| !path.is_empty() && !key.is_empty());
        match (kind, keyed) {
            _ if text == "given" => Ok(SecretSource::Given),
            ("env", _) if is_variable(rest) => Ok(SecretSource::Env(rest.into())),
            ("file", _) if !rest.is_empty() => Ok(SecretSource::File(rest.into())),
            ("dotenv", Some((path, key))) => Ok(SecretSource::Dotenv { path: path.into(), key: key.into() }),
            ("vault", Some((path, key))) => Ok(SecretSource::Vault { path: path.into(), key: key.into() }),
            ("helper", _) if !rest.is_empty() => Ok(SecretSource::Helper(rest.into())),
            ("bedrock", Some((region, profile))) if is_region(region) => {
                Ok(SecretSource::Bedrock { region: region.into(), profile: Some(profile.into()) })
            }
            ("bedrock", _) if is_region(rest) => {
                Ok(SecretSource::Bedrock { region: rest.into(), profile: None })
            }
            _ => Err(Error::invalid("its source is not valid").hint(
                "a source says where the value is, and is not the value: env:NAME, file:PATH, \
                 dotenv:PATH#KEY, vault:PATH#KEY, helper:PROGRAM, bedrock:REGION[#PROFILE] or given",
            )),
        }
    }
}

impl fmt::Display for SecretSource {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            SecretSource::Given => write!(f, "given"),
            SecretSource::Env(name) => write!(f, "env:{name}"),
            SecretSource::File(path) => write!(f, "file:{}", path.display()),
            SecretSource::Dotenv { path, key } => write!(f, "dotenv:{}#{key}", path.display()),
            SecretSource::Vault { path, key } => write!(f, "vault:{path}#{key}"),
            SecretSource::Helper(program) => write!(f, "helper:{}", program.display()),
            SecretSource::Bedrock { region, profile: None } => write!(f, "bedrock:{region}"),
            SecretSource::Bedrock { region, profile: Some(profile) } => {
                write!(f, "bedrock:{region}#{profile}")
            }
        }
    }
}

/// A place that a secret may go to: `(DOMAIN | *.DOMAIN)[:PORT]`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct SecretHost {
    name: String,
    port: Option<u16>,
}

impl SecretHost {
    pub fn matches(&self, host: &str, port: u16) -> bool {
        let host = host.trim_end_matches('.').to_ascii_lowercase();
        let named = match self.name.strip_prefix('*') {
            Some(suffix) => host.len() > suffix.len() && host.ends_with(suffix),
            None => host == self.name,
        };
        named && self.port.is_none_or(|only| only == port)
    }
}

impl FromStr for SecretHost {
    type Err = Error;

    fn from_str(text: &str) -> Result<SecretHost> {
        let wrong = || {
            Error::invalid("one of its hosts is not valid")
                .hint("a host is DOMAIN or *.DOMAIN, and optionally :PORT; it is not a URL or an address")
        };
        let (name, port) = match text.rsplit_once(':') {
            Some((name, port)) => (name, Some(port.parse().ok().filter(|it| *it > 0).ok_or_else(wrong)?)),
            None => (text, None),
        };
        let name = name.strip_suffix('.').unwrap_or(name).to_ascii_lowercase();
        let is_label = |label: &str| is_word(label, b"-_") && label.len() < 64;
        let valid = name.strip_prefix("*.").unwrap_or(&name).split('.').all(is_label);
        let is_address = name.parse::<std::net::Ipv4Addr>().is_ok();
        (valid && !is_address).then_some(SecretHost { name, port }).ok_or_else(wrong)
    }
}

impl fmt::Display for SecretHost {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.name)?;
        self.port.map_or(Ok(()), |port| write!(f, ":{port}"))
    }
}

/// An entry of `Options::secrets` or `Options::secret_files`, taken apart.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Secret {
    pub name: String,
    pub source: SecretSource,
    /// None for a secret file.
    pub hosts: Vec<SecretHost>,
}

fn is_word(text: &str, others: &[u8]) -> bool {
    !text.is_empty() && text.bytes().all(|byte| byte.is_ascii_alphanumeric() || others.contains(&byte))
}

fn is_region(name: &str) -> bool {
    is_word(name, b"-") && name.contains('-') && !name.contains(|c: char| c.is_ascii_uppercase())
}

fn is_variable(name: &str) -> bool {
    is_word(name, b"_") && !name.starts_with(|c: char| c.is_ascii_digit())
}

impl Secret {
    /// Reads `VAR=SOURCE@HOST[,HOST]`.
    pub fn variable(text: &str) -> Result<Secret> {
        let (name, rest) = text.split_once('=').filter(|(name, _)| is_variable(name)).ok_or_else(|| {
            Error::invalid("--secret is VAR=SOURCE@HOST[,HOST], where VAR is the name of a variable")
                .hint("for example: --secret TOKEN=env:TOKEN@api.example.com")
        })?;
        let parts = || {
            let (source, hosts) = rest.rsplit_once('@').ok_or_else(|| {
                Error::invalid("it names no host").hint("say where the value may go: VAR=SOURCE@HOST[,HOST]")
            })?;
            Ok((source.parse()?, hosts.split(',').map(str::parse).collect::<Result<_>>()?))
        };
        let (source, hosts) = parts().map_err(|error: Error| error.context(format!("--secret {name}")))?;
        Ok(Secret { name: name.into(), source, hosts })
    }

    /// Reads `NAME=SOURCE`.
    pub fn file(text: &str) -> Result<Secret> {
        let is_name = |name: &str| is_word(name, b"-_.") && !name.starts_with('.') && name.len() <= 200;
        let (name, source) = text.split_once('=').filter(|(name, _)| is_name(name)).ok_or_else(|| {
            Error::invalid("--secret-file is NAME=SOURCE")
                .hint("NAME has letters, digits, `-`, `_` and `.`, and does not start with `.`")
        })?;
        let source = source.parse().map_err(|error: Error| error.context(format!("--secret-file {name}")))?;
        Ok(Secret { name: name.into(), source, hosts: Vec::new() })
    }

    pub fn is_file(&self) -> bool {
        self.hosts.is_empty()
    }
}

impl fmt::Display for Secret {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}={}", self.name, self.source)?;
        let separators = std::iter::once('@').chain(std::iter::repeat(','));
        separators.zip(&self.hosts).try_for_each(|(separator, host)| write!(f, "{separator}{host}"))
    }
}

impl Options {
    /// `secrets`, and then `secret_files`.
    pub fn all_secrets(&self) -> Result<Vec<Secret>> {
        let variables = self.secrets.iter().map(|text| Secret::variable(text));
        variables.chain(self.secret_files.iter().map(|text| Secret::file(text))).collect()
    }

    /// Makes the relative paths in the sources of secrets start at `dir`.
    pub fn anchor_secrets(&mut self, dir: &Path) -> Result<()> {
        let secrets = self.all_secrets()?;
        for (text, mut secret) in self.secrets.iter_mut().chain(&mut self.secret_files).zip(secrets) {
            secret.source.anchor(dir);
            *text = secret.to_string();
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn references_print_as_they_were_written() {
        for text in [
            "A=given@a.test",
            "A=env:B@*.a.test,b.test:8443",
            "A=file:/x/me@work=1@a.test",
            "A=dotenv:/a#b/.env#K@a.test",
            "A=vault:secret/app#key@a.test",
            "A=helper:print-key@a.test",
            "A=bedrock:us-east-1@a.test",
            "A=bedrock:eu-west-1#work@a.test",
        ] {
            assert_eq!(Secret::variable(text).unwrap().to_string(), text);
        }
        assert_eq!(Secret::file("id.pem=file:/me@work").unwrap().to_string(), "id.pem=file:/me@work");
    }

    #[test]
    fn a_mistake_is_refused_without_being_repeated() {
        for text in [
            "hunter2",
            "A=hunter2",
            "A=hunter2@a.test",
            "A=env:@a.test",
            "A=env:B@",
            "A=env:B@*",
            "A=env:B@192.0.2.1",
            "A=env:B@a.test,",
            "A=env:B@https://a.test",
            "A=env:B@a.test:0",
            "A=dotenv:.env@a.test",
            "A=bedrock:hunter2@a.test",
            "1=env:B@a.test",
        ] {
            assert!(!format!("{:?}", Secret::variable(text).unwrap_err()).contains("hunter2"), "{text}");
        }
        assert!(["../a=env:B", ".a=env:B", "a", "a=b"].iter().all(|text| Secret::file(text).is_err()));
        assert_eq!(format!("{:?}", SecretValue::from("hunter2")), "<secret>");
    }

    #[test]
    fn a_host_matches_whole_labels_and_its_port() {
        let matches = |rule: &str, host, port| rule.parse::<SecretHost>().unwrap().matches(host, port);
        assert!(matches("A.test", "a.TEST.", 1) && matches("*.a.test", "x.y.a.test", 1));
        assert!(matches("a.test:2", "a.test", 2) && !matches("a.test:2", "a.test", 1));
        assert!(!matches("a.test", "x.a.test", 1) && !matches("*.a.test", "a.test", 1));
        assert!(!matches("*.a.test", "xa.test", 1) && !matches("a.test", "a.test.b.test", 1));
    }

    #[test]
    fn only_paths_are_anchored() {
        let files = ["a=file:./k", "b=dotenv:/e#K", "c=helper:get", "d=helper:./get", "e=vault:s/p#K"];
        let mut options = Options { secret_files: files.map(Into::into).into(), ..Options::default() };
        options.anchor_secrets(Path::new("/w")).unwrap();
        let anchored = ["a=file:/w/k", "b=dotenv:/e#K", "c=helper:get", "d=helper:/w/get", "e=vault:s/p#K"];
        assert_eq!(options.secret_files, anchored);
    }
}
