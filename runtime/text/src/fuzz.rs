//! Fixtures for this crate's tests, and property tests of chat templates, which are assembled from fragments.

use proptest::prelude::*;
use serde_json::{Map, Value, json};
use shardwright_engine::{MemoryBudget, Reservation};
use shardwright_tests::fuzz::seeded;
use tokenizers::Tokenizer;

use crate::template::ChatTemplate;

pub fn memory() -> Reservation {
    MemoryBudget::new(1 << 30).reservation()
}

/// One of GPT-2's kind and one of Llama 2's. The first 256 tokens are the bytes, and some merges span characters.
pub fn tokenizers() -> [Tokenizer; 2] {
    let is_printable = |byte: &u8| matches!(byte, b'!'..=b'~' | 0xa1..=0xac | 0xae..);
    let mut spare = ('\u{100}'..).map(String::from);
    let letter = |byte| if is_printable(&byte) { char::from(byte).into() } else { spare.next().unwrap() };
    let byte_level = json!({"type": "ByteLevel", "add_prefix_space": false, "trim_offsets": true, "use_regex": true});
    let replace = |from, to| json!({"type": "Replace", "pattern": {"String": from}, "content": to});
    let strip = json!({"type": "Strip", "content": " ", "start": 1, "stop": 0});
    [
        bpe(
            (0..=255).map(letter).collect(),
            "ŀ è,ª ŀè,a a,aa aa,Ġ Ġ,ĠĠ ĠĠ,Ġ a,a b,1 1,11 1,Ċ Ċ",
            json!({"pre_tokenizer": byte_level, "post_processor": byte_level, "decoder": byte_level}),
        ),
        bpe(
            (0..=255).map(|byte| format!("<0x{byte:02X}>")).chain(["▁", "a", "b"].map(String::from)).collect(),
            "▁ a,a a,aa aa,▁ ▁,▁▁ ▁▁,a b,b ▁",
            json!({
                "normalizer": {"type": "Sequence", "normalizers": [{"type": "Prepend", "prepend": "▁"}, replace(" ", "▁")]},
                "decoder": {"type": "Sequence", "decoders": [replace("▁", " "), {"type": "ByteFallback"}, {"type": "Fuse"}, strip]},
            }),
        ),
    ]
}

fn bpe(alphabet: Vec<String>, merges: &str, mut tokenizer: Value) -> Tokenizer {
    let tokens = alphabet.into_iter().chain(merges.split(',').map(|pair| pair.replace(' ', "")));
    let vocab = Map::from_iter(tokens.zip(0..).map(|(token, id)| (token, json!(id))));
    let merges = Vec::from_iter(merges.split(','));
    tokenizer["added_tokens"] = json!([{
        "id": vocab.len(), "content": "<s>", "special": true,
        "single_word": false, "lstrip": false, "rstrip": false, "normalized": false,
    }]);
    tokenizer["model"] = json!({"type": "BPE", "byte_fallback": true, "vocab": vocab, "merges": merges});
    tokenizer.to_string().parse().unwrap()
}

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

fn render(source: &str, variables: Value) -> anyhow::Result<String> {
    ChatTemplate::new(source, &Map::new())?.render(variables.as_object().unwrap(), &memory())
}

/// Expressions with only the values that minijinja and Python spell alike.
fn expression() -> impl Strategy<Value = String> {
    let leaves = ["7", "n", "'é~%'", "s", "m['items']", "m[ ('get') ]", "(3, 4)[1]", "([] | length)", "-n"];
    prop::sample::select(leaves.to_vec()).prop_map(String::from).prop_recursive(4, 16, 2, |inner| {
        let forms = [
            "A ~ B",
            "A~B",
            "(A) ~ (B)",
            "(A)",
            "A + B",
            "A * B",
            "(A) | string | length % 3 ~ B",
            "(A if n else B)",
            "[A, B][1]",
            "(A,\nB)[0]",
            "A | default(B)",
            "{'items': A}[\"items\"]",
        ];
        let form = prop::sample::select(forms.to_vec());
        (form, inner.clone(), inner).prop_map(|(form, a, b)| form.replace('A', &a).replace('B', &b))
    })
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 2000, ..seeded() })]

    #[test]
    fn a_template_renders_or_says_that_it_is_at_fault(
        pieces in prop::collection::vec(prop::sample::select(&TEMPLATE_PIECES[..]), 0..7),
    ) {
        if let Err(error) = render(&pieces.concat(), json!({"messages": [{"role": "user", "content": "a"}]})) {
            prop_assert!(error.to_string().contains("chat template"), "{error}");
        }
    }

    #[test]
    fn rewriting_a_template_keeps_its_meaning(expression in expression()) {
        // The first two tags switch on the rewrites that few templates need.
        let source = format!("{{{{ '' | safe }}}}{{{{ [].append(1) if false }}}}é{{{{ {expression} }}}}");
        let variables = json!({"n": 2, "s": "a", "m": {"items": 5, "get": "b"}});
        let expected = minijinja::Environment::new().render_str(&source, &variables).ok();
        prop_assert_eq!(render(&source, variables).ok(), expected);
    }

    #[test]
    fn a_format_string_gives_text_or_an_error(format in "[%{}():!.#*,<^0-9adefgrsxcé -]{0,8}") {
        for source in ["{{ f % a }}", "{{ f % (1.5, 'é') }}", "{{ f.format(1.5, 'é', a=-1) }}"] {
            if let Err(error) = render(source, json!({"f": format, "a": {"a": -1}})) {
                prop_assert!(error.to_string().contains("chat template"), "{error}");
            }
        }
    }
}
