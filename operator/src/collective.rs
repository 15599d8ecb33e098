//! Asks each tensor-parallel pod, once, which collective it uses, for `status.collectiveMode`.

use std::collections::{HashMap, HashSet};
use std::net::SocketAddr;

use anyhow::{Result, ensure};
use tokio::sync::watch;

use crate::backoff::Backoff;
use crate::pods::ContainerRun;
use crate::readyz;

/// From the fastest to the slowest.
const MODES: [&str; 4] = ["nccl", "nccl-no-nvls", "nccl-no-p2p", "copy"];
/// After this many failures the status stops waiting for a pod. The pod is still asked, with backoff.
const AWAITED_ATTEMPTS: u32 = 3;

#[derive(Clone, Copy, Debug, PartialEq)]
enum Answer {
    Awaited,
    /// From an older runtime, or a pod that cannot be reached.
    Nothing,
    /// An index into [`MODES`].
    Mode(usize),
}

/// The modes of one model's pods. Each pod is asked in a background task, so that none can hold up a reconcile.
#[derive(Default)]
pub struct CollectiveModes(HashMap<ContainerRun, watch::Receiver<Answer>>);

impl CollectiveModes {
    /// Starts asking each new member of `serving`, and drops pods that have left it. `wake` is called on each answer.
    pub fn track(&mut self, serving: HashSet<&ContainerRun>, model: &str, wake: impl Fn() + Clone + Send + 'static) {
        self.0.retain(|process, _| serving.contains(process));
        for process in serving {
            self.0.entry(process.clone()).or_insert_with(|| {
                let (sender, receiver) = watch::channel(Answer::Awaited);
                let (name, wake) = (format!("{model}: pod {}", process.pod), wake.clone());
                let address = process.address;
                tokio::spawn(async move {
                    tokio::select! {
                        () = sender.closed() => {}
                        () = probe_until_answered(address, &name, &sender, wake) => {}
                    }
                });
                receiver
            });
        }
    }

    pub fn slowest(&self, stored: Option<&str>) -> Option<String> {
        slowest(self.0.values().map(|answer| *answer.borrow()), stored).map(str::to_owned)
    }
}

/// Until a pod answers, the mode `stored` in the status counts for it, so that a restart of the operator writes
/// nothing.
fn slowest(answers: impl Iterator<Item = Answer>, stored: Option<&str>) -> Option<&'static str> {
    let places = answers.filter_map(|answer| match answer {
        Answer::Awaited => place(stored),
        Answer::Nothing => None,
        Answer::Mode(place) => Some(place),
    });
    places.max().map(|place| MODES[place])
}

fn place(mode: Option<&str>) -> Option<usize> {
    MODES.iter().position(|known| Some(*known) == mode)
}

async fn probe_until_answered(address: SocketAddr, name: &str, answer: &watch::Sender<Answer>, wake: impl Fn()) {
    let mut backoff = Backoff::default();
    for attempt in 1..u32::MAX {
        match ask(address).await {
            Ok(said) => {
                answer.send_replace(said);
                return wake();
            }
            Err(error) if attempt == AWAITED_ATTEMPTS => {
                tracing::warn!("{name} does not say which collective it uses; is {address} closed to us? {error:#}");
                answer.send_replace(Answer::Nothing);
                wake();
            }
            Err(_) => {}
        }
        tokio::time::sleep(backoff.next_pause()).await;
    }
}

async fn ask(address: SocketAddr) -> Result<Answer> {
    let (is_ready, body) = readyz::get(address).await?;
    ensure!(is_ready, "it is not ready");
    Ok(place(body["collectiveMode"].as_str()).map_or(Answer::Nothing, Answer::Mode))
}

#[cfg(test)]
mod tests {
    use axum::Router;
    use axum::routing::get;
    use tokio::net::TcpListener;

    use super::Answer::{Awaited, Mode, Nothing};
    use super::*;

    #[test]
    fn the_slowest_pod_counts_and_the_status_stands_until_all_have_answered() {
        let of = |answers: &[Answer], stored| slowest(answers.iter().copied(), stored);
        assert_eq!(of(&[Mode(0), Mode(2), Nothing], Some("copy")), Some("nccl-no-p2p"));
        assert_eq!(of(&[Mode(0), Awaited], Some("copy")), Some("copy"));
        assert_eq!(of(&[Mode(3), Awaited], Some("nccl")), Some("copy"));
        assert_eq!([of(&[Nothing], Some("copy")), of(&[], Some("copy")), of(&[Awaited], None)], [None; 3]);
    }

    async fn answer_to(body: String) -> Option<Answer> {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let address = listener.local_addr().unwrap();
        tokio::spawn(axum::serve(listener, Router::new().route("/readyz", get(async || body))).into_future());
        ask(address).await.ok()
    }

    #[tokio::test]
    async fn an_older_runtime_says_nothing_and_only_known_words_are_taken() {
        let ready = |more: &str| answer_to(format!(r#"{{"phase":"ready"{more}}}"#));
        assert_eq!(ready(r#","collectiveMode":"nccl-no-nvls""#).await, Some(Mode(1)));
        assert_eq!(ready("").await, Some(Nothing));
        assert_eq!(ready(r#","collectiveMode":"pigeons""#).await, Some(Nothing));
        assert_eq!(ready(&" ".repeat(readyz::MAX_BODY_BYTES)).await, None);
    }
}
