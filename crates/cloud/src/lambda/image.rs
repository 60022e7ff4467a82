//! The image that MicroVMs start from: marcot itself on Debian, named by its content.

use std::io::Write;
use std::path::PathBuf;
use std::time::{Duration, Instant};

use aws_sdk_lambdamicrovms::operation::get_microvm_image::GetMicrovmImageOutput;
use aws_sdk_lambdamicrovms::types::{
    Architecture, Capability, CodeArtifact, CpuConfiguration, HookState, Hooks, MicrovmHooks,
    MicrovmImageHooks, MicrovmImageState as State, Resources,
};
use marcot_api::{CloudImage, Code, Error, Event, Reporter, Result};
use marcot_cost::{Baseline, Machine};
use zip::write::SimpleFileOptions;

use super::account::{Account, found, timestamp};
use super::settings::variable;
use super::{API_PORT, HOOK_PORT};

const BASE: &str = "public.ecr.aws/docker/library/debian:13-slim";
/// The base has glibc 2.41.
const GLIBC_MINOR: u32 = 41;
/// AWS allows each of the build's two hooks an hour. Ours need seconds.
const BUILD_HOOK_SECONDS: i32 = 600;
const LONGEST_BUILD: Duration = Duration::from_secs(3600);
/// Each as Rust calls it, as ELF numbers it, and as AWS calls it.
const ARCHITECTURES: [(&str, u16, &str); 2] = [("aarch64", 183, "ARM_64"), ("x86_64", 62, "X86_64")];

/// All that an image is made from.
struct Recipe {
    name: String,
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
    fn new(family: &str, region: &str, machine: &Machine) -> Result<Recipe> {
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

    fn zip(&self) -> zip::result::ZipResult<Vec<u8>> {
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

/// The last part of an image's ARN.
pub(super) fn name_of(arn: &str) -> &str {
    arn.rsplit([':', '/']).next().unwrap_or(arn)
}

/// What an image's name says.
pub(super) fn machine_of(name: &str) -> Option<Machine> {
    let [_, _, architecture, mebibytes, _] = name.split('-').collect::<Vec<_>>()[..] else { return None };
    Some(Machine { size: Baseline(mebibytes.parse().ok()?), architecture: architecture.into() })
}

pub(super) fn zip_key(name: &str) -> String {
    format!("images/{name}.zip")
}

fn hooks() -> Hooks {
    let on = || HookState::Enabled;
    let build = MicrovmImageHooks::builder().ready(on()).ready_timeout_in_seconds(BUILD_HOOK_SECONDS);
    let build = build.validate(on()).validate_timeout_in_seconds(BUILD_HOOK_SECONDS);
    let life = MicrovmHooks::builder()
        .run(on())
        .run_timeout_in_seconds(60)
        .resume(on())
        .resume_timeout_in_seconds(60);
    let life =
        life.suspend(on()).suspend_timeout_in_seconds(60).terminate(on()).terminate_timeout_in_seconds(60);
    Hooks::builder().port(HOOK_PORT).microvm_image_hooks(build.build()).microvm_hooks(life.build()).build()
}

impl Account {
    async fn look_at_image(&self, arn: &str) -> Result<Option<GetMicrovmImageOutput>> {
        let image = self.api.get_microvm_image().image_identifier(arn).send().await;
        Ok(found(image.map_err(self.failed("look for the image")))?.filter(|it| it.state != State::Deleted))
    }

    pub async fn has_image(&self, arn: &str) -> Result<bool> {
        Ok(self
            .look_at_image(arn)
            .await?
            .is_some_and(|it| matches!(it.state, State::Created | State::Updated)))
    }

    pub async fn images(&self) -> Result<Vec<CloudImage>> {
        let family = self.settings.family();
        let pages = self.api.list_microvm_images().name_filter(&family).max_results(50).into_paginator();
        let mut all = pages.items().send().try_collect().await.map_err(self.failed("list the images"))?;
        all.retain(|it| it.name.starts_with(&family) && it.state != State::Deleted);
        // An item can be on two pages.
        all.sort_by(|a, b| a.name.cmp(&b.name));
        all.dedup_by(|a, b| a.name == b.name);
        let shown = all.into_iter().map(|it| CloudImage {
            created: timestamp(&it.created_at),
            state: it.state.to_string(),
            name: it.name,
            arn: it.image_arn,
        });
        Ok(shown.collect())
    }

    /// Builds it, waits for another client's build, or finds it there.
    pub async fn image(&self, machine: &Machine, report: &Reporter) -> Result<CloudImage> {
        let _turn = self.building.lock().await;
        let (family, region, wanted) = (self.settings.family(), self.region.clone(), machine.clone());
        let recipe = tokio::task::spawn_blocking(move || Recipe::new(&family, &region, &wanted));
        let recipe = std::sync::Arc::new(recipe.await.map_err(Error::internal)??);
        let name = recipe.name.clone();
        let arn = self.settings.arn(&self.region, true, &format!("microvm-image:{name}"));
        let (start, mut asked, mut has_waited) = (Instant::now(), None::<Instant>, false);
        while start.elapsed() < LONGEST_BUILD {
            match self.look_at_image(&arn).await? {
                Some(image) if matches!(image.state, State::Created | State::Updated) => {
                    let (state, created) = (image.state.to_string(), timestamp(&image.created_at));
                    return Ok(CloudImage { name, arn: image.image_arn, state, created });
                }
                Some(image)
                    if matches!(
                        image.state,
                        State::CreateFailed | State::UpdateFailed | State::DeleteFailed
                    ) =>
                {
                    return Err(self.discard_failed(&image).await);
                }
                // What has just been made may not be seen at once.
                None if asked.is_some_and(|then| then.elapsed() > Duration::from_secs(30)) => {
                    return Err(Error::new(
                        Code::Interrupted,
                        format!("the image {name} was deleted while it was built"),
                    )
                    .hint("try again"));
                }
                None if asked.is_none() => {
                    report(Event::Notice {
                        message: format!("building the image {name}, which takes some minutes"),
                    });
                    let packed = recipe.clone();
                    let zip =
                        tokio::task::spawn_blocking(move || packed.zip()).await.map_err(Error::internal)?;
                    self.bucket.put(&zip_key(&name), zip.map_err(Error::internal)?).await?;
                    self.create_image(&name, machine).await?;
                    asked = Some(Instant::now());
                }
                Some(_) if asked.is_none() && !has_waited => {
                    report(Event::Notice { message: format!("waiting for the image {name}") });
                    has_waited = true;
                }
                _ => {}
            }
            super::pause(start, Duration::from_secs(5)).await;
        }
        Err(Error::new(Code::Timeout, format!("the image {name} is not ready after an hour")).hint(format!(
            "its log is in the group /aws/lambda-microvms/{name}; `marcot cloud clean --all` removes it"
        )))
    }

    async fn create_image(&self, name: &str, machine: &Machine) -> Result<()> {
        let architecture = ARCHITECTURES.iter().find(|it| it.0 == machine.architecture).map_or("", |it| it.2);
        let cpu = CpuConfiguration::builder().architecture(Architecture::from(architecture)).build();
        let resources = Resources::builder().minimum_memory_in_mib(machine.size.0.into()).build();
        // The SDK makes up the client token. AWS remembers one beyond its image, so it must not follow from the name.
        let request = self
            .api
            .create_microvm_image()
            .name(name)
            .description(concat!("marcot ", env!("CARGO_PKG_VERSION")))
            .base_image_arn(self.settings.arn(&self.region, false, "microvm-image:al2023-1"))
            .build_role_arn(&self.settings.build_role)
            .code_artifact(CodeArtifact::Uri(self.settings.url(&zip_key(name))))
            .egress_network_connectors(self.settings.connector(&self.region, "INTERNET_EGRESS"))
            .cpu_configurations(cpu.map_err(Error::internal)?)
            .resources(resources.map_err(Error::internal)?)
            // Without these it could make no namespace and no mount.
            .additional_os_capabilities(Capability::All)
            .hooks(hooks());
        match request.send().await.map_err(self.failed("build the image")) {
            Err(error) if error.code != Code::Conflict => Err(error),
            _ => Ok(()),
        }
    }

    /// Says why it failed, which only the summaries of its builds know, and makes way for another attempt.
    async fn discard_failed(&self, image: &GetMicrovmImageOutput) -> Error {
        let version = image.latest_failed_image_version().unwrap_or("1.0");
        let builds =
            self.api.list_microvm_image_builds().image_identifier(&image.image_arn).image_version(version);
        let mut reasons: Vec<_> = match builds.into_paginator().items().send().try_collect().await {
            Ok(builds) => builds.into_iter().filter_map(|it| it.state_reason).collect(),
            Err(error) => vec![self.failed("learn why")(error).message],
        };
        reasons.sort();
        reasons.dedup();
        reasons.extend(self.delete_image(&image.image_arn).await.err().map(|error| error.message));
        let why = if reasons.is_empty() { "AWS gives no reason".into() } else { reasons.join("; ") };
        Error::new(Code::StepFailed, format!("the image {} is {}: {why}", image.name, image.state)).hint(
            format!(
                "its log is in the group /aws/lambda-microvms/{}; the next use builds it anew",
                image.name
            ),
        )
    }

    pub async fn delete_image(&self, arn: &str) -> Result<()> {
        let deleted = self.api.delete_microvm_image().image_identifier(arn).send().await;
        found(deleted.map_err(self.failed("delete the image")))?;
        self.bucket.delete(zip_key(name_of(arn))).await
    }
}
