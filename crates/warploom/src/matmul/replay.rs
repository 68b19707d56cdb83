//! Running a product on the CPU again from its arrays' addresses alone. A binding that has seen the same request and
//! layouts before then builds no views and no [`Matmul`], which takes longer than a small product.

use std::ffi::c_void;
use std::ops::Range;
use std::sync::Arc;

use warploom_core::{HostInputs, HostMatrix, HostMatrixMut};

use super::call::Call;
use super::{Matmul, Role, Signature};
use crate::tensor::Region;
use crate::{Device, Result, TensorView};

/// A lowered product with one result, and where its tensors lie in the arrays that it was made of.
#[doc(hidden)]
pub struct Replay {
    lowered: Arc<(Signature, Call)>,
    /// A, B and the further inputs, each with the index of its array.
    inputs: Vec<(usize, Span)>,
    output: Span,
}

/// The bytes of a tensor, counted from the first element of the array that holds it.
struct Span {
    start: isize,
    length: usize,
    /// The bytes from `start` to the tensor's own first element.
    origin: usize,
}

impl Span {
    /// The span of `tensor`, if `array` holds all of it.
    fn within(array: &Region, tensor: &Region) -> Option<Self> {
        let (whole, part) = (array.span(), tensor.span());
        (!part.is_empty() && whole.start <= part.start && part.end <= whole.end).then(|| Self {
            start: part.start.wrapping_sub(array.address) as isize,
            length: (part.end - part.start) as usize,
            origin: (tensor.address - part.start) as usize,
        })
    }

    /// The bytes, in the array whose first element is at `first`.
    fn bytes(&self, first: *mut c_void) -> *mut [u8] {
        std::ptr::slice_from_raw_parts_mut(first.cast::<u8>().wrapping_offset(self.start), self.length)
    }

    fn addresses(&self, first: *mut c_void) -> Range<usize> {
        let start = self.bytes(first).addr();
        start..start + self.length
    }
}

impl Matmul<'_> {
    /// This product into `output`, for any arrays that have the layouts of `arrays`, which hold all of its inputs.
    ///
    /// There is none if the product is not on the CPU, is faulty or empty, or may leave part of its output unwritten, or
    /// if it is not clear which array holds an input.
    #[doc(hidden)]
    pub fn replay(&self, arrays: &[TensorView], TensorView(output): TensorView) -> Option<Replay> {
        let has_gaps = self.given(&Role::Ends).is_some() || !self.scattered().ok()?.is_empty();
        let tensors = self.tensors(&output, &[]);
        if has_gaps || self.step.is_some() || !tensors.device().is_ok_and(Device::is_cpu) {
            return None;
        }
        let lowered = self.lower_for_cpu(&tensors).ok()?;
        let (_, call) = &*lowered;
        call.refuse_gpu_options().ok()?;
        let locate = |input: Region| {
            let mut holders = arrays.iter().enumerate().filter(|(_, array)| array.0.spans_meet(&input));
            let (index, array) = holders.next().filter(|_| holders.next().is_none())?;
            Some((index, Span::within(&array.0, &input).filter(|_| !input.spans_meet(&output))?))
        };
        let further = call.sources.iter().map(|&source| tensors.operand(source).1);
        let inputs = [self.a, self.b].into_iter().chain(further).map(locate).collect::<Option<_>>()?;
        Some(Replay { inputs, output: Span::within(&output, &output)?, lowered })
    }
}

impl Replay {
    /// The product of the arrays whose first elements `first` gives by index, into the one at `output`. There is none if
    /// an address is null or an input meets the output, since that takes a [`Matmul`]'s checks.
    ///
    /// # Safety
    ///
    /// The arrays have the layouts that this was made with. Until the result is dropped, they keep the contracts of
    /// [`TensorView::from_raw_parts`] on the CPU, and the output is writable.
    pub unsafe fn bind(
        &self,
        first: impl Fn(usize) -> *mut c_void,
        output: *mut c_void,
    ) -> Option<impl FnOnce() -> Result<()> + Send + '_> {
        let written = self.output.addresses(output);
        let is_apart = |(array, span): &(usize, Span)| {
            let read = span.addresses(first(*array));
            !first(*array).is_null() && (read.end <= written.start || written.end <= read.start)
        };
        if output.is_null() || !self.inputs.iter().all(is_apart) {
            return None;
        }
        let input = |(array, span): &(usize, Span)| {
            // SAFETY: the span lies within its array, and does not meet the output.
            let bytes = unsafe { &*span.bytes(first(*array)) };
            HostMatrix { bytes, origin: span.origin }
        };
        let (_, Call { problem, scalars, .. }) = &*self.lowered;
        let operands = self.inputs[2..].iter().map(|place| Some(input(place))).collect();
        let inputs = HostInputs { a: input(&self.inputs[0]), b: input(&self.inputs[1]), operands, scalars };
        // SAFETY: the output is writable, and no input meets it.
        let bytes = unsafe { &mut *self.output.bytes(output) };
        let output = HostMatrixMut { bytes, origin: self.output.origin };
        Some(move || warploom_cpu::run(problem, &inputs, vec![output]))
    }
}
