//! What is read of a model to size it, whatever its source.

use shardwright_hub::sentence_transformers::with_pooler_config;
use shardwright_planner::modelopt;
use shardwright_storage::{Error, ErrorKind};

use super::reading::Reading;
use crate::reason::{Cause, Reason};

/// Parsed, a value takes many times its text. A list of all experts' matrices in Kimi K2 has 70,000.
const MAX_VALUES: usize = 500_000;

/// The fields that size the model, from `json`, the text of its config.json. `read` gives the text of another of its
/// files, or `None` if there is no such file.
pub async fn sizing_fields<F>(json: &str, reading: Reading, read: impl Fn(String) -> F) -> Result<String, Cause>
where
    F: Future<Output = Result<Option<String>, Cause>>,
{
    let unsupported = |error| Reason::UnsupportedModel.because(error);
    check_values("config.json", json)?;
    let read = |file: String| {
        let text = read(file.clone());
        async move { text.await?.map(|text| check_values(&file, &text).map(|()| text)).transpose() }
    };
    let settings = if modelopt::may_apply(json) { read(modelopt::FILE.to_owned()).await? } else { None };
    let mut json = modelopt::merge(json, settings.as_deref()).map_err(unsupported)?;
    if !reading.no_pooler {
        json = with_pooler_config(json, read).await?;
    }
    // It can take seconds, and the operator has two threads for all models.
    let pruned = tokio::task::spawn_blocking(move || reading.prune(&json)).await;
    pruned.map_err(|panic| Reason::UnsupportedModel.because(panic))?.map_err(unsupported)
}

/// Counts without parsing, so a comma in a string counts too.
fn check_values(file: &str, json: &str) -> Result<(), Cause> {
    match json.bytes().filter(|byte| b",[{".contains(byte)).nth(MAX_VALUES) {
        Some(_) => Err(Reason::UnsupportedModel.because(format!("{file} has more than {MAX_VALUES} values."))),
        None => Ok(()),
    }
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

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn a_file_of_too_many_values_is_refused_by_name() {
        let padded = format!(r#"{{"pad": [{}0]}}"#, "0,".repeat(MAX_VALUES));
        for (config, file) in [(padded.as_str(), "config.json"), ("{}", modelopt::FILE)] {
            let cause =
                sizing_fields(config, Reading::default(), async |_| Ok(Some(padded.clone()))).await.unwrap_err();
            assert_eq!(cause.message, format!("{file} has more than 500000 values."));
        }
    }
}
