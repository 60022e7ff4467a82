//! Reads kernels and modules out of Debian packages.

use std::io::{BufRead, BufReader, Read, Seek};
use std::path::Path;

use marcot_api::{Error, Result};

use crate::compression::{decoder, read_all, unreadable};
use crate::corrupt;
use crate::modules::{Available, BUILTIN_LIST, module_name};

const MAGIC: &[u8] = b"!<arch>\n";
const MEMBER_HEADER: usize = 60;
const MAX_MEMBERS: usize = 16;
const MAX_UNPACKED: u64 = 8 << 30;

pub fn is_package(path: &Path) -> Result<bool> {
    Ok(read_all(fs_err::File::open(path)?.take(MAGIC.len() as u64))? == MAGIC)
}

/// Adds the package's modules to `modules`, and returns its kernel image if it has one.
pub fn unpack(path: &Path, modules: &mut Available) -> Result<Option<Vec<u8>>> {
    let mut archive = files(path)?;
    let mut image = None;
    for entry in archive.entries().map_err(unreadable)? {
        let entry = entry.map_err(unreadable)?;
        if !entry.header().entry_type().is_file() {
            continue;
        }
        let path = String::from_utf8_lossy(&entry.path_bytes()).into_owned();
        let file = path.rsplit('/').next().unwrap_or_default();
        if let Some(name) = module_name(file) {
            modules.add(name, &read_all(entry)?)?;
        } else if file == BUILTIN_LIST {
            modules.add_builtin(&read_all(entry)?);
        } else if file == "vmlinuz" || file.starts_with("vmlinuz-") {
            image = Some(read_all(entry)?);
        }
    }
    // The stream's checksum comes after the archive's end.
    std::io::copy(&mut archive.into_inner(), &mut std::io::sink()).map_err(unreadable)?;
    Ok(image)
}

/// Gives `read` the archive of Linux that is in a source package.
pub fn read_source(path: &Path, read: impl FnOnce(&mut dyn BufRead) -> Result<()>) -> Result<()> {
    for entry in files(path)?.entries().map_err(unreadable)? {
        let entry = entry.map_err(unreadable)?;
        let path = String::from_utf8_lossy(&entry.path_bytes()).into_owned();
        let file = path.rsplit('/').next().unwrap_or_default();
        if entry.header().entry_type().is_file() && file.starts_with("linux-source-") && file.contains(".tar")
        {
            return read(&mut BufReader::new(entry));
        }
    }
    Err(Error::invalid("the package holds no source of Linux").hint("give one such as linux-source-6.12"))
}

fn files(path: &Path) -> Result<tar::Archive<impl Read>> {
    let data = decoder(BufReader::with_capacity(1 << 16, data_member(path)?))?;
    Ok(tar::Archive::new(data.take(MAX_UNPACKED)))
}

/// A package is an `ar` archive, one member of which is a tar archive of its files.
fn data_member(path: &Path) -> Result<impl Read> {
    let mut file = fs_err::File::open(path)?;
    file.seek_relative(MAGIC.len() as i64)?;
    for _ in 0..MAX_MEMBERS {
        let header = read_all((&mut file).take(MEMBER_HEADER as u64))?;
        let size =
            header.get(48..58).and_then(|digits| str::from_utf8(digits).ok()?.trim().parse::<u32>().ok());
        let Some(size) = size else { break };
        if header.starts_with(b"data.tar") {
            return Ok(file.take(size.into()));
        }
        file.seek_relative(i64::from(size) + i64::from(size % 2))?;
    }
    Err(corrupt("the package is damaged or cut off: it has no data.tar"))
}
