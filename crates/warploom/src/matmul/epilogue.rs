//! Users' own epilogues and gating, and the built-in options as the expression that they stand for.

use std::borrow::Cow;

use warploom_core::expression::{Binding, Compiled, Half, Read};
use warploom_core::{Scalar, element, ensure, error};
use warploom_cpu::with_standard_floats;

use super::call::Source;
use super::{Matmul, Role};
use crate::tensor::{Layout, Region};
use crate::{DType, Expr, Result, TensorView};

impl<'a> Matmul<'a> {
    /// Replaces the bias, addend, alpha and activation with an expression of your own, fused like them.
    ///
    /// ```
    /// use warploom::{Expr, Matmul, TensorView};
    ///
    /// let x = TensorView::from_slice(&[1.0_f32, 2.0], [1, 2])?;
    /// let w = TensorView::from_slice(&[1.0_f32, -4.0, 3.0, 1.0], [2, 2])?;
    /// let bias = TensorView::from_slice(&[0.0_f32, -1.0], [2])?;
    /// let product = Matmul::new(x, w).operand("bias", bias).scalar("cap", 5.0);
    ///
    /// let built = (Expr::acc() + Expr::named("bias")).min(Expr::named("cap"));
    /// assert_eq!(built, "min(acc + bias, cap)".parse()?);
    /// assert_eq!(product.epilogue(built).run()?.to_vec::<f32>()?, [5.0, -3.0]);
    /// # Ok::<(), warploom::Error>(())
    /// ```
    pub fn epilogue(self, epilogue: Expr) -> Self {
        self.with_setting(|it| it.epilogue = Some(epilogue))
    }

    /// Names a tensor for the [`epilogue`](Self::epilogue). It has any type, and broadcasts to the output unless the
    /// epilogue indexes it.
    pub fn operand(mut self, name: &str, operand: impl Into<TensorView<'a>>) -> Self {
        self.settings.scalars.retain(|(given, _)| given != name);
        self.with_operand(Role::Named(name.into()), operand.into())
    }

    /// Names a number for the [`epilogue`](Self::epilogue). Unlike one written into the expression, it can
    /// change without a kernel being compiled.
    pub fn scalar(self, name: &str, value: f64) -> Self {
        self.with_scalar(name, Scalar::Float(value))
    }

    /// As [`scalar`](Self::scalar), for a number that keeps integers and indices exact.
    pub fn integer(self, name: &str, value: i64) -> Self {
        self.with_scalar(name, Scalar::Integer(value))
    }

    fn with_scalar(mut self, name: &str, value: Scalar) -> Self {
        self.operands.retain(|(role, _)| !matches!(role, Role::Named(given) if given == name));
        self.settings.scalars.retain(|(given, _)| given != name);
        self.settings.scalars.push((name.into(), value));
        self
    }

    /// In a gated product, takes the even columns as the gate and the odd ones as up, in place of the first
    /// half and the second.
    pub fn interleaved(self, interleaved: bool) -> Self {
        self.with_setting(|it| it.interleaved = interleaved)
    }

    /// In a gated product, takes B as the gate's weight alone, and this one of the same type and shape as up's.
    ///
    /// ```
    /// use warploom::{Activation, Matmul, TensorView};
    ///
    /// let x = TensorView::from_slice(&[1.0_f32, 2.0], [1, 2])?;
    /// let gate_proj = TensorView::from_slice(&[10.0_f32, 20.0], [1, 2])?;
    /// let up_proj = TensorView::from_slice(&[1.0_f32, 1.0], [1, 2])?;
    /// let y = Matmul::new(x, gate_proj.t()).up(up_proj.t()).activation(Activation::Swiglu).run()?;
    /// assert_eq!(y.to_vec::<f32>()?, [150.0]);
    /// # Ok::<(), warploom::Error>(())
    /// ```
    pub fn up(self, weight: impl Into<TensorView<'a>>) -> Self {
        self.with_setting(|it| it.encodings[1] = None).with_operand(Role::Up, weight.into())
    }

    /// Multiplies `a[.., rows, :]` in place of A. `rows` holds `[.., M]` integers, and one that is negative or
    /// past A's last row stands for zeros. u8 is refused, since that is how a mask of booleans arrives.
    pub fn gather_rows(self, rows: impl Into<TensorView<'a>>) -> Self {
        self.with_operand(Role::Rows, rows.into())
    }

    /// The whole epilogue, including any scales for rows and columns.
    pub(super) fn expression(&self) -> Result<Cow<'_, Expr>> {
        let asked = self.asked_expression()?;
        Ok(if self.scales_in_epilogue() { Cow::Owned(Self::with_scaled_sums(&asked)) } else { asked })
    }

    /// The caller's expression, or else the one that the options stand for.
    fn asked_expression(&self) -> Result<Cow<'_, Expr>> {
        let has_addend = self.settings.adds_in_place || self.given(&Role::Addend).is_some();
        let has_bias = self.given(&Role::Bias).is_some();
        if let Some(epilogue) = &self.settings.epilogue {
            let options = [
                ("bias", has_bias),
                ("add", has_addend),
                ("alpha", !is_one(self.settings.alpha)),
                ("beta", !is_one(self.settings.beta)),
                ("activation", self.settings.activation.is_some()),
            ];
            for (option, given) in options {
                ensure!(
                    !given,
                    Invalid,
                    "{option} cannot be combined with an epilogue; write it into the expression"
                );
            }
            return Ok(Cow::Borrowed(epilogue));
        }
        let has_names = self.operands.iter().any(|(role, _)| matches!(role, Role::Named(_)));
        ensure!(
            !has_names && self.settings.scalars.is_empty(),
            Invalid,
            "operands are named, but there is no epilogue to use them"
        );
        let scaled = |value, name, factor| {
            if is_one(factor) || is_zero(factor) { value } else { Expr::named(name) * value }
        };
        let mut value = scaled(Expr::acc(), "alpha", self.settings.alpha);
        if has_addend && !is_zero(self.settings.beta) {
            value = value + scaled(Expr::named("add"), "beta", self.settings.beta);
        }
        if has_bias {
            value = value + Expr::named("bias");
        }
        Ok(Cow::Owned(self.settings.activation.into_iter().fold(value, Expr::activate)))
    }

    /// The graph of `expression` for an output of that type, and where each of its operands and then of its tables
    /// comes from.
    pub(super) fn compile(&self, expression: &Expr, output: DType) -> Result<(Compiled, Vec<Source>)> {
        let (mut names, mut sources) = (Vec::new(), Vec::new());
        for (index, (role, region)) in self.operands.iter().enumerate() {
            let is_scale = matches!(role, Role::ScaleA | Role::ScaleB);
            if matches!(role, Role::Bias | Role::Addend | Role::Named(_))
                || (is_scale && self.scales_in_epilogue())
            {
                names.push((role.name(), Binding::Tensor(region.layout.dtype, region.layout.shape())));
                sources.push(Source::Given(index));
            }
        }
        if self.settings.adds_in_place {
            names.push(("add", Binding::Tensor(output, &[])));
            sources.push(Source::Output);
        }
        names.extend(
            self.settings.scalars.iter().map(|(name, value)| (name.as_str(), Binding::Scalar(*value))),
        );
        // Scaled sums are floats, whatever A and B hold.
        let compute = if self.given(&Role::ScaleA).is_some() { DType::F32 } else { self.compute_type() };
        let has_addend = self.settings.adds_in_place || self.given(&Role::Addend).is_some();
        let factors = [
            ("alpha", self.settings.alpha),
            ("beta", if has_addend { self.settings.beta } else { Scalar::Integer(1) }),
        ];
        for (name, factor) in factors.into_iter().filter(|&(_, factor)| !is_one(factor)) {
            names.push((name, Binding::Scalar(factor_for(compute, name, factor)?)));
        }
        let compiled = expression.compile(&names, compute)?;
        for (name, factor) in factors.into_iter().filter(|_| compiled.dtype == DType::F32) {
            let rounded = with_standard_floats(|| element::round(DType::F32, factor).to_f64());
            let is_kept = rounded.is_normal() || !factor.to_f64().is_finite() || is_zero(factor);
            ensure!(is_kept, Invalid, "{name} is {factor}, beyond the range of f32, in which it is applied");
        }
        let source = |&Read { name, half, .. }: &Read| match (sources[name], half) {
            (Source::Given(index), Some(half)) => Ok(Source::HalfOf(index, self.columns(half))),
            (Source::Output, Some(_)) => Err(error!(
                Invalid,
                "the addend of a gated product is wider than its output, so it cannot be in place"
            )),
            (source, _) => Ok(source),
        };
        let sources = compiled.operands.iter().chain(&compiled.tables).map(source).collect::<Result<_>>()?;
        Ok((compiled, sources))
    }

    pub(super) fn columns(&self, half: Half) -> Columns {
        Columns { half, interleaved: self.settings.interleaved }
    }
}

pub(super) fn is_zero(factor: Scalar) -> bool {
    factor.to_f64() == 0.0
}

fn is_one(factor: Scalar) -> bool {
    factor.to_f64() == 1.0
}

/// The `factor` called `name` as a product in `compute` takes it: as an integer wherever that keeps the product exact.
fn factor_for(compute: DType, name: &str, factor: Scalar) -> Result<Scalar> {
    match factor {
        _ if compute.is_float() => Ok(Scalar::Float(factor.to_f64())),
        Scalar::Float(whole) if whole.fract() == 0.0 => {
            let integer = i64::try_from(whole as i128).map(Scalar::Integer);
            integer.map_err(|_| {
                error!(Invalid, "{name} is {factor}, which does not fit an integer product's i64")
            })
        }
        _ => Ok(factor),
    }
}

/// Half the columns of a gated product's tensor.
#[derive(Clone, Copy, Debug)]
pub(super) struct Columns {
    half: Half,
    interleaved: bool,
}

impl Columns {
    /// These columns of `whole`, or all of it if it is broadcast across them.
    pub(super) fn of<'a>(self, whole: &Region<'a>) -> Region<'a> {
        let (mut shape, mut strides) = (whole.layout.shape().to_vec(), whole.layout.strides().to_vec());
        let (Some(size @ (0 | 2..)), Some(stride)) = (shape.last_mut(), strides.last_mut()) else {
            return *whole;
        };
        *size /= 2;
        let first =
            self.half as isize * if self.interleaved { (*size).min(1) } else { *size } as isize * *stride;
        *stride = stride.wrapping_mul(1 + isize::from(self.interleaved));
        let layout =
            Layout::new(whole.layout.dtype, &shape, &strides).expect("a part spans less than the whole");
        whole.moved(layout, first)
    }
}
