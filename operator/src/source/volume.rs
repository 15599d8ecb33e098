//! `model.volume`: a folder on a PersistentVolumeClaim.

use k8s_openapi::api::core::v1::{Volume, VolumeMount};
use shardwright_crds::{self as crds, Plan};

use super::reading::Reading;
use super::traits::{Clients, ConfigAccess, Source};
use crate::claim::ClaimRef;
use crate::digest::digest;

const MOUNT_PATH: &str = "/volume";

/// The folder of `volume`, with its claim mounted at `mount_path`.
pub fn folder_in(mount_path: &str, volume: &crds::Volume) -> String {
    format!("{mount_path}/{}", volume.path.trim_matches('/')).trim_end_matches('/').to_owned()
}

impl Source for crds::Volume {
    fn location(&self) -> String {
        folder_in(MOUNT_PATH, self)
    }

    /// The whole volume is mounted, because a model's files may be links that lead out of its folder.
    fn mount(&self) -> Option<(Volume, VolumeMount)> {
        Some(self.claim()?.mount("model", MOUNT_PATH))
    }

    fn claim(&self) -> Option<ClaimRef<'_>> {
        Some(ClaimRef { name: &self.claim_name, read_only: true })
    }

    fn revision_digest(&self, replan: Option<&str>) -> String {
        // Stored digests are of `[hub, volume, replan]`.
        digest(&((), self, replan))
    }

    fn needs_download(&self, _: &Plan, _: Option<&Plan>) -> bool {
        false
    }

    fn config_access(&self, _: Option<&str>, _: Reading, _: Clients) -> ConfigAccess {
        ConfigAccess::Job
    }
}
