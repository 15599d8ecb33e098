//! Writes the small checkpoints into the given folder, for `tests/reference/generate.py`.

use shardwright_tests::checkpoint::TinyModel;

fn main() {
    let folder = std::path::PathBuf::from(std::env::args_os().nth(1).expect("usage: tiny-models FOLDER"));
    TinyModel::default().write(folder.join("tiny"));
    TinyModel::llama3().write(folder.join("tiny-llama3"));
}
