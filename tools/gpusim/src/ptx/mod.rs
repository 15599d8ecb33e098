//! PTX text to a syntax tree. Only `isa` knows what an instruction means.

mod lexer;
mod parser;
mod syntax;

use std::fmt::Display;

pub use parser::parse;
pub use syntax::*;

use crate::status::{Error, Status};

pub fn invalid(line: usize, cause: impl Display) -> Error {
    Status::InvalidPtx.because(format_args!("PTX line {line}: {cause}"))
}
