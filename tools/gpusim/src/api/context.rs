//! Contexts.

use std::ffi::c_int;

use super::{Out, driver, put};
use crate::context::Context;
use crate::handles::Handle;
use crate::machine::Machine;
use crate::queue::forbid_during_capture;
use crate::status::{Status, require};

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
    driver("cuCtxSynchronize", || {
        let context = Context::current()?;
        context.streams.all().iter().try_for_each(|stream| stream.refuse_if_captured("waiting"))?;
        forbid_during_capture("waiting")?;
        context.wait_for_all()
    })
}
