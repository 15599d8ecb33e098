//! The runtime's container. It gets the whole plan as flags, so that all replicas agree.

use std::collections::BTreeMap;

use k8s_openapi::api::core::v1::{
    Capabilities, Container, ContainerPort, EnvVar, EnvVarSource, HTTPGetAction, Lifecycle, LifecycleHandler, Probe,
    ResourceRequirements, SecretKeySelector, SecurityContext, SleepAction, VolumeMount,
};
use k8s_openapi::apimachinery::pkg::api::resource::Quantity;
use k8s_openapi::apimachinery::pkg::util::intstr::IntOrString;
use shardwright_crds::{Device, Resources, SecretKey};

use super::{Blueprint, PORT, PORT_NAME, unless_empty};
use crate::nodes::GPU_RESOURCE;

pub const CONTAINER: &str = "runtime";
pub(super) const CACHE_FOLDER: &str = "/cache";
const TERMINATION_LOG: &str = "/dev/termination-log";

/// A stopping pod keeps serving for this long, until every proxy has dropped it.
const DEREGISTER_SECONDS: i64 = 3;
const DRAIN_SECONDS: i64 = 25;
pub(super) const SHUTDOWN_SECONDS: i64 = DEREGISTER_SECONDS + DRAIN_SECONDS + 2;

/// Disk for the tokenizer, compiled kernels and logs.
const DISK_BESIDE_WEIGHTS: u64 = 256 << 20;
const CPU_REQUEST: &str = "100m";

impl Blueprint<'_> {
    pub(super) fn container(&self, mounts: Vec<VolumeMount>) -> Container {
        let port = ContainerPort { name: Some(PORT_NAME.to_owned()), container_port: PORT, ..Default::default() };
        let deregister =
            LifecycleHandler { sleep: Some(SleepAction { seconds: DEREGISTER_SECONDS }), ..Default::default() };
        Container {
            name: CONTAINER.to_owned(),
            image: Some(self.settings.runtime_image.clone()),
            args: Some(self.arguments()),
            env: Some(self.environment()),
            ports: Some(vec![port]),
            resources: Some(self.resources()),
            volume_mounts: Some(mounts),
            readiness_probe: Some(probe("/readyz", 2, 3)),
            // /livez answers from the start and follows progress, so loading needs no time limit.
            liveness_probe: Some(probe("/livez", 10, 6)),
            lifecycle: Some(Lifecycle { pre_stop: Some(deregister), ..Default::default() }),
            termination_message_path: Some(TERMINATION_LOG.to_owned()),
            termination_message_policy: Some("FallbackToLogsOnError".to_owned()),
            security_context: Some(SecurityContext {
                allow_privilege_escalation: Some(false),
                read_only_root_filesystem: Some(true),
                capabilities: Some(Capabilities { drop: Some(vec!["ALL".to_owned()]), add: None }),
                ..Default::default()
            }),
            ..Default::default()
        }
    }

    fn arguments(&self) -> Vec<String> {
        let plan = self.plan;
        let mut arguments = vec!["serve".to_owned(), plan.repo.clone()];
        let mut flag = |name: &str, value: &dyn ToString| arguments.extend([format!("--{name}"), value.to_string()]);
        flag("revision", &plan.commit);
        flag("device", &if self.spec.device == Device::Cuda { "cuda" } else { "cpu" });
        flag("shards", &plan.shards);
        if let Some(fraction) = &plan.memory_fraction {
            flag("memory-fraction", fraction);
        }
        flag("max-context", &plan.max_context_tokens);
        flag("min-concurrent-sequences", &plan.min_concurrent_sequences);
        flag("max-batch-tokens", &plan.max_batch_tokens);
        flag("max-batch-sequences", &plan.max_batch_sequences);
        flag("host", &"0.0.0.0");
        flag("port", &PORT);
        for name in self.served_names() {
            flag("served-model-name", &name);
        }
        flag("drain-timeout", &DRAIN_SECONDS);
        flag("termination-log", &TERMINATION_LOG);
        arguments
    }

    fn served_names(&self) -> Vec<String> {
        let mut names = self.spec.served_model_names.clone();
        if names.is_empty() {
            names = vec![self.name().to_owned(), self.plan.repo.clone()];
        }
        names.dedup();
        names
    }

    fn environment(&self) -> Vec<EnvVar> {
        let plain = |name: &str, value: &str| EnvVar { name: name.into(), value: Some(value.into()), value_from: None };
        let mut variables = vec![
            plain("HOME", CACHE_FOLDER),
            plain("XDG_CACHE_HOME", CACHE_FOLDER),
            plain("HF_HOME", &format!("{CACHE_FOLDER}/huggingface")),
            plain("HF_ENDPOINT", &self.settings.hub_endpoint),
        ];
        variables.extend(self.spec.model.hugging_face.token_secret_ref.as_ref().map(token_variable));

        let users = &self.spec.pod.env;
        variables.retain(|ours| users.iter().all(|theirs| theirs.name != ours.name));
        variables.extend_from_slice(users);
        variables
    }

    fn resources(&self) -> ResourceRequirements {
        let Resources { mut requests, mut limits } = self.spec.pod.resources.clone().unwrap_or_default();
        let planned = BTreeMap::from([
            ("cpu", Quantity(CPU_REQUEST.to_owned())),
            ("memory", rounded_up(self.plan.host_memory_bytes)),
            ("ephemeral-storage", rounded_up(self.plan.download_bytes.saturating_add(DISK_BESIDE_WEIGHTS))),
        ]);
        // As in any pod, a limit without a request is also the request.
        for (resource, amount) in planned.into_iter().filter(|(resource, _)| !limits.contains_key(*resource)) {
            requests.entry(resource.to_owned()).or_insert(amount);
        }
        if self.spec.device == Device::Cuda {
            for list in [&mut requests, &mut limits] {
                list.insert(GPU_RESOURCE.to_owned(), Quantity(self.plan.shards.to_string()));
            }
        }
        ResourceRequirements { requests: unless_empty(requests), limits: unless_empty(limits), claims: None }
    }
}

fn token_variable(secret: &SecretKey) -> EnvVar {
    let SecretKey { name, key, optional } = secret.clone();
    let selector = SecretKeySelector { name, key, optional: Some(optional) };
    let source = EnvVarSource { secret_key_ref: Some(selector), ..Default::default() };
    EnvVar { name: "HF_TOKEN".to_owned(), value: None, value_from: Some(source) }
}

fn probe(path: &str, period_seconds: i32, failure_threshold: i32) -> Probe {
    let port = IntOrString::String(PORT_NAME.to_owned());
    Probe {
        http_get: Some(HTTPGetAction { path: Some(path.to_owned()), port, ..Default::default() }),
        period_seconds: Some(period_seconds),
        timeout_seconds: Some(5),
        failure_threshold: Some(failure_threshold),
        ..Default::default()
    }
}

/// To whole MiB, spelled as the API server will store it.
fn rounded_up(bytes: u64) -> Quantity {
    let mib = bytes.div_ceil(1 << 20);
    Quantity(if mib.is_multiple_of(1024) { format!("{}Gi", mib / 1024) } else { format!("{mib}Mi") })
}
