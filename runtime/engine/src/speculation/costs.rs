//! Estimates the time of a decode step from its rows: as the start-up measured it, and as later steps correct that.
//!
//! A step's time also drifts, as contexts grow. Only a step of another size than the one before it tells the two apart,
//! so only that corrects its own size.

use shardwright_worker::startup::StepTime;

/// The part of a step's error that goes to all sizes, and the part that goes to its own.
const DRIFT_GAIN: f64 = 0.25;
const SIZE_GAIN: f64 = 0.125;
/// A step that was disturbed counts as off by at most this factor.
const LARGEST_ERROR: f64 = 1.5;
/// In about so many steps a correction fades, so that a size that once seemed slow gets another try.
const FADING_STEPS: f64 = 512.0;

pub struct StepCosts {
    /// Not empty.
    measured: Vec<StepTime>,
    /// Whether a step takes as long as the next measured size, as one that is padded to a graph does.
    is_padded: bool,
    /// The logarithms of the factors: for all sizes, and for each.
    drift: f64,
    corrections: Vec<f64>,
    last_size: Option<usize>,
}

impl StepCosts {
    /// None if nothing was measured.
    pub fn new(measured: Vec<StepTime>, is_padded: bool) -> Option<Self> {
        let corrections = vec![0.0; measured.len()];
        (!measured.is_empty()).then_some(Self { measured, is_padded, drift: 0.0, corrections, last_size: None })
    }

    pub fn seconds(&self, rows: usize) -> f64 {
        let at = |size: usize| {
            let StepTime { rows, seconds } = self.measured[size];
            (rows as f64, seconds * (self.drift + self.corrections[size]).exp())
        };
        let (size, rows) = (self.size_of(rows), rows as f64);
        let (upper_rows, upper) = at(size);
        match size.checked_sub(1).map(at) {
            _ if rows > upper_rows => upper * rows / upper_rows,
            Some((lower_rows, lower)) if !self.is_padded => {
                lower + (upper - lower) * (rows - lower_rows) / (upper_rows - lower_rows)
            }
            _ => upper,
        }
    }

    pub fn observe(&mut self, rows: usize, seconds: f64) {
        let (size, error) =
            (self.size_of(rows), (seconds / self.seconds(rows)).clamp(LARGEST_ERROR.recip(), LARGEST_ERROR).ln());
        self.drift += DRIFT_GAIN * error;
        if self.last_size.replace(size).is_some_and(|last| last != size) {
            self.corrections[size] += SIZE_GAIN * error;
        }
        self.corrections.iter_mut().for_each(|correction| *correction -= *correction / FADING_STEPS);
    }

    /// The first measured size that has so many rows, or else the last.
    fn size_of(&self, rows: usize) -> usize {
        self.measured.partition_point(|time| time.rows < rows).min(self.measured.len() - 1)
    }
}

#[cfg(test)]
pub(super) mod tests {
    use super::*;

    pub fn costs(times: &[(usize, f64)], is_padded: bool) -> StepCosts {
        StepCosts::new(times.iter().map(|&(rows, seconds)| StepTime { rows, seconds }).collect(), is_padded).unwrap()
    }

    #[test]
    fn a_size_in_between_is_interpolated_unless_it_is_padded_and_a_larger_one_follows_its_rows() {
        let times = [(1, 1.0), (4, 1.5), (8, 2.5)];
        assert_eq!([1, 4, 6, 16].map(|rows| costs(&times, false).seconds(rows)), [1.0, 1.5, 2.0, 5.0]);
        assert_eq!([2, 5].map(|rows| costs(&times, true).seconds(rows)), [1.5, 2.5]);
    }

    #[test]
    fn a_slower_machine_changes_no_ratio_and_a_slower_size_changes_its_own() {
        let mut costs = costs(&[(1, 1.0), (4, 1.1)], false);
        (0..100).for_each(|_| costs.observe(1, 3.0));
        assert!((costs.seconds(1) - 3.0).abs() < 0.01 && (costs.seconds(4) - 3.3).abs() < 0.01);
        (0..100).for_each(|step| if step % 3 == 0 { costs.observe(4, 6.0) } else { costs.observe(1, 3.0) });
        assert!((costs.seconds(4) / costs.seconds(1) - 2.0).abs() < 0.1);
    }
}
