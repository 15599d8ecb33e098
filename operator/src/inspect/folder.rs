//! Reads a model's config from a local folder: in the inspection Job, and for `explain --model-folder`.

use std::collections::BTreeSet;
use std::fs::{self, File};
use std::future::ready;
use std::io::{self, ErrorKind, Read};
use std::path::Path;

use shardwright_storage::check_weights;

use crate::reason::{Cause, Reason};
use crate::source::{Reading, sizing_fields};

const MAX_FILE_BYTES: u64 = 16 << 20;
const MAX_NAMES: usize = 20_000;
const MAX_DEPTH: usize = 4;

/// The fields of config.json that size the model.
pub async fn read(folder: &Path, reading: Reading) -> Result<String, Cause> {
    let file = folder.join("config.json");
    let json = text(&file).map_err(|error| unreadable(&file, &error, reading))?;
    sizing_fields(&json, reading, |name| ready(optional_text(&folder.join(name), reading))).await
}

/// A folder that cannot be listed is not refused.
pub async fn check_for_weights(folder: &Path) -> Result<(), Cause> {
    let mut names = BTreeSet::new();
    if list(folder, "", &mut names).is_err() || names.len() > MAX_NAMES {
        return Ok(());
    }
    Ok(check_weights(&folder.display().to_string(), &names, |index| ready(text(&folder.join(index)).ok())).await?)
}

/// Links are followed, and one that leads nowhere counts as no file.
fn list(folder: &Path, prefix: &str, names: &mut BTreeSet<String>) -> io::Result<()> {
    for entry in fs::read_dir(folder.join(prefix))?.take((MAX_NAMES + 1).saturating_sub(names.len())) {
        let name = format!("{prefix}{}", entry?.file_name().display());
        match folder.join(&name).metadata() {
            // Such as lost+found, which only root may list.
            Ok(found) if found.is_dir() && name.split('/').count() < MAX_DEPTH => {
                drop(list(folder, &(name + "/"), names))
            }
            Err(error) if error.kind() == ErrorKind::NotFound => {}
            _ => drop(names.insert(name)),
        }
    }
    Ok(())
}

fn text(file: &Path) -> io::Result<String> {
    let text = io::read_to_string(File::open(file)?.take(MAX_FILE_BYTES + 1))?;
    if text.len() as u64 > MAX_FILE_BYTES {
        return Err(io::Error::new(ErrorKind::InvalidData, format!("it is larger than {} MiB", MAX_FILE_BYTES >> 20)));
    }
    Ok(text)
}

fn optional_text(file: &Path, reading: Reading) -> Result<Option<String>, Cause> {
    match text(file) {
        // A link that leads nowhere is a broken copy, and not a model without the file.
        Err(error) if error.kind() == ErrorKind::NotFound && !file.is_symlink() => Ok(None),
        read => read.map(Some).map_err(|error| unreadable(file, &error, reading)),
    }
}

fn unreadable(file: &Path, error: &io::Error, reading: Reading) -> Cause {
    let check_path = format!(" Check {}.volume.path.", reading.field());
    let (reason, remedy) = match error.kind() {
        ErrorKind::NotFound | ErrorKind::NotADirectory => (Reason::ModelNotFound, check_path.as_str()),
        ErrorKind::PermissionDenied => (Reason::ModelAccessDenied, " User 65532 must be able to read the model."),
        ErrorKind::InvalidData | ErrorKind::IsADirectory => (Reason::UnsupportedModel, ""),
        _ => (Reason::SourceUnreachable, ""),
    };
    reason.because(format!("Cannot read {}: {error}.{remedy}", file.display()))
}

#[cfg(test)]
mod tests {
    use shardwright_planner::{ModelConfig, Task, modelopt};

    use super::*;
    use crate::fixtures::LLAMA_8B;

    fn block_on<T>(future: impl Future<Output = T>) -> T {
        tokio::runtime::Runtime::new().unwrap().block_on(future)
    }

    #[test]
    fn the_settings_of_modelopt_count_and_so_does_pythons_infinity() {
        let folder = tempfile::tempdir().unwrap();
        let format = |settings: &str| {
            fs::write(folder.path().join(modelopt::FILE), settings).unwrap();
            block_on(read(folder.path(), Reading::default()))
                .map(|json| ModelConfig::parse(&json).unwrap().weight_format())
        };
        fs::write(folder.path().join("config.json"), LLAMA_8B.replacen('{', r#"{"limit": Infinity,"#, 1)).unwrap();
        assert_eq!(format(r#"{"quantization": {"quant_algo": "NVFP4", "group_size": 16}}"#), Ok("nvfp4"));
        let cause = format("{").unwrap_err();
        assert!(cause.reason == Reason::UnsupportedModel && cause.message.contains(modelopt::FILE), "{cause}");
    }

    #[test]
    fn a_folder_needs_weights_and_every_shard_that_its_index_lists() {
        let folder = tempfile::tempdir().unwrap();
        let (path, check) = (|name| folder.path().join(name), || block_on(check_for_weights(folder.path())));
        fs::write(path("model.gguf"), "").unwrap();
        assert!(check().unwrap_err().message.contains("GGUF (model.gguf)"));

        fs::write(path("model.safetensors.index.json"), r#"{"weight_map": {"a": "parts/a.safetensors"}}"#).unwrap();
        fs::create_dir(path("parts")).unwrap();
        std::os::unix::fs::symlink("../blob", path("parts/a.safetensors")).unwrap();
        assert!(check().unwrap_err().message.contains("has no parts/a.safetensors"));
        fs::write(path("blob"), "").unwrap();
        assert_eq!(check(), Ok(()));
    }

    #[test]
    fn the_files_of_sentence_transformers_count_unless_the_model_must_generate() {
        let folder = tempfile::tempdir().unwrap();
        let write = |name: &str, text: &str| fs::write(folder.path().join(name), text).unwrap();
        let task = |reads_pooler: bool| {
            let reading = Reading { no_pooler: !reads_pooler, ..Default::default() };
            block_on(read(folder.path(), reading)).map(|json| ModelConfig::parse(&json).unwrap().task)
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
