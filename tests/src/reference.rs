//! Compares a server's output with that of transformers.

use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::{Value, json};

use crate::server::Server;

/// One greedy continuation in float32; see `tests/reference/README.md`.
#[derive(Clone, Deserialize)]
pub struct Case {
    pub prompt: Option<String>,
    pub messages: Option<Value>,
    pub prompt_ids: Vec<u32>,
    pub ids: Vec<u32>,
    pub logprobs: Vec<f32>,
    pub sure_tokens: usize,
    pub sure_text: Option<String>,
}

/// A request for a beam search or for penalised greedy output, and the sequences that it should give.
#[derive(Deserialize)]
pub struct Search {
    pub request: Value,
    pub ids: Value,
}

pub fn cases(name: &str) -> Vec<Case> {
    read(name)
}

pub fn searches(model: &str) -> Vec<Search> {
    read(&format!("{model}-search"))
}

impl Search {
    pub fn run(&self, server: &Server) -> Value {
        let mut request = self.request.clone();
        (request["temperature"], request["return_token_ids"]) = (json!(0), json!(true));
        let reply = server.reply("/v1/completions", request);
        reply["choices"].as_array().unwrap().iter().map(|choice| choice["token_ids"].clone()).collect()
    }

    /// Asks for all at once, each from a thread of its own.
    pub fn assert_all(server: &Server, searches: &[Self]) {
        assert!(!searches.is_empty());
        std::thread::scope(|scope| {
            for search in searches {
                scope.spawn(move || assert_eq!(search.run(server), search.ids, "{}", search.request));
            }
        });
    }
}

pub(crate) fn read<T: DeserializeOwned>(name: &str) -> Vec<T> {
    let lines = std::fs::read_to_string(format!("{}/reference/{name}.jsonl", env!("CARGO_MANIFEST_DIR"))).unwrap();
    lines.lines().map(|line| serde_json::from_str(line).unwrap()).collect()
}

/// A family's config as transformers 5 saves it.
pub fn saved_config(folder: &str, family: &str) -> Value {
    let path = format!("{}/reference/{folder}/{family}.json", env!("CARGO_MANIFEST_DIR"));
    serde_json::from_str(&std::fs::read_to_string(path).unwrap()).unwrap()
}

/// How far the output is from the reference, over the tokens before its first near tie.
#[derive(Debug, Default)]
pub struct Agreement {
    pub compared: usize,
    pub wrong_tokens: usize,
    pub worst_error: f32,
    total_error: f32,
}

impl Agreement {
    /// Asks for one case at a time.
    pub fn alone(server: &Server, cases: &[Case]) -> Self {
        cases.iter().map(|case| case.compare(server)).fold(Self::default(), Self::and)
    }

    /// Asks for all cases at once.
    pub fn batched(server: &Server, cases: &[Case]) -> Self {
        std::thread::scope(|scope| {
            let clients: Vec<_> = cases.iter().map(|case| scope.spawn(|| case.compare(server))).collect();
            clients.into_iter().map(|client| client.join().unwrap()).fold(Self::default(), Self::and)
        })
    }

    pub fn mean_error(&self) -> f32 {
        self.total_error / self.compared as f32
    }

    #[track_caller]
    pub fn assert_within(&self, tolerance: f32, least_tokens: usize) {
        println!("{self:?}");
        assert!(self.wrong_tokens == 0 && self.worst_error <= tolerance && self.compared >= least_tokens, "{self:?}");
    }

    fn and(self, other: Self) -> Self {
        Self {
            compared: self.compared + other.compared,
            wrong_tokens: self.wrong_tokens + other.wrong_tokens,
            worst_error: self.worst_error.max(other.worst_error),
            total_error: self.total_error + other.total_error,
        }
    }
}

impl Case {
    /// The same case, cut to its first tokens.
    pub fn first(&self, tokens: usize) -> Self {
        Self { sure_tokens: self.sure_tokens.min(tokens), sure_text: None, ..self.clone() }
    }

    fn compare(&self, server: &Server) -> Agreement {
        if self.sure_tokens == 0 {
            return Agreement::default();
        }
        let mut request =
            json!({"temperature": 0, "max_tokens": self.sure_tokens, "return_token_ids": true, "ignore_eos": true});
        let (choice, text, logprobs): (Value, Value, Vec<Value>);
        if let Some(messages) = &self.messages {
            (request["messages"], request["logprobs"]) = (messages.clone(), json!(true));
            choice = server.chat(request);
            text = choice["message"]["content"].clone();
            logprobs = choice["logprobs"]["content"]
                .as_array()
                .unwrap()
                .iter()
                .map(|entry| entry["logprob"].clone())
                .collect();
        } else {
            (request["prompt"], request["logprobs"]) =
                (self.prompt.clone().map_or(json!(self.prompt_ids), Value::from), json!(0));
            choice = server.complete(request);
            text = choice["text"].clone();
            logprobs = choice["logprobs"]["token_logprobs"].as_array().unwrap().clone();
        }
        assert_eq!(choice["prompt_token_ids"], json!(self.prompt_ids));
        assert_eq!(logprobs.len(), self.sure_tokens);

        let wrong_tokens = (0..self.sure_tokens).filter(|at| choice["token_ids"][at] != self.ids[*at]).count();
        if let Some(expected) = self.sure_text.as_ref().filter(|_| wrong_tokens == 0) {
            assert_eq!(&text, expected);
        }
        let errors =
            logprobs.iter().zip(&self.logprobs).map(|(got, expected)| (got.as_f64().unwrap() as f32 - expected).abs());
        let (worst_error, total_error) = (errors.clone().fold(0.0, f32::max), errors.sum());
        Agreement { compared: self.sure_tokens, wrong_tokens, worst_error, total_error }
    }
}
