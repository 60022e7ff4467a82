//! A TCP connection or a UDP flow: why it is allowed, what it has carried, and its record.

use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Mutex, Weak};
use std::time::{Duration, Instant};

use marcot_api::{EgressEntry, EgressKind, EgressVerdict, PublishedPort, Span, Timestamp, Transport};
use tokio::task::AbortHandle;

use crate::gateway::Shared;
use crate::policy::{Claim, Denial};
use crate::route::{Route, Target};
use crate::{MAX_CONNECTIONS, Membership, lock, stack};

/// The open ones, by when they began.
#[derive(Default)]
pub struct Flows(Mutex<BTreeMap<Timestamp, Weak<Flow>>>);

impl Flows {
    pub fn all(&self) -> Vec<Arc<Flow>> {
        lock(&self.0).values().filter_map(Weak::upgrade).collect()
    }

    pub fn count(&self) -> u32 {
        lock(&self.0).len().try_into().unwrap_or(u32::MAX)
    }
}

pub enum Origin {
    Guest(Target, Route),
    Port(PublishedPort),
    Member(Membership),
}

/// It is closed, and recorded, when it is cut or dropped.
pub struct Flow {
    pub shared: Arc<Shared>,
    pub origin: Origin,
    pub sent: AtomicU64,
    pub received: AtomicU64,
    key: Timestamp,
    began: Instant,
    is_cut: AtomicBool,
    state: Mutex<State>,
}

struct State {
    entry: Option<EgressEntry>,
    claim: Claim,
    /// Whether it was TLS, if the interceptor has it.
    intercepted: Option<bool>,
    task: Option<AbortHandle>,
    connection: Option<stack::Id>,
}

/// A record of something that has just happened.
pub fn entry(kind: EgressKind, name: Option<String>, remote: Option<SocketAddr>) -> EgressEntry {
    EgressEntry {
        time: Timestamp::now(),
        kind,
        verdict: EgressVerdict::Allowed,
        name,
        address: remote.map(|remote| remote.ip()),
        port: remote.map(|remote| remote.port()),
        detail: None,
        rule: None,
        sent: 0,
        received: 0,
        duration: Some(Span::default()),
    }
}

impl Denial {
    pub fn of(self, entry: EgressEntry) -> EgressEntry {
        EgressEntry { verdict: EgressVerdict::Denied, detail: Some(self.why), rule: self.rule, ..entry }
    }
}

impl Shared {
    /// Whether one more flow fits. Connections that the guest leaves unfinished count too, beyond a margin.
    pub fn check_room(&self) -> Result<(), Denial> {
        let limit = self.config().max_connections.unwrap_or(MAX_CONNECTIONS);
        match self.flows.count() < limit && lock(&self.stack).len() < limit as usize + 1024 {
            true => Ok(()),
            false => {
                Err(Denial { why: format!("the limit of {limit} open connections is reached"), rule: None })
            }
        }
    }
}

impl Flow {
    /// Opens what the guest asks for if it may, and else records the denial.
    pub fn outbound(shared: &Arc<Shared>, target: Target) -> Option<Arc<Flow>> {
        let claim = if target.transport == Transport::Tcp { Claim::Pending } else { Claim::Nameless };
        match target.route(&shared.config(), &claim).and_then(|allowed| shared.check_room().map(|()| allowed))
        {
            Ok((route, permit)) => {
                let entry = EgressEntry { name: permit.name, rule: permit.rule, ..target.entry() };
                let entry = (route != Route::Resolver).then_some(entry);
                Some(Flow::new(shared, Origin::Guest(target, route), entry, claim))
            }
            Err(denial) => {
                shared.record(denial.of(target.entry()));
                None
            }
        }
    }

    pub fn inbound(shared: &Arc<Shared>, origin: Origin) -> Option<Arc<Flow>> {
        shared.check_room().ok().map(|()| Flow::new(shared, origin, None, Claim::Nameless))
    }

    fn new(shared: &Arc<Shared>, origin: Origin, entry: Option<EgressEntry>, claim: Claim) -> Arc<Flow> {
        let mut flows = lock(&shared.flows.0);
        let earliest = flows.last_key_value().map(|(last, _)| *last + Duration::from_nanos(1));
        let key = Timestamp::now().max(earliest.unwrap_or(Timestamp::MIN));
        let entry = entry.map(|entry| EgressEntry { time: key, duration: None, ..entry });
        let flow = Arc::new(Flow {
            shared: shared.clone(),
            origin,
            sent: AtomicU64::new(0),
            received: AtomicU64::new(0),
            key,
            began: Instant::now(),
            is_cut: AtomicBool::new(false),
            state: Mutex::new(State { entry, claim, intercepted: None, task: None, connection: None }),
        });
        flows.insert(key, Arc::downgrade(&flow));
        flow
    }

    /// Starts the task that carries it. A cut ends both that and the guest's connection.
    pub fn run(&self, connection: Option<stack::Id>, work: impl Future<Output = ()> + Send + 'static) {
        let task = Some(tokio::spawn(work).abort_handle());
        let mut state = lock(&self.state);
        (state.task, state.connection) = (task, connection);
    }

    pub fn is_cut(&self) -> bool {
        self.is_cut.load(Relaxed)
    }

    pub fn came_through(&self, port: &PublishedPort) -> bool {
        matches!(&self.origin, Origin::Port(own) if own == port)
    }

    pub fn so_far(&self) -> Option<EgressEntry> {
        let entry = lock(&self.state).entry.clone()?;
        Some(EgressEntry { sent: self.sent.load(Relaxed), received: self.received.load(Relaxed), ..entry })
    }

    fn amend(&self, amend: impl FnOnce(&mut EgressEntry)) {
        lock(&self.state).entry.as_mut().map(amend);
    }

    pub fn fail(&self, why: impl ToString) {
        self.amend(|entry| (entry.verdict, entry.detail) = (EgressVerdict::Failed, Some(why.to_string())));
        self.close();
    }

    pub fn record_request(&self, verdict: EgressVerdict, detail: String) {
        let Origin::Guest(target, _) = &self.origin else { return };
        let name = match &lock(&self.state).claim {
            Claim::Name(name) => Some(name.clone()),
            _ => None,
        };
        let entry = entry(EgressKind::Http, name, Some(target.remote));
        self.shared.record(EgressEntry { verdict, detail: Some(detail), ..entry });
    }

    /// Asks the policy again with what the guest has now said. A denial is recorded, and closes the flow.
    pub fn claim(&self, claim: Claim) -> Result<(), Denial> {
        let Origin::Guest(target, _) = &self.origin else { return Ok(()) };
        let earlier = lock(&self.state).claim.clone();
        if claim == earlier || (claim == Claim::Nameless && earlier != Claim::Pending) {
            return Ok(());
        }
        match target.route(&self.shared.config(), &claim) {
            Ok((_, permit)) => {
                self.amend(|entry| (entry.name, entry.rule) = (permit.name, permit.rule));
                lock(&self.state).claim = claim;
                Ok(())
            }
            Err(denial) => {
                // What was allowed before stays on record.
                match earlier {
                    Claim::Pending => self.amend(|entry| *entry = denial.clone().of(entry.clone())),
                    _ => self.shared.record(denial.clone().of(target.entry())),
                }
                self.close();
                Err(denial)
            }
        }
    }

    pub fn note_interception(&self, tls: bool) {
        lock(&self.state).intercepted = Some(tls);
    }

    /// Cuts it if the present configuration would not have allowed it.
    pub fn review(&self) {
        let config = self.shared.config();
        let state = lock(&self.state);
        let objection = match &self.origin {
            Origin::Port(_) => None,
            Origin::Member(network) => (config.network.as_ref() != Some(network)).then(String::new),
            Origin::Guest(target, route) => match (target.route(&config, &state.claim), &state.claim) {
                (Err(denial), _) => Some(denial.why),
                (Ok((now, _)), _) if route.is_internal() && now != *route => {
                    Some("its other end is gone".into())
                }
                (_, Claim::Name(name)) => {
                    let wants = |tls| {
                        config
                            .interceptor
                            .as_ref()
                            .is_some_and(|it| it.wants(name, target.remote.port(), tls))
                    };
                    state.intercepted.filter(|&tls| !wants(tls)).map(|_| "its secret was removed".into())
                }
                _ => None,
            },
        };
        drop(state);
        if let Some(why) = objection {
            self.amend(|entry| entry.detail = Some(format!("cut off: {why}")));
            self.cut();
        }
    }

    pub fn cut(&self) {
        self.is_cut.store(true, Relaxed);
        let (task, connection) = {
            let mut state = lock(&self.state);
            (state.task.take(), state.connection.take())
        };
        self.close();
        task.inspect(AbortHandle::abort);
        connection.inspect(|&id| lock(&self.shared.stack).abort(id));
    }

    fn close(&self) {
        lock(&self.shared.flows.0).remove(&self.key);
        if let Some(entry) = self.so_far() {
            lock(&self.state).entry = None;
            self.shared.record(EgressEntry { duration: Some(Span(self.began.elapsed())), ..entry });
        }
    }
}

impl Drop for Flow {
    fn drop(&mut self) {
        self.close();
    }
}
