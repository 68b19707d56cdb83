//! One product of a suite, and the call that it stands for.

use std::fmt;

use warploom::{Activation, DType, Matmul, Quantization, QuantizedView, TensorView};
use warploom_core::ensure;

/// The rows, columns and steps of K in a block that shares a scale.
pub(crate) const BLOCK: usize = 128;

/// What a row stands for, which the name of its group says.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Kind {
    Plain,
    /// B is a weight in 4 bits, with a scale for each 128 steps of K.
    Int4,
    /// A has a scale for each row and block of K, and B for each block.
    Scaled,
    /// The batch counts the experts, among which the M rows are dealt out.
    Grouped,
}

/// What such a product takes beside the plain one's operands.
pub(crate) enum Aid<'a> {
    None,
    Weight(QuantizedView<'a>),
    Scales([TensorView<'a>; 2]),
    Ends(TensorView<'a>),
}

/// A product of contiguous operands.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Problem {
    pub kind: Kind,
    pub batch: usize,
    pub m: usize,
    /// The columns of B. A gated activation leaves half as many.
    pub n: usize,
    pub k: usize,
    pub dtype: DType,
    /// Whether A and B are stored transposed.
    pub transposed: [bool; 2],
    pub bias: bool,
    pub add: bool,
    pub activation: Option<Activation>,
    pub gated: bool,
}

impl Problem {
    /// The type in which the operands, the bias and the addend are stored.
    pub(crate) fn stored_type(&self) -> DType {
        if self.dtype == DType::TF32 { DType::F32 } else { self.dtype }
    }

    /// The columns of the output.
    pub(crate) fn columns(&self) -> usize {
        if self.gated { self.n / 2 } else { self.n }
    }

    /// The same with a plain weight in place of a packed one.
    pub(crate) fn dequantized(&self) -> Self {
        Self { kind: if self.kind == Kind::Int4 { Kind::Plain } else { self.kind }, ..*self }
    }

    /// The matrices of A and of the output.
    fn matrices(&self) -> usize {
        if self.kind == Kind::Grouped { 1 } else { self.batch }
    }

    pub(crate) fn output_shape(&self) -> [usize; 3] {
        [self.matrices(), self.m, self.columns()]
    }

    /// The shapes in which A, B, the bias and the addend are stored. One that is not used has no elements.
    pub(crate) fn shapes(&self) -> [[usize; 3]; 4] {
        let Self { batch, m, n, k, transposed: [a, b], .. } = *self;
        [
            if a { [self.matrices(), k, m] } else { [self.matrices(), m, k] },
            if b { [batch, n, k] } else { [batch, k, n] },
            [1, self.bias.into(), n],
            [self.matrices() * usize::from(self.add), m, n],
        ]
    }

    /// A, B and the epilogue's operands as a call takes them, from views that have those [`shapes`](Self::shapes).
    pub(crate) fn arguments<'a>(
        &self,
        [a, b, bias, add]: [TensorView<'a>; 4],
    ) -> warploom::Result<(TensorView<'a>, TensorView<'a>, Vec<TensorView<'a>>)> {
        let oriented = |view: TensorView<'a>, transposed| if transposed { view.t() } else { view };
        let operands = [self.bias.then(|| bias.reshape([self.n])).transpose()?, self.add.then_some(add)];
        Ok((
            oriented(a, self.transposed[0]),
            oriented(b, self.transposed[1]),
            operands.into_iter().flatten().collect(),
        ))
    }

    /// The product of such views.
    pub(crate) fn product<'a>(&self, views: [TensorView<'a>; 4]) -> warploom::Result<Matmul<'a>> {
        ensure!(self.kind == Kind::Plain, Unsupported, "only the benchmark makes the operands of {self}");
        self.product_with(views, Aid::None)
    }

    /// The same for a product of any kind.
    pub(crate) fn product_with<'a>(
        &self,
        views: [TensorView<'a>; 4],
        aid: Aid<'a>,
    ) -> warploom::Result<Matmul<'a>> {
        let (a, b, operands) = self.arguments(views)?;
        let product = match aid {
            Aid::None => Matmul::new(a, b),
            Aid::Weight(weight) => Matmul::quantized(a, weight),
            Aid::Scales([of_a, of_b]) => Matmul::new(a, b).scales(of_a, of_b),
            Aid::Ends(ends) => Matmul::new(a.reshape([self.m, self.k])?, b).groups(ends),
        };
        let mut product = product.tf32(self.dtype == DType::TF32);
        if self.bias {
            product = product.bias(operands[0]);
        }
        if self.add {
            product = product.add(operands[usize::from(self.bias)]);
        }
        Ok(match self.activation_name() {
            Some(name) => product.activation(name.parse()?),
            None => product,
        })
    }

    /// The product with no data, which can be planned but not run.
    pub(crate) fn planned(&self) -> warploom::Result<Matmul<'static>> {
        let [a, b, bias, add] = self.shapes().map(|shape| TensorView::placeholder(self.stored_type(), shape));
        let (Self { batch, m, n, k, dtype, .. }, blocks) = (*self, self.k.div_ceil(BLOCK));
        let scales = |shape: [usize; 2]| TensorView::placeholder(DType::F32, shape).map(TensorView::t);
        let aid = match self.kind {
            Kind::Plain => Aid::None,
            Kind::Int4 => Aid::Weight(QuantizedView::placeholder(Quantization::INT4, dtype, [n, k])?),
            Kind::Scaled => Aid::Scales([scales([blocks, m])?, scales([n.div_ceil(BLOCK), blocks])?]),
            Kind::Grouped => Aid::Ends(TensorView::placeholder(DType::I32, [batch])?),
        };
        self.product_with([a?, b?, bias?, add?], aid)
    }

    /// Multiplications and additions.
    pub(crate) fn operations(&self) -> f64 {
        [2, self.matrices(), self.m, self.n, self.k].map(|size| size as f64).iter().product()
    }

    /// The bytes that are read or written once.
    pub(crate) fn bytes(&self) -> usize {
        let bytes =
            |shape: [usize; 3], dtype: DType| shape.iter().product::<usize>() * dtype.bytes() as usize;
        let mut inputs = self.shapes().map(|shape| bytes(shape, self.dtype));
        if self.kind == Kind::Int4 {
            inputs[1] = self.n * self.k / 2 + inputs[1] / BLOCK;
        }
        inputs.iter().sum::<usize>() + bytes(self.output_shape(), self.dtype.output_type())
    }

    pub(crate) fn layout(&self) -> String {
        self.transposed.map(|transposed| if transposed { 't' } else { 'n' }).iter().collect()
    }

    pub(crate) fn epilogue(&self) -> String {
        let steps =
            [self.bias.then(|| "bias".into()), self.add.then(|| "add".into()), self.activation_name()];
        steps.into_iter().flatten().collect::<Vec<_>>().join("+")
    }

    fn activation_name(&self) -> Option<String> {
        self.activation.map(|activation| match (self.gated, activation) {
            (true, Activation::Silu) => "swiglu".into(),
            (true, _) => "geglu".into(),
            (false, _) => activation.to_string(),
        })
    }

    pub(super) fn plain([batch, m, n, k]: [usize; 4], dtype: DType, transposed: [bool; 2]) -> Self {
        Self {
            kind: Kind::Plain,
            batch,
            m,
            n,
            k,
            dtype,
            transposed,
            bias: false,
            add: false,
            activation: None,
            gated: false,
        }
    }
}

impl fmt::Display for Problem {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { batch, m, n, k, dtype, .. } = self;
        let batch = if *batch > 1 { format!("{batch}x") } else { String::new() };
        f.pad(format!("{batch}{m}x{n}x{k} {dtype} {} {}", self.layout(), self.epilogue()).trim_end())
    }
}
