//! Who reads a model, and with which settings.

use std::collections::HashMap;
use std::time::Duration;

use reqwest::Certificate;

use crate::error::{ErrorKind, Result};

pub(crate) const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);
pub(crate) const STALL_TIMEOUT: Duration = Duration::from_secs(30);
pub(crate) const USER_AGENT: &str = concat!("shardwright/", env!("CARGO_PKG_VERSION"));

/// The variables that say where a store is, and that hold the credentials for it.
pub struct Access {
    variables: HashMap<String, String>,
    pub(crate) is_for_tenant: bool,
}

impl Access {
    /// This process's own variables, files and workload identity.
    pub fn from_env() -> Self {
        let text = |(name, value): (std::ffi::OsString, std::ffi::OsString)| {
            name.into_string().ok().zip(value.into_string().ok())
        };
        Self { variables: std::env::vars_os().filter_map(text).collect(), is_for_tenant: false }
    }

    /// With these in place of its own of the same names.
    pub fn with(mut self, variables: impl IntoIterator<Item = (String, String)>) -> Self {
        self.variables.extend(variables);
        self
    }

    /// For reading on another's behalf, from a server that is not trusted. Only `variables` count: none of this
    /// process's credentials is used, no metadata address is reached, and little is read.
    pub fn for_tenant(variables: impl IntoIterator<Item = (String, String)>) -> Self {
        Self { variables: variables.into_iter().collect(), is_for_tenant: true }
    }

    /// Without the white space that files and Secrets often end in. An empty variable counts as unset.
    pub(crate) fn get(&self, name: &str) -> Option<&str> {
        let value = self.variables.get(name)?.trim_start_matches('\u{feff}').trim();
        (!value.is_empty()).then_some(value)
    }

    /// For a variable that leads to this machine's files or identity, which a tenant must not borrow.
    pub(crate) fn get_own(&self, name: &str) -> Option<&str> {
        self.get(name).filter(|_| !self.is_for_tenant)
    }

    pub(crate) fn flag(&self, name: &str) -> Result<Option<bool>> {
        match self.get(name).map(str::to_ascii_lowercase).as_deref() {
            None => Ok(None),
            Some("true" | "1") => Ok(Some(true)),
            Some("false" | "0") => Ok(Some(false)),
            Some(_) => Err(ErrorKind::Invalid.because(format!("{name} must be true or false"))),
        }
    }

    /// Readies TLS, and returns the certificates to trust beside the system's, as PEM.
    pub(crate) fn prepare_tls(&self) -> Result<Vec<String>> {
        // The OCI client takes only the process's default. It is an error if that is set already.
        #[allow(deprecated, reason = "ring has no post-quantum key exchange, but builds with only a C compiler")]
        let _ = rustls::crypto::ring::default_provider().install_default();

        let mut bundles = Vec::from_iter(self.get("SHARDWRIGHT_HUB_CA").map(|pem| ("SHARDWRIGHT_HUB_CA", pem.into())));
        if let Some(path) = self.get_own("AWS_CA_BUNDLE") {
            let unreadable = |cause| ErrorKind::Invalid.because(format!("cannot read AWS_CA_BUNDLE, {path}: {cause}"));
            bundles.push(("AWS_CA_BUNDLE", std::fs::read_to_string(path).map_err(unreadable)?));
        }
        let check = |(name, pem): (&str, String)| match Certificate::from_pem_bundle(pem.as_bytes()) {
            Ok(certificates) if !certificates.is_empty() => Ok(pem),
            _ => Err(ErrorKind::Invalid.because(format!("{name} holds no certificates in PEM format"))),
        };
        bundles.into_iter().map(check).collect()
    }
}

/// A client that could not be built. In practice the machine has no trusted certificates at all.
pub(crate) fn no_client(error: impl std::error::Error) -> crate::Error {
    let cause = error.source().map_or_else(|| error.to_string(), ToString::to_string);
    ErrorKind::Invalid.because(format!("cannot set up TLS ({cause}); install CA certificates, or set SSL_CERT_FILE"))
}
