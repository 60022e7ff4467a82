//! Uploads. A layer that a registry is known to have is neither compressed nor sent.

use std::io::{BufWriter, Write};

use flate2::Compression;
use flate2::write::GzEncoder;
use marcot_api::Result;
use ureq::http::Method;

use super::backoff::retry;
use super::http::{Body, Call};
use super::{Registry, escape, with_query};
use crate::catalog::{Record, Upstream};
use crate::digest::{Digest, Hashing};
use crate::fetch::in_parallel;
use crate::layer::Layer;
use crate::oci::{self, Descriptor, Manifest};
use crate::progress::Metered;
use crate::reference::Reference;
use crate::{Image, Images};

/// Nearly as small as gzip's default, in half the time.
const GZIP_LEVEL: u32 = 3;
const BINARY: &str = "application/octet-stream";

impl Images {
    pub(crate) fn upload(&self, image: &Image, known: &[Upstream], to: &Reference) -> Result<Record> {
        let registry = Registry::repository(self, to, "pull,push")?;
        // A refusal comes now, and not after minutes of compressing.
        let config = Descriptor::of(oci::CONFIG, &image.json);
        registry.put_blob(config.digest, || Body::Bytes(&image.json))?;
        let layers = image.load_layers(&self.store)?;
        let blobs = in_parallel(&layers, |layer, _| {
            registry
                .put_layer(layer, known)
                .map_err(|error| error.context(format_args!("layer {}", layer.diff_id.short())))
        })?;
        let upstream =
            layers.iter().zip(&blobs).filter_map(|(layer, blob)| Upstream::new(to, layer.diff_id, blob));
        let upstream = upstream.collect();
        let manifest = Manifest::encode(&image.json, blobs)?;
        let call = registry.call(Method::PUT, format_args!("manifests/{}", to.version));
        let call = call.body(oci::MANIFEST, Body::Bytes(&manifest));
        retry(|| registry.accepted(registry.send(&call)?))?;
        Ok(Record { digests: vec![Digest::of(&manifest)], upstream })
    }
}

impl Registry<'_> {
    fn put_layer(&self, layer: &Layer, known: &[Upstream]) -> Result<Descriptor> {
        for known in known.iter().filter(|known| known.diff_id == layer.diff_id) {
            let digest = known.blob.digest;
            if self.has(digest)? || (known.registry == self.host && self.mount(digest, &known.repository)) {
                return Ok(known.blob.clone());
            }
        }
        // A blob's digest and length must be known before it is sent.
        let file = self.images.scratch_file()?;
        let mut gzip = GzEncoder::new(Hashing::new(BufWriter::new(&file)), Compression::new(GZIP_LEVEL));
        let task = format!("compress {}", layer.diff_id.short());
        layer.write(
            &self.images.store,
            Metered::new(&mut gzip, &self.images.report, task, Some(layer.size)),
        )?;
        let mut compressed = gzip.finish()?;
        compressed.flush()?;
        let (digest, size) = compressed.result();
        let task = format!("push {}", digest.short());
        self.put_blob(digest, || Body::File { file: &file, size, task: &task })?;
        Ok(Descriptor::new(oci::GZIP_LAYER, digest, size))
    }

    fn has(&self, digest: Digest) -> Result<bool> {
        retry(|| match self.send(&self.call(Method::HEAD, format_args!("blobs/{digest}")))? {
            answer if answer.status() == 404 => Ok(false),
            answer => self.accepted(answer).map(|_| true),
        })
    }

    /// Asks the registry to share a blob of another repository. If it will not, the blob is simply sent.
    fn mount(&self, digest: Digest, from: &str) -> bool {
        let call =
            self.call(Method::POST, format_args!("blobs/uploads/?mount={digest}&from={}", escape(from)));
        self.send(&call.body(BINARY, Body::Bytes(&[]))).is_ok_and(|answer| answer.status() == 201)
    }

    fn put_blob<'b>(&self, digest: Digest, body: impl Fn() -> Body<'b>) -> Result<()> {
        if self.has(digest)? {
            return Ok(());
        }
        retry(|| {
            let start =
                self.call(Method::POST, format_args!("blobs/uploads/")).body(BINARY, Body::Bytes(&[]));
            let url =
                with_query(&self.accepted(self.send(&start)?)?.location()?, &format!("digest={digest}"));
            self.accepted(self.send(&Call::new(Method::PUT, url).body(BINARY, body()))?).map(drop)
        })
    }
}
