//! Writes into a request what the engine would take from the caller's process, which on a server is another.

use std::path::Path;

use marcot_api::{Mount, MountSource, Options, Request, Result, Run, is_model_file};

pub(super) fn settle(request: &mut Request) -> Result<()> {
    match request {
        Request::Create(create) | Request::Run(Run { create, .. }) => {
            // Without one the server's default holds.
            if create.options.backend.is_none() {
                create.options.backend = crate::preferred_backend()?;
            }
            anchor(&mut create.options)
        }
        Request::Fork(it) => anchor(&mut it.options),
        Request::Update(it) => anchor(&mut it.options),
        _ => Ok(()),
    }
}

/// These paths are the server's, but nobody means the directory that the server happens to run in.
fn anchor(options: &mut Options) -> Result<()> {
    let Ok(dir) = std::env::current_dir() else { return Ok(()) };
    let absolute = |path: &Path| dir.join(path).components().collect::<std::path::PathBuf>();
    for text in &mut options.mounts {
        let mut mount: Mount = text.parse()?;
        if let MountSource::Host(source) = &mut mount.source {
            *source = absolute(source);
            *text = mount.to_string();
        }
    }
    for file in options.assets.values_mut().chain(options.model.as_mut().filter(|it| is_model_file(it))) {
        *file = absolute(file.as_ref()).display().to_string();
    }
    options.upstream_ca.iter_mut().for_each(|file| *file = absolute(file));
    options.anchor_secrets(&dir)
}
