//! Turns references into values.

use std::collections::BTreeMap;
use std::fmt;
use std::io::Read;
use std::path::Path;
use std::process::Stdio;
use std::time::Duration;

use marcot_api::{Code, Error, Result, Secret, SecretSource, SecretValues, Text};
use serde::{Deserialize, Serialize};
use tokio::io::{AsyncRead, AsyncReadExt};

use crate::vault::Vault;
use crate::{blocking, dotenv};

pub(crate) const MAX_FILE: u64 = 1 << 20;
/// No server takes a longer header.
const MAX_IN_HEADER: usize = 32 << 10;
/// Long enough for a person to unlock a password manager.
const HELPER_PATIENCE: Duration = Duration::from_secs(60);
/// Also that of a Bedrock token, which ends with the credentials that it was made from.
const HELPER_LIFETIME: Duration = Duration::from_secs(300);

pub(crate) type Env = BTreeMap<String, String>;

/// A secret with its value. It is serialised only to cross a supervisor's socket.
#[derive(Clone, Serialize, Deserialize)]
pub struct Resolved {
    #[serde(with = "reference")]
    pub secret: Secret,
    pub(crate) value: Text,
    /// After how long the source is asked again, if it can be.
    pub(crate) lifetime: Option<Duration>,
    /// What asking again needs of the environment in which it was first asked.
    pub(crate) env: Env,
}

mod reference {
    use super::{Deserialize, Secret, Serialize};

    pub fn serialize<S: serde::Serializer>(secret: &Secret, to: S) -> Result<S::Ok, S::Error> {
        (secret.is_file(), secret.to_string()).serialize(to)
    }

    pub fn deserialize<'de, D: serde::Deserializer<'de>>(from: D) -> Result<Secret, D::Error> {
        let (is_file, text) = <(bool, String)>::deserialize(from)?;
        if is_file { Secret::file(&text) } else { Secret::variable(&text) }.map_err(serde::de::Error::custom)
    }
}

impl fmt::Debug for Resolved {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.secret.fmt(f)
    }
}

impl Resolved {
    pub fn expose(&self) -> &[u8] {
        &self.value.0
    }

    /// Whether the value came from the caller, so that no other process can look it up.
    pub fn is_the_callers(&self) -> bool {
        matches!(self.secret.source, SecretSource::Given | SecretSource::Env(_))
    }

    /// Whether a variable of the caller's with this value would give the secret away.
    pub fn shows_in(&self, variable: &[u8]) -> bool {
        /// Anything shorter may be a part of `PATH` by chance.
        const TELLING: usize = 8;
        let value = self.expose();
        let is_within = || value.len() >= TELLING && memchr::memmem::find(variable, value).is_some();
        self.is_the_callers() && (variable.trim_ascii() == value.trim_ascii() || is_within())
    }
}

/// Finds the value of each secret, with this process's environment. Where the caller ought to supply one and
/// has not, that of the very same reference in `held` serves.
pub async fn resolve(secrets: Vec<Secret>, given: &SecretValues, held: &[Resolved]) -> Result<Vec<Resolved>> {
    let text = |(name, value): (std::ffi::OsString, std::ffi::OsString)| {
        Some((name.into_string().ok()?, value.into_string().ok()?))
    };
    resolve_in(&std::env::vars_os().filter_map(text).collect(), secrets, given, held).await
}

pub(crate) async fn resolve_in(
    env: &Env,
    secrets: Vec<Secret>,
    given: &SecretValues,
    held: &[Resolved],
) -> Result<Vec<Resolved>> {
    let is_given =
        |name: &String| secrets.iter().any(|it| it.name == *name && it.source == SecretSource::Given);
    if let Some(name) = given.keys().find(|name| !is_given(name)) {
        return Err(Error::invalid(format!(
            "a value was given for {name}, and no such secret has the source `given`"
        ))
        .hint(format!("add --secret {name}=given@HOST or --secret-file {name}=given")));
    }
    let (mut reader, mut resolved) = (Reader::default(), Vec::new());
    for secret in secrets {
        let supplied = match &secret.source {
            SecretSource::Given => given.get(&secret.name).map(|value| value.expose()),
            SecretSource::Env(name) => env.get(name).map(String::as_str),
            _ => None,
        };
        let kept = held.iter().find(|it| it.is_the_callers() && it.secret == secret);
        resolved.push(match (supplied, kept) {
            (Some(value), _) => finish(secret, value.into(), None, env)?,
            (None, Some(kept)) => kept.clone(),
            (None, None) => reader.read(secret, env).await?,
        });
    }
    let all = resolved.clone();
    for one in &mut resolved {
        one.env.retain(|_, value| !all.iter().any(|it| it.shows_in(value.as_bytes())));
    }
    Ok(resolved)
}

fn about(secret: &Secret, error: Error) -> Error {
    error.context(format_args!("cannot get the secret {} from {}", secret.name, secret.source))
}

/// Checks that a value fits its use.
fn finish(secret: Secret, mut value: Vec<u8>, lifetime: Option<Duration>, env: &Env) -> Result<Resolved> {
    if !secret.is_file() {
        value = value.trim_ascii().into();
    }
    let as_a_file = |problem| Error::invalid(problem).hint("--secret-file takes any value up to 1 MiB");
    let fault = match value.len() {
        0 => Error::invalid("it is empty").hint("put the value there first"),
        length if length as u64 > MAX_FILE => Error::new(Code::LimitExceeded, "it is larger than 1 MiB"),
        length if !secret.is_file() && length > MAX_IN_HEADER => as_a_file("it is too long for a header"),
        _ if !secret.is_file() && value.iter().any(u8::is_ascii_control) => {
            as_a_file("it has several lines or a control character, which no header can hold")
        }
        _ => {
            let needed = |name: &String| match secret.source {
                SecretSource::Helper(_) => true,
                SecretSource::Vault { .. } => name.starts_with("VAULT_") || name == "HOME",
                SecretSource::Bedrock { .. } => name.starts_with("AWS_"),
                _ => false,
            };
            let env =
                env.iter().filter(|(name, _)| needed(name)).map(|(k, v)| (k.clone(), v.clone())).collect();
            return Ok(Resolved { secret, value: Text(value), lifetime, env });
        }
    };
    Err(about(&secret, fault))
}

/// One round of reading sources.
#[derive(Default)]
pub(crate) struct Reader {
    vault: Vault,
}

impl Reader {
    pub async fn read(&mut self, secret: Secret, env: &Env) -> Result<Resolved> {
        let (value, lifetime) = self.fetch(&secret, env).await.map_err(|error| about(&secret, error))?;
        finish(secret, value, lifetime, env)
    }

    async fn fetch(&mut self, secret: &Secret, env: &Env) -> Result<(Vec<u8>, Option<Duration>)> {
        let name = &secret.name;
        match secret.source.clone() {
            SecretSource::Env(variable) => Err(Error::new(Code::NotFound, "the variable is not set, or is not text")
                .hint(format!("export {variable} wherever the sandbox is started"))),
            SecretSource::File(path) if secret.is_file() => blocking(move || read_file(&path)).await,
            SecretSource::File(path) => {
                let (bytes, lifetime) = blocking(move || read_file(&path)).await?;
                Ok((dotenv::decode(&bytes)?.trim_start_matches('\u{feff}').into(), lifetime))
            }
            SecretSource::Dotenv { path, key } => {
                let (bytes, lifetime) = blocking(move || read_file(&path)).await?;
                let last = dotenv::settings(&bytes)?.into_iter().rfind(|(name, _)| *name == key);
                let missing = || {
                    Error::new(Code::NotFound, format!("the file does not set {key}"))
                        .hint(format!("add a line {key}=VALUE"))
                };
                Ok((last.and_then(|(_, value)| value).ok_or_else(missing)?.into(), lifetime))
            }
            SecretSource::Vault { path, key } => self.vault.read(env, path, &key).await,
            SecretSource::Helper(program) => Ok((run(&program, name, env).await?, Some(HELPER_LIFETIME))),
            #[cfg(feature = "cloud")]
            SecretSource::Bedrock { region, profile } => {
                let token = marcot_cloud::bedrock_token(&region, profile.as_deref(), env).await?;
                Ok((token.into(), Some(HELPER_LIFETIME)))
            }
            #[cfg(not(feature = "cloud"))]
            SecretSource::Bedrock { .. } => Err(Error::new(Code::Unsupported, "this build of marcot has no SDK of AWS")
                .hint("build it with the feature `cloud`")),
            _ => Err(Error::invalid("no value was given, and marcot stores none")
                .hint(format!("export {name} and add `--give {name}` to the command, or to `marcot start`; in the API, `secret_values`"))),
        }
    }
}

/// A plain file is read again at each use. A pipe cannot be, and `/dev/stdin` means another thing to each process.
fn read_file(path: &Path) -> Result<(Vec<u8>, Option<Duration>)> {
    let (file, mut bytes) = (fs_err::File::open(path)?, Vec::new());
    let is_own = ["/proc", "/dev/fd", "/dev/stdin"].iter().any(|place| path.starts_with(place));
    let lifetime = (file.metadata()?.is_file() && !is_own).then_some(Duration::ZERO);
    file.take(MAX_FILE + 1).read_to_end(&mut bytes)?;
    if bytes.len() as u64 > MAX_FILE {
        return Err(Error::new(Code::LimitExceeded, "it is larger than 1 MiB"));
    }
    Ok((bytes, lifetime))
}

async fn bounded(pipe: Option<impl AsyncRead + Unpin>) -> Vec<u8> {
    let mut bytes = Vec::new();
    if let Some(pipe) = pipe {
        let _ = pipe.take(MAX_FILE + 1).read_to_end(&mut bytes).await;
    }
    bytes
}

async fn run(program: &Path, name: &str, env: &Env) -> Result<Vec<u8>> {
    let mut command = tokio::process::Command::new(program);
    command.env_clear().envs(env).env("MARCOT_SECRET", name).current_dir("/").kill_on_drop(true);
    let spawned = command.stdin(Stdio::null()).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn();
    let mut child = spawned.map_err(|error| {
        Error::from(error)
            .hint("a helper is an executable, by its path or on PATH; put any arguments in a script")
    })?;
    let (stdout, stderr) = (child.stdout.take(), child.stderr.take());
    let complaints = tokio::spawn(bounded(stderr));
    let ended = tokio::time::timeout(HELPER_PATIENCE, async { tokio::join!(bounded(stdout), child.wait()) });
    let (value, status) = ended.await.map_err(|_| {
        Error::new(Code::Timeout, format!("it did not finish within {HELPER_PATIENCE:?}"))
            .hint("a helper prints the value and exits; it cannot read input")
    })?;
    let status = status?;
    if status.success() || value.len() as u64 > MAX_FILE {
        return Ok(value);
    }
    // What it says goes in the hint, which only the caller sees and no log keeps.
    let said = tokio::time::timeout(Duration::from_secs(1), complaints).await;
    let said = String::from_utf8_lossy(&said.ok().and_then(Result::ok).unwrap_or_default()).into_owned();
    let hint = said.trim().lines().next_back().map(|line| format!("it said: {line:.300}"));
    Err(Error::new(Code::Io, format!("it failed with {status}"))
        .hint(hint.unwrap_or_else(|| "run it yourself to see why".into())))
}
