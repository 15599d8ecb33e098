//! A program that writes an `InferenceModel` and reads its status.

use std::collections::BTreeMap;
use std::fmt::Debug;

use k8s_openapi::NamespaceResourceScope;
use k8s_openapi::api::core::v1::{
    Affinity, EnvVar, LocalObjectReference, NodeSelectorTerm, Toleration, TopologySpreadConstraint,
};
use k8s_openapi::apiextensions_apiserver::pkg::apis::apiextensions::v1::CustomResourceDefinition;
use k8s_openapi::apimachinery::pkg::api::resource::Quantity;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::{Condition, ObjectMeta};
use k8s_openapi::apimachinery::pkg::util::intstr::IntOrString;
use kube::core::object::{HasSpec, HasStatus};
use kube::{CustomResourceExt, Resource};
use schemars::JsonSchema;
use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::json;
use shardwright_crds::{
    Batch, Cache, Device, Gpu, GpuRequest, HuggingFace, InferenceModel, InferenceModelSpec, InferenceModelStatus,
    InspectedSource, KvCacheDtype, Measurement, ModelSource, Plan, PodSettings, Quantization, REPLAN_ANNOTATION,
    RankMemory, Resources, Rollout, SecretKey, Volume, definition,
};

const _TRAITS: fn() = || {
    implements!([InferenceModel]: Clone + Debug + Serialize + DeserializeOwned + JsonSchema + Send + Sync);
    implements!([InferenceModel]: Resource<DynamicType = (), Scope = NamespaceResourceScope> + CustomResourceExt);
    implements!([InferenceModel]: HasSpec<Spec = InferenceModelSpec> + HasStatus<Status = InferenceModelStatus>);
    implements!([
        Batch, Cache, Device, Gpu, GpuRequest, HuggingFace, InferenceModelSpec, InferenceModelStatus, InspectedSource,
        KvCacheDtype, Measurement, ModelSource, Plan, PodSettings, Quantization, RankMemory, Resources, Rollout,
        SecretKey, Volume
    ]: Clone + Debug + PartialEq + Serialize + DeserializeOwned + JsonSchema + Send + Sync);
    implements!([Cache, Gpu, HuggingFace, InspectedSource, Measurement, ModelSource, SecretKey, Volume]: Eq);
    implements!([Batch, Device, KvCacheDtype, Quantization, RankMemory]: Copy + Eq);
    implements!([Batch, Device, InferenceModelStatus, PodSettings, Resources, Rollout]: Default);
    implements!([GpuRequest]: Ord);
};

const _SPEC_FIELDS: () = {
    has_fields!(InferenceModel { metadata: ObjectMeta, spec: InferenceModelSpec, status: Option<InferenceModelStatus> });
    has_fields!(InferenceModelSpec {
        model: ModelSource,
        device: Device,
        replicas: i32,
        shards: Option<u32>,
        memory_fraction: Option<f64>,
        max_context_tokens: Option<u32>,
        min_concurrent_sequences: Option<u32>,
        quantization: Option<Quantization>,
        kv_cache_dtype: Option<KvCacheDtype>,
        batch: Option<Batch>,
        served_model_names: Vec<String>,
        gpu: Option<Gpu>,
        api_key_secret_ref: Option<SecretKey>,
        rollout: Option<Rollout>,
        runtime_image: Option<String>,
        pod: PodSettings,
    });
    has_fields!(ModelSource { hugging_face: Option<HuggingFace>, volume: Option<Volume> });
    has_fields!(HuggingFace { repo: String, revision: String, token_secret_ref: Option<SecretKey>, cache: Option<Cache> });
    has_fields!(Cache { claim_name: String });
    has_fields!(Volume { claim_name: String, path: String });
    has_fields!(SecretKey { name: String, key: String, optional: bool });
    has_fields!(Batch { max_tokens: Option<u32>, max_sequences: Option<u32> });
    has_fields!(Gpu { r#type: String, per_node: Option<u32>, memory: Option<String> });
    has_fields!(Rollout {
        max_surge: Option<IntOrString>,
        max_unavailable: Option<IntOrString>,
        drain_seconds: Option<u32>,
    });
    has_fields!(PodSettings {
        node_selector: BTreeMap<String, String>,
        tolerations: Vec<Toleration>,
        affinity: Option<Affinity>,
        topology_spread_constraints: Vec<TopologySpreadConstraint>,
        resources: Option<Resources>,
        env: Vec<EnvVar>,
        pod_labels: BTreeMap<String, String>,
        pod_annotations: BTreeMap<String, String>,
        service_account_name: Option<String>,
        priority_class_name: Option<String>,
        runtime_class_name: Option<String>,
        image_pull_secrets: Vec<LocalObjectReference>,
    });
    has_fields!(Resources { requests: BTreeMap<String, Quantity>, limits: BTreeMap<String, Quantity> });
};

const _STATUS_FIELDS: () = {
    has_fields!(InferenceModelStatus {
        observed_generation: Option<i64>,
        endpoint: Option<String>,
        replicas: i32,
        ready_replicas: i32,
        selector: Option<String>,
        plan: Option<Plan>,
        source: Option<InspectedSource>,
        measurements: Vec<Measurement>,
        observed_replan: Option<String>,
        conditions: Vec<Condition>,
    });
    has_fields!(Plan {
        summary: String,
        version: u32,
        runtime_image: String,
        commit: Option<String>,
        revision_digest: String,
        spec_digest: String,
        shards: u32,
        gpu_product: Option<String>,
        gpu_request: Option<GpuRequest>,
        node_selector_terms: Vec<NodeSelectorTerm>,
        measurement: Option<Measurement>,
        memory_fraction: Option<f64>,
        max_context_tokens: u64,
        min_concurrent_sequences: u64,
        max_batch_tokens: u64,
        max_batch_sequences: u64,
        kv_cache_tokens: u64,
        ranks: Vec<RankMemory>,
        host_memory_bytes: u64,
        download_bytes: u64,
    });
    has_fields!(RankMemory {
        weight_bytes: u64,
        kv_cache_bytes: u64,
        workspace_bytes: u64,
        reserve_bytes: u64,
        budget_bytes: u64,
    });
    has_fields!(GpuRequest { name: String, device_selector: Option<String> });
    has_fields!(InspectedSource { digest: String, commit: Option<String>, config: String });
    has_fields!(Measurement { gpu_product: String, gpu_bytes: u64, extra_overhead_bytes: u64 });
};

/// With no wildcard, as a user may have written it: a new variant would break it.
const _VARIANTS: fn(Device, Quantization, KvCacheDtype) =
    |(Device::Cuda | Device::Cpu),
     (Quantization::Int8 | Quantization::Int4),
     (KvCacheDtype::Auto | KvCacheDtype::Fp8)| ();

#[test]
fn a_program_builds_a_resource() {
    let source = json!({"huggingFace": {"repo": "org/model", "cache": {"claimName": "models"}}});
    let mut spec: InferenceModelSpec = serde_json::from_value(json!({"model": source})).unwrap();
    assert_eq!((spec.device, spec.replicas), (Device::Cuda, 1));
    assert_eq!(ModelSource::claim_name(&spec.model), Some("models"));

    spec.quantization = Some(Quantization::Int4);
    spec.batch = Some(Batch { max_tokens: Some(512), ..Default::default() });
    spec.rollout = Some(Rollout { drain_seconds: Some(5), ..Default::default() });
    let resources = Resources { limits: [("cpu".into(), Quantity("2".into()))].into(), ..Default::default() };
    spec.pod = PodSettings { resources: Some(resources), ..Default::default() };
    let mut model = InferenceModel::new("llama", spec);
    model.status = Some(InferenceModelStatus { ready_replicas: 1, ..Default::default() });

    let written = serde_json::to_value(&model).unwrap();
    assert_eq!(written["apiVersion"], "shardwright.dev/v1alpha1");
    assert_eq!(written["spec"]["quantization"], "int4");
    assert_eq!(written["spec"]["batch"]["maxTokens"], 512);
    assert_eq!(written["spec"]["rollout"]["drainSeconds"], 5);
    assert_eq!(written["spec"]["resources"]["limits"]["cpu"], "2");
    assert_eq!(written["status"]["readyReplicas"], 1);
}

#[test]
fn a_program_installs_the_definition() {
    let definition: CustomResourceDefinition = definition();
    assert_eq!(definition.metadata.name.unwrap(), "inferencemodels.shardwright.dev");
    assert_eq!(definition.spec.names.kind, "InferenceModel");
    assert_eq!(REPLAN_ANNOTATION, "shardwright.dev/replan");
}
