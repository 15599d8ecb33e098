//! Speculative decoding must not change the output.

use serde_json::{Value, json};
use tempfile::TempDir;

use crate::checkpoint::TinyModel;
use crate::server::{Launch, Server, serve};
use crate::{TEXT, with};

/// A model in a folder, with a draft model that agrees with it about half of the time.
pub struct Pair {
    pub model: TempDir,
    pub draft: TempDir,
}

impl Pair {
    pub fn of(model: TinyModel) -> Self {
        Self { model: model.in_folder(), draft: model.blurred().in_folder() }
    }

    pub fn plain(&self, flags: &str) -> Launch {
        serve(self.model.path(), flags)
    }

    /// Every step drafts, however slow that is on this machine.
    pub fn by(&self, method: &str, flags: &str) -> Launch {
        let draft =
            if method == "draft" { format!("--draft-model {}", self.draft.path().display()) } else { String::new() };
        self.plain(&format!("--speculation {method} {draft} --always-speculate {flags}"))
    }
}

/// What the metrics have counted.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Counts {
    pub drafts: u64,
    pub draft_tokens: u64,
    pub accepted: u64,
}

impl Counts {
    pub fn of(server: &Server) -> Self {
        let [drafts, draft_tokens, accepted] = ["drafts", "draft_tokens", "accepted_tokens"]
            .map(|name| server.metric(&format!("spec_decode_num_{name}_total")) as u64);
        Self { drafts, draft_tokens, accepted }
    }

    /// What `work` adds.
    pub fn during(server: &Server, work: impl FnOnce()) -> Self {
        let before = Self::of(server);
        work();
        server.await_metric("requests_running", 0.0);
        let Self { drafts, draft_tokens, accepted } = Self::of(server);
        Self {
            drafts: drafts - before.drafts,
            draft_tokens: draft_tokens - before.draft_tokens,
            accepted: accepted - before.accepted,
        }
    }

    /// A test that has only one of the two shows nothing of rolling back.
    #[track_caller]
    pub fn assert_some_accepted_and_some_rejected(self, what: &str) {
        assert!(self.accepted > 0 && self.accepted < self.draft_tokens, "{what}: {self:?}");
    }
}

/// A text completion of so many tokens, from a prompt that ends shortly before a block does.
pub fn request(tokens: usize, more: Value) -> Value {
    let prompt = Vec::from_iter((0..29).map(|index| 40 + index * 7 % 23));
    let plain = json!({"prompt": prompt, "max_tokens": tokens, "temperature": 0, "seed": 5, "ignore_eos": true});
    with(with(plain, json!({"return_token_ids": true, "logprobs": 0})), more)
}

/// Every field of each choice must be the same, but log-probabilities may differ by `tolerance`.
#[track_caller]
pub fn assert_same_reply(plain: &Server, speculating: &Server, request: &Value, tolerance: f64) {
    let [expected, got] = [plain, speculating].map(|server| server.reply(TEXT, request.clone()));
    assert!(
        are_close(&expected["choices"], &got["choices"], tolerance),
        "{request}\n{}\n{}",
        expected["choices"],
        got["choices"]
    );
    assert_eq!(expected["usage"]["completion_tokens"], got["usage"]["completion_tokens"], "{request}");
}

fn are_close(a: &Value, b: &Value, tolerance: f64) -> bool {
    match (a, b) {
        (Value::Number(a), Value::Number(b)) => (a.as_f64().unwrap() - b.as_f64().unwrap()).abs() <= tolerance,
        (Value::Array(a), Value::Array(b)) => {
            a.len() == b.len() && a.iter().zip(b).all(|(a, b)| are_close(a, b, tolerance))
        }
        (Value::Object(a), Value::Object(b)) => {
            a.len() == b.len() && a.iter().all(|(name, a)| b.get(name).is_some_and(|b| are_close(a, b, tolerance)))
        }
        _ => a == b,
    }
}
