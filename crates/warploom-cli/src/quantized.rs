//! The flags for quantised weights, scales and groups.

use clap::Args;
use warploom::{DType, Device, Matmul, Quantization, Result, Tensor, TensorView};

use crate::operand::{Operand, Source};

#[derive(Args, Clone)]
#[command(next_help_heading = "Quantised and grouped products")]
pub(crate) struct QuantizedFlags {
    /// Quantises B first: int4, int8, mxfp4, fp8, nvfp4, or one of GGUF's types, such as q4_k
    #[arg(long, value_name = "FORMAT")]
    quantize: Option<Quantization>,
    /// How many steps of K share a scale: a multiple of 32, or K [default: 128; formats other than int4, int8 and fp8 have their own]
    #[arg(long, value_name = "G", requires = "quantize")]
    group_size: Option<usize>,
    /// Gives each group a zero point
    #[arg(long, requires = "quantize")]
    zero_points: bool,
    /// Lets a product with a quantised weight round A where that is faster: fp8 on Hopper, or int8 on the CPU
    #[arg(long, value_name = "TYPE", value_parser = rounded_type)]
    activations: Option<DType>,
    /// Scales an A of fp8 or i8: one element, Mx1, or one for each row and 128 steps of K. It is stored transposed if A is
    #[arg(long, value_name = "FILE", requires = "scale_b", conflicts_with = "quantize")]
    scale_a: Option<Source>,
    /// Scales B: one element, 1xN, or one for each block of 128x128. It is stored transposed if B is
    #[arg(long, value_name = "FILE", requires = "scale_a")]
    scale_b: Option<Source>,
    /// Where each group of A's rows ends, as a file of i32 or as in 16,19,64. B has a matrix for each group
    #[arg(long, value_name = "FILE", allow_hyphen_values = true, value_parser = offsets)]
    offsets: Option<Offsets>,
}

#[derive(Clone)]
enum Offsets {
    Listed(Vec<i32>),
    Array(Source),
}

fn offsets(text: &str) -> Result<Offsets, String> {
    let listed = text.split(',').map(|end| end.trim().parse()).collect::<Result<_, _>>();
    listed.map(Offsets::Listed).or_else(|_| text.parse().map(Offsets::Array))
}

fn rounded_type(text: &str) -> Result<DType> {
    if text.eq_ignore_ascii_case("fp8") { Ok(DType::E4M3) } else { text.parse() }
}

/// The arrays that those flags name, and the type to which A may be rounded.
pub(crate) struct Arrays {
    scales: Option<[Operand; 2]>,
    ends: Option<Operand>,
    activations: Option<DType>,
}

impl QuantizedFlags {
    pub(crate) fn format(&self) -> Option<Quantization> {
        Some(
            self.group_size
                .into_iter()
                .fold(self.quantize?.zero_points(self.zero_points), Quantization::group_size),
        )
    }

    pub(crate) fn has_scales(&self) -> bool {
        self.scale_b.is_some()
    }

    pub(crate) fn is_grouped(&self) -> bool {
        self.offsets.is_some()
    }

    /// Reads the arrays' headers.
    pub(crate) fn open(&self) -> Result<Arrays> {
        let scale = |source| Operand::open(source, DType::F32, None).map(|it| it.converted(Some(DType::F32)));
        let scales = self.scale_a.as_ref().zip(self.scale_b.as_ref());
        let ends = self.offsets.as_ref().map(|offsets| match offsets {
            Offsets::Listed(ends) => Tensor::from_slice(&Device::cpu(), ends, [ends.len()]).map(Operand::of),
            // NumPy's sums are i64.
            Offsets::Array(source) => Operand::open(source, DType::I32, None).map(|ends| {
                let narrow = (!ends.dtype().is_float()).then_some(DType::I32);
                ends.converted(narrow)
            }),
        });
        let scales = scales.map(|(a, b)| Ok([scale(a)?, scale(b)?]) as Result<_>);
        Ok(Arrays { scales: scales.transpose()?, ends: ends.transpose()?, activations: self.activations })
    }
}

impl Arrays {
    pub(crate) fn iter_mut(&mut self) -> impl Iterator<Item = &mut Operand> {
        self.scales.iter_mut().flatten().chain(&mut self.ends)
    }

    /// Gives them to a product. `view` is told which operand's way of being stored each follows, if any.
    pub(crate) fn bind<'a>(
        &'a self,
        mut matmul: Matmul<'a>,
        view: impl Fn(&'a Operand, Option<usize>) -> Result<TensorView<'a>>,
    ) -> Result<Matmul<'a>> {
        matmul = self.activations.into_iter().fold(matmul, Matmul::activations);
        if let Some([a, b]) = &self.scales {
            matmul = matmul.scales(view(a, Some(0))?, view(b, Some(1))?);
        }
        self.ends.iter().try_fold(matmul, |matmul, ends| Ok(matmul.groups(view(ends, None)?)))
    }
}
