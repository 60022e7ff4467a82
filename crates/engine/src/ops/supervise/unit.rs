//! The systemd unit that supervises a sandbox from the host's start on.

use std::ffi::OsStr;
use std::io::{ErrorKind, Write};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use marcot_api::{Code, Error, RestartPolicy, Result, SecretSource, Supervise, Unit};

use crate::Engine;
use crate::io::Events;

/// One word, as systemd reads it.
fn quoted(word: impl AsRef<OsStr>) -> String {
    let escaped = word.as_ref().as_bytes().iter().map(|&byte| match byte {
        b'%' => "%%".into(),
        b'"' | b'\\' => format!("\\{}", char::from(byte)),
        b' '..=b'~' => char::from(byte).into(),
        _ => format!("\\x{byte:02x}"),
    });
    format!("\"{}\"", escaped.collect::<String>())
}

/// The arguments of the `marcot` that does what `request` asks.
fn arguments(request: &Supervise) -> String {
    fn text(value: Option<impl ToString>) -> Option<String> {
        value.map(|it| it.to_string())
    }
    let policy = match request.restart {
        RestartPolicy::OnFailure => "on-failure",
        RestartPolicy::Always => "always",
        RestartPolicy::Never => "never",
    };
    let options = [
        ("restart", text(Some(policy))),
        ("max-restarts", text(request.max_restarts)),
        ("backoff", text(request.backoff)),
        ("max-backoff", text(request.max_backoff)),
        ("health-cmd", request.health_command.clone()),
        ("health-port", text(request.health_port)),
        ("health-interval", text(request.health_interval)),
        ("health-timeout", text(request.health_timeout)),
        ("health-retries", text(request.health_retries)),
        ("health-start-period", text(request.health_start_period)),
    ];
    let mut words = vec!["supervise".into(), request.sandbox.clone()];
    words
        .extend(options.into_iter().filter_map(|(name, value)| Some(quoted(format!("--{name}={}", value?)))));
    words.extend((!request.command.is_empty()).then(|| "--".into()));
    words.extend(request.command.iter().map(|word| quoted(OsStr::from_bytes(&word.0))));
    words.join(" ").replace('$', "$$")
}

fn user_units() -> Result<PathBuf> {
    let config = std::env::var_os("XDG_CONFIG_HOME").filter(|it| !it.is_empty()).map(PathBuf::from);
    let config = config.or_else(|| Some(std::env::home_dir()?.join(".config")));
    let homeless = || Error::invalid("this user has no home directory").hint("give --unit-dir");
    Ok(config.ok_or_else(homeless)?.join("systemd/user"))
}

fn remove(path: &Path) -> Result<()> {
    match fs_err::remove_file(path) {
        Err(error) if error.kind() != ErrorKind::NotFound => Err(error.into()),
        _ => Ok(()),
    }
}

impl Engine {
    /// Writes and enables the unit, or removes it. Returns its file.
    pub(super) fn change_unit(&self, request: &Supervise, unit: &Unit, events: &Events) -> Result<PathBuf> {
        if self.grants.is_some() {
            return Err(Error::invalid("a unit is installed on the sandbox's own host")
                .hint("run `marcot supervise --install` there"));
        }
        marcot_store::check_name(&request.sandbox)?;
        let is_root = rustix::process::geteuid().is_root();
        let (target, systemctl) = match is_root {
            true => ("multi-user.target", "systemctl"),
            false => ("default.target", "systemctl --user"),
        };
        let dir = match &unit.dir {
            Some(dir) => std::path::absolute(dir)?,
            None if is_root => "/etc/systemd/system".into(),
            None => user_units()?,
        };
        let (name, wants) =
            (format!("marcot-{}.service", request.sandbox), dir.join(format!("{target}.wants")));
        let (file, link) = (dir.join(&name), wants.join(&name));

        let mut home = std::ffi::OsString::from("MARCOT_HOME=");
        home.push(&self.home.root);
        let home = format!("Environment={}\n", quoted(home));
        let old = std::fs::read(&file).map(|bytes| String::from_utf8_lossy(&bytes).into_owned());
        if old.as_ref().is_ok_and(|old| !old.contains(&home)) {
            return Err(Error::new(Code::AlreadyExists, format!("{} is not this home's", file.display()))
                .hint("remove it, or give the sandbox another name"));
        }
        if unit.remove {
            let missing = |_| Error::new(Code::NotFound, format!("there is no unit {}", file.display()));
            old.map_err(|error| missing(error).hint("give the --unit-dir that it was installed with"))?;
            remove(&link).and_then(|()| remove(&file))?;
            events.notice(format!("if it runs, `{systemctl} stop {name}` ends it and stops the sandbox"));
            return Ok(file);
        }

        self.check_unattended(&request.sandbox, &format!("{systemctl} edit {name}"), events)?;
        let text = self.unit_text(request, &unit.program, &home, is_root)? + &format!("WantedBy={target}\n");
        fs_err::create_dir_all(&wants)?;
        let mut draft = tempfile::NamedTempFile::new_in(&dir)?;
        draft.write_all(text.as_bytes())?;
        draft.as_file().set_permissions(PermissionsExt::from_mode(0o644))?;
        draft.as_file().sync_all()?;
        draft.persist(&file).map_err(std::io::Error::from)?;
        remove(&link)?;
        fs_err::os::unix::fs::symlink(Path::new("..").join(&name), link)?;
        events.notice(format!("to start it now: {systemctl} daemon-reload && {systemctl} start {name}"));
        if !is_root {
            events.notice(
                "it starts when you log in; `loginctl enable-linger` makes that when the host starts",
            );
        }
        Ok(file)
    }

    /// Fails unless the sandbox can start with nobody there.
    fn check_unattended(&self, name: &str, edit: &str, events: &Events) -> Result<()> {
        for secret in self.supervisable(name)?.record.options.all_secrets()? {
            let name = &secret.name;
            match secret.source {
                SecretSource::Given => {
                    return Err(Error::invalid(format!(
                        "nobody could give the secret {name} at the host's start"
                    ))
                    .hint("take it from a file, a vault or a helper"));
                }
                SecretSource::Env(variable) => events
                    .notice(format!("the unit needs {variable} for the secret {name}: add it with `{edit}`")),
                _ => {}
            }
        }
        Ok(())
    }

    /// All but the target that wants it.
    fn unit_text(&self, request: &Supervise, program: &Path, home: &str, is_root: bool) -> Result<String> {
        let program = fs_err::canonicalize(program)?;
        if program
            .as_os_str()
            .as_bytes()
            .iter()
            .any(|byte| byte.is_ascii_control() || b"\"'\\".contains(byte))
        {
            return Err(Error::invalid(format!("systemd runs no program with a path like {program:?}"))
                .hint("install marcot where the path has no quote or backslash"));
        }
        let (name, program, arguments) = (&request.sandbox, quoted(program), arguments(request));
        let network = if is_root { "Wants=network-online.target\nAfter=network-online.target\n" } else { "" };
        let path = std::env::var("PATH").map(|it| format!("Environment={}\n", quoted(format!("PATH={it}"))));
        let (path, state) = (path.unwrap_or_default(), quoted(&self.home.root));
        Ok(format!(
            "# Written by `marcot supervise --install`.\n\
             [Unit]\n\
             Description=marcot sandbox {name}\n\
             {network}\
             RequiresMountsFor={state}\n\
             \n\
             [Service]\n\
             Type=exec\n\
             {home}\
             {path}\
             ExecStart={program} {arguments}\n\
             ExecStop=-{program} stop {name}\n\
             TimeoutStopSec=180\n\
             # Failures of the sandbox are for marcot's own policy.\n\
             Restart=on-abnormal\n\
             OOMPolicy=continue\n\
             # A model's server may be in use by other sandboxes.\n\
             KillMode=process\n\
             \n\
             [Install]\n"
        ))
    }
}
