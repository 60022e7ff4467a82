//! `model` and `--model`: pulls from a hub of the test's own, and the real llama.cpp on a real model.

use std::io::{BufRead, BufReader, Write};
use std::net::{TcpListener, TcpStream};
use std::sync::{Arc, Mutex};

use rustix::process::Signal;
use serde_json::{Value, json};

use crate::harness::process::Process;
use crate::harness::*;

cases! {
    [HOST]
        a_pull_goes_on_where_it_stopped_and_is_verified,
        a_pull_takes_all_parts_and_names_what_it_cannot_get,
        a_model_that_cannot_be_served_is_an_error;
    [BACKENDS] sandboxes_without_a_network_share_one_server_that_ends_with_the_last;
}

const COMMIT: &str = "0123abcd";

#[derive(Default)]
struct Shelf {
    files: Vec<(String, Vec<u8>)>,
    /// No byte from this offset on is sent.
    cut_at: Option<usize>,
    damaged: bool,
    ignores_ranges: bool,
    /// The offset that each download asked for.
    asked: Vec<usize>,
}

/// The repository `test/model`, which wants the token `key`. Files come by a redirect, as on Hugging Face.
struct Hub {
    endpoint: String,
    shelf: Arc<Mutex<Shelf>>,
}

impl Hub {
    fn new(t: &World, files: Vec<(&str, Vec<u8>)>) -> Hub {
        t.use_own_home("home");
        let files = files.into_iter().map(|(name, bytes)| (name.into(), bytes)).collect();
        let (listener, shelf) =
            (TcpListener::bind("127.0.0.1:0").unwrap(), Shelf { files, ..Shelf::default() });
        let hub = Hub {
            endpoint: format!("http://{}", listener.local_addr().unwrap()),
            shelf: Arc::new(shelf.into()),
        };
        let shelf = Arc::downgrade(&hub.shelf);
        std::thread::spawn(move || {
            while let (Ok((socket, _)), Some(shelf)) = (listener.accept(), shelf.upgrade()) {
                shelf.lock().unwrap().answer(&socket);
            }
        });
        hub
    }

    fn marcot(&self, t: &World, words: &str) -> Cmd {
        t.marcot(words).env("HF_ENDPOINT", &self.endpoint).env("HF_TOKEN", "key")
    }

    fn change(&self, change: impl FnOnce(&mut Shelf)) {
        change(&mut self.shelf.lock().unwrap());
    }

    fn asked(&self) -> Vec<usize> {
        std::mem::take(&mut self.shelf.lock().unwrap().asked)
    }
}

impl Shelf {
    fn answer(&mut self, mut socket: &TcpStream) {
        let head: Vec<_> =
            BufReader::new(socket).lines().map_while(Result::ok).take_while(|it| !it.is_empty()).collect();
        let mut send = |status: &str, length: usize, body: &[u8]| {
            let _ =
                write!(socket, "HTTP/1.1 {status}\r\nContent-Length: {length}\r\nConnection: close\r\n\r\n");
            let _ = socket.write_all(body);
        };
        let path = head[0].split(' ').nth(1).unwrap();
        if let Some((_, bytes)) = self.files.iter().find(|(name, _)| path == format!("/store/{name}")) {
            let range =
                head.iter().find_map(|it| it.strip_prefix("range: bytes=")?.strip_suffix('-')?.parse().ok());
            self.asked.push(range.unwrap_or(0));
            let (from, size) = (range.filter(|_| !self.ignores_ranges), bytes.len());
            let partial =
                |from| format!("206 Partial Content\r\nContent-Range: bytes {from}-{}/{size}", size - 1);
            let (status, from) = (from.map_or("200 OK".into(), partial), from.unwrap_or(0));
            let body = &bytes[from..self.cut_at.unwrap_or(size)];
            send(&status, size - from, &if self.damaged { vec![0; body.len()] } else { body.into() });
        } else if !head.contains(&"authorization: Bearer key".into()) {
            send("401 Unauthorized", 0, b"");
        } else if let Some(name) = path.strip_prefix(&format!("/test/model/resolve/{COMMIT}/")) {
            send(&format!("302 Found\r\nLocation: /store/{name}"), 0, b"");
        } else if path == "/api/models/test/model?blobs=true" {
            let file = |(name, bytes): &(String, Vec<u8>)| {
                let lfs = json!({ "sha256": hash(bytes), "size": bytes.len() });
                json!({ "rfilename": name, "lfs": Some(lfs).filter(|_| !bytes.is_empty()) })
            };
            let listing =
                json!({ "sha": COMMIT, "siblings": Vec::from_iter(self.files.iter().map(file)) }).to_string();
            send("200 OK", listing.len(), listing.as_bytes());
        } else {
            send("404 Not Found", 0, b"");
        }
    }
}

fn hash(bytes: &[u8]) -> String {
    sha256(bytes).trim_start_matches("sha256:").into()
}

fn gguf(length: usize) -> Vec<u8> {
    [b"GGUF", &noise(length - 4)[..]].concat()
}

fn with_llama(command: Cmd) -> Cmd {
    command.env("MARCOT_LLAMA_SERVER", fixture("conda/llama/bin/llama-server")).env("LLAMA_ARG_THREADS", "1")
}

fn models(t: &World) -> Vec<ModelInfo> {
    t.marcot("model ls").data::<Models>().models
}

fn a_pull_goes_on_where_it_stopped_and_is_verified(t: &World) {
    let hub = Hub::new(t, vec![("m-Q4_K_M.gguf", gguf(900_000)), ("m-Q8_0.gguf", gguf(500_000))]);
    hub.change(|it| it.cut_at = Some(400_000));
    hub.marcot(t, "model pull test/model").fails(Code::Network, "hub");
    assert_eq!((hub.asked()[..2].to_vec(), models(t)), (vec![0, 400_000], vec![]));
    hub.marcot(t, "model pull test/model:q8_0").fails(Code::Network, "hub");
    hub.asked();

    hub.change(|it| it.cut_at = None);
    assert_eq!(hub.marcot(t, "model pull test/model").ok(), "test/model/m-Q4_K_M.gguf\n");
    hub.marcot(t, "model pull test/model").ok();
    assert_eq!(hub.asked(), [400_000]);
    assert_eq!(
        t.host_sh("cat home/models/*/m-Q4_K_M.gguf | sha256sum | cut -c-64").trim(),
        hash(&gguf(900_000))
    );
    assert_eq!(t.marcot("model prune").data::<Pruned>(), Pruned { removed: vec![], freed: Size(400_000) });

    // A new version replaces the old one only once it is whole and right.
    hub.change(|it| (it.files[0].1, it.damaged) = (gguf(700_000), true));
    hub.marcot(t, "model pull test/model").fails(Code::Corrupt, "SHA-256");
    hub.change(|it| (it.damaged, it.cut_at) = (false, Some(1000)));
    hub.marcot(t, "model pull test/model").fails(Code::Network, "hub");
    assert_eq!(models(t)[0].size, Size(900_000));
    hub.change(|it| (it.cut_at, it.ignores_ranges) = (None, true));
    assert_eq!(hub.marcot(t, "model pull test/model").data::<ModelInfo>().sha256, hash(&gguf(700_000)));

    t.marcot("model rm test/model").ok();
    assert_eq!(t.host_sh("ls home/models"), "");
}

fn a_pull_takes_all_parts_and_names_what_it_cannot_get(t: &World) {
    let parts = [("F16/m-00001-of-00002.gguf", gguf(100)), ("F16/m-00002-of-00002.gguf", gguf(200))];
    let hub = Hub::new(t, [&parts[..], &[("m-Q2_K.gguf", vec![])]].concat());
    for (words, code, named) in [
        ("model pull test/model", Code::Ambiguous, "several files"),
        ("model pull test/model:Q8_0", Code::NotFound, "no Q8_0"),
        ("model pull test/model:Q2_K", Code::Unsupported, "no SHA-256"),
        ("model pull test/other", Code::NotFound, "test/other"),
        ("model pull llama", Code::InvalidArgument, "llama"),
        ("model rm test/model", Code::NotFound, "test/model"),
    ] {
        hub.marcot(t, words).fails(code, named);
    }
    hub.marcot(t, "model pull test/model").env("HF_TOKEN", "").fails(Code::Unauthorized, "test/model");
    assert_eq!(hub.marcot(t, "model pull test/model:F16").data::<ModelInfo>().size, Size(300));
    assert_eq!(t.marcot("model prune -a").data::<Pruned>().removed, [format!("test/model/{}", parts[0].0)]);
    assert_eq!(models(t), []);
}

fn a_model_that_cannot_be_served_is_an_error(t: &World) {
    t.write("text.gguf", "text");
    t.write("damaged.gguf", gguf(1000));
    let run = |model| t.run(["--model", model], BUSYBOX, "true");
    run("missing.gguf").fails(Code::NotFound, "missing.gguf");
    run("./text.gguf").fails(Code::InvalidArgument, "not a GGUF file");
    run("damaged.gguf").env("MARCOT_LLAMA_SERVER", "/missing").fails(Code::MissingDependency, "llama.cpp");
    with_llama(run("damaged.gguf")).fails(Code::Io, "could not load damaged");
}

fn sandboxes_without_a_network_share_one_server_that_ends_with_the_last(t: &World) {
    const ASK: &str = r#"wget -qO- $OPENAI_BASE_URL/chat/completions --header "Authorization: Bearer $OPENAI_API_KEY" \
        --header 'Content-Type: application/json' --post-data '{"model": "'$OPENAI_MODEL'", "temperature": 0,
        "max_tokens": 16, "messages": [{"role": "user", "content": "What is the capital of France?"}]}'"#;
    let hub = Hub::new(t, vec![("smol.gguf", std::fs::read(fixture("smollm2.gguf")).unwrap())]);
    let (first, second) = (t.named(&t.name()), t.named(&t.name()));
    let create = format!("create --net none --model test/model {BUSYBOX} --name {first}");
    with_llama(hub.marcot(t, &create)).ok();
    with_llama(first.verb("fork")).args(["--name", &second.name]).ok();
    let is_ours =
        |it: &Process| it.name == "llama-server" && it.read("environ").contains(t.dir.to_str().unwrap());
    let servers = || Vec::from_iter(Process::of_this_run().into_iter().filter(is_ours));
    let answers = |sb: &Sandbox| {
        let reply: Value = serde_json::from_str(&sb.sh(ASK)).unwrap();
        assert_has!(reply["choices"][0]["message"]["content"].as_str().unwrap(), "Paris");
    };

    answers(&first);
    assert_has!(first.sh("wget -qO- ${OPENAI_BASE_URL%/v1}/props"), r#""model_path":"files/smol.gguf""#);
    let [server] = &servers()[..] else { panic!("not one server: {:?}", servers()) };
    assert_eq!(server.read("net/dev").lines().filter(|it| it.contains("eth")).count(), 0);
    assert_eq!((models(t)[0].serving, models(t)[0].sandboxes.len()), (true, 2));
    t.marcot("model rm test/model").fails(Code::Busy, &first.name);
    assert_eq!(t.marcot("model prune -a").data::<Pruned>().removed, [""; 0]);
    first.verb("rm -f").ok();
    answers(&second);
    assert_eq!(servers(), std::slice::from_ref(server));

    server.signal(Signal::KILL);
    eventually("the server is started again", || servers().iter().any(|it| it != server));
    second.until("wget -qO- ${OPENAI_BASE_URL%/v1}/health");
    second.supervisor().signal(Signal::KILL);
    eventually("the server has ended", || servers().is_empty() && !models(t)[0].serving);
}
