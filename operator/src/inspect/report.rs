//! The inspection Job's work, and what it reports in its termination message.

use std::fs;
use std::path::Path;

use serde::{Deserialize, Serialize};
use shardwright_storage::{Access, is_uri};

use super::folder;
use crate::reason::{Cause, Reason};
use crate::source::{FetchedConfig, Reading, read_config};

/// The kubelet's limit on a termination message.
const MAX_MESSAGE_BYTES: usize = 4096;

type Report = Result<Found, Cause>;

/// A volume's report is only the config, as it is from the Jobs of earlier releases.
#[derive(Serialize, Deserialize)]
#[serde(untagged)]
enum Found {
    Config(String),
    Pinned { commit: String, config: String },
}

/// `model` is a folder or a URI. One that cannot be read is reported too, so this fails only if it cannot write.
#[tokio::main(flavor = "current_thread")]
pub async fn write(model: &str, commit: Option<&str>, reading: Reading, termination_log: &Path) -> anyhow::Result<()> {
    let mut message = serde_json::to_string(&inspect(model, commit, reading).await)?;
    if message.len() > MAX_MESSAGE_BYTES {
        let too_long = Reason::UnsupportedModel.because("The fields of config.json that size the model exceed 4 KiB.");
        message = serde_json::to_string(&Report::Err(too_long))?;
    }
    Ok(fs::write(termination_log, message)?)
}

/// `None` if the message is not a report.
pub fn parse(termination_message: &str) -> Option<Result<FetchedConfig, Cause>> {
    Some(serde_json::from_str::<Report>(termination_message).ok()?.map(|found| match found {
        Found::Config(config) => FetchedConfig { commit: None, config },
        Found::Pinned { commit, config } => FetchedConfig { commit: Some(commit), config },
    }))
}

async fn inspect(model: &str, commit: Option<&str>, reading: Reading) -> Report {
    if is_uri(model) {
        let FetchedConfig { commit, config } = read_config(model, &Access::from_env(), commit, reading).await?;
        return Ok(Found::Pinned { commit: commit.unwrap_or_default(), config });
    }
    let config = folder::read(Path::new(model), reading).await?;
    folder::check_for_weights(Path::new(model)).await?;
    Ok(Found::Config(config))
}
