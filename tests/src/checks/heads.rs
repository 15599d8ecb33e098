//! A draft head must draft what its makers' code does.
//!
//! The server does not reveal its drafts, but it counts the tokens that it accepts. Only three tokens can win in these
//! models, so a head that computes anything else soon has other counts.

use serde::Deserialize;
use serde_json::{Value, json};
use tempfile::TempDir;

use super::speculation::Counts;
use crate::TEXT;
use crate::heads::{WithHead, with_head};
use crate::reference::read;
use crate::server::{Launch, Server, serve};

/// The most that the reference has in a draft.
const DRAFT_TOKENS: usize = 3;
const BLOCK: usize = 16;
/// The first so many prompts are short enough to share a step.
const SHORT_PROMPTS: usize = 4;
/// The short prompts leave no row for drafts, and a lone sequence has all that it needs.
pub const FOUR_ROWS: &str = "--max-batch-tokens 4 --max-batch-sequences 4";

/// A model and its head, in their folders.
pub struct Folders {
    model: TempDir,
    eagle3: Option<TempDir>,
}

impl Folders {
    pub fn named(name: &str) -> Self {
        Self::of(&with_head(name))
    }

    pub fn of(both: &WithHead) -> Self {
        Self { model: both.model.in_folder(), eagle3: both.eagle3_in_folder() }
    }

    pub fn plain(&self, flags: &str) -> Launch {
        serve(self.model.path(), flags)
    }

    /// Every step drafts, however slow that is on this machine.
    pub fn speculating(&self, flags: &str) -> Launch {
        let of_eagle3 = |head: &TempDir| format!("eagle3 --draft-model {}", head.path().display());
        let method = self.eagle3.as_ref().map_or("mtp".to_owned(), of_eagle3);
        self.plain(&format!(
            "--speculation {method} --always-speculate --num-speculative-tokens {DRAFT_TOKENS} {flags}"
        ))
    }
}

#[derive(Deserialize)]
struct Case {
    prompt_ids: Vec<u32>,
    ids: Vec<u32>,
    /// The draft after each of `ids`, up to its first wrong token.
    drafts: Vec<Vec<u32>>,
}

impl Case {
    /// The prompt, with so many tokens of the output.
    fn prompt(&self, given: usize) -> Vec<u32> {
        [&self.prompt_ids, &self.ids[..given]].concat()
    }

    /// Adds the counts of a request for `ids[start..end]`. The step of its prompt has no drafts.
    fn count(&self, start: usize, end: usize, counts: &mut Counts) {
        let mut known = start + 1;
        while known + 1 < end {
            let drafted = DRAFT_TOKENS.min(end - known - 1);
            let pairs = self.drafts[known - 1].iter().zip(&self.ids[known..]).take(drafted);
            let accepted = pairs.take_while(|(draft, right)| draft == right).count();
            counts.drafts += 1;
            counts.draft_tokens += drafted as u64;
            counts.accepted += accepted as u64;
            known += accepted + 1;
        }
    }
}

pub struct Reference {
    name: String,
    cases: Vec<Case>,
}

impl Reference {
    pub fn of(name: &str) -> Self {
        Self { name: name.to_owned(), cases: read(&format!("heads/{name}")) }
    }

    /// Each prompt by itself, to the end of its output.
    pub fn assert_alone(&self, server: &Server) {
        self.cases.chunks(1).for_each(|case| self.assert_counts(server, case, 0, case[0].ids.len()));
    }

    pub fn assert_batched(&self, server: &Server) {
        self.assert_counts(server, &self.cases[..SHORT_PROMPTS], 0, self.cases[0].ids.len());
    }

    /// Starts after each token of each output, so that every draft of the reference is compared.
    pub fn assert_every_draft(&self, server: &Server) {
        self.cases.iter().for_each(|case| self.assert_drafts_from(server, case, 0));
    }

    /// The head must follow steps that have no drafts too. The server needs [`FOUR_ROWS`] and an empty prefix cache.
    pub fn assert_after_a_full_batch(&self, server: &Server) {
        let short = &self.cases[..SHORT_PROMPTS];
        self.generate(server, short, 0, short[0].ids.len());
        for case in short {
            // These take the keys of their first block from the prefix cache.
            let hits = server.metric("prefix_cache_hit_tokens_total");
            self.assert_drafts_from(server, case, BLOCK + 1 - case.prompt_ids.len());
            assert!(server.metric("prefix_cache_hit_tokens_total") > hits);
        }
    }

    fn assert_drafts_from(&self, server: &Server, case: &Case, first: usize) {
        for (start, draft) in case.drafts.iter().enumerate().skip(first) {
            // A token before the draft and one after it.
            self.assert_counts(server, std::slice::from_ref(case), start, start + draft.len() + 2);
        }
    }

    fn assert_counts(&self, server: &Server, cases: &[Case], start: usize, end: usize) {
        let mut expected = Counts { drafts: 0, draft_tokens: 0, accepted: 0 };
        cases.iter().for_each(|case| case.count(start, end, &mut expected));
        let counts = Counts::during(server, || self.generate(server, cases, start, end));
        let lengths = Vec::from_iter(cases.iter().map(|case| case.prompt_ids.len()));
        assert_eq!(counts, expected, "{}: tokens {start}..{end} after prompts of {lengths:?}", self.name);
    }

    fn generate(&self, server: &Server, cases: &[Case], start: usize, end: usize) {
        let prompts = Vec::from_iter(cases.iter().map(|case| case.prompt(start)));
        let request = json!({"prompt": prompts, "max_tokens": end - start, "temperature": 0, "return_token_ids": true});
        let reply = server.reply(TEXT, request);
        let outputs = Value::from_iter(reply["choices"].as_array().unwrap().iter().map(|it| it["token_ids"].clone()));
        assert_eq!(outputs, Value::from_iter(cases.iter().map(|case| &case.ids[start..end])), "{}", self.name);
    }
}
