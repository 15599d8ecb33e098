//! `status.adapters`, and the AdaptersReady condition.

use shardwright_crds::{AdapterState, AdapterStatus};
use shardwright_protocol::{self as protocol, AdapterReport, MAX_ADAPTER_MESSAGE_BYTES};

use super::reports::Answer;
use crate::reason::{Cause, Reason};

/// A pod's commit becomes part of a URL, and no source has a longer one.
const MAX_COMMIT_BYTES: usize = 128;

/// The worst of what the pods say. `stored` stands for a pod that has not answered yet, and for all while none runs.
pub fn assess(stored: AdapterStatus, problem: Option<&String>, answers: &[Answer]) -> AdapterStatus {
    let is_about_it = |report: &&AdapterReport| report.name == stored.name && report.id == stored.revision_digest;
    let reports = Vec::from_iter(answers.iter().flatten().map(|reports| reports.iter().find(is_about_it)));
    let findings = reports.iter().map(|report| match report.map(|report| (report.state, report.message.clone())) {
        Some((protocol::AdapterState::Ready, _)) => (AdapterState::Ready, None),
        Some((protocol::AdapterState::Unavailable, why)) => (AdapterState::Unavailable, why),
        Some((protocol::AdapterState::Refused, why)) => (AdapterState::Refused, why),
        Some((protocol::AdapterState::Loading, _)) | None => (AdapterState::Pending, None),
    });
    let is_unknown = answers.is_empty() || reports.len() < answers.len();
    let findings = findings.chain(is_unknown.then(|| (stored.state, stored.message.clone())));
    let worst = findings.max_by_key(|(state, _)| *state).unwrap_or((AdapterState::Pending, None));
    let (state, mut message) = problem.map_or(worst, |why| (AdapterState::Unavailable, Some(why.clone())));
    message.iter_mut().for_each(|text| text.truncate(text.floor_char_boundary(MAX_ADAPTER_MESSAGE_BYTES)));

    let ready = reports.iter().flatten().filter(|report| report.state == protocol::AdapterState::Ready);
    let loaded = ready.filter_map(|report| report.commit.clone()).find(|commit| commit.len() <= MAX_COMMIT_BYTES);
    AdapterStatus { state, message, commit: stored.commit.clone().or(loaded), ..stored.clone() }
}

/// `None` if there are no adapters.
pub fn condition(adapters: &[AdapterStatus]) -> Option<(bool, Cause)> {
    let worst = adapters.iter().map(|adapter| adapter.state).max()?;
    let reason = match worst {
        AdapterState::Ready => {
            return Some((true, Reason::AdaptersServed.because(format!("Adapters ready: {}.", adapters.len()))));
        }
        AdapterState::Refused => Reason::AdapterRefused,
        AdapterState::Unavailable => Reason::AdapterUnavailable,
        _ => Reason::AdapterPending,
    };
    let describe = |AdapterStatus { name, message, .. }: &AdapterStatus| {
        format!("{name}: {}.", message.as_deref().unwrap_or("not every pod has read it yet").trim_end_matches('.'))
    };
    let sentences = Vec::from_iter(adapters.iter().filter(|adapter| adapter.state == worst).map(describe));
    Some((false, reason.because(sentences.join(" "))))
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::AdapterState::{Pending, Ready, Refused, Unavailable};
    use super::*;

    fn stored(state: AdapterState) -> AdapterStatus {
        AdapterStatus { name: "sql".into(), state, message: None, commit: None, revision_digest: "new".into() }
    }

    fn pod(id: &str, state: &str) -> Answer {
        serde_json::from_value(json!([{"name": "sql", "id": id, "state": state, "commit": id, "message": "why"}]))
            .unwrap()
    }

    #[test]
    fn an_adapter_is_ready_once_every_pod_has_this_version_of_it() {
        let state = |before, answers: &[Answer]| assess(stored(before), None, answers).state;
        assert_eq!(state(Pending, &[pod("new", "Ready"), pod("new", "Ready")]), Ready);
        for other in [pod("old", "Ready"), pod("new", "Loading"), Some(Vec::new()), None] {
            assert_eq!(state(Pending, &[pod("new", "Ready"), other]), Pending);
        }
        assert_eq!(state(Ready, &[pod("new", "Unavailable"), pod("new", "Ready")]), Unavailable);
        assert_eq!([state(Ready, &[]), state(Ready, &[None]), state(Refused, &[])], [Ready, Ready, Refused]);
    }

    #[test]
    fn the_first_commit_that_serves_is_pinned() {
        let commit = |before, answers: &[Answer]| assess(before, None, answers).commit;
        assert_eq!(commit(stored(Pending), &[pod("old", "Ready"), pod("new", "Refused")]), None);
        assert_eq!(commit(stored(Pending), &[pod("new", "Ready")]).unwrap(), "new");
        let pinned = AdapterStatus { commit: Some("first".into()), ..stored(Ready) };
        assert_eq!(commit(pinned, &[pod("new", "Ready")]).unwrap(), "first");
    }

    #[test]
    fn the_condition_names_the_worst_adapters() {
        let refused = assess(stored(Pending), None, &[pod("new", "Refused")]);
        let (holds, cause) = condition(&[stored(Ready), stored(Pending), refused]).unwrap();
        assert_eq!((holds, cause.to_string().as_str()), (false, "AdapterRefused: sql: why."));
        assert_eq!((condition(&[stored(Ready)]).unwrap().0, condition(&[])), (true, None));
    }
}
