//! Keeps the file that `GPUSIM_REPORT` names up to date.

use std::path::{self, PathBuf};
use std::sync::Once;
use std::time::Duration;
use std::{env, fs, io, process, thread};

use parking_lot::Mutex;
use serde_json::{Value, json};

use super::Gpu;
use super::counters::KernelCounters;
use crate::status::print_error;

const INTERVAL: Duration = Duration::from_millis(200);

static REPORT: Mutex<Option<Report>> = Mutex::new(None);

struct Report {
    path: PathBuf,
    gpus: &'static [Gpu],
    failed_before: bool,
}

pub fn start(gpus: &'static [Gpu]) {
    static STARTED: Once = Once::new();
    STARTED.call_once(|| {
        let Some(path) = env::var_os("GPUSIM_REPORT").and_then(|path| path::absolute(path).ok()) else { return };
        *REPORT.lock() = Some(Report { path, gpus, failed_before: false });
        refresh();
        // SAFETY: `finish` stays mapped, as the library is never unloaded.
        unsafe { libc::atexit(finish) };
        let writer = thread::Builder::new().name("gpusim-report".into()).spawn(|| {
            loop {
                thread::sleep(INTERVAL);
                refresh();
            }
        });
        if let Err(error) = writer {
            print_error(format_args!("GPUSIM_REPORT: cannot start its thread: {error}"));
        }
    });
}

fn refresh() {
    if let Some(report) = REPORT.lock().as_mut() {
        report.update();
    }
}

/// Takes the report away from the thread, which could otherwise die with a draft half written.
extern "C" fn finish() {
    if let Some(mut report) = REPORT.lock().take() {
        report.update();
    }
}

impl Report {
    fn update(&mut self) {
        if let Err(error) = self.write()
            && !std::mem::replace(&mut self.failed_before, true)
        {
            print_error(format_args!("GPUSIM_REPORT: cannot write {}: {error}", self.path.display()));
        }
    }

    fn write(&self) -> io::Result<()> {
        let entries: Value = self.gpus.iter().map(entry).collect();
        let draft = self.path.with_added_extension(format!("{}.tmp", process::id()));
        fs::write(&draft, format!("{entries}\n"))?;
        fs::rename(draft, &self.path)
    }
}

fn entry(gpu: &Gpu) -> Value {
    let (counters, usage) = (gpu.counters().clone(), gpu.usage());
    let kernels = counters.kernels.iter().map(|(name, counters)| (name.to_string(), kernel_entry(counters)));
    json!({
        "launches": counters.launches,
        "allocations": usage.allocations,
        "peakBytes": usage.peak_bytes,
        "graphLaunches": counters.graph_launches,
        "directLaunches": counters.direct_launches,
        "criticalPath": counters.kernels.values().map(|kernel| kernel.traffic.critical_path).sum::<u64>(),
        "streamDrains": counters.stream_drains,
        "sentBytes": counters.of("ncclSend").traffic.read_bytes,
        "receivedBytes": counters.of("ncclRecv").traffic.write_bytes,
        "kernels": Value::Object(kernels.collect()),
    })
}

fn kernel_entry(KernelCounters { launches, traffic }: &KernelCounters) -> Value {
    json!({
        "launches": launches,
        "globalReadBytes": traffic.read_bytes,
        "globalWriteBytes": traffic.write_bytes,
        "uncoalescedAccesses": traffic.uncoalesced_accesses,
        "bankConflicts": traffic.bank_conflicts,
        "mmaInstructions": traffic.mma_instructions,
        "criticalPath": traffic.critical_path,
    })
}
