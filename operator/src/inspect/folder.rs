//! Reads a model's config from a local folder: in the inspection Job, and for `explain --model-folder`.

use std::fs::{self, File};
use std::future::ready;
use std::io::{self, ErrorKind, Read};
use std::path::Path;

use shardwright_hub::sentence_transformers::with_pooler_config;
use shardwright_planner::{ModelConfig, modelopt};

use crate::reason::{Cause, Reason};

const MAX_FILE_BYTES: u64 = 16 << 20;
/// The kubelet's limit on a termination message.
const MAX_MESSAGE_BYTES: usize = 4096;

/// The fields of config.json that size the model, or why they cannot be read.
pub type Report = Result<String, Cause>;

/// The Job's whole work. A config that cannot be read is reported too, so this fails only if it cannot write.
pub fn write_report(folder: &Path, reads_pooler: bool, termination_log: &Path) -> anyhow::Result<()> {
    let mut message = serde_json::to_string(&futures::executor::block_on(read(folder, reads_pooler)))?;
    if message.len() > MAX_MESSAGE_BYTES {
        let too_long = Reason::UnsupportedModel.because("The fields of config.json that size the model exceed 4 KiB.");
        message = serde_json::to_string(&Report::Err(too_long))?;
    }
    Ok(fs::write(termination_log, message)?)
}

/// With `reads_pooler`, the config also says what sentence-transformers' files do.
pub async fn read(folder: &Path, reads_pooler: bool) -> Report {
    let file = folder.join("config.json");
    let json = text(&file).map_err(|error| unreadable(&file, &error))?;
    let settings = if modelopt::may_apply(&json) { optional_text(&folder.join(modelopt::FILE))? } else { None };
    let mut json =
        modelopt::merge(&json, settings.as_deref()).map_err(|error| Reason::UnsupportedModel.because(error))?;
    if reads_pooler {
        json = with_pooler_config(json, |name| ready(optional_text(&folder.join(name)))).await?;
    }
    ModelConfig::prune_json(&json).map_err(|error| Reason::UnsupportedModel.because(error))
}

fn text(file: &Path) -> io::Result<String> {
    let text = io::read_to_string(File::open(file)?.take(MAX_FILE_BYTES + 1))?;
    if text.len() as u64 > MAX_FILE_BYTES {
        return Err(io::Error::new(ErrorKind::InvalidData, format!("it is larger than {} MiB", MAX_FILE_BYTES >> 20)));
    }
    Ok(text)
}

fn optional_text(file: &Path) -> Result<Option<String>, Cause> {
    match text(file) {
        // A link that leads nowhere is a broken copy, and not a model without the file.
        Err(error) if error.kind() == ErrorKind::NotFound && !file.is_symlink() => Ok(None),
        read => read.map(Some).map_err(|error| unreadable(file, &error)),
    }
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

#[cfg(test)]
mod tests {
    use futures::executor::block_on;
    use shardwright_planner::Task;

    use super::*;
    use crate::fixtures::LLAMA_8B;

    #[test]
    fn the_settings_of_modelopt_count_and_so_does_pythons_infinity() {
        let folder = tempfile::tempdir().unwrap();
        let format = |settings: &str| {
            fs::write(folder.path().join(modelopt::FILE), settings).unwrap();
            block_on(read(folder.path(), true)).map(|json| ModelConfig::parse(&json).unwrap().weight_format())
        };
        fs::write(folder.path().join("config.json"), LLAMA_8B.replacen('{', r#"{"limit": Infinity,"#, 1)).unwrap();
        assert_eq!(format(r#"{"quantization": {"quant_algo": "NVFP4", "group_size": 16}}"#), Ok("nvfp4"));
        let cause = format("{").unwrap_err();
        assert!(cause.reason == Reason::UnsupportedModel && cause.message.contains(modelopt::FILE), "{cause}");
    }

    #[test]
    fn the_files_of_sentence_transformers_count_unless_the_model_must_generate() {
        let folder = tempfile::tempdir().unwrap();
        let write = |name: &str, text: &str| fs::write(folder.path().join(name), text).unwrap();
        let task = |reads_pooler| {
            block_on(read(folder.path(), reads_pooler)).map(|json| ModelConfig::parse(&json).unwrap().task)
        };
        write("config.json", LLAMA_8B);
        assert_eq!(task(true), Ok(Task::Generate));

        let modules = r#"[{"path": "", "type": "sentence_transformers.models.Transformer"},
                          {"path": "pool", "type": "sentence_transformers.models.Pooling"}]"#;
        write("modules.json", modules);
        fs::create_dir(folder.path().join("pool")).unwrap();
        write("pool/config.json", r#"{"pooling_mode": "lasttoken"}"#);
        assert_eq!((task(true), task(false)), (Ok(Task::Embed), Ok(Task::Generate)));

        for (pooling, words) in [(r#"{"pooling_mode": "weightedmean"}"#, "weightedmean"), ("{", "pool/config.json")] {
            write("pool/config.json", pooling);
            let cause = task(true).unwrap_err();
            assert!(cause.reason == Reason::UnsupportedModel && cause.message.contains(words), "{cause}");
            assert_eq!(task(false), Ok(Task::Generate));
        }
    }
}
