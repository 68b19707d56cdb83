//! Planning with scales that take many registers.

use warploom_core::DType::{E4M3, F32};
use warploom_core::{Binary, BlockScales, Format, Matrix, Node, Problem};
use warploom_gemm::{PartialPlan, build, plans};
use warploom_kernel::Target;

#[test]
fn a_large_gated_product_with_a_scale_for_each_column_has_plans() {
    let ([m, n, k], target) = ([4096, 4096, 256], Target::named("sm_90a").unwrap());
    let mut problem = Problem::dense(E4M3, &[], [m, n, k]);
    *problem.b.data_mut() = Matrix::dense(E4M3, &[], [n, k]);
    problem.a.parts[0].scales = Some(Matrix::dense(F32, &[], [m, k / 128]));
    problem.b.parts[0].scales = Some(Matrix::dense(F32, &[], [k / 128, n]).transposed());
    [problem.a.format, problem.b.format] = [Format::BlockScaled(BlockScales { span: 1 }); 2];
    problem.b = problem.b.clone().gated(problem.b.parts[0].clone());
    let (gate, up) = (problem.epilogue.result(), problem.epilogue.push(Node::Up));
    problem.epilogue.push(Node::Binary(Binary::Multiply, gate, up));

    let best = plans(&problem, &target, &PartialPlan::default()).unwrap()[0].plan;
    assert_eq!(build(&problem, &target, &best).unwrap().launches.len(), 1);
}
