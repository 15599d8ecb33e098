//! The simulated host: its GPUs, as the environment describes them.

mod catalogue;
mod counters;
mod faults;
mod gpu;
mod report;

use std::env;
use std::sync::OnceLock;

pub use counters::Traffic;
pub use faults::{ProcessList, wrong_value};
pub use gpu::{Charge, Gpu};

use crate::status::{Result, Status};

pub struct Machine {
    pub gpus: Vec<Gpu>,
    /// The index in `gpus` of each CUDA device ordinal.
    visible: Vec<usize>,
}

impl Machine {
    /// The process's machine. The first call reads the environment.
    pub fn get() -> Result<&'static Self> {
        static MACHINE: OnceLock<Result<Machine>> = OnceLock::new();
        let machine = MACHINE.get_or_init(|| Self::from_env().map_err(|cause| Status::InvalidValue.because(cause)));
        let machine = machine.as_ref().map_err(Clone::clone)?;
        report::start(&machine.gpus);
        Ok(machine)
    }

    pub fn device_count(&self) -> usize {
        self.visible.len()
    }

    pub fn device(&self, ordinal: i32) -> Result<&Gpu> {
        let index = usize::try_from(ordinal).ok().and_then(|ordinal| self.visible.get(ordinal));
        let index = index.ok_or_else(|| Status::InvalidDevice.because(format_args!("there is no device {ordinal}")))?;
        Ok(&self.gpus[*index])
    }

    fn from_env() -> Result<Self, String> {
        let devices = variable("GPUSIM_DEVICES").unwrap_or_default();
        let models = catalogue::parse(items(&devices)).map_err(|cause| format!("GPUSIM_DEVICES: {cause}"))?;
        let faults = variable("GPUSIM_FAULT").unwrap_or_default();
        let faults = faults::parse(items(&faults), &models).map_err(|cause| format!("GPUSIM_FAULT: {cause}"))?;
        let gpus = models.into_iter().zip(faults).enumerate();
        let gpus: Vec<_> = gpus.map(|(index, (model, faults))| Gpu::new(index, model, faults)).collect();
        let visible = match variable("CUDA_VISIBLE_DEVICES") {
            Some(list) => visible_devices(&list, &gpus),
            None => (0..gpus.len()).collect(),
        };
        Ok(Self { gpus, visible })
    }
}

fn variable(name: &str) -> Option<String> {
    env::var_os(name).map(|value| value.to_string_lossy().into_owned())
}

fn items(list: &str) -> impl Iterator<Item = &str> {
    list.split(',').map(str::trim).filter(|item| !item.is_empty())
}

/// Indices or UUID prefixes. As in CUDA, the list ends at its first invalid entry, and a repeat empties it.
fn visible_devices(list: &str, gpus: &[Gpu]) -> Vec<usize> {
    let find = |item: &str| {
        let names = |gpu: &Gpu| item.parse() == Ok(gpu.index) || (item.len() > 4 && gpu.uuid_text().starts_with(item));
        gpus.iter().position(names)
    };
    let visible: Vec<_> = items(list).map_while(find).collect();
    let repeats = visible.iter().enumerate().any(|(position, index)| visible[..position].contains(index));
    if repeats { Vec::new() } else { visible }
}
