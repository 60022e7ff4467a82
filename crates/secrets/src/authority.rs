//! A sandbox's own certificate authority.
//!
//! Saved processes have an authority's certificate loaded, and may be restored long after their sandbox is gone.
//! So no key is stored: each is derived from the home's seed and an id, and a restored guest says which id it
//! trusts. It gains nothing by lying, since it only ever sees certificates.

use std::collections::HashMap;
use std::io::{self, Write};
use std::path::Path;
use std::sync::Arc;

use marcot_api::{Code, Error, Result};
use rcgen::{
    BasicConstraints, CertificateParams, CertifiedIssuer, DistinguishedName, DnType, ExtendedKeyUsagePurpose,
    IsCa, KeyPair, KeyUsagePurpose, date_time_ymd,
};
use rustls::pki_types::PrivateKeyDer;
use rustls::sign::CertifiedKey;

use crate::trust;

/// A wildcard lets the guest ask for any number of names.
const MAX_LEAVES: usize = 256;

/// What all authorities of one home are derived from.
pub struct Seed([u8; 32]);

impl Seed {
    /// Reads the file, which the first caller makes.
    pub fn open(path: &Path) -> Result<Seed> {
        if !path.exists() {
            let mut file = tempfile::NamedTempFile::new_in(path.parent().unwrap_or(path))?;
            file.write_all(&rand::random::<[u8; 32]>())?;
            file.as_file().sync_all()?;
            match file.persist_noclobber(path) {
                Err(failed) if failed.error.kind() != io::ErrorKind::AlreadyExists => {
                    return Err(failed.error.into());
                }
                _ => {}
            }
        }
        fs_err::read(path)?.try_into().map(Seed).map_err(|_| {
            Error::new(Code::Corrupt, format!("{} is damaged", path.display()))
                .hint("remove it; only processes that were saved with a secret depend on it")
        })
    }

    pub fn authority(&self, id: &str) -> Result<Authority> {
        let mut scalar = *blake3::keyed_hash(&self.0, id.as_bytes()).as_bytes();
        // This keeps it below the order of the curve.
        scalar[0] &= 0x7f;
        let label = format!("{id}-{:.8}", blake3::hash(&scalar).to_hex().as_str());
        // An ECPrivateKey of RFC 5915, on P-256.
        let der = [
            b"\x30\x31\x02\x01\x01\x04\x20",
            &scalar[..],
            b"\xa0\x0a\x06\x08\x2a\x86\x48\xce\x3d\x03\x01\x07",
        ];
        let key = PrivateKeyDer::Sec1(der.concat().into());
        let key =
            KeyPair::from_der_and_sign_algo(&key, &rcgen::PKCS_ECDSA_P256_SHA256).map_err(Error::internal)?;
        let mut params = params(&format!("marcot sandbox {label}"), Vec::new()).map_err(Error::internal)?;
        params.is_ca = IsCa::Ca(BasicConstraints::Constrained(0));
        params.key_usages = vec![KeyUsagePurpose::KeyCertSign, KeyUsagePurpose::CrlSign];
        let issuer = CertifiedIssuer::self_signed(params, key).map_err(Error::internal)?;
        Ok(Authority { label, issuer, leaves: HashMap::new() })
    }

    /// The authority with this [`Authority::label`], unless another home made it.
    pub fn recall(&self, label: &str) -> Option<Authority> {
        let (id, _) = label.rsplit_once('-').filter(|_| label.len() < 48)?;
        self.authority(id).ok().filter(|authority| authority.label == label)
    }
}

/// The dates are far apart, so that no guest's clock and no age of a checkpoint matters.
fn params(name: &str, hosts: Vec<String>) -> Result<CertificateParams, rcgen::Error> {
    let mut params = CertificateParams::new(hosts)?;
    (params.not_before, params.not_after) = (date_time_ymd(2000, 1, 1), date_time_ymd(2100, 1, 1));
    params.distinguished_name = DistinguishedName::new();
    params.distinguished_name.push(DnType::CommonName, name);
    Ok(params)
}

pub struct Authority {
    label: String,
    issuer: CertifiedIssuer<'static, KeyPair>,
    leaves: HashMap<String, Arc<CertifiedKey>>,
}

impl Authority {
    /// Names it, and is no secret.
    pub fn label(&self) -> &str {
        &self.label
    }

    pub fn pem(&self) -> String {
        self.issuer.pem()
    }

    pub(crate) fn leaf(&mut self, host: &str) -> io::Result<Arc<CertifiedKey>> {
        let leaves = &mut self.leaves;
        if let Some(leaf) = leaves.get(host) {
            return Ok(leaf.clone());
        }
        let mut params = params(&format!("{host:.64}"), vec![host.into()]).map_err(io::Error::other)?;
        (params.is_ca, params.use_authority_key_identifier_extension) = (IsCa::ExplicitNoCa, true);
        params.key_usages = vec![KeyUsagePurpose::DigitalSignature];
        params.extended_key_usages = vec![ExtendedKeyUsagePurpose::ServerAuth];
        let key = KeyPair::generate().map_err(io::Error::other)?;
        let chain = vec![params.signed_by(&key, &self.issuer).map_err(io::Error::other)?.into()];
        let leaf = Arc::new(
            CertifiedKey::from_der(chain, key.into(), &trust::provider()).map_err(io::Error::other)?,
        );
        if leaves.len() >= MAX_LEAVES {
            leaves.clear();
        }
        leaves.insert(host.into(), leaf.clone());
        Ok(leaf)
    }
}
