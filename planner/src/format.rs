//! How a checkpoint stores a quantised matrix. It may differ from one module to the next.

use shardwright_ops::{Encoding, Packing};

use crate::parameter::Parameter;
use crate::scheme::Scheme;

/// As a target, it stands for every linear layer.
pub(crate) const ANY_LINEAR: &str = "Linear";

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Format {
    Scheme(Scheme),
    Nvfp4,
    Mxfp4,
}

impl Format {
    /// Where a matrix's width allows so large a group.
    pub fn packing(self) -> Packing {
        let encoding = match self {
            Self::Scheme(scheme) => return scheme.packing(),
            Self::Nvfp4 => Encoding::Nvfp4,
            Self::Mxfp4 => Encoding::Mxfp4,
        };
        Packing { encoding, group: Packing::LEAST_GROUP }
    }

    pub fn scheme(self) -> Option<Scheme> {
        if let Self::Scheme(scheme) = self { Some(scheme) } else { None }
    }
}

/// The formats of the quantised parameters of one layer, or of the head.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Formats(pub Vec<(&'static str, Format)>);

impl Formats {
    /// None if it is stored as floats.
    pub fn of(&self, parameter: &Parameter) -> Option<Format> {
        self.0.iter().find(|(name, _)| *name == parameter.name()).map(|(_, format)| *format)
    }
}
