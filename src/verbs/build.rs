//! `marcot build`.

use std::collections::BTreeMap;
use std::path::PathBuf;

use clap::Args;
use marcot::api::{Backend, Error, Event, Options, Result, Size};

use super::options::Network;
use crate::args::one_of;
use crate::job::unless_signalled;
use crate::output::Pipe;
use crate::session::Session;
use crate::show::{Screen, line};
use crate::{SUCCESS, Status};

pub const HELP: &str = "\
Each RUN, COPY, ADD and WORKDIR makes a node, which later builds reuse. It prints the image's id.

Examples:
  marcot build -t app .
  marcot build -t app:test -f ci/Dockerfile --target test --build-arg VERSION=2 .
  marcot build -t app --backend namespace --allow @pypi .";

#[derive(Args)]
pub struct Build {
    /// The directory that COPY and ADD read
    #[arg(default_value = ".")]
    context: PathBuf,
    /// Name the image
    #[arg(short, long, value_name = "NAME[:TAG]")]
    tag: Vec<String>,
    /// The Dockerfile, or - for stdin [default: the context's]
    #[arg(short, long)]
    file: Option<PathBuf>,
    /// Give an ARG its value; NAME alone takes yours
    #[arg(long, value_name = "NAME[=VALUE]")]
    build_arg: Vec<String>,
    /// Build this stage, and not the last
    #[arg(long, value_name = "STAGE")]
    target: Option<String>,
    /// Set a label of the image
    #[arg(long, value_name = "KEY[=VALUE]")]
    label: Vec<String>,
    /// Take every step anew
    #[arg(long)]
    no_cache: bool,
    /// Ask the registry even for base images that are in the store
    #[arg(long)]
    pull: bool,
    /// Show neither the steps nor their output
    #[arg(short, long)]
    quiet: bool,
    #[command(flatten)]
    sandbox: Sandbox,
}

#[derive(Args)]
#[command(next_help_heading = "Sandbox options, for RUN")]
struct Sandbox {
    /// What isolates the guest [default: $MARCOT_BACKEND, or vm]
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
    /// Give RUN a placeholder, which becomes the value in HTTPS requests to these hosts
    #[arg(long, value_name = "VAR=SOURCE@HOST[,HOST]")]
    secret: Vec<String>,
    /// Put the value itself in /run/secrets/NAME, which the image does not hold
    #[arg(long, value_name = "NAME=SOURCE")]
    secret_file: Vec<String>,
    #[command(flatten)]
    network: Network,
}

fn pairs(words: Vec<String>, alone: impl Fn(&str) -> Option<String>) -> BTreeMap<String, String> {
    let pair = |word: String| match word.split_once('=') {
        Some((name, value)) => Some((name.into(), value.into())),
        None => alone(&word).map(|value| (word, value)),
    };
    words.into_iter().filter_map(pair).collect()
}

impl Build {
    pub async fn run(self, session: &Session<'_>) -> Result<Status> {
        let Sandbox { backend, cpus, memory, disk, secret: secrets, secret_file: secret_files, network } =
            self.sandbox;
        let backend = backend.map_or_else(marcot::preferred_backend, |backend| Ok(Some(backend)))?;
        let is_piped = self.file.as_ref().is_some_and(|file| file.as_os_str() == "-");
        let text = is_piped.then(|| std::io::read_to_string(Pipe)).transpose();
        let request = marcot_dockerfile::Build {
            context: self.context,
            file: self.file.filter(|_| !is_piped),
            text: text.map_err(|error| Error::from(error).context("cannot read stdin"))?,
            tags: self.tag,
            args: pairs(self.build_arg, |name| std::env::var(name).ok()),
            target: self.target,
            labels: pairs(self.label, |_| Some(String::new())),
            no_cache: self.no_cache,
            pull: self.pull,
            options: Options { backend, cpus, memory, disk, secrets, secret_files, ..network.options() },
        };
        let (out, mut screen) = (session.out, Screen::default());
        let report = |event| match event {
            Event::Output { .. } | Event::Progress(_) if self.quiet => {}
            Event::Output { data, .. } => out.say(&screen.next(&data)),
            event => _ = out.report(event),
        };
        let built = unless_signalled(marcot_dockerfile::build(&session.client, request, report)).await?;
        out.reply(&built, |it| line(&it.image.id) + "\n");
        Ok(SUCCESS)
    }
}
