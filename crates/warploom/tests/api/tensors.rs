use warploom::DType::{BF16, F32, F64, I32, U8};
use warploom::ErrorKind::{Invalid, OutOfMemory, Unsupported};
use warploom::{Device, Matmul, Tensor, TensorView, TensorViewMut, bf16};

use crate::refuses;

const COUNTING: [i32; 6] = [1, 2, 3, 4, 5, 6];

#[test]
fn a_borrowed_slice_is_not_copied() {
    let view = TensorView::from_slice(&COUNTING, [2, 3]).unwrap();
    let row = view.narrow(0, 1..2).unwrap().as_slice::<i32>().unwrap();
    assert_eq!((row, row.as_ptr().cast()), (&COUNTING[3..], view.as_ptr().wrapping_byte_add(12)));
}

#[test]
fn unaligned_bytes_multiply_but_are_no_slice() {
    let mut stored = Tensor::zeros(&Device::cpu(), U8, [9]).unwrap();
    stored.as_bytes_mut().unwrap()[1..]
        .copy_from_slice(&[3.0_f32.to_ne_bytes(), 4.0_f32.to_ne_bytes()].concat());
    let vector = TensorView::from_bytes(&stored.as_bytes().unwrap()[1..], F32, [2]).unwrap();
    assert_eq!(Matmul::new(vector, vector).run().unwrap().to_vec::<f32>().unwrap(), [25.0]);
    refuses(vector.as_slice::<f32>(), Invalid, "to_vec");
}

#[test]
fn a_strided_write_leaves_the_gaps_alone() {
    let mut stored = COUNTING;
    let whole = TensorViewMut::from_slice(&mut stored, [6]).unwrap();
    whole.as_strided([2, 2], [-3, 1], 3).unwrap().copy_from_slice(&[10, 20, 30, 40]).unwrap();
    assert_eq!(stored, [30, 40, 3, 10, 20, 6]);
}

#[test]
fn conversion_follows_the_strides_and_rounds_to_even() {
    let view = TensorView::from_slice(&[257.0_f32, 2.0, 259.0, 4.0], [2, 2]).unwrap();
    let converted = view.t().to_dtype(BF16).unwrap();
    assert_eq!(converted.as_slice::<bf16>().unwrap(), [256.0, 260.0, 2.0, 4.0].map(bf16::from_f32));
}

#[test]
fn no_view_reaches_past_what_it_borrows() {
    let view = TensorView::from_slice(&COUNTING, [2, 3]).unwrap();
    refuses(TensorView::from_slice(&COUNTING, [2, 4]), Invalid, "needs 8 elements");
    refuses(view.narrow(1, 2..4), Invalid, "no range 2..4");
    refuses(view.narrow(2, 0..1), Invalid, "axis 2");
    refuses(view.reshape([7]), Invalid, "cannot reshape");
    refuses(view.t().reshape([6]), Invalid, "not contiguous");
    refuses(view.narrow(1, 0..2).unwrap().as_strided([4], [1], 0), Invalid, "not contiguous");
    for (stride, offset) in [(3, 0), (1, 4), (-1, 1), (0, 6), (0, usize::MAX)] {
        refuses(view.as_strided([3], [stride], offset), Invalid, "does not fit in 6 elements");
    }
    refuses(view.as_strided([3], [isize::MIN], 0), Invalid, "more than any memory");
    refuses(view.as_strided([3], [1, 1], 0), Invalid, "differ in length");
    refuses(view.reshape([1, 1, 1, 1, 1, 1, 1, 2, 3]), Unsupported, "at most 8");
    refuses(view.to_vec::<u32>(), Invalid, "holds i32, not u32");
}

#[test]
fn too_much_memory_is_an_error() {
    refuses(Tensor::zeros(&Device::cpu(), F64, [1 << 28, 1 << 28]), OutOfMemory, "GiB");
    refuses(Tensor::zeros(&Device::cpu(), F64, [1 << 40, 1 << 40]), OutOfMemory, "larger than any memory");
    let column = TensorView::from_slice(&COUNTING, [6]).unwrap().as_strided([1 << 28, 1], [0, 0], 0).unwrap();
    refuses(Matmul::new(column, column.t()).run(), OutOfMemory, "GiB");
}

#[test]
fn a_placeholder_has_no_data() {
    let placeholder = TensorView::placeholder(I32, [2, 2]).unwrap();
    let real = TensorView::from_slice(&COUNTING[..4], [2, 2]).unwrap();
    refuses(placeholder.to_bytes(), Invalid, "placeholder");
    refuses(Matmul::new(real, real).bias(placeholder).run(), Invalid, "placeholder");
    refuses(Matmul::new(real, real).check(placeholder), Invalid, "placeholder");
}
