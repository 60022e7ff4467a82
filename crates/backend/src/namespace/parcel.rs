//! Runs of edits, which one thread hands to another.

use std::io;
use std::ops::Range;
use std::sync::mpsc::{SyncSender, sync_channel};
use std::thread::{self, Scope, ScopedJoinHandle};

use marcot_protocol::edit::{Edit, Sink};

/// What an entry takes on disk, roughly, besides its content.
pub const ENTRY_BYTES: u64 = 2048;
/// A thread hands over this much at a time, and runs this many parcels ahead of the one that takes them.
pub const PARCEL_BYTES: u64 = 1 << 20;
pub const PARCELS: usize = 2;

enum Piece {
    Edit(Edit),
    Data(Range<usize>),
}

#[derive(Default)]
pub struct Parcel {
    pieces: Vec<Piece>,
    data: Vec<u8>,
    pub weight: u64,
}

impl Parcel {
    pub fn edit(&mut self, edit: Edit) {
        self.weight += if matches!(edit, Edit::Hole(_)) { size_of::<Piece>() as u64 } else { ENTRY_BYTES };
        self.pieces.push(Piece::Edit(edit));
    }

    pub fn data(&mut self, data: &[u8]) {
        let start = self.data.len();
        self.data.extend_from_slice(data);
        self.weight += data.len() as u64;
        self.pieces.push(Piece::Data(start..self.data.len()));
    }

    pub fn is_full(&self) -> bool {
        self.weight >= PARCEL_BYTES
    }

    pub fn deliver(self, sink: &mut impl Sink) -> io::Result<()> {
        self.pieces.into_iter().try_for_each(|piece| match piece {
            Piece::Edit(edit) => sink.edit(edit),
            Piece::Data(range) => sink.data(&self.data[range]),
        })
    }
}

/// Gives `sink` what `source` sends. If that fills a parcel, `sink` works on a thread of its own meanwhile.
pub fn relay<S: Sink + Send>(
    sink: &mut S,
    source: impl FnOnce(&mut dyn Sink) -> io::Result<()>,
) -> io::Result<()> {
    thread::scope(|scope| {
        let mut relay = Relay { scope, parcel: Parcel::default(), idle: Some(sink), taker: None };
        let sent = source(&mut relay);
        if let Some(sink) = relay.idle {
            return sent.and_then(|()| relay.parcel.deliver(sink));
        }
        let sent = sent.and_then(|()| relay.hand_over());
        let Some((lane, taker)) = relay.taker else { return sent };
        drop(lane);
        // The sink's error is the cause of the source's.
        taker.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic)).and(sent)
    })
}

struct Relay<'scope, 'env, S> {
    scope: &'scope Scope<'scope, 'env>,
    parcel: Parcel,
    /// The sink, until the taker has it.
    idle: Option<&'scope mut S>,
    taker: Option<(SyncSender<Parcel>, ScopedJoinHandle<'scope, io::Result<()>>)>,
}

impl<S: Sink + Send> Relay<'_, '_, S> {
    fn hand_over(&mut self) -> io::Result<()> {
        if let Some(sink) = self.idle.take() {
            let (lane, parcels) = sync_channel::<Parcel>(PARCELS);
            let take = move || parcels.into_iter().try_for_each(|parcel| parcel.deliver(sink));
            self.taker = Some((lane, thread::Builder::new().spawn_scoped(self.scope, take)?));
        }
        let parcel = std::mem::take(&mut self.parcel);
        let sent = self.taker.as_ref().and_then(|(lane, _)| lane.send(parcel).ok());
        sent.ok_or_else(|| io::ErrorKind::BrokenPipe.into())
    }
}

impl<S: Sink + Send> Sink for Relay<'_, '_, S> {
    fn edit(&mut self, edit: Edit) -> io::Result<()> {
        self.parcel.edit(edit);
        if self.parcel.is_full() { self.hand_over() } else { Ok(()) }
    }

    fn data(&mut self, data: &[u8]) -> io::Result<()> {
        self.parcel.data(data);
        if self.parcel.is_full() { self.hand_over() } else { Ok(()) }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// It takes this much, and then fails.
    struct Bounded(Vec<u8>, usize);

    impl Sink for Bounded {
        fn edit(&mut self, _: Edit) -> io::Result<()> {
            self.data(b"edit")
        }

        fn data(&mut self, data: &[u8]) -> io::Result<()> {
            self.0.extend_from_slice(data);
            if self.0.len() > self.1 { Err(io::ErrorKind::StorageFull.into()) } else { Ok(()) }
        }
    }

    fn send(files: u8, sink: &mut dyn Sink) -> io::Result<()> {
        (0..files)
            .try_for_each(|file| sink.edit(Edit::Hole(1)).and_then(|()| sink.data(&vec![file; 100_000])))
    }

    #[test]
    fn a_relay_keeps_the_order_and_tells_the_sinks_error() {
        for files in [2, 100] {
            let [mut direct, mut relayed] = [(); 2].map(|()| Bounded(Vec::new(), usize::MAX));
            send(files, &mut direct).unwrap();
            relay(&mut relayed, |sink| send(files, sink)).unwrap();
            assert!(direct.0 == relayed.0);
            let error = relay(&mut Bounded(Vec::new(), 150_000), |sink| send(files, sink)).unwrap_err();
            assert_eq!(error.kind(), io::ErrorKind::StorageFull);
        }
    }
}
