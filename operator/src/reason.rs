//! The reasons that conditions give.

use std::fmt::Display;
use std::time::Duration;

use shardwright_hub::sentence_transformers::InvalidFile;

macro_rules! reasons {
    ($($name:ident),* $(,)?) => {
        /// Each variant's name is the `reason` of a condition, and has a row in docs/troubleshooting.md.
        #[derive(Clone, Copy, Debug, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
        pub enum Reason { $($name),* }

        impl Reason {
            #[cfg(test)]
            const ALL: &[Self] = &[$(Self::$name),*];

            pub fn name(self) -> &'static str {
                match self { $(Self::$name => stringify!($name)),* }
            }
        }
    };
}

reasons! {
    // The verdict.
    Fits, InsufficientGpuMemory, NoEligibleNodes, UnsupportedModel, ModelNotFound, ModelAccessDenied, InvalidSpec,
    Inspecting, SourceUnreachable, SourceChanged,
    InsufficientHostMemory, InsufficientCpu, InsufficientDisk,
    // Edits that did not take effect.
    ReferenceNotFound, RolledBack, ProgressDeadlineExceeded,
    // The pods' progress.
    Starting, RollingOut, ScalingDown, WaitingForGpus, WaitingForNode, Unschedulable, Serving, Complete, ScaledToZero,
    PodEvicted, Sleeping,
    // Failures that waiting will not fix.
    NoFailures, RuntimeFailed, GpuMemoryInUse, OutOfHostMemory, ImageUnavailable, ContainerNotCreated,
    AdmissionDenied, NameConflict,
    // The gateway, scaling and adapters.
    Routed, NameTaken, NoGateway, FollowsLoad, LoadUnknown,
    AdaptersServed, AdapterPending, AdapterUnavailable, AdapterRefused,
}

/// The `reason` and `message` of a condition.
#[derive(Clone, Debug, PartialEq, serde::Serialize, serde::Deserialize, thiserror::Error)]
#[error("{}: {message}", reason.name())]
pub struct Cause {
    pub reason: Reason,
    pub message: String,
}

/// Why there is no plan for the current spec.
#[derive(Debug)]
pub struct Unplanned {
    pub cause: Cause,
    /// Set if the cause can go away without a change that the operator watches.
    pub retry_after: Option<Duration>,
}

impl Cause {
    /// For a failed read. Only the API server's own message is passed on, because another error could quote a Secret.
    pub fn not_fetched(what: &str, error: kube::Error) -> Self {
        match error {
            kube::Error::Api(status) => Reason::SourceUnreachable.because(status.message),
            _ => Reason::SourceUnreachable.because(format!("{what} could not be fetched from the API server.")),
        }
    }

    pub fn retry_after(self, delay: Duration) -> Unplanned {
        Unplanned { cause: self, retry_after: Some(delay) }
    }
}

impl Unplanned {
    pub fn map_cause(self, change: impl FnOnce(Cause) -> Cause) -> Self {
        Self { cause: change(self.cause), ..self }
    }
}

impl From<InvalidFile> for Cause {
    fn from(error: InvalidFile) -> Self {
        Reason::UnsupportedModel.because(error)
    }
}

impl From<Cause> for Unplanned {
    fn from(cause: Cause) -> Self {
        // A claim may be enlarged, and claims are not watched.
        let retry_after = (cause.reason == Reason::InsufficientDisk).then_some(Duration::from_secs(15));
        Self { cause, retry_after }
    }
}

impl Reason {
    pub fn because(self, message: impl Display) -> Cause {
        Cause { reason: self, message: message.to_string() }
    }

    /// Nothing is known of the model yet, so it is neither admitted nor rejected.
    pub fn is_undecided(self) -> bool {
        matches!(self, Self::Inspecting | Self::SourceUnreachable)
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use super::Reason;

    #[test]
    fn the_troubleshooting_table_has_every_reason_with_its_remedy_and_no_other() {
        let rows = include_str!("../../docs/troubleshooting.md").lines().filter_map(|line| line.strip_prefix("| `"));
        let with_remedy = |row: &&str| row.split('|').nth(3).is_some_and(|remedy| !remedy.trim().is_empty());
        let listed: BTreeSet<&str> = rows.filter(with_remedy).filter_map(|row| row.split('`').next()).collect();
        assert_eq!(listed, Reason::ALL.iter().map(|reason| reason.name()).collect());
    }
}
