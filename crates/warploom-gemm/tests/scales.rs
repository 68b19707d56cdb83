//! Planning with scales that take many registers.

use warploom_core::DType::{E4M3, F32};
use warploom_core::{Axis, Binary, BlockScales, Matrix, Node, Problem, Up};
use warploom_gemm::{PartialPlan, build, plans};
use warploom_kernel::Target;

#[test]
fn a_large_gated_product_with_a_scale_for_each_column_has_plans() {
    let ([m, n, k], target) = ([4096, 4096, 256], Target::named("sm_90a").unwrap());
    let mut problem = Problem::dense(E4M3, &[], [m, n, k]);
    problem.b = Matrix::dense(E4M3, &[], [n, k]).transposed();
    problem.up = Some(Up { matrix: problem.b.clone(), axis: Axis::Column });
    let [a, b] = [[m, k / 128], [k / 128, n]].map(|size| Matrix::dense(F32, &[], size));
    problem.scales = Some(BlockScales { span: [1, 1], a, up: Some(b.clone()), b });
    let (gate, up) = (problem.epilogue.result(), problem.epilogue.push(Node::Up));
    problem.epilogue.push(Node::Binary(Binary::Multiply, gate, up));

    let best = plans(&problem, &target, &PartialPlan::default()).unwrap()[0].plan;
    assert_eq!(build(&problem, &target, &best).unwrap().launches.len(), 1);
}
