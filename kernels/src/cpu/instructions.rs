//! Chooses the instruction set: the best that the processor has, unless the environment caps it.

use std::ffi::OsStr;

#[cfg(target_arch = "x86_64")]
use super::x86::{Avx2, Avx512};
use crate::{Error, Result};

const SETTING: &str = "SHARDWRIGHT_MAX_CPU_ISA";
/// The setting's values, in the order of [`Instructions::available`].
const CAPS: [&str; 3] = ["portable", "avx2", "avx512"];

#[derive(Clone, Copy)]
pub(super) enum Instructions {
    Portable,
    #[cfg(target_arch = "x86_64")]
    Avx2(Avx2),
    #[cfg(target_arch = "x86_64")]
    Avx512(Avx512),
}

impl Instructions {
    /// The instruction sets that this processor has. Each includes those before it.
    pub fn available() -> Vec<Self> {
        #[cfg(target_arch = "x86_64")]
        let vectors = [Avx2::detect().map(Self::Avx2), Avx512::detect().map(Self::Avx512)];
        #[cfg(not(target_arch = "x86_64"))]
        let vectors = [None];
        [Self::Portable].into_iter().chain(vectors.into_iter().flatten()).collect()
    }

    pub fn best_allowed() -> Result<Self> {
        Self::best_within(&std::env::var_os(SETTING).unwrap_or_default())
    }

    /// An empty `cap` allows all.
    fn best_within(cap: &OsStr) -> Result<Self> {
        let allowed = match CAPS.iter().position(|name| cap.eq_ignore_ascii_case(name)) {
            Some(index) => index + 1,
            None if cap.is_empty() => CAPS.len(),
            None => {
                let problem = format!("{cap:?} is not one of {}", CAPS.join(", "));
                return Err(Error::Setting { variable: SETTING, problem });
            }
        };
        Ok(Self::available().into_iter().take(allowed).next_back().unwrap_or(Self::Portable))
    }

    pub fn name(self) -> &'static str {
        match self {
            Self::Portable => "portable",
            #[cfg(target_arch = "x86_64")]
            Self::Avx2(_) => "AVX2",
            #[cfg(target_arch = "x86_64")]
            Self::Avx512(_) => "AVX-512",
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_cap_in_any_case_gives_the_best_set_within_it() {
        let names = Vec::from_iter(Instructions::available().into_iter().map(Instructions::name));
        for (cap, index) in [("portable", 0), ("avx2", 1), ("AVX2", 1), ("Avx512", 2), ("", 2)] {
            let chosen = Instructions::best_within(cap.as_ref()).unwrap();
            assert_eq!(chosen.name(), names[index.min(names.len() - 1)], "{cap}");
        }
    }

    #[test]
    fn an_unknown_cap_is_an_error_that_lists_the_known_ones() {
        let message = Instructions::best_within("sse4".as_ref()).err().unwrap().to_string();
        assert_eq!(message, r#"SHARDWRIGHT_MAX_CPU_ISA: "sse4" is not one of portable, avx2, avx512"#);
    }
}
