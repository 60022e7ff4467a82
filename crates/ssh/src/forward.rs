//! A forwarded connection. The guest makes it, so it reaches only what the sandbox's rules allow.

use marcot::api::{Connect, Done, Event};
use marcot::{Call, Error, Result};
use russh::ChannelOpenFailure;
use russh::server::ChannelOpenHandle;

use crate::connection::Line;
use crate::login::Login;

const CONNECT_FAILED: u32 = 2;

async fn connect(login: &Login, host: &str, port: u32) -> Result<Call<Done>> {
    let port = port.try_into().map_err(|_| Error::invalid(format!("{port} is no port")))?;
    let address = match host.parse() {
        Ok(address) => Some(address),
        Err(_) if host.eq_ignore_ascii_case("localhost") || host == login.sandbox => None,
        Err(_) => return Err(Error::invalid(format!("cannot look up {host}: give localhost or an address"))),
    };
    let mut call = login.client.call(Connect { sandbox: login.sandbox.clone(), port, address });
    while let Some(event) = call.event().await {
        if event == Event::Connected {
            return Ok(call);
        }
    }
    call.reply().await.and(Err(Error::internal("a connection ended before it was made")))
}

pub async fn run(line: Line, host: String, port: u32, reply: ChannelOpenHandle) {
    let Line { login, out, mut input, client } = line;
    let mut call = match client.during(connect(&login, &host, port)).await {
        Some(Ok(call)) => call,
        Some(Err(error)) => {
            return reply
                .reject(ChannelOpenFailure::Other { code: CONNECT_FAILED, reason: error.message })
                .await;
        }
        None => return,
    };
    reply.accept().await;
    let to_guest = call.input();
    // A client closes the channel once both sides have ended, when its last data may still be queued here.
    let inward = async {
        let mut ended = false;
        while let Some(input) = input.recv().await {
            ended = input == marcot::api::Input::End;
            _ = to_guest.send(input).await;
        }
        if ended {
            std::future::pending().await
        }
    };
    let outward = async {
        while let Some(event) = call.event().await {
            match event {
                Event::Data { data } => {
                    let Some(Ok(())) = client.during(out.data_bytes(data)).await else { break };
                }
                Event::Ended => _ = out.eof().await,
                _ => {}
            }
        }
    };
    tokio::select! {
        () = inward => {}
        () = outward => {}
    }
    _ = out.close().await;
}
