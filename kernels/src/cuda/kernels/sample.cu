// Sample and TopP: draw a token from each row of logits by the Gumbel-max trick, with no sorting.
//
//   token = argmax(logit + temperature * gumbel(key, token)), over the logits above the request's floor
//
// Shapes: logits is f32 [rows][row_width], this rank's slice of the vocabulary. requests is [rows], and results is
// [rows][parts].
// Tiling: the grid of `sample` is (rows, parts). A block of 256 threads takes one part of a row, and a thread every
// 256th logit of it. A first pass finds the maximum and minimum, and a second the softmax's sums and the best score.
// Whoever reads the results merges the parts.
#include "draws.cuh"

// Gumbel noise from output number `token` of SplitMix64. The CPU op computes the same.
__device__ inline float gumbel(u64 key, u32 token) {
  u64 bits = key + token * 0x9e3779b97f4a7c15ull;
  bits = (bits ^ (bits >> 30)) * 0xbf58476d1ce4e5b9ull;
  bits = (bits ^ (bits >> 27)) * 0x94d049bb133111ebull;
  float uniform = ((u32)(bits >> 41) + 0.5f) / (1 << 23);
  return -logf(-logf(uniform));
}

extern "C" __global__ void sample(const float* logits, u32 row_width, u32 first_token, const SampleRequest* requests,
                                  SampleResult* results) {
  pdl_launch_and_wait();
  u32 start = row_width * blockIdx.y / gridDim.y, width = row_width * (blockIdx.y + 1) / gridDim.y - start;
  logits += (u64)blockIdx.x * row_width + start;
  first_token += start;
  const SampleRequest& request = requests[blockIdx.x];
  if (request.stage == SETTLED) return;
  float temperature = request.temperature, floor = request.floor;

  float max = minus_infinity(), negated_min = minus_infinity();
  for (u32 i = threadIdx.x; i < width; i += blockDim.x) {
    max = fmaxf(max, logits[i]);
    negated_min = fmaxf(negated_min, -logits[i]);
  }
  max = block_reduce(max, Max());

  float total = 0.0f, mass = 0.0f, best = minus_infinity();
  u32 best_at = 0;
  for (u32 i = threadIdx.x; i < width; i += blockDim.x) {
    float logit = logits[i], score = logit;
    total += __expf(logit - max);
    if (!(logit > floor)) continue;
    if (temperature > 0.0f) {
      mass += __expf((logit - max) / temperature);
      score += temperature * gumbel(request.key, first_token + i);
    }
    if (score > best) best = score, best_at = i;
  }

  SampleResult result = {};
  result.min = -block_reduce(negated_min, Max());
  result.max = max;
  result.total = block_reduce(total, Add());
  result.mass = block_reduce(mass, Add());
  result.score = block_reduce(best, Max());
  u32 winner = block_first(best == result.score, best_at);
  if (result.score > minus_infinity()) result.logit = logits[winner], result.token = first_token + winner;
  u32 target = request.target - first_token;
  result.target_logit = target < width ? logits[target] : minus_infinity();
  if (threadIdx.x == 0) results[blockIdx.x * gridDim.y + blockIdx.y] = result;
}

// TopP: one round of rejection sampling, as `ops/src/sampling.rs` describes it. A thread takes one row, and reads the
// results of all its parts on all ranks.
extern "C" __global__ void nucleus(SampleRequest* requests, u32 rows, GatheredSamples samples) {
  pdl_launch_and_wait();
  u32 row = blockIdx.x * blockDim.x + threadIdx.x;
  if (row >= rows || requests[row].stage == SETTLED) return;
  SampleRequest& request = requests[row];
  float max = minus_infinity(), mass = 0.0f;
  for (u32 i = 0; i < samples.count(); i++) max = fmaxf(max, samples.at(row, i).max);
  for (u32 i = 0; i < samples.count() && request.temperature > 0.0f; i++)
    mass += samples.at(row, i).mass * __expf((samples.at(row, i).max - max) / request.temperature);

  const SampleResult& found = samples.winner(row);
  bool is_first = request.stage == FIRST_DRAW;
  request.stage = SETTLED;
  if (!is_first && mass < request.top_p) {
    // The candidate is in the nucleus. An infinite score makes it win when the parts are merged.
    SampleResult& first = samples.at(row, 0);
    first.score = -minus_infinity(), first.logit = request.floor, first.token = request.candidate;
  } else if (found.logit < max && !(is_first && request.top_p >= 1.0f)) {
    if (is_first) request.top_p *= mass;
    request.floor = found.logit, request.candidate = found.token, request.stage = TESTING_CANDIDATE;
  }
}

// `ops/src/logit_range.rs` describes these, and has the same layouts.
struct LogitRange { u64 key; u32 row; float floor, ceiling, max, temperature; u32 draws; };
struct RangeSummary { u32 count; float mass, moment, above_floor, below_floor, score, logit; u32 token; };

// SummarizeLogits: sums over the logits between a floor and a ceiling, and a draw from them.
// ranges and summaries are [blocks]. A block of 1024 threads takes one range, and a thread every 1024th logit.
extern "C" __global__ void __launch_bounds__(1024, 1)
    summarize_logits(const float* logits, u32 width, u32 first_token, const LogitRange* ranges,
                     RangeSummary* summaries) {
  pdl_launch_and_wait();
  LogitRange range = ranges[blockIdx.x];
  logits += (u64)range.row * width;

  // The count is reduced as a float, which is exact below 2^24.
  float count = 0.0f, mass = 0.0f, moment = 0.0f;
  float negated_above = minus_infinity(), below = minus_infinity(), best = minus_infinity();
  u32 best_at = 0;
  for (u32 i = threadIdx.x; i < width; i += blockDim.x) {
    float logit = logits[i];
    if (logit > range.floor) negated_above = fmaxf(negated_above, -logit);
    else below = fmaxf(below, logit);
    if (!(logit > range.floor && logit < range.ceiling)) continue;
    float weight = __expf((logit - range.max) / range.temperature);
    count += 1.0f, mass += weight, moment += weight * (logit - range.max);
    if (!range.draws) continue;
    float score = logit + range.temperature * gumbel(range.key, first_token + i);
    if (score > best) best = score, best_at = i;
  }

  RangeSummary summary = {};
  summary.count = block_reduce(count, Add());
  summary.mass = block_reduce(mass, Add());
  summary.moment = block_reduce(moment, Add());
  summary.above_floor = -block_reduce(negated_above, Max());
  summary.below_floor = block_reduce(below, Max());
  summary.score = block_reduce(best, Max());
  u32 winner = block_first(best == summary.score, best_at);
  if (summary.score > minus_infinity()) summary.logit = logits[winner], summary.token = first_token + winner;
  if (threadIdx.x == 0) summaries[blockIdx.x] = summary;
}
