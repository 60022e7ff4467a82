//! Downloads. A layer goes from the socket straight into the store.

use std::io::{self, Read};

use marcot_api::{Code, Error, Result};
use marcot_store::Batch;
use ureq::BodyReader;
use ureq::http::Method;

use super::Registry;
use super::backoff::{Backoff, Failure, retry};
use super::http::Call;
use crate::catalog::{Record, Upstream};
use crate::digest::Digest;
use crate::fetch::{self, Source, Stream};
use crate::oci::{self, Descriptor, Documents};
use crate::reference::{Reference, Version};
use crate::{Image, Images};

impl Images {
    pub(crate) fn download(&self, batch: &Batch, reference: &Reference) -> Result<(Image, Record)> {
        let registry = &Registry::repository(self, reference, "pull")?;
        let manifest = registry.manifest_at(&reference.version)?;
        let digest = Digest::of(&manifest);
        if let Version::Digest(wanted) = reference.version {
            wanted.check(digest).map_err(|error| error.context("its manifest"))?;
        }
        let selected = oci::select(registry, oci::decode("its manifest", &manifest)?)?;
        let source = |&Descriptor { digest, size, .. }: &Descriptor| {
            let open = move || Ok(Box::new(Download { registry, digest, size, at: 0, body: None }) as Stream);
            Source { digest: Some(digest), size: Some(size), open: Box::new(open) }
        };
        let sources: Vec<_> = selected.layers.iter().map(source).collect();
        let image = fetch::image(batch, &self.report, selected.config, &sources)?;
        let upstream = image.diff_ids.iter().zip(&selected.layers);
        let upstream =
            upstream.filter_map(|(&diff_id, blob)| Upstream::new(reference, diff_id, blob)).collect();
        Ok((image, Record { digests: vec![digest], upstream }))
    }
}

impl Registry<'_> {
    fn manifest_at(&self, version: &Version) -> Result<Vec<u8>> {
        let types = [oci::INDEX, oci::MANIFEST, oci::DOCKER_INDEX, oci::DOCKER_MANIFEST].join(", ");
        self.document(&self.call(Method::GET, format_args!("manifests/{version}")).header("accept", types))
    }

    fn document(&self, call: &Call) -> Result<Vec<u8>> {
        retry(|| self.body(self.accepted(self.send(call)?)?))
    }
}

impl Documents for Registry<'_> {
    fn manifest(&self, digest: Digest) -> Result<Vec<u8>> {
        self.manifest_at(&Version::Digest(digest))
    }

    fn config(&self, digest: Digest) -> Result<Vec<u8>> {
        self.document(&self.call(Method::GET, format_args!("blobs/{digest}")))
    }
}

/// A blob as one unbroken stream, however often its connection breaks, so long as it gets further.
struct Download<'a> {
    registry: &'a Registry<'a>,
    digest: Digest,
    size: u64,
    at: u64,
    body: Option<BodyReader<'static>>,
}

impl Download<'_> {
    fn resume(&self) -> Result<BodyReader<'static>, Failure> {
        let registry = self.registry;
        let mut call = registry.call(Method::GET, format_args!("blobs/{}", self.digest));
        if self.at > 0 {
            call = call.header("range", format!("bytes={}-", self.at));
        }
        let answer = registry.send(&call)?;
        let wrong_size = |has: u64| {
            let how = if has < self.size { "cut off" } else { "too long" };
            Error::new(
                Code::Corrupt,
                format!("it is {how}: {} has {has} of {} bytes", registry.host, self.size),
            )
        };
        match (answer.status(), answer.response.body().content_length()) {
            (416, _) => return Err(wrong_size(self.at).into()),
            (200, Some(length)) if length != self.size => return Err(wrong_size(length).into()),
            _ => {}
        }
        let answer = registry.accepted(answer)?;
        let range =
            answer.header("content-range").and_then(|range| range.strip_prefix("bytes ")?.split_once('-'));
        let start =
            if answer.status() == 206 { range.and_then(|(start, _)| start.parse().ok()) } else { Some(0) };
        let seen = start.and_then(|start| self.at.checked_sub(start));
        let seen = seen.ok_or_else(|| registry.cut_off("it went on at the wrong place"))?;
        // A server that knows no ranges starts again.
        let mut body = answer.response.into_body().into_reader();
        io::copy(&mut body.by_ref().take(seen), &mut io::sink()).map_err(|error| registry.cut_off(error))?;
        Ok(body)
    }

    fn attempt(&mut self, into: &mut [u8]) -> Result<usize, Failure> {
        let mut body = self.body.take().map_or_else(|| self.resume(), Ok)?;
        let length = body.read(into).map_err(|error| self.registry.cut_off(error))?;
        if length == 0 {
            return Err(self
                .registry
                .cut_off(format_args!("it ends after {} of {} bytes", self.at, self.size)));
        }
        self.at += length as u64;
        self.body = Some(body);
        Ok(length)
    }
}

impl Read for Download<'_> {
    fn read(&mut self, into: &mut [u8]) -> io::Result<usize> {
        let mut backoff = Backoff::default();
        while self.at < self.size && !into.is_empty() {
            match self.attempt(into) {
                Ok(length) => return Ok(length),
                Err(failure) => backoff.after(failure)?,
            }
        }
        Ok(0)
    }
}
