//! Turns a function of one lane's values into an instruction on whole rows.

use super::{Decoded, Decoder};
use crate::exec::{Action, LANES, Register};
use crate::simd::vectorised;

/// A value in the low bits of a register.
pub trait Value: Copy {
    fn from_register(bits: u64) -> Self;
    fn to_register(self) -> u64;
}

macro_rules! values {
    ($($($ty:ty),+: |$bits:ident| $from:expr, |$value:ident| $to:expr;)*) => {$($(
        impl Value for $ty {
            #[inline(always)]
            fn from_register($bits: u64) -> Self {
                $from
            }

            #[inline(always)]
            fn to_register(self) -> u64 {
                let $value = self;
                $to
            }
        }
    )+)*};
}

values! {
    u16, u32, u64, i16, i32, i64: |bits| bits as Self, |value| value as u64;
    bool: |bits| bits & 1 == 1, |value| value.into();
    f32: |bits| Self::from_bits(bits as u32), |value| value.to_bits().into();
    f64: |bits| Self::from_bits(bits), |value| value.to_bits();
}

/// Evaluates `$body` with `$T` as the Rust type of a PTX integer type.
macro_rules! with_integer {
    ($ty:expr, $T:ident => $body:expr) => {
        with_integer!(@ $ty, $T, $body, Signed 16 i16, Signed 32 i32, Signed 64 i64,
            Unsigned | Bits 16 u16, Unsigned | Bits 32 u32, Unsigned | Bits 64 u64)
    };
    (@ $ty:expr, $T:ident, $body:expr, $($($kind:ident)|+ $width:literal $rust:ty),+) => {
        match $ty {
            $($($crate::ptx::Type::$kind($width))|+ => {
                type $T = $rust;
                $body
            })+
            _ => $crate::isa::error::unsupported(),
        }
    };
}
pub(super) use with_integer;

/// A function of one lane's values. It runs in inactive lanes too, on arbitrary values, so it must never panic.
pub trait Pure: Copy + Send + Sync + 'static {}
impl<F: Copy + Send + Sync + 'static> Pure for F {}

pub fn lanewise<const N: usize>(
    destination: Register,
    sources: [Register; N],
    function: impl Fn([u64; N]) -> u64 + Pure,
) -> Action {
    Action::compute(move |registers, lanes| {
        vectorised(
            #[inline(always)]
            || {
                // A local copy and plain loops are what the optimiser needs to vectorise this.
                let local_copy = function;
                let rows = sources.map(|source| &registers[source]);
                let mut results = [0; LANES];
                for (lane, result) in results.iter_mut().enumerate() {
                    let mut values = [0; N];
                    for source in 0..N {
                        values[source] = rows[source][lane];
                    }
                    *result = local_copy(values);
                }
                registers.write(destination, lanes, &results);
            },
        );
    })
}

/// Each defines a method that takes a destination and its sources, and applies a typed function to them.
macro_rules! arities {
    ($($method:ident($($argument:ident: $A:ident),+);)*) => {
        impl Decoder<'_, '_> {$(
            pub fn $method<$($A: Value,)+ R: Value>(
                &mut self,
                function: impl Fn($($A),+) -> R + Pure,
            ) -> Decoded<Action> {
                let destination = self.destination()?;
                $(let $argument = self.source()?;)+
                Ok(lanewise(destination, [$($argument),+], #[inline(always)] move |[$($argument),+]| {
                    function($($A::from_register($argument)),+).to_register()
                }))
            }
        )*}
    };
}

arities! {
    unary(a: A);
    binary(a: A, b: B);
    ternary(a: A, b: B, c: C);
    quaternary(a: A, b: B, c: C, d: D);
}
