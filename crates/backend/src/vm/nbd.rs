//! The server's side of the Network Block Device protocol, as far as QEMU needs it. QEMU is not trusted.

use std::io::{self, Read, Write};
use std::os::unix::net::UnixStream;

use marcot_api::{Code, Error, Result};

use super::pages::PAGE_BYTES;
use super::state::DISK_SIZE;

const MAX_TRANSFER: u32 = 1 << 20;
const MAX_OPTION: u32 = 8192;
const MAX_OPTIONS: usize = 32;

const OPTION_MAGIC: &[u8; 8] = b"IHAVEOPT";
const OPTION_REPLY_MAGIC: u64 = 0x3_e889_0455_65a9;
const REQUEST_MAGIC: u32 = 0x2560_9513;
const REPLY_MAGIC: u32 = 0x6744_6698;
const REPLY_HEADER: usize = 16;

/// A disk in pages. Every request lies within [`DISK_SIZE`].
pub trait Device: Send + Sync {
    fn read(&self, page: u64, buffer: &mut [u8]) -> Result<()>;

    fn is_writable(&self) -> bool {
        false
    }

    fn write(&self, _page: u64, _data: &[u8]) -> Result<()> {
        Err(Error::new(Code::PermissionDenied, "the disk is read-only"))
    }

    fn zero(&self, page: u64, _count: u64) -> Result<()> {
        self.write(page, &[])
    }
}

/// Serves one connection to its end. A device's error goes to `failed`, and reaches the guest as an I/O error.
pub fn serve(socket: &UnixStream, device: &dyn Device, failed: &mut dyn FnMut(Error)) -> io::Result<()> {
    negotiate(socket, device.is_writable())?;
    go_on(socket, device, failed)
}

/// As [`serve`], for a connection that is between two requests.
pub fn go_on(mut socket: &UnixStream, device: &dyn Device, failed: &mut dyn FnMut(Error)) -> io::Result<()> {
    loop {
        let request: [u8; 28] = receive(socket)?;
        let mut fields = &request[..];
        let magic = u32::from_be_bytes(receive(&mut fields)?);
        let [_, _, _, command] = receive(&mut fields)?;
        let cookie: [u8; 8] = receive(&mut fields)?;
        let offset = u64::from_be_bytes(receive(&mut fields)?);
        let length = u32::from_be_bytes(receive(&mut fields)?);

        const READ: u8 = 0;
        const WRITE: u8 = 1;
        const TRIM: u8 = 4;
        const WRITE_ZEROES: u8 = 6;
        let transfer = match command {
            READ | WRITE => length,
            TRIM | WRITE_ZEROES => 0,
            _ => return Ok(()),
        };
        if magic != REQUEST_MAGIC || transfer > MAX_TRANSFER {
            return Err(io::ErrorKind::InvalidData.into());
        }
        let mut reply = vec![0; REPLY_HEADER + transfer as usize];
        let data = &mut reply[REPLY_HEADER..];
        if command == WRITE {
            socket.read_exact(data)?;
        }
        let (length, page) = (u64::from(length), offset / PAGE_BYTES);
        let outcome = match command {
            _ if !(offset | length).is_multiple_of(PAGE_BYTES)
                || offset.saturating_add(length) > DISK_SIZE =>
            {
                Err(Error::invalid("a request is not for whole blocks of the disk"))
            }
            READ => device.read(page, data),
            WRITE => device.write(page, data),
            _ => device.zero(page, length / PAGE_BYTES),
        };
        if command != READ || outcome.is_err() {
            reply.truncate(REPLY_HEADER);
        }
        let errno = outcome.map_err(&mut *failed).map_or(libc::EIO, |()| 0);
        reply[..REPLY_HEADER]
            .copy_from_slice(&[&REPLY_MAGIC.to_be_bytes()[..], &errno.to_be_bytes(), &cookie].concat());
        socket.write_all(&reply)?;
    }
}

fn receive<const N: usize>(mut from: impl Read) -> io::Result<[u8; N]> {
    let mut bytes = [0; N];
    from.read_exact(&mut bytes).map(|()| bytes)
}

fn negotiate(mut socket: &UnixStream, writable: bool) -> io::Result<()> {
    const FIXED_NEWSTYLE_NO_ZEROES: u16 = 1 | 2;
    const GO: u32 = 7;
    const ACK: u32 = 1;
    const INFO: u32 = 3;
    const UNSUPPORTED: u32 = 1 << 31 | 1;
    const HAS_FLAGS: u16 = 1;
    const READ_ONLY: u16 = 1 << 1;
    const TRIM_AND_WRITE_ZEROES: u16 = 1 << 5 | 1 << 6;

    socket.write_all(&[b"NBDMAGIC", OPTION_MAGIC, &FIXED_NEWSTYLE_NO_ZEROES.to_be_bytes()[..]].concat())?;
    receive::<4>(socket)?;
    for _ in 0..MAX_OPTIONS {
        let header: [u8; 16] = receive(socket)?;
        let mut fields = &header[8..];
        let option = u32::from_be_bytes(receive(&mut fields)?);
        let length = u32::from_be_bytes(receive(&mut fields)?);
        if !header.starts_with(OPTION_MAGIC) || length > MAX_OPTION {
            break;
        }
        socket.read_exact(&mut vec![0; length as usize])?;
        let reply = |kind: u32, parts: &[&[u8]]| {
            let body = parts.concat();
            let words =
                [option, kind, u32::try_from(body.len()).expect("a short reply")].map(u32::to_be_bytes);
            [&OPTION_REPLY_MAGIC.to_be_bytes(), words.as_flattened(), &body].concat()
        };
        if option != GO {
            socket.write_all(&reply(UNSUPPORTED, &[]))?;
            continue;
        }
        // Without a flag for flushing, QEMU takes a write as done once it is answered.
        let flags = HAS_FLAGS | if writable { TRIM_AND_WRITE_ZEROES } else { READ_ONLY };
        let export = reply(INFO, &[&[0, 0], &DISK_SIZE.to_be_bytes(), &flags.to_be_bytes()]);
        let sizes = reply(INFO, &[&[0, 3], [4096, 4096, MAX_TRANSFER].map(u32::to_be_bytes).as_flattened()]);
        return socket.write_all(&[export, sizes, reply(ACK, &[])].concat());
    }
    Err(io::ErrorKind::InvalidData.into())
}

#[cfg(test)]
mod tests {
    use super::*;

    struct Sevens;

    impl Device for Sevens {
        fn read(&self, _: u64, buffer: &mut [u8]) -> Result<()> {
            buffer.fill(7);
            Ok(())
        }
    }

    #[test]
    fn bad_requests_fail_and_a_huge_one_ends_the_connection() {
        let (client, socket) = UnixStream::pair().unwrap();
        let server = std::thread::spawn(move || serve(&socket, &Sevens, &mut drop));
        (&client).write_all(&[&[0, 0, 0, 3], &OPTION_MAGIC[..], &[0, 0, 0, 7, 0, 0, 0, 0]].concat()).unwrap();
        receive::<{ 18 + 32 + 34 + 20 }>(&client).unwrap();
        let ask = |command: u8, offset: u64, length: u32| {
            let magic = REQUEST_MAGIC.to_be_bytes();
            let request =
                [&magic[..], &[0, 0, 0, command], &[1; 8], &offset.to_be_bytes(), &length.to_be_bytes()];
            (&client).write_all(&request.concat()).unwrap();
            receive::<REPLY_HEADER>(&client).ok().map(|reply| i32::from(reply[7]))
        };
        assert_eq!(ask(0, 4096, 4096), Some(0));
        assert_eq!(receive::<4096>(&client).unwrap(), [7; 4096]);
        assert_eq!(ask(0, 1, 4096), Some(libc::EIO));
        assert_eq!(ask(0, u64::MAX - 4095, 4096), Some(libc::EIO));
        assert_eq!(ask(4, 0, 4096), Some(libc::EIO));
        assert_eq!(ask(0, 0, u32::MAX), None);
        assert!(server.join().unwrap().is_err());
    }
}
