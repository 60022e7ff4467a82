//! The host, the store, and this program itself.

use clap::Subcommand;
use clap_complete::Shell;
use console::style;
use marcot::api::{self, Check, Checked, Code, Error, Result, Space, Verdict};
use serde_json::json;

use super::verdict;
use crate::output::Output;
use crate::session::Session;
use crate::show::{self, count, line, lines, short, table};
use crate::{SUCCESS, Status, args, reference};

const COMPLETION: &str = "\
Examples:
  marcot completion bash > ~/.local/share/bash-completion/completions/marcot
  marcot completion fish > ~/.config/fish/completions/marcot.fish";

#[derive(Subcommand)]
#[command(defer = true)]
pub enum Verb {
    /// Try each thing that marcot needs, and say how to fix what fails
    Doctor,
    /// Thin old history, evict caches, and free what nothing reaches
    Gc {
        /// Evict every cache that is not in use
        #[arg(long)]
        caches: bool,
    },
    /// Read and check every stored object
    Fsck,
    /// Show what marcot has on disk
    Df,
    /// Print the commands, options, error codes and schemas as JSON
    Manifest,
    /// Print a completion script for a shell
    #[command(after_help = COMPLETION)]
    Completion {
        /// The shell
        shell: Shell,
    },
}

impl Verb {
    pub async fn run(self, out: &Output) -> Result<Status> {
        let session = || Session::open(out);
        match self {
            Verb::Doctor => {
                let reply = session()?.ask(api::Doctor {}).await?;
                out.reply(&reply, |reply| checks(&reply.checks));
                let failed = reply.checks.iter().filter(|check| check.verdict == Verdict::Failed).count();
                let error = Error::new(Code::Unsupported, format!("{} failed", count(failed, "check")));
                Ok(verdict(out, (failed > 0).then_some(error)))
            }
            Verb::Gc { caches } => {
                let text = |it: &api::Collected| {
                    let (nodes, objects) = (count(it.nodes, "node"), count(it.objects, "object"));
                    format!("Freed {}: {nodes}, {}, {objects}", it.freed, count(it.machines, "machine state"))
                };
                session()?.tell(api::Gc { caches }, text).await
            }
            Verb::Fsck => {
                let checked = session()?.ask(api::Fsck {}).await?;
                out.reply(&checked, damage);
                let error = Error::new(
                    Code::Corrupt,
                    format!("found {}", count(checked.damage.len(), "damaged object")),
                );
                Ok(verdict(out, (!checked.damage.is_empty()).then_some(error)))
            }
            Verb::Df => session()?.print(api::Df {}, space).await,
            Verb::Manifest => {
                out.reply(&reference::manifest(), |manifest| format!("{manifest:#}\n"));
                Ok(SUCCESS)
            }
            Verb::Completion { shell } => {
                let mut script = Vec::new();
                clap_complete::generate(shell, &mut args::tree(), "marcot", &mut script);
                out.reply(&json!({ "script": String::from_utf8_lossy(&script) }), |_| &script);
                Ok(SUCCESS)
            }
        }
    }
}

fn checks(checks: &[Check]) -> String {
    let under = |text: &str| [String::new(), String::new(), text.into()];
    let rows = checks.iter().flat_map(|check| {
        let mark = match check.verdict {
            Verdict::Ok => style("ok").green(),
            Verdict::Warning => style("warning").yellow(),
            Verdict::Failed => style("failed").red().bold(),
        };
        let mut text = lines(check.detail.trim_end());
        if let Some(fix) = &check.fix {
            text += &format!("\n{} {}", style("fix:").cyan().bold(), lines(fix));
        }
        let mut rows: Vec<_> = text.split('\n').map(under).collect();
        (rows[0][0], rows[0][1]) = (mark.to_string(), line(&check.name));
        rows
    });
    show::columns(rows)
}

fn damage(checked: &Checked) -> String {
    let ids = |ids: &[String], text: fn(&str) -> String| {
        ids.iter().map(|id| text(id)).collect::<Vec<_>>().join(" ")
    };
    let one = |damage: &api::Damage| {
        show::fields([
            ("Object", line(&damage.object)),
            ("Problem", line(&damage.problem)),
            ("Nodes", ids(&damage.nodes, short)),
            ("Images", ids(&damage.images, |name| line(name))),
        ]) + "\n"
    };
    let damage: String = checked.damage.iter().map(one).collect();
    format!("{damage}Checked {} and {}\n", count(checked.objects, "object"), count(checked.nodes, "node"))
}

fn space(space: &Space) -> String {
    let row = |name: &str, size: api::Size, holds: String| [name.into(), size.to_string(), holds];
    let layers = api::Size(space.sandboxes.iter().map(|it| it.layer.0).sum());
    let rows = [
        row(
            "store",
            space.store,
            format!("{}, {}", count(space.images, "image"), count(space.nodes, "node")),
        ),
        row("sandboxes", layers, "writable layers and logs".into()),
        row("caches", space.caches, "what `marcot gc --caches` can free".into()),
        row("kernels", space.kernels, String::new()),
        row("volumes", space.volumes, String::new()),
        row("models", space.models, String::new()),
        row("total", space.total, format!("{} free on the disk", space.free)),
    ];
    let mut text = table(["PART", "SIZE", "HOLDS"], rows);
    if !space.sandboxes.is_empty() {
        let row = |it: &api::SandboxSpace| {
            [line(&it.name), it.nodes.to_string(), it.history.to_string(), it.layer.to_string()]
        };
        text += &format!(
            "\n{}",
            table(["SANDBOX", "NODES", "HISTORY", "LAYER"], space.sandboxes.iter().map(row))
        );
    }
    text
}
