//! A gated delta-net or Mamba-2 layer, from `hidden` to `partial`.

use shardwright_ops::Element::F32;
use shardwright_ops::{CausalConv, GatedRmsNorm, Op, Recurrence, RecurrentScan, StateSlots, Tensor};

use super::instruction::Role;
use super::lowering::Lowering;
use crate::layout::workspace::Buffer;
use crate::spec::Recurrent;

impl Lowering<'_> {
    pub fn recurrent(&mut self, index: usize, layer: &Recurrent, hidden: Tensor) {
        let (layout, tokens, heads) = (self.layout, hidden.rows, self.layout.shard.recurrent_heads(layer.heads));
        let [conv_states, states] = layout.states_of(index);
        let batch = StateSlots {
            positions: self.inputs.positions,
            sequence_starts: self.inputs.sequence_starts,
            slots: self.inputs.state_slots,
            decodes: self.pass.shape.decodes,
        };
        let input = self.column_parallel(Role::QkvProj, hidden, &layer.in_proj);
        let rates = layer.ba_proj.as_ref().map_or(input, |ba| self.product(Role::OtherProj, hidden, ba, Buffer::Aside));

        let qkv = self.views.tensor(Buffer::MixerInput, tokens, heads.channels(), F32);
        let (weights, bias) = (self.weights(&layer.conv), self.optional(layer.conv_bias.as_ref()));
        self.run(
            Role::Conv,
            Op::CausalConv(CausalConv { input, weights, bias, states: conv_states, batch, output: qkv }),
        );

        let scratch = if layout.limits.on_gpu { heads.scan_scratch(tokens) } else { 0 };
        let scan = RecurrentScan {
            heads,
            qkv,
            rates,
            a_log: self.weights(&layer.a_log),
            dt_bias: self.weights(&layer.dt_bias),
            skip: self.optional(layer.skip.as_ref()),
            dt_limits: layer.dt_limits,
            states,
            batch,
            scratch: (scratch > 0).then(|| self.views.tensor(Buffer::ScanScratch, 1, scratch, F32)),
            output: self.views.tensor(Buffer::ScanOutput, tokens, heads.value_heads() * heads.value_dim, F32),
        };
        self.run(Role::Scan, Op::RecurrentScan(scan));

        // Mamba-2 normalises each group of heads, and the delta-net each head.
        let is_mamba = heads.recurrence == Recurrence::Mamba2;
        let norm = GatedRmsNorm {
            input: scan.output,
            gates: input,
            gate_column: heads.channels(),
            gates_first: is_mamba,
            norm: self.rms_norm(&layer.norm),
            norm_width: heads.value_dim * if is_mamba { heads.group } else { 1 },
            output_scale: layout.precision().overflow_scale().recip(),
            output: self.activations(Buffer::RowParallelInput, tokens, scan.output.columns),
        };
        self.run(Role::GatedNorm, Op::GatedRmsNorm(norm));
        self.row_parallel(Role::OProj, norm.output, &layer.out_proj);
    }
}
