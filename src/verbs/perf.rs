//! Times this host's sandboxes through the SDK, phase by phase.

use std::time::{Duration, Instant};

use clap::Args;
use marcot::api::{self, Backend, Code, Error, History, Operation, Options, Result, Size, Span};
use serde::Serialize;

use super::options::Settings;
use crate::session::Session;
use crate::show::{self, count, line, table};
use crate::{SUCCESS, Status};

pub const HELP: &str = "\
Each round starts a sandbox, runs commands, undoes one, forks, and removes all that it made. The first round is not \
counted, since it fills the caches. Times are those of calls from a running program; the command line adds its own start.

Examples:
  marcot perf
  marcot perf --backend namespace --rounds 100 debian:12";

const CHANGE: &str = "/.marcot-perf";

#[derive(Args)]
pub struct Perf {
    /// An image that has `sh`, and a user who may write to /
    #[arg(default_value = "builtin:busybox")]
    image: String,
    /// Measure so many times
    #[arg(long, value_name = "N", default_value_t = 20, value_parser = clap::value_parser!(u32).range(1..))]
    rounds: u32,
    #[command(flatten)]
    settings: Settings,
}

#[derive(Serialize)]
struct Report {
    image: String,
    backend: Backend,
    history: History,
    rounds: u32,
    times: Vec<Figure<Span>>,
    memory: Vec<Figure<Size>>,
}

#[derive(Serialize)]
struct Figure<T> {
    work: &'static str,
    phase: &'static str,
    median: T,
    p95: T,
}

/// The values of each work and phase, in the order in which they first came.
#[derive(Default)]
struct Samples<T>(Vec<((&'static str, &'static str), Vec<T>)>);

impl<T: Copy + Ord> Samples<T> {
    fn add(&mut self, work: &'static str, phase: &'static str, value: T) {
        match self.0.iter_mut().find(|(key, _)| *key == (work, phase)) {
            Some((_, values)) => values.push(value),
            None => self.0.push(((work, phase), vec![value])),
        }
    }

    /// By nearest rank, so that each figure is a value that was measured.
    fn figures(self) -> Vec<Figure<T>> {
        let figure = |((work, phase), mut values): (_, Vec<T>)| {
            values.sort();
            let at = |percent: usize| values[(values.len() * percent).div_ceil(100) - 1];
            Figure { work, phase, median: at(50), p95: at(95) }
        };
        self.0.into_iter().map(figure).collect()
    }
}

impl Samples<Span> {
    fn add_with_total(&mut self, work: &'static str, phases: &[(&'static str, Duration)]) {
        phases.iter().for_each(|&(phase, took)| self.add(work, phase, Span(took)));
        self.add(work, "total", Span(phases.iter().map(|(_, took)| *took).sum()));
    }
}

struct Meter<'a> {
    session: &'a Session<'a>,
    create: api::Create,
    times: Samples<Span>,
    memory: Samples<Size>,
}

/// The parts of an `exec`.
struct Ran {
    /// All but the node.
    answer: Duration,
    node: Duration,
}

impl Meter<'_> {
    async fn time<O: Operation>(&self, request: O) -> Result<(O::Reply, Duration)> {
        let start = Instant::now();
        Ok((self.session.ask(request).await?, start.elapsed()))
    }

    async fn run(&self, sandbox: &str, script: &str) -> Result<Ran> {
        let argv = ["sh", "-c", script].map(Into::into).into();
        let command = api::Command { argv, ..Default::default() };
        let output = api::Delivery { collect: true, max_output: None };
        let exec = api::Exec { sandbox: sandbox.into(), command, output, ..Default::default() };
        let (result, took) = self.time(exec).await?;
        if result.exit_code != Some(0) {
            let message = format!("`{script}` failed in the guest: {}", result.stderr.trim_end());
            return Err(Error::new(Code::GuestFailed, message).hint("try --user root, or another image"));
        }
        let node = result.capture_time.0;
        result.capture_error.map_or(Ok(Ran { answer: took.saturating_sub(node), node }), Err)
    }

    async fn weigh(&mut self, work: &'static str, sandbox: &str) -> Result<()> {
        let usage = self.session.ask(api::Stats { sandbox: sandbox.into() }).await?;
        self.memory.add(work, "host", usage.host_memory);
        self.memory.add(work, "guest", usage.memory);
        Ok(())
    }

    async fn remove(&self, sandbox: &str) -> Result<Duration> {
        Ok(self.time(api::Remove { sandbox: sandbox.into(), force: true, purge: false }).await?.1)
    }

    async fn round(&mut self, round: u32) -> Result<api::SandboxInfo> {
        let (info, ready) = self.time(self.create.clone()).await?;
        let name = info.name.as_str();
        let first = self.run(name, "true").await?;
        self.times.add_with_total("start", &[("ready", ready), ("first command", first.answer)]);
        let again = self.run(name, "true").await?;
        self.times.add_with_total("exec", &[("command", again.answer), ("node", again.node)]);
        let change = self.run(name, &format!("echo {round} >{CHANGE}")).await?;
        self.times.add_with_total("checkpoint", &[("command", change.answer), ("node", change.node)]);
        self.weigh("sandbox", name).await?;

        let (_, back) = self.time(api::Undo { sandbox: name.into(), ..Default::default() }).await?;
        let first = self.run(name, &format!("! test -e {CHANGE}")).await?;
        self.times.add_with_total("undo", &[("ready", back), ("first command", first.answer)]);

        let fork = api::Fork { reference: name.into(), hold: self.create.hold.clone(), ..Default::default() };
        let (forked, ready) = self.time(fork).await?;
        for fork in forked.sandboxes {
            self.weigh("idle fork", &fork.name).await?;
            let first = self.run(&fork.name, "true").await?;
            self.times.add_with_total("fork", &[("ready", ready), ("first command", first.answer)]);
            self.remove(&fork.name).await?;
        }
        let removed = self.remove(name).await?;
        self.times.add("remove", "total", Span(removed));
        Ok(info)
    }
}

impl Perf {
    pub async fn run(self, session: &Session<'_>) -> Result<Status> {
        let Perf { image, rounds, settings } = self;
        let options: Options = settings.options()?;
        if let Some(history @ (History::Off | History::Manual)) = options.history {
            return Err(Error::invalid(format!("with --history {history} a command makes no node to undo"))
                .hint("leave it out, or give files or machine"));
        }
        // Whatever ends this program, the hold takes its sandboxes with it.
        let holder = session.client.hold().await?;
        let hold = Some(holder.id().into());
        let create = api::Create { image: Some(image.clone()), hold, options, ..Default::default() };
        let mut meter = Meter { session, create, times: Samples::default(), memory: Samples::default() };
        let api::SandboxInfo { backend, history, .. } = meter.round(0).await?;
        (meter.times, meter.memory) = Default::default();
        for round in 1..=rounds {
            meter.round(round).await?;
        }
        let (times, memory) = (meter.times.figures(), meter.memory.figures());
        session.out.reply(&Report { image, backend, history, rounds, times, memory }, text);
        Ok(SUCCESS)
    }
}

fn text(report: &Report) -> String {
    fn rows<T>(figures: &[Figure<T>], show: fn(&T) -> String) -> impl Iterator<Item = [String; 4]> {
        figures.iter().map(move |it| [it.work.into(), it.phase.into(), show(&it.median), show(&it.p95)])
    }
    let head = show::fields([
        ("Image", line(&report.image)),
        ("Backend", report.backend.to_string()),
        ("History", report.history.to_string()),
        ("Measured", count(report.rounds, "time")),
    ]);
    let millis = |span: &Span| format!("{:.1} ms", span.0.as_secs_f64() * 1e3);
    let times = table(["TIME", "PHASE", "MEDIAN", "P95"], rows(&report.times, millis));
    let memory = table(["MEMORY", "SIDE", "MEDIAN", "P95"], rows(&report.memory, Size::to_string));
    format!("{head}\n{times}\n{memory}")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn figures_are_measured_values_by_nearest_rank() {
        for (values, expected) in [(1..=1, (1, 1)), (1..=20, (10, 19)), (1..=21, (11, 20))] {
            let mut samples = Samples::default();
            values.rev().for_each(|value| samples.add("work", "phase", value));
            let figures = samples.figures();
            assert_eq!((figures[0].median, figures[0].p95), expected);
        }
    }
}
