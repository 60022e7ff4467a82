//! What the image of MicroVMs is made from: marcot itself on Debian, named by its content.

use std::io::Write;
use std::path::PathBuf;

use marcot_api::{Code, Error, Result};
use marcot_cost::{Baseline, Machine};
use zip::write::SimpleFileOptions;

use super::{API_PORT, HOOK_PORT};
use crate::variable;

const BASE: &str = "public.ecr.aws/docker/library/debian:13-slim";
/// The base has glibc 2.41.
const GLIBC_MINOR: u32 = 41;
/// Each as Rust calls it, as ELF numbers it, and as AWS calls it.
pub(super) const ARCHITECTURES: [(&str, u16, &str); 2] =
    [("aarch64", 183, "ARM_64"), ("x86_64", 62, "X86_64")];

/// All that an image is made from.
pub(super) struct Recipe {
    pub name: String,
    dockerfile: String,
    program: Vec<u8>,
}

/// The one that is named, or else this one.
fn program_path() -> PathBuf {
    let named = variable("MARCOT_LAMBDA_PROGRAM").or(variable("MARCOT_BIN")).map(PathBuf::from);
    let own = std::env::current_exe().ok().filter(|it| it.ends_with("marcot"));
    let dirs = std::env::var_os("PATH").unwrap_or_default();
    let on_path = || std::env::split_paths(&dirs).map(|dir| dir.join("marcot")).find(|it| it.is_file());
    named.or(own).or_else(on_path).unwrap_or("marcot".into())
}

fn check_program(program: &[u8], architecture: &str) -> Result<()> {
    let remedy = format!("set MARCOT_LAMBDA_PROGRAM to a marcot for {architecture}");
    let [0x7f, b'E', b'L', b'F', _, _, _, _, _, _, _, _, _, _, _, _, _, _, low, high, ..] = *program else {
        return Err(Error::invalid("it is no program for Linux").hint(remedy));
    };
    let own = ARCHITECTURES.iter().find(|it| it.1 == u16::from_le_bytes([low, high])).map(|it| it.0);
    if own != Some(architecture) {
        let message = format!(
            "it is for {}, and the image is for {architecture}",
            own.unwrap_or("another architecture")
        );
        let other = own.map_or(String::new(), |own| format!(", or MARCOT_LAMBDA_ARCH to {own}"));
        return Err(Error::new(Code::Unsupported, message)
            .hint(format!("{remedy} (`make aarch64` builds one for ARM){other}")));
    }
    // The versions that it needs are among the dynamic strings, which come first.
    let strings = program[..program.len().min(256 << 10)].split(|byte| *byte == 0);
    let minor = |text: &[u8]| str::from_utf8(text.strip_prefix(b"GLIBC_2.")?).ok()?.parse::<u32>().ok();
    match strings.filter_map(minor).max().filter(|it| *it > GLIBC_MINOR) {
        Some(needed) => Err(Error::new(
            Code::Unsupported,
            format!("it needs glibc 2.{needed}, and the image has 2.{GLIBC_MINOR}"),
        )
        .hint("build it on Debian 13 or an older system")),
        None => Ok(()),
    }
}

impl Recipe {
    pub fn new(family: &str, region: &str, machine: &Machine) -> Result<Recipe> {
        let (path, Machine { size: Baseline(mebibytes), architecture }) = (program_path(), machine);
        let program =
            std::fs::read(&path).map_err(|error| Error::from(error).hint("MARCOT_LAMBDA_PROGRAM names it"));
        let program = program.and_then(|program| check_program(&program, architecture).map(|()| program));
        let program = program
            .map_err(|error| error.context(format_args!("cannot put {} in an image", path.display())))?;
        let serve = format!(
            "/usr/local/bin/marcot serve --listen 127.0.0.1:{API_PORT} --lambda-hooks 127.0.0.1:{HOOK_PORT} \
             --backend namespace --grant all --allow-host * --sole"
        );
        let dockerfile = format!(
            "FROM {BASE}\n\
             RUN apt-get update && apt-get install --yes --no-install-recommends busybox-static ca-certificates \
             libcap-ng0 && rm -rf /var/lib/apt/lists\n\
             COPY marcot /usr/local/bin/marcot\n\
             ENV MARCOT_HOME=/var/lib/marcot MARCOT_METERED=1 AWS_DEFAULT_REGION={region}\n\
             EXPOSE {API_PORT} {HOOK_PORT}\n\
             CMD {}\n",
            serde_json::Value::from_iter(serve.split(' '))
        );
        let hash = blake3::Hasher::new().update(dockerfile.as_bytes()).update(&program).finalize();
        let name = format!("{family}{architecture}-{mebibytes}-{:.20}", hash.to_hex().as_str());
        Ok(Recipe { name, dockerfile, program })
    }

    pub fn zip(&self) -> zip::result::ZipResult<Vec<u8>> {
        let mut archive = zip::ZipWriter::new(std::io::Cursor::new(Vec::new()));
        for (name, mode, content) in
            [("Dockerfile", 0o644, self.dockerfile.as_bytes()), ("marcot", 0o755, &self.program)]
        {
            archive.start_file(
                name,
                SimpleFileOptions::default().unix_permissions(mode).compression_level(Some(1)),
            )?;
            archive.write_all(content)?;
        }
        Ok(archive.finish()?.into_inner())
    }
}

/// What an image's name says.
pub(super) fn machine_of(name: &str) -> Option<Machine> {
    let [_, _, architecture, mebibytes, _] = name.split('-').collect::<Vec<_>>()[..] else { return None };
    Some(Machine { size: Baseline(mebibytes.parse().ok()?), architecture: architecture.into() })
}
