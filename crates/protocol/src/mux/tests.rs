use std::time::Duration;

use bytes::Bytes;
use tokio::io::{AsyncReadExt, AsyncWriteExt, DuplexStream, duplex, split};
use tokio::time::timeout;

use super::*;

const MOMENT: Duration = Duration::from_millis(50);

async fn pair() -> (Mux, mpsc::UnboundedReceiver<Stream>) {
    let (host, guest) = duplex(4096);
    let ((host_read, host_write), (guest_read, guest_write)) = (split(host), split(guest));
    let streams = accept(guest_read, guest_write);
    (Mux::connect(host_read, host_write).await.unwrap(), streams)
}

async fn open(mux: &Mux, streams: &mut mpsc::UnboundedReceiver<Stream>) -> (Stream, Stream) {
    let host = mux.open(&Request::Jobs).await.unwrap();
    let mut guest = streams.recv().await.unwrap();
    assert!(matches!(guest.rx.message().await.unwrap(), Request::Jobs));
    (host, guest)
}

fn raw(kind: Kind, stream: u32, length: u32) -> Vec<u8> {
    [&[kind as u8][..], &stream.to_le_bytes(), &length.to_le_bytes()].concat()
}

/// A host whose guest is played by the test, byte by byte.
async fn scripted(version: u32) -> (io::Result<Mux>, DuplexStream) {
    let (host, mut guest) = duplex(4 << 20);
    guest.write_all(&raw(Kind::Hello, version, 0)).await.unwrap();
    let (read, write) = split(host);
    (Mux::connect(read, write).await, guest)
}

#[tokio::test]
async fn a_message_longer_than_the_window_arrives_whole() {
    let (mux, mut streams) = pair().await;
    let (mut host, mut guest) = open(&mux, &mut streams).await;
    let long = "x".repeat(3 << 20);
    let (sent, got) = tokio::join!(host.tx.send(&long), guest.rx.message::<String>());
    sent.unwrap();
    assert!(got.unwrap() == long);
}

#[tokio::test]
async fn an_unread_stream_stalls_only_itself() {
    let (mux, mut streams) = pair().await;
    let (_unread, mut flood) = open(&mux, &mut streams).await;
    assert!(timeout(MOMENT, flood.tx.data(vec![0; 2 << 20].into())).await.is_err());
    let (mut host, mut guest) = open(&mux, &mut streams).await;
    guest.tx.aside(Bytes::from("hi")).await.unwrap();
    drop(guest);
    assert_eq!(host.rx.next::<()>().await.unwrap(), Some(Item::Aside("hi".into())));
    assert_eq!(host.rx.next::<()>().await.unwrap(), None);
    assert!(host.tx.data("late".into()).await.is_err());
}

#[tokio::test]
async fn nothing_travels_during_a_hold_and_nothing_is_lost() {
    let (mux, mut streams) = pair().await;
    let (mut host, mut guest) = open(&mux, &mut streams).await;
    mux.hold().await.unwrap();
    guest.tx.send(&1u8).await.unwrap();
    host.tx.send(&2u8).await.unwrap();
    assert!(timeout(MOMENT, host.rx.message::<u8>()).await.is_err());
    assert!(timeout(MOMENT, guest.rx.message::<u8>()).await.is_err());
    mux.release();
    assert_eq!(host.rx.message::<u8>().await.unwrap(), 1);
    assert_eq!(guest.rx.message::<u8>().await.unwrap(), 2);
}

#[tokio::test]
async fn a_new_epoch_voids_old_streams_and_what_they_parked() {
    let (mut host, guest) = duplex(4096);
    let (read, write) = split(guest);
    let mut streams = accept(read, write);
    let script = [raw(Kind::Hello, VERSION, 0), raw(Kind::Open, 1, 0), raw(Kind::Hold, 0, 0)];
    host.write_all(&script.concat()).await.unwrap();
    let mut old = streams.recv().await.unwrap();
    host.read_exact(&mut [0; 18]).await.unwrap();
    old.tx.send(&1u8).await.unwrap();

    let (read, write) = split(host);
    let mux = Mux::connect(read, write).await.unwrap();
    let (mut host, mut new) = open(&mux, &mut streams).await;
    assert!(old.rx.next::<u8>().await.is_err());
    assert!(old.tx.send(&2u8).await.is_err());
    drop(old);
    new.tx.send(&3u8).await.unwrap();
    assert_eq!(host.rx.message::<u8>().await.unwrap(), 3);
}

#[tokio::test]
async fn an_agent_from_the_future_is_refused_by_version() {
    let error = scripted(VERSION + 1).await.0.err().unwrap();
    assert!(error.to_string().contains(&format!("version {}", VERSION + 1)), "{error}");
}

#[tokio::test]
async fn a_guest_that_breaks_a_bound_loses_its_channel() {
    let full = [raw(Kind::Data, 1, 256 << 10), vec![0; 256 << 10]].concat();
    for (bytes, why) in [
        (raw(Kind::Data, 1, u32::MAX), "a frame of"),
        (raw(Kind::Open, 7, 0), "the host's"),
        (full.repeat(5), "window"),
        ([raw(Kind::Credit, 1, 4), vec![0xff; 4]].concat(), "credit"),
    ] {
        let (mux, mut guest) = scripted(VERSION).await;
        let mux = mux.unwrap();
        let _stream = mux.open(&Request::Jobs).await.unwrap();
        guest.write_all(&bytes).await.unwrap();
        let error = mux.closed().await.to_string();
        assert!(error.contains(why), "{error}");
    }
}

#[tokio::test]
async fn a_sender_learns_that_its_reader_has_left_without_sending() {
    let (mux, mut streams) = pair().await;
    let (mut host, mut guest) = open(&mux, &mut streams).await;
    assert!(timeout(MOMENT, guest.tx.closed()).await.is_err() && !guest.tx.is_closed());
    guest.tx.send(&7_u8).await.unwrap();
    assert_eq!(host.rx.message::<u8>().await.unwrap(), 7);
    drop(host.rx);
    guest.tx.closed().await;
    assert!(guest.tx.is_closed());
}
