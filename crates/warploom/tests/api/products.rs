use warploom::DType::{self, BF16, E4M3, F16, F32, I8, I32, TF32, U8};
use warploom::ErrorKind::{Internal, Invalid};
use warploom::{Activation, Device, Matmul, Tensor, TensorView, TensorViewMut};

use crate::refuses;

fn shaped(shape: &[usize]) -> TensorView<'static> {
    TensorView::placeholder(F32, shape).unwrap()
}

fn tensor(elements: &[i32], shape: &[usize]) -> Tensor {
    Tensor::from_slice(&Device::cpu(), elements, shape).unwrap()
}

fn run(matmul: Matmul) -> Vec<i32> {
    matmul.run().unwrap().to_vec().unwrap()
}

#[test]
fn shapes_follow_numpy() {
    let cases: [[&[usize]; 3]; 7] = [
        [&[4], &[4], &[]],
        [&[4], &[4, 5], &[5]],
        [&[3, 4], &[4], &[3]],
        [&[4], &[2, 4, 5], &[2, 5]],
        [&[2, 3, 4], &[4], &[2, 3]],
        [&[7, 1, 3, 4], &[6, 4, 5], &[7, 6, 3, 5]],
        [&[0, 3, 4], &[1, 4, 5], &[0, 3, 5]],
    ];
    for [a, b, want] in cases {
        assert_eq!(Matmul::new(shaped(a), shaped(b)).output_shape().unwrap(), want);
    }
}

#[test]
fn batches_vectors_and_operands_broadcast_to_the_right_elements() {
    let counting: Vec<_> = (0..12).collect();
    let (stack, vector) = (tensor(&counting, &[2, 3, 2]), tensor(&[1, 10], &[2]));
    assert_eq!(run(Matmul::new(&stack, &vector)), [10, 32, 54, 76, 98, 120]);
    assert_eq!(run(Matmul::new(&vector, stack.t())), [10, 32, 54, 76, 98, 120]);
    assert_eq!(run(Matmul::new(&stack, &vector).bias(&tensor(&[1, 2, 3], &[3]))), [11, 34, 57, 77, 100, 123]);
    assert_eq!(run(Matmul::new(&stack, &vector).bias(&tensor(&[1, 2], &[2, 1]))), [11, 33, 55, 78, 100, 122]);
    let (rows, columns) = (tensor(&[1, 2], &[2, 1, 1, 1]), tensor(&[3, 5, 7], &[3, 1, 1]));
    assert_eq!(run(Matmul::new(&rows, &columns)), [3, 5, 7, 6, 10, 14]);
}

#[test]
fn the_epilogue_scales_then_adds_then_activates() {
    let (a, b, addend, bias) =
        (tensor(&[1], &[1]), tensor(&[5, -50], &[1, 2]), tensor(&[7], &[]), tensor(&[-11], &[1]));
    let matmul = Matmul::new(&a, &b).bias(&bias).add(&addend).alpha(2.0).beta(3.0);
    assert_eq!(run(matmul.activation(Activation::Relu)), [20, 0]);
}

#[test]
fn a_whole_alpha_keeps_integers_exact() {
    let (a, b) = (tensor(&[(1 << 24) + 1], &[1]), tensor(&[1], &[1]));
    assert_eq!(run(Matmul::new(&a, &b).alpha(3.0)), [3 * (1 << 24) + 3]);
    assert_eq!(run(Matmul::new(&b, &tensor(&[5], &[1])).alpha(0.5)), [2]);
}

#[test]
fn the_output_type_follows_the_operands() {
    let of = |dtype: DType| TensorView::placeholder(dtype, [2, 2]).unwrap();
    for (a, b, want) in
        [(F16, F16, F16), (BF16, F16, F32), (TF32, TF32, F32), (E4M3, E4M3, BF16), (I8, U8, I32)]
    {
        assert_eq!(Matmul::new(of(a), of(b)).output_dtype(), want, "{a} with {b}");
    }
}

#[test]
fn a_refusal_names_the_argument_and_its_numbers() {
    let shape = |a, b| Matmul::new(shaped(a), shaped(b)).output_shape();
    refuses(shape(&[3, 4], &[5, 4]), Invalid, "A has 4 columns and B has 5 rows; B would fit if transposed");
    refuses(shape(&[2, 3, 4], &[6, 4, 5]), Invalid, "batches of 2 and 6");
    refuses(shape(&[], &[4]), Invalid, "A has no axes");

    let (square, mut stored) = (tensor(&[1; 4], &[2, 2]), [0; 4]);
    let product = || Matmul::new(&square, &square);
    refuses(product().bias(&tensor(&[1; 3], &[3])).run(), Invalid, "bias has shape [3]");
    refuses(product().add(&tensor(&[1; 4], &[1, 2, 2])).beta(0.0).run(), Invalid, "add has shape [1, 2, 2]");
    refuses(product().add_in_place().run(), Invalid, "run_into");
    refuses(product().core_limit(0).run(), Invalid, "core limit");
    refuses(product().run_into(&mut tensor(&[0; 4], &[4])), Invalid, "out has shape [4]");
    refuses(product().out_dtype(F32).run_into(&mut tensor(&[0; 4], &[2, 2])), Invalid, "out holds i32");
    for strides in [[0, 1], [1, 1]] {
        let output =
            TensorViewMut::from_slice(&mut stored, [4]).unwrap().as_strided([2, 2], strides, 0).unwrap();
        refuses(product().run_into(output), Invalid, "out overlaps itself");
    }
}

#[test]
fn a_check_finds_one_wrong_element() {
    let square = tensor(&[1, 2, 3, 4], &[2, 2]);
    let matmul = Matmul::new(&square, &square);
    assert_eq!(matmul.check(&tensor(&[7, 10, 15, 22], &[2, 2])).unwrap().checked, 4);
    refuses(matmul.check(&tensor(&[7, 10, 16, 22], &[2, 2])), Internal, "row 1, column 0: got 16, want 15");
}

#[test]
fn a_prepared_product_takes_operands_in_their_order_and_only_the_same_layouts() {
    let (one, ten, mut output) = (tensor(&[1], &[1, 1]), tensor(&[10], &[1, 1]), tensor(&[0], &[1, 1]));
    let prepared = Matmul::new(&one, &one).bias(&one).add(&one).beta(2.0).prepare().unwrap();
    prepared.launch(&ten, &ten, &[one.view(), ten.view()], &mut output).unwrap();
    assert_eq!(output.to_vec::<i32>().unwrap(), [121]);

    refuses(prepared.launch(&one, &one, &[one.view()], &mut output), Invalid, "2 epilogue operands, not 1");
    let wide = tensor(&[1, 1], &[1, 2]);
    refuses(prepared.launch(&one, &wide, &[one.view(); 2], &mut output), Invalid, "b is i32 [1, 2]");
}
