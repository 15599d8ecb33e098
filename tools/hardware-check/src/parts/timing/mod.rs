//! Times ops on random data, at a model's real sizes.

mod cliffs;
mod fill;
mod layers;
mod ops;
mod profile;
mod timer;
mod work;
mod yardsticks;

pub use self::cliffs::time_the_cliffs;
pub use self::profile::time_each_op;
pub use self::timer::best_of;
pub use self::yardsticks::measure_yardsticks;
