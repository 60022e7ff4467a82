//! A sandbox's logs: three files of JSON lines in its directory, so that a chatty command cannot push out the
//! lifecycle events or the connections. When one is full it replaces its `.old`, which bounds both.

use std::fs::File;
use std::io::{self, BufRead, BufReader, Write};
use std::marker::PhantomData;
use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;
use std::sync::{Mutex, PoisonError};
use std::time::Instant;

use marcot_api::{EgressEntry, LifecycleEvent, LifecycleKind, LogEntry, LogSource, Stdio, Timestamp, twin};
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::sandbox::{Dir, Sandbox};

const OUTPUT: &str = "output.jsonl";
const EVENTS: &str = "events.jsonl";
const EGRESS: &str = "egress.jsonl";
const FILE_LIMIT: u64 = 4 << 20;
const MAX_LINE: usize = 4096;
/// Output beyond this many bytes a second, after a burst of as many, is counted but not logged.
const RATE: f64 = (1 << 20) as f64;

struct Appender {
    path: PathBuf,
    open: Option<(File, u64)>,
}

impl Appender {
    /// A log that cannot be written must not fail what it tells of.
    fn append(&mut self, entry: &impl Serialize) {
        if self.try_append(entry).is_err() {
            self.open = None;
        }
    }

    fn try_append(&mut self, entry: &impl Serialize) -> io::Result<()> {
        let mut line = Vec::new();
        let (file, size) = match &mut self.open {
            Some(open) => open,
            None => {
                let file = File::options().append(true).create(true).open(&self.path)?;
                let size = file.metadata()?.len();
                // A crash may have left half a line.
                line.extend((size > 0).then_some(b'\n'));
                self.open.insert((file, size))
            }
        };
        serde_json::to_writer(&mut line, entry)?;
        line.push(b'\n');
        file.write_all(&line)?;
        *size += line.len() as u64;
        if *size > FILE_LIMIT {
            self.open = None;
            std::fs::rename(&self.path, self.path.with_extension("old"))?;
        }
        Ok(())
    }
}

struct Output {
    file: Appender,
    allowance: f64,
    refilled: Instant,
}

pub(crate) struct Logbook {
    name: String,
    output: Mutex<Output>,
    events: Mutex<Appender>,
    egress: Mutex<Appender>,
    /// What the console has written since its last line break. A serial port gives a byte at a time.
    console: Mutex<Vec<u8>>,
}

impl Logbook {
    pub fn new(sandbox: &Sandbox) -> Logbook {
        let appender = |name| Appender { path: sandbox.dir.join(name), open: None };
        let output = Output { file: appender(OUTPUT), allowance: RATE, refilled: Instant::now() };
        Logbook {
            name: sandbox.name.clone(),
            output: output.into(),
            events: appender(EVENTS).into(),
            egress: appender(EGRESS).into(),
            console: Mutex::default(),
        }
    }

    pub fn event(&self, kind: LifecycleKind, detail: impl Into<String>) {
        let event = LifecycleEvent {
            time: Timestamp::now(),
            sandbox: self.name.clone(),
            kind,
            detail: detail.into(),
        };
        self.events.lock().unwrap_or_else(PoisonError::into_inner).append(&event);
    }

    pub fn egress(&self, entry: &EgressEntry) {
        self.egress.lock().unwrap_or_else(PoisonError::into_inner).append(entry);
    }

    /// Logs the console's whole lines, or with `None` what is left.
    pub fn console(&self, data: Option<&[u8]>) {
        let mut pending = self.console.lock().unwrap_or_else(PoisonError::into_inner);
        pending.extend(data.unwrap_or_default());
        let end = match pending.iter().rposition(|byte| *byte == b'\n') {
            _ if data.is_none() || pending.len() > MAX_LINE => pending.len(),
            line_break => line_break.map_or(0, |at| at + 1),
        };
        if end > 0 {
            self.output(None, pending.drain(..end).as_slice());
        }
    }

    /// Logs what a job, or with `None` the console, has written. Returns false if it came too fast.
    pub fn output(&self, job: Option<(&str, Stdio)>, data: &[u8]) -> bool {
        let mut output = self.output.lock().unwrap_or_else(PoisonError::into_inner);
        let earned = std::mem::replace(&mut output.refilled, Instant::now()).elapsed().as_secs_f64() * RATE;
        output.allowance = (output.allowance + earned).min(RATE);
        // Small pieces may run up a debt, so that a flood leaves room for the lines around it.
        let floor = if data.len() <= MAX_LINE { -RATE } else { 0.0 };
        let left = output.allowance - (data.len() + 100) as f64;
        if left < floor {
            return false;
        }
        output.allowance = left;
        let (text, text_base64) = twin(data.to_vec());
        output.file.append(&LogEntry {
            time: Timestamp::now(),
            source: if job.is_some() { LogSource::Output } else { LogSource::Console },
            job: job.map(|(id, _)| id.to_owned()),
            stream: job.map(|(_, stream)| stream),
            text,
            text_base64,
        });
        true
    }
}

/// The event of a crash that the supervisor did not live to log, if the log does not end with one.
pub(crate) fn unlogged_crash(sandbox: &Sandbox, last: Option<&LifecycleEvent>) -> Option<LifecycleEvent> {
    let logged = last.is_some_and(|event| event.kind == LifecycleKind::Crashed);
    (sandbox.record.state == marcot_api::State::Crashed && !logged).then(|| {
        let words = std::fs::read_to_string(sandbox.dir.join("stderr")).unwrap_or_default();
        let reason = sandbox.record.reason.clone().unwrap_or_default();
        let detail = format!("{reason}\n{words}").trim().to_owned();
        LifecycleEvent {
            time: Timestamp::now(),
            sandbox: sandbox.name.clone(),
            kind: LifecycleKind::Crashed,
            detail,
        }
    })
}

pub(crate) fn note_crash(sandbox: &Sandbox) {
    if let Some(event) = unlogged_crash(sandbox, Tail::events(&sandbox.dir).read().last()) {
        Logbook::new(sandbox).event(event.kind, event.detail);
    }
}

/// Reads a log from its start, and later what has been added.
pub(crate) struct Tail<T> {
    path: PathBuf,
    file: Option<BufReader<File>>,
    line: Vec<u8>,
    entries: PhantomData<fn() -> T>,
}

impl Tail<LogEntry> {
    pub fn output(dir: &Dir) -> Self {
        Tail::new(dir.join(OUTPUT))
    }
}

impl Tail<LifecycleEvent> {
    pub fn events(dir: &Dir) -> Self {
        Tail::new(dir.join(EVENTS))
    }
}

impl Tail<EgressEntry> {
    pub fn egress(dir: &Dir) -> Self {
        Tail::new(dir.join(EGRESS))
    }
}

impl<T: DeserializeOwned> Tail<T> {
    fn new(path: PathBuf) -> Tail<T> {
        let file = File::open(path.with_extension("old")).ok().map(BufReader::new);
        Tail { path, file, line: Vec::new(), entries: PhantomData }
    }

    pub fn read(&mut self) -> Vec<T> {
        let inode = |file: &File| file.metadata().map(|metadata| metadata.ino()).ok();
        let current = File::open(&self.path).ok();
        let mut entries = self.drain();
        if let Some(current) = current
            && self.file.as_ref().is_none_or(|file| inode(file.get_ref()) != inode(&current))
        {
            self.line.clear();
            self.file = Some(BufReader::new(current));
            entries.extend(self.drain());
        }
        entries
    }

    fn drain(&mut self) -> Vec<T> {
        let mut entries = Vec::new();
        while let Some(file) = &mut self.file
            && file.read_until(b'\n', &mut self.line).is_ok()
            && self.line.ends_with(b"\n")
        {
            entries.extend(serde_json::from_slice(&self.line).ok());
            self.line.clear();
        }
        entries
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_follower_misses_nothing_across_rotations_and_the_log_stays_bounded() {
        let dir = tempfile::tempdir().unwrap();
        let path = dir.path().join("log");
        let (mut log, mut tail) =
            (Appender { path: path.clone(), open: None }, Tail::<(u32, String)>::new(path));
        let mut seen = Vec::new();
        for number in 0..20 {
            log.append(&(number, "x".repeat(1 << 20)));
            seen.extend(tail.read().into_iter().map(|(number, _)| number));
        }
        assert_eq!(seen, (0..20).collect::<Vec<_>>());
        let size: u64 =
            dir.path().read_dir().unwrap().map(|file| file.unwrap().metadata().unwrap().len()).sum();
        assert!(size < 3 * FILE_LIMIT);
    }
}
