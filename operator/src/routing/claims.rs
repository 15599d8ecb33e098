//! Which model has each name on the gateway. The first to claim a name keeps it, and the others queue for it.

use std::collections::{BTreeSet, HashMap};

use crate::reason::{Cause, Reason};

/// Models go by `NAMESPACE/NAME`.
#[derive(Default)]
pub struct NameClaims {
    queues: HashMap<String, Vec<String>>,
    claimed: HashMap<String, Vec<String>>,
}

impl NameClaims {
    /// Makes `names` all that `model` claims. Returns the other models for which that changes something.
    pub fn set(&mut self, model: &str, names: Vec<String>) -> BTreeSet<String> {
        let earlier = self.claimed.remove(model).unwrap_or_default();
        let mut affected = BTreeSet::new();
        for name in earlier.iter().filter(|name| !names.contains(name)) {
            let mut queue = self.queues.remove(name).unwrap_or_default();
            queue.retain(|claimant| claimant != model);
            affected.extend(queue.iter().cloned());
            self.queues.extend((!queue.is_empty()).then(|| (name.clone(), queue)));
        }
        for name in &names {
            let queue = self.queues.entry(name.clone()).or_default();
            if !queue.iter().any(|claimant| claimant == model) {
                affected.extend(queue.first().cloned());
                queue.push(model.to_owned());
            }
        }
        self.claimed.extend((!names.is_empty()).then(|| (model.to_owned(), names)));
        affected
    }

    /// The names that `model` has, and its Routed condition.
    pub fn granted(&self, model: &str) -> (Vec<String>, (bool, Cause)) {
        let (mut granted, mut lost, mut contested) = (Vec::new(), String::new(), String::new());
        for name in self.claimed.get(model).into_iter().flatten() {
            match self.queues.get(name).map_or(&[][..], Vec::as_slice) {
                [holder, ..] if holder != model => lost += &format!("{holder} claimed `{name}` first, and keeps it. "),
                queue => {
                    contested
                        .extend(queue.get(1).map(|rival| format!("{rival} also claims `{name}`, but came later. ")));
                    granted.push(name.clone());
                }
            }
        }
        let routed = match granted.is_empty() {
            true => "The gateway sends no name to this model.".to_owned(),
            false => format!("The gateway sends these names to this model: {}.", granted.join(", ")),
        };
        let condition = match lost.is_empty() {
            true => (true, Reason::Routed.because(contested + &routed)),
            false => (
                false,
                Reason::NameTaken.because(format!("{lost}Choose others in servedModelNames or adapters. {routed}")),
            ),
        };
        (granted, condition)
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::fixtures::seeded;

    fn names(names: &str) -> Vec<String> {
        names.split_whitespace().map(str::to_owned).collect()
    }

    #[test]
    fn the_first_claim_holds_until_it_is_given_up() {
        let mut claims = NameClaims::default();
        claims.set("b/older", names("own"));
        claims.set("a/first", names("llama"));
        assert_eq!(Vec::from_iter(claims.set("b/older", names("own llama"))), ["a/first"]);
        let (granted, (holds, cause)) = claims.granted("b/older");
        assert_eq!((granted, holds, cause.reason), (names("own"), false, Reason::NameTaken));
        assert!(cause.message.starts_with("a/first claimed `llama` first"), "{cause}");
        assert!(claims.granted("a/first").1.1.message.starts_with("b/older also claims `llama`"));

        assert_eq!(Vec::from_iter(claims.set("a/first", names(""))), ["b/older"]);
        claims.set("a/first", names("llama"));
        assert_eq!([claims.granted("b/older").0, claims.granted("a/first").0], [names("own llama"), names("")]);
    }

    proptest! {
        #![proptest_config(seeded())]

        #[test]
        fn a_claimed_name_has_one_holder_who_never_loses_it_and_all_hear_of_their_changes(
            edits in prop::collection::vec((0..4usize, prop::sample::subsequence(names("a b c"), 0..=3)), 1..30),
        ) {
            let (mut claims, models, mut wanted) = (NameClaims::default(), names("w x y z"), vec![Vec::new(); 4]);
            for (editor, names) in edits {
                let before = Vec::from_iter(models.iter().map(|model| claims.granted(model)));
                wanted[editor] = names.clone();
                let affected = claims.set(&models[editor], names);
                let mut held = Vec::new();
                for (index, model) in models.iter().enumerate() {
                    let after = claims.granted(model);
                    prop_assert!(index == editor || after == before[index] || affected.contains(model));
                    prop_assert!(before[index].0.iter().all(|name| after.0.contains(name) || !wanted[index].contains(name)));
                    held.extend(after.0);
                }
                held.sort();
                prop_assert_eq!(held, Vec::from_iter(BTreeSet::from_iter(wanted.concat())));
            }
        }
    }
}
