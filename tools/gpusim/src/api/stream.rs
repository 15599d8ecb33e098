//! Streams and events.

use std::ffi::c_uint;

use parking_lot::Mutex;

use super::{Out, driver, put};
use crate::context::Context;
use crate::handles::Handle;
use crate::queue::{Event, Stream, forbid_during_capture};
use crate::status::{Status, require};

const STREAM_NON_BLOCKING: c_uint = 1;
/// The flags for blocking synchronisation, and for disabling timing.
const EVENT_FLAGS: c_uint = 0b11;

#[unsafe(no_mangle)]
extern "C" fn cuStreamCreate(stream: Out<Handle>, flags: c_uint) -> Status {
    driver("cuStreamCreate", || {
        require!(flags <= STREAM_NON_BLOCKING, InvalidValue, "unknown flags {flags:#x}");
        let context = Context::current()?;
        put(stream, || Ok(context.streams.insert(Stream::new(&context.device, flags != STREAM_NON_BLOCKING))))
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuStreamSynchronize(stream: Handle) -> Status {
    driver("cuStreamSynchronize", || {
        let (context, stream) = Context::with_stream(stream)?;
        stream.refuse_if_captured("waiting")?;
        forbid_during_capture("waiting")?;
        context.wait(&context.end_of(&stream)?)
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuStreamDestroy_v2(stream: Handle) -> Status {
    driver("cuStreamDestroy", || Context::current()?.destroy_stream(stream))
}

#[unsafe(no_mangle)]
extern "C" fn cuEventCreate(event: Out<Handle>, flags: c_uint) -> Status {
    driver("cuEventCreate", || {
        require!(flags & !EVENT_FLAGS == 0, InvalidValue, "unknown flags {flags:#x}");
        put(event, || Ok(Context::current()?.events.insert(Mutex::new(Event::Unrecorded))))
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuEventRecord(event: Handle, stream: Handle) -> Status {
    driver("cuEventRecord", || {
        let (context, stream) = Context::with_stream(stream)?;
        *context.events.get(event)?.lock() = match stream.capture() {
            Some(capture) => Event::Captured(capture),
            None => Event::After(context.end_of(&stream)?),
        };
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuEventSynchronize(event: Handle) -> Status {
    driver("cuEventSynchronize", || {
        let context = Context::current()?;
        let event = context.events.get(event)?.lock().clone();
        match event {
            Event::Unrecorded => forbid_during_capture("waiting"),
            Event::After(position) => forbid_during_capture("waiting").and_then(|()| context.wait(&position)),
            Event::Captured(capture) => {
                capture.invalidate(Status::CapturedEvent, "waiting");
                Err(Status::CapturedEvent.because("the event was last recorded in a capture, so it marks no work"))
            }
        }
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuEventDestroy_v2(event: Handle) -> Status {
    driver("cuEventDestroy", || Context::current()?.events.remove(event).map(drop))
}
