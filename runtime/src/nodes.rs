//! The flags for a replica over several nodes. They are vLLM's, but for `--max-nodes`.

use std::ops::RangeInclusive;
use std::os::unix::ffi::OsStrExt;

use anyhow::{Context, Result, ensure};
use clap::Args;
use shardwright_worker::group::{GroupKey, MasterAddress};

#[derive(Args)]
#[command(next_help_heading = "Several nodes")]
pub struct NodeArgs {
    /// The most nodes to use, with a pipeline stage on each. More than one are used only if need be [default: 1]
    #[arg(long, value_name = "N")]
    pub max_nodes: Option<u32>,
    /// Use exactly so many nodes. Each runs one process, with the same SHARDWRIGHT_GROUP_KEY
    #[arg(long, value_name = "N")]
    pub nnodes: Option<u32>,
    /// The number of pipeline stages, which is always that of the nodes
    #[arg(long, value_name = "N")]
    pub pipeline_parallel_size: Option<u32>,
    /// Which of them this is. Node 0 is the leader, which serves the API
    #[arg(long, value_name = "N", default_value_t = 0)]
    pub node_rank: u32,
    /// The leader's address. The leader listens on that, or on all of its addresses if it is a name
    #[arg(long, value_name = "HOST", default_value = "127.0.0.1")]
    pub master_addr: String,
    /// The port at which workers join the leader
    #[arg(long, value_name = "PORT", default_value_t = 29501)]
    pub master_port: u16,
    /// vLLM's mark of a worker, which `--node-rank` already is.
    #[arg(long, hide = true)]
    pub headless: bool,
}

impl NodeArgs {
    /// The node counts that the planner may choose from.
    pub fn allowed(&self) -> Result<RangeInclusive<u32>> {
        if let (Some(nodes), Some(stages)) = (self.nnodes, self.pipeline_parallel_size) {
            ensure!(
                nodes == stages,
                "--nnodes ({nodes}) and --pipeline-parallel-size ({stages}) must be equal: each node holds one stage, \
                 which --shards splits over its GPUs"
            );
        }
        ensure!(!self.headless || self.node_rank > 0, "--headless is for a worker, whose --node-rank is above 0");
        let Some(nodes) = self.nnodes.or(self.pipeline_parallel_size) else {
            return Ok(1..=self.max_nodes.unwrap_or(1));
        };
        let most = self.max_nodes.unwrap_or(shardwright_planner::MAX_NODES);
        ensure!(
            (1..=most).contains(&nodes),
            "--nnodes and --pipeline-parallel-size must be from 1 to {most}, not {nodes}"
        );
        Ok(nodes..=nodes)
    }

    pub fn master(&self) -> Result<MasterAddress> {
        ensure!(self.master_port > 0, "--master-port cannot be 0, as the workers must know it");
        Ok(MasterAddress { host: self.master_addr.clone(), port: self.master_port })
    }
}

/// It has no flag, because other users can read a command line.
pub fn group_key() -> Result<GroupKey> {
    let key = std::env::var_os(GroupKey::VARIABLE).and_then(|secret| GroupKey::new(secret.as_bytes()));
    key.with_context(|| format!("a replica over several nodes needs the same secret in {} on each", GroupKey::VARIABLE))
}
