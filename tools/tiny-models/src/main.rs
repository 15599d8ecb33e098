//! Writes the small checkpoints into the given folder, for the scripts in `tests/reference`.

use shardwright_tiny_models::checkpoint::TinyModel;
use shardwright_tiny_models::families::{NAMES, family};
use shardwright_tiny_models::quantized::{self, quantized};

fn main() {
    let folder = std::path::PathBuf::from(std::env::args_os().nth(1).expect("usage: tiny-models FOLDER"));
    TinyModel::default().write(folder.join("tiny"));
    TinyModel::llama3().write(folder.join("tiny-llama3"));
    for name in NAMES {
        family(name).write(folder.join("families").join(name));
    }
    for name in quantized::NAMES {
        quantized(name).write(folder.join("quantized").join(name));
    }
}
