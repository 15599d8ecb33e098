use std::sync::Arc;

use proptest::prelude::*;

use super::{Next, Reasoning, ThoughtMarkers};

/// These follow the 256 bytes. The first four are added tokens.
const WORDS: [&str; 11] = ["<t>", "</t>", "<|end|>", "<|start|>", "<th", "ink>", "</", "think", ">\n", ">{", "ok"];

fn bytes(token: u32) -> Vec<u8> {
    u8::try_from(token).map_or_else(|_| WORDS[token as usize - 256].into(), |byte| vec![byte])
}

fn id(text: &str) -> u32 {
    (0..).find(|token| bytes(*token) == text.as_bytes()).unwrap()
}

fn reasoning([start, end]: [&str; 2], is_open: bool, budget: Option<usize>) -> Reasoning {
    let markers = ThoughtMarkers::new(start, end, 256 + WORDS.len(), bytes, |token| (256..260).contains(&token));
    Reasoning::new(Arc::new(markers.unwrap()), bytes, is_open, budget)
}

const ADDED: [&str; 2] = ["<t>", "</t>"];
const SPELLED: [&str; 2] = ["<think>", "</think>"];
const SEVERAL: [&str; 2] = ["<t>", "<|end|><|start|>ok"];

/// The tokens that are forced from here on.
fn forced(reasoning: &mut Reasoning, first_bitmask: Option<&[u32]>) -> Vec<u32> {
    let next = || {
        let Next::Forced(&[token, ..]) = reasoning.next(first_bitmask.is_some()) else { return None };
        assert!(!reasoning.push(token, first_bitmask));
        Some(token)
    };
    std::iter::from_fn(next).take(99).collect()
}

#[test]
fn a_budget_forces_what_is_left_of_the_end() {
    let cases: [(_, _, _, &[&str], &[&str]); 8] = [
        (ADDED, true, 0, &[], &["</t>"]),
        (ADDED, false, 2, &["\n", "<t>", "a", "b"], &["</t>"]),
        (ADDED, false, 2, &["<t>", "a"], &[]),
        (ADDED, false, 0, &["a", "<t>"], &[]),
        (ADDED, true, 1, &["<"], &["</t>"]),
        (ADDED, true, 2, &["</t>", "a", "b"], &[]),
        (SPELLED, false, 2, &["<", "think", ">\n", "a", "</"], &["think", ">"]),
        (SEVERAL, true, 1, &["<|end|>"], &["<|start|>", "ok"]),
    ];
    for (markers, is_open, budget, output, expected) in cases {
        let mut reasoning = reasoning(markers, is_open, Some(budget));
        for token in output {
            assert_eq!(reasoning.next(false), Next::Answer, "{output:?}");
            reasoning.push(id(token), None);
        }
        assert_eq!(forced(&mut reasoning, None), Vec::from_iter(expected.iter().map(|text| id(text))), "{output:?}");
    }
}

#[test]
fn a_character_is_completed_before_the_end_is_forced() {
    let mut reasoning = reasoning(ADDED, true, Some(1));
    reasoning.push(0xe4, None);
    assert_eq!(forced(&mut reasoning, None), [0x80, 0x80, id("</t>")]);
}

#[test]
fn a_token_that_both_could_claim_is_the_thought_s_only_if_it_is_added() {
    let (everything, nothing) = (Some(&[u32::MAX; 9][..]), Some(&[0; 9][..]));
    assert!(!reasoning(ADDED, false, None).push(id("<t>"), everything));
    assert!(reasoning(SPELLED, false, None).push(id("<th"), everything));

    let mut reasoning = reasoning(SPELLED, false, None);
    assert_eq!(reasoning.next(true), Next::AnswerOrOpener(&[id("<"), id("<th")]));
    assert!(!reasoning.push(id("<th"), nothing));
    assert_eq!(forced(&mut reasoning, nothing), [id("ink>")]);
    assert_eq!(reasoning.next(true), Next::Thought { banned: &[] });
    assert!(!reasoning.push(id("</"), nothing) && !reasoning.push(id("think"), nothing));
    // What follows the marker in these would get past the grammar.
    assert_eq!(reasoning.next(true), Next::Thought { banned: &[id(">\n"), id(">{")] });
    assert!(!reasoning.push(id(">"), nothing) && reasoning.push(id("a"), nothing));
}

#[test]
fn a_line_break_that_the_grammar_refuses_leads_only_to_a_thought() {
    let (everything, nothing) = (Some(&[u32::MAX; 9][..]), Some(&[0; 9][..]));
    assert!(reasoning(ADDED, false, None).push(id("\n"), everything));

    let mut reasoning = reasoning(ADDED, false, None).with_line_break(true);
    assert_eq!(reasoning.next(true), Next::AnswerOrOpener(&[id("\n"), id("<"), id("<t>")]));
    assert!(!reasoning.push(id("\n"), nothing));
    assert_eq!(reasoning.next(true), Next::Forced(&[id("<"), id("<t>")]));
    assert!(!reasoning.push(id("<t>"), nothing));
    assert!(matches!(reasoning.next(true), Next::Thought { .. }));
}

#[test]
fn markers_that_cannot_be_followed_are_refused() {
    let refusal = |start| ThoughtMarkers::new(start, "a", 128, bytes, |_| false).err().unwrap().to_string();
    assert!(refusal("").contains("empty") && refusal("é").contains("cannot spell"));
}

proptest! {
    #![proptest_config(shardwright_tests::fuzz::seeded())]

    #[test]
    fn the_answer_starts_after_the_first_end_in_any_split(
        pieces in prop::collection::vec(prop::sample::select(&["<", "</", "/", "t", ">", ">\n", "</t>"][..]), 0..30),
        end in prop::sample::select(&["</t>", "<</", "t>t>/"][..]),
    ) {
        let mut reasoning = reasoning(["<t>", end], true, None);
        for (at, piece) in pieces.iter().enumerate() {
            prop_assert_eq!(reasoning.push(id(piece), None), pieces[..at].concat().contains(end));
        }
    }
}
