//! Estimates the acceptance rate: the chance that a draft token is right, if those before it are.

/// Draft tokens are in classes by how much stands behind them. For a lookup, that is the length of the match, in which
/// the earlier draft tokens count. For a model, it is whether the token is the step's first.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Class(usize);

/// The least length of a match in each class, with its rate before any has been measured.
const OF_MATCHES: [(usize, f32); 7] = [(1, 0.15), (2, 0.3), (3, 0.45), (4, 0.55), (6, 0.7), (10, 0.8), (16, 0.92)];
const OF_MODELS: f32 = 0.65;
const CLASSES: usize = OF_MATCHES.len() + 2;

/// A request's rates follow about so many of its latest tokens, and the engine's those of all requests.
pub const OF_A_REQUEST: f32 = 16.0;
pub const OF_THE_ENGINE: f32 = 128.0;
/// In about so many steps without a measurement, a rate is forgotten.
const FORGETTING_STEPS: f32 = 256.0;

impl Class {
    pub fn of_match(length: usize) -> Self {
        Self(OF_MATCHES.partition_point(|(least, _)| *least <= length).saturating_sub(1))
    }

    /// For the draft token with this number in its step, counted from zero.
    pub fn of_model(depth: usize) -> Self {
        Self(OF_MATCHES.len() + depth.min(1))
    }
}

#[derive(Clone, Debug)]
pub struct Acceptance([f32; CLASSES]);

impl Default for Acceptance {
    fn default() -> Self {
        Self(std::array::from_fn(|class| OF_MATCHES.get(class).map_or(OF_MODELS, |(_, rate)| *rate)))
    }
}

impl Acceptance {
    /// For each token of a draft, the chance that it and all before it are accepted.
    pub fn survival(&self, classes: impl Iterator<Item = Class>) -> Vec<f32> {
        let next = |chance: &mut f32, Class(class)| {
            *chance *= self.0[class];
            Some(*chance)
        };
        classes.scan(1.0, next).collect()
    }

    /// A moving average over about `window` tokens.
    pub fn observe(&mut self, Class(class): Class, is_right: bool, window: f32) {
        self.0[class] += (f32::from(is_right) - self.0[class]) / window;
    }

    /// A model's rate is measured only while it drafts. Forgetting gives a model that did badly another try.
    pub fn forget_a_little(&mut self) {
        self.0[OF_MATCHES.len()..].iter_mut().for_each(|rate| *rate += (OF_MODELS - *rate) / FORGETTING_STEPS);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_rate_follows_its_own_class_and_returns_if_it_is_not_measured() {
        let mut acceptance = Acceptance::default();
        (0..200).for_each(|token| acceptance.observe(Class::of_model(0), token % 10 == 0, OF_A_REQUEST));
        let [first, second] = acceptance.survival((0..2).map(Class::of_model))[..] else { panic!() };
        assert!((first - 0.1).abs() < 0.04 && (second - first * OF_MODELS).abs() < 1e-6, "{first} {second}");
        (0..1000).for_each(|_| acceptance.forget_a_little());
        assert!(acceptance.survival((0..1).map(Class::of_model))[0] > 0.6);
        assert_eq!([1, 5, 15, 16, 31].map(|length| Class::of_match(length).0), [0, 3, 5, 6, 6]);
    }
}
