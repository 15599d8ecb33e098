//! The chart's gateway, as its clients see it.

use std::thread;
use std::time::Duration;

use serde_json::Value;
use ureq::Agent;

use crate::{Cluster, OPERATOR_NAMESPACE, eventually, in_network};

const SELECTOR: &str = "-l app.kubernetes.io/component=gateway";

/// A base URL in the cluster's network. No request is retried, and no connection is kept.
#[derive(Clone)]
pub struct Client {
    pub url: String,
    key: Option<String>,
}

#[derive(Debug)]
pub struct Answer {
    pub status: u16,
    pub retry_after: Option<String>,
    pub text: String,
}

impl Cluster {
    /// The gateway's Service, once it forwards.
    pub fn gateway(&self) -> Client {
        let service = self.get(OPERATOR_NAMESPACE, &format!("services {SELECTOR}"))["items"][0].take();
        let client = Client::new(&service["spec"]["clusterIP"]);
        eventually("the gateway's Service forwards", || self.curl(&format!("{}/health", client.url), None).ok());
        client
    }

    pub fn gateway_pods(&self) -> Vec<Value> {
        self.get(OPERATOR_NAMESPACE, &format!("pods {SELECTOR}"))["items"].as_array().unwrap().clone()
    }
}

/// For a thread that is in the cluster's network already.
pub fn agent() -> Agent {
    let config = Agent::config_builder().proxy(None).http_status_as_error(false);
    config.timeout_global(Some(Duration::from_secs(170))).build().into()
}

impl Client {
    /// For port 8000 of a pod or a Service.
    pub fn new(address: &Value) -> Self {
        Self { url: format!("http://{}:8000", address.as_str().unwrap()), key: None }
    }

    pub fn with_key(&self, key: &str) -> Self {
        Self { key: Some(key.to_owned()), ..self.clone() }
    }

    pub fn post(&self, path: &str, body: &Value) -> Answer {
        let (url, key, body) = (format!("{}{path}", self.url), self.key.clone(), body.to_string());
        in_network(move || {
            let request = agent().post(url).content_type("application/json");
            let request =
                key.into_iter().fold(request, |request, key| request.header("authorization", format!("Bearer {key}")));
            let mut response = request.send(body).unwrap();
            let retry_after = response.headers().get("retry-after").map(|value| value.to_str().unwrap().to_owned());
            Answer {
                status: response.status().as_u16(),
                retry_after,
                text: response.body_mut().read_to_string().unwrap(),
            }
        })
    }

    /// So many of one request, at the same time.
    pub fn post_many(&self, count: usize, path: &str, body: &Value) -> Vec<Answer> {
        thread::scope(|scope| {
            let requests = Vec::from_iter((0..count).map(|_| scope.spawn(|| self.post(path, body))));
            requests.into_iter().map(|request| request.join().unwrap()).collect()
        })
    }

    /// The entries of `/v1/models`.
    pub fn models(&self) -> Vec<Value> {
        let url = format!("{}/v1/models", self.url);
        let text = in_network(move || agent().get(url).call().unwrap().body_mut().read_to_string().unwrap());
        serde_json::from_str::<Value>(&text).unwrap()["data"].as_array().unwrap().clone()
    }

    /// Waits until exactly these are listed.
    #[track_caller]
    pub fn comes_to_offer(&self, names: &[&str]) {
        let listed = || Vec::from_iter(self.models().into_iter().map(|mut model| model["id"].take()));
        eventually(&format!("the gateway offers {names:?}"), || (listed() == names).then_some(()));
    }
}

impl Answer {
    #[track_caller]
    pub fn json(&self) -> Value {
        self.assert(200, "");
        serde_json::from_str(&self.text).unwrap()
    }

    #[track_caller]
    pub fn assert(&self, status: u16, words: &str) {
        assert!(self.status == status && self.text.contains(words), "expected {status} and {words:?}: {self:?}");
    }
}
