//! NVML. It sees every GPU, whatever `CUDA_VISIBLE_DEVICES` says, and needs no context.

use std::ffi::{c_char, c_uint};
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use super::{Out, boundary, put, text};
use crate::handles::{Handle, Table};
use crate::machine::{Gpu, Machine, ProcessList};
use crate::status::{Result, Status, require};

const MEMORY_V2: c_uint = size_of::<Memory>() as c_uint | 2 << 24;
const XID_EVENT: u64 = 8;
const NO_INSTANCE: c_uint = c_uint::MAX;
/// The ids that every simulated MIG instance has on its GPU.
const GPU_INSTANCE: c_uint = 1;
const COMPUTE_INSTANCE: c_uint = 0;
/// Above any id that Linux gives, so never this process's.
const FOREIGN_PID: c_uint = 1 << 23;
const POLL_INTERVAL: Duration = Duration::from_millis(20);

/// Calls of `nvmlInit`, minus calls of `nvmlShutdown`.
static USERS: AtomicUsize = AtomicUsize::new(0);
static EVENT_SETS: Table<Mutex<EventSet>> = Table::new("an event set");

#[derive(Default)]
struct EventSet {
    gpus: Vec<&'static Gpu>,
    /// Counts lines of the file `GPUSIM_XIDS`.
    lines_read: usize,
}

/// An `nvmlEventData_t`.
#[repr(C)]
struct Event {
    device: Handle,
    kind: u64,
    data: u64,
    instances: [c_uint; 2],
}

/// An `nvmlMemory_v2_t`.
#[repr(C)]
struct Memory {
    version: c_uint,
    total: u64,
    reserved: u64,
    free: u64,
    used: u64,
}

/// An `nvmlProcessInfo_t`.
#[repr(C)]
struct Process {
    pid: c_uint,
    used: u64,
    instances: [c_uint; 2],
}

/// An `nvmlReturn_t`.
#[repr(u32)]
enum NvmlStatus {
    Success = 0,
    Uninitialized = 1,
    InvalidArgument = 2,
    NotSupported = 3,
    NoPermission = 4,
    NotFound = 6,
    InsufficientSize = 7,
    DriverNotLoaded = 9,
    Timeout = 10,
    Unknown = 999,
}

fn nvml(function: &str, body: impl FnOnce() -> Result) -> NvmlStatus {
    match boundary(function, body) {
        Status::Success => NvmlStatus::Success,
        Status::NotInitialized => NvmlStatus::Uninitialized,
        Status::InvalidValue | Status::InvalidHandle => NvmlStatus::InvalidArgument,
        Status::NotSupported => NvmlStatus::NotSupported,
        Status::NotPermitted => NvmlStatus::NoPermission,
        Status::NotFound => NvmlStatus::NotFound,
        Status::NoDevice => NvmlStatus::DriverNotLoaded,
        _ => NvmlStatus::Unknown,
    }
}

fn gpus() -> Result<impl Iterator<Item = &'static Gpu>> {
    require!(USERS.load(SeqCst) > 0, NotInitialized, "nvmlInit has not succeeded");
    Ok(Machine::get()?.gpus.iter())
}

fn gpu(device: Handle) -> Result<&'static Gpu> {
    let is_parent = gpus()?.any(|gpu| gpu.parent == Some(device));
    require!(!is_parent, NotPermitted, "the holder of a MIG instance may not read the whole GPU");
    gpus()?.find(|gpu| gpu.handle == device).ok_or_else(|| Status::InvalidValue.because("the handle is not a device"))
}

fn parent_of(device: Handle) -> Result<Handle> {
    gpu(device)?.parent.ok_or_else(|| Status::NotSupported.because("the device is not a MIG instance"))
}

#[unsafe(no_mangle)]
extern "C" fn nvmlInit_v2() -> NvmlStatus {
    nvml("nvmlInit", || {
        if Machine::get()?.gpus.is_empty() {
            return Err(Status::NoDevice.quietly());
        }
        USERS.fetch_add(1, SeqCst);
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn nvmlShutdown() -> NvmlStatus {
    nvml("nvmlShutdown", || {
        let released = USERS.fetch_update(SeqCst, SeqCst, |users| users.checked_sub(1));
        released.map(drop).map_err(|_| Status::NotInitialized.because("nvmlInit has not succeeded"))
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn nvmlDeviceGetHandleByUUID(uuid: *const c_char, device: Out<Handle>) -> NvmlStatus {
    nvml("nvmlDeviceGetHandleByUUID", || {
        // SAFETY: the caller gives a C string.
        let uuid = unsafe { text(uuid) }?;
        let gpu = gpus()?.find(|gpu| gpu.uuid_text() == uuid && !gpu.faults.no_nvml);
        put(device, || gpu.map(|gpu| gpu.handle).ok_or_else(|| Status::NotFound.because(format!("no GPU is `{uuid}`"))))
    })
}

#[unsafe(no_mangle)]
extern "C" fn nvmlDeviceGetMemoryInfo_v2(device: Handle, memory: Option<&mut Memory>) -> NvmlStatus {
    nvml("nvmlDeviceGetMemoryInfo", || {
        let gpu = gpu(device)?;
        let memory = memory.filter(|memory| memory.version == MEMORY_V2);
        let memory = memory.ok_or_else(|| Status::InvalidValue.because("the result is not an nvmlMemory_v2_t"))?;
        let (total, usable, usage) = (gpu.label_bytes(), gpu.total_bytes(), gpu.usage());
        let used = usage.bytes + gpu.other_process_bytes(&usage);
        *memory = Memory { version: MEMORY_V2, total, reserved: total - usable, free: usable - used, used };
        Ok(())
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn nvmlDeviceGetComputeRunningProcesses_v3(
    device: Handle,
    count: Option<&mut c_uint>,
    list: *mut Process,
) -> NvmlStatus {
    let mut is_too_short = false;
    let status = nvml("nvmlDeviceGetComputeRunningProcesses", || {
        let count = count.ok_or_else(|| Status::InvalidValue.because("the count is null"))?;
        let processes = processes(gpu(device)?)?;
        is_too_short = processes.len() > *count as usize;
        *count = processes.len() as c_uint;
        if !is_too_short && !processes.is_empty() {
            require!(!list.is_null(), InvalidValue, "the list is null");
            // SAFETY: the caller gives room for as many entries as `count` said, which is enough.
            unsafe { list.copy_from_nonoverlapping(processes.as_ptr(), processes.len()) };
        }
        Ok(())
    });
    if is_too_short { NvmlStatus::InsufficientSize } else { status }
}

fn processes(gpu: &Gpu) -> Result<Vec<Process>> {
    let (usage, pid) = (gpu.usage(), std::process::id());
    let (ours, others) = (usage.bytes, gpu.other_process_bytes(&usage));
    let entries = match gpu.faults.process_list {
        ProcessList::Refused => return Err(Status::NotSupported.quietly()),
        ProcessList::Empty => Vec::new(),
        // The hardest case that NVIDIA documents: NVML lists the MPS server, and none of its clients.
        _ if gpu.faults.mps_mib.is_some() => vec![(FOREIGN_PID, ours + others)],
        ProcessList::OwnPids => vec![(FOREIGN_PID, others), (pid, ours)],
        // On the host, another process has the id that this one has in its container.
        ProcessList::HostPids => vec![(pid, others), (FOREIGN_PID, ours)],
    };
    let instances = if gpu.parent.is_some() { [GPU_INSTANCE, COMPUTE_INSTANCE] } else { [NO_INSTANCE; 2] };
    Ok(entries.into_iter().filter(|(_, used)| *used > 0).map(|(pid, used)| Process { pid, used, instances }).collect())
}

#[unsafe(no_mangle)]
extern "C" fn nvmlDeviceGetDeviceHandleFromMigDeviceHandle(device: Handle, parent: Out<Handle>) -> NvmlStatus {
    nvml("nvmlDeviceGetDeviceHandleFromMigDeviceHandle", || put(parent, || parent_of(device)))
}

#[unsafe(no_mangle)]
extern "C" fn nvmlDeviceGetGpuInstanceId(device: Handle, id: Out<c_uint>) -> NvmlStatus {
    nvml("nvmlDeviceGetGpuInstanceId", || put(id, || parent_of(device).map(|_| GPU_INSTANCE)))
}

#[unsafe(no_mangle)]
extern "C" fn nvmlDeviceGetComputeInstanceId(device: Handle, id: Out<c_uint>) -> NvmlStatus {
    nvml("nvmlDeviceGetComputeInstanceId", || put(id, || parent_of(device).map(|_| COMPUTE_INSTANCE)))
}

#[unsafe(no_mangle)]
extern "C" fn nvmlEventSetCreate(set: Out<Handle>) -> NvmlStatus {
    nvml("nvmlEventSetCreate", || put(set, || gpus().map(|_| EVENT_SETS.insert(Mutex::default()))))
}

#[unsafe(no_mangle)]
extern "C" fn nvmlEventSetFree(set: Handle) -> NvmlStatus {
    nvml("nvmlEventSetFree", || EVENT_SETS.remove(set).map(drop))
}

#[unsafe(no_mangle)]
extern "C" fn nvmlDeviceRegisterEvents(device: Handle, kinds: u64, set: Handle) -> NvmlStatus {
    nvml("nvmlDeviceRegisterEvents", || {
        require!(kinds == XID_EVENT, InvalidValue, "only XID errors are simulated");
        let gpu = gpus()?.find(|gpu| gpu.parent.unwrap_or(gpu.handle) == device);
        let gpu = gpu.ok_or_else(|| Status::NotSupported.because("only a whole GPU has events"))?;
        EVENT_SETS.get(set)?.lock().gpus.push(gpu);
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn nvmlEventSetWait_v2(set: Handle, event: Out<Event>, milliseconds: c_uint) -> NvmlStatus {
    let (deadline, mut timed_out) = (Instant::now() + Duration::from_millis(milliseconds.into()), false);
    let status = nvml("nvmlEventSetWait", || {
        let set = EVENT_SETS.get(set)?;
        while !timed_out {
            if let Some(next) = set.lock().next_event()? {
                return put(event, || Ok(next));
            }
            std::thread::sleep(POLL_INTERVAL);
            timed_out = Instant::now() >= deadline;
        }
        Ok(())
    });
    if timed_out { NvmlStatus::Timeout } else { status }
}

impl EventSet {
    fn next_event(&mut self) -> Result<Option<Event>> {
        let text = std::env::var_os("GPUSIM_XIDS").and_then(|path| std::fs::read_to_string(path).ok());
        let lines = text.iter().flat_map(|text| text.split_inclusive('\n').filter_map(|line| line.strip_suffix('\n')));
        for line in lines.skip(self.lines_read) {
            self.lines_read += 1;
            let numbers: Result<Vec<c_uint>, _> = line.split(':').map(str::parse).collect();
            let (index, xid, instances) = match numbers.as_deref() {
                Ok(&[index, xid]) => (index, xid, [NO_INSTANCE; 2]),
                Ok(&[index, xid, instance]) => (index, xid, [instance, COMPUTE_INSTANCE]),
                _ => return Err(Status::InvalidValue.because(format!("GPUSIM_XIDS: `{line}` is not G:XID[:INSTANCE]"))),
            };
            if let Some(gpu) = self.gpus.iter().find(|gpu| gpu.index == index as usize) {
                let device = gpu.parent.unwrap_or(gpu.handle);
                return Ok(Some(Event { device, kind: XID_EVENT, data: xid.into(), instances }));
            }
        }
        Ok(None)
    }
}
