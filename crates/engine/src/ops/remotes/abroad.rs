//! The engine's rules, for a client that launches another marcot for each sandbox and has to know beforehand.

use marcot_api::{
    Code, Error, FileKind, History, ImportEntry, Options, Result, SecretSource, SecretValue, Text,
};
use marcot_store::Kind;

use crate::ops::create::{inherited, with_default_backend};
use crate::ops::describe::timestamp;
use crate::{Engine, spec};

impl Engine {
    /// For another marcot's API.
    pub fn new_token() -> String {
        crate::random_hex::<32>()
    }

    /// The options of a new sandbox, which is a fork if it has a parent. They hold no secret's value.
    pub fn new_options(parent: Option<Options>, given: Options) -> Result<Options> {
        crate::network::check_request(&given)?;
        let base = parent.map(|parent| inherited(parent, given.backend)).unwrap_or_default();
        with_default_backend(spec::overlay(base, given))
    }

    /// Checks options as the start of a sandbox will, and says what history they give.
    pub fn check_options(options: &Options) -> Result<History> {
        // Only the marcot there knows whether it is priced.
        Ok(spec::settle(&Options { max_cost: None, ..options.clone() })?.1)
    }

    /// The same options for another host, to which every secret is `given`.
    pub fn with_secrets_given(mut options: Options) -> Result<Options> {
        let secrets = options.all_secrets()?;
        for (text, mut secret) in options.secrets.iter_mut().chain(&mut options.secret_files).zip(secrets) {
            secret.source = SecretSource::Given;
            *text = secret.to_string();
        }
        Ok(options)
    }

    /// Reads the secrets that have a source into `secret_values`.
    pub async fn read_secrets(options: &mut Options) -> Result<()> {
        let mut secrets = options.all_secrets()?;
        secrets.retain(|secret| secret.source != SecretSource::Given);
        for resolved in marcot_secrets::resolve(secrets, &Default::default(), &[]).await? {
            let name = resolved.secret.name.clone();
            let text = str::from_utf8(resolved.expose()).map_err(|_| {
                Error::new(Code::Unsupported, format!("the secret {name} is not text, so it cannot be sent"))
                    .hint("give it in base64, and decode it in the guest")
            })?;
            options.secret_values.insert(name, SecretValue::from(text));
        }
        Ok(())
    }

    /// Whether its caller may not name a registry at a private address.
    pub fn is_fenced(&self) -> bool {
        self.fence().reaches.is_some()
    }

    /// What makes an imported tree again. Each file's stamp is the hash of its content.
    pub async fn entries_of(&self, tree: String) -> Result<Vec<ImportEntry>> {
        self.blocking(move |engine| {
            let (store, mut entries) = (engine.store()?, Vec::new());
            store.walk(crate::graft::named_tree(store, &tree)?, b"", |path, entry| {
                let (kind, stamp) = match &entry.kind {
                    Kind::Dir(_) => (FileKind::Directory, None),
                    Kind::File(blob) => (FileKind::File, Some(blob.hash().to_string())),
                    Kind::Special(_) => (FileKind::Symlink, None),
                };
                entries.extend((!path.is_empty()).then(|| ImportEntry {
                    path: Text(path.into()),
                    kind,
                    mode: entry.meta.mode.into(),
                    modified: timestamp(entry.meta.mtime),
                    stamp,
                    target: entry.target().map(|target| Text(target.to_vec())),
                }));
                Ok(())
            })?;
            Ok(entries)
        })
        .await
    }
}
