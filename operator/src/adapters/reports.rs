//! Asks each serving pod how far it is with its adapters.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::net::SocketAddr;
use std::time::Duration;

use shardwright_protocol::{AdapterReport, AdapterState, MAX_ADAPTERS};
use tokio::sync::watch;

use crate::pods::ContainerRun;
use crate::readyz;

const FIRST_PAUSE: Duration = Duration::from_millis(250);
/// While a pod lacks an adapter that may yet come.
const LONGEST_PAUSE: Duration = Duration::from_secs(5);
const PAUSE_AT_REST: Duration = Duration::from_secs(60);
const MAX_BODY_BYTES: usize = MAX_ADAPTERS * 4096;

/// A pod's last answer, once it has given one.
pub type Answer = Option<Vec<AdapterReport>>;

/// Each pod is asked in a background task, so that none can hold up a reconcile.
#[derive(Default)]
pub struct Reports {
    /// The name and the id of each adapter that the pods should know.
    wanted: BTreeMap<String, String>,
    pods: HashMap<ContainerRun, watch::Receiver<Answer>>,
}

impl Reports {
    /// Starts asking each new member of `serving`, and drops those that have left it. `wake` is called on a new answer.
    pub fn track(
        &mut self,
        serving: HashSet<&ContainerRun>,
        wanted: &BTreeMap<String, String>,
        wake: impl Fn() + Clone + Send + 'static,
    ) {
        let is_same_list = std::mem::replace(&mut self.wanted, wanted.clone()) == *wanted;
        self.pods.retain(|process, _| is_same_list && serving.contains(process));
        for process in serving {
            self.pods.entry(process.clone()).or_insert_with(|| {
                let (sender, receiver) = watch::channel(None);
                tokio::spawn(follow(process.address, wanted.clone(), sender, wake.clone()));
                receiver
            });
        }
    }

    pub fn answers(&self) -> Vec<Answer> {
        let mut pods = Vec::from_iter(&self.pods);
        pods.sort_by_key(|(process, _)| &process.pod);
        pods.into_iter().map(|(_, answer)| answer.borrow().clone()).collect()
    }

    /// Whether a pod has yet to read the list.
    pub fn is_behind(&self) -> bool {
        self.pods.values().any(|answer| answer.borrow().as_ref().is_none_or(|reports| !knows(reports, &self.wanted)))
    }
}

fn knows(reports: &[AdapterReport], wanted: &BTreeMap<String, String>) -> bool {
    reports.len() == wanted.len() && reports.iter().all(|report| wanted.get(&report.name) == Some(&report.id))
}

async fn follow(address: SocketAddr, wanted: BTreeMap<String, String>, answer: watch::Sender<Answer>, wake: impl Fn()) {
    let mut pause = FIRST_PAUSE;
    loop {
        let reports = readyz::get_json::<Vec<AdapterReport>>(address, "/adapters", MAX_BODY_BYTES).await.ok();
        let is_settled = |report: &AdapterReport| matches!(report.state, AdapterState::Ready | AdapterState::Refused);
        let is_at_rest = reports.as_ref().is_some_and(|(_, all)| knows(all, &wanted) && all.iter().all(is_settled));
        if let Some((_, reports)) = reports
            && answer.send_replace(Some(reports.clone())) != Some(reports)
        {
            wake();
        }
        if tokio::time::timeout(if is_at_rest { PAUSE_AT_REST } else { pause }, answer.closed()).await.is_ok() {
            return;
        }
        pause = (pause + pause / 4).min(LONGEST_PAUSE);
    }
}
