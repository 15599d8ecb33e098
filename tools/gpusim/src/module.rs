//! Loading PTX into a context.

use std::collections::HashMap;

use crate::MIB;
use crate::device::Device;
use crate::handles::Handle;
use crate::isa;
use crate::machine::{Charge, Gpu};
use crate::ptx::{self, Space};
use crate::status::{Result, Status, require};

/// The PTX version of CUDA 13.5, which the driver claims to be.
const NEWEST_PTX: (u32, u32) = (9, 5);
const CODE_BYTES: u64 = 2 * MIB;

pub struct Module {
    functions: HashMap<String, Handle>,
    /// The device address of each `.global` and `.const` variable.
    variables: HashMap<String, u64>,
    _code: Charge,
}

impl Module {
    pub fn load(device: &Device, text: &str) -> Result<Self> {
        let source = ptx::parse(text)?;
        check_compatible(&source, device.gpu)?;
        let code = device.gpu.charge("a module", CODE_BYTES)?;
        let mut module = Self { functions: HashMap::new(), variables: HashMap::new(), _code: code };
        module.populate(device, &source).inspect_err(|_| module.unload(device))?;
        Ok(module)
    }

    pub fn function(&self, name: &str) -> Result<Handle> {
        let function = self.functions.get(name).copied();
        function.ok_or_else(|| Status::NotFound.because(format_args!("the module has no kernel `{name}`")))
    }

    pub fn unload(&self, device: &Device) {
        // The caller never learns a variable's address and cannot remove a function, so both are still there.
        for &function in self.functions.values() {
            let _ = device.functions.remove(function);
        }
        for &address in self.variables.values() {
            let _ = device.heap.lock().free(address);
        }
    }

    fn populate(&mut self, device: &Device, source: &ptx::Module) -> Result {
        for variable in source.variables.iter().filter(|variable| variable.space == Space::Global) {
            let mut heap = device.heap.lock();
            let address = heap.allocate(device.gpu, variable.size)?;
            self.variables.insert(variable.name.to_owned(), address);
            heap.fill(address, variable.size, 0)?;
            heap.write(address, variable.initial.len())?.copy_from_slice(&variable.initial);
        }
        for entry in &source.entries {
            let kernel = isa::decode(source, entry, &self.variables)?;
            self.functions.insert(entry.name.to_owned(), device.functions.insert(kernel));
        }
        Ok(())
    }
}

fn check_compatible(source: &ptx::Module, gpu: &Gpu) -> Result {
    let (major, minor) = source.version;
    require!(source.version <= NEWEST_PTX, UnsupportedPtxVersion, "PTX {major}.{minor} is newer than the driver");
    let (target, sm) = (source.target, gpu.model.sm);
    let runs = if source.target_is_exact { target == sm } else { target <= sm };
    require!(runs, InvalidPtx, "PTX for sm_{target} does not run on GPU {}, which is sm_{sm}", gpu.index);
    Ok(())
}
