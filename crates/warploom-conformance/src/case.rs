//! One product with its tensors, and what makes its result right.

use std::fmt;

use warploom::{Activation, DType, Device, Error, Matmul, Plan, Result, Target, Tensor, TensorView};
use warploom_core::{Problem, ensure, error};

use crate::Suite;
use crate::operand::{Operand, Values, numbers};

#[derive(Clone, Debug)]
pub(crate) struct Case {
    pub(crate) a: Operand,
    pub(crate) b: Operand,
    pub(crate) bias: Option<Operand>,
    pub(crate) addend: Option<Operand>,
    pub(crate) output: Operand,
    pub(crate) adds_in_place: bool,
    pub(crate) alpha: f64,
    pub(crate) beta: f64,
    pub(crate) activation: Option<Activation>,
    pub(crate) batch_invariant: bool,
    pub(crate) constant_weight: bool,
    pub(crate) tf32: bool,
    pub(crate) core_limit: Option<u32>,
    pub(crate) plan: Plan,
}

impl Case {
    pub(crate) fn new(a: Operand, b: Operand, output: Operand) -> Self {
        Self {
            a,
            b,
            bias: None,
            addend: None,
            output,
            adds_in_place: false,
            alpha: 1.0,
            beta: 1.0,
            activation: None,
            batch_invariant: false,
            constant_weight: false,
            tf32: false,
            core_limit: None,
            plan: Plan::default(),
        }
    }

    /// A product of row-major ones into a dirty output.
    pub(crate) fn ones(dtype: DType, batch: &[usize], [m, n, k]: [usize; 3]) -> Self {
        let dense =
            |dtype, shape: [usize; 2], values| Operand::dense(dtype, &[batch, &shape].concat(), values);
        let ones = Values::All(1.0);
        Self::new(
            dense(dtype, [m, k], ones),
            dense(dtype, [k, n], ones),
            dense(dtype.output_type(), [m, n], Values::Poison),
        )
    }

    #[must_use]
    pub(crate) fn with(mut self, change: impl FnOnce(&mut Self)) -> Self {
        change(&mut self);
        self
    }

    fn inputs(&self) -> impl Iterator<Item = &Operand> {
        [&self.a, &self.b].into_iter().chain(&self.bias).chain(&self.addend)
    }

    /// The product of one view for each of the [`inputs`](Self::inputs).
    fn matmul<'a>(&self, views: Vec<TensorView<'a>>) -> Matmul<'a> {
        let mut matmul =
            Matmul::new(views[0], views[1]).alpha(self.alpha).beta(self.beta).out_dtype(self.output.dtype);
        matmul = matmul
            .batch_invariant(self.batch_invariant)
            .constant_weight(self.constant_weight)
            .tf32(self.tf32);
        if self.bias.is_some() {
            matmul = matmul.bias(views[2]);
        }
        if self.addend.is_some() {
            matmul = matmul.add(views[views.len() - 1]);
        }
        if self.adds_in_place {
            matmul = matmul.add_in_place();
        }
        let matmul = self.activation.into_iter().fold(matmul, Matmul::activation);
        self.core_limit.into_iter().fold(matmul, Matmul::core_limit)
    }

    fn matmul_of<'a>(&self, buffers: &'a [Tensor]) -> Result<Matmul<'a>> {
        let views = self.inputs().zip(buffers).map(|(operand, buffer)| operand.view(buffer));
        Ok(self.matmul(views.collect::<Result<_>>()?))
    }

    /// The product with no data, under these fixed choices.
    fn planned(&self, fixed: Plan) -> Result<Matmul<'static>> {
        Ok(self.matmul(self.inputs().map(Operand::placeholder).collect::<Result<_>>()?).plan(fixed))
    }

    /// The planner's choice among the plans that make the `fixed` choices.
    pub(crate) fn best_plan(&self, target: &Target, fixed: Plan) -> Result<Plan> {
        let plan = self.planned(fixed.clone())?.best_plan_for(target, self.output.placeholder()?);
        plan.map_err(|failure| self.blame(&fixed, &failure))
    }

    /// What the planner says of this product under its plan.
    pub(crate) fn explanation(&self, target: &Target) -> Result<String> {
        self.planned(self.plan.clone())?.explain(target)
    }

    /// The product as the planner sees it.
    pub(crate) fn problem(&self) -> Result<Problem> {
        self.planned(Plan::default())?.problem_for(self.output.placeholder()?)
    }

    /// Runs the product, holds it to the reference's bound, and returns it on the CPU.
    pub(crate) fn verify(&self, suite: &Suite) -> Result<Tensor> {
        let mut plan = self.plan.clone();
        self.run_and_check(suite, &mut plan).map_err(|failure| self.blame(&plan, &failure))
    }

    /// As [`verify`](Self::verify), and each element must be `want` of its row-major index.
    pub(crate) fn expect(&self, suite: &Suite, want: impl Fn(usize) -> f64) -> Result<()> {
        compare(self.verify(suite)?.view(), want).map_err(|failure| self.blame(&self.plan, &failure))
    }

    fn blame(&self, plan: &Plan, failure: &Error) -> Error {
        Error::new(failure.kind(), format!("{failure}\n    product: {self}\n    plan: {plan}"))
    }

    fn run_and_check(&self, suite: &Suite, plan: &mut Plan) -> Result<Tensor> {
        let inputs = self.inputs().map(Operand::buffer).collect::<Result<Vec<_>>>()?;
        let before = self.output.buffer()?;
        let after = self.run(suite, &inputs, &before, plan)?;
        let result = self.output.view(&after)?.to_device(&Device::cpu())?;
        self.output.check_surroundings(after)?;

        let on_cpu = self.matmul_of(&inputs)?;
        let on_cpu = if self.adds_in_place { on_cpu.add(self.output.view(&before)?) } else { on_cpu };
        suite.check(&on_cpu, [result.view()])?;
        // The reference only samples a large product, and its bound has room that exact sums do not need.
        if self.is_exact() && !suite.device.is_cpu() {
            let want = numbers(on_cpu.run()?.view())?;
            compare(result.view(), |index| want[index])?;
        }
        Ok(result)
    }

    /// Returns the output's buffer on the CPU, and leaves the plan that ran in `plan`.
    fn run(&self, suite: &Suite, inputs: &[Tensor], output: &Tensor, plan: &mut Plan) -> Result<Tensor> {
        let inputs = inputs.iter().map(|input| input.to_device(&suite.device)).collect::<Result<Vec<_>>>()?;
        let matmul = self.matmul_of(&inputs)?.plan(self.plan.clone());
        let mut target = output.to_device(&suite.device)?;
        *plan = matmul.prepare_for(self.output.view(&target)?)?.plan().unwrap_or_default();

        matmul.run_into(self.output.view_mut(&mut target)?)?;
        let first = target.to_device(&Device::cpu())?;
        for matmul in std::iter::repeat_n(suite.again(&matmul), 2).flatten() {
            target.view_mut().copy_from_bytes(output.as_bytes()?)?;
            matmul.run_into(self.output.view_mut(&mut target)?)?;
            ensure!(
                target.to_bytes()? == first.as_bytes()?,
                Internal,
                "the same call gave other bits the next time"
            );
        }
        Ok(first)
    }

    fn is_exact(&self) -> bool {
        let is_whole = |operand: &Operand| matches!(operand.values, Values::Integers(_));
        self.inputs().all(is_whole) && matches!(self.activation, None | Some(Activation::Relu))
    }
}

/// Fails at the first element that is not `want` of its row-major index.
pub(crate) fn compare(result: TensorView, want: impl Fn(usize) -> f64) -> Result<()> {
    let columns = result.shape().last().copied().unwrap_or(1);
    match numbers(result)?.into_iter().enumerate().find(|&(index, got)| got != want(index)) {
        Some((index, got)) => Err(error!(
            Internal,
            "row {}, column {}: got {got}, want {}",
            index / columns,
            index % columns,
            want(index)
        )),
        None => Ok(()),
    }
}

impl fmt::Display for Case {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} x {} -> {}", self.a, self.b, self.output)?;
        let options = [
            self.bias.as_ref().map(|bias| format!("bias {bias}")),
            self.addend.as_ref().map(|addend| format!("add {addend}")),
            self.adds_in_place.then(|| "add in place".to_owned()),
            (self.alpha != 1.0).then(|| format!("alpha {}", self.alpha)),
            (self.beta != 1.0).then(|| format!("beta {}", self.beta)),
            self.activation.map(|activation| activation.to_string()),
            self.batch_invariant.then(|| "batch invariant".to_owned()),
            self.constant_weight.then(|| "constant weight".to_owned()),
            self.tf32.then(|| "tf32".to_owned()),
            self.core_limit.map(|count| format!("at most {count} SMs")),
        ];
        options.iter().flatten().try_for_each(|option| write!(f, "; {option}"))
    }
}
