//! Detects what the host has: a driver, CUDA's libraries, and perhaps Python and compute-sanitizer.

use std::env::{join_paths, split_paths, var_os};
use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::Duration;

use anyhow::{Result, ensure};

use crate::arguments::Arguments;
use crate::driver::Driver;
use crate::findings::Findings;
use crate::libraries::{CUBLAS, CUBLAS_LT, NCCL, NVRTC, cublas_lt_beside, link, matches};
use crate::process;

const ROOT_VARIABLES: [&str; 5] = ["LD_LIBRARY_PATH", "CUDA_HOME", "CUDA_PATH", "VIRTUAL_ENV", "CONDA_PREFIX"];
/// Globs for where CUDA is usually installed: these under `/`, and `HOME_ROOTS` under the home folder.
const USUAL_ROOTS: [&str; 6] = ["usr/local/cuda", "usr/local/cuda-*", "usr/local", "usr", "opt/*", "*venv"];
const HOME_ROOTS: [&str; 3] = [".local", "*venv", "*conda*"];
const SANITIZER: &str = "compute-sanitizer";

pub struct Host {
    pub is_simulated: bool,
    pub has_python: bool,
    pub sanitizer: Option<PathBuf>,
    /// `LD_LIBRARY_PATH` for our programs.
    pub library_path: OsString,
}

/// Symlinks the libraries into the folder `links`, and notes in `findings` what was found or is missing.
pub fn detect_host(arguments: &Arguments, links: &Path, findings: &mut Findings) -> Result<Host> {
    let driver = Driver::load()?;
    let kind = if driver.is_simulated { "SIMULATED" } else { "real" };
    findings.note("Driver", format!("{kind}, for CUDA {}.{}", driver.major, driver.minor));
    findings.is_simulated = driver.is_simulated;
    if let Some(file) = &driver.file {
        // The bandwidth check calls the driver through cudarc, whose loader tries this name first.
        link(file, &links.join("libcuda.so"))?;
    }

    let roots = roots(arguments);
    let [nvrtc, cublas, nccl] = [NVRTC, CUBLAS, NCCL].map(|wanted| wanted.find(&roots, driver.major));
    let cublas_lt = cublas.as_deref().and_then(cublas_lt_beside);
    for (wanted, file) in [(NVRTC, &nvrtc), (CUBLAS, &cublas), (CUBLAS_LT, &cublas_lt), (NCCL, &nccl)] {
        findings.note(wanted.title, place(file.as_deref()));
        file.iter().try_for_each(|file| wanted.link(file, links))?;
    }
    ensure!(
        nvrtc.is_some() && cublas.is_some(),
        "NVRTC and cuBLAS are needed, of CUDA 12 or later but no newer than the driver; --search can name their place"
    );

    // The real tool cannot attach to the simulator.
    let sanitizer = arguments.sanitizer.clone().or_else(|| find_sanitizer(&roots).filter(|_| !driver.is_simulated));
    findings.note(SANITIZER, place(sanitizer.as_deref()));
    let library_path = join_paths([links.to_owned()].into_iter().chain(folders_in("LD_LIBRARY_PATH")))?;
    Ok(Host { is_simulated: driver.is_simulated, has_python: is_program(&arguments.python), sanitizer, library_path })
}

/// The folders in which to look for CUDA. The user's choices come first.
fn roots(arguments: &Arguments) -> Vec<PathBuf> {
    let mut roots = arguments.search.clone();
    roots.extend(ROOT_VARIABLES.into_iter().flat_map(folders_in));
    roots.extend(python_packages(&arguments.python));
    roots.extend(USUAL_ROOTS.into_iter().flat_map(|pattern| matches(Path::new("/"), pattern)));
    if let Some(home) = std::env::home_dir() {
        roots.extend(HOME_ROOTS.into_iter().flat_map(|pattern| matches(&home, pattern)));
    }
    roots
}

fn python_packages(python: &Path) -> Vec<PathBuf> {
    let mut ask = Command::new(python);
    ask.args(["-c", r"import sys; print(*filter(None, sys.path), sep='\n')"]);
    let answer = process::run(&ask, Duration::from_secs(10)).ok().filter(|ended| ended.failure.is_none());
    answer.iter().flat_map(|ended| ended.output.lines()).map(PathBuf::from).collect()
}

/// Whether it exists, not whether it works.
fn is_program(name: &Path) -> bool {
    let is_path = name.components().count() > 1;
    if is_path { name.is_file() } else { folders_in("PATH").iter().any(|folder| folder.join(name).is_file()) }
}

fn find_sanitizer(roots: &[PathBuf]) -> Option<PathBuf> {
    let in_toolkits = roots.iter().flat_map(|root| [root.join("bin"), root.join("nvidia/cu13/bin")]);
    folders_in("PATH").into_iter().chain(in_toolkits).map(|folder| folder.join(SANITIZER)).find(|file| file.is_file())
}

fn folders_in(variable: &str) -> Vec<PathBuf> {
    split_paths(&var_os(variable).unwrap_or_default()).filter(|folder| !folder.as_os_str().is_empty()).collect()
}

fn place(file: Option<&Path>) -> String {
    file.map_or("absent".to_owned(), |file| file.display().to_string())
}
