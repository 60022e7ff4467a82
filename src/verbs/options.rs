//! Options that several verbs share. The structs have no doc comments, which clap would show as a verb's help.

use std::collections::BTreeMap;
use std::path::PathBuf;

use clap::Args;
use marcot::api::{Backend, Create, Error, History, Net, OnIdle, Options, Pull, Result, Rlimit, Size, Span};
use marcot_project::env_file;

use crate::args::one_of;

#[derive(Args)]
pub struct Environment {
    /// Set a variable; NAME alone takes your value
    #[arg(short, long, value_name = "NAME[=VALUE]")]
    env: Vec<String>,
    /// Read variables from a file of NAME=VALUE lines
    #[arg(long, value_name = "FILE")]
    env_file: Vec<PathBuf>,
    /// Run commands as this user: a name or a number, and optionally :GROUP
    #[arg(short, long)]
    pub user: Option<String>,
    /// Set a resource limit, such as nofile=1024:4096
    #[arg(long, value_name = "NAME=SOFT[:HARD]")]
    pub ulimit: Vec<Rlimit>,
}

impl Environment {
    pub fn variables(&self) -> Result<BTreeMap<String, String>> {
        env_file::environment(&self.env_file, &self.env)
    }
}

#[derive(Args)]
pub struct Given {
    /// Hand over your variable NAME as the value of the secret NAME, whose source is `given`
    #[arg(long, value_name = "NAME")]
    give: Vec<String>,
}

impl Given {
    pub fn values(&self) -> Result<marcot::api::SecretValues> {
        let value = |name: &String| match std::env::var(name) {
            Ok(value) => Ok((name.clone(), value.into())),
            // By mistake, the argument may be the value.
            Err(_) => Err(Error::invalid("--give names a variable that is not set, or is not text")
                .hint("export the variable, and give only its name")),
        };
        self.give.iter().map(value).collect()
    }
}

#[derive(Args)]
#[command(next_help_heading = "Sandbox options")]
pub struct Settings {
    /// What isolates the guest [default: the parent's, or for an image $MARCOT_BACKEND, or vm]
    #[arg(long, value_parser = one_of::<Backend>(&["vm", "namespace"]))]
    backend: Option<Backend>,
    /// Limit the CPUs: a whole number on vm, a share of time on namespace
    #[arg(long, value_name = "N")]
    cpus: Option<f64>,
    /// Limit the memory, such as 512M or 2g
    #[arg(short, long, value_name = "SIZE")]
    memory: Option<Size>,
    /// Limit the writable layer
    #[arg(long, value_name = "SIZE")]
    disk: Option<Size>,
    /// Limit the processes and threads
    #[arg(long, value_name = "N")]
    pids_limit: Option<u32>,
    #[command(flatten)]
    environment: Environment,
    /// Run commands in this directory, which is made if it is missing
    #[arg(short, long, value_name = "DIR")]
    workdir: Option<String>,
    /// Replace the image's entrypoint with a program, a JSON array, or '' for none
    #[arg(long, value_name = "PROGRAM")]
    entrypoint: Option<String>,
    /// Set the guest's host name [default: the sandbox's name]
    #[arg(long, value_name = "NAME")]
    hostname: Option<String>,
    /// Mount a tmpfs, which file history leaves out
    #[arg(long, value_name = "PATH[:size=SIZE]")]
    tmpfs: Vec<String>,
    /// Mount a directory of the host or a volume, which undo leaves alone
    #[arg(short, long, value_name = "SOURCE:DIR[:ro]")]
    volume: Vec<String>,
    /// Show a read-only copy of a file at /run/marcot/assets/NAME
    #[arg(long, value_name = "NAME=FILE")]
    asset: Vec<String>,
    /// Serve a GGUF model on the host, at the guest's OPENAI_BASE_URL
    #[arg(long)]
    model: Option<String>,
    /// Set a label
    #[arg(short, long, value_name = "KEY[=VALUE]")]
    label: Vec<String>,
    /// Give the guest a placeholder, which becomes the value in HTTPS requests to these hosts. SOURCE is
    /// env:NAME, file:PATH, dotenv:PATH#KEY, vault:PATH#KEY, helper:PROGRAM, bedrock:REGION or given
    #[arg(long, value_name = "VAR=SOURCE@HOST[,HOST]")]
    secret: Vec<String>,
    /// Put the value itself in /run/secrets/NAME; history then keeps files only
    #[arg(long, value_name = "NAME=SOURCE")]
    secret_file: Vec<String>,
    #[command(flatten)]
    given: Given,
    /// Stop or suspend after this long with nothing to do; 0 is never
    #[arg(long, value_name = "DURATION")]
    idle_timeout: Option<Span>,
    /// What the idle timeout does
    #[arg(long, value_name = "ACTION", value_parser = one_of::<OnIdle>(&["stop", "suspend"]))]
    on_idle: Option<OnIdle>,
    /// Stop this long after a start; 0 is never
    #[arg(long, value_name = "DURATION")]
    max_duration: Option<Span>,
    /// With --on lambda, stop once it has cost this many US dollars; 0 is never
    #[arg(long, value_name = "USD")]
    max_cost: Option<marcot::api::Money>,
    /// Expire this long after a start, a resume, or an update that gives it; 0 is never
    #[arg(long, value_name = "DURATION")]
    ttl: Option<Span>,
    /// What expiry does
    #[arg(long, value_name = "ACTION")]
    #[arg(value_parser = one_of::<marcot::api::OnExpiry>(&["stop", "pause", "suspend", "purge"]))]
    on_expiry: Option<marcot::api::OnExpiry>,
    /// What is recorded after each command [default: machine on vm, files on namespace]
    #[arg(long, value_name = "MODE", value_parser = one_of::<History>(&["machine", "files", "manual", "off"]))]
    history: Option<History>,
    /// Limit what this sandbox's history may add to the store
    #[arg(long, value_name = "SIZE")]
    history_limit: Option<Size>,
    /// Push each new head here: s3://BUCKET[/PREFIX] or a directory
    #[arg(long, value_name = "REMOTE")]
    remote: Option<String>,
    /// Leave paths out of the history, as in .gitignore
    #[arg(long, value_name = "PATTERN")]
    ignore: Vec<String>,
    /// Let programs in the guest list, diff and roll back this sandbox's files
    #[arg(long, value_name = "BOOL", num_args = 0..=1, require_equals = true, default_missing_value = "true")]
    guest_history: Option<bool>,
    #[command(flatten)]
    network: Network,
}

#[derive(Args)]
#[command(next_help_heading = "Network options")]
pub struct Network {
    /// What the guest may reach [default: public, or allowlist if there is an --allow]
    #[arg(long, value_name = "MODE", value_parser = one_of::<Net>(&["public", "none", "allowlist"]))]
    net: Option<Net>,
    /// Allow (DOMAIN | *.DOMAIN | IP | CIDR | host)[:PORTS][/tcp|/udp], or a preset such as @pypi
    #[arg(long, value_name = "RULE")]
    allow: Vec<String>,
    /// Deny this, whatever is allowed
    #[arg(long, value_name = "RULE")]
    deny: Vec<String>,
    /// Lead a port of the host, on loopback unless told, to the guest; port 0 picks a free one
    #[arg(short, long, value_name = "[ADDR:]HOST_PORT:GUEST_PORT[/udp]")]
    publish: Vec<String>,
    /// Join a named network; `none` is no network at all
    #[arg(long, value_name = "NAME")]
    network: Option<String>,
    /// Ask this resolver in place of the host's
    #[arg(long, value_name = "ADDR[:PORT]")]
    dns: Vec<String>,
    /// Go through this HTTP proxy, or `none` [default: $HTTPS_PROXY]
    #[arg(long, value_name = "URL")]
    proxy: Option<String>,
    /// Also trust this authority for a secret's hosts
    #[arg(long, value_name = "FILE")]
    upstream_ca: Vec<PathBuf>,
    /// Limit the connections that are open at once
    #[arg(long, value_name = "N")]
    max_connections: Option<u32>,
    /// Limit the bytes a second, each way, such as 10M; 0 is no limit
    #[arg(long, value_name = "SIZE")]
    bandwidth: Option<Size>,
}

impl Network {
    pub fn options(self) -> Options {
        Options {
            net: self.net,
            allow: self.allow,
            deny: self.deny,
            ports: self.publish,
            network: self.network,
            dns: self.dns,
            proxy: self.proxy,
            upstream_ca: self.upstream_ca,
            max_connections: self.max_connections,
            bandwidth: self.bandwidth,
            ..Options::default()
        }
    }
}

impl Settings {
    pub fn options(self) -> Result<Options> {
        let label = |text: &String| {
            let (key, value) = text.split_once('=').unwrap_or((text, ""));
            (key.into(), value.into())
        };
        let entrypoint = |text: String| match text.is_empty() {
            true => Vec::new(),
            false => serde_json::from_str(&text).unwrap_or_else(|_| vec![text]),
        };
        Ok(Options {
            backend: self.backend,
            cpus: self.cpus,
            memory: self.memory,
            disk: self.disk,
            pids: self.pids_limit,
            env: self.environment.variables()?,
            user: self.environment.user,
            workdir: self.workdir,
            entrypoint: self.entrypoint.map(entrypoint),
            hostname: self.hostname,
            tmpfs: self.tmpfs,
            mounts: self.volume,
            assets: assets(&self.asset)?,
            model: self.model,
            services: BTreeMap::new(),
            rlimits: self.environment.ulimit,
            labels: self.label.iter().map(label).collect(),
            secrets: self.secret,
            secret_files: self.secret_file,
            secret_values: self.given.values()?,
            idle_timeout: self.idle_timeout,
            on_idle: self.on_idle,
            max_duration: self.max_duration,
            max_cost: self.max_cost,
            ttl: self.ttl,
            on_expiry: self.on_expiry,
            history: self.history,
            history_limit: self.history_limit,
            remote: self.remote,
            ignore: self.ignore,
            guest_history: self.guest_history,
            ..self.network.options()
        })
    }
}

fn assets(pairs: &[String]) -> Result<BTreeMap<String, String>> {
    let mut assets = BTreeMap::new();
    for pair in pairs {
        let wrong = |problem| Error::invalid(format!("--asset {pair}: {problem}"));
        let (name, file) = pair.split_once('=').ok_or_else(|| wrong("expected NAME=FILE"))?;
        if assets.insert(name.into(), file.into()).is_some() {
            return Err(wrong("another asset has this name"));
        }
    }
    Ok(assets)
}

#[derive(Args)]
pub struct NewSandbox {
    /// Name the sandbox
    #[arg(long)]
    name: Option<String>,
    /// Remove a sandbox that has this name
    #[arg(long)]
    replace: bool,
    /// When to ask the registry for the image
    #[arg(long, value_name = "WHEN", default_value = "missing")]
    #[arg(value_parser = one_of::<Pull>(&["missing", "always", "never"]))]
    pull: Pull,
    #[command(flatten)]
    settings: Settings,
}

impl NewSandbox {
    pub fn request(self) -> Result<Create> {
        let (name, options) = (self.name, self.settings.options()?);
        Ok(Create { name, replace: self.replace, pull: self.pull, options, ..Create::default() })
    }
}
