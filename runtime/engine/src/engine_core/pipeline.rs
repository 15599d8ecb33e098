//! The engine's loop for several pipeline stages: it keeps a step in flight for each, so that all are busy.
//!
//! Each stage runs the steps in the order of their launch. So a prompt's next chunk can follow the last at once, and
//! blocks can be cached or reused as soon as a step is launched. Only a sequence's next token must be waited for.

use std::collections::VecDeque;
use std::sync::mpsc::Receiver;
use std::time::Instant;

use anyhow::Result;
use shardwright_worker::{Batch, Replica};

use super::EngineCore;
use super::step::{RunningStep, Step};
use crate::inbox::Message;
use crate::sampler::{self, RowRequest};

struct InFlight<'a> {
    step: RunningStep<'a>,
    rows: Vec<RowRequest>,
    launched: Instant,
}

impl EngineCore {
    /// Returns when told to stop or when a rank fails.
    pub fn run_pipeline(&mut self, replica: &Replica, inbox: &Receiver<Message>) -> Result<()> {
        let (mut in_flight, mut message, mut step_ended) = (VecDeque::new(), None, Instant::now());
        while self.take_in(message.take(), inbox) {
            let has_room = in_flight.len() < replica.stages();
            if let Some(left) = self.grammar_wait(step_ended).filter(|_| has_room) {
                message = inbox.recv_timeout(left).ok();
            } else if let Some(step) = has_room.then(|| self.schedule(&[])).flatten() {
                // The last stage may not have had the steps that still use a slot's old adapter.
                while let Some(oldest) = in_flight.pop_front_if(|_| !step.loads.is_empty()) {
                    self.land(oldest, replica)?;
                }
                in_flight.push_back(self.launch(step, replica)?);
            } else if let Some(oldest) = in_flight.pop_front() {
                self.land(oldest, replica)?;
                step_ended = Instant::now();
            } else {
                message = self.idle(replica, inbox)?;
            }
            // The last stage has room for one step's logits. The next must wait if the sampler will come back to those.
            for InFlight { step, rows, .. } in &mut in_flight {
                step.batch.enter_last_stage()?;
                if !rows.iter().all(RowRequest::needs_only_first_sample) {
                    break;
                }
            }
        }
        Ok(())
    }

    fn launch<'a>(&mut self, step: Step<Batch>, replica: &'a Replica) -> Result<InFlight<'a>> {
        let step = step.launch(replica, &mut self.loras)?;
        self.commit(&step.chunks);
        step.chunks.iter().for_each(|chunk| self.scheduler.running[chunk.group].rows_in_flight += chunk.logits);
        let launched = Instant::now();
        Ok(InFlight { rows: self.row_requests(&step.owners, launched), step, launched })
    }

    /// Waits for a step, and hands out its tokens.
    fn land(&mut self, InFlight { step, rows, launched }: InFlight, replica: &Replica) -> Result<()> {
        let Step { batch, chunks, encoder_tokens, owners, .. } = step;
        let (logits, first_samples) = batch.finish()?;
        // A decode waits for the whole pipeline, and a stage for its share of that.
        self.observe(&chunks, encoder_tokens, launched.elapsed());
        self.last_step = launched.elapsed() / replica.stages() as u32;
        for owner in &owners {
            self.scheduler.running_group(owner.group_id).into_iter().for_each(|group| group.rows_in_flight -= 1);
        }
        self.hand_out(owners, sampler::outcomes(logits, &first_samples, &rows)?);
        Ok(())
    }
}
