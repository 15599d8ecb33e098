//! What the requests ask of a step's logits, and what they get. This is where drafts are verified.

use std::time::Instant;

use super::EngineCore;
use super::step::RowOwner;
use crate::sampler::{Outcome, RowRequest};
use crate::sequence::SequenceGroup;

/// The rows of each sequence that has drafts, and every other row by itself.
fn with_their_drafts(owners: &[RowOwner]) -> impl Iterator<Item = &[RowOwner]> {
    owners.chunk_by(|_, next| next.is_draft)
}

impl EngineCore {
    /// A draft is cut where its grammar refuses it, or if that has not answered by `deadline`.
    pub(super) fn row_requests(&mut self, owners: &[RowOwner], deadline: Instant) -> Vec<RowRequest> {
        let mut rows = Vec::with_capacity(owners.len());
        for own in with_their_drafts(owners) {
            let (RowOwner { group_id, sequence, position, .. }, end) = (own[0], rows.len() + own.len());
            if let Some(SequenceGroup { sequences, request, .. }) = self.scheduler.running_group(group_id) {
                let sequence = &mut sequences[sequence];
                rows.push(request.row_request(&sequence.tokens, position));
                if own.len() > 1 {
                    let (tokens, drafts) = (&sequence.tokens[..=position], sequence.drafts.make_contiguous());
                    let of_drafts = request.draft_row_requests(tokens, drafts, deadline);
                    sequence.drafts.truncate(of_drafts.len());
                    rows.extend(of_drafts);
                }
            }
            rows.resize_with(end, RowRequest::default);
        }
        rows
    }

    pub(super) fn hand_out(&mut self, owners: Vec<RowOwner>, outcomes: Vec<Outcome>) {
        let mut outcomes = outcomes.into_iter();
        for own in with_their_drafts(&owners) {
            let outcomes = Vec::from_iter(outcomes.by_ref().take(own.len()));
            let Some(group) = self.scheduler.place_of(own[0].group_id) else { continue };
            // The row after a draft token counts only if that token is accepted.
            let rows = own.iter().zip(outcomes);
            let accepted =
                rows.map(|(owner, outcome)| self.deliver(group, *owner, outcome)).take_while(|is| *is).count();
            if own.len() > 1 {
                self.scheduler.reject_drafts(group);
                self.metrics.drafts.inc();
                self.metrics.draft_tokens.inc_by(own.len() as u64 - 1);
                self.metrics.accepted_tokens.inc_by(accepted as u64);
            }
        }
        for index in 0..self.scheduler.running.len() {
            let group = &mut self.scheduler.running[index];
            if group.awaits_fork() && !group.request.is_finished() {
                let continuations = group.request.choose_beams();
                self.scheduler.fork(index, &continuations);
            }
        }
    }

    /// Returns whether the outcome is the next draft token, and the sequence goes on from it.
    fn deliver(
        &mut self,
        group: usize,
        RowOwner { group_id, sequence, position, .. }: RowOwner,
        outcome: Outcome,
    ) -> bool {
        let SequenceGroup { sequences, request, .. } = &mut self.scheduler.running[group];
        let mut is_accepted = false;
        match outcome {
            Outcome::PromptLogprob(token) => request.send_prompt_logprob(token),
            Outcome::Sampled(token) => {
                let is_draft = sequences[sequence].drafts.front() == Some(&token.id);
                sequences[sequence].tokens[position + 1] = token.id;
                self.speculator.iter_mut().for_each(|speculator| speculator.observe_token(group_id, token.id));
                request.accept(token, is_draft);
                is_accepted = is_draft && !request.is_finished();
            }
            Outcome::Best(continuations) => request.add_continuations(sequence, continuations),
            Outcome::Failed(error) => request.fail(error),
        }
        if is_accepted {
            self.scheduler.accept_draft(group);
        }
        is_accepted
    }
}
