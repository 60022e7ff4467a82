//! `serve`: what HTTP adds to an exec, and whether it lasts under load.

use std::io::{BufRead, BufReader, Read, Write};
use std::net::TcpStream;
use std::process::{Child, Stdio};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::{Duration, Instant};

use marcot::api::{Backend, Command, Create, Delivery, Error, Exec, Options, Result, Undo};
use marcot::{Client, use_program};
use tokio::runtime::Runtime;

use crate::rig::{Home, MB, Rig, in_turns, median, megabytes, memory, verdict};

const TOKEN: &str = "bench";
const SANDBOXES: usize = 100;
const LOAD: Duration = Duration::from_secs(120);
/// Memory that moves by less between the second quarter of the run and the last has not grown.
const SLACK: f64 = 1.1;

struct Server(Child, String);

impl Server {
    fn start(home: &Home) -> Server {
        let mut serve = home.command("serve --listen 0 --backend namespace");
        let mut child = serve.env("MARCOT_TOKEN", TOKEN).stdout(Stdio::piped()).spawn().unwrap();
        let url = BufReader::new(child.stdout.take().unwrap()).lines().next();
        Server(child, url.unwrap().unwrap())
    }

    fn client(&self) -> Client {
        Client::remote(&self.1, TOKEN).unwrap()
    }

    fn descriptors(&self) -> usize {
        std::fs::read_dir(format!("/proc/{}/fd", self.0.id())).unwrap().count()
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        let _ = (self.0.kill(), self.0.wait());
    }
}

fn runtime() -> Runtime {
    tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap()
}

async fn create(client: &Client) -> String {
    let options = Options { backend: Some(Backend::Namespace), ..Options::default() };
    let create = Create { image: Some("builtin:busybox".into()), options, ..Create::default() };
    client.send(create).await.unwrap().name
}

fn exec(sandbox: &str, argv: &[&str]) -> Exec {
    let command = Command { argv: argv.iter().map(|&word| word.into()).collect(), ..Command::default() };
    let output = Delivery { collect: true, ..Delivery::default() };
    Exec { sandbox: sandbox.into(), command, output, ..Exec::default() }
}

/// One POST on a connection that is kept.
fn post(connection: &mut BufReader<TcpStream>, body: &str) {
    let head = format!("Host: localhost\r\nAuthorization: Bearer {TOKEN}\r\nContent-Length: {}", body.len());
    connection
        .get_mut()
        .write_all(format!("POST /v1/exec HTTP/1.1\r\n{head}\r\n\r\n{body}").as_bytes())
        .unwrap();
    let head: Vec<_> = connection.lines().map(Result::unwrap).take_while(|line| !line.is_empty()).collect();
    assert_eq!(head[0], "HTTP/1.1 200 OK");
    let length = head.iter().find_map(|line| line.strip_prefix("content-length: ")).unwrap();
    connection.read_exact(&mut vec![0; length.parse().unwrap()]).unwrap();
}

fn timed(work: impl FnOnce()) -> f64 {
    let start = Instant::now();
    work();
    start.elapsed().as_secs_f64()
}

pub fn overhead(rig: &Rig) {
    use_program(Home::program());
    let (server, runtime) = (Server::start(&rig.home), runtime());
    let (local, remote) = (Client::with_home(&rig.home.0).unwrap(), server.client());
    let request = exec(&runtime.block_on(create(&local)), &["true"]);
    let body = serde_json::to_string(&request).unwrap();
    let mut connection = BufReader::new(TcpStream::connect(server.1.trim_start_matches("http://")).unwrap());
    let through = |client: &Client| {
        timed(|| {
            assert!(runtime.block_on(async { client.send(request.clone()).await }).unwrap().node.is_some())
        })
    };
    let [library, posted, client] = in_turns(
        500,
        [&mut || through(&local), &mut || timed(|| post(&mut connection, &body)), &mut || through(&remote)],
    )
    .map(|seconds| seconds * 1e3);
    for (way, ours) in [("`POST /v1/exec`", posted), ("the remote client", client)] {
        let (more, goal) = (ours - library, verdict(ours - library <= 1.0));
        println!(
            "| exec `true` by {way} | {ours:.2} ms | library: {library:.2} ms | {more:+.2} ms | at most 1 ms more: {goal} |"
        );
    }
    rig.home.clear();
}

/// Writes a file, takes that back every tenth time, and checks what is then read.
async fn round(client: &Client, sandbox: &str, number: u64) -> Result<u64> {
    let undoes = number % 10 == 9;
    client.send(exec(sandbox, &["sh", "-c", &format!("echo {number} > /note")])).await?;
    if undoes {
        client.send(Undo { sandbox: sandbox.into(), ..Undo::default() }).await?;
    }
    let read = client.send(exec(sandbox, &["cat", "/note"])).await?;
    match read.stdout.trim().parse() == Ok(number - u64::from(undoes)) && read.node.is_some() {
        true => Ok(2 + u64::from(undoes)),
        false => Err(Error::internal(format_args!("round {number} gave {read:?}"))),
    }
}

pub fn load(rig: &Rig) {
    let server = Server::start(&rig.home);
    let (calls, errors) = (Arc::new(AtomicU64::new(0)), Arc::new(AtomicU64::new(0)));
    let (client, mut names, mut samples) = (server.client(), Vec::new(), Vec::new());
    let names = runtime().block_on(async move {
        while names.len() < SANDBOXES {
            names.push(create(&client).await);
        }
        names
    });
    let quiet = || {
        // A server closes the catalog after 10 idle seconds.
        std::thread::sleep(Duration::from_secs(12));
        server.descriptors()
    };
    let (before, client) = (quiet(), server.client());
    runtime().block_on(async {
        let (end, mut drivers) = (Instant::now() + LOAD, tokio::task::JoinSet::new());
        for name in names {
            let (client, calls, errors) = (client.clone(), calls.clone(), errors.clone());
            drivers.spawn(async move {
                for number in (0..).take_while(|_| Instant::now() < end) {
                    match round(&client, &name, number)
                        .await
                        .inspect_err(|error| eprintln!("{name}: {error}"))
                    {
                        Ok(made) => calls.fetch_add(made, Ordering::Relaxed),
                        Err(_) => errors.fetch_add(1, Ordering::Relaxed),
                    };
                }
            });
        }
        while Instant::now() < end {
            samples.push(memory(server.0.id(), "status", "RssAnon:"));
            tokio::time::sleep(Duration::from_millis(500)).await;
        }
        drivers.join_all().await;
    });
    drop(client);
    let (calls, errors, after) = (calls.load(Ordering::Relaxed), errors.load(Ordering::Relaxed), quiet());
    let quarter = |which: usize| median(samples.chunks(samples.len() / 4).nth(which).unwrap().into());
    let (early, late) = (quarter(1), quarter(3));
    let work = format!("{SANDBOXES} sandboxes driven for {} s", LOAD.as_secs());
    println!("| {work}: errors | {errors} in {calls} calls | | | none: {} |", verdict(errors == 0));
    println!(
        "| {work}: the server's memory at the end | {} | second quarter: {} | {:.2}× | no growth: {} |",
        megabytes(late),
        megabytes(early),
        late / early,
        verdict(late <= (early * SLACK).max(early + MB)),
    );
    println!(
        "| {work}: its descriptors afterwards | {after} | before: {before} | | no growth: {} |",
        verdict(after <= before)
    );
    rig.home.clear();
}
