//! What the environment says about the account, and which options a MicroVM cannot honour.

use std::net::Ipv4Addr;
use std::time::Duration;

use marcot_api::{Backend, Code, Error, Options, Result, Span};

use crate::variable;

pub(super) struct Settings {
    pub bucket: String,
    /// Without a slash at either end.
    pub prefix: String,
    pub build_role: String,
    pub role: String,
    pub architecture: String,
    /// How long a MicroVM runs on without a request.
    pub idle: Duration,
    /// A connector's ARN, or the name of one of AWS's.
    pub egress: String,
}

fn required(name: &str, what: &str) -> Result<String> {
    variable(name).ok_or_else(|| {
        Error::invalid(format!("{name} is not set"))
            .hint(format!("set it to {what}; docs/lambda.md has the set-up"))
    })
}

fn role(name: &str, what: &str) -> Result<String> {
    let arn = required(name, what)?;
    match arn.splitn(6, ':').collect::<Vec<_>>()[..] {
        ["arn", _, "iam", "", account, role] if account.len() == 12 && role.starts_with("role/") => Ok(arn),
        _ => Err(Error::invalid(format!("{name} is not the ARN of a role"))
            .hint("write arn:aws:iam::ACCOUNT:role/NAME")),
    }
}

impl Settings {
    pub fn from_env() -> Result<Settings> {
        let url = required("MARCOT_LAMBDA_BUCKET", "s3://BUCKET[/PREFIX], for records, images and history")?;
        let rest = url.strip_prefix("s3://").unwrap_or(&url).trim_end_matches('/');
        let is_name = |it: &str| {
            !it.is_empty() && it.bytes().all(|byte| byte.is_ascii_alphanumeric() || b".-_".contains(&byte))
        };
        if !rest.split('/').all(|part| is_name(part) && !part.starts_with('.')) {
            return Err(Error::invalid("MARCOT_LAMBDA_BUCKET is not s3://BUCKET[/PREFIX]")
                .hint("use letters, digits, `.`, `-` and `_`"));
        }
        let (bucket, prefix) = rest.split_once('/').unwrap_or((rest, ""));
        let idle = variable("MARCOT_LAMBDA_IDLE").unwrap_or("5m".into()).parse::<Span>().ok();
        let idle = idle.filter(|it| (60..=super::LONGEST_LIFE.as_secs()).contains(&it.0.as_secs()));
        Ok(Settings {
            bucket: bucket.into(),
            prefix: prefix.into(),
            build_role: role("MARCOT_LAMBDA_BUILD_ROLE", "the ARN of the role that builds images")?,
            role: role("MARCOT_LAMBDA_ROLE", "the ARN of the role that MicroVMs run in")?,
            architecture: marcot_cost::architecture(variable("MARCOT_LAMBDA_ARCH").as_deref()),
            idle: idle.ok_or_else(|| Error::invalid("MARCOT_LAMBDA_IDLE is not a duration from 1m to 8h"))?.0,
            egress: variable("MARCOT_LAMBDA_EGRESS").unwrap_or("INTERNET_EGRESS".into()),
        })
    }

    /// Of something under the prefix.
    pub fn key(&self, name: &str) -> String {
        format!("{}/{name}", self.prefix).trim_start_matches('/').into()
    }

    pub fn url(&self, name: &str) -> String {
        format!("s3://{}/{}", self.bucket, self.key(name))
    }

    /// How the names of this bucket's images start. A MicroVM has no tags, so its image says whose it is.
    pub fn family(&self) -> String {
        format!("marcot-{:.8}-", blake3::hash(self.url("").as_bytes()).to_hex().as_str())
    }

    /// Of a resource of Lambda's, which is the account's or AWS's own.
    pub fn arn(&self, region: &str, is_ours: bool, resource: &str) -> String {
        let part = |index| self.role.split(':').nth(index).unwrap_or_default();
        format!("arn:{}:lambda:{region}:{}:{resource}", part(1), if is_ours { part(4) } else { "aws" })
    }

    pub fn connector(&self, region: &str, name: &str) -> String {
        match name.starts_with("arn:") {
            true => name.into(),
            false => self.arn(region, false, &format!("network-connector:aws-network-connector:{name}")),
        }
    }
}

/// Whether a rule would let the workload reach the metadata service, with the role's credentials, or the hooks on
/// the MicroVM's loopback. The private ranges that a VPC has stay open to rules.
fn reaches_the_platform(rule: &str) -> Result<bool> {
    let first = rule.trim().split(['/', ':']).next().and_then(|it| it.parse::<Ipv4Addr>().ok());
    Ok(marcot_gateway::opens_host_network(rule)? && !first.is_some_and(|it| it.is_private()))
}

pub(super) fn check(options: &Options) -> Result<()> {
    let refuse = |what: &str, why: &str| {
        Err(Error::new(Code::Unsupported, format!("{what} cannot be used on a Lambda MicroVM")).hint(why))
    };
    for rule in &options.allow {
        if reaches_the_platform(rule)? {
            return refuse(
                &format!("--allow {rule}"),
                "the role's credentials and the platform's hooks are there",
            );
        } else if rule.ends_with("/udp") {
            return refuse(&format!("--allow {rule}"), "the platform lets no UDP out");
        }
    }
    match options {
        Options { backend: Some(Backend::Vm), .. } => {
            refuse("--backend vm", "each sandbox has a MicroVM to itself, and runs on `namespace` in it")
        }
        Options { dns, .. } if !dns.is_empty() => {
            refuse("--dns", "the platform lets no UDP out, and has its own resolver")
        }
        Options { disk: Some(_), .. } => {
            refuse("--disk", "the disk comes with the size, which --memory and --cpus choose")
        }
        _ => Ok(()),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_rule_opens_the_metadata_service_or_the_hooks() {
        let allows = |rule: &str| check(&Options { allow: vec![rule.into()], ..Options::default() }).is_ok();
        for rule in
            "169.254.169.254 169.254.169.254:80 169.254.170.2/32 169.254.0.0/16 fd00:ec2::254 host host:9000"
                .split(' ')
        {
            assert!(!allows(rule), "{rule}");
        }
        // The gateway opens no special address for a range that merely spans it.
        for rule in "example.test @pypi 10.0.0.0/8 172.16.3.4:5432 0.0.0.0/0".split(' ') {
            assert!(allows(rule), "{rule}");
        }
    }
}
