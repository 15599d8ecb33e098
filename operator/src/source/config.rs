//! What is read of a model to size it, whatever its source.

use shardwright_hub::sentence_transformers::with_pooler_config;
use shardwright_planner::{ModelConfig, modelopt};
use shardwright_storage::{Error, ErrorKind};

use crate::reason::{Cause, Reason};

/// The fields that size the model, from `json`, the text of its config.json. `read` gives the text of another of its
/// files, or `None` if there is no such file. With `reads_pooler`, sentence-transformers' files count too.
pub async fn sizing_fields<F>(json: &str, reads_pooler: bool, read: impl Fn(String) -> F) -> Result<String, Cause>
where
    F: Future<Output = Result<Option<String>, Cause>>,
{
    let unsupported = |error| Reason::UnsupportedModel.because(error);
    let settings = if modelopt::may_apply(json) { read(modelopt::FILE.to_owned()).await? } else { None };
    let mut json = modelopt::merge(json, settings.as_deref()).map_err(unsupported)?;
    if reads_pooler {
        json = with_pooler_config(json, read).await?;
    }
    ModelConfig::prune_json(&json).map_err(unsupported)
}

/// What a fetch fails with when the model is too costly for the operator to read. The inspection Job then reads it.
pub fn needs_job() -> Cause {
    Reason::Inspecting.because("Only a pod can read this model.")
}

impl From<Error> for Cause {
    fn from(error: Error) -> Self {
        let reason = match error.kind {
            ErrorKind::Invalid => Reason::InvalidSpec,
            ErrorKind::NotFound => Reason::ModelNotFound,
            ErrorKind::Denied => Reason::ModelAccessDenied,
            ErrorKind::Changed => Reason::SourceChanged,
            ErrorKind::Unsupported => Reason::UnsupportedModel,
            ErrorKind::Unreachable | ErrorKind::Local => Reason::SourceUnreachable,
            ErrorKind::NeedsPod => return needs_job(),
        };
        reason.because(format!("{error}."))
    }
}
