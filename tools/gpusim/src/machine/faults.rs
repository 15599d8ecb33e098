//! What `GPUSIM_FAULT` breaks.

use super::catalogue::Model;

const FORMS: &str = "wrong-result:G, wrong-gemm:G, wrong-collective:G, hang-collective:G, fail-collective:G:N, \
                     wrong-send:G, hang-send:G, hang-send:G:N, fail-send:G, fail-send:G:N, \
                     broken-nvls:G, broken-p2p:G, wrong-fp8:G, slow-fp8:G, \
                     hang:G, hang:G:N, occupied:G:MIB, smaller:G:MIB, overhead:G:MIB, leak:G:MIB, \
                     neighbour:G:BEFORE:AFTER, neighbour:G:BEFORE:AFTER:HELD, mps:G:MIB, \
                     host-pids:G, empty-process-list:G, no-process-list:G, no-nvml:G";

#[derive(Clone, Default)]
pub struct Faults {
    pub wrong_result: bool,
    pub wrong_gemm: bool,
    pub wrong_collective: bool,
    pub hang_collective: bool,
    pub wrong_send: bool,
    /// The first send that never finishes, counted from 1.
    pub hang_send_from: Option<u64>,
    /// The first send that fails, counted from 1.
    pub fail_send_from: Option<u64>,
    /// NCCL fails unless NVLS is turned off.
    pub broken_nvls: bool,
    /// NCCL hangs unless peer access is turned off.
    pub broken_p2p: bool,
    pub wrong_fp8: bool,
    pub slow_fp8: bool,
    /// Its all-reduces fail from this launch on.
    pub fail_collective_from: Option<u64>,
    /// The first launch that never finishes, counted from 1.
    pub hang_from: Option<u64>,
    pub occupied_mib: u64,
    pub smaller_mib: u64,
    pub overhead_mib: u64,
    /// What this process loses for good when it first launches a graph.
    pub leak_mib: u64,
    pub neighbour: Neighbour,
    /// The MPS daemon's limit on each client.
    pub mps_mib: Option<u64>,
    pub process_list: ProcessList,
    /// NVML does not know the GPU.
    pub no_nvml: bool,
}

/// Another process, whose memory changes once.
#[derive(Clone, Copy, Default)]
pub struct Neighbour {
    pub before_mib: u64,
    pub after_mib: u64,
    /// It changes when this process first asks to hold more than this.
    pub moves_above_mib: u64,
}

/// What NVML says of the processes on a GPU.
#[derive(Clone, Copy, Default, PartialEq)]
pub enum ProcessList {
    #[default]
    OwnPids,
    /// As a container sees it: the ids are of another namespace.
    HostPids,
    Empty,
    Refused,
}

/// Gives the faults of each GPU.
pub fn parse<'a>(items: impl Iterator<Item = &'a str>, gpus: &[&Model]) -> Result<Vec<Faults>, String> {
    let mut all = vec![Faults::default(); gpus.len()];
    for item in items {
        let malformed = || format!("`{item}` is none of {FORMS}");
        let (kind, numbers) = item.split_once(':').ok_or_else(malformed)?;
        let numbers: Result<Vec<u32>, _> = numbers.split(':').map(str::parse).collect();
        let numbers = numbers.map_err(|_| malformed())?;
        let (&gpu, amount) = numbers.split_first().ok_or_else(malformed)?;
        let faults = all.get_mut(gpu as usize).ok_or_else(|| format!("`{item}`: there is no GPU {gpu}"))?;
        match (kind, amount) {
            ("wrong-result", []) => faults.wrong_result = true,
            ("wrong-gemm", []) => faults.wrong_gemm = true,
            ("wrong-collective", []) => faults.wrong_collective = true,
            ("hang-collective", []) => faults.hang_collective = true,
            ("fail-collective", &[launch]) => faults.fail_collective_from = Some(launch.into()),
            ("wrong-send", []) => faults.wrong_send = true,
            ("hang-send", []) => faults.hang_send_from = Some(1),
            ("hang-send", &[send]) if send > 0 => faults.hang_send_from = Some(send.into()),
            ("fail-send", []) => faults.fail_send_from = Some(1),
            ("fail-send", &[send]) if send > 0 => faults.fail_send_from = Some(send.into()),
            ("broken-nvls", []) => faults.broken_nvls = true,
            ("broken-p2p", []) => faults.broken_p2p = true,
            ("wrong-fp8", []) => faults.wrong_fp8 = true,
            ("slow-fp8", []) => faults.slow_fp8 = true,
            ("hang", []) => faults.hang_from = Some(1),
            ("hang", &[launch]) if launch > 0 => faults.hang_from = Some(launch.into()),
            ("occupied", &[mib]) => faults.occupied_mib = mib.into(),
            ("smaller", &[mib]) => faults.smaller_mib = mib.into(),
            ("overhead", &[mib]) => faults.overhead_mib = mib.into(),
            ("leak", &[mib]) => faults.leak_mib = mib.into(),
            ("neighbour", &[before, after, ref held @ ..]) if held.len() <= 1 => {
                let moves_above_mib = held.first().map_or(0, |&mib| mib.into());
                faults.neighbour = Neighbour { before_mib: before.into(), after_mib: after.into(), moves_above_mib };
            }
            ("mps", &[mib]) => faults.mps_mib = Some(mib.into()),
            ("host-pids", []) => faults.process_list = ProcessList::HostPids,
            ("empty-process-list", []) => faults.process_list = ProcessList::Empty,
            ("no-process-list", []) => faults.process_list = ProcessList::Refused,
            ("no-nvml", []) => faults.no_nvml = true,
            _ => return Err(malformed()),
        }
        let total = gpus[gpu as usize].cuda_mib;
        let neighbour_mib = faults.neighbour.before_mib.max(faults.neighbour.after_mib);
        if faults.occupied_mib + neighbour_mib + faults.smaller_mib > total {
            return Err(format!("`{item}`: GPU {gpu} has only {total} MiB"));
        }
    }
    Ok(all)
}

/// A finite value far from the right one, so that only a comparison notices, and no tolerance hides it.
pub fn wrong_value(right: f32) -> f32 {
    right + 1.0 + right.abs() / 2.0
}
