//! Bytes that are nearly always text.

use std::ffi::OsString;
use std::fmt;
use std::os::unix::ffi::OsStringExt;
use std::path::PathBuf;

use base64::prelude::{BASE64_STANDARD, Engine};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

/// A path or an argument in a request. In JSON it is a string, or `{"base64": "…"}` if it is not UTF-8.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, JsonSchema)]
#[serde(try_from = "TextOrBase64", into = "TextOrBase64")]
pub struct Text(pub Vec<u8>);

#[derive(Serialize, Deserialize, JsonSchema)]
#[serde(untagged)]
enum TextOrBase64 {
    Text(String),
    Base64 { base64: String },
}

impl From<Text> for TextOrBase64 {
    fn from(text: Text) -> Self {
        match twin(text.0) {
            (_, Some(base64)) => TextOrBase64::Base64 { base64 },
            (text, None) => TextOrBase64::Text(text),
        }
    }
}

impl TryFrom<TextOrBase64> for Text {
    type Error = base64::DecodeError;

    fn try_from(value: TextOrBase64) -> Result<Text, Self::Error> {
        match value {
            TextOrBase64::Text(text) => Ok(text.into()),
            TextOrBase64::Base64 { base64 } => BASE64_STANDARD.decode(base64).map(Text),
        }
    }
}

impl From<&str> for Text {
    fn from(text: &str) -> Text {
        Text(text.into())
    }
}

impl From<String> for Text {
    fn from(text: String) -> Text {
        Text(text.into())
    }
}

impl From<OsString> for Text {
    fn from(text: OsString) -> Text {
        Text(text.into_vec())
    }
}

impl From<PathBuf> for Text {
    fn from(path: PathBuf) -> Text {
        path.into_os_string().into()
    }
}

impl fmt::Display for Text {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&String::from_utf8_lossy(&self.0))
    }
}

/// Bytes as replies carry them: as text, and where that loses something, with a twin in base64.
#[doc(hidden)]
pub fn twin(bytes: Vec<u8>) -> (String, Option<String>) {
    match String::from_utf8(bytes) {
        Ok(text) => (text, None),
        Err(error) => {
            (String::from_utf8_lossy(error.as_bytes()).into(), Some(BASE64_STANDARD.encode(error.as_bytes())))
        }
    }
}

/// The reverse of [`twin`].
pub fn untwin(text: &str, base64: Option<&str>) -> Vec<u8> {
    base64.and_then(|base64| BASE64_STANDARD.decode(base64).ok()).unwrap_or_else(|| text.into())
}

/// A path in a reply.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct GuestPath {
    pub path: String,
    /// The exact bytes, if they are not UTF-8.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub path_base64: Option<String>,
}

impl GuestPath {
    pub fn new(bytes: Vec<u8>) -> GuestPath {
        let (path, path_base64) = twin(bytes);
        GuestPath { path, path_base64 }
    }

    pub fn bytes(&self) -> Vec<u8> {
        untwin(&self.path, self.path_base64.as_deref())
    }
}

/// Binary data in JSON: always base64.
pub(crate) mod binary {
    use super::{BASE64_STANDARD, Deserialize, Engine};

    pub fn serialize<S: serde::Serializer>(data: &bytes::Bytes, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.serialize_str(&BASE64_STANDARD.encode(data))
    }

    pub fn deserialize<'de, D: serde::Deserializer<'de>>(deserializer: D) -> Result<bytes::Bytes, D::Error> {
        BASE64_STANDARD
            .decode(String::deserialize(deserializer)?)
            .map(Into::into)
            .map_err(serde::de::Error::custom)
    }
}

/// A command as a shell would need it typed.
#[doc(hidden)]
pub fn shell_words(words: &[impl AsRef<str>]) -> String {
    let quote = |word: &str| {
        if !word.is_empty() && word.chars().all(|c| c.is_alphanumeric() || "-_./:=@%+,".contains(c)) {
            word.to_owned()
        } else {
            format!("'{}'", word.replace('\'', r"'\''"))
        }
    };
    words.iter().map(|word| quote(word.as_ref())).collect::<Vec<_>>().join(" ")
}
