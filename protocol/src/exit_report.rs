//! What a runtime that fails writes to its termination log.

use serde::{Deserialize, Deserializer, Serialize};
use serde_json::{Value, json};
use shardwright_planner::Shortfall;

/// The kubelet keeps only this much of a termination message, and JSON that is cut cannot be read.
const MAX_BYTES: usize = 4096;

/// Unknown fields, causes and shortfalls are passed over, since the runtime may be newer than the operator.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct ExitReport {
    pub cause: ExitCause,
    /// For people.
    pub message: String,
    /// What the runtime measured, if a GPU had less room than the plan assumed.
    #[serde(default, deserialize_with = "if_known", skip_serializing_if = "Option::is_none")]
    pub shortfall: Option<Shortfall>,
    /// The member of the group that is at fault. Absent, it is the one that reports.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub node_rank: Option<u32>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum ExitCause {
    /// The runtime cannot read the plan, or the plan is wrong for the model.
    InvalidPlan,
    /// The plan does not fit the GPUs that the pod got.
    DoesNotFit,
    #[serde(other)]
    Failed,
}

impl ExitReport {
    /// Reads a termination message. Anything but a report is taken for the text of a runtime that was given flags:
    /// `MESSAGE`, or `MESSAGE: shortfall={json}`.
    pub fn read(termination_message: &str) -> Self {
        serde_json::from_str(termination_message).unwrap_or_else(|_| Self::from_text(termination_message))
    }

    /// From the text of an error, which may end with a shortfall.
    pub fn from_text(text: &str) -> Self {
        let (message, shortfall) = Shortfall::split(text);
        let cause = if shortfall.is_some() { ExitCause::DoesNotFit } else { ExitCause::Failed };
        Self { cause, message: message.to_owned(), shortfall, node_rank: None }
    }

    /// JSON that the kubelet keeps whole. A long message loses its middle: the start says what failed, and the end why.
    pub fn to_json(&self) -> String {
        let (mut json, mut kept) = (json!(self).to_string(), MAX_BYTES.min(self.message.len()));
        while json.len() > MAX_BYTES {
            // How much escaping adds depends on the text, so this shortens it by steps.
            kept = kept * 9 / 10;
            let start = &self.message[..self.message.floor_char_boundary(kept / 2)];
            let end = &self.message[self.message.ceil_char_boundary(self.message.len() - kept / 2)..];
            json = json!(Self { message: format!("{start} … {end}"), ..*self }).to_string();
        }
        json
    }
}

fn if_known<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Option<Shortfall>, D::Error> {
    Ok(Shortfall::deserialize(Value::deserialize(deserializer)?).ok())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn no_room(message: &str) -> ExitReport {
        let shortfall = Some(Shortfall::GpuSize { gpu_bytes: 7 });
        ExitReport { cause: ExitCause::DoesNotFit, message: message.to_owned(), shortfall, node_rank: None }
    }

    #[test]
    fn a_report_and_the_text_of_an_older_runtime_read_the_same() {
        let json = r#"{"cause":"doesNotFit","message":"no room","shortfall":{"cause":"gpuSize","gpuBytes":7}}"#;
        assert_eq!(no_room("no room").to_json(), json);
        assert_eq!(ExitReport::read(json), no_room("no room"));
        assert_eq!(ExitReport::read(r#"no room: shortfall={"cause":"gpuSize","gpuBytes":7}"#), no_room("no room"));
    }

    #[test]
    fn plain_text_and_the_report_of_a_newer_runtime_keep_their_message() {
        let failed =
            ExitReport { cause: ExitCause::Failed, message: "why".to_owned(), shortfall: None, node_rank: None };
        assert_eq!(ExitReport::read("why"), failed);
        assert_eq!(ExitReport::read(r#"{"cause":"new","message":"why","shortfall":{"cause":"new"},"rank":1}"#), failed);
    }

    #[test]
    fn a_long_report_stays_json_and_keeps_both_ends_and_the_shortfall() {
        for filler in ["a", "é", "\"", "\u{1}"] {
            for count in [700, 2040, 4096, 100_000] {
                let json = no_room(&format!("start{}end", filler.repeat(count))).to_json();
                let read: ExitReport = serde_json::from_str(&json).unwrap();
                assert!(json.len() <= MAX_BYTES, "{count} × {filler:?}");
                assert!(read.message.starts_with("start") && read.message.ends_with("end"), "{}", read.message);
                assert_eq!(read, no_room(&read.message));
            }
        }
    }
}
