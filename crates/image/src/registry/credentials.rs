//! Credentials where Docker keeps them: in its `config.json`, or with the helper that this file names.

use std::fs::Permissions;
use std::io::{self, Write};
use std::os::unix::fs::{DirBuilderExt, PermissionsExt};
use std::path::PathBuf;
use std::process::{Command, Stdio};

use base64::Engine;
use base64::prelude::{BASE64_STANDARD, BASE64_STANDARD_NO_PAD};
use marcot_api::{Code, Error, Result};
use serde_json::{Map, Value, json};

use crate::reference::{self, DOCKER_HUB};
use crate::staged::Staged;
use crate::{Env, oci};

#[derive(Clone, PartialEq)]
pub enum Credentials {
    Password {
        username: String,
        password: String,
    },
    /// An OAuth 2 refresh token, for the registry's token server.
    Identity(String),
    /// For the registry itself.
    Bearer(String),
}

impl Credentials {
    pub fn basic(&self) -> Option<String> {
        let Credentials::Password { username, password } = self else { return None };
        Some(BASE64_STANDARD.encode(format!("{username}:{password}")))
    }
}

pub fn docker_dir(env: &Env) -> Option<PathBuf> {
    env("DOCKER_CONFIG").map(PathBuf::from).or_else(|| Some(PathBuf::from(env("HOME")?).join(".docker")))
}

pub struct DockerConfig<'a> {
    env: &'a Env,
    path: PathBuf,
    fields: Map<String, Value>,
    /// Held from reading to writing, so that two logins both count.
    _lock: Option<std::fs::File>,
}

impl<'a> DockerConfig<'a> {
    pub fn read(env: &'a Env) -> Result<DockerConfig<'a>> {
        let path = docker_dir(env).map(|dir| dir.join("config.json")).unwrap_or_default();
        let bytes = match fs_err::read(&path) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => Vec::new(),
            other => other?,
        };
        let mut config = DockerConfig { env, path, fields: Map::new(), _lock: None };
        let text = decode_text(&bytes).ok_or_else(|| config.malformed("it is not UTF-8"))?;
        // A DOS editor may end a file with Ctrl-Z.
        let text = text.trim_end_matches(|c: char| c.is_whitespace() || c == '\u{1a}');
        if !text.is_empty() {
            config.fields = serde_json::from_str(text).map_err(|error| config.malformed(error))?;
        }
        for key in ["auths", "credHelpers"] {
            if config.field(key).is_some_and(|value| !value.is_object() && !value.is_null()) {
                return Err(config.malformed(format_args!("{key:?} is not an object")));
            }
        }
        Ok(config)
    }

    pub fn edit(env: &'a Env) -> Result<DockerConfig<'a>> {
        let nowhere =
            || Error::invalid("there is no place for credentials").hint("set DOCKER_CONFIG or HOME");
        let dir = docker_dir(env).ok_or_else(nowhere)?;
        let made = std::fs::DirBuilder::new().recursive(true).mode(0o700).create(&dir);
        made.map_err(|error| Error::from(error).context(dir.display()))?;
        let lock = fs_err::File::open(dir)?.into_parts().0;
        lock.lock()?;
        Ok(DockerConfig { _lock: Some(lock), ..DockerConfig::read(env)? })
    }

    pub fn get(&self, registry: &str) -> Result<Option<Credentials>> {
        if let Some(helper) = self.helper(registry)
            && let Some(reply) = helper.run("get", server(registry).as_bytes())?
        {
            let reply: Value =
                serde_json::from_slice(&reply).map_err(|_| helper.failed("its reply is not JSON"))?;
            match (text(&reply, "Username").unwrap_or_default(), text(&reply, "Secret").map(String::from)) {
                ("<token>", Some(token)) => return Ok(Some(Credentials::Identity(token))),
                (name, Some(password)) => {
                    return Ok(Some(Credentials::Password { username: name.into(), password }));
                }
                (_, None) => {}
            }
        }
        let Some(entry) = self.entry("auths", registry) else { return Ok(None) };
        let token = |key| text(entry, key).map(String::from);
        if let Some(token) = token("registrytoken")
            .map(Credentials::Bearer)
            .or(token("identitytoken").map(Credentials::Identity))
        {
            return Ok(Some(token));
        }
        let pair = match text(entry, "auth") {
            None => token("username").zip(token("password")),
            Some(encoded) => {
                let digits: String = encoded.chars().filter(|&c| !c.is_whitespace() && c != '=').collect();
                let decoded = BASE64_STANDARD_NO_PAD
                    .decode(digits)
                    .ok()
                    .and_then(|bytes| String::from_utf8(bytes).ok());
                // `echo user:password | base64` encodes a newline too.
                let pair =
                    decoded.as_ref().and_then(|pair| pair.trim_end_matches(['\r', '\n']).split_once(':'));
                let bad = || {
                    self.malformed(format_args!("the \"auth\" of {registry} is not USER:PASSWORD in base64"))
                };
                Some(pair.map(|(username, password)| (username.into(), password.into())).ok_or_else(bad)?)
            }
        };
        Ok(pair.map(|(username, password)| Credentials::Password { username, password }))
    }

    /// Says where they are now.
    pub fn store(mut self, registry: &str, username: &str, password: &str) -> Result<String> {
        let (entry, place) = match self.helper(registry) {
            Some(helper) => {
                let request =
                    json!({ "ServerURL": server(registry), "Username": username, "Secret": password });
                helper
                    .run("store", &oci::encode(&request)?)?
                    .ok_or_else(|| helper.failed("it kept nothing"))?;
                (json!({}), helper.program)
            }
            None => {
                let auth = BASE64_STANDARD.encode(format!("{username}:{password}"));
                (json!({ "auth": auth }), self.path.display().to_string())
            }
        };
        self.forget(registry);
        let key = self.fields.keys().find(|key| key.eq_ignore_ascii_case("auths")).cloned();
        self.fields.entry(key.unwrap_or("auths".into())).or_insert(Value::Null)[server(registry)] = entry;
        self.write()?;
        Ok(place)
    }

    /// Says whether there were any.
    pub fn erase(mut self, registry: &str) -> Result<bool> {
        let erased = self
            .helper(registry)
            .map(|helper| helper.run("erase", server(registry).as_bytes()))
            .transpose()?;
        let listed = self.forget(registry);
        if listed {
            self.write()?;
        }
        Ok(listed || erased.flatten().is_some())
    }

    fn forget(&mut self, registry: &str) -> bool {
        let listed = self.entry("auths", registry).is_some();
        for (_, auths) in self.fields.iter_mut().filter(|(key, _)| key.eq_ignore_ascii_case("auths")) {
            if let Value::Object(auths) = auths {
                auths.retain(|key, _| !names(key, registry));
            }
        }
        listed
    }

    fn write(&self) -> Result<()> {
        let mut file = Staged::new(&self.path, Permissions::from_mode(0o600))?;
        writeln!(file, "{}", serde_json::to_string_pretty(&self.fields).map_err(Error::internal)?)?;
        file.publish()
    }

    fn field(&self, key: &str) -> Option<&Value> {
        field(&self.fields, key)
    }

    /// Keys are hosts or URLs. Docker's own spelling goes first.
    fn entry(&self, table: &str, registry: &str) -> Option<&Value> {
        let table = self.field(table)?.as_object()?;
        table
            .get(server(registry))
            .or_else(|| table.iter().find(|(key, _)| names(key, registry)).map(|entry| entry.1))
    }

    fn helper(&self, registry: &str) -> Option<Helper<'a>> {
        let name = self.entry("credHelpers", registry).or(self.field("credsStore"))?.as_str()?.trim();
        let program = format!("docker-credential-{name}");
        (!name.is_empty()).then(|| Helper { env: self.env, program, named_in: self.path.clone() })
    }

    fn malformed(&self, why: impl std::fmt::Display) -> Error {
        Error::invalid(format!("{} is malformed: {why}", self.path.display()))
            .hint("correct it, or point DOCKER_CONFIG at another directory")
    }
}

/// Go, and so Docker, matches the names of fields without regard to case.
fn field<'a>(object: &'a Map<String, Value>, key: &str) -> Option<&'a Value> {
    object
        .get(key)
        .or_else(|| object.iter().find(|(other, _)| other.eq_ignore_ascii_case(key)).map(|entry| entry.1))
}

fn text<'a>(object: &'a Value, key: &str) -> Option<&'a str> {
    field(object.as_object()?, key)?.as_str().filter(|text| !text.is_empty())
}

fn names(key: &str, registry: &str) -> bool {
    // Docker Desktop keeps further tokens under Docker Hub's URL, and podman keeps some for one repository.
    let path = key.trim().rsplit("://").next().and_then(|rest| rest.split_once('/')).unwrap_or_default().1;
    ["", "v1", "v2"].contains(&path.trim_end_matches('/'))
        && reference::registry(key).is_ok_and(|host| host == registry)
}

fn server(registry: &str) -> &str {
    if registry == DOCKER_HUB { "https://index.docker.io/v1/" } else { registry }
}

/// UTF-8, or with a byte-order mark also the UTF-16 that PowerShell writes.
fn decode_text(bytes: &[u8]) -> Option<String> {
    let wide = |bytes: &[u8], unit: fn([u8; 2]) -> u16| {
        String::from_utf16(&bytes.as_chunks().0.iter().copied().map(unit).collect::<Vec<_>>()).ok()
    };
    match bytes {
        [0xff, 0xfe, rest @ ..] => wide(rest, u16::from_le_bytes),
        [0xfe, 0xff, rest @ ..] => wide(rest, u16::from_be_bytes),
        _ => Some(str::from_utf8(bytes).ok()?.trim_start_matches('\u{feff}').into()),
    }
}

struct Helper<'a> {
    env: &'a Env,
    program: String,
    named_in: PathBuf,
}

impl Helper<'_> {
    /// What it printed, or nothing if it has no credentials for that server.
    fn run(&self, action: &str, input: &[u8]) -> Result<Option<Vec<u8>>> {
        if self.program.contains('/') {
            return Err(self.failed("a helper's name has no `/`"));
        }
        let mut command = Command::new(&self.program);
        command.arg(action).envs((self.env)("PATH").map(|path| ("PATH", path)));
        let spawned = command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn();
        let mut child = spawned.map_err(|error| {
            Error::new(Code::MissingDependency, format!("cannot run {}: {error}", self.program))
                .hint(format!("install it, or take it out of {}", self.named_in.display()))
        })?;
        if let Some(mut stdin) = child.stdin.take() {
            // A helper need not read its input; its status tells how it went.
            let _ = stdin.write_all(input);
        }
        let output = child.wait_with_output()?;
        if output.status.success() {
            return Ok(Some(output.stdout));
        }
        let said = String::from_utf8_lossy(&[output.stdout, output.stderr].concat()).into_owned();
        if said.contains("credentials not found") {
            return Ok(None);
        }
        Err(self.failed(&format!("{} ({})", super::printable(&said), output.status)))
    }

    fn failed(&self, why: &str) -> Error {
        Error::new(Code::Unauthorized, format!("{} failed: {why}", self.program))
            .hint(format!("repair or unlock it, or take it out of {}", self.named_in.display()))
    }
}
