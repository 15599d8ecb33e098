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

/// The format of quantised weights and of their scales. The first three have a 32-bit scale and zero point for each
/// group. The others have [`Blocks`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Encoding {
    Int4,
    Int8,
    Fp8,
    /// A zero point of 8, and a bf16 scale for each 32 columns.
    SymmetricInt4,
    /// E2M1, an E4M3 scale for each 16 columns, and an f32 scale for the tensor.
    Nvfp4,
    /// E2M1, and a power of two (E8M0) for each 32 columns.
    Mxfp4,
}

/// The scales of a 4-bit encoding in which few columns share one, so that a whole word for each would be a waste.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Blocks {
    pub columns: usize,
    pub scale_bytes: usize,
    pub has_global_scale: bool,
}

impl Blocks {
    /// How many blocks have their scales in one line.
    pub const fn in_line(self) -> usize {
        4 / self.scale_bytes
    }
}

impl Encoding {
    pub const ALL: [Self; 6] = [Self::Int4, Self::Int8, Self::Fp8, Self::SymmetricInt4, Self::Nvfp4, Self::Mxfp4];

    pub const fn bits(self) -> u64 {
        if matches!(self, Self::Int8 | Self::Fp8) { 8 } else { 4 }
    }

    pub const fn blocks(self) -> Option<Blocks> {
        match self {
            Self::Int4 | Self::Int8 | Self::Fp8 => None,
            Self::SymmetricInt4 => Some(Blocks { columns: 32, scale_bytes: 2, has_global_scale: false }),
            Self::Nvfp4 => Some(Blocks { columns: 16, scale_bytes: 1, has_global_scale: true }),
            Self::Mxfp4 => Some(Blocks { columns: 32, scale_bytes: 1, has_global_scale: false }),
        }
    }
}

impl From<Code> for Encoding {
    fn from(code: Code) -> Self {
        match code {
            Code::Int4 => Self::Int4,
            Code::Int8 => Self::Int8,
            Code::Fp8 => Self::Fp8,
        }
    }
}

/// A set of encodings.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Encodings(u8);

impl Encodings {
    pub const NONE: Self = Self(0);
    pub const ALL: Self = Self((1 << Encoding::ALL.len()) - 1);

    pub fn contains(self, encoding: Encoding) -> bool {
        self.0 >> encoding as u8 & 1 == 1
    }

    pub fn is_empty(self) -> bool {
        self == Self::NONE
    }

    pub fn iter(self) -> impl Iterator<Item = Encoding> {
        Encoding::ALL.into_iter().filter(move |encoding| self.contains(*encoding))
    }
}

impl FromIterator<Encoding> for Encodings {
    fn from_iter<I: IntoIterator<Item = Encoding>>(encodings: I) -> Self {
        Self(encodings.into_iter().fold(0, |mask, encoding| mask | 1 << encoding as u8))
    }
}

/// How a quantised matrix is stored, on every device.
///
/// It is a sequence of panels of 16 rows. A panel is a sequence of lines of 64 bytes. A line of codes has one 32-bit
/// word of each row, so that one load gets the same word of each. A line of scales comes before the codes it covers:
///
/// - For a group, it has each row's scale and zero point.
/// - For [`Blocks`], it is `[block][row]`, for two or four blocks. The last of a panel may cover fewer. If there is a
///   global scale, it fills the panel's first line.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Packing {
    pub encoding: Encoding,
    /// The columns can be split at multiples of this, which is one of [`GROUPS`](Self::GROUPS). Without blocks they
    /// share a scale.
    pub group: u64,
}

impl Packing {
    pub const GROUPS: [u64; 3] = [128, 64, Self::LEAST_GROUP];
    pub const LEAST_GROUP: u64 = 32;
    pub const PANEL_ROWS: u64 = 16;

    /// The packing with the largest group size that divides all of `lengths`, if there is one.
    pub fn dividing(encoding: Encoding, lengths: &[u64]) -> Option<Self> {
        let divides = |group: &u64| lengths.iter().all(|length| length.is_multiple_of(*group));
        Self::GROUPS.into_iter().find(divides).map(|group| Self { encoding, group })
    }

    /// The columns that one line of scales covers.
    pub fn span(self) -> u64 {
        self.encoding.blocks().map_or(self.group, |blocks| (blocks.columns * blocks.in_line()) as u64)
    }

    /// The lines before a panel's first line of scales.
    pub fn header_lines(self) -> u64 {
        self.encoding.blocks().is_some_and(|blocks| blocks.has_global_scale).into()
    }

    pub fn panel_lines(self, columns: u64) -> u64 {
        self.header_lines() + columns.div_ceil(self.span()) + columns / 32 * self.encoding.bits()
    }

    pub fn bytes(self, rows: u64, columns: u64) -> Bytes {
        Bytes(4 * Self::PANEL_ROWS) * rows.div_ceil(Self::PANEL_ROWS) * self.panel_lines(columns)
    }
}

/// [`Packing::PANEL_ROWS`], for indexing.
pub const PANEL: usize = Packing::PANEL_ROWS as usize;
