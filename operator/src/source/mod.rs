//! Where a model's files come from. Nothing outside this folder knows one kind of source from another.
//!
//! To add a kind, implement [`Source`] for its type from the CRD in a new file here, and add it to [`of`].

mod config;
mod draft;
mod hub;
mod permits;
mod reading;
mod secret;
mod storage;
mod traits;
mod variables;
mod volume;

use shardwright_crds::{InferenceModelSpec, ModelSource};

use crate::reason::{Cause, Reason};
pub use config::{needs_job, sizing_fields};
pub use draft::{Draft, about_draft};
pub use hub::hub_env;
pub use reading::Reading;
pub use secret::read_secret;
pub use storage::read_config;
pub use traits::{Clients, ConfigAccess, FetchConfig, FetchedConfig, Source};
pub use variables::{Variable, read_variables, withheld};
pub use volume::folder_in;

pub fn of(model: &ModelSource) -> Result<&dyn Source, Cause> {
    match model {
        ModelSource { hugging_face: Some(hub), .. } => Ok(hub),
        ModelSource { volume: Some(volume), .. } => Ok(volume),
        ModelSource { s3: Some(s3), .. } => Ok(s3),
        ModelSource { oci: Some(oci), .. } => Ok(oci),
        _ => Err(Reason::InvalidSpec.because("model names no source.")),
    }
}

pub fn draft_of(spec: &InferenceModelSpec) -> Option<Draft<'_>> {
    let fields = spec.speculation.as_ref()?.model.as_ref()?;
    Some(Draft { source: of(fields).ok()?, fields, spec })
}
