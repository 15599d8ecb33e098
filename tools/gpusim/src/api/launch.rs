//! Modules and kernel launches.

use std::ffi::{CStr, c_char, c_int, c_uint, c_void};
use std::mem::MaybeUninit;
use std::sync::atomic::Ordering;

use super::{Out, driver, put, text};
use crate::context::Context;
use crate::device::Device;
use crate::exec::{Kernel, Launch};
use crate::handles::Handle;
use crate::module::Module;
use crate::queue::{Work, forbid_during_capture};
use crate::status::{Result, Status, require};

const MAX_DYNAMIC_SHARED_SIZE_BYTES: c_uint = 8;
const PROGRAMMATIC_STREAM_SERIALIZATION: c_uint = 6;

#[repr(C)]
struct LaunchConfig {
    grid: [c_uint; 3],
    block: [c_uint; 3],
    dynamic_shared: c_uint,
    stream: Handle,
    attributes: *const LaunchAttribute,
    attribute_count: c_uint,
}

/// The value is a union of 64 bytes, of which the one simulated attribute sets an integer.
#[repr(C)]
struct LaunchAttribute {
    id: c_uint,
    padding: MaybeUninit<[u8; 4]>,
    value: c_int,
    rest: MaybeUninit<[u8; 60]>,
}

/// How a cubin and a fat binary begin.
const BINARY_MAGICS: [&[u8]; 2] = [b"\x7fELF", b"\x50\xed\x55\xba"];

#[unsafe(no_mangle)]
unsafe extern "C" fn cuModuleLoadData(module: Out<Handle>, image: *const c_char) -> Status {
    driver("cuModuleLoadData", || {
        let context = Context::current()?;
        require!(!image.is_null(), InvalidValue, "the image is null");
        // SAFETY: PTX ends with a zero byte, and a binary has one in its header.
        let image = unsafe { CStr::from_ptr(image) }.to_bytes();
        if BINARY_MAGICS.iter().any(|magic| image.starts_with(magic)) {
            return Err(Status::NoBinaryForGpu.quietly());
        }
        context.load("a module")?;
        put(module, || Ok(context.modules.insert(Module::load(&context.device, &String::from_utf8_lossy(image))?)))
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuModuleUnload(module: Handle) -> Status {
    driver("cuModuleUnload", || {
        let context = Context::current()?;
        forbid_during_capture("unloading a module")?;
        context.wait_for_all()?;
        context.modules.remove(module)?.unload(&context.device);
        Ok(())
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn cuModuleGetFunction(function: Out<Handle>, module: Handle, name: *const c_char) -> Status {
    driver("cuModuleGetFunction", || {
        // SAFETY: the caller gives a C string.
        let name = unsafe { text(name) }?;
        let context = Context::current()?;
        let found = context.modules.get(module)?.function(name)?;
        context.load_once(format_args!("the kernel `{name}` of module {module}"))?;
        put(function, || Ok(found))
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuFuncSetAttribute(function: Handle, attribute: c_uint, value: c_int) -> Status {
    driver("cuFuncSetAttribute", || {
        let context = Context::current()?;
        let kernel = context.device.functions.get(function)?;
        require!(attribute == MAX_DYNAMIC_SHARED_SIZE_BYTES, NotSupported, "attribute {attribute} is not simulated");
        let (name, most) = (&kernel.name, context.gpu.model.max_shared().saturating_sub(kernel.static_shared));
        let fits = usize::try_from(value).is_ok_and(|value| value <= most);
        require!(fits, InvalidValue, "`{name}` can have {most} bytes of dynamic shared memory here, not {value}");
        kernel.max_dynamic_shared.store(value as usize, Ordering::Relaxed);
        Ok(())
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn cuLaunchKernel(
    function: Handle,
    grid_x: c_uint,
    grid_y: c_uint,
    grid_z: c_uint,
    block_x: c_uint,
    block_y: c_uint,
    block_z: c_uint,
    dynamic_shared: c_uint,
    stream: Handle,
    arguments: *const *const u8,
    extra: *const c_void,
) -> Status {
    let (grid, block) = ([grid_x, grid_y, grid_z], [block_x, block_y, block_z]);
    let config = LaunchConfig { grid, block, dynamic_shared, stream, attributes: std::ptr::null(), attribute_count: 0 };
    // SAFETY: there are no attributes, and the caller gives an argument for each parameter.
    driver("cuLaunchKernel", || unsafe { launch(&config, function, arguments, extra) })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn cuLaunchKernelEx(
    config: Option<&LaunchConfig>,
    function: Handle,
    arguments: *const *const u8,
    extra: *const c_void,
) -> Status {
    driver("cuLaunchKernelEx", || {
        let config = config.ok_or_else(|| Status::InvalidValue.because("the configuration is null"))?;
        // SAFETY: the caller gives the attributes that it counts, and an argument for each parameter.
        unsafe { launch(config, function, arguments, extra) }
    })
}

/// # Safety
/// `config` has as many attributes as it says, and `arguments` suits [`gather`].
unsafe fn launch(config: &LaunchConfig, function: Handle, arguments: *const *const u8, extra: *const c_void) -> Result {
    let (context, stream) = Context::with_stream(config.stream)?;
    let kernel = context.device.functions.get(function)?;
    require!(extra.is_null(), NotSupported, "arguments in `extra` are not simulated");
    let mut starts_early = false;
    for index in 0..config.attribute_count as usize {
        // SAFETY: by this function's contract.
        let LaunchAttribute { id, value, .. } = *unsafe { &*config.attributes.add(index) };
        require!(id == PROGRAMMATIC_STREAM_SERIALIZATION, NotSupported, "launch attribute {id} is not simulated");
        starts_early = value != 0;
    }
    let launch = Launch {
        kernel: kernel.clone(),
        grid: config.grid,
        block: config.block,
        dynamic_shared: config.dynamic_shared as usize,
        // SAFETY: by this function's contract.
        parameters: unsafe { gather(&kernel, arguments) }?,
        corrupt_stores: context.gpu.faults.wrong_result,
        starts_early,
    };
    launch.check_limits()?;
    let run = move |on: &Device| {
        let name = &launch.kernel.name;
        require!(on.functions.get(function).is_ok(), IllegalAddress, "the module of `{name}` was unloaded");
        launch.run(&mut on.heap.lock())
    };
    context.submit(&stream, Work::launch(&kernel.name, run))
}

/// Copies the arguments into the kernel's parameter space.
///
/// # Safety
/// `arguments` is null or holds a pointer for each parameter, which is null or points at a value of its size.
unsafe fn gather(kernel: &Kernel, arguments: *const *const u8) -> Result<Vec<u8>> {
    let mut space = vec![0; kernel.parameters.last().map_or(0, |last| last.end)];
    for (index, place) in kernel.parameters.iter().enumerate() {
        require!(!arguments.is_null(), InvalidValue, "`{}` has parameters, and got no arguments", kernel.name);
        // SAFETY: by this function's contract.
        let argument = unsafe { arguments.add(index).read() };
        require!(!argument.is_null(), InvalidValue, "argument {index} of `{}` is null", kernel.name);
        // SAFETY: by this function's contract; `place` lies within `space`.
        unsafe { argument.copy_to_nonoverlapping(space[place.clone()].as_mut_ptr(), place.len()) };
    }
    Ok(space)
}
