//! Products that are planned and compiled once, and launched often.

use std::mem::MaybeUninit;

use warploom::{Prepared, Result, Weight};

use crate::matmul::WarploomMatmul;
use crate::status::{WarploomStatus, guard};
use crate::view::{self, WarploomView, input};
use crate::weight::WarploomWeight;
use crate::{array, create, given, release};

/// A product with its kernels compiled. It borrows nothing: each launch takes views of the same types, shapes and
/// strides, and runs on their stream.
pub struct WarploomPrepared(Prepared);

/// Plans and compiles `matmul` for a first output like `output`, whose elements are not touched.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn warploom_matmul_prepare(
    matmul: Option<&WarploomMatmul>,
    output: Option<&WarploomView>,
    result: Option<&mut MaybeUninit<*mut WarploomPrepared>>,
) -> WarploomStatus {
    create(result, || given(matmul, "matmul")?.0.prepare_for(input(output, "output")?).map(WarploomPrepared))
}

/// As warploom_matmul_prepare, for `count` results like `outputs`, such as the caches that an epilogue scatters into.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn warploom_matmul_prepare_all(
    matmul: Option<&WarploomMatmul>,
    outputs: *const WarploomView,
    count: usize,
    result: Option<&mut MaybeUninit<*mut WarploomPrepared>>,
) -> WarploomStatus {
    create(result, || {
        let outputs = array(outputs, count, "outputs")?.iter().map(|output| input(Some(output), "an output"));
        given(matmul, "matmul")?.0.prepare_for_all(outputs.collect::<Result<Vec<_>>>()?).map(WarploomPrepared)
    })
}

/// Computes the product of `a` and `b` into `outputs`. `operands` are all the other views that it reads, such as the
/// bias, in the order in which the WarploomMatmul was given them. They may be null if there are none.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn warploom_prepared_launch(
    prepared: Option<&WarploomPrepared>,
    a: Option<&WarploomView>,
    b: Option<&WarploomView>,
    operands: *const WarploomView,
    operand_count: usize,
    outputs: *const WarploomView,
    output_count: usize,
) -> WarploomStatus {
    guard(|| launch(prepared, a, input(b, "b")?.into(), (operands, operand_count), (outputs, output_count)))
}

/// As warploom_prepared_launch, with a quantised `weight` as B. `up` is null unless the product has a second weight.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn warploom_prepared_launch_quantized(
    prepared: Option<&WarploomPrepared>,
    a: Option<&WarploomView>,
    weight: Option<&WarploomWeight>,
    up: Option<&WarploomWeight>,
    operands: *const WarploomView,
    operand_count: usize,
    outputs: *const WarploomView,
    output_count: usize,
) -> WarploomStatus {
    guard(|| {
        let weight = &given(weight, "weight")?.0;
        let b = up.map_or(weight.into(), |up| (weight, &up.0).into());
        launch(prepared, a, b, (operands, operand_count), (outputs, output_count))
    })
}

unsafe fn launch(
    prepared: Option<&WarploomPrepared>,
    a: Option<&WarploomView>,
    b: Weight,
    (operands, operand_count): (*const WarploomView, usize),
    (outputs, output_count): (*const WarploomView, usize),
) -> Result<()> {
    let operands =
        array(operands, operand_count, "operands")?.iter().map(|view| input(Some(view), "an operand"));
    let (operands, outputs) = (operands.collect::<Result<Vec<_>>>()?, view::outputs(outputs, output_count)?);
    given(prepared, "prepared")?.0.launch_all(input(a, "a")?, b, &operands, outputs)
}

/// Releases the handle. Work that it has queued goes on.
#[unsafe(no_mangle)]
pub extern "C" fn warploom_prepared_free(prepared: Option<Box<WarploomPrepared>>) {
    release(prepared);
}
