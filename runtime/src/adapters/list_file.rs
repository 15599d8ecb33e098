//! Reads the file of `--lora-modules-file`. It may hold credentials, so no error quotes it.

use std::collections::HashSet;
use std::fs::{self, File};
use std::io::{ErrorKind, Read};
use std::path::Path;

use anyhow::{Context, Result, anyhow, ensure};
use shardwright_protocol::{AdapterEntry, AdapterList, MAX_ADAPTERS};

const MAX_BYTES: usize = 4 << 20;

/// A file that does not exist lists nothing.
pub fn read(path: &Path) -> Result<Vec<AdapterEntry>> {
    match fs::metadata(path) {
        Err(error) if error.kind() == ErrorKind::NotFound => return Ok(Vec::new()),
        // Opening a pipe would block.
        metadata => ensure!(metadata?.is_file(), "it is not a regular file"),
    }
    let mut bytes = Vec::new();
    File::open(path)?.take(MAX_BYTES as u64 + 1).read_to_end(&mut bytes)?;
    parse(&bytes)
}

fn parse(bytes: &[u8]) -> Result<Vec<AdapterEntry>> {
    ensure!(bytes.len() <= MAX_BYTES, "it has over {MAX_BYTES} bytes");
    let text = str::from_utf8(bytes).context("it is not UTF-8")?.trim_start_matches('\u{feff}');
    let AdapterList { adapters } = serde_json::from_str(text).map_err(|error| {
        let problem = if error.is_data() { r#"{"adapters": [{"name": ..., "model": ...}]}"# } else { "valid JSON" };
        anyhow!("it is not {problem}, at line {} and column {}", error.line(), error.column())
    })?;
    ensure!(adapters.len() <= MAX_ADAPTERS, "it lists more than {MAX_ADAPTERS} adapters");
    let mut names = HashSet::new();
    for AdapterEntry { name, .. } in &adapters {
        ensure!(names.insert(name), "it has the name {name:?} twice");
    }
    Ok(adapters)
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    const LIST: &str = r#"{"adapters": [{"name": "a", "model": "m", "variables": {"HF_TOKEN": "hunter2"}}]}"#;

    #[test]
    fn a_list_may_have_a_byte_order_mark_but_not_one_name_twice() {
        assert_eq!(parse(format!("\u{feff}{LIST}\r\n").as_bytes()).unwrap()[0].variables["HF_TOKEN"], "hunter2");
        let twice = LIST.replace("}]", r#"}, {"name": "a", "model": "n"}]"#);
        assert_eq!(parse(twice.as_bytes()).err().unwrap().to_string(), r#"it has the name "a" twice"#);
    }

    proptest! {
        #![proptest_config(shardwright_tests::fuzz::seeded())]

        #[test]
        fn no_error_quotes_a_credential(start in 0..LIST.len(), length in 1..16usize, text in "[\\[\\]{}\":,]{0,2}") {
            let damaged = format!("{}{text}{}", &LIST[..start], &LIST[LIST.len().min(start + length)..]);
            let message = parse(damaged.as_bytes()).err().map(|error| format!("{error:#}")).unwrap_or_default();
            prop_assert!(!message.contains("hunter"), "{}", message);
        }
    }
}
