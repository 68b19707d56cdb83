//! The epilogue's functions and reductions, over the whole of each type's range.

use warploom::DType::{self, BF16, F32, F64, I8, I32, U8};
use warploom::{ErrorKind, Expr, Matmul, Result};
use warploom_core::element::Limits;
use warploom_core::random::Random;

use super::ranges::{about, magnitude, uniform};
use crate::Suite;
use crate::case::compare;

super::rows![
    functions_are_right_at_the_ends_of_the_range,
    angles_and_powers_of_any_size_are_within_their_bounds,
    a_minimum_ignores_what_lies_past_the_edge,
];

/// Holds `functions` of `x` and `y` to their bounds, on every pair of those arguments, which are rounded to `dtype`.
/// They are operands of the epilogue, so the bound allows for no error in them.
fn check_on_pairs(
    suite: &Suite,
    functions: &[&str],
    [dtype, output]: [DType; 2],
    [x, y]: [&[f64]; 2],
) -> Result<()> {
    let (a, b) = (suite.tensor(dtype, &[y.len(), 1], |_| 0.0)?, suite.tensor(dtype, &[1, x.len()], |_| 0.0)?);
    let (x, y) =
        (suite.tensor(dtype, &[x.len()], |at| x[at])?, suite.tensor(dtype, &[y.len(), 1], |at| y[at])?);
    let text = functions.iter().map(|result| format!("{output}({result})")).collect::<Vec<_>>().join(", ");
    let product = Matmul::new(&a, &b).operand("x", &x).operand("y", &y).epilogue(text.parse::<Expr>()?);
    match product.run_all() {
        Err(refusal) if refusal.kind() == ErrorKind::Unsupported && dtype == F64 => Ok(()),
        results => product.check_all(&results?).map(drop).map_err(|failure| about(&text, &failure)),
    }
}

/// Each of `sizes` with both signs, and NaN.
fn with_signs_and_nan(sizes: &[f64]) -> Vec<f64> {
    sizes.iter().flat_map(|&size| [size, -size]).chain([f64::NAN]).collect()
}

fn functions_are_right_at_the_ends_of_the_range(suite: &Suite) -> Result<()> {
    // Where subnormals may be flushed, half of an argument is none either.
    let least = suite.smallest(F32).max(4.0 * suite.flushed_below());
    let small = [0.0, least, 1000.0 * least, 5e-38, 1e-20, 0.3, 1.0, 2.0];
    let arguments =
        with_signs_and_nan(&[&small[..], &[87.0, 89.0, 104.0, 1e20, 3.4e38, f64::INFINITY]].concat());
    let quotient = format!("where(abs(x / y) < {:e}, 0, x / y)", 1.01 * suite.flushed_below());
    let functions: [&[&str]; 4] = [
        &["exp(x)", "log(x)", "sqrt(x)", "erf(x)", &quotient, "min(x, y)", "max(x, y)"],
        &["relu(x)", "gelu(x)", "gelu_tanh(x)", "silu(x)", "sigmoid(x)", "tanh(x)"],
        &[
            "relu_slope(x)",
            "gelu_slope(x)",
            "gelu_tanh_slope(x)",
            "silu_slope(x)",
            "sigmoid_slope(x)",
            "tanh_slope(x)",
        ],
        &["sin(x)", "cos(x)", "rsqrt(x)", "pow(x, y)"],
    ];
    // Functions may be coarser in bf16.
    let mut cases = functions.into_iter().flat_map(|functions| [(functions, F32), (functions, BF16)]);
    cases.try_for_each(|(functions, output)| check_on_pairs(suite, functions, [F32, output], [&arguments; 2]))
}

fn angles_and_powers_of_any_size_are_within_their_bounds(suite: &Suite) -> Result<()> {
    let random = &mut Random::new(1);
    for dtype in [F32, F64] {
        let mut draw = |index| match index % 4 {
            0 => magnitude(random, 1.0, Limits::of(dtype).largest),
            1 => magnitude(random, Limits::of(dtype).smallest_normal, 1.0),
            2 => 1.0 + uniform(random).powi(9),
            _ => 8.0 * uniform(random),
        };
        let x =
            with_signs_and_nan(&(0..160).map(&mut draw).chain([0.0, 1.0, f64::INFINITY]).collect::<Vec<_>>());
        let y = with_signs_and_nan(&[
            0.0,
            0.5,
            1.0,
            2.0,
            2.5,
            3.0,
            31.0,
            1e4,
            8388607.5,
            16777215.0,
            f64::INFINITY,
        ]);
        check_on_pairs(suite, &["sin(x)", "cos(x)", "rsqrt(x)", "pow(x, y)"], [dtype; 2], [&x, &y])?;
    }
    Ok(())
}

/// Every sum is positive, so a zero from past the edge of a tile would be the smallest.
fn a_minimum_ignores_what_lies_past_the_edge(suite: &Suite) -> Result<()> {
    const SIZE: [usize; 2] = [37, 70];
    let epilogue = "s = acc + 50 - row + column; acc, row_min(s), column_min(s), total_min(s)";
    // Without a minus, an unsigned product's epilogue stays unsigned.
    let unsigned = "acc, row_min(acc), column_min(acc), total_min(acc)";
    for (dtype, epilogue, slope) in
        [(BF16, epilogue, 1), (I8, epilogue, 1), (I32, epilogue, 1), (U8, unsigned, 0)]
    {
        let (a, b) =
            (suite.tensor(dtype, &[SIZE[0], 64], |_| 1.0)?, suite.tensor(dtype, &[SIZE[1], 64], |_| 1.0)?);
        let product = Matmul::new(&a, b.t()).epilogue(epilogue.parse::<Expr>()?);
        let results = product.run_all()?;
        product.check_all(&results)?;
        let want = |row: usize, column: usize| (64 + slope * (50 - row + column)) as f64;
        compare(results[1].view(), |row| want(row, 0))?;
        compare(results[2].view(), |column| want(SIZE[0] - 1, column))?;
        compare(results[3].view(), |_| want(SIZE[0] - 1, 0))?;
    }
    // The smallest of no numbers is the type's greatest, and a NaN is smaller than all.
    let (none, b) = (suite.tensor(I8, &[0, 8], |_| 0.0)?, suite.tensor(I8, &[8, 3], |_| 1.0)?);
    let results = Matmul::new(&none, &b).epilogue("acc, column_min(acc)".parse::<Expr>()?).run_all()?;
    compare(results[1].view(), |_| i32::MAX.into())?;
    let a = suite.tensor(F32, &[5, 8], |index| if index == 20 { f64::NAN } else { 1.0 })?;
    let product = Matmul::new(&a, a.t()).epilogue("acc, row_min(acc), total_min(acc)".parse::<Expr>()?);
    product.check_all(&product.run_all()?).map(drop)
}
