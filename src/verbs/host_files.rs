//! Volumes and models.

use clap::Subcommand;
use marcot::api::{self, ModelInfo, Result, Size, VolumeInfo};

use super::name_only;
use crate::Status;
use crate::session::Session;
use crate::show::{self, ago, count, line, table};

const PULL: &str = "\
HF_ENDPOINT names another hub than Hugging Face, and HF_TOKEN opens gated models.

Examples:
  marcot model pull OWNER/REPOSITORY          its only GGUF file, or else Q4_K_M
  marcot model pull OWNER/REPOSITORY:Q8_0
  marcot model pull OWNER/REPOSITORY/FILE.gguf";

#[derive(Subcommand)]
#[command(defer = true)]
pub enum Verb {
    /// Manage volumes, which outlive sandboxes
    #[command(subcommand)]
    Volume(Volume),
    /// Manage the language models that --model serves
    #[command(subcommand)]
    Model(Model),
}

#[derive(Subcommand)]
#[command(defer = true)]
pub enum Volume {
    /// Make an empty volume, and print its name
    #[command(
        after_help = "Examples:\n  marcot volume create cache --size 2g\n  marcot run -v cache:/root/.cache python:3"
    )]
    Create {
        /// The volume's name
        name: String,
        /// Limit what it can hold [default: 16 GiB on vm, no limit on namespace]
        #[arg(long, value_name = "SIZE")]
        size: Option<Size>,
    },
    /// List volumes
    Ls {
        /// Print only names
        #[arg(short, long)]
        quiet: bool,
    },
    /// Describe volumes
    Inspect {
        /// Their names
        #[arg(required = true, value_name = "VOLUME")]
        names: Vec<String>,
    },
    /// Erase volumes that no sandbox mounts
    Rm {
        /// Their names
        #[arg(required = true, value_name = "VOLUME")]
        names: Vec<String>,
    },
}

#[derive(Subcommand)]
#[command(defer = true)]
pub enum Model {
    /// Download GGUF models, verify them, and print their names
    #[command(after_help = PULL)]
    Pull {
        /// Repositories of the hub, each with a quantization or a file
        #[arg(required = true, value_name = "MODEL")]
        models: Vec<String>,
    },
    /// List models
    Ls {
        /// Print only names
        #[arg(short, long)]
        quiet: bool,
    },
    /// Erase models that no sandbox uses
    Rm {
        /// Their names
        #[arg(required = true, value_name = "MODEL")]
        models: Vec<String>,
    },
    /// Erase what unfinished pulls have left
    Prune {
        /// Also every model that no sandbox uses
        #[arg(short, long)]
        all: bool,
    },
}

impl Verb {
    pub async fn run(self, session: &Session<'_>) -> Result<Status> {
        match self {
            Verb::Volume(verb) => verb.run(session).await,
            Verb::Model(verb) => verb.run(session).await,
        }
    }
}

fn shown(value: Option<impl ToString>, otherwise: &str) -> String {
    value.map_or(otherwise.into(), |value| line(value.to_string()))
}

impl Volume {
    async fn run(self, session: &Session<'_>) -> Result<Status> {
        match self {
            Volume::Create { name, size } => {
                session.print(api::VolumeCreate { name, size }, |it| name_only(&it.name, it)).await
            }
            Volume::Ls { quiet: true } => {
                let names = |it: &api::Volumes| it.volumes.iter().map(|it| name_only(&it.name, it)).collect();
                session.print(api::VolumeList {}, names).await
            }
            Volume::Ls { .. } => {
                let row = |it: &VolumeInfo| {
                    let (backend, size) = (shown(it.backend, "-"), shown(it.size, "-"));
                    [
                        line(&it.name),
                        backend,
                        it.used.to_string(),
                        size,
                        ago(it.created),
                        line(it.sandboxes.join(" ")),
                    ]
                };
                let header = ["NAME", "BACKEND", "USED", "SIZE", "CREATED", "SANDBOXES"];
                session.print(api::VolumeList {}, |it| table(header, it.volumes.iter().map(row))).await
            }
            Volume::Inspect { names } => {
                let mut gap = "";
                let text = |_: &str, it: &_| format!("{}{}", std::mem::replace(&mut gap, "\n"), describe(it));
                session.each(names, |name| api::VolumeInspect { name }, text).await
            }
            Volume::Rm { names } => session.each(names, |name| api::VolumeRemove { name }, name_only).await,
        }
    }
}

fn describe(volume: &VolumeInfo) -> String {
    show::fields([
        ("Name", line(&volume.name)),
        ("Created", format!("{} ({})", show::time(volume.created), ago(volume.created))),
        ("Backend", shown(volume.backend, "")),
        ("Size", shown(volume.size, "")),
        ("Used", volume.used.to_string()),
        ("Sandboxes", line(volume.sandboxes.join(" "))),
        ("Writer", shown(volume.writer.as_ref(), "")),
    ])
}

impl Model {
    async fn run(self, session: &Session<'_>) -> Result<Status> {
        match self {
            Model::Pull { models } => {
                session.each(models, |model| api::ModelPull { model }, |_, it| name_only(&it.name, it)).await
            }
            Model::Ls { quiet: true } => {
                let names = |it: &api::Models| it.models.iter().map(|it| name_only(&it.name, it)).collect();
                session.print(api::ModelList {}, names).await
            }
            Model::Ls { .. } => {
                let row = |it: &ModelInfo| {
                    let serving = if it.serving { "yes" } else { "no" }.into();
                    [
                        line(&it.name),
                        it.size.to_string(),
                        ago(it.pulled),
                        serving,
                        line(it.sandboxes.join(" ")),
                    ]
                };
                let header = ["NAME", "SIZE", "PULLED", "SERVING", "SANDBOXES"];
                session.print(api::ModelList {}, |it| table(header, it.models.iter().map(row))).await
            }
            Model::Rm { models } => session.each(models, |model| api::ModelRemove { model }, name_only).await,
            Model::Prune { all } => {
                let text = |it: &api::Pruned| {
                    format!("Removed {}, and freed {}", count(it.removed.len(), "model"), it.freed)
                };
                session.tell(api::ModelPrune { all }, text).await
            }
        }
    }
}
