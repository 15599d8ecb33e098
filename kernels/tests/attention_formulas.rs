//! The CPU's attention ops against their formulas. Every other device is checked against the CPU.

use shardwright_kernels::Element::{F32, Half, U32};
use shardwright_kernels::cpu::Cpu;
use shardwright_kernels::{
    BatchedMatMul, Bytes, Device, Dtype, Element, Error, Heads, KvCache, LatentRopeAndCache, NewKv, Op, PagedAttention,
    QkSquares, QueryScaling, Region, RmsNorm, RopeAndCache, Tensor,
};

const TOKENS: usize = 21;
const HALF: Element = Half(Dtype::F16);
const EPSILON: f32 = 0.01;
const MAGNITUDE: f32 = 1.25;

/// One sequence's prompt on a CPU.
struct Step {
    device: Box<dyn Device>,
    random: fastrand::Rng,
    used: u64,
}

impl Step {
    fn on_each_instruction_set() -> impl Iterator<Item = Self> {
        Cpu::of_each_kind(Dtype::F16.into(), 2).unwrap().into_iter().map(|mut cpu| {
            cpu.allocate(Bytes::mib(16)).unwrap();
            Self { device: Box::new(cpu), random: fastrand::Rng::with_seed(1), used: 0 }
        })
    }

    fn put(&mut self, rows: usize, element: Element, values: &[f32]) -> Tensor {
        let region = Region { offset: self.used, bytes: (values.len() * element.bytes()) as u64 };
        self.used = region.end().next_multiple_of(256);
        self.device.write(region.offset, &element.encode(values)).unwrap();
        Tensor::new(region, rows, values.len() / rows, element).unwrap()
    }

    fn random(&mut self, rows: usize, columns: usize, element: Element) -> (Tensor, Vec<f32>) {
        let values = Vec::from_iter((0..rows * columns).map(|_| f32::from(self.random.i8(..)) / 128.0));
        (self.put(rows, element, &values), values)
    }

    fn norm(&mut self, width: usize) -> (RmsNorm, Vec<f32>) {
        let (weight, values) = self.random(1, width, HALF);
        (RmsNorm { weight, offset: 0.5, epsilon: EPSILON }, values.iter().map(|weight| 0.5 + weight).collect())
    }

    /// The page lies between those of other layers, and all hold NaN.
    fn cache(&mut self, heads: Heads) -> KvCache {
        KvCache {
            blocks: self.put(3, HALF, &vec![f32::NAN; 3 * (heads.page_elements() + 80)]),
            page_start: 48,
            kv_heads: heads.kv_heads,
            head_dim: heads.head_dim,
            latent_dim: heads.latent_dim,
            positions: self.put(1, U32, &Vec::from_iter((0..TOKENS).map(|token| token as f32))),
            table_starts: self.put(1, U32, &[0.0; TOKENS]),
            tables: self.put(1, U32, &[2.0, 0.0]),
        }
    }

    fn attention(&mut self, qkv: Tensor, cache: KvCache, heads: usize) -> PagedAttention {
        PagedAttention {
            qkv,
            cache,
            scale: 2.0 / (cache.head_dim as f32).sqrt(),
            window: None,
            key_counts: None,
            position_bias: None,
            soft_cap: None,
            sinks: None,
            is_gated: false,
            split: None,
            output_scale: 1.0,
            output: self.random(TOKENS, heads * cache.value_dim(), F32).0,
        }
    }

    #[track_caller]
    fn assert_gives(&mut self, op: Op, output: Tensor, expected: &[f32]) {
        self.device.run(op).unwrap();
        let got = self.device.read_floats(output).unwrap();
        assert_eq!(got.len(), expected.len());
        for (index, (got, expected)) in got.iter().zip(expected).enumerate() {
            assert!((got - expected).abs() < 3e-3, "value {index} is {got}, not {expected}: {op:?}");
        }
    }

    #[track_caller]
    fn assert_refuses(&mut self, op: Op) {
        assert!(matches!(self.device.run(op), Err(Error::InvalidOp(_))), "{op:?}");
    }
}

fn dot(a: &[f32], b: &[f32]) -> f32 {
    a.iter().zip(b).map(|(a, b)| a * b).sum()
}

fn normalized(values: &[f32], weights: &[f32]) -> Vec<f32> {
    let rms = (dot(values, values) / values.len() as f32 + EPSILON).sqrt();
    values.iter().zip(weights).map(|(value, weight)| value / rms * weight).collect()
}

fn rotated(values: &[f32], frequencies: &[f32], position: usize, is_interleaved: bool) -> Vec<f32> {
    let mut result = values.to_vec();
    for (pair, frequency) in frequencies.iter().enumerate() {
        let (a, b) = if is_interleaved { (2 * pair, 2 * pair + 1) } else { (pair, pair + frequencies.len()) };
        let (sin, cos) = (position as f32 * frequency).sin_cos();
        result[a] = MAGNITUDE * (values[a] * cos - values[b] * sin);
        result[b] = MAGNITUDE * (values[b] * cos + values[a] * sin);
    }
    result
}

/// Causal attention. Each argument has a row of all heads for each token.
fn attend(op: PagedAttention, [queries, keys, values]: [&[Vec<f32>]; 3], sinks: &[f32]) -> Vec<f32> {
    let (shape, mut output) = (op.shape(), Vec::new());
    for (token, queries) in queries.iter().enumerate() {
        for (head, query) in queries.chunks(shape.head_dim).enumerate() {
            let kv_head = head / shape.group;
            let scores = keys[..=token].iter().map(|keys| op.scale * dot(query, &keys[kv_head * shape.head_dim..]));
            let weights = Vec::from_iter(scores.map(|s| op.soft_cap.map_or(s, |cap| cap * (s / cap).tanh()).exp()));
            let total = weights.iter().sum::<f32>() + sinks.get(head).map_or(0.0, |sink| sink.exp());
            for dim in (kv_head * shape.value_dim()..).take(shape.value_dim()) {
                output
                    .push(weights.iter().zip(values).map(|(weight, values)| weight * values[dim]).sum::<f32>() / total);
            }
        }
    }
    output
}

#[test]
fn gates_sinks_a_soft_cap_and_scaled_queries_follow_their_formulas() {
    for mut step in Step::on_each_instruction_set() {
        let (cache, (qkv, rows)) = (step.cache(Heads::new(2, 3, 24)), step.random(TOKENS, 16 * 24, F32));
        let ((bias, biases), (sinks, sink_values)) = (step.random(1, qkv.columns, HALF), step.random(1, 6, HALF));
        let query_scaling = Some(QueryScaling { beta: 0.5, period: 4 });
        let rope = RopeAndCache { heads: 6, bias: Some(bias), query_scaling, ..RopeAndCache::plain(qkv, None, cache) };
        step.device.run(Op::RopeAndCache(rope)).unwrap();

        let [mut queries, keys, values, gates] = [0..6, 6..8, 8..10, 10..16].map(|heads| {
            let part = |row: &[f32]| (24 * heads.start..24 * heads.end).map(|at| row[at] + biases[at]).collect();
            rows.chunks(qkv.columns).map(part).collect::<Vec<Vec<f32>>>()
        });
        for (token, queries) in queries.iter_mut().enumerate() {
            queries.iter_mut().for_each(|query| *query *= 1.0 + 0.5 * (1.0 + (token as f32 / 4.0).floor()).ln());
        }
        let op =
            PagedAttention { soft_cap: Some(2.0), sinks: Some(sinks), is_gated: true, ..step.attention(qkv, cache, 6) };
        let ungated = attend(op, [&queries, &keys, &values], &sink_values);
        let expected = ungated.iter().zip(gates.concat()).map(|(value, gate)| value / (1.0 + (-gate).exp()));
        step.assert_gives(Op::PagedAttention(op), op.output, &Vec::from_iter(expected));

        step.assert_refuses(Op::RopeAndCache(RopeAndCache { heads: 13, ..rope }));
        step.assert_refuses(Op::RopeAndCache(RopeAndCache { normalizes_values: true, ..rope }));
        step.assert_refuses(Op::RopeAndCache(RopeAndCache { cache: KvCache { page_start: 96, ..cache }, ..rope }));
        step.assert_refuses(Op::PagedAttention(PagedAttention { sinks: Some(bias), ..op }));
        step.assert_refuses(Op::PagedAttention(PagedAttention { qkv: Tensor { columns: 11 * 24, ..qkv }, ..op }));
    }
}

#[test]
fn keys_serve_as_normalised_values_and_a_later_layer_reads_them() {
    for mut step in Step::on_each_instruction_set() {
        let (cache, (qkv, rows)) = (step.cache(Heads::new(2, 2, 512)), step.random(TOKENS, 6 * 512, F32));
        let ((norm, weights), turns) = (step.norm(1024), [vec![0.3; 64], vec![0.0; 192]].concat());
        let rope = RopeAndCache {
            heads: 4,
            new_kv: NewKv::KeysAsValues,
            qk_norm: Some(norm),
            normalizes_values: true,
            magnitude: MAGNITUDE,
            ..RopeAndCache::plain(qkv, Some(step.put(1, F32, &turns)), cache)
        };
        step.device.run(Op::RopeAndCache(rope)).unwrap();
        let (later, later_rows) = step.random(TOKENS, 4 * 512, F32);
        let qk_norm = Some(RmsNorm { weight: norm.weight.slice(0..512).unwrap(), ..norm });
        step.device.run(Op::RopeAndCache(RopeAndCache { qkv: later, new_kv: NewKv::None, qk_norm, ..rope })).unwrap();

        let roped = |token: usize, heads: &[f32], weights: &[f32]| {
            Vec::from_iter(heads.chunks(512).flat_map(|head| rotated(&normalized(head, weights), &turns, token, false)))
        };
        let plain_keys = || rows.chunks(qkv.columns).map(|row| &row[2048..]);
        let keys = Vec::from_iter(plain_keys().enumerate().map(|(token, keys)| roped(token, keys, &weights[512..])));
        let as_values = |keys: &[f32]| keys.chunks(512).flat_map(|key| normalized(key, &[1.0; 512])).collect();
        let values = Vec::from_iter(plain_keys().map(as_values));
        for (qkv, rows) in [(qkv, &rows), (later, &later_rows)] {
            let queries = rows.chunks(qkv.columns).enumerate().map(|(token, row)| roped(token, &row[..2048], &weights));
            let op = PagedAttention { scale: 0.05, ..step.attention(qkv, cache, 4) };
            let expected = attend(op, [&Vec::from_iter(queries), &keys, &values], &[]);
            step.assert_gives(Op::PagedAttention(op), op.output, &expected);
        }
    }
}

/// A second rank's heads are taken to be the same as this one's.
#[test]
fn a_norm_over_all_heads_adds_up_the_ranks_squares() {
    for mut step in Step::on_each_instruction_set() {
        let (cache, (qkv, rows)) = (step.cache(Heads::new(2, 2, 16)), step.random(TOKENS, 128, F32));
        let ((norm, weights), (parts, _)) = (step.norm(96), step.random(2 * TOKENS, 2, F32));
        for output in [parts.part(0..TOKENS), parts.part(TOKENS..2 * TOKENS)] {
            let squares = QkSquares { qkv, widths: [64, 32], scales: [1.0 / 128.0, 1.0 / 64.0], output };
            step.device.run(Op::QkSquares(squares)).unwrap();
        }
        let rope =
            RopeAndCache { qk_norm: Some(norm), mean_squares: Some(parts), ..RopeAndCache::plain(qkv, None, cache) };
        step.device.run(Op::RopeAndCache(rope)).unwrap();

        let queries = Vec::from_iter(rows.chunks(128).map(|row| normalized(&row[..64], &weights)));
        let keys = Vec::from_iter(rows.chunks(128).map(|row| normalized(&row[64..96], &weights[64..])));
        let values = Vec::from_iter(rows.chunks(128).map(|row| row[96..].to_vec()));
        let op = step.attention(qkv, cache, 4);
        step.assert_gives(Op::PagedAttention(op), op.output, &attend(op, [&queries, &keys, &values], &[]));
    }
}

/// The formula is the usual form, in which each head's keys are made from the latents.
#[test]
fn absorbed_latent_attention_equals_attention_over_expanded_keys() {
    let shapes = [(7, 32, 80, 16, true), (2, 10, 22, 4, false), (3, 16, 8, 8, true)];
    for (heads, nope_dim, latent_dim, rope_dim, is_interleaved) in shapes {
        for mut step in Step::on_each_instruction_set() {
            let (head_dim, query_dim) = (latent_dim + rope_dim, nope_dim + rope_dim);
            let cache = step.cache(Heads { latent_dim: Some(latent_dim), ..Heads::new(1, heads, head_dim) });
            let (queries, query_rows) = step.random(TOKENS, heads * query_dim, F32);
            let ((keys, key_rows), (norm, weights)) = (step.random(TOKENS, head_dim, F32), step.norm(latent_dim));
            let (frequencies, turns) = step.random(1, rope_dim / 2, F32);
            let [unrotated, absorbed] = [nope_dim, head_dim].map(|dim| step.random(TOKENS, heads * dim, F32).0);
            let (key_weights, matrices) = step.random(heads * latent_dim, nope_dim, HALF);
            (0..heads).for_each(|head| step.device.run(Op::Pack(key_weights.expert(head, heads))).unwrap());
            let magnitude = MAGNITUDE;
            let rope = LatentRopeAndCache {
                queries,
                keys,
                norm,
                frequencies,
                magnitude,
                is_interleaved,
                cache,
                unrotated,
                absorbed,
            };
            let absorb = BatchedMatMul { heads, input: unrotated, weights: key_weights, output: absorbed };
            step.device.run(Op::LatentRopeAndCache(rope)).unwrap();
            step.device.run(Op::BatchedMatMul(absorb)).unwrap();

            let op = PagedAttention { scale: 0.1, ..step.attention(absorbed, cache, heads) };
            let latents = Vec::from_iter(key_rows.chunks(head_dim).map(|key| normalized(&key[..latent_dim], &weights)));
            let mut expected = Vec::new();
            for (index, query) in query_rows.chunks(query_dim).enumerate() {
                let (token, matrix) = (index / heads, &matrices[index % heads * latent_dim * nope_dim..]);
                let query = [&query[..nope_dim], &rotated(&query[nope_dim..], &turns, token, is_interleaved)].concat();
                let weights = Vec::from_iter((0..=token).map(|at| {
                    let expand =
                        |dim| latents[at].iter().zip(matrix.chunks(nope_dim)).map(|(x, row)| x * row[dim]).sum();
                    let rest = rotated(&key_rows[at * head_dim..][latent_dim..head_dim], &turns, at, is_interleaved);
                    (op.scale * dot(&query, &Vec::from_iter((0..nope_dim).map(expand).chain(rest)))).exp()
                }));
                let value = |dim: usize| dot(&weights, &Vec::from_iter(latents.iter().map(|latent| latent[dim])));
                expected.extend((0..latent_dim).map(|dim| value(dim) / weights.iter().sum::<f32>()));
            }
            step.assert_gives(Op::PagedAttention(op), op.output, &expected);

            step.assert_refuses(Op::LatentRopeAndCache(LatentRopeAndCache { keys: queries, queries: keys, ..rope }));
            step.assert_refuses(Op::BatchedMatMul(BatchedMatMul { heads: 0, ..absorb }));
            step.assert_refuses(Op::RopeAndCache(RopeAndCache::plain(absorbed, None, cache)));
        }
    }
}
