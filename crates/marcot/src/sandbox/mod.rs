//! A sandbox as a value: each method puts together one operation of [`api`].

mod builder;
mod holder;
mod job;

use std::fmt;
use std::sync::Arc;

use bytes::Bytes;
use marcot_api::{self as api, Done, Error, Event, Operation, Place, Result, Text};

pub use self::builder::Builder;
use self::builder::Draft;
pub use self::holder::Holder;
pub use self::job::{Job, Output};
use crate::{Call, Client};

/// A sandbox. One that this value was made with is removed when the value is dropped or the program dies,
/// unless it is detached.
///
/// Wherever a method takes a `reference`, that is a node's id, a tag, a sandbox, `SANDBOX@base`, or any of
/// those with `~K`.
pub struct Sandbox {
    client: Client,
    name: String,
    /// Forks that were made together share it.
    hold: Option<Arc<Holder>>,
}

/// Things that an operation sends one by one. Dropping it ends the operation.
pub struct Feed<T> {
    call: Option<Call<Done>>,
    pick: fn(Event) -> Option<T>,
}

impl<T> Feed<T> {
    /// The next one, or `None` at the end.
    pub async fn next(&mut self) -> Result<Option<T>> {
        while let Some(call) = &mut self.call
            && let Some(event) = call.event().await
        {
            if let Some(item) = (self.pick)(event) {
                return Ok(Some(item));
            }
        }
        match self.call.take() {
            Some(call) => call.reply().await.map(|_| None),
            None => Ok(None),
        }
    }
}

/// Waits for the event that `pick` takes, and returns the call with what it made of it.
async fn opening<R: serde::de::DeserializeOwned, T>(
    mut call: Call<R>,
    mut pick: impl FnMut(Event) -> Option<T>,
) -> Result<(Call<R>, T)> {
    while let Some(event) = call.event().await {
        if let Some(picked) = pick(event) {
            return Ok((call, picked));
        }
    }
    call.reply().await?;
    Err(Error::internal("the operation ended before it had begun"))
}

/// Makes sandboxes under a new hold, whose id `place` puts in the request.
async fn make<O: Operation>(
    mut draft: Draft<O>,
    place: fn(&mut O) -> &mut Option<String>,
    made: fn(O::Reply) -> Vec<api::SandboxInfo>,
) -> Result<Vec<Sandbox>> {
    let (client, mut hold) = (draft.client.clone(), None);
    if !draft.detached && place(&mut draft.request).is_none() {
        let holder = hold.insert(Arc::new(client.hold().await?));
        *place(&mut draft.request) = Some(holder.id().into());
    }
    let made = made(draft.finish().await?.0).into_iter();
    Ok(made.map(|it| Sandbox { client: client.clone(), name: it.name, hold: hold.clone() }).collect())
}

impl Client {
    /// Makes a sandbox of an image, and starts it.
    pub fn create(&self, image: impl Into<String>) -> Builder<api::Create, Sandbox> {
        self.creating(api::Create { image: Some(image.into()), ..Default::default() })
    }

    /// Makes a sandbox of a node, and starts it. Unlike a fork, it inherits no settings.
    pub fn create_from(&self, reference: impl Into<String>) -> Builder<api::Create, Sandbox> {
        self.creating(api::Create { from: Some(reference.into()), ..Default::default() })
    }

    fn creating(&self, request: api::Create) -> Builder<api::Create, Sandbox> {
        Builder::doing(self, request, |draft| async {
            Ok(make(draft, |it| &mut it.hold, |info| vec![info]).await?.remove(0))
        })
    }

    /// Finds a sandbox that exists. Dropping the value leaves it alone.
    pub async fn sandbox(&self, name: impl Into<String>) -> Result<Sandbox> {
        let name = self.send(api::Inspect { sandbox: name.into() }).await?.name;
        Ok(Sandbox { client: self.clone(), name, hold: None })
    }
}

impl<T> Builder<api::Create, T> {
    /// Lets it outlive the value and the program.
    pub fn detach(mut self, on: bool) -> Self {
        self.draft.detached = on;
        self
    }
}

impl<T> Builder<api::Fork, T> {
    /// Lets them outlive the values and the program.
    pub fn detach(mut self, on: bool) -> Self {
        self.draft.detached = on;
        self
    }
}

/// Methods whose request has the sandbox's name in a field, and their arguments in others.
macro_rules! methods {
    ($($(#[$doc:meta])* $method:ident($($argument:ident: $type:ty),*) =
        $operation:ident.$own:ident $(-> $part:ident: $item:ident)?;)*) => {$(
        $(#[$doc])*
        #[allow(clippy::needless_update, reason = "some requests have no other field")]
        pub fn $method(&self, $($argument: impl Into<$type>),*) -> Builder<api::$operation $(, Vec<api::$item>)?> {
            let request =
                api::$operation { $own: self.name.clone().into(), $($argument: $argument.into(),)* ..Default::default() };
            Builder::giving(&self.client, request, |reply| reply$(.$part)?)
        }
    )*};
}

/// Methods on a path in the sandbox.
macro_rules! file_methods {
    ($($(#[$doc:meta])* $method:ident($($argument:ident: $type:ty),*) = $operation:ident;)*) => {$(
        $(#[$doc])*
        pub fn $method(&self, path: impl Into<Text>, $($argument: impl Into<$type>),*) -> Builder<api::$operation> {
            let request = api::$operation { at: self.at(path), $($argument: $argument.into(),)* ..Default::default() };
            Builder::new(&self.client, request)
        }
    )*};
}

/// Methods that give the events of one kind.
macro_rules! feeds {
    ($($(#[$doc:meta])* $method:ident = $operation:ident -> $event:ident($item:ident);)*) => {$(
        $(#[$doc])*
        pub fn $method(&self) -> Builder<api::$operation, Feed<api::$item>> {
            let request = api::$operation { sandbox: self.name.clone(), ..Default::default() };
            Builder::doing(&self.client, request, |draft| async move {
                let pick = |event| if let Event::$event(item) = event { Some(item) } else { None };
                Ok(Feed { call: Some(draft.client.call(draft.request)), pick })
            })
        }
    )*};
}

/// # Lifecycle
impl Sandbox {
    /// Its name, which is also a reference to its head.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// For the operations that have no method here.
    pub fn client(&self) -> &Client {
        &self.client
    }

    methods! {
        /// Describes it.
        inspect() = Inspect.sandbox;
        /// Measures what it uses.
        stats() = Stats.sandbox;
        /// Starts it, if it is stopped, suspended or crashed.
        start() = Start.sandbox;
        /// Ends its processes, and keeps its files.
        stop() = Stop.sandbox;
        /// Stops it with no grace time.
        kill() = Kill.sandbox;
        /// Stops and starts it.
        restart() = Restart.sandbox;
        /// Freezes every process.
        pause() = Pause.sandbox;
        /// Lets it go on after a pause or a suspend.
        resume() = Resume.sandbox;
        /// Saves a `vm` to disk with its processes, and frees its memory.
        suspend() = Suspend.sandbox;
        /// Changes its settings, such as network rules and secrets.
        update() = Update.sandbox;
        /// Lists the ports that it publishes.
        ports() = ListPorts.sandbox -> ports: PublishedPort;
    }

    feeds! {
        /// Reads its log.
        logs = Logs -> Log(LogEntry);
        /// Reads what has happened to it.
        events = Events -> Lifecycle(LifecycleEvent);
        /// Reads the lookups and connections that it made.
        egress = Egress -> Egress(EgressEntry);
    }

    /// Lets it outlive this value and the program.
    pub async fn detach(&mut self) -> Result<()> {
        self.client.send(api::Detach { sandbox: self.name.clone() }).await?;
        self.hold = None;
        Ok(())
    }

    /// Removes it, even if it is running, and waits until it is gone.
    pub fn remove(mut self) -> Builder<api::Remove, ()> {
        let hold = self.hold.take();
        Builder::doing(&self.client, self.removal(), |draft| async move {
            draft.finish().await.map(|_| drop(hold))
        })
    }

    fn removal(&self) -> api::Remove {
        api::Remove { sandbox: self.name.clone(), force: true, purge: false }
    }
}

/// # Files
///
/// A relative path starts at the sandbox's working directory. [`Client::copy`] copies whole directories.
impl Sandbox {
    fn at(&self, path: impl Into<Text>) -> Place {
        Place { sandbox: self.name.clone(), path: path.into(), user: None }
    }

    /// Reads a file.
    pub fn read(&self, path: impl Into<Text>) -> Builder<api::ReadFile, Vec<u8>> {
        Builder::reading(&self.client, api::ReadFile { at: self.at(path), ..Default::default() })
    }

    /// Replaces a file in one step.
    pub fn write(&self, path: impl Into<Text>, content: impl Into<Bytes>) -> Builder<api::WriteFile> {
        let mut builder =
            Builder::new(&self.client, api::WriteFile { at: self.at(path), ..Default::default() });
        builder.draft.input = Some(content.into());
        builder
    }

    file_methods! {
        /// Describes a file.
        stat() = StatFile;
        /// Lists a directory.
        ls() = ListFiles;
        /// Makes a directory.
        mkdir() = MakeDir;
        /// Renames a file or a directory.
        mv(to: Text) = MoveFile;
        /// Removes a file or a directory.
        rm() = RemoveFile;
        /// Finds the files below a directory that match a pattern such as `**/*.rs`.
        glob(pattern: String) = Glob;
        /// Finds the lines that match a regular expression, in a file or below a directory.
        grep(pattern: String) = Grep;
    }

    /// Reports changes, from the moment when it has been awaited.
    pub fn watch(&self, path: impl Into<Text>) -> Builder<api::Watch, Feed<api::FileChange>> {
        Builder::doing(&self.client, api::Watch { at: self.at(path), recursive: false }, |draft| async move {
            let ready = |event| (event == Event::Watching).then_some(());
            let (call, ()) = opening(draft.client.call(draft.request), ready).await?;
            let pick = |event| if let Event::FileChange(change) = event { Some(change) } else { None };
            Ok(Feed { call: Some(call), pick })
        })
    }
}

/// # History
impl Sandbox {
    methods! {
        /// Lists its head and the head's ancestors, newest first.
        log() = Log.reference -> nodes: Node;
        /// Lists what its head changed, or with [`Builder::since`] what has changed since a node.
        diff() = Diff.from -> changes: Change;
        /// Goes back to before the last command that changed files.
        undo() = Undo.sandbox;
        /// Reverses an undo.
        redo() = Redo.sandbox;
        /// Goes to any node.
        checkout(reference: String) = Checkout.sandbox;
        /// Makes some paths what they are in another node.
        restore(source: String, paths: Vec<Text>) = Restore.sandbox;
        /// Takes back one node's changes.
        revert(reference: String) = Revert.sandbox;
        /// Merges another node's files. A conflict changes nothing.
        merge(reference: String) = Merge.sandbox;
        /// Records a node now, which retention never drops.
        snapshot() = Snapshot.sandbox;
        /// Names its head.
        tag(name: String) = Tag.reference;
        /// Makes an image of its head.
        commit(image: String) = Commit.reference;
    }

    /// Reads a file as it is in any node.
    pub fn cat(&self, reference: impl Into<String>, path: impl Into<Text>) -> Builder<api::Cat, Vec<u8>> {
        Builder::reading(&self.client, api::Cat { reference: reference.into(), path: path.into() })
    }

    /// Starts so many copies of it as it is now: all of them, or none.
    pub fn fork(&self, count: u32) -> Builder<api::Fork, Vec<Sandbox>> {
        let request = api::Fork { reference: self.name.clone(), count: Some(count), ..Default::default() };
        Builder::doing(&self.client, request, |draft| make(draft, |it| &mut it.hold, |reply| reply.sandboxes))
    }
}

impl<T> Builder<api::Diff, T> {
    /// Compares with this node, and not with the parent.
    pub fn since(self, reference: impl Into<String>) -> Self {
        self.with(|diff| {
            let head = std::mem::replace(&mut diff.from, reference.into());
            diff.to.get_or_insert(head);
        })
    }
}

impl Drop for Sandbox {
    fn drop(&mut self) {
        // The end of the hold removes it, but its siblings may keep that up for long.
        if let Some(hold) = self.hold.take().filter(|hold| Arc::strong_count(hold) > 1)
            && let Ok(runtime) = tokio::runtime::Handle::try_current()
        {
            let (client, removal) = (self.client.clone(), self.removal());
            runtime.spawn(async move { client.send(removal).await.map(|_| drop(hold)) });
        }
    }
}

impl fmt::Debug for Sandbox {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Sandbox").field(&self.name).finish()
    }
}
