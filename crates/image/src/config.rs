//! An image's configuration. It is kept byte for byte, and an edit leaves alone what it does not know.

use std::collections::BTreeMap;

use jiff::Timestamp;
use marcot_api::{ImageConfig, Result};
use serde::Deserialize;
use serde_json::{Map, Value, json};

use crate::digest::Digest;
use crate::oci::{self, Platform, or_default};

#[derive(Deserialize)]
pub struct Config {
    #[serde(default, deserialize_with = "or_default")]
    pub os: String,
    #[serde(default, deserialize_with = "or_default")]
    pub architecture: String,
    #[serde(default, deserialize_with = "or_default")]
    config: Run,
    pub rootfs: Rootfs,
}

#[derive(Deserialize)]
pub struct Rootfs {
    #[serde(default, deserialize_with = "or_default")]
    pub diff_ids: Vec<Digest>,
}

#[derive(Default, Deserialize)]
#[serde(rename_all = "PascalCase")]
struct Run {
    entrypoint: Option<Words>,
    cmd: Option<Words>,
    env: Option<Vec<String>>,
    user: Option<String>,
    working_dir: Option<String>,
    stop_signal: Option<String>,
    labels: Option<BTreeMap<String, String>>,
}

/// Docker takes a lone string for a list of one.
#[derive(Deserialize)]
#[serde(untagged)]
enum Words {
    One(String),
    Many(Vec<String>),
}

impl Config {
    pub fn parse(json: &[u8]) -> Result<Config> {
        oci::decode("its configuration", json)
    }

    pub fn platform(&self) -> Platform {
        Platform { os: self.os.clone(), architecture: self.architecture.clone(), variant: None }
    }

    pub fn into_run(self) -> ImageConfig {
        let run = self.config;
        let text = |text: Option<String>| text.filter(|text| !text.is_empty());
        let words = |words| match words {
            Some(Words::One(word)) => vec![word],
            Some(Words::Many(words)) if words != [""] => words,
            _ => Vec::new(),
        };
        ImageConfig {
            entrypoint: words(run.entrypoint),
            cmd: words(run.cmd),
            env: run.env.unwrap_or_default(),
            user: text(run.user),
            workdir: text(run.working_dir),
            stop_signal: text(run.stop_signal),
            labels: run.labels.unwrap_or_default(),
        }
    }
}

/// A configuration that is being changed.
pub struct Draft(Map<String, Value>);

impl Draft {
    /// For this platform, without layers. It has no date, so that the same files give the same id.
    pub fn new() -> Draft {
        let fields =
            [("architecture", json!(Platform::host())), ("os", json!("linux")), ("config", json!({}))];
        Draft(fields.into_iter().map(|(key, value)| (key.into(), value)).collect())
    }

    pub fn of(json: &[u8]) -> Result<Draft> {
        oci::decode("the image's configuration", json).map(Draft)
    }

    pub fn run(mut self, config: &ImageConfig) -> Draft {
        let mut run = match self.0.remove("config") {
            Some(Value::Object(run)) => run,
            _ => Map::new(),
        };
        for (key, value) in [
            ("Entrypoint", json!(config.entrypoint)),
            ("Cmd", json!(config.cmd)),
            ("Env", json!(config.env)),
            ("User", json!(config.user)),
            ("WorkingDir", json!(config.workdir)),
            ("StopSignal", json!(config.stop_signal)),
            ("Labels", json!(config.labels)),
        ] {
            if [json!(null), json!([]), json!({})].contains(&value) {
                run.remove(key);
            } else {
                run.insert(key.into(), value);
            }
        }
        self.0.insert("config".into(), run.into());
        self
    }

    /// Keeps the layers `below`, which are all or none of them, and puts one on top.
    pub fn add_layer(mut self, below: &[Digest], top: Digest, step: &Step) -> Draft {
        let mut history = match self.0.remove("history") {
            Some(Value::Array(history)) if !below.is_empty() => history,
            _ => Vec::new(),
        };
        // Docker refuses a history that does not account for every layer.
        let told = history.iter().filter(|step| step["empty_layer"] != true).count();
        history.extend((told..below.len()).map(|_| json!({})));
        let mut entry = json!({ "created_by": step.by });
        if let Some(time) = step.time {
            entry["created"] = json!(time);
            self.0.insert("created".into(), json!(time));
        }
        if let Some(comment) = step.comment {
            entry["comment"] = json!(comment);
        }
        history.push(entry);
        self.0.insert("history".into(), history.into());
        self.0.insert("rootfs".into(), json!({ "type": "layers", "diff_ids": ([below, &[top]].concat()) }));
        self
    }

    pub fn finish(self) -> Result<Vec<u8>> {
        oci::encode(&self.0)
    }
}

/// What the history says about a layer.
pub struct Step<'a> {
    pub by: &'a str,
    pub time: Option<Timestamp>,
    pub comment: Option<&'a str>,
}
