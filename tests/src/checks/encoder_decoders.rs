//! Encoder-decoder models against the output of transformers.

use serde::Deserialize;
use serde_json::{Value, json};

use crate::reference::read;
use crate::server::Server;
use crate::{CHAT, TEXT, concurrently, with};

/// A request, and what transformers makes of it in float32; see `tests/reference/README.md`.
#[derive(Clone, Deserialize)]
pub struct Case {
    pub request: Value,
    pub beams: usize,
    #[serde(flatten)]
    pub expected: Output,
}

#[derive(Clone, Debug, Deserialize)]
pub struct Output {
    pub input_tokens: usize,
    /// Of each choice, best first.
    pub ids: Vec<Vec<u32>>,
    /// Of the first choice, as is `text`.
    pub logprobs: Vec<f32>,
    pub text: Option<String>,
}

pub fn cases(model: &str) -> Vec<Case> {
    read(&format!("encoder-decoders/{model}"))
}

/// The cases whose every token can be compared in int8, up to the first near tie.
pub fn greedy_cases(model: &str) -> Vec<Case> {
    cases(model).into_iter().filter(|case| case.beams == 1).collect()
}

/// Asks for a completion, or for a chat if the request has messages.
pub fn generate(server: &Server, request: &Value) -> Output {
    try_generate(server, request).expect("the server is overloaded")
}

/// `None` if the server turns it away with 429.
pub fn try_generate(server: &Server, request: &Value) -> Option<Output> {
    let is_chat = request.get("messages").is_some();
    let (path, logprobs) = if is_chat { (CHAT, json!(true)) } else { (TEXT, json!(0)) };
    let (status, reply) =
        server.post(path, with(request.clone(), json!({"logprobs": logprobs, "return_token_ids": true})));
    if status == 429 {
        return None;
    }
    assert_eq!(status, 200, "{request}: {reply}");
    let best = &reply["choices"][0];
    let (text, logprobs) = if is_chat {
        (&best["message"]["content"], each(&best["logprobs"]["content"], "logprob"))
    } else {
        (&best["text"], best["logprobs"]["token_logprobs"].clone())
    };
    let (input_tokens, ids) = (&reply["usage"]["prompt_tokens"], each(&reply["choices"], "token_ids"));
    let output = json!({"input_tokens": input_tokens, "ids": ids, "logprobs": logprobs, "text": text});
    Some(serde_json::from_value(output).unwrap_or_else(|error| panic!("{error}: {reply}")))
}

fn each(list: &Value, field: &str) -> Value {
    list.as_array().unwrap().iter().map(|entry| entry[field].clone()).collect()
}

/// What rounding may change, in log-probability.
#[derive(Clone, Copy)]
pub struct Bounds {
    pub worst_error: f32,
    pub mean_error: f32,
    /// Outputs may differ if they are this close. Without it, all must be equal.
    pub near_tie: Option<f32>,
}

/// The references of the random checkpoints have no near ties.
pub const RANDOM_F16: Bounds = Bounds { worst_error: 0.05, mean_error: 0.006, near_tie: None };
pub const RANDOM_INT8: Bounds = Bounds { worst_error: 0.4, mean_error: 0.06, near_tie: Some(0.3) };

#[derive(Debug, Default)]
pub struct Agreement {
    pub cases: usize,
    /// For each output that differs, how far from a tie it is.
    pub gaps: Vec<f32>,
    /// Tokens before the first difference of each case. The errors are of their log-probabilities.
    pub compared: usize,
    pub worst_error: f32,
    pub mean_error: f32,
}

impl Agreement {
    /// Asks for one case at a time.
    pub fn alone(server: &Server, cases: &[Case]) -> Self {
        Self::of(cases, &Vec::from_iter(cases.iter().map(|case| generate(server, &case.request))))
    }

    /// Asks for all cases at once.
    pub fn batched(server: &Server, cases: &[Case]) -> Self {
        Self::of(cases, &concurrently(cases, |case| generate(server, &case.request)))
    }

    pub fn of(cases: &[Case], outputs: &[Output]) -> Self {
        let (mut gaps, mut errors) = (Vec::new(), Vec::new());
        for (Case { request, beams, expected }, output) in cases.iter().zip(outputs) {
            assert_eq!(output.input_tokens, expected.input_tokens, "{request}");
            assert_eq!(
                [output.ids.len(), output.logprobs.len()],
                [expected.ids.len(), output.ids[0].len()],
                "{request}"
            );
            let equal = output.ids[0].iter().zip(&expected.ids[0]).take_while(|(ours, theirs)| ours == theirs).count();
            let error = |at: usize| Some((output.logprobs.get(at)? - expected.logprobs.get(at)?).abs());
            errors.extend((0..equal).filter_map(error));
            if output.ids != expected.ids {
                println!("{request}\n  gave {output:?}\n  not {expected:?}");
                // Greedy search ties between two tokens, and beam search between whole sequences.
                let between_sequences = (mean(&output.logprobs) - mean(&expected.logprobs)).abs();
                gaps.push(if *beams == 1 { error(equal).unwrap_or(f32::INFINITY) } else { between_sequences });
            } else if expected.text.is_some() {
                assert_eq!(output.text, expected.text, "{request}");
            }
        }
        let worst_error = errors.iter().copied().fold(0.0, f32::max);
        Self { cases: outputs.len(), gaps, compared: errors.len(), worst_error, mean_error: mean(&errors) }
    }

    /// Even with near ties, at least half of the outputs must be equal.
    pub fn is_within(&self, bounds: Bounds) -> bool {
        self.gaps.iter().all(|gap| bounds.near_tie.is_some_and(|near_tie| *gap <= near_tie))
            && self.gaps.len() <= self.cases / 2
            && self.worst_error <= bounds.worst_error
            && self.mean_error <= bounds.mean_error
    }

    #[track_caller]
    pub fn assert_within(&self, what: &str, bounds: Bounds) {
        println!("{what}: {self:?}");
        assert!(self.is_within(bounds), "{what}: {self:?}");
    }
}

/// NaN for no values, which is within no bound.
fn mean(values: &[f32]) -> f32 {
    values.iter().sum::<f32>() / values.len() as f32
}
