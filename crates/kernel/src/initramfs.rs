//! The guest's first root, as a cpio archive in the "new ASCII" format.

use marcot_protocol::MODULES_DIR;

const DIRECTORY: usize = 0o040_755;
const PROGRAM: usize = 0o100_755;
const FILE: usize = 0o100_644;
const CHARACTER_DEVICE: usize = 0o020_600;
const CONSOLE: (usize, usize) = (5, 1);

#[derive(Default)]
struct Archive {
    bytes: Vec<u8>,
    entries: usize,
}

impl Archive {
    fn add(&mut self, name: &str, mode: usize, data: &[u8]) {
        self.entries += 1;
        let (major, minor) = if mode == CHARACTER_DEVICE { CONSOLE } else { (0, 0) };
        self.bytes.extend(b"070701");
        // Inode, mode, owner, group, links, mtime, size, the device it is on, the device it is, the name's
        // size, and a checksum that is not used.
        for field in [self.entries, mode, 0, 0, 1, 0, data.len(), 0, 0, major, minor, name.len() + 1, 0] {
            self.bytes.extend(format!("{field:08x}").as_bytes());
        }
        self.padded(&[name.as_bytes(), b"\0"].concat());
        self.padded(data);
    }

    fn padded(&mut self, bytes: &[u8]) {
        self.bytes.extend_from_slice(bytes);
        self.bytes.resize(self.bytes.len().next_multiple_of(4), 0);
    }
}

pub fn build(init: &[u8], modules: &[(&str, Vec<u8>)]) -> Vec<u8> {
    let mut archive = Archive::default();
    archive.add("dev", DIRECTORY, &[]);
    archive.add("dev/console", CHARACTER_DEVICE, &[]);
    archive.add("init", PROGRAM, init);
    archive.add(MODULES_DIR, DIRECTORY, &[]);
    for (path, bytes) in modules {
        archive.add(path, FILE, bytes);
    }
    archive.add("TRAILER!!!", 0, &[]);
    archive.bytes
}
