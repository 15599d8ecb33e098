//! The gateway, and replicas that follow the load.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::json;

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct Gateway {}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[schemars(extend("x-kubernetes-validations" = json!([{
    "rule": "self.minReplicas <= self.maxReplicas",
    "message": "minReplicas cannot exceed maxReplicas",
    "fieldPath": ".minReplicas",
}])))]
#[serde(rename_all = "camelCase")]
pub struct Scaling {
    /// With 0, an idle model sleeps, and a request to the gateway wakes it.
    #[serde(default = "one")]
    #[schemars(range(min = 0))]
    pub min_replicas: i32,

    /// The most replicas, however many requests there are.
    #[serde(default = "one")]
    #[schemars(range(min = 1))]
    pub max_replicas: i32,

    /// After this long with no request, the model has `minReplicas`.
    #[serde(default = "five_minutes")]
    #[schemars(range(min = 1, max = 2147483647))]
    pub idle_seconds: u32,

    /// Running and queued requests for each replica. Default: half of `batch.maxSequences`, and at most 32.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(range(min = 1, max = 2147483647))]
    pub target_requests: Option<u32>,

    /// A replica is removed only when the load has not needed it for this long.
    #[serde(default = "two_minutes")]
    #[schemars(range(min = 1, max = 2147483647))]
    pub scale_down_seconds: u32,
}

fn one() -> i32 {
    1
}

fn two_minutes() -> u32 {
    120
}

fn five_minutes() -> u32 {
    300
}
