//! Finds NVIDIA's libraries in a toolkit or in pip's packages, and symlinks them so that the runtime loads those
//! copies.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use glob::{Pattern, glob};
use shardwright_kernels::cuda::Library;

/// The environment variable that tells a check's process the folder of the symlinks.
pub const LINKS: &str = "HARDWARE_CHECK_LINKS";
/// Where libraries lie under a root. pip has `nvidia/cublas/lib` and the like for CUDA 12, and `nvidia/cu13/lib`.
const LAYOUTS: [&str; 7] =
    ["", "lib64", "lib", "lib/*-linux-gnu", "targets/*/lib", "nvidia/*/lib", "lib/python3*/*-packages/nvidia/*/lib"];
const OLDEST_CUDA: u32 = 12;

pub struct LibrarySpec {
    pub title: &'static str,
    pub library: Library,
    pub stem: &'static str,
    /// A glob of the libraries that this one loads. The loader looks for them beside the symlink, not its target.
    companions: Option<&'static str>,
    /// The version in its file name, if that is not CUDA's major version.
    own_version: Option<u32>,
}

pub const NVRTC: LibrarySpec = LibrarySpec {
    title: "NVRTC",
    library: Library::Nvrtc,
    stem: "libnvrtc.so",
    companions: Some("libnvrtc-builtins.so.*"),
    own_version: None,
};
pub const CUBLAS: LibrarySpec = LibrarySpec {
    title: "cuBLAS",
    library: Library::Cublas,
    stem: "libcublas.so",
    companions: None,
    own_version: None,
};
pub const CUBLAS_LT: LibrarySpec =
    LibrarySpec { title: "cuBLASLt", library: Library::CublasLt, stem: "libcublasLt.so", ..CUBLAS };
pub const NCCL: LibrarySpec =
    LibrarySpec { title: "NCCL", library: Library::Nccl, stem: "libnccl.so", companions: None, own_version: Some(2) };

impl LibrarySpec {
    /// The first copy under `roots` that works with a driver for CUDA `newest`.
    pub fn find(&self, roots: &[PathBuf], newest: u32) -> Option<PathBuf> {
        let versions = self.own_version.map_or(OLDEST_CUDA..=newest, |version| version..=version);
        let names: Vec<String> = versions.rev().map(|version| format!("{}.{version}", self.stem)).collect();
        let mut folders = roots.iter().flat_map(|root| LAYOUTS.iter().flat_map(|layout| matches(root, layout)));
        folders.find_map(|folder| {
            // Use the unversioned name only if it stands alone. Otherwise it may link to an unsuitable version.
            let is_bare = matches(&folder, &format!("{}.*", self.stem)).is_empty();
            let mut usable = names.iter().map(String::as_str).chain(is_bare.then_some(self.stem));
            usable.find_map(|name| Some(folder.join(name)).filter(|file| file.is_file() && !folder.ends_with("stubs")))
        })
    }

    /// Links `file` under its own name, and under the name that the runtime tries first. Without the second link, any
    /// CUDA 12 copy on the system would be loaded instead.
    pub fn link(&self, file: &Path, links: &Path) -> Result<()> {
        let companions = file.parent().zip(self.companions).map(|(folder, pattern)| matches(folder, pattern));
        for each in companions.unwrap_or_default().iter().map(PathBuf::as_path).chain([file]) {
            link(each, &links.join(each.file_name().unwrap_or_default()))?;
        }
        if file.ends_with(self.first_name()) { Ok(()) } else { link(file, &links.join(self.first_name())) }
    }

    /// In a check's process: the file that the main process chose, if it found one.
    pub fn chosen(&self) -> Option<PathBuf> {
        Path::new(&std::env::var_os(LINKS)?).join(self.first_name()).canonicalize().ok()
    }

    fn first_name(&self) -> String {
        format!("{}.{}", self.stem, self.own_version.unwrap_or(OLDEST_CUDA))
    }
}

/// cuBLAS needs the cuBLASLt of the same release, so only the one in its folder is used.
pub fn cublas_lt_beside(cublas: &Path) -> Option<PathBuf> {
    let name = cublas.file_name()?.to_str()?.replace(CUBLAS.stem, CUBLAS_LT.stem);
    Some(cublas.with_file_name(name)).filter(|file| file.is_file())
}

pub fn link(file: &Path, name: &Path) -> Result<()> {
    symlink(std::path::absolute(file)?, name).with_context(|| format!("cannot link {}", name.display()))
}

/// Every file that this process has mapped.
pub fn mapped_files() -> Vec<PathBuf> {
    let maps = std::fs::read("/proc/self/maps").unwrap_or_default();
    let paths = maps.split(|byte| *byte == b'\n').filter_map(|line| {
        let start = line.iter().position(|byte| *byte == b'/')?;
        Some(PathBuf::from(OsStr::from_bytes(&line[start..])))
    });
    paths.collect()
}

/// The library of this process whose file's name starts with `stem`.
pub fn loaded_file(stem: &str) -> Option<PathBuf> {
    mapped_files()
        .into_iter()
        .find(|file| file.file_name().is_some_and(|name| name.as_bytes().starts_with(stem.as_bytes())))
}

/// Globs `pattern` under `folder`. Special characters in `folder` are escaped.
pub fn matches(folder: &Path, pattern: &str) -> Vec<PathBuf> {
    let pattern = Path::new(&Pattern::escape(&folder.to_string_lossy())).join(pattern);
    glob(&pattern.to_string_lossy()).into_iter().flatten().flatten().collect()
}

#[cfg(test)]
mod tests {
    use tempfile::TempDir;

    use super::*;

    fn root_with(files: &[&str]) -> TempDir {
        let root = TempDir::with_prefix("odd [name]").unwrap();
        for file in files.iter().map(|file| root.path().join(file)) {
            std::fs::create_dir_all(file.parent().unwrap()).unwrap();
            std::fs::write(file, "").unwrap();
        }
        root
    }

    #[test]
    fn finds_each_layout() {
        for (wanted, file) in [
            (CUBLAS, "lib64/libcublas.so.12"),
            (CUBLAS, "libcublas.so"),
            (CUBLAS, "nvidia/cublas/lib/libcublas.so.12"),
            (NVRTC, "targets/x86_64-linux/lib/libnvrtc.so.13"),
            (NVRTC, "lib/python3.11/site-packages/nvidia/cuda_nvrtc/lib/libnvrtc.so.12"),
            (NVRTC, "lib/python3.12/dist-packages/nvidia/cu13/lib/libnvrtc.so.13"),
            (NCCL, "lib/python3.12/site-packages/nvidia/nccl/lib/libnccl.so.2"),
            (NCCL, "lib/x86_64-linux-gnu/libnccl.so.2"),
        ] {
            let root = root_with(&[file]);
            assert_eq!(wanted.find(&[root.path().into()], 13), Some(root.path().join(file)));
        }
    }

    #[test]
    fn passes_over_stubs_and_what_the_driver_cannot_run() {
        let toolkit = root_with(&["lib64/libcublas.so.13", "lib64/libcublas.so", "lib64/stubs/libcublas.so"]);
        let pip = root_with(&["lib/libcublas.so.11", "nvidia/cublas/lib/libcublas.so.12"]);
        let roots = [toolkit.path().join("lib64/stubs"), toolkit.path().into(), pip.path().into()];
        assert_eq!(CUBLAS.find(&roots, 13), Some(toolkit.path().join("lib64/libcublas.so.13")));
        assert_eq!(CUBLAS.find(&roots, 12), Some(pip.path().join("nvidia/cublas/lib/libcublas.so.12")));
        assert_eq!(NCCL.find(&roots, 13), None);
    }

    #[test]
    fn a_cuda_13_copy_and_its_cublas_lt_are_linked_under_the_names_that_are_tried_first() {
        let root = root_with(&["libcublas.so.13", "libcublasLt.so.12", "libcublasLt.so.13"]);
        let (cublas, links) = (root.path().join("libcublas.so.13"), TempDir::new().unwrap());
        CUBLAS.link(&cublas, links.path()).unwrap();
        CUBLAS_LT.link(&cublas_lt_beside(&cublas).unwrap(), links.path()).unwrap();
        for (stem, version) in [CUBLAS.stem, CUBLAS_LT.stem].into_iter().flat_map(|stem| [(stem, 12), (stem, 13)]) {
            let target = links.path().join(format!("{stem}.{version}")).read_link().unwrap();
            assert_eq!(target, root.path().join(format!("{stem}.13")));
        }
    }
}
