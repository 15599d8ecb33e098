//! The API key, as the runtime gets it: in a file, which the kubelet keeps up to date, and in a variable.
//!
//! A runtime that is too old for the file ignores its name, and would be open to all without the variable.

use k8s_openapi::api::core::v1::{EnvVar, KeyToPath, SecretVolumeSource, Volume, VolumeMount};
use shardwright_crds::{InferenceModelSpec, SecretKey};
use shardwright_protocol::KEY_VARIABLES;

use super::Builder;
use crate::env;
use crate::names::{API_KEY_FILE, API_KEY_FILE_VARIABLE};
use crate::plan_v1::FLAGS_VERSION;

const KEY_VARIABLE: &str = KEY_VARIABLES[0];
const VOLUME: &str = "api-key";

/// The variables from which a pod of `spec` would take its key, and others. Of two with one name, the later counts.
pub fn key_variables(spec: &InferenceModelSpec) -> Vec<EnvVar> {
    variables(spec, !is_replaced(spec)).chain(spec.pod.env.iter().cloned()).collect()
}

fn variables(spec: &InferenceModelSpec, is_mounted: bool) -> impl Iterator<Item = EnvVar> {
    spec.api_key_secret_ref.iter().flat_map(move |secret| {
        let file = is_mounted.then(|| env::plain(API_KEY_FILE_VARIABLE, API_KEY_FILE));
        [env::from_secret(KEY_VARIABLE, secret)].into_iter().chain(file)
    })
}

fn is_replaced(spec: &InferenceModelSpec) -> bool {
    spec.pod.env.iter().any(|variable| variable.name == KEY_VARIABLE)
}

impl Builder<'_> {
    pub(super) fn api_key_variables(&self) -> impl Iterator<Item = EnvVar> {
        variables(self.spec, self.mounted_key().is_some())
    }

    /// A whole folder is mounted, because the kubelet never updates a `subPath`.
    pub(super) fn api_key_volume(&self) -> Option<(Volume, VolumeMount)> {
        let SecretKey { name, key, .. } = self.mounted_key()?.clone();
        let (folder, file) = API_KEY_FILE.rsplit_once('/')?;
        let items = Some(vec![KeyToPath { key, path: file.to_owned(), mode: None }]);
        let secret = SecretVolumeSource { secret_name: Some(name), items, ..Default::default() };
        let mount = VolumeMount {
            name: VOLUME.to_owned(),
            mount_path: folder.to_owned(),
            read_only: Some(true),
            ..Default::default()
        };
        Some((Volume { name: VOLUME.to_owned(), secret: Some(secret), ..Default::default() }, mount))
    }

    /// The file would win over a key in the spec's `env`, and no runtime that needs plan version 1 reads it.
    fn mounted_key(&self) -> Option<&SecretKey> {
        self.spec.api_key_secret_ref.as_ref().filter(|_| !is_replaced(self.spec) && self.plan.version != FLAGS_VERSION)
    }
}
