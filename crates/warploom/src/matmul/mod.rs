//! The product: its builder here, and what is done with it in the submodules.

mod accumulate;
mod call;
mod check;
mod epilogue;
mod gaps;
mod grouped;
mod lower;
#[cfg(feature = "files")]
mod manifest;
mod offline;
mod outputs;
mod prepared;
mod quantized;
mod replay;
mod scaled;
mod siblings;
mod simulate;
mod sizes;
mod terms;
mod tune;
mod warm;
mod warmup;

use std::ffi::c_void;

use warploom_core::{OperandId, Options, Scalar, Slot};

use crate::quantized::Encoding;
use crate::tensor::Region;
use crate::{Activation, DType, Expr, Plan, Result, Tensor, TensorView, TensorViewMut};
pub(crate) use call::shared_device;
pub use check::Accuracy;
pub use prepared::{Prepared, Weight};
pub use replay::Replay;
pub use siblings::Siblings;
pub(crate) use siblings::WarmSiblings;
pub use simulate::Simulation;
pub(crate) use simulate::fits_simulator;
pub(crate) use sizes::alignment;
pub use tune::Tuning;
pub(crate) use warm::{Signature, Warm};

/// `activation(alpha * A @ B + beta * add + bias)`, computed in one pass and rounded once.
///
/// Shapes follow NumPy's `matmul`: the last two axes are the matrices, the others broadcast, and a vector
/// stands for a row on the left or a column on the right. Operands of different types are multiplied in the
/// smallest type that holds both. On a GPU, a call returns once its work is queued.
///
/// ```
/// use warploom::{Matmul, TensorView, TensorViewMut};
///
/// let a = TensorView::from_slice(&[1.0_f32, 2.0, 3.0, 4.0], [2, 2])?;
/// let x = TensorView::from_slice(&[1.0_f32, -1.0], [2])?;
/// let mut y = [10.0_f32, 20.0];
/// Matmul::new(a, x).alpha(2.0).add_in_place().run_into(TensorViewMut::from_slice(&mut y, [2])?)?;
/// assert_eq!(y, [8.0, 18.0]);
/// # Ok::<(), warploom::Error>(())
/// ```
#[derive(Clone)]
#[must_use = "a product does nothing until it is run"]
pub struct Matmul<'a> {
    a: Region<'a>,
    b: Region<'a>,
    /// Every other tensor that is read, in the order in which they were given.
    operands: Vec<(Role, Region<'a>)>,
    settings: Settings,
    step: Option<accumulate::Step>,
    allocator: Option<Allocator<'a>>,
}

/// All that lowering reads of a product beside its tensors.
#[derive(Clone, PartialEq, Eq, Hash)]
struct Settings {
    /// How B and a separate up weight are quantised, if they are. Their regions then hold the codes.
    encodings: [Option<Encoding>; 2],
    epilogue: Option<Expr>,
    scalars: Vec<(String, Scalar)>,
    interleaved: bool,
    adds_in_place: bool,
    alpha: Scalar,
    beta: Scalar,
    activation: Option<Activation>,
    out_dtype: Option<DType>,
    tf32: bool,
    constant_weight: bool,
    options: Options,
    plan: Plan,
}

/// Gives the address of the given number of bytes of scratch memory.
type Allocator<'a> = &'a (dyn Fn(usize) -> Result<*mut c_void> + Sync);

/// What a tensor is to the product.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
enum Role {
    Bias,
    Addend,
    Named(String),
    Up,
    Rows,
    ScaleA,
    ScaleB,
    Ends,
    KEnds,
    /// A quantised weight's scales, zero points or order.
    OfWeight(Slot),
    /// In a further term of a sum, a part of one factor.
    Term(usize, OperandId, usize),
}

impl Role {
    fn name(&self) -> &str {
        match self {
            Self::Bias => "bias",
            Self::Addend => "add",
            Self::Named(name) => name,
            Self::Up => "up",
            Self::Rows => "rows",
            Self::ScaleA => "scale_a",
            Self::ScaleB => "scale_b",
            Self::Ends | Self::KEnds => "the groups' offsets",
            Self::OfWeight(_) => "a part of the weight",
            &Self::Term(index, id, part) => Slot::Term(index, id, part).name(),
        }
    }
}

impl<'a> Matmul<'a> {
    /// The product of `a`, which is `[.., M, K]`, and `b`, which is `[.., K, N]`.
    pub fn new(a: impl Into<TensorView<'a>>, b: impl Into<TensorView<'a>>) -> Self {
        let settings = Settings {
            encodings: [None; 2],
            epilogue: None,
            scalars: Vec::new(),
            interleaved: false,
            adds_in_place: false,
            alpha: Scalar::Float(1.0),
            beta: Scalar::Float(1.0),
            activation: None,
            out_dtype: None,
            tf32: false,
            constant_weight: false,
            options: Options::default(),
            plan: Plan::default(),
        };
        Self { a: a.into().0, b: b.into().0, operands: Vec::new(), settings, step: None, allocator: None }
    }

    /// Adds a tensor of any type that broadcasts to the output, usually `[N]`.
    pub fn bias(self, bias: impl Into<TensorView<'a>>) -> Self {
        self.with_operand(Role::Bias, bias.into())
    }

    /// Adds `beta` times a tensor of any type that broadcasts to the output.
    #[expect(clippy::should_implement_trait, reason = "it is the option's name in the command and in Python")]
    pub fn add(self, addend: impl Into<TensorView<'a>>) -> Self {
        self.with_setting(|it| it.adds_in_place = false).with_operand(Role::Addend, addend.into())
    }

    /// Takes what the output of [`run_into`](Self::run_into) already holds as the addend.
    pub fn add_in_place(mut self) -> Self {
        self.operands.retain(|(role, _)| *role != Role::Addend);
        self.with_setting(|it| it.adds_in_place = true)
    }

    fn with_setting(mut self, change: impl FnOnce(&mut Settings)) -> Self {
        change(&mut self.settings);
        self
    }

    fn with_operand(mut self, role: Role, view: TensorView<'a>) -> Self {
        self.operands.retain(|(given, _)| *given != role);
        self.operands.push((role, view.0));
        self
    }

    /// The tensor that has this role, with its place among the operands.
    fn given(&self, role: &Role) -> Option<(usize, &Region<'a>)> {
        let index = self.operands.iter().position(|(given, _)| given == role)?;
        Some((index, &self.operands[index].1))
    }

    /// A, B and the other tensors that are read.
    fn inputs(&self) -> impl Iterator<Item = &Region<'a>> {
        [&self.a, &self.b].into_iter().chain(self.operands.iter().map(|(_, region)| region))
    }

    /// The [`inputs`](Self::inputs), to be replaced with others of their layouts.
    fn inputs_mut(&mut self) -> impl Iterator<Item = &mut Region<'a>> {
        [&mut self.a, &mut self.b].into_iter().chain(self.operands.iter_mut().map(|(_, region)| region))
    }

    /// Scales the product. At zero, A and B are not read. A whole number keeps an integer product exact.
    pub fn alpha(self, alpha: f64) -> Self {
        self.with_setting(|it| it.alpha = Scalar::Float(alpha))
    }

    /// As [`alpha`](Self::alpha), for an integer that an f64 may not hold.
    pub fn integer_alpha(self, alpha: i64) -> Self {
        self.with_setting(|it| it.alpha = Scalar::Integer(alpha))
    }

    /// Scales the addend. At zero, it is not read.
    pub fn beta(self, beta: f64) -> Self {
        self.with_setting(|it| it.beta = Scalar::Float(beta))
    }

    /// As [`beta`](Self::beta), for an integer that an f64 may not hold.
    pub fn integer_beta(self, beta: i64) -> Self {
        self.with_setting(|it| it.beta = Scalar::Integer(beta))
    }

    /// Applies a function to each element, last of all. A gated one halves the columns.
    pub fn activation(self, activation: Activation) -> Self {
        self.with_setting(|it| it.activation = Some(activation))
    }

    /// Sets the output's type, which is otherwise the [`DType::output_type`] of the operands.
    pub fn out_dtype(self, dtype: DType) -> Self {
        self.with_setting(|it| it.out_dtype = Some(dtype))
    }

    /// Allows f32 operands to be rounded to TF32, which matrix units multiply several times as fast.
    pub fn tf32(self, tf32: bool) -> Self {
        self.with_setting(|it| it.tf32 = tf32)
    }

    /// Demands that a row's bits depend neither on M nor on the other rows.
    pub fn batch_invariant(mut self, batch_invariant: bool) -> Self {
        self.settings.options.batch_invariant = batch_invariant;
        self
    }

    /// Says that this weight meets only a few numbers of rows, as in a compiled or captured model. On a GPU each then
    /// gets the best plan for its own size, which may take a kernel of its own, in place of the best of the 16 kernels
    /// that serve the weight at every M. That plan may add in another order.
    pub fn fixed_size(mut self, fixed_size: bool) -> Self {
        self.settings.options.fixed_size = fixed_size;
        self
    }

    /// Promises that no earlier kernel in the stream is still writing B, so that loading it may start early.
    pub fn constant_weight(self, constant_weight: bool) -> Self {
        self.with_setting(|it| it.constant_weight = constant_weight)
    }

    /// Keeps a persistent kernel to `sm_count` of a GPU's SMs (CUs on AMD), which leaves room
    /// for communication kernels beside it.
    pub fn core_limit(mut self, sm_count: u32) -> Self {
        self.settings.options.core_limit = Some(sm_count);
        self
    }

    /// Bounds the scratch memory in which a GPU keeps copies of the operands and slices of K, in place of 512 MiB. A
    /// product that would need more than `bytes` is computed in panels, with the same bits. A panel is at least one
    /// tile over all of K, and only the outermost axis of a batch is cut.
    pub fn scratch_limit(mut self, bytes: u64) -> Self {
        self.settings.options.scratch_limit = Some(bytes);
        self
    }

    /// Fixes some or all of the planner's choices. An illegal plan is refused, and so is any on the CPU.
    pub fn plan(self, plan: Plan) -> Self {
        self.with_setting(|it| it.plan = plan)
    }

    /// Takes a GPU's scratch memory from a framework's allocator. `allocate` is given a size in bytes, at most
    /// once a launch, and only if the plan needs any.
    ///
    /// # Safety
    ///
    /// `allocate` returns that much memory on the product's device, aligned to 256 bytes, which nothing else
    /// uses until the launch has ended.
    pub unsafe fn scratch_from(self, allocate: &'a (dyn Fn(usize) -> Result<*mut c_void> + Sync)) -> Self {
        Self { allocator: Some(allocate), ..self }
    }

    /// The shape of the result, or why the shapes do not fit.
    pub fn output_shape(&self) -> Result<Vec<usize>> {
        Ok(self.fresh_output()?.layout.shape().to_vec())
    }

    /// The type of the result.
    pub fn output_dtype(&self) -> DType {
        self.settings.out_dtype.or_else(|| self.first_result_type()).unwrap_or(self.natural_output_type())
    }

    fn result_count(&self) -> Result<usize> {
        self.settings.epilogue.as_ref().map_or(Ok(1), |epilogue| epilogue.outputs().map(|all| all.len()))
    }

    /// Computes the product into a new tensor on the operands' device.
    pub fn run(&self) -> Result<Tensor> {
        let count = self.result_count()?;
        warploom_core::ensure!(count == 1, Invalid, "the epilogue has {count} results; use run_all");
        Ok(self.run_all()?.remove(0))
    }

    /// Computes the product into `output`, which may have any type and strides. It must not overlap an input,
    /// unless that is the addend, element for element.
    pub fn run_into<'o>(&self, output: impl Into<TensorViewMut<'o>>) -> Result<()> {
        // SAFETY: the output came from a mutable view.
        unsafe { self.run_regions(&output.into().0, &[]) }
    }

    fn tensors<'t>(&'t self, output: &'t Region<'t>, extras: &'t [Region<'t>]) -> call::Tensors<'t> {
        let operands = self.operands.iter().map(|(role, region)| (role.name(), region)).collect();
        call::Tensors { a: &self.a, b: &self.b, operands, output, extras }
    }
}

impl std::fmt::Debug for Matmul<'_> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Matmul")
            .field("a", &TensorView(self.a))
            .field("b", &TensorView(self.b))
            .finish_non_exhaustive()
    }
}
