//! Open files. A handle is a path, and a run of reads or writes at adjoining offsets is one operation.

use std::collections::HashMap;

use bytes::Bytes;
use marcot::api::{
    Code, Done, Event, FileInfo, Input, ListFiles, PatchFile, ReadFile, Recorded, SetAttributes,
};
use marcot::{Call, Error, Result};
use russh_sftp::protocol::{FileAttributes, Open, OpenFlags, Read, Write};

use super::{MAX_DATA, Sftp, attributes};

pub const MAX_HANDLES: usize = 1024;
const OWNER_WRITES: u32 = 0o200;

#[derive(Default)]
pub struct Opened {
    pub path: String,
    flags: OpenFlags,
    /// Of a directory: those that have not yet been sent.
    pub entries: Vec<FileInfo>,
    /// A mode that would forbid the writes that follow, and therefore waits for the close.
    last_mode: Option<u32>,
    /// Of a write that has already been acknowledged. Every later write and the close report it.
    failure: Option<Error>,
}

/// Adjoining reads or writes of one handle.
struct Run<R> {
    handle: String,
    /// Where the next one is expected.
    offset: u64,
    /// `None` once a read has reached the file's end.
    call: Option<Call<R>>,
    unread: Bytes,
}

#[derive(Default)]
pub struct Handles {
    open: HashMap<String, Opened>,
    count: u64,
    reading: Option<Run<Done>>,
    writing: Option<Run<Recorded>>,
}

impl Handles {
    pub fn add(&mut self, path: String, entries: Vec<FileInfo>) -> Result<String> {
        if self.open.len() >= MAX_HANDLES {
            return Err(Error::new(Code::LimitExceeded, format!("{MAX_HANDLES} files are open")));
        }
        self.count += 1;
        self.open.insert(self.count.to_string(), Opened { path, entries, ..Opened::default() });
        Ok(self.count.to_string())
    }

    pub fn get(&mut self, handle: &str) -> Result<&mut Opened> {
        self.open.get_mut(handle).ok_or_else(|| Error::invalid("no such file is open"))
    }

    pub fn follow_rename(&mut self, from: &str, to: &str) {
        for opened in self.open.values_mut() {
            if let Some(rest) =
                opened.path.strip_prefix(from).filter(|it| it.is_empty() || it.starts_with('/'))
            {
                opened.path = format!("{to}{rest}");
            }
        }
    }

    /// Ends the run, so that what follows sees all that was written, and nothing that was read ahead.
    pub async fn flush(&mut self) {
        self.reading = None;
        let Some(Run { handle, call: Some(call), .. }) = self.writing.take() else { return };
        _ = call.input().send(Input::End).await;
        if let (Err(error), Ok(opened)) = (call.reply().await, self.get(&handle)) {
            opened.failure.get_or_insert(error);
        }
    }
}

impl Sftp<'_> {
    pub async fn open(&mut self, Open { filename, pflags, attrs, .. }: Open) -> Result<String> {
        let (login, has) = (self.login, |flag| pflags.contains(flag));
        let (at, mut last_mode) = (login.at(&filename), None);
        if has(OpenFlags::WRITE) || has(OpenFlags::CREATE) {
            let mode = attrs.permissions.map_or(0o666, |mode| mode & 0o7777);
            if has(OpenFlags::CREATE)
                && mode & OWNER_WRITES == 0
                && login.stat(&filename, true).await.is_err()
            {
                last_mode = Some(mode & !0o022);
            }
            let create = has(OpenFlags::CREATE).then_some(mode | OWNER_WRITES);
            let (if_absent, truncate) =
                (create.is_some() && has(OpenFlags::EXCLUDE), has(OpenFlags::TRUNCATE));
            self.change(PatchFile { at, offset: Some(0), create, if_absent, truncate }).await?;
        } else {
            login.client.send(ReadFile { at, offset: 0, length: Some(0) }).await?;
        }
        let handle = self.handles.add(login.absolute(&filename), Vec::new())?;
        let opened = self.handles.get(&handle)?;
        (opened.flags, opened.last_mode) = (pflags, last_mode);
        Ok(handle)
    }

    pub async fn close(&mut self, handle: &str) -> Result<()> {
        let Opened { path, last_mode, failure, .. } = std::mem::take(self.handles.get(handle)?);
        self.handles.open.remove(handle);
        if let mode @ Some(_) = last_mode {
            let at = self.login.at(&path);
            self.change(SetAttributes { at, follow: true, mode, ..SetAttributes::default() }).await?;
        }
        failure.map_or(Ok(()), Err)
    }

    pub async fn set_open(&mut self, handle: &str, attrs: &FileAttributes) -> Result<()> {
        let opened = self.handles.get(handle)?;
        let mut set = attributes::setting(self.login.at(&opened.path), true, attrs);
        if let Some(mode) = set.mode.filter(|_| opened.flags.contains(OpenFlags::WRITE)) {
            (opened.last_mode, set.mode) =
                ((mode & OWNER_WRITES == 0).then_some(mode), Some(mode | OWNER_WRITES));
        }
        self.change(set).await
    }

    /// Nothing means the file's end.
    pub async fn read(&mut self, Read { handle, offset, len, .. }: Read) -> Result<Vec<u8>> {
        let continues = |run: &Run<Done>| {
            run.handle == handle && (run.offset == offset || (run.call.is_none() && run.offset < offset))
        };
        let mut run = match self.handles.reading.take().filter(continues) {
            Some(run) => run,
            None => {
                self.handles.flush().await;
                let at = self.login.at(&self.handles.get(&handle)?.path);
                let call = Some(self.login.client.call(ReadFile { at, offset, length: None }));
                Run { handle, offset, call, unread: Bytes::new() }
            }
        };
        let (mut data, length) = (Vec::new(), MAX_DATA.min(len as usize));
        while data.len() < length {
            if run.unread.is_empty() {
                let Some(call) = &mut run.call else { break };
                match call.event().await {
                    Some(Event::Data { data }) => run.unread = data,
                    Some(_) => {}
                    None => _ = run.call.take().expect("it was just read").reply().await?,
                }
            }
            data.extend_from_slice(&run.unread.split_to(run.unread.len().min(length - data.len())));
        }
        run.offset = run.offset.saturating_add(data.len() as u64);
        // The end is told from memory only to the requests that were sent ahead; the file may grow.
        if !data.is_empty() || run.offset != offset {
            self.handles.reading = Some(run);
        }
        Ok(data)
    }

    pub async fn write(&mut self, Write { handle, offset, data, .. }: Write) -> Result<()> {
        if !self.handles.writing.as_ref().is_some_and(|run| run.handle == handle && run.offset == offset) {
            self.handles.flush().await;
            let Opened { path, flags, failure, .. } = self.handles.get(&handle)?;
            failure.clone().map_or(Ok(()), Err)?;
            if !flags.contains(OpenFlags::WRITE) {
                return Err(Error::new(Code::PermissionDenied, format!("{path} is open only for reading")));
            }
            let (at, start) = (self.login.at(path), (!flags.contains(OpenFlags::APPEND)).then_some(offset));
            let call = Some(self.begin(PatchFile { at, offset: start, ..PatchFile::default() }).await);
            self.handles.writing = Some(Run { handle: handle.clone(), offset, call, unread: Bytes::new() });
        }
        let Some(Run { offset, call: Some(call), .. }) = &mut self.handles.writing else { return Ok(()) };
        *offset = offset.saturating_add(data.len() as u64);
        let input = call.input();
        let taken = tokio::select! {
            sent = input.send(Input::Data { data: data.into() }) => sent.is_ok(),
            () = async { while call.event().await.is_some() {} } => false,
        };
        self.touch();
        if !taken {
            self.handles.flush().await;
        }
        self.handles.get(&handle)?.failure.clone().map_or(Ok(()), Err)
    }

    pub async fn open_dir(&mut self, path: &str) -> Result<String> {
        let list = self.login.client.send(ListFiles { at: self.login.at(path), depth: None }).await?;
        if list.truncated {
            return Err(Error::new(Code::LimitExceeded, format!("{path} has too many entries to list")));
        }
        self.handles.add(self.login.absolute(path), list.entries)
    }
}
