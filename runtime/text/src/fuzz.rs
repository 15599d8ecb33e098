//! A property test of chat templates, which are assembled from arbitrary fragments.

use proptest::prelude::*;
use serde_json::{Map, json};
use shardwright_tests::fuzz::seeded;

use crate::{Chat, Conversation};

const TEMPLATE_PIECES: [&str; 16] = [
    "{{",
    "}}",
    "{%",
    "%}",
    "{% for m in messages %}",
    "{% endfor %}",
    "{% generation %}",
    "{% endgeneration %}",
    " m",
    " messages",
    "[0]",
    ".content",
    " | tojson",
    "(indent=2)",
    " strftime_now('%Q')",
    "é",
];

proptest! {
    #![proptest_config(ProptestConfig { cases: 2000, ..seeded() })]

    #[test]
    fn a_template_renders_or_says_that_it_is_at_fault(
        pieces in prop::collection::vec(prop::sample::select(&TEMPLATE_PIECES[..]), 0..7),
    ) {
        let conversation = Conversation {
            messages: vec![json!({"role": "user", "content": "a"})],
            tools: Vec::new(),
            add_generation_prompt: true,
            continue_final_message: false,
            variables: Map::new(),
        };
        if let Err(error) = Chat::new(&pieces.concat(), None, &[], None).and_then(|chat| chat.render(conversation)) {
            prop_assert!(error.to_string().contains("chat template"), "{error}");
        }
    }
}
