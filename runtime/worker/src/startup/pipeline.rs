//! Links each stage to the next, and proves and times the links.

use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use serde::Serialize;
use shardwright_kernels::cuda::NcclId;
use shardwright_planner::{Bytes, Plan};

use super::host::Host;
use crate::batch::doubling_sizes;
use crate::command::Setup;
use crate::group::{Group, Rendezvous};
use crate::replica::Replica;

/// What the warmup has measured between two neighbouring stages.
#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub struct LinkReport {
    /// Node ranks.
    from: usize,
    to: usize,
    transport: &'static str,
    /// For the activations of one token.
    round_trip_seconds: f64,
    /// For those of the largest step.
    bytes_per_second: f64,
}

/// Every member must call this, with an arena for the rehearsal.
pub fn link_stages(
    host: &Host,
    replica: &Replica,
    group: &Group,
    rendezvous: Rendezvous,
    plan: &Plan,
) -> Result<Vec<LinkReport>> {
    let (stage, stages, shards) = (group.node_rank as usize, plan.nodes() as usize, plan.shards() as usize);
    let without_nccl = group.all_gather(host.links_by_nccl())?.iter().position(|has_nccl| !has_nccl);
    let timings = match without_nccl {
        None => {
            let ids =
                (0..shards).filter(|_| group.is_leader()).map(|_| NcclId::new()).collect::<Result<Vec<_>, _>>()?;
            let ids = group.all_gather(ids)?.swap_remove(0);
            let timings = replica.run(Setup::JoinPipeline { stage, stages, ids }).and_then(|()| check(replica, plan));
            timings.context("NCCL does not work between the nodes; --collective copy uses TCP")?
        }
        Some(node_rank) => {
            if host.links_by_nccl() {
                ensure!(
                    !host.demands_nccl(),
                    "--collective nccl cannot be met, as node rank {node_rank} does not use NCCL"
                );
                tracing::warn!("activations take the slower way by TCP, as node rank {node_rank} does not use NCCL");
            }
            let sockets = group.connect_sockets(rendezvous, shards)?.into_iter().map(Arc::new).collect();
            replica.run(Setup::UseSockets { stage, stages, sockets })?;
            check(replica, plan)?
        }
    };

    let largest = Bytes(size_of::<f32>() as u64 * plan.model().hidden * plan.max_batch_tokens());
    let report = |(from, [one_token, largest_step]): (usize, [Duration; 2])| {
        let (transport, to) = (if without_nccl.is_none() { "nccl" } else { "tcp" }, from + 1);
        let (round_trip_seconds, bytes_per_second) =
            (one_token.as_secs_f64(), largest.0 as f64 / largest_step.as_secs_f64());
        tracing::info!(
            "the {transport} link from node rank {from} to {to} has a round trip of {:.2} ms, and carries {:.2} Gbit/s",
            round_trip_seconds * 1e3,
            bytes_per_second * 8e-9
        );
        LinkReport { from, to, transport, round_trip_seconds, bytes_per_second }
    };
    Ok(group.all_gather(timings)?.into_iter().take(stages - 1).enumerate().map(report).collect())
}

/// At many sizes, since NCCL chooses a route by the size. Returns the slowest rank's times for the first and the last.
fn check(replica: &Replica, plan: &Plan) -> Result<[Duration; 2]> {
    let slowest = |tokens: u64| {
        let times: Vec<Option<Duration>> = replica.call(Setup::CheckLinks { tokens: tokens as usize })?;
        Ok(times.into_iter().flatten().max().unwrap_or_default())
    };
    let times = doubling_sizes(plan).map(slowest).collect::<Result<Vec<_>>>()?;
    Ok([times[0], times[times.len() - 1]])
}
