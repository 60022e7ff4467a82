//! What clients keep in a station's record: enough to describe its sandbox, and to make that again.

use marcot_api::{Backend, Code, Error, OnExpiry, Options, Result, SandboxInfo, State, Timestamp};
use marcot_cloud::{Phase, Station, Terms};
use marcot_engine::Engine;
use serde::{Deserialize, Serialize};

#[derive(Clone, Serialize, Deserialize)]
pub(super) struct Note {
    /// As of its last change of state or settings. Its options are as the user gave them.
    pub info: SandboxInfo,
    /// The station's life in which the sandbox was made or last came back. None until it has been made to stay.
    pub life: Option<String>,
    /// The hold with which it goes, in the workshop of the client that made it.
    pub hold: Option<String>,
}

/// A secret's name, as `NAME=`.
fn key(secret: &str) -> Option<&str> {
    secret.split_inclusive('=').next()
}

impl Note {
    pub fn new(name: &str, image: &str, options: Options, hold: Option<String>) -> Result<Note> {
        let info = SandboxInfo {
            name: name.into(),
            state: State::Starting,
            backend: options.backend.unwrap_or_default(),
            history: Engine::check_options(&options)?,
            head: String::new(),
            base: String::new(),
            image: image.into(),
            config: Default::default(),
            created: Timestamp::now(),
            since: Timestamp::now(),
            expires: None,
            reason: None,
            labels: options.labels.clone(),
            options,
            pid: None,
            quarantine: None,
        };
        Ok(Note { info, life: None, hold })
    }

    pub fn of(station: &Station) -> Result<Note> {
        serde_json::from_str(&station.note).map_err(|error| {
            Error::new(Code::Corrupt, format!("cannot read the record of {}: {error}", station.name))
                .hint(format!("use the marcot that made it, or `marcot rm -f {}`", station.name))
        })
    }

    pub fn text(&self) -> String {
        serde_json::to_string(self).expect("it has only string keys")
    }

    /// Whether the station, as it now is, lacks the sandbox that it had.
    pub fn is_lost(&self, station: &Station) -> bool {
        matches!(station.phase, Phase::Down(_)) || self.life.as_ref().is_some_and(|it| *it != station.life)
    }

    /// Whether it has removed itself, or would have by now.
    pub fn is_purged(&self, station: &Station) -> bool {
        self.is_lost(station)
            && self.info.options.on_expiry == Some(OnExpiry::Purge)
            && self.info.expires.is_some_and(|time| time <= Timestamp::now())
    }

    /// The sandbox, as far as the record tells.
    pub fn describe(&self, station: &Station) -> SandboxInfo {
        let info = self.info.clone();
        let (state, reason) = match &station.phase {
            Phase::Suspended => (State::Suspended, None),
            Phase::Down(reason) if self.life.is_none() => (State::Starting, Some(reason.clone())),
            _ if info.state == State::Stopped || !self.is_lost(station) => return info,
            Phase::Down(reason) => (State::Crashed, Some(reason.clone())),
            Phase::Running => (State::Crashed, Some("its machine was replaced".into())),
        };
        SandboxInfo { state, reason, ..info }
    }

    /// The options that its station is given.
    pub fn options_abroad(&self, terms: &Terms) -> Result<Options> {
        let mut options = Engine::with_secrets_given(self.info.options.clone())?;
        options.remote = Some(terms.remote.clone());
        if self.is_confined(terms) {
            (options.cpus, options.memory, options.disk) = (None, None, None);
        }
        Ok(options)
    }

    /// Whether the place enforces its limits.
    pub fn is_confined(&self, terms: &Terms) -> bool {
        terms.confines && self.info.backend == Backend::Namespace
    }

    /// A station's description of the sandbox, with what the station was not told or has forgotten.
    pub fn present(&self, mut info: SandboxInfo) -> SandboxInfo {
        let (known, options) = (&self.info.options, &mut info.options);
        options.remote = None;
        options.cpus = options.cpus.or(known.cpus);
        options.memory = options.memory.or(known.memory);
        options.disk = options.disk.or(known.disk);
        for text in options.secrets.iter_mut().chain(&mut options.secret_files) {
            if let Some(own) = known.secrets.iter().chain(&known.secret_files).find(|it| key(it) == key(text))
            {
                text.clone_from(own);
            }
        }
        if !self.info.base.is_empty() {
            (info.base, info.created) = (self.info.base.clone(), self.info.created);
        }
        if !self.info.image.is_empty() {
            info.image.clone_from(&self.info.image);
        }
        SandboxInfo { pid: None, ..info }
    }

    /// Learns where the secrets of an update come from.
    pub fn take_sources(&mut self, update: &Options) {
        let known = &mut self.info.options;
        known.secrets.splice(..0, update.secrets.iter().cloned());
        known.secret_files.splice(..0, update.secret_files.iter().cloned());
    }
}

#[cfg(test)]
mod tests {
    use marcot_api::Size;

    use super::*;

    fn note(backend: Backend) -> Note {
        let (memory, secrets) = (Some(Size(1 << 30)), vec!["KEY=helper:/bin/key@a.test".into()]);
        let options = Options { backend: Some(backend), memory, secrets, ..Options::default() };
        Note { life: Some("first".into()), ..Note::new("box", "alpine", options, None).unwrap() }
    }

    fn station(life: &str, phase: Phase) -> Station {
        let (name, id, token, note) = Default::default();
        Station { name, id, life: life.into(), token, phase, note }
    }

    #[test]
    fn a_station_is_told_neither_the_clients_sources_nor_limits_that_it_cannot_enforce() {
        let terms = Terms { remote: "s3://b".into(), backend: Backend::Vm, confines: true, suspends: false };
        assert!(note(Backend::Vm).options_abroad(&terms).unwrap().memory.is_some());
        let note = note(Backend::Namespace);
        let options = note.options_abroad(&terms).unwrap();
        assert_eq!((&options.secrets[..], options.memory), (&["KEY=given@a.test".to_owned()][..], None));
        assert_eq!(note.present(SandboxInfo { options, ..note.info.clone() }), note.info);
    }

    #[test]
    fn a_sandbox_without_its_machine_has_crashed_unless_it_was_stopped_or_never_made() {
        let (mut note, down) = (note(Backend::Vm), station("", Phase::Down("gone".into())));
        note.info.state = State::Running;
        assert_eq!(note.describe(&station("first", Phase::Running)).state, State::Running);
        assert_eq!(note.describe(&station("second", Phase::Running)).state, State::Crashed);
        assert_eq!(note.describe(&down).reason.as_deref(), Some("gone"));
        note.info.state = State::Stopped;
        assert_eq!(note.describe(&down).state, State::Stopped);
        note.life = None;
        assert_eq!(note.describe(&down).state, State::Starting);
    }
}
