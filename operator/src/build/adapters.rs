//! How pods get their adapters: a list in a Secret, and the claims that it may refer to.

use k8s_openapi::ByteString;
use k8s_openapi::api::core::v1::{EnvVar, Secret, SecretVolumeSource, Volume, VolumeMount};
use kube::api::ObjectMeta;
use shardwright_crds::{InferenceModelSpec, ModelSource};

use super::{Builder, owned_metadata};
use crate::claim::ClaimRef;
use crate::names::{ADAPTERS_KEY, ADAPTERS_VOLUME, adapters_secret};
use crate::source::{self, Source};

const LIST_FOLDER: &str = "/secrets/adapters";
const CLAIMS_FOLDER: &str = "/adapters";

pub fn adapter_list(model: &ObjectMeta, json: String) -> Secret {
    let data = Some([(ADAPTERS_KEY.to_owned(), ByteString(json.into_bytes()))].into());
    Secret { metadata: owned_metadata(model, &adapters_secret(model)), data, ..Default::default() }
}

/// Where a pod of `spec` finds an adapter. The error is the name of a claim that it does not mount.
pub fn adapter_location(spec: &InferenceModelSpec, base: &dyn Source, adapter: &ModelSource) -> Result<String, String> {
    let Some(volume) = &adapter.volume else {
        return Ok(source::of(adapter).map(Source::location).unwrap_or_default());
    };
    let claim = &volume.claim_name;
    let folder = match base.mount() {
        Some((_, mount)) if spec.model.claim_name() == Some(claim) => mount.mount_path,
        _ if spec.lora.iter().any(|lora| lora.claim_names.contains(claim)) => format!("{CLAIMS_FOLDER}/{claim}"),
        _ => return Err(claim.clone()),
    };
    Ok(source::folder_in(&folder, volume))
}

impl Builder<'_> {
    pub(super) fn adapter_flag(&self) -> Option<(&'static str, String)> {
        self.plan.lora.as_ref().map(|_| ("lora-modules-file", format!("{LIST_FOLDER}/{ADAPTERS_KEY}")))
    }

    /// An adapter may be on the hub even if the model is not.
    pub(super) fn adapter_variables(&self) -> Vec<EnvVar> {
        self.plan.lora.iter().flat_map(|_| source::hub_env(self.settings)).collect()
    }

    pub(super) fn adapter_volumes(&self) -> Vec<(Volume, VolumeMount)> {
        let Some(lora) = &self.plan.lora else { return Vec::new() };
        // Optional, so that nothing about adapters can keep the base model from starting.
        let secret = SecretVolumeSource {
            secret_name: Some(adapters_secret(self.model)),
            optional: Some(true),
            ..Default::default()
        };
        let (name, mount_path) = (ADAPTERS_VOLUME.to_owned(), LIST_FOLDER.to_owned());
        let list = (
            Volume { name: name.clone(), secret: Some(secret), ..Default::default() },
            VolumeMount { name, mount_path, read_only: Some(true), ..Default::default() },
        );
        let claims = lora.claim_names.iter().enumerate().map(|(index, name)| {
            ClaimRef { name, read_only: true }
                .mount(&format!("{ADAPTERS_VOLUME}-{index}"), &format!("{CLAIMS_FOLDER}/{name}"))
        });
        [list].into_iter().chain(claims).collect()
    }
}
