//! Writes a starter agent project.

use std::io::Write;
use std::path::{Path, PathBuf};

use marcot_api::{Code, Error, Result};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

/// Whose model the starter agent uses.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Provider {
    #[default]
    Anthropic,
    Openai,
    Gemini,
    /// A GGUF model that marcot serves on the host.
    Local,
}

impl Provider {
    /// The variable of its key.
    pub fn key(self) -> Option<&'static str> {
        self.service().map(|[key, ..]| key)
    }

    /// Its key's variable, its host, the path of its API, and a model.
    fn service(self) -> Option<[&'static str; 4]> {
        match self {
            Provider::Anthropic => {
                Some(["ANTHROPIC_API_KEY", "api.anthropic.com", "v1", "claude-sonnet-4-5"])
            }
            Provider::Openai => Some(["OPENAI_API_KEY", "api.openai.com", "v1", "gpt-5-mini"]),
            Provider::Gemini => Some([
                "GEMINI_API_KEY",
                "generativelanguage.googleapis.com",
                "v1beta/openai",
                "gemini-flash-latest",
            ]),
            Provider::Local => None,
        }
    }

    fn files(self) -> [(&'static str, String); 3] {
        let (access, url, key) = match self.service() {
            Some([key, host, path, model]) => (
                format!(
                    "env:\n  MODEL: {model}\n\n# The guest reaches only this host, and holds only a placeholder for your key.\n\
                     allow:\n  - {host}:443\nsecrets:\n  - {key}=env:{key}@{host}\n"
                ),
                format!("\"https://{host}/{path}\""),
                format!("os.environ[\"{key}\"]"),
            ),
            None => (
                "env:\n  MODEL: local\n\n# marcot downloads this model, and serves it on the host with llama.cpp.\n\
                 model: Qwen/Qwen2.5-1.5B-Instruct-GGUF:Q4_K_M\nnet: none\n"
                    .into(),
                "os.environ[\"OPENAI_BASE_URL\"]".into(),
                "\"none\"".into(),
            ),
        };
        let chat = match self {
            Provider::Anthropic => include_str!("../starter/messages.py"),
            _ => include_str!("../starter/completions.py"),
        };
        [
            ("marcot.yaml", format!("{}{access}", include_str!("../starter/marcot.yaml"))),
            ("agent.py", include_str!("../starter/agent.py").into()),
            ("chat.py", chat.replace("os.environ[\"URL\"]", &url).replace("os.environ[\"KEY\"]", &key)),
        ]
    }
}

/// Writes the project into `dir`, which is made if it is missing, and lists its files. It replaces none.
pub fn init(dir: &Path, provider: Provider) -> Result<Vec<PathBuf>> {
    let files = provider.files().map(|(name, text)| (dir.join(name), text));
    if let Some((path, _)) = files.iter().find(|(path, _)| path.symlink_metadata().is_ok()) {
        return Err(Error::new(
            Code::AlreadyExists,
            format!("{} exists, so nothing was written", path.display()),
        )
        .hint("name a new directory: `marcot init DIR`"));
    }
    fs_err::create_dir_all(dir)?;
    let write = |(path, text): (PathBuf, String)| {
        fs_err::File::create_new(&path)?.write_all(text.as_bytes()).map(|()| path)
    };
    Ok(files.into_iter().map(write).collect::<Result<_, _>>()?)
}
