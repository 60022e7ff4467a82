//! The language models that run on the host.

use clap::Subcommand;
use marcot::api::{self, ModelInfo, Result};

use super::name_only;
use crate::Status;
use crate::session::Session;
use crate::show::{ago, count, line, table};

const PULL: &str = "\
HF_ENDPOINT names another hub than Hugging Face, and HF_TOKEN opens gated models.

Examples:
  marcot model pull OWNER/REPOSITORY          its only GGUF file, or else Q4_K_M
  marcot model pull OWNER/REPOSITORY:Q8_0
  marcot model pull OWNER/REPOSITORY/FILE.gguf";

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

impl Model {
    pub async fn run(self, session: &Session<'_>) -> Result<Status> {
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
