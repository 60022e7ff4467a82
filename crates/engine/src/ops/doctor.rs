//! Tries each thing that marcot needs, for real.

use marcot_api::{
    Backend, Check, Checks, Command, Create, Delivery, Error, History, Options, Result, Run, Size, Verdict,
};

use crate::Engine;
use crate::io::{Events, Io};

const LOW_SPACE: u64 = 1 << 30;

fn check(name: &str, outcome: Result<String>) -> Check {
    match outcome {
        Ok(detail) => Check { name: name.into(), verdict: Verdict::Ok, detail, fix: None },
        Err(error) => {
            Check { name: name.into(), verdict: Verdict::Failed, detail: error.message, fix: error.hint }
        }
    }
}

impl Engine {
    pub(super) async fn doctor(&self, events: &Events) -> Result<Checks> {
        let home = self.blocking(|engine| Ok(engine.check_home())).await?;
        let mut checks = vec![home];
        if checks[0].verdict == Verdict::Failed {
            return Ok(Checks { checks });
        }
        let reports = events.clone();
        let image = self.blocking(move |engine| {
            let batch = engine.store()?.begin()?;
            engine.images(&reports)?.ensure(&batch, "builtin:busybox", marcot_api::Pull::Missing)?;
            Ok("made from the system's static busybox".into())
        });
        checks.push(check("builtin:busybox", image.await));
        let has_image = checks[1].verdict == Verdict::Ok;
        for backend in [Backend::Vm, Backend::Namespace] {
            let reports = events.clone();
            let parts = self.blocking(move |engine| {
                let mut parts = marcot_backend::checks(backend, &engine.host()?);
                if backend == Backend::Vm {
                    let kernel = engine.kernels(&reports).current();
                    parts.push(check("guest kernel", kernel.map(|kernel| kernel.release)));
                }
                Ok(parts)
            });
            let parts = parts.await?;
            let is_ready = has_image && parts.iter().all(|part| part.verdict != Verdict::Failed);
            checks.extend(parts);
            let outcome = match is_ready {
                true => self.try_guest(backend, events).await,
                false => Err(Error::invalid("not tried").hint("mend what failed above")),
            };
            checks.push(check(&format!("{backend} sandbox"), outcome));
        }
        Ok(Checks { checks })
    }

    fn check_home(&self) -> Check {
        let free = (|| {
            self.home.config()?;
            self.store()?.write(|catalog| catalog.unpin_all("doctor"))?;
            self.free_space()
        })();
        let is_low = free.as_ref().is_ok_and(|free| *free < LOW_SPACE);
        let found =
            check("home", free.map(|free| format!("{}, with {} free", self.home.root.display(), Size(free))));
        let fix = Some("free some space, or set MARCOT_HOME to a larger disk".into());
        if is_low { Check { verdict: Verdict::Warning, fix, ..found } } else { found }
    }

    async fn try_guest(&self, backend: Backend, events: &Events) -> Result<String> {
        let options = Options { backend: Some(backend), history: Some(History::Files), ..Options::default() };
        let create = Create { image: Some("builtin:busybox".into()), options, ..Create::default() };
        let command = Command {
            argv: ["sh", "-c", "echo ok >/doctor && uname -r"].map(Into::into).into(),
            ..Command::default()
        };
        let output = Delivery { collect: true, max_output: None };
        let result = self.run(Run { create, command, output, ..Run::default() }, Io::step(events)).await?;
        match (result.capture_error, result.exit_code) {
            (Some(error), _) => Err(error),
            (None, Some(0)) => Ok(format!("ran and captured a command, on Linux {}", result.stdout.trim())),
            _ => Err(Error::internal(format_args!("its command failed: {}", result.stderr.trim()))),
        }
    }
}
