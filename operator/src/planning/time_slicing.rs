//! Divides the memory of time-sliced GPUs between models. The scheduler counts only slices, and each pod sees the
//! whole GPU.

use std::collections::BTreeSet;
use std::iter;
use std::rc::Rc;

use shardwright_crds::Plan;
use shardwright_planner::DEFAULT_MEMORY_FRACTION;

use super::PlanInput;
use super::pools::Member;
use crate::fleet::{Fleet, Reservation, Sharing};

/// Sums of fractions are compared with this much slack, so that 0.7, 0.2 and 0.1 fit.
const ROUNDING: f64 = 1e-9;
/// A GPU with more slices is still divided into this many shares, since each is tried in turn.
const MOST_SHARES: u32 = 8;
/// A node may state any number of slices, and they are counted one by one.
const MOST_SLICES: u32 = 1024;
/// Of the models that have no node yet, a pod is kept apart from at most this many, the largest.
const MOST_UNPLACED: usize = 64;

/// A model, and its memory fraction.
type Tenant = (Rc<str>, f64);

/// The other pods on each node of a time-sliced pool.
pub(super) struct Neighbours {
    placed: Vec<Occupancy>,
    /// With each reserved pod on the first node that has room for it.
    expected: Vec<Occupancy>,
    /// With each reserved pod on every node that it may go to.
    possible: Vec<Occupancy>,
}

#[derive(Clone)]
struct Occupancy {
    node: String,
    gpus: u32,
    slices: u32,
    /// For each slice that is taken, the model and its memory fraction. What any other pod takes is unknown.
    tenants: Vec<Option<Tenant>>,
    /// The memory fraction that they leave for the next pod.
    spare: f64,
    /// The fraction that the model's own pod has here.
    own: f64,
}

impl Neighbours {
    pub fn new(input: &PlanInput, members: &[Member], fleet: &Fleet) -> Self {
        let placed = Vec::from_iter(members.iter().map(|member| Occupancy::new(input, member, fleet)));
        let (mut expected, mut possible) = (placed.clone(), placed.clone());
        let mut reservations = fleet.reservations().beside(input.key);
        reservations.sort_by(|(_, one), (_, other)| other.memory_fraction.total_cmp(&one.memory_fraction));
        for (index, (model, Reservation { pods, memory_fraction, nodes })) in reservations.into_iter().enumerate() {
            let tenant = Some((Rc::from(model), memory_fraction));
            let mut unplaced = pods;
            for node in &mut expected {
                while unplaced > 0 && node.has_room(memory_fraction) && nodes.contains(&node.node) {
                    node.add(tenant.clone(), 1);
                    unplaced -= 1;
                }
            }
            if index < MOST_UNPLACED {
                let reachable = possible.iter_mut().filter(|node| nodes.contains(&node.node));
                reachable.for_each(|node| node.add(tenant.clone(), pods));
            }
        }
        Self { placed, expected, possible }
    }

    /// The largest memory fraction that some node has left, in hundredths.
    pub fn spare(&self) -> f64 {
        let spare = self.expected.iter().map(|node| node.spare).fold(0.0, f64::max);
        ((spare + ROUNDING) * 100.0).floor() / 100.0
    }

    /// A model may always keep what it has, or an overfull GPU could never be put right by lowering each in turn.
    pub fn allow(&self, fraction: f64) -> bool {
        self.expected.iter().any(|node| node.allows(fraction) || fraction <= node.own)
    }

    /// How many replicas fit.
    pub fn room(&self, fraction: f64) -> u32 {
        let room = |node: &Occupancy| node.room(fraction).max((fraction <= node.own).into());
        self.expected.iter().map(room).fold(0, u32::saturating_add)
    }

    /// The memory fractions to try, in order. Unless the spec has one, the model keeps its current one, or takes the
    /// fewest slices' worth that it fits in, so as to leave memory for the other slices.
    pub fn fractions(&self, input: &PlanInput) -> Vec<f64> {
        if let Some(fraction) = input.spec.memory_fraction {
            return vec![fraction];
        }
        let current = input.current_plan.filter(|plan| plan.revision_digest == input.revision_digest());
        let is_here = self.expected.iter().any(|node| node.own > 0.0);
        let current = current.filter(|plan| is_here || is_time_sliced(plan)).and_then(|plan| plan.memory_fraction);
        let shares = self.expected.iter().map(|node| node.slices / node.gpus).max().unwrap_or(1).clamp(1, MOST_SHARES);
        let percent = (DEFAULT_MEMORY_FRACTION * 100.0).round() as u32;
        let whole_shares = (1..=shares).map(|count| f64::from(percent * count / shares) / 100.0);
        let rest = Some(self.spare()).filter(|spare| (0.01..DEFAULT_MEMORY_FRACTION).contains(spare));
        current.into_iter().chain(whole_shares).chain(rest).collect()
    }

    /// The models that a pod must not join: one on each node that has slices but too little memory left, and those with
    /// no node yet that could fill one. The model itself is among them if the scheduler could otherwise put too many of
    /// its replicas on one GPU.
    pub fn apart_from(&self, input: &PlanInput, fraction: f64) -> Vec<String> {
        let is_open = |node: &Occupancy| node.allows(fraction) || fraction <= node.own;
        let mut models = BTreeSet::<&str>::new();
        for (placed, possible) in self.placed.iter().zip(&self.possible).filter(|(node, _)| node.free_slices() > 0) {
            if !is_open(placed) {
                let largest = placed.tenants.iter().flatten().max_by(|one, other| one.1.total_cmp(&other.1));
                models.extend(largest.map(|(model, _)| &**model));
            } else if !is_open(possible) {
                models.extend(possible.tenants[placed.tenants.len()..].iter().flatten().map(|(model, _)| &**model));
            }
        }
        // Scaling makes no new plan, so a second replica is allowed for even if there is only one now.
        let replicas = input.spec.most_replicas().max(2).unsigned_abs();
        let could_overfill = |node: &Occupancy| {
            let too_many = node.room(fraction) < replicas.min(node.free_slices());
            too_many && (node.gpus == 1 || replicas > node.gpus)
        };
        let open = self.placed.iter().zip(&self.possible).filter(|(placed, _)| is_open(placed));
        if open.map(|(placed, possible)| if is_open(possible) { possible } else { placed }).any(could_overfill) {
            models.insert(input.key);
        }
        models.into_iter().map(str::to_owned).collect()
    }
}

impl Occupancy {
    fn new(input: &PlanInput, (node, devices): &Member, fleet: &Fleet) -> Self {
        let (gpus, slices) = (devices.installed.max(1), devices.allocatable.min(MOST_SLICES));
        let mut occupancy = Self { node: node.name.clone(), gpus, slices, tenants: Vec::new(), spare: 1.0, own: 0.0 };
        for (allocation, count) in fleet.holders(devices) {
            if input.owns(allocation) {
                occupancy.own = allocation.memory_fraction.unwrap_or(0.0).max(occupancy.own);
            } else {
                occupancy.add(allocation.model.as_deref().map(Rc::from).zip(allocation.memory_fraction), count);
            }
        }
        occupancy
    }

    /// NVIDIA's device plugin gives a pod the GPU with the fewest pods. Which pods those are is not known, so the
    /// largest are assumed.
    fn add(&mut self, tenant: Option<Tenant>, slices: u32) {
        self.tenants.extend(iter::repeat_n(tenant, slices.min(self.slices) as usize));
        if self.spare > 0.0 {
            let mut fractions: Vec<f64> = self.tenants.iter().flatten().map(|(_, fraction)| *fraction).collect();
            fractions.sort_by(|one, other| other.total_cmp(one));
            self.spare = (1.0 - fractions.iter().take(self.tenants.len() / self.gpus as usize).sum::<f64>()).max(0.0);
        }
    }

    fn allows(&self, fraction: f64) -> bool {
        fraction <= self.spare + ROUNDING
    }

    fn free_slices(&self) -> u32 {
        self.slices.saturating_sub(self.tenants.len() as u32)
    }

    fn has_room(&self, fraction: f64) -> bool {
        self.free_slices() > 0 && self.allows(fraction)
    }

    fn room(&self, fraction: f64) -> u32 {
        let (mut filled, tenant) = (self.clone(), Some((Rc::from(""), fraction)));
        while filled.has_room(fraction) {
            filled.add(tenant.clone(), 1);
        }
        self.free_slices() - filled.free_slices()
    }
}

/// Whether a pod of `plan` would still find its memory wherever the scheduler may put it. While the model had neither a
/// pod nor a reservation, that memory may have been given to others.
pub(super) fn still_fits(input: &PlanInput, plan: &Plan, nodes: &[Member], fleet: &Fleet) -> bool {
    let Some(fraction) = plan.memory_fraction else { return false };
    let neighbours = Neighbours::new(input, nodes, fleet);
    let is_avoided = |model: &String| {
        let is_only_replica = model == input.key && input.spec.most_replicas() == 1;
        is_only_replica || plan.gpu_share.as_ref().is_some_and(|share| share.apart_from.contains(model))
    };
    neighbours.allow(fraction) && neighbours.apart_from(input, fraction).iter().all(is_avoided)
}

fn is_time_sliced(plan: &Plan) -> bool {
    plan.gpu_share.as_ref().is_some_and(|share| share.mps_limit_bytes.is_none())
}

/// Holds memory for the pods of `plan` that have no node yet, in place of whatever the model held before.
pub(super) fn reserve(input: &PlanInput, plan: Option<&Plan>, placed: usize, fleet: &Fleet) {
    let pods = input.spec.replicas.max(0).unsigned_abs().saturating_sub(placed as u32);
    let reservation = plan.filter(|_| pods > 0).and_then(|plan| {
        let placement = input.placement();
        let sliced = fleet.feasible_nodes(plan, &placement).filter(|(_, at)| at.kind.sharing == Sharing::TimeSlicing);
        let nodes: BTreeSet<String> = sliced.map(|(node, _)| node.name.clone()).collect();
        Some(Reservation { pods, memory_fraction: plan.memory_fraction?, nodes: nodes.into() })
            .filter(|held| !held.nodes.is_empty())
    });
    fleet.reservations().set(input.key, reservation);
}
