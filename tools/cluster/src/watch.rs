//! A watch on one kind of object, with the time at which each event arrived.

use std::collections::HashSet;
use std::io::{BufRead, BufReader};
use std::process::{Child, Stdio};
use std::sync::mpsc::{self, Receiver};
use std::thread;
use std::time::{Duration, Instant};

use serde_json::Value;

use crate::Cluster;

const LONGEST_SILENCE: Duration = Duration::from_secs(300);

pub struct Watch {
    kubectl: Child,
    events: Receiver<(Instant, Value)>,
}

impl Watch {
    /// Begins with the objects that exist.
    pub fn start(cluster: &Cluster, path: &str) -> Self {
        let query = "watch=true&resourceVersion=0&timeoutSeconds=3600";
        let mut command = cluster.command(&format!("kubectl get --raw {path}?{query}"));
        let mut kubectl = command.stdout(Stdio::piped()).spawn().unwrap();
        let (lines, (sender, events)) = (BufReader::new(kubectl.stdout.take().unwrap()).lines(), mpsc::channel());
        thread::spawn(move || {
            let mut events = lines.map_while(|line| serde_json::from_str::<Value>(&line.ok()?).ok());
            events.try_for_each(|mut event| sender.send((Instant::now(), event["object"].take())))
        });
        Self { kubectl, events }
    }

    /// When the last of `count` different objects passed `test`.
    pub fn until(&self, count: usize, test: impl Fn(&Value) -> bool) -> Instant {
        let mut passed = HashSet::new();
        loop {
            let (time, object) = self.events.recv_timeout(LONGEST_SILENCE).expect("the watch has no more events");
            assert_ne!(object["kind"], "Status", "the watch failed: {object}");
            if test(&object) && passed.insert(object["metadata"]["name"].to_string()) && passed.len() == count {
                return time;
            }
        }
    }
}

impl Drop for Watch {
    fn drop(&mut self) {
        _ = self.kubectl.kill();
        _ = self.kubectl.wait();
    }
}
