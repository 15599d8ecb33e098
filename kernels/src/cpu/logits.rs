//! Logits processors and sampling.
//!
//! ```text
//! ApplyPenalties:    logit = (logit > 0 ? logit / penalty : logit × penalty) + bias
//! ApplyTokenBitmask: logit = MASKED_LOGIT where the token's bit is 0
//! TopLogits:         each row's k largest logits, by insertion into a sorted list
//! Sample:            token = argmax(logit + temperature × gumbel(key, token)), over the logits above the floor
//! TopP:              one round of rejection sampling, as the op describes it
//! SummarizeLogits:   sums over the logits between two bounds, and a draw from them
//! ```
//!
//! Shapes: `logits` is `[rows, width]`, f32: this rank's slice of the vocabulary.
//!
//! Tiling: a task of `Sample` takes one part of a row, a task of `TopLogits` a whole row, and a task of
//! `SummarizeLogits` one range. The other ops run on the calling thread.

use bytemuck::Zeroable;

use super::disjoint::DisjointSlices;
use super::format::Half;
use super::kernels::{Kernels, views};
use super::math::{exp, max_of, sum_of};
use super::simd::Isa;
use crate::MASKED_LOGIT;
use crate::{
    ApplyPenalties, ApplyTokenBitmask, Candidate, Embedding, FUTURE_TOKEN, GatheredSamples, LogitEdit, LogitRange,
    RangeSummary, Sample, SampleRequest, SampleResult, SummarizeLogits, TopLogits, TopP,
};

/// An upper bound on [`gumbel`]. A logit that cannot win even with this much noise needs none computed.
const MAX_NOISE: f32 = 17.0;
/// A search first asks whether any of so many logits could win, since few can.
const RUN: usize = 64;

impl<I: Isa, F: Half> Kernels<'_, I, F> {
    pub fn sample(self, op: Sample) {
        let Self { isa, pool, arena, .. } = self;
        views!(arena;
            logits: f32 = op.logits, requests: SampleRequest = op.requests, results: SampleResult = op.results);
        let results = DisjointSlices::new(results);
        let (width, parts) = (op.logits.columns, op.parts_each());
        pool.run(op.results.rows, &|task| {
            let (row, part) = (task / parts, task % parts);
            if requests[row].is_settled() {
                return;
            }
            let (start, end) = (width * part / parts, width * (part + 1) / parts);
            // SAFETY: each task takes its own result.
            let result = unsafe { results.slice(task, 1) };
            result[0] = isa.enable(
                #[inline(always)]
                || draw::<I>(&logits[row * width..][start..end], op.first_token + start as u32, requests[row]),
            );
        });
    }

    pub fn top_p(self, TopP { requests, draws }: TopP) {
        views!(self.arena; requests: SampleRequest = requests, results: SampleResult = draws.results);
        for (row, request) in requests.iter_mut().enumerate().filter(|(_, request)| !request.is_settled()) {
            let found = merged(results, draws, row, request.temperature);
            let is_first = request.stage == SampleRequest::FIRST_DRAW;
            request.stage = SampleRequest::SETTLED;
            if !is_first && found.mass < request.top_p {
                // The candidate is in the nucleus. An infinite score makes it win when the parts are merged.
                let first = &mut results[row * draws.parts];
                (first.score, first.logit, first.token) = (f32::INFINITY, request.floor, request.candidate);
            } else if found.logit < found.max && !(is_first && request.top_p >= 1.0) {
                request.top_p *= if is_first { found.mass } else { 1.0 };
                (request.floor, request.candidate) = (found.logit, found.token);
                request.stage = SampleRequest::TESTING_CANDIDATE;
            }
        }
    }

    pub fn summarize_logits(self, op: SummarizeLogits) {
        let Self { isa, pool, arena, .. } = self;
        views!(arena; logits: f32 = op.logits, ranges: LogitRange = op.ranges, summaries: RangeSummary = op.summaries);
        let (summaries, width) = (DisjointSlices::new(summaries), op.logits.columns);
        pool.run(ranges.len(), &|task| {
            // SAFETY: each task takes its own summary.
            let summary = unsafe { summaries.slice(task, 1) };
            summary[0] = isa.enable(
                #[inline(always)]
                || summarize::<I>(&logits[ranges[task].row as usize * width..][..width], op.first_token, ranges[task]),
            );
        });
    }

    /// Replaces each `FUTURE_TOKEN` by the token that was sampled, and then runs the embedding.
    pub fn embedding_of_sampled(self, op: Embedding, draws: GatheredSamples) {
        views!(self.arena; tokens: u32 = op.tokens, results: SampleResult = draws.results);
        for token in tokens.iter_mut().filter(|token| **token >= FUTURE_TOKEN) {
            *token = merged(results, draws, (*token - FUTURE_TOKEN) as usize, 0.0).token;
        }
        self.embedding(op);
    }

    pub fn apply_penalties(self, op: ApplyPenalties) {
        views!(self.arena; logits: f32 = op.logits, edits: LogitEdit = op.edits);
        for LogitEdit { row, token, penalty, bias } in edits.iter().copied() {
            let row = &mut logits[row as usize * op.logits.columns..][..op.logits.columns];
            if let Some(logit) = row.get_mut(token.wrapping_sub(op.first_token) as usize) {
                *logit = if *logit > 0.0 { *logit / penalty } else { *logit * penalty } + bias;
            }
        }
    }

    pub fn apply_token_bitmask(self, op: ApplyTokenBitmask) {
        views!(self.arena; logits: f32 = op.logits, allowed: u32 = op.allowed);
        let runs = logits.chunks_exact_mut(op.logits.columns).flat_map(|row| row.chunks_mut(32));
        for (run, word) in runs.zip(&*allowed).filter(|(_, word)| **word != u32::MAX) {
            run.iter_mut()
                .enumerate()
                .filter(|(bit, _)| word >> bit & 1 == 0)
                .for_each(|(_, logit)| *logit = MASKED_LOGIT);
        }
    }

    pub fn top_logits(self, op: TopLogits) {
        views!(self.arena; logits: f32 = op.logits, output: Candidate = op.output);
        let (output, width, count) = (DisjointSlices::new(output), op.logits.columns, op.output.columns / 2);
        self.pool.run(op.logits.rows, &|row| {
            // SAFETY: each task takes its own row.
            let best = unsafe { output.slice(row * count, count) };
            self.isa.enable(
                #[inline(always)]
                || find_best(&logits[row * width..][..width], op.first_token, best),
            );
        });
    }
}

fn merged(results: &[SampleResult], draws: GatheredSamples, row: usize, temperature: f32) -> SampleResult {
    let parts = draws.places(row).map(|place| results[place]);
    parts.reduce(|low, high| low.merge(high, temperature)).expect("the op was validated")
}

/// Fills `best` with the largest logits, in order.
#[inline(always)]
fn find_best(logits: &[f32], first_token: u32, best: &mut [Candidate]) {
    let mut kept = 0;
    for (first, run) in (first_token..).step_by(RUN).zip(logits.chunks(RUN)) {
        if kept == best.len() && !has_any(run, |logit| logit > best[kept - 1].logit) {
            continue;
        }
        for (token, &logit) in (first..).zip(run) {
            if kept < best.len() || logit > best[kept - 1].logit {
                kept = best.len().min(kept + 1);
                let place = best[..kept - 1].partition_point(|other| other.logit >= logit);
                best.copy_within(place..kept - 1, place + 1);
                best[place] = Candidate { logit, token };
            }
        }
    }
}

/// Without an early exit this is vectorised.
#[inline(always)]
fn has_any(logits: &[f32], is_wanted: impl Fn(f32) -> bool) -> bool {
    logits.iter().fold(false, |found, logit| found | is_wanted(*logit))
}

#[inline(always)]
fn draw<I: Isa>(logits: &[f32], first_token: u32, request: SampleRequest) -> SampleResult {
    let SampleRequest { key, temperature, floor, .. } = request;
    let mut result = SampleResult::zeroed();
    let max = max_of(logits, |logit| logit);
    (result.min, result.max) = (-max_of(logits, |logit| -logit), max);
    result.total = sum_of(logits, |logit| exp::<I>(logit - max));
    if temperature > 0.0 {
        result.mass = sum_of(logits, |logit| if logit > floor { exp::<I>((logit - max) / temperature) } else { 0.0 });
    }
    result.target_logit = *logits.get(request.target.wrapping_sub(first_token) as usize).unwrap_or(&f32::NEG_INFINITY);
    (result.score, result.logit, result.token) =
        gumbel_max(logits, first_token, key, temperature, |logit| logit > floor);
    result
}

#[inline(always)]
fn summarize<I: Isa>(logits: &[f32], first_token: u32, range: LogitRange) -> RangeSummary {
    let LogitRange { key, floor, ceiling, max, temperature, draws, .. } = range;
    let is_inside = |logit: f32| (logit > floor) & (logit < ceiling);
    let weight = |logit: f32| if is_inside(logit) { exp::<I>((logit - max) / temperature) } else { 0.0 };
    let drawn_from = if draws == 1 { logits } else { &[] };
    let (score, logit, token) = gumbel_max(drawn_from, first_token, key, temperature, is_inside);
    RangeSummary {
        count: logits.iter().map(|logit| u32::from(is_inside(*logit))).sum(),
        mass: sum_of(logits, weight),
        moment: sum_of(logits, |logit| weight(logit) * (logit - max)),
        above_floor: -max_of(logits, |logit| if logit > floor { -logit } else { f32::NEG_INFINITY }),
        below_floor: max_of(logits, |logit| if logit > floor { f32::NEG_INFINITY } else { logit }),
        score,
        logit,
        token,
    }
}

/// The best score among the logits that may be drawn, with its logit and its token.
#[inline(always)]
fn gumbel_max(
    logits: &[f32],
    first_token: u32,
    key: u64,
    temperature: f32,
    may_draw: impl Fn(f32) -> bool,
) -> (f32, f32, u32) {
    let mut best = (f32::NEG_INFINITY, 0.0, 0);
    for (first, run) in (first_token..).step_by(RUN).zip(logits.chunks(RUN)) {
        if !has_any(run, |logit| logit + temperature * MAX_NOISE > best.0) {
            continue;
        }
        for (token, &logit) in (first..).zip(run) {
            if may_draw(logit) && logit + temperature * MAX_NOISE > best.0 {
                let score = logit + temperature * gumbel(key, token);
                if score > best.0 {
                    best = (score, logit, token);
                }
            }
        }
    }
    best
}

/// Gumbel noise from output number `token` of SplitMix64. `sample.cu` computes the same.
fn gumbel(key: u64, token: u32) -> f32 {
    let mut bits = key.wrapping_add(u64::from(token).wrapping_mul(0x9e37_79b9_7f4a_7c15));
    bits = (bits ^ (bits >> 30)).wrapping_mul(0xbf58_476d_1ce4_e5b9);
    bits = (bits ^ (bits >> 27)).wrapping_mul(0x94d0_49bb_1331_11eb);
    let uniform = ((bits >> 41) as f32 + 0.5) / (1 << 23) as f32;
    -(-uniform.ln()).ln()
}
