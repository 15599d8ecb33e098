//! One test's use of the shared cluster, and the clean-up after it.

use std::path::Path;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::thread;

use serde_json::{Value, json};

use crate::{CHART, Client, Cluster, Model, OPERATOR_NAMESPACE, manifest};

/// A namespace of its own, and a cluster with no GPUs. Only one exists at a time, because nodes belong to no namespace.
pub struct TestEnv {
    pub cluster: &'static Cluster,
    pub namespace: &'static str,
    has_upgraded: AtomicBool,
    _turn: MutexGuard<'static, ()>,
}

impl TestEnv {
    pub fn new(namespace: &'static str) -> Self {
        Self::on(Cluster::shared(), namespace)
    }

    pub fn on(cluster: &'static Cluster, namespace: &'static str) -> Self {
        static TURN: Mutex<()> = Mutex::new(());
        let turn = TURN.lock().unwrap_or_else(PoisonError::into_inner);
        cluster.create_restricted_namespace(namespace);
        Self { cluster, namespace, has_upgraded: AtomicBool::new(false), _turn: turn }
    }

    /// Upgrades the release with these flags for helm, until the test ends.
    pub fn upgrade(&self, flags: &str) {
        self.has_upgraded.store(true, Relaxed);
        self.cluster.install_chart(CHART, flags);
    }

    /// Upgrades the release to have a gateway, and these other flags.
    pub fn enable_gateway(&self, flags: &str) -> Client {
        self.upgrade(&format!("--set gateway.enabled=true {flags}"));
        self.kubectl(&format!("-n {OPERATOR_NAMESPACE} rollout status deployment/shardwright-gateway --timeout 3m"));
        self.cluster.gateway()
    }

    #[track_caller]
    pub fn create(&self, manifest: Value) {
        self.try_kubectl("create -f -", &manifest).unwrap();
    }

    /// Makes a node that has no kubelet, from a manifest of [`crate::nodes`].
    pub fn add_node(&self, manifest: Value) {
        let name = manifest["metadata"]["name"].as_str().unwrap().to_owned();
        self.create(manifest);
        self.kubectl(&format!("taint node {name} node.kubernetes.io/not-ready-"));
    }

    /// A claim with this access mode, bound to a folder of `node`.
    pub fn add_claim(&self, name: &str, mode: &str, node: &str, folder: &Path) {
        self.cluster.run(&format!("chmod -R a+rX {}", folder.display()));
        let (volume, size) = (format!("{}-{name}", self.namespace), json!({"storage": "1Gi"}));
        let on_node =
            json!({"matchExpressions": [{"key": "kubernetes.io/hostname", "operator": "In", "values": [node]}]});
        self.create(json!({
            "apiVersion": "v1", "kind": "PersistentVolume", "metadata": {"name": volume},
            "spec": {
                "accessModes": [mode], "capacity": size, "local": {"path": folder},
                "nodeAffinity": {"required": {"nodeSelectorTerms": [on_node]}},
            },
        }));
        self.create(json!({
            "apiVersion": "v1", "kind": "PersistentVolumeClaim", "metadata": {"name": name},
            "spec": {"accessModes": [mode], "resources": {"requests": size}, "volumeName": volume},
        }));
    }

    /// Creates an unrelated pod that holds GPUs of `node`.
    pub fn occupy(&self, name: &str, node: &str, gpus: u32) {
        let confined = json!({
            "allowPrivilegeEscalation": false, "runAsNonRoot": true, "capabilities": {"drop": ["ALL"]},
            "seccompProfile": {"type": "RuntimeDefault"},
        });
        let resources = json!({"limits": {"nvidia.com/gpu": gpus}});
        let container =
            json!({"name": "job", "image": "localhost/job", "resources": resources, "securityContext": confined});
        let spec = json!({"nodeName": node, "containers": [container]});
        self.create(json!({"apiVersion": "v1", "kind": "Pod", "metadata": {"name": name}, "spec": spec}));
    }

    #[track_caller]
    pub fn kubectl(&self, arguments: &str) -> String {
        self.cluster.run(&format!("kubectl -n {} {arguments}", self.namespace))
    }

    pub fn try_kubectl(&self, arguments: &str, input: &Value) -> Result<String, String> {
        self.cluster.try_run(&format!("kubectl -n {} {arguments}", self.namespace), &input.to_string())
    }

    #[track_caller]
    pub fn get(&self, what: &str) -> Value {
        self.cluster.get(self.namespace, what)
    }

    pub fn add_a10g_node(&self, node: &str, gpus: u32) {
        self.cluster.advertise_gpus(node, gpus, "NVIDIA-A10G", 23028);
    }

    /// Applies an InferenceModel of `repo`, with these other fields in its spec.
    #[track_caller]
    pub fn apply(&self, name: &str, repo: &str, fields: Value) -> Model<'_> {
        self.try_apply(name, repo, fields).unwrap()
    }

    pub fn try_apply(&self, name: &str, repo: &str, mut spec: Value) -> Result<Model<'_>, String> {
        spec["model"]["huggingFace"]["repo"] = repo.into();
        self.try_apply_spec(name, spec)
    }

    pub fn try_apply_spec(&self, name: &str, spec: Value) -> Result<Model<'_>, String> {
        let manifest = manifest(name, spec);
        self.try_kubectl("apply -f -", &manifest).map(|_| self.model(name))
    }

    pub fn model(&self, name: &str) -> Model<'_> {
        Model { cluster: self.cluster, namespace: self.namespace, name: name.to_owned() }
    }

    /// The Deployments, ReplicaSets, pods, Services and EndpointSlices of the namespace.
    pub fn workloads(&self) -> String {
        self.kubectl("get deployments,replicasets,pods,services,endpointslices -o name")
    }

    pub fn operator_log(&self) -> String {
        self.cluster.run(&format!("kubectl -n {OPERATOR_NAMESPACE} logs deployment/shardwright-operator"))
    }
}

impl Drop for TestEnv {
    fn drop(&mut self) {
        let kubectl = |arguments: &str| {
            let result = self.cluster.try_run(&format!("kubectl -n {} {arguments}", self.namespace), "");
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
        kubectl("delete inferencemodels,deployments,replicasets,statefulsets,jobs,resourceslices --all");
        // Pods that run must have let go of their GPUs before the next test. No kubelet will end the others.
        kubectl("delete pods --field-selector spec.nodeName=node-0 --grace-period 1");
        kubectl("delete pods --all --force");
        kubectl("delete nodes --field-selector metadata.name!=node-0");
        if kubectl("get nodes -o name -l nvidia.com/gpu.product").contains("node-0") {
            self.add_a10g_node("node-0", 0);
            kubectl("label node node-0 nvidia.com/gpu.product- nvidia.com/gpu.count- nvidia.com/gpu.memory-");
        }
        if self.has_upgraded.load(Relaxed) {
            self.cluster.install_chart(CHART, "");
        }
    }
}
