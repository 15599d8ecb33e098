//! Rounding to f32 in the directions that the host's instructions do not offer.

use std::cmp::Ordering;

#[derive(Clone, Copy, PartialEq)]
pub enum Rounding {
    Nearest,
    TowardZero,
    Down,
    Up,
}

impl Rounding {
    pub const TO_FLOAT: [(&str, Self); 4] =
        [("rn", Self::Nearest), ("rz", Self::TowardZero), ("rm", Self::Down), ("rp", Self::Up)];
    pub const TO_INTEGER: [(&str, Self); 4] =
        [("rni", Self::Nearest), ("rzi", Self::TowardZero), ("rmi", Self::Down), ("rpi", Self::Up)];

    #[inline(always)]
    pub fn whole(self, value: f64) -> f64 {
        match self {
            Self::Nearest => value.round_ties_even(),
            Self::TowardZero => value.trunc(),
            Self::Down => value.floor(),
            Self::Up => value.ceil(),
        }
    }

    /// Corrects `nearest`, given on which side of it the exact value lies.
    #[inline(always)]
    pub fn correct(self, nearest: f32, exact_is: Option<Ordering>) -> f32 {
        match (self, exact_is) {
            (Self::Down, Some(Ordering::Less)) => nearest.next_down(),
            (Self::Up, Some(Ordering::Greater)) => nearest.next_up(),
            (Self::TowardZero, Some(Ordering::Less)) if nearest > 0.0 => nearest.next_down(),
            (Self::TowardZero, Some(Ordering::Greater)) if nearest < 0.0 => nearest.next_up(),
            _ => nearest,
        }
    }

    #[inline(always)]
    pub fn narrow(self, exact: f64) -> f32 {
        self.correct(exact as f32, exact.partial_cmp(&f64::from(exact as f32)))
    }

    /// `a * b + c`, rounded once.
    #[inline(always)]
    pub fn fused(self, a: f32, b: f32, c: f32) -> f32 {
        let nearest = a.mul_add(b, c);
        // The product is exact in f64, and `sum + lost` is the exact sum (Knuth's two-sum).
        let (product, addend) = (f64::from(a) * f64::from(b), f64::from(c));
        let sum = product + addend;
        let addend_kept = sum - product;
        let lost = (product - (sum - addend_kept)) + (addend - addend_kept);
        if sum == 0.0 && self == Self::Down {
            // Terms that cancel give -0 in this direction alone.
            return -((-product - addend) as f32);
        }
        self.correct(nearest, ((sum - f64::from(nearest)) + lost).partial_cmp(&0.0))
    }
}
