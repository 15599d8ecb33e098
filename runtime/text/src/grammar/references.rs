//! Limits the chains of `$ref`s in a JSON schema, which llguidance follows by recursion.
//!
//! Only JSON pointers are followed here. A chain through `$anchor` or `$id` is stopped by the trial's stack instead.

use std::collections::HashMap;

use anyhow::{Result, ensure};
use serde_json::Value;

const MAX_CHAIN: usize = 256;

/// A reference to a schema that the chain is already in ends the chain, so a schema may be recursive.
pub fn check_chains(root: &Value) -> Result<()> {
    longest_chain(root, "", 0, &mut HashMap::new()).map(drop)
}

/// The references in the longest chain that starts at `pointer`, which `depth` references have led to.
fn longest_chain<'a>(
    root: &'a Value,
    pointer: &'a str,
    depth: usize,
    lengths: &mut HashMap<&'a str, usize>,
) -> Result<usize> {
    let known = lengths.get(pointer).copied();
    ensure!(
        depth + known.unwrap_or(0) <= MAX_CHAIN,
        "a chain of `$ref`s is longer than the depth limit of {MAX_CHAIN} references"
    );
    if let Some(length) = known {
        return Ok(length);
    }
    lengths.insert(pointer, 0);
    let mut length = 0;
    for next in root.pointer(pointer).map(pointers_in).unwrap_or_default() {
        length = length.max(1 + longest_chain(root, next, depth + 1, lengths)?);
    }
    lengths.insert(pointer, length);
    Ok(length)
}

/// The targets of a schema's own references. Its definitions count only where something refers to them.
fn pointers_in(schema: &Value) -> Vec<&str> {
    let (mut pointers, mut unvisited) = (Vec::new(), vec![schema]);
    while let Some(value) = unvisited.pop() {
        pointers.extend(value["$ref"].as_str().and_then(|reference| reference.strip_prefix('#')));
        let fields = value.as_object().into_iter().flatten();
        let used = fields.filter(|(name, _)| !matches!(name.as_str(), "$defs" | "definitions"));
        unvisited.extend(used.map(|(_, inner)| inner).chain(value.as_array().into_iter().flatten()));
    }
    pointers
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use serde_json::{Map, Value, json};

    use super::{MAX_CHAIN, check_chains};

    fn any_of(targets: &[usize]) -> Value {
        json!({"anyOf": Vec::from_iter(targets.iter().map(|at| json!({"$ref": format!("#/$defs/d{at}")})))})
    }

    /// The root refers to the definitions in `entries`, and definition `i` to those in `links[i]`.
    fn schema(entries: &[usize], links: &[Vec<usize>]) -> Value {
        let mut root = any_of(entries);
        root["$defs"] = Map::from_iter(links.iter().enumerate().map(|(at, to)| (format!("d{at}"), any_of(to)))).into();
        root
    }

    #[test]
    fn a_cycle_counts_once_and_an_unused_chain_not_at_all() {
        let ring = |length: usize| Vec::from_iter((0..length).map(|at| vec![(at + 1) % length]));
        assert!(check_chains(&schema(&[0], &ring(200))).is_ok());
        assert!(check_chains(&schema(&[], &ring(2000))).is_ok());
        assert!(check_chains(&schema(&[0], &ring(2000))).unwrap_err().to_string().contains("depth limit of 256"));
    }

    proptest! {
        #![proptest_config(shardwright_tests::fuzz::seeded())]

        #[test]
        fn a_schema_without_cycles_is_refused_just_if_its_longest_chain_is_too_long(
            steps in prop::collection::vec(prop::collection::vec(1..3usize, 1..4), 200..400),
            entries in prop::collection::vec(0..200usize, 1..9),
        ) {
            let within = |(at, steps): (usize, &Vec<usize>)| Vec::from_iter(steps.iter().map(|step| at + step));
            let links = Vec::from_iter(steps.iter().enumerate().map(within));
            let mut lengths = vec![0; links.len() + 2];
            for (at, to) in links.iter().enumerate().rev() {
                lengths[at] = 1 + to.iter().map(|next| lengths[*next]).max().unwrap();
            }
            let longest = 1 + entries.iter().map(|at| lengths[*at]).max().unwrap();
            prop_assert_eq!(check_chains(&schema(&entries, &links)).is_ok(), longest <= MAX_CHAIN);
        }
    }
}
