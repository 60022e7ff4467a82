//! Taking files and histories out, and bringing them in.

use std::io::Write;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use clap::Subcommand;
use marcot::api::{self, Error, Event, Progress, Result, Size};
use serde_json::json;

use crate::output::Output;
use crate::session::Session;
use crate::show::{self, count, line, short};
use crate::{SUCCESS, Status};

const COMMIT: &str = "\
Examples:
  marcot commit box my-tools:v1
  marcot commit box registry.example.com/team/tools:v1 --push
  marcot commit box oci-archive:tools.tar --squash";

const BUNDLE: &str = "\
Examples:
  marcot bundle create work.bundle box
  marcot bundle load work.bundle";

const REMOTES: &str = "\
Only what is missing travels. A bucket is reached with the usual AWS_* variables.

Examples:
  marcot tag ready box && marcot push s3://team/history ready
  marcot fetch s3://team/history ready && marcot fork ready";

#[derive(Subcommand)]
#[command(defer = true)]
pub enum Verb {
    /// Make an OCI image of a node's files, and print its id
    #[command(after_help = COMMIT)]
    Commit {
        /// The node
        #[arg(value_name = "REF")]
        reference: String,
        /// A name, oci:DIR[:TAG], oci-archive:FILE or docker-archive:FILE
        image: String,
        /// Make one layer, and not one on top of the base's
        #[arg(long)]
        squash: bool,
        /// Send it to its registry
        #[arg(long)]
        push: bool,
        /// Say what it is
        #[arg(short, long, value_name = "TEXT")]
        message: Option<String>,
    },
    /// Write a node's root as a flat tar
    #[command(after_help = "Examples:\n  marcot export box -o root.tar\n  marcot export box | tar -t")]
    Export {
        /// The node
        #[arg(value_name = "REF")]
        reference: String,
        /// The file to write, or - for stdout
        #[arg(short, long, value_name = "TAR", default_value = "-")]
        output: PathBuf,
    },
    /// Carry histories from one host to another in a file
    #[command(subcommand, after_help = BUNDLE)]
    Bundle(Bundle),
    /// Send nodes, with their ancestors and tags, to a bucket or a directory
    #[command(after_help = REMOTES)]
    Push {
        /// s3://BUCKET[/PREFIX] or a directory
        remote: String,
        /// The nodes
        #[arg(value_name = "REF", required = true)]
        references: Vec<String>,
        /// With memory and processes
        #[arg(long)]
        machine: bool,
        /// Move the named tags if they name other nodes there
        #[arg(short, long)]
        force: bool,
    },
    /// Take nodes, with their ancestors, from a bucket or a directory, and print their ids
    #[command(after_help = REMOTES)]
    Fetch {
        /// s3://BUCKET[/PREFIX] or a directory
        remote: String,
        /// Tags, names of sandboxes that were pushed, or ids of nodes
        #[arg(value_name = "REF", required = true)]
        references: Vec<String>,
        /// Leave out the ancestors
        #[arg(long)]
        shallow: bool,
        /// Take their machine state too, which QEMU will parse and run
        #[arg(long)]
        trust_machine: bool,
        /// Move tags that name other nodes here
        #[arg(short, long)]
        force: bool,
    },
}

#[derive(Subcommand)]
#[command(defer = true)]
pub enum Bundle {
    /// Write nodes, with their ancestors and tags, to a file
    Create {
        /// The file to write
        file: PathBuf,
        /// The nodes
        #[arg(value_name = "REF", required_unless_present = "all", conflicts_with = "all")]
        references: Vec<String>,
        /// Every node and tag
        #[arg(long)]
        all: bool,
        /// Leave out the ancestors
        #[arg(long)]
        shallow: bool,
        /// Leave out the history of a node that the other side has
        #[arg(long, value_name = "REF")]
        have: Vec<String>,
        /// With memory and processes
        #[arg(long)]
        machine: bool,
    },
    /// Read a bundle, all of it or nothing, and print its heads and tags
    Load {
        /// The file to read
        file: PathBuf,
        /// Take its machine state too, which QEMU will parse and run
        #[arg(long)]
        trust_machine: bool,
        /// Move tags that name other nodes here
        #[arg(short, long)]
        force: bool,
    },
}

impl Verb {
    pub async fn run(self, session: &Session<'_>) -> Result<Status> {
        match self {
            Verb::Commit { reference, image, squash, push, message } => {
                session
                    .print(api::Commit { reference, image, squash, push, message }, |it| line(&it.id) + "\n")
                    .await
            }
            Verb::Export { reference, output } if output == Path::new("-") => {
                refuse_tar_on_stdout(session.out, "name a file with -o")?;
                let write = |event| {
                    if let Event::Data { data } = event {
                        session.out.write(data);
                    }
                    Ok(())
                };
                session.stream(api::Export { reference }, write).await
            }
            Verb::Export { reference, output } => export(session, api::Export { reference }, &output).await,
            Verb::Push { remote, references, machine, force } => {
                let name = line(&remote);
                let text = |it: &api::BundleInfo| {
                    format!("Pushed {} to {name} ({})", count(it.nodes, "new node"), it.size)
                };
                session.tell(api::Push { remote, references, machine, force }, text).await
            }
            Verb::Fetch { remote, references, shallow, trust_machine, force } => {
                let text = |it: &api::BundleInfo| {
                    session.out.say(&format!("Fetched {} ({})\n", count(it.nodes, "new node"), it.size));
                    it.heads.iter().map(|head| short(head) + "\n").collect()
                };
                session.print(api::Fetch { remote, references, shallow, trust_machine, force }, text).await
            }
            Verb::Bundle(Bundle::Create { file, references, all, shallow, have, machine }) => {
                let name = file.display().to_string();
                let text = |it: &api::BundleInfo| {
                    format!("Wrote {} to {name} ({})", count(it.nodes, "node"), it.size)
                };
                session.tell(api::BundleCreate { file, references, all, shallow, have, machine }, text).await
            }
            Verb::Bundle(Bundle::Load { file, trust_machine, force }) => {
                let text = |bundle: &api::BundleInfo| {
                    session.out.say(&format!("Loaded {}\n", count(bundle.nodes, "node")));
                    let heads = bundle.heads.iter().map(|head| [short(head), "head".into()]);
                    let tags =
                        bundle.tags.iter().map(|tag| [short(&tag.node), format!("tag: {}", line(&tag.name))]);
                    show::columns(heads.chain(tags))
                };
                session.print(api::BundleLoad { file, trust_machine, force }, text).await
            }
        }
    }
}

pub fn refuse_tar_on_stdout(out: &Output, remedy: &str) -> Result<()> {
    if out.json {
        Err(Error::invalid("stdout cannot carry both a tar and --json").hint(remedy))
    } else if out.terminal {
        Err(Error::invalid("refusing to write a tar to a terminal")
            .hint(format!("redirect stdout, or {remedy}")))
    } else {
        Ok(())
    }
}

/// Writes beside `path` and then renames, unless it is a device or a pipe, which cannot be replaced.
async fn export(session: &Session<'_>, request: api::Export, path: &Path) -> Result<Status> {
    let failed =
        |error: std::io::Error| Error::from(error).context(format!("cannot write {}", path.display()));
    let old = std::fs::metadata(path).ok();
    let target = std::fs::canonicalize(path).or_else(|_| std::path::absolute(path)).map_err(failed)?;
    let (mut file, draft) = match &old {
        Some(old) if !old.is_file() => (std::fs::File::create(path).map_err(failed)?, None),
        _ => {
            let mode = old.map_or(PermissionsExt::from_mode(0o666), |old| old.permissions());
            let mut builder = tempfile::Builder::new();
            let draft =
                builder.prefix(".marcot-").permissions(mode).tempfile_in(target.parent().unwrap_or(&target));
            let (file, draft) = draft.map_err(failed)?.into_parts();
            (file, Some(draft))
        }
    };
    if std::io::IsTerminal::is_terminal(&file) {
        return Err(Error::invalid("refusing to write a tar to a terminal").hint("name a file with -o"));
    }
    let mut size = 0;
    let write = |event| {
        if let Event::Data { data } = event {
            file.write_all(&data).map_err(failed)?;
            size += data.len() as u64;
            let task = "Exporting".into();
            session.out.report(Event::Progress(Progress { task, done: size, total: None, finished: false }));
        }
        Ok(())
    };
    crate::job::unless_signalled(session.stream(request, write)).await?;
    if let Some(draft) = draft {
        draft.persist(&target).map_err(|error| failed(error.error))?;
    }
    session.out.end_progress();
    session.out.done(&json!({ "size": size }), |_| format!("Wrote {} ({})", path.display(), Size(size)));
    Ok(SUCCESS)
}
