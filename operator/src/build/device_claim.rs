//! Asks for GPUs through DRA.

use k8s_openapi::api::core::v1::PodResourceClaim;
use k8s_openapi::api::resource::v1beta2::{
    CELDeviceSelector, DeviceClaim, DeviceRequest, DeviceSelector, ExactDeviceRequest, ResourceClaimSpec,
    ResourceClaimTemplateSpec,
};
use kube::api::ObjectMeta;

use super::{Builder, labels, owned_metadata};
use crate::digest::digest;
use crate::owned::ResourceClaimTemplate;

const DEVICE_CLAIM: &str = "gpus";

impl Builder<'_> {
    pub fn claim_template(&self) -> Option<ResourceClaimTemplate> {
        let gpus = self.plan.gpu_request.as_ref()?;
        let selector = CELDeviceSelector { expression: gpus.device_selector.clone()? };
        let exactly = ExactDeviceRequest {
            device_class_name: gpus.name.clone(),
            allocation_mode: Some("ExactCount".to_owned()),
            count: Some(self.plan.shards.into()),
            selectors: Some(vec![DeviceSelector { cel: Some(selector) }]),
            ..Default::default()
        };
        let request = DeviceRequest { name: DEVICE_CLAIM.to_owned(), exactly: Some(exactly), ..Default::default() };
        let devices = DeviceClaim { requests: Some(vec![request]), ..Default::default() };
        let spec = ResourceClaimTemplateSpec {
            metadata: Some(ObjectMeta { labels: Some(labels(self.model)), ..Default::default() }),
            spec: ResourceClaimSpec { devices: Some(devices) },
        };
        Some(ResourceClaimTemplate::new(owned_metadata(self.model, &self.claim_template_name()), spec))
    }

    pub(super) fn pod_claim(&self) -> Option<PodResourceClaim> {
        self.plan.gpu_request.as_ref()?.device_selector.as_ref().map(|_| PodResourceClaim {
            name: DEVICE_CLAIM.to_owned(),
            resource_claim_template_name: Some(self.claim_template_name()),
            resource_claim_name: None,
        })
    }

    /// A template cannot be edited, and pods of an earlier plan may still need theirs.
    fn claim_template_name(&self) -> String {
        format!("{}-{:.8}", self.name(), digest(&(&self.plan.gpu_request, self.plan.shards)))
    }
}
