//! Coding agents, each described by a profile.

use std::collections::BTreeMap;
use std::path::Path;

use marcot::Client;
use marcot::link::{Link, in_background};
use marcot_api::{
    Backend, Code, Command, CommandLine, Contact, Egress, EgressKind, EgressVerdict, Error, Event, Inspect,
    Options, Result, Resume, SandboxInfo, SecretSource, Start, State, Text, Timestamp, shell_words,
};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::apply::{AppliedChange, Apply};
use crate::project::{Project, overlay};
use crate::repo::REPO_LABEL;
use crate::setup::{Setup, Step};
use crate::{env_file, yaml};

const PROFILES: [(&str, &str); 2] =
    [("claude", include_str!("../profiles/claude.yaml")), ("codex", include_str!("../profiles/codex.yaml"))];
/// Names the program whose sandbox it is.
const LABEL: &str = "marcot.agent";

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Profile {
    image: String,
    /// The package in npm, and the program that it has.
    package: String,
    program: String,
    /// The variables that can hold its key or token. The first that the caller has is used.
    credentials: Vec<String>,
    /// Where that is sent.
    hosts: Vec<String>,
    bedrock: Option<Bedrock>,
    #[serde(default)]
    options: Options,
    /// Lines of shell that run before the program.
    #[serde(default)]
    before: String,
    start: Arguments,
    resume: Arguments,
}

/// How it uses Amazon Bedrock. `{region}` stands for the region.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Bedrock {
    /// The variable that holds the token.
    credential: String,
    hosts: Vec<String>,
    #[serde(default)]
    env: BTreeMap<String, String>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Arguments {
    /// The prompt comes after these.
    prompt: Vec<String>,
    interactive: Vec<String>,
}

/// Readies a sandbox for a coding agent.
#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Agent {
    /// `claude`, `codex`, or the path of a profile.
    pub profile: String,
    /// By default it has the profile's image, and the checkout of the working directory.
    #[serde(default)]
    pub project: Project,
    /// Goes on with the last conversation in this sandbox, and makes none.
    pub resume: Option<String>,
    /// Without one the agent is interactive, and needs a terminal.
    pub prompt: Option<String>,
    /// `REGION[#PROFILE]`: it uses Amazon Bedrock there, with a token made from the host's AWS credentials.
    pub bedrock: Option<String>,
}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[non_exhaustive]
pub struct Ready {
    pub sandbox: SandboxInfo,
    /// What runs the agent there.
    pub command: Command,
}

/// What an agent has done.
#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[non_exhaustive]
pub struct Outcome {
    /// What has not been applied yet. The paths start at the top of the repository.
    pub changes: Vec<AppliedChange>,
    /// Connections, and lookups that were denied.
    pub reached: Vec<Contact>,
}

fn https(host: &str) -> String {
    if host.contains(':') { host.into() } else { format!("{host}:443") }
}

impl Profile {
    fn find(name: &str) -> Result<Profile> {
        match PROFILES.iter().find(|(known, _)| *known == name) {
            Some((_, text)) => yaml::parse(name.as_ref(), text, &[]),
            None if name.contains(['/', '.']) => {
                yaml::parse(name.as_ref(), &env_file::read_text(name.as_ref())?, &[])
            }
            None => Err(Error::new(Code::NotFound, format!("there is no profile `{name}`")).hint(format!(
                "{}; a profile of your own is named by its path",
                yaml::suggestion(name, &PROFILES.map(|(name, _)| name)).trim_end_matches('?')
            ))),
        }
    }

    /// The options that make it use Bedrock, in `REGION[#PROFILE]`.
    fn through_bedrock(&self, place: &str) -> Result<Options> {
        let Some(Bedrock { credential, hosts, env }) = &self.bedrock else {
            return Err(Error::invalid(format!(
                "the profile of {} does not say how it uses Bedrock",
                self.program
            ))
            .hint("add a section `bedrock`, as docs/agents.md shows"));
        };
        let Ok(source @ SecretSource::Bedrock { region, .. }) = &format!("bedrock:{place}").parse() else {
            return Err(
                Error::invalid("--bedrock is REGION[#PROFILE]").hint("for example: --bedrock us-east-1")
            );
        };
        let fill = |text: &String| text.replace("{region}", region);
        let hosts: Vec<_> = hosts.iter().map(fill).collect();
        Ok(Options {
            secrets: vec![format!("{credential}={source}@{}", hosts.join(","))],
            allow: hosts.iter().map(|host| https(host)).collect(),
            env: env.iter().map(|(name, value)| (name.clone(), fill(value))).collect(),
            ..Options::default()
        })
    }

    /// The options that give the guest a placeholder for the caller's key, and a way to where that is good.
    fn access(&self, given: &Options, bedrock: Option<&str>, is_remote: bool) -> Result<Options> {
        let mut access = Options::default();
        if let Some(name) = self.credentials.iter().find(|name| given.env.contains_key(*name)) {
            return Err(Error::invalid(format!(
                "{name} is in the guest's environment, where the agent could leak it"
            ))
            .hint(format!(
                "export it here, or name its source: --secret {name}=file:PATH@{}",
                self.hosts.join(",")
            )));
        }
        if let Some(place) = bedrock {
            return self.through_bedrock(place);
        }
        if let Some(secret) = given.all_secrets()?.iter().find(|it| self.credentials.contains(&it.name)) {
            access.allow = secret.hosts.iter().map(ToString::to_string).collect();
            return Ok(access);
        }
        let (name, value) = self.key().ok_or_else(|| {
            Error::new(
                Code::Unauthorized,
                format!("{} needs {}", self.program, self.credentials.join(" or ")),
            )
            .hint("export it, or name its source with --secret; the guest gets only a placeholder")
        })?;
        let source = if is_remote { "given".into() } else { format!("env:{name}") };
        access.secret_values.extend(is_remote.then(|| (name.clone(), value.into())));
        access.secrets.push(format!("{name}={source}@{}", self.hosts.join(",")));
        access.allow = self.hosts.iter().map(|host| https(host)).collect();
        Ok(access)
    }

    fn key(&self) -> Option<(&String, String)> {
        self.credentials
            .iter()
            .find_map(|name| Some((name, std::env::var(name).ok().filter(|it| !it.is_empty())?)))
    }

    /// The installation reaches npm and has no secret, and so can be shared by all projects.
    fn install(&self, setup: &mut Setup, options: &Options) -> Result<()> {
        let mut options = Options { user: Some("0".into()), workdir: None, ..options.clone() };
        (options.secrets, options.secret_files, options.secret_values) = Default::default();
        options.env.retain(|name, _| {
            name.to_lowercase().starts_with("npm_config_") || name == "NODE_EXTRA_CA_CERTS"
        });
        options.allow.push("@npm".into());
        let (program, package) = (shell_words(&[&self.program]), shell_words(&[&self.package]));
        let line = format!(
            "command -v {program} || npm install --global --no-audit --no-fund --no-update-notifier \
             --cache /tmp/npm {package}; rm -rf /tmp/npm"
        );
        setup.take(&Step::Plain(CommandLine::Shell(line)), &options, Vec::new())
    }

    fn command(&self, resumes: bool, prompt: Option<String>) -> Command {
        let arguments = if resumes { &self.resume } else { &self.start };
        let words = if prompt.is_some() { &arguments.prompt } else { &arguments.interactive };
        let script = format!("{}\nexec \"$0\" \"$@\"", self.before.trim());
        let shell = ["/bin/sh".into(), "-ec".into(), script].into_iter().filter(|_| !self.before.is_empty());
        let argv = shell.chain([self.program.clone()]).chain(words.clone()).chain(prompt);
        Command { argv: argv.map(Text::from).collect(), ..Command::default() }
    }
}

impl Agent {
    fn create(
        profile: &Profile,
        project: Project,
        bedrock: Option<&str>,
        link: &Link,
    ) -> Result<SandboxInfo> {
        let mut project = project.with_file()?;
        let create = &mut project.create;
        let mut base = overlay(
            profile.options.clone(),
            profile.access(&create.options, bedrock, link.client.is_remote())?,
        )?;
        base.labels.insert(LABEL.into(), profile.program.clone());
        if let Some(reference) = create.from.as_ref().filter(|_| project.repo.is_none()) {
            // It goes on with that sandbox's repository.
            let sandbox = reference.split(['@', '~']).next().unwrap_or_default().into();
            if let Ok(parent) = link.ask(Inspect { sandbox }) {
                base.labels.extend(parent.labels.into_iter().filter(|(key, _)| key == REPO_LABEL));
                (base.workdir, base.backend) = (parent.options.workdir, Some(parent.backend));
            }
        }
        // It is the size that a VM needs. Here it would be a limit, which not every host can enforce.
        if create.options.backend.or(base.backend) == Some(Backend::Namespace) {
            base.memory = None;
        }
        create.options = overlay(base, std::mem::take(&mut create.options))?;
        if create.from.is_none() {
            create.image.get_or_insert(profile.image.clone());
            project.repo.get_or_insert(".".into());
        }
        if create.name.is_none() {
            let program = Path::new(&profile.program).file_name().unwrap_or_default().display();
            create.name = Some(format!("{program}-{:06x}", Timestamp::now().as_microsecond() & 0xff_ffff));
        }
        let options = create.options.clone();
        project.create(link, |setup| profile.install(setup, &options))
    }

    fn resume(profile: &Profile, sandbox: String, link: &Link) -> Result<SandboxInfo> {
        let info = link.ask(Inspect { sandbox: sandbox.clone() })?;
        if info.labels.get(LABEL) != Some(&profile.program) {
            return Err(Error::invalid(format!("{sandbox} was not made for {}", profile.program))
                .hint(format!("--from {sandbox} starts it on a copy")));
        }
        let given = profile.key().filter(|(name, _)| {
            info.options.secrets.iter().any(|it| it.starts_with(&format!("{name}=given@")))
        });
        let secret_values = given.map(|(name, value)| (name.clone(), value.into())).into_iter().collect();
        match info.state {
            State::Running => Ok(info),
            State::Paused => link.ask(Resume { sandbox }),
            _ => link.ask(Start { sandbox, secret_values }),
        }
    }
}

/// Installs the agent unless that is cached, and makes or starts its sandbox. The caller runs the command.
pub async fn agent(client: &Client, request: Agent, report: impl FnMut(Event) + Send) -> Result<Ready> {
    in_background(client, report, move |link| {
        let profile = Profile::find(&request.profile)?;
        let command = profile.command(request.resume.is_some(), request.prompt);
        let as_json = |project: &Project| serde_json::to_value(project).ok();
        let sandbox = match request.resume {
            Some(name)
                if request.bedrock.is_some() || as_json(&request.project) != as_json(&Project::default()) =>
            {
                let error =
                    Error::invalid("--resume goes on in a sandbox as it is, and takes no options for it");
                return Err(
                    error.hint(format!("change them first, as in `marcot update {name} --allow HOST`"))
                );
            }
            Some(name) => Agent::resume(&profile, name, link)?,
            None => Agent::create(&profile, request.project, request.bedrock.as_deref(), link)?,
        };
        Ok(Ready { sandbox, command })
    })
    .await
}

/// What a sandbox has changed in its repository, and what it has reached since a time.
pub async fn outcome(
    client: &Client,
    sandbox: String,
    since: Timestamp,
    report: impl FnMut(Event) + Send,
) -> Result<Outcome> {
    in_background(client, report, move |link| {
        let mut reached = BTreeMap::new();
        link.follow(Egress { sandbox: sandbox.clone(), ..Egress::default() }, |event| {
            let Event::Egress(entry) = event else { return };
            let is_news = match entry.kind {
                EgressKind::Dns => entry.verdict != EgressVerdict::Allowed,
                kind => kind != EgressKind::Http,
            };
            if is_news && entry.time >= since {
                let host =
                    entry.name.or(entry.address.map(|address| address.to_string())).unwrap_or_default();
                let (kind, verdict, port) = (entry.kind, entry.verdict, entry.port);
                let new = Contact {
                    kind,
                    verdict,
                    host: host.clone(),
                    port,
                    detail: None,
                    count: 0,
                    sent: 0,
                    received: 0,
                };
                let contact = reached.entry((verdict, host, port, kind)).or_insert(new);
                contact.count += 1;
                contact.sent += entry.sent;
                contact.received += entry.received;
            }
        })?;
        let has_repo = link.ask(Inspect { sandbox: sandbox.clone() })?.labels.contains_key(REPO_LABEL);
        let changes = has_repo.then(|| Apply { sandbox, ..Apply::default() }.pending(link)).transpose()?;
        Ok(Outcome { changes: changes.unwrap_or_default(), reached: reached.into_values().collect() })
    })
    .await
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_profile_reads_and_keeps_a_prompt_from_being_an_option() {
        for (name, _) in PROFILES {
            let profile = Profile::find(name).unwrap();
            for resumes in [false, true] {
                let argv = profile.command(resumes, Some("--help".into())).argv;
                assert_eq!(argv[argv.len() - 2..], ["--".into(), "--help".into()]);
            }
        }
    }
}
