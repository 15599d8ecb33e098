//! The API key, as the runtime gets it: in a file, which the kubelet keeps up to date, and in a variable.
//!
//! A runtime that is too old for the file ignores its name, and would be open to all without the variable.

use k8s_openapi::api::core::v1::{EnvVar, KeyToPath, SecretVolumeSource, Volume, VolumeMount};
use shardwright_crds::SecretKey;

use super::Builder;
use crate::env;
use crate::plan_v1::FLAGS_VERSION;

const KEY_VARIABLE: &str = "SHARDWRIGHT_API_KEY";
const FILE_VARIABLE: &str = "SHARDWRIGHT_API_KEY_FILE";
const VOLUME: &str = "api-key";
const FOLDER: &str = "/secrets/api-key";
const FILE: &str = "key";

impl Builder<'_> {
    pub(super) fn api_key_variables(&self) -> impl Iterator<Item = EnvVar> {
        let key = self.spec.api_key_secret_ref.as_ref().map(|secret| env::from_secret(KEY_VARIABLE, secret));
        key.into_iter().chain(self.mounted_key().map(|_| env::plain(FILE_VARIABLE, &format!("{FOLDER}/{FILE}"))))
    }

    /// A whole folder is mounted, because the kubelet never updates a `subPath`.
    pub(super) fn api_key_volume(&self) -> Option<(Volume, VolumeMount)> {
        let SecretKey { name, key, .. } = self.mounted_key()?.clone();
        let items = Some(vec![KeyToPath { key, path: FILE.to_owned(), mode: None }]);
        let secret = SecretVolumeSource { secret_name: Some(name), items, ..Default::default() };
        let mount = VolumeMount {
            name: VOLUME.to_owned(),
            mount_path: FOLDER.to_owned(),
            read_only: Some(true),
            ..Default::default()
        };
        Some((Volume { name: VOLUME.to_owned(), secret: Some(secret), ..Default::default() }, mount))
    }

    /// The file would win over a key in the spec's `env`, and no runtime that needs plan version 1 reads it.
    fn mounted_key(&self) -> Option<&SecretKey> {
        let is_replaced = self.spec.pod.env.iter().any(|variable| variable.name == KEY_VARIABLE);
        self.spec.api_key_secret_ref.as_ref().filter(|_| !is_replaced && self.plan.version != FLAGS_VERSION)
    }
}
