//! Builds the commands of the checks that use PyTorch. It ships its own CUDA libraries, so it does not get ours.

use std::path::Path;
use std::process::Command;

use anyhow::Result;
use serde_json::json;

use crate::arguments::bundled;
use crate::figures::Key;
use crate::host::Host;
use crate::model::Format;
use crate::step::Step;
use crate::workload::{ATTENTION, Comparison, Workload};

const SCRIPTS: [(&str, &str); 5] = [
    ("launch.py", include_str!("../python/launch.py")),
    ("figures.py", include_str!("../python/figures.py")),
    ("sdpa.py", include_str!("../python/sdpa.py")),
    ("against_transformers.py", include_str!("../python/against_transformers.py")),
    ("plain_pytorch.py", include_str!("../python/plain_pytorch.py")),
];

pub struct Python<'a> {
    pub program: &'a Path,
    pub host: &'a Host,
    pub scratch: &'a Path,
    pub workload: Workload,
}

impl Python<'_> {
    /// Times PyTorch's attention on every step for which we time our own.
    pub fn sdpa(&self) -> Result<Command> {
        let Workload { shape, steps, hard_loads, timed_layers, .. } = &self.workload;
        let cases = hard_loads
            .iter()
            .flat_map(|hard_load| [&hard_load.hard, &hard_load.easy])
            .filter(|case| case.op == ATTENTION);
        let mut timed = Vec::new();
        for step @ Step(groups) in steps.iter().chain(cases.map(|case| &case.step)) {
            let Key { model, step, op } = Key::new(shape.with_format(Format::Bf16), step, ATTENTION);
            let groups = Vec::from_iter(groups.iter().map(|group| [group.sequences, group.tokens, group.context]));
            let case = json!({"key": [model, step, op], "groups": groups});
            if !timed.contains(&case) {
                timed.push(case);
            }
        }
        let mut command = self.launch("torch", "sdpa.py")?;
        command.args([shape.config().to_string(), timed_layers.to_string(), json!(timed).to_string()]);
        Ok(command)
    }

    /// The script starts our server, so it is given the server's library path.
    pub fn transformers(&self) -> Result<Command> {
        let (Comparison { shape, sizing, longest_prompt }, folder) =
            (&self.workload.comparison, self.scratch.join("compared"));
        std::fs::create_dir(&folder)?;
        shape.write(&folder)?;
        let mut command = self.launch("torch,transformers", "against_transformers.py")?;
        command.args([bundled("shardwright")?, folder]).arg(longest_prompt.to_string()).args(sizing.split(' '));
        command.env("SERVER_LIBRARY_PATH", &self.host.library_path).env("HF_HUB_DISABLE_PROGRESS_BARS", "1");
        Ok(command)
    }

    pub fn plain_pytorch(&self) -> Result<Command> {
        let Workload { shape, decode, prefill, .. } = &self.workload;
        let lengths = [decode.prompt_tokens, decode.output_tokens, prefill.prompt_tokens];
        let mut command = self.launch("torch", "plain_pytorch.py")?;
        command.arg(shape.config().to_string()).args(lengths.map(|tokens| tokens.to_string()));
        Ok(command)
    }

    fn launch(&self, packages: &str, script: &str) -> Result<Command> {
        SCRIPTS.iter().try_for_each(|(name, text)| std::fs::write(self.scratch.join(name), text))?;
        // The simulator cannot run PyTorch's kernels.
        let device = if self.host.is_simulated { "cpu" } else { "cuda" };
        let mut command = Command::new(self.program);
        command.arg(self.scratch.join("launch.py")).arg(packages).arg(self.scratch.join(script)).arg(device);
        command.env("PYTHONUNBUFFERED", "1").env("PYTHONIOENCODING", "utf-8");
        Ok(command)
    }
}
