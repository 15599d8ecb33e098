//! Capturing a stream, and launching the graph.

use std::ffi::c_uint;

use super::{Out, driver, put};
use crate::context::Context;
use crate::handles::Handle;
use crate::queue::{Capture, GraphExec, Mode, Work, forbid_during_capture};
use crate::status::{Status, require};

const NODE_BYTES: u64 = 4096;
/// The flags for freeing on launch and for node priorities. Neither affects a linear graph without allocations.
const INSTANTIATE_FLAGS: u64 = 0b1001;

#[unsafe(no_mangle)]
extern "C" fn cuStreamBeginCapture_v2(handle: Handle, mode: c_uint) -> Status {
    driver("cuStreamBeginCapture", || {
        let (_, stream) = Context::with_stream(handle)?;
        let mode = [Mode::Global, Mode::ThreadLocal, Mode::Relaxed].get(mode as usize);
        let mode = mode.ok_or_else(|| Status::InvalidValue.because("unknown capture mode"))?;
        require!(handle != Handle::NULL, CaptureUnsupported, "the default stream cannot be captured");
        let mut capture = stream.capture.lock();
        require!(capture.is_none(), IllegalState, "the stream is already being captured");
        *capture = Some(Capture::begin(*mode));
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuStreamEndCapture(stream: Handle, graph: Out<Handle>) -> Status {
    driver("cuStreamEndCapture", || {
        let (context, stream) = Context::with_stream(stream)?;
        let graph = graph.ok_or_else(|| Status::InvalidValue.because("the result pointer is null"))?;
        let graph = graph.write(Handle::NULL);
        let capture = stream.capture.lock().take();
        let capture = capture.ok_or_else(|| Status::IllegalState.because("the stream is not being captured"))?;
        *graph = context.graphs.insert(capture.end()?);
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuGraphInstantiateWithFlags(executable: Out<Handle>, graph: Handle, flags: u64) -> Status {
    driver("cuGraphInstantiateWithFlags", || {
        let context = Context::current()?;
        let graph = context.graphs.get(graph)?;
        require!(flags & !INSTANTIATE_FLAGS == 0, InvalidValue, "unknown flags {flags:#x}");
        forbid_during_capture("instantiating a graph")?;
        put(executable, || {
            let charge = context.gpu.charge("a graph", graph.len() as u64 * NODE_BYTES)?;
            Ok(context.graph_execs.insert(GraphExec { graph, _charge: charge }))
        })
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuGraphUpload(executable: Handle, stream: Handle) -> Status {
    driver("cuGraphUpload", || {
        let (context, stream) = Context::with_stream(stream)?;
        context.graph_execs.get(executable)?;
        stream.refuse_if_captured("uploading a graph")
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuGraphLaunch(executable: Handle, stream: Handle) -> Status {
    driver("cuGraphLaunch", || {
        let (context, stream) = Context::with_stream(stream)?;
        let executable = context.graph_execs.get(executable)?;
        stream.refuse_if_captured("launching a graph")?;
        context.submit(&stream, Work::GraphStart)?;
        executable.graph.iter().try_for_each(|node| stream.push(node.clone()))
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuGraphExecDestroy(executable: Handle) -> Status {
    driver("cuGraphExecDestroy", || {
        let context = Context::current()?;
        forbid_during_capture("freeing a graph")?;
        context.graph_execs.remove(executable).map(drop)
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuGraphDestroy(graph: Handle) -> Status {
    driver("cuGraphDestroy", || Context::current()?.graphs.remove(graph).map(drop))
}
