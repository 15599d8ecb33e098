//! One test's turn at the cluster.

use std::fs;
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::thread;

use serde_json::{Value, json};

use crate::{Cluster, Model, OPERATOR_NAMESPACE, repository};

/// A namespace of its own, and a cluster with no GPUs. Scenes take turns, because nodes belong to no namespace.
pub struct Scene {
    pub cluster: &'static Cluster,
    pub namespace: &'static str,
    _turn: MutexGuard<'static, ()>,
}

impl Scene {
    pub fn new(namespace: &'static str) -> Self {
        static TURN: Mutex<()> = Mutex::new(());
        let turn = TURN.lock().unwrap_or_else(PoisonError::into_inner);
        let cluster = Cluster::shared();
        cluster.create_restricted_namespace(namespace);
        Self { cluster, namespace, _turn: turn }
    }

    #[track_caller]
    pub fn kubectl(&self, arguments: &str) -> String {
        self.cluster.run(&format!("kubectl -n {} {arguments}", self.namespace))
    }

    pub fn try_kubectl(&self, arguments: &str, input: &Value) -> Result<String, String> {
        self.cluster.attempt(&format!("kubectl -n {} {arguments}", self.namespace), &input.to_string())
    }

    #[track_caller]
    pub fn get(&self, what: &str) -> Value {
        serde_json::from_str(&self.kubectl(&format!("get {what} -o json"))).unwrap()
    }

    pub fn add_a10g_node(&self, node: &str, gpus: u32) {
        self.cluster.give_gpus(node, gpus, "NVIDIA-A10G", 23028);
    }

    /// Moves `main` of `repo` to a commit that holds only this config.json, and returns the commit.
    pub fn publish_config(&self, repo: &str, config: &str) -> String {
        let folder = self.cluster.scratch_folder();
        fs::write(folder.join("config.json"), config).unwrap();
        self.cluster.hub.publish(repo, folder).unwrap()
    }

    /// Publishes the shape of a public model, such as `llama-2-70b`.
    pub fn publish_shape(&self, repo: &str, shape: &str) -> String {
        let config = repository().join(format!("planner/tests/configs/{shape}.json"));
        self.publish_config(repo, &fs::read_to_string(config).unwrap())
    }

    /// Applies an InferenceModel of `repo`, with these other fields in its spec.
    #[track_caller]
    pub fn apply(&self, name: &str, repo: &str, fields: Value) -> Model<'_> {
        self.try_apply(name, repo, fields).unwrap()
    }

    pub fn try_apply(&self, name: &str, repo: &str, mut spec: Value) -> Result<Model<'_>, String> {
        spec["model"]["huggingFace"]["repo"] = repo.into();
        let manifest = json!({
            "apiVersion": "shardwright.dev/v1alpha1", "kind": "InferenceModel",
            "metadata": {"name": name}, "spec": spec,
        });
        self.try_kubectl("apply -f -", &manifest).map(|_| self.model(name))
    }

    pub fn model(&self, name: &str) -> Model<'_> {
        Model { scene: self, name: name.to_owned() }
    }

    /// The Deployments, ReplicaSets, pods, Services and EndpointSlices of the namespace.
    pub fn workloads(&self) -> String {
        self.kubectl("get deployments,replicasets,pods,services,endpointslices -o name")
    }

    pub fn operator_log(&self) -> String {
        self.cluster.run(&format!("kubectl -n {OPERATOR_NAMESPACE} logs deployment/shardwright-operator"))
    }
}

impl Drop for Scene {
    fn drop(&mut self) {
        let kubectl = |arguments: &str| {
            let result = self.cluster.attempt(&format!("kubectl -n {} {arguments}", self.namespace), "");
            result.unwrap_or_else(|error| error)
        };
        if thread::panicking() {
            eprintln!("{}", self.cluster.boot_log());
            eprintln!("{}", kubectl("describe inferencemodels,pods"));
            eprintln!("{}", kubectl("logs -l shardwright.dev/model --tail 30"));
            eprintln!(
                "{}",
                kubectl(&format!("-n {OPERATOR_NAMESPACE} logs deployment/shardwright-operator --tail 30"))
            );
        }
        kubectl("delete inferencemodels,deployments,replicasets --all");
        // Pods that run must have let go of their GPUs before the next test. No kubelet will end the others.
        kubectl("delete pods --field-selector spec.nodeName=node-0 --grace-period 1");
        kubectl("delete pods --all --force");
        kubectl("delete nodes --field-selector metadata.name!=node-0");
        if kubectl("get nodes -o name -l nvidia.com/gpu.product").contains("node-0") {
            self.add_a10g_node("node-0", 0);
            kubectl("label node node-0 nvidia.com/gpu.product- nvidia.com/gpu.count- nvidia.com/gpu.memory-");
        }
    }
}
