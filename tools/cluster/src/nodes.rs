//! Manifests of nodes that have no kubelet.

use serde_json::{Value, json};

/// Its taint keeps pods that need no GPU on the node that runs them.
pub fn gpu_node(name: &str, gpus: u32, mut labels: Value) -> Value {
    labels["kubernetes.io/hostname"] = name.into();
    let resources = json!({
        "nvidia.com/gpu": gpus.to_string(), "cpu": "96", "memory": "768Gi", "pods": "110", "ephemeral-storage": "2Ti",
    });
    json!({
        "apiVersion": "v1", "kind": "Node", "metadata": {"name": name, "labels": labels},
        "spec": {"taints": [{"key": "nvidia.com/gpu", "effect": "NoSchedule"}]},
        "status": {"capacity": resources, "allocatable": resources, "conditions": [{"type": "Ready", "status": "True"}]},
    })
}

pub fn discovery_labels(product: &str, count: u32, mib: u32) -> Value {
    json!({
        "nvidia.com/gpu.product": product,
        "nvidia.com/gpu.count": count.to_string(),
        "nvidia.com/gpu.memory": mib.to_string(),
    })
}

pub fn karpenter_labels(name: &str, count: u32, mib: u32) -> Value {
    json!({
        "karpenter.k8s.aws/instance-gpu-name": name,
        "karpenter.k8s.aws/instance-gpu-count": count.to_string(),
        "karpenter.k8s.aws/instance-gpu-memory": mib.to_string(),
    })
}
