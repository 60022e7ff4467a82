//! The guest's network device: a TAP device, or where `/dev/net/tun` is closed to this user or missing, as in
//! most containers, one of a veth pair whose other end is a packet socket in a namespace of its own.

use std::io;
use std::os::fd::{AsFd, AsRawFd, OwnedFd};

use marcot_api::{Code, Error, Result};
use marcot_protocol::net::{GATEWAY_MAC, INTERFACE};
use marcot_protocol::netlink::Netlink;
use rustix::fs::{Mode, OFlags};
use rustix::net::{AddressFamily, SocketFlags, SocketType};
use rustix::thread::{ThreadNameSpaceType, UnshareFlags};

use super::checked;
use super::process::Init;
use super::userns::unshare;

const PEER: &str = "gateway";
/// The kernel may grant less.
const PACKET_BUFFER: usize = 8 << 20;

/// Gives the guest its device, and returns the host's end. It moves the calling thread to another network
/// namespace for good.
pub fn plug(init: &Init) -> Result<OwnedFd> {
    let plugged = || {
        rustix::thread::move_into_thread_name_spaces(init.as_fd(), ThreadNameSpaceType::NETWORK)?;
        let guest = Netlink::open()?;
        let end = tap().or_else(|tap| {
            pair(init)
                .map_err(|pair| io::Error::other(format!("no TAP device ({tap}), and no veth ({pair})")))
        })?;
        guest.configure_guest().map(|()| end)
    };
    plugged().map_err(|error: io::Error| {
        Error::new(Code::Unsupported, format!("cannot give the guest a network: {error}"))
            .hint("load the kernel's `tun` or `veth` module, or use --net none")
    })
}

fn tap() -> io::Result<OwnedFd> {
    let tap =
        rustix::fs::open("/dev/net/tun", OFlags::RDWR | OFlags::CLOEXEC | OFlags::NONBLOCK, Mode::empty())?;
    let flags = libc::IFF_TAP | libc::IFF_NO_PI | libc::IFF_VNET_HDR;
    // SAFETY: zeros are a valid `ifreq`, which the first request reads and writes. The second takes a number.
    unsafe {
        let mut request: libc::ifreq = std::mem::zeroed();
        for (slot, byte) in request.ifr_name.iter_mut().zip(INTERFACE.bytes()) {
            *slot = byte as _;
        }
        request.ifr_ifru.ifru_flags = flags.try_into().map_err(io::Error::other)?;
        checked(libc::ioctl(tap.as_raw_fd(), libc::TUNSETIFF, &raw mut request))?;
        // It goes with the namespace, later. Otherwise closing it would wait for the kernel.
        checked(libc::ioctl(tap.as_raw_fd(), libc::TUNSETPERSIST, 1))?;
    }
    Ok(tap)
}

fn pair(init: &Init) -> io::Result<OwnedFd> {
    unshare(UnshareFlags::NEWNET)?;
    let ours = Netlink::open()?;
    ours.add_pair(PEER, init.pid.as_raw_nonzero().get())?;
    let index = ours.raise(PEER, GATEWAY_MAC)?;
    let flags = SocketFlags::CLOEXEC | SocketFlags::NONBLOCK;
    let socket = rustix::net::socket_with(AddressFamily::PACKET, SocketType::RAW, flags, None)?;
    rustix::net::sockopt::set_socket_recv_buffer_size(&socket, PACKET_BUFFER)?;
    rustix::net::sockopt::set_socket_send_buffer_size(&socket, PACKET_BUFFER)?;
    fn length<T>(value: &T) -> libc::socklen_t {
        size_of_val(value).try_into().expect("it is small")
    }
    // SAFETY: zeros are a valid `sockaddr_ll`, and each pointer comes with the length of what it points at.
    unsafe {
        let on: libc::c_int = 1;
        for option in [libc::PACKET_VNET_HDR, libc::PACKET_QDISC_BYPASS, libc::PACKET_IGNORE_OUTGOING] {
            let value = (&raw const on).cast();
            checked(libc::setsockopt(socket.as_raw_fd(), libc::SOL_PACKET, option, value, length(&on)))?;
        }
        let mut address: libc::sockaddr_ll = std::mem::zeroed();
        address.sll_family = AddressFamily::PACKET.as_raw();
        address.sll_protocol = u16::try_from(libc::ETH_P_ALL).map_err(io::Error::other)?.to_be();
        address.sll_ifindex = index.cast_signed();
        checked(libc::bind(socket.as_raw_fd(), (&raw const address).cast(), length(&address)))?;
    }
    Ok(socket)
}
