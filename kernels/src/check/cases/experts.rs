//! The cases for a mixture of experts.

use std::ops::Range;

use crate::Element::{F32, Half, U32};
use crate::check::fixture::Fixture;
use crate::{
    Activate, Activation, ExpertGroups, ExpertMatMul, MoeSum, Op, ROUTING_LISTS, Result, Routing, Scoring,
    SelectExperts, Tensor,
};

/// Runs the router, and adds up rows that are all different, so the sums also show which row each choice was given.
fn weights_and_sums(fixture: &mut Fixture, router: SelectExperts, width: usize, has_shared: bool) -> Result<Vec<f32>> {
    let SelectExperts { scores, routing, .. } = router;
    fixture.device.run(Op::SelectExperts(router))?;
    let (rows, output) = (fixture.tensor(routing.choices(), width, F32)?, fixture.tensor(scores.rows, width, F32)?);
    let shared = has_shared.then(|| fixture.tensor(scores.rows, width, F32)).transpose()?;
    let shared_gate = (scores.columns > routing.experts).then_some(scores);
    fixture.result(Op::MoeSum(MoeSum { rows, routing, shared, shared_gate, output }), &[routing.topk_weights, output])
}

/// The logits take few values, so there are ties. The second router has a bias, scales and a shared expert's gate.
pub fn route_and_combine(fixture: &mut Fixture) -> Result<Vec<f32>> {
    fixture.both_widths(40, |fixture, width| {
        let is_plain = width % 2 == 0;
        let (tokens, experts, chosen) = if is_plain {
            (70 + fixture.size(60), 3 + fixture.size(6), 2)
        } else {
            (fixture.size(6), 32 + fixture.size(100), 8)
        };
        let scores = fixture.scaled(tokens, experts + usize::from(!is_plain), F32, 2.0)?;
        let mut router = SelectExperts::softmax(scores, is_plain, fixture.routing(tokens, experts, chosen)?);
        if !is_plain {
            (router.logit_bias, router.expert_scales) =
                (Some(fixture.vector(experts)?), Some(fixture.vector(experts)?));
        }
        weights_and_sums(fixture, router, width, !is_plain)
    })
}

/// DeepSeek's router. Each device rounds a sigmoid in its own way, so no two experts or groups may come near a tie: the
/// scores are sixteenths, and each expert's bias has a different fraction of one.
pub fn grouped_routing(fixture: &mut Fixture) -> Result<Vec<f32>> {
    let groups = ExpertGroups { count: 3 + fixture.size(5), chosen: 1 + fixture.size(2) };
    let (tokens, experts) = (fixture.size(6), groups.count * (2 + fixture.size(40)));
    let logit = |_, sixteenths: f32| (sixteenths / (16.0 - sixteenths)).ln();
    let bias = |expert, sixteenths: f32| (sixteenths - 8.0 + expert as f32 / (2 * experts) as f32) / 16.0;
    let (scores, routing) = (fixture.of_sixteenths(tokens, experts, logit)?, fixture.routing(tokens, experts, 6)?);
    let router = SelectExperts {
        scoring: Scoring::Sigmoid,
        correction_bias: Some(fixture.of_sixteenths(1, experts, bias)?),
        groups: Some(groups),
        scale: 2.5,
        ..SelectExperts::softmax(scores, true, routing)
    };
    weights_and_sums(fixture, router, 8, true)
}

/// One product gathers its input by token. The next has it by choice, and has a bias.
fn expert_matmuls(fixture: &mut Fixture, routing: Routing, shapes: [[usize; 2]; 2]) -> Result<Vec<f32>> {
    let (tokens, experts, mut results) = (routing.topk_weights.rows, routing.local_experts, Vec::new());
    for ([width, depth], gathers) in shapes.into_iter().zip([true, false]) {
        let weights = fixture.tensor(experts * width, depth, Half(fixture.device.dtype()))?;
        (0..experts).try_for_each(|expert| fixture.device.run(Op::Pack(weights.expert(expert, experts))))?;
        let input = fixture.activations(if gathers { tokens } else { routing.choices() }, depth)?;
        let bias = if gathers { None } else { Some((fixture.vector(weights.rows)?, 0.5)) };
        let output = fixture.tensor(routing.choices(), width, F32)?;
        let op = ExpertMatMul { input, gathers, weights, bias, routing, output };
        results.extend(fixture.result(Op::ExpertMatMul(op), &[output])?);
    }
    Ok(results)
}

/// In the first product some experts get no token. In the second, most get more than eight.
pub fn small_expert_matmul(fixture: &mut Fixture) -> Result<Vec<f32>> {
    let deep = [[fixture.size(40), 1024 + 8 * fixture.size(40)], [fixture.size(70), 8 * fixture.size(40)]];
    let shallow = [(); 2].map(|()| [fixture.size(40), 8 * fixture.size(20)]);
    let (few, more) = (fixture.routed(2, 5, 2, true)?, fixture.routed(24, 4, 2, true)?);
    Ok([expert_matmuls(fixture, few, deep)?, expert_matmuls(fixture, more, shallow)?].concat())
}

/// Some expert has over 64 tokens.
pub fn large_expert_matmul(fixture: &mut Fixture) -> Result<Vec<f32>> {
    let shapes = [[fixture.size(100), 128 + 8 * fixture.size(12)], [128 + fixture.size(20), 8 * fixture.size(8)]];
    let tokens = 96 + fixture.size(10);
    let routing = fixture.routed(tokens, 3, 2, true)?;
    expert_matmuls(fixture, routing, shapes)
}

/// A rank that has some of the experts, with each size of tile. With one token it often has no choice at all.
pub fn local_experts(fixture: &mut Fixture) -> Result<Vec<f32>> {
    let mut results = Vec::new();
    for (tokens, experts, Range { start, end }) in [(1, 9, 7..9), (9, 8, 2..5), (30, 4, 1..2)] {
        let routing =
            Routing { first_local: start, local_experts: end - start, ..fixture.routing(tokens, experts, 2)? };
        let router = SelectExperts::softmax(fixture.scaled(tokens, experts, F32, 2.0)?, true, routing);
        results.extend(weights_and_sums(fixture, router, 4, false)?);
        let shapes = [(); 2].map(|()| [fixture.size(20), 8 * fixture.size(4)]);
        results.extend(expert_matmuls(fixture, routing, shapes)?);
        let (input, output) = (fixture.tensor(routing.choices(), 4, F32)?, fixture.activations(routing.choices(), 4)?);
        let op = Activate { routing: Some(routing), ..Activate::new(input, Activation::Relu, output) };
        results.extend(fixture.result(Op::Activate(op), &[output])?);
    }
    Ok(results)
}

impl Fixture<'_> {
    /// Runs the router on scores that take few distinct values, so that there are ties.
    pub fn routed(&mut self, tokens: usize, experts: usize, chosen: usize, renormalises: bool) -> Result<Routing> {
        let (scores, routing) = (self.scaled(tokens, experts, F32, 2.0)?, self.routing(tokens, experts, chosen)?);
        self.device.run(Op::SelectExperts(SelectExperts::softmax(scores, renormalises, routing)))?;
        Ok(routing)
    }

    fn routing(&mut self, tokens: usize, experts: usize, chosen: usize) -> Result<Routing> {
        let topk_weights = self.tensor(tokens, chosen, F32)?;
        let lists = self.place(ROUTING_LISTS as usize, topk_weights.count(), U32)?;
        Ok(Routing { experts, first_local: 0, local_experts: experts, topk_weights, lists })
    }

    /// f32 values, each made from its index and a random number of sixteenths, from 1 to 15.
    fn of_sixteenths(&mut self, rows: usize, columns: usize, value: impl Fn(usize, f32) -> f32) -> Result<Tensor> {
        let tensor = self.place(rows, columns, F32)?;
        let values = Vec::from_iter((0..tensor.count()).map(|index| value(index, self.random.u8(1..16).into())));
        self.device.write(tensor.offset, &F32.encode(&values))?;
        Ok(tensor)
    }
}
