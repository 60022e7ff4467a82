//! Brings in the layers of an image that the store lacks, several at a time, from wherever they are.

use std::collections::HashMap;
use std::io::{self, Read};
use std::sync::OnceLock;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::thread;

use marcot_api::{Code, Error, Reporter, Result};
use marcot_store::Batch;

use crate::compression::decompress;
use crate::config::Config;
use crate::digest::{Digest, Hashing};
use crate::layer::{self, Ending, Layer};
use crate::progress::Metered;
use crate::{Image, joined, oci};

const AT_ONCE: usize = 3;
/// Docker's own limit is 127.
const MAX_LAYERS: usize = 1024;

pub type Stream<'a> = Box<dyn Read + Send + 'a>;

/// A layer outside the store, perhaps compressed.
pub struct Source<'a> {
    /// Docker archives state none.
    pub digest: Option<Digest>,
    pub size: Option<u64>,
    pub open: Box<dyn Fn() -> Result<Stream<'a>> + Sync + 'a>,
}

pub fn image(batch: &Batch, report: &Reporter, json: Vec<u8>, sources: &[Source]) -> Result<Image> {
    let config = Config::parse(&json)?;
    oci::check_platform(&config.platform())?;
    let diff_ids = config.rootfs.diff_ids;
    if diff_ids.len() != sources.len() {
        let message =
            format!("it has {} layers, and its configuration lists {}", sources.len(), diff_ids.len());
        return Err(Error::new(Code::Corrupt, message));
    }
    if sources.len() > MAX_LAYERS {
        return Err(Error::new(Code::LimitExceeded, format!("it has over {MAX_LAYERS} layers")));
    }

    let (mut layers, mut missing) = (HashMap::new(), Vec::new());
    for (&diff_id, source) in diff_ids.iter().zip(sources) {
        match Layer::known(batch, diff_id)? {
            Some(layer) => drop(layers.insert(diff_id, layer)),
            None if missing.iter().any(|(other, _)| *other == diff_id) => {}
            None => missing.push((diff_id, source)),
        }
    }
    let fetched = in_parallel(&missing, |&(diff_id, source), failure| {
        let name = format!("layer {}", source.digest.unwrap_or(diff_id).short());
        let input = (source.open)()
            .map(|input| Metered::new(Abortable(input, failure), report, name.clone(), source.size));
        input.and_then(|input| fetch(batch, diff_id, source, input)).map_err(|error| error.context(name))
    })?;
    layers.extend(fetched.into_iter().map(|layer| (layer.diff_id, layer)));
    Image::stack(batch, &diff_ids.iter().map(|diff_id| layers[diff_id].clone()).collect::<Vec<_>>(), json)
}

fn fetch(batch: &Batch, diff_id: Digest, source: &Source, input: impl Read + Send) -> Result<Layer> {
    // One byte more than stated is enough to fail the digest.
    let input = input.take(source.size.map_or(u64::MAX, |size| size.saturating_add(1)));
    let layer =
        layer::import(batch, Ending::Any, |feed| match source.digest.filter(|&digest| digest != diff_id) {
            None => Ok(feed.take_from(decompress(input)?)?),
            Some(digest) => {
                let mut input = Hashing::new(input);
                feed.take_from(decompress(&mut input)?)?;
                io::copy(&mut input, &mut io::sink())?;
                digest.check(input.result().0)
            }
        })?;
    diff_id.check(layer.diff_id)?;
    layer.remember(batch)?;
    Ok(layer)
}

/// Maps `items`, a few at a time. After the first failure no more are begun, and `work` can see it.
pub fn in_parallel<T: Sync, U: Send>(
    items: &[T],
    work: impl Fn(&T, &OnceLock<Error>) -> Result<U> + Sync,
) -> Result<Vec<U>> {
    let (next, failure) = (AtomicUsize::new(0), OnceLock::new());
    let one = || {
        let index = next.fetch_add(1, Ordering::Relaxed);
        let item = items.get(index).filter(|_| failure.get().is_none())?;
        Some((index, work(item, &failure).map_err(|error| failure.set(error)).ok()?))
    };
    let mut done: Vec<_> = thread::scope(|scope| {
        let spawn = |_| scope.spawn(|| std::iter::from_fn(one).collect::<Vec<_>>());
        let threads: Vec<_> = (0..items.len().min(AT_ONCE)).map(spawn).collect();
        threads.into_iter().flat_map(joined).collect()
    });
    done.sort_unstable_by_key(|result| result.0);
    failure.into_inner().map_or_else(|| Ok(done.into_iter().map(|result| result.1).collect()), Err)
}

/// Stops reading once another layer has failed.
struct Abortable<'a, R>(R, &'a OnceLock<Error>);

impl<R: Read> Read for Abortable<'_, R> {
    fn read(&mut self, into: &mut [u8]) -> io::Result<usize> {
        self.1.get().map_or_else(|| self.0.read(into), |error| Err(error.clone().into()))
    }
}
