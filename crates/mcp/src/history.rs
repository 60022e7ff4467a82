//! Tools that read a sandbox's history, and move in it.

use std::collections::HashSet;

use marcot::api::{self, Change, Code, Log, Moved, Node, NodeKind, Processes, SandboxInfo};
use marcot::{Error, Result};
use schemars::JsonSchema;
use serde::Deserialize;

use crate::clip::{brief, clip, count, short};
use crate::commands::as_written;
use crate::tool::{Tool, Turn};

const DEFAULT_NODES: u32 = 20;
const MAX_LIST: usize = 6000;
const MAX_PATCH: usize = 16_000;

fn line(node: &Node) -> String {
    let facts = &node.facts;
    let what = facts.command.as_deref().map_or_else(
        || format!("{}: {}", facts.kind, brief(facts.message.as_deref().unwrap_or_default())),
        |argv| format!("`{}`", as_written(argv)),
    );
    let remarks = [
        facts.exit_code.filter(|code| *code != 0).map(|code| format!(", exit code {code}")),
        (facts.kind != NodeKind::Base).then(|| format!(", {} changed", count(facts.files, "path"))),
        (!facts.requests.is_empty()).then(|| ", used the network".into()),
    ];
    format!("{} {what}{}\n", short(&node.id), remarks.into_iter().flatten().collect::<String>())
}

impl Turn {
    /// The sandbox's past, and with `all` what the model's sandboxes made beside it. The rest is the user's own.
    async fn nodes(&self, sandbox: &SandboxInfo, all: bool) -> Result<Vec<Node>> {
        let log = |all| self.ask(Log { reference: Some(sandbox.name.clone()), all, ..Log::default() });
        let past = log(false).await?.nodes;
        if !all {
            return Ok(past);
        }
        let (past, ours): (HashSet<_>, _) =
            (past.into_iter().map(|node| node.id).collect(), self.sandboxes().await?);
        let is_ours =
            |node: &Node| past.contains(&node.id) || ours.iter().any(|it| it.name == node.facts.sandbox);
        Ok(log(true).await?.nodes.into_iter().filter(is_ours).collect())
    }

    async fn node(&self, sandbox: &SandboxInfo, id: &str) -> Result<Node> {
        let (id, mut family) =
            (if id == "base" { &sandbox.base } else { id }, self.nodes(sandbox, true).await?);
        family.retain(|node| node.id.starts_with(id));
        let missing =
            || Error::new(Code::NotFound, format!("`{id}` names no single node of {}", sandbox.name));
        <[Node; 1]>::try_from(family)
            .map(|[node]| node)
            .map_err(|_| missing().hint("`history` lists their ids"))
    }

    /// A fork takes its settings from the sandbox that its reference names, so this names the sandbox if it can.
    pub async fn reference(&self, sandbox: &SandboxInfo, id: &str) -> Result<String> {
        let wanted = self.node(sandbox, id).await?.id;
        let nodes = self.nodes(sandbox, false).await?;
        let parent = |id: &&String| nodes.iter().find(|node| node.id == **id)?.parents.first();
        match std::iter::successors(Some(&sandbox.head), parent).position(|id| *id == wanted) {
            Some(steps) => Ok(format!("{}~{steps}", sandbox.name)),
            None => Err(Error::invalid(format!("node {id} is not in the past of {}", sandbox.name))
                .hint("fork the sandbox as it is, and `checkout` that node in the copy")),
        }
    }
}

/// Show a sandbox's nodes, newest first. A node is its state after a command or a write; `diff`, `checkout` and
/// `fork` take the ids.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct History {
    /// The sandbox's name.
    sandbox: String,
    /// The most nodes to show. Default: 20.
    limit: Option<u32>,
    /// Also show what was undone, and the nodes of forks. `*` then marks where the sandbox is.
    #[serde(default)]
    all: bool,
}

impl Tool for History {
    async fn run(self, turn: &Turn) -> Result<String> {
        let (sandbox, limit) =
            (turn.sandbox(&self.sandbox).await?, self.limit.unwrap_or(DEFAULT_NODES).max(1));
        let nodes = turn.nodes(&sandbox, self.all).await?;
        let marked = |node: &Node| {
            if self.all && node.id == sandbox.head { "* " } else { "" }.to_owned() + &line(node)
        };
        let more = if nodes.len() > limit as usize { "[there are older ones]" } else { "" };
        let lines = nodes.iter().take(limit as usize).map(marked).collect::<String>() + more;
        Ok(clip(lines.trim_end(), MAX_PATCH))
    }
}

/// Show how a sandbox's files have changed: the paths, and then a unified diff. With no nodes, that is everything
/// since the sandbox was made; with only `to`, what that one node changed.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Diff {
    /// The sandbox's name.
    sandbox: String,
    /// The earlier node's id, or `base`.
    from: Option<String>,
    /// The later node's id. Default: the newest.
    to: Option<String>,
    /// Only at or below these absolute paths.
    #[serde(default)]
    paths: Vec<String>,
    /// Only the paths, without the diff.
    #[serde(default)]
    names_only: bool,
}

impl Tool for Diff {
    async fn run(self, turn: &Turn) -> Result<String> {
        let sandbox = turn.sandbox(&self.sandbox).await?;
        let id = async |given: &str| turn.node(&sandbox, given).await.map(|node| node.id);
        let (from, to) = match (&self.from, &self.to) {
            (None, Some(to)) => (id(to).await?, None),
            (from, to) => {
                let (from, to) =
                    (from.as_ref().unwrap_or(&sandbox.base), to.as_ref().unwrap_or(&sandbox.head));
                (id(from).await?, Some(id(to).await?))
            }
        };
        let paths = self.paths.into_iter().map(Into::into).collect();
        let changes = turn.ask(api::Diff { from, to, paths, patch: !self.names_only }).await?.changes;
        let name = |change: &Change| format!("{} {}\n", change.kind, change.path.path);
        let names = clip(&changes.iter().map(name).collect::<String>(), MAX_LIST);
        let patch = clip(&changes.iter().filter_map(|it| it.patch.as_deref()).collect::<String>(), MAX_PATCH);
        Ok(format!("{} changed\n{names}\n{patch}", count(changes.len() as u64, "path")).trim_end().into())
    }
}

/// Old nodes lose their processes in time. The model then gets the files, and is told.
async fn go<F>(turn: &Turn, attempt: impl Fn(Processes) -> F) -> Result<(String, Moved)>
where
    F: Future<Output = Result<Moved>>,
{
    let moved = match attempt(Processes::Restore).await {
        Err(error) if error.code == Code::InvalidState => {
            let moved = attempt(Processes::Restart).await?;
            turn.note(&format!("{error}, so only the files came back, and all processes were ended"));
            moved
        }
        moved => moved?,
    };
    let (head, paths, previous) = (short(&moved.head), count(moved.files, "path"), short(&moved.previous));
    Ok((format!("Now at node {head}; {paths} changed. To go back, `checkout` {previous}."), moved))
}

/// Take back the last command or write that changed files, anywhere in the sandbox, installed packages included.
/// Commands that only looked do not count. Call it again to go further back.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Undo {
    /// The sandbox's name.
    sandbox: String,
}

impl Tool for Undo {
    async fn run(self, turn: &Turn) -> Result<String> {
        let sandbox = turn.sandbox(&self.sandbox).await?.name;
        let undo =
            |processes| turn.ask(api::Undo { sandbox: sandbox.clone(), processes, ..Default::default() });
        let (place, moved) = go(turn, undo).await?;
        Ok(format!(
            "Took back:\n{}{place}",
            clip(&moved.passed.iter().map(line).collect::<String>(), MAX_LIST)
        ))
    }
}

/// Put a sandbox in the state of any node: an earlier one, one that was undone, or one that a fork of it has
/// reached. The state that it leaves is kept as a node.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Checkout {
    /// The sandbox's name.
    sandbox: String,
    /// A node's id from `history`, or `base` for the start.
    node: String,
}

impl Tool for Checkout {
    async fn run(self, turn: &Turn) -> Result<String> {
        let sandbox = turn.sandbox(&self.sandbox).await?;
        let request = api::Checkout {
            reference: turn.node(&sandbox, &self.node).await?.id,
            sandbox: sandbox.name,
            ..Default::default()
        };
        Ok(go(turn, |processes| turn.ask(api::Checkout { processes, ..request.clone() })).await?.0)
    }
}
