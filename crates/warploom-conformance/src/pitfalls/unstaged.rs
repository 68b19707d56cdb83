//! Products in which each thread computes a few outputs by itself: batches of tiny matrices, outer products, and a
//! matrix times a vector.

use warploom::DType::{BF16, E4M3, F16, F32, I8};
use warploom::{Activation, ErrorKind, Matmul, Plan, Result, Tensor};

use crate::Suite;
use crate::case::Case;
use crate::operand::{Operand, Values};

super::rows![
    tiny_matrices_keep_to_themselves,
    a_tiny_gated_product_reads_both_weights,
    an_outer_product_fills_odd_rows,
    threads_that_share_k_add_each_term_once,
    a_vector_meets_a_matrix_in_any_layout,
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

fn threads_that_share_k_add_each_term_once(suite: &Suite) -> Result<()> {
    let cases = [
        (F32, [1, 37, 301], "1x2x8,lanes=4,warps=1x1x3"),
        (F16, [3, 10, 136], "2x2x8,lanes=2,warps=1x1x1"),
        (I8, [21, 1, 70], "1x1x4,lanes=1,warps=1x1x2"),
    ];
    for (index, (dtype, size @ [_, n, k], choices)) in cases.into_iter().enumerate() {
        let mut case = Case { plan: unstaged(suite, choices)?, ..Case::ones(dtype, &[2], size) };
        (case.a.values, case.b.values) = (Values::Integers(1), Values::Integers(2));
        if index == 1 {
            case.b.strides = vec![(n * k) as isize, 1, k as isize];
        }
        match case.verify(suite) {
            // Not every device has shuffles.
            Err(refusal)
                if refusal.kind() == ErrorKind::Unsupported && refusal.to_string().contains("shuffles") => {}
            outcome => _ = outcome?,
        }
    }
    Ok(())
}

fn a_vector_meets_a_matrix_in_any_layout(suite: &Suite) -> Result<()> {
    for (size @ [m, _, k], is_transposed) in
        [[1, 45, 801], [1, 44, 300], [67, 1, 520]].into_iter().flat_map(|it| [(it, false), (it, true)])
    {
        let mut case = Case::ones(F32, &[], size);
        (case.a.values, case.b.values) = (Values::Integers(1), Values::Integers(2));
        if is_transposed {
            (case.a.strides, case.b.strides) = (vec![1, m as isize], vec![1, k as isize]);
        }
        // Were more than one of a sum's threads to store it, they would race for the addend.
        (case.output.values, case.adds_in_place) = (Values::Integers(3), true);
        case.verify(suite)?;
    }
    Ok(())
}
