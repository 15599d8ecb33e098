//! The hardware that a plan is made for, and what is known of GPUs by name.

use crate::Bytes;

/// The kernels need bf16, which came with Ampere.
pub(crate) const OLDEST_COMPUTE: u32 = 80;

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Hardware {
    Cpu,
    Gpus(GpuNode),
}

/// The identical GPUs of one node. A replica never spans nodes.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct GpuNode {
    pub gpu: Gpu,
    pub count: u32,
}

/// One GPU.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Gpu {
    pub product: String,
    /// What CUDA can see, which is less than a node's label says.
    pub memory: Bytes,
    /// Compute capability as in `sm_86`, if known.
    pub compute: Option<u32>,
}

struct Known {
    name: &'static str,
    product: &'static str,
    /// A product is this GPU if it has all these words. The first match wins.
    words: &'static [&'static str],
    label_mib: u64,
    compute: u32,
}

const fn known(name: &'static str, product: &'static str, words: &'static [&'static str], mib: u64, sm: u32) -> Known {
    Known { name, product, words, label_mib: mib, compute: sm }
}

/// The memory is what `nvidia-smi` shows, which is also what the node's label says.
const KNOWN: &[Known] = &[
    known("A10G", "NVIDIA-A10G", &["A10G"], 23028, 86),
    known("A10", "NVIDIA-A10", &["A10"], 23028, 86),
    known("L4", "NVIDIA-L4", &["L4"], 23034, 89),
    known("L40S", "NVIDIA-L40S", &["L40S"], 46068, 89),
    known("A100-80GB", "NVIDIA-A100-80GB", &["A100", "80GB"], 81920, 80),
    known("A100-40GB", "NVIDIA-A100-40GB", &["A100"], 40960, 80),
    known("H100-NVL", "NVIDIA-H100-NVL", &["H100", "NVL"], 95830, 90),
    known("H100-PCIe", "NVIDIA-H100-PCIe", &["H100", "PCIE"], 81559, 90),
    known("H100", "NVIDIA-H100", &["H100"], 81559, 90),
    known("H200", "NVIDIA-H200", &["H200"], 143771, 90),
    known("GH200", "NVIDIA-GH200-480GB", &["GH200"], 97871, 90),
    known("B200", "NVIDIA-B200", &["B200"], 183359, 100),
    known("GB200", "NVIDIA-GB200", &["GB200"], 189471, 100),
    known("B300", "NVIDIA-B300-SXM6-AC", &["B300"], 275040, 103),
    known("GB300", "NVIDIA-GB300", &["GB300"], 284208, 103),
    known("RTX-PRO-4500", "NVIDIA-RTX-PRO-4500-Blackwell", &["RTX", "PRO", "4500"], 32623, 120),
    known("RTX-PRO-6000", "NVIDIA-RTX-PRO-6000-Blackwell-Server-Edition", &["RTX", "PRO", "6000"], 97887, 120),
    known("RTX4090", "NVIDIA-GeForce-RTX-4090", &["RTX", "4090"], 24564, 89),
    known("RTX5090", "NVIDIA-GeForce-RTX-5090", &["RTX", "5090"], 32607, 120),
    // Listed so that they are refused by name.
    known("T4", "Tesla-T4", &["T4"], 15360, 75),
    known("V100", "Tesla-V100", &["V100"], 16384, 70),
    known("P100", "Tesla-P100", &["P100"], 16384, 60),
    known("T4G", "NVIDIA-T4G", &["T4G"], 15360, 75),
    known("P40", "Tesla-P40", &["P40"], 23040, 61),
    known("P4", "Tesla-P4", &["P4"], 7680, 61),
    known("M60", "Tesla-M60", &["M60"], 7680, 52),
    known("K80", "Tesla-K80", &["K80"], 11441, 37),
];

/// Further short names, each with the one that it stands for.
const ALIASES: [(&str, &str); 2] = [("H100-SXM", "H100"), ("H200-SXM", "H200")];

impl Gpu {
    /// Looks up a short name such as `A10G`, or a product label such as `NVIDIA-A100-SXM4-80GB`.
    pub fn known(name: &str) -> Option<Self> {
        let known = find(name)?;
        // A slice or a laptop part has the architecture of its namesake, but not the memory.
        let is_partial = words(name).any(|word| word == "MIG" || word == "LAPTOP" || is_vgpu_profile(&word));
        (!is_partial).then(|| Self::labelled(name, known.label_mib))
    }

    /// A GPU whose memory is given as in the node label `nvidia.com/gpu.memory`: MiB, for one GPU.
    pub fn labelled(name: &str, label_mib: u64) -> Self {
        let known = find(name);
        let product = by_short_name(name).map_or(name, |known| known.product);
        let label = Bytes::mib(label_mib);
        let hidden_from_cuda = Bytes::mib(640).max(Bytes(label.0 / 80));
        Self {
            product: product.to_owned(),
            memory: label - hidden_from_cuda,
            compute: known.map(|known| known.compute),
        }
    }

    /// The short name of the GPU that `name` is, or is a part of.
    pub fn short_name(name: &str) -> Option<&'static str> {
        find(name).map(|known| known.name)
    }

    /// If `name` leaves the memory open, as `A100` does, the short names that it may mean. [`Gpu::known`] takes the
    /// first. Otherwise this is empty.
    pub fn variants(name: &str) -> &'static [&'static str] {
        // `nvidia-tesla-a100` is Google's name for the 40 GB model.
        let is_sized = words(name).any(|word| ["40GB", "TESLA", "MIG"].contains(&word.as_str()));
        let is_open = by_short_name(name).is_none() && Self::short_name(name) == Some("A100-40GB") && !is_sized;
        if is_open { &["A100-40GB", "A100-80GB"] } else { &[] }
    }

    /// The short names of the supported GPUs that [`Gpu::known`] finds.
    pub fn known_names() -> impl Iterator<Item = &'static str> {
        KNOWN.iter().filter(|known| known.compute >= OLDEST_COMPUTE).map(|known| known.name)
    }
}

fn find(name: &str) -> Option<&'static Known> {
    let words: Vec<String> = words(name).collect();
    let has = |wanted: &&str| words.iter().any(|word| word == wanted);
    by_short_name(name).or_else(|| KNOWN.iter().find(|known| known.words.iter().all(has)))
}

/// Case, spaces and dashes make no difference.
fn by_short_name(name: &str) -> Option<&'static Known> {
    fn letters(name: &str) -> impl Iterator<Item = u8> {
        name.bytes().filter(|letter| !b" -_".contains(letter)).map(|letter| letter.to_ascii_uppercase())
    }
    let name = ALIASES.iter().find(|(alias, _)| letters(alias).eq(letters(name))).map_or(name, |(_, name)| name);
    KNOWN.iter().find(|known| letters(known.name).eq(letters(name)))
}

fn words(name: &str) -> impl Iterator<Item = String> {
    name.split(|letter: char| !letter.is_ascii_alphanumeric()).map(str::to_ascii_uppercase)
}

/// As in `NVIDIA-A10-4Q`, where the number is the GiB that the guest gets.
fn is_vgpu_profile(word: &str) -> bool {
    word.strip_suffix(['Q', 'C']).is_some_and(|gib| gib.parse::<u32>().is_ok())
}
