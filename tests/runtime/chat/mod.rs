//! The three chat APIs, on models that are scripted to say one thing.

mod agents;
mod answer;
mod errors;
mod formats;
mod reasoning;

use shardwright_tests::checkpoint::TinyModel;
use shardwright_tests::server::{Server, serve};

/// A server whose model says `pieces` after a colon. Its formats are told from `template`.
fn reciting(pieces: &[&str], special: &[&str], template: &str, flags: &str) -> Server {
    let mut model = TinyModel::reciting(pieces, special);
    model.settings["chat_template"] = template.into();
    serve(model.in_folder().path(), flags).ready()
}
