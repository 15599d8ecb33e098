//! The layout of quantised weights.

use crate::bytes::Bytes;

/// The format of one quantised weight.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Code {
    Int4,
    Int8,
    /// E4M3, which has no infinity.
    Fp8,
}

impl Code {
    pub const fn bits(self) -> u64 {
        match self {
            Self::Int4 => 4,
            Self::Int8 | Self::Fp8 => 8,
        }
    }
}

/// How a quantised matrix is stored, on every device.
///
/// In 32-bit words the layout is `[panel][group][line][row of the panel]`. A panel is 16 rows, which are interleaved so
/// that one load gets the same word of each. A group is the columns that share a scale. Its first line has each row's
/// scale and zero point, and the other lines have the codes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Packing {
    pub code: Code,
    /// The columns that share a scale: one of [`GROUPS`](Self::GROUPS).
    pub group: u64,
}

impl Packing {
    pub const GROUPS: [u64; 3] = [128, 64, Self::LEAST_GROUP];
    pub const LEAST_GROUP: u64 = 32;
    pub const PANEL_ROWS: u64 = 16;

    /// The packing with the largest group size that divides all of `lengths`, if there is one.
    pub fn dividing(code: Code, lengths: &[u64]) -> Option<Self> {
        let divides = |group: &u64| lengths.iter().all(|length| length.is_multiple_of(*group));
        Self::GROUPS.into_iter().find(divides).map(|group| Self { code, group })
    }

    /// The words of one group of one row, including that of its scale and zero point.
    pub const fn group_words(self) -> u64 {
        1 + self.group * self.code.bits() / 32
    }

    pub fn bytes(self, rows: u64, columns: u64) -> Bytes {
        Bytes(4 * Self::PANEL_ROWS) * rows.div_ceil(Self::PANEL_ROWS) * (columns / self.group) * self.group_words()
    }
}

/// [`Packing::PANEL_ROWS`], for indexing.
pub const PANEL: usize = Packing::PANEL_ROWS as usize;
