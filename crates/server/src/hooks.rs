//! The server inside an AWS Lambda MicroVM, which gets its token from the platform's hooks.
//!
//! Every MicroVM of an image starts from one snapshot of this process. So until the `run` hook it makes nothing
//! of its own: no home, no key and no random number. The hooks have a port to themselves, for which no client
//! mints a token of the proxy.

use std::io::Write;
use std::os::fd::AsRawFd;
use std::path::PathBuf;
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::{Duration, SystemTime};

use axum::Router;
use axum::body::Bytes;
use axum::extract::{DefaultBodyLimit, Path, Request, State};
use axum::http::StatusCode;
use axum::response::{IntoResponse, Response};
use axum::routing::post;
use marcot::Client;
use marcot::api::{self, Backend, Code, Command, Create, Error, Options, Result, Span};
use marcot_engine::{Admission, Bootstrap, Offer};
use serde::Deserialize;
use serde_json::json;
use tokio::net::TcpListener;
use tokio::sync::watch;

use crate::http::{given_token, refuse};
use crate::{Config, Ready};

const MAX_PAYLOAD: usize = 4096;
/// The platform waits for 60 s.
const PATIENCE: Duration = Duration::from_secs(50);

/// What the hooks have been told.
#[derive(Clone)]
pub struct Hooks {
    address: String,
    state: Arc<Mutex<Told>>,
}

#[derive(Default)]
struct Told {
    bootstrap: Bootstrap,
    suspensions: u32,
    /// By the wall clock, which is the one that is sure to count that time.
    suspended: Duration,
    suspended_at: Option<SystemTime>,
}

#[derive(Clone, PartialEq)]
enum Stage {
    Waiting,
    Starting { token: String },
    Serving,
}

#[derive(Clone)]
struct Platform {
    hooks: Hooks,
    home: PathBuf,
    stage: watch::Sender<Stage>,
}

impl Hooks {
    /// `ADDRESS:PORT`.
    pub fn at(address: String) -> Hooks {
        Hooks { address, state: Arc::default() }
    }

    fn told(&self) -> MutexGuard<'_, Told> {
        self.state.lock().expect("nothing panics with it")
    }

    /// Gives a request to the API's port back, unless it has answered it. It reads no body.
    pub(crate) fn screen(&self, request: Request) -> Result<Request, Box<Response>> {
        let told = self.told();
        let (status, error) = match told.bootstrap.admit(given_token(&request).as_deref()) {
            Admission::Admitted if request.uri().path() == "/meter" => {
                let meter = json!({ "suspensions": told.suspensions, "suspended": Span(told.suspended) });
                return Err(axum::Json(meter).into_response().into());
            }
            Admission::Admitted => return Ok(request),
            Admission::Refused => {
                (StatusCode::UNAUTHORIZED, Error::new(Code::Unauthorized, "the token is wrong or missing"))
            }
            Admission::NotYet => (
                StatusCode::SERVICE_UNAVAILABLE,
                Error::new(Code::InvalidState, "this server awaits its `run` hook"),
            ),
        };
        Err(refuse(request, status, error).into())
    }
}

async fn bind(address: &str) -> Result<TcpListener> {
    TcpListener::bind(address).await.map_err(|error| {
        Error::from(error)
            .context(format_args!("cannot listen on {address}"))
            .hint("give a free ADDRESS:PORT")
    })
}

/// Answers the hooks, and from the `run` hook on serves as any server does.
pub(crate) async fn run(hooks: Hooks, mut config: Config, announce: impl FnOnce(Ready)) -> Result<()> {
    let (hook_port, api_port) =
        (bind(&hooks.address).await?, bind(&config.listen.take().unwrap_or_default()).await?);
    let (address, stage) = (api_port.local_addr()?, watch::Sender::new(Stage::Waiting));
    let platform = Platform { hooks: hooks.clone(), home: config.home.clone(), stage: stage.clone() };
    let routes = Router::new().route("/aws/lambda-microvms/runtime/v1/{hook}", post(answer));
    // In JSON a byte of the payload may take six.
    let routes = routes.layer(DefaultBodyLimit::max(8 * MAX_PAYLOAD)).with_state(platform);
    let (finish, finished) = tokio::sync::oneshot::channel::<()>();
    let answering = axum::serve(hook_port, routes).with_graceful_shutdown(async { drop(finished.await) });
    let answering = tokio::spawn(answering.into_future());
    announce(Ready { url: Some(format!("http://{address}")), ..Ready::default() });

    let screening = hooks.clone();
    let closed = Router::new().fallback(async move |request| match screening.screen(request) {
        Err(response) => *response,
        // A connection from before the server began.
        Ok(_) => (StatusCode::SERVICE_UNAVAILABLE, [("connection", "close")]).into_response(),
    });
    let mut stages = stage.subscribe();
    tokio::select! {
        _ = axum::serve(api_port, closed).into_future() => {}
        _ = stages.wait_for(|it| *it != Stage::Waiting) => {}
    }
    let Stage::Starting { token } = stage.borrow().clone() else { return Ok(()) };
    (config.token, config.listen) = (Some(token), Some(address.to_string()));
    let open = |_| {
        hooks.told().bootstrap.open();
        stage.send_replace(Stage::Serving);
    };
    crate::run(config, open).await?;
    drop(finish);
    let _ = tokio::time::timeout(crate::GRACE, answering).await;
    Ok(())
}

async fn answer(State(platform): State<Platform>, Path(hook): Path<String>, body: Bytes) -> Response {
    let stage = platform.stage.borrow().clone();
    let outcome = match (&*hook, stage) {
        ("run", _) => in_time(platform.start(&body)).await,
        ("ready", _) | ("suspend" | "resume" | "terminate", Stage::Waiting | Stage::Starting { .. }) => {
            Ok(())
        }
        ("validate", Stage::Waiting) => validate().await,
        ("validate", _) => Err(Error::new(Code::Conflict, "the build is over")),
        // The platform goes ahead whatever these answer, or else ends the MicroVM.
        ("suspend" | "resume" | "terminate", Stage::Serving) => {
            if let Err(error) = in_time(platform.follow(&hook)).await {
                eprintln!("the {hook} hook: {error}");
            }
            Ok(())
        }
        _ => return StatusCode::NOT_FOUND.into_response(),
    };
    let Err(error) = outcome else { return StatusCode::OK.into_response() };
    let text = format!(
        "the {hook} hook: {error}{}",
        error.hint.as_ref().map_or(String::new(), |it| format!(" ({it})"))
    );
    eprintln!("{text}");
    let status = match error.code {
        Code::InvalidArgument => StatusCode::BAD_REQUEST,
        Code::Conflict => StatusCode::CONFLICT,
        _ => StatusCode::INTERNAL_SERVER_ERROR,
    };
    (status, text).into_response()
}

async fn in_time(work: impl Future<Output = Result<()>>) -> Result<()> {
    tokio::time::timeout(PATIENCE, work)
        .await
        .unwrap_or_else(|_| Err(Error::new(Code::Timeout, "it took too long")))
}

/// Runs a real sandbox, in a home that is thrown away, so that a platform which allows none fails the build.
async fn validate() -> Result<()> {
    let home = tempfile::tempdir()?;
    let client = Client::with_home(home.path())?;
    let options = Options { backend: Some(Backend::Namespace), ..Options::default() };
    let create = Create { image: Some("builtin:busybox".into()), options, ..Create::default() };
    let command = Command { argv: vec!["true".into()], ..Command::default() };
    match client.send(api::Run { create, command, remove: true, ..api::Run::default() }).await?.exit_code {
        Some(0) => Ok(()),
        other => Err(Error::new(Code::GuestFailed, format!("`true` ended with {other:?} in a sandbox"))),
    }
}

/// The kernel's pool of entropy is in the snapshot too. The hook's body has this MicroVM's id and token.
fn reseed(unique: &[u8]) -> std::io::Result<()> {
    const RNDRESEEDCRNG: libc::Ioctl = 0x5207;
    let mut pool = std::fs::OpenOptions::new().write(true).open("/dev/urandom")?;
    pool.write_all(unique)?;
    // SAFETY: the request takes no argument, and the descriptor is open.
    match unsafe { libc::ioctl(pool.as_raw_fd(), RNDRESEEDCRNG) } {
        0 => Ok(()),
        _ => Err(std::io::Error::last_os_error()),
    }
}

impl Platform {
    async fn start(&self, body: &[u8]) -> Result<()> {
        #[derive(Deserialize)]
        #[serde(rename_all = "camelCase")]
        struct Run {
            run_hook_payload: String,
        }
        let payload = serde_json::from_slice(body).map(|it: Run| it.run_hook_payload).ok();
        let payload = payload.filter(|it| it.len() <= MAX_PAYLOAD).ok_or_else(|| {
            Error::invalid(format!("its body is not JSON with a runHookPayload of up to {MAX_PAYLOAD} bytes"))
        })?;
        let token = crate::token::checked(&payload)?;
        let offer = self.hooks.told().bootstrap.offer(token.as_bytes());
        match offer {
            Offer::Other => return Err(Error::new(Code::Conflict, "this server has another token")),
            Offer::Same => {}
            Offer::First => {
                if let Err(error) = reseed(body) {
                    eprintln!("the kernel will take in new entropy only at its next reseeding: {error}");
                }
                self.stage.send_replace(Stage::Starting { token });
            }
        }
        self.stage.subscribe().wait_for(|it| *it == Stage::Serving).await.map(drop).map_err(Error::internal)
    }

    async fn follow(&self, hook: &str) -> Result<()> {
        {
            let told = &mut *self.hooks.told();
            if let ("resume", Some(then)) = (hook, told.suspended_at) {
                told.suspensions += 1;
                told.suspended += then.elapsed().unwrap_or_default();
            }
            told.suspended_at = (hook == "suspend").then(SystemTime::now);
        }
        let client = Client::with_home(&self.home)?;
        for info in client.send(api::List::default()).await?.sandboxes {
            let sandbox = info.name;
            match (hook, info.options.remote) {
                // A suspended MicroVM may reach the end of its life, and never run again.
                ("suspend", Some(remote)) => {
                    client
                        .send(api::Push { remote, references: vec![sandbox], ..Default::default() })
                        .await?;
                }
                ("resume", _) => _ = client.send(api::ResetConnections { sandbox }).await?,
                // This records and pushes its last changes.
                ("terminate", _) => _ = client.send(api::Stop { sandbox, ..Default::default() }).await?,
                _ => {}
            }
        }
        Ok(())
    }
}
