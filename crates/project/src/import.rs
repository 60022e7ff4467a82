//! Lists files of the host, and sends the store those that it lacks.

use std::collections::HashMap;
use std::fs::File;
use std::io::{self, BufWriter, Read, Write};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, Instant};

use bytes::Bytes;
use marcot::Client;
use marcot::link::{Link, in_background};
use marcot_api::{
    Code, Error, Event, FileKind, Import, ImportEntry, Imported, Input, Options, Progress, Result,
    SecretSource, Text, Timestamp,
};
use rustix::fs::{FileType, Stat};
use tokio::sync::mpsc;

use crate::host::{Dir, as_path, join, kind, parents};

const CHUNK: usize = 256 << 10;
/// Another import of the same source may get between two rounds.
const ROUNDS: usize = 5;

/// Makes a file, once, and only if it is asked for.
pub(crate) type Maker = Arc<dyn Fn() -> Result<PathBuf> + Send + Sync>;

pub(crate) enum Content {
    None,
    /// The file at this path of the directory, and its size.
    Host(Dir, Vec<u8>, u64),
    Bytes(Vec<u8>),
    Made(Maker),
}

/// Files in the store, for an [`Include`](marcot_api::Include).
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Stored {
    pub tree: String,
    /// A hash of paths, modes and content, on which times have no effect.
    pub digest: String,
}

/// Puts these `paths` of `dir` into the store, with the directories that lead to them, and follows no link. What
/// has not changed since the last import of this `source`, which is any name, is not read.
pub async fn import(
    client: &Client,
    source: String,
    dir: PathBuf,
    paths: Vec<PathBuf>,
    report: impl FnMut(Event) + Send,
) -> Result<Stored> {
    in_background(client, report, move |link| {
        let (dir, mut files) = (Dir::open(&dir)?, Files::default());
        for path in paths {
            files.add(&dir, &Text::from(path).0, b"")?;
        }
        files.send(link, &source, dir.path())
    })
    .await
}

/// What changes whenever a file does. One that changed a moment ago has none, since it could change again within
/// the same tick of the file system's clock.
pub(crate) fn stamp(stat: &Stat) -> Option<String> {
    let changed = time(stat.st_ctime, stat.st_ctime_nsec);
    let tick = Duration::from_millis(if stat.st_ctime_nsec == 0 { 2000 } else { 20 });
    let Stat { st_ino, st_size, st_mtime, .. } = stat;
    (changed < Timestamp::now() - tick)
        .then(|| format!("{st_ino:x} {st_size:x} {st_mtime:x} {:x}", changed.as_nanosecond()))
}

fn time(seconds: i64, nanos: impl TryInto<i32>) -> Timestamp {
    Timestamp::new(seconds, nanos.try_into().unwrap_or(0)).unwrap_or_default()
}

#[derive(Default)]
pub(crate) struct Files {
    pub entries: Vec<ImportEntry>,
    pub contents: Vec<Content>,
    /// Each path so far, and whether it is a directory.
    listed: HashMap<Vec<u8>, bool>,
}

impl Files {
    fn push(&mut self, entry: ImportEntry, content: Content) {
        self.listed.insert(entry.path.0.clone(), entry.kind == FileKind::Directory);
        self.entries.push(entry);
        self.contents.push(content);
    }

    /// Lists `path` of `dir` and its parents below `under`, and says whether it is a directory. What is missing,
    /// lies behind a link, or is no file, directory or link, is left out.
    pub fn add(&mut self, dir: &Dir, path: &[u8], under: &[u8]) -> Result<bool> {
        let name = join(under, path);
        if let Some(&is_dir) = self.listed.get(&name) {
            return Ok(is_dir);
        }
        if !path.is_empty() && !self.add(dir, parents(path).next_back().unwrap_or_default(), under)? {
            return Ok(false);
        }
        let Some(stat) = dir.stat(path)? else { return Ok(false) };
        let (kind, stamp, target, content) = match kind(&stat) {
            FileType::Directory => (FileKind::Directory, None, None, Content::None),
            FileType::Symlink => (FileKind::Symlink, None, Some(Text(dir.target(path)?)), Content::None),
            FileType::RegularFile => {
                let content = Content::Host(dir.clone(), path.into(), stat.st_size.cast_unsigned());
                (FileKind::File, stamp(&stat), None, content)
            }
            _ => return Ok(false),
        };
        let (mode, modified) = (stat.st_mode & 0o7777, time(stat.st_mtime, stat.st_mtime_nsec));
        self.push(ImportEntry { path: Text(name), kind, mode, modified, stamp, target }, content);
        Ok(kind == FileKind::Directory)
    }

    /// Lists what the host has no file for: a directory, or with content a file. Its time is always the same.
    pub fn make(&mut self, path: &[u8], stamp: Option<String>, content: Content) {
        const YEAR_2000: Timestamp = Timestamp::constant(946_684_800, 0);
        if let Some(parent) = parents(path).next_back().filter(|parent| !self.listed.contains_key(*parent)) {
            self.make(parent, None, Content::None);
        }
        let (kind, mode) = match content {
            Content::None => (FileKind::Directory, 0o755),
            _ => (FileKind::File, 0o644),
        };
        let path = Text(path.into());
        self.push(ImportEntry { path, kind, mode, modified: YEAR_2000, stamp, target: None }, content);
    }

    /// Fails if one of them is where a secret comes from.
    pub fn refuse_secrets(&self, options: &Options) -> Result<()> {
        for secret in options.all_secrets()? {
            if let SecretSource::File(path) | SecretSource::Dotenv { path, .. } = &secret.source
                && let Ok(path) = path.canonicalize()
                && self
                    .contents
                    .iter()
                    .any(|it| matches!(it, Content::Host(dir, name, _) if dir.join(name) == path))
            {
                let message =
                    format!("the guest would get {}, which holds the secret {}", path.display(), secret.name);
                return Err(
                    Error::invalid(message).hint("move it elsewhere, or for --repo add it to .gitignore")
                );
            }
        }
        Ok(())
    }

    /// `purpose` and `origin` name the source.
    pub fn send(&self, link: &Link, purpose: &str, origin: &Path) -> Result<Stored> {
        let host = rustix::system::uname();
        let source = format!("{purpose} {}:{}", host.nodename().to_string_lossy(), origin.display());
        let unstamped =
            (0..).zip(&self.entries).filter(|(_, it)| it.kind == FileKind::File && it.stamp.is_none());
        let mut sending: Vec<u32> = unstamped.map(|(index, _)| index).collect();
        for _ in 0..ROUNDS {
            // What has to be made goes last, and is made meanwhile.
            let content = |index: &u32| self.contents.get(*index as usize).unwrap_or(&Content::None);
            sending.sort_by_key(|index| matches!(content(index), Content::Made(_)));
            let contents: Vec<_> = sending.iter().map(content).collect();
            let request =
                Import { source: source.clone(), entries: self.entries.clone(), sending: sending.clone() };
            let call = link.client.call(request);
            let mut upload = BufWriter::with_capacity(CHUNK, Upload { link, input: call.input() });
            let sent = std::thread::scope(|scope| {
                scope.spawn(|| {
                    for content in &contents {
                        if let Content::Made(make) = content {
                            _ = make();
                        }
                    }
                });
                pour(link, &contents, &mut upload)
            });
            // An operation that takes no more input has its reply ready.
            sent.or_else(|error| if call.input().is_closed() { Ok(()) } else { Err(error) })?;
            match link.wait(call.reply())? {
                Imported::Stored { tree, digest } => return Ok(Stored { tree, digest }),
                Imported::Wanted { entries } => sending.extend(entries),
            }
        }
        Err(Error::new(Code::Busy, format!("other imports of {} kept getting in the way", origin.display()))
            .hint("try again"))
    }
}

fn pour(link: &Link, contents: &[&Content], out: &mut BufWriter<Upload>) -> Result<()> {
    const INTERVAL: Duration = Duration::from_millis(100);
    let size = |content: &Content| if let Content::Host(.., size) = content { *size } else { 0 };
    let total = Some(contents.iter().map(|content| size(content)).sum());
    let progress = |done, finished| {
        link.report(Event::Progress(Progress { task: "reading files".into(), done, total, finished }));
    };
    let (mut done, mut reported, mut buffer) = (0, Instant::now(), vec![0; CHUNK]);
    for content in contents {
        let (mut from, mut left, path): (Box<dyn Read>, _, &[u8]) = match content {
            Content::Host(dir, path, _) => {
                dir.file(path).map(|(file, size)| (Box::new(file) as _, size, &path[..]))?
            }
            Content::Bytes(bytes) => (Box::new(&bytes[..]), bytes.len() as u64, b""),
            Content::Made(make) => {
                let file = File::open(make()?)?;
                let size = file.metadata()?.len();
                (Box::new(file), size, b"")
            }
            Content::None => return Err(Error::internal("the content of no file is wanted")),
        };
        out.write_all(&left.to_be_bytes())?;
        while left > 0 {
            let piece = &mut buffer[..usize::try_from(left).map_or(CHUNK, |left| left.min(CHUNK))];
            from.read_exact(piece).map_err(|error| {
                match error.kind() {
                    io::ErrorKind::UnexpectedEof => Error::new(Code::Conflict, "it shrank while it was read")
                        .hint("stop what writes there, and try again"),
                    _ => error.into(),
                }
                .context(as_path(path).display())
            })?;
            out.write_all(piece)?;
            left -= piece.len() as u64;
            done += piece.len() as u64 * u64::from(!path.is_empty());
            if reported.elapsed() >= INTERVAL {
                reported = Instant::now();
                progress(done, false);
            }
        }
    }
    progress(done, true);
    out.flush()?;
    out.get_ref().send(Input::End)
}

struct Upload<'a> {
    link: &'a Link,
    input: mpsc::Sender<Input>,
}

impl Upload<'_> {
    fn send(&self, input: Input) -> Result<()> {
        self.link.wait(async { self.input.send(input).await.map_err(Error::internal) })
    }
}

impl Write for Upload<'_> {
    fn write(&mut self, data: &[u8]) -> io::Result<usize> {
        self.send(Input::Data { data: Bytes::copy_from_slice(data) })?;
        Ok(data.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
