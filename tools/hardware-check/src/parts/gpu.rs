//! Lists the GPUs, and checks that the runtime loads the libraries that the report names.

use anyhow::{Context, Result, bail};
use shardwright_kernels::cuda::GpuInfo;

use crate::figures;
use crate::libraries::{CUBLAS, CUBLAS_LT, LibrarySpec, NCCL, NVRTC, loaded_file, mapped_files};

pub fn describe(gpus: &[GpuInfo]) -> Result<()> {
    let name = |gpu: &GpuInfo| format!("{}, sm_{}, {}", gpu.name, gpu.compute, gpu.memory);
    gpus.iter().for_each(|gpu| println!("{}: {}", gpu.uuid, name(gpu)));
    figures::note("GPU", &format!("{}; the first of {}", name(gpus.first().context("there is no GPU")?), gpus.len()))?;
    // Load all before returning an error, so that every library's note is correct.
    [NVRTC, CUBLAS, CUBLAS_LT, NCCL].map(|wanted| load(&wanted)).into_iter().collect()
}

fn load(wanted: &LibrarySpec) -> Result<()> {
    // `file()` loads the library as a side effect.
    let (title, name, chosen) = (wanted.title, wanted.library.file(), wanted.chosen());
    if !chosen.as_ref().is_some_and(|file| mapped_files().contains(file)) {
        let loaded = loaded_file(wanted.stem);
        figures::note(title, &loaded.as_ref().map_or("absent".to_owned(), |file| file.display().to_string()))?;
        if let Some(chosen) = chosen {
            bail!("the {title} that was found does not load: {}", chosen.display());
        }
        if loaded.is_none() {
            return Ok(());
        }
    }
    wanted.library.probe()?;
    println!("{title} is loaded as {name}, with all {} functions that are called", wanted.library.symbols().len());
    Ok(())
}
