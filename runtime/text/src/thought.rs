//! Tells the engine how this vocabulary spells a reasoning model's thought.

use std::sync::{Arc, PoisonError};

use anyhow::Result;
use shardwright_engine::{Reasoning, ThoughtMarkers};

use crate::vocabulary::Vocabulary;

/// A thought from `start` to `end`, of at most `budget` tokens. `is_open` says that the prompt has opened it.
///
/// The first call with a pair of markers reads the whole vocabulary.
pub fn reasoning(
    vocabulary: &Arc<Vocabulary>,
    start: &str,
    end: &str,
    is_open: bool,
    budget: Option<usize>,
) -> Result<Reasoning> {
    let (markers, vocabulary) = (markers(vocabulary, start, end)?, vocabulary.clone());
    Ok(Reasoning::new(markers, move |token| vocabulary.bytes(token), is_open, budget))
}

fn markers(vocabulary: &Vocabulary, start: &str, end: &str) -> Result<Arc<ThoughtMarkers>> {
    let mut last = vocabulary.thought_markers.lock().unwrap_or_else(PoisonError::into_inner);
    if let Some((_, markers)) = last.as_ref().filter(|(texts, _)| *texts == [start, end]) {
        return Ok(markers.clone());
    }
    let (bytes, is_added) = (|token| vocabulary.bytes(token), |token| vocabulary.is_added(token));
    let markers = Arc::new(ThoughtMarkers::new(start, end, vocabulary.size, bytes, is_added)?);
    *last = Some(([start, end].map(String::from), markers.clone()));
    Ok(markers)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn markers_are_looked_up_once_for_each_pair() {
        for tokenizer in crate::fuzz::tokenizers() {
            let vocabulary = Vocabulary::new(tokenizer, 300);
            let [first, same, other] = ["é>", "é>", "<s>"].map(|end| markers(&vocabulary, "<s>", end).unwrap());
            assert!(Arc::ptr_eq(&first, &same) && !Arc::ptr_eq(&first, &other));
        }
    }
}
