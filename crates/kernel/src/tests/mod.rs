mod building;
mod samples;

use std::io::Write;
use std::process::{Command, Stdio};
use std::sync::{Arc, Mutex};

use samples::*;

use super::*;

/// A host with no kernel, whose apt knows only a loopback server.
struct World {
    dir: tempfile::TempDir,
    kernels: Kernels,
    events: Arc<Mutex<Vec<Event>>>,
    url: String,
}

impl World {
    fn new() -> World {
        let dir = tempfile::tempdir().unwrap();
        let (root, shown) = (dir.path(), dir.path().display());
        let url = serve(root.join("www"));
        let config = format!(
            r#"Dir "{shown}/apt/"; Dir::State::status "/dev/null"; APT::Architecture "amd64";
               Acquire::http::Proxy "DIRECT"; Acquire::Retries "0";"#
        );
        let files = vec![
            ("apt.conf".into(), config.into()),
            ("apt/etc/apt/sources.list".into(), format!("deb [trusted=yes] {url} ./\n").into()),
            ("apt/var/lib/apt/lists/partial/.keep".into(), Vec::new()),
            ("apt/var/cache/apt/.keep".into(), Vec::new()),
            ("www/Packages".into(), Vec::new()),
        ];
        write_files(root, &files);
        let events = Arc::new(Mutex::new(Vec::new()));
        let sink = events.clone();
        let kernels = Kernels {
            host: Host { root: root.join("host"), apt_config: Some(root.join("apt.conf")) },
            ..Kernels::new(&root.join("kernels"), Arc::new(move |event| sink.lock().unwrap().push(event)))
        };
        World { dir, kernels, events, url }
    }

    fn path(&self, name: &str) -> PathBuf {
        self.dir.path().join(name)
    }

    fn install_file(&self, bytes: &[u8], modules: &Files) -> Result<KernelInfo> {
        let dir = tempfile::tempdir_in(self.dir.path()).unwrap();
        write_files(dir.path(), modules);
        std::fs::write(self.path("file"), bytes).unwrap();
        let modules = Some(dir.path().into());
        self.kernels.install(&KernelSource::File { path: self.path("file"), sha256: None, modules })
    }

    fn publish(&self, name: &str, version: &str, depends: &str, files: &Files) {
        let bytes = deb(files);
        std::fs::write(self.path(&format!("www/{name}.deb")), &bytes).unwrap();
        let mut index = std::fs::OpenOptions::new().append(true).open(self.path("www/Packages")).unwrap();
        let (size, hash) = (bytes.len(), sha256(&bytes));
        writeln!(index, "Package: {name}\nVersion: {version}\nArchitecture: amd64\nDepends: {depends}")
            .unwrap();
        writeln!(index, "Filename: {name}.deb\nSize: {size}\nSHA256: {hash}\n").unwrap();
    }

    fn publish_kernel(&self, meta: &str, release: &str) {
        self.publish(meta, release, &format!("linux-image-{release} (= {release})"), &Vec::new());
        self.publish(&format!("linux-image-{release}"), release, "kmod", &whole(release));
    }

    fn notices(&self, word: &str) -> usize {
        let events = self.events.lock().unwrap();
        events
            .iter()
            .filter(|event| matches!(event, Event::Notice { message } if message.contains(word)))
            .count()
    }

    #[track_caller]
    fn refuses(&self, outcome: Result<KernelInfo>, code: Code, words: &str) {
        let error = outcome.unwrap_err();
        assert!(error.code == code && error.message.contains(words) && error.hint.is_some(), "{error:?}");
        let left: Vec<_> =
            std::fs::read_dir(self.path("kernels")).unwrap().map(|e| e.unwrap().file_name()).collect();
        assert_eq!(left, [LOCK]);
    }
}

fn whole(release: &str) -> Files {
    [image_file(release), module_files(release, &DRIVERS)].concat()
}

#[test]
fn debians_package_gives_a_small_kernel_and_an_initramfs_that_cpio_reads() {
    let fixtures = std::env::var_os("MARCOT_FIXTURES")
        .map_or_else(|| Path::new(env!("CARGO_MANIFEST_DIR")).join("../../target/fixtures"), PathBuf::from);
    let world = World::new();
    let source = KernelSource::File { path: fixtures.join("kernel.deb"), sha256: None, modules: None };
    let info = world.kernels.install(&source).unwrap();
    assert!(info.modules.len() < 20 && info.size.0 < 80 << 20, "{info:?}");
    assert_eq!(world.kernels.verify().unwrap(), std::slice::from_ref(&info));

    let kernel = world.kernels.current().unwrap();
    assert!(kernel.has_driver("virtiofs").unwrap());
    assert_eq!(elf::Image::parse(&std::fs::read(&kernel.elf).unwrap()).unwrap().release, info.release);
    let initramfs = kernel.initramfs(b"agent").unwrap();
    assert!(initramfs == kernel.initramfs(b"agent").unwrap());
    std::fs::write(world.path("cpio"), initramfs).unwrap();
    let listing =
        Command::new("busybox").args(["cpio", "-t", "-F"]).arg(world.path("cpio")).output().unwrap();
    let modules =
        info.modules.iter().enumerate().map(|(index, name)| format!("modules/{index:02}-{name}.ko\n"));
    let expected = format!("dev\ndev/console\ninit\nmodules\n{}", modules.collect::<String>());
    assert_eq!(String::from_utf8_lossy(&listing.stdout), expected);
}

#[test]
fn every_form_of_one_kernel_gets_the_same_id() {
    let (world, elf, modules) = (World::new(), kernel(RELEASE), module_files(RELEASE, &DRIVERS));
    let id = world.install_file(&elf, &modules).unwrap().id;
    for method in ["gz", "xz", "zst", "lz4"] {
        assert_eq!(world.install_file(&bzimage(method, &elf), &modules).unwrap().id, id, "{method}");
    }
    assert_eq!(world.install_file(&compress("gz", &elf), &modules).unwrap().id, id);
    assert_eq!(world.install_file(&deb(&whole(RELEASE)), &Vec::new()).unwrap().id, id);
    assert_eq!(world.kernels.list().unwrap().len(), 1);
}

#[test]
fn modules_follow_what_they_depend_on_and_no_other_is_unpacked() {
    let packed = |name: &str, method, fields| {
        (format!("{name}.ko.{method}"), compress(method, &module(RELEASE, fields)))
    };
    let files = vec![
        (
            modules::BUILTIN_LIST.into(),
            "a/virtio_mmio.ko\nvirtio_blk.ko\nvirtio_console.ko\nerofs.ko\noverlay.ko\n".into(),
        ),
        packed("virtio_net", "xz", "depends=net-failover,failover"),
        packed("net-failover", "gz", "depends=failover"),
        packed("failover", "zst", "depends="),
        packed("ext4", "zst", "depends=\0softdep=pre: crc32c absent post: later"),
        packed("crc32c_generic", "xz", "depends="),
        packed("later", "xz", "depends=ext4"),
        ("unrelated.ko.xz".into(), b"\xfd7zXZ\0 damaged".into()),
    ];
    let world = World::new();
    let info = world.install_file(&kernel(RELEASE), &files).unwrap();
    assert_eq!(info.modules, ["failover", "net_failover", "virtio_net", "crc32c_generic", "ext4", "later"]);
    assert!(!world.kernels.current().unwrap().has_driver("virtiofs").unwrap());
}

#[test]
fn a_kernel_with_its_drivers_built_in_needs_no_modules() {
    let marks =
        "virtio-mmio\0virtio_blk\0virtio-portsdev\0virtio_net\0erofs_inode\0ovl_inode\0ext4_inode_cache\0";
    assert!(
        World::new().install_file(&kernel_with(RELEASE, marks, 18), &Vec::new()).unwrap().modules.is_empty()
    );
}

#[test]
fn an_unfit_kernel_is_refused_by_name_and_leaves_nothing() {
    let (world, elf, all) = (World::new(), kernel(RELEASE), module_files(RELEASE, &DRIVERS));
    world.refuses(world.install_file(&elf, &all[..5].to_vec()), Code::MissingDependency, "for overlay, ext4");
    world.refuses(world.install_file(&kernel_with(RELEASE, "", 1), &all), Code::Unsupported, "CONFIG_PVH");
    world.refuses(world.install_file(b"some text", &all), Code::InvalidArgument, "not a bzImage");
    world.refuses(world.install_file(&deb(&all), &all), Code::InvalidArgument, "no kernel image");
    world.refuses(
        world.install_file(&kernel("6.1"), &all),
        Code::InvalidArgument,
        "is for Linux 6.8.0-1-test",
    );
    let needy = [&all[1..], &[("virtio_mmio.ko".into(), module(RELEASE, "depends=virtio_ring"))]].concat();
    world.refuses(world.install_file(&elf, &needy), Code::MissingDependency, "needs virtio_ring");
    let package = deb(&whole(RELEASE));
    for length in [20, package.len() / 2, package.len() - 1] {
        world.refuses(world.install_file(&package[..length], &Vec::new()), Code::Corrupt, "cut off");
    }
}

#[test]
fn no_damage_to_an_image_or_a_module_panics() {
    for sample in [kernel(RELEASE), bzimage("lz4", &kernel(RELEASE)), module(RELEASE, "depends=")] {
        for at in 0..sample.len() {
            let mut changed = sample.clone();
            changed[at] ^= 0xff;
            for bytes in [&changed, &sample[..at]] {
                let _ = (elf::Image::parse(bytes), elf::section(bytes, ".modinfo"));
            }
        }
    }
}

#[test]
fn a_url_is_checked_against_its_hash_and_kept_without_its_secrets() {
    let (world, package) = (World::new(), deb(&whole(RELEASE)));
    std::fs::write(world.path("www/k.deb"), &package).unwrap();
    let install = |file: &str, sha256: String| {
        let url = format!("{}/{file}?token=secret", world.url.replace("//", "//user:secret@"));
        world.kernels.install(&KernelSource::Url { url, sha256 })
    };
    world.refuses(install("k.deb", sha256(b"other")), Code::Corrupt, &sha256(&package));
    world.refuses(install("k.deb", "abc".into()), Code::InvalidArgument, "not a SHA-256");
    world.refuses(install("none.deb", sha256(&package)), Code::NotFound, "404");
    assert_eq!(install("k.deb", sha256(&package)).unwrap().source, format!("url {}/k.deb", world.url));
    let last = world.events.lock().unwrap().pop();
    assert!(matches!(last, Some(Event::Progress(end)) if end.finished && Some(end.done) == end.total));
}

#[test]
fn with_no_apt_lists_the_newest_cloud_kernel_is_installed_once_however_many_ask() {
    let world = World::new();
    world.publish_kernel("linux-image-cloud-amd64", "6.1.0-59-cloud-amd64");
    world.publish_kernel("linux-image-6.12-cloud-amd64", "6.12.9-cloud-amd64");
    world.publish_kernel("linux-image-amd64", "6.13.0-amd64");
    world.publish_kernel("linux-image-cloud-amd64-dbg", "7.0.0-cloud-amd64-dbg");
    std::thread::scope(|scope| {
        for _ in 0..4 {
            scope.spawn(|| assert_eq!(world.kernels.current().unwrap().release, "6.12.9-cloud-amd64"));
        }
    });
    assert_eq!((world.notices("only once"), world.notices("private copy")), (1, 1));
    assert_eq!(std::fs::read_dir(world.path("apt/var/lib/apt/lists")).unwrap().count(), 1);
}

#[test]
fn apt_lists_are_used_while_they_are_good_and_replaced_when_stale() {
    let world = World::new();
    world.publish_kernel("linux-image-cloud-amd64", "6.1.0-1");
    let mut update = Command::new("apt-get");
    update
        .arg("update")
        .env("APT_CONFIG", world.path("apt.conf"))
        .stdout(Stdio::null())
        .stderr(Stdio::null());
    assert!(update.status().unwrap().success());
    let source = KernelSource::Package { name: None };
    assert_eq!(world.kernels.install(&source).unwrap().release, "6.1.0-1");
    assert_eq!(world.notices("private copy"), 0);

    std::fs::remove_file(world.path("www/linux-image-6.1.0-1.deb")).unwrap();
    world.publish_kernel("linux-image-cloud-amd64", "6.1.0-2");
    assert_eq!(world.kernels.install(&source).unwrap().release, "6.1.0-2");
    let listed: Vec<_> = world.kernels.list().unwrap().into_iter().map(|k| (k.release, k.current)).collect();
    assert_eq!(listed, [("6.1.0-2".into(), true), ("6.1.0-1".into(), false)]);
}

#[test]
fn modules_in_packages_of_their_own_are_fetched_as_on_ubuntu() {
    let world = World::new();
    let [image, modules, extra] =
        ["image", "modules", "modules-extra"].map(|part| format!("linux-{part}-{RELEASE}"));
    world.publish("linux-image-virtual-hwe-24.04", "6.8", &image, &Vec::new());
    world.publish(&image, "6.8", &format!("kmod, {modules}"), &image_file(RELEASE));
    world.publish(&modules, "6.8", "kmod", &module_files(RELEASE, &DRIVERS[..4]));
    world.publish(&extra, "6.8", &modules, &module_files(RELEASE, &DRIVERS[4..]));
    let install =
        |name: Option<&str>| world.kernels.install(&KernelSource::Package { name: name.map(Into::into) });
    world.refuses(install(Some("linux-image-6.")), Code::NotFound, "no package linux-image-6.");
    assert_eq!(install(Some("--help")).unwrap_err().code, Code::InvalidArgument);
    assert_eq!(install(None).unwrap().modules, DRIVERS);
}

#[test]
fn with_no_package_the_newest_fit_kernel_of_the_host_serves_or_both_failures_are_told() {
    let world = World::new();
    let error = world.kernels.current().unwrap_err();
    assert_eq!(error.code, Code::MissingDependency);
    assert!(error.message.contains("apt offers no kernel") && error.message.contains("/boot"), "{error}");

    let unfit = [image_file("6.11.0"), module_files("6.11.0", &["ext4"])].concat();
    write_files(&world.path("host"), &[whole("6.9.0"), whole("6.10.0"), unfit].concat());
    assert_eq!(world.kernels.current().unwrap().release, "6.10.0");
    let named = KernelSource::Host { release: Some("6.9.0".into()) };
    assert_eq!(world.kernels.install(&named).unwrap().release, "6.9.0");
}

#[test]
fn verify_names_each_damaged_file_and_installing_again_repairs_them() {
    let (world, package) = (World::new(), deb(&whole(RELEASE)));
    world.install_file(&package, &Vec::new()).unwrap();
    let kernel = world.kernels.current().unwrap();
    std::fs::remove_file(&kernel.elf).unwrap();
    std::fs::write(kernel.elf.with_file_name("modules/04-erofs.ko"), "other").unwrap();
    let error = world.kernels.verify().unwrap_err();
    assert!(error.message.contains("vmlinux") && error.message.contains("04-erofs.ko"), "{error}");
    assert_eq!(world.kernels.current().unwrap_err().code, Code::Corrupt);
    assert_eq!(kernel.initramfs(b"").unwrap_err().code, Code::Corrupt);

    world.install_file(&package, &Vec::new()).unwrap();
    assert_eq!(world.kernels.verify().unwrap().len(), 1);
}
