//! Images that are files of one host, on their way to or from another.

use std::io::{self, Write};
use std::path::Path;

use marcot_api::{Reporter, Result};

use super::{Stamp, directory, stat};
use crate::digest::Digest;
use crate::progress::Metered;
use crate::reference::{self, Format, Layout, Local};

/// An IMAGE that names a path.
#[derive(Clone)]
pub struct HostImage(Local);

impl HostImage {
    /// Nothing, for an image of a registry or a built-in one.
    pub fn parse(text: &str) -> Result<Option<HostImage>> {
        Ok(Local::parse(text)?.filter(|local| *local != Local::Busybox).map(HostImage))
    }

    /// As `load` and `save` read it, for which a bare path is an archive.
    pub fn parse_file(text: &str) -> Result<Option<HostImage>> {
        if Local::parse(text)?.is_some() {
            return HostImage::parse(text);
        }
        let layout = Layout { format: Format::OciArchive, path: reference::absolute(text)?, tag: None };
        Ok(Some(HostImage(Local::Layout(layout))))
    }

    pub fn path(&self) -> &Path {
        match &self.0 {
            Local::Rootfs(path) | Local::Layout(Layout { path, .. }) => path,
            Local::Busybox => unreachable!("it has no path"),
        }
    }

    /// Whether it is written as a directory.
    pub fn is_oci_directory(&self) -> bool {
        matches!(self.0, Local::Layout(Layout { format: Format::Oci, .. }))
    }

    /// The same image, as one file at `path`.
    pub fn as_file(&self, path: &Path) -> String {
        match &self.0 {
            Local::Layout(Layout { format, tag, .. }) => {
                let format = if *format == Format::Oci { Format::OciArchive } else { *format };
                Layout { format, path: path.into(), tag: tag.clone() }.to_string()
            }
            _ => Local::Rootfs(path.into()).to_string(),
        }
    }

    /// The name of its copy on another host, which changes whenever its files do. No registry has that domain.
    pub fn name_abroad(&self) -> Result<String> {
        let path = self.path();
        let stamp = Stamp::of(&self.0, path, Path::new(""))?;
        stamp.settle();
        let fresh = || Digest::of(format!("{}{}", jiff::Timestamp::now(), self.0).as_bytes());
        let tag = stamp.digest(&self.0.to_string()).unwrap_or_else(fresh).hex();
        let name = path.file_name().unwrap_or_default().to_string_lossy().to_ascii_lowercase();
        let words = name.split(|c: char| !c.is_ascii_alphanumeric()).filter(|word| !word.is_empty());
        let stem = words.map(|word| &word[..word.len().min(30)]).take(4).collect::<Vec<_>>().join("-");
        Ok(format!("client.invalid/{}:{tag:.16}", if stem.is_empty() { "image" } else { &stem }))
    }

    /// Writes the file that [`HostImage::as_file`] stands for.
    pub fn pack(&self, report: &Reporter, out: impl Write) -> Result<()> {
        let (path, found) = (self.path(), stat(self.path())?);
        let size = found.is_file().then_some(found.len());
        let mut out = Metered::new(out, report, format!("Sending {}", self.0), size);
        if found.is_dir() {
            return directory::write(path, Path::new(""), report, out);
        }
        io::copy(&mut fs_err::File::open(path)?, &mut out)?;
        Ok(())
    }
}
