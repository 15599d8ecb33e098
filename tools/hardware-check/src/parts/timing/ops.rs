//! Picks the ops that are timed out of the server's own forward pass, and names them for the report.

use anyhow::Result;
use shardwright_kernels::Element::U32;
use shardwright_kernels::{Op, Tensor, TopLogits, TopP};
use shardwright_planner::layout::{Action, Buffer, Instruction, RankLayout, Role};
use shardwright_worker::Sampler;

use crate::workload::ATTENTION;

const TOP_TOKENS: usize = 50;
/// The name of the norm between a layer's attention and its MLP.
pub const MLP_NORM: &str = "MLP's norm";

/// The ops grouped by name, with one op for each layer in a group.
pub fn by_name(pass: &[Instruction]) -> Vec<(&'static str, Vec<Op>)> {
    let mut sets: Vec<(&'static str, Vec<Op>)> = Vec::new();
    for instruction in pass {
        let (Some(name), Action::Run(mut op)) = (name(instruction.role), instruction.action) else { continue };
        // The first layer's norm reads no residual. Make it read one, so that it is timed like the others.
        if let Op::FusedAddRmsNorm(norm) = &mut op {
            norm.starts_residual = false;
        }
        match sets.iter_mut().find(|(each, _)| *each == name) {
            Some((_, set)) => set.push(op),
            None => sets.push((name, vec![op])),
        }
    }
    sets
}

/// `None` for ops outside the layers, and for the all-reduce.
fn name(role: Role) -> Option<&'static str> {
    Some(match role {
        Role::InputNorm => "norm",
        Role::QkvProj => "QKV",
        Role::RotaryEmb => "RoPE",
        Role::Attention => ATTENTION,
        Role::OProj => "output",
        Role::PreFfnNorm => MLP_NORM,
        Role::Router => "router",
        Role::SelectExperts => "routing",
        Role::GateUpProj => "gate, up",
        Role::ActFn => "activation",
        Role::DownProj => "down",
        Role::MoeSum => "combining",
        Role::EmbedTokens | Role::AllReduce | Role::FinalNorm | Role::LmHead | Role::Pooler | Role::Sampler => {
            return None;
        }
    })
}

pub fn head(pass: &[Instruction]) -> Vec<Op> {
    pass.iter().filter(|each| each.role == Role::LmHead).filter_map(Instruction::matmul).map(Op::MatMul).collect()
}

pub fn top(layout: &RankLayout, rows: usize) -> Result<Op> {
    let output = Tensor::new(layout.workspace.region(Buffer::RowParallelInput), rows, 2 * TOP_TOKENS, U32)?;
    Ok(Op::TopLogits(TopLogits { logits: Sampler::new(layout, rows)?.op.logits, first_token: 0, output }))
}

/// The sampling op, and all the rounds of top-p rejection sampling that an asynchronous step launches.
pub fn sampling(layout: &RankLayout, rows: usize, top_p: f32) -> Result<Vec<Op>> {
    let sampler = Sampler::new(layout, rows)?;
    let round = [Op::Sample(sampler.op), sampler.top_p_op()];
    Ok(if top_p < 1.0 { round.repeat(1 + TopP::redraws(top_p, layout.vocab())) } else { vec![round[0]] })
}
