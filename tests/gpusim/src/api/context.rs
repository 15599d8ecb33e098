//! Contexts and streams.

use std::ffi::{c_int, c_uint};

use super::{Out, driver, put};
use crate::context::{Context, Stream};
use crate::handles::Handle;
use crate::machine::Machine;
use crate::status::{Status, require};

const STREAM_NON_BLOCKING: c_uint = 1;

#[unsafe(no_mangle)]
extern "C" fn cuDevicePrimaryCtxRetain(context: Out<Handle>, device: c_int) -> Status {
    driver("cuDevicePrimaryCtxRetain", || {
        let gpu = Machine::get()?.device(device)?;
        put(context, || Context::retain(gpu).map(|()| gpu.handle))
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuDevicePrimaryCtxRelease_v2(device: c_int) -> Status {
    driver("cuDevicePrimaryCtxRelease", || Context::release(Machine::get()?.device(device)?))
}

#[unsafe(no_mangle)]
extern "C" fn cuCtxSetCurrent(context: Handle) -> Status {
    driver("cuCtxSetCurrent", || {
        let gpu = Machine::get()?.gpus.iter().find(|gpu| gpu.handle == context);
        require!(gpu.is_some() || context == Handle::NULL, InvalidContext, "the handle is not a context");
        Context::make_current(gpu);
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuCtxGetCurrent(context: Out<Handle>) -> Status {
    driver("cuCtxGetCurrent", || put(context, || Ok(Context::current_gpu().map_or(Handle::NULL, |gpu| gpu.handle))))
}

#[unsafe(no_mangle)]
extern "C" fn cuCtxSynchronize() -> Status {
    driver("cuCtxSynchronize", || Context::current().map(|context| context.wait()))
}

#[unsafe(no_mangle)]
extern "C" fn cuStreamCreate(stream: Out<Handle>, flags: c_uint) -> Status {
    driver("cuStreamCreate", || {
        require!(flags <= STREAM_NON_BLOCKING, InvalidValue, "unknown flags {flags:#x}");
        put(stream, || Ok(Context::current()?.streams.insert(Stream)))
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuStreamSynchronize(stream: Handle) -> Status {
    driver("cuStreamSynchronize", || Context::owning(stream).map(|context| context.wait()))
}

#[unsafe(no_mangle)]
extern "C" fn cuStreamDestroy_v2(stream: Handle) -> Status {
    driver("cuStreamDestroy", || Context::current()?.streams.remove(stream).map(drop))
}
