//! Tiny kernels, modules and packages, and a server for them.

use std::io::{BufRead, BufReader, Write};
use std::net::TcpListener;
use std::path::{Path, PathBuf};

use sha2::{Digest, Sha256};

pub const RELEASE: &str = "6.8.0-1-test";
pub const DRIVERS: [&str; 7] =
    ["virtio_mmio", "virtio_blk", "virtio_console", "virtio_net", "erofs", "overlay", "ext4"];

pub type Files = Vec<(String, Vec<u8>)>;

fn put(bytes: &mut [u8], at: usize, width: usize, value: usize) {
    bytes[at..at + width].copy_from_slice(&(value as u64).to_le_bytes()[..width]);
}

fn elf_header(table: usize) -> Vec<u8> {
    let mut elf = vec![0; 64 + table];
    elf[..6].copy_from_slice(b"\x7fELF\x02\x01");
    put(&mut elf, 18, 2, 62);
    elf
}

/// With one segment that holds the banner and `text`, and one Xen note of the given type.
pub fn kernel_with(release: &str, text: &str, note_type: u8) -> Vec<u8> {
    let mut elf = elf_header(2 * 56);
    put(&mut elf, 32, 8, 64);
    put(&mut elf, 56, 2, 2);
    let load = format!("Linux version %s\0Linux version {release} (gcc)\0{text}").into_bytes();
    let note = [&[4, 0, 0, 0, 4, 0, 0, 0, note_type, 0, 0, 0][..], b"Xen\0", &[1; 4]].concat();
    for (at, kind, data) in [(64, 1, load), (120, 4, note)] {
        let offset = elf.len();
        put(&mut elf, at, 4, kind);
        put(&mut elf, at + 8, 8, offset);
        put(&mut elf, at + 32, 8, data.len());
        elf.extend(data);
    }
    elf
}

pub fn kernel(release: &str) -> Vec<u8> {
    kernel_with(release, "", 18)
}

pub fn module(release: &str, fields: &str) -> Vec<u8> {
    let mut elf = elf_header(2 * 64);
    put(&mut elf, 40, 8, 64);
    put(&mut elf, 60, 2, 2);
    let info = format!("vermagic={release} SMP\0{fields}\0");
    for (at, name, data) in [(64, 0, "\0.modinfo\0"), (128, 1, &info)] {
        let offset = elf.len();
        put(&mut elf, at, 4, name);
        put(&mut elf, at + 24, 8, offset);
        put(&mut elf, at + 32, 8, data.len());
        elf.extend(data.as_bytes());
    }
    elf
}

pub fn compress(method: &str, bytes: &[u8]) -> Vec<u8> {
    match method {
        "gz" => {
            let mut encoder = flate2::write::GzEncoder::new(Vec::new(), flate2::Compression::fast());
            encoder.write_all(bytes).unwrap();
            encoder.finish().unwrap()
        }
        "xz" => liblzma::encode_all(bytes, 0).unwrap(),
        "zst" => zstd::encode_all(bytes, 1).unwrap(),
        "lz4" => {
            bytes.chunks(100).map(lz4_flex::compress).fold(b"\x02\x21\x4c\x18".to_vec(), |out, block| {
                [&out, &block.len().to_le_bytes()[..4], &block].concat()
            })
        }
        _ => panic!("no compression {method}"),
    }
}

pub fn bzimage(method: &str, elf: &[u8]) -> Vec<u8> {
    let payload = [&compress(method, elf), &elf.len().to_le_bytes()[..4]].concat();
    let mut image = vec![0; 1024 + 16];
    image[0x1f1] = 1;
    image[0x202..0x206].copy_from_slice(b"HdrS");
    put(&mut image, 0x248, 4, 16);
    put(&mut image, 0x24c, 4, payload.len());
    [image, payload].concat()
}

pub fn image_file(release: &str) -> Files {
    vec![(format!("boot/vmlinuz-{release}"), bzimage("zst", &kernel(release)))]
}

pub fn module_files(release: &str, names: &[&str]) -> Files {
    let file = |name| (format!("lib/modules/{release}/kernel/{name}.ko"), module(release, "depends="));
    names.iter().map(file).collect()
}

pub fn write_files(root: &Path, files: &Files) {
    for (path, bytes) in files {
        std::fs::create_dir_all(root.join(path).parent().unwrap()).unwrap();
        std::fs::write(root.join(path), bytes).unwrap();
    }
}

pub fn tar_xz(files: &Files) -> Vec<u8> {
    let mut archive = tar::Builder::new(Vec::new());
    for (path, bytes) in files {
        let mut header = tar::Header::new_gnu();
        header.set_size(bytes.len() as u64);
        header.set_mode(0o644);
        archive.append_data(&mut header, path, &bytes[..]).unwrap();
    }
    compress("xz", &archive.into_inner().unwrap())
}

pub fn deb(files: &Files) -> Vec<u8> {
    let data = tar_xz(files);
    let member = |name: &str, size: usize| format!("{name:<48}{size:<10}`\n");
    [format!("!<arch>\n{}odd\n{}", member("control.tar", 3), member("data.tar.xz", data.len())).into(), data]
        .concat()
}

pub fn sha256(bytes: &[u8]) -> String {
    hex::encode(Sha256::digest(bytes))
}

/// Serves a directory on loopback until the tests end, and returns its URL.
pub fn serve(dir: PathBuf) -> String {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let url = format!("http://{}", listener.local_addr().unwrap());
    std::thread::spawn(move || {
        for mut stream in listener.incoming().flatten() {
            let lines = BufReader::new(&stream).lines().map_while(Result::ok);
            let request = lines.take_while(|line| !line.is_empty()).collect::<Vec<_>>().join(" ");
            let path = request.split([' ', '?']).nth(1).unwrap_or_default();
            let (status, body) = match std::fs::read(dir.join(path.trim_start_matches('/'))) {
                Ok(body) => ("200 OK", body),
                Err(_) => ("404 Not Found", Vec::new()),
            };
            let head =
                format!("HTTP/1.1 {status}\r\nContent-Length: {}\r\nConnection: close\r\n\r\n", body.len());
            let _ = stream.write_all(&[head.into_bytes(), body].concat());
        }
    });
    url
}
