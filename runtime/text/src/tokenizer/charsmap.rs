//! Checks SentencePiece's `precompiled_charsmap`, whose offsets the tokenizers crate follows unchecked.
//!
//! It is the length of a double-array trie in darts-clone's format, that trie, and the replacement strings.

use anyhow::{Context, Result, ensure};
use base64::prelude::{BASE64_STANDARD, Engine as _};
use tokenizers::NormalizerWrapper;
use tokenizers::normalizers::Precompiled;

const DAMAGED: &str = "its normalizer is damaged";
const IS_VALUE: usize = 1 << 31;
const HAS_LEAF: usize = 1 << 8;
const HAS_LONG_OFFSET: usize = 1 << 9;

pub fn parse(bytes: &[u8]) -> Result<Precompiled> {
    ensure!(is_sound(bytes) == Some(true), DAMAGED);
    Precompiled::from(bytes).context(DAMAGED)
}

/// For a normalizer from tokenizer.json, which the crate has already read.
pub fn check(normalizer: &NormalizerWrapper) -> Result<()> {
    match normalizer {
        NormalizerWrapper::Sequence(steps) => steps.as_ref().iter().try_for_each(check),
        NormalizerWrapper::Precompiled(step) => {
            let step = serde_json::to_value(step)?;
            parse(&BASE64_STANDARD.decode(step["precompiled_charsmap"].as_str().context(DAMAGED)?)?).map(drop)
        }
        _ => Ok(()),
    }
}

fn is_sound(bytes: &[u8]) -> Option<bool> {
    let (length, rest) = bytes.split_first_chunk()?;
    let (trie, strings) = rest.split_at_checked(u32::from_le_bytes(*length) as usize & !3)?;
    let units = Vec::from_iter(trie.as_chunks().0.iter().map(|unit| u32::from_le_bytes(*unit) as usize));
    let strings = str::from_utf8(strings).ok()?;
    let stays_within = |(at, unit): (usize, &usize)| {
        let children = at ^ (unit >> 10) << if unit & HAS_LONG_OFFSET == 0 { 0 } else { 8 };
        children | 0xff < units.len() && (unit & HAS_LEAF == 0 || strings.is_char_boundary(units[children] & !IS_VALUE))
    };
    let mut nodes = units.iter().enumerate().filter(|(at, unit)| *at == 0 || *unit & IS_VALUE == 0);
    Some(!units.is_empty() && nodes.all(stays_within))
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    /// Maps `a` to `é`.
    fn charsmap() -> Vec<u8> {
        let mut units = [0u32; 256];
        let (node, leaf) = (u32::from(b'a'), 1);
        (units[node as usize], units[leaf as usize]) = ((node ^ leaf) << 10 | 1 << 8 | node, 1 << 31);
        [&1024u32.to_le_bytes(), units.map(u32::to_le_bytes).as_flattened(), "é\0".as_bytes()].concat()
    }

    #[test]
    fn a_sound_map_is_read_and_one_that_points_outside_is_refused_in_either_file() {
        assert_eq!(super::parse(&charsmap()).unwrap().normalize_string("ab"), "éb");
        for at in [4 + 4 * usize::from(b'a') + 2, 4 + 4] {
            let mut bytes = charsmap();
            bytes[at] += 5;
            assert!(super::parse(&bytes).is_err());
            assert!(super::check(&super::Precompiled::from(&bytes).unwrap().into()).is_err());
        }
    }

    proptest! {
        #![proptest_config(shardwright_tests::fuzz::seeded())]

        #[test]
        fn a_damaged_map_that_is_read_never_panics(at in prop_oneof![0..12usize, 392..396usize], byte: u8) {
            let mut bytes = charsmap();
            bytes[at] = byte;
            if let Ok(map) = super::parse(&bytes) {
                map.normalize_string(&String::from_iter('\0'..='\u{200}'));
            }
        }
    }
}
