//! The copying thread's dealings with sandboxes and with its caller.

use std::cell::Cell;
use std::io::{self, BufWriter, Read, Write};
use std::time::{Duration, Instant};

use bytes::Bytes;
use marcot_api::{
    Code, Download, Error, Event, FileInfo, FileKind, Input, Place, Progress, Recorded, Result, StatFile,
    Text, Upload, untwin,
};
use tokio::sync::mpsc;

use super::archive::Packer;
use super::rules::{self, Found, Source, Target};
use super::{CHUNK, Item, Kind, Sink};
use crate::Call;
use crate::link::Link;

pub(super) struct Copier {
    link: Link,
    done: Cell<u64>,
    total: Cell<Option<u64>>,
    reported: Cell<Instant>,
}

impl Copier {
    pub(super) fn new(link: Link) -> Copier {
        Copier { link, done: Cell::new(0), total: Cell::new(None), reported: Cell::new(Instant::now()) }
    }

    pub(super) fn expect(&self, total: u64) {
        self.total.set(Some(total));
    }

    fn progress(&self, finished: bool) {
        self.reported.set(Instant::now());
        let (done, total) = (self.done.get(), self.total.get());
        self.link.report(Event::Progress(Progress { task: "Copying".into(), done, total, finished }));
    }

    /// Returns how much was copied.
    pub(super) fn finish(&self) -> u64 {
        self.progress(true);
        self.done.get()
    }

    /// Counts what is read as progress.
    pub(super) fn counted<R: Read>(&self, input: R) -> Counted<'_, R> {
        Counted { copier: self, inner: input }
    }

    /// Counts the content that a sink takes as progress.
    pub(super) fn metered<'a>(&'a self, sink: &'a mut dyn Sink) -> Counted<'a, &'a mut dyn Sink> {
        Counted { copier: self, inner: sink }
    }

    pub(super) fn download(&self, at: Place, source: &Source, follow: bool) -> impl Read + '_ {
        let request = Download {
            at,
            name: Some(Text(source.top().into())),
            follow: follow || source.must_be_directory(),
        };
        self.link.download(request)
    }

    /// Sends a tar to be unpacked in the directory `at`.
    pub(super) fn upload(&self, at: Place, owners: bool) -> Uploading<'_> {
        let call = self.link.client.call(Upload { at, owners, size: self.total.get() });
        Uploading { link: &self.link, input: call.input(), call: Some(call) }
    }

    /// Sends items to the destination `at`.
    pub(super) fn uploader(&self, mut at: Place, source: &Source, owners: bool) -> Result<Uploader<'_>> {
        let slashes = at.path.0.split_off(rules::without_end_slashes(&at.path.0).len());
        let found = self.resolve(&mut at)?;
        let target = Target::new(source, &[at.path.0, slashes].concat(), found);
        at.path = Text(target.directory.clone());
        if found == Found::Nothing && self.stat(&at)?.is_none() {
            return Err(target.no_directory(&target.directory).context(&at.sandbox));
        }
        Ok(Uploader { copier: self, at, owners, target, packer: None })
    }

    /// Follows links at `at`, which lead nowhere but in the guest.
    fn resolve(&self, at: &mut Place) -> Result<Found> {
        const MAX_LINKS: usize = 40;
        for _ in 0..MAX_LINKS {
            let Some(file) = self.stat(at)? else { return Ok(Found::Nothing) };
            let Some(target) = &file.target else {
                return Ok(if file.kind == FileKind::Directory { Found::Directory } else { Found::Other });
            };
            let target = untwin(target, file.target_base64.as_deref());
            let base = if target.starts_with(b"/") {
                Vec::new()
            } else {
                [rules::split(&at.path.0).0, b"/"].concat()
            };
            at.path = Text([&base, rules::without_end_slashes(&target)].concat());
        }
        Err(Error::new(Code::Io, format!("{}:{}: too many levels of links", at.sandbox, at.path)))
    }

    fn stat(&self, at: &Place) -> Result<Option<FileInfo>> {
        match self.link.wait(self.link.client.send(StatFile { at: at.clone(), follow: false })) {
            // Without an errno it is the sandbox or the user that is missing.
            Err(error) if error.code == Code::NotFound && error.errno.is_some() => Ok(None),
            result => result.map(Some),
        }
    }
}

pub(super) struct Counted<'a, T> {
    copier: &'a Copier,
    inner: T,
}

impl<R: Read> Read for Counted<'_, R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        const INTERVAL: Duration = Duration::from_millis(100);
        let length = self.inner.read(buffer)?;
        self.copier.done.set(self.copier.done.get() + length as u64);
        if self.copier.reported.get().elapsed() >= INTERVAL {
            self.copier.progress(false);
        }
        Ok(length)
    }
}

impl Sink for Counted<'_, &mut dyn Sink> {
    fn put(&mut self, item: &Item, content: &mut dyn Read) -> Result<()> {
        if let (Kind::File { size, .. }, true) = (&item.kind, item.names.is_empty()) {
            self.copier.expect(*size);
        }
        self.inner.put(item, &mut self.copier.counted(content))
    }
}

/// Dropped before it is finished, it abandons the upload.
pub(super) struct Uploading<'a> {
    link: &'a Link,
    input: mpsc::Sender<Input>,
    call: Option<Call<Recorded>>,
}

impl Uploading<'_> {
    /// An operation that takes no more input has its reply ready.
    fn send(&mut self, input: Input) -> Result<bool> {
        self.link.wait(async { Ok(self.input.send(input).await.is_ok()) })
    }

    fn reply(&mut self) -> Result<Recorded> {
        let mut call =
            self.call.take().ok_or_else(|| Error::new(Code::Interrupted, "the upload has ended"))?;
        self.link.wait(async {
            while let Some(event) = call.event().await {
                self.link.report(event);
            }
            call.reply().await
        })
    }

    /// Returns the node that it made.
    pub(super) fn finish(mut self) -> Result<Option<String>> {
        self.send(Input::End)?;
        Ok(self.reply()?.node)
    }
}

impl Write for Uploading<'_> {
    fn write(&mut self, data: &[u8]) -> io::Result<usize> {
        if !self.send(Input::Data { data: Bytes::copy_from_slice(data) })? {
            self.reply()?;
            return Err(
                Error::new(Code::GuestFailed, "the sandbox ended the upload before it was complete").into()
            );
        }
        Ok(data.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

pub(super) struct Uploader<'a> {
    copier: &'a Copier,
    at: Place,
    owners: bool,
    target: Target,
    /// The upload starts with the top item: then the rules are known to hold, and a lone file's size.
    packer: Option<Packer<BufWriter<Uploading<'a>>>>,
}

impl Uploader<'_> {
    /// Returns the node that it made.
    pub(super) fn finish(self) -> Result<Option<String>> {
        let Some(packer) = self.packer else { return Ok(None) };
        packer.finish()?.into_inner().map_err(|error| error.into_error())?.finish()
    }
}

impl Sink for Uploader<'_> {
    fn put(&mut self, item: &Item, content: &mut dyn Read) -> Result<()> {
        let packer = match &mut self.packer {
            Some(packer) => packer,
            none => {
                self.target.admit(item)?;
                let upload = self.copier.upload(self.at.clone(), self.owners);
                none.insert(Packer::new(BufWriter::with_capacity(CHUNK, upload)))
            }
        };
        if item.names.is_empty() && self.target.name.is_none() {
            return Ok(());
        }
        packer.add(item, content, |names| self.target.relative(names))
    }
}
