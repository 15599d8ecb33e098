//! What a pod reads from and may write to.

use k8s_openapi::api::core::v1::{EmptyDirVolumeSource, Volume, VolumeMount};
use shardwright_crds::Device;

use super::Builder;
use crate::names::SCRATCH_FOLDER;

impl Builder<'_> {
    pub(super) fn volumes(&self) -> (Vec<Volume>, Vec<VolumeMount>) {
        let mut volumes = vec![empty_dir("cache", SCRATCH_FOLDER, None), empty_dir("tmp", "/tmp", None)];
        // NCCL needs more than the 64 MB that a container gets by default.
        if self.spec.device == Device::Cuda && (self.plan.shards > 1 || self.plan.spans_nodes()) {
            volumes.push(empty_dir("shm", "/dev/shm", Some("Memory")));
        }
        volumes.extend(self.source.mount());
        volumes.extend(self.draft_volume());
        volumes.extend(self.api_key_volume());
        volumes.extend(self.adapter_volumes());
        with_each_claim_once(volumes)
    }
}

/// The kubelet may wait for ever on a pod that has one claim as two volumes. One volume can be mounted twice.
fn with_each_claim_once(wanted: Vec<(Volume, VolumeMount)>) -> (Vec<Volume>, Vec<VolumeMount>) {
    let claim = |volume: &Volume| Some(volume.persistent_volume_claim.as_ref()?.claim_name.clone());
    let (mut volumes, mut mounts) = (Vec::<Volume>::new(), Vec::new());
    for (volume, mut mount) in wanted {
        match volumes.iter().find(|earlier| claim(earlier).is_some() && claim(earlier) == claim(&volume)) {
            Some(earlier) => mount.name.clone_from(&earlier.name),
            None => volumes.push(volume),
        }
        mounts.push(mount);
    }
    (volumes, mounts)
}

fn empty_dir(name: &str, path: &str, medium: Option<&str>) -> (Volume, VolumeMount) {
    let source = EmptyDirVolumeSource { medium: medium.map(str::to_owned), ..Default::default() };
    let mount = VolumeMount { name: name.to_owned(), mount_path: path.to_owned(), ..Default::default() };
    (Volume { name: name.to_owned(), empty_dir: Some(source), ..Default::default() }, mount)
}
