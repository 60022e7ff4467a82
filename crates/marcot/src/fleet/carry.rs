//! Sends a station the images and imported files that are in the workshop.

use marcot_api::{
    Create, Error, Event, ImageInspect, ImageLoad, ImagePull, ImageSave, Import, Imported, Input, Pull,
    ReadTree, Result,
};
use marcot_engine::Io;
use marcot_image::HostImage;

use super::stations::Visit;
use super::{Fleet, ask, step};

impl Fleet {
    /// A station pulls any other image itself, and its connection sends one that is a file of this host.
    pub(super) async fn carry_image(&self, to: &Visit, create: &mut Create, io: &Io) -> Result<()> {
        let Some(image) = create.image.clone() else { return Ok(()) };
        if image.starts_with("builtin:") || HostImage::parse(&image)?.is_some() {
            return Ok(());
        }
        let workshop = &self.shared.workshop;
        let inspect = || workshop.send(ImageInspect { image: image.clone() });
        let known = inspect().await.ok().filter(|_| create.pull != Pull::Always);
        let info = match known {
            Some(info) => info,
            // A station would go to a registry at any address.
            None if self.engine.is_fenced() && create.pull != Pull::Never => {
                self.engine.clone().serve(ImagePull { image: image.clone() }.into(), step(io)).await?;
                inspect().await?
            }
            None => return Ok(()),
        };
        let scratch = tempfile::tempdir()?;
        let archive = format!("oci-archive:{}", scratch.path().join("image").display());
        ask(workshop, ImageSave { image: info.id, destination: archive.clone() }, io).await?;
        let name = "client.invalid/image";
        ask(&to.client, ImageLoad { source: archive, name: Some(name.into()) }, io).await?;
        (create.image, create.pull) = (Some(name.into()), Pull::Never);
        Ok(())
    }

    /// Imports a tree again in a station, which is sent only what has changed since the last one for this `source`.
    pub(super) async fn carry_tree(&self, to: &Visit, tree: &str, source: &str, io: &Io) -> Result<String> {
        let entries = self.engine.entries_of(tree.into()).await?;
        let mut import = Import { source: source.into(), entries, sending: Vec::new() };
        match ask(&to.client, import.clone(), io).await? {
            Imported::Stored { tree, .. } => return Ok(tree),
            Imported::Wanted { entries } => import.sending = entries,
        }
        let path = |index: &u32| Some(import.entries.get(*index as usize)?.path.clone());
        let paths = import.sending.iter().filter_map(path).collect();
        let mut reading = self.shared.workshop.call(ReadTree { tree: tree.into(), paths });
        let importing = to.client.call(import);
        let input = importing.input();
        let feed = async {
            while let Some(event) = reading.event().await {
                if let Event::Data { data } = event
                    && input.send(Input::Data { data }).await.is_err()
                {
                    return Ok(());
                }
            }
            reading.reply().await?;
            let _ = input.send(Input::End).await;
            Ok(())
        };
        match tokio::try_join!(importing.reply(), feed)?.0 {
            Imported::Stored { tree, .. } => Ok(tree),
            Imported::Wanted { .. } => Err(Error::internal("an import wants files that it was sent")),
        }
    }
}
