//! Remotes: history in a directory or a bucket that many hosts write at once. docs/formats.md specifies it.
//!
//! A file appears whole, and only after all that it names. So there is no lock, and a push that is cut off
//! leaves nothing that a reader could trip over.

mod fetch;
mod push;
mod shelf;

use std::collections::HashMap;
use std::ops::Range;
use std::sync::Mutex;

use marcot_api::{Code, Error, Event, Progress, Reporter, Result, Size};
use serde::{Deserialize, Serialize};

pub use self::shelf::{Directory, Shelf};
use crate::bundle::{BundledNode, MAX_NODE_BYTES};
use crate::{Hash, NodeId, exceeded, locked};

const FORMAT: &str = "format";
const MAGIC: &str = "marcot remote ";
const VERSION: u32 = 1;
/// How many requests are under way at once.
const AT_ONCE: usize = 8;
/// An object's hash, and the length of its record.
const INDEX_ENTRY: usize = 36;
/// The most bytes in a file that holds an id or the version.
const MAX_LINE: usize = 4 << 10;

/// What one push added.
#[derive(Serialize, Deserialize)]
struct Delivery {
    /// Parents first.
    nodes: Vec<BundledNode>,
    /// These hold every object of the nodes that the deliveries of `basis`, and theirs, do not.
    packs: Vec<Hash>,
    basis: Vec<Hash>,
}

/// Where objects lie: in which pack, and where in it.
type Places = HashMap<Hash, (Hash, Range<u64>)>;

pub struct Remote {
    shelf: Box<dyn Shelf>,
    /// As the user wrote it.
    name: String,
    report: Reporter,
}

fn hash(bytes: &[u8]) -> Hash {
    Hash::from_bytes(blake3::hash(bytes).into())
}

/// Does `work` for each item, several at a time, and stops at the first failure.
fn at_once<T: Send, R: Send>(items: Vec<T>, work: impl Fn(T) -> Result<R> + Sync) -> Result<Vec<R>> {
    let (threads, left) = (items.len().min(AT_ONCE), Mutex::new(items));
    let next = || locked(&left).pop();
    let worker = || {
        let done: Result<Vec<R>> = std::iter::from_fn(next).map(&work).collect();
        done.inspect_err(|_| locked(&left).clear())
    };
    std::thread::scope(|scope| {
        let others: Vec<_> = (1..threads).map(|_| scope.spawn(worker)).collect();
        others.into_iter().try_fold(worker()?, |mut all, other| {
            all.extend(other.join().map_err(|_| Error::internal("a transfer panicked"))??);
            Ok(all)
        })
    })
}

impl Remote {
    pub fn new(name: &str, shelf: Box<dyn Shelf>, report: Reporter) -> Remote {
        Remote { shelf, name: name.into(), report }
    }

    fn damaged(&self, problem: impl std::fmt::Display) -> Error {
        Error::new(Code::Corrupt, format!("the remote {} is damaged: {problem}", self.name))
            .hint("nothing was taken from it; push the nodes to a new remote from a host that has them")
    }

    /// All of a file, which is held in memory.
    fn whole(&self, key: &str, limit: usize) -> Result<Option<Vec<u8>>> {
        match self.shelf.get(key, Some(0..limit as u64 + 1))? {
            Some(bytes) if bytes.len() > limit => {
                Err(exceeded(format!("{key} in {} is larger than {}", self.name, Size(limit as u64)))
                    .hint("push the nodes to a new remote, fewer at a time"))
            }
            bytes => Ok(bytes),
        }
    }

    /// Whether anything was ever pushed to it.
    fn is_made(&self) -> Result<bool> {
        let Some(format) = self.whole(FORMAT, MAX_LINE)? else { return Ok(false) };
        let version =
            str::from_utf8(&format).ok().and_then(|text| text.strip_prefix(MAGIC)?.trim().parse().ok());
        match version {
            Some(VERSION) => Ok(true),
            Some(version) => {
                let text =
                    format!("{} has version {version}, and this marcot reads version {VERSION}", self.name);
                Err(Error::new(Code::Unsupported, text).hint("upgrade marcot"))
            }
            None => Err(self.damaged("its file `format` is not marcot's")),
        }
    }

    fn progress(&self, verb: &str, done: u64, total: Option<u64>, finished: bool) {
        (self.report)(Event::Progress(Progress {
            task: format!("{verb} {}", self.name),
            done,
            total,
            finished,
        }));
    }

    /// A file that is named by the hash of its content.
    fn verified(&self, dir: &str, name: Hash) -> Result<Vec<u8>> {
        let bytes = self.whole(&format!("{dir}/{name}"), MAX_NODE_BYTES)?.filter(|bytes| hash(bytes) == name);
        bytes.ok_or_else(|| self.damaged(format_args!("{dir}/{name} is missing or has changed")))
    }

    /// A file that holds an id.
    fn pointer<T: std::str::FromStr>(&self, key: &str) -> Result<Option<T>> {
        let parse = |bytes: Vec<u8>| str::from_utf8(&bytes).ok()?.trim().parse().ok();
        let read = |bytes| parse(bytes).ok_or_else(|| self.damaged(format_args!("{key} holds no id")));
        self.whole(key, MAX_LINE)?.map(read).transpose()
    }

    fn delivery_of(&self, node: NodeId) -> Result<Option<Hash>> {
        self.pointer(&format!("nodes/{node}"))
    }

    fn delivery(&self, name: Hash) -> Result<Delivery> {
        serde_json::from_slice(&self.verified("deliveries", name)?).map_err(|error| self.damaged(error))
    }

    fn read_indexes(&self, packs: Vec<Hash>, places: &mut Places) -> Result<()> {
        for (pack, index) in at_once(packs, |pack| Ok((pack, self.verified("indexes", pack)?)))? {
            let mut offset = 0;
            for entry in index.as_chunks::<INDEX_ENTRY>().0 {
                let (object, length) = entry.split_first_chunk().expect("an entry starts with a hash");
                let length =
                    u64::from(u32::from_le_bytes(length.try_into().expect("and ends with a length")));
                places.insert(Hash::from_bytes(*object), (pack, offset..offset + length));
                offset += length;
            }
        }
        Ok(())
    }
}
