//! What follows the last layer: logits and a sample, or pooling and perhaps a score.

use shardwright_ops::Element::F32;
use shardwright_ops::{Activate, Op, Pool, SoftCap, Tensor};

use super::instruction::{Action, Role};
use super::lowering::{Lowering, NormOutput, Update};
use crate::layout::weights::Scope;
use crate::layout::workspace::Buffer;
use crate::pooler::Pooling;
use crate::spec::ScoreHead;
use crate::task::Task;

impl Lowering<'_> {
    pub fn lm_head(&mut self, output: Update) {
        let model = &self.layout.model;
        let head = model.spec.lm_head.as_ref().filter(|_| self.pass.shape.logits > 0);
        let Some((head, weights)) = head.and_then(|head| Some((head, self.layout.lm_head()?))) else { return };
        let wanted = NormOutput { rows: Some(self.inputs.logits_indices), scale: head.input_scale };
        let hidden = self.add_and_norm(Role::FinalNorm, output, model.spec.last_stack().final_norm.as_ref(), wanted);
        if let Some(draft_head) = model.draft_head() {
            self.pass_on_hidden_states(draft_head, hidden);
        }
        let logits = self.views.tensor(Buffer::Projected, hidden.rows, weights.rows, F32);
        self.matmul(Role::LmHead, hidden, weights, logits);
        self.scope = Scope::Head;
        self.add_lora(hidden, &head.weight, logits);
        self.add_bias(Role::LmHead, logits, head.bias.as_ref());
        if let Some(cap) = head.soft_cap {
            self.run(Role::LmHead, Op::SoftCap(SoftCap { values: logits, cap }));
        }

        let (sample, gathered) = self.layout.sampler_in(self.views, self.pass.shape.logits);
        self.run(Role::Sampler, Op::Sample(sample));
        if self.pass.is_async {
            self.push(Role::Sampler, Action::AllGather(gathered.results));
        }
    }

    /// Leaves its result where [`RankLayout::pooled`](crate::layout::RankLayout::pooled) says.
    pub fn pooler(&mut self, output: Update, pooling: Pooling) {
        let (model, sequences) = (&self.layout.model, self.pass.shape.logits);
        if sequences == 0 {
            return;
        }
        let hidden =
            self.add_and_norm(Role::FinalNorm, output, model.spec.last_stack().final_norm.as_ref(), NormOutput::ALL);
        let head = model.spec.score_head.as_ref().filter(|_| model.task == Task::Rerank);
        let output = match head {
            Some(_) => self.activations(Buffer::RowParallelInput, sequences, hidden.columns),
            None => self.views.tensor(Buffer::Projected, sequences, hidden.columns, F32),
        };
        let ranges = Tensor { rows: sequences, columns: 2, ..self.inputs.logits_indices };
        self.run(Role::Pooler, Op::Pool(Pool { hidden, ranges, takes_max: pooling == Pooling::Max, output }));
        if let Some(head) = head {
            self.score(head, output);
        }
    }

    fn score(&mut self, head: &ScoreHead, pooled: Tensor) {
        self.scope = Scope::Head;
        let input = self.column_parallel(Role::Pooler, pooled, &head.dense);
        let mut hidden = self.activations(Buffer::RowParallelInput, input.rows, input.columns);
        let (bias, activation) = (self.optional(head.dense_bias.as_ref()), head.activation);
        let op = Activate { bias, ..Activate::new(input, activation, hidden) };
        self.run(Role::ActFn, Op::Activate(op));
        if let Some(norm) = &head.norm {
            let update = Update { values: Some(hidden), scale: 1.0, starts_residual: true, ..Update::default() };
            hidden = self.activations(Buffer::Normed, hidden.rows, hidden.columns);
            self.layer_norm(Role::Pooler, self.residual(hidden.rows), update, self.place(norm), None, hidden);
        }
        let scores = self.column_parallel(Role::Pooler, hidden, &head.classifier);
        self.add_bias(Role::Pooler, scores, Some(&head.classifier_bias));
    }
}
