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

use crate::{built, repository};

pub const OPERATOR_NAMESPACE: &str = "shardwright";
const OPERATOR_IMAGE: &str = "localhost/shardwright-operator:test";
const RUNTIME_IMAGE: &str = "localhost/shardwright-runtime:test";
const HUB_ADDRESS: &str = "10.200.0.1:8080";

pub struct Cluster {
    pub hub: StandIn,
}

impl Cluster {
    pub fn shared() -> &'static Self {
        static CLUSTER: LazyLock<Cluster> = LazyLock::new(Cluster::start);
        &CLUSTER
    }

    fn start() -> Self {
        script(&["up", &process::id().to_string()], "").unwrap_or_else(|error| panic!("{error}"));
        let cluster = Self { hub: start_hub() };
        cluster.pack(OPERATOR_IMAGE, &built("shardwright-operator"), &[]);
        cluster.create_restricted_namespace(OPERATOR_NAMESPACE);
        cluster.install_chart();
        cluster
    }

    pub fn install_chart(&self) {
        self.run(&format!(
            "helm upgrade --install shardwright charts/shardwright --namespace {OPERATOR_NAMESPACE} \
             --set operator.image={OPERATOR_IMAGE},runtime.image={RUNTIME_IMAGE},hub.endpoint=http://{HUB_ADDRESS}"
        ));
        self.run(&format!(
            "kubectl -n {OPERATOR_NAMESPACE} rollout status deployment/shardwright-operator --timeout 3m"
        ));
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
    pub fn give_gpus(&self, node: &str, count: u32, product: &str, mib: u32) {
        script(&["gpus", node, &count.to_string(), product, &mib.to_string()], "").unwrap();
    }

    /// Runs a command line, split at spaces, in the repository's folder and the cluster's network.
    #[track_caller]
    pub fn run(&self, command: &str) -> String {
        match self.attempt(command, "") {
            Ok(output) => output,
            Err(error) => panic!("`{command}` failed: {error}"),
        }
    }

    /// Like [`Self::run`], with standard input, and with standard error as the error.
    pub fn attempt(&self, command: &str, input: &str) -> Result<String, String> {
        script(&["run"].into_iter().chain(command.split_whitespace()).collect::<Vec<_>>(), input)
    }

    /// What the operator has asked of the API server about one namespace, as in `get deployments/llama`.
    pub fn operator_requests(&self, namespace: &str) -> Vec<String> {
        let user = format!("system:serviceaccount:{OPERATOR_NAMESPACE}:shardwright-operator");
        let log = fs::read_to_string(folder().join("log/audit")).unwrap();
        let entries = log.lines().filter(|line| line.contains(&user)).flat_map(serde_json::from_str::<Value>);
        let describe = |entry: Value| {
            let [verb, resource, name] = [&entry["verb"], &entry["objectRef"]["resource"], &entry["objectRef"]["name"]]
                .map(|part| part.as_str().unwrap_or_default());
            format!("{verb} {resource}/{name}")
        };
        entries.filter(|entry| entry["objectRef"]["namespace"] == namespace).map(describe).collect()
    }

    /// Holds the last words of any component that has stopped.
    pub fn boot_log(&self) -> String {
        fs::read_to_string(folder().join("log/boot")).unwrap_or_default()
    }

    /// A new folder, which goes with the cluster.
    pub fn scratch_folder(&self) -> PathBuf {
        tempfile::tempdir_in(folder()).unwrap().keep()
    }
}

/// Not in the build folder, whose path may be too long for a socket.
fn folder() -> PathBuf {
    format!("/var/tmp/shardwright-e2e-{}", process::id()).into()
}

fn script(arguments: &[&str], input: &str) -> Result<String, String> {
    let mut child = Command::new(repository().join("tests/cluster/cluster"))
        .args(arguments)
        .env("CLUSTER_DIR", folder())
        .current_dir(repository())
        .stdin(Stdio::piped())
        .stdout(Stdio::piped())
        .stderr(Stdio::piped())
        .spawn()
        .unwrap();
    child.stdin.take().unwrap().write_all(input.as_bytes()).unwrap();
    let output = child.wait_with_output().unwrap();
    let [stdout, stderr] = [output.stdout, output.stderr].map(|bytes| String::from_utf8_lossy(&bytes).into_owned());
    if output.status.success() { Ok(stdout) } else { Err(stderr + &stdout) }
}

/// The cluster's network is closed, so the hub's sockets are opened by a thread that has entered it.
fn start_hub() -> StandIn {
    let network = File::open(script(&["network"], "").unwrap().trim()).unwrap();
    let listen = move || {
        move_into_link_name_space(network.as_fd(), Some(LinkNameSpaceType::Network)).unwrap();
        StandIn::listen(HUB_ADDRESS.parse().unwrap()).unwrap()
    };
    thread::spawn(listen).join().unwrap()
}
