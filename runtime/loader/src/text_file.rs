//! Reads a model's text files: its settings, tokenizer, chat template and index.

use std::io::Read;
use std::path::Path;

use anyhow::{Context, Result, anyhow, ensure};
use shardwright_planner::json;

use crate::json_syntax;
use crate::local_file::{self, BYTE_ORDER_MARK};

const REMEDY: &str = "copy or download it again";

pub fn read(path: &Path, max_bytes: u64) -> Result<String> {
    decode(&path.to_string_lossy(), read_bytes(path, max_bytes)?).with_context(|| cannot_use(path))
}

pub fn read_bytes(path: &Path, max_bytes: u64) -> Result<Vec<u8>> {
    let read = || {
        let (file, size) = local_file::open(path)?;
        ensure!(size <= max_bytes, "it has {size} bytes, and the limit is {} MiB; {REMEDY}", max_bytes >> 20);
        let mut bytes = Vec::with_capacity(size as usize);
        file.take(max_bytes).read_to_end(&mut bytes)?;
        Ok(bytes)
    };
    read().with_context(|| cannot_use(path))
}

fn cannot_use(path: &Path) -> String {
    format!("cannot use {}", path.display())
}

/// The text without a byte-order mark. The caller adds the file's name to an error.
pub fn decode(name: &str, bytes: Vec<u8>) -> Result<String> {
    local_file::refuse_lfs_pointer(&bytes)?;
    ensure!(!matches!(bytes[..], [0xff, 0xfe, ..] | [0xfe, 0xff, ..]), "it is UTF-16; save it as UTF-8");
    let mut text = String::from_utf8(bytes)
        .map_err(|error| anyhow!("it is not UTF-8 text, at byte {}; {REMEDY}", error.utf8_error().valid_up_to()))?;
    text.drain(..text.len() - text.trim_start_matches(BYTE_ORDER_MARK).len());
    ensure!(!text.trim().is_empty(), "it is empty; {REMEDY}");
    // A crash can leave zeros in a file, and they would pass for a template.
    ensure!(!text.contains('\0'), "it is not text: it holds zero bytes; {REMEDY}");
    // Python writes `Infinity` in these.
    if name.ends_with("config.json") {
        text = json::standard(&text).into_owned();
    }
    // The tokenizers crate panics on some invalid JSON, so the syntax is checked here.
    if name.ends_with(".json") {
        json_syntax::check(&text).map_err(|error| anyhow!("it is not valid JSON: {error}; {REMEDY}"))?;
    }
    Ok(text)
}
