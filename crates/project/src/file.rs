//! `marcot.yaml`. Its keys are those of [`Options`], and those of [`Own`].

use std::collections::BTreeMap;
use std::fmt;
use std::path::{Path, PathBuf};

use marcot_api::{CommandLine, Create, Error, Mount, MountSource, Options, Pull, Result, is_model_file};
use schemars::JsonSchema;
use serde::de::value::{MapAccessDeserializer, StringDeserializer};
use serde::de::{DeserializeSeed, IgnoredAny, MapAccess, Visitor};
use serde::{Deserialize, Deserializer};

use crate::project::{Project, split_copy};
use crate::setup::Step;
use crate::{env_file, yaml};

const OWN_KEYS: [&str; 11] =
    ["image", "from", "name", "replace", "pull", "repo", "worktree", "copy", "env_file", "setup", "command"];
/// A value does not belong in a file that is shared.
pub(crate) const NOT_IN_A_FILE: &str = "secret_values";

#[derive(Default, Deserialize, JsonSchema)]
#[serde(default)]
struct Own {
    /// The image to start from.
    image: Option<String>,
    /// A node to start from, in place of an image.
    from: Option<String>,
    name: Option<String>,
    /// Removes a sandbox that has this name.
    replace: bool,
    /// When the registry is asked for the image. With `always` the set-up runs again too.
    pull: Pull,
    /// A git checkout, which is put at `/workspace` as it stands, after the set-up.
    repo: Option<PathBuf>,
    /// A new directory for a copy of `repo`, which is mounted live, and so is outside undo.
    worktree: Option<PathBuf>,
    /// Each is `HOST_PATH:GUEST_PATH`. They are copied before the set-up.
    copy: Vec<String>,
    /// Files of `NAME=VALUE` lines, over which `env` wins.
    #[serde(deserialize_with = "one_or_more")]
    #[schemars(with = "OneOrMore")]
    env_file: Vec<PathBuf>,
    /// Commands that prepare the image. The result of each is cached.
    setup: Vec<Step>,
    /// What `marcot run` runs by default.
    command: Option<CommandLine>,
}

#[derive(Deserialize, JsonSchema)]
#[serde(untagged, expecting = "expected a path, or a list of paths")]
enum OneOrMore {
    One(PathBuf),
    More(Option<Vec<PathBuf>>),
}

fn one_or_more<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Vec<PathBuf>, D::Error> {
    Ok(match OneOrMore::deserialize(deserializer)? {
        OneOrMore::One(path) => vec![path],
        OneOrMore::More(paths) => paths.unwrap_or_default(),
    })
}

/// A sandbox, for `marcot create -f`, `run -f` and `agent -f`. A relative path of the host starts at this file.
#[derive(JsonSchema)]
#[schemars(rename = "marcot.yaml", deny_unknown_fields)]
#[expect(dead_code, reason = "it is only described")]
struct Whole {
    #[serde(flatten)]
    own: Own,
    #[serde(flatten)]
    options: Options,
}

/// The JSON Schema of `marcot.yaml`.
pub fn schema() -> serde_json::Value {
    let mut schema = schemars::schema_for!(Whole).to_value();
    schema["properties"].as_object_mut().map(|keys| keys.remove(NOT_IN_A_FILE));
    schema["$defs"].as_object_mut().map(|types| types.remove("SecretValue"));
    // A number or a truth value is read as the text that it is written with.
    let scalar = serde_json::json!({ "type": ["string", "number", "boolean"] });
    for map in ["/properties/env", "/properties/labels", "/$defs/Service/properties/env"] {
        schema.pointer_mut(map).into_iter().for_each(|map| map["additionalProperties"] = scalar.clone());
    }
    schema
}

/// The options among the file's keys. Flattening would lose the places of mistakes, so the file is read twice, and
/// this time [`Own`]'s keys are passed over.
struct TheOptions(Options);

struct Others<A>(A);

impl<'de, A: MapAccess<'de>> MapAccess<'de> for Others<A> {
    type Error = A::Error;

    fn next_key_seed<K: DeserializeSeed<'de>>(&mut self, seed: K) -> Result<Option<K::Value>, A::Error> {
        while let Some(key) = self.0.next_key::<String>()? {
            if key == NOT_IN_A_FILE {
                return Err(serde::de::Error::unknown_field(&key, &[]));
            } else if !OWN_KEYS.contains(&&*key) {
                return seed.deserialize(StringDeserializer::new(key)).map(Some);
            }
            self.0.next_value::<IgnoredAny>()?;
        }
        Ok(None)
    }

    fn next_value_seed<V: DeserializeSeed<'de>>(&mut self, seed: V) -> Result<V::Value, A::Error> {
        self.0.next_value_seed(seed)
    }
}

impl<'de> Deserialize<'de> for TheOptions {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<TheOptions, D::Error> {
        struct Keys;

        impl<'de> Visitor<'de> for Keys {
            type Value = Options;

            fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.write_str("lines of `key: value`")
            }

            fn visit_map<A: MapAccess<'de>>(self, map: A) -> Result<Options, A::Error> {
                Options::deserialize(MapAccessDeserializer::new(Others(map)))
            }
        }

        deserializer.deserialize_map(Keys).map(TheOptions)
    }
}

pub(crate) fn read(path: &Path) -> Result<Project> {
    let dir = std::path::absolute(path)?.parent().map(Path::to_owned).unwrap_or_default();
    parse(path, &env_file::read_text(path)?, &dir)
}

fn parse(name: &Path, text: &str, dir: &Path) -> Result<Project> {
    // A key whose items are all commented out is as good as absent.
    let keys: BTreeMap<String, Option<IgnoredAny>> = yaml::parse(name, text, &[])?;
    let is_bare =
        |line: &str| line.split_once(':').is_some_and(|(key, _)| keys.get(key).is_some_and(Option::is_none));
    let text =
        &text.lines().flat_map(|line| [if is_bare(line) { "" } else { line }, "\n"]).collect::<String>();
    let TheOptions(mut options) = yaml::parse(name, text, &OWN_KEYS)?;
    let own: Own = yaml::parse(name, text, &[])?;
    // For the values that have a syntax of their own.
    let at = |value: &str| {
        let has_it = |line: &str| {
            line.match_indices(value).any(|(at, _)| {
                let after = &line[at + value.len()..];
                line[..at].ends_with([' ', '[', ',', '"', '\''])
                    && after.chars().next().is_none_or(|c| " ],\"'".contains(c))
            })
        };
        let line = text.lines().position(|line| !line.trim_start().starts_with('#') && has_it(line));
        let place = line.map(|line| format!(": line {}", line + 1)).unwrap_or_default();
        move |error: Error| error.context(format!("{}{place}", name.display()))
    };
    let anchor = |path: &Path| -> PathBuf {
        let home = path.strip_prefix("~").ok().zip(std::env::home_dir()).map(|(rest, home)| home.join(rest));
        home.unwrap_or_else(|| dir.join(path)).components().collect()
    };
    let anchored = |path: &str| anchor(path.as_ref()).to_string_lossy().into_owned();

    for text in &mut options.mounts {
        let mut mount: Mount = text.parse().map_err(at(text))?;
        if let MountSource::Host(path) = &mut mount.source {
            *path = anchor(path);
        }
        *text = mount.to_string();
    }
    for text in options.allow.iter().chain(&options.deny) {
        marcot_gateway::opens_host_network(text).map_err(at(text))?;
    }
    for text in &options.ports {
        text.parse::<marcot_gateway::PortSpec>().map_err(at(text))?;
    }
    for text in &options.secrets {
        marcot_api::Secret::variable(text).map_err(at(text))?;
    }
    for text in &options.secret_files {
        marcot_api::Secret::file(text).map_err(at(text))?;
    }
    options.anchor_secrets(dir)?;
    let model = options.model.iter_mut().filter(|model| is_model_file(model));
    options.assets.values_mut().chain(model).for_each(|path| *path = anchored(path));
    options.upstream_ca.iter_mut().for_each(|path| *path = anchor(path));
    let files: Vec<_> = own.env_file.iter().map(|path| anchor(path)).collect();
    options.env = env_file::environment(&files, &[])?.into_iter().chain(options.env).collect();

    let copy = |text: &String| {
        split_copy(text).map(|(from, to)| format!("{}:{to}", anchored(from))).map_err(at(text))
    };
    let image = own.image.map(|image| match image.split_once(':') {
        Some((form @ ("oci" | "oci-archive" | "docker-archive" | "rootfs"), path)) => {
            format!("{form}:{}", anchored(path))
        }
        _ => image,
    });
    Ok(Project {
        file: None,
        create: Create {
            image,
            from: own.from,
            name: own.name,
            replace: own.replace,
            pull: own.pull,
            options,
            ..Create::default()
        },
        repo: own.repo.as_deref().map(anchor),
        worktree: own.worktree.as_deref().map(anchor),
        copy: own.copy.iter().map(copy).collect::<Result<_>>()?,
        setup: own.setup,
        command: own.command,
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    fn project(text: &str) -> Result<Project> {
        parse("marcot.yaml".as_ref(), text, "/project".as_ref())
    }

    #[test]
    fn the_committed_schema_is_current() {
        let committed: serde_json::Value =
            serde_json::from_str(include_str!("../../../docs/marcot.schema.json")).unwrap();
        assert!(committed == schema(), "run: marcot init --schema > docs/marcot.schema.json");
        let keys = schemars::schema_for!(Own).to_value()["properties"].as_object().unwrap().clone();
        assert!(keys.len() == OWN_KEYS.len() && OWN_KEYS.iter().all(|key| keys.contains_key(*key)));
    }

    #[test]
    fn values_are_read_as_they_are_written() {
        let text = "env: {A: 1.10, B: no, C: 007, D: 0x10, E: true}\nports: [8080:80, 22:22]\nallow:\nsetup:\n\
            - [sleep, 05]\n- {run: id, user: 0}\nuser: 1000\n";
        let project = project(text).unwrap();
        let options = project.create.options;
        assert_eq!(options.env.values().collect::<Vec<_>>(), ["1.10", "no", "007", "0x10", "true"]);
        assert_eq!((options.ports.join(" "), options.user.unwrap()), ("8080:80 22:22".into(), "1000".into()));
        let setup = serde_json::json!([["sleep", "05"], { "run": "id", "user": "0" }]);
        assert_eq!(serde_json::to_value(project.setup).unwrap(), setup);
    }

    #[test]
    fn paths_of_the_host_start_at_the_file() {
        let text = "image: rootfs:root.tar\nrepo: .\ncopy: [a:/a]\nmounts: [./m:/m:ro, cache:/c]\nassets: {x: x.bin}\n\
            model: m.gguf\nsecrets: [K=file:key@a.test]\nupstream_ca: [ca.pem]\nworktree: /w";
        let found = serde_json::to_string(&project(text).unwrap()).unwrap();
        let expected = "rootfs:/project/root.tar /project /project/a:/a /project/m:/m:ro cache:/c /project/x.bin \
            /project/m.gguf K=file:/project/key@a.test /project/ca.pem /w";
        expected
            .split(' ')
            .for_each(|path| assert!(found.contains(&format!("\"{path}\"")), "{path}: {found}"));
    }

    #[test]
    fn a_mistake_gets_its_line_and_a_suggestion() {
        for (text, line, words) in [
            ("memroy: 1g", 3, "`memory`?"),
            ("imgae: x", 3, "`image`?"),
            ("idle-timeout: 5m", 3, "`idle_timeout`?"),
            ("volumes: []", 3, "`mounts`?"),
            ("backend: namspace", 3, "`namespace`?"),
            ("memory: lots", 3, "not a size"),
            ("name: again", 3, "name"),
            ("services:\n  db:\n    command: db\n    depends_on: [x]", 6, "`after`?"),
            ("services:\n  db:\n    port: 1", 5, "command"),
            ("setup:\n- ls\n- echo a: b", 5, "quotes"),
            ("setup:\n- rnu: ls", 4, "`run`?"),
            ("env:\n\tA: b", 4, "tab"),
            ("env:\n- A=b", 4, "map"),
            ("allow: [@npm]", 3, "quotes"),
            ("allow:\n- '@pipy'", 4, "@pypi"),
            ("ports: [a]", 3, "a"),
            ("copy:\n- nowhere", 4, "HOST_PATH"),
            ("mounts:\n- /a:b", 4, "absolute"),
            ("secrets:\n- KEY", 4, "SOURCE"),
            ("secret_values: {A: b}", 3, "source"),
        ] {
            let error = project(&format!("# A comment\nname: box\n{text}\n")).unwrap_err();
            let said = format!("{error} {:?}", error.hint);
            assert!(
                said.starts_with(&format!("marcot.yaml: line {line}: ")) && said.contains(words),
                "{text}: {said}"
            );
        }
    }
}
