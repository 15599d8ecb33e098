//! Whether a model has weights that we read, judged from the names of its files. It serves every kind of source.

use std::collections::{BTreeMap, BTreeSet};

use serde::Deserialize;

use crate::error::{ErrorKind, Result};

/// The weights' one file and the index of their shards, in each format. The first that a model has is read.
const WEIGHTS: [(&str, &str); 2] =
    [("model.safetensors", "model.safetensors.index.json"), ("pytorch_model.bin", "pytorch_model.bin.index.json")];

/// What a model may have instead, by the end of a file's name.
const OTHER_FORMATS: [(&[&str], &str); 8] = [
    (
        &["adapter_model.safetensors", "adapter_model.bin"],
        "an adapter, which belongs in --lora-modules or spec.adapters",
    ),
    (&[".gguf"], "GGUF"),
    (&[".onnx"], "ONNX"),
    (&[".pth", ".pt"], "a PyTorch checkpoint that is not in transformers' layout"),
    (&[".h5", ".keras"], "TensorFlow weights"),
    (&[".msgpack"], "Flax weights"),
    (&[".safetensors", ".bin"], "weights under other names, or shards without their index"),
    (&[".tar", ".tar.gz", ".tgz", ".zip", ".nemo"], "an archive, which must be unpacked"),
];
const MAX_NAME_CHARS: usize = 100;

#[derive(Deserialize)]
struct Index {
    weight_map: BTreeMap<String, String>,
}

/// Refuses `model` if `names` has no weights, or lacks a shard. `read` gives the text of the index.
/// An index that cannot be had or parsed is left for the loader to report.
pub async fn check_weights<F>(model: &str, names: &BTreeSet<String>, read: impl FnOnce(&'static str) -> F) -> Result<()>
where
    F: Future<Output = Option<String>>,
{
    let Some((single_file, index)) =
        WEIGHTS.into_iter().find(|(one, many)| names.contains(*one) || names.contains(*many))
    else {
        let instead = other_format(names).map(|other| format!(" It has {other}.")).unwrap_or_default();
        return Err(ErrorKind::Unsupported.because(format!(
            "{model} has no weights that can be read.{instead} Give it model.safetensors or pytorch_model.bin, \
             or shards with their index, as transformers saves them"
        )));
    };
    if names.contains(single_file) {
        return Ok(());
    }
    let Some(Index { weight_map }) = read(index).await.and_then(|text| parse(&text)) else { return Ok(()) };
    let missing = BTreeSet::from_iter(weight_map.values().filter(|shard| !names.contains(*shard)));
    let Some(first) = missing.first() else { return Ok(()) };
    let more = if missing.len() > 1 { format!(" and {} more", missing.len() - 1) } else { String::new() };
    Err(ErrorKind::NotFound.because(format!("{model} has no {}{more}, which {index} lists", printable(first))))
}

fn parse(index: &str) -> Option<Index> {
    serde_json::from_str(index.trim_start_matches('\u{feff}')).ok()
}

/// The format that `names` has in place of ours, with an example: `GGUF (model-Q4.gguf)`.
pub fn other_format(names: &BTreeSet<String>) -> Option<String> {
    OTHER_FORMATS.iter().find_map(|(endings, format)| {
        let name = names.iter().find(|name| endings.iter().any(|end| name.to_ascii_lowercase().ends_with(end)))?;
        Some(format!("{format} ({})", printable(name)))
    })
}

/// A name from a server, made fit for a message.
pub(crate) fn printable(name: &str) -> String {
    name.chars().take(MAX_NAME_CHARS).map(|letter| if letter.is_control() { '?' } else { letter }).collect()
}

#[cfg(test)]
mod tests {
    use futures::executor::block_on;

    use super::*;

    fn check(names: &str, index: Option<&str>) -> Result<()> {
        let names = names.split(' ').map(str::to_owned).collect();
        block_on(check_weights("m", &names, async |_| Some(index.expect("the index was read").to_owned())))
    }

    #[test]
    fn a_single_file_passes_on_its_name_alone() {
        for names in ["model.safetensors", "pytorch_model.bin model.gguf"] {
            check(names, None).unwrap();
        }
    }

    #[test]
    fn the_index_decides_whether_a_shard_is_missing() {
        // The whole series of one shard is left from an earlier upload.
        let names = "model.safetensors.index.json model-00001-of-00003.safetensors model-00001-of-00001.safetensors";
        let index =
            |second: &str| format!(r#"{{"weight_map": {{"a": "model-00001-of-00003.safetensors", "b": "{second}"}}}}"#);
        check(names, Some(&index("model-00001-of-00003.safetensors"))).unwrap();
        let error = check(names, Some(&index("model-00003-of-00003.safetensors"))).unwrap_err();
        assert_eq!(error.kind, ErrorKind::NotFound);
        assert!(error.message.contains("no model-00003-of-00003.safetensors, which"), "{error}");
    }

    #[test]
    fn what_a_model_has_instead_is_named() {
        for (names, words) in [
            ("config.json q4/m.GGUF training_args.bin", "GGUF (q4/m.GGUF)"),
            ("onnx/model.onnx", "ONNX"),
            ("adapter_model.safetensors", "an adapter"),
            ("model-00001-of-00001.safetensors", "without their index"),
            ("config.json", "can be read. Give"),
        ] {
            let error = check(names, None).unwrap_err();
            assert!(error.kind == ErrorKind::Unsupported && error.message.contains(words), "{error}");
        }
    }
}
