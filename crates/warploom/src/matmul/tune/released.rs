//! Plans that release 0.1.0 tuned are still found and still run.
//!
//! That release wrote the files in `tests/stored/tuned`, each with a plan that its planner did not choose. They are
//! never written again.

use std::fs;
use std::path::Path;

use crate::gpu::Gpu;
use crate::quantized::Encoding;
use crate::{Activation, DType, Matmul, Plan, Quantization, QuantizedView, TensorView};

fn tensor<const RANK: usize>(dtype: DType, shape: [usize; RANK]) -> TensorView<'static> {
    TensorView::placeholder(dtype, shape).unwrap()
}

fn weight(format: Quantization, shape: &[usize]) -> QuantizedView<'static> {
    QuantizedView::placeholder(format, DType::BF16, shape).unwrap()
}

/// Between them, these bind every kind of tensor.
fn products() -> Vec<Matmul<'static>> {
    use DType::{BF16, E4M3, F32, I32, I64};
    let (x, w, bias) = (tensor(BF16, [24, 256]), tensor(BF16, [384, 256]).t(), tensor(F32, [384]));
    let (experts, ends, rows) = (tensor(BF16, [3, 384, 256]).t(), tensor(I32, [3]), tensor(I64, [40]));
    let fp8 = Matmul::new(tensor(E4M3, [24, 256]), tensor(E4M3, [384, 256]).t());
    let block_scales = tensor(F32, [2, 24]).t();
    let with_zeros = Quantization::INT4.zero_points(true);
    let ordered = "v1 int4 bf16 384x256 group=64 scales=f16 zeros order moderate";
    let data = tensor(DType::U8, [ordered.parse::<Encoding>().unwrap().parts().1]);
    vec![
        Matmul::new(x, w).constant_weight(true),
        Matmul::new(x, tensor(BF16, [256, 384])).bias(bias).alpha(0.5).activation(Activation::Gelu),
        Matmul::new(tensor(BF16, [1, 256]), w).add(tensor(BF16, [1, 384])).beta(2.0).core_limit(8),
        Matmul::new(tensor(BF16, [2, 24, 256]), tensor(BF16, [2, 256, 40])),
        Matmul::new(x, w).epilogue("relu(acc), row_sum(acc ** 2), total_absmax(acc)".parse().unwrap()),
        Matmul::new(x, w).activation(Activation::Swiglu).interleaved(true),
        Matmul::new(x, w).up(w).activation(Activation::Geglu),
        fp8.clone().scales(tensor(F32, [24, 1]), tensor(F32, [1, 384])).bias(bias),
        fp8.clone().scales(block_scales, tensor(F32, [3, 2]).t()),
        fp8.scales(block_scales, tensor(F32, [2, 384])).gather_rows(rows).activation(Activation::Swiglu),
        Matmul::quantized(x, weight(Quantization::INT4, &[384, 256])).bias(bias),
        Matmul::quantized(x, weight(with_zeros, &[384, 256]))
            .up_quantized(weight(with_zeros, &[384, 256]))
            .activation(Activation::Swiglu),
        Matmul::quantized(x, QuantizedView::from_data(ordered, data).unwrap()),
        Matmul::new(x, w).gather_rows(rows),
        Matmul::new(x, experts).groups(ends),
        Matmul::quantized(x, weight(Quantization::MXFP4, &[3, 384, 256]))
            .groups(ends)
            .gather_rows(rows)
            .activation(Activation::Swiglu),
    ]
}

#[test]
fn every_kind_of_product_runs_the_plan_that_the_last_release_stored_for_it() {
    let cache = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/stored");
    let gpu = Gpu::new("sim:sm_90a".into(), warploom_driver::simulate("sm_90a").unwrap(), Ok(cache.clone()));
    assert_eq!(fs::read_dir(cache.join("tuned")).unwrap().count(), products().len());
    for (index, product) in products().iter().enumerate() {
        let (problem, unfixed) = (product.problem().unwrap(), Plan::default());
        let stored =
            gpu.store.find(&problem, &unfixed).unwrap_or_else(|| panic!("product {index} has no plan"));
        assert_eq!(gpu.ready(&problem, &unfixed).unwrap().plan, stored, "product {index}");
    }
}
