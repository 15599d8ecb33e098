//! The variables that say where one source is, and that hold its credentials.

use k8s_openapi::api::core::v1::{EnvVar, Secret};
use kube::Api;
use serde::Serialize;
use shardwright_crds::SecretKey;

use super::secret::read_secret;
use crate::env;
use crate::reason::Cause;

/// A variable's name, and its value or where that is.
#[derive(Serialize)]
pub enum Variable {
    Text(&'static str, String),
    Secret(&'static str, SecretKey),
}

impl Variable {
    pub fn name(&self) -> &'static str {
        let (Self::Text(name, _) | Self::Secret(name, _)) = self;
        name
    }

    pub(super) fn for_pod(self) -> EnvVar {
        match self {
            Self::Text(name, value) => env::verbatim(name, &value),
            Self::Secret(name, key) => env::from_secret(name, &key),
        }
    }
}

/// The names of the model's variables that must not reach another source. `users_env` is meant for all.
pub fn withheld(of_model: Vec<Variable>, users_env: &[EnvVar]) -> impl Iterator<Item = &'static str> {
    let names = of_model.into_iter().map(|variable| variable.name());
    names.filter(|name| users_env.iter().all(|variable| variable.name != *name))
}

/// Leaves out an optional one that is missing. `field` is the one of the spec that names the Secret.
pub async fn read_variables(
    variables: Vec<Variable>,
    field: &str,
    secrets: &Api<Secret>,
) -> Result<Vec<(&'static str, String)>, Cause> {
    let mut values = Vec::new();
    for variable in variables {
        values.extend(match variable {
            Variable::Text(name, value) => Some((name, value)),
            Variable::Secret(name, key) => read_secret(secrets, &key, field).await?.map(|value| (name, value)),
        });
    }
    Ok(values)
}
