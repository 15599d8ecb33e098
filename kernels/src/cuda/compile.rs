//! Compiles the embedded kernels with NVRTC, so that building needs no CUDA toolkit.

use std::collections::BTreeMap;
use std::ffi::{CStr, CString, c_char};
use std::io::Write;
use std::path::{Path, PathBuf};
use std::ptr::null_mut;
use std::sync::{Arc, Mutex, OnceLock, PoisonError};

use cudarc::nvrtc::sys::nvrtcProgram;
use sha2::{Digest, Sha256};

use super::library::{Library, call};
use super::variant::Variant;
use super::{overrides, recurrent_variant};
use crate::{BLOCK, Dtype, Element, Error, FUTURE_TOKEN, MASKED_LOGIT, MAX_EXPERTS, MAX_HEAD_DIM, Result};

macro_rules! embedded {
    ($($file:literal),+) => { &[$(($file, include_str!(concat!("kernels/", $file)))),+] };
}

#[rustfmt::skip]
const FILES: &[(&str, &str)] = embedded![
    "attention.cuh", "common.cuh", "draws.cuh", "flash_stage.cuh", "flash_tile.cuh", "fp8.cuh", "kv_cache.cuh",
    "overlap.cuh", "packed.cuh", "product.cuh", "rms.cuh", "rope.cuh", "routing.cuh", "scan.cuh", "scan_chunk.cuh",
    "state_slots.cuh", "tensor_core.cuh", "vector.cuh", "weights.cuh",
    "activate.cu", "attend.cu", "batched_matmul.cu", "causal_conv.cu", "copy_blocks.cu", "copy_columns.cu", "embed.cu",
    "experts.cu", "flash.cu", "gated_norm.cu", "latent_rotate.cu", "layer_norm.cu", "logits.cu", "lora.cu",
    "matmul.cu", "norm.cu", "pool.cu", "rotate.cu", "route.cu", "sample.cu", "scan_chunks.cu", "scan_decode.cu",
    "scan_prepare.cu", "sum.cu"
];

/// The compiled kernels.
#[derive(Debug, PartialEq, Eq)]
pub struct Program {
    pub cubin: Vec<u8>,
    /// Ends with a NUL.
    pub ptx: Vec<u8>,
}

impl Program {
    /// The name and text of each file, with the edits in `SHARDWRIGHT_KERNEL_SOURCES`.
    pub fn sources() -> Result<Vec<(&'static str, String)>> {
        let mut sources: Vec<_> = FILES.iter().map(|(name, text)| (*name, (*text).to_owned())).collect();
        overrides::replace_sources(&mut sources).map(|()| sources)
    }

    /// Also returns the assembler's report of registers and spills.
    pub fn compile(variant: Variant) -> Result<(Self, String)> {
        let options = options(variant)?;
        let unit = Unit::new()?;
        let options: Vec<CString> = options.iter().map(|option| c_string(option)).collect();
        // SAFETY: the program is alive, the options outlive the call, and each buffer has the size that NVRTC gave.
        unsafe {
            let compiled = call!(nvrtc::nvrtcCompileProgram(unit.0, options.len() as i32, pointers(&options).as_ptr()));
            let log = fetch(
                |size| call!(nvrtc::nvrtcGetProgramLogSize(unit.0, size)),
                |buffer| call!(nvrtc::nvrtcGetProgramLog(unit.0, buffer)),
            )?;
            let log = CStr::from_bytes_until_nul(&log).unwrap_or_default().to_string_lossy().into_owned();
            compiled.map_err(|error| Error::Compile(format!("{error}\n{log}")))?;
            let cubin = fetch(
                |size| call!(nvrtc::nvrtcGetCUBINSize(unit.0, size)),
                |buffer| call!(nvrtc::nvrtcGetCUBIN(unit.0, buffer)),
            )?;
            let ptx = fetch(
                |size| call!(nvrtc::nvrtcGetPTXSize(unit.0, size)),
                |buffer| call!(nvrtc::nvrtcGetPTX(unit.0, buffer)),
            )?;
            Ok((Self { cubin, ptx }, log))
        }
    }

    /// As [`compile`](Self::compile), through a cache in `$XDG_CACHE_HOME`. A damaged entry is compiled again.
    pub(super) fn cached(variant: Variant) -> Result<Arc<Self>> {
        // The first to ask for a variant compiles it, and the rest wait. Different variants compile side by side.
        type Slot = Arc<OnceLock<Result<Arc<Program>>>>;
        static IN_MEMORY: Mutex<BTreeMap<String, Slot>> = Mutex::new(BTreeMap::new());

        let key = Sha256::digest(format!("{:?} {:?} {:?}", options(variant)?, version()?, Self::sources()?));
        let key = format!("{key:x}");
        let slot = IN_MEMORY.lock().unwrap_or_else(PoisonError::into_inner).entry(key.clone()).or_default().clone();
        slot.get_or_init(|| Self::from_disk_or_compiled(variant, &key).map(Arc::new)).clone()
    }

    fn from_disk_or_compiled(variant: Variant, key: &str) -> Result<Self> {
        let path = cache_folder().map(|folder| folder.join(key));
        if let Some(program) = path.as_ref().and_then(|path| Self::decode(&std::fs::read(path).ok()?)) {
            return Ok(program);
        }
        let (program, _) = Self::compile(variant)?;
        if let Some(Err(error)) = path.map(|path| replace(&path, &program.encode())) {
            tracing::warn!("cannot cache the compiled kernels: {error}");
        }
        Ok(program)
    }

    fn encode(&self) -> Vec<u8> {
        let body = [&(self.cubin.len() as u64).to_le_bytes()[..], &self.cubin, &self.ptx].concat();
        [&Sha256::digest(&body)[..], &body].concat()
    }

    fn decode(entry: &[u8]) -> Option<Self> {
        let (_, body) =
            entry.split_first_chunk::<32>().filter(|(digest, body)| Sha256::digest(body)[..] == digest[..])?;
        let (cubin_bytes, both) = body.split_first_chunk()?;
        let (cubin, ptx) = both.split_at_checked(u64::from_le_bytes(*cubin_bytes) as usize)?;
        Some(Self { cubin: cubin.to_vec(), ptx: ptx.to_vec() })
    }
}

fn options(variant: Variant) -> Result<Vec<String>> {
    Library::Nvrtc.probe()?;
    let Variant { compute, precision, .. } = variant;
    let mut count = 0;
    // SAFETY: NVRTC is loaded, and the list has the length that it gave.
    let known = unsafe {
        call!(nvrtc::nvrtcGetNumSupportedArchs(&mut count))?;
        let mut known = vec![0; count as usize];
        call!(nvrtc::nvrtcGetSupportedArchs(known.as_mut_ptr()))?;
        known
    };
    let architecture = known.into_iter().filter(|known| *known as u32 <= compute).max();
    let architecture = architecture.ok_or_else(|| Error::Compile(format!("it does not support sm_{compute}")))?;
    let mut options = vec![
        format!("--gpu-architecture=sm_{architecture}"),
        "--std=c++17".to_owned(),
        "--ptxas-options=-v".to_owned(),
        format!("-DBF16={}", u8::from(precision.dtype == Dtype::Bf16)),
        format!("-DFP8_CACHE={}", u8::from(precision.kv_cache_element() == Element::Fp8)),
        format!("-DBLOCK_TOKENS={BLOCK}u"),
        format!("-DMAX_HEAD_DIM={MAX_HEAD_DIM}u"),
        format!("-DMAX_EXPERTS={MAX_EXPERTS}u"),
        format!("-DFUTURE_TOKEN={FUTURE_TOKEN}u"),
        format!("-DMASKED_LOGIT={MASKED_LOGIT:e}f"),
    ];
    options.extend(super::kernel_names::defines(precision.packed_weights));
    let tile_sizes = variant.tile_sizes();
    overrides::check_tile_sizes(&tile_sizes)?;
    let sizes =
        tile_sizes.into_iter().chain(variant.attention().defines()).chain(recurrent_variant::defines(variant.mixers));
    options.extend(sizes.map(|(name, size)| format!("-D{name}={size}u")));
    Ok(options)
}

fn version() -> Result<(i32, i32)> {
    let (mut major, mut minor) = (0, 0);
    // SAFETY: `options` has loaded NVRTC, and both pointers are to live integers.
    unsafe { call!(nvrtc::nvrtcVersion(&mut major, &mut minor)) }?;
    Ok((major, minor))
}

/// One translation unit that includes every file.
struct Unit(nvrtcProgram);

impl Unit {
    fn new() -> Result<Self> {
        let source = c_string(&FILES.iter().map(|(name, _)| format!("#include \"{name}\"\n")).collect::<String>());
        let (names, texts): (Vec<_>, Vec<_>) =
            Program::sources()?.iter().map(|(name, text)| (c_string(name), c_string(text))).unzip();
        let mut program = null_mut();
        // SAFETY: all strings end with a NUL and outlive the call, which copies them.
        unsafe {
            call!(nvrtc::nvrtcCreateProgram(
                &mut program,
                source.as_ptr(),
                c"kernels.cu".as_ptr(),
                names.len() as i32,
                pointers(&texts).as_ptr(),
                pointers(&names).as_ptr(),
            ))
        }?;
        Ok(Self(program))
    }
}

impl Drop for Unit {
    fn drop(&mut self) {
        // SAFETY: the program is alive, and is not used again.
        let _ = unsafe { call!(nvrtc::nvrtcDestroyProgram(&mut self.0)) };
    }
}

fn fetch(size: impl Fn(*mut usize) -> Result<()>, fill: impl Fn(*mut c_char) -> Result<()>) -> Result<Vec<u8>> {
    let mut bytes = 0;
    size(&mut bytes)?;
    let mut buffer = vec![0u8; bytes];
    fill(buffer.as_mut_ptr().cast())?;
    Ok(buffer)
}

fn c_string(text: &str) -> CString {
    CString::new(text).expect("the sources hold no NUL")
}

fn pointers(strings: &[CString]) -> Vec<*const c_char> {
    strings.iter().map(|string| string.as_ptr()).collect()
}

fn cache_folder() -> Option<PathBuf> {
    let configured = std::env::var_os("XDG_CACHE_HOME").filter(|folder| !folder.is_empty()).map(PathBuf::from);
    Some(configured.or_else(|| Some(std::env::home_dir()?.join(".cache")))?.join("shardwright/kernels"))
}

fn replace(path: &Path, contents: &[u8]) -> std::io::Result<()> {
    let folder = path.parent().unwrap_or(path);
    std::fs::create_dir_all(folder)?;
    let mut file = tempfile::NamedTempFile::new_in(folder)?;
    file.write_all(contents)?;
    file.persist(path).map(drop).map_err(|failure| failure.error)
}

#[cfg(test)]
mod tests {
    use super::Program;

    #[test]
    fn a_damaged_cache_entry_is_not_used() {
        let program = Program { cubin: vec![1, 2, 3], ptx: b"ptx\0".to_vec() };
        let mut entry = program.encode();
        assert_eq!(Program::decode(&entry), Some(program));
        assert_eq!(Program::decode(&entry[..entry.len() - 1]), None);
        entry[41] ^= 1;
        assert_eq!(Program::decode(&entry), None);
    }
}
