//! The expression that turns each full sum into an output element.

use std::fmt;
use std::str::FromStr;

use crate::{DType, Error, error};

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
}

impl Activation {
    /// Every activation.
    pub const ALL: &[Activation] =
        &[Self::Relu, Self::Gelu, Self::GeluTanh, Self::Silu, Self::Sigmoid, Self::Tanh];

    const fn name(self) -> &'static str {
        match self {
            Self::Relu => "relu",
            Self::Gelu => "gelu",
            Self::GeluTanh => "gelu-tanh",
            Self::Silu => "silu",
            Self::Sigmoid => "sigmoid",
            Self::Tanh => "tanh",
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
        Self::ALL.iter().copied().find(|activation| activation.name() == wanted).ok_or_else(|| {
            let names: Vec<_> = Self::ALL.iter().map(|activation| activation.name()).collect();
            error!(Invalid, "unknown activation {text:?}; the activations are {}", names.join(", "))
        })
    }
}

/// The value of a run-time scalar such as alpha. Only its variant is part of a problem.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Scalar {
    /// Leaves an integer epilogue in integers.
    Integer(i64),
    /// Makes an integer epilogue run in f32.
    Float(f64),
}

impl fmt::Display for Scalar {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Integer(value) => value.fmt(f),
            Self::Float(value) => fmt::Debug::fmt(value, f),
        }
    }
}

impl Scalar {
    /// The nearest f64.
    #[inline]
    pub fn to_f64(self) -> f64 {
        match self {
            Self::Integer(value) => value as f64,
            Self::Float(value) => value,
        }
    }

    /// The bits of this scalar in an epilogue that runs in `dtype`. Integers wrap.
    pub fn bits(self, dtype: DType) -> u64 {
        let (integer, float) = match self {
            Self::Integer(value) => (value, value as f64),
            Self::Float(value) => (value as i64, value),
        };
        match dtype.sum_type() {
            DType::F64 => float.to_bits(),
            DType::F32 => (float as f32).to_bits().into(),
            DType::I64 => integer as u64,
            _ => (integer as u32).into(),
        }
    }
}

/// A node's place in its [`Epilogue`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct NodeId(u32);

impl NodeId {
    /// The node's index in [`Epilogue::nodes`].
    pub fn index(self) -> usize {
        self.0 as usize
    }
}

/// One step of an [`Epilogue`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Node {
    /// The full sum over K.
    Sum,
    /// This element of [`Problem::operands`](crate::Problem::operands)`[index]`.
    Operand(usize),
    /// A scalar that is bound at each launch.
    Scalar {
        /// Its place among the launch's scalars.
        index: usize,
        /// Whether it is a [`Scalar::Float`].
        float: bool,
    },
    /// The sum of two nodes.
    Add(NodeId, NodeId),
    /// The product of two nodes.
    Multiply(NodeId, NodeId),
    /// An activation of a node.
    Activate(Activation, NodeId),
}

/// An expression graph. Each node refers to earlier ones only, and the last is the result.
///
/// Every node is evaluated in [`Problem::epilogue_type`](crate::Problem::epilogue_type), and the result is
/// rounded once to the output's type: to nearest even, saturating for fp8 and integers, with NaN as integer 0.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Epilogue {
    nodes: Vec<Node>,
}

impl Default for Epilogue {
    /// The bare sum.
    fn default() -> Self {
        Self { nodes: vec![Node::Sum] }
    }
}

impl Epilogue {
    /// Appends a node, which becomes the result.
    pub fn push(&mut self, node: Node) -> NodeId {
        self.nodes.push(node);
        self.result()
    }

    /// The nodes, each after its inputs.
    pub fn nodes(&self) -> &[Node] {
        &self.nodes
    }

    /// The node that is stored.
    pub fn result(&self) -> NodeId {
        NodeId(self.nodes.len() as u32 - 1)
    }

    /// Whether the result is the sum itself.
    pub fn is_identity(&self) -> bool {
        self.nodes.last() == Some(&Node::Sum)
    }

    /// Whether a scalar or a function of the graph has no meaning in integers.
    pub(crate) fn needs_floats(&self) -> bool {
        self.nodes.iter().any(|node| match *node {
            Node::Scalar { float, .. } => float,
            Node::Activate(activation, _) => activation != Activation::Relu,
            Node::Sum | Node::Operand(_) | Node::Add(..) | Node::Multiply(..) => false,
        })
    }
}
