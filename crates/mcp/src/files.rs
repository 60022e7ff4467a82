//! Tools that read and write files.

use base64::prelude::{BASE64_STANDARD, Engine};
use marcot::api::{
    Code, Event, FileInfo, FileKind, Input, ListFiles, Place, ReadFile, Size, StatFile, WriteFile,
};
use marcot::{Error, Result};
use rmcp::model::ContentBlock;
use schemars::JsonSchema;
use serde::Deserialize;
use sha2::{Digest, Sha256};

use crate::clip::{clip, count, short};
use crate::tool::{Tool, Turn};

/// Of a reply.
const MAX_TEXT: usize = 24_000;
const MAX_PICTURE: usize = 3 << 20;
/// Of a file that is read or edited.
const MAX_FILE: u64 = 32 << 20;
const PICTURES: [(&[u8], &str); 3] =
    [(b"\x89PNG", "image/png"), (b"\xff\xd8\xff", "image/jpeg"), (b"GIF8", "image/gif")];

impl Turn {
    async fn place(&self, sandbox: &str, path: &str) -> Result<Place> {
        Ok(Place { sandbox: self.sandbox(sandbox).await?.name, path: path.into(), user: None })
    }

    async fn read(&self, at: Place) -> Result<Vec<u8>> {
        let path = at.path.clone();
        let (mut call, mut content) =
            (self.client().call(ReadFile { at, ..ReadFile::default() }), Vec::new());
        while let Some(event) = call.event().await {
            if let Event::Data { data } = event {
                content.extend_from_slice(&data);
            }
            if content.len() as u64 > MAX_FILE {
                return Err(Error::new(
                    Code::LimitExceeded,
                    format!("{path} is larger than {}", Size(MAX_FILE)),
                )
                .hint("use `run` with head, grep or sed"));
            }
        }
        call.reply().await.map(|_| content)
    }

    /// Says what was written.
    async fn write(&self, request: WriteFile, content: String) -> Result<String> {
        let (path, call) = (request.at.path.clone(), self.client().call(request));
        for input in [Input::Data { data: content.into() }, Input::End] {
            // If it takes no more, its reply says why.
            let _ = call.input().send(input).await;
        }
        let written = call.reply().await?;
        let node = written.node.map(|node| format!("; node {}", short(&node))).unwrap_or_default();
        Ok(format!("{path} ({}){node}", count(written.size, "byte")))
    }
}

/// Read a text file in a sandbox, see a PNG, JPEG or GIF picture, or list a directory. A long file comes a part
/// at a time.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Read {
    /// The sandbox's name.
    sandbox: String,
    /// Absolute, or from the sandbox's directory.
    path: String,
    /// The first line to show. Default: 1.
    start_line: Option<usize>,
    /// The most lines to show. Default: as many as fit.
    lines: Option<usize>,
}

fn entry(file: &FileInfo) -> String {
    let name = file.path.path.rsplit('/').next().unwrap_or_default();
    match (file.kind, &file.target) {
        (_, Some(target)) => format!("{name} -> {target}\n"),
        (FileKind::Directory, _) => format!("{name}/\n"),
        _ => format!("{name} ({})\n", Size(file.size)),
    }
}

/// The lines from `first` on that fit, and where to go on.
fn part(text: &str, first: usize, most: usize) -> Result<String> {
    let (total, mut shown, mut last) = (text.lines().count(), String::new(), first - 1);
    if first > total {
        return Err(Error::invalid(format!("the file has only {}", count(total as u64, "line"))));
    }
    for line in text.split_inclusive('\n').skip(last).take(most) {
        if !shown.is_empty() && shown.len() + line.len() > MAX_TEXT {
            break;
        }
        shown += &clip(line, MAX_TEXT);
        last += 1;
    }
    if (first, last) != (1, total) {
        let more = if last < total { format!("; go on with start_line {}", last + 1) } else { String::new() };
        shown = format!(
            "{}\n[lines {first} to {last} of {total}{more}]",
            shown.strip_suffix('\n').unwrap_or(&shown)
        );
    }
    Ok(shown)
}

impl Tool for Read {
    async fn run(self, turn: &Turn) -> Result<String> {
        let at = turn.place(&self.sandbox, &self.path).await?;
        if turn.ask(StatFile { at: at.clone(), follow: true }).await?.kind == FileKind::Directory {
            let entries: String =
                turn.ask(ListFiles { at, depth: None }).await?.entries.iter().map(entry).collect();
            return Ok(if entries.is_empty() {
                "[an empty directory]".into()
            } else {
                clip(entries.trim_end(), MAX_TEXT)
            });
        }
        let content = turn.read(at).await?;
        let size = Size(content.len() as u64);
        match PICTURES.iter().find(|(start, _)| content.starts_with(start)) {
            Some((_, kind)) if content.len() <= MAX_PICTURE => {
                turn.add(ContentBlock::image(BASE64_STANDARD.encode(content), *kind));
                Ok(format!("[{kind}, {size}]"))
            }
            _ if content.is_empty() => Ok("[an empty file]".into()),
            _ if content.contains(&0) => Ok(format!("[a binary file of {size}; examine it with `run`]")),
            _ => {
                let (first, most) =
                    (self.start_line.unwrap_or(1).max(1), self.lines.unwrap_or(usize::MAX).max(1));
                part(&String::from_utf8_lossy(&content), first, most)
            }
        }
    }
}

/// Make or replace a text file in a sandbox, with any directories that it needs.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Write {
    /// The sandbox's name.
    sandbox: String,
    /// Absolute, or from the sandbox's directory.
    path: String,
    /// All that the file is to hold.
    content: String,
}

impl Tool for Write {
    async fn run(self, turn: &Turn) -> Result<String> {
        let at = turn.place(&self.sandbox, &self.path).await?;
        Ok(format!(
            "Wrote {}",
            turn.write(WriteFile { at, parents: true, ..Default::default() }, self.content).await?
        ))
    }
}

/// Replace a piece of text in a file in a sandbox. It changes nothing unless the piece occurs exactly once, or
/// `all` is set.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Edit {
    /// The sandbox's name.
    sandbox: String,
    /// Absolute, or from the sandbox's directory.
    path: String,
    /// Exactly as it is in the file, with its white space.
    old: String,
    /// What takes its place.
    new: String,
    /// Replace it wherever it occurs.
    #[serde(default)]
    all: bool,
}

impl Tool for Edit {
    async fn run(self, turn: &Turn) -> Result<String> {
        let (at, Edit { path, old, new, .. }) = (turn.place(&self.sandbox, &self.path).await?, &self);
        let text = String::from_utf8(turn.read(at.clone()).await?);
        let text =
            text.map_err(|_| Error::invalid(format!("{path} is not UTF-8")).hint("change it with `run`"))?;
        let places = text.matches(old).count() as u64;
        if old.is_empty() || places == 0 {
            return Err(Error::invalid(format!("`old` is not in {path}"))
                .hint("read the file, and copy the text exactly"));
        } else if places > 1 && !self.all {
            return Err(Error::invalid(format!("`old` is in {path} {places} times"))
                .hint("add the lines around it, or set `all`"));
        } else if places.saturating_mul(new.len() as u64) > MAX_FILE {
            return Err(Error::new(
                Code::LimitExceeded,
                format!("{path} would grow by over {}", Size(MAX_FILE)),
            ));
        }
        let request =
            WriteFile { at, if_sha256: Some(format!("{:x}", Sha256::digest(&text))), ..Default::default() };
        Ok(format!(
            "Made {} in {}",
            count(places, "replacement"),
            turn.write(request, text.replace(old, new)).await?
        ))
    }
}
