//! An InferenceModel in the cluster, as its user sees it.

use serde_json::Value;

use crate::{Cluster, eventually};

pub struct Model<'a> {
    pub(crate) cluster: &'a Cluster,
    pub(crate) namespace: &'a str,
    pub(crate) name: String,
}

impl Model<'_> {
    pub fn status(&self) -> Value {
        self.get(&format!("imodel/{}", self.name))["status"].take()
    }

    pub fn plan(&self) -> Value {
        self.status()["plan"].take()
    }

    /// Waits for a condition such as `Planned=False` that has observed the latest generation, and returns its message.
    #[track_caller]
    pub fn becomes(&self, condition: &str, reason: &str) -> String {
        let (kind, status) = condition.split_once('=').unwrap();
        eventually(&format!("{} is {condition} for the reason {reason}", self.name), || {
            let model = self.get(&format!("imodel/{}", self.name));
            let found = model["status"]["conditions"].as_array()?.iter().find(|each| each["type"] == kind)?;
            let is_current = found["observedGeneration"] == model["metadata"]["generation"];
            (is_current && found["status"] == status && found["reason"] == reason).then(|| text(&found["message"]))
        })
    }

    /// Waits for an Event, and returns its message.
    #[track_caller]
    pub fn event(&self, reason: &str) -> String {
        let events = format!("events --field-selector involvedObject.name={},reason={reason}", self.name);
        eventually(&format!("there is an Event {reason}"), || self.get(&events)["items"][0].get("message").map(text))
    }

    /// Merges these fields into the spec.
    #[track_caller]
    pub fn edit(&self, fields: Value) {
        let patch =
            format!("kubectl -n {} patch imodel/{} --type merge --patch-file /dev/stdin", self.namespace, self.name);
        self.cluster.try_run(&patch, &serde_json::json!({"spec": fields}).to_string()).unwrap();
    }

    /// Those that are not being deleted.
    pub fn pods(&self) -> Vec<Value> {
        let pods = self.get(&format!("pods -l shardwright.dev/model={}", self.name));
        let pods = pods["items"].as_array().unwrap().iter();
        pods.filter(|pod| pod["metadata"]["deletionTimestamp"].is_null()).cloned().collect()
    }

    pub fn pod_names(&self) -> Vec<String> {
        self.pods().iter().map(|pod| text(&pod["metadata"]["name"])).collect()
    }

    /// Waits until the scheduler has put a pod on `node`, and returns that pod.
    #[track_caller]
    pub fn scheduled_on(&self, node: &str) -> Value {
        let on_node = || self.pods().into_iter().find(|pod| pod["spec"]["nodeName"] == node);
        eventually(&format!("a pod of {} is on {node}", self.name), on_node)
    }

    pub fn deployment(&self) -> Value {
        self.get(&format!("deployment/{}", self.name))
    }

    pub fn url(&self, path: &str) -> String {
        let address = text(&self.get(&format!("service/{}", self.name))["spec"]["clusterIP"]);
        format!("http://{address}:8000{path}")
    }

    /// A request through the Service: a GET, or with a body a POST. The error is curl's output.
    pub fn request(&self, path: &str, body: Option<&Value>) -> Result<String, String> {
        self.cluster.curl(&self.url(path), body)
    }

    /// Posts once the Service is reachable, which is a moment after the pod is ready.
    #[track_caller]
    pub fn post(&self, path: &str, body: Value) -> Value {
        eventually("the Service forwards", || self.request("/readyz", None).ok());
        serde_json::from_str(&self.request(path, Some(&body)).unwrap()).unwrap()
    }

    #[track_caller]
    fn get(&self, what: &str) -> Value {
        self.cluster.get(self.namespace, what)
    }
}

fn text(value: &Value) -> String {
    value.as_str().unwrap().to_owned()
}
