//! The Kubernetes objects that a model owns, and how they are written: by server-side apply, and only if they differ.

mod claim_template;
mod desired;
mod kinds;
mod managed_fields;

pub use claim_template::{DRA_API_VERSION, ResourceClaimTemplate};
pub use desired::Desired;
pub use kinds::{Owned, belongs_to, job_failure, replica_failure, trimmed};
