//! Servers on loopback: the real registry, and a small one that misbehaves to order.

use std::io::{BufRead, BufReader};
use std::net::{TcpListener, TcpStream};
use std::process::{Child, Stdio};

use super::*;

#[derive(Clone, Debug)]
pub struct Request {
    pub method: String,
    pub path: String,
    headers: HashMap<String, String>,
    pub body: String,
}

impl Request {
    pub fn header(&self, name: &str) -> Option<&str> {
        self.headers.get(name).map(String::as_str)
    }
}

pub struct Reply {
    pub status: u16,
    pub headers: Vec<(&'static str, String)>,
    pub body: Vec<u8>,
    /// The connection closes after so many bytes of the body.
    pub cut: usize,
}

impl Reply {
    pub fn status(status: u16) -> Reply {
        Reply { status, headers: Vec::new(), body: Vec::new(), cut: usize::MAX }
    }

    pub fn ok(body: impl Into<Vec<u8>>) -> Reply {
        Reply { body: body.into(), ..Reply::status(200) }
    }

    pub fn with(mut self, name: &'static str, value: impl Into<String>) -> Reply {
        self.headers.push((name, value.into()));
        self
    }
}

/// It serves until the tests end.
pub struct Server {
    pub host: String,
    requests: Arc<Mutex<Vec<Request>>>,
}

impl Server {
    pub fn start(handle: impl Fn(&Request) -> Reply + Send + Sync + 'static) -> Server {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let server = Server { host: listener.local_addr().unwrap().to_string(), requests: Arc::default() };
        let requests = server.requests.clone();
        let handle = Arc::new(move |request: &Request| {
            requests.lock().unwrap().push(request.clone());
            handle(request)
        });
        std::thread::spawn(move || {
            for connection in listener.incoming().flatten() {
                let handle = handle.clone();
                std::thread::spawn(move || answer(&connection, &*handle));
            }
        });
        server
    }

    pub fn requests(&self) -> Vec<Request> {
        std::mem::take(&mut self.requests.lock().unwrap())
    }
}

fn answer(mut connection: &TcpStream, handle: &dyn Fn(&Request) -> Reply) -> Option<()> {
    let mut input = BufReader::new(connection);
    let mut lines = input.by_ref().lines().map_while(Result::ok).take_while(|line| !line.is_empty());
    let first = lines.next()?;
    let headers: HashMap<_, _> = lines
        .filter_map(|line| {
            line.split_once(": ").map(|(name, value)| (name.to_lowercase(), value.to_string()))
        })
        .collect();
    let mut body = String::new();
    input
        .take(headers.get("content-length").map_or(0, |length| length.parse().unwrap()))
        .read_to_string(&mut body)
        .ok()?;
    let mut words = first.split(' ').map(String::from);
    let reply = handle(&Request { method: words.next()?, path: words.next()?, headers, body });
    let headers: String = reply.headers.iter().map(|(name, value)| format!("{name}: {value}\r\n")).collect();
    let head = format!(
        "HTTP/1.1 {} X\r\nconnection: close\r\ncontent-length: {}\r\n{headers}\r\n",
        reply.status,
        reply.body.len()
    );
    connection.write_all(&[head.as_bytes(), &reply.body[..reply.cut.min(reply.body.len())]].concat()).ok()
}

/// An image `app:latest` of two layers, and an honest way to serve it.
#[derive(Clone)]
pub struct Sample {
    pub blobs: Blobs,
    pub top: Descriptor,
    /// The larger layer's blob.
    pub layer: Digest,
}

impl Sample {
    pub fn new() -> Sample {
        let layers = [
            Tar::new().add("big", EntryType::Regular, &noise(1, 600_000), |_| ()).finish(),
            Tar::of(&["small=1"]),
        ];
        let mut blobs = Blobs::default();
        let top = blobs.image(&layers, gzip, json!({}));
        Sample { blobs, top, layer: Digest::of(&gzip(&layers[0])) }
    }

    pub fn is_layer(&self, request: &Request) -> bool {
        request.path.ends_with(&self.layer.hex())
    }

    pub fn serve(&self, request: &Request) -> Reply {
        let digest = match request.path.rsplit('/').next().unwrap() {
            "" => return Reply::ok("{}"),
            "latest" => Ok(self.top.digest),
            other => other.parse(),
        };
        let Some(blob) = digest.ok().and_then(|digest| self.blobs.0.get(&digest)) else {
            return Reply::status(404);
        };
        match request
            .header("range")
            .map(|range| range["bytes=".len()..range.len() - 1].parse::<usize>().unwrap())
        {
            None => Reply::ok(&blob[..]),
            Some(start) => Reply { status: 206, ..Reply::ok(&blob[start..]) }
                .with("content-range", format!("bytes {start}-{}/{}", blob.len() - 1, blob.len())),
        }
    }
}

/// Debian's docker-registry.
pub struct Registry {
    pub host: String,
    process: Child,
}

impl Registry {
    /// `http` and `rest` are added to that section of its configuration, and to the top.
    pub fn start(world: &World, http: &str, rest: &str) -> Registry {
        let config = format!(
            "version: 0.1\nstorage: {{filesystem: {{rootdirectory: blobs}}}}\nhttp: {{addr: '127.0.0.1:0', {http}}}\n{rest}"
        );
        let mut command = Command::new("docker-registry");
        command.args(["serve", &world.write("registry.yml", config)]).current_dir(&world.dir);
        let mut process = command.stdout(Stdio::null()).stderr(Stdio::piped()).spawn().unwrap();
        let mut log = BufReader::new(process.stderr.take().unwrap()).lines().map_while(Result::ok);
        let address =
            |line: String| Some(line.split_once("listening on ")?.1.split([',', '"']).next()?.to_string());
        let host = log.find_map(address).unwrap();
        std::thread::spawn(move || log.count());
        Registry { host, process }
    }
}

impl Drop for Registry {
    fn drop(&mut self) {
        self.process.kill().unwrap();
        self.process.wait().unwrap();
    }
}
