//! Images and registries.

use std::io::{self, IsTerminal};

use clap::{Args, Subcommand};
use marcot::api::{self, Error, ImageInfo, Password, Result};

use super::kernel::Kernel;
use super::{name_only, spaced};
use crate::output::Output;
use crate::session::Session;
use crate::show::{self, ago, count, line, short, table};
use crate::{Status, terminal};

const LOGIN: &str = "\
Examples:
  marcot login -u me registry.example.com
  echo \"$TOKEN\" | marcot login -u me --password-stdin ghcr.io";

#[derive(Subcommand)]
#[command(defer = true)]
pub enum Verb {
    /// Manage images
    #[command(subcommand)]
    Image(Image),
    /// Bring an image into the store, as `image pull` does
    Pull(Pull),
    /// List images, as `image ls` does
    Images(List),
    /// Check credentials with a registry, and keep them
    #[command(after_help = LOGIN)]
    Login {
        /// The registry's host [default: Docker Hub]
        registry: Option<String>,
        /// The user's name [default: ask]
        #[arg(short, long)]
        username: Option<String>,
        /// Read the password or the token from stdin, and do not ask
        #[arg(long, requires = "username")]
        password_stdin: bool,
    },
    /// Forget a registry's credentials
    Logout {
        /// The registry's host [default: Docker Hub]
        registry: Option<String>,
    },
    /// Manage the kernels of vm guests
    #[command(subcommand)]
    Kernel(Kernel),
}

#[derive(Args)]
pub struct Pull {
    /// A registry reference, or any other form of image
    #[arg(required = true, value_name = "IMAGE")]
    images: Vec<String>,
}

#[derive(Args)]
pub struct List {
    /// Print only ids
    #[arg(short, long)]
    quiet: bool,
}

#[derive(Subcommand)]
#[command(defer = true)]
pub enum Image {
    /// Bring images into the store, and print their ids
    Pull(Pull),
    /// Read images from an archive or an OCI directory, and print their names
    #[command(
        after_help = "Examples:\n  marcot image load tools.tar\n  marcot image load rootfs:./root --name base"
    )]
    Load {
        /// An OCI or Docker archive, an OCI directory, or any other local form of image
        #[arg(required_unless_present = "input", conflicts_with = "input")]
        source: Option<String>,
        /// The same, as Docker spells it
        #[arg(short, long, value_name = "SOURCE")]
        input: Option<String>,
        /// Use this in place of the names that it carries
        #[arg(long)]
        name: Option<String>,
    },
    /// Write an image to an archive or an OCI directory
    #[command(
        after_help = "Examples:\n  marcot image save tools:v1 -o tools.tar\n  marcot image save tools:v1 oci:./out:v1"
    )]
    Save {
        /// A name or an id
        image: String,
        /// oci:DIR[:TAG], oci-archive:FILE, docker-archive:FILE, or a file for an archive that is both
        #[arg(required_unless_present = "output", conflicts_with = "output")]
        destination: Option<String>,
        /// The same, as Docker spells it
        #[arg(short, long, value_name = "DESTINATION")]
        output: Option<String>,
    },
    /// Send an image to a registry
    Push {
        /// A name or an id
        image: String,
        /// A registry reference [default: its own name]
        destination: Option<String>,
    },
    /// Give an image another name
    Tag {
        /// A name or an id
        image: String,
        /// The new name
        name: String,
    },
    /// List images
    Ls(List),
    /// Describe images
    Inspect {
        /// Names or ids
        #[arg(required = true, value_name = "IMAGE")]
        images: Vec<String>,
    },
    /// Drop names of images; no sandbox or node changes
    Rm {
        /// Names, or ids to drop all of an image's names
        #[arg(required = true, value_name = "IMAGE")]
        images: Vec<String>,
    },
    /// Drop images that have no name, and free their space
    Prune {
        /// Also named ones that no sandbox uses
        #[arg(short, long)]
        all: bool,
    },
}

impl Verb {
    pub async fn run(self, session: &Session<'_>) -> Result<Status> {
        match self {
            Verb::Image(verb) => verb.run(session).await,
            Verb::Pull(pull) => Image::Pull(pull).run(session).await,
            Verb::Images(list) => Image::Ls(list).run(session).await,
            Verb::Login { registry, username, password_stdin } => {
                let (username, password) = credentials(session.out, username, password_stdin)?;
                let text = |it: &api::LoggedIn| {
                    format!("Logged in to {}; the credentials are in {}", it.registry, it.kept_in)
                };
                session.tell(api::Login { registry, username, password }, text).await
            }
            Verb::Logout { registry } => {
                session.tell(api::Logout { registry }, |_| "Logged out".into()).await
            }
            Verb::Kernel(verb) => verb.run(session).await,
        }
    }
}

fn credentials(out: &Output, username: Option<String>, from_stdin: bool) -> Result<(String, Password)> {
    if !from_stdin && !io::stdin().is_terminal() {
        return Err(Error::invalid("there is no terminal on which to ask for a password")
            .hint("give the user's name with -u, and the password with --password-stdin"));
    }
    let username = username.map(Ok).unwrap_or_else(|| {
        out.say("Username: ");
        io::stdin().lines().next().transpose().map(|name| name.unwrap_or_default().trim().into())
    })?;
    let password = if from_stdin {
        io::read_to_string(io::stdin())?.trim_start_matches('\u{feff}').trim_end_matches(['\r', '\n']).into()
    } else {
        let secret = terminal::read_secret(|| out.say("Password: "));
        out.say("\n");
        secret?
    };
    Ok((username, Password(password)))
}

impl Image {
    async fn run(self, session: &Session<'_>) -> Result<Status> {
        match self {
            Image::Pull(Pull { images }) => {
                session.each(images, |image| api::ImagePull { image }, |_, it| name_only(&it.id, it)).await
            }
            Image::Load { source, input, name } => {
                let names =
                    |it: &ImageInfo| if it.names.is_empty() { vec![it.id.clone()] } else { it.names.clone() };
                let request = api::ImageLoad { source: source.or(input).unwrap_or_default(), name };
                session
                    .print(request, |it| {
                        it.images.iter().flat_map(names).map(|name| line(name) + "\n").collect()
                    })
                    .await
            }
            Image::Save { image, destination, output } => {
                let destination = destination.or(output).unwrap_or_default();
                let done = format!("Saved {image} to {destination}");
                session.tell(api::ImageSave { image, destination }, |_| done).await
            }
            Image::Push { image, destination } => {
                let done = format!("Pushed {}", destination.as_ref().unwrap_or(&image));
                session.tell(api::ImagePush { image, destination }, |_| done).await
            }
            Image::Tag { image, name } => {
                let request = api::ImageTag { image, name: name.clone() };
                session.tell(request, |it| format!("Tagged {} as {name}", short(&it.id))).await
            }
            Image::Ls(List { quiet: true }) => {
                session
                    .print(api::ImageList {}, |it| it.images.iter().map(|it| short(&it.id) + "\n").collect())
                    .await
            }
            Image::Ls(_) => session.print(api::ImageList {}, |it| images(&it.images)).await,
            Image::Inspect { images } => {
                session.each(images, |image| api::ImageInspect { image }, spaced(describe)).await
            }
            Image::Rm { images } => session.each(images, |image| api::ImageRemove { image }, name_only).await,
            Image::Prune { all } => {
                let text = |it: &api::Pruned| {
                    format!("Removed {}, and freed {}", count(it.removed.len(), "image"), it.freed)
                };
                session.tell(api::ImagePrune { all }, text).await
            }
        }
    }
}

fn images(images: &[ImageInfo]) -> String {
    let unnamed = ["<none>".to_string()];
    let rows = images.iter().flat_map(|image| {
        let names = if image.names.is_empty() { &unnamed[..] } else { &image.names };
        names.iter().map(|name| [line(name), short(&image.id), ago(image.added), image.size.to_string()])
    });
    table(["NAME", "ID", "ADDED", "SIZE"], rows)
}

fn describe(image: &ImageInfo) -> String {
    let config = &image.config;
    let given = |text: &Option<String>| text.as_ref().map(line).unwrap_or_default();
    let fixed = [
        ("Id", line(&image.id)),
        ("Names", line(image.names.join(" "))),
        ("Digest", given(&image.digest)),
        ("Architecture", line(&image.architecture)),
        ("Added", show::time_and_age(image.added)),
        ("Size", image.size.to_string()),
        ("Entrypoint", show::command(&config.entrypoint)),
        ("Command", show::command(&config.cmd)),
        ("User", given(&config.user)),
        ("Workdir", given(&config.workdir)),
        ("Stop signal", given(&config.stop_signal)),
    ];
    let env = config.env.iter().map(|setting| ("Env", line(setting)));
    let labels = config.labels.iter().map(|(key, value)| ("Label", line(format!("{key}={value}"))));
    let layers = image.layers.iter().map(|layer| ("Layer", line(layer)));
    show::fields(fixed.into_iter().chain(env).chain(labels).chain(layers))
}
