//! Loads the weights, which may still be downloading. No rank keeps bytes that have not passed their hash check.

use std::sync::Arc;

use anyhow::{Context, Result};
use shardwright_loader::WeightSource;
use shardwright_planner::Plan;
use shardwright_planner::layout::{Origin, Weights};

use crate::command::{RankError, Setup};
use crate::replica::Replica;
use crate::status::Status;

/// Where the weights come from.
#[derive(Clone)]
pub struct Checkpoints {
    pub model: WeightSource,
    /// It has been downloaded whole, if at all.
    pub draft_model: Option<WeightSource>,
}

impl Checkpoints {
    pub(super) fn check(self, plan: &Plan) -> Result<Self> {
        if let Some(draft) = &self.draft_model {
            draft.open_as(plan, Origin::DraftModel).context("cannot use the draft model")?;
        }
        Ok(Self { model: check(self.model, plan)?, ..self })
    }

    pub(super) fn load(self, replica: &Replica, plan: &Arc<Plan>, status: &Status) -> Result<()> {
        load(replica, plan, self.model, status).context("cannot load the weights")?;
        let load_draft = |draft| replica.run(Setup::LoadWeights(draft, Origin::DraftModel));
        self.draft_model.map_or(Ok(()), load_draft).context("cannot load the draft model")
    }
}

/// Refuses files that are damaged or do not match the plan.
fn check(weights: WeightSource, plan: &Plan) -> Result<WeightSource> {
    match (weights.open(plan), &weights) {
        (Ok(_), _) => Ok(weights),
        // The headers may have been damaged on the way.
        (Err(_), WeightSource::Downloading(downloads)) => check(WeightSource::Files(downloads.finish()?), plan),
        (Err(error), _) => Err(error),
    }
}

fn load(replica: &Replica, plan: &Arc<Plan>, weights: WeightSource, status: &Status) -> Result<()> {
    let WeightSource::Downloading(downloads) = weights.clone() else { return send(replica, plan, weights, status) };
    let outcome = match send(replica, plan, weights, status) {
        // No damaged download explains a hang or a device's fault.
        Err(error) if !error.is::<RankError>() => return Err(error),
        outcome => outcome,
    };
    let paths = downloads.finish()?;
    if !downloads.was_damaged() {
        return outcome;
    }
    tracing::warn!("loading the weights again, because a download had to start again");
    replica.run(Setup::AllocateArena(plan.clone()))?;
    send(replica, plan, WeightSource::Files(paths), status)
}

fn send(replica: &Replica, plan: &Plan, weights: WeightSource, status: &Status) -> Result<()> {
    let own = plan.ranks().iter().flat_map(|rank| rank.weights_from(Origin::Model));
    let total = own.flat_map(Weights::matrices).map(|matrix| matrix.region().bytes).sum();
    let (before, mut reported) = (replica.watchdog.progress.loaded_bytes(), 0);
    let loading = replica.send(Setup::LoadWeights(weights.clone(), Origin::Model))?.wait::<()>(|progress| {
        // A rank that waits for the network has not hung. The download has timeouts of its own.
        if matches!(&weights, WeightSource::Downloading(downloads) if downloads.is_awaited()) {
            progress.heartbeat();
        }
        let loaded = progress.loaded_bytes() - before;
        if std::mem::replace(&mut reported, loaded) != loaded {
            status.advance_loading(loaded, total);
        }
    });
    loading.map(drop)
}
