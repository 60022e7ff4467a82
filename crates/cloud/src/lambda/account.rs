//! The clients of one account and region, and what their failures mean.

use std::collections::HashMap;
use std::sync::Mutex;
use std::time::{Duration, SystemTime};

use aws_config::BehaviorVersion;
use aws_config::retry::RetryConfig;
use aws_config::timeout::TimeoutConfig;
use aws_credential_types::provider::error::CredentialsError;
use aws_sdk_lambdamicrovms::config::interceptors::InterceptorContext;
use aws_sdk_lambdamicrovms::config::retry::{ClassifyRetry, RetryAction};
use aws_sdk_lambdamicrovms::error::{ProvideErrorMetadata, SdkError};
use aws_sdk_lambdamicrovms::primitives::DateTime;
use marcot_api::{Code, Error, Result, Timestamp};
use object_store::ClientOptions;
use object_store::client::{HttpClient, HttpConnector, ReqwestConnector};

use super::bucket::Bucket;
use super::settings::Settings;
use crate::causes;

const KNOWN_REGIONS: &str = "us-east-1, us-east-2, us-west-2, eu-west-1 and ap-northeast-1";

pub(super) struct Account {
    pub settings: Settings,
    pub region: String,
    pub api: aws_sdk_lambdamicrovms::Client,
    pub bucket: Bucket,
    /// For the MicroVMs' endpoints.
    pub http: HttpClient,
    /// The proxy's tokens by MicroVM, each with when it was minted.
    pub passes: Mutex<HashMap<String, (String, SystemTime)>>,
    /// Forks that are made together share one upload.
    pub building: tokio::sync::Mutex<()>,
}

/// The service also throttles with status 400, under names that the SDK does not retry.
#[derive(Debug)]
struct RateExceeded;

impl ClassifyRetry for RateExceeded {
    fn classify_retry(&self, context: &InterceptorContext) -> RetryAction {
        let body =
            context.response().filter(|it| it.status().as_u16() == 400).and_then(|it| it.body().bytes());
        match body.is_some_and(|body| is_throttling(&String::from_utf8_lossy(body))) {
            true => RetryAction::throttling_error(),
            false => RetryAction::NoActionIndicated,
        }
    }

    fn name(&self) -> &'static str {
        "rate exceeded"
    }
}

fn is_throttling(text: &str) -> bool {
    ["rate exceeded", "throttl", "toomanyrequests"].iter().any(|it| text.to_lowercase().contains(it))
}

pub(crate) fn no_credentials(error: &CredentialsError) -> Error {
    Error::new(Code::Unauthorized, format!("there are no credentials for AWS: {}", causes(error)))
        .hint("set AWS_PROFILE, or AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY; after a session ends, `aws sso login`")
}

pub(super) fn timestamp(time: &DateTime) -> Timestamp {
    time.to_millis().ok().and_then(|it| Timestamp::from_millisecond(it).ok()).unwrap_or_default()
}

pub(super) fn between(from: Timestamp, to: Timestamp) -> Duration {
    to.duration_since(from).try_into().unwrap_or_default()
}

/// Makes `not_found` into `None`.
pub(super) fn found<T>(result: Result<T>) -> Result<Option<T>> {
    result.map(Some).or_else(|error| if error.code == Code::NotFound { Ok(None) } else { Err(error) })
}

impl Account {
    pub async fn open() -> Result<Account> {
        let settings = Settings::from_env()?;
        let retries =
            RetryConfig::standard().with_max_attempts(6).with_initial_backoff(Duration::from_millis(200));
        let timeouts = TimeoutConfig::builder().operation_attempt_timeout(Duration::from_secs(60)).build();
        let loader =
            aws_config::defaults(BehaviorVersion::latest()).retry_config(retries).timeout_config(timeouts);
        let config = loader.load().await;
        let is_name = |it: &String| it.bytes().all(|byte| byte.is_ascii_alphanumeric() || byte == b'-');
        let region = config.region().map(ToString::to_string).filter(is_name).ok_or_else(|| {
            Error::invalid("no valid region of AWS is set")
                .hint(format!("set AWS_REGION; MicroVMs are in {KNOWN_REGIONS}"))
        })?;
        let provider =
            config.credentials_provider().ok_or_else(|| Error::internal("no provider of credentials"))?;
        let bucket = Bucket::open(&settings, &region, provider).await?;
        let api =
            aws_sdk_lambdamicrovms::config::Builder::from(&config).retry_classifier(RateExceeded).build();
        // A request to a suspended MicroVM waits until that has resumed.
        let http = ClientOptions::new().with_timeout(Duration::from_secs(90));
        Ok(Account {
            api: aws_sdk_lambdamicrovms::Client::from_conf(api),
            http: ReqwestConnector::default().connect(&http).map_err(Error::internal)?,
            settings,
            region,
            bucket,
            passes: Mutex::default(),
            building: Default::default(),
        })
    }

    /// For `map_err`.
    pub fn failed<E>(&self, doing: &str) -> impl FnOnce(SdkError<E>) -> Error
    where
        E: ProvideErrorMetadata + std::error::Error + 'static,
    {
        move |error| {
            let (name, said) = (error.code().unwrap_or_default(), error.message().unwrap_or_default());
            let is_denied = name == "AccessDeniedException"
                || error.raw_response().is_some_and(|it| it.status().as_u16() == 403);
            let (code, hint) = match name {
                _ if is_denied && said.is_empty() => {
                    let message =
                        format!("cannot {doing}: AWS denies access in {}, and says no more", self.region);
                    return Error::new(Code::Unsupported, message).hint(format!(
                        "it does so where it has no MicroVMs; they are known in {KNOWN_REGIONS}"
                    ));
                }
                _ if is_denied => {
                    (Code::Unauthorized, "check the credentials; docs/lambda.md lists the permissions")
                }
                _ if is_throttling(name) || is_throttling(said) => {
                    (Code::Busy, "try again, with fewer at once")
                }
                "ResourceNotFoundException" => (Code::NotFound, "`marcot cloud ls` lists what there is"),
                "ConflictException" => (Code::Conflict, "try again"),
                "ValidationException" => (Code::InvalidArgument, "check the MARCOT_LAMBDA_* variables"),
                "ServiceQuotaExceededException" => (
                    Code::LimitExceeded,
                    "remove sandboxes, run `marcot cloud clean`, or ask AWS for a higher quota",
                ),
                "InsufficientCapacityException" => (Code::Busy, "try again, or in another region"),
                _ => (Code::Network, "try again"),
            };
            let cause = if name.is_empty() { causes(&error) } else { format!("{said} ({name})") };
            Error::new(code, format!("cannot {doing}: {cause}")).hint(hint)
        }
    }
}
