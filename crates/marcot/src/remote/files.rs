//! The paths of images, bundles and kernels in a request are the client's. Their content travels as the call's data.

use std::future::ready;
use std::io::{self, Write};
use std::os::unix::fs::PermissionsExt;
use std::path::Path;

use bytes::Bytes;
use marcot_api::*;
use marcot_engine::{Engine, Io, STREAM};
use marcot_image::HostImage;
use serde_json::Value;
use tokio::sync::mpsc;

use super::{PIECE, Remote, typed};

/// Turns a blocking thread's writes into a call's input.
struct Feed(mpsc::Sender<Input>);

impl Write for Feed {
    fn write(&mut self, data: &[u8]) -> io::Result<usize> {
        let input = Input::Data { data: Bytes::copy_from_slice(data) };
        self.0.blocking_send(input).map(|()| data.len()).map_err(|_| io::ErrorKind::BrokenPipe.into())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

async fn blocking<T: Send + 'static>(work: impl FnOnce() -> Result<T> + Send + 'static) -> Result<T> {
    tokio::task::spawn_blocking(work).await.map_err(Error::internal)?
}

async fn name_abroad(image: &HostImage) -> Result<String> {
    let image = image.clone();
    blocking(move || image.name_abroad()).await
}

/// The server knows the file only as `-`.
fn naming(path: &Path) -> impl Fn(Error) -> Error {
    move |error| error.context(path.display())
}

impl Remote {
    /// Puts the name of a copy on the server in place of each local IMAGE that the request reads.
    pub(super) async fn send_images(&self, request: &mut Request, io: &Io) -> Result<()> {
        use Request as R;
        let (text, pull, wanted) = match request {
            R::Create(Create { image: Some(image), pull, .. })
            | R::Run(Run { create: Create { image: Some(image), pull, .. }, .. }) => {
                (image, Some(pull), true)
            }
            R::ImageTag(ImageTag { image, .. })
            | R::ImageSave(ImageSave { image, .. })
            | R::ImagePush(ImagePush { image, destination: Some(_) }) => (image, None, true),
            R::ImageInspect(ImageInspect { image }) | R::ImageRemove(ImageRemove { image }) => {
                (image, None, false)
            }
            R::ImagePull(ImagePull { image }) => {
                if let Some(image) = HostImage::parse(image)? {
                    *request = ImageInspect { image: self.copy_of(&image, io).await? }.into();
                }
                return Ok(());
            }
            _ => return Ok(()),
        };
        let Some(image) = HostImage::parse(text)? else { return Ok(()) };
        if wanted {
            *text = self.copy_of(&image, io).await?;
            pull.into_iter().for_each(|pull| *pull = Pull::Never);
        } else if let Ok(name) = name_abroad(&image).await
            && self.ask(ImageInspect { image: name.clone() }).await.is_ok()
        {
            // Otherwise it may be a name that the server has for a file of its own.
            *text = name;
        }
        Ok(())
    }

    /// Sends an image, unless the server has it as it now is.
    async fn copy_of(&self, image: &HostImage, io: &Io) -> Result<String> {
        let name = name_abroad(image).await?;
        match self.ask(ImageInspect { image: name.clone() }).await {
            Err(Error { code: Code::NotFound, .. }) => {
                self.load(image, Some(name.clone()), io).await.map(drop)
            }
            other => other.map(drop),
        }?;
        Ok(name)
    }

    /// Performs a request that reads or writes a file, and no other.
    pub(super) async fn with_files(&self, request: &Request, io: &Io) -> Result<Option<Value>> {
        use Request as R;
        let stream = Path::new(STREAM);
        let reply = match request {
            R::ImageLoad(ImageLoad { source, name }) => {
                let Some(image) = HostImage::parse_file(source)? else { return Ok(None) };
                let mut loaded: Images = typed(self.load(&image, name.clone(), io).await?)?;
                for info in &mut loaded.images {
                    self.rename(info, &image).await?;
                }
                serde_json::to_value(loaded).map_err(Error::internal)?
            }
            R::ImageSave(it) => {
                let Some(to) = HostImage::parse_file(&it.destination)? else { return Ok(None) };
                let request = ImageSave { destination: to.as_file(stream), ..it.clone() };
                self.save(request.into(), &to, &it.destination, io).await?
            }
            R::Commit(it) => {
                let Some(to) = HostImage::parse(&it.image)? else { return Ok(None) };
                let request = Commit { image: to.as_file(stream), ..it.clone() };
                let mut info = typed(self.save(request.into(), &to, &it.image, io).await?)?;
                self.rename(&mut info, &to).await?;
                serde_json::to_value(info).map_err(Error::internal)?
            }
            R::BundleCreate(it) => {
                let request = BundleCreate { file: stream.into(), ..it.clone() };
                self.download(request.into(), &it.file, 0o600, io).await?
            }
            R::BundleLoad(it) => {
                self.upload_file(BundleLoad { file: stream.into(), ..it.clone() }.into(), &it.file, io)
                    .await?
            }
            R::KernelInstall(KernelInstall { source: KernelSource::File { path, sha256, modules } }) => {
                if modules.is_some() {
                    return Err(Error::new(
                        Code::Unsupported,
                        "a directory of modules cannot go to a server",
                    )
                    .hint("send a kernel package, or install it on the server itself"));
                }
                let source =
                    KernelSource::File { path: stream.into(), sha256: sha256.clone(), modules: None };
                self.upload_file(KernelInstall { source }.into(), path, io).await?
            }
            R::KernelInstall(KernelInstall { source: KernelSource::Build { path: Some(_), .. } }) => {
                return Err(Error::new(Code::Unsupported, "a kernel's source cannot go to a server")
                    .hint("leave the path out, or build on the server itself"));
            }
            _ => return Ok(None),
        };
        Ok(Some(reply))
    }

    async fn ask<O: Operation>(&self, request: O) -> Result<O::Reply> {
        let (link, mut input) = (self.link().await?, mpsc::channel(1).1);
        typed(self.exchange(link, &request.into(), &mut input, |_| ready(Ok(()))).await?)
    }

    async fn load(&self, image: &HostImage, name: Option<String>, io: &Io) -> Result<Value> {
        let request = ImageLoad { source: image.as_file(Path::new(STREAM)), name };
        let (source, report) = (image.clone(), io.events.reporter());
        self.upload(request.into(), image.path(), move |out| source.pack(&report, out), io).await
    }

    /// An image that has no name is named after its file, and the server's file is gone.
    async fn rename(&self, info: &mut ImageInfo, file: &HostImage) -> Result<()> {
        let is_spooled = |name: &&String| name.contains(":/") && name.contains("/spool/");
        for old in info.names.clone().iter().filter(is_spooled) {
            let name = name_abroad(file).await?;
            // One file may hold several such images.
            let name = match self.ask(ImageInspect { image: name.clone() }).await {
                Ok(other) if other.id != info.id => {
                    format!("{name}-{}", &info.id[info.id.len().saturating_sub(8)..])
                }
                _ => name,
            };
            *info = self.ask(ImageTag { image: info.id.clone(), name }).await?;
            self.ask(ImageRemove { image: old.clone() }).await?;
            info.names.retain(|name| name != old);
        }
        Ok(())
    }

    /// An OCI directory may hold other images, so the archive is merged into it by a store made for that.
    async fn save(&self, request: Request, to: &HostImage, destination: &str, io: &Io) -> Result<Value> {
        if !to.is_oci_directory() {
            return self.download(request, to.path(), 0o666, io).await;
        }
        let beside = to.path().ancestors().find(|dir| dir.is_dir()).unwrap_or(to.path());
        let scratch = tempfile::Builder::new().prefix(".marcot-").tempdir_in(beside);
        let scratch = scratch.map_err(Error::from).map_err(naming(to.path()))?;
        let archive = scratch.path().join("archive");
        let reply = self.download(request, &archive, 0o600, io).await?;
        let request = ImageSave { image: to.as_file(&archive), destination: destination.into() };
        let (step, _caller) = Io::pair();
        Engine::new(&scratch.path().join("home"))?.perform(request.into(), step).await?;
        Ok(reply)
    }

    async fn upload_file(&self, request: Request, path: &Path, io: &Io) -> Result<Value> {
        let source = path.to_owned();
        let copy = move |out: &mut dyn Write| Ok(io::copy(&mut fs_err::File::open(source)?, out).map(drop)?);
        self.upload(request, path, copy, io).await
    }

    async fn upload(
        &self,
        request: Request,
        path: &Path,
        produce: impl FnOnce(&mut dyn Write) -> Result<()> + Send + 'static,
        io: &Io,
    ) -> Result<Value> {
        let (link, (sender, mut input)) = (self.link().await?, mpsc::channel(4));
        let produced = blocking(move || {
            let mut out = io::BufWriter::with_capacity(PIECE, Feed(sender));
            produce(&mut out)?;
            out.flush()?;
            let _ = out.get_ref().0.blocking_send(Input::End);
            Ok(())
        });
        tokio::select! {
            biased;
            reply = self.exchange(link, &request, &mut input, |event| io.events.send(event)) => {
                reply.map_err(naming(path))
            }
            Err(error) = produced => Err(error),
        }
    }

    /// The file appears whole, or not at all.
    async fn download(&self, request: Request, path: &Path, mode: u32, io: &Io) -> Result<Value> {
        let failed =
            |error: io::Error| Error::from(error).context(format_args!("cannot write {}", path.display()));
        let target = std::fs::canonicalize(path).or_else(|_| std::path::absolute(path)).map_err(failed)?;
        let (mut file, draft) = if target.metadata().is_ok_and(|old| !old.is_file()) {
            (std::fs::File::create(&target).map_err(failed)?, None)
        } else {
            let mut builder = tempfile::Builder::new();
            let builder = builder.prefix(".marcot-").permissions(PermissionsExt::from_mode(mode));
            let (file, draft) =
                builder.tempfile_in(target.parent().unwrap_or(&target)).map_err(failed)?.into_parts();
            (file, Some(draft))
        };
        let report = io.events.reporter();
        let take = |event| {
            ready(match event {
                Event::Data { data } => file.write_all(&data).map_err(failed),
                other => {
                    report(other);
                    Ok(())
                }
            })
        };
        let reply = self.exchange(self.link().await?, &request, &mut mpsc::channel(1).1, take).await?;
        if let Some(draft) = draft {
            file.sync_all().and_then(|()| draft.persist(&target).map_err(|it| it.error)).map_err(failed)?;
        }
        Ok(reply)
    }
}
