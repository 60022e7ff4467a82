//! The host key. It stays the same, so that `ssh` can check it as strictly as any other.

use std::io::{self, Write};
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};

use marcot::api::Code;
use marcot::{Error, Result};
use russh::keys::PrivateKey;
use russh::keys::ssh_key::LineEnding;
use russh::keys::ssh_key::private::Ed25519Keypair;

/// The key is kept on the machine that runs `ssh`, even if the sandbox is on another.
pub struct Identity {
    pub(crate) key: PrivateKey,
    /// The state directory that holds it.
    pub home: PathBuf,
    /// A file that gives the key for the host [`Identity::ALIAS`].
    pub known_hosts: PathBuf,
}

/// Writes a private file whole, so that connections that start together agree on it.
fn publish(path: &Path, text: &str, replace: bool) -> io::Result<()> {
    let mut file = tempfile::NamedTempFile::new_in(path.with_file_name(""))?;
    file.write_all(text.as_bytes())?;
    file.as_file().sync_all()?;
    match if replace { file.persist(path) } else { file.persist_noclobber(path) } {
        Err(failed) if failed.error.kind() != io::ErrorKind::AlreadyExists => Err(failed.error),
        _ => Ok(()),
    }
}

impl Identity {
    pub const ALIAS: &str = "marcot";

    /// Reads this user's key, which is made on first use.
    pub fn load() -> Result<Identity> {
        let home = std::path::absolute(marcot_engine::default_home()?)?;
        let (path, known_hosts) = (home.join("ssh/host_key"), home.join("ssh/known_hosts"));
        let unwritable = |error| Error::from(error).context(format_args!("cannot use {}", home.display()));
        if !path.exists() {
            let key = PrivateKey::from(Ed25519Keypair::from_seed(&rand::random()));
            let text = key.to_openssh(LineEnding::LF).map_err(Error::internal)?;
            let made = std::fs::DirBuilder::new().recursive(true).mode(0o700).create(home.join("ssh"));
            made.and_then(|()| publish(&path, &text, false)).map_err(unwritable)?;
        }
        let key = PrivateKey::from_openssh(fs_err::read(&path)?).map_err(|error| {
            Error::new(Code::Corrupt, format!("{} is no key: {error}", path.display()))
                .hint("remove it, and a new one is made")
        })?;
        let line = format!("{} {}\n", Self::ALIAS, key.public_key().to_openssh().map_err(Error::internal)?);
        if fs_err::read_to_string(&known_hosts).ok().as_ref() != Some(&line) {
            publish(&known_hosts, &line, true).map_err(unwritable)?;
        }
        Ok(Identity { key, home, known_hosts })
    }
}
