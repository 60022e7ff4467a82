//! The verbs. Each module holds a group's arguments, the requests that they make, and how replies are shown.
//!
//! Every enum is `defer`red, so that a call builds the arguments of its own verb only.

mod build;
mod cloud;
mod command;
mod copy;
mod files;
mod history;
mod image;
mod kernel;
mod mcp;
mod model;
mod network;
mod options;
mod perf;
mod project;
mod sandbox;
mod serve;
mod ssh;
mod system;
mod transfer;
mod upkeep;
mod volume;

use clap::Subcommand;
use marcot::api::{Error, Result, Started};

use crate::output::Output;
use crate::session::Session;
use crate::{FAILURE, SUCCESS, Status};

#[derive(Subcommand)]
#[command(defer = true)]
#[allow(clippy::large_enum_variant, reason = "there is one for each process")]
pub enum Verb {
    #[command(flatten)]
    Command(command::Verb),
    #[command(flatten)]
    Sandbox(sandbox::Verb),
    #[command(flatten)]
    Upkeep(upkeep::Verb),
    #[command(flatten)]
    Project(project::Verb),
    /// Copy files into, out of or between sandboxes
    #[command(after_help = copy::HELP)]
    Cp(copy::Cp),
    /// Reach a sandbox with ssh, scp, sftp, rsync or an editor; the image needs no sshd
    #[command(after_help = ssh::HELP)]
    Ssh(ssh::Ssh),
    /// Read and change the files of a running sandbox; the image needs no tools
    #[command(subcommand)]
    Fs(files::Verb),
    #[command(flatten)]
    History(history::Verb),
    #[command(flatten)]
    Transfer(transfer::Verb),
    #[command(flatten)]
    Network(network::Verb),
    #[command(flatten)]
    Image(image::Verb),
    /// Make an image from a Dockerfile
    #[command(after_help = build::HELP)]
    Build(build::Build),
    /// Manage volumes, which outlive sandboxes
    #[command(subcommand)]
    Volume(volume::Volume),
    /// Manage the language models that --model serves
    #[command(subcommand)]
    Model(model::Model),
    #[command(flatten)]
    Cloud(cloud::Verb),
    /// Offer the API on a Unix socket or over HTTP
    #[command(after_help = serve::HELP)]
    Serve(serve::Serve),
    /// Give a model sandboxes, as an MCP server on stdin and stdout
    #[command(after_help = mcp::HELP)]
    Mcp(mcp::Mcp),
    /// Measure start, exec, checkpoint, undo, fork and memory on this host
    #[command(after_help = perf::HELP)]
    Perf(perf::Perf),
    #[command(flatten)]
    System(system::Verb),
}

impl Verb {
    /// Whether it exits with the status of a command in the guest.
    pub fn runs_command(&self) -> bool {
        matches!(self, Verb::Command(_) | Verb::Ssh(_) | Verb::Project(project::Verb::Agent { .. }))
    }

    pub async fn run(self, out: &Output) -> Result<Status> {
        let session = || Session::open(out);
        match self {
            Verb::Command(verb) => verb.run(&session().map_err(|error| error.started(Started::No))?).await,
            Verb::Sandbox(verb) => verb.run(&session()?).await,
            Verb::Upkeep(verb) => verb.run(&session()?).await,
            Verb::Project(verb) => verb.run(&session()?).await,
            Verb::Cp(verb) => verb.run(&session()?).await,
            Verb::Ssh(verb) => verb.run(&session()?).await,
            Verb::Fs(verb) => verb.run(&session()?).await,
            Verb::History(verb) => verb.run(&session()?).await,
            Verb::Transfer(verb) => verb.run(&session()?).await,
            Verb::Network(verb) => verb.run(&session()?).await,
            Verb::Image(verb) => verb.run(&session()?).await,
            Verb::Volume(verb) => verb.run(&session()?).await,
            Verb::Model(verb) => verb.run(&session()?).await,
            Verb::Serve(verb) => verb.run(out).await,
            Verb::Cloud(verb) => verb.run(out).await,
            Verb::Mcp(verb) => verb.run(&session()?).await,
            Verb::Build(verb) => verb.run(&session()?).await,
            Verb::Perf(verb) => verb.run(&session()?).await,
            Verb::System(verb) => verb.run(out).await,
        }
    }
}

/// For a verb that has nothing to print when it works.
fn nothing<T>(_: &T) -> String {
    String::new()
}

fn name_only<T>(name: &str, _: &T) -> String {
    format!("{}\n", crate::show::line(name))
}

/// Describes each reply, with an empty line between two.
fn spaced<T>(describe: impl Fn(&T) -> String) -> impl FnMut(&str, &T) -> String {
    let mut gap = "";
    move |_: &str, reply: &T| format!("{}{}", std::mem::replace(&mut gap, "\n"), describe(reply))
}

/// Fails a verb whose data has been printed. In JSON that data is all there is to say.
fn verdict(out: &Output, error: Option<Error>) -> Status {
    let Some(error) = error else { return SUCCESS };
    if !out.json {
        out.error(&error);
    }
    FAILURE
}
