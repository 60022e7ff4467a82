//! Has AWS build, list and delete the images that MicroVMs start from.

use std::time::{Duration, Instant};

use aws_sdk_lambdamicrovms::operation::get_microvm_image::GetMicrovmImageOutput;
use aws_sdk_lambdamicrovms::types::{
    Architecture, Capability, CodeArtifact, CpuConfiguration, HookState, Hooks, MicrovmHooks,
    MicrovmImageHooks, MicrovmImageState as State, Resources,
};
use marcot_api::{CloudImage, Code, Error, Event, Reporter, Result};
use marcot_cost::Machine;

use super::HOOK_PORT;
use super::account::{Account, found, timestamp};
use super::recipe::{ARCHITECTURES, Recipe};

/// AWS allows each of the build's two hooks an hour. Ours need seconds.
const BUILD_HOOK_SECONDS: i32 = 600;
const LONGEST_BUILD: Duration = Duration::from_secs(3600);

/// The last part of an image's ARN.
pub(super) fn name_of(arn: &str) -> &str {
    arn.rsplit([':', '/']).next().unwrap_or(arn)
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
