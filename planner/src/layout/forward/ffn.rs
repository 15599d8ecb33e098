//! An MLP or a mixture of experts.
//!
//! Every rank routes alike. It has a slice of every expert or some experts whole, so either way an all-reduce follows.

use shardwright_ops::Element::{F32, U32};
use shardwright_ops::{Activate, ExpertMatMul, MoeSum, Op, ROUTING_LISTS, Routing, SelectExperts, Tensor};

use super::instruction::Role;
use super::lowering::{Lowering, Update};
use crate::layout::shard::{ExpertPlacement, width};
use crate::layout::workspace::Buffer;
use crate::spec::{BranchNorms, Ffn, Mlp, Moe, SublayerNorm};

const DENSE: [Role; 2] = [Role::GateUpProj, Role::DownProj];
const SHARED: [Role; 2] = [Role::SharedExpert, Role::SharedDownProj];

impl Lowering<'_> {
    /// `hidden` is `[tokens, hidden]`, and has been through the first part of `norm`.
    pub fn ffn(&mut self, ffn: &Ffn, norm: &SublayerNorm, hidden: Tensor) -> Update {
        match ffn {
            Ffn::Dense(mlp) => {
                self.mlp(DENSE, mlp, hidden, self.partial);
                return self.all_reduce(norm, mlp.biases.as_ref().map(|[_, down]| down));
            }
            Ffn::Moe(moe @ Moe { shared: Some(shared), norms: Some(norms), .. }) => {
                let sum = self.branches(moe, shared, norms, hidden);
                return Update { scale: 1.0, ..self.update(sum, norm) };
            }
            Ffn::Moe(moe) => self.moe(moe, hidden),
            Ffn::None => {}
        }
        self.all_reduce(norm, None)
    }

    fn mlp(&mut self, [first, second]: [Role; 2], mlp: &Mlp, hidden: Tensor, output: Tensor) {
        let gate_up = self.column_parallel(first, hidden, &mlp.gate_up_proj);
        let bias = self.optional(mlp.biases.as_ref().map(|[up, _]| up));
        let activate = Activate { bias, ..self.activation(mlp, gate_up) };
        self.run(Role::ActFn, Op::Activate(activate));
        self.linear(second, activate.output, &mlp.down_proj, output);
    }

    fn moe(&mut self, moe: &Moe, hidden: Tensor) {
        let (scores, routing) = self.route(moe, hidden);
        let shared = moe.shared.as_ref().map(|mlp| {
            let output = self.shared_output();
            self.mlp(SHARED, mlp, hidden, output);
            output
        });
        let Some([into_latent, out_of_latent]) = &moe.latent else {
            let (rows, shared_gate) =
                (self.experts(moe, routing, hidden), (scores.columns > routing.experts).then_some(scores));
            return self
                .run(Role::MoeSum, Op::MoeSum(MoeSum { rows, routing, shared, shared_gate, output: self.partial }));
        };

        let latent = self.activations(Buffer::MixerInput, hidden.rows, self.weights(into_latent).rows);
        self.linear(Role::OtherProj, hidden, into_latent, latent);
        let rows = self.experts(moe, routing, latent);
        self.run(Role::MoeSum, Op::MoeSum(MoeSum { rows, routing, shared: None, shared_gate: None, output: latent }));
        let routed = self.column_parallel(Role::OtherProj, latent, out_of_latent);
        let update =
            Update { values: Some(routed), scale: 1.0, starts_residual: shared.is_none(), ..Update::default() };
        self.add(Role::MoeSum, self.shared_output(), update, Some(self.partial));
    }

    /// Gemma 4's two branches. Each is normalised before they are added, so each has an all-reduce of its own.
    fn branches(&mut self, moe: &Moe, shared: &Mlp, norms: &BranchNorms, hidden: Tensor) -> Tensor {
        let (sum, residual) = (self.shared_output(), self.residual(hidden.rows));
        self.mlp(SHARED, shared, hidden, self.partial);
        let update = self.all_reduce(&SublayerNorm::Output(norms.shared_output.clone()), None);
        self.add(Role::MoeSum, sum, Update { starts_residual: true, ..update }, None);

        let scale = (hidden.columns as f32).sqrt().recip();
        let hidden = self.normalize(Role::PreFfnNorm, residual, &norms.router, scale, Buffer::Normed);
        let (_, routing) = self.route(moe, hidden);
        let hidden = self.normalize(Role::PreFfnNorm, residual, &norms.input, 1.0, Buffer::Normed);
        let rows = self.experts(moe, routing, hidden);
        self.run(
            Role::MoeSum,
            Op::MoeSum(MoeSum { rows, routing, shared: None, shared_gate: None, output: self.partial }),
        );
        let update = self.all_reduce(&SublayerNorm::Output(norms.output.clone()), None);
        self.add(Role::MoeSum, sum, update, None);
        sum
    }

    fn shared_output(&self) -> Tensor {
        self.views.tensor(Buffer::SharedOutput, self.partial.rows, self.partial.columns, F32)
    }

    /// Also returns the router's logits. They last until the sum, if they end with the gate of the shared expert.
    fn route(&mut self, Moe { router, experts, .. }: &Moe, hidden: Tensor) -> (Tensor, Routing) {
        let topk_weights = self.views.tensor(Buffer::TopkWeights, hidden.rows, experts.chosen as usize, F32);
        let local = self.layout.shard.experts(experts.count);
        let routing = Routing {
            experts: experts.count as usize,
            first_local: local.start as usize,
            local_experts: width(&local) as usize,
            topk_weights,
            lists: self.views.tensor(Buffer::Routing, ROUTING_LISTS as usize, topk_weights.count(), U32),
        };
        let buffer = if router.weight.0.len() > 1 { Buffer::Aside } else { Buffer::Projected };
        let op = SelectExperts {
            scores: self.product(Role::Router, hidden, &router.weight, buffer),
            logit_bias: self.optional(router.bias.as_ref()),
            scoring: router.scoring,
            correction_bias: self.optional(router.correction_bias.as_ref()),
            groups: router.groups,
            renormalises: experts.renormalises,
            scale: router.scale,
            expert_scales: self.optional(router.expert_scales.as_ref()),
            routing,
        };
        self.run(Role::SelectExperts, Op::SelectExperts(op));
        (op.scores, routing)
    }

    /// From a row for each token, to a row for each of its choices.
    fn experts(&mut self, Moe { mlp, clamped, .. }: &Moe, routing: Routing, input: Tensor) -> Tensor {
        let (shard, biases) =
            (&self.layout.shard, mlp.biases.as_ref().map(|both| both.each_ref().map(|bias| self.weights(bias))));
        // Of the ranks that have slices of one expert, only the first adds the bias of their sum.
        let adds_down_bias = shard.rank == 0 || shard.placement == ExpertPlacement::Whole;
        let down_scale = self.layout.precision().overflow_scale().recip();
        let (up_bias, down_bias) = (biases.map(|[up, _]| (up, 1.0)), biases.map(|[_, down]| (down, down_scale)));

        let op = ExpertMatMul {
            gathers: true,
            bias: up_bias,
            ..self.expert_matmul(input, self.weights(&mlp.gate_up_proj), routing)
        };
        self.run(Role::GateUpProj, Op::ExpertMatMul(op));
        let activate = Activate { clamped: *clamped, routing: Some(routing), ..self.activation(mlp, op.output) };
        self.run(Role::ActFn, Op::Activate(activate));
        let bias = down_bias.filter(|_| adds_down_bias);
        let op = ExpertMatMul { bias, ..self.expert_matmul(activate.output, self.weights(&mlp.down_proj), routing) };
        self.run(Role::DownProj, Op::ExpertMatMul(op));
        op.output
    }

    fn expert_matmul(&self, input: Tensor, weights: Tensor, routing: Routing) -> ExpertMatMul {
        let output = self.views.tensor(Buffer::Projected, routing.choices(), weights.rows / routing.local_experts, F32);
        ExpertMatMul { input, gathers: false, weights, bias: None, routing, output }
    }

    fn activation(&self, mlp: &Mlp, input: Tensor) -> Activate {
        let output =
            self.activations(Buffer::RowParallelInput, input.rows, input.columns >> usize::from(mlp.is_gated()));
        let output_scale = self.layout.precision().overflow_scale().recip();
        Activate { output_scale, ..Activate::new(input, mlp.activation, output) }
    }
}
