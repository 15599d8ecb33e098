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

/// The ops of the layers and of the head, in order. Those that `profile` does not cover have a name, which also tells
/// apart the shapes that one role has.
pub fn described(pass: &[Instruction]) -> Vec<(Option<String>, Op)> {
    let shape = |rows: usize, weights: Tensor| format!("{rows} × {}", weights.columns);
    let describe = |role: &str, op: Op| match op {
        Op::MatMul(op) => op.weights.packing.map(|_| format!("{role}, {}", shape(op.weights.rows, op.weights))),
        Op::ExpertMatMul(op) => Some(format!("experts' {role}, {}", shape(op.output.columns, op.weights))),
        Op::BatchedMatMul(op) => Some(format!("{role}, {}", shape(op.out_features(), op.weights))),
        Op::RopeAndCache(op) => Some(format!("{role}, heads of {}", op.cache.head_dim)),
        Op::PagedAttention(op) => {
            let window = op.window.map(|window| format!(", window of {window}")).unwrap_or_default();
            Some(format!("{role}, heads of {}{window}", op.cache.head_dim))
        }
        Op::Activate(op) => Some(format!("{role}, {} wide", op.output.columns)),
        Op::QkSquares(_) => Some("mean squares".to_owned()),
        Op::SoftCap(_) => Some("soft cap".to_owned()),
        Op::FusedAddRmsNorm(_) => None,
        _ => Some(role.to_owned()),
    };
    let of_instruction = |instruction: &Instruction| {
        let role = name(instruction.role).or((instruction.role == Role::LmHead).then_some("head"))?;
        if let Action::Run(op) = instruction.action { Some((describe(role, op), op)) } else { None }
    };
    pass.iter().filter_map(of_instruction).collect()
}

/// `None` for ops outside the layers, and for the all-reduce.
fn name(role: Role) -> Option<&'static str> {
    Some(match role {
        Role::InputNorm => "norm",
        Role::QkvProj => "QKV",
        Role::RotaryEmb => "RoPE",
        Role::Attention => ATTENTION,
        Role::Absorb => "absorbed projections",
        Role::Conv => "convolution",
        Role::Scan => "scan",
        Role::GatedNorm => "gated norm",
        Role::SharedExpert => "shared gate, up",
        Role::SharedDownProj => "shared down",
        Role::OtherProj | Role::PerLayerProj => "other projections",
        Role::Lora => "LoRA",
        Role::OProj => "output",
        Role::PreFfnNorm => MLP_NORM,
        Role::Router => "router",
        Role::SelectExperts => "routing",
        Role::GateUpProj => "gate, up",
        Role::ActFn => "activation",
        Role::DownProj => "down",
        Role::MoeSum => "combining",
        Role::EmbedTokens
        | Role::DraftHead
        | Role::AllReduce
        | Role::FinalNorm
        | Role::LmHead
        | Role::Pooler
        | Role::Sampler => {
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
