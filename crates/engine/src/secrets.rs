//! The rules for a sandbox's secrets, and the caller's part in them: finding the values.

use std::collections::BTreeMap;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use marcot_api::{
    Code, Error, Mount, MountSource, Options, Request, Result, Secret, SecretSource, SecretValues, Update,
};
use marcot_protocol::secrets::{ADDED, APT_CONFIG, BUNDLE, TRUST_DIR};
use marcot_secrets::{Resolved, Trust, placeholder};

use crate::io::{Events, Io};
use crate::link::{Session, connect};
use crate::sandbox::Sandbox;
use crate::wire::{Order, typed};
use crate::{Engine, lifecycle, spec};

/// The variables by which clients learn of the sandbox's authority, and the file that each gets.
pub(crate) const TRUST_VARIABLES: [(&str, &str); 11] = [
    ("SSL_CERT_FILE", BUNDLE),
    ("CURL_CA_BUNDLE", BUNDLE),
    ("GIT_SSL_CAINFO", BUNDLE),
    ("REQUESTS_CA_BUNDLE", BUNDLE),
    ("PIP_CERT", BUNDLE),
    ("AWS_CA_BUNDLE", BUNDLE),
    ("CARGO_HTTP_CAINFO", BUNDLE),
    ("GRPC_DEFAULT_SSL_ROOTS_FILE_PATH", BUNDLE),
    ("NIX_SSL_CERT_FILE", BUNDLE),
    ("NODE_EXTRA_CA_CERTS", ADDED),
    ("DENO_CERT", ADDED),
];
/// A shorter value turns up in replies by chance.
const SHORT: usize = 8;

/// Makes the relative paths of a request's secrets and authorities mean the same at every later start.
pub(crate) fn anchor(request: &mut Request) -> Result<()> {
    let options = match request {
        Request::Run(it) => &mut it.create.options,
        Request::Create(it) => &mut it.options,
        Request::Fork(it) => &mut it.options,
        Request::Update(it) => &mut it.options,
        _ => return Ok(()),
    };
    for file in &mut options.upstream_ca {
        *file = std::path::absolute(&*file)?;
    }
    match options.all_secrets()?.is_empty() {
        true => Ok(()),
        false => options.anchor_secrets(&std::env::current_dir()?),
    }
}

pub(crate) fn check(options: &Options) -> Result<()> {
    let secrets = options.all_secrets()?;
    for (index, Secret { name, source, .. }) in secrets.iter().enumerate() {
        if secrets[..index].iter().any(|other| other.name == *name) {
            return Err(Error::invalid(format!("there are two secrets named {name}"))
                .hint("one --secret takes several hosts, with commas between them"));
        }
        if !secrets[index].is_file() && options.env.get(name).is_some_and(|value| !value.is_empty()) {
            return Err(Error::invalid(format!(
                "{name} is both a secret and a plain variable, which is stored"
            ))
            .hint(format!("leave it out of -e and --env-file, or empty it with `-e {name}=`")));
        }
        let (SecretSource::File(path) | SecretSource::Dotenv { path, .. } | SecretSource::Helper(path)) =
            source
        else {
            continue;
        };
        // The guest could read the value there, or choose what the host reads or runs.
        let is_program = matches!(source, SecretSource::Helper(_));
        let places = match std::env::var_os("PATH") {
            Some(dirs) if is_program => std::env::split_paths(&dirs).map(|dir| dir.join(path)).collect(),
            _ => vec![path.clone()],
        };
        for mount in options.mounts.iter().filter_map(|text| text.parse::<Mount>().ok()) {
            if let MountSource::Host(dir) = &mount.source
                && !(is_program && mount.read_only)
                && places.iter().any(|place| leads_through(place, dir))
            {
                return Err(Error::invalid(format!(
                    "the source of the secret {name} is within the guest's reach, through the mount of {}",
                    dir.display()
                ))
                .hint("keep it outside the directories that are mounted"));
            }
        }
    }
    Ok(())
}

fn leads_through(path: &Path, dir: &Path) -> bool {
    let is_inside = |step: &Path, dir: &Path| step.canonicalize().is_ok_and(|step| step.starts_with(dir));
    dir.canonicalize().is_ok_and(|dir| path.ancestors().any(|step| is_inside(step, &dir)))
}

/// Takes the secrets that an update removes out of `options`.
pub(crate) fn remove(options: &mut Options, update: &Update) -> Result<()> {
    for name in &update.remove_secrets {
        let is_named = |text: &mut String| text.split('=').next() == Some(name);
        let lists = [&mut options.secrets, &mut options.secret_files];
        if lists.map(|list| list.extract_if(.., is_named).count()) == [0, 0] {
            return Err(Error::new(Code::NotFound, format!("{} has no secret named {name}", update.sandbox))
                .hint(format!("`marcot inspect {}` lists them", update.sandbox)));
        }
    }
    Ok(())
}

/// Gives a command its placeholders, and points its clients at the sandbox's authority.
pub(crate) fn add_variables(options: &Options, env: &mut BTreeMap<String, String>) {
    if !options.secrets.is_empty() {
        env.extend(TRUST_VARIABLES.map(|(name, file)| (name.into(), format!("{TRUST_DIR}/{file}"))));
        env.entry("APT_CONFIG".into()).or_insert_with(|| format!("{TRUST_DIR}/{APT_CONFIG}"));
        let names = options.secrets.iter().filter_map(|text| text.split('=').next());
        env.extend(names.map(|name| (name.into(), placeholder(name))));
    }
}

/// Keeps a supervisor from inheriting a value.
pub(crate) fn withhold(command: &mut std::process::Command, options: &Options, values: &[Resolved]) {
    for secret in options.all_secrets().unwrap_or_default() {
        match &secret.source {
            SecretSource::Env(name) => command.env_remove(name),
            SecretSource::Given => command.env_remove(&secret.name),
            _ => command,
        };
    }
    for resolved in values {
        for (name, _) in std::env::vars_os().filter(|(_, value)| resolved.shows_in(value.as_bytes())) {
            command.env_remove(name);
        }
    }
}

impl Engine {
    /// The values for a start with these options. What only a caller can supply, and this one has not, comes from
    /// `holder` if that is running.
    pub(crate) async fn resolve_secrets(
        &self,
        options: &Options,
        given: &SecretValues,
        holder: Option<&Sandbox>,
        events: &Events,
    ) -> Result<Vec<Resolved>> {
        check(options)?;
        Trust::load(&options.upstream_ca)?;
        self.resolve(options.all_secrets()?, given, holder, events).await
    }

    async fn resolve(
        &self,
        secrets: Vec<Secret>,
        given: &SecretValues,
        holder: Option<&Sandbox>,
        events: &Events,
    ) -> Result<Vec<Resolved>> {
        if secrets.is_empty() && given.is_empty() {
            return Ok(Vec::new());
        }
        let mut held = Vec::new();
        if let Some(holder) = holder.filter(|it| lifecycle::is_live(it.record.state))
            && let Some(connection) = connect(holder).await
        {
            let session =
                Session::start(&holder.name, connection, Order::HeldSecrets, Io::step(events).input);
            held = typed(session.await?.finish(events).await?)?;
        }
        let resolved = marcot_secrets::resolve(secrets, given, &held).await?;
        for short in resolved.iter().filter(|it| !it.secret.is_file() && it.expose().len() < SHORT) {
            let name = &short.secret.name;
            events.notice(format!(
                "the secret {name} is very short, so replies that hold it by chance will be changed"
            ));
        }
        Ok(resolved)
    }

    /// The values of the secrets that an update names. A sandbox at rest gets its values when it starts.
    pub(crate) async fn secrets_for_update(
        &self,
        update: &mut Update,
        events: &Events,
    ) -> Result<Vec<Resolved>> {
        let (given, named) =
            (std::mem::take(&mut update.options.secret_values), update.options.all_secrets()?);
        Trust::load(&update.options.upstream_ca)?;
        if given.is_empty() && named.is_empty() {
            return Ok(Vec::new());
        }
        let sandbox = self.sandbox(&update.sandbox)?;
        let mut updated = sandbox.clone();
        updated.update(update.clone())?;
        let (before, after) = (&sandbox.record.options, &updated.record.options);
        if let (None, Some(reason), true) = (
            spec::against_memory(before),
            spec::against_memory(after),
            sandbox.record.history != updated.record.history,
        ) {
            events.notice(format!("this sandbox keeps file history only: {reason}"));
        }
        if lifecycle::is_live(sandbox.record.state) {
            let mut secrets = after.all_secrets()?;
            secrets.retain(|secret| named.contains(secret) || given.contains_key(&secret.name));
            self.resolve(secrets, &given, Some(&sandbox), events).await
        } else if given.is_empty() {
            Ok(Vec::new())
        } else {
            Err(Error::new(
                Code::InvalidState,
                format!("{} is not running, and no value is stored", sandbox.name),
            )
            .hint("give the value to `marcot start`"))
        }
    }
}
