//! Downloads kernel packages with the host's apt, which checks their signatures. It needs no root, and
//! writes only in the scratch directory.

use std::io;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use marcot_api::{Code, Error, Event, Result};

use crate::download::{Meter, PROGRESS_INTERVAL};
use crate::source::{Fetcher, version_key};

/// Hooks would act on the host's own lists, and the other indexes are large and of no use here.
const CONFIG: &str = r#"
#clear APT::Update::Pre-Invoke;
#clear APT::Update::Post-Invoke;
#clear APT::Update::Post-Invoke-Success;
#clear APT::Update::Post-Invoke-Stats;
#clear Acquire::IndexTargets::deb::DEP-11;
#clear Acquire::IndexTargets::deb::DEP-11-icons-small;
#clear Acquire::IndexTargets::deb::DEP-11-icons;
#clear Acquire::IndexTargets::deb::Contents-deb;
#clear Acquire::IndexTargets::deb::CNF;
Acquire::Languages "none";
Dir::Cache::pkgcache "pkgcache.bin";
Dir::Cache::srcpkgcache "";
"#;
/// A meta-package, the image, and the packages that the image is split into.
const MAX_PACKAGES: usize = 8;

pub struct Apt<'a> {
    fetcher: &'a Fetcher<'a>,
    dir: PathBuf,
    /// The host's lists would not do, and fresh ones are in `dir`.
    private_lists: bool,
}

pub struct Package {
    pub name: String,
    pub path: PathBuf,
}

/// What apt knows of the version that it would install.
#[derive(Default)]
struct Record {
    name: String,
    version: String,
    size: Option<u64>,
    /// The first of each set of alternatives.
    depends: Vec<String>,
}

impl<'a> Apt<'a> {
    pub fn new(fetcher: &'a Fetcher<'a>) -> Result<Apt<'a>> {
        let dir = fetcher.scratch.join("apt");
        fs_err::create_dir_all(dir.join("lists/partial"))?;
        fs_err::write(dir.join("config"), CONFIG)?;
        Ok(Apt { fetcher, dir, private_lists: false })
    }

    /// The packages that make up the named kernel, or the best one on offer. The image's comes first.
    pub fn download(&mut self, name: Option<&str>) -> Result<Vec<Package>> {
        self.with_good_lists(name, |apt| apt.resolve(name)?.iter().map(|record| apt.fetch(record)).collect())
    }

    /// The named source package, or the newest.
    pub fn download_source(&mut self, name: Option<&str>) -> Result<Package> {
        self.with_good_lists(name, |apt| {
            let versioned = |name: &String| !version_key(name).is_empty();
            let offered = apt.names("linux-source-")?.into_iter().filter(versioned);
            let chosen = name.map(Into::into).or(offered.max_by_key(|name| version_key(name)));
            apt.download_alone(&chosen.ok_or_else(|| not_found("apt offers no source of Linux".into()))?)
        })
    }

    fn with_good_lists<T>(&mut self, name: Option<&str>, attempt: impl Fn(&Apt) -> Result<T>) -> Result<T> {
        let allowed = |c: char| c.is_ascii_lowercase() || c.is_ascii_digit() || "+-.".contains(c);
        if let Some(name) =
            name.filter(|name| name.is_empty() || name.starts_with('-') || !name.chars().all(allowed))
        {
            return Err(Error::invalid(format!("`{name}` is not the name of a package")));
        }
        match attempt(self) {
            Err(Error { code: Code::NotFound | Code::Network, .. }) => {
                let message =
                    "apt's package lists are missing or out of date; updating a private copy".into();
                (self.fetcher.report)(Event::Notice { message });
                self.private_lists = true;
                // One source that fails need not be the one with the kernel.
                let updated = self.run("apt-get", &["update", "--error-on=any"], &self.dir, || ());
                attempt(self).map_err(|error| updated.err().unwrap_or(error))
            }
            outcome => outcome,
        }
    }

    pub fn knows(&self, name: &str) -> Result<bool> {
        Ok(self.names(name)?.iter().any(|known| known == name))
    }

    pub fn download_alone(&self, name: &str) -> Result<Package> {
        self.fetch(&self.record(name)?)
    }

    fn resolve(&self, name: Option<&str>) -> Result<Vec<Record>> {
        let mut records = vec![match name {
            Some(name) => self.record(name)?,
            None => self.best()?,
        }];
        for _ in 0..MAX_PACKAGES {
            let image = records[0].depends.iter().find(|name| name.starts_with("linux-image-"));
            let Some(image) = image else { break };
            records[0] = self.record(image)?;
        }
        for name in records[0].depends.clone() {
            if name.starts_with("linux-modules-") || name.starts_with("linux-binary-") {
                records.push(self.record(&name)?);
            }
        }
        Ok(records)
    }

    /// The newest meta-package, of a flavour for virtual machines if there is one.
    fn best(&self) -> Result<Record> {
        let mut records = Vec::new();
        for name in self.names("linux-image-")? {
            if let Some(rank) = rank(&name) {
                records.extend(self.show(&name)?.map(|record| (rank, record)));
            }
        }
        let best = records.into_iter().max_by_key(|(rank, record)| (*rank, version_key(&record.version)));
        best.map(|(_, record)| record).ok_or_else(|| not_found("apt offers no kernel for x86-64".into()))
    }

    fn names(&self, prefix: &str) -> Result<Vec<String>> {
        Ok(self.run("apt-cache", &["pkgnames", prefix], &self.dir, || ())?.lines().map(Into::into).collect())
    }

    fn record(&self, name: &str) -> Result<Record> {
        // apt would take a name that it does not know for a pattern.
        let record = if self.knows(name)? { self.show(name)? } else { None };
        record.ok_or_else(|| not_found(format!("apt knows no package {name}")))
    }

    fn show(&self, name: &str) -> Result<Option<Record>> {
        let text = self.run("apt-cache", &["show", "--no-all-versions", name], &self.dir, || ())?;
        let mut record = Record::default();
        for line in text.lines().take_while(|line| !line.is_empty()) {
            match line.split_once(": ") {
                Some(("Package", name)) => record.name = name.into(),
                Some(("Version", version)) => record.version = version.into(),
                Some(("Size", size)) => record.size = size.parse().ok(),
                Some(("Depends", list)) => {
                    let names = list.split(',').filter_map(|choice| choice.split_whitespace().next());
                    record.depends = names.map(Into::into).collect();
                }
                _ => {}
            }
        }
        Ok((record.name == name).then_some(record))
    }

    fn fetch(&self, record: &Record) -> Result<Package> {
        let dir = tempfile::tempdir_in(&self.dir)?.keep();
        let file = || std::fs::read_dir(&dir).ok()?.next()?.ok();
        let mut meter = Meter::start(self.fetcher.report, &record.name, record.size);
        self.run("apt-get", &["download", &record.name], &dir, || {
            meter.set(file().and_then(|file| file.metadata().ok()).map_or(0, |metadata| metadata.len()));
        })?;
        let file = file().ok_or_else(|| not_found(format!("apt did not download {}", record.name)))?;
        Ok(Package { name: record.name.clone(), path: file.path() })
    }

    /// Returns the program's output. `tick` is called now and then while it runs, and at its end.
    fn run(&self, program: &str, args: &[&str], dir: &Path, mut tick: impl FnMut()) -> Result<String> {
        let mut command = Command::new(program);
        command.current_dir(dir).env("LC_ALL", "C").stdin(Stdio::null());
        command.envs(self.fetcher.host.apt_config.iter().map(|config| ("APT_CONFIG", config)));
        command.arg("-c").arg(self.dir.join("config")).arg(format!("-oDir::Cache={}", self.dir.display()));
        if self.private_lists {
            command.arg(format!("-oDir::State::lists={}", self.dir.join("lists").display()));
        }
        command.args(args);
        let (sender, receiver) = std::sync::mpsc::channel();
        std::thread::spawn(move || sender.send(command.output()));
        let output = loop {
            let received = receiver.recv_timeout(PROGRESS_INTERVAL);
            tick();
            if let Ok(output) = received {
                break output;
            }
        };
        let output = output.map_err(|error| match error.kind() {
            io::ErrorKind::NotFound => Error::new(
                Code::MissingDependency,
                format!("this host has no {program}"),
            )
            .hint(
                "packages need Debian or Ubuntu; elsewhere use `marcot kernel install --from-host` or a file",
            ),
            _ => Error::from(error).context(program),
        })?;
        if output.status.success() {
            return Ok(String::from_utf8_lossy(&output.stdout).into_owned());
        }
        let log = String::from_utf8_lossy(&output.stderr);
        let cause = log.lines().find_map(|line| line.strip_prefix("E: ")).unwrap_or(log.trim());
        let doing = format!("`{program} {}` failed", args.join(" "));
        // apt's exit status is the same for every failure.
        Err(match log.contains("No space left on device") {
            true => Error::from(io::Error::from(rustix::io::Errno::NOSPC)).context(doing),
            false => Error::new(Code::Network, format!("{doing}: {cause}"))
                .hint("check the network and apt's sources"),
        })
    }
}

/// How well a meta-package suits a microVM; `None` for every other package.
fn rank(name: &str) -> Option<u8> {
    let is_series = |text: &str| {
        text.split('.').filter(|part| part.parse::<u8>().is_ok()).count() == 2
            && text.matches('.').count() == 1
    };
    let flavour = name.strip_prefix("linux-image-")?;
    let flavour =
        flavour.split_once('-').filter(|(series, _)| is_series(series)).map_or(flavour, |(_, rest)| rest);
    let flavour =
        flavour.split_once("-hwe-").filter(|(_, series)| is_series(series)).map_or(flavour, |(rest, _)| rest);
    match flavour {
        "cloud-amd64" | "virtual" => Some(1),
        "amd64" | "generic" => Some(0),
        _ => None,
    }
}

fn not_found(message: String) -> Error {
    Error::new(Code::NotFound, message)
        .hint("`apt-cache search linux-image` lists the kernels on offer, and `linux-source` their sources")
}
