//! A disk that a test can fill.

use std::fs::File;

use rustix::fs::{FallocateFlags, fallocate};
use rustix::mount::{UnmountFlags, unmount};

use super::World;

/// The test's home, on ext4 in the run's private mount namespace. A full tmpfs would fail even the reads of a
/// mapped hole, which a VM's memory is full of.
pub struct Disk<'a> {
    world: &'a World,
    filler: File,
}

impl Disk<'_> {
    pub fn new(world: &World) -> Disk<'_> {
        world.host_sh("truncate -s 2G ext4; mkfs.ext4 -q -m 0 ext4; mkdir disk; mount -o loop ext4 disk");
        let disk = Disk { world, filler: File::create(world.dir.join("disk/filler")).unwrap() };
        world.use_own_home("disk/home");
        disk
    }

    pub fn fill(&self) {
        // Blocks that were freed can be taken only once the journal has that.
        rustix::fs::syncfs(&self.filler).unwrap();
        for size in [1 << 26, 1 << 20, 1 << 12] {
            let end = || self.filler.metadata().unwrap().len();
            while fallocate(&self.filler, FallocateFlags::empty(), end(), size).is_ok() {}
        }
    }

    pub fn leave_free(&self, bytes: u64) {
        self.fill();
        self.filler.set_len(self.filler.metadata().unwrap().len() - bytes).unwrap();
        rustix::fs::syncfs(&self.filler).unwrap();
    }

    pub fn empty(&self) {
        self.filler.set_len(0).unwrap();
    }
}

impl Drop for Disk<'_> {
    fn drop(&mut self) {
        self.empty();
        for name in self.world.marcot("ls -aq").run().text().lines() {
            self.world.marcot(["rm", "-f", name]).run();
        }
        unmount(self.world.dir.join("disk"), UnmountFlags::DETACH).unwrap();
    }
}
