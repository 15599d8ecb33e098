//! What each instruction means, after NVIDIA's PTX ISA manual.
//!
//! Each is decoded once, at module load, into a closure over whole rows of registers. A decoder takes the
//! modifiers and operands that it understands; any that are left over make the load fail.

mod bits;
mod compare;
mod control;
mod convert;
mod copy;
mod decoder;
mod error;
mod exchange;
mod float;
mod integer;
mod lanewise;
mod matrix;
mod movement;
mod rounding;
mod symbols;

use std::collections::HashMap;

use decoder::Decoder;
use error::Decoded;
use symbols::Symbols;

use crate::exec::{Action, Instruction, Kernel};
use crate::ptx::{self, Type};
use crate::status::Result;

/// `globals` holds the device address of each of the module's `.global` and `.const` variables.
pub fn decode(module: &ptx::Module, entry: &ptx::Entry, globals: &HashMap<String, u64>) -> Result<Kernel> {
    let mut symbols = Symbols::new(module, entry, globals);
    let instructions = entry.instructions.iter().map(|source| {
        instruction(source, &mut symbols)
            .map_err(|cause| ptx::invalid(source.line, format_args!("`{}`: {cause}", source.opcode)))
    });
    let instructions = instructions.collect::<Result<_>>()?;
    symbols.into_kernel(instructions)
}

fn instruction<'a>(source: &'a ptx::Instruction<'a>, symbols: &mut Symbols<'a>) -> Decoded<Instruction> {
    let (name, mut decoder) = Decoder::new(source, symbols);
    let guard = source.guard.as_ref().map(|guard| decoder.predicate_of(guard)).transpose()?;
    let action = action(name, &mut decoder)?;
    decoder.finish()?;
    Ok(Instruction { guard, action, line: source.line, opcode: source.opcode.to_owned() })
}

fn action(name: &str, d: &mut Decoder) -> Decoded<Action> {
    match name {
        "add" | "sub" | "mul" | "mad" | "fma" | "div" | "rem" | "min" | "max" | "abs" | "neg" | "copysign" | "rcp"
        | "sqrt" | "rsqrt" | "ex2" | "lg2" | "sin" | "cos" | "tanh" => match d.ty()? {
            Type::F32 => float::single(name, d),
            Type::F64 => float::double(name, d),
            Type::F16x2 if name == "fma" => float::fused_f16_pairs(d),
            Type::Bf16x2 if name == "fma" => float::fused_bf16_pairs(d),
            ty => integer::arithmetic(name, ty, d),
        },
        "and" | "or" | "xor" | "not" => bits::logic(name, d),
        "shl" | "shr" => bits::shift(name, d),
        "popc" | "clz" | "brev" | "bfind" => bits::scan(name, d),
        "shf" => bits::funnel_shift(d),
        "bfe" => bits::extract(d),
        "bfi" => bits::insert(d),
        "prmt" => bits::permute(d),
        "lop3" => bits::lookup(d),
        "setp" => compare::set_predicate(d),
        "selp" => compare::select(d),
        "cvt" => convert::convert(d),
        "mov" => movement::mov(d),
        "cvta" => movement::convert_address(d),
        "ld" => movement::load(d),
        "st" => movement::store(d),
        "prefetch" => movement::prefetch(d),
        "cp" => copy::copy_async(d),
        "shfl" => exchange::shuffle(d),
        "vote" => exchange::vote(d),
        "ldmatrix" => matrix::load(d),
        "mma" => matrix::multiply(d),
        "bar" | "barrier" => control::barrier(name, d),
        "griddepcontrol" => control::grid_dependency(d),
        "bra" => control::branch(d),
        "ret" | "exit" => control::exit(d),
        "trap" => Ok(control::trap()),
        _ => Err("unknown instruction".into()),
    }
}
