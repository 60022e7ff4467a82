//! Changes to a tree of files. One language serves both directions: capture sends it to the store, and a
//! restore sends it to the guest.

use std::collections::BTreeMap;
use std::io;

use bytes::Bytes;
use pollster::block_on;
use serde::{Deserialize, Serialize};

use crate::frame::violation;
use crate::mux::{Item, Receiver, Sender};
use crate::{ByteString, Outcome};

/// A path below the root: names joined by `/`, none of them empty, `.` or `..`. The root itself is empty.
/// No link is ever followed in one. Whoever receives it checks it.
pub type TreePath = ByteString;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct Time {
    pub seconds: i64,
    pub nanos: u32,
}

/// What is kept of an inode besides its type and content. Ids are the guest's.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Meta {
    /// Permission, setuid, setgid and sticky bits.
    pub mode: u16,
    pub uid: u32,
    pub gid: u32,
    pub mtime: Time,
    pub xattrs: BTreeMap<ByteString, ByteString>,
}

/// A file that has no content and no children. Sockets are not kept. The character device 0:0 is
/// overlayfs's whiteout, and appears only in deltas.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum Special {
    Symlink(ByteString),
    Char { major: u32, minor: u32 },
    Block { major: u32, minor: u32 },
    Fifo,
}

/// The tree that a [`Edit::Graft`] copies from.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Origin {
    /// What lies under the writable layer: the image with its delta.
    Lower,
    /// The tree as it was before the first of these edits.
    Previous,
}

/// One step. Steps apply in order, and a path's parent directory exists by the time it is named.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Edit {
    /// Removes whatever is there, with all below it. Nothing there is no error.
    Remove { path: TreePath },
    /// Makes a directory in place of anything else; a directory that is there keeps its children. `meta`
    /// is what it has in the end, whatever later steps do inside it.
    Dir { path: TreePath, meta: Meta },
    /// Puts a new regular file in place of whatever is there. Its content follows, as [`Sink::data`] and
    /// [`Edit::Hole`], up to the next other step.
    File { path: TreePath, meta: Meta },
    /// As `File`, but every hard link to the regular file that is there changes with it.
    Rewrite { path: TreePath, meta: Meta },
    /// This many bytes of the current file are a hole.
    Hole(u64),
    /// Puts a new special file in place of whatever is there.
    Special { path: TreePath, special: Special, meta: Meta },
    /// Changes the metadata of what is there, and of every hard link to it.
    Touch { path: TreePath, meta: Meta },
    /// Puts a hard link to `to` in place of whatever is there.
    Link { path: TreePath, to: TreePath },
    /// Puts `source` of another tree, with all below it, in place of whatever is there. Its files stay hard
    /// links of whatever they were linked to. Only capture sends this, to spare reading what has merely moved.
    Graft { path: TreePath, origin: Origin, source: TreePath },
}

/// Takes edits. After an error, none of them counts as delivered.
pub trait Sink {
    fn edit(&mut self, edit: Edit) -> io::Result<()>;
    /// The next bytes of the current file.
    fn data(&mut self, data: &[u8]) -> io::Result<()>;
}

/// A message in a stream of edits. File content travels between these, as data.
#[derive(Debug, Serialize, Deserialize)]
enum Step {
    Edit(Edit),
    Done(Outcome<()>),
}

/// Sends edits over a stream. It blocks, so it belongs on a thread of its own.
pub struct StreamSink<'a>(pub &'a mut Sender);

impl StreamSink<'_> {
    /// Ends the edits, saying whether they are complete.
    pub fn finish(self, outcome: Outcome<()>) -> io::Result<()> {
        block_on(self.0.send(&Step::Done(outcome)))
    }
}

impl Sink for StreamSink<'_> {
    fn edit(&mut self, edit: Edit) -> io::Result<()> {
        block_on(self.0.send(&Step::Edit(edit)))
    }

    fn data(&mut self, data: &[u8]) -> io::Result<()> {
        block_on(self.0.data(Bytes::copy_from_slice(data)))
    }
}

/// Feeds `sink` with what a [`StreamSink`] sends, up to its finish. It blocks.
pub fn receive(from: &mut Receiver, sink: &mut dyn Sink) -> io::Result<Outcome<()>> {
    loop {
        match block_on(from.next())? {
            Some(Item::Message(Step::Edit(edit))) => sink.edit(edit)?,
            Some(Item::Message(Step::Done(outcome))) => return Ok(outcome),
            Some(Item::Data(data)) => sink.data(&data)?,
            Some(Item::Aside(_)) | None => return Err(violation("edits that end too early")),
        }
    }
}
