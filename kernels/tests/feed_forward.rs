//! The CPU's routers, experts, activations and RMSNorm against their formulas, in f64. The other devices are checked
//! against the CPU.

use shardwright_kernels::Element::{F32, Half, U32};
use shardwright_kernels::cpu::Cpu;
use shardwright_kernels::{
    Activate, Activation, Bytes, ClampedSwiglu, Device, Dtype, Element, Error, ExpertGroups, ExpertMatMul,
    FusedAddRmsNorm, MoeSum, Op, ROUTING_LISTS, Region, RmsNorm, Routing, Scoring, SelectExperts, SoftCap, Tensor,
    single_rank,
};

const HALF: Element = Half(Dtype::Bf16);

type Matrix = Vec<Vec<f64>>;

struct Rank {
    device: Box<dyn Device>,
    random: fastrand::Rng,
    used: u64,
}

impl Rank {
    fn new(threads: usize) -> Self {
        let mut device = Box::new(Cpu::new(Dtype::Bf16, threads, single_rank()).unwrap());
        device.allocate(Bytes::mib(64)).unwrap();
        Self { device, random: fastrand::Rng::with_seed(1), used: 0 }
    }

    fn place(&mut self, rows: usize, columns: usize, element: Element) -> Tensor {
        let tensor = Tensor::new(Region { offset: self.used, bytes: 1 << 24 }, rows, columns, element).unwrap();
        self.used = (tensor.span().end as u64).next_multiple_of(64);
        tensor
    }

    /// Values within `±scale`.
    fn random(&mut self, rows: usize, columns: usize, element: Element, scale: f32) -> Tensor {
        let tensor = self.place(rows, columns, element);
        let values = Vec::from_iter((0..tensor.count()).map(|_| (2.0 * self.random.f32() - 1.0) * scale));
        self.device.write(tensor.offset, &element.encode(&values)).unwrap();
        tensor
    }

    fn nans(&mut self, rows: usize, columns: usize) -> Tensor {
        self.random(rows, columns, F32, f32::NAN)
    }

    fn read(&mut self, tensor: Tensor) -> Matrix {
        let values = self.device.read_floats(tensor).unwrap();
        values.chunks(tensor.columns).map(|row| row.iter().copied().map(f64::from).collect()).collect()
    }

    /// A vector, or what stands for it if it is absent.
    fn read_or(&mut self, vector: Option<Tensor>, width: usize, neutral: f64) -> Vec<f64> {
        vector.map_or(vec![neutral; width], |vector| self.read(vector).remove(0))
    }

    fn run(&mut self, op: Op) {
        self.device.run(op).unwrap();
    }

    fn router(&mut self, tokens: usize, experts: usize, top_k: usize) -> SelectExperts {
        let (topk_weights, lists) = (self.nans(tokens, top_k), self.place(ROUTING_LISTS as usize, tokens * top_k, U32));
        let routing = Routing { experts, first_local: 0, local_experts: experts, topk_weights, lists };
        SelectExperts::softmax(self.random(tokens, experts + 1, F32, 3.0), true, routing)
    }

    /// Each token's experts and their weights, as transformers' routers find them.
    fn route(&mut self, op: SelectExperts) -> Vec<Vec<(usize, f64)>> {
        let experts = op.routing.experts;
        let [bias, correction] = [op.logit_bias, op.correction_bias].map(|bias| self.read_or(bias, experts, 0.0));
        let scales = self.read_or(op.expert_scales, experts, 1.0);
        let of_token = |logits: &Vec<f64>| {
            let logits = zip_with(logits, &bias, |logit, bias| logit + bias);
            let total: f64 = logits.iter().map(|logit| logit.exp()).sum();
            let score = |x: &f64| if op.scoring == Scoring::Sigmoid { sigmoid(*x) } else { x.exp() / total };
            let scores = Vec::from_iter(logits.iter().map(score));
            let keys = zip_with(&scores, &correction, |score, bias| score + bias);
            let mut chosen = ranking(&keys);
            if let Some(groups) = op.groups {
                let size = experts / groups.count;
                let sums =
                    Vec::from_iter(keys.chunks(size).map(|keys| ranking(keys)[..2].iter().map(|i| keys[*i]).sum()));
                let best = ranking(&sums);
                chosen.retain(|expert| best[..groups.chosen].contains(&(expert / size)));
            }
            chosen.truncate(op.routing.topk_weights.columns);
            let total = if op.renormalises { chosen.iter().map(|expert| scores[*expert]).sum() } else { 1.0 };
            chosen.iter().map(|&i| (i, scores[i] / total * f64::from(op.scale) * scales[i])).collect()
        };
        self.read(op.scores).iter().map(of_token).collect()
    }
}

fn sigmoid(x: f64) -> f64 {
    1.0 / (1.0 + (-x).exp())
}

fn zip_with(a: &[f64], b: &[f64], combine: impl Fn(f64, f64) -> f64) -> Vec<f64> {
    a.iter().zip(b).map(|(a, b)| combine(*a, *b)).collect()
}

fn ranking(keys: &[f64]) -> Vec<usize> {
    let mut indices = Vec::from_iter(0..keys.len());
    indices.sort_by(|a, b| keys[*b].total_cmp(&keys[*a]));
    indices
}

#[track_caller]
fn assert_close(got: &[f64], expected: &[f64]) {
    assert_eq!(got.len(), expected.len());
    for (index, (got, expected)) in got.iter().zip(expected).enumerate() {
        assert!((got - expected).abs() <= 2e-5 * (1.0 + expected.abs()), "at {index}: {got}, not {expected}");
    }
}

#[test]
fn each_familys_router_chooses_and_weighs_as_its_formula_says() {
    let mut rank = Rank::new(3);
    let (softmax, groups) = (rank.router(40, 512, 10), Some(ExpertGroups { count: 8, chosen: 3 }));
    let (vector, correction_bias) = (Some(rank.random(1, 512, HALF, 1.0)), Some(rank.random(1, 512, F32, 0.3)));
    let minimax = SelectExperts { scoring: Scoring::Sigmoid, correction_bias, ..softmax };
    for op in [
        softmax,
        SelectExperts { renormalises: false, ..softmax },
        SelectExperts { logit_bias: vector, ..softmax },
        SelectExperts { expert_scales: vector, ..softmax },
        minimax,
        SelectExperts { groups, scale: 2.5, ..minimax },
        SelectExperts { groups, correction_bias: None, renormalises: false, ..minimax },
    ] {
        rank.run(Op::SelectExperts(op));
        let expected = Vec::from_iter(rank.route(op).concat().iter().map(|(_, weight)| *weight));
        assert_close(&rank.read(op.routing.topk_weights).concat(), &expected);
    }
}

/// The rows start as NaN, and those of other ranks stay so. With one token, some rank has no choice.
#[test]
fn the_ranks_sums_add_up_to_the_whole_mixture() {
    const EXPERTS: usize = 12;
    for (tokens, threads, width, depth) in [(1, 1, 24, 16), (1, 5, 300, 512), (7, 2, 40, 8), (450, 3, 150, 24)] {
        let mut rank = Rank::new(threads);
        let (router, input) = (rank.router(tokens, EXPERTS, 3), rank.random(tokens, depth, F32, 1.0));
        let (weights, bias) = (rank.random(EXPERTS * width, depth, HALF, 0.2), rank.random(EXPERTS, width, HALF, 1.0));
        let shared = rank.random(tokens, width, F32, 1.0);

        let [inputs, matrices, biases, logits, mut expected] =
            [input, weights, bias, router.scores, shared].map(|tensor| rank.read(tensor));
        for (token, choices) in rank.route(router).into_iter().enumerate() {
            for (column, sum) in expected[token].iter_mut().enumerate() {
                *sum *= sigmoid(logits[token][EXPERTS]);
                for &(expert, weight) in &choices {
                    let products = zip_with(&inputs[token], &matrices[expert * width + column], |x, w| x * w);
                    *sum += weight * (products.iter().sum::<f64>() + 0.25 * biases[expert][column]);
                }
            }
        }

        (0..EXPERTS).for_each(|expert| rank.run(Op::Pack(weights.expert(expert, EXPERTS))));
        let mut sums = vec![0.0; tokens * width];
        for local in [0..1, 1..3, 3..7, 7..EXPERTS] {
            let routing = Routing { first_local: local.start, local_experts: local.len(), ..router.routing };
            let (rows, output) = (rank.nans(routing.choices(), width), rank.nans(tokens, width));
            let own = local.start * width..local.end * width;
            let (weights, bias) = (weights.part(own.clone()), Some((bias.slice(own).unwrap(), 0.25)));
            let (shared, shared_gate) = (local.start == 0).then_some((shared, router.scores)).unzip();
            rank.run(Op::SelectExperts(SelectExperts { routing, ..router }));
            rank.run(Op::ExpertMatMul(ExpertMatMul { input, gathers: true, weights, bias, routing, output: rows }));
            rank.run(Op::MoeSum(MoeSum { rows, routing, shared, shared_gate, output }));
            sums = zip_with(&sums, &rank.read(output).concat(), |sum, term| sum + term);
        }
        assert_close(&sums, &expected.concat());
    }
}

#[test]
fn the_activations_follow_their_formulas() {
    let mut rank = Rank::new(2);
    let (both, input, output) = (rank.random(3, 74, F32, 12.0), rank.random(3, 37, F32, 12.0), rank.nans(3, 37));
    let (halves, gates) = (rank.read(both), rank.read(input));
    let [lefts, rights] =
        [0..37, 37..74].map(|half| Matrix::from_iter(halves.iter().map(|row| row[half.clone()].into())));
    let plain = Activate { output_scale: 0.5, ..Activate::new(input, Activation::Silu, output) };
    let mut check = |op, gates: &Matrix, formula: fn(f64, f64) -> f64| {
        rank.run(Op::Activate(op));
        let expected = zip_with(&gates.concat(), &rights.concat(), |gate, up| 0.5 * formula(gate, up));
        assert_close(&rank.read(output).concat(), &expected);
    };
    check(Activate { activation: Activation::ReluSquared, ..plain }, &gates, |x, _| x.max(0.0).powi(2));
    check(Activate { up: Some((both, 37)), ..plain }, &gates, |gate, up| gate * sigmoid(gate) * up);
    let clamped = Some(ClampedSwiglu { alpha: 1.702, limit: 7.0 });
    check(Activate { input: both, clamped, ..plain }, &lefts, |gate, up| {
        (up.clamp(-7.0, 7.0) + 1.0) * gate.min(7.0) * sigmoid(1.702 * gate.min(7.0))
    });
}

#[test]
fn the_soft_cap_keeps_the_digits_of_small_values() {
    let mut rank = Rank::new(2);
    for scale in [1e-4, 1.0, 200.0] {
        let values = rank.random(2, 9001, F32, scale);
        let before = rank.read(values).concat();
        rank.run(Op::SoftCap(SoftCap { values, cap: 30.0 }));
        let ratios = zip_with(&rank.read(values).concat(), &before, |got, x| got / (30.0 * (x / 30.0).tanh()));
        assert_close(&ratios, &vec![1.0; values.count()]);
    }
}

#[test]
fn rms_norm_follows_its_formula_with_and_without_each_part() {
    let (mut rank, width) = (Rank::new(2), 21);
    let [norm, update_norm] =
        [0.0, 1.0].map(|offset| RmsNorm { weight: rank.random(1, width, HALF, 1.0), offset, epsilon: 0.01 });
    let (residual, update) = (rank.random(1, width, F32, 2.0), rank.random(2, width, F32, 2.0));
    let plain = FusedAddRmsNorm::plain(residual, norm, rank.nans(1, width));
    let full = FusedAddRmsNorm {
        update: Some(update),
        update_scale: 1.5,
        update_bias: Some(rank.random(1, width, HALF, 1.0)),
        residual_scale: Some(rank.random(1, 1, HALF, 2.0)),
        output_scale: 0.75,
        ..plain
    };
    let normed = |rank: &mut Rank, x: Vec<f64>, norm: Option<RmsNorm>| {
        let Some(RmsNorm { weight, offset, .. }) = norm else { return x };
        let rms = (x.iter().map(|x| x * x).sum::<f64>() / width as f64 + 0.01).sqrt();
        zip_with(&x, &rank.read(weight)[0], |x, weight| x / rms * (f64::from(offset) + weight))
    };
    for op in [
        plain,
        full,
        FusedAddRmsNorm { update_norm: Some(update_norm), norm: None, ..full },
        FusedAddRmsNorm { norm: None, output: None, ..full },
    ] {
        let mut x = rank.read(residual).remove(0);
        if op.update.is_some() {
            let parts = rank.read(update);
            let sum = zip_with(&parts[0], &parts[1], |a, b| 1.5 * (a + b));
            let biased = zip_with(&sum, &rank.read_or(op.update_bias, width, 0.0), |sum, bias| sum + bias);
            let scale = rank.read_or(op.residual_scale, 1, 1.0)[0];
            x = zip_with(&x, &normed(&mut rank, biased, op.update_norm), |x, update| (x + update) * scale);
        }
        rank.run(Op::FusedAddRmsNorm(op));
        assert_close(&rank.read(residual)[0], &x);
        if let Some(output) = op.output {
            let expected = Vec::from_iter(normed(&mut rank, x, op.norm).iter().map(|x| x * f64::from(op.output_scale)));
            assert_close(&rank.read(output)[0], &expected);
        }
    }
}

#[test]
fn options_that_do_not_fit_are_refused() {
    let mut rank = Rank::new(1);
    let (router, vector) = (rank.router(2, 8, 3), rank.random(1, 4, HALF, 1.0));
    let (routing, rows, input, output) = (router.routing, rank.nans(6, 4), rank.nans(2, 4), rank.nans(2, 4));
    let grouped =
        |count, chosen| Op::SelectExperts(SelectExperts { groups: Some(ExpertGroups { count, chosen }), ..router });
    let activate = Activate::new(input, Activation::Silu, output);
    let norm = FusedAddRmsNorm::plain(input, RmsNorm { weight: vector, offset: 0.0, epsilon: 0.01 }, output);
    for op in [
        grouped(0, 0),
        grouped(3, 2),
        grouped(8, 4),
        grouped(4, 1),
        grouped(2, 3),
        Op::SelectExperts(SelectExperts { scores: input, ..router }),
        Op::SelectExperts(SelectExperts { logit_bias: Some(vector), ..router }),
        Op::SelectExperts(SelectExperts { routing: Routing { first_local: 1, ..routing }, ..router }),
        Op::MoeSum(MoeSum { rows, routing, shared: None, shared_gate: Some(router.scores), output }),
        Op::Activate(Activate { up: Some((router.scores, 6)), ..activate }),
        Op::Activate(Activate { clamped: Some(ClampedSwiglu { alpha: 1.0, limit: 7.0 }), ..activate }),
        Op::Activate(Activate { routing: Some(routing), ..activate }),
        Op::SoftCap(SoftCap { values: input, cap: 0.0 }),
        Op::FusedAddRmsNorm(FusedAddRmsNorm { starts_residual: true, ..norm }),
    ] {
        assert!(matches!(rank.device.run(op), Err(Error::InvalidOp(_))), "{op:?}");
    }
}
