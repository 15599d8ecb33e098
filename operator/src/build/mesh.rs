//! What Istio's injector reads on a pod. Without Istio, these have no effect.

use std::collections::BTreeMap;

use serde_json::json;

/// Covers the preStop sleep and the time after it in which the runtime still takes new connections.
const MINIMUM_DRAIN: &str = "12s";

/// By default the sidecar exits 5 s after the pod's deletion, and cuts every request. A fixed, longer time would hold
/// the GPUs for all of it, even if no request runs.
pub(super) fn outlast_the_drain() -> BTreeMap<String, String> {
    let variables = json!({"EXIT_ON_ZERO_ACTIVE_CONNECTIONS": "true", "MINIMUM_DRAIN_DURATION": MINIMUM_DRAIN});
    BTreeMap::from([
        // The kubelet stops a native sidecar when the runtime has exited.
        ("sidecar.istio.io/nativeSidecar".to_owned(), "true".to_owned()),
        // For an Istio that does not know that annotation.
        ("proxy.istio.io/config".to_owned(), json!({"proxyMetadata": variables}).to_string()),
    ])
}

/// The label for a Job's pod, which a sidecar would keep from finishing.
pub(super) fn no_sidecar() -> (String, String) {
    ("sidecar.istio.io/inject".to_owned(), "false".to_owned())
}
