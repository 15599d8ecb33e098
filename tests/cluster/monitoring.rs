//! The alert rules and the dashboard's queries, on a real Prometheus.

use std::fs;
use std::process::{Child, Command, Stdio};

use serde_json::{Value, json};
use shardwright_cluster::{Cluster, OPERATOR_NAMESPACE, TestEnv, eventually, repository};

use crate::{continuation, serving_scene, simulated, with};

const ALERTS: &str = "charts/shardwright/files/alerts.yaml";
const ADDRESS: &str = "127.0.0.1:9090";

fn program(name: &str) -> String {
    let tools = Command::new(repository().join("scripts/install-tools")).arg("path").output().unwrap().stdout;
    format!("{}/prometheus/usr/bin/{name}", String::from_utf8(tools).unwrap().trim())
}

fn read(path: &str) -> String {
    fs::read_to_string(repository().join(path)).unwrap()
}

/// With the labels that the chart's PodMonitors give. Debian's Prometheus is built without Kubernetes discovery.
fn target(pod: Value) -> Value {
    let (metadata, port) = (&pod["metadata"], &pod["spec"]["containers"][0]["ports"][0]["containerPort"]);
    let model = metadata["labels"]["shardwright.dev/model"].as_str().unwrap_or_default();
    json!({
        "targets": [format!("{}:{port}", pod["status"]["podIP"].as_str().unwrap())],
        "labels": {"namespace": metadata["namespace"], "pod": metadata["name"], "model": model},
    })
}

struct Prometheus<'a> {
    cluster: &'a Cluster,
    process: Child,
}

impl<'a> Prometheus<'a> {
    /// Scrapes the operator and the test's one pod. Each minute of a rule's `for` is a second.
    fn start(testenv: &'a TestEnv) -> Self {
        let (cluster, folder) = (testenv.cluster, testenv.cluster.scratch_folder());
        let hurried = |line: &str| if line.trim().starts_with("for: ") { line.replace('m', "s") } else { line.into() };
        fs::write(folder.join("alerts.yaml"), Vec::from_iter(read(ALERTS).lines().map(hurried)).join("\n")).unwrap();
        let pods = [testenv.namespace, OPERATOR_NAMESPACE]
            .map(|name| testenv.get(&format!("pods -n {name}"))["items"][0].take());
        let config = json!({
            "global": {"scrape_interval": "1s", "evaluation_interval": "1s"},
            "rule_files": ["alerts.yaml"],
            "scrape_configs": [{"job_name": "pods", "static_configs": pods.map(target)}],
        });
        fs::write(folder.join("config.yaml"), config.to_string()).unwrap();
        let (program, folder) = (program("prometheus"), folder.display());
        let mut command = cluster.command(&format!(
            "{program} --config.file={folder}/config.yaml --storage.tsdb.path={folder}/data \
             --web.listen-address={ADDRESS} --log.level=error"
        ));
        let prometheus = Self { cluster, process: command.stdin(Stdio::null()).spawn().unwrap() };
        eventually("Prometheus is ready", || cluster.curl(&format!("http://{ADDRESS}/-/ready"), None).ok());
        prometheus
    }

    fn api(&self, request: &str, input: &str) -> Value {
        let answer =
            self.cluster.try_run(&format!("curl -sS --fail-with-body http://{ADDRESS}/api/v1/{request}"), input);
        serde_json::from_str::<Value>(&answer.unwrap()).unwrap()["data"].take()
    }

    /// Whether the query gives a number.
    fn has_data(&self, query: &str) -> bool {
        let series = self.api("query --data-urlencode query@-", query)["result"].take();
        series.as_array().unwrap().iter().any(|each| each["value"][1] != "NaN")
    }

    fn rules(&self) -> Vec<Value> {
        let groups = self.api("rules", "")["groups"].take();
        groups.as_array().unwrap().iter().flat_map(|group| group["rules"].as_array().unwrap().clone()).collect()
    }

    #[track_caller]
    fn comes_to_fire(&self, expected: &[&str]) {
        eventually(&format!("only {expected:?} fire"), || {
            let firing = self.rules().into_iter().filter(|rule| rule["state"] == "firing");
            (Vec::from_iter(firing.map(|mut rule| rule["name"].take())) == expected).then_some(())
        });
    }
}

impl Drop for Prometheus<'_> {
    fn drop(&mut self) {
        let _ = self.process.kill();
        let _ = self.process.wait();
    }
}

/// The panels' queries and those of the variables, with the variables filled in as Grafana would.
fn dashboard_queries(namespace: &str, model: &str) -> Vec<String> {
    let text = read("examples/grafana-dashboard.json");
    let text = text.replace("$namespace", namespace).replace("$model", model).replace("$__rate_interval", "1m");
    let dashboard: Value = serde_json::from_str(&text).unwrap();
    let targets = dashboard["panels"].as_array().unwrap().iter().flat_map(|panel| panel["targets"].as_array().unwrap());
    let variables = dashboard["templating"]["list"].as_array().unwrap().iter().filter_map(|variable| {
        let arguments = variable["query"].as_str()?.strip_prefix("label_values(")?.strip_suffix(')')?;
        let (series, label) = arguments.rsplit_once(", ")?;
        // vector(1) matches the series that lack the label.
        Some(format!("{series} unless on ({label}) vector(1)"))
    });
    targets.map(|target| target["expr"].as_str().unwrap().to_owned()).chain(variables).collect()
}

#[test]
fn each_alert_fires_on_its_fault_and_not_before() {
    let mut promtool = Command::new(program("promtool"));
    let output =
        promtool.args(["test", "rules", "tests/cluster/alerts.yaml"]).current_dir(repository()).output().unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&[output.stdout, output.stderr].concat()));
    let cases = read("tests/cluster/alerts.yaml");
    for alert in read(ALERTS).lines().filter_map(|line| line.trim().strip_prefix("- alert: ")) {
        assert!(cases.contains(alert), "{alert} has no case");
    }
}

#[test]
fn every_query_finds_data_and_alerts_fire_and_resolve() {
    let (testenv, repo) = serving_scene("monitored", 2);
    let model = testenv.apply("tiny", &repo, with(simulated(""), json!({"shards": 2})));
    model.becomes("Ready=True", "Serving");
    let prometheus = Prometheus::start(&testenv);

    let rules = prometheus.rules();
    let words = rules.iter().flat_map(|rule| {
        rule["query"].as_str().unwrap().split(|letter: char| !letter.is_ascii_alphanumeric() && letter != '_')
    });
    let mut queries = dashboard_queries(testenv.namespace, "tiny");
    // No gateway runs here. Its own test looks for its metric.
    let metrics = words.filter(|word| word.starts_with("shardwright_") && !word.starts_with("shardwright_gateway_"));
    queries.extend(metrics.map(str::to_owned));
    for query in queries {
        // A rate needs a request between two scrapes.
        eventually(&format!("there is data for {query}"), || {
            prometheus.has_data(&query).then_some(()).or_else(|| {
                continuation(&model, "tiny");
                None
            })
        });
    }
    prometheus.comes_to_fire(&[]);

    testenv.apply("typo", "monitored/missing", json!({}));
    prometheus.comes_to_fire(&["ShardwrightModelFailing"]);
    assert!(prometheus.has_data(r#"ALERTS{reason="ModelNotFound"}"#));
    testenv.kubectl("delete imodel/typo");
    prometheus.comes_to_fire(&[]);
    assert!(prometheus.rules().iter().all(|rule| rule["health"] == "ok"));
}
