//! Hashes of a prompt's prefixes, from its text. The gateway has no tokenizer, and equal text gives equal tokens.

use std::collections::VecDeque;
use std::fmt;
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher, Hash, Hasher};

use serde::de::{Deserialize, DeserializeSeed, Deserializer, IgnoredAny, MapAccess, SeqAccess, Visitor};
use shardwright_protocol::without_billing_header;

/// About 32 tokens. A shorter prefix is not worth a choice of pod.
const BLOCK_BYTES: usize = 128;
/// Where a prompt has no messages, this much of it tells one conversation from another.
const CONVERSATION_BYTES: usize = 16 * BLOCK_BYTES;
/// A prompt is not taken to continue one that ended further back than this many blocks and messages.
const MAX_ENDS: usize = 512;

/// Every replica of the gateway computes the same hashes. Each covers the model's name.
#[derive(Debug, PartialEq)]
pub struct Prefix {
    /// Of the first block, or of the first message if that is shorter.
    pub head: u64,
    /// Of all up to the end of the user's first message, which every turn of a conversation repeats.
    pub conversation: u64,
    /// The assistant has had a turn, so some pod has cached more than others.
    pub has_history: bool,
    /// Of all up to each of the last ends of a block or a message, where the previous prompt may have ended. In a chat, none
    /// is before the assistant's last turn: where an older prompt went says little, since another replica has routed since.
    pub ends: VecDeque<u64>,
}

impl Prefix {
    /// The three are hashed apart and joined here, since a body may have them in any order.
    pub fn of(model: &str, system: Option<SystemDigest>, prompt: Digest) -> Self {
        let (system, whole) = (system.map(|SystemDigest(digest)| digest), prompt.hasher.finish());
        let head = system.as_ref().unwrap_or(&prompt);
        let before = hash((model, system.as_ref().map(|system| system.hasher.finish())));
        Self {
            head: hash((model, head.head.unwrap_or(head.hasher.finish()))),
            conversation: hash((before, prompt.first_user_message.or(prompt.first_blocks).unwrap_or(whole))),
            has_history: prompt.has_history,
            ends: prompt.ends.into_iter().map(|end| hash((before, end))).collect(),
        }
    }
}

/// With fixed keys, unlike a `HashMap`'s.
pub fn hash(value: impl Hash) -> u64 {
    BuildHasherDefault::<DefaultHasher>::default().hash_one(value)
}

/// Of a text, token ids, or a list of messages. It is taken while the body is parsed, so that the text is read only once.
#[derive(Default)]
pub struct Digest {
    hasher: DefaultHasher,
    bytes: usize,
    head: Option<u64>,
    first_blocks: Option<u64>,
    first_user_message: Option<u64>,
    ends: VecDeque<u64>,
    last_message: Option<(Role, u64)>,
    has_history: bool,
}

#[derive(Clone, Copy, PartialEq, serde::Deserialize)]
#[serde(field_identifier, rename_all = "lowercase")]
enum Role {
    User,
    Assistant,
    #[serde(other)]
    Other,
}

impl<'de> Deserialize<'de> for Digest {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let mut digest = Self::default();
        Text { digest: &mut digest, depth: 0 }.deserialize(deserializer).map(|()| digest)
    }
}

/// Of a system prompt in a field of its own. It is one message, however many parts it has.
pub struct SystemDigest(Digest);

impl<'de> Deserialize<'de> for SystemDigest {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let mut digest = Digest::default();
        Text { digest: &mut digest, depth: 1 }.deserialize(deserializer)?;
        digest.end_message(Role::Other);
        Ok(Self(digest))
    }
}

impl Digest {
    fn write(&mut self, mut text: &[u8]) {
        while !text.is_empty() {
            let (piece, rest) = text.split_at(text.len().min(BLOCK_BYTES - self.bytes % BLOCK_BYTES));
            self.hasher.write(piece);
            (self.bytes, text) = (self.bytes + piece.len(), rest);
            if self.bytes.is_multiple_of(BLOCK_BYTES) {
                let hash = self.end();
                self.first_blocks = self.first_blocks.or((self.bytes == CONVERSATION_BYTES).then_some(hash));
            }
        }
    }

    fn end_message(&mut self, role: Role) {
        if let Some((Role::User | Role::Other, prompt_end)) = self.last_message.filter(|_| role == Role::Assistant) {
            self.has_history = true;
            self.ends.clear();
            self.ends.push_back(prompt_end);
        }
        // No UTF-8 text has this byte.
        self.hasher.write_u8(0xff);
        let hash = self.end();
        self.first_user_message = self.first_user_message.or((role == Role::User).then_some(hash));
        self.last_message = Some((role, hash));
    }

    fn end(&mut self) -> u64 {
        let hash = self.hasher.finish();
        self.head.get_or_insert(hash);
        if self.ends.len() == MAX_ENDS {
            self.ends.pop_front();
        }
        self.ends.push_back(hash);
        hash
    }
}

/// Hashes the text in a JSON value, and keeps none of it. Clients move marks such as `cache_control` from turn to turn,
/// and send one text now as a string and now as a list of parts, so only the text itself counts.
struct Text<'a> {
    digest: &'a mut Digest,
    /// The objects around the value. One at depth 0 is a message.
    depth: usize,
}

#[derive(serde::Deserialize, PartialEq)]
#[serde(field_identifier, rename_all = "lowercase")]
enum Key {
    Role,
    Content,
    Text,
    #[serde(other)]
    Other,
}

impl<'de> DeserializeSeed<'de> for Text<'_> {
    type Value = ();

    fn deserialize<D: Deserializer<'de>>(self, deserializer: D) -> Result<(), D::Error> {
        deserializer.deserialize_any(self)
    }
}

impl<'de> Visitor<'de> for Text<'_> {
    type Value = ();

    fn expecting(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str("a prompt")
    }

    fn visit_str<E>(self, text: &str) -> Result<(), E> {
        self.digest.write(without_billing_header(text).as_bytes());
        Ok(())
    }

    fn visit_u64<E>(self, token: u64) -> Result<(), E> {
        self.digest.write(&(token as u32).to_le_bytes());
        Ok(())
    }

    fn visit_unit<E>(self) -> Result<(), E> {
        Ok(())
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut items: A) -> Result<(), A::Error> {
        while items.next_element_seed(Text { digest: self.digest, depth: self.depth })?.is_some() {}
        Ok(())
    }

    fn visit_map<A: MapAccess<'de>>(self, mut fields: A) -> Result<(), A::Error> {
        let mut role = Role::Other;
        while let Some(key) = fields.next_key()? {
            match key {
                Key::Role => role = fields.next_value()?,
                Key::Content | Key::Text => {
                    fields.next_value_seed(Text { digest: self.digest, depth: self.depth + 1 })?
                }
                Key::Other => _ = fields.next_value::<IgnoredAny>()?,
            }
        }
        if self.depth == 0 {
            self.digest.end_message(role);
        }
        Ok(())
    }
}

#[cfg(test)]
pub mod tests {
    use serde_json::{Value, json};

    use super::*;

    pub fn prefix(model: &str, prompt: Value) -> Prefix {
        Prefix::of(model, None, Digest::deserialize(prompt).unwrap())
    }

    /// A system prompt, and then the user and the assistant in turns.
    pub fn chat(system: &str, turns: &[impl AsRef<str>]) -> Prefix {
        let roles = ["user", "assistant"].into_iter().cycle();
        let turns = roles.zip(turns).map(|(role, text)| json!({"role": role, "content": text.as_ref()}));
        prefix("m", [json!({"role": "system", "content": system})].into_iter().chain(turns).collect())
    }

    fn continues(later: &Prefix, earlier: &Prefix) -> bool {
        later.ends.contains(earlier.ends.back().unwrap())
    }

    #[test]
    fn a_later_turn_continues_its_own_conversation_only() {
        let system = "Be brief. ".repeat(50);
        let (first, later, other) = (chat(&system, &["a"]), chat(&system, &["a", "b", "c"]), chat(&system, &["x"]));
        assert_eq!((first.head, first.conversation), (later.head, later.conversation));
        assert!(continues(&later, &first) && !continues(&later, &other));
        let third = chat(&system, &["a", "b", "c", "d", "e"]);
        assert!(continues(&third, &later) && !continues(&third, &first));
        assert!(other.head == first.head && other.conversation != first.conversation);
    }

    #[test]
    fn only_the_text_and_the_model_count() {
        let plain = json!([{"role": "user", "content": "Hello"}]);
        let part = json!({"type": "text", "text": "Hello", "cache_control": {"type": "ephemeral"}});
        assert_eq!(prefix("m", json!([{"content": [part], "role": "user"}])), prefix("m", plain.clone()));
        assert_ne!(prefix("adapter", plain.clone()).head, prefix("m", plain).head);
    }

    #[test]
    fn a_system_prompt_of_its_own_field_comes_first() {
        let with = |system: Value, question: &str| {
            let messages = Digest::deserialize(json!([{"role": "user", "content": question}])).unwrap();
            Prefix::of("m", Some(SystemDigest::deserialize(system).unwrap()), messages)
        };
        for system in [1, 50].map(|times| "Be brief. ".repeat(times)) {
            let (plain, longer) = (with(json!(system), "a"), with(json!(format!("{system}Please.")), "a"));
            assert_eq!(with(json!([{"text": system[..3]}, {"text": system[3..]}]), "a"), plain);
            let billed = json!([{"text": "x-anthropic-billing-header: cch=abcde;"}, {"text": system}]);
            assert_eq!(with(billed, "a"), plain);
            assert_eq!(with(json!(format!("x-anthropic-billing-header: cch=1;\n{system}")), "a"), plain);
            assert_eq!(plain.head, chat(&system, &["b"]).head);
            assert!(plain.conversation != longer.conversation && !continues(&longer, &plain));
        }
    }

    #[test]
    fn a_text_or_a_list_of_tokens_is_continued_by_a_longer_one() {
        let text = |bytes: usize| prefix("m", "abcdefg".repeat(1 << 17)[..bytes].into());
        let tokens = |count: u32| prefix("m", (0..count).collect());
        for (earlier, later) in [(text(200), text(5000)), (text(800_000), text(810_000)), (tokens(40), tokens(999))] {
            assert!(continues(&later, &earlier) && later.head == earlier.head && later.ends.len() <= MAX_ENDS);
        }
    }
}
