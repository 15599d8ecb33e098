//! Memory on time-sliced GPUs that is promised to pods which have no node yet.
//!
//! Without this, models that are applied together would each find the GPU empty. A reservation is kept only in memory.
//! It lapses unless a reconcile renews it, so a model that is deleted needs no clean-up.

use std::collections::{BTreeMap, BTreeSet};
use std::mem;
use std::time::{Duration, Instant};

const LIFETIME: Duration = Duration::from_secs(30);

#[derive(Clone, Debug, PartialEq)]
pub struct Reservation {
    pub pods: u32,
    pub memory_fraction: f64,
    /// Where the scheduler may put them.
    pub nodes: BTreeSet<String>,
}

#[derive(Default)]
pub struct Reservations {
    by_model: BTreeMap<String, (Reservation, Instant)>,
    /// The models whose last verdict depended on their neighbours.
    dependents: BTreeSet<String>,
    pub(super) has_changed: bool,
}

impl Reservations {
    pub fn set(&mut self, model: &str, reservation: Option<Reservation>) {
        let earlier = match reservation.clone() {
            Some(reservation) => self.by_model.insert(model.to_owned(), (reservation, Instant::now())),
            None => self.by_model.remove(model),
        };
        self.has_changed |= earlier.map(|(earlier, _)| earlier) != reservation;
    }

    pub fn has(&self, model: &str) -> bool {
        self.by_model.contains_key(model)
    }

    /// The reservations of all other models. `model` is woken when the neighbours next change.
    pub fn beside(&mut self, model: &str) -> Vec<(String, Reservation)> {
        self.dependents.insert(model.to_owned());
        let others = self.by_model.iter().filter(|(other, _)| *other != model);
        others.map(|(other, (reservation, _))| (other.clone(), reservation.clone())).collect()
    }

    /// Drops what has lapsed, and returns the models to reconcile. A model that `has_pods` may be waiting for one to
    /// drain, so its reservation is renewed.
    pub(super) fn expire(&mut self, now: Instant, has_pods: impl Fn(&str) -> bool) -> BTreeSet<String> {
        let count = self.by_model.len();
        self.by_model.retain(|model, (_, renewed)| {
            if has_pods(model) {
                *renewed = now;
            }
            now.duration_since(*renewed) < LIFETIME
        });
        let has_changed = mem::take(&mut self.has_changed) || self.by_model.len() < count;
        if has_changed { mem::take(&mut self.dependents) } else { BTreeSet::new() }
    }
}
