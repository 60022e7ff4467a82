//! Starts a program, without copying the agent's address space.

use std::convert::Infallible;
use std::ffi::{CStr, CString, c_char, c_int, c_void};
use std::os::fd::{BorrowedFd, OwnedFd};
use std::sync::atomic::AtomicI32;
use std::{io, ptr};

use marcot_protocol::job::Spawn;
use marcot_protocol::{Cause, Failure, Outcome};
use rustix::fs::{Access, Mode, OFlags};
use rustix::io::Errno;
use rustix::process::{Resource, Rlimit};

use crate::failure::{Context, checked};
use crate::guest::guest;
use crate::paths::{self, shown};
use crate::users::Account;

pub const DEFAULT_PATH: &[u8] = b"/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin";
const SHELL: &CStr = c"/bin/sh";
/// Ample for servers, and small enough for programs that close every possible descriptor.
const OPEN_FILES: u64 = 65536;
const CHILD_STACK: usize = 64 << 10;
/// How much of a script the kernel reads for its `#!` line.
const SCRIPT_HEADER: u64 = 256;

const RESOURCES: [(&str, Resource); 16] = [
    ("as", Resource::As),
    ("core", Resource::Core),
    ("cpu", Resource::Cpu),
    ("data", Resource::Data),
    ("fsize", Resource::Fsize),
    ("locks", Resource::Locks),
    ("memlock", Resource::Memlock),
    ("msgqueue", Resource::Msgqueue),
    ("nice", Resource::Nice),
    ("nofile", Resource::Nofile),
    ("nproc", Resource::Nproc),
    ("rss", Resource::Rss),
    ("rtprio", Resource::Rtprio),
    ("rttime", Resource::Rttime),
    ("sigpending", Resource::Sigpending),
    ("stack", Resource::Stack),
];

/// Where a process is to run.
pub struct Surroundings<'a> {
    pub account: &'a Account,
    pub stdio: [BorrowedFd<'a>; 3],
    /// `cgroup.procs` of the job's cgroup.
    pub cgroup: Option<OwnedFd>,
    pub process_limit: Option<u32>,
}

#[derive(Clone, Copy)]
enum Step {
    Prepare,
    Limit(&'static str),
    User,
    Directory,
    Execute,
    /// This candidate exists, but what is to run it does not.
    Interpreter(usize),
}

/// All that the child needs. It shares the agent's memory while other threads run, so it must not allocate.
struct Plan<'a> {
    place: Surroundings<'a>,
    terminal: bool,
    limits: Vec<(&'static str, Resource, Rlimit)>,
    dir: CString,
    candidates: Vec<CString>,
    /// The shell comes first, for a script without a `#!` line; the program's own arguments follow.
    argv: Vec<*const c_char>,
    env: Vec<*const c_char>,
    failed: Option<(Step, Errno)>,
}

/// Blocks until the program runs. The kernel stores its id in `pid` before it can exit.
pub fn start(spawn: &Spawn, place: Surroundings, pid: &AtomicI32) -> Outcome<()> {
    let program = spawn.argv.first().ok_or_else(|| Failure::new(Cause::Invalid, "the command is empty"))?;
    let variable = |name| spawn.env.iter().rfind(|(key, _)| key == name).map(|(_, value)| &value[..]);
    let argv = strings(spawn.argv.iter().map(|arg| arg.to_vec()), "an argument")?;
    let home = variable("HOME").is_none().then(|| [b"HOME=", &place.account.home[..]].concat());
    let env = spawn.env.iter().map(|(key, value)| [key.as_bytes(), b"=", value].concat());
    let env = strings(env.chain(home), "an environment variable")?;
    let dir = if spawn.dir.is_empty() { b"/" } else { &spawn.dir[..] };

    let mut plan = Plan {
        place,
        terminal: spawn.terminal.is_some(),
        limits: limits(spawn)?,
        dir: string(dir.to_vec(), "the working directory")?,
        candidates: strings(candidates(program, variable("PATH").unwrap_or(DEFAULT_PATH)), "PATH")?,
        argv: [SHELL.as_ptr()].into_iter().chain(pointers(&argv)).collect(),
        env: pointers(&env).collect(),
        failed: None,
    };
    let mut stack = Vec::<u128>::with_capacity(CHILD_STACK / size_of::<u128>());
    let top = stack.spare_capacity_mut().as_mut_ptr_range().end;
    let flags = libc::CLONE_VM | libc::CLONE_VFORK | libc::CLONE_PARENT_SETTID | libc::SIGCHLD;
    // SAFETY: this thread sleeps until the child has executed or exited, so the child alone uses the plan, the
    // stack and this thread's `errno`. The agent has no signal handlers that could run in it.
    checked(unsafe { libc::clone(child, top.cast(), flags, (&raw mut plan).cast(), pid.as_ptr()) })
        .context(format_args!("starting a process for {}", shown(program)))?;
    plan.failed.map_or(Ok(()), |(step, errno)| Err(plan.explain(program, step, errno)))
}

fn string(bytes: Vec<u8>, what: &str) -> Outcome<CString> {
    CString::new(bytes).map_err(|_| Failure::new(Cause::Invalid, format!("{what} holds a NUL byte")))
}

fn strings(all: impl IntoIterator<Item = Vec<u8>>, what: &str) -> Outcome<Vec<CString>> {
    all.into_iter().map(|bytes| string(bytes, what)).collect()
}

fn pointers(strings: &[CString]) -> impl Iterator<Item = *const c_char> {
    strings.iter().map(|string| string.as_ptr()).chain([ptr::null()])
}

fn candidates(program: &[u8], path: &[u8]) -> Vec<Vec<u8>> {
    if program.is_empty() || program.contains(&b'/') {
        return vec![program.to_vec()];
    }
    path.split(|&byte| byte == b':').map(|dir| paths::join(dir, program)).collect()
}

fn limits(spawn: &Spawn) -> Outcome<Vec<(&'static str, Resource, Rlimit)>> {
    let maximum = rustix::process::getrlimit(Resource::Nofile).maximum;
    let current = Some(maximum.map_or(OPEN_FILES, |maximum| maximum.min(OPEN_FILES)));
    let mut limits = vec![("nofile", Resource::Nofile, Rlimit { current, maximum })];
    for limit in &spawn.rlimits {
        let &(name, resource) = RESOURCES.iter().find(|(name, _)| *name == limit.name).ok_or_else(|| {
            Failure::new(Cause::Invalid, format!("there is no resource limit named {:?}", limit.name))
        })?;
        limits.push((name, resource, Rlimit { current: limit.soft, maximum: limit.hard }));
    }
    Ok(limits)
}

extern "C" fn child(plan: *mut c_void) -> c_int {
    // SAFETY: `start` passes its plan, and leaves it alone meanwhile.
    let plan = unsafe { &mut *plan.cast::<Plan>() };
    let Err(failed) = plan.carry_out();
    plan.failed = Some(failed);
    127
}

fn last_errno() -> Errno {
    Errno::from_io_error(&io::Error::last_os_error()).unwrap_or(Errno::IO)
}

impl Plan<'_> {
    fn carry_out(&mut self) -> Result<Infallible, (Step, Errno)> {
        self.prepare().map_err(|errno| (Step::Prepare, errno))?;
        for &(name, resource, limit) in &self.limits {
            rustix::process::setrlimit(resource, limit).map_err(|errno| (Step::Limit(name), errno))?;
        }
        self.place.account.assume().map_err(|errno| (Step::User, errno))?;
        // After the change of user, at which a user who is over this limit would lose the right to execute.
        if let Some(limit) = self.place.process_limit.map(u64::from) {
            let old = rustix::process::getrlimit(Resource::Nproc);
            let lowered = |old: Option<u64>| Some(old.map_or(limit, |old| old.min(limit)));
            let new = Rlimit { current: lowered(old.current), maximum: lowered(old.maximum) };
            rustix::process::setrlimit(Resource::Nproc, new)
                .map_err(|errno| (Step::Limit("nproc"), errno))?;
        }
        rustix::process::chdir(&*self.dir).map_err(|errno| (Step::Directory, errno))?;
        Err(self.execute())
    }

    fn prepare(&self) -> Result<(), Errno> {
        if let Some(cgroup) = &self.place.cgroup {
            rustix::io::write(cgroup, b"0")?;
        } else {
            // When memory runs out, workloads are to die before the agent does.
            let file =
                rustix::fs::openat(&guest().proc, c"self/oom_score_adj", OFlags::WRONLY, Mode::empty())?;
            rustix::io::write(file, b"1000")?;
        }
        rustix::process::setsid()?;
        let [stdin, stdout, stderr] = self.place.stdio;
        rustix::stdio::dup2_stdin(stdin)?;
        rustix::stdio::dup2_stdout(stdout)?;
        rustix::stdio::dup2_stderr(stderr)?;
        if self.terminal {
            rustix::process::ioctl_tiocsctty(stdin)?;
        }
        // SAFETY: the child has its own table of descriptors, and uses none of these again. Zeros are an empty set.
        unsafe {
            // Closing on exec is too late: the directory or the program could be a link to /proc/self/fd.
            if libc::syscall(libc::SYS_close_range, 3_u32, u32::MAX, 0_u32) != 0 {
                return Err(last_errno());
            }
            libc::sigprocmask(libc::SIG_SETMASK, &std::mem::zeroed(), ptr::null_mut());
        }
        Ok(())
    }

    /// As `execvp`, but for telling a missing interpreter from a missing program.
    fn execute(&mut self) -> (Step, Errno) {
        let mut best = (Step::Execute, Errno::NOENT);
        for (index, path) in self.candidates.iter().enumerate() {
            // SAFETY: both lists end with a null pointer, and their strings outlive the plan.
            let execute = |path: &CStr, argv: &[*const c_char]| unsafe {
                libc::execve(path.as_ptr(), argv.as_ptr(), self.env.as_ptr());
                last_errno()
            };
            // Looking is far cheaper than an exec that fails, which first builds an address space.
            let errno = match rustix::fs::access(&**path, Access::EXISTS) {
                Ok(()) => execute(path, &self.argv[1..]),
                Err(errno) if self.candidates.len() == 1 => return (Step::Execute, errno),
                Err(_) => continue,
            };
            match errno {
                Errno::NOENT => best = (Step::Interpreter(index), errno),
                Errno::ACCESS => best = (Step::Execute, errno),
                Errno::NOEXEC if !is_elf(path) => {
                    self.argv[1] = path.as_ptr();
                    execute(SHELL, &self.argv);
                    return (Step::Execute, errno);
                }
                _ => return (Step::Execute, errno),
            }
        }
        best
    }

    fn explain(&self, program: &[u8], step: Step, errno: Errno) -> Failure {
        let program = shown(program);
        let (cause, message) = match (step, errno) {
            (Step::User, _) => return self.place.account.refusal(errno),
            (Step::Prepare, _) => (Cause::System, format!("preparing a process for {program}: {errno}")),
            (Step::Limit(name), _) => (Cause::Invalid, format!("cannot set the limit {name}: {errno}")),
            (Step::Directory, _) => (
                if matches!(errno, Errno::NOENT | Errno::NOTDIR) {
                    Cause::NoSuchDirectory
                } else {
                    Cause::System
                },
                format!("working directory {}: {errno}", shown(self.dir.to_bytes())),
            ),
            (Step::Interpreter(index), _) => {
                let path = self.candidates[index].to_bytes();
                let path = if path.starts_with(b"/") {
                    path.to_vec()
                } else {
                    paths::join(self.dir.to_bytes(), path)
                };
                let message = match interpreter(&paths::read_start(&path, SCRIPT_HEADER).unwrap_or_default())
                {
                    Some(name) => format!("{program}: its interpreter {:?} was not found", shown(name)),
                    None => format!("{program}: its interpreter (the dynamic loader) was not found"),
                };
                (Cause::NoInterpreter, message)
            }
            (Step::Execute, Errno::NOENT | Errno::NOTDIR) => {
                (Cause::NoSuchProgram, format!("{program}: command not found"))
            }
            (Step::Execute, Errno::TOOBIG) => (
                Cause::Invalid,
                format!(
                    "{program}: {errno}; Linux takes 128 KiB in one argument or variable, and 2 MiB in all"
                ),
            ),
            (Step::Execute, Errno::NOMEM | Errno::AGAIN) => (Cause::System, format!("{program}: {errno}")),
            (Step::Execute, _) => (Cause::NotExecutable, format!("{program}: cannot execute: {errno}")),
        };
        Failure { cause, errno: Some(errno.raw_os_error()), message }
    }
}

/// A program for another architecture is no shell script.
fn is_elf(path: &CStr) -> bool {
    let mut magic = [0; 4];
    let file = rustix::fs::open(path, OFlags::RDONLY | OFlags::NONBLOCK | OFlags::CLOEXEC, Mode::empty());
    file.and_then(|file| rustix::io::read(file, &mut magic)).is_ok() && magic == *b"\x7fELF"
}

fn interpreter(script: &[u8]) -> Option<&[u8]> {
    script.strip_prefix(b"#!")?.split(|byte| b" \t\n".contains(byte)).find(|word| !word.is_empty())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_bare_name_is_looked_up_and_an_empty_entry_is_the_working_directory() {
        assert_eq!(candidates(b"ls", b"/bin::/opt/"), [&b"/bin/ls"[..], b"ls", b"/opt/ls"]);
        assert_eq!(candidates(b"./ls", b"/bin"), [b"./ls"]);
    }

    #[test]
    fn an_interpreter_is_named_as_the_kernel_reads_it() {
        assert_eq!(interpreter(b"#! /bin/ksh -e\necho"), Some(&b"/bin/ksh"[..]));
        assert_eq!(interpreter(b"#!/bin/sh\r\n"), Some(&b"/bin/sh\r"[..]));
        assert_eq!(interpreter(b"\x7fELF"), None);
    }
}
