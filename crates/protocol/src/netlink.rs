//! Configures the guest's end of the link: the agent does in a VM, and the host for a namespace.

use std::io;
use std::net::IpAddr;
use std::os::fd::OwnedFd;

use rustix::net::{AddressFamily, RecvFlags, SendFlags, SocketFlags, SocketType};

use crate::net::{GATEWAY, GUEST, GUEST_MAC, INTERFACE, MTU, PREFIX_V4, PREFIX_V6};

// From Linux's `rtnetlink.h`, `if_link.h`, `if_addr.h` and `veth.h`.
const NEW_LINK: u16 = 16;
const NEW_ADDRESS: u16 = 20;
const NEW_ROUTE: u16 = 24;
const REQUEST_WITH_ANSWER: u16 = 0x5;
const CREATE: u16 = 0x400;
const LINK_ADDRESS: u16 = 1;
const LINK_NAME: u16 = 3;
const LINK_MTU: u16 = 4;
const LINK_INFO: u16 = 18;
const LINK_NAMESPACE_OF: u16 = 19;
const LINK_FAMILIES: u16 = 26;
const INFO_KIND: u16 = 1;
const INFO_DATA: u16 = 2;
const VETH_PEER: u16 = 1;
const ADDRESS_GENERATION: u16 = 8;
const ADDRESS_LOCAL: u16 = 2;
const NO_DUPLICATE_CHECK: u8 = 2;
const ROUTE_GATEWAY: u16 = 5;
const IPV4: u8 = 2;
const IPV6: u8 = 10;

fn attribute(kind: u16, value: &[u8]) -> Vec<u8> {
    let length = u16::try_from(4 + value.len()).expect("attributes are short");
    let mut bytes = [&length.to_ne_bytes()[..], &kind.to_ne_bytes(), value].concat();
    bytes.resize(bytes.len().next_multiple_of(4), 0);
    bytes
}

/// `struct ifinfomsg`.
fn link(index: u32, up: bool) -> Vec<u8> {
    [0, index, up.into(), up.into()].map(u32::to_ne_bytes).concat()
}

fn parts(address: IpAddr) -> (u8, Vec<u8>) {
    match address {
        IpAddr::V4(address) => (IPV4, address.octets().into()),
        IpAddr::V6(address) => (IPV6, address.octets().into()),
    }
}

/// A socket to the network namespace that its thread was in when it was opened.
pub struct Netlink(OwnedFd);

impl Netlink {
    pub fn open() -> io::Result<Netlink> {
        let flags = SocketFlags::CLOEXEC;
        Ok(Netlink(rustix::net::socket_with(AddressFamily::NETLINK, SocketType::RAW, flags, None)?))
    }

    fn ask(&self, kind: u16, flags: u16, parts: &[&[u8]]) -> io::Result<()> {
        let body = parts.concat();
        let length = u32::try_from(16 + body.len()).map_err(io::Error::other)?;
        let flags = REQUEST_WITH_ANSWER | flags;
        let message = [&length.to_ne_bytes()[..], &kind.to_ne_bytes(), &flags.to_ne_bytes(), &[0; 8], &body];
        rustix::net::send(&self.0, &message.concat(), SendFlags::empty())?;
        let mut answer = [0; 20];
        rustix::net::recv(&self.0, &mut answer, RecvFlags::empty())?;
        match i32::from_ne_bytes([answer[16], answer[17], answer[18], answer[19]]) {
            0 => Ok(()),
            negated => Err(io::Error::from_raw_os_error(-negated)),
        }
    }

    /// Makes a pair of devices: `name` here, and the guest's in the namespace of process `guest`.
    pub fn add_pair(&self, name: &str, guest: i32) -> io::Result<()> {
        let named = |name: &str| [link(0, false), attribute(LINK_NAME, name.as_bytes())].concat();
        let peer = [named(INTERFACE), attribute(LINK_NAMESPACE_OF, &guest.to_ne_bytes())].concat();
        let info = [attribute(INFO_KIND, b"veth"), attribute(INFO_DATA, &attribute(VETH_PEER, &peer))];
        self.ask(NEW_LINK, CREATE, &[&named(name), &attribute(LINK_INFO, &info.concat())])
    }

    pub fn raise_loopback(&self) -> io::Result<()> {
        self.ask(NEW_LINK, 0, &[&link(1, true)])
    }

    /// Brings a device up, and returns its index.
    pub fn raise(&self, name: &str, mac: [u8; 6]) -> io::Result<u32> {
        let index = rustix::net::netdevice::name_to_index(&self.0, name)?;
        // With no link-local address it asks for no router, and so is silent when idle. There may be no IPv6.
        let none = attribute(IPV6.into(), &attribute(ADDRESS_GENERATION, &[1]));
        let _ = self.ask(NEW_LINK, 0, &[&link(index, false), &attribute(LINK_FAMILIES, &none)]);
        let settings =
            [attribute(LINK_ADDRESS, &mac), attribute(LINK_MTU, &u32::from(MTU).to_ne_bytes())].concat();
        self.ask(NEW_LINK, 0, &[&link(index, true), &settings]).map(|()| index)
    }

    /// Gives the guest's device its addresses and its routes.
    pub fn configure_guest(&self) -> io::Result<()> {
        let index = self.raise(INTERFACE, GUEST_MAC)?;
        let add = |own: IpAddr, prefix, router: IpAddr| {
            let ((family, own), (_, router)) = (parts(own), parts(router));
            let header = [[family, prefix, NO_DUPLICATE_CHECK, 0], index.to_ne_bytes()].concat();
            self.ask(NEW_ADDRESS, CREATE, &[&header, &attribute(ADDRESS_LOCAL, &own)])?;
            // `struct rtmsg`: a static unicast route to everywhere, in the main table.
            let header = [family, 0, 0, 0, 254, 4, 0, 1, 0, 0, 0, 0];
            self.ask(NEW_ROUTE, CREATE, &[&header, &attribute(ROUTE_GATEWAY, &router)])
        };
        add(GUEST.v4.into(), PREFIX_V4, GATEWAY.v4.into())?;
        // It fails on a kernel whose IPv6 is switched off.
        let _ = add(GUEST.v6.into(), PREFIX_V6, GATEWAY.v6.into());
        Ok(())
    }
}
