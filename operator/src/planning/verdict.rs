//! Whether a model fits one pool of GPUs, and how many of its replicas do.

use shardwright_crds::{GpuShare, Measurement};
use shardwright_planner::{
    self as planner, Alternative, Bytes, DEFAULT_MEMORY_FRACTION, GpuNode, Hardware, ModelConfig, Refusal, Request,
};

use super::pools::Pool;
use super::quota::Allowance;
use super::time_slicing::Neighbours;
use super::{PlanInput, host, measurement, spanning};
use crate::fleet::{DeviceSet, Fleet, Room, Sharing};
use crate::reason::{Cause, Reason};

pub struct PoolVerdict<'a> {
    pub pool: Pool<'a>,
    pub measurement: Option<&'a Measurement>,
    pub layout: Result<planner::Plan, Misfit>,
    /// How many replicas fit in the pool's free GPUs and in the namespace's quotas, counting the model's own as free.
    pub room: u32,
    pub(super) allowance: Allowance,
    pub(super) share: Option<GpuShare>,
    /// The pool has yet to grow to the size of a group.
    awaits_nodes: bool,
    /// Sentences to end the verdict with.
    remarks: String,
}

pub enum Misfit {
    /// The GPUs are too small, too few or too old.
    Gpus(Refusal),
    /// Other models have the memory of these time-sliced GPUs.
    Neighbours(String),
    /// The pod's own limits or its claim are too small.
    Pod(Cause),
    /// The nodes have the GPUs, but too little of something else.
    Nodes(Cause),
    /// A group would fit, on more nodes than the pool has.
    TooFewNodes(String),
}

impl<'a> PoolVerdict<'a> {
    pub(super) fn new(input: &PlanInput<'a>, config: &ModelConfig, pool: Pool<'a>, fleet: &Fleet) -> Self {
        let measurement = input.measurement(&pool.node.gpu.product);
        let size = |memory_fraction: Option<f64>| {
            let mut node = pool.node.clone();
            if let Some(measurement) = measurement {
                measurement::apply_to(measurement, &mut node.gpu, memory_fraction.unwrap_or(DEFAULT_MEMORY_FRACTION));
            }
            let request = Request { memory_fraction, ..input.request() };
            let (node, layout) = spanning::size(input, (config, &request), &pool, node);
            (node, layout.map_err(Misfit::Gpus))
        };
        let neighbours = (pool.sharing == Sharing::TimeSlicing).then(|| Neighbours::new(input, &pool.members, fleet));
        let (node, layout) = match &neighbours {
            Some(neighbours) => size_beside(neighbours, input, size),
            None => size(input.spec.memory_fraction),
        };
        let measured = measurement.map_or(u64::MAX, |measurement| measurement.gpu_bytes);
        let share = matches!(pool.sharing, Sharing::Mps(_))
            .then(|| GpuShare { mps_limit_bytes: Some(pool.node.gpu.memory.0.min(measured)), ..Default::default() });

        let (allowance, remarks) = (Allowance { replicas: 0, excess: None }, measurement::remark(measurement));
        let mut verdict = Self {
            pool: Pool { node, ..pool },
            measurement,
            layout,
            room: 0,
            allowance,
            share,
            awaits_nodes: false,
            remarks,
        };
        if let Err(misfit) = verdict.count_room(input, neighbours.as_ref(), fleet) {
            verdict.layout = Err(misfit);
        }
        verdict
    }

    /// Checks all that a pod needs beside GPU memory.
    fn count_room(&mut self, input: &PlanInput, neighbours: Option<&Neighbours>, fleet: &Fleet) -> Result<(), Misfit> {
        let Ok(layout) = &self.layout else { return Ok(()) };
        let footprint = input.footprint(layout, Some(&self.pool.request)).map_err(Misfit::Pod)?;
        let demand = footprint.demand(input.spec);
        let nodes = self.pool.members.iter().filter(|(_, devices)| devices.usable() >= layout.shards());
        if let Some(shortage) = demand.shortage(nodes.clone().map(|(node, _)| *node)) {
            // Such an autoscaler chooses the instance type, but the disk's size is a setting of its node class.
            if shortage.reason == Reason::InsufficientDisk || !fleet.platforms().iter().any(|each| each.sizes_nodes()) {
                return Err(Misfit::Nodes(shortage));
            }
            self.remarks += &format!(" {} It waits for a larger one.", shortage.message);
        }
        let large_enough = nodes.filter(|(node, _)| demand.fits(node));
        let pods = |free: &dyn Fn(&DeviceSet) -> u32| {
            let nodes = large_enough.clone().map(|(node, devices)| (*node, free(devices) / layout.shards()));
            Room::new(input.spec, layout.nodes(), nodes)
        };
        let when_empty = pods(&DeviceSet::usable);
        if layout.nodes() > 1 && when_empty.replicas() == 0 {
            let too_few = spanning::too_few(input.spec, layout.nodes(), &when_empty);
            if !self.pool.can_grow {
                let fits = layout.describe(&Hardware::Gpus(self.pool.node.clone()));
                return Err(Misfit::TooFewNodes(format!("{too_few} With them: {fits}")));
            }
            self.awaits_nodes = true;
        }
        let free = pods(&|devices| fleet.free(devices, |allocation| input.owns(allocation)));
        self.allowance = Allowance::new(input, footprint, fleet);
        self.room = free.replicas().min(self.allowance.replicas);
        if let Some(neighbours) = neighbours {
            let fraction = layout.memory_fraction();
            self.room = self.room.min(neighbours.room(fraction));
            self.share = Some(GpuShare { apart_from: neighbours.apart_from(input, fraction), ..Default::default() });
            self.remarks += &format!(" The GPU is time-sliced, and the model has memoryFraction {fraction} of it.");
        }
        Ok(())
    }

    pub fn spans_nodes(&self) -> bool {
        self.layout.as_ref().map_or_else(|misfit| matches!(misfit, Misfit::TooFewNodes(_)), |layout| layout.nodes() > 1)
    }

    /// A few words for a heading.
    pub fn state(&self) -> String {
        match (&self.layout, self.room) {
            (Err(Misfit::Neighbours(_)), _) => "does not fit beside the models that are there".to_owned(),
            (Err(Misfit::TooFewNodes(_)), _) => "has too few nodes".to_owned(),
            (Err(_), _) => "can never fit".to_owned(),
            _ if self.allowance.replicas == 0 => "fits, but a ResourceQuota has no room for it".to_owned(),
            _ if self.pool.members.is_empty() || self.awaits_nodes => "fits, but would wait for a node".to_owned(),
            (_, 0) => "fits, but would wait for free GPUs".to_owned(),
            (_, room) => format!("fits; replicas that the free GPUs hold: {room}"),
        }
    }

    pub fn describe(&self) -> String {
        let product = &self.pool.node.gpu.product;
        let text = match &self.layout {
            Ok(layout) => layout.describe(&Hardware::Gpus(self.pool.node.clone())),
            Err(Misfit::Gpus(Refusal::DoesNotFit(rejection))) if self.pool.sharing != Sharing::Exclusive => {
                let mut rejection = rejection.clone();
                // The planner treated a MIG slice or an MPS share as a whole GPU, and may suggest using more.
                if self.pool.sharing != Sharing::TimeSlicing {
                    let is_more =
                        |each: &_| matches!(each, Alternative::Gpus { product: other, .. } if other == product);
                    rejection.alternatives.retain(|each| !is_more(each));
                }
                rejection.alternatives.retain(|each| !matches!(each, Alternative::Nodes { .. }));
                format!("{rejection} These GPUs are shared or sliced, so a replica can use only one.")
            }
            Err(Misfit::Gpus(refusal)) => refusal.to_string(),
            Err(Misfit::Neighbours(message) | Misfit::TooFewNodes(message)) => message.clone(),
            Err(Misfit::Pod(cause) | Misfit::Nodes(cause)) => format!("The model fits {product}. {}", cause.message),
        };
        text + &self.remarks + self.allowance.excess.as_deref().unwrap_or_default()
    }

    /// Why the model cannot run here.
    pub(super) fn cause(&self, input: &PlanInput) -> Cause {
        match &self.layout {
            Err(Misfit::Pod(cause)) => cause.reason.because(self.describe()),
            Err(Misfit::Nodes(cause)) => host::with_remedy(cause.reason.because(self.describe()), input.spec),
            Err(Misfit::TooFewNodes(_)) => Reason::InsufficientGpuMemory
                .because(self.describe() + " Add nodes or, if an autoscaler can add them, set gpu.type."),
            Err(Misfit::Gpus(Refusal::DoesNotFit(_)) | Misfit::Neighbours(_)) => {
                Reason::InsufficientGpuMemory.because(self.describe() + &input.claim_remark())
            }
            _ => Reason::NoEligibleNodes.because(self.describe()),
        }
    }
}

type Sized = (GpuNode, Result<planner::Plan, Misfit>);

/// Takes the first memory fraction that the model fits in and that its neighbours leave.
fn size_beside(neighbours: &Neighbours, input: &PlanInput, size: impl Fn(Option<f64>) -> Sized) -> Sized {
    let mut least: Option<Bytes> = None;
    for fraction in neighbours.fractions(input) {
        match size(Some(fraction)) {
            sized @ (_, Ok(_)) if neighbours.allow(fraction) => return sized,
            (_, Ok(layout)) => least = least.into_iter().chain([layout.tightest_rank().budget]).min(),
            (_, Err(_)) => {}
        }
    }
    let (node, alone) = size(input.spec.memory_fraction);
    let Some(least) = least else { return (node, alone) };
    let (gpu, spare) = (&node.gpu, neighbours.spare());
    let message = format!(
        "Would take {least} of a time-sliced {}, but of its {}, other models have {} and leave {} (memoryFraction \
         {spare}). Lower memoryFraction in this model or in those, or add a GPU.",
        gpu.product,
        gpu.memory,
        gpu.memory.share(1.0 - spare),
        gpu.memory.share(spare),
    );
    (node, Err(Misfit::Neighbours(message)))
}
