//! One run, on a cluster of its own.

use std::fs;
use std::path::Path;
use std::process::{Child, Stdio};
use std::thread::sleep;
use std::time::{Duration, Instant};

use serde_json::{Value, json};
use shardwright_cluster::nodes::{discovery_labels, gpu_node};
use shardwright_cluster::{CHART, Cluster, OPERATOR_NAMESPACE, Watch, is_write, manifest};

const NAMESPACE: &str = "bench";
const MODELS: &str = "/apis/shardwright.dev/v1alpha1/namespaces/bench/inferencemodels";
const SHAPES: [&str; 3] = ["llama-3.1-8b", "llama-2-13b", "llama-2-70b"];
/// The kinds of GPU, as product and MiB. Each node has eight of one kind.
const GPUS: [(&str, u32); 4] = [
    ("NVIDIA-H100-80GB-HBM3", 81559),
    ("NVIDIA-A10G", 23028),
    ("NVIDIA-L40S", 46068),
    ("NVIDIA-A100-SXM4-80GB", 81920),
];
const VERDICTS: usize = 20;
/// The operator is at rest when it has made no request for this long.
const QUIET: Duration = Duration::from_secs(5);

pub struct Figures {
    /// From the operator's start, with all models waiting.
    pub all_planned: Duration,
    pub cpu: Duration,
    pub requests: usize,
    pub peak_bytes: u64,
    /// The times to a verdict for further models, created one at a time. The fastest comes first.
    pub verdicts: Vec<Duration>,
    pub heartbeat_requests: usize,
    pub relabel_writes: usize,
}

pub fn measure(program: &Path, models: usize, nodes: usize) -> Figures {
    eprintln!("{models} models: filling a cluster");
    let cluster = Cluster::start();
    let fleet = fill(&cluster, models, nodes);
    let watch = Watch::start(&cluster, MODELS);
    watch.until(models, |_| true);

    let kubeconfig = cluster.kubeconfig_of(OPERATOR_NAMESPACE, "shardwright-operator");
    let started = Instant::now();
    let mut operator = cluster.operator_command(program, &kubeconfig).stdout(Stdio::null()).spawn().unwrap();
    let all_planned = watch.until(models, |model| verdict(model) == Some("Fits")) - started;

    eprintln!("{models} models: planned in {all_planned:.1?}; waiting for Kubernetes to place their pods");
    let pods = Watch::start(&cluster, &format!("/api/v1/namespaces/{NAMESPACE}/pods"));
    pods.until(models, |pod| pod["spec"]["nodeName"].is_string());
    let requests = requests_until_rest(&cluster).len();
    let cpu = cpu_time(&operator);

    beat(&cluster, fleet);
    let after_beat = requests_until_rest(&cluster).len();
    cluster.run("kubectl label node gpu-0 rack=7");
    let relabelled = requests_until_rest(&cluster).split_off(after_beat);
    assert!(relabelled.len() >= models, "a new label must have every model looked at");

    let mut verdicts: Vec<_> = (models..models + VERDICTS).map(|number| judge(&cluster, &watch, number)).collect();
    verdicts.sort();
    let peak_bytes = peak_bytes(&operator);
    operator.kill().unwrap();
    operator.wait().unwrap();
    Figures {
        all_planned,
        cpu,
        requests,
        peak_bytes,
        verdicts,
        heartbeat_requests: after_beat - requests,
        relabel_writes: relabelled.iter().filter(|request| is_write(request)).count(),
    }
}

/// Installs the chart without its pod, and returns the nodes.
fn fill(cluster: &Cluster, models: usize, nodes: usize) -> Vec<Value> {
    for namespace in [OPERATOR_NAMESPACE, NAMESPACE] {
        cluster.create_restricted_namespace(namespace);
    }
    cluster.install_chart(CHART, "--set operator.replicas=0");
    cluster.run("kubectl wait crd/inferencemodels.shardwright.dev --for condition=Established");
    for shape in SHAPES {
        cluster.publish_known_config(&format!("bench/{shape}"), shape);
    }
    let node = |(number, (product, mib))| gpu_node(&format!("gpu-{number}"), 8, discovery_labels(product, 8, mib));
    let fleet: Vec<Value> = (0..nodes).zip(GPUS.into_iter().cycle()).map(node).collect();
    send(cluster, "create", fleet.clone());
    cluster.run("kubectl taint nodes -l nvidia.com/gpu.product node.kubernetes.io/not-ready-");
    send(cluster, "create", (0..models).map(model).collect());
    fleet
}

fn model(number: usize) -> Value {
    let repo = format!("bench/{}", SHAPES[number % SHAPES.len()]);
    manifest(&format!("model-{number}"), json!({"model": {"huggingFace": {"repo": repo}}}))
}

fn send(cluster: &Cluster, verb: &str, items: Vec<Value>) {
    let list = json!({"apiVersion": "v1", "kind": "List", "items": items});
    cluster.try_run(&format!("kubectl -n {NAMESPACE} {verb} --validate=false -f -"), &list.to_string()).unwrap();
}

fn beat(cluster: &Cluster, mut fleet: Vec<Value>) {
    for node in &mut fleet {
        node["status"]["conditions"][0]["lastHeartbeatTime"] = "2030-01-01T00:00:00Z".into();
    }
    send(cluster, "replace --subresource status", fleet);
}

/// The time from creating a model until its status has the verdict.
fn judge(cluster: &Cluster, watch: &Watch, number: usize) -> Duration {
    let model = model(number);
    let is_it = |seen: &Value| seen["metadata"]["name"] == model["metadata"]["name"];
    send(cluster, "create", vec![model.clone()]);
    let applied = watch.until(1, is_it);
    watch.until(1, |seen| is_it(seen) && verdict(seen) == Some("Fits")) - applied
}

fn verdict(model: &Value) -> Option<&str> {
    let conditions = model["status"]["conditions"].as_array()?;
    conditions.iter().find(|condition| condition["type"] == "Planned")?["reason"].as_str()
}

/// The operator's requests since it started, except those that renew its Lease or a watch.
fn requests_until_rest(cluster: &Cluster) -> Vec<String> {
    let mut earlier = None;
    loop {
        let all = cluster.requests_by(OPERATOR_NAMESPACE, "shardwright-operator").into_iter();
        let is_upkeep = |request: &String| request.contains(" leases/") || request.starts_with("watch ");
        let requests: Vec<String> = all.map(|(_, request)| request).filter(|request| !is_upkeep(request)).collect();
        if earlier.replace(requests.len()) == Some(requests.len()) {
            return requests;
        }
        sleep(QUIET);
    }
}

fn cpu_time(process: &Child) -> Duration {
    let stat = fs::read_to_string(format!("/proc/{}/stat", process.id())).unwrap();
    // utime and stime, in hundredths of a second.
    let ticks = stat.rsplit_once(')').unwrap().1.split_whitespace().skip(11).take(2);
    Duration::from_millis(10 * ticks.map(|ticks| ticks.parse::<u64>().unwrap()).sum::<u64>())
}

fn peak_bytes(process: &Child) -> u64 {
    let status = fs::read_to_string(format!("/proc/{}/status", process.id())).unwrap();
    let kib = status.split_once("VmHWM:").unwrap().1.split_whitespace().next().unwrap();
    kib.parse::<u64>().unwrap() << 10
}
