//! The GPUs of the clouds' instance types. `instance_types.csv` lists them, with its sources.

use std::sync::LazyLock;

use super::{Node, Platform};

/// Every cloud sets this label, and every autoscaler knows it before the node exists.
pub const LABEL: &str = "node.kubernetes.io/instance-type";

const TABLE: &str = include_str!("instance_types.csv");

#[derive(Debug)]
pub struct InstanceType {
    pub cloud: Platform,
    pub name: &'static str,
    /// The planner's short name.
    pub gpu: &'static str,
    pub count: u32,
}

pub fn all() -> &'static [InstanceType] {
    static ALL: LazyLock<Vec<InstanceType>> = LazyLock::new(|| rows().filter_map(parse).collect());
    &ALL
}

/// Case is ignored, because Azure takes a size in any case, and labels the node with it as it was typed.
pub fn of(node: &Node) -> Option<&'static InstanceType> {
    let name = node.label(LABEL)?;
    all().iter().find(|known| known.name.eq_ignore_ascii_case(name))
}

fn rows() -> impl Iterator<Item = &'static str> {
    TABLE.lines().filter(|line| !line.is_empty() && !line.starts_with('#'))
}

fn parse(row: &'static str) -> Option<InstanceType> {
    let [cloud, name, gpu, count] = Vec::from_iter(row.split(',')).try_into().ok()?;
    let cloud = match cloud {
        "aws" => Platform::Aws,
        "azure" => Platform::Azure,
        "google" => Platform::Google,
        _ => return None,
    };
    Some(InstanceType { cloud, name, gpu, count: count.parse().ok()? })
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use shardwright_planner::Gpu;

    use super::*;

    #[test]
    fn every_row_names_a_new_type_and_a_gpu_that_the_planner_knows() {
        let mut names = BTreeSet::new();
        for row in rows() {
            let known = parse(row).expect(row);
            assert_eq!(Gpu::short_name(known.gpu), Some(known.gpu), "{row}");
            assert!(known.count > 0 && names.insert(known.name.to_lowercase()), "{row}");
        }
    }
}
