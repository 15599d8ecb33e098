//! The ops of recurrent layers.

mod conv;
mod gated_norm;
mod scan;
mod sequences;
