//! The empty file system that every writable layer of one size starts from.

use std::fs::File;
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::process::Command;

use marcot_api::{Code, Error, Result};
use marcot_store::Batch;
use rustix::fs::MemfdFlags;

use super::disk::extents;
use super::pages::{PAGE, PAGE_BYTES, PageMap, Writer};
use super::platform::find_program;

/// Everything is spelt out, so that no default of the host's can pick what a guest's kernel lacks. With
/// `discard`, mke2fs knows that the tables are zeros, and tells the kernel not to clear them.
const OPTIONS: &str = "-q -F -b 4096 -I 256 -i 8192 -m 0 -U 6d617263-6f74-4000-8000-000000000000 \
    -E discard,lazy_itable_init=1,lazy_journal_init=1,root_owner=0:0,num_backup_sb=0 \
    -O none,has_journal,ext_attr,dir_index,filetype,extent,flex_bg,sparse_super,sparse_super2,large_file,huge_file,\
    uninit_bg,dir_nlink,extra_isize";

/// An empty ext4 of `size` bytes, which is made once and remembered.
pub fn empty(batch: &Batch, size: u64) -> Result<PageMap> {
    let key = format!("vm ext4 {size} {}", blake3::hash(OPTIONS.as_bytes()));
    if let Some(root) = batch.memo(&key)? {
        return Ok(PageMap { root: Some(root), ..PageMap::zeros(size) });
    }
    let (file, mut writer, mut content) =
        (format(size)?, Writer::new(batch, PageMap::zeros(size)), [0; PAGE]);
    for page in extents(&file)?.into_iter().flat_map(|data| data.start / PAGE_BYTES..data.end / PAGE_BYTES) {
        file.read_exact_at(&mut content, page * PAGE_BYTES)?;
        writer.set(page, &content)?;
    }
    let map = writer.finish()?;
    let root = map.root.ok_or_else(|| Error::new(Code::Io, "mke2fs wrote nothing"))?;
    batch.commit(|catalog| catalog.set_memo(&key, root))?;
    Ok(map)
}

/// Runs the host's mke2fs on a sparse file in memory.
pub fn format(size: u64) -> Result<File> {
    let program = find_program(Path::new("mke2fs")).ok_or_else(|| {
        Error::new(Code::MissingDependency, "mke2fs is not installed").hint("install the package e2fsprogs")
    })?;
    let file =
        File::from(rustix::fs::memfd_create("ext4", MemfdFlags::CLOEXEC).map_err(std::io::Error::from)?);
    file.set_len(size)?;
    let mut command = Command::new(&program);
    command.args(OPTIONS.split(' ')).arg("/proc/self/fd/0").env_clear().env("MKE2FS_CONFIG", "/dev/null");
    let output = command.stdin(file.try_clone()?).output()?;
    if !output.status.success() {
        let said = String::from_utf8_lossy(&output.stderr);
        return Err(Error::new(Code::Io, format!("{} failed: {}", program.display(), said.trim()))
            .hint("marcot needs e2fsprogs 1.43 or later"));
    }
    Ok(file)
}
