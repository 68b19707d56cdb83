//! The activations, by name.

use std::fmt;
use std::str::FromStr;

use crate::{Error, error};

/// A function applied to each element of the output.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Activation {
    /// `max(x, 0)`. A NaN stays a NaN.
    Relu,
    /// `x/2 * (1 + erf(x/√2))`.
    Gelu,
    /// GELU's tanh approximation, as in GPT-2: `x/2 * (1 + tanh(√(2/π) * (x + 0.044715 x³)))`.
    GeluTanh,
    /// `x * sigmoid(x)`.
    Silu,
    /// `1 / (1 + exp(-x))`.
    Sigmoid,
    /// The hyperbolic tangent.
    Tanh,
    /// `silu(gate) * up`, which halves the number of columns. Unless told otherwise, the first half is the gate.
    Swiglu,
    /// `gelu(gate) * up`, which halves the number of columns. Unless told otherwise, the first half is the gate.
    Geglu,
}

impl Activation {
    /// The activations of a single element.
    #[doc(hidden)]
    pub const UNGATED: &[Activation] =
        &[Self::Relu, Self::Gelu, Self::GeluTanh, Self::Silu, Self::Sigmoid, Self::Tanh];

    /// Every activation, the gated ones last.
    pub(crate) fn with_gated() -> impl Iterator<Item = Self> {
        Self::UNGATED.iter().copied().chain([Self::Swiglu, Self::Geglu])
    }

    const fn name(self) -> &'static str {
        match self {
            Self::Relu => "relu",
            Self::Gelu => "gelu",
            Self::GeluTanh => "gelu-tanh",
            Self::Silu => "silu",
            Self::Sigmoid => "sigmoid",
            Self::Tanh => "tanh",
            Self::Swiglu => "swiglu",
            Self::Geglu => "geglu",
        }
    }
}

impl fmt::Display for Activation {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name())
    }
}

impl FromStr for Activation {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        let wanted = text.trim().to_ascii_lowercase().replace('_', "-");
        // As models' configurations have them.
        let wanted = match &*wanted {
            "gelu-new" | "gelu-pytorch-tanh" => "gelu-tanh",
            "swish" => "silu",
            name => name,
        };
        Self::with_gated().find(|activation| activation.name() == wanted).ok_or_else(|| {
            let names: Vec<_> = Self::with_gated().map(Self::name).collect();
            error!(Invalid, "unknown activation {text:?}; the activations are {}", names.join(", "))
        })
    }
}
