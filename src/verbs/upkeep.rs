//! Keeping sandboxes, and marcot itself, running.

use std::ffi::OsString;
use std::path::PathBuf;

use clap::{Args, Subcommand};
use marcot::api::{self, RestartPolicy, Result, Span, Unit};

use crate::args::one_of;
use crate::output::Envelope;
use crate::session::Session;
use crate::{FAILURE, SUCCESS, Status};

const SUPERVISE: &str = "\
It runs in the foreground, and ending it leaves the sandbox as it is. A sandbox that you stop stays stopped.

Examples:
  marcot run -d --name web -p 8080:80 nginx && marcot supervise web --health-port 80
  marcot supervise box --restart always -- python3 worker.py
  marcot supervise web --health-cmd 'wget -qO- localhost/ready' --install";

const UPGRADE: &str = "\
Without a source it only switches what still runs a replaced program, as after a package manager's upgrade.

Examples:
  marcot upgrade https://releases.example.com/marcot --key marcot.pub
  marcot upgrade /mnt/releases --key marcot.pub --every 1h
  apt install ./marcot.deb && marcot upgrade";

const HEALTH: &str = "Health";

#[derive(Subcommand)]
#[command(defer = true)]
#[allow(clippy::large_enum_variant, reason = "there is one for each process")]
pub enum Verb {
    /// Start a sandbox, and restart it when it fails
    #[command(after_help = SUPERVISE)]
    Supervise(Supervise),
    /// Switch to a newer release, keeping all that runs
    #[command(after_help = UPGRADE)]
    Upgrade(Upgrade),
}

#[derive(Args)]
pub struct Supervise {
    /// The sandbox's name
    sandbox: String,
    /// What to run after each start [default: the command of the `run` that made it]
    #[arg(last = true, value_name = "CMD")]
    command: Vec<OsString>,
    /// Restart after a crash, bad health or a failed command; also after one that succeeded; or not at all
    #[arg(long, value_name = "WHEN", default_value = "on-failure")]
    #[arg(value_parser = one_of::<RestartPolicy>(&["on-failure", "always", "never"]))]
    restart: RestartPolicy,
    /// Give up after so many restarts in a row
    #[arg(long, value_name = "N")]
    max_restarts: Option<u32>,
    /// The pause before a restart, which doubles with each in a row [default: 1s]
    #[arg(long, value_name = "DURATION")]
    backoff: Option<Span>,
    /// The longest pause; working for this long ends the row [default: 1m]
    #[arg(long, value_name = "DURATION")]
    max_backoff: Option<Span>,
    /// Write and enable a systemd unit that does this from the host's start on, and print its file
    #[arg(long, group = "unit")]
    install: bool,
    /// Remove that unit
    #[arg(long, group = "unit")]
    uninstall: bool,
    /// Where the unit is [default: /etc/systemd/system for root, else ~/.config/systemd/user]
    #[arg(long, value_name = "DIR", requires = "unit")]
    unit_dir: Option<PathBuf>,
    /// A line of shell that exits with 0 while the sandbox is healthy
    #[arg(long, value_name = "LINE", help_heading = HEALTH)]
    health_cmd: Option<String>,
    /// A TCP port of the guest that takes connections while the sandbox is healthy
    #[arg(long, value_name = "PORT", help_heading = HEALTH)]
    health_port: Option<u16>,
    /// The time between checks [default: 10s]
    #[arg(long, value_name = "DURATION", help_heading = HEALTH)]
    health_interval: Option<Span>,
    /// How long a check may take [default: 30s]
    #[arg(long, value_name = "DURATION", help_heading = HEALTH)]
    health_timeout: Option<Span>,
    /// So many failed checks in a row make it unhealthy [default: 3]
    #[arg(long, value_name = "N", help_heading = HEALTH)]
    health_retries: Option<u32>,
    /// For this long after a start, failed checks do not count until one has passed
    #[arg(long, value_name = "DURATION", help_heading = HEALTH)]
    health_start_period: Option<Span>,
}

#[derive(Args)]
pub struct Upgrade {
    /// The URL or the directory of a release
    #[arg(env = "MARCOT_RELEASES", hide_env_values = true)]
    source: Option<String>,
    /// The minisign public key that the release must be signed with, or its file
    #[arg(long, env = "MARCOT_RELEASE_KEY", hide_env_values = true)]
    key: Option<String>,
    /// Print the version that the source offers, and change nothing
    #[arg(long, conflicts_with = "every")]
    check: bool,
    /// Keep running, and look again after this long
    #[arg(long, value_name = "DURATION")]
    every: Option<Span>,
    /// How long to keep trying with a sandbox that is busy [default: 1m]
    #[arg(long, value_name = "DURATION")]
    wait: Option<Span>,
}

impl Verb {
    pub async fn run(self, session: &Session<'_>) -> Result<Status> {
        match self {
            Verb::Supervise(it) => it.run(session).await,
            Verb::Upgrade(it) => it.run(session).await,
        }
    }
}

impl Supervise {
    async fn run(self, session: &Session<'_>) -> Result<Status> {
        let program = std::env::current_exe()?;
        // By its path, so that a restart after an upgrade gets the new one.
        marcot::use_program(&program);
        let unit = Unit { program, dir: self.unit_dir, remove: self.uninstall };
        let request = api::Supervise {
            sandbox: self.sandbox,
            command: self.command.into_iter().map(Into::into).collect(),
            restart: self.restart,
            max_restarts: self.max_restarts,
            backoff: self.backoff,
            max_backoff: self.max_backoff,
            health_command: self.health_cmd,
            health_port: self.health_port,
            health_interval: self.health_interval,
            health_timeout: self.health_timeout,
            health_retries: self.health_retries,
            health_start_period: self.health_start_period,
            unit: (self.install || self.uninstall).then_some(unit),
        };
        let file = |it: &api::Supervised| it.unit.as_ref().map(|file| format!("{}\n", file.display()));
        session.print(request, |reply| file(reply).unwrap_or_default()).await
    }
}

impl Upgrade {
    async fn run(self, session: &Session<'_>) -> Result<Status> {
        let (Upgrade { source, key, check, every, wait }, out) = (self, session.out);
        let done = session
            .ask(api::Upgrade { program: std::env::current_exe()?, source, key, check, every, wait })
            .await?;
        let error = done.failures.first();
        if out.json {
            out.envelope(&Envelope { ok: error.is_none(), data: Some(&done), error });
        } else {
            done.failures.iter().for_each(|error| out.error(error));
            out.write(format!("{}\n", done.offered.as_ref().unwrap_or(&done.version)));
        }
        Ok(if error.is_none() { SUCCESS } else { FAILURE })
    }
}
