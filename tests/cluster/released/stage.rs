//! The nodes, claims, Secrets and repositories that the models of `tests/released/inputs/models.yaml` need.

use std::fs;

use serde_json::{Value, json};
use shardwright_cluster::nodes::gpu_node;
use shardwright_cluster::{RUNTIME_IMAGE, TestEnv};

use super::fixtures::{TINY_REPO, path, restore_cache, snapshot_in};

/// What the released pods run. Today's operator has another default, so a pod that it rebuilt would show.
pub const RELEASED_IMAGE: &str = "localhost/shardwright-runtime:released";

const DRA_API: &str = "resource.k8s.io/v1";

pub struct Stage {
    pub testenv: TestEnv,
}

impl Stage {
    /// The A10Gs go to `a10g_node`. Pods run only on `node-0`; on the other nodes they are scheduled, and no more.
    pub fn new(release: &str, a10g_node: &str) -> Self {
        let stage = Self { testenv: TestEnv::new(format!("released-{release}").leak()) };
        let (testenv, cluster) = (&stage.testenv, stage.testenv.cluster);
        cluster.pack_runtime();
        cluster.run(&format!("ctr -n k8s.io images tag --force {RUNTIME_IMAGE} {RELEASED_IMAGE}"));

        // The plans pin a commit, which the hub stand-in derives from the files.
        let (cache, volume) = (cluster.scratch_folder(), cluster.scratch_folder());
        restore_cache(release, &cache);
        let tiny = snapshot_in(&cache);
        let commit = cluster.hub.publish(TINY_REPO, &tiny).unwrap();
        assert!(tiny.ends_with(commit), "the weights of TinyModel have changed: remake the fixtures");
        for config in fs::read_dir(path("inputs/configs")).unwrap().map(Result::unwrap) {
            cluster.hub.publish(&format!("released/{}", config.file_name().display()), config.path()).unwrap();
        }
        cluster.run(&format!("cp -rL {} {}/tiny", tiny.display(), volume.display()));

        testenv.add_a10g_node(a10g_node, 4);
        cluster.advertise_gpus("l4", 8, "NVIDIA-L4", 23034);
        cluster.advertise_gpus("h100", 8, "NVIDIA-H100-80GB-HBM3", 81559);
        testenv.add_node(gpu_node("dra", 0, json!({})));
        testenv.add_claim("models", "ReadWriteOnce", "node-0", &volume);
        testenv.add_claim("cache", "ReadWriteMany", "h100", &cluster.scratch_folder());
        testenv.kubectl("create secret generic keys --from-literal api=key");
        testenv
            .try_kubectl("apply -f -", &json!({"apiVersion": "v1", "kind": "List", "items": classes_and_devices()}))
            .unwrap();
        stage
    }
}

/// Other tests make a DeviceClass of the same name.
impl Drop for Stage {
    fn drop(&mut self) {
        _ = self.testenv.cluster.try_run("kubectl delete deviceclass gpu.nvidia.com", "");
    }
}

fn classes_and_devices() -> Value {
    let attributes = json!({
        "type": {"string": "gpu"},
        "productName": {"string": "NVIDIA A100-SXM4-80GB"},
        "cudaComputeCapability": {"version": "8.0.0"},
    });
    let device = |index| json!({"name": format!("gpu-{index}"), "attributes": attributes, "capacity": {"memory": {"value": "80Gi"}}});
    let pool = json!({"name": "dra", "generation": 1, "resourceSliceCount": 1});
    let slice = json!({"driver": "gpu.nvidia.com", "nodeName": "dra", "pool": pool, "devices": Value::from_iter((0..8).map(device))});
    let of_driver = json!({"selectors": [{"cel": {"expression": "device.driver == 'gpu.nvidia.com'"}}]});
    json!([
        {"apiVersion": DRA_API, "kind": "DeviceClass", "metadata": {"name": "gpu.nvidia.com"}, "spec": of_driver},
        {"apiVersion": DRA_API, "kind": "ResourceSlice", "metadata": {"name": "dra"}, "spec": slice},
        {"apiVersion": "scheduling.k8s.io/v1", "kind": "PriorityClass", "metadata": {"name": "released"}, "value": 0},
        {"apiVersion": "node.k8s.io/v1", "kind": "RuntimeClass", "metadata": {"name": "released"}, "handler": "runc"},
    ])
}
