//! Reads config.json from a local folder: in the inspection Job, and for `explain --model-folder`.

use std::fs::{self, File};
use std::io::{self, ErrorKind, Read};
use std::path::Path;

use shardwright_planner::ModelConfig;

use crate::reason::{Cause, Reason};

const MAX_CONFIG_BYTES: u64 = 4 << 20;
/// The kubelet's limit on a termination message.
const MAX_MESSAGE_BYTES: usize = 4096;

/// The fields of config.json that size the model, or why they cannot be read.
pub type Report = Result<String, Cause>;

/// The Job's whole work. A config that cannot be read is reported too, so this fails only if it cannot write.
pub fn write_report(folder: &Path, termination_log: &Path) -> anyhow::Result<()> {
    let mut message = serde_json::to_string(&read(folder))?;
    if message.len() > MAX_MESSAGE_BYTES {
        let too_long = Reason::UnsupportedModel.because("The fields of config.json that size the model exceed 4 KiB.");
        message = serde_json::to_string(&Report::Err(too_long))?;
    }
    Ok(fs::write(termination_log, message)?)
}

pub fn read(folder: &Path) -> Report {
    let file = folder.join("config.json");
    let mut json = String::new();
    let read = File::open(&file).and_then(|file| file.take(MAX_CONFIG_BYTES + 1).read_to_string(&mut json));
    if read.map_err(|error| unreadable(&file, &error))? as u64 > MAX_CONFIG_BYTES {
        return Err(
            Reason::UnsupportedModel.because(format!("config.json is larger than {} MiB.", MAX_CONFIG_BYTES >> 20))
        );
    }
    ModelConfig::prune_json(&json).map_err(|error| Reason::UnsupportedModel.because(error))
}

fn unreadable(file: &Path, error: &io::Error) -> Cause {
    let (reason, remedy) = match error.kind() {
        ErrorKind::NotFound | ErrorKind::NotADirectory => (Reason::ModelNotFound, " Check model.volume.path."),
        ErrorKind::PermissionDenied => (Reason::ModelAccessDenied, " User 65532 must be able to read the model."),
        ErrorKind::InvalidData | ErrorKind::IsADirectory => (Reason::UnsupportedModel, ""),
        _ => (Reason::SourceUnreachable, ""),
    };
    reason.because(format!("Cannot read {}: {error}.{remedy}", file.display()))
}
