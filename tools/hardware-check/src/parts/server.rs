//! Starts `shardwright serve`, and sends it requests.

use std::path::Path;
use std::process::{Child, Command};
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use serde_json::Value;
use ureq::Agent;

use crate::arguments::bundled;
use crate::workload::Load;

pub const RANDOM: &str = "--random-weights";

pub struct Server {
    process: Child,
    agent: Agent,
    url: String,
}

impl Server {
    /// Returns once the server is ready. It inherits the overrides, and our stderr, so its log is in the report.
    pub fn start(folder: &Path, draft_model: Option<&Path>, flags: &str) -> Result<Self> {
        let port = std::net::TcpListener::bind("127.0.0.1:0")?.local_addr()?.port();
        let termination_log = folder.join("termination.log");
        let process = Command::new(bundled("shardwright")?)
            .arg("serve")
            .arg(folder)
            .arg("--termination-log")
            .arg(&termination_log)
            .args(draft_model.into_iter().flat_map(|folder| ["--draft-model".as_ref(), folder]))
            .args(format!("--device cuda --port {port} {flags}").split(' '))
            .spawn()
            .context("cannot start `shardwright`, which should lie beside this program")?;
        let agent = Agent::config_builder().proxy(None).build().into();
        let mut server = Self { process, agent, url: format!("http://127.0.0.1:{port}") };
        while server.get("/readyz").is_err() {
            if let Some(status) = server.process.try_wait()? {
                let cause = std::fs::read_to_string(termination_log).unwrap_or_else(|_| status.to_string());
                bail!("the server ended before it was ready: {cause}");
            }
            std::thread::sleep(Duration::from_millis(100));
        }
        Ok(server)
    }

    pub fn get(&self, path: &str) -> Result<Value> {
        Ok(serde_json::from_str(&self.text(path)?)?)
    }

    pub fn text(&self, path: &str) -> Result<String> {
        Ok(self.agent.get(format!("{}{path}", self.url)).call()?.into_body().read_to_string()?)
    }

    pub fn complete(&self, body: &Value) -> Result<Value> {
        let request = self.agent.post(format!("{}/v1/completions", self.url)).content_type("application/json");
        Ok(serde_json::from_reader(request.send(body.to_string())?.into_body().into_reader())?)
    }

    pub fn bench(&self, Load { concurrency, requests, prompt_tokens, output_tokens }: Load) -> Result<Value> {
        let output = Command::new(bundled("shardwright")?)
            .args(["bench", &self.url, "--output", "json"])
            .args([format!("--concurrency={concurrency}"), format!("--requests={requests}")])
            .args([format!("--prompt-tokens={prompt_tokens}"), format!("--output-tokens={output_tokens}")])
            .env("NO_PROXY", "*")
            .output()?;
        ensure!(output.status.success(), "the benchmark failed: {}", String::from_utf8_lossy(&output.stderr).trim());
        Ok(serde_json::from_slice(&output.stdout)?)
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        let _ = self.process.kill();
        let _ = self.process.wait();
    }
}
