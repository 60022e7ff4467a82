//! An operation that is being put together.

use std::pin::Pin;

use bytes::Bytes;
use marcot_api::{self as api, Event, Input, Operation, Result, Span};

use crate::{Call, Client};

/// How much input goes in one message.
const CHUNK: usize = 256 << 10;

type Outcome<T> = Pin<Box<dyn Future<Output = Result<T>> + Send>>;

/// The operation `O`, which starts when it is awaited and then gives a `T`.
///
/// Each setter is named for the field of the request that it sets. [`Builder::with`] reaches every field.
#[must_use = "nothing happens until it is awaited"]
pub struct Builder<O: Operation, T = <O as Operation>::Reply> {
    pub(super) draft: Draft<O>,
    perform: Box<dyn FnOnce(Draft<O>) -> Outcome<T> + Send>,
}

pub(super) struct Draft<O> {
    pub client: Client,
    pub request: O,
    pub input: Option<Bytes>,
    /// What it makes is not held.
    pub detached: bool,
    pub report: Box<dyn FnMut(Event) + Send>,
}

impl<O: Operation> Draft<O> {
    /// Sends the input, and returns the reply with the content of the `data` events.
    pub async fn finish(mut self) -> Result<(O::Reply, Vec<u8>)> {
        let mut call = self.client.call(self.request);
        let (feed, mut content) = (feed(call.input(), self.input), Vec::new());
        let take = async {
            while let Some(event) = call.event().await {
                match event {
                    Event::Data { data } => content.extend_from_slice(&data),
                    event => (self.report)(event),
                }
            }
        };
        tokio::select! {
            () = take => {}
            () = async { feed.await; std::future::pending().await } => {}
        }
        Ok((call.reply().await?, content))
    }
}

/// An operation that takes no more input says why in its reply.
pub(super) async fn feed(to: tokio::sync::mpsc::Sender<Input>, input: Option<Bytes>) {
    if let Some(data) = input
        && pour(&to, data).await
    {
        let _ = to.send(Input::End).await;
    }
}

/// Says whether all of it was taken.
pub(super) async fn pour(to: &tokio::sync::mpsc::Sender<Input>, mut data: Bytes) -> bool {
    while !data.is_empty() {
        if to.send(Input::Data { data: data.split_to(data.len().min(CHUNK)) }).await.is_err() {
            return false;
        }
    }
    true
}

impl<O: Operation> Builder<O> {
    pub(super) fn new(client: &Client, request: O) -> Builder<O> {
        Builder::giving(client, request, |reply| reply)
    }
}

impl<O: Operation> Builder<O, Vec<u8>> {
    pub(super) fn reading(client: &Client, request: O) -> Self {
        Builder::doing(client, request, |draft| async { Ok(draft.finish().await?.1) })
    }
}

impl<O: Operation, T: 'static> Builder<O, T> {
    pub(super) fn giving(client: &Client, request: O, pick: fn(O::Reply) -> T) -> Self {
        Builder::doing(client, request, move |draft| async move { Ok(pick(draft.finish().await?.0)) })
    }

    pub(super) fn doing<F: Future<Output = Result<T>> + Send + 'static>(
        client: &Client,
        request: O,
        perform: impl FnOnce(Draft<O>) -> F + Send + 'static,
    ) -> Self {
        let draft =
            Draft { client: client.clone(), request, input: None, detached: false, report: Box::new(drop) };
        Builder { draft, perform: Box::new(|draft| Box::pin(perform(draft))) }
    }
}

impl<O: Operation, T> Builder<O, T> {
    /// Changes the request in any way.
    pub fn with(mut self, change: impl FnOnce(&mut O)) -> Self {
        change(&mut self.draft.request);
        self
    }

    /// Hears of notices and progress, which are otherwise dropped.
    pub fn on_event(mut self, report: impl FnMut(Event) + Send + 'static) -> Self {
        self.draft.report = Box::new(report);
        self
    }

    /// Starts the bare request, and leaves its input and events to the caller: for a file that is too large
    /// for memory, say.
    pub fn call(self) -> Call<O::Reply> {
        self.draft.client.call(self.draft.request)
    }
}

impl<O: Operation, T> IntoFuture for Builder<O, T> {
    type Output = Result<T>;
    type IntoFuture = Outcome<T>;

    fn into_future(self) -> Outcome<T> {
        (self.perform)(self.draft)
    }
}

macro_rules! setter {
    ($verb:literal $owner:ident $field:ident ($($argument:tt)*) |$request:ident| $body:expr) => {
        #[doc = concat!($verb, " [`api::", stringify!($owner), "::", stringify!($field), "`].")]
        #[allow(clippy::useless_conversion, reason = "some fields are options, and some are not")]
        pub fn $field(mut self, $($argument)*) -> Self {
            let $request = &mut self.draft.request;
            $body;
            self
        }
    };
    (flag $owner:ident [$($part:ident)?] $field:ident) => {
        setter!("Sets" $owner $field (on: bool) |it| it$(.$part)?.$field = on.into());
    };
    (span $owner:ident [$($part:ident)?] $field:ident) => {
        setter!("Sets" $owner $field (time: std::time::Duration) |it| it$(.$part)?.$field = Some(Span(time)));
    };
    (text $owner:ident [$($part:ident)?] $field:ident $type:ty) => {
        setter!("Sets" $owner $field (text: impl Into<$type>) |it| it$(.$part)?.$field = Some(text.into()));
    };
    (set $owner:ident [$($part:ident)?] $field:ident $type:ty) => {
        setter!("Sets" $owner $field (value: $type) |it| it$(.$part)?.$field = value.into());
    };
    (list $owner:ident [$($part:ident)?] $field:ident $type:ty) => {
        setter!("Adds to" $owner $field (items: impl IntoIterator<Item = impl Into<$type>>)
            |it| it$(.$part)?.$field.extend(items.into_iter().map(Into::into)));
    };
    (map $owner:ident [$($part:ident)?] $field:ident $type:ty) => {
        setter!("Adds to" $owner $field (pairs: impl IntoIterator<Item = (impl Into<String>, impl Into<$type>)>)
            |it| it$(.$part)?.$field.extend(pairs.into_iter().map(|(key, value)| (key.into(), value.into()))));
    };
}

/// `OPERATIONS => { TYPE [THE FIELD THAT HOLDS IT]: KIND FIELD(TYPE), …; }`
macro_rules! setters {
    ($($($operation:ident),+ => $fields:tt)*) => { $($(of_one!($operation $fields);)+)* };
}

macro_rules! of_one {
    ($operation:ident { $($owner:ident $part:tt: $($kind:ident $field:ident $(($type:ty))?),+;)* }) => {
        impl<T> Builder<api::$operation, T> {
            $($(setter!($kind $owner $part $field $($type)?);)+)*
        }
    };
}

setters! {
    Create, Fork, Update => {
        Options [options]:
            set backend(api::Backend), set cpus(f64), set memory(api::Size), set disk(api::Size), set pids(u32),
            map env(String), text user(String), text workdir(String), text hostname(String), list tmpfs(String),
            map labels(String), span idle_timeout, set on_idle(api::OnIdle), span max_duration, span ttl,
            set on_expiry(api::OnExpiry), set max_cost(api::Money),
            set history(api::History), set history_limit(api::Size), list ignore(String),
            set net(api::Net), list allow(String), list deny(String), list ports(String), text network(String),
            list secrets(String), list secret_files(String), map secret_values(api::SecretValue),
            list mounts(String);
    }
    Create => { Create []: text name(String), flag replace, set pull(api::Pull), flag files; }
    Fork => { Fork []: text name(String), flag files; }
    Update => {
        Update []:
            list remove_labels(String), list remove_rules(String), list remove_ports(String),
            list remove_secrets(String);
    }
    Start => { Start []: map secret_values(api::SecretValue); }
    Stop => { Stop []: span grace, set signal(api::Signal); }
    Restart => { Restart []: span grace; }
    Remove => { Remove []: flag purge; }
    Logs => { Logs []: flag follow, set tail(u32), list sources(api::LogSource); }
    Egress => { Egress []: flag follow, flag denied, set tail(u32); }
    Events => { Events []: flag follow; }

    Exec => {
        Exec []: text id(String);
        Command [command]:
            map env(String), text user(String), text workdir(api::Text), span timeout, flag stdin,
            set terminal(api::Window);
        Delivery [output]: set max_output(api::Size);
    }
    Attach => { Attach []: set offset(u64); }

    ReadFile, WriteFile, StatFile, ListFiles, MakeDir, MoveFile, RemoveFile, Glob, Grep, Watch => {
        Place [at]: text user(String);
    }
    ReadFile => { ReadFile []: set offset(u64), set length(u64); }
    WriteFile => { WriteFile []: set mode(u32), flag parents, flag if_absent, text if_sha256(String); }
    StatFile => { StatFile []: flag follow; }
    ListFiles => { ListFiles []: set depth(u32); }
    MakeDir => { MakeDir []: set mode(u32), flag parents; }
    MoveFile => { MoveFile []: flag if_absent; }
    RemoveFile => { RemoveFile []: flag recursive; }
    Glob => { Glob []: set limit(u32); }
    Grep => { Grep []: flag literal, flag ignore_case, text include(String), set limit(u32); }
    Watch => { Watch []: flag recursive; }

    Log => { Log []: flag all, set limit(u32); }
    Diff => { Diff []: list paths(api::Text), flag patch; }
    Undo, Redo, Checkout, Restore, Revert, Merge => { Guard [guard]: flag force, text if_head(String); }
    Undo => { Undo []: flag step, set processes(api::Processes); }
    Redo => { Redo []: set processes(api::Processes); }
    Checkout => { Checkout []: set processes(api::Processes); }
    Snapshot => { Snapshot []: text message(String), flag machine, flag files; }
    Tag => { Tag []: flag force; }
    Commit => { Commit []: flag squash, flag push, text message(String); }
}
