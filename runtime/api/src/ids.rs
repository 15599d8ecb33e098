//! Random ids for the parts of a reply.

/// Nine letters, because Mistral's templates want that length when the client sends the call back.
pub fn of_call() -> String {
    std::iter::repeat_with(fastrand::alphanumeric).take(9).collect()
}

pub fn random() -> String {
    format!("{:032x}", fastrand::u128(..))
}
