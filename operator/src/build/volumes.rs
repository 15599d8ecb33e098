//! What a pod reads from and may write to.

use k8s_openapi::api::core::v1::{EmptyDirVolumeSource, Volume, VolumeMount};
use shardwright_crds::Device;

use super::Builder;
use crate::names::SCRATCH_FOLDER;

impl Builder<'_> {
    pub(super) fn volumes(&self) -> Vec<(Volume, VolumeMount)> {
        let mut volumes = vec![empty_dir("cache", SCRATCH_FOLDER, None), empty_dir("tmp", "/tmp", None)];
        // NCCL needs more than the 64 MB that a container gets by default.
        if self.spec.device == Device::Cuda && (self.plan.shards > 1 || self.plan.spans_nodes()) {
            volumes.push(empty_dir("shm", "/dev/shm", Some("Memory")));
        }
        volumes.extend(self.source.mount());
        volumes.extend(self.api_key_volume());
        volumes.extend(self.adapter_volumes());
        volumes
    }
}

fn empty_dir(name: &str, path: &str, medium: Option<&str>) -> (Volume, VolumeMount) {
    let source = EmptyDirVolumeSource { medium: medium.map(str::to_owned), ..Default::default() };
    let mount = VolumeMount { name: name.to_owned(), mount_path: path.to_owned(), ..Default::default() };
    (Volume { name: name.to_owned(), empty_dir: Some(source), ..Default::default() }, mount)
}
