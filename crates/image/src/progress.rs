//! Tells the caller how far a transfer has come.

use std::io::{self, Read, Write};
use std::time::{Duration, Instant};

use marcot_api::{Event, Progress, Reporter};

const INTERVAL: Duration = Duration::from_millis(100);

/// Counts what is read or written through it. The task is finished when this is dropped.
pub struct Metered<T> {
    inner: T,
    report: Reporter,
    progress: Progress,
    last: Instant,
}

impl<T> Metered<T> {
    pub fn new(inner: T, report: &Reporter, task: String, total: Option<u64>) -> Metered<T> {
        let progress = Progress { task, done: 0, total, finished: false };
        report(Event::Progress(progress.clone()));
        Metered { inner, report: report.clone(), progress, last: Instant::now() }
    }

    fn count(&mut self, length: usize) -> usize {
        self.progress.done += length as u64;
        if self.last.elapsed() >= INTERVAL {
            self.last = Instant::now();
            (self.report)(Event::Progress(self.progress.clone()));
        }
        length
    }
}

impl<T> Drop for Metered<T> {
    fn drop(&mut self) {
        (self.report)(Event::Progress(Progress { finished: true, ..self.progress.clone() }));
    }
}

impl<T: Read> Read for Metered<T> {
    fn read(&mut self, into: &mut [u8]) -> io::Result<usize> {
        self.inner.read(into).map(|length| self.count(length))
    }
}

impl<T: Write> Write for Metered<T> {
    fn write(&mut self, data: &[u8]) -> io::Result<usize> {
        self.inner.write(data).map(|length| self.count(length))
    }

    fn flush(&mut self) -> io::Result<()> {
        self.inner.flush()
    }
}
