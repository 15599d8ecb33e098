//! Names that the operator writes into objects and reads back. Running pods carry them, so none may change.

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

pub const RUNTIME_CONTAINER: &str = "runtime";
/// The container of the Job that reads config.json from a volume.
pub const INSPECT_CONTAINER: &str = "inspect";

/// Where the runtime listens.
pub const PORT: i32 = 8000;
/// Where a group's leader listens for its workers.
pub const MASTER_PORT: i32 = 29501;
/// The writable folder of the runtime's container, which is also its home.
pub const SCRATCH_FOLDER: &str = "/cache";
