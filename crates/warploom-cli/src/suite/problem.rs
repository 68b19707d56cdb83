//! One product of a suite, and the call that it stands for.

use std::fmt;

use warploom::{Activation, DType, Matmul, Quantization, QuantizedView, TensorView};
use warploom_core::ensure;

/// The rows, columns and steps of K in a block that shares a scale.
pub(crate) const BLOCK: usize = 128;

/// The formats of B in random problems, each with its usual size of group.
pub(super) const WEIGHTS: [&str; 4] = ["int4", "int8", "mxfp4", "fp8"];

/// What a weight's name ends in if the activations may be rounded to fp8.
const ROUNDED: &str = "-a8";

/// Every weight that a suite may list.
pub(super) fn weight_names() -> impl Iterator<Item = &'static str> {
    Quantization::names().chain(["int4-a8", "fp8-a8"])
}

/// What a row stands for, which the name of its group says.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Kind {
    Plain,
    /// A has a scale for each row and block of K, and B for each block.
    Scaled,
    /// The batch counts the experts, among which the M rows are dealt out.
    Grouped,
}

/// What a product takes beside a plain one's operands.
#[derive(Default)]
pub(crate) struct Extras<'a> {
    /// The quantised weight, which takes B's place.
    pub weight: Option<QuantizedView<'a>>,
    /// The block scales of A and of B.
    pub scales: Option<[TensorView<'a>; 2]>,
    /// Where each expert's rows end.
    pub ends: Option<TensorView<'a>>,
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
    /// One of the [`weight_names`], if B is quantised.
    pub weight: Option<&'static str>,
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

    /// This problem with a plain weight in place of a quantised one.
    pub(crate) fn dequantized(&self) -> Self {
        Self { weight: None, ..*self }
    }

    /// The format of B, if it is quantised.
    pub(crate) fn quantization(&self) -> Option<Quantization> {
        self.weight.map(|name| {
            name.trim_end_matches(ROUNDED).parse().expect("the library knows each of the formats")
        })
    }

    /// Whether the product needs no [`Extras`].
    pub(crate) fn is_plain(&self) -> bool {
        self.kind == Kind::Plain && self.weight.is_none()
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

    /// The plain product of `views`, which have the problem's [`shapes`](Self::shapes).
    pub(crate) fn product<'a>(&self, views: [TensorView<'a>; 4]) -> warploom::Result<Matmul<'a>> {
        ensure!(self.is_plain(), Unsupported, "only the benchmark makes the operands of {self}");
        self.product_with(views, Extras::default())
    }

    /// The product of any kind, of `views` that have the problem's [`shapes`](Self::shapes) and of `extras`.
    pub(crate) fn product_with<'a>(
        &self,
        views: [TensorView<'a>; 4],
        extras: Extras<'a>,
    ) -> warploom::Result<Matmul<'a>> {
        let (a, b, operands) = self.arguments(views)?;
        let a = if extras.ends.is_some() { a.reshape([self.m, self.k])? } else { a };
        let product = extras.weight.map_or_else(|| Matmul::new(a, b), |weight| Matmul::quantized(a, weight));
        let mut product = product.tf32(self.dtype == DType::TF32);
        if extras.weight.is_some() && self.weight.is_some_and(|name| name.ends_with(ROUNDED)) {
            product = product.activations(DType::E4M3);
        }
        if let Some([of_a, of_b]) = extras.scales {
            product = product.scales(of_a, of_b);
        }
        if let Some(ends) = extras.ends {
            product = product.groups(ends);
        }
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
        let shape = &[batch, n, k][usize::from(self.kind != Kind::Grouped)..];
        let weight = self.quantization().map(|format| QuantizedView::placeholder(format, dtype, shape));
        let mut extras = Extras { weight: weight.transpose()?, ..Extras::default() };
        match self.kind {
            Kind::Plain => {}
            Kind::Scaled => {
                extras.scales = Some([scales([blocks, m])?, scales([n.div_ceil(BLOCK), blocks])?])
            }
            Kind::Grouped => extras.ends = Some(TensorView::placeholder(DType::I32, [batch])?),
        }
        self.product_with([a?, b?, bias?, add?], extras)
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
        if let Some(each) = self.quantization().and_then(|format| bytes_per_element(format, self.dtype)) {
            inputs[1] = (each * (self.batch * self.n * self.k) as f64) as usize;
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
            weight: None,
            transposed,
            bias: false,
            add: false,
            activation: None,
            gated: false,
        }
    }
}

/// The bytes that an element of a weight of `dtype` takes in `format`, with its share of the scales but no padding.
/// `None` if such a weight cannot be quantised.
fn bytes_per_element(format: Quantization, dtype: DType) -> Option<f64> {
    // No format pads a weight of this shape.
    let [n, k] = [128, 1 << 16];
    let weight = QuantizedView::placeholder(format, dtype, [n, k]).ok()?;
    Some(weight.data().shape()[0] as f64 / (n * k) as f64)
}

impl fmt::Display for Problem {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { batch, m, n, k, dtype, .. } = self;
        let batch = if *batch > 1 { format!("{batch}x") } else { String::new() };
        let weight = self.weight.map(|name| format!("*{name}")).unwrap_or_default();
        f.pad(format!("{batch}{m}x{n}x{k} {dtype}{weight} {} {}", self.layout(), self.epilogue()).trim_end())
    }
}
