//! The syntax tree. It borrows its names from the text.

use std::collections::HashMap;

#[derive(Default)]
pub struct Module<'a> {
    pub version: (u32, u32),
    /// The compute capability, such as 86.
    pub target: u32,
    /// Whether the target has a suffix, as `sm_90a` has, and so runs on no later GPU.
    pub target_is_exact: bool,
    pub variables: Vec<Variable<'a>>,
    pub entries: Vec<Entry<'a>>,
}

#[derive(Default)]
pub struct Entry<'a> {
    pub name: &'a str,
    pub parameters: Vec<Variable<'a>>,
    pub max_block: Option<[u32; 3]>,
    pub required_block: Option<[u32; 3]>,
    /// The body comes first, then each `{ }` within it.
    pub scopes: Vec<Scope<'a>>,
    pub instructions: Vec<Instruction<'a>>,
}

#[derive(Default)]
pub struct Scope<'a> {
    pub parent: Option<usize>,
    pub registers: Vec<Registers<'a>>,
    pub variables: Vec<Variable<'a>>,
    /// The index of the instruction that follows each label.
    pub labels: HashMap<&'a str, usize>,
}

/// One register, or with a count the family that `%r<count>` declares.
pub struct Registers<'a> {
    pub name: &'a str,
    pub count: Option<usize>,
    pub ty: Type,
}

impl Registers<'_> {
    pub fn declares(&self, name: &str) -> bool {
        match (self.count, name.strip_prefix(self.name)) {
            (None, rest) => rest == Some(""),
            (Some(count), rest) => rest.and_then(|rest| rest.parse::<usize>().ok()).is_some_and(|index| index < count),
        }
    }
}

pub struct Variable<'a> {
    pub name: &'a str,
    pub space: Space,
    pub align: usize,
    /// 0 for an array without a length: the dynamic shared memory.
    pub size: usize,
    pub initial: Vec<u8>,
}

pub struct Instruction<'a> {
    pub line: usize,
    pub scope: usize,
    pub guard: Option<Operand<'a>>,
    /// With its modifiers: `ld.global.f32`.
    pub opcode: &'a str,
    pub operands: Vec<Operand<'a>>,
}

#[derive(Debug)]
pub enum Operand<'a> {
    Name(&'a str),
    /// `!p`
    Negated(&'a str),
    Literal(Literal),
    /// `d|p`
    Pair(&'a str, &'a str),
    /// `{a, b}`
    Vector(Vec<Operand<'a>>),
    /// `[base+offset]`
    Address(Box<Operand<'a>>, u64),
}

#[derive(Clone, Copy, Debug)]
pub enum Literal {
    Integer(u64),
    Single(f32),
    Double(f64),
}

impl Literal {
    /// The value as an operand of type `ty`.
    pub fn bits(self, ty: Type) -> u64 {
        match (self, ty) {
            (Self::Integer(value), _) => value,
            (Self::Single(value), Type::F64) => f64::from(value).to_bits(),
            (Self::Single(value), _) => value.to_bits().into(),
            (Self::Double(value), Type::F32) => (value as f32).to_bits().into(),
            (Self::Double(value), _) => value.to_bits(),
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Space {
    Generic,
    /// Also `.const`, whose variables are kept in global memory.
    Global,
    Shared,
    Local,
    Param,
}

impl Space {
    pub const NAMES: [(&str, Self); 6] = [
        ("global", Self::Global),
        ("const", Self::Global),
        ("shared", Self::Shared),
        ("shared::cta", Self::Shared),
        ("local", Self::Local),
        ("param", Self::Param),
    ];
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Type {
    Pred,
    /// Each with its width in bits.
    Bits(u32),
    Unsigned(u32),
    Signed(u32),
    F16,
    F16x2,
    Bf16,
    Bf16x2,
    F32,
    F64,
}

impl Type {
    pub fn named(name: &str) -> Option<Self> {
        let width =
            name.get(1..).and_then(|width| width.parse().ok()).filter(|width| matches!(width, 8 | 16 | 32 | 64));
        match name {
            "pred" => Some(Self::Pred),
            "f16" => Some(Self::F16),
            "f16x2" => Some(Self::F16x2),
            "bf16" => Some(Self::Bf16),
            "bf16x2" => Some(Self::Bf16x2),
            "f32" => Some(Self::F32),
            "f64" => Some(Self::F64),
            _ if name.starts_with('b') => width.map(Self::Bits),
            _ if name.starts_with('u') => width.map(Self::Unsigned),
            _ if name.starts_with('s') => width.map(Self::Signed),
            _ => None,
        }
    }

    pub fn width(self) -> u32 {
        match self {
            Self::Pred => 1,
            Self::Bits(width) | Self::Unsigned(width) | Self::Signed(width) => width,
            Self::F16 | Self::Bf16 => 16,
            Self::F16x2 | Self::Bf16x2 | Self::F32 => 32,
            Self::F64 => 64,
        }
    }

    pub fn size(self) -> usize {
        self.width().div_ceil(8) as usize
    }

    pub fn is_integer(self) -> bool {
        matches!(self, Self::Unsigned(_) | Self::Signed(_))
    }

    pub fn is_signed(self) -> bool {
        matches!(self, Self::Signed(_))
    }

    /// A function that widens the low bits of a register, as many as this type has, to 64: by sign if it is signed.
    pub fn extender(self) -> impl Fn(u64) -> u64 + Copy + Send + Sync + use<> {
        let mask = u64::MAX >> (64 - self.width());
        let sign = u64::from(self.is_signed()) << (self.width() - 1);
        move |bits| ((bits & mask) ^ sign).wrapping_sub(sign)
    }
}
