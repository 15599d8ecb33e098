//! Sampling on one rank's device, top-p included.

use bytemuck::Zeroable;
use shardwright_kernels::{Device, GatheredSamples, Op, Result, Sample, SampleRequest, SampleResult, TopP};
use shardwright_planner::layout::RankLayout;

/// Samples the first so many rows of the logits that a batch leaves.
pub struct Sampler {
    pub op: Sample,
    pub gathered: GatheredSamples,
    vocab: usize,
}

impl Sampler {
    pub fn new(layout: &RankLayout, rows: usize) -> Result<Self> {
        layout.sampler(rows).map(|(op, gathered)| Self { op, gathered, vocab: layout.vocab() })
    }

    /// If `is_async`, the other ranks get the results too.
    pub fn sample(&self, device: &mut dyn Device, is_async: bool) -> Result<()> {
        device.run(Op::Sample(self.op))?;
        if is_async { device.all_gather(self.gathered.results) } else { Ok(()) }
    }

    /// One round of top-p.
    pub fn top_p_op(&self) -> Op {
        Op::TopP(TopP { requests: self.op.requests, draws: self.gathered })
    }

    /// Follows [`sample`](Self::sample). If `is_async`, every round that may be needed is launched, and rows that have
    /// settled skip the rest. Otherwise the host stops when all have settled.
    pub fn apply_top_p(&self, device: &mut dyn Device, requests: &[SampleRequest], is_async: bool) -> Result<()> {
        let least = requests.iter().map(|request| request.top_p).fold(1.0, f32::min);
        if least == 1.0 {
            return Ok(());
        }
        let (redraws, mut states) = (TopP::redraws(least, self.vocab), requests.to_vec());
        for round in 0..=redraws {
            if round > 0 {
                self.sample(device, is_async)?;
            }
            if !is_async {
                device.all_gather(self.gathered.results)?;
            }
            device.run(self.top_p_op())?;
            if !is_async {
                device.read(self.op.requests.offset, bytemuck::cast_slice_mut(&mut states))?;
                if states.iter().all(SampleRequest::is_settled) {
                    break;
                }
            }
        }
        Ok(())
    }

    /// This rank's result for each request, from the bytes of its parts, which `read` fills in.
    pub fn results(
        &self,
        requests: &[SampleRequest],
        read: impl FnOnce(&mut [u8]) -> Result<()>,
    ) -> Result<Vec<SampleResult>> {
        let mut parts = vec![SampleResult::zeroed(); self.op.results.rows];
        read(bytemuck::cast_slice_mut(&mut parts))?;
        let merged = |(parts, request): (&[SampleResult], &SampleRequest)| {
            parts.iter().copied().reduce(|low, high| low.merge(high, request.temperature))
        };
        Ok(parts.chunks(self.gathered.parts).zip(requests).flat_map(merged).collect())
    }
}

#[cfg(test)]
mod tests {
    use shardwright_kernels::Element::F32;
    use shardwright_kernels::SharedMemoryCommunicator;
    use shardwright_kernels::cpu::Cpu;
    use shardwright_planner::{Hardware, ModelConfig, Request, plan};

    use super::*;

    const PROBABILITIES: [f32; 5] = [0.05, 0.4, 0.1, 0.3, 0.15];
    const DRAWS: usize = 20_000;

    /// Samples on two ranks, with the real ops.
    fn frequencies(temperature: f32, top_p: f32, is_async: bool) -> [f32; 5] {
        let config = r#"{"model_type": "llama", "architectures": ["LlamaForCausalLM"], "hidden_size": 8,
            "vocab_size": 5, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2,
            "max_position_embeddings": 16}"#;
        let rows = Some(DRAWS as u64);
        let request =
            Request { shards: Some(2), max_batch_tokens: rows, max_batch_sequences: rows, ..Request::default() };
        let plan = plan(&ModelConfig::parse(config).unwrap(), &request, &Hardware::Cpu).unwrap();
        let mut random = fastrand::Rng::with_seed(1);
        let mut request = SampleRequest::new(0, temperature, f32::NEG_INFINITY);
        let requests = Vec::from_iter((0..DRAWS).map(|_| {
            (request.key, request.top_p) = (random.u64(..), top_p);
            request
        }));
        let on_rank = |rank: usize, peers| {
            let (mut cpu, sampler) = (
                Cpu::new(plan.model().dtype, 1, Box::new(peers)).unwrap(),
                Sampler::new(&plan.ranks()[rank], DRAWS).unwrap(),
            );
            cpu.allocate(plan.ranks()[rank].arena_bytes()).unwrap();
            let own = plan.ranks()[rank].shard.vocab.clone().map(|token| PROBABILITIES[token as usize].ln() + 3.0);
            cpu.write(sampler.op.logits.offset, &F32.encode(&Vec::from_iter(own).repeat(DRAWS))).unwrap();
            cpu.write(sampler.op.requests.offset, bytemuck::cast_slice(&requests)).unwrap();
            sampler
                .sample(&mut cpu, is_async)
                .and_then(|()| sampler.apply_top_p(&mut cpu, &requests, is_async))
                .unwrap();
            sampler.results(&requests, |bytes| cpu.read(sampler.op.results.offset, bytes)).unwrap()
        };
        let [first, second] =
            <[SharedMemoryCommunicator; 2]>::try_from(SharedMemoryCommunicator::group(2)).ok().unwrap();
        let (low, high) = std::thread::scope(|scope| {
            let high = scope.spawn(|| on_rank(1, second));
            (on_rank(0, first), high.join().unwrap())
        });
        let mut shares = [0.0; 5];
        for result in low.into_iter().zip(high).map(|(low, high)| low.merge(high, temperature)) {
            assert!((result.log_probability(result.logit) - PROBABILITIES[result.token as usize].ln()).abs() < 1e-5);
            shares[result.token as usize] += 1.0 / DRAWS as f32;
        }
        shares
    }

    #[test]
    fn draws_follow_the_tempered_and_truncated_distribution() {
        let cases = [
            (1.0, 1.0, PROBABILITIES),
            (0.5, 1.0, PROBABILITIES.map(|probability| probability * probability)),
            (1.0, 0.75, [0.0, 0.4, 0.0, 0.3, 0.15]),
            (0.5, 0.75, [0.0, 0.16, 0.0, 0.09, 0.0]),
            (1.0, 0.0, [0.0, 1.0, 0.0, 0.0, 0.0]),
            (0.0, 0.9, [0.0, 1.0, 0.0, 0.0, 0.0]),
        ];
        for (temperature, top_p, weights) in cases {
            let (seen, total) = (frequencies(temperature, top_p, true), weights.iter().sum::<f32>());
            let agrees =
                |(seen, weight): (&f32, f32)| (seen - weight / total).abs() < 0.012 && (*seen > 0.0) == (weight > 0.0);
            assert!(seen.iter().zip(weights).all(agrees), "temperature {temperature}, top_p {top_p}: {seen:?}");
            assert_eq!(frequencies(temperature, top_p, false), seen);
        }
    }

    #[test]
    fn a_smaller_nucleus_gets_more_rounds_up_to_a_bound() {
        assert_eq!([1.0, 0.95, 0.9, 0.5, 0.1, 0.0].map(|top_p| TopP::redraws(top_p, 128_256)), [0, 4, 5, 9, 15, 36]);
    }
}
