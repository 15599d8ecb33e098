//! The sampler: from a step's logits to what each row's request asked for.
//!
//! The forward pass itself takes a first sample, with temperature and top-p. Each further stage runs only if some row needs it.

use anyhow::Result;
use shardwright_kernels::{Candidate, LogitRange, SampleRequest, SampleResult};
use shardwright_worker::Logits;

use crate::output::{Continuation, RequestError, Token};
use crate::penalties::LogitEdits;
use crate::sampling::Sampling;
use crate::typical::{self, TypicalRow};

/// What is asked of one row of logits.
#[derive(Default)]
pub struct RowRequest {
    pub wanted: Wanted,
    /// How many of the model's likeliest tokens to report.
    pub alternatives: usize,
    pub edits: LogitEdits,
    pub token_bitmask: Option<Vec<u32>>,
}

impl RowRequest {
    /// Whether the forward pass's own sample is all that it asks, so that the next step may overwrite the logits.
    pub fn needs_only_first_sample(&self) -> bool {
        let is_plain = match self.wanted {
            Wanted::Nothing => true,
            Wanted::Sample(sampling) => !sampling.has_floor(),
            Wanted::PromptLogprob(_) | Wanted::Forced { .. } | Wanted::Best { .. } => false,
        };
        is_plain && self.alternatives == 0 && !self.changes_logits()
    }

    fn changes_logits(&self) -> bool {
        !self.edits.is_empty() || self.token_bitmask.is_some()
    }
}

#[derive(Default)]
pub enum Wanted {
    #[default]
    Nothing,
    /// The log-probability and the rank of the token that the prompt has next.
    PromptLogprob(u32),
    Sample(Sampling),
    /// This token, whatever the logits are.
    Forced {
        token: u32,
        is_for_beam: bool,
    },
    /// So many of the best tokens. They are scored among all, or if it `renormalizes`, among those that are allowed.
    Best {
        count: usize,
        renormalizes: bool,
    },
}

/// Log-probabilities are the model's own, whatever the edits and the temperature.
pub enum Outcome {
    PromptLogprob(Token),
    Sampled(Token),
    Best(Vec<Continuation>),
    Failed(RequestError),
}

pub fn outcomes(logits: Logits, unedited: &[SampleResult], rows: &[RowRequest]) -> Result<Vec<Outcome>> {
    let alternatives = logits.top(rows.iter().map(|row| row.alternatives))?;
    let ranks = ranks(&logits, unedited, rows)?;
    let mut sampled = unedited.to_vec();
    let mut requests = logits.requests().to_vec();
    for (request, row) in requests.iter_mut().zip(rows) {
        if let Wanted::Sample(sampling) = row.wanted
            && !sampling.has_floor()
        {
            request.top_p = sampling.top_p;
        }
    }
    if rows.iter().any(RowRequest::changes_logits) {
        let edits = rows.iter().enumerate().flat_map(|(index, row)| row.edits.in_row(index));
        let masks = rows.iter().enumerate().filter_map(|(index, row)| Some((index, row.token_bitmask.clone()?)));
        logits.edit(edits.collect(), masks.collect())?;
        if rows.iter().any(|row| matches!(row.wanted, Wanted::Sample(_) | Wanted::Best { renormalizes: true, .. })) {
            sampled = logits.sample(&requests)?;
        }
    }

    // The likeliest token survives any truncation but typical sampling.
    let truncated: Vec<Option<Sampling>> = (rows.iter().zip(&sampled))
        .map(|(row, sampled)| match row.wanted {
            Wanted::Sample(sampling)
                if sampling.has_floor()
                    && sampled.is_finite()
                    && (sampled.logit < sampled.max || sampling.is_typical()) =>
            {
                Some(sampling)
            }
            _ => None,
        })
        .collect();
    let best = logits.top(rows.iter().zip(&truncated).map(|(row, truncated)| match row.wanted {
        Wanted::Best { count, .. } => count,
        _ => truncated.map_or(0, |sampling| sampling.top_k),
    }))?;
    truncate(&logits, requests, &mut sampled, &truncated, &best)?;

    let outcome = |at: usize| outcome(&rows[at], &unedited[at], &sampled[at], ranks[at], &alternatives[at], &best[at]);
    Ok((0..rows.len()).map(outcome).collect())
}

/// The rank of each row's token of the prompt.
fn ranks(logits: &Logits, unedited: &[SampleResult], rows: &[RowRequest]) -> Result<Vec<Option<u32>>> {
    let wanted = || (0..rows.len()).filter(|at| matches!(rows[*at].wanted, Wanted::PromptLogprob(_)));
    let likelier = wanted().map(|at| above(at, unedited[at].target_logit, unedited[at].max));
    let mut ranks = vec![None; rows.len()];
    wanted().zip(logits.summarize(likelier.collect())?).for_each(|(at, likelier)| ranks[at] = Some(likelier.count + 1));
    Ok(ranks)
}

fn above(row: usize, floor: f32, max: f32) -> LogitRange {
    LogitRange { key: 0, row: row as u32, floor, ceiling: f32::INFINITY, max, temperature: 1.0, draws: 0 }
}

/// Applies min-p and top-k, then top-p to what those leave, and then typical sampling.
fn truncate(
    logits: &Logits,
    mut requests: Vec<SampleRequest>,
    sampled: &mut [SampleResult],
    rows: &[Option<Sampling>],
    best: &[Vec<Candidate>],
) -> Result<()> {
    let (mut is_stale, mut typical_rows) = (false, Vec::new());
    for (at, sampling) in rows.iter().enumerate().filter_map(|(at, row)| Some((at, (*row)?))) {
        let floor = sampling.floor(sampled[at].max, best[at].last().map(|last| last.logit));
        if sampling.is_typical() {
            let Sampling { temperature, top_p, typical_p, .. } = sampling;
            let range = LogitRange { key: requests[at].key, temperature, ..above(at, floor, sampled[at].max) };
            typical_rows.push(TypicalRow { range, top_p, typical_p });
            continue;
        }
        is_stale |= sampled[at].logit <= floor || sampling.top_p < 1.0;
        (requests[at].floor, requests[at].top_p) = (floor, sampling.top_p);
    }
    if is_stale {
        sampled.copy_from_slice(&logits.sample(&requests)?);
    }
    for (row, drawn) in typical_rows.iter().zip(typical::sample(&typical_rows, |ranges| logits.summarize(ranges))?) {
        if let Some(Candidate { logit, token }) = drawn {
            let sampled = &mut sampled[row.range.row as usize];
            (sampled.logit, sampled.token) = (logit, token);
        }
    }
    Ok(())
}

fn outcome(
    row: &RowRequest,
    unedited: &SampleResult,
    sampled: &SampleResult,
    rank: Option<u32>,
    likeliest: &[Candidate],
    best: &[Candidate],
) -> Outcome {
    if !(unedited.is_finite() && sampled.is_finite()) {
        return Outcome::Failed(RequestError::Internal("the model's logits are NaN or infinite for this prompt"));
    }
    let log_probability = |logit| unedited.log_probability(logit);
    let token = |id, logit| Token {
        id,
        log_probability: log_probability(logit),
        rank,
        alternatives: likeliest.iter().map(|other| (other.token, log_probability(other.logit))).collect(),
    };
    let unless_banned = |id, logit| Some(token(id, row.edits.undo(id, logit)?));
    let found = match row.wanted {
        Wanted::Nothing => None,
        Wanted::PromptLogprob(id) => Some(Outcome::PromptLogprob(token(id, unedited.target_logit))),
        Wanted::Sample(_) => unless_banned(sampled.token, sampled.logit).map(Outcome::Sampled),
        Wanted::Forced { token: id, is_for_beam } => {
            let token = token(id, unedited.target_logit);
            Some(if is_for_beam {
                Outcome::Best(vec![Continuation { score: 0.0, token }])
            } else {
                Outcome::Sampled(token)
            })
        }
        Wanted::Best { renormalizes, .. } => {
            let softmax = if renormalizes { sampled } else { unedited };
            let continuation = |&Candidate { logit, token }| {
                Some(Continuation { score: softmax.log_probability(logit), token: unless_banned(token, logit)? })
            };
            Some(Outcome::Best(best.iter().filter_map(continuation).collect()))
        }
    };
    let no_token = || RequestError::Invalid("the request's constraints leave no token to choose".into());
    found.unwrap_or_else(|| Outcome::Failed(no_token()))
}
