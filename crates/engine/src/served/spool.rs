//! Lets the call's own data stand in for a file of the host: its input for one that is read, and its events for
//! one that is written.

use std::io::Write;
use std::path::{Path, PathBuf};
use std::time::Duration;

use marcot_api::{Error, Input, KernelInstall, KernelSource, Request, Result};
use serde_json::Value;

use crate::io::caller_left;
use crate::{Engine, Io, random_hex};

/// The path that means the call's data.
pub const STREAM: &str = "-";
/// By then it belongs to a server that was killed.
const STALE: Duration = Duration::from_secs(24 * 3600);

/// What comes before and after the path, if this IMAGE or destination is `-`, `FORM:-` or `FORM:-:TAG`.
pub(super) fn streamed(text: &str) -> Option<(&str, &str)> {
    let forms = ["", "rootfs:", "oci-archive:", "docker-archive:"];
    let split = |form| Some((form, text.strip_prefix(form)?.strip_prefix(STREAM)?));
    forms
        .into_iter()
        .filter_map(split)
        .find(|it| it.1.is_empty() || (it.1.starts_with(':') && it.0.contains('-')))
}

/// A directory for one file, which goes with it.
pub(super) struct Spool {
    dir: PathBuf,
    incoming: bool,
}

impl Spool {
    /// Points the request at a file in place of `-`, if it has one.
    pub fn for_request(engine: &Engine, request: &mut Request) -> Result<Option<Spool>> {
        let spools = engine.home.root.join("spool");
        let dir = || spools.join(random_hex::<8>());
        let in_path = |path: &mut PathBuf| {
            (*path == Path::new(STREAM)).then(dir).inspect(|dir| *path = dir.join("file"))
        };
        let in_image = |text: &mut String| {
            let ((form, tag), dir) = (streamed(text)?, dir());
            let form = if form.is_empty() { "oci-archive:" } else { form };
            *text = format!("{form}{}{tag}", dir.join("file").display());
            Some(dir)
        };
        let (dir, incoming) = match request {
            Request::ImageLoad(it) => (in_image(&mut it.source), true),
            Request::ImageSave(it) => (in_image(&mut it.destination), false),
            Request::Commit(it) => (in_image(&mut it.image), false),
            Request::BundleLoad(it) => (in_path(&mut it.file), true),
            Request::BundleCreate(it) => (in_path(&mut it.file), false),
            Request::KernelInstall(KernelInstall { source: KernelSource::File { path, .. } }) => {
                (in_path(path), true)
            }
            _ => (None, false),
        };
        let Some(dir) = dir else { return Ok(None) };
        engine.home.make()?;
        for old in std::fs::read_dir(&spools).into_iter().flatten().flatten() {
            let age = old.metadata().and_then(|it| it.modified()).ok().and_then(|it| it.elapsed().ok());
            if age.is_some_and(|age| age > STALE) {
                let _ = std::fs::remove_dir_all(old.path());
            }
        }
        fs_err::create_dir_all(&dir)?;
        Ok(Some(Spool { dir, incoming }))
    }

    pub async fn perform(self, engine: Engine, request: Request, io: Io) -> Result<Value> {
        let (Io { mut input, events }, path) = (io, self.dir.join("file"));
        let shown = path.display().to_string();
        if self.incoming {
            let mut file = fs_err::File::create(&path)?;
            let receive = move |_: &Engine| loop {
                match input.blocking_recv().ok_or_else(caller_left)? {
                    Input::Data { data } => file.write_all(&data)?,
                    Input::End => return Ok(()),
                    _ => {}
                }
            };
            engine.blocking(receive).await?;
        }
        let reply = engine.clone().perform(request, Io::step(&events)).await;
        let reply = reply.map_err(|mut error: Error| {
            error.message = error.message.replace(&shown, STREAM);
            error
        })?;
        if !self.incoming {
            let send = move |_: &Engine| {
                let mut out = events.writer();
                std::io::copy(&mut fs_err::File::open(path)?, &mut out)?;
                Ok(out.flush()?)
            };
            engine.blocking(send).await?;
        }
        Ok(reply)
    }
}

impl Drop for Spool {
    fn drop(&mut self) {
        let _ = std::fs::remove_dir_all(&self.dir);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_lone_dash_is_the_stream() {
        assert_eq!(streamed("-"), Some(("", "")));
        assert_eq!(streamed("docker-archive:-:a/b:v1"), Some(("docker-archive:", ":a/b:v1")));
        for text in ["-x", "-:/../x", "rootfs:-/../x", "rootfs:-:/../x", "oci-archive:./-", "oci:-"] {
            assert_eq!(streamed(text), None, "{text}");
        }
    }
}
