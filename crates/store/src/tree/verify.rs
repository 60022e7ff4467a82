//! Checking trees that came from elsewhere.

use std::collections::HashSet;

use marcot_api::Result;

use super::page::{Body, Place};
use crate::blob::MAX_CHUNK;
use crate::codec::malformed;
use crate::object::{HEADER, Records};
use crate::pack::Location;
use crate::{Blob, DirRef, Kind, Store, TreeId};

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
enum Part {
    Page(DirRef, Place),
    Blob(Blob),
}

impl Store {
    /// Checks that every page and blob is well formed, and is what refers to it says. It looks at each once,
    /// however often the trees repeat it.
    pub(crate) fn verify_trees(&self, trees: impl IntoIterator<Item = TreeId>) -> Result<()> {
        let (mut seen, mut stack) = (HashSet::new(), Vec::new());
        for tree in trees {
            stack.push(Part::Page(self.root(tree)?.below(), Place::TOP));
        }
        while let Some(part) = stack.pop() {
            match part {
                _ if !seen.insert(part) => {}
                Part::Page(dir, place) => match &self.page(&dir, place)?.body {
                    Body::List(entries) => {
                        stack.extend(entries.iter().filter_map(|(_, entry)| match entry.kind {
                            Kind::Dir(dir) => Some(Part::Page(dir, Place::TOP)),
                            Kind::File(blob) => Some(Part::Blob(blob)),
                            Kind::Special(_) => None,
                        }))
                    }
                    Body::Split(parts) => {
                        stack.extend(
                            parts.iter().enumerate().map(|(slot, &dir)| Part::Page(dir, place.below(slot))),
                        );
                    }
                },
                Part::Blob(blob) if blob.is_chunk() => self.verify_chunk(blob)?,
                Part::Blob(blob) => {
                    stack.extend(blob.spans(self)?.into_iter().filter(|span| span.data > 0).map(Part::Blob));
                }
            }
        }
        Ok(())
    }

    fn verify_chunk(&self, chunk: Blob) -> Result<()> {
        if chunk.size != chunk.data || chunk.size > MAX_CHUNK as u64 {
            return Err(malformed(chunk.hash()));
        }
        // The record's header nearly always settles it, without decompressing anything.
        let header = self.read_record(Location { length: HEADER, ..self.location(chunk.hash())? })?;
        match header.and_then(|header| Records::leaf_length(&header)) {
            Some(length) if length == chunk.size => Ok(()),
            _ => chunk.chunk(self).map(drop),
        }
    }
}
