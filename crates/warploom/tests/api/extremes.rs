//! Sizes and strides at the ends of their types, which safe code may ask for. Tests are built with overflow checks,
//! and the simulator finds any access outside a tensor.

use warploom::{Activation, DType, Device, ErrorKind, Expr, Matmul, Result, Target, Tensor, TensorView};
use warploom_core::random::Random;

const SIZES: [usize; 12] = [0, 1, 1, 1, 2, 2, 3, 8, (1 << 31) - 1, 1 << 32, 1 << 61, usize::MAX];
const STRIDES: [isize; 7] = [-1, 1, 8, 1 << 31, 1 << 61, isize::MIN, isize::MAX];

/// Some view of that shape. Most of its long axes are broadcast, or it would hardly ever fit.
fn view<'a>(memory: &'a Tensor, shape: &[usize], random: &mut Random) -> Result<TensorView<'a>> {
    let mut stride = |&size: &usize| match size {
        0 | 1 => random.pick(&STRIDES),
        2..=8 => random.pick(&[0, -1, 1, 8]),
        _ => random.pick(&STRIDES) * isize::from(random.below(16) == 0),
    };
    memory.view().as_strided(shape, Vec::from_iter(shape.iter().map(&mut stride)), 64)
}

/// Runs and checks a random product if it is small, and else only plans it. Says whether it ran.
fn attempt(device: &Device, target: &Target, seed: u64) -> Result<bool> {
    let random = &mut Random::new(seed);
    let (numbers, indices) =
        (Tensor::random(device, DType::F16, [512], seed)?, Tensor::random(device, DType::I32, [512], seed)?);
    let mut flat = Tensor::zeros(device, DType::F16, [64])?;
    let sizes @ [outer, inner, m, n, k] = [(); 5].map(|()| random.pick(&SIZES));
    let (a, b) = (view(&numbers, &[outer, 1, m, k], random)?, view(&numbers, &[inner, k, n], random)?);
    let product = match random.below(7) {
        0 => Matmul::new(a, b).bias(view(&numbers, &[n], random)?).activation(Activation::Swiglu),
        1 => Matmul::new(a, b).gather_rows(view(&indices, &[m], random)?),
        2 => Matmul::new(view(&numbers, &[m, k], random)?, b).groups(view(&indices, &[inner], random)?),
        3 => Matmul::new(a, b).epilogue("acc, row_sum(acc), total_max(acc)".parse::<Expr>()?),
        4 => {
            // An address map frees the product's size from the output's.
            let product =
                Matmul::new(a, b).epilogue("scatter(acc, column + 8 * row, batch == 0)".parse::<Expr>()?);
            if product.outputs().is_err() {
                assert!(product.run_into(&mut flat).is_err(), "seed {seed}");
            }
            product
        }
        _ => Matmul::new(a, b).add(view(&numbers, &[m, n], random)?),
    };
    if sizes.iter().any(|&size| size > 8) {
        return product.emit(target).map(|_| false);
    }
    product.check_all(&product.run_all()?).map(|_| true)
}

#[test]
fn a_product_of_any_views_is_right_or_refused() {
    for (device, target, seeds) in [("cpu", "sm_90a", 0..600), ("sim:gfx942", "gfx942", 2000..2150)] {
        let (device, target, mut ran) = (device.parse().unwrap(), target.parse().unwrap(), 0);
        for seed in seeds {
            match attempt(&device, &target, seed) {
                Ok(has_run) => ran += u32::from(has_run),
                Err(refusal) => assert_ne!(refusal.kind(), ErrorKind::Internal, "seed {seed}: {refusal}"),
            }
        }
        assert!(ran >= 8, "only {ran} products ran on {device}");
    }
}
