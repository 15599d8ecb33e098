//! Reads an MPS client's memory limit from the environment. CUDA's total memory does not reflect it.

use shardwright_kernels::cuda::GpuInfo;
use shardwright_planner::Bytes;

const VARIABLE: &str = "CUDA_MPS_PINNED_DEVICE_MEM_LIMIT";

/// For each GPU, in CUDA's order: its limit, if that is less than its memory.
pub fn mps_limits(gpus: &[GpuInfo]) -> Vec<Option<Bytes>> {
    let text = std::env::var(VARIABLE).unwrap_or_default();
    let entries = parse(&text).unwrap_or_else(|| {
        tracing::warn!("{VARIABLE} is not of the form 0=8G,1=512M, so only a limit that CUDA shows will count");
        Vec::new()
    });
    let limit = |(ordinal, gpu): (usize, &GpuInfo)| {
        let named = entries.iter().filter(|(device, _)| names(device, ordinal, &gpu.uuid));
        named.map(|(_, limit)| *limit).min().filter(|limit| *limit < gpu.memory)
    };
    gpus.iter().enumerate().map(limit).collect()
}

/// A device is named by its ordinal, or by the start of its UUID.
fn names(device: &str, ordinal: usize, uuid: &str) -> bool {
    device.parse() == Ok(ordinal) || (device.len() > "GPU-".len() && uuid.starts_with(device))
}

fn parse(text: &str) -> Option<Vec<(&str, Bytes)>> {
    let entries = text.split(',').filter(|entry| !entry.trim().is_empty());
    entries.map(|entry| entry.split_once('=').and_then(|(device, size)| Some((device.trim(), amount(size)?)))).collect()
}

fn amount(text: &str) -> Option<Bytes> {
    let text = text.trim().to_ascii_uppercase();
    let (count, unit) = text.split_at(text.find(|letter: char| !letter.is_ascii_digit())?);
    let shift = match unit {
        "M" | "MB" => 20,
        "G" | "GB" => 30,
        _ => return None,
    };
    Some(Bytes(count.parse().ok()?) * (1 << shift))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn limits_are_read_as_nvidia_writes_them() {
        assert_eq!(parse("0=1G, GPU-7ce2=512MB"), Some(vec![("0", Bytes::mib(1024)), ("GPU-7ce2", Bytes::mib(512))]));
        assert_eq!(parse(""), Some(Vec::new()));
        for malformed in ["8G", "0=", "0=G", "0=8", "0=1.5G", "0=8é", "0=99999999999999999999G"] {
            assert_eq!(parse(malformed), None, "{malformed}");
        }
        let names_the_second = |device| names(device, 1, "GPU-7ce23cd8");
        assert_eq!(["1", "GPU-7ce2", "0", "GPU-8", ""].map(names_the_second), [true, true, false, false, false]);
    }
}
