//! Initialisation, errors and device queries.

use std::ffi::{CStr, c_char, c_int, c_uint, c_void};
use std::sync::atomic::Ordering;

use super::{INITIALISED, Out, boundary, driver, put};
use crate::machine::Machine;
use crate::status::{Result, Status, require};

const DRIVER_VERSION: c_int = 13050;

const MAX_SHARED_MEMORY_PER_BLOCK_OPTIN: c_uint = 97;
const MULTIPROCESSOR_COUNT: c_uint = 16;
const COMPUTE_CAPABILITY_MAJOR: c_uint = 75;
const COMPUTE_CAPABILITY_MINOR: c_uint = 76;

#[unsafe(no_mangle)]
extern "C" fn cuInit(flags: c_uint) -> Status {
    boundary("cuInit", || {
        require!(flags == 0, InvalidValue, "the flags must be 0");
        if Machine::get()?.device_count() == 0 {
            return Err(Status::NoDevice.quietly());
        }
        INITIALISED.store(true, Ordering::Release);
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuDriverGetVersion(version: Out<c_int>) -> Status {
    boundary("cuDriverGetVersion", || put(version, || Ok(DRIVER_VERSION)))
}

/// NVRTC looks here for the driver's compilation cache, and crashes if the symbol is missing. There is no cache.
#[unsafe(no_mangle)]
extern "C" fn cuGetExportTable(table: Out<*const c_void>, _id: *const c_void) -> Status {
    boundary("cuGetExportTable", || put(table, || Ok(std::ptr::null())).and(Err(Status::NotSupported.quietly())))
}

#[unsafe(no_mangle)]
extern "C" fn cuGetErrorName(code: c_uint, name: Out<*const c_char>) -> Status {
    boundary("cuGetErrorName", || put(name, || Ok(describe(code)?.0.as_ptr())))
}

#[unsafe(no_mangle)]
extern "C" fn cuGetErrorString(code: c_uint, description: Out<*const c_char>) -> Status {
    boundary("cuGetErrorString", || put(description, || Ok(describe(code)?.1.as_ptr())))
}

fn describe(code: c_uint) -> Result<(&'static CStr, &'static CStr)> {
    Status::describe(code).ok_or_else(|| Status::InvalidValue.because(format_args!("no call returns {code}")))
}

#[unsafe(no_mangle)]
extern "C" fn cuDeviceGetCount(count: Out<c_int>) -> Status {
    driver("cuDeviceGetCount", || put(count, || Ok(Machine::get()?.device_count() as c_int)))
}

#[unsafe(no_mangle)]
extern "C" fn cuDeviceGet(device: Out<c_int>, ordinal: c_int) -> Status {
    driver("cuDeviceGet", || put(device, || Machine::get()?.device(ordinal).map(|_| ordinal)))
}

#[unsafe(no_mangle)]
unsafe extern "C" fn cuDeviceGetName(name: *mut u8, capacity: c_int, device: c_int) -> Status {
    driver("cuDeviceGetName", || {
        require!(!name.is_null() && capacity > 0, InvalidValue, "there is no room for the name");
        let product = Machine::get()?.device(device)?.model.product;
        let length = product.len().min(capacity as usize - 1);
        // SAFETY: the caller gives `capacity` bytes, and `length` is less.
        unsafe {
            name.copy_from_nonoverlapping(product.as_ptr(), length);
            name.add(length).write(0);
        }
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuDeviceGetAttribute(value: Out<c_uint>, attribute: c_uint, device: c_int) -> Status {
    driver("cuDeviceGetAttribute", || {
        let model = Machine::get()?.device(device)?.model;
        put(value, || match attribute {
            MAX_SHARED_MEMORY_PER_BLOCK_OPTIN => Ok(model.max_shared() as u32),
            MULTIPROCESSOR_COUNT => Ok(model.multiprocessors),
            COMPUTE_CAPABILITY_MAJOR => Ok(model.sm / 10),
            COMPUTE_CAPABILITY_MINOR => Ok(model.sm % 10),
            _ => Err(Status::NotSupported.because(format_args!("attribute {attribute} is not simulated"))),
        })
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuDeviceGetUuid_v2(uuid: Out<[u8; 16]>, device: c_int) -> Status {
    driver("cuDeviceGetUuid", || put(uuid, || Ok(Machine::get()?.device(device)?.uuid())))
}

#[unsafe(no_mangle)]
extern "C" fn cuDeviceTotalMem_v2(bytes: Out<u64>, device: c_int) -> Status {
    driver("cuDeviceTotalMem", || put(bytes, || Ok(Machine::get()?.device(device)?.total_bytes())))
}
