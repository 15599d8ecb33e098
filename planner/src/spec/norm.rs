//! Norms, and where they stand around a sublayer.

use crate::parameter::Parameter;

/// Where a sublayer `f` is normalised.
#[derive(Clone, Debug, PartialEq)]
pub enum SublayerNorm {
    /// `x + f(x)`
    None,
    /// `x + f(norm(x))`
    Pre(Norm),
    /// `x + second(f(first(x)))`
    Sandwich(Norm, RmsNorm),
    /// `x + norm(f(x))`
    Output(RmsNorm),
    /// `norm(x + f(x))`
    Post(LayerNorm),
}

impl SublayerNorm {
    /// The norm of the sublayer's input.
    pub fn before(&self) -> Option<&Norm> {
        if let Self::Pre(norm) | Self::Sandwich(norm, _) = self { Some(norm) } else { None }
    }

    /// The norm of the sublayer's output, before that is added to the residual.
    pub fn of_output(&self) -> Option<&RmsNorm> {
        if let Self::Sandwich(_, norm) | Self::Output(norm) = self { Some(norm) } else { None }
    }

    pub fn parameters(&self) -> impl Iterator<Item = &Parameter> {
        let after = match self {
            Self::Sandwich(_, norm) | Self::Output(norm) => [Some(&norm.weight), None],
            Self::Post(norm) => [Some(&norm.weight), norm.bias.as_ref()],
            Self::None | Self::Pre(_) => [None; 2],
        };
        self.before().into_iter().flat_map(Norm::parameters).chain(after.into_iter().flatten())
    }
}

#[derive(Clone, Debug, PartialEq)]
pub enum Norm {
    Rms(RmsNorm),
    Layer(LayerNorm),
}

impl Norm {
    pub fn parameters(&self) -> impl Iterator<Item = &Parameter> {
        let (weight, bias) = match self {
            Self::Rms(norm) => (&norm.weight, None),
            Self::Layer(norm) => (&norm.weight, norm.bias.as_ref()),
        };
        [weight].into_iter().chain(bias)
    }
}

#[derive(Clone, Debug, PartialEq)]
pub struct LayerNorm {
    pub weight: Parameter,
    pub bias: Option<Parameter>,
    pub epsilon: f32,
}

impl LayerNorm {
    pub fn parameters(&self) -> impl Iterator<Item = &Parameter> {
        [&self.weight].into_iter().chain(&self.bias)
    }
}

#[derive(Clone, Debug, PartialEq)]
pub struct RmsNorm {
    pub weight: Parameter,
    /// Added to the weights.
    pub offset: f32,
    pub epsilon: f32,
}
