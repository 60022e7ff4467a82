//! Bearer tokens for Amazon Bedrock. One is a presigned request, so making it asks nothing of AWS.

use std::collections::BTreeMap;
use std::time::{Duration, SystemTime};

use aws_config::BehaviorVersion;
use aws_config::Region;
use aws_config::profile::ProfileFileCredentialsProvider;
use aws_config::provider_config::ProviderConfig;
use aws_credential_types::Credentials;
use aws_credential_types::provider::ProvideCredentials;
use aws_sigv4::http_request::{SignableBody, SignableRequest, SignatureLocation, SigningSettings, sign};
use aws_sigv4::sign::v4::SigningParams;
use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use marcot_api::{Error, Result};
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};

use crate::lambda::no_credentials;

const REQUEST: &str = "bedrock.amazonaws.com/?Action=CallWithBearerToken";
const LIFETIME: Duration = Duration::from_secs(12 * 3600);
const ESCAPED: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'_').remove(b'.').remove(b'~');

/// A token for a region. `env` is that of whoever named the secret, which need not be this process's.
pub async fn bedrock_token(
    region: &str,
    profile: Option<&str>,
    env: &BTreeMap<String, String>,
) -> Result<String> {
    let variable = |name: &str| env.get(name).filter(|value| !value.is_empty());
    let place = Region::new(region.to_owned());
    let keys =
        variable("AWS_ACCESS_KEY_ID").zip(variable("AWS_SECRET_ACCESS_KEY")).filter(|_| profile.is_none());
    let credentials = match (keys, profile.or(variable("AWS_PROFILE").map(String::as_str))) {
        (Some((id, key)), _) => {
            Ok(Credentials::new(id, key, variable("AWS_SESSION_TOKEN").cloned(), None, "env"))
        }
        (None, Some(profile)) => {
            let config = ProviderConfig::without_region().with_region(Some(place));
            let provider = ProfileFileCredentialsProvider::builder().configure(&config).profile_name(profile);
            provider.build().provide_credentials().await
        }
        (None, None) => {
            let config = aws_config::defaults(BehaviorVersion::latest()).region(place).load().await;
            let provider =
                config.credentials_provider().ok_or_else(|| Error::internal("no provider of credentials"))?;
            provider.provide_credentials().await
        }
    };
    mint(credentials.map_err(|error| no_credentials(&error))?, region)
}

fn mint(credentials: Credentials, region: &str) -> Result<String> {
    let mut settings = SigningSettings::default();
    (settings.signature_location, settings.expires_in) = (SignatureLocation::QueryParams, Some(LIFETIME));
    let identity = credentials.into();
    let params = SigningParams::builder().identity(&identity).region(region).name("bedrock");
    let params = params.time(SystemTime::now()).settings(settings).build().map_err(Error::internal)?.into();
    let request =
        SignableRequest::new("POST", format!("https://{REQUEST}"), std::iter::empty(), SignableBody::empty());
    let signed = sign(request.map_err(Error::internal)?, &params).map_err(Error::internal)?;
    let mut query = signed.output().params().to_vec();
    // As AWS's own generator has them.
    query.sort_by_key(|(name, _)| *name == "X-Amz-Signature");
    let query: String = query
        .iter()
        .map(|(name, value)| format!("&{name}={}", utf8_percent_encode(value, ESCAPED)))
        .collect();
    Ok(format!("bedrock-api-key-{}", STANDARD.encode(format!("{REQUEST}{query}&Version=1"))))
}
