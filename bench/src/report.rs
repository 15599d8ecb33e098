//! Throughput and latency percentiles, from the requests' timings.

use std::fmt;
use std::time::Duration;

use serde::Serialize;

use crate::stream::Timing;
use crate::workload::Workload;

/// Rates are over the whole run, so the time for prefill lowers the output rate too.
#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Report {
    #[serde(flatten)]
    workload: Workload,
    seconds: f64,
    requests_per_second: f64,
    prompt_tokens_per_second: f64,
    output_tokens_per_second: f64,
    time_to_first_token_ms: Option<Percentiles>,
    /// Absent if no reply had a second token.
    time_between_tokens_ms: Option<Percentiles>,
}

#[derive(Debug, PartialEq, Serialize)]
pub struct Percentiles {
    pub p50: f64,
    pub p99: f64,
}

impl Report {
    pub fn new(workload: Workload, timings: &[Timing], elapsed: Duration) -> Self {
        let requests_per_second = timings.len() as f64 / elapsed.as_secs_f64();
        let firsts = timings.iter().filter_map(|Timing(arrivals)| arrivals.first().copied());
        let gaps = timings.iter().flat_map(|Timing(arrivals)| arrivals.windows(2).map(|pair| pair[1] - pair[0]));
        Self {
            seconds: elapsed.as_secs_f64(),
            requests_per_second,
            prompt_tokens_per_second: requests_per_second * f64::from(workload.prompt_tokens),
            output_tokens_per_second: requests_per_second * f64::from(workload.output_tokens),
            time_to_first_token_ms: Percentiles::of(firsts.collect()),
            time_between_tokens_ms: Percentiles::of(gaps.collect()),
            workload,
        }
    }
}

impl Percentiles {
    /// By nearest rank, so that each is a time that was really seen.
    pub fn of(mut times: Vec<Duration>) -> Option<Self> {
        times.sort_unstable();
        let at = |percent: usize| {
            let time = times.get((times.len() * percent).div_ceil(100).checked_sub(1)?)?;
            Some(time.as_micros() as f64 / 1000.0)
        };
        Some(Self { p50: at(50)?, p99: at(99)? })
    }
}

impl fmt::Display for Report {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        let Workload { model, concurrency, requests, prompt_tokens, shared_tokens, output_tokens, seed, .. } =
            &self.workload;
        let shared = if *shared_tokens > 0 { format!("{shared_tokens} of them shared, ") } else { String::new() };
        write!(out, "{model}: {requests} × ({prompt_tokens} tokens in, {shared}{output_tokens} out), ")?;
        writeln!(out, "{concurrency} at a time, in {:.2} s (seed {seed})\n", self.seconds)?;
        writeln!(out, "{:<24}{:>10.2}", "requests/s", self.requests_per_second)?;
        writeln!(out, "{:<24}{:>10.2}", "prompt tokens/s", self.prompt_tokens_per_second)?;
        writeln!(out, "{:<24}{:>10.2}\n", "output tokens/s", self.output_tokens_per_second)?;
        write!(out, "{:<24}{:>10}{:>10}", "milliseconds", "p50", "p99")?;
        let rows = [
            ("time to first token", &self.time_to_first_token_ms),
            ("time between tokens", &self.time_between_tokens_ms),
        ];
        rows.into_iter().try_for_each(|(name, times)| match times {
            Some(Percentiles { p50, p99 }) => write!(out, "\n{name:<24}{p50:>10.2}{p99:>10.2}"),
            None => write!(out, "\n{name:<24}{:>10}{:>10}", "-", "-"),
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn percentiles_are_by_nearest_rank() {
        let of = |count| Percentiles::of((1..=count).rev().map(Duration::from_millis).collect());
        assert_eq!(of(0), None);
        assert_eq!(of(1), Some(Percentiles { p50: 1.0, p99: 1.0 }));
        assert_eq!(of(3), Some(Percentiles { p50: 2.0, p99: 3.0 }));
        assert_eq!(of(200), Some(Percentiles { p50: 100.0, p99: 198.0 }));
    }

    #[test]
    fn rates_cover_the_whole_run_and_gaps_stay_within_a_request() {
        let workload = Workload {
            models: Vec::new(),
            model: "m".into(),
            concurrency: 2,
            requests: 2,
            prompt_tokens: 8,
            shared_tokens: 0,
            output_tokens: 3,
            seed: 0,
        };
        let timings = [[100, 110, 130], [400, 430, 470]].map(|times| Timing(times.map(Duration::from_millis).into()));
        let report = Report::new(workload, &timings, Duration::from_millis(500));
        assert_eq!((report.prompt_tokens_per_second, report.output_tokens_per_second), (32.0, 12.0));
        assert_eq!(report.time_to_first_token_ms, Some(Percentiles { p50: 100.0, p99: 400.0 }));
        assert_eq!(report.time_between_tokens_ms, Some(Percentiles { p50: 20.0, p99: 40.0 }));
    }
}
