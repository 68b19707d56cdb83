//! Products in which each thread computes a few outputs by itself: batches of tiny matrices, and outer products.

use warploom::DType::{BF16, E4M3, F16, F32, I8};
use warploom::{Activation, Matmul, Plan, Result, Tensor};

use crate::Suite;
use crate::case::Case;
use crate::operand::{Operand, Values};

super::rows![
    tiny_matrices_keep_to_themselves,
    a_tiny_gated_product_reads_both_weights,
    an_outer_product_fills_odd_rows
];

/// The plan with no stages and this `tile`. The CPU takes none.
fn unstaged(suite: &Suite, tile: &str) -> Result<Plan> {
    if suite.device.is_cpu() { Ok(Plan::default()) } else { format!("stage=none,tile={tile}").parse() }
}

fn tiny_matrices_keep_to_themselves(suite: &Suite) -> Result<()> {
    let cases = [
        (F32, [3, 3, 3], "1x4x4"),
        (BF16, [5, 8, 7], "2x8x2"),
        (F16, [4, 6, 16], "4x2x8"),
        (I8, [3, 2, 9], "2x2x4"),
        (E4M3, [1, 5, 4], "1x1x1"),
        (F32, [2, 3, 0], "2x2x2"),
    ];
    for (index, (dtype, size @ [m, n, k], tile)) in cases.into_iter().enumerate() {
        let mut case = Case { plan: unstaged(suite, tile)?, ..Case::ones(dtype, &[2, 45], size) };
        (case.a.values, case.b.values) = (Values::Normals(1), Values::Normals(2));
        // A matrix that is stored transposed, and one that a whole axis of the batch shares.
        match index % 3 {
            1 => case.a.strides[2..].copy_from_slice(&[1, m as isize]),
            2 => case.b.strides = vec![0, (n * k) as isize, 1, k as isize],
            _ => {
                case.bias = Some(Operand::dense(F32, &[n], Values::Normals(3)));
                case.activation = Some(Activation::Relu).filter(|_| dtype.is_float());
            }
        }
        case.verify(suite)?;
    }
    Ok(())
}

fn a_tiny_gated_product_reads_both_weights(suite: &Suite) -> Result<()> {
    let a = Tensor::random(&suite.device, F32, [50, 3, 5], 1)?;
    let b = Tensor::random(&suite.device, F32, [50, 5, 6], 2)?;
    let product = Matmul::new(&a, &b).epilogue("swiglu(acc)".parse()?).plan(unstaged(suite, "2x2x4")?);
    product.check(&product.run()?).map(drop)
}

fn an_outer_product_fills_odd_rows(suite: &Suite) -> Result<()> {
    for size in [[37, 45, 1], [33, 64, 2], [1, 7, 2]] {
        let mut case = Case::ones(F32, &[], size);
        (case.a.values, case.b.values) = (Values::Normals(1), Values::Normals(2));
        case.verify(suite)?;
    }
    Ok(())
}
