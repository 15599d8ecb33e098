//! How the operator learns of a model's load: from its pods, and from the gateway.

use std::time::Duration;

use serde::{Deserialize, Serialize};

/// `load` in the answer of a pod's `/readyz`. Only a POST with a valid key counts as a request.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Load {
    /// Running and queued.
    pub requests: u32,
    /// Since the last request ended, or else since the server started. 0 while there is one.
    pub idle_seconds: u32,
}

/// How long the operator keeps a call to [`wake_path`] open.
pub const WAKE_CALL: Duration = Duration::from_secs(10);

/// The gateway posts to this route of the operator for each request that it holds, with that request's API key.
///
/// | answer | meaning |
/// | --- | --- |
/// | 204, after [`WAKE_CALL`] | The model is starting; call again. |
/// | 401 | The key is wrong, and nothing has woken. |
/// | 409 | The model cannot start, for the cause in the body. |
/// | any other | Ask another replica of the operator. |
pub fn wake_path(namespace_and_name: &str) -> String {
    format!("/wake/{namespace_and_name}")
}
