//! The guest's TCP connections: making one for the host, and listing those that programs hold.

use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};

use bytes::BytesMut;
use marcot_protocol::Outcome;
use marcot_protocol::mux::{Item, MAX_DATA, Stream};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;

use crate::failure::Context;
use crate::guest::{guest, read_text};

pub async fn connect(address: Option<IpAddr>, port: u16, Stream { mut tx, mut rx }: Stream) {
    let loopback =
        [Ipv4Addr::LOCALHOST.into(), marcot_protocol::net::GUEST.v4.into(), Ipv6Addr::LOCALHOST.into()];
    let mut outcome = Err(None);
    for address in address.as_ref().map_or(&loopback[..], std::slice::from_ref) {
        if let Err(first) = outcome {
            outcome = TcpStream::connect((*address, port)).await.map_err(|error| first.or(Some(error)));
        }
    }
    let outcome = outcome.map_err(|error| error.expect("one address was tried"));
    let mut socket = match outcome.context(format_args!("connecting to port {port} in the guest")) {
        Ok(socket) => socket,
        Err(failure) => return drop(tx.send(&Outcome::<()>::Err(failure)).await),
    };
    let _ = socket.set_nodelay(true);
    let (mut read, mut write) = socket.split();
    let inwards = async {
        // A program may answer without reading all that was sent.
        let mut is_read = true;
        loop {
            match rx.next::<()>().await? {
                Some(Item::Data(data)) => is_read = is_read && write.write_all(&data).await.is_ok(),
                Some(_) => drop(write.shutdown().await),
                None => return io::Result::Ok(()),
            }
        }
    };
    let outwards = async {
        tx.send(&Outcome::Ok(())).await?;
        let mut buffer = BytesMut::new();
        let ended = loop {
            buffer.reserve(MAX_DATA / 4);
            match read.read_buf(&mut buffer).await {
                Ok(1..) => tx.data(buffer.split().freeze()).await?,
                ended => break ended.map(drop).context("the connection in the guest"),
            }
        };
        tx.send(&ended).await?;
        tx.closed().await;
        io::Result::Ok(())
    };
    let mut inwards = std::pin::pin!(inwards);
    tokio::select! {
        _ = &mut inwards => {}
        // What the host sent before it left is still owed.
        _ = outwards => drop(inwards.await),
    }
}

/// The local port and the peer of each connection that leads out of the guest.
pub fn connections() -> Vec<(u16, SocketAddr)> {
    let tables = ["net/tcp", "net/tcp6"].map(|table| read_text(&guest().proc, table).unwrap_or_default());
    tables.iter().flat_map(|table| table.lines()).filter_map(connection).collect()
}

fn connection(line: &str) -> Option<(u16, SocketAddr)> {
    const WAITING_FOR_NOTHING: [&str; 3] = ["06", "07", "0A"];
    let mut fields = line.split_whitespace().skip(1);
    let (local, peer) = (address(fields.next()?)?, address(fields.next()?)?);
    let is_outside = !peer.ip().is_loopback() && peer.ip() != local.ip();
    (is_outside && !WAITING_FOR_NOTHING.contains(&fields.next()?)).then_some((local.port(), peer))
}

/// The kernel prints each 32 bits of an address as a number in its own byte order.
fn address(text: &str) -> Option<SocketAddr> {
    let (words, port) = text.split_once(':')?;
    let word = |at| u32::from_str_radix(words.get(at..at + 8)?, 16).ok().map(u32::to_ne_bytes);
    let bytes = (0..words.len()).step_by(8).map(word).collect::<Option<Vec<_>>>()?.concat();
    let short = <[u8; 4]>::try_from(&bytes[..]).map(IpAddr::from);
    let ip = short.or_else(|_| <[u8; 16]>::try_from(&bytes[..]).map(IpAddr::from)).ok()?;
    Some(SocketAddr::new(ip.to_canonical(), u16::from_str_radix(port, 16).ok()?))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_connections_that_lead_out_are_listed() {
        let peer = Some((0x9c40, "1.2.3.4:443".parse().unwrap()));
        assert_eq!(connection("0: 0F02000A:9C40 04030201:01BB 01 00000000:00000000"), peer);
        let mapped = |address| format!("0000000000000000FFFF0000{address}");
        assert_eq!(
            connection(&format!("0: {}:9C40 {}:01BB 01", mapped("0F02000A"), mapped("04030201"))),
            peer
        );
        for line in ["sl local_address rem_address st", "1: 00000000:0050 00000000:0000 0A"] {
            assert_eq!(connection(line), None);
        }
        assert_eq!(connection("2: 0100007F:9C40 0100007F:0050 01"), None);
    }
}
