//! The XID errors that concern one GPU or MIG instance.

#![allow(unsafe_code, reason = "nvml-wrapper does not say which MIG instance an event is of")]

use std::ptr::null_mut;
use std::time::Duration;

use anyhow::Result;
use nvml_wrapper::bitmasks::event::EventTypes;
use nvml_wrapper::error::{NvmlError, nvml_sym, nvml_try};
use nvml_wrapper::{Device, EventSet, Nvml};
use nvml_wrapper_sys::bindings::nvmlEventData_t;

/// In an event, in place of an id: it concerns all instances.
const ANY_INSTANCE: u32 = u32::MAX;

pub struct Xids<'nvml> {
    nvml: &'nvml Nvml,
    events: EventSet<'nvml>,
    /// Under MIG, the ids of our GPU instance and compute instance.
    instance: Option<[u32; 2]>,
}

impl<'nvml> Xids<'nvml> {
    /// Only a whole GPU has events, so a MIG instance listens to its parent's.
    pub fn register(device: &Device<'nvml>, is_mig_instance: bool) -> Result<Self> {
        let nvml = device.nvml();
        let parent = is_mig_instance.then(|| device.mig_parent_device()).transpose()?;
        let instance = is_mig_instance.then(|| instance_ids(device)).transpose()?;
        let whole = parent.as_ref().unwrap_or(device);
        let events = whole.register_events(EventTypes::CRITICAL_XID_ERROR, nvml.create_event_set()?)?;
        Ok(Self { nvml, events, instance })
    }

    /// Waits for an event, and gives its XID unless it is another instance's.
    pub fn next(&self, timeout: Duration) -> Result<Option<u64>, NvmlError> {
        let wait = nvml_sym(self.nvml.lib().nvmlEventSetWait_v2.as_ref())?;
        let mut event =
            nvmlEventData_t { device: null_mut(), eventType: 0, eventData: 0, gpuInstanceId: 0, computeInstanceId: 0 };
        // SAFETY: the set lives as long as `self` and is only borrowed, and the pointer is to a live event.
        nvml_try(unsafe { wait(self.events.handle(), &mut event, timeout.as_millis() as u32) })?;
        let named = [event.gpuInstanceId, event.computeInstanceId];
        let is_ours = self.instance.iter().flatten().zip(named).all(|(ours, id)| id == *ours || id == ANY_INSTANCE);
        Ok(is_ours.then_some(event.eventData))
    }
}

fn instance_ids(device: &Device) -> Result<[u32; 2], NvmlError> {
    let (library, mut ids) = (device.nvml().lib(), [0; 2]);
    let getters = [&library.nvmlDeviceGetGpuInstanceId, &library.nvmlDeviceGetComputeInstanceId];
    for (get, id) in getters.into_iter().zip(&mut ids) {
        let get = nvml_sym(get.as_ref())?;
        // SAFETY: the handle is valid while `device` borrows NVML, and the pointer is to a live integer.
        nvml_try(unsafe { get(device.handle(), id) })?;
    }
    Ok(ids)
}
