//! Sending and receiving, within a process or between two.

use std::ffi::{c_int, c_uint};

use super::{COMMUNICATORS, NcclStatus, TRANSPORTS, nccl};
use crate::collective::{Collective, Datatype, Kind, Member};
use crate::device::Device;
use crate::handles::Handle;
use crate::machine::Traffic;
use crate::queue::Work;
use crate::status::{Result, require};

#[unsafe(no_mangle)]
extern "C" fn ncclSend(
    from: u64,
    count: usize,
    datatype: c_uint,
    peer: c_int,
    communicator: Handle,
    stream: Handle,
) -> NcclStatus {
    nccl("ncclSend", || enqueue(Kind::Send, from, count, datatype, peer, communicator, stream))
}

#[unsafe(no_mangle)]
extern "C" fn ncclRecv(
    to: u64,
    count: usize,
    datatype: c_uint,
    peer: c_int,
    communicator: Handle,
    stream: Handle,
) -> NcclStatus {
    nccl("ncclRecv", || enqueue(Kind::Receive, to, count, datatype, peer, communicator, stream))
}

fn enqueue(
    kind: fn(usize) -> Kind,
    buffer: u64,
    count: usize,
    datatype: c_uint,
    peer: c_int,
    communicator: Handle,
    stream: Handle,
) -> Result {
    let (communicator, datatype) = (COMMUNICATORS.get(communicator)?, Datatype::parse(datatype)?);
    let (context, stream) = communicator.on_stream(stream)?;
    let (member, ranks) = (communicator.member.clone(), communicator.member.group.ranks);
    require!((0..ranks as c_int).contains(&peer), InvalidValue, "there is no rank {peer} among {ranks}");
    let peer = peer as usize;
    require!(peer != member.rank, NotPermitted, "rank {peer} would wait for itself");
    let operation = Collective { kind: kind(peer), datatype, count };
    require!(buffer.is_multiple_of(datatype.size() as u64), InvalidValue, "the buffer is misaligned");
    context.device.heap.lock().check(buffer, operation.input_bytes())?;
    communicator.charge_channels(&context, "the first send or receive")?;
    // One kernel serves both directions, and every size and type.
    context.load_collective("ncclSend and ncclRecv", stream.capture().is_none().then_some(&member))?;
    member.links.connect(operation.kind)?;
    let body = move |on: &Device| {
        if on.gpu.faults.broken_p2p && TRANSPORTS.p2p && member.group.peers[peer].is_local() {
            return Err(member.links.hang());
        }
        let run = if operation.kind == Kind::Send(peer) { send } else { receive };
        run(on, &member, operation, buffer)
    };
    context.submit(&stream, Work::collective(communicator.member.clone(), operation, body))
}

fn send(device: &Device, member: &Member, operation: Collective, from: u64) -> Result<Traffic> {
    let (faults, name) = (&device.gpu.faults, operation.kind.name());
    let sends = device.gpu.counters().of(name).launches;
    require!(faults.fail_send_from.is_none_or(|first| sends < first), LaunchFailed, "{name}: an injected fault");
    if faults.hang_send_from.is_some_and(|first| sends >= first) {
        return Err(member.links.hang());
    }
    let size = operation.input_bytes();
    let mut bytes = device.heap.lock().read(from, size).map_err(|error| error.illegal_in(name))?.to_vec();
    if faults.wrong_send {
        operation.datatype.corrupt(&mut bytes);
    }
    member.links.send(operation, &bytes).map(|()| Traffic::ideal(size, 0))
}

fn receive(device: &Device, member: &Member, operation: Collective, to: u64) -> Result<Traffic> {
    let bytes = member.links.receive(operation)?;
    let mut heap = device.heap.lock();
    heap.write(to, bytes.len()).map_err(|error| error.illegal_in(operation.kind.name()))?.copy_from_slice(&bytes);
    Ok(Traffic::ideal(0, bytes.len()))
}
