//! Sandboxes, their jobs and their logs.

use console::style;
use marcot::api::{
    JobInfo, JobList, LifecycleEvent, LogEntry, LogSource, SandboxInfo, Size, State, Usage, untwin,
};

use super::{Screen, ago, brief, command, fields, line, or_dash, short, table, time, time_and_age};

pub fn names(sandboxes: &[SandboxInfo]) -> String {
    sandboxes.iter().map(|info| line(&info.name) + "\n").collect()
}

pub fn list(sandboxes: &[SandboxInfo]) -> String {
    let row = |info: &SandboxInfo| {
        let (backend, history) = (info.backend.to_string(), info.history.to_string());
        [
            line(&info.name),
            if info.quarantine.is_some() {
                style("quarantined").red().to_string()
            } else {
                state(info.state)
            },
            backend,
            history,
            short(&info.head),
            ago(info.created),
            line(&info.image),
        ]
    };
    table(["NAME", "STATE", "BACKEND", "HISTORY", "HEAD", "CREATED", "IMAGE"], sandboxes.iter().map(row))
}

fn state(state: State) -> String {
    match state {
        State::Running => style(state).green(),
        State::Crashed => style(state).red(),
        State::Stopped => style(state).dim(),
        _ => style(state).yellow(),
    }
    .to_string()
}

pub fn describe(info: &SandboxInfo) -> String {
    fn given(value: &Option<impl ToString>) -> String {
        value.as_ref().map(|value| line(value.to_string())).unwrap_or_default()
    }
    let options = &info.options;
    let pairs = |map: &std::collections::BTreeMap<String, String>| {
        command(&map.iter().map(|(key, value)| format!("{key}={value}")).collect::<Vec<_>>())
    };
    let bound = |bound: Option<u64>| bound.map_or("unlimited".into(), |bound| bound.to_string());
    let limits =
        options.rlimits.iter().map(|it| format!("{}={}:{}", it.name, bound(it.soft), bound(it.hard)));
    fields([
        ("Name", line(&info.name)),
        ("State", format!("{}, since {}", state(info.state), time(info.since))),
        ("Reason", given(&info.reason)),
        ("Quarantine", given(&info.quarantine.as_ref().map(|it| &it.reason))),
        ("Evidence", given(&info.quarantine.as_ref().and_then(|it| it.evidence.as_ref()))),
        ("Backend", info.backend.to_string()),
        ("Image", line(&info.image)),
        ("Created", time_and_age(info.created)),
        ("History", info.history.to_string()),
        ("Head", line(&info.head)),
        ("Base", line(&info.base)),
        ("Supervisor", given(&info.pid)),
        ("Labels", pairs(&info.labels)),
        ("CPUs", given(&options.cpus)),
        ("Memory", given(&options.memory)),
        ("Disk", given(&options.disk)),
        ("Processes", given(&options.pids)),
        ("Ulimits", command(&limits.collect::<Vec<_>>())),
        ("User", given(&options.user)),
        ("Workdir", given(&options.workdir)),
        ("Environment", pairs(&options.env)),
        ("Entrypoint", options.entrypoint.as_deref().map(command).unwrap_or_default()),
        ("Hostname", given(&options.hostname)),
        ("Tmpfs", command(&options.tmpfs)),
        ("Secrets", command(&options.secrets)),
        ("Secret files", command(&options.secret_files)),
        ("Mounts", command(&options.mounts)),
        ("Assets", pairs(&options.assets)),
        ("Model", given(&options.model)),
        ("Net", options.net.unwrap_or_default().to_string()),
        ("Allowed", command(&options.allow)),
        ("Denied", command(&options.deny)),
        ("Ports", command(&options.ports)),
        ("Network", given(&options.network)),
        ("Resolvers", command(&options.dns)),
        ("Connections", given(&options.max_connections)),
        ("Bandwidth", given(&options.bandwidth)),
        ("Idle timeout", given(&options.idle_timeout)),
        ("On idle", given(&options.on_idle)),
        ("Max duration", given(&options.max_duration)),
        ("Max cost", given(&options.max_cost)),
        ("Time to live", given(&options.ttl)),
        ("On expiry", given(&options.on_expiry)),
        ("Expires", info.expires.map(time).unwrap_or_default()),
        ("History limit", given(&options.history_limit)),
        ("Remote", given(&options.remote)),
        ("Ignored", command(&options.ignore)),
        ("Guest history", given(&options.guest_history)),
    ])
}

pub fn usage<'a>(usages: impl Iterator<Item = &'a Usage>) -> String {
    let within =
        |used: Size, limit: Option<Size>| limit.map_or(used.to_string(), |limit| format!("{used} / {limit}"));
    let row = |it: &Usage| {
        let (memory, disk) = (within(it.memory, it.memory_limit), within(it.disk, it.disk_limit));
        let (processes, jobs) = (it.processes.to_string(), it.jobs.to_string());
        [
            line(&it.name),
            it.cpu.to_string(),
            memory,
            it.host_memory.to_string(),
            disk,
            format!("{} / {}", Size(it.traffic.sent), Size(it.traffic.received)),
            processes,
            jobs,
            it.uptime.to_string(),
        ]
    };
    let header =
        ["NAME", "CPU", "MEMORY", "HOST MEMORY", "DISK", "NET OUT / IN", "PROCESSES", "JOBS", "UPTIME"];
    table(header, usages.map(row))
}

pub fn lifecycle(event: &LifecycleEvent) -> Vec<u8> {
    let text = format!("{}  {:11}  {}", style(time(event.time)).dim(), event.kind, line(&event.detail));
    format!("{}\n", text.trim_end()).into()
}

pub fn jobs(list: &JobList) -> String {
    let row = |job: &JobInfo| {
        [
            line(&job.id),
            if job.timed_out { "timed out".into() } else { job.state.to_string() },
            or_dash(job.exit_code),
            ago(job.started),
            Size(job.output_bytes).to_string(),
            or_dash(job.node.as_deref().map(short)),
            brief(&command(&job.command)),
        ]
    };
    table(["JOB", "STATE", "EXIT", "STARTED", "OUTPUT", "NODE", "COMMAND"], list.jobs.iter().map(row))
}

/// Commands' output as it was written, with the other entries on marked lines of their own.
pub struct LogText {
    timestamps: bool,
    screen: Option<Screen>,
    mid_line: bool,
}

impl LogText {
    pub fn new(timestamps: bool, terminal: bool) -> LogText {
        LogText { timestamps, screen: terminal.then(Screen::default), mid_line: false }
    }

    pub fn next(&mut self, entry: &LogEntry) -> Vec<u8> {
        let mut content = untwin(&entry.text, entry.text_base64.as_deref());
        let (mut text, mut prefix) = (Vec::new(), String::new());
        if self.timestamps {
            prefix += &format!("{} ", style(format!("{:.3}", entry.time)).dim());
        }
        if entry.source != LogSource::Output {
            prefix += &format!("{} ", style(format!("[{}]", entry.source)).dim());
            text.extend(std::mem::take(&mut self.mid_line).then_some(b'\n'));
            content.extend((!content.ends_with(b"\n")).then_some(b'\n'));
        }
        if let Some(screen) = &mut self.screen {
            content = screen.next(&content).into();
        }
        for piece in content.split_inclusive(|&byte| byte == b'\n') {
            if !self.mid_line {
                text.extend(prefix.bytes());
            }
            text.extend(piece);
            self.mid_line = !piece.ends_with(b"\n");
        }
        text
    }
}
