//! The way to a MicroVM's marcot, through AWS's proxy. Each request that goes this way also keeps it from idling.

use std::time::{Duration, SystemTime};

use aws_sdk_lambdamicrovms::types::PortSpecification;
use marcot_api::{Code, Error, Result, Timestamp};
use serde_json::{Value, json};

use super::API_PORT;
use super::account::{Account, between};
use super::bucket::{Record, gone};
use super::meter::{Life, MARGIN, Reading};
use crate::{Door, causes};

const AUTH: &str = "X-aws-proxy-auth";
/// The most that AWS allows.
const PASS_MINUTES: i32 = 60;
const PASS_REUSED: Duration = Duration::from_secs(30 * 60);
const ATTEMPTS: u32 = 5;
/// How old the reading in a record may get while its sandbox is in use.
const NOTED: Duration = Duration::from_secs(30);

fn url(life: &Life) -> String {
    format!("https://{}", life.endpoint.trim_start_matches("https://").trim_end_matches('/'))
}

impl Account {
    /// A token for the proxy. It opens the API's port, and not that of the hooks.
    async fn pass(&self, life: &Life, anew: bool) -> Result<String> {
        let passes = || self.passes.lock().expect("nothing panics with it");
        passes().retain(|_, (_, minted)| minted.elapsed().is_ok_and(|age| age < PASS_REUSED));
        let known = passes().get(&life.id).filter(|_| !anew).map(|it| it.0.clone());
        if let Some(pass) = known {
            return Ok(pass);
        }
        let request = self.api.create_microvm_auth_token().microvm_identifier(&life.id);
        let request =
            request.expiration_in_minutes(PASS_MINUTES).allowed_ports(PortSpecification::Port(API_PORT));
        let mut reply = request.send().await.map_err(self.failed("get a token for the MicroVM"))?;
        let pass = reply.auth_token.remove(AUTH);
        let pass =
            pass.ok_or_else(|| Error::new(Code::Unsupported, format!("AWS gave a token with no {AUTH}")))?;
        passes().insert(life.id.clone(), (pass.clone(), SystemTime::now()));
        Ok(pass)
    }

    pub async fn door(&self, life: &Life) -> Result<Door> {
        let pass = self.pass(life, false).await?;
        let protocols = format!(
            "lambda-microvms, lambda-microvms.authentication.{pass}, lambda-microvms.port.{API_PORT}"
        );
        Ok(Door { url: url(life), headers: vec![("sec-websocket-protocol", protocols)], ..Door::default() })
    }

    /// Posts what can be posted twice. It is `guest_failed` if nothing listens.
    pub async fn post(&self, life: &Life, token: &str, path: &str, body: Value) -> Result<Value> {
        let mut outcome = Ok(0);
        for attempt in 0..ATTEMPTS {
            tokio::time::sleep(Duration::from_millis(100) * (2u32.pow(attempt) - 1)).await;
            let request = http::Request::post(format!("{}{path}", url(life)))
                .header(AUTH, self.pass(life, matches!(outcome, Ok(401 | 403))).await?)
                .header("X-aws-proxy-port", API_PORT)
                .header("authorization", format!("Bearer {token}"))
                .header("content-type", "application/json")
                .body(body.to_string().into());
            let exchange = async |request| {
                let response = self.http.execute(request).await?;
                Ok::<_, object_store::client::HttpError>((
                    response.status().as_u16(),
                    response.into_body().bytes().await?,
                ))
            };
            outcome = match exchange(request.map_err(Error::internal)?).await {
                Ok((status, body)) => match serde_json::from_slice(&body) {
                    Ok(reply) if matches!(status, 200 | 404 | 409) => return Ok(reply),
                    _ => Ok(status),
                },
                Err(error) => Err(causes(&error)),
            };
        }
        let id = &life.id;
        Err(match outcome {
            Ok(502) => Error::new(Code::GuestFailed, format!("nothing listens in the MicroVM {id} (502)"))
                .hint(format!("after `marcot cloud terminate {id}` its sandbox comes back on another")),
            Ok(status @ (401 | 403)) => Error::new(
                Code::Unauthorized,
                format!("a fresh token does not open port {API_PORT} of {id} ({status})"),
            )
            .hint("a policy may limit the ports of lambda:CreateMicrovmAuthToken"),
            Ok(status) => {
                Error::new(Code::Network, format!("the MicroVM {id} answered {status}")).hint("try again")
            }
            Err(cause) => {
                Error::new(Code::Network, format!("cannot reach the MicroVM {id}: {cause}")).hint("try again")
            }
        })
    }

    pub async fn read_meter(&self, life: &Life, token: &str) -> Result<Reading> {
        let reply = self.post(life, token, "/meter", json!({})).await?;
        let reading =
            reply.get("suspensions").and_then(|_| serde_json::from_value::<Reading>(reply.clone()).ok());
        let unknown = || Error::new(Code::Network, format!("the MicroVM {} answered {reply:.200}", life.id));
        Ok(Reading { at: Timestamp::now(), ..reading.ok_or_else(unknown)? })
    }

    pub async fn note_reading(&self, record: &Record, life: &Life, reading: Reading) -> Result<Record> {
        let note = |record: &mut Record| {
            record.lives.iter_mut().filter(|it| it.id == life.id).for_each(|it| it.reading = Some(reading));
        };
        self.bucket.change(&record.name, &record.id, note).await
    }

    /// Sees that its marcot answers, which resumes it if need be, and that its money lasts.
    pub async fn tend(&self, mut record: Record) -> Result<Life> {
        let life = record.life()?.clone();
        let reading = match self.read_meter(&life, &record.token).await {
            // The marcot of a disposable sandbox leaves with it.
            Err(error) if error.code == Code::GuestFailed && !record.lasting && life.reading.is_some() => {
                self.remove(&record).await?;
                return Err(gone(&record.name));
            }
            reading => reading?,
        };
        let is_news = |old: Reading| {
            old.asleep || old.suspensions != reading.suspensions || between(old.at, reading.at) > NOTED
        };
        if life.reading.is_none_or(is_news) {
            record = self.note_reading(&record, &life, reading).await?;
        }
        let left = record.time_left(None);
        // The deadline was set from the same money, and leaves the caller time to hear why its command ends.
        if left.as_ref().is_err_and(|it| it.code == Code::LimitExceeded)
            && between(reading.at, life.deadline) > MARGIN * 2
        {
            self.terminate(&life.id).await?;
        }
        left.map(|_| life)
    }
}
