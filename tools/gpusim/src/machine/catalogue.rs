//! The kinds of GPU that `GPUSIM_DEVICES` can name.

const MAX_GPUS: usize = 64;

pub struct Model {
    short_name: &'static str,
    pub product: &'static str,
    /// The total that NVML and the node's label show.
    pub label_mib: u64,
    /// The total that CUDA sees.
    pub cuda_mib: u64,
    pub sm: u32,
    pub multiprocessors: u32,
}

impl Model {
    const fn new(name: &'static str, product: &'static str, label_mib: u64, cuda_gib: f64, sm: u32, sms: u32) -> Self {
        Self { short_name: name, product, label_mib, cuda_mib: (cuda_gib * 1024.0) as u64, sm, multiprocessors: sms }
    }

    pub fn is_mig_instance(&self) -> bool {
        self.product.contains(" MIG ")
    }

    /// The shared memory that a block can opt in to.
    pub fn max_shared(&self) -> usize {
        let kib = match self.sm {
            75 => 64,
            80 => 163,
            90 | 100 => 227,
            _ => 99,
        };
        kib * 1024
    }
}

static MODELS: [Model; 13] = [
    Model::new("T4", "Tesla T4", 15360, 14.56, 75, 40),
    Model::new("A10", "NVIDIA A10", 23028, 22.06, 86, 72),
    Model::new("A10G", "NVIDIA A10G", 23028, 22.06, 86, 80),
    Model::new("L4", "NVIDIA L4", 23034, 22.03, 89, 58),
    Model::new("L40S", "NVIDIA L40S", 46068, 44.39, 89, 142),
    Model::new("A100-40GB", "NVIDIA A100-SXM4-40GB", 40960, 39.39, 80, 108),
    Model::new("A100-80GB", "NVIDIA A100-SXM4-80GB", 81920, 79.15, 80, 108),
    Model::new("A100-3g.20gb", "NVIDIA A100-SXM4-40GB MIG 3g.20gb", 19968, 19.5, 80, 42),
    Model::new("H100", "NVIDIA H100 80GB HBM3", 81559, 79.19, 90, 132),
    Model::new("H200", "NVIDIA H200", 143771, 139.7, 90, 132),
    Model::new("B200", "NVIDIA B200", 183359, 178.3, 100, 148),
    Model::new("RTX4090", "NVIDIA GeForce RTX 4090", 24564, 23.51, 89, 128),
    Model::new("RTX5090", "NVIDIA GeForce RTX 5090", 32607, 31.3, 120, 170),
];

/// Reads groups such as `4xA10G` or `H100`, and gives a model for each GPU.
pub fn parse<'a>(groups: impl Iterator<Item = &'a str>) -> Result<Vec<&'static Model>, String> {
    let mut gpus = Vec::new();
    for group in groups {
        let counted = group.split_once('x').and_then(|(count, name)| Some((count.parse::<usize>().ok()?, name)));
        let (count, name) = counted.unwrap_or((1, group));
        let model = MODELS.iter().find(|model| model.short_name.eq_ignore_ascii_case(name)).ok_or_else(|| {
            let names: Vec<_> = MODELS.iter().map(|model| model.short_name).collect();
            format!("`{group}` is not COUNTxNAME, with a NAME among {}", names.join(", "))
        })?;
        if count > MAX_GPUS - gpus.len() {
            return Err(format!("`{group}` makes more than {MAX_GPUS} GPUs"));
        }
        gpus.extend(std::iter::repeat_n(model, count));
    }
    Ok(gpus)
}
