//! Describing a product, and running it.

use std::ffi::{c_char, c_int};
use std::mem::MaybeUninit;

use warploom::{Matmul, Result};

use crate::status::{WarploomStatus, guard};
use crate::view::{self, WarploomShape, WarploomView, input};
use crate::weight::WarploomWeight;
use crate::{create, given, invalid, release, text};

/// A product and its operands: activation(alpha * A @ B + beta * add + bias), or an epilogue of the caller's own.
pub struct WarploomMatmul(pub(crate) Matmul<'static>);

/// Replaces the product with what `with` makes of it, unless that fails.
fn change(
    matmul: Option<&mut WarploomMatmul>,
    with: impl FnOnce(Matmul<'static>) -> Result<Matmul<'static>>,
) -> WarploomStatus {
    guard(|| {
        let WarploomMatmul(matmul) = given(matmul, "matmul")?;
        *matmul = with(matmul.clone())?;
        Ok(())
    })
}

/// The product of `a`, which is [.., M, K], and `b`, which is [.., K, N]. Shapes broadcast as in NumPy's matmul.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn warploom_matmul_new(
    a: Option<&WarploomView>,
    b: Option<&WarploomView>,
    result: Option<&mut MaybeUninit<*mut WarploomMatmul>>,
) -> WarploomStatus {
    create(result, || Ok(WarploomMatmul(Matmul::new(input(a, "a")?, input(b, "b")?))))
}

/// The product of `x`, which is [.., M, K] of f16, bf16 or f32, and the transpose of `weight`, which is [.., N, K].
#[unsafe(no_mangle)]
pub unsafe extern "C" fn warploom_matmul_quantized(
    x: Option<&WarploomView>,
    weight: Option<&'static WarploomWeight>,
    result: Option<&mut MaybeUninit<*mut WarploomMatmul>>,
) -> WarploomStatus {
    create(result, || Ok(WarploomMatmul(Matmul::quantized(input(x, "x")?, &given(weight, "weight")?.0))))
}

/// Adds `bias`, which has any type and broadcasts to the output.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn warploom_matmul_bias(
    matmul: Option<&mut WarploomMatmul>,
    bias: Option<&WarploomView>,
) -> WarploomStatus {
    change(matmul, |matmul| Ok(matmul.bias(input(bias, "bias")?)))
}

/// Adds beta times `addend`, which broadcasts to the output. It may be the output itself, element for element.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn warploom_matmul_add(
    matmul: Option<&mut WarploomMatmul>,
    addend: Option<&WarploomView>,
) -> WarploomStatus {
    change(matmul, |matmul| Ok(matmul.add(input(addend, "addend")?)))
}

/// Scales the product by `alpha`, which is otherwise 1.
#[unsafe(no_mangle)]
pub extern "C" fn warploom_matmul_alpha(matmul: Option<&mut WarploomMatmul>, alpha: f64) -> WarploomStatus {
    change(matmul, |matmul| Ok(matmul.alpha(alpha)))
}

/// Scales the addend by `beta`, which is otherwise 1.
#[unsafe(no_mangle)]
pub extern "C" fn warploom_matmul_beta(matmul: Option<&mut WarploomMatmul>, beta: f64) -> WarploomStatus {
    change(matmul, |matmul| Ok(matmul.beta(beta)))
}

/// Applies "relu", "gelu", "gelu-tanh", "silu", "sigmoid" or "tanh" last of all, or "swiglu" or "geglu", which halve
/// the columns.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn warploom_matmul_activation(
    matmul: Option<&mut WarploomMatmul>,
    name: *const c_char,
) -> WarploomStatus {
    change(matmul, |matmul| Ok(matmul.activation(text(name, "name")?.parse()?)))
}

/// Replaces the bias, addend, alpha and activation with an `expression` such as "min(acc + shift, cap)".
#[unsafe(no_mangle)]
pub unsafe extern "C" fn warploom_matmul_epilogue(
    matmul: Option<&mut WarploomMatmul>,
    expression: *const c_char,
) -> WarploomStatus {
    change(matmul, |matmul| Ok(matmul.epilogue(text(expression, "expression")?.parse()?)))
}

/// Gives the epilogue an array under a `name`. It has any type, and broadcasts to the output.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn warploom_matmul_operand(
    matmul: Option<&mut WarploomMatmul>,
    name: *const c_char,
    operand: Option<&WarploomView>,
) -> WarploomStatus {
    change(matmul, |matmul| Ok(matmul.operand(text(name, "name")?, input(operand, "operand")?)))
}

/// Gives the epilogue a number under a `name`. A new value compiles no kernel.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn warploom_matmul_scalar(
    matmul: Option<&mut WarploomMatmul>,
    name: *const c_char,
    value: f64,
) -> WarploomStatus {
    change(matmul, |matmul| Ok(matmul.scalar(text(name, "name")?, value)))
}

/// Gives the epilogue a whole number under a `name`, which keeps integers and indices exact.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn warploom_matmul_integer(
    matmul: Option<&mut WarploomMatmul>,
    name: *const c_char,
    value: i64,
) -> WarploomStatus {
    change(matmul, |matmul| Ok(matmul.integer(text(name, "name")?, value)))
}

/// In a gated product, takes B as the gate's weight alone, and `weight` as up's.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn warploom_matmul_up(
    matmul: Option<&mut WarploomMatmul>,
    weight: Option<&WarploomView>,
) -> WarploomStatus {
    change(matmul, |matmul| Ok(matmul.up(input(weight, "weight")?)))
}

/// In a gated product of a quantised weight, takes `weight`, of the same format, as up's.
#[unsafe(no_mangle)]
pub extern "C" fn warploom_matmul_up_quantized(
    matmul: Option<&mut WarploomMatmul>,
    weight: Option<&'static WarploomWeight>,
) -> WarploomStatus {
    change(matmul, |matmul| Ok(matmul.up_quantized(&given(weight, "weight")?.0)))
}

/// In a gated product, takes B's even columns as the gate if `interleaved` is true, and otherwise its first half.
#[unsafe(no_mangle)]
pub extern "C" fn warploom_matmul_interleaved(
    matmul: Option<&mut WarploomMatmul>,
    interleaved: c_int,
) -> WarploomStatus {
    change(matmul, |matmul| Ok(matmul.interleaved(interleaved != 0)))
}

/// Multiplies the rows of A that the integers in `rows` name. One that is out of range stands for zeros.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn warploom_matmul_gather_rows(
    matmul: Option<&mut WarploomMatmul>,
    rows: Option<&WarploomView>,
) -> WarploomStatus {
    change(matmul, |matmul| Ok(matmul.gather_rows(input(rows, "rows")?)))
}

/// Gives fp8 or i8 operands their f32 scales, whose shapes say what each covers: a tensor, a row, a column or a block.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn warploom_matmul_scales(
    matmul: Option<&mut WarploomMatmul>,
    scale_a: Option<&WarploomView>,
    scale_b: Option<&WarploomView>,
) -> WarploomStatus {
    change(matmul, |matmul| Ok(matmul.scales(input(scale_a, "scale_a")?, input(scale_b, "scale_b")?)))
}

/// Divides the rows of A among the G matrices of B. `ends` holds G of i32, each one past the last row of its group.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn warploom_matmul_groups(
    matmul: Option<&mut WarploomMatmul>,
    ends: Option<&WarploomView>,
) -> WarploomStatus {
    change(matmul, |matmul| Ok(matmul.groups(input(ends, "ends")?)))
}

/// If `tf32` is true, allows f32 operands to be rounded to TF32.
#[unsafe(no_mangle)]
pub extern "C" fn warploom_matmul_tf32(matmul: Option<&mut WarploomMatmul>, tf32: c_int) -> WarploomStatus {
    change(matmul, |matmul| Ok(matmul.tf32(tf32 != 0)))
}

/// If `batch_invariant` is true, makes a row's bits depend neither on M nor on the other rows.
#[unsafe(no_mangle)]
pub extern "C" fn warploom_matmul_batch_invariant(
    matmul: Option<&mut WarploomMatmul>,
    batch_invariant: c_int,
) -> WarploomStatus {
    change(matmul, |matmul| Ok(matmul.batch_invariant(batch_invariant != 0)))
}

/// If `constant_weight` is true, promises that no earlier kernel in the stream is still writing B.
#[unsafe(no_mangle)]
pub extern "C" fn warploom_matmul_constant_weight(
    matmul: Option<&mut WarploomMatmul>,
    constant_weight: c_int,
) -> WarploomStatus {
    change(matmul, |matmul| Ok(matmul.constant_weight(constant_weight != 0)))
}

/// Fixes some or all of the planner's choices for a GPU, as in "atom=wgmma,stages=4".
#[unsafe(no_mangle)]
pub unsafe extern "C" fn warploom_matmul_plan(
    matmul: Option<&mut WarploomMatmul>,
    plan: *const c_char,
) -> WarploomStatus {
    change(matmul, |matmul| Ok(matmul.plan(text(plan, "plan")?.parse()?)))
}

/// The shape and the usual type of result number `index`, counting from 0, or why the operands do not fit.
#[unsafe(no_mangle)]
pub extern "C" fn warploom_matmul_output(
    matmul: Option<&WarploomMatmul>,
    index: usize,
    result: Option<&mut MaybeUninit<WarploomShape>>,
) -> WarploomStatus {
    guard(|| {
        let all = given(matmul, "matmul")?.0.outputs()?;
        let output = all
            .get(index)
            .ok_or_else(|| invalid(format!("the product has {} results, so no number {index}", all.len())))?;
        given(result, "result")?.write(WarploomShape::new(output.dtype(), output.shape()));
        Ok(())
    })
}

/// Computes the product into `count` `outputs`, one for each of the epilogue's results. The first has any type and
/// strides, and the others are row-major. On a GPU the call returns once its work is queued.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn warploom_matmul_run(
    matmul: Option<&WarploomMatmul>,
    outputs: *const WarploomView,
    count: usize,
) -> WarploomStatus {
    guard(|| given(matmul, "matmul")?.0.run_all_into(view::outputs(outputs, count)?))
}

/// Releases the handle. Work that it has queued goes on.
#[unsafe(no_mangle)]
pub extern "C" fn warploom_matmul_free(matmul: Option<Box<WarploomMatmul>>) {
    release(matmul);
}
