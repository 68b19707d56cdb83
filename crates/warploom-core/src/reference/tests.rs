use super::*;
use crate::DType::{self, *};
use crate::element::power_of_two;
use crate::{Activation, Binary, Node, random};

/// A dense product whose output the test computes for itself.
struct Case {
    problem: Problem,
    a: Vec<u8>,
    b: Vec<u8>,
    scalars: Vec<Scalar>,
}

fn encode(dtype: DType, values: impl IntoIterator<Item = f64>) -> Vec<u8> {
    let source: Vec<_> = values.into_iter().flat_map(f64::to_ne_bytes).collect();
    let mut bytes = vec![0; source.len() / 8 * dtype.bytes() as usize];
    element::convert(F64, &source, dtype, &mut bytes);
    bytes
}

fn rounded(dtype: DType, value: f64) -> f64 {
    element::round(dtype, Scalar::Float(value)).to_f64()
}

fn f32_sum(products: &[f64]) -> f64 {
    products.iter().map(|&x| x as f32).sum::<f32>().into()
}

impl Case {
    fn filled(dtype: DType, [m, n, k]: [u64; 3], fill: fn(DType, u64, &mut [u8])) -> Self {
        let [a, b] = [(1, m * k), (2, k * n)].map(|(seed, count)| {
            let mut bytes = vec![0; count as usize * dtype.bytes() as usize];
            fill(dtype, seed, &mut bytes);
            bytes
        });
        Self { problem: Problem::dense(dtype, &[], [m, n, k]), a, b, scalars: Vec::new() }
    }

    fn dot(dtype: DType, output: DType, a: &[f64], b: &[f64]) -> Self {
        let mut problem = Problem::dense(dtype, &[], [1, 1, a.len() as u64]);
        problem.output.dtype = output;
        Self { problem, a: encode(dtype, a.to_vec()), b: encode(dtype, b.to_vec()), scalars: Vec::new() }
    }

    fn activated(mut self, activation: Activation) -> Self {
        self.problem.epilogue.push(Node::Activate(activation, self.problem.epilogue.result()));
        self
    }

    fn check_output(&self, output: &[u8], coverage: Coverage) -> Result<Report> {
        let [a, b, output] = [&self.a, &self.b, output].map(|bytes| HostMatrix { bytes, origin: 0 });
        check(
            &self.problem,
            &HostInputs { a, b, operands: Vec::new(), scalars: &self.scalars },
            output,
            coverage,
        )
    }

    /// Checks the output that `finish` makes of each element's products.
    fn check(&self, finish: impl Fn(&[f64]) -> f64) -> Result<Report> {
        let Problem { m, n, k, compute, .. } = self.problem;
        let at = |bytes: &[u8], i: u64| {
            element::read_f64(compute, &bytes[i as usize * compute.bytes() as usize..])
        };
        let products = |i: u64| (0..k).map(move |l| at(&self.a, i / n * k + l) * at(&self.b, l * n + i % n));
        let output = (0..m * n).map(|i| finish(&products(i).collect::<Vec<_>>()));
        self.check_output(&encode(self.problem.output.dtype, output), Coverage::All)
    }

    fn accepts(&self, value: f64) -> bool {
        self.check(|_| value).is_ok()
    }
}

#[test]
fn an_f32_sum_passes_and_a_dropped_product_does_not() {
    for (dtype, k) in [(F32, 4096), (BF16, 4096), (F16, 4096), (TF32, 768), (E4M3, 512)] {
        let case = Case::filled(dtype, [15, 17, k], random::fill);
        assert_eq!(case.check(f32_sum).unwrap().checked, 15 * 17);
        assert!(case.check(|products| f32_sum(&products[1..])).is_err(), "{dtype}");
    }
}

#[test]
fn small_integers_must_be_exact_however_long_the_sum() {
    for dtype in [F32, TF32, BF16, E4M3, I8] {
        let mut case = Case::filled(dtype, [2, 3, 50_000], random::fill_integers);
        case.problem.output.dtype = F32;
        assert_eq!(case.check(f32_sum).unwrap().max_error, 0.0);
        assert!(case.check(|products| f32_sum(products) + 0.01).is_err(), "{dtype}");
    }
}

#[test]
fn a_sum_that_truncates_at_every_step_passes_for_tensor_core_types() {
    let truncating = |products: &[f64]| {
        products.iter().fold(0.0, |sum, product| f64::from_bits((sum + product).to_bits() >> 29 << 29))
    };
    let mut numbers = [power_of_two(-12) * 1.375; 1000];
    numbers[0] = 1.0;
    assert!(Case::dot(BF16, F32, &numbers, &numbers).check(truncating).is_ok());
    assert!(Case::dot(F32, F32, &numbers, &numbers).check(truncating).is_err());
}

#[test]
fn rounding_before_the_epilogue_is_caught() {
    let mut case = Case::filled(BF16, [15, 17, 768], random::fill);
    let sum = case.problem.epilogue.result();
    let shift = case.problem.epilogue.push(Node::Scalar { index: 0, float: true });
    case.problem.epilogue.push(Node::Binary(Binary::Add, sum, shift));
    case.scalars.push(Scalar::Float(0.3));
    assert!(case.check(|products| f32_sum(products) + 0.3).is_ok());
    assert!(case.check(|products| rounded(BF16, f32_sum(products)) + 0.3).is_err());
}

#[test]
fn only_tf32_may_truncate_its_operands() {
    let mut case = Case::dot(F32, F32, &[1.0009], &[1.0009]);
    assert!(!case.accepts(1.0));
    case.problem.compute = TF32;
    assert!(case.accepts(1.0));
}

#[test]
fn fp8_sums_must_be_promoted() {
    let mut numbers = vec![0.25; 4096];
    numbers[0] = 256.0;
    let case = Case::dot(E4M3, F32, &numbers, &numbers);
    assert!(case.accepts(65791.94) && case.accepts(65784.0));
    assert!(!case.accepts(65536.0));
}

#[test]
fn the_two_gelus_are_told_apart_and_a_coarse_one_keeps_within_one_unit() {
    let case = |output, activation| Case::dot(F32, output, &[1.0], &[-3.0]).activated(activation);
    let (erf, tanh) = (-0.00404969, -0.00363739);
    assert_eq!([erf, tanh].map(|x| case(F32, Activation::Gelu).accepts(x)), [true, false]);
    assert_eq!([erf, tanh].map(|x| case(F32, Activation::GeluTanh).accepts(x)), [false, true]);
    // The exact value is 238.4 units of bf16.
    let accepts = |units: f64| case(BF16, Activation::GeluTanh).accepts(-units * power_of_two(-16));
    assert_eq!([237.0, 238.0, 239.0, 240.0].map(accepts), [false, true, true, false]);
}

#[test]
fn nan_and_infinity_must_appear_exactly_where_they_belong() {
    for (a, want) in [(f64::NAN, 0), (f64::INFINITY, 1), (2.0, 2)] {
        let case = Case::dot(F32, F32, &[a], &[1.0]).activated(Activation::Relu);
        let accepted = [f64::NAN, f64::INFINITY, 2.0].map(|x| case.accepts(x));
        assert_eq!(accepted, [0, 1, 2].map(|i| i == want));
    }
}

#[test]
fn an_infinity_may_become_nan_only_if_the_other_terms_can_overflow_against_it() {
    let accepts_nan = |x: f64| Case::dot(F32, F32, &[x, x, f64::INFINITY], &[1.0; 3]).accepts(f64::NAN);
    assert_eq!([-3e38, -1e38, 3e38].map(accepts_nan), [true, false, false]);
}

#[test]
fn integer_sums_wrap_and_then_saturate() {
    let (a, b) = ([65536.0, 1.0], [32768.0, 5.0]);
    assert!(Case::dot(I32, I64, &a, &b).accepts(f64::from(i32::MIN) + 5.0));
    assert!(Case::dot(I32, I8, &a, &b).accepts(-128.0));
    assert!(Case::dot(U32, I8, &a, &b).accepts(127.0));
}

#[test]
fn a_sample_covers_every_edge_and_names_the_element() {
    let (m, n) = (300, 500);
    let case = Case::filled(I8, [m, n, 256], |_, _, _| ());
    let mut output = vec![0; (m * n * 4) as usize];
    let checked = case.check_output(&output, Coverage::Sampled).unwrap().checked;
    assert_eq!(checked, 2 * (m + n - 2) + SAMPLED * SAMPLED);
    for (row, column) in [(0, 77), (m - 1, n - 1), (123, 0), (201, n - 1)] {
        output.fill(0);
        element::write_f64(I32, 7.0, &mut output[((row * n + column) * 4) as usize..]);
        let message = case.check_output(&output, Coverage::Sampled).unwrap_err().to_string();
        assert_eq!(
            message,
            format!(
                "the result is wrong at batch 0, row {row}, column {column}: got 7, want 0 within 0.000e0"
            )
        );
    }
}
