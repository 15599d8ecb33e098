//! Names that the operator writes into objects and reads back. Running pods carry them, so none may change.

use kube::api::ObjectMeta;

/// The operator's name in managed fields and Events.
pub const FIELD_MANAGER: &str = "shardwright-operator";

/// A label on everything that is made for a model. Its value is the model's name.
pub const MODEL_LABEL: &str = "shardwright.dev/model";
/// A label on a group's pods and objects. Its value is the name of the group's StatefulSet.
pub const GROUP_LABEL: &str = "shardwright.dev/group";
/// Kubernetes' label for the ordinal of a StatefulSet's pod, which is the member's node rank.
pub const POD_INDEX_LABEL: &str = "apps.kubernetes.io/pod-index";
/// Kubernetes' label on the pods of a Deployment, which no member of a group has.
pub const TEMPLATE_HASH_LABEL: &str = "pod-template-hash";
/// An annotation that tells the pods of the current template from those that a rollout will replace.
pub const TEMPLATE_DIGEST: &str = "shardwright.dev/template-digest";
/// The annotation that `kubectl rollout restart` sets. It is the only hand edit that the operator keeps.
pub const RESTARTED_AT: &str = "kubectl.kubernetes.io/restartedAt";
/// An annotation that only makes a kubelet bring a pod's list of adapters up to date.
pub const ADAPTERS_CHANGED_AT: &str = "shardwright.dev/adapters-changed-at";

pub const RUNTIME_CONTAINER: &str = "runtime";
/// The container of the Job that reads config.json from a volume.
pub const INSPECT_CONTAINER: &str = "inspect";

/// Where the runtime listens.
pub const PORT: i32 = 8000;
pub const PORT_NAME: &str = "http";
/// Where a group's leader listens for its workers.
pub const MASTER_PORT: i32 = 29501;
/// The writable folder of the runtime's container, which is also its home.
pub const SCRATCH_FOLDER: &str = "/cache";

/// Where the runtime finds the API key that the kubelet keeps up to date.
pub const API_KEY_FILE: &str = "/secrets/api-key/key";
pub const API_KEY_FILE_VARIABLE: &str = "SHARDWRIGHT_API_KEY_FILE";

/// The volume with the draft model, unless that is on the model's own claim.
pub const DRAFT_VOLUME: &str = "draft";

/// The volume with the list of adapters. Those of their claims are numbered after it.
pub const ADAPTERS_VOLUME: &str = "adapters";
/// The key of the list in [`adapters_secret`].
pub const ADAPTERS_KEY: &str = "adapters.json";

/// No model's name has a dot, so this is never the name of a group's Secret.
pub fn adapters_secret(model: &ObjectMeta) -> String {
    format!("{}.adapters", model.name.as_deref().unwrap_or_default())
}
