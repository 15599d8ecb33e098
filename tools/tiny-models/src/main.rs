use std::path::PathBuf;
use std::process::ExitCode;

use clap::Parser;
use shardwright_tiny_models::checkpoint::TinyModel;
use shardwright_tiny_models::encoder_decoders::{self, encoder_decoder};
use shardwright_tiny_models::families::{NAMES, family};
use shardwright_tiny_models::pooling::{EMBEDDERS, RERANKERS, embedder, reranker};
use shardwright_tiny_models::quantized::{self, quantized};
use shardwright_tiny_models::shrunk::{self, shrunk};

/// Writes small checkpoints with random weights, for the scripts in tests/reference.
#[derive(Parser)]
struct Arguments {
    /// Gets a folder for each checkpoint
    folder: PathBuf,
}

fn main() -> ExitCode {
    let Arguments { folder } = Arguments::parse();
    if let Err(error) = std::fs::create_dir_all(&folder) {
        eprintln!("tiny-models: cannot create {}: {error}", folder.display());
        return ExitCode::FAILURE;
    }
    TinyModel::default().write(folder.join("tiny"));
    TinyModel::llama3().write(folder.join("tiny-llama3"));
    for name in NAMES {
        family(name).write(folder.join("families").join(name));
    }
    for name in shrunk::names() {
        shrunk(name).write(folder.join("shrunk").join(name));
    }
    for name in quantized::NAMES {
        quantized(name).write(folder.join("quantized").join(name));
    }
    for name in encoder_decoders::NAMES {
        encoder_decoder(name).write(folder.join("encoder-decoders").join(name));
    }
    for name in EMBEDDERS {
        embedder(name).write(folder.join("embedders").join(name));
    }
    for name in RERANKERS {
        reranker(name).write(folder.join("rerankers").join(name));
    }
    ExitCode::SUCCESS
}

#[cfg(test)]
mod tests {
    use clap::error::ErrorKind;

    use super::*;

    #[test]
    fn a_flag_is_not_taken_for_the_folder() {
        let refusal = |flag| Arguments::try_parse_from(["tiny-models", flag]).err().map(|error| error.kind());
        assert_eq!(["--help", "-h"].map(refusal), [Some(ErrorKind::DisplayHelp); 2]);
        assert_eq!(refusal("--version"), Some(ErrorKind::UnknownArgument));
    }
}
