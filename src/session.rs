//! The shapes that calls take: one reply, one for each name, a stream of bytes, a stream of entries.

use std::io::Read;

use bytes::Bytes;
use marcot::Client;
use marcot::api::{Done, Error, Event, Input, Operation, Result, twin};
use serde::Serialize;
use serde_json::json;
use tokio::sync::{mpsc, oneshot};

use crate::output::{Envelope, Output, Pipe};
use crate::show::Screen;
use crate::{FAILURE, SUCCESS, Status};

pub struct Session<'a> {
    pub client: Client,
    pub out: &'a Output,
}

impl<'a> Session<'a> {
    pub fn open(out: &'a Output) -> Result<Session<'a>> {
        Ok(Session { client: Client::from_env()?, out })
    }

    /// Makes a call and shows its notices and progress.
    pub async fn ask<O: Operation>(&self, request: O) -> Result<O::Reply> {
        let mut call = self.client.call(request);
        while let Some(event) = call.event().await {
            self.out.report(event);
        }
        self.out.end_progress();
        call.reply().await
    }

    /// Makes a call and prints its reply.
    pub async fn print<O: Operation>(
        &self,
        request: O,
        text: impl FnOnce(&O::Reply) -> String,
    ) -> Result<Status> {
        self.out.reply(&self.ask(request).await?, text);
        Ok(SUCCESS)
    }

    /// Makes a call and says on stderr what was done.
    pub async fn tell<O: Operation>(
        &self,
        request: O,
        text: impl FnOnce(&O::Reply) -> String,
    ) -> Result<Status> {
        self.out.done(&self.ask(request).await?, text);
        Ok(SUCCESS)
    }

    /// Makes a call for each name, and prints each reply as it comes. A failure does not stop the rest.
    pub async fn each<O: Operation>(
        &self,
        names: Vec<String>,
        request: impl Fn(String) -> O,
        mut text: impl FnMut(&str, &O::Reply) -> String,
    ) -> Result<Status> {
        let mut results = Vec::new();
        for name in names {
            let result = self.ask(request(name.clone())).await;
            match &result {
                _ if self.out.json => {}
                Ok(reply) => self.out.write(text(&name, reply)),
                Err(error) => self.out.error(error),
            }
            results.push((name, result));
        }
        if self.out.json {
            self.print_results(&results, false);
        }
        Ok(if results.iter().all(|(_, result)| result.is_ok()) { SUCCESS } else { FAILURE })
    }

    /// Lists results in `data.results`; the first error is the verb's. A lone one is printed as it is, unless `listed`.
    pub fn print_results<T: Serialize>(&self, results: &[(String, Result<T>)], listed: bool) {
        fn envelope<T>(result: &Result<T>) -> Envelope<'_, T> {
            Envelope { ok: result.is_ok(), data: result.as_ref().ok(), error: result.as_ref().err() }
        }
        if let ([(_, result)], false) = (results, listed) {
            return self.out.envelope(&envelope(result));
        }
        let named = |(name, result): &(String, Result<T>)| {
            let mut object = json!(envelope(result));
            object["name"] = json!(name);
            object
        };
        let data = json!({ "results": results.iter().map(named).collect::<Vec<_>>() });
        let error = results.iter().find_map(|(_, result)| result.as_ref().err());
        self.out.envelope(&Envelope { ok: error.is_none(), data: Some(&data), error });
    }

    /// Hands a call's events to `take`, until the call ends or stdout does.
    pub async fn stream(
        &self,
        request: impl Operation<Reply = Done>,
        mut take: impl FnMut(Event) -> Result<()>,
    ) -> Result<Status> {
        let mut call = self.client.call(request);
        while let Some(event) = call.event().await {
            self.out.report(event).map_or(Ok(()), &mut take)?;
            if self.out.is_broken() {
                return Ok(SUCCESS);
            }
        }
        call.reply().await.map(|_| SUCCESS)
    }

    /// Prints the content of a file.
    pub async fn content(&self, request: impl Operation<Reply = Done>) -> Result<Status> {
        let (mut content, mut screen) = (Vec::new(), Screen::default());
        let result = self
            .stream(request, |event| {
                match event {
                    Event::Data { data } if self.out.json => content.extend_from_slice(&data),
                    Event::Data { data } if self.out.terminal => self.out.write(screen.next(&data)),
                    Event::Data { data } => self.out.write(data),
                    _ => {}
                }
                Ok(())
            })
            .await;
        self.out.write(screen.end());
        if result.is_ok() && self.out.json {
            let size = content.len();
            let (text, base64) = twin(content);
            let mut data = json!({ "size": size, "content": text });
            if let Some(base64) = base64 {
                data["content_base64"] = base64.into();
            }
            self.out.data(&data);
        }
        result
    }

    /// Prints the events that `pick` takes. In JSON they are gathered in `data.KEY`, or with no key come one a line.
    pub async fn entries<T: Serialize>(
        &self,
        request: impl Operation<Reply = Done>,
        key: Option<&str>,
        pick: impl Fn(Event) -> Option<T>,
        mut text: impl FnMut(&T) -> Vec<u8>,
    ) -> Result<Status> {
        let mut gathered = Vec::new();
        let take = |event| {
            match pick(event) {
                Some(entry) if !self.out.json => self.out.write(text(&entry)),
                Some(entry) if key.is_none() => self.out.data(&entry),
                entry => gathered.extend(entry),
            }
            Ok(())
        };
        self.stream(request, take).await?;
        if let Some(key) = key.filter(|_| self.out.json) {
            self.out.data(&json!({ key: gathered }));
        }
        Ok(SUCCESS)
    }
}

/// Sends stdin to a call, and then its end, from a thread that nothing ever waits for.
/// The future is ready only if stdin could not be read, in which case no end is sent.
pub fn forward_stdin(input: mpsc::Sender<Input>) -> impl Future<Output = Error> {
    const CHUNK: usize = 128 << 10;
    let (failed, failure) = oneshot::channel();
    let forward = move || {
        let mut buffer = vec![0; CHUNK];
        loop {
            let next = match Pipe.read(&mut buffer) {
                Ok(0) => return drop(input.blocking_send(Input::End)),
                Ok(length) => Input::Data { data: Bytes::copy_from_slice(&buffer[..length]) },
                Err(error) => return drop(failed.send(error)),
            };
            if input.blocking_send(next).is_err() {
                return;
            }
        }
    };
    let thread = std::thread::Builder::new().spawn(forward);
    async {
        let error = match (thread, failure) {
            (Err(error), _) => error,
            (Ok(_), failure) => match failure.await {
                Ok(error) => error,
                Err(_) => std::future::pending().await,
            },
        };
        Error::from(error).context("cannot read stdin")
    }
}

/// How much stdin holds, if it is a file.
pub fn stdin_size() -> Option<u64> {
    let stdin = rustix::stdio::stdin();
    let stat = rustix::fs::fstat(stdin).ok()?;
    let size = u64::try_from(stat.st_size).ok()?;
    // Files in /proc have content and no size.
    (rustix::fs::FileType::from_raw_mode(stat.st_mode).is_file() && size > 0)
        .then(|| size.checked_sub(rustix::fs::tell(stdin).ok()?))?
}
