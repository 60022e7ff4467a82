//! A disk that a test can fill, or cut the power of.

use std::fs::File;
use std::os::fd::AsRawFd;
use std::os::unix::fs::MetadataExt;

use rustix::fs::{FallocateFlags, fallocate};
use rustix::mount::{UnmountFlags, unmount};

use super::{World, eventually};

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

    /// Puts every name and size on the disk, and no file's content, as ext4 does by itself every few seconds.
    pub fn commit_journal(&self) {
        self.empty();
        self.filler.sync_all().unwrap();
    }

    /// From now on nothing reaches the disk, and all that was not synced is lost.
    pub fn cut_power(&self) {
        const SHUT_DOWN: libc::Ioctl = libc::_IOR::<u32>(b'X' as u32, 125);
        const WITHOUT_FLUSHING: u32 = 2;
        let around = self.world.dir.metadata().unwrap().dev();
        assert_ne!(self.filler.metadata().unwrap().dev(), around, "the test's own disk is not mounted");
        // SAFETY: the call only reads the number.
        let status = unsafe { libc::ioctl(self.filler.as_raw_fd(), SHUT_DOWN, &WITHOUT_FLUSHING) };
        assert_eq!(status, 0, "{}", std::io::Error::last_os_error());
    }

    /// Mounts what a cut has left, and makes the home look as if it were of an earlier boot. Nothing may run on it.
    pub fn reboot(&mut self) {
        let t = self.world;
        self.filler = tempfile::tempfile_in(&t.dir).unwrap();
        unmount(t.dir.join("disk"), UnmountFlags::DETACH).unwrap();
        // This takes the mount out of the namespaces that other tests' sandboxes have copied it into.
        std::fs::remove_dir(t.dir.join("disk")).unwrap();
        eventually("the disk is let go", || t.host_sh("losetup -j ext4").is_empty());
        t.host_sh(
            "mkdir disk; mount -o loop ext4 disk; cd disk/home; read boot < /proc/sys/kernel/random/boot_id
             for file in store/boot cache/*.lock sandboxes/*/guest/layer.json; do
                 [ ! -e $file ] || sed -i s/$boot/earlier/ $file
             done
             for layer in sandboxes/*/guest/layer; do
                 [ ! -e $layer/opened-$boot ] || mv $layer/opened-$boot $layer/opened-earlier
             done",
        );
        self.filler = File::create(t.dir.join("disk/filler")).unwrap();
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
