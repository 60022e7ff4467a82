//! Guest kernels.

use std::path::PathBuf;

use clap::Subcommand;
use marcot::api::{self, Error, KernelInfo, KernelSource, Result};

use crate::Status;
use crate::session::Session;
use crate::show::{count, line, short, table};

const INSTALL: &str = "\
With no source it takes the distribution's package, or failing that the host's kernel, as the first vm does by itself.

Examples:
  marcot kernel install --package
  marcot kernel install ./vmlinuz --modules ./lib/modules/6.12.0
  marcot kernel install https://example.com/linux-image.deb --sha256 HEX";

const BUILD: &str = "\
It needs make, gcc, flex, bison, bc and libelf's headers, 2 GiB of disk, and some minutes.

Examples:
  marcot kernel build
  marcot kernel build --set SQUASHFS=y ./linux-6.12.tar.xz";

#[derive(Subcommand)]
#[command(defer = true)]
pub enum Kernel {
    /// Install a kernel, which new guests then use
    #[command(after_help = INSTALL)]
    Install {
        /// A kernel image or a package
        #[arg(value_name = "FILE_OR_URL", group = "source")]
        file: Option<PathBuf>,
        /// The distribution's package, through the host's package manager
        #[arg(long, value_name = "NAME", group = "source")]
        package: Option<Option<String>>,
        /// A kernel that is installed on the host
        #[arg(long, value_name = "RELEASE", group = "source")]
        from_host: Option<Option<String>>,
        /// The hash that the file must have; a URL needs one
        #[arg(long, value_name = "HEX", requires = "file", conflicts_with_all = ["package", "from_host"])]
        sha256: Option<String>,
        /// The modules of a kernel image that is a local file
        #[arg(long, value_name = "DIR", requires = "file", conflicts_with_all = ["package", "from_host"])]
        modules: Option<PathBuf>,
    },
    /// Compile and install a small kernel, which boots faster and takes less memory
    #[command(after_help = BUILD)]
    Build {
        /// The source of Linux: a directory, an archive or a package [default: the distribution's newest]
        #[arg(value_name = "SOURCE")]
        path: Option<PathBuf>,
        /// Take this source package of the distribution
        #[arg(long, value_name = "NAME", conflicts_with = "path")]
        package: Option<String>,
        /// Set an option of Linux to y, n or a number; NAME alone is NAME=y
        #[arg(long, value_name = "NAME[=VALUE]")]
        set: Vec<String>,
    },
    /// List kernels
    Ls,
    /// Check every kernel against its hashes
    Verify,
}

impl Kernel {
    pub async fn run(self, session: &Session<'_>) -> Result<Status> {
        match self {
            Kernel::Install { file, package, from_host, sha256, modules } => {
                let source = match (file, package, from_host) {
                    (Some(file), ..) => file_or_url(file, sha256, modules)?,
                    (_, Some(name), _) => KernelSource::Package { name },
                    (.., Some(release)) => KernelSource::Host { release },
                    _ => KernelSource::Auto,
                };
                install(session, source).await
            }
            Kernel::Build { path, package, set } => {
                let set = set.iter().map(|it| it.split_once('=').unwrap_or((it, "y")));
                let set = set.map(|(name, value)| (name.into(), value.into())).collect();
                install(session, KernelSource::Build { package, path, set }).await
            }
            Kernel::Ls => {
                let row = |it: &KernelInfo| {
                    let current = if it.current { "yes" } else { "no" }.into();
                    [short(&it.id), line(&it.release), current, it.size.to_string(), line(&it.source)]
                };
                let header = ["ID", "RELEASE", "CURRENT", "SIZE", "SOURCE"];
                session.print(api::KernelList {}, |it| table(header, it.kernels.iter().map(row))).await
            }
            Kernel::Verify => {
                session
                    .tell(api::KernelVerify {}, |it| {
                        format!("Verified {}", count(it.kernels.len(), "kernel"))
                    })
                    .await
            }
        }
    }
}

async fn install(session: &Session<'_>, source: KernelSource) -> Result<Status> {
    let text = |it: &KernelInfo| format!("Installed kernel {} ({})", it.release, short(&it.id));
    session.tell(api::KernelInstall { source }, text).await
}

fn file_or_url(path: PathBuf, sha256: Option<String>, modules: Option<PathBuf>) -> Result<KernelSource> {
    match (path.to_str().filter(|text| text.contains("://")), sha256, modules) {
        (None, sha256, modules) => Ok(KernelSource::File { path, sha256, modules }),
        (Some(url), Some(sha256), None) => Ok(KernelSource::Url { url: url.into(), sha256 }),
        (Some(_), None, _) => {
            Err(Error::invalid("a kernel from a URL needs its hash").hint("add --sha256 HEX"))
        }
        (Some(_), _, Some(_)) => Err(Error::invalid("--modules goes with a local file only")
            .hint("download the kernel, and name the file")),
    }
}
