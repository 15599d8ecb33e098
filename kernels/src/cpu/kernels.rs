//! What every CPU kernel is given.

use std::marker::PhantomData;

use super::pool::Pool;

/// The kernels for the instruction set `I` and the 16-bit format `F`. Each kernel's file adds its methods.
pub(super) struct Kernels<'a, I, F> {
    pub isa: I,
    pub pool: &'a mut Pool,
    pub arena: &'a mut [u8],
    pub format: PhantomData<F>,
}

/// Borrows the tensors of a validated op as typed slices.
macro_rules! views {
    ($arena:expr; $($name:ident: $element:ty = $tensor:expr),+) => {
        let [$($name),+] = $arena.get_disjoint_mut([$($tensor.span()),+]).expect("the op was validated");
        $(let $name: &mut [$element] = bytemuck::cast_slice_mut($name);)+
    };
}
pub(super) use views;
