//! Who may vouch for a secret's hosts.

use std::path::{Path, PathBuf};
use std::sync::{Arc, OnceLock};

use base64::prelude::{BASE64_STANDARD, Engine};
use marcot_api::{Error, Result};
use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::client::{WebPkiServerVerifier, verify_server_name};
use rustls::crypto::CryptoProvider;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, ServerName, UnixTime};
use rustls::server::ParsedCertificate;
use rustls::{CertificateError, ClientConfig, DigitallySignedStruct, RootCertStore, SignatureScheme};

use crate::dotenv;

pub(crate) fn provider() -> Arc<CryptoProvider> {
    Arc::new(rustls::crypto::aws_lc_rs::default_provider())
}

/// The certificates in a file: PEM, or one in DER.
pub(crate) fn read_certificates(path: &Path) -> Result<Vec<CertificateDer<'static>>> {
    let bytes = fs_err::read(path)?;
    let found = match dotenv::decode(&bytes) {
        Ok(text) if text.contains("-----BEGIN") => {
            let lines: Vec<_> = text.lines().map(|line| line.trim_start_matches('\u{feff}').trim()).collect();
            CertificateDer::pem_slice_iter(lines.join("\n").as_bytes())
                .collect::<Result<_, _>>()
                .unwrap_or_default()
        }
        _ => vec![CertificateDer::from(bytes)],
    };
    if found.is_empty() || found.iter().any(|der| RootCertStore::empty().add(der.clone()).is_err()) {
        return Err(Error::invalid(format!("{} holds no certificate, or a damaged one", path.display()))
            .hint("give the authority's certificate, in PEM or DER"));
    }
    Ok(found)
}

/// The host's authorities, as PEM.
pub fn host_authorities() -> String {
    let block = |der: &CertificateDer| {
        let lines: String = der.chunks(48).map(|line| BASE64_STANDARD.encode(line) + "\n").collect();
        format!("-----BEGIN CERTIFICATE-----\n{lines}-----END CERTIFICATE-----\n")
    };
    rustls_native_certs::load_native_certs().certs.iter().map(block).collect()
}

/// The host's authorities, and those of `--upstream-ca`.
#[derive(Default)]
pub struct Trust {
    added: Vec<CertificateDer<'static>>,
    /// Made at the first connection, since reading the host's authorities takes as long as a start.
    config: OnceLock<Result<ClientConfig, String>>,
}

impl Trust {
    pub fn load(files: &[PathBuf]) -> Result<Trust> {
        let added = files.iter().map(|file| read_certificates(file)).collect::<Result<Vec<_>>>();
        Ok(Trust {
            added: added.map_err(|error| error.context("--upstream-ca"))?.concat(),
            ..Trust::default()
        })
    }

    pub(crate) fn config(&self) -> Result<ClientConfig, String> {
        let make = || {
            let mut roots = RootCertStore::empty();
            let system = rustls_native_certs::load_native_certs().certs;
            roots.add_parsable_certificates(system.into_iter().chain(self.added.iter().cloned()));
            let chains = WebPkiServerVerifier::builder_with_provider(roots.into(), provider()).build();
            let chains = chains.map_err(|_| "the host trusts no authority; install ca-certificates")?;
            let builder =
                ClientConfig::builder_with_provider(provider()).with_safe_default_protocol_versions();
            let verifier = Arc::new(Verifier { chains, added: self.added.clone() });
            let builder = builder.map_err(|error| error.to_string())?.dangerous();
            Ok(builder.with_custom_certificate_verifier(verifier).with_no_client_auth())
        };
        self.config.get_or_init(make).clone()
    }
}

/// Also accepts a server that shows the very certificate that was added, as a self-signed one does.
#[derive(Debug)]
struct Verifier {
    chains: Arc<WebPkiServerVerifier>,
    added: Vec<CertificateDer<'static>>,
}

impl ServerCertVerifier for Verifier {
    fn verify_server_cert(
        &self,
        leaf: &CertificateDer<'_>,
        chain: &[CertificateDer<'_>],
        name: &ServerName<'_>,
        ocsp: &[u8],
        now: UnixTime,
    ) -> Result<ServerCertVerified, rustls::Error> {
        match self.chains.verify_server_cert(leaf, chain, name, ocsp, now) {
            // Dates are checked first, and have errors of their own. `Other` is for a leaf that says it is a CA.
            Err(rustls::Error::InvalidCertificate(
                CertificateError::Other(_) | CertificateError::UnknownIssuer,
            )) if self.added.iter().any(|added| **added == **leaf) => {
                verify_server_name(&ParsedCertificate::try_from(leaf)?, name)
                    .map(|()| ServerCertVerified::assertion())
            }
            verdict => verdict,
        }
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        leaf: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        self.chains.verify_tls12_signature(message, leaf, signature)
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        leaf: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        self.chains.verify_tls13_signature(message, leaf, signature)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.chains.supported_verify_schemes()
    }
}
