//! The link between a guest and its gateway. Every guest has the same addresses, so that saved memory can
//! be restored as any sandbox.

use std::net::{Ipv4Addr, Ipv6Addr};

pub const GUEST_MAC: [u8; 6] = [0x52, 0x54, 0x00, 0x12, 0x34, 0x56];
pub const GATEWAY_MAC: [u8; 6] = [0x52, 0x54, 0x00, 0x12, 0x34, 0x01];
/// The guest's name for its end.
pub const INTERFACE: &str = "eth0";
/// Frames never leave the host, so they may be as large as a packet can be.
pub const MTU: u16 = 65520;
pub const PREFIX_V4: u8 = 24;
pub const PREFIX_V6: u8 = 64;

/// A place on the link.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Station {
    pub v4: Ipv4Addr,
    pub v6: Ipv6Addr,
}

const fn station(number: u8) -> Station {
    Station {
        v4: Ipv4Addr::new(10, 0, 2, number),
        v6: Ipv6Addr::new(0xfd6d, 0x6172, 0x636f, 0, 0, 0, 0, number as u16),
    }
}

/// The router and the resolver.
pub const GATEWAY: Station = station(1);
/// Stands for the host's loopback.
pub const HOST: Station = station(2);
/// What marcot itself offers, such as a model.
pub const SERVICES: Station = station(3);
pub const GUEST: Station = station(15);

pub const HOST_NAME: &str = "host.marcot.internal";
