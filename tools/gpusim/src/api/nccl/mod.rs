//! NCCL: communicators, and collectives among the threads of one process.

mod point_to_point;

use std::cell::RefCell;
use std::env;
use std::ffi::{CString, c_char, c_int, c_uint};
use std::sync::{Arc, LazyLock};

use parking_lot::Mutex;

use super::{Out, boundary, initialised, put};
use crate::MIB;
use crate::collective::{Collective, Datatype, Kind, Member, UniqueId};
use crate::context::Context;
use crate::device::Device;
use crate::handles::{Handle, Table};
use crate::machine::{Charge, Gpu, Traffic};
use crate::queue::{Stream, Work, forbid_during_capture};
use crate::status::{Error, Result, Status, require};

const VERSION: c_int = 22705;
const COMMUNICATOR_BYTES: u64 = 400 * MIB;
const CHANNEL_BYTES: u64 = 200 * MIB;

const SUM: c_uint = 0;

/// Not kept in a context, because any thread may abort a communicator.
static COMMUNICATORS: Table<Communicator> = Table::new("a communicator");
/// As in NCCL, one for the process: not for each thread or communicator.
static LAST_ERROR: Mutex<String> = Mutex::new(String::new());
/// NCCL reads its environment once, at the first communicator. A later change takes a new process.
static TRANSPORTS: LazyLock<Transports> = LazyLock::new(|| {
    let is = |name, value| env::var_os(name).is_some_and(|found| found == value);
    Transports { nvls: !is("NCCL_NVLS_ENABLE", "0"), p2p: !is("NCCL_P2P_DISABLE", "1") }
});

#[derive(Clone, Copy)]
struct Transports {
    nvls: bool,
    p2p: bool,
}

struct Communicator {
    member: Member,
    gpu: &'static Gpu,
    channels: Mutex<Option<Charge>>,
    _charge: Charge,
}

/// An `ncclResult_t`.
#[repr(u32)]
enum NcclStatus {
    Success = 0,
    UnhandledCudaError = 1,
    SystemError = 2,
    InvalidArgument = 4,
    InvalidUsage = 5,
}

impl From<Status> for NcclStatus {
    fn from(status: Status) -> Self {
        match status {
            Status::Success => Self::Success,
            Status::InvalidValue | Status::InvalidHandle | Status::NotSupported => Self::InvalidArgument,
            Status::OperatingSystem => Self::SystemError,
            Status::NotPermitted => Self::InvalidUsage,
            _ => Self::UnhandledCudaError,
        }
    }
}

/// Runs the body of an NCCL function, and keeps the cause of an error for `ncclGetLastError`.
fn nccl(function: &str, body: impl FnOnce() -> Result) -> NcclStatus {
    let remember = |error: &Error| {
        let cause = if error.cause.is_empty() { "the context has faulted" } else { &error.cause };
        *LAST_ERROR.lock() = cause.to_owned();
    };
    boundary(function, || body().inspect_err(remember)).into()
}

#[unsafe(no_mangle)]
extern "C" fn ncclGetLastError(_communicator: Handle) -> *const c_char {
    thread_local! {
        /// Keeps the text alive until this thread asks again, whatever other threads do.
        static TEXT: RefCell<CString> = RefCell::default();
    }
    TEXT.set(CString::new(LAST_ERROR.lock().as_str()).unwrap_or_default());
    TEXT.with_borrow(|text| text.as_ptr())
}

#[unsafe(no_mangle)]
extern "C" fn ncclGetErrorString(code: c_uint) -> *const c_char {
    let description = match code {
        0 => c"no error",
        1 => c"unhandled cuda error",
        2 => c"unhandled system error",
        4 => c"invalid argument",
        5 => c"invalid usage",
        _ => c"unknown result code",
    };
    description.as_ptr()
}

#[unsafe(no_mangle)]
extern "C" fn ncclGetVersion(version: Out<c_int>) -> NcclStatus {
    nccl("ncclGetVersion", || put(version, || Ok(VERSION)))
}

#[unsafe(no_mangle)]
extern "C" fn ncclGetUniqueId(id: Out<UniqueId>) -> NcclStatus {
    nccl("ncclGetUniqueId", || put(id, UniqueId::new))
}

#[unsafe(no_mangle)]
extern "C" fn ncclCommInitRank(communicator: Out<Handle>, ranks: c_int, id: UniqueId, rank: c_int) -> NcclStatus {
    let join = || {
        let context = Context::current()?;
        let gpu = context.gpu;
        require!((0..ranks).contains(&rank), InvalidValue, "there is no rank {rank} among {ranks}");
        forbid_during_capture("creating a communicator")?;
        let member = Member::join(id, ranks as usize, rank as usize, gpu)?;
        let local = Vec::from_iter(member.group.peers.iter().filter(|peer| peer.is_local()));
        if TRANSPORTS.nvls
            && local.len() > 1
            && let Some(broken) = local.iter().find(|peer| peer.broken_nvls)
        {
            let cause = format!("failed to bind NVLink SHARP (NVLS) multicast memory on GPU {}", broken.gpu);
            return Err(Status::IllegalState.because(cause));
        }
        let charge = gpu.charge("an NCCL communicator", COMMUNICATOR_BYTES)?;
        context.loader.watch(member.clone());
        Ok(COMMUNICATORS.insert(Communicator { member, gpu, channels: Mutex::default(), _charge: charge }))
    };
    nccl("ncclCommInitRank", || initialised().and_then(|()| put(communicator, join)))
}

#[unsafe(no_mangle)]
extern "C" fn ncclAllReduce(
    from: u64,
    to: u64,
    count: usize,
    datatype: c_uint,
    operation: c_uint,
    communicator: Handle,
    stream: Handle,
) -> NcclStatus {
    nccl(Kind::AllReduce.name(), || {
        let datatype = Datatype::parse(datatype)?;
        let simulated = operation == SUM && matches!(datatype, Datatype::Float(_));
        require!(simulated, NotSupported, "only sums of f32, f16 and bf16 are simulated");
        COMMUNICATORS.get(communicator)?.enqueue(
            Collective { kind: Kind::AllReduce, datatype, count },
            from,
            to,
            stream,
        )
    })
}

#[unsafe(no_mangle)]
extern "C" fn ncclAllGather(
    from: u64,
    to: u64,
    count: usize,
    datatype: c_uint,
    communicator: Handle,
    stream: Handle,
) -> NcclStatus {
    nccl(Kind::AllGather.name(), || {
        let collective = Collective { kind: Kind::AllGather, datatype: Datatype::parse(datatype)?, count };
        COMMUNICATORS.get(communicator)?.enqueue(collective, from, to, stream)
    })
}

#[unsafe(no_mangle)]
extern "C" fn ncclCommAbort(communicator: Handle) -> NcclStatus {
    nccl("ncclCommAbort", || COMMUNICATORS.remove(communicator).map(|gone| gone.member.leave()))
}

#[unsafe(no_mangle)]
extern "C" fn ncclCommDestroy(communicator: Handle) -> NcclStatus {
    nccl("ncclCommDestroy", || {
        COMMUNICATORS.get(communicator)?.member.flush();
        COMMUNICATORS.remove(communicator).map(|gone| gone.member.leave())
    })
}

impl Communicator {
    /// The current context, which must be on the communicator's GPU, and a stream of it.
    fn on_stream(&self, stream: Handle) -> Result<(Arc<Context>, Arc<Stream>)> {
        let (context, stream) = Context::with_stream(stream)?;
        let (gpu, current) = (self.gpu, context.gpu.index);
        require!(gpu.index == current, NotPermitted, "the communicator is on GPU {}, not {current}", gpu.index);
        Ok((context, stream))
    }

    fn charge_channels(&self, context: &Context, purpose: &str) -> Result {
        context.charge_once(&self.channels, purpose, CHANNEL_BYTES)
    }

    fn enqueue(&self, collective: Collective, from: u64, to: u64, stream: Handle) -> Result {
        let (context, stream) = self.on_stream(stream)?;
        let is_local = self.member.group.peers.iter().all(|peer| peer.is_local());
        require!(is_local, NotSupported, "between processes, only ncclSend and ncclRecv are simulated");
        if collective.count == 0 {
            return Ok(());
        }
        let (input, output) = (collective.input_bytes(), collective.output_bytes(self.member.group.ranks));
        require!((from | to).is_multiple_of(collective.datatype.size() as u64), InvalidValue, "a buffer is misaligned");
        context.device.heap.lock().check(from, input)?;
        context.device.heap.lock().check(to, output)?;
        // In place, an all-gather's input is this rank's part of the output.
        let own_part = if collective.kind == Kind::AllGather { self.member.rank * input } else { 0 };
        let apart = from + input as u64 <= to || to + output as u64 <= from;
        require!(apart || from == to + own_part as u64, InvalidValue, "the buffers overlap, and are not in place");
        self.charge_channels(&context, "the first collective")?;
        // NCCL picks its algorithm and protocol, and so its kernel, by size.
        let (name, datatype, class) = (collective.kind.name(), collective.datatype, input.next_power_of_two());
        let launcher = stream.capture().is_none().then_some(&self.member);
        context.load_collective(format_args!("{name} for up to {class} bytes of {datatype}"), launcher)?;
        let member = self.member.clone();
        let body = move |on: &Device| run(on, &member, collective, from, to);
        context.submit(&stream, Work::collective(self.member.clone(), collective, body))
    }
}

fn run(device: &Device, member: &Member, collective: Collective, from: u64, to: u64) -> Result<Traffic> {
    let (faults, launches) = (&device.gpu.faults, device.gpu.counters().launches);
    require!(faults.fail_collective_from.is_none_or(|first| launches < first), LaunchFailed, "an injected fault");
    if faults.hang_collective || (faults.broken_p2p && TRANSPORTS.p2p && member.group.ranks > 1) {
        loop {
            std::thread::park();
        }
    }
    let illegal = |error: Error| error.illegal_in(collective.kind.name());
    let input = device.heap.lock().read(from, collective.input_bytes()).map_err(illegal)?.to_vec();
    let result = member.exchange(collective, input)?;
    let mut heap = device.heap.lock();
    let output = heap.write(to, result.len()).map_err(illegal)?;
    output.copy_from_slice(&result);
    if faults.wrong_collective {
        collective.datatype.corrupt(output);
    }
    Ok(Traffic::ideal(collective.input_bytes(), result.len()))
}
