//! Builds from a made-up source, whose Makefile copies a made-up kernel.

use super::*;

/// Like Kconfig, it drops an option: SQUASHFS.
const MAKEFILE: &str = "\
tree := $(dir $(lastword $(MAKEFILE_LIST)))
allnoconfig:
\tgrep -v SQUASHFS $(KCONFIG_ALLCONFIG) >.config
vmlinux:
\t! grep BROKEN .config >&2
\tcp $(tree)kernel vmlinux && cp $(tree)builtin modules.builtin
";

fn source(release: &str) -> Files {
    let builtin: String = DRIVERS.iter().map(|name| format!("kernel/{name}.ko\n")).collect();
    let files = [
        ("Makefile", MAKEFILE.into()),
        ("arch/x86/Kconfig", "config PVH\n".into()),
        ("kernel", kernel(release)),
        ("builtin", builtin.into()),
    ];
    files.map(|(name, bytes)| (format!("linux/{name}"), bytes)).into()
}

fn build(world: &World, path: Option<&str>, set: &[(&str, &str)]) -> Result<KernelInfo> {
    let set = set.iter().map(|&(name, value)| (name.into(), value.into())).collect();
    world.kernels.install(&KernelSource::Build { package: None, path: path.map(|it| world.path(it)), set })
}

#[test]
fn the_newest_source_package_an_archive_and_a_directory_give_the_same_kernel() {
    let world = World::new();
    for series in ["6.9", "6.12"] {
        let name = format!("linux-source-{series}");
        let archive = (format!("usr/src/{name}.tar.xz"), tar_xz(&source(&format!("{series}.1"))));
        world.publish(&name, "1", "xz-utils", &vec![archive]);
    }
    let built = build(&world, None, &[]).unwrap();
    assert_eq!((&*built.release, &*built.source), ("6.12.1", "built from linux-source-6.12"));
    assert!(built.current && built.modules.is_empty());

    write_files(world.dir.path(), &source("6.12.1"));
    std::fs::write(world.path("linux.tar.xz"), tar_xz(&source("6.12.1"))).unwrap();
    for path in ["linux", "linux.tar.xz"] {
        assert_eq!(build(&world, Some(path), &[("CONFIG_NR_CPUS", "8")]).unwrap().id, built.id);
    }
    assert_eq!(std::fs::read_dir(world.path("linux")).unwrap().count(), 4);
}

#[test]
fn a_build_that_cannot_work_says_why_and_leaves_nothing() {
    let world = World::new();
    write_files(world.dir.path(), &source(RELEASE));
    let with = |name, value| build(&world, Some("linux"), &[(name, value)]);
    world.refuses(with("SQUASHFS", "y"), Code::InvalidArgument, "did not take effect: SQUASHFS=y");
    world.refuses(with("CMDLINE", "\"$(id)\""), Code::InvalidArgument, "CMDLINE");
    world.refuses(with("BROKEN", "y"), Code::Unsupported, "CONFIG_BROKEN=y");
    world.refuses(build(&world, Some("www"), &[]), Code::InvalidArgument, "not the source of Linux");
    world.refuses(build(&world, None, &[]), Code::NotFound, "no source of Linux");
}
