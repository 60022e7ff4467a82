//! The files in a tar of images, read where they lie.

use std::collections::HashMap;
use std::fs::File;
use std::io::{self, Read, Seek, SeekFrom};
use std::os::unix::fs::FileExt;
use std::path::Path;

use marcot_api::{Code, Error, Result};
use marcot_store::Special;

use crate::Images;
use crate::compression::{Compression, decompress};
use crate::progress::Metered;
use crate::tar::read::{Reader, cut_off};
use crate::tar::{Shape, join, names};

const MAX_MEMBERS: usize = 1 << 18;
const MAX_NAME: usize = 1024;
const MAX_LINKS: usize = 8;

pub struct Archive {
    file: File,
    members: HashMap<String, Item>,
}

enum Item {
    File {
        at: u64,
        size: u64,
    },
    /// `docker save` writes a layer that occurs twice as a link.
    Link(String),
}

impl Archive {
    pub fn open(images: &Images, path: &Path) -> Result<Archive> {
        let file = seekable(images, path)?;
        let length = file.metadata()?.len();
        let mut members = HashMap::new();
        let mut tar = Reader::new(&file);
        while let Some(member) = tar.next()? {
            let name = plain("", &member.path);
            let item = match member.shape {
                Shape::File { data, .. } => {
                    let (at, size) =
                        (tar.input.stream_position()?, data.iter().map(|run| run.end - run.start).sum());
                    if at + size > length {
                        return Err(cut_off());
                    }
                    tar.input.seek(SeekFrom::Start(at + size))?;
                    Item::File { at, size }
                }
                Shape::Link(to) if to.len() <= MAX_NAME => Item::Link(plain("", &to)),
                Shape::Special(Special::Symlink(to)) if to.len() <= MAX_NAME => {
                    Item::Link(plain(&format!("{name}/.."), &to))
                }
                _ => continue,
            };
            if members.len() == MAX_MEMBERS || name.len() > MAX_NAME {
                return Err(Error::new(
                    Code::LimitExceeded,
                    "it has more files, or longer names, than an archive of images has",
                )
                .hint("for a tar of a root, use `rootfs:`"));
            }
            members.insert(name, item);
        }
        Ok(Archive { file, members })
    }

    pub fn get(&self, name: &str) -> Option<Section<'_>> {
        let mut item = self.members.get(&plain("", name.as_bytes()))?;
        for _ in 0..MAX_LINKS {
            match *item {
                Item::File { at, size } => return Some(Section { file: &self.file, at, size }),
                Item::Link(ref to) => item = self.members.get(to)?,
            }
        }
        None
    }
}

/// An archive's index may come last, so a pipe or a compressed file is first copied to a file without a name.
fn seekable(images: &Images, path: &Path) -> Result<File> {
    let mut file = fs_err::File::open(path)?;
    let stat = file.metadata()?;
    if stat.is_file() {
        let mut start = Vec::new();
        file.by_ref().take(Compression::MAGIC).read_to_end(&mut start)?;
        file.rewind()?;
        if Compression::of(&start)? == Compression::None {
            return Ok(file.into_parts().0);
        }
    }
    let mut copy = io::BufWriter::with_capacity(1 << 20, images.scratch_file()?);
    let input =
        Metered::new(file, &images.report, path.display().to_string(), stat.is_file().then_some(stat.len()));
    io::copy(&mut decompress(input)?, &mut copy)?;
    let mut copy = copy.into_inner().map_err(io::IntoInnerError::into_error)?;
    copy.rewind()?;
    Ok(copy)
}

/// `path` as seen from `dir`, without `.` and `..`.
fn plain(dir: &str, path: &[u8]) -> String {
    String::from_utf8_lossy(&names(&join(dir.as_bytes(), path)).join(&b'/')).into_owned()
}

/// The content of one member. Several can be read at once.
pub struct Section<'a> {
    file: &'a File,
    at: u64,
    pub size: u64,
}

impl Read for Section<'_> {
    fn read(&mut self, into: &mut [u8]) -> io::Result<usize> {
        let wanted = into.len().min(self.size.try_into().unwrap_or(usize::MAX));
        let length = self.file.read_at(&mut into[..wanted], self.at)?;
        self.at += length as u64;
        self.size -= length as u64;
        Ok(length)
    }
}
