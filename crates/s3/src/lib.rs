//! A remote in an S3 bucket. Credentials, region and endpoint come from the usual `AWS_*` variables.

use std::ops::Range;
use std::time::Duration;

use futures_util::{StreamExt, TryStreamExt};
use marcot_api::{Code, Error, Result};
use marcot_store::Shelf;
use object_store::aws::{AmazonS3, AmazonS3Builder, AmazonS3ConfigKey};
use object_store::path::Path;
use object_store::{ClientConfigKey, GetOptions, ObjectStore, PutMode, RetryConfig};
use tokio::runtime::Runtime;

const RETRIES: usize = 5;
/// For one request, which carries a few megabytes at most.
const PATIENCE: &str = "300s";
/// Where credentials can come from, short of the instance's metadata service.
const CREDENTIALS: [&str; 4] = [
    "AWS_ACCESS_KEY_ID",
    "AWS_WEB_IDENTITY_TOKEN_FILE",
    "AWS_CONTAINER_CREDENTIALS_RELATIVE_URI",
    "AWS_CONTAINER_CREDENTIALS_FULL_URI",
];
const LOG_IN: &str = "set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY; `aws configure export-credentials --format env` prints a profile's";

pub struct Bucket {
    url: String,
    store: AmazonS3,
    prefix: Path,
    runtime: Runtime,
}

impl Bucket {
    /// Opens `s3://BUCKET[/PREFIX]`. Neither this nor the result may be used on a thread that runs tasks.
    pub fn open(url: &str) -> Result<Bucket> {
        let wrong = |problem: &dyn std::fmt::Display| {
            Error::invalid(format!("cannot use {url}: {problem}"))
                .hint("write s3://BUCKET or s3://BUCKET/PREFIX")
        };
        let rest = url.strip_prefix("s3://").unwrap_or(url);
        let (bucket, prefix) = rest.split_once('/').unwrap_or((rest, ""));
        if bucket.is_empty()
            || !bucket.bytes().all(|byte| byte.is_ascii_alphanumeric() || b".-_".contains(&byte))
        {
            return Err(wrong(&"it names no bucket"));
        }
        let variable = |name| std::env::var(name).ok().filter(|value| !value.is_empty());
        let is_off = variable("AWS_EC2_METADATA_DISABLED").is_some_and(|it| it.eq_ignore_ascii_case("true"));
        if is_off && CREDENTIALS.into_iter().all(|name| variable(name).is_none()) {
            return Err(
                Error::new(Code::Unauthorized, format!("there are no credentials for {url}")).hint(LOG_IN)
            );
        }
        // An endpoint is plain HTTP only where the user has written so.
        let store = AmazonS3Builder::from_env()
            .with_bucket_name(bucket)
            .with_config(AmazonS3ConfigKey::Client(ClientConfigKey::AllowHttp), "true")
            .with_config(AmazonS3ConfigKey::Client(ClientConfigKey::Timeout), PATIENCE)
            .with_retry(RetryConfig {
                max_retries: RETRIES,
                retry_timeout: Duration::from_secs(600),
                ..Default::default()
            });
        Ok(Bucket {
            url: url.into(),
            store: store.build().map_err(|error| wrong(&error))?,
            prefix: Path::parse(prefix).map_err(|error| wrong(&error))?,
            runtime: tokio::runtime::Builder::new_current_thread().enable_all().build()?,
        })
    }

    fn path(&self, key: &str) -> Path {
        self.prefix.parts().chain(Path::from(key).parts()).collect()
    }

    fn failed(&self, error: &object_store::Error) -> Error {
        let (code, hint) = match error {
            object_store::Error::PermissionDenied { .. } | object_store::Error::Unauthenticated { .. } => {
                (Code::Unauthorized, LOG_IN)
            }
            object_store::Error::NotFound { .. } => (Code::NotFound, "make the bucket first"),
            _ => (Code::Network, "check AWS_ENDPOINT_URL, AWS_REGION and the credentials, and try again"),
        };
        Error::new(code, format!("{}: {error}", self.url)).hint(hint)
    }
}

impl Shelf for Bucket {
    fn get(&self, key: &str, range: Option<Range<u64>>) -> Result<Option<Vec<u8>>> {
        let options = GetOptions { range: range.map(Into::into), ..GetOptions::default() };
        match self
            .runtime
            .block_on(async { self.store.get_opts(&self.path(key), options).await?.bytes().await })
        {
            Ok(content) => Ok(Some(content.into())),
            Err(object_store::Error::NotFound { .. }) => Ok(None),
            Err(error) => Err(self.failed(&error)),
        }
    }

    fn put(&self, key: &str, content: Vec<u8>, replace: bool) -> Result<bool> {
        let mode = if replace { PutMode::Overwrite } else { PutMode::Create };
        match self.runtime.block_on(self.store.put_opts(&self.path(key), content.into(), mode.into())) {
            Ok(_) => Ok(true),
            Err(object_store::Error::AlreadyExists { .. }) => Ok(false),
            Err(error) => Err(self.failed(&error)),
        }
    }

    fn list(&self, dir: &str, prefix: &str) -> Result<Vec<String>> {
        // S3 lists in order, and from just after the offset.
        let before = prefix.get(..prefix.len().saturating_sub(1)).unwrap_or_default();
        let files =
            self.store.list_with_offset(Some(&self.path(dir)), &self.path(&format!("{dir}/{before}")));
        let names = files.map_ok(|file| file.location.filename().unwrap_or_default().to_owned());
        let is_near =
            |name: &object_store::Result<String>| name.as_ref().map_or(true, |it| it.starts_with(before));
        let names = names.take_while(|name| std::future::ready(is_near(name))).try_collect();
        let mut names: Vec<String> = self.runtime.block_on(names).map_err(|error| self.failed(&error))?;
        names.retain(|name| name.starts_with(prefix));
        Ok(names)
    }
}
