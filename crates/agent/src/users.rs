//! The image's accounts, and acting as one of them.

use marcot_protocol::file::Login;
use marcot_protocol::{Cause, Failure, Outcome};
use rustix::io::Errno;
use rustix::process::{DumpableBehavior, Gid, Uid};
use rustix::thread::{CapabilitySet, CapabilitySets};

use crate::guest::{WORKLOAD_CAPABILITIES, guest};
use crate::paths;

/// The most of `/etc/passwd` or `/etc/group` that is read.
const DATABASE_LIMIT: u64 = 8 << 20;
/// The kernel's `NGROUPS_MAX`.
const GROUP_LIMIT: usize = 65536;

/// What `EINVAL` means for an id in a namespace.
pub const UNMAPPED: &str = "this sandbox has no such user or group id; give the host's user a large enough \
    range in /etc/subuid and /etc/subgid, or use the vm backend";

#[derive(Clone, Debug, PartialEq)]
pub struct Account {
    pub uid: Uid,
    pub gid: Gid,
    pub groups: Vec<Gid>,
    pub home: Vec<u8>,
}

impl Account {
    /// Looks up `name`, `uid`, or either with `:group` or `:gid`, by Docker's rules.
    pub fn find(user: &str) -> Outcome<Account> {
        resolve(user, |path| paths::read_start(path.as_bytes(), DATABASE_LIMIT).unwrap_or_default())
    }

    /// Gives the calling thread, and no other, this account's powers for good. It does not allocate.
    ///
    /// Until `exec`, the thread keeps root as its saved id and a capability that it cannot use. No workload has
    /// both, which alone makes the kernel refuse them this thread's memory and descriptors.
    pub fn assume(&self) -> Result<(), Errno> {
        let confined = guest().confined;
        match rustix::thread::set_thread_groups(&self.groups) {
            // A namespace with a single id may not have groups set.
            Err(Errno::PERM) if confined => {}
            result => result?,
        }
        if !self.uid.is_root() || !self.gid.is_root() {
            rustix::thread::set_thread_res_gid(self.gid, self.gid, None)?;
            rustix::thread::set_thread_res_uid(self.uid, self.uid, None)?;
            // A change of ids resets this to the host's `fs.suid_dumpable`.
            rustix::process::set_dumpable_behavior(DumpableBehavior::NotDumpable)?;
        }
        if confined {
            let effective = if self.uid.is_root() { WORKLOAD_CAPABILITIES } else { CapabilitySet::empty() };
            let permitted = effective | CapabilitySet::SYS_ADMIN;
            let sets = CapabilitySets { effective, permitted, inheritable: CapabilitySet::empty() };
            rustix::thread::set_capabilities(None, sets)?;
        }
        Ok(())
    }

    /// Explains an error of [`Account::assume`].
    pub fn refusal(&self, errno: Errno) -> Failure {
        let who = format!("cannot act as user {}:{}", self.uid.as_raw(), self.gid.as_raw());
        if errno != Errno::INVAL {
            return Failure::io(who, errno);
        }
        Failure::new(Cause::Invalid, format!("{who}: {UNMAPPED}"))
    }
}

pub fn login(user: &str) -> Outcome<Login> {
    let Account { uid, gid, home, .. } = Account::find(user)?;
    let passwd = paths::read_start(b"/etc/passwd", DATABASE_LIMIT).unwrap_or_default();
    let key = user.split(':').next().filter(|key| !key.is_empty()).unwrap_or("0");
    let entry = record(&passwd, key).unwrap_or_default();
    let field = |index: usize| entry.get(index).filter(|it| !it.is_empty()).map(|it| paths::shown(it).into());
    let (uid, gid, home) = (uid.as_raw(), gid.as_raw(), paths::shown(&home).into());
    Ok(Login { uid, gid, name: field(0), home, shell: field(6) })
}

fn number(text: &[u8]) -> Option<u32> {
    // The largest value means "no change" to the kernel.
    str::from_utf8(text).ok()?.parse().ok().filter(|&id| id != u32::MAX)
}

fn records(database: &[u8]) -> impl Iterator<Item = Vec<&[u8]>> {
    database
        .split(|&byte| byte == b'\n')
        .filter(|line| !line.starts_with(b"#"))
        .map(|line| line.trim_ascii().splitn(8, |&byte| byte == b':').collect::<Vec<_>>())
        .filter(|fields| fields.len() >= 3 && number(fields[2]).is_some())
}

/// The record with this id, or else this name.
fn record<'a>(database: &'a [u8], key: &str) -> Option<Vec<&'a [u8]>> {
    match number(key.as_bytes()) {
        Some(id) => records(database).find(|fields| number(fields[2]) == Some(id)),
        None => records(database).find(|fields| fields[0] == key.as_bytes()),
    }
}

fn id(record: Option<&Vec<&[u8]>>, key: &str, kind: &str, database: &str) -> Outcome<u32> {
    number(record.map_or(key.as_bytes(), |fields| fields[2]))
        .or((key == "root").then_some(0))
        .ok_or_else(|| Failure::new(Cause::NoSuchUser, format!("no {kind} {key:?} in {database}")))
}

fn resolve(spec: &str, read: impl Fn(&str) -> Vec<u8>) -> Outcome<Account> {
    let (user, group) = spec.split_once(':').unwrap_or((spec, ""));
    let user = if user.is_empty() { "0" } else { user };
    let passwd = read("/etc/passwd");
    let entry = record(&passwd, user);
    let uid = id(entry.as_ref(), user, "user", "/etc/passwd")?;
    let entry = entry.unwrap_or_default();

    let mut groups = Vec::new();
    if group.is_empty() {
        groups.push(entry.get(3).and_then(|gid| number(gid)).unwrap_or(0));
        if let Some(name) = entry.first() {
            let is_member = |list: &&[u8]| list.split(|&byte| byte == b',').any(|member| member == *name);
            let database = read("/etc/group");
            let memberships = records(&database).filter(|fields| fields.get(3).is_some_and(is_member));
            let primary = groups[0];
            groups.extend(memberships.filter_map(|fields| number(fields[2])).filter(|&gid| gid != primary));
            groups.truncate(GROUP_LIMIT);
        }
    } else {
        groups.push(id(record(&read("/etc/group"), group).as_ref(), group, "group", "/etc/group")?);
    }
    Ok(Account {
        uid: Uid::from_raw(uid),
        gid: Gid::from_raw(groups[0]),
        groups: groups.into_iter().map(Gid::from_raw).collect(),
        home: entry
            .get(5)
            .filter(|home| !home.is_empty() && !home.contains(&0))
            .map_or(&b"/"[..], |home| home)
            .to_vec(),
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    const PASSWD: &str = "# a comment\nroot:x:0:0:root:/root:/bin/sh\nbroken\nodd:x:nan:1\nann:x:1000:100::/home/ann:/bin/sh\n";
    const GROUP: &str = "root:x:0:\nusers:x:100:ann\nsudo:x:27:bob,ann\nstaff:x:50:anne\n";

    fn find(spec: &str) -> Outcome<(u32, Vec<u32>, String)> {
        let account = resolve(spec, |path| if path == "/etc/passwd" { PASSWD } else { GROUP }.into())?;
        assert_eq!(account.gid, account.groups[0]);
        let groups = account.groups.iter().map(|gid| gid.as_raw()).collect();
        Ok((account.uid.as_raw(), groups, String::from_utf8(account.home).unwrap()))
    }

    #[test]
    fn a_name_or_its_number_brings_groups_and_home() {
        assert_eq!(find("ann"), Ok((1000, vec![100, 27], "/home/ann".into())));
        assert_eq!(find("1000"), find("ann"));
        assert_eq!(find(""), Ok((0, vec![0], "/root".into())));
    }

    #[test]
    fn a_given_group_is_the_only_one() {
        assert_eq!(find("ann:staff"), Ok((1000, vec![50], "/home/ann".into())));
        assert_eq!(find(":7"), Ok((0, vec![7], "/root".into())));
    }

    #[test]
    fn numbers_and_root_need_no_entry() {
        assert_eq!(find("70000"), Ok((70000, vec![0], "/".into())));
        let root = resolve("root:root", |_| Vec::new()).unwrap();
        assert_eq!((root.uid, root.gid), (Uid::ROOT, Gid::ROOT));
    }

    #[test]
    fn what_is_unknown_is_named() {
        for (spec, name) in
            [("bob", "bob"), ("odd", "odd"), ("ann:wheel", "wheel"), ("4294967295", "4294967295")]
        {
            let failure = find(spec).unwrap_err();
            assert_eq!(failure.cause, Cause::NoSuchUser);
            assert!(failure.message.contains(name), "{failure}");
        }
    }
}
