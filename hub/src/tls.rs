//! The certificates that the client trusts.

use std::sync::Arc;

use rustls::RootCertStore;
use rustls::pki_types::CertificateDer;
use rustls::pki_types::pem::PemObject;

use crate::{Error, environment};

/// The system's store, or `SSL_CERT_FILE`, and `SHARDWRIGHT_HUB_CA`.
pub fn trusted() -> Result<RootCertStore, Error> {
    let found = rustls_native_certs::load_native_certs();
    for error in &found.errors {
        tracing::warn!("some trusted certificates cannot be read: {error}");
    }
    let mut roots = RootCertStore::empty();
    roots.add_parsable_certificates(found.certs);
    if let Some(pem) = environment::extra_certificates() {
        let extra: Result<Vec<_>, _> = CertificateDer::pem_slice_iter(pem.as_bytes()).collect();
        let (added, refused) = roots.add_parsable_certificates(extra.map_err(|_| Error::InvalidCertificates)?);
        if added == 0 || refused > 0 {
            return Err(Error::InvalidCertificates);
        }
    }
    Ok(roots)
}

/// reqwest's own setup fails on an empty store, even for plain HTTP.
pub fn tls(roots: RootCertStore) -> Result<rustls::ClientConfig, rustls::Error> {
    #[allow(deprecated, reason = "ring has no post-quantum key exchange, but builds with only a C compiler")]
    let builder = rustls::ClientConfig::builder_with_provider(Arc::new(rustls::crypto::ring::default_provider()));
    Ok(builder.with_safe_default_protocol_versions()?.with_root_certificates(roots).with_no_client_auth())
}
