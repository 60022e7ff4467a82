//! The records of sandboxes, in S3. They outlive MicroVMs, and any number of clients change them at once.

use std::sync::Arc;
use std::time::{Duration, SystemTime};

use async_trait::async_trait;
use aws_credential_types::Credentials;
use aws_credential_types::provider::{ProvideCredentials, SharedCredentialsProvider};
use futures_util::{StreamExt, TryStreamExt};
use marcot_api::{Code, Error, Money, Result, Timestamp};
use marcot_cost::Machine;
use object_store::aws::{AmazonS3Builder, AwsCredential};
use object_store::path::Path;
use object_store::prefix::PrefixStore;
use object_store::{
    ClientConfigKey, CredentialProvider, ObjectStore, ObjectStoreExt, PutMode, UpdateVersion,
};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::account::{between, no_credentials};
use super::meter::Life;
use super::settings::Settings;

/// After this long, whoever marked a record as removed will no longer delete it.
const REMOVAL: Duration = Duration::from_secs(30);

#[derive(Clone, Serialize, Deserialize)]
pub(super) struct Record {
    pub name: String,
    pub id: String,
    pub token: String,
    pub note: String,
    pub lasting: bool,
    pub created: Timestamp,
    pub machine: Machine,
    /// The ARN of its last MicroVM's image.
    pub image: String,
    pub max_cost: Option<Money>,
    /// Its MicroVMs, oldest first.
    pub lives: Vec<Life>,
    /// S3 cannot be asked to delete only this version. So it is marked first, and only who marked it deletes it.
    pub removed: Option<Timestamp>,
}

/// Gives the client of S3 the SDK's credentials, so that profiles and single sign-on work.
#[derive(Debug)]
struct Shared {
    provider: SharedCredentialsProvider,
    last: tokio::sync::Mutex<Credentials>,
}

#[async_trait]
impl CredentialProvider for Shared {
    type Credential = AwsCredential;

    async fn get_credential(&self) -> object_store::Result<Arc<AwsCredential>> {
        let mut last = self.last.lock().await;
        if last.expiry().is_some_and(|end| end < SystemTime::now() + Duration::from_secs(120)) {
            let renewed = self.provider.provide_credentials().await;
            *last = renewed
                .map_err(|error| object_store::Error::Generic { store: "S3", source: error.into() })?;
        }
        let (key_id, secret_key) = (last.access_key_id().into(), last.secret_access_key().into());
        Ok(Arc::new(AwsCredential { key_id, secret_key, token: last.session_token().map(Into::into) }))
    }
}

pub(super) struct Bucket {
    url: String,
    store: Box<dyn ObjectStore>,
}

fn record_key(name: &str) -> Path {
    Path::from_iter(["sandboxes", name])
}

pub(super) fn gone(name: &str) -> Error {
    Error::new(Code::NotFound, format!("there is no sandbox {name} on Lambda"))
        .hint("`marcot cloud ls` lists them")
}

impl Bucket {
    pub async fn open(
        settings: &Settings,
        region: &str,
        provider: SharedCredentialsProvider,
    ) -> Result<Bucket> {
        let last = provider.provide_credentials().await.map_err(|error| no_credentials(&error))?.into();
        let setting = object_store::aws::AmazonS3ConfigKey::Client;
        // An endpoint is plain HTTP only where the user has written so.
        let store = AmazonS3Builder::from_env()
            .with_bucket_name(&settings.bucket)
            .with_region(region)
            .with_credentials(Arc::new(Shared { provider, last }))
            .with_config(setting(ClientConfigKey::AllowHttp), "true")
            .with_config(setting(ClientConfigKey::Timeout), "600s")
            .with_retry(object_store::RetryConfig { max_retries: 5, ..Default::default() })
            .build()
            .map_err(|error| Error::invalid(format!("cannot use MARCOT_LAMBDA_BUCKET: {error}")))?;
        Ok(Bucket { url: settings.url(""), store: Box::new(PrefixStore::new(store, &*settings.prefix)) })
    }

    fn failed(&self, error: &object_store::Error) -> Error {
        use object_store::Error::{PermissionDenied, Unauthenticated};
        let is_denied = matches!(error, PermissionDenied { .. } | Unauthenticated { .. });
        Error::new(
            if is_denied { Code::Unauthorized } else { Code::Network },
            format!("{}: {error}", self.url),
        )
        .hint("the bucket of MARCOT_LAMBDA_BUCKET must exist in AWS_REGION, and be open to your credentials")
    }

    async fn get<T: DeserializeOwned>(&self, key: &Path) -> Result<Option<(T, PutMode)>> {
        let read = async {
            let object = self.store.get(key).await?;
            let version = UpdateVersion { e_tag: object.meta.e_tag.clone(), version: None };
            Ok((object.bytes().await?, PutMode::Update(version)))
        };
        match read.await {
            Ok((bytes, unless_changed)) => match serde_json::from_slice(&bytes) {
                Ok(value) => Ok(Some((value, unless_changed))),
                Err(error) => {
                    Err(Error::new(Code::Corrupt, format!("cannot understand {}{key}: {error}", self.url))
                        .hint("use the version of marcot that wrote it, or delete it"))
                }
            },
            Err(object_store::Error::NotFound { .. }) => Ok(None),
            Err(error) => Err(self.failed(&error)),
        }
    }

    /// False if the condition does not hold.
    async fn put_if(&self, key: &Path, value: &impl Serialize, mode: PutMode) -> Result<bool> {
        use object_store::Error::{AlreadyExists, Precondition};
        let bytes = serde_json::to_vec(value).map_err(Error::internal)?;
        match self.store.put_opts(key, bytes.into(), mode.into()).await {
            Ok(_) => Ok(true),
            Err(AlreadyExists { .. } | Precondition { .. }) => Ok(false),
            Err(error) => Err(self.failed(&error)),
        }
    }

    pub async fn put(&self, key: &str, bytes: Vec<u8>) -> Result<()> {
        self.store.put(&key.into(), bytes.into()).await.map(drop).map_err(|error| self.failed(&error))
    }

    pub async fn note(&self, key: &str, value: &impl Serialize) -> Result<()> {
        self.put_if(&key.into(), value, PutMode::Overwrite).await.map(drop)
    }

    pub async fn delete(&self, key: impl Into<Path>) -> Result<()> {
        self.store.delete(&key.into()).await.map_err(|error| self.failed(&error))
    }

    pub async fn keys(&self, dir: &str) -> Result<Vec<Path>> {
        let keys = self.store.list(Some(&dir.into())).map_ok(|it| it.location).try_collect();
        keys.await.map_err(|error| self.failed(&error))
    }

    pub async fn all<T: DeserializeOwned + Send>(&self, dir: &str) -> Result<Vec<T>> {
        let reads = futures_util::stream::iter(self.keys(dir).await?)
            .map(|key| async move { self.get::<T>(&key).await });
        let all: Vec<_> = reads.buffered(16).try_collect().await?;
        Ok(all.into_iter().flatten().map(|(value, _)| value).collect())
    }

    pub async fn records(&self) -> Result<Vec<Record>> {
        Ok(self.all::<Record>("sandboxes").await?.into_iter().filter(|it| it.removed.is_none()).collect())
    }

    pub async fn record(&self, name: &str) -> Result<Option<Record>> {
        Ok(self.get::<Record>(&record_key(name)).await?.map(|it| it.0).filter(|it| it.removed.is_none()))
    }

    /// The record with this id.
    pub async fn own(&self, name: &str, id: &str) -> Result<Record> {
        self.record(name).await?.filter(|it| it.id == id).ok_or_else(|| gone(name))
    }

    pub async fn create(&self, record: &Record) -> Result<()> {
        let (name, key) = (&record.name, record_key(&record.name));
        let mut mode = PutMode::Create;
        while !self.put_if(&key, record, mode).await? {
            mode = match self.get::<Record>(&key).await? {
                // The answer to a first attempt was lost.
                Some((there, _)) if there.id == record.id => break,
                Some((Record { removed: None, .. }, _)) => {
                    return Err(Error::new(
                        Code::AlreadyExists,
                        format!("there is a sandbox named {name} already"),
                    )
                    .hint("choose another name, or add --replace"));
                }
                Some((Record { removed: Some(then), .. }, over))
                    if between(then, Timestamp::now()) > REMOVAL =>
                {
                    over
                }
                _ => {
                    tokio::time::sleep(Duration::from_millis(200)).await;
                    PutMode::Create
                }
            };
        }
        Ok(())
    }

    /// `edit` is called again whenever another client was faster.
    pub async fn change(&self, name: &str, id: &str, edit: impl Fn(&mut Record) + Send) -> Result<Record> {
        let key = record_key(name);
        loop {
            let there = self.get::<Record>(&key).await?.filter(|(it, _)| it.id == id && it.removed.is_none());
            let (mut record, unless_changed) = there.ok_or_else(|| gone(name))?;
            edit(&mut record);
            if self.put_if(&key, &record, unless_changed).await? {
                return Ok(record);
            }
        }
    }

    /// Moves a record to the ledger, which `cost report` reads. Gives it as it was last.
    pub async fn retire(&self, name: &str, id: &str) -> Result<Record> {
        let now = Timestamp::now();
        let mark = |record: &mut Record| {
            record.lives.iter_mut().for_each(|life| life.end(now));
            (record.removed, record.token, record.note) = (Some(now), String::new(), String::new());
        };
        let record = self.change(name, id, mark).await?;
        if !record.lives.is_empty() {
            self.note(&format!("ledger/sandboxes/{name}/{id}"), &record).await?;
        }
        if between(now, Timestamp::now()) < REMOVAL / 2 {
            self.delete(record_key(name)).await?;
        }
        Ok(record)
    }
}
