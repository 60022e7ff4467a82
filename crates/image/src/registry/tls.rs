//! Whom to trust for one registry, and what to show it.

use std::path::PathBuf;

use marcot_api::{Error, Result};
use ureq::tls::{Certificate, ClientCert, PemItem, PrivateKey, RootCerts, TlsConfig};

use super::credentials::docker_dir;
use crate::Images;

/// The system's authorities and this registry's own, and its client certificate if there is one.
pub fn config(images: &Images, registry: &str) -> Result<TlsConfig> {
    let system = rustls_native_certs::load_native_certs().certs;
    let mut roots: Vec<_> = system.iter().map(|der| Certificate::from_der(der).to_owned()).collect();
    if let Some(file) = (images.env)("SSL_CERT_FILE") {
        roots.extend(read_pem(file.into()).map_err(|error| error.context("SSL_CERT_FILE"))?.0);
    }
    let mut client = None;
    let places = [Some(images.home.clone()), docker_dir(&images.env), Some("/etc/docker".into())];
    for place in places.into_iter().flatten().chain(["/etc/containers".into()]) {
        let Ok(files) = fs_err::read_dir(place.join("certs.d").join(registry)) else { continue };
        for file in files {
            let path = file?.path();
            match path.extension().and_then(|extension| extension.to_str()) {
                Some("crt") => roots.extend(read_pem(path)?.0),
                Some("cert") if client.is_none() && !images.fence.anonymous => {
                    let key_file = path.with_extension("key");
                    let no_key = || Error::invalid(format!("{} holds no private key", key_file.display()));
                    let key = read_pem(key_file.clone())?.1.ok_or_else(no_key)?;
                    client = Some(ClientCert::new_with_certs(&read_pem(path)?.0, key));
                }
                _ => {}
            }
        }
    }
    let roots = if roots.is_empty() { RootCerts::WebPki } else { RootCerts::new_with_certs(&roots) };
    Ok(TlsConfig::builder().root_certs(roots).client_cert(client).build())
}

fn read_pem(path: PathBuf) -> Result<(Vec<Certificate<'static>>, Option<PrivateKey<'static>>)> {
    let bad = || Error::invalid(format!("{} holds no certificate or key in PEM form", path.display()));
    let text = fs_err::read(&path)?;
    let (mut certificates, mut key) = (Vec::new(), None);
    for item in ureq::tls::parse_pem(text.strip_prefix("\u{feff}".as_bytes()).unwrap_or(&text)) {
        match item.map_err(|_| bad())? {
            PemItem::Certificate(certificate) => certificates.push(certificate),
            PemItem::PrivateKey(found) => key = Some(found),
            _ => {}
        }
    }
    if certificates.is_empty() && key.is_none() { Err(bad()) } else { Ok((certificates, key)) }
}
