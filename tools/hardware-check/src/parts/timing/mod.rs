//! Times ops on random data, at a model's real sizes.

mod families;
mod fill;
mod hard_loads;
mod layers;
mod ops;
mod profile;
mod roofline;
mod timer;
mod work;

pub use self::families::time_families;
pub use self::hard_loads::time_hard_loads;
pub use self::profile::time_each_op;
pub use self::roofline::measure_roofline;
pub use self::timer::best_of;
