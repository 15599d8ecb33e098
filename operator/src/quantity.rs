//! Kubernetes resource quantities, such as `500m` and `24Gi`.

use std::collections::BTreeMap;

use k8s_openapi::apimachinery::pkg::api::resource::Quantity;

const BINARY: [&str; 6] = ["Ki", "Mi", "Gi", "Ti", "Pi", "Ei"];
const DECIMAL: [(&str, i32); 9] =
    [("n", -9), ("u", -6), ("m", -3), ("k", 3), ("M", 6), ("G", 9), ("T", 12), ("P", 15), ("E", 18)];

/// Amounts by the name of their resource.
pub type Amounts = BTreeMap<String, f64>;

pub fn parse(text: &str) -> Option<f64> {
    let number = |digits: &str| digits.parse::<f64>().ok().filter(|number| number.is_finite());
    let binary =
        BINARY.iter().zip(1..).find_map(|(unit, power)| Some(number(text.strip_suffix(unit)?)? * 1024f64.powi(power)));
    // The unit is parsed as an exponent, so that `100m` and `0.1` give the same float.
    let decimal = || DECIMAL.iter().find_map(|(unit, power)| number(&format!("{}e{power}", text.strip_suffix(unit)?)));
    binary.or_else(|| number(text)).or_else(decimal)
}

pub fn amounts(list: Option<&BTreeMap<String, Quantity>>) -> Amounts {
    list.into_iter().flatten().filter_map(|(name, amount)| Some((name.clone(), parse(&amount.0)?))).collect()
}

/// Rounds up to whole MiB, in the API server's canonical form.
pub fn rounded_up(bytes: u64) -> Quantity {
    let mib = bytes.div_ceil(1 << 20);
    Quantity(if mib.is_multiple_of(1024) { format!("{}Gi", mib / 1024) } else { format!("{mib}Mi") })
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::fixtures::seeded;

    #[test]
    fn spellings_of_one_amount_agree() {
        for (one, other) in [("100m", "0.1"), ("1Gi", "1024Mi"), ("1.5Gi", "1610612736"), ("2k", "2e3"), ("1E", "1e18")]
        {
            assert_eq!(parse(one).unwrap(), parse(other).unwrap(), "{one}");
        }
        assert_eq!(["", "Gi", "inf", "NaN", "2 GB", "1e3k"].map(parse), [None; 6]);
    }

    proptest! {
        #![proptest_config(seeded())]

        #[test]
        fn rounding_up_adds_less_than_a_mib(bytes in 0..1u64 << 50) {
            let read = parse(&rounded_up(bytes).0).unwrap() as u64;
            prop_assert!((bytes..bytes + (1 << 20)).contains(&read));
        }
    }
}
