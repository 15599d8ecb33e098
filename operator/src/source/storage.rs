//! `model.s3` and `model.oci`. Both are set up by variables, so the operator reads them just as their pods will.
//!
//! The operator reads with the model's Secret, or with no credentials at all. Whatever needs the pod's own identity or
//! settings is left to the inspection Job.

use std::time::Duration;

use futures::FutureExt;
use k8s_openapi::api::core::v1::{EnvVar, Secret};
use kube::Api;
use shardwright_crds::{Oci, Plan, S3, SecretKey, SecretName};
use shardwright_storage::{Access, Options, Snapshot, check_weights};
use tokio::time::timeout;

use super::config::sizing_fields;
use super::permits;
use super::reading::Reading;
use super::traits::{Clients, ConfigAccess, FetchedConfig, Source};
use super::variables::{Variable, read_variables};
use crate::digest::digest;
use crate::env;
use crate::reason::{Cause, Reason};
use crate::settings::Settings;

const CA_VARIABLE: &str = "SHARDWRIGHT_HUB_CA";
/// The starts of the names of variables that change how a pod reaches a store.
const ACCESS_VARIABLES: [&str; 9] = [
    "AWS_",
    "DOCKER_",
    "REGISTRY_AUTH_FILE",
    "SHARDWRIGHT_OCI_",
    CA_VARIABLE,
    "SSL_CERT_",
    "HTTP_PROXY",
    "HTTPS_PROXY",
    "NO_PROXY",
];
/// A slow server holds up other models for no longer than this.
const READ_TIMEOUT: Duration = Duration::from_secs(30);

impl Source for S3 {
    fn location(&self) -> String {
        self.uri.clone()
    }

    fn variables(&self) -> Vec<Variable> {
        let settings = [("AWS_ENDPOINT_URL_S3", &self.endpoint), ("AWS_REGION", &self.region)];
        let settings = settings.into_iter().filter_map(|(name, value)| Some(Variable::Text(name, value.clone()?)));
        let keys = self.credentials_secret_ref.iter().flat_map(|secret| {
            [("AWS_ACCESS_KEY_ID", false), ("AWS_SECRET_ACCESS_KEY", false), ("AWS_SESSION_TOKEN", true)]
                .map(|(name, optional)| Variable::Secret(name, key_of(secret, name, optional)))
        });
        settings.chain(keys).collect()
    }

    fn env(&self, settings: &Settings) -> Vec<EnvVar> {
        pod_env(self.variables(), settings)
    }

    fn revision_digest(&self, replan: Option<&str>) -> String {
        digest(&("s3", &self.uri, &self.endpoint, replan))
    }

    fn needs_download(&self, _: &Plan, _: Option<&Plan>) -> bool {
        true
    }

    fn config_access(&self, pinned_commit: Option<&str>, reading: Reading, clients: Clients) -> ConfigAccess {
        if self.credentials_secret_ref.is_none() {
            return ConfigAccess::Job;
        }
        let variables = (self.variables(), "credentialsSecretRef");
        config_access(self.location(), variables, pinned_commit, reading, clients)
    }
}

impl Source for Oci {
    fn location(&self) -> String {
        format!("oci://{}", self.reference)
    }

    fn variables(&self) -> Vec<Variable> {
        let plain_http = self.plain_http.then(|| Variable::Text("SHARDWRIGHT_OCI_PLAIN_HTTP", "true".to_owned()));
        let login = |secret| Variable::Secret("DOCKER_AUTH_CONFIG", key_of(secret, ".dockerconfigjson", false));
        plain_http.into_iter().chain(self.pull_secret_ref.as_ref().map(login)).collect()
    }

    fn env(&self, settings: &Settings) -> Vec<EnvVar> {
        pod_env(self.variables(), settings)
    }

    fn revision_digest(&self, replan: Option<&str>) -> String {
        digest(&("oci", &self.reference, replan))
    }

    fn needs_download(&self, _: &Plan, _: Option<&Plan>) -> bool {
        true
    }

    fn is_costly_to_inspect(&self) -> bool {
        true
    }

    fn config_access(&self, pinned_commit: Option<&str>, reading: Reading, clients: Clients) -> ConfigAccess {
        config_access(self.location(), (self.variables(), "pullSecretRef"), pinned_commit, reading, clients)
    }
}

fn key_of(secret: &SecretName, key: &str, optional: bool) -> SecretKey {
    SecretKey { name: secret.name.clone(), key: key.to_owned(), optional }
}

fn pod_env(variables: Vec<Variable>, settings: &Settings) -> Vec<EnvVar> {
    let own = variables.into_iter().map(Variable::for_pod);
    settings.hub_variables.iter().map(|(name, value)| env::plain(name, value)).chain(own).collect()
}

/// `field` is the one that names the Secret.
fn config_access(
    uri: String,
    (variables, field): (Vec<Variable>, &'static str),
    pinned_commit: Option<&str>,
    reading: Reading,
    clients: Clients,
) -> ConfigAccess {
    let changes_access = |name: &str| ACCESS_VARIABLES.iter().any(|start| name.to_ascii_uppercase().starts_with(start));
    if clients.env.iter().any(|variable| changes_access(&variable.name)) {
        return ConfigAccess::Job;
    }
    let (commit, secrets) = (pinned_commit.map(str::to_owned), clients.secrets);
    let fetch = async move {
        let access = tenant_access(variables, field, &secrets).await?;
        let _permits = permits::acquire(secrets.namespace().unwrap_or_default()).await;
        let read = timeout(READ_TIMEOUT, read_config(&uri, &access, commit.as_deref(), reading)).await;
        read.map_err(|_| {
            Reason::SourceUnreachable.because(format!("cannot read {uri}: it takes over {READ_TIMEOUT:?}."))
        })?
    };
    ConfigAccess::Remote(fetch.boxed())
}

async fn tenant_access(variables: Vec<Variable>, field: &str, secrets: &Api<Secret>) -> Result<Access, Cause> {
    let mut values = Vec::from_iter(std::env::var(CA_VARIABLE).ok().map(|pem| (CA_VARIABLE, pem)));
    values.extend(read_variables(variables, field, secrets).await?);
    Ok(Access::for_tenant(values.into_iter().map(|(name, value)| (name.to_owned(), value))))
}

/// In the operator, or in the inspection Job.
pub async fn read_config(
    uri: &str,
    access: &Access,
    commit: Option<&str>,
    reading: Reading,
) -> Result<FetchedConfig, Cause> {
    let snapshot = &Snapshot::open(uri, access, &Options { commit, ..Default::default() }).await?;
    let json = snapshot.text("config.json").await?.unwrap_or_default();
    let config = sizing_fields(&json, reading, |file| async move { Ok(snapshot.text(&file).await?) }).await?;
    check_weights(uri, &snapshot.names(), |index| async move { snapshot.text(index).await.ok()? }).await?;
    Ok(FetchedConfig { commit: Some(snapshot.commit().to_owned()), config })
}
