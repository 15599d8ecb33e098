use anyhow::Result;
use shardwright_kernels::cuda::{Library, Program, Variant};
use shardwright_planner::Dtype;

use super::print;

pub fn run() -> Result<()> {
    for library in [Library::Nvrtc, Library::Cublas, Library::Nccl] {
        library.probe()?;
        print(&format!("{}: loaded, with all {} functions that are called", library.file(), library.symbols().len()));
    }
    let (program, _) = Program::compile(Variant { compute: 80, precision: Dtype::Bf16.into(), mixers: 128.into() })?;
    print(&format!("kernels: compiled for sm_80, {} bytes", program.cubin.len()));
    Ok(())
}
