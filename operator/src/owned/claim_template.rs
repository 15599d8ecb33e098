//! `ResourceClaimTemplate` of `resource.k8s.io/v1`.
//!
//! k8s-openapi is built here for Kubernetes 1.33, which has this kind only as v1beta2. The fields that we set are the
//! same in v1, so this type has v1beta2's spec under v1's name.

use k8s_openapi::api::resource::v1beta2::ResourceClaimTemplateSpec;
use k8s_openapi::{Metadata, NamespaceResourceScope, Resource};
use kube::api::{ObjectMeta, TypeMeta};
use serde::{Deserialize, Serialize};

pub const DRA_API_VERSION: &str = "resource.k8s.io/v1";

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct ResourceClaimTemplate {
    /// Written but never read, since the items of a list lack it.
    #[serde(flatten, skip_deserializing, default = "TypeMeta::resource::<ResourceClaimTemplate>")]
    types: TypeMeta,
    metadata: ObjectMeta,
    spec: ResourceClaimTemplateSpec,
}

impl ResourceClaimTemplate {
    pub fn new(metadata: ObjectMeta, spec: ResourceClaimTemplateSpec) -> Self {
        Self { types: TypeMeta::resource::<Self>(), metadata, spec }
    }
}

impl Resource for ResourceClaimTemplate {
    const API_VERSION: &str = DRA_API_VERSION;
    const GROUP: &str = "resource.k8s.io";
    const KIND: &str = "ResourceClaimTemplate";
    const VERSION: &str = "v1";
    const URL_PATH_SEGMENT: &str = "resourceclaimtemplates";
    type Scope = NamespaceResourceScope;
}

impl Metadata for ResourceClaimTemplate {
    type Ty = ObjectMeta;

    fn metadata(&self) -> &ObjectMeta {
        &self.metadata
    }

    fn metadata_mut(&mut self) -> &mut ObjectMeta {
        &mut self.metadata
    }
}
