//! Finds NVIDIA's libraries in a toolkit or in pip's packages, and links them under the names that cudarc tries.

use std::ffi::OsStr;
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use glob::{Pattern, glob};

/// Where libraries lie under a root. pip has `nvidia/cublas/lib` and the like for CUDA 12, and `nvidia/cu13/lib`.
const LAYOUTS: [&str; 7] =
    ["", "lib64", "lib", "lib/*-linux-gnu", "targets/*/lib", "nvidia/*/lib", "lib/python3*/*-packages/nvidia/*/lib"];
const OLDEST_CUDA: u32 = 12;

pub struct Wanted {
    pub title: &'static str,
    stem: &'static str,
    /// What it loads in turn. The loader looks for these beside the link, and not beside the file.
    companions: Option<&'static str>,
    /// The version in its file name, unless that is CUDA's.
    own_version: Option<u32>,
}

pub const NVRTC: Wanted =
    Wanted { title: "NVRTC", stem: "libnvrtc.so", companions: Some("libnvrtc-builtins.so.*"), own_version: None };
pub const CUBLAS: Wanted =
    Wanted { title: "cuBLAS", stem: "libcublas.so", companions: Some("libcublasLt.so.*"), own_version: None };
pub const NCCL: Wanted = Wanted { title: "NCCL", stem: "libnccl.so", companions: None, own_version: Some(2) };

impl Wanted {
    /// The first under `roots` that a driver for CUDA `newest` can run.
    pub fn find(&self, roots: &[PathBuf], newest: u32) -> Option<PathBuf> {
        let versions = self.own_version.map_or(OLDEST_CUDA..=newest, |version| version..=version);
        let names: Vec<String> = versions.rev().map(|version| format!("{}.{version}", self.stem)).collect();
        let mut folders = roots.iter().flat_map(|root| LAYOUTS.iter().flat_map(|layout| matches(root, layout)));
        folders.find_map(|folder| {
            // Beside a version that does not suit, the bare name is just a link to it.
            let is_bare = matches(&folder, &format!("{}.*", self.stem)).is_empty();
            let mut usable = names.iter().map(String::as_str).chain(is_bare.then_some(self.stem));
            usable.find_map(|name| Some(folder.join(name)).filter(|file| file.is_file() && !folder.ends_with("stubs")))
        })
    }

    pub fn link(&self, file: &Path, links: &Path) -> Result<()> {
        let link = |file: &Path, name: &OsStr| {
            symlink(std::path::absolute(file)?, links.join(name)).with_context(|| format!("cannot link {name:?}"))
        };
        let companions = file.parent().zip(self.companions).map(|(folder, pattern)| matches(folder, pattern));
        for companion in companions.unwrap_or_default() {
            link(&companion, companion.file_name().unwrap_or_default())?;
        }
        link(file, self.stem.as_ref())
    }
}

/// What `pattern` matches under `folder`, whose own name is taken literally.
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
    fn links_the_bare_name_and_the_companions() {
        let (root, links) = (root_with(&["libcublas.so.13", "libcublasLt.so.13"]), TempDir::new().unwrap());
        CUBLAS.link(&root.path().join("libcublas.so.13"), links.path()).unwrap();
        for (name, file) in [("libcublas.so", "libcublas.so.13"), ("libcublasLt.so.13", "libcublasLt.so.13")] {
            assert_eq!(links.path().join(name).read_link().unwrap(), root.path().join(file));
        }
    }
}
