//! The PersistentVolumeClaim that a model's pods mount, and what it means for where they can run.

use std::time::Duration;

use k8s_openapi::api::core::v1::{
    NodeSelector, PersistentVolume, PersistentVolumeClaim, PersistentVolumeClaimVolumeSource, Volume, VolumeMount,
};
use kube::{Api, Client};
use shardwright_planner::Bytes;

use crate::quantity;
use crate::reason::{Cause, Reason, Unplanned};

/// Claims are not watched, so a failure is polled.
const RETRY: Duration = Duration::from_secs(10);

/// CSI drivers of shared file systems and buckets. Kubernetes demands a size for their claims, which they ignore.
const UNSIZED_DRIVERS: [&str; 5] =
    ["efs.csi.aws.com", "s3.csi.aws.com", "gcsfuse.csi.storage.gke.io", "blob.csi.azure.com", "nfs.csi.k8s.io"];

/// A claim as a source names it.
#[derive(Clone, Copy)]
pub struct ClaimRef<'a> {
    pub name: &'a str,
    /// Set if the claim holds the model itself. Otherwise it is a cache, which pods write to.
    pub read_only: bool,
}

/// A claim as it is in the cluster.
#[derive(Debug)]
pub struct Claim {
    pub name: String,
    pub access: Access,
    /// The volume's node affinity, if it has one.
    pub nodes: Option<NodeSelector>,
    /// How much pods can download to it. `None` if they only read it, or if its size limits nothing.
    pub capacity: Option<Bytes>,
}

/// Who can mount the claim at one time, by its access modes. From the most to the fewest.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Access {
    AnyNode,
    OneNode,
    OnePod,
}

impl ClaimRef<'_> {
    pub fn mount(self, volume_name: &str, path: &str) -> (Volume, VolumeMount) {
        let (name, read_only) = (volume_name.to_owned(), self.read_only.then_some(true));
        let source = PersistentVolumeClaimVolumeSource { claim_name: self.name.to_owned(), read_only };
        let volume = Volume { name: name.clone(), persistent_volume_claim: Some(source), ..Default::default() };
        (volume, VolumeMount { name, mount_path: path.to_owned(), read_only, ..Default::default() })
    }
}

impl Claim {
    /// Fails if the claim is missing, or if `replicas` pods could not all mount it.
    pub async fn get(
        reference: Option<ClaimRef<'_>>,
        replicas: i32,
        client: &Client,
        namespace: &str,
    ) -> Result<Option<Self>, Unplanned> {
        let Some(ClaimRef { name, read_only }) = reference else { return Ok(None) };
        let failed = |error| Cause::not_fetched(&format!("The claim {name}"), error).retry_after(RETRY);
        let claims = Api::<PersistentVolumeClaim>::namespaced(client.clone(), namespace);
        let Some(claim) = claims.get_opt(name).await.map_err(failed)?.and_then(|claim| claim.spec) else {
            let reason = if read_only { Reason::ModelNotFound } else { Reason::InvalidSpec };
            return Err(reason.because(format!("PersistentVolumeClaim {name} does not exist.")).retry_after(RETRY));
        };

        let allows = |mode: &str| claim.access_modes.iter().flatten().any(|allowed| allowed == mode);
        let access = match allows("ReadWriteMany") || (read_only && allows("ReadOnlyMany")) {
            true => Access::AnyNode,
            false if allows("ReadWriteOncePod") => Access::OnePod,
            false => Access::OneNode,
        };
        if access == Access::OnePod && replicas > 1 {
            let message = format!(
                "The claim {name} is ReadWriteOncePod, so replicas cannot exceed 1, nor can scaling.maxReplicas."
            );
            return Err(Reason::InvalidSpec.because(message).retry_after(RETRY));
        }
        let volume = match claim.volume_name.as_deref().filter(|volume| !volume.is_empty()) {
            Some(volume) => Api::<PersistentVolume>::all(client.clone()).get_opt(volume).await.map_err(failed)?,
            None => None,
        };
        let volume = volume.and_then(|volume| volume.spec).unwrap_or_default();
        let is_unsized = volume.nfs.is_some() || volume.csi.is_some_and(|csi| UNSIZED_DRIVERS.contains(&&*csi.driver));
        // The request is the larger while the volume is being made or expanded.
        let sizes = [volume.capacity, claim.resources.and_then(|resources| resources.requests)];
        let sizes = sizes.iter().flatten().filter_map(|amounts| quantity::parse(&amounts.get("storage")?.0));
        let capacity = sizes.map(|size| Bytes(size as u64)).max().filter(|_| !read_only && !is_unsized);
        let nodes = volume.node_affinity.and_then(|affinity| affinity.required);
        Ok(Some(Self { name: name.to_owned(), access, nodes, capacity }))
    }

    pub fn check_room(&self, download: Bytes) -> Result<(), Cause> {
        let Some(capacity) = self.capacity.filter(|capacity| *capacity < download) else { return Ok(()) };
        let message =
            format!("The download takes {download}, but the claim {} holds {capacity}. Enlarge it.", self.name);
        Err(Reason::InsufficientDisk.because(message))
    }
}
