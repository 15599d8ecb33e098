//! How the ranks sum their results, and what to try next when NCCL fails its self-test.

use std::fmt;

use anyhow::Result;
use shardwright_kernels::cuda::Library;

use super::config::CollectiveChoice;

/// NVLink SHARP, which sums inside the NVSwitch, and needs a sound fabric manager.
const NVLS_ENABLE: &str = "NCCL_NVLS_ENABLE";
/// Peer access is known to hang behind an IOMMU or PCIe access control.
const P2P_DISABLE: &str = "NCCL_P2P_DISABLE";

/// From the fastest to the slowest.
#[derive(Clone, Copy, PartialEq)]
pub enum Collective {
    Nccl,
    NcclWithoutNvls,
    NcclWithoutP2p,
    Copy,
}

impl Collective {
    /// NCCL reads its settings from the environment, where the user or an earlier fallback has put them.
    pub fn choose(choice: CollectiveChoice) -> Result<Self> {
        if choice == CollectiveChoice::Copy {
            return Ok(Self::Copy);
        }
        match Library::Nccl.probe() {
            Err(absent) if choice == CollectiveChoice::Auto => {
                tracing::warn!("using the slower copy collective ({absent})");
                return Ok(Self::Copy);
            }
            probed => probed?,
        }
        let is = |variable, value: &str| setting(variable).is_some_and(|set| set.eq_ignore_ascii_case(value));
        Ok(if is(P2P_DISABLE, "1") || is("NCCL_P2P_LEVEL", "LOC") || is("NCCL_P2P_LEVEL", "0") {
            Self::NcclWithoutP2p
        } else if is(NVLS_ENABLE, "0") {
            Self::NcclWithoutNvls
        } else {
            Self::Nccl
        })
    }

    pub fn is_nccl(self) -> bool {
        self != Self::Copy
    }

    /// As `--collective` has it.
    pub fn name(self) -> &'static str {
        if self.is_nccl() { "nccl" } else { "copy" }
    }

    /// Operators read these words.
    pub fn mode(self) -> &'static str {
        match self {
            Self::Nccl => "nccl",
            Self::NcclWithoutNvls => "nccl-no-nvls",
            Self::NcclWithoutP2p => "nccl-no-p2p",
            Self::Copy => "copy",
        }
    }
}

/// Marks a failure of NCCL with what to try next. Only a new process is rid of a hung NCCL, and reads new settings.
#[derive(Clone, Copy, Debug)]
pub enum Fallback {
    Set { variable: &'static str, value: &'static str },
    Copy,
}

impl Fallback {
    /// A variable that is set is never changed: that keeps the user's choice, and ends the restarts.
    pub(super) fn next(choice: CollectiveChoice) -> Option<Self> {
        let mut steps = [(NVLS_ENABLE, "0"), (P2P_DISABLE, "1")].into_iter();
        match steps.find(|(variable, _)| setting(variable).is_none()) {
            Some((variable, value)) => Some(Self::Set { variable, value }),
            None => (choice == CollectiveChoice::Auto).then_some(Self::Copy),
        }
    }

    /// As a user would write it.
    pub fn setting(self) -> String {
        match self {
            Self::Set { variable, value } => format!("{variable}={value}"),
            Self::Copy => "--collective copy".to_owned(),
        }
    }
}

impl fmt::Display for Fallback {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        out.write_str("NCCL does not work between these GPUs")
    }
}

/// NCCL takes an empty variable for an unset one.
fn setting(variable: &str) -> Option<String> {
    std::env::var_os(variable).filter(|value| !value.is_empty()).map(|value| value.to_string_lossy().into_owned())
}
