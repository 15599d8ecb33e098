//! Runs `shardwright serve`, and talks to it as a client would.

use std::ffi::OsStr;
use std::io::{BufRead, BufReader, Write};
use std::net::TcpStream;
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};

use serde_json::Value;
use tempfile::TempDir;
use ureq::http::Response;
use ureq::{Agent, Body};

use crate::{binary, gpusim};

/// Only a hang takes this long.
const TIMEOUT: Duration = Duration::from_secs(600);

/// The variables of vLLM, TGI and the hub that would change or stop a server.
const OTHER_SERVERS_VARIABLES: &str = "VLLM_API_KEY API_KEY HF_HUB_OFFLINE TRANSFORMERS_OFFLINE HUGGING_FACE_HUB_TOKEN \
    HUGGINGFACE_HUB_CACHE MODEL_ID NUM_SHARD SHARDED QUANTIZE SPECULATE KV_CACHE_DTYPE CUDA_GRAPHS \
    CUDA_MEMORY_FRACTION MAX_TOTAL_TOKENS MAX_BATCH_PREFILL_TOKENS WEIGHTS_CACHE_OVERRIDE ROPE_SCALING ROPE_FACTOR \
    WATERMARK_GAMMA WATERMARK_DELTA TOKENIZER_CONFIG_PATH DISABLE_GRAMMAR_SUPPORT LORA_ADAPTERS";

pub struct Launch {
    command: Command,
    scratch: TempDir,
}

pub struct Server {
    child: Child,
    scratch: TempDir,
    agent: Agent,
    /// Such as `http://127.0.0.1:8000`.
    pub address: String,
}

/// `flags` are split at spaces.
pub fn serve(model: impl AsRef<OsStr>, flags: &str) -> Launch {
    serve_by(binary("shardwright"), model, flags)
}

/// Like [`serve`], with another build of the program.
pub fn serve_by(program: impl AsRef<OsStr>, model: impl AsRef<OsStr>, flags: &str) -> Launch {
    let (mut command, scratch) = (Command::new(program), TempDir::new().unwrap());
    command.arg("serve").arg(model).args(["--port", "0"]).args(flags.split_whitespace());
    command.arg("--termination-log").arg(scratch.path().join("termination"));
    command.env("HF_HOME", scratch.path()).env("XDG_CACHE_HOME", binary("shardwright").with_file_name("../tmp"));
    for inherited in [
        "HF_TOKEN",
        "HF_HUB_CACHE",
        "RUST_LOG",
        "SHARDWRIGHT_API_KEY",
        "SHARDWRIGHT_LOG_FORMAT",
        "GPUSIM_DEVICES",
        "GPUSIM_FAULT",
        "NCCL_NVLS_ENABLE",
        "NCCL_P2P_DISABLE",
        "NCCL_P2P_LEVEL",
        "CUDA_MPS_PINNED_DEVICE_MEM_LIMIT",
    ] {
        command.env_remove(inherited);
    }
    for inherited in OTHER_SERVERS_VARIABLES.split(' ') {
        command.env_remove(inherited);
    }
    // A contributor's real GPU must not be picked by `--device auto`.
    command.env_remove("LD_LIBRARY_PATH").env("CUDA_VISIBLE_DEVICES", "");
    Launch { command, scratch }
}

impl Launch {
    pub fn env(mut self, name: &str, value: impl AsRef<OsStr>) -> Self {
        self.command.env(name, value);
        self
    }

    pub fn without(mut self, variable: &str) -> Self {
        self.command.env_remove(variable);
        self
    }

    /// With the simulated driver, which has no GPU until [`Self::on`] gives it some.
    pub fn with_driver(mut self) -> Self {
        self.command.env_remove("CUDA_VISIBLE_DEVICES");
        self.env("LD_LIBRARY_PATH", gpusim())
    }

    /// On simulated GPUs, such as `2xA10G`.
    pub fn on(self, gpus: &str) -> Self {
        let report = self.scratch.path().join("gpus.json");
        let xids = self.scratch.path().join("xids");
        self.with_driver().env("GPUSIM_DEVICES", gpus).env("GPUSIM_REPORT", report).env("GPUSIM_XIDS", xids)
    }

    pub fn with_key(self, key: &str) -> Self {
        self.env("SHARDWRIGHT_API_KEY", key)
    }

    /// Starts the server through a shell that first runs `setup`, such as a `ulimit`.
    pub fn after(mut self, setup: &str) -> Self {
        let mut shell = Command::new("sh");
        shell.args(["-c", &format!(r#"{setup} && exec "$0" "$@""#)]);
        shell.arg(self.command.get_program()).args(self.command.get_args());
        for (name, value) in self.command.get_envs() {
            match value {
                Some(value) => shell.env(name, value),
                None => shell.env_remove(name),
            };
        }
        self.command = shell;
        self
    }

    /// Returns as soon as the port is open.
    pub fn start(mut self) -> Server {
        let log = std::fs::File::create(self.scratch.path().join("log")).unwrap();
        let child = self.command.stdin(Stdio::null()).stderr(log).spawn().unwrap();
        let mut server = Server { child, scratch: self.scratch, agent: agent(), address: String::new() };
        server.address = eventually("an open port", || {
            let (exited, log) = (server.exit_code().is_some(), server.log());
            let address = log.split_once("listening on ").and_then(|(_, rest)| rest.split_once('"'));
            assert!(address.is_some() || !exited, "the server opened no port:\n{log}");
            Some(address?.0.to_owned())
        });
        server
    }

    pub fn ready(self) -> Server {
        let mut server = self.start();
        eventually("readiness", || {
            assert!(server.exit_code().is_none(), "the server exited:\n{}", server.log());
            server.is_ready().then_some(())
        });
        server
    }

    /// Expects an exit without ever being ready, and returns the termination message.
    pub fn refusal(self) -> String {
        let mut server = self.start();
        let code = eventually("an exit", || {
            assert!(!server.is_ready(), "the server became ready:\n{}", server.log());
            server.exit_code()
        });
        let (log, cause) = (server.log(), server.termination_message());
        let logged = log.contains(Value::from(cause.as_str()).to_string().trim_matches('"'));
        assert!(code > 0 && !log.contains("panicked") && logged, "exit code {code}:\n{log}");
        cause
    }
}

impl Server {
    pub fn is_ready(&self) -> bool {
        self.agent.get(format!("{}/readyz", self.address)).call().is_ok_and(|response| response.status() == 200)
    }

    pub fn get(&self, path: &str) -> (u16, Value) {
        parsed(self.agent.get(format!("{}{path}", self.address)).call().unwrap())
    }

    pub fn send(&self, path: &str, body: impl ToString) -> Response<Body> {
        self.send_with(&[], path, body)
    }

    pub fn send_with(&self, headers: &[(&str, &str)], path: &str, body: impl ToString) -> Response<Body> {
        let request = self.agent.post(format!("{}{path}", self.address)).content_type("application/json");
        headers
            .iter()
            .fold(request, |request, (name, value)| request.header(*name, *value))
            .send(body.to_string())
            .unwrap()
    }

    /// Posts over a raw socket, with `length` as the Content-Length, and reads nothing. Dropping the socket disconnects.
    pub fn open(&self, path: &str, length: Option<usize>, body: impl ToString) -> TcpStream {
        let body = body.to_string();
        let length = length.unwrap_or(body.len());
        self.connect(&format!("POST {path} HTTP/1.1\r\nhost: test\r\ncontent-length: {length}\r\n\r\n{body}"))
    }

    /// Sends `text` over a raw socket.
    pub fn connect(&self, text: &str) -> TcpStream {
        let mut socket = TcpStream::connect(self.address.trim_start_matches("http://")).unwrap();
        socket.set_read_timeout(Some(TIMEOUT)).unwrap();
        // The server may refuse it, and hang up, before it has all of it.
        let _ = socket.write_all(text.as_bytes());
        socket
    }

    /// The whole of a successful reply.
    pub fn reply(&self, path: &str, request: Value) -> Value {
        let (status, reply) = self.post(path, request);
        assert_eq!(status, 200, "{reply}");
        reply
    }

    pub fn post(&self, path: &str, body: impl ToString) -> (u16, Value) {
        parsed(self.send(path, body))
    }

    /// The one choice of a successful text completion.
    pub fn complete(&self, request: Value) -> Value {
        self.choice("/v1/completions", request)
    }

    pub fn chat(&self, request: Value) -> Value {
        self.choice("/v1/chat/completions", request)
    }

    /// The chunks of a streamed reply, which must end with `[DONE]`. Dropping them disconnects.
    pub fn stream(&self, path: &str, mut request: Value) -> impl Iterator<Item = Value> + use<> {
        request["stream"] = true.into();
        let response = self.send(path, request);
        assert_eq!(response.headers()["content-type"], "text/event-stream");
        let mut lines = BufReader::new(response.into_body().into_reader()).lines();
        std::iter::from_fn(move || {
            let data = lines.find_map(|line| line.unwrap().strip_prefix("data: ").map(str::to_owned));
            data.map(|data| (data != "[DONE]").then(|| serde_json::from_str(&data).unwrap()))
                .expect("the stream was cut")
        })
    }

    /// The text of each chunk of a streamed text completion.
    pub fn streamed_texts(&self, request: Value) -> Vec<String> {
        let chunks = self.stream("/v1/completions", request);
        chunks.map(|chunk| chunk["choices"][0]["text"].as_str().unwrap().to_owned()).collect()
    }

    pub fn metrics(&self) -> String {
        self.agent.get(format!("{}/metrics", self.address)).call().unwrap().body_mut().read_to_string().unwrap()
    }

    pub fn metric(&self, name: &str) -> f64 {
        let prefix = format!("shardwright_{name} ");
        self.metrics().lines().find_map(|line| line.strip_prefix(&prefix)).unwrap().parse().unwrap()
    }

    pub fn await_metric(&self, name: &str, value: f64) {
        eventually(name, || (self.metric(name) == value).then_some(()));
    }

    /// Waits until no request holds memory. This client's own connections hold a little.
    pub fn await_idle(&self) {
        eventually("all memory to be returned", || (self.metric("request_memory_reserved_bytes") < 5e5).then_some(()));
    }

    /// The largest RSS so far, in bytes.
    pub fn peak_memory(&self) -> usize {
        let status = std::fs::read_to_string(format!("/proc/{}/status", self.child.id())).unwrap();
        status.split_once("VmHWM:").unwrap().1.split_whitespace().next().unwrap().parse::<usize>().unwrap() << 10
    }

    #[track_caller]
    pub fn assert_within_plan(&self) {
        let (peak, planned) = (self.peak_memory(), self.get("/info").1["plan"]["hostMemoryBytes"].as_u64().unwrap());
        assert!(peak as u64 <= planned, "the RSS has been {peak} bytes, and the plan is {planned}");
    }

    /// The CPU time that it has used, and that its ended children have, in hundredths of a second.
    pub fn cpu_time(&self) -> [u64; 2] {
        let stat = std::fs::read_to_string(format!("/proc/{}/stat", self.child.id())).unwrap();
        let times = stat.rsplit_once(')').unwrap().1.split_whitespace().skip(11).take(4);
        let times = Vec::from_iter(times.map(|ticks| ticks.parse::<u64>().unwrap()));
        [times[0] + times[1], times[2] + times[3]]
    }

    /// The processes that it has started, and not yet waited for.
    pub fn children(&self) -> usize {
        let (all, parent) = (std::fs::read_dir("/proc").unwrap().flatten(), format!("\nPPid:\t{}\n", self.child.id()));
        all.filter(|entry| std::fs::read_to_string(entry.path().join("status")).is_ok_and(|own| own.contains(&parent)))
            .count()
    }

    /// Has the simulated NVML report an XID error.
    pub fn raise_xid(&self, gpu: usize, xid: u32) {
        self.add_xid_line(&format!("{gpu}:{xid}"));
    }

    /// Likewise, for one MIG instance of the GPU. The server's is number 1.
    pub fn raise_xid_in_instance(&self, gpu: usize, xid: u32, instance: u32) {
        self.add_xid_line(&format!("{gpu}:{xid}:{instance}"));
    }

    /// What the simulated driver has counted, for each GPU.
    pub fn gpu_report(&self) -> Vec<Value> {
        serde_json::from_str(&self.file("gpus.json")).unwrap()
    }

    /// The same, with all that has happened until now: the second report from now is sure to have been begun after now.
    pub fn fresh_gpu_report(&self) -> Vec<Value> {
        let written = || std::fs::metadata(self.scratch.path().join("gpus.json")).and_then(|file| file.modified()).ok();
        for _ in 0..2 {
            let last = written();
            eventually("a new report", || (written() != last).then_some(()));
        }
        self.gpu_report()
    }

    pub fn log(&self) -> String {
        self.file("log")
    }

    pub fn termination_message(&self) -> String {
        self.file("termination")
    }

    pub fn terminate(&self) {
        self.signal("TERM");
    }

    pub fn signal(&self, name: &str) {
        assert!(
            Command::new("sh").args(["-c", &format!("kill -{name} {}", self.child.id())]).status().unwrap().success()
        );
    }

    pub fn wait(&mut self) -> i32 {
        // A drain would wait for this client's idle connections.
        self.agent = agent();
        eventually("an exit", || self.exit_code())
    }

    fn add_xid_line(&self, line: &str) {
        let file = std::fs::File::options().create(true).append(true).open(self.scratch.path().join("xids"));
        writeln!(file.unwrap(), "{line}").unwrap();
    }

    pub(crate) fn exit_code(&mut self) -> Option<i32> {
        self.child.try_wait().unwrap().map(|status| status.code().unwrap_or(-1))
    }

    fn choice(&self, path: &str, request: Value) -> Value {
        self.reply(path, request)["choices"][0].take()
    }

    fn file(&self, name: &str) -> String {
        std::fs::read_to_string(self.scratch.path().join(name)).unwrap_or_else(|error| format!("no {name}: {error}"))
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}

fn agent() -> Agent {
    Agent::config_builder().http_status_as_error(false).proxy(None).timeout_global(Some(TIMEOUT)).build().into()
}

fn parsed(mut response: Response<Body>) -> (u16, Value) {
    (response.status().as_u16(), serde_json::from_str(&response.body_mut().read_to_string().unwrap()).unwrap())
}

/// Polls until `found` gives something.
pub fn eventually<T>(what: &str, mut found: impl FnMut() -> Option<T>) -> T {
    let start = Instant::now();
    loop {
        if let Some(value) = found() {
            return value;
        }
        assert!(start.elapsed() < TIMEOUT, "gave up waiting for {what}");
        std::thread::sleep(Duration::from_millis(20));
    }
}
