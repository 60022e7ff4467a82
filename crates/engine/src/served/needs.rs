//! What of the host each request and each option would use.
//!
//! The matches here have no catch-all, so that a new operation or option does not compile until it is placed.

use std::path::Path;

use marcot_api::*;
use marcot_image::HostImage;

use super::grants::{Grant, Need};
use super::spool::{STREAM, streamed};
use crate::Engine;

#[derive(Clone, Copy)]
enum Access {
    Read,
    Write,
}

#[derive(Default)]
struct Needs(Vec<Need>);

pub(super) fn of_options(options: &Options) -> Result<Vec<Need>> {
    let mut needs = Needs::default();
    needs.options(options).map(|()| needs.0)
}

pub(super) fn of_request(engine: &Engine, request: &Request) -> Result<Vec<Need>> {
    let mut needs = Needs::default();
    needs.request(engine, request).map(|()| needs.0)
}

impl Needs {
    fn add(&mut self, when: bool, grant: Grant, what: impl Into<String>) {
        self.0.extend(when.then(|| (grant, what.into())));
    }

    fn path(&mut self, path: &Path, access: Access) -> Result<()> {
        let path = std::path::absolute(path).map_err(|_| Error::invalid("a path is empty"))?;
        let what = format!("access to its path {}", path.display());
        match access {
            Access::Read => self.add(true, Grant::ReadPath(path), what),
            Access::Write => self.add(true, Grant::Path(path), what),
        }
        Ok(())
    }

    /// A file for which the call's own data can stand in.
    fn file(&mut self, path: &Path, access: Access) -> Result<()> {
        if path == Path::new(STREAM) { Ok(()) } else { self.path(path, access) }
    }

    /// An image of a registry is judged when its name is resolved: see [`Engine::fence`].
    fn image(&mut self, image: &str, access: Access) -> Result<()> {
        HostImage::parse(image)?.map_or(Ok(()), |it| self.path(it.path(), access))
    }

    fn image_file(&mut self, image: &str, access: Access) -> Result<()> {
        if streamed(image).is_some() {
            return Ok(());
        }
        HostImage::parse_file(image)?.map_or(Ok(()), |it| self.path(it.path(), access))
    }

    fn remote(&mut self, remote: &str, access: Access) -> Result<()> {
        let directory = crate::ops::remotes::directory(remote)?;
        self.add(directory.is_none(), Grant::Admin, "its credentials for S3");
        directory.map_or(Ok(()), |path| self.path(path, access))
    }

    fn create(&mut self, create: &Create) -> Result<()> {
        let Create { image, options, from: _, name: _, replace: _, pull: _, files: _, include: _, hold: _ } =
            create;
        image.iter().try_for_each(|image| self.image(image, Access::Read))?;
        self.options(options)
    }

    /// Whoever can run code in a sandbox, or reach its files, has all that the sandbox has.
    fn enter(&mut self, engine: &Engine, name: &str) -> Result<()> {
        let Some(sandbox) = engine.lookup(name)? else { return Ok(()) };
        let held = of_options(&Options { backend: Some(sandbox.record.backend), ..sandbox.record.options })?;
        self.0.extend(held.into_iter().map(|(grant, what)| (grant, format!("{what}, which {name} has"))));
        Ok(())
    }

    fn options(&mut self, options: &Options) -> Result<()> {
        #[rustfmt::skip]
        let Options {
            backend, allow, ports, dns, proxy, upstream_ca, mounts, assets, model, remote,
            // These are read through `all_secrets`.
            secrets: _, secret_files: _,
            cpus: _, memory: _, disk: _, pids: _, env: _, user: _, workdir: _, entrypoint: _, hostname: _,
            tmpfs: _, rlimits: _, labels: _, idle_timeout: _, on_idle: _, max_duration: _, history: _,
            history_limit: _, ignore: _, guest_history: _, net: _, deny: _, network: _, max_connections: _,
            bandwidth: _, secret_values: _, ttl: _, on_expiry: _, services: _, max_cost: _,
        } = options;
        self.add(*backend == Some(Backend::Namespace), Grant::Namespace, "the namespace backend");
        for rule in allow {
            let opens = marcot_gateway::opens_host_network(rule)?;
            self.add(opens, Grant::HostNetwork, format!("the rule {rule} for its own network"));
        }
        self.add(!ports.is_empty(), Grant::HostNetwork, "published ports");
        self.add(!dns.is_empty(), Grant::HostNetwork, "a choice of resolver");
        self.add(proxy.is_some(), Grant::HostNetwork, "a choice of proxy");
        for mount in mounts {
            let Mount { source, read_only, .. } = mount.parse()?;
            match source {
                MountSource::Host(dir) => {
                    self.path(&dir, if read_only { Access::Read } else { Access::Write })?
                }
                MountSource::Volume(_) => {}
            }
        }
        assets.values().try_for_each(|file| self.path(file.as_ref(), Access::Read))?;
        match model {
            Some(file) if is_model_file(file) => self.path(file.as_ref(), Access::Read)?,
            _ => self.add(model.is_some(), Grant::Admin, "models on the host"),
        }
        for Secret { mut source, hosts, .. } in options.all_secrets()? {
            source.anchor(&std::env::current_dir()?);
            let hosts =
                hosts.iter().map(|host| Some(host.to_string())).chain(hosts.is_empty().then_some(None));
            for host in hosts.filter(|_| source != SecretSource::Given) {
                let what = format!("the secret {source} for {}", host.as_deref().unwrap_or("a file"));
                self.add(true, Grant::Secret { source: source.to_string(), host }, what);
            }
        }
        remote.iter().try_for_each(|remote| self.remote(remote, Access::Write))?;
        upstream_ca.iter().try_for_each(|path| self.path(path, Access::Read))
    }

    fn request(&mut self, engine: &Engine, request: &Request) -> Result<()> {
        use Access::{Read, Write};
        use Request as R;
        match request {
            R::Create(create) | R::Run(Run { create, .. }) => self.create(create)?,
            // What these inherit is judged when their sandboxes are made.
            R::Fork(Fork { options, reference: _, name: _, count: _, files: _, hold: _ }) => self.options(options)?,
            R::Tournament(it) => it.apply.iter().try_for_each(|name| self.enter(engine, name))?,
            R::Bisect(_) => {}
            R::Upgrade(_) => return Err(Error::invalid("a server's program is upgraded on its own host").hint("run `marcot upgrade` there")),
            R::Update(it) => self.enter(engine, &it.sandbox).and_then(|()| self.options(&it.options))?,

            R::Exec(Exec { sandbox, .. })
            | R::Attach(Attach { sandbox, .. })
            | R::SendInput(SendInput { sandbox, .. })
            | R::FindAccount(FindAccount { sandbox, .. })
            | R::GroupChanges(GroupChanges { sandbox, .. })
            | R::Connect(Connect { sandbox, .. })
            | R::Start(Start { sandbox, .. })
            | R::Supervise(Supervise { sandbox, .. })
            | R::Restart(Restart { sandbox, .. })
            // These bring in files, or processes, of the caller's making.
            | R::Checkout(Checkout { sandbox, .. })
            | R::Restore(Restore { sandbox, .. })
            | R::SyncFiles(SyncFiles { sandbox, .. })
            | R::Revert(Revert { sandbox, .. })
            | R::Merge(Merge { sandbox, .. }) => self.enter(engine, sandbox)?,
            R::ReadFile(ReadFile { at, .. })
            | R::WriteFile(WriteFile { at, .. })
            | R::StatFile(StatFile { at, .. })
            | R::ListFiles(ListFiles { at, .. })
            | R::MakeDir(MakeDir { at, .. })
            | R::MoveFile(MoveFile { at, .. })
            | R::RemoveFile(RemoveFile { at, .. })
            | R::PatchFile(PatchFile { at, .. })
            | R::SetAttributes(SetAttributes { at, .. })
            | R::MakeLink(MakeLink { at, .. })
            | R::Glob(Glob { at, .. })
            | R::Grep(Grep { at, .. })
            | R::Watch(Watch { at, .. })
            | R::Download(Download { at, .. })
            | R::Upload(Upload { at, .. }) => self.enter(engine, &at.sandbox)?,

            R::ImagePull(ImagePull { image })
            | R::ImageTag(ImageTag { image, name: _ })
            | R::ImagePush(ImagePush { image, destination: _ }) => self.image(image, Read)?,
            R::ImageLoad(ImageLoad { source, name: _ }) => self.image_file(source, Read)?,
            R::ImageSave(ImageSave { image, destination }) => {
                self.image(image, Read).and_then(|()| self.image_file(destination, Write))?;
            }
            R::Commit(it) if streamed(&it.image).is_some() => {}
            R::Commit(it) => self.image(&it.image, Write)?,
            R::BundleCreate(it) => self.file(&it.file, Write)?,
            R::BundleLoad(BundleLoad { file, trust_machine, force: _ }) => {
                self.add(*trust_machine, Grant::Admin, "the loading of machine state");
                self.file(file, Read)?;
            }
            R::Push(it) => self.remote(&it.remote, Write)?,
            R::Fetch(Fetch { remote, trust_machine, .. }) => {
                self.add(*trust_machine, Grant::Admin, "the loading of machine state");
                self.remote(remote, Read)?;
            }
            R::Login(_) | R::Logout(_) => self.add(true, Grant::RegistryCredentials, "its registry logins"),
            R::KernelInstall(KernelInstall { source }) => {
                self.add(true, Grant::Admin, "the installing of kernels");
                match source {
                    KernelSource::File { path, modules, sha256: _ } => {
                        self.file(path, Read)?;
                        modules.iter().try_for_each(|path| self.path(path, Read))?;
                    }
                    KernelSource::Url { .. } => self.add(true, Grant::HostNetwork, "downloads from any URL"),
                    KernelSource::Build { .. } => self.add(true, Grant::All, "a build on the host"),
                    KernelSource::Auto | KernelSource::Package { .. } | KernelSource::Host { .. } => {}
                }
            }
            R::ModelPull(_) | R::ModelRemove(_) | R::ModelPrune(_) => self.add(true, Grant::Admin, "models on the host"),
            R::CloudBuild(_) | R::CloudList(_) | R::CloudSuspend(_) | R::CloudResume(_) | R::CloudTerminate(_)
            | R::CloudKeep(_) | R::CloudClean(_) | R::ReportCost(_) => self.add(true, Grant::Admin, "its account with AWS"),
            R::QuarantineRelease(_) => self.add(true, Grant::Admin, "the end of a quarantine"),

            // These read or change only what is marcot's own.
            R::List(_) | R::Inspect(_) | R::Stop(_) | R::Kill(_) | R::Pause(_) | R::Resume(_) => {}
            R::Suspend(_) | R::Wait(_) | R::Remove(_) | R::Stats(_) | R::Logs(_) | R::Events(_) => {}
            R::Jobs(_) | R::SendSignal(_) | R::Acknowledge(_) | R::Hold(_) | R::Detach(_) => {}
            R::Log(_) | R::Show(_) | R::Cat(_) | R::Tree(_) | R::Diff(_) | R::Undo(_) | R::Redo(_) => {}
            R::Snapshot(_) | R::Tag(_) | R::ListTags(_) | R::DeleteTag(_) | R::DeleteNode(_) => {}
            R::Export(_) | R::ImageList(_) | R::ImageInspect(_) | R::ImageRemove(_) | R::ImagePrune(_) => {}
            R::ListPorts(_) | R::Egress(_) | R::EgressAllowlist(_) | R::Quarantine(_) => {}
            R::NetworkCreate(_) | R::NetworkList(_) | R::NetworkRemove(_) => {}
            R::VolumeCreate(_) | R::VolumeList(_) | R::VolumeInspect(_) | R::VolumeRemove(_) | R::ModelList(_) => {}
            R::Import(_) | R::ListUnapplied(_) | R::ReadTree(_) | R::MarkApplied(_) => {}
            R::Recall(_) | R::Remember(_) | R::EstimateCost(_) | R::ResetConnections(_) => {}
            R::BuildFrom(_) | R::BuildCopy(_) | R::BuildImage(_) => {}
            R::KernelList(_) | R::KernelVerify(_) | R::Doctor(_) | R::Gc(_) | R::Fsck(_) | R::Df(_) => {}
        }
        Ok(())
    }
}
