//! What a round may leave behind: processes, cgroups, mounts, files and rows.

use std::collections::BTreeSet;
use std::path::PathBuf;

use rustix::process::Signal;

use crate::harness::process::Process;
use crate::harness::*;

/// The processes and cgroups that the sandboxes of the home were seen to have.
#[derive(Default)]
pub struct Traces {
    processes: Vec<Process>,
    cgroups: BTreeSet<PathBuf>,
}

/// Each supervisor of the test's own home, followed by all that it has started.
fn running(t: &World) -> Vec<Process> {
    let home = format!("\0{}\0", t.home().display());
    let supervisors = Process::of_this_run().into_iter().filter(|it| it.read("cmdline").contains(&home));
    supervisors.flat_map(|it| [vec![it.clone()], it.descendants()].concat()).collect()
}

impl Traces {
    /// Returns the processes that run now.
    pub fn gather(&mut self, t: &World) -> Vec<Process> {
        for dir in t.sandbox_dirs() {
            let note = std::fs::read_to_string(format!("{dir}/guest/cgroups")).unwrap_or_default();
            self.cgroups
                .extend(note.split_inclusive('\n').filter_map(|it| Some(it.strip_suffix('\n')?.into())));
        }
        let now = running(t);
        self.processes.extend(now.iter().cloned());
        now
    }

    pub fn have_ended(&self) -> bool {
        !self.processes.iter().any(Process::is_alive)
    }

    /// Takes away what a restart of the host would.
    pub fn wipe(&mut self, t: &World) {
        eventually("nothing runs", || {
            self.gather(t).iter().for_each(|process| process.signal(Signal::KILL));
            self.have_ended()
        });
        eventually("its cgroups are gone", || {
            self.cgroups.retain(|cgroup| std::fs::remove_dir(cgroup).is_err() && cgroup.exists());
            self.cgroups.is_empty()
        });
    }
}

/// A home without sandboxes, after `gc`.
#[derive(Debug, PartialEq)]
pub struct Baseline {
    files: String,
    mounts: Vec<String>,
    /// Nodes, sandboxes, images, and pins other than on templates.
    rows: [u64; 4],
    /// On `vm` they come and go with templates. The rows say that nothing else holds any.
    objects: Option<u64>,
}

impl Baseline {
    pub fn take(t: &World) -> Baseline {
        eventually("no supervisor runs", || running(t).is_empty());
        t.let_a_day_pass();
        // A VM's caches hold its templates, which take a boot to make again.
        t.marcot(if t.is_vm() { "gc" } else { "gc --caches" }).ok();
        let Checked { objects, damage, .. } = t.marcot("fsck").data();
        assert_eq!(damage, []);

        let catalog = rusqlite::Connection::open(t.home().join("store/catalog")).unwrap();
        // Otherwise closing it would sync the catalog.
        catalog.set_db_config(rusqlite::config::DbConfig::SQLITE_DBCONFIG_NO_CKPT_ON_CLOSE, true).unwrap();
        let number = |sql: String| catalog.query_row(&sql, (), |row| row.get::<_, u64>(0)).unwrap();
        let rows = ["nodes", "sandboxes", "images", "pins WHERE owner != 'templates'"]
            .map(|table| number(format!("SELECT count(*) FROM {table}")));
        for pack in t.home().join("store/packs").read_dir().unwrap().map(Result::unwrap) {
            let size = format!(
                "SELECT total(size) = {} FROM packs WHERE id = {}",
                pack.metadata().unwrap().len(),
                pack.file_name().display()
            );
            assert_eq!(number(size), 1, "{} has bytes that the catalog does not know", pack.path().display());
        }
        for entry in t.home().join("cache").read_dir().unwrap().map(|entry| entry.unwrap().path()) {
            let is_whole = entry.with_extension("lock").metadata().is_ok_and(|lock| lock.len() > 0);
            assert!(t.is_vm() && is_whole, "{} is left", entry.display());
        }

        let find = ". ( -path ./store/packs -o -path ./cache -o -name catalog-* -o -name collected ) -prune -o -print";
        let mut files =
            Vec::from_iter(t.host("find", find).within("disk/home").ok().lines().map(String::from));
        files.sort();
        let home = t.home().display().to_string();
        let mounts = std::fs::read_to_string("/proc/self/mountinfo").unwrap();
        let mounts = mounts.lines().filter(|line| line.contains(&home)).map(String::from).collect();
        Baseline { files: files.join(" "), mounts, rows, objects: (!t.is_vm()).then_some(objects) }
    }

    pub fn assert_returns(&self, t: &World, traces: &Traces) {
        eventually("its processes are gone", || traces.have_ended());
        assert_eq!(&Baseline::take(t), self);
        assert_eq!(traces.cgroups.iter().find(|cgroup| cgroup.exists()), None);
    }
}
