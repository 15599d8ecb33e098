//! What passes between a model and its draft head, through [`Buffer::HiddenStates`].

use shardwright_ops::Element::F32;
use shardwright_ops::{CopyColumns, Op, Tensor};

use super::instruction::Role;
use super::lowering::{Lowering, NormOutput, Update};
use crate::layout::rank::RankLayout;
use crate::layout::weights::Scope;
use crate::layout::workspace::Buffer;
use crate::spec::{DraftHead, HeadKind, Norm};

/// In the model's pass.
impl<'a> Lowering<'a> {
    /// Before a layer. If EAGLE-3 reads its input, this adds `update` to the residual, and keeps a copy.
    pub fn keep_layer_input(&mut self, index: usize, update: Update) -> Update {
        let eagle3 = self.own_draft_head().and_then(|(_, head)| head.eagle3());
        let Some(place) = eagle3.and_then(|eagle3| eagle3.target_layers.iter().position(|each| *each == index)) else {
            return update;
        };
        let (residual, all) = (self.residual(self.partial.rows), self.concatenated(3));
        self.add(Role::DraftHead, residual, update, None);
        self.copy_columns(residual, None, place * residual.columns, all);
        Update::default()
    }

    /// After the last layer. Leaves the head a hidden state for each token, and returns what is left to add to the residual.
    pub fn keep_hidden_states(&mut self, output: Update) -> Update {
        let Some((draft, head)) = self.own_draft_head() else { return output };
        let states = self.views.tensor(Buffer::HiddenStates, self.partial.rows, draft.model.hidden as usize, F32);
        if head.eagle3().is_some() {
            let fc = draft.weights.matrix(Scope::Stack(0), &head.fc).tensor;
            self.matmul(Role::DraftHead, self.concatenated(3), fc, states);
            return output;
        }
        let final_norm = self.layout.model.spec.last_stack().final_norm.as_ref();
        let normed = self.add_and_norm(Role::FinalNorm, output, final_norm, NormOutput::ALL);
        self.copy_columns(normed, None, 0, states);
        Update::default()
    }

    fn own_draft_head(&self) -> Option<(&'a RankLayout, &'a DraftHead)> {
        let draft = self.layout.draft.as_deref()?;
        Some((draft, draft.model.draft_head()?))
    }
}

/// In the head's pass.
impl Lowering<'_> {
    /// Starts the residual. Returns the input of the first layer's attention, if that is not the residual's norm.
    pub fn join_hidden_states(&mut self, head: &DraftHead, embeddings: Update) -> Option<Tensor> {
        let (residual, input) = (self.residual(self.partial.rows), self.concatenated(2));
        let [embedding_norm, hidden_norm] =
            [&head.embedding_norm, &head.hidden_norm].map(|norm| Norm::Rms(norm.clone()));
        let normed = self.add_and_norm(Role::DraftHead, embeddings, Some(&embedding_norm), NormOutput::ALL);
        self.copy_columns(normed, None, 0, input);

        let states = self.hidden_states(self.layout.limits.tokens as usize);
        self.copy_columns(states, Some(self.inputs.hidden_rows), 0, residual);
        let normed = self.add_and_norm(Role::DraftHead, Update::default(), Some(&hidden_norm), NormOutput::ALL);
        self.copy_columns(normed, None, residual.columns, input);
        match &head.kind {
            HeadKind::Mtp => self.matmul(Role::DraftHead, input, self.weights(&head.fc), residual),
            HeadKind::Eagle3(eagle3) if eagle3.norms_residual => self.copy_columns(normed, None, 0, residual),
            HeadKind::Eagle3(_) => {}
        }
        head.eagle3().map(|_| input)
    }

    /// Leaves a hidden state for each row of logits, for the next draft token. `normed` is `[logits, hidden]`.
    pub fn pass_on_hidden_states(&mut self, head: &DraftHead, normed: Tensor) {
        let (residual, states) = (self.residual(self.partial.rows), self.hidden_states(normed.rows));
        match head.kind {
            HeadKind::Mtp => self.copy_columns(normed, None, 0, states),
            HeadKind::Eagle3(_) => self.copy_columns(residual, Some(self.inputs.logits_indices), 0, states),
        }
    }

    fn hidden_states(&self, rows: usize) -> Tensor {
        self.views.tensor(Buffer::HiddenStates, rows, self.partial.columns, F32)
    }

    /// `[tokens, parts × hidden]`
    fn concatenated(&self, parts: usize) -> Tensor {
        self.activations(Buffer::Concatenated, self.partial.rows, parts * self.partial.columns)
    }

    fn copy_columns(&mut self, input: Tensor, rows: Option<Tensor>, first_column: usize, output: Tensor) {
        self.run(Role::DraftHead, Op::CopyColumns(CopyColumns { input, rows, first_column, output }));
    }
}
