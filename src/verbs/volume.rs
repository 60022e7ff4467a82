//! Volumes, which outlive sandboxes.

use clap::Subcommand;
use marcot::api::{self, Result, Size, VolumeInfo};

use super::{name_only, spaced};
use crate::Status;
use crate::session::Session;
use crate::show::{self, ago, line, table};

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

fn shown(value: Option<impl ToString>, otherwise: &str) -> String {
    value.map_or(otherwise.into(), |value| line(value.to_string()))
}

impl Volume {
    pub async fn run(self, session: &Session<'_>) -> Result<Status> {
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
                session.each(names, |name| api::VolumeInspect { name }, spaced(describe)).await
            }
            Volume::Rm { names } => session.each(names, |name| api::VolumeRemove { name }, name_only).await,
        }
    }
}

fn describe(volume: &VolumeInfo) -> String {
    show::fields([
        ("Name", line(&volume.name)),
        ("Created", show::time_and_age(volume.created)),
        ("Backend", shown(volume.backend, "")),
        ("Size", shown(volume.size, "")),
        ("Used", volume.used.to_string()),
        ("Sandboxes", line(volume.sandboxes.join(" "))),
        ("Writer", shown(volume.writer.as_ref(), "")),
    ])
}
