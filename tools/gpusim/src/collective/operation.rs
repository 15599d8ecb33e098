//! What a collective computes from the inputs of its ranks.

use std::fmt::{self, Display};

use crate::format::Format;
use crate::machine::wrong_value;
use crate::status::{Result, Status};

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Kind {
    /// The sum, of floats only.
    AllReduce,
    AllGather,
    /// To this rank.
    Send(usize),
    /// From this rank.
    Receive(usize),
}

#[derive(Clone, Copy, PartialEq)]
pub enum Datatype {
    U8,
    U32,
    Float(Format),
}

/// All that the ranks of one collective must agree on. A send and a receive count as collectives of two ranks.
#[derive(Clone, Copy, PartialEq)]
pub struct Collective {
    pub kind: Kind,
    pub datatype: Datatype,
    /// The values that each rank puts in.
    pub count: usize,
}

impl Kind {
    pub fn name(self) -> &'static str {
        match self {
            Self::AllReduce => "ncclAllReduce",
            Self::AllGather => "ncclAllGather",
            Self::Send(_) => "ncclSend",
            Self::Receive(_) => "ncclRecv",
        }
    }
}

impl Datatype {
    /// Reads an `ncclDataType_t`.
    pub fn parse(code: u32) -> Result<Self> {
        let all = [Self::U8, Self::U32, Self::Float(Format::F16), Self::Float(Format::F32), Self::Float(Format::Bf16)];
        let found = all.into_iter().find(|datatype| datatype.code() == code);
        found.ok_or_else(|| Status::NotSupported.because(format_args!("datatype {code} is not simulated")))
    }

    pub fn code(self) -> u32 {
        match self {
            Self::U8 => 1,
            Self::U32 => 3,
            Self::Float(Format::F16) => 6,
            Self::Float(Format::F32) => 7,
            Self::Float(Format::Bf16) => 9,
        }
    }

    pub fn size(self) -> usize {
        match self {
            Self::U8 => 1,
            Self::U32 => 4,
            Self::Float(format) => format.size(),
        }
    }

    /// Changes every value, and keeps floats finite.
    pub fn corrupt(self, bytes: &mut [u8]) {
        match self {
            Self::Float(format) => format.encode(format.decode(bytes).into_iter().map(wrong_value), bytes),
            _ => bytes.iter_mut().step_by(self.size()).for_each(|lowest| *lowest ^= 1),
        }
    }
}

impl Collective {
    pub fn input_bytes(&self) -> usize {
        self.count.saturating_mul(self.datatype.size())
    }

    pub fn output_bytes(&self, ranks: usize) -> usize {
        self.input_bytes().saturating_mul(if self.kind == Kind::AllGather { ranks } else { 1 })
    }

    /// What every rank receives. The inputs are in rank order.
    pub fn combine(&self, inputs: impl Iterator<Item = Vec<u8>>) -> Vec<u8> {
        let output = inputs.reduce(|mut output, input| {
            match (self.kind, self.datatype) {
                // As in NCCL's ring, the partial sum travels in the datatype, so it is rounded at every rank.
                (Kind::AllReduce, Datatype::Float(format)) => {
                    let terms = format.decode(&output).into_iter().zip(format.decode(&input));
                    format.encode(terms.map(|(sum, term)| sum + term), &mut output);
                }
                _ => output.extend(input),
            }
            output
        });
        output.unwrap_or_default()
    }
}

impl Display for Datatype {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::U8 => f.write_str("uint8"),
            Self::U32 => f.write_str("uint32"),
            Self::Float(format) => format.fmt(f),
        }
    }
}

impl Display for Collective {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{} of {} {}", self.kind.name(), self.count, self.datatype)?;
        match self.kind {
            Kind::Send(peer) => write!(f, " to rank {peer}"),
            Kind::Receive(peer) => write!(f, " from rank {peer}"),
            Kind::AllReduce | Kind::AllGather => Ok(()),
        }
    }
}
