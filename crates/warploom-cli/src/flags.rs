//! The flags that describe a product, which `matmul` shares with the commands that only plan one.

use clap::Args;
use warploom::{Activation, DType, Device, Expr, Matmul, Plan, Result, Target, TensorView};
use warploom_core::Scalar;

use crate::devices;
use crate::epilogue::{EpilogueFlags, Role, number};
use crate::failure::{Failure, Outcome};
use crate::operand::{Operand, Source};
use crate::quantized::{Arrays, QuantizedFlags};
use crate::shape::Shape;

/// Everything about a product but A and B.
#[derive(Args, Clone)]
#[command(next_help_heading = "Product")]
pub(crate) struct ProductFlags {
    /// A is stored as KxM
    #[arg(long)]
    transpose_a: bool,
    /// B is stored as NxK, as a linear layer's weight is
    #[arg(long)]
    transpose_b: bool,
    /// Added to the product, usually one value for each column
    #[arg(long, value_name = "FILE")]
    bias: Option<Source>,
    /// relu, gelu, gelu-tanh, silu, sigmoid or tanh; or swiglu or geglu, which halve the columns
    #[arg(long, value_name = "NAME")]
    activation: Option<Activation>,
    /// Multiplied by beta and added to the product
    #[arg(long, value_name = "FILE")]
    add: Option<Source>,
    /// Scales the product [default: 1]
    #[arg(long, value_name = "X", allow_hyphen_values = true, value_parser = number)]
    alpha: Option<Scalar>,
    /// Scales --add [default: 1]
    #[arg(long, value_name = "X", allow_hyphen_values = true, requires = "add", value_parser = number)]
    beta: Option<Scalar>,
    /// Converts A and B first: f64, f32, tf32, f16, bf16, e4m3, e5m2, i8, u8, i32, u32 or i64 [default: as stored; f32 if random]
    #[arg(long, value_name = "T")]
    dtype: Option<DType>,
    /// The result's type [default: the operands'; bf16 for fp8, i32 for i8, u32 for u8]
    #[arg(long, value_name = "T")]
    out_dtype: Option<DType>,
    /// Fixes some or all of the kernel's choices, as in atom=wgmma,stages=4
    #[arg(long, value_name = "P")]
    plan: Option<Plan>,
    /// Makes a row's bits independent of the other rows and of their number
    #[arg(long)]
    batch_invariant: bool,
    /// Lets a kernel load B while the kernel before it still runs
    #[arg(long)]
    constant_weight: bool,
    #[command(flatten)]
    pub(crate) epilogue: EpilogueFlags,
    #[command(flatten)]
    quantized: QuantizedFlags,
}

impl ProductFlags {
    /// Reads the operands' headers.
    pub(crate) fn open(&self, a: &Source, b: &Source) -> Result<Product<'_>> {
        let random = self.dtype.filter(|dtype| !dtype.is_float()).map_or(DType::F32, DType::sum_type);
        let open = |source: &Source| Operand::open(source, random, self.dtype);
        let multiplied = |source: &Source| {
            let has_scales =
                self.quantized.has_scales() || self.epilogue.sources().any(|it| it.scales(source));
            Operand::open_as(source, random, self.dtype, has_scales).map(|it| it.converted(self.dtype))
        };
        let weight =
            |source: &Source| multiplied(source)?.quantizing(self.quantized.format(), !self.transpose_b);
        Ok(Product {
            flags: self,
            a: multiplied(a)?,
            b: weight(b)?,
            bias: self.bias.as_ref().map(open).transpose()?,
            add: self.add.as_ref().map(open).transpose()?,
            others: self.epilogue.open(open, weight)?,
            arrays: self.quantized.open()?,
        })
    }
}

/// A product that is given by its sizes, for a GPU that need not be there.
#[derive(Args, Clone)]
pub(crate) struct ProblemFlags {
    /// The sizes: A is MxK and B is KxN. Any sizes before them are a batch
    #[arg(value_name = "MxNxK")]
    sizes: Shape,
    /// sm_75, sm_80, sm_86, sm_89, sm_90a, sm_100, sm_120, gfx90a, gfx942, gfx950, gfx1100, gfx1201 or vulkan
    #[arg(long, required_unless_present = "device")]
    target: Option<Target>,
    /// In place of a target, a GPU of this machine with its own limits: auto, cuda[:N], vulkan[:N] or hip[:N]
    #[arg(long, value_name = "D", conflicts_with = "target")]
    device: Option<String>,
    #[command(flatten)]
    product: ProductFlags,
}

impl ProblemFlags {
    pub(crate) fn target(&self) -> Outcome<Target> {
        let Some(name) = &self.device else {
            return Ok(self.target.clone().expect("one of the two is given"));
        };
        let refusal = || Failure::Failed("the CPU has no kernels; name a GPU, or give --target".into());
        devices::open(name)?.target().ok_or_else(refusal)
    }

    /// The product of random operands of these sizes.
    pub(crate) fn open(&self) -> Outcome<Product<'_>> {
        let [ref batch @ .., m, n, k] = self.sizes.0[..] else {
            return Err(Failure::Usage("a product has three sizes, MxNxK, as in 4096x3072x768".into()));
        };
        let stored = |batch: &[usize], [rows, columns]: [usize; 2], is_transposed: bool| {
            let matrix = if is_transposed { [columns, rows] } else { [rows, columns] };
            Source::Random(Shape([batch, &matrix].concat()))
        };
        let ProductFlags { transpose_a, transpose_b, .. } = self.product;
        let batch_of_a = if self.product.quantized.is_grouped() { &[] } else { batch };
        Ok(self
            .product
            .open(&stored(batch_of_a, [m, k], transpose_a), &stored(batch, [k, n], transpose_b))?)
    }
}

/// A product's flags with its operands.
pub(crate) struct Product<'f> {
    flags: &'f ProductFlags,
    a: Operand,
    b: Operand,
    bias: Option<Operand>,
    add: Option<Operand>,
    others: Vec<(Role<'f>, Operand)>,
    arrays: Arrays,
}

impl Product<'_> {
    /// The product with no elements, which can be planned.
    pub(crate) fn planned(&self) -> Result<Matmul<'_>> {
        self.build(Operand::placeholder)
    }

    /// Makes, converts and uploads the operands, and gives the product of them.
    pub(crate) fn load(&mut self, device: &Device, seed: u64) -> Result<Matmul<'_>> {
        let operands = [&mut self.a, &mut self.b].into_iter().chain(&mut self.bias).chain(&mut self.add);
        for (index, operand) in (0..).zip(
            operands.chain(self.others.iter_mut().map(|(_, operand)| operand)).chain(self.arrays.iter_mut()),
        ) {
            operand.load(device, seed.rotate_left(16) ^ index)?;
        }
        self.build(Operand::view)
    }

    /// The type in which A and B are multiplied.
    pub(crate) fn dtype(&self) -> DType {
        let is_quantized = matches!(self.b.quantized(), Ok(Some(_)));
        if is_quantized { self.a.dtype() } else { self.a.dtype().promote(self.b.dtype()) }
    }

    /// The multiply-adds for each element of the result.
    pub(crate) fn terms(&self) -> Result<usize> {
        let k = oriented(self.a.placeholder()?, self.flags.transpose_a).shape().last().copied().unwrap_or(1);
        let is_gated = self.flags.epilogue.is_gated()
            || self.flags.activation.is_some_and(|it| Expr::acc().activate(it).is_gated());
        Ok(if is_gated { 2 * k } else { k })
    }

    fn build<'a>(&'a self, view: impl Fn(&'a Operand) -> Result<TensorView<'a>>) -> Result<Matmul<'a>> {
        let flags = self.flags;
        let a = oriented(view(&self.a)?, flags.transpose_a);
        let matmul = match self.b.quantized()? {
            Some(weight) => Matmul::quantized(a, weight),
            None => Matmul::new(a, oriented(view(&self.b)?, flags.transpose_b)),
        };
        let is_transposed =
            |side: Option<usize>| side.is_some_and(|it| [flags.transpose_a, flags.transpose_b][it]);
        let mut matmul = self
            .arrays
            .bind(matmul, |array, side| Ok(oriented(view(array)?, is_transposed(side))))?
            .plan(flags.plan.clone().unwrap_or_default())
            .batch_invariant(flags.batch_invariant)
            .constant_weight(flags.constant_weight);
        matmul = match flags.alpha {
            Some(Scalar::Integer(alpha)) => matmul.integer_alpha(alpha),
            Some(Scalar::Float(alpha)) => matmul.alpha(alpha),
            None => matmul,
        };
        matmul = match flags.beta {
            Some(Scalar::Integer(beta)) => matmul.integer_beta(beta),
            Some(Scalar::Float(beta)) => matmul.beta(beta),
            None => matmul,
        };
        if let Some(bias) = &self.bias {
            matmul = matmul.bias(view(bias)?);
        }
        if let Some(addend) = &self.add {
            matmul = matmul.add(view(addend)?);
        }
        if let Some(activation) = flags.activation {
            matmul = matmul.activation(activation);
        }
        if let Some(dtype) = flags.out_dtype {
            matmul = matmul.out_dtype(dtype);
        }
        for (role, operand) in &self.others {
            matmul = match (role, operand.quantized()?) {
                (Role::Up, Some(weight)) => matmul.up_quantized(weight),
                _ => role.bind(matmul, view(operand)?, |weight| oriented(weight, flags.transpose_b)),
            };
        }
        Ok(flags.epilogue.apply(matmul))
    }
}

fn oriented(view: TensorView, is_transposed: bool) -> TensorView {
    if is_transposed { view.t() } else { view }
}
