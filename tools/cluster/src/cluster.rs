//! The cluster that all tests of a process share. It stops itself when the process ends.

use std::fs::{self, File};
use std::io::Write;
use std::os::fd::AsFd;
use std::path::{Path, PathBuf};
use std::process::{self, Command, Stdio};
use std::sync::{LazyLock, Once};
use std::thread;

use rustix::thread::{LinkNameSpaceType, move_into_link_name_space};
use serde_json::Value;
use shardwright_hub_standin::StandIn;

use crate::{built, eventually, repository};

pub const OPERATOR_NAMESPACE: &str = "shardwright";
const OPERATOR_IMAGE: &str = "localhost/shardwright-operator:test";
pub const RUNTIME_IMAGE: &str = "localhost/shardwright-runtime:test";
const HUB_ENDPOINT: &str = "http://10.200.0.1:8080";

pub const CHART: &str = "charts/shardwright";

pub struct Cluster {
    pub hub: StandIn,
}

impl Cluster {
    pub fn shared() -> &'static Self {
        static CLUSTER: LazyLock<Cluster> = LazyLock::new(|| Cluster::with_operator(&built("shardwright-operator")));
        &CLUSTER
    }

    /// For a benchmark: the chart, with both images made of the programs in `folder`.
    pub fn with_programs(folder: &Path) -> Self {
        let cluster = Self::with_operator(&folder.join("shardwright-operator"));
        cluster.pack(RUNTIME_IMAGE, &folder.join("shardwright"), &[]);
        cluster
    }

    fn with_operator(program: &Path) -> Self {
        let cluster = Self::start();
        cluster.pack(OPERATOR_IMAGE, program, &[]);
        cluster.create_restricted_namespace(OPERATOR_NAMESPACE);
        // An operator of another commit needs that commit's chart.
        cluster.install_chart(std::env::var("SHARDWRIGHT_CHART").as_deref().unwrap_or(CHART), "");
        cluster
    }

    /// With a hub, but no operator. It takes the place of any that this process started before.
    pub fn start() -> Self {
        script(&["up", &process::id().to_string()], "").unwrap_or_else(|error| panic!("{error}"));
        let address = HUB_ENDPOINT.trim_start_matches("http://").parse().unwrap();
        Self { hub: in_network(move || StandIn::listen(address).unwrap()) }
    }

    /// Installs or upgrades the chart with more `flags` for helm, and waits until the old operator pods are gone.
    pub fn install_chart(&self, chart: &str, flags: &str) {
        self.run(&format!(
            "helm upgrade --install shardwright {chart} --namespace {OPERATOR_NAMESPACE} --force-conflicts \
             --set operator.image={OPERATOR_IMAGE},runtime.image={RUNTIME_IMAGE},hub.endpoint={HUB_ENDPOINT} {flags}"
        ));
        let kubectl = |arguments: &str| self.run(&format!("kubectl -n {OPERATOR_NAMESPACE} {arguments}"));
        kubectl("rollout status deployment/shardwright-operator --timeout 3m");
        let leaving = || kubectl("get pods -o jsonpath={.items[*].metadata.deletionTimestamp}");
        eventually("the earlier operator is gone", || leaving().trim().is_empty().then_some(()));
    }

    /// Makes the image of the model pods, with the simulated driver in place of NVIDIA's.
    pub fn pack_runtime(&self) {
        static PACKED: Once = Once::new();
        PACKED.call_once(|| {
            let files = fs::read_dir(built("../gpusim")).unwrap().map(|entry| entry.unwrap().path());
            let libraries: Vec<PathBuf> = files.filter(|file| file.to_string_lossy().contains(".so")).collect();
            self.pack(RUNTIME_IMAGE, &built("shardwright"), &libraries);
        });
    }

    fn pack(&self, image: &str, program: &Path, libraries: &[PathBuf]) {
        let mut arguments = vec!["pack", image, program.to_str().unwrap()];
        arguments.extend(libraries.iter().map(|library| library.to_str().unwrap()));
        script(&arguments, "").unwrap();
    }

    pub fn create_restricted_namespace(&self, name: &str) {
        self.run(&format!("kubectl create namespace {name}"));
        self.run(&format!("kubectl label namespace {name} pod-security.kubernetes.io/enforce=restricted"));
        self.run(&format!("kubectl -n {name} wait serviceaccount/default --for create"));
    }

    /// `node-0` runs pods. Any other node is made here, and has no kubelet.
    pub fn advertise_gpus(&self, node: &str, count: u32, product: &str, mib: u32) {
        script(&["gpus", node, &count.to_string(), product, &mib.to_string()], "").unwrap();
    }

    /// Moves `main` of `repo` to a commit that holds only this config.json, and returns the commit.
    pub fn publish_config(&self, repo: &str, config: &str) -> String {
        let folder = self.scratch_folder();
        fs::write(folder.join("config.json"), config).unwrap();
        self.hub.publish(repo, folder).unwrap()
    }

    /// Publishes the config.json of a public model, such as `llama-2-70b`.
    pub fn publish_known_config(&self, repo: &str, name: &str) -> String {
        let config = repository().join(format!("planner/tests/configs/{name}.json"));
        self.publish_config(repo, &fs::read_to_string(config).unwrap())
    }

    /// Runs a command line, split at spaces, in the repository's folder and the cluster's network.
    #[track_caller]
    pub fn run(&self, command: &str) -> String {
        match self.try_run(command, "") {
            Ok(output) => output,
            Err(error) => panic!("`{command}` failed: {error}"),
        }
    }

    /// `kubectl get`, parsed.
    #[track_caller]
    pub(crate) fn get(&self, namespace: &str, what: &str) -> Value {
        serde_json::from_str(&self.run(&format!("kubectl -n {namespace} get {what} -o json"))).unwrap()
    }

    /// Like [`Self::run`], with standard input, and with standard error as the error.
    pub fn try_run(&self, command: &str, input: &str) -> Result<String, String> {
        script(&in_cluster(command), input)
    }

    /// Like [`Self::run`], but not yet started.
    pub fn command(&self, command: &str) -> Command {
        script_command(&in_cluster(command))
    }

    /// A GET, or with a body a POST. `arguments` is a URL, and any flags.
    pub fn curl(&self, arguments: &str, body: Option<&Value>) -> Result<String, String> {
        let post = if body.is_some() { "-H content-type:application/json --data-binary @-" } else { "" };
        let curl = format!("curl -sS --fail-with-body --max-time 170 {post} {arguments}");
        self.try_run(&curl, &body.map(Value::to_string).unwrap_or_default())
    }

    /// The operator's program outside any pod. Its process id is the child's.
    pub fn operator_command(&self, program: &Path, kubeconfig: &Path) -> Command {
        let mut command = script_command(&["run", "env", &format!("KUBECONFIG={}", kubeconfig.display())]);
        command.arg(program).env("HF_ENDPOINT", HUB_ENDPOINT);
        command
    }

    /// Writes a kubeconfig for a service account, whose requests are then in the audit log.
    pub fn kubeconfig_of(&self, namespace: &str, account: &str) -> PathBuf {
        let mut config: Value = serde_json::from_str(&self.run("kubectl config view --raw -o json")).unwrap();
        config["contexts"][0]["context"]["namespace"] = namespace.into();
        config["users"][0]["user"]["token"] =
            self.run(&format!("kubectl -n {namespace} create token {account}")).trim().into();
        let file = self.scratch_folder().join("kubeconfig");
        fs::write(&file, config.to_string()).unwrap();
        file
    }

    /// What a service account has asked of the API server: each namespace, and such as `get deployments/llama`.
    pub fn requests_by(&self, namespace: &str, account: &str) -> Vec<(String, String)> {
        let user = format!("system:serviceaccount:{namespace}:{account}");
        let log = fs::read_to_string(folder().join("log/audit")).unwrap();
        let entries = log.lines().filter(|line| line.contains(&user)).flat_map(serde_json::from_str::<Value>);
        let describe = |entry: Value| {
            let [namespace, resource, name] =
                ["namespace", "resource", "name"].map(|part| entry["objectRef"][part].as_str().unwrap_or_default());
            (namespace.to_owned(), format!("{} {resource}/{name}", entry["verb"].as_str().unwrap()))
        };
        entries.map(describe).collect()
    }

    /// What the operator has asked about one namespace.
    pub fn operator_requests(&self, namespace: &str) -> Vec<String> {
        let requests = self.requests_by(OPERATOR_NAMESPACE, "shardwright-operator").into_iter();
        requests.filter(|(about, _)| about == namespace).map(|(_, request)| request).collect()
    }

    /// Has the end of the log of any component that has stopped.
    pub fn boot_log(&self) -> String {
        fs::read_to_string(folder().join("log/boot")).unwrap_or_default()
    }

    /// A new folder, which is removed when the cluster stops.
    pub fn scratch_folder(&self) -> PathBuf {
        tempfile::tempdir_in(folder()).unwrap().keep()
    }
}

/// Not in the build folder, whose path may be too long for a socket.
fn folder() -> PathBuf {
    format!("/var/tmp/shardwright-e2e-{}", process::id()).into()
}

fn in_cluster(command: &str) -> Vec<&str> {
    ["run"].into_iter().chain(command.split_whitespace()).collect()
}

fn script_command(arguments: &[&str]) -> Command {
    let mut command = Command::new(repository().join("tools/cluster/cluster"));
    command.args(arguments).env("CLUSTER_DIR", folder()).current_dir(repository());
    command
}

fn script(arguments: &[&str], input: &str) -> Result<String, String> {
    let mut child =
        script_command(arguments).stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
    // A command that reads no input may have ended already. Its exit status tells how.
    _ = child.stdin.take().unwrap().write_all(input.as_bytes());
    let output = child.wait_with_output().unwrap();
    let [stdout, stderr] = [output.stdout, output.stderr].map(|bytes| String::from_utf8_lossy(&bytes).into_owned());
    if output.status.success() { Ok(stdout) } else { Err(stderr + &stdout) }
}

/// The cluster's network is closed, so sockets are opened by a thread that has entered it, or by one that it starts.
pub fn in_network<T: Send + 'static>(work: impl FnOnce() -> T + Send + 'static) -> T {
    let network = File::open(script(&["network"], "").unwrap().trim()).unwrap();
    let enter = move || {
        move_into_link_name_space(network.as_fd(), Some(LinkNameSpaceType::Network)).unwrap();
        work()
    };
    thread::spawn(enter).join().unwrap()
}
