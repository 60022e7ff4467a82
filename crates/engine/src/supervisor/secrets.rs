//! The sandbox's secrets, kept in step with its options and its guest.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use marcot_api::{Code, Error, History, LifecycleKind, Result, SandboxInfo, Secret, State, Update};
use marcot_backend::{Machine, Start, agent};
use marcot_protocol::{Request, secrets as guest};
use marcot_secrets::{Keyring, Proxy, Resolved, Seed, Trust};
use serde::{Deserialize, Serialize};

use super::{Supervisor, locked};
use crate::io::Events;
use crate::secrets::TRUST_VARIABLES;

/// How often it is asked whether the source of a secret file is due.
const TICK: Duration = Duration::from_secs(2);

#[derive(Default)]
pub(super) struct Secrets {
    /// From the first secret on.
    parts: OnceLock<(Arc<Keyring>, Arc<Proxy>)>,
    /// The guest has had a secret file, which stays in its memory even after it is removed.
    in_memory: AtomicBool,
    /// The guest was paused when they changed.
    is_owed: AtomicBool,
}

#[derive(Serialize, Deserialize)]
pub(super) struct Handover {
    values: Vec<Resolved>,
    sent: Vec<(String, Vec<u8>)>,
    in_memory: bool,
}

impl Secrets {
    pub fn hand_over(&self) -> Option<Handover> {
        let ((keyring, _), in_memory) = (self.parts.get()?, self.in_memory.load(Ordering::Relaxed));
        Some(Handover { values: keyring.all(), sent: keyring.sent(), in_memory })
    }

    /// For a quarantine: forgets every value for good, and ends the connections that could carry one.
    pub fn cut(&self) {
        self.parts.get().inspect(|(keyring, _)| keyring.cut());
    }

    /// The values that a fork or a restart can get nowhere else.
    pub fn held(&self) -> Vec<Resolved> {
        self.parts.get().map(|(keyring, _)| keyring.pick(Resolved::is_the_callers)).unwrap_or_default()
    }

    /// Fails if the guest's memory must not be saved.
    pub fn allow_memory(&self) -> Result<()> {
        if !self.in_memory.load(Ordering::Relaxed) {
            return Ok(());
        }
        Err(Error::new(
            Code::Unsupported,
            "this sandbox keeps files only: a secret file has been in its memory",
        )
        .hint("restart it without one"))
    }
}

impl Supervisor {
    /// Takes in new values, and drops those that the options no longer name.
    pub(super) fn take_secrets(self: &Arc<Self>, values: Vec<Resolved>) -> Result<()> {
        if values.is_empty() && self.secrets.parts.get().is_none() {
            return Ok(());
        }
        let (keyring, proxy) = self.secret_parts();
        let options = self.sandbox().record.options.clone();
        keyring.change(&options.all_secrets()?, values);
        self.note_files(keyring, keyring.has(Secret::is_file));
        Trust::load(&options.upstream_ca).map(|trust| proxy.set_trust(trust))
    }

    pub(super) fn inherit_secrets(self: &Arc<Self>, Handover { values, sent, in_memory }: Handover) {
        let (keyring, _) = self.secret_parts();
        self.note_files(keyring, in_memory);
        // A file of authorities that has gone since the start must not cost the guest its life.
        if let Err(error) = self.take_secrets(values) {
            self.log.event(LifecycleKind::Warning, error.message);
        }
        keyring.inherit(sent);
    }

    fn secret_parts(&self) -> &(Arc<Keyring>, Arc<Proxy>) {
        self.secrets.parts.get_or_init(|| {
            let log = self.log.clone();
            let keyring = Keyring::new(move |warning| log.event(LifecycleKind::Warning, warning));
            let proxy = Proxy::new(keyring.clone());
            *locked(&self.network.interceptor) = Some(proxy.clone());
            (keyring, proxy)
        })
    }

    fn note_files(self: &Arc<Self>, keyring: &Arc<Keyring>, has_any: bool) {
        if has_any && !self.secrets.in_memory.swap(true, Ordering::Relaxed) {
            tokio::spawn(self.clone().rotate_files(keyring.clone()));
        }
    }

    /// Gives a new guest its part, before it has a network.
    pub(super) async fn give_secrets(
        &self,
        machine: &dyn Machine,
        start: Start,
        events: &Events,
    ) -> Result<()> {
        match (self.install(machine, start, Some(events)).await, start) {
            // What a saved guest has done to its `/run` must not make its node useless.
            (Err(error), Start::Machine(_)) => events.notice(error.message),
            (installed, _) => installed?,
        }
        Ok(())
    }

    pub(super) async fn give_owed_secrets(&self) -> Result<()> {
        match self.secrets.is_owed.swap(false, Ordering::Relaxed) {
            true => self.install_now().await,
            false => Ok(()),
        }
    }

    async fn install_now(&self) -> Result<()> {
        if self.state() == State::Paused {
            self.secrets.is_owed.store(true, Ordering::Relaxed);
            return Ok(());
        }
        self.install(&*self.machine()?, Start::Layer, None).await
    }

    async fn install(&self, machine: &dyn Machine, start: Start, events: Option<&Events>) -> Result<()> {
        let Some((keyring, proxy)) = self.secrets.parts.get() else { return Ok(()) };
        let sandbox = self.sandbox().clone();
        let mut trust = None;
        if keyring.has(|secret| !secret.is_file()) {
            let seed = Seed::open(&self.engine.home.root.join("authority.seed"))?;
            let label: Option<String> = match start {
                Start::Fresh => None,
                _ => agent::call(machine.agent(), &Request::Authority).await?,
            };
            let known = label.as_ref().and_then(|label| seed.recall(label));
            if let (Some(_), None, Some(events)) = (label, &known, events) {
                events.notice("its processes were saved elsewhere; restart those that use a secret");
            }
            let authority = known.map_or_else(|| seed.authority(&sandbox.id), Ok)?;
            let record = &sandbox.record;
            let from_image = record.config.env.iter().filter_map(|pair| pair.split_once('='));
            let variables =
                from_image.chain(record.options.env.iter().map(|(name, value)| (&**name, &**value)));
            let named = variables.filter(|(name, _)| TRUST_VARIABLES.iter().any(|(known, _)| known == name));
            let mut own: Vec<_> = named.map(|(_, path)| path.to_owned()).collect();
            own.sort();
            own.dedup();
            trust = Some(guest::Trust {
                label: authority.label().into(),
                pem: authority.pem(),
                own,
                fallback: None,
            });
            proxy.set_authority(authority);
        }
        let send = async |trust| {
            let files = keyring.pick(|it| it.secret.is_file());
            let files =
                files.iter().map(|it| (it.secret.name.clone(), it.expose().to_vec().into())).collect();
            let request = Request::Secrets(guest::Secrets { trust, user: sandbox.user(None), files });
            let sent = agent::call::<bool>(machine.agent(), &request).await;
            sent.map_err(|error| error.context("cannot give the guest its secrets"))
        };
        if let (true, Some(trust)) = (send(trust.clone()).await?, trust) {
            let fallback = Some(self.engine.blocking(|_| Ok(marcot_secrets::host_authorities())).await?);
            send(Some(guest::Trust { fallback, ..trust })).await?;
        }
        Ok(())
    }

    /// Other secrets are renewed when a request needs them.
    async fn rotate_files(self: Arc<Self>, keyring: Arc<Keyring>) {
        while !*self.ended.borrow() {
            tokio::time::sleep(TICK).await;
            if self.state() == State::Running && keyring.renew(Secret::is_file).await {
                let _between_guests = self.timeline.lock().await;
                if let Err(error) = self.install_now().await {
                    self.log.event(LifecycleKind::Warning, error.message);
                }
            }
        }
    }

    pub(super) async fn update_with_secrets(
        self: &Arc<Self>,
        update: Update,
        values: Vec<Resolved>,
    ) -> Result<SandboxInfo> {
        if update.options.all_secrets()?.iter().any(|named| values.iter().all(|it| it.secret != *named)) {
            return Err(Error::new(Code::Busy, "the sandbox started during the update").hint("try again"));
        }
        if values.is_empty() && self.secrets.parts.get().is_none() {
            return self.update(update);
        }
        let options = &update.options;
        let concerns_guest = !values.is_empty()
            || !update.remove_secrets.is_empty()
            || options.user.is_some()
            || !options.env.is_empty();
        // No command may start between a new placeholder and its authority. A revocation waits for nothing.
        let mut timeline = None;
        if !values.is_empty() {
            timeline = Some(self.timeline.lock().await);
        }
        self.update(update)?;
        let taken = self.take_secrets(values);
        if self.secrets.allow_memory().is_err() && self.sandbox().record.history == History::Machine {
            self.amend(|record| record.history = History::Files)?;
        }
        let sandbox = self.sandbox().clone();
        self.configure_network(&sandbox)?;
        if concerns_guest {
            let _timeline = match timeline {
                Some(held) => held,
                None => self.timeline.lock().await,
            };
            self.install_now().await?;
        }
        taken.map(|()| self.sandbox().info())
    }
}
