//! The runtime's container. It gets the whole plan, so that all replicas agree.

use k8s_openapi::api::core::v1::{
    Container, ContainerPort, EnvVar, HTTPGetAction, Lifecycle, LifecycleHandler, Probe, SleepAction, VolumeMount,
};
use k8s_openapi::apimachinery::pkg::util::intstr::IntOrString;
use kube::api::ObjectMeta;
use shardwright_crds::{Device, InferenceModelSpec};
use shardwright_protocol::PlanDocument;

use super::security::restricted_container;
use super::{Builder, PORT_NAME, TERMINATION_LOG, chat, name_of};
use crate::names::{PORT, RUNTIME_CONTAINER, SCRATCH_FOLDER};
use crate::plan_v1::{FLAGS_VERSION, sizing_flags};
use crate::source::Source;
use crate::{env, precision, speculation, task};

/// A stopping pod gets SIGTERM only after this long, when every proxy has dropped it. A client that is then told to
/// reconnect reaches another pod.
const DEREGISTER_SECONDS: i64 = 5;
/// Enough for a long answer. A pod exits as soon as its last client has left.
const DRAIN_SECONDS: u32 = 300;
/// For the last responses to reach their clients.
const FLUSH_SECONDS: i64 = 3;
const NAME_FLAG: &str = "served-model-name";

/// The names of the base model.
pub fn served_names(model: &ObjectMeta, spec: &InferenceModelSpec, source: &dyn Source) -> Vec<String> {
    let mut names = spec.served_model_names.clone();
    if names.is_empty() {
        names = [name_of(model)].into_iter().chain(source.served_name()).map(str::to_owned).collect();
    }
    names.dedup();
    names
}

/// The same, from a container that was built earlier.
pub fn served_names_of(container: &Container) -> Vec<String> {
    let arguments = container.args.as_deref().unwrap_or_default();
    let pairs = arguments.windows(2).filter(|pair| pair[0].strip_prefix("--") == Some(NAME_FLAG));
    pairs.map(|pair| pair[1].clone()).collect()
}

impl Builder<'_> {
    pub(super) fn container(&self, mounts: Vec<VolumeMount>) -> Container {
        let port = ContainerPort { name: Some(PORT_NAME.to_owned()), container_port: PORT, ..Default::default() };
        let deregister =
            LifecycleHandler { sleep: Some(SleepAction { seconds: DEREGISTER_SECONDS }), ..Default::default() };
        Container {
            args: Some(self.arguments()),
            env: Some(self.environment()),
            ports: Some(vec![port]),
            resources: Some(self.resources()),
            volume_mounts: Some(mounts),
            readiness_probe: Some(probe("/readyz", 2, 3)),
            // /livez answers from the start, and the runtime exits if loading stalls, so no startup probe is needed.
            liveness_probe: Some(probe("/livez", 10, 6)),
            lifecycle: Some(Lifecycle { pre_stop: Some(deregister), ..Default::default() }),
            ..restricted_container(RUNTIME_CONTAINER, &self.plan.runtime_image, &self.spec.pod)
        }
    }

    pub(super) fn shutdown_seconds(&self) -> i64 {
        DEREGISTER_SECONDS + i64::from(self.drain_seconds()) + FLUSH_SECONDS
    }

    fn drain_seconds(&self) -> u32 {
        self.spec.rollout.as_ref().and_then(|rollout| rollout.drain_seconds).unwrap_or(DRAIN_SECONDS)
    }

    fn arguments(&self) -> Vec<String> {
        let mut arguments = vec!["serve".to_owned(), self.source.location()];
        let mut flags = Vec::from_iter(self.plan.commit.clone().map(|commit| ("revision", commit)));
        let device = ("device", if self.spec.device == Device::Cuda { "cuda" } else { "cpu" }.to_owned());
        let document = self.plan_document();
        if document.version == FLAGS_VERSION {
            // The order is part of the pod template, so changing it would replace the pods.
            flags.extend([("plan-version", document.version.to_string()), device]);
            flags.extend(sizing_flags(&document));
            flags.push(("host", "0.0.0.0".to_owned()));
        } else {
            flags.extend([device, ("plan", document.to_string()), ("host", "::".to_owned())]);
        }
        flags.push(("port", PORT.to_string()));
        flags.extend(served_names(self.model, self.spec, self.source).into_iter().map(|name| (NAME_FLAG, name)));
        flags.extend(self.draft_flags());
        flags.extend(self.adapter_flag());
        flags.push(("drain-timeout", self.drain_seconds().to_string()));
        flags.push(("termination-log", TERMINATION_LOG.to_owned()));
        arguments.extend(flags.into_iter().flat_map(|(name, value)| [format!("--{name}"), value]));
        arguments.extend(chat::arguments(self.spec));
        arguments
    }

    fn plan_document(&self) -> PlanDocument {
        let plan = self.plan;
        PlanDocument {
            speculation: speculation::config(plan),
            version: plan.version,
            task: plan.task.map(task::to_planner).unwrap_or_default(),
            shards: plan.shards,
            memory_fraction: plan.memory_fraction,
            max_context_tokens: plan.max_context_tokens,
            min_concurrent_sequences: plan.min_concurrent_sequences,
            max_batch_tokens: plan.max_batch_tokens,
            max_batch_sequences: plan.max_batch_sequences,
            quantization: precision::quantization(self.spec),
            kv_cache_dtype: precision::kv_cache_dtype(self.spec),
            max_loras: plan.lora.as_ref().and_then(|lora| lora.max_loras),
            max_lora_rank: plan.lora.as_ref().and_then(|lora| lora.max_lora_rank),
        }
    }

    fn environment(&self) -> Vec<EnvVar> {
        let mut variables = vec![env::plain("HOME", SCRATCH_FOLDER), env::plain("XDG_CACHE_HOME", SCRATCH_FOLDER)];
        variables.extend(self.source.env(self.settings));
        for added in [self.draft_variables(), self.adapter_variables()].concat() {
            if variables.iter().all(|each| each.name != added.name) {
                variables.push(added);
            }
        }
        variables.extend(self.api_key_variables());
        variables.extend(chat::variable(self.spec));
        variables.extend(self.mps_limit());

        let users = &self.spec.pod.env;
        variables.retain(|ours| users.iter().all(|theirs| theirs.name != ours.name));
        variables.extend_from_slice(users);
        variables
    }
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
