//! The one token of a server.

use std::io::Write;
use std::path::PathBuf;

use marcot::{Error, Result};

use crate::Config;

/// The operator's token, or else the home's, with its file.
pub fn find(config: &Config) -> Result<(String, Option<PathBuf>)> {
    if let Some(token) = &config.token {
        return Ok((checked(token).map_err(|error| error.context("MARCOT_TOKEN"))?, None));
    }
    let path = config.home.join("token");
    if !path.exists() {
        let mut random = [0; 32];
        rustix::rand::getrandom(&mut random, rustix::rand::GetRandomFlags::empty())
            .map_err(std::io::Error::from)?;
        let mut draft = tempfile::NamedTempFile::new_in(&config.home)?;
        // Some releases of the E2B SDK take only keys of this form.
        writeln!(draft, "e2b_{}", hex::encode(random))?;
        draft.as_file().sync_all()?;
        // Of two servers that start at once, both use the first one's.
        let _ = draft.persist_noclobber(&path);
    }
    let text = String::from_utf8_lossy(&fs_err::read(&path)?).into_owned();
    Ok((checked(&text).map_err(|error| error.context(path.display()))?, Some(path)))
}

pub fn checked(text: &str) -> Result<String> {
    let token = text.trim_start_matches('\u{feff}').trim();
    if token.is_empty() || !token.bytes().all(|byte| byte.is_ascii_graphic()) {
        return Err(Error::invalid("a token is one word of printable ASCII")
            .hint("remove it to have one made, or use the output of `openssl rand -hex 32`"));
    }
    Ok(token.into())
}
