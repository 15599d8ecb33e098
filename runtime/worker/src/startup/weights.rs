//! Loads the weights, which may still be downloading. No rank keeps bytes that have not passed their hash check.

use std::sync::Arc;

use anyhow::Result;
use shardwright_loader::WeightSource;
use shardwright_planner::Plan;

use crate::command::{RankError, Setup};
use crate::replica::Replica;
use crate::status::Status;

/// Refuses files that are damaged or do not match the plan.
pub fn check(weights: WeightSource, plan: &Plan) -> Result<WeightSource> {
    match (weights.open(plan), &weights) {
        (Ok(_), _) => Ok(weights),
        // The headers may have been damaged on the way.
        (Err(_), WeightSource::Downloading(downloads)) => check(WeightSource::Files(downloads.finish()?), plan),
        (Err(error), _) => Err(error),
    }
}

pub fn load(replica: &Replica, plan: &Arc<Plan>, weights: WeightSource, status: &Status) -> Result<()> {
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
    let total = plan.ranks().iter().flat_map(|rank| rank.weights.matrices()).map(|matrix| matrix.region().bytes).sum();
    let (before, mut reported) = (replica.watchdog.progress.loaded_bytes(), 0);
    let loading = replica.send(Setup::LoadWeights(weights.clone()))?.wait::<()>(|progress| {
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
