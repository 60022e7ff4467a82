//! The jobs that can be asked for again, in a file that no undo and no restart touches.

use std::collections::{HashMap, HashSet};
use std::io::{self, BufRead, BufReader, Write};
use std::path::PathBuf;

use marcot_api::{ExecResult, JobInfo, Result, Span, Timestamp};
use serde::{Deserialize, Serialize};

/// A line of the file. The last one for an id counts.
#[derive(Clone, Serialize, Deserialize)]
pub(super) struct Entry {
    pub info: JobInfo,
    /// Of the command, which an id is good for alone.
    pub digest: Option<String>,
    pub timeout: Option<Span>,
    pub ended: Option<(Timestamp, Result<ExecResult>)>,
    pub acknowledged: bool,
    /// It turned out not to start, so its id is free.
    pub void: bool,
}

pub(super) struct Ledger {
    path: PathBuf,
    ids: HashSet<String>,
}

impl Ledger {
    /// Also returns the entries for which `wanted` holds.
    pub fn open(path: PathBuf, wanted: impl Fn(&Entry) -> bool) -> (Ledger, Vec<Entry>) {
        let mut ledger = Ledger { path, ids: HashSet::new() };
        let mut entries = HashMap::new();
        for entry in ledger.entries() {
            let id = entry.info.id.clone();
            entries.remove(&id);
            entries.extend((!entry.void && wanted(&entry)).then(|| (id.clone(), entry)));
            ledger.ids.insert(id);
        }
        (ledger, entries.into_values().collect())
    }

    fn entries(&self) -> impl Iterator<Item = Entry> + use<> {
        let lines =
            std::fs::File::open(&self.path).into_iter().flat_map(|file| BufReader::new(file).split(b'\n'));
        lines.map_while(io::Result::ok).filter_map(|line| serde_json::from_slice(&line).ok())
    }

    pub fn find(&self, id: &str) -> Option<Entry> {
        self.ids.get(id)?;
        self.entries().filter(|entry| entry.info.id == id).last().filter(|entry| !entry.void)
    }

    pub fn append(&mut self, entry: &Entry) -> io::Result<()> {
        // The line break comes first, to close what a crash may have left of the line before.
        let mut line = vec![b'\n'];
        serde_json::to_writer(&mut line, entry)?;
        fs_err::File::options().append(true).create(true).open(&self.path)?.write_all(&line)?;
        self.ids.insert(entry.info.id.clone());
        Ok(())
    }
}

#[cfg(test)]
#[path = "../models/jobs.rs"]
mod model;
