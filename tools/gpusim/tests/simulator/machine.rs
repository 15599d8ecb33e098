//! The environment variables, NVML and the report.

use std::path::Path;
use std::time::Duration;
use std::{env, fs, thread};

use cudarc::driver::result::device::get_name;
use cudarc::driver::sys::{self as cu, CUdevice_attribute::*, CUresult::*};
use nvml_wrapper::Nvml;
use nvml_wrapper::struct_wrappers::device::MemoryInfo;
use serde_json::{Value, json};

use crate::device::{Device, MIB, OK, ptx, threads};
use crate::host::host;

/// Finds a CUDA device in NVML by its UUID. NVML is loaded and unloaded each time.
fn nvml_memory(ordinal: i32) -> MemoryInfo {
    let uuid = fetch!(cu::cuDeviceGetUuid_v2, ordinal).bytes;
    let hex = format!("{:032x}", u128::from_be_bytes(bytemuck::cast(uuid)));
    let uuid = format!("GPU-{}-{}-{}-{}-{}", &hex[..8], &hex[8..12], &hex[12..16], &hex[16..20], &hex[20..]);
    let nvml = Nvml::init().unwrap();
    assert!(nvml.device_by_uuid("GPU-0").is_err());
    let memory = nvml.device_by_uuid(uuid).unwrap().memory_info().unwrap();
    nvml.shutdown().unwrap();
    assert_eq!(memory.total, memory.reserved + memory.used + memory.free);
    memory
}

#[test]
fn cuda_sees_the_visible_devices_in_their_order() {
    host("2xA10G, H100").env("CUDA_VISIBLE_DEVICES", "2,0,7,1").run(|| {
        assert_eq!(call!(cu::cuInit, 0), OK);
        assert_eq!(fetch!(cu::cuDeviceGetCount), 2);
        assert_eq!(call!(cu::cuDeviceGet, &mut 0, 2), CUDA_ERROR_INVALID_DEVICE);
        assert_eq!([0, 1].map(|device| get_name(device).unwrap()), ["NVIDIA H100 80GB HBM3", "NVIDIA A10G"]);
        let attributes = [
            CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR,
            CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR,
            CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT,
        ];
        assert_eq!(attributes.map(|attribute| fetch!(cu::cuDeviceGetAttribute, attribute, 1)), [8, 6, 80]);
        assert_eq!(fetch!(cu::cuDeviceTotalMem_v2, 1) / MIB, 22589);
        assert_eq!([0, 1].map(|device| nvml_memory(device).total >> 20), [81559, 23028]);
    });
}

#[test]
fn without_gpus_there_is_no_device() {
    host("").run(|| assert_eq!(call!(cu::cuInit, 0), CUDA_ERROR_NO_DEVICE));
    host("A10G").env("CUDA_VISIBLE_DEVICES", "").run(|| {
        assert_eq!(call!(cu::cuInit, 0), CUDA_ERROR_NO_DEVICE);
        assert!(Nvml::init().is_ok());
    });
}

#[test]
fn a_malformed_variable_is_explained() {
    for (devices, fault, message) in [
        ("4xA11", "", "GPUSIM_DEVICES: `4xA11` is not COUNTxNAME"),
        ("99xL4", "", "more than 64 GPUs"),
        ("L4", "melt:0", "GPUSIM_FAULT: `melt:0` is none of"),
        ("L4", "occupied:0", "`occupied:0` is none of"),
        ("L4", "neighbour:0:1:2:3:4", "`neighbour:0:1:2:3:4` is none of"),
        ("L4", "neighbour:0:0:30000", "GPU 0 has only"),
        ("L4", "hang:1", "there is no GPU 1"),
        ("L4", "occupied:0:20000,smaller:0:20000", "GPU 0 has only"),
    ] {
        host(devices).fault(fault).prints(message).run(|| assert_eq!(call!(cu::cuInit, 0), CUDA_ERROR_INVALID_VALUE));
    }
}

#[test]
fn memory_faults_show_in_cuda_and_nvml() {
    host("4xA10G").fault("occupied:1:1000,smaller:2:1000,overhead:3:1000").run(|| {
        assert_eq!(call!(cu::cuInit, 0), OK);
        let usage = |ordinal| (nvml_memory(ordinal).total >> 20, nvml_memory(ordinal).used >> 20);
        assert_eq!([0, 1, 2, 3].map(usage), [(23028, 0), (23028, 1000), (22028, 0), (23028, 0)]);
        let free = [0, 1, 2, 3].map(|ordinal| {
            let device = Device::open(ordinal);
            assert_eq!(nvml_memory(ordinal).free, device.free_bytes() as u64);
            device.free_bytes() / MIB
        });
        assert_eq!(free, [22289, 21289, 21289, 21289]);
    });
}

#[test]
fn a_neighbour_changes_when_the_context_is_made_or_at_a_later_allocation() {
    host("2xA10G").fault("neighbour:0:8000:1000,neighbour:1:0:8000:400").run(|| {
        assert_eq!(call!(cu::cuInit, 0), OK);
        let used = || [0, 1].map(|ordinal| nvml_memory(ordinal).used >> 20);
        assert_eq!(used(), [8000, 0]);
        let devices = [0, 1].map(Device::open);
        assert_eq!(used(), [1300, 300]);
        devices[1].allocate(200 * MIB);
        assert_eq!(used(), [1300, 8500]);
    });
}

#[test]
fn an_mps_limit_shows_only_in_what_cuda_calls_free() {
    host("A10G").fault("mps:0:4000").run(|| {
        assert_eq!(call!(cu::cuInit, 0), OK);
        let device = Device::open(0);
        assert_eq!(device.free_bytes() / MIB, 3700);
        assert_eq!((fetch!(cu::cuDeviceTotalMem_v2, 0) / MIB, nvml_memory(0).free >> 20), (22589, 22289));
        assert_eq!(call!(cu::cuMemAlloc_v2, &mut 0, 3800 * MIB), CUDA_ERROR_OUT_OF_MEMORY);
    });
}

#[test]
fn the_report_is_kept_fresh_and_written_at_exit() {
    let read = |path: &Path| {
        let gpus: Vec<Value> = serde_json::from_slice(&fs::read(path).unwrap()).unwrap();
        gpus.iter().map(|gpu| json!([gpu["launches"], gpu["allocations"], gpu["peakBytes"]])).collect::<Vec<_>>()
    };
    let report = |launches: u32| vec![json!([0, 0, 0]), json!([launches, 3, (300 + 2 + 64) * MIB])];
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("report.json");
    host("2xA10G").env("GPUSIM_REPORT", &path).run(|| {
        let device = Device::open(1);
        let kernel = device.kernel(&ptx(""), "test");
        assert_eq!(call!(cu::cuMemFree_v2, device.allocate(64 * MIB)), OK);
        thread::sleep(Duration::from_secs(1));
        assert_eq!(read(env::var("GPUSIM_REPORT").unwrap().as_ref()), report(0));
        device.launch(kernel, threads(1), &[0]);
        assert_eq!(device.synchronize(), OK);
        // The child exits without dropping anything.
        fs::remove_dir(folder.path()).unwrap();
    });
    assert_eq!(read(&path), report(1));
    assert_eq!(fs::read_dir(folder.path()).unwrap().count(), 1);
}
