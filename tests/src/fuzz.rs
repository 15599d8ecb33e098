//! For property tests.

use proptest::prelude::*;
use proptest::sample::Index;
use proptest::test_runner::RngSeed;
use serde_json::Value;

/// Every run sees the same cases.
pub fn seeded() -> ProptestConfig {
    ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() }
}

/// Any JSON, with `words` as its keys and as many of its strings.
pub fn values(words: &'static str) -> impl Strategy<Value = Value> {
    let word = move || prop::sample::select(Vec::from_iter(words.split_whitespace()));
    let leaf = prop_oneof![
        Just(Value::Null),
        any::<bool>().prop_map(Value::from),
        any::<i64>().prop_map(Value::from),
        (-2..4).prop_map(Value::from),
        (0..4).prop_map(Value::from),
        any::<f64>().prop_map(Value::from),
        ".{0,4}".prop_map(Value::from),
        word().prop_map(Value::from),
    ];
    leaf.prop_recursive(4, 16, 3, move |inner| {
        let fields = prop::collection::vec((word(), inner.clone()), 0..4);
        prop_oneof![prop::collection::vec(inner, 0..3).prop_map(Value::from), fields.prop_map(Value::from_iter)]
    })
}

/// Puts `value` in the place of some part of `whole`.
pub fn graft(whole: &mut Value, path: &[Index], value: Value) {
    let mut parts: Vec<&mut Value> = match whole {
        Value::Array(items) if !items.is_empty() && !path.is_empty() => items.iter_mut().collect(),
        Value::Object(fields) if !fields.is_empty() && !path.is_empty() => fields.values_mut().collect(),
        _ => return *whole = value,
    };
    graft(parts.swap_remove(path[0].index(parts.len())), &path[1..], value);
}
