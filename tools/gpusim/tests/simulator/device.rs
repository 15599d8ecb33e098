//! A thin layer over the driver's calls.

use std::ffi::{CString, c_void};
use std::ptr::{self, null_mut};

use bytemuck::Pod;
use cudarc::driver::sys::{self as cu, CUfunction, CUgraph, CUgraphExec, CUmodule, CUresult, CUstream};

pub const MIB: usize = 1 << 20;
pub const OK: CUresult = CUresult::CUDA_SUCCESS;
pub const INCREMENT: &str = "ld.global.u32 %r0, [%pointer]; add.u32 %r0, %r0, 1; st.global.u32 [%pointer], %r0;";

/// A retained context, current on the thread that opened it, and a stream.
pub struct Device {
    ordinal: i32,
    pub context: cu::CUcontext,
    pub stream: CUstream,
}

#[derive(Clone, Copy)]
pub struct Shape {
    pub grid: [u32; 3],
    pub block: [u32; 3],
    pub shared: u32,
}

pub fn threads(count: u32) -> Shape {
    Shape { grid: [1; 3], block: [count, 1, 1], shared: 0 }
}

impl Device {
    pub fn open(ordinal: i32) -> Self {
        assert_eq!(call!(cu::cuInit, 0), OK);
        let context = fetch!(cu::cuDevicePrimaryCtxRetain, ordinal);
        assert_eq!(call!(cu::cuCtxSetCurrent, context), OK);
        Self { ordinal, context, stream: fetch!(cu::cuStreamCreate, 1) }
    }

    pub fn allocate(&self, size: usize) -> u64 {
        fetch!(cu::cuMemAlloc_v2, size)
    }

    pub fn free_bytes(&self) -> usize {
        fetch!(cu::cuMemGetInfo_v2, &mut 0)
    }

    pub fn write<T: Pod>(&self, address: u64, values: &[T]) -> CUresult {
        call!(cu::cuMemcpyHtoDAsync_v2, address, values.as_ptr().cast(), size_of_val(values), self.stream)
    }

    pub fn upload<T: Pod>(&self, values: &[T]) -> u64 {
        let address = self.allocate(size_of_val(values));
        assert_eq!(self.write(address, values), OK);
        address
    }

    pub fn download<T: Pod>(&self, address: u64, count: usize) -> Vec<T> {
        let mut values = vec![T::zeroed(); count];
        let size = size_of_val(&values[..]);
        assert_eq!(call!(cu::cuMemcpyDtoHAsync_v2, values.as_mut_ptr().cast(), address, size, self.stream), OK);
        values
    }

    pub fn synchronize(&self) -> CUresult {
        call!(cu::cuStreamSynchronize, self.stream)
    }

    pub fn load(&self, image: impl AsRef<[u8]>) -> Result<CUmodule, CUresult> {
        let (image, mut module) = ([image.as_ref(), b"\0"].concat(), null_mut());
        match call!(cu::cuModuleLoadData, &mut module, image.as_ptr().cast()) {
            OK => Ok(module),
            status => Err(status),
        }
    }

    pub fn kernel(&self, ptx: &str, name: &str) -> CUfunction {
        let (module, name) = (self.load(ptx).expect(ptx), CString::new(name).unwrap());
        fetch!(cu::cuModuleGetFunction, module, name.as_ptr())
    }

    /// Each argument is read from the start of its `u64`.
    pub fn launch(&self, kernel: CUfunction, shape: Shape, arguments: &[u64]) -> CUresult {
        let pointers: Vec<_> = arguments.iter().map(|argument| ptr::from_ref(argument).cast()).collect();
        self.launch_with(kernel, shape, &pointers)
    }

    pub fn launch_with(&self, kernel: CUfunction, shape: Shape, arguments: &[*const c_void]) -> CUresult {
        let Shape { grid: [gx, gy, gz], block: [bx, by, bz], shared } = shape;
        let arguments = arguments.as_ptr().cast_mut().cast();
        call!(cu::cuLaunchKernel, kernel, gx, gy, gz, bx, by, bz, shared, self.stream, arguments, null_mut())
    }

    pub fn on_new_stream<R>(&self, flags: u32, work: impl FnOnce(&Self) -> R) -> R {
        let mut other = Self::open(self.ordinal);
        other.stream = fetch!(cu::cuStreamCreate, flags);
        work(&other)
    }

    pub fn begin_capture(&self) {
        let mode = cu::CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_THREAD_LOCAL;
        assert_eq!(call!(cu::cuStreamBeginCapture_v2, self.stream, mode), OK);
    }

    pub fn end_capture(&self) -> Result<CUgraph, CUresult> {
        let mut graph = ptr::dangling_mut();
        let status = call!(cu::cuStreamEndCapture, self.stream, &mut graph);
        assert_eq!(graph.is_null(), status != OK);
        if status == OK { Ok(graph) } else { Err(status) }
    }

    pub fn capture(&self, work: impl FnOnce()) -> CUgraphExec {
        self.begin_capture();
        work();
        let graph = self.end_capture().unwrap();
        let executable = fetch!(cu::cuGraphInstantiateWithFlags, graph, 0);
        assert_eq!([call!(cu::cuGraphDestroy, graph), call!(cu::cuGraphUpload, executable, self.stream)], [OK; 2]);
        executable
    }

    pub fn replay(&self, graph: CUgraphExec) -> CUresult {
        call!(cu::cuGraphLaunch, graph, self.stream)
    }
}

impl Drop for Device {
    fn drop(&mut self) {
        call!(cu::cuDevicePrimaryCtxRelease_v2, self.ordinal);
    }
}

/// One word of pinned memory.
pub struct Pinned(*mut u32);

impl Pinned {
    pub fn new(value: u32) -> Self {
        let pinned = Self(fetch!(cu::cuMemHostAlloc, 4, 0).cast());
        pinned.set(value);
        pinned
    }

    pub fn pointer(&self) -> *mut c_void {
        self.0.cast()
    }

    pub fn get(&self) -> u32 {
        call!(ptr::read_volatile, self.0)
    }

    pub fn set(&self, value: u32) {
        call!(ptr::write_volatile, self.0, value);
    }

    pub fn upload(&self, device: &Device, to: u64) -> CUresult {
        call!(cu::cuMemcpyHtoDAsync_v2, to, self.pointer(), 4, device.stream)
    }

    pub fn download(&self, device: &Device, from: u64) -> CUresult {
        call!(cu::cuMemcpyDtoHAsync_v2, self.pointer(), from, 4, device.stream)
    }
}

/// A module with one kernel, `test(pointer)`. `%pointer` and `%thread` are set before `body`, which is on line 10.
pub fn ptx(body: &str) -> String {
    format!(
        ".version 8.8
        .target sm_80
        .address_size 64
        .extern .shared .align 16 .b8 dynamic[];
        .visible .entry test(.param .u64 pointer) {{
            .reg .pred %p<3>; .reg .b16 %h<3>; .reg .b32 %r<5>, %thread; .reg .b64 %d<3>, %pointer;
            .shared .align 16 .b8 tile[64]; .local .align 8 .b8 frame[16];
            ld.param.u64 %pointer, [pointer];
            mov.u32 %thread, %tid.x;
            {body}
            ret;
        }}"
    )
}

/// Repeatable multiples of 1/8 within ±2. Both 16-bit types hold them, and f32 their sums of products, exactly.
pub fn samples(count: usize, seed: u32) -> Vec<f32> {
    let states = std::iter::successors(Some(seed), |state| Some(state.wrapping_mul(1664525).wrapping_add(1013904223)));
    states.skip(1).take(count).map(|state| (state >> 27) as f32 / 8.0 - 2.0).collect()
}

pub fn to_f16(values: &[f32]) -> Vec<u16> {
    values.iter().map(|&value| half::f16::from_f32(value).to_bits()).collect()
}

pub fn to_bf16(values: &[f32]) -> Vec<u16> {
    values.iter().map(|&value| half::bf16::from_f32(value).to_bits()).collect()
}
