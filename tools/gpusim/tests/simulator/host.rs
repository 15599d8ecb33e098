//! The simulator reads its environment once, so each scenario runs in a process of its own.

use std::cell::Cell;
use std::ffi::{OsStr, OsString};
use std::path::{Path, PathBuf};
use std::process::{self, Command};
use std::sync::LazyLock;
use std::{env, fs, thread};

use serde_json::Value;

/// Tells a child which of its test's scenarios to run.
const SCENARIO: &str = "GPUSIM_TEST_SCENARIO";
const FINISHED: &str = "the scenario finished";

thread_local! {
    static SCENARIOS_SEEN: Cell<u32> = const { Cell::new(0) };
}

/// The library that was built with these tests, installed and then copied, as it is into an image.
static LIBRARIES: LazyLock<PathBuf> = LazyLock::new(|| {
    let scratch = Path::new(env!("CARGO_TARGET_TMPDIR"));
    let (installed, copied) = (scratch.join("gpusim-installed"), scratch.join("gpusim-copied"));
    let library = env::current_exe().unwrap().with_file_name("libshardwright_gpusim.so");
    let install = Path::new(env!("CARGO_MANIFEST_DIR")).join("install");
    assert!(Command::new(install).args([&installed, &library]).status().unwrap().success());
    assert!(
        Command::new("cp")
            .args(["-rLT", "--remove-destination"])
            .args([&installed, &copied])
            .status()
            .unwrap()
            .success()
    );
    copied
});

pub struct Host {
    variables: Vec<(&'static str, OsString)>,
    messages: Vec<String>,
}

pub fn host(devices: &str) -> Host {
    Host { variables: Vec::new(), messages: Vec::new() }.env("GPUSIM_DEVICES", devices)
}

impl Host {
    pub fn env(mut self, name: &'static str, value: impl AsRef<OsStr>) -> Self {
        self.variables.push((name, value.as_ref().into()));
        self
    }

    pub fn fault(self, fault: &str) -> Self {
        self.env("GPUSIM_FAULT", fault)
    }

    /// Expects this on stderr.
    pub fn prints(mut self, message: &str) -> Self {
        self.messages.push(message.into());
        self
    }

    /// Runs the current test again in a child, which skips to this scenario and exits after it.
    pub fn run(self, scenario: impl FnOnce()) {
        let number = SCENARIOS_SEEN.replace(SCENARIOS_SEEN.get() + 1).to_string();
        match env::var(SCENARIO) {
            Ok(wanted) if wanted == number => {
                scenario();
                eprintln!("{FINISHED}");
                process::exit(0);
            }
            Ok(_) => {}
            Err(_) => self.spawn(&number),
        }
    }

    /// Runs a scenario, and gives the report that it leaves. A child that skips the scenario gets none.
    pub fn report(self, scenario: impl FnOnce()) -> Option<Value> {
        if env::var_os(SCENARIO).is_some() {
            self.run(scenario);
            return None;
        }
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("report.json");
        self.env("GPUSIM_REPORT", &path).run(scenario);
        Some(serde_json::from_slice(&fs::read(path).unwrap()).unwrap())
    }

    fn spawn(self, number: &str) {
        let inherited = env::var_os("LD_LIBRARY_PATH").unwrap_or_default();
        let search_path = env::join_paths([LIBRARIES.clone()].into_iter().chain(env::split_paths(&inherited))).unwrap();
        let output = Command::new(env::current_exe().unwrap())
            .args([thread::current().name().unwrap(), "--exact", "--nocapture"])
            .env_clear()
            .envs([(SCENARIO, OsStr::new(number)), ("LD_LIBRARY_PATH", &search_path)])
            .envs(self.variables)
            .output()
            .unwrap();
        let stderr = String::from_utf8_lossy(&output.stderr);
        assert!(
            output.status.success() && stderr.contains(FINISHED),
            "scenario {number}, {}:\n{stderr}",
            output.status
        );
        for message in self.messages {
            assert!(stderr.contains(&message), "scenario {number} did not print `{message}`:\n{stderr}");
        }
    }
}
