//! Which addresses are part of the internet.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use ipnet::{IpNet, Ipv4Net, Ipv6Net};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Class {
    Public,
    /// Opened by a rule that lies within this range, and not by one that merely spans it.
    Private(IpNet),
    /// Where a cloud hands out credentials. Opened by a rule for this very address.
    Metadata,
    Loopback,
    /// No rule opens it. It says what it is.
    Unusable(&'static str),
}

const fn v4(address: [u8; 4], prefix: u8) -> IpNet {
    IpNet::V4(Ipv4Net::new_assert(Ipv4Addr::from_octets(address), prefix))
}

const fn v6([a, b, c]: [u16; 3], prefix: u8) -> IpNet {
    IpNet::V6(Ipv6Net::new_assert(Ipv6Addr::new(a, b, c, 0, 0, 0, 0, 0), prefix))
}

const METADATA: [IpAddr; 10] = [
    IpAddr::V4(Ipv4Addr::new(169, 254, 169, 254)),
    IpAddr::V4(Ipv4Addr::new(169, 254, 170, 2)),
    IpAddr::V4(Ipv4Addr::new(169, 254, 170, 23)),
    IpAddr::V4(Ipv4Addr::new(169, 254, 0, 23)),
    IpAddr::V4(Ipv4Addr::new(100, 100, 100, 200)),
    IpAddr::V4(Ipv4Addr::new(168, 63, 129, 16)),
    IpAddr::V4(Ipv4Addr::new(192, 0, 0, 192)),
    IpAddr::V6(Ipv6Addr::new(0xfd00, 0xec2, 0, 0, 0, 0, 0, 0x254)),
    IpAddr::V6(Ipv6Addr::new(0xfd00, 0xec2, 0, 0, 0, 0, 0, 0x23)),
    IpAddr::V6(Ipv6Addr::new(0xfd20, 0xce, 0, 0, 0, 0, 0, 0x254)),
];

const PRIVATE: [IpNet; 11] = [
    v4([10, 0, 0, 0], 8),
    v4([100, 64, 0, 0], 10),
    v4([169, 254, 0, 0], 16),
    v4([172, 16, 0, 0], 12),
    v4([192, 0, 0, 0], 24),
    v4([192, 168, 0, 0], 16),
    v4([198, 18, 0, 0], 15),
    v4([240, 0, 0, 0], 4),
    v6([0xfc00, 0, 0], 7),
    v6([0xfec0, 0, 0], 10),
    v6([0x64, 0xff9b, 1], 48),
];

/// The IPv4 address that a NAT64 or 6to4 router would take this one to.
pub fn embedded(address: IpAddr) -> Option<IpAddr> {
    let IpAddr::V6(address) = address else { return None };
    match address.segments() {
        [0x64, 0xff9b, 0, 0, 0, 0, high, low] | [0x2002, high, low, ..] => {
            Some(Ipv4Addr::from(u32::from(high) << 16 | u32::from(low)).into())
        }
        _ => None,
    }
}

pub fn class(address: IpAddr) -> Class {
    match address {
        _ if METADATA.contains(&address) => Class::Metadata,
        _ if address.is_loopback() => Class::Loopback,
        _ if address.is_multicast() => Class::Unusable("a multicast address"),
        IpAddr::V4(it) if it.is_broadcast() || it.octets()[0] == 0 => Class::Unusable("no host's address"),
        IpAddr::V6(it) if it.to_ipv4_mapped().is_some() => Class::Unusable("an IPv4-mapped address"),
        _ => match (PRIVATE.iter().find(|range| range.contains(&address)), embedded(address), address) {
            (Some(range), ..) => Class::Private(*range),
            (_, Some(inner), _) if class(inner) == Class::Public => Class::Public,
            (_, Some(_), _) => Class::Unusable("a translation of a special IPv4 address"),
            (.., IpAddr::V6(it)) if it.segments()[..2] == [0x2001, 0] => Class::Unusable("a Teredo address"),
            (.., IpAddr::V6(it)) if it.segments()[0] >> 13 != 1 => {
                Class::Unusable("a link-local or reserved address")
            }
            _ => Class::Public,
        },
    }
}

/// Whether `--net public` reaches it.
pub fn is_public(address: IpAddr) -> bool {
    class(address) == Class::Public
}
