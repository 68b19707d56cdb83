//! A tensor among NaNs, which any read past its edges brings into the result.

use std::fmt;

use warploom::{DType, Device, Result, Tensor, TensorView, TensorViewMut};
use warploom_core::{element, ensure, random};

use crate::hard::Lines;

/// What a tensor's elements are.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Values {
    /// The same as the surroundings: NaN, or an unlikely integer.
    Poison,
    All(f64),
    /// A function of the index in row-major order.
    Each(fn(usize) -> f64),
    /// Seeded small integers, whose sums are exact.
    Integers(u64),
    /// Seeded standard normals.
    Normals(u64),
    /// Seeded standard normals, with the first row moved to the end.
    RotatedNormals(u64),
    /// Rows or columns that are hard on f16 planes.
    Lines(Lines),
}

/// How to lay out and fill one tensor.
#[derive(Clone, Debug)]
pub(crate) struct Operand {
    pub(crate) dtype: DType,
    pub(crate) shape: Vec<usize>,
    pub(crate) strides: Vec<isize>,
    /// How many elements past an aligned address its lowest one lies.
    pub(crate) shift: usize,
    pub(crate) values: Values,
}

/// The elements of poison on either side. It keeps the alignment of the allocation.
const GUARD: usize = 256;

impl Operand {
    pub(crate) fn dense(dtype: DType, shape: &[usize], values: Values) -> Self {
        let stride = |axis: usize| shape[axis + 1..].iter().product::<usize>() as isize;
        Self {
            dtype,
            shape: shape.to_vec(),
            strides: (0..shape.len()).map(stride).collect(),
            shift: 0,
            values,
        }
    }

    /// Where the first element lies in the buffer, and the buffer's length.
    fn extent(&self) -> (usize, usize) {
        let reaches = self
            .shape
            .iter()
            .zip(&self.strides)
            .map(|(size, stride)| size.saturating_sub(1) as isize * stride);
        let (below, above) =
            reaches.fold((0, 0), |(below, above), reach| (below - reach.min(0), above + reach.max(0)));
        let first = GUARD + self.shift + below as usize;
        (first, first + above as usize + 1 + GUARD)
    }

    fn poison(&self) -> u8 {
        if self.dtype.is_float() { 0xff } else { 0xa5 }
    }

    fn elements(&self, values: Values) -> Vec<u8> {
        let size = self.dtype.bytes() as usize;
        let mut bytes = vec![self.poison(); self.shape.iter().product::<usize>() * size];
        let mut each = |value: &dyn Fn(usize) -> f64| {
            let elements = bytes.chunks_exact_mut(size).enumerate();
            elements.for_each(|(index, bytes)| element::write_f64(self.dtype, value(index), bytes));
        };
        match values {
            Values::Poison => {}
            Values::All(value) => each(&|_| value),
            Values::Each(value) => each(&value),
            Values::Lines(lines) => {
                each(&|index| lines.element(index, *self.shape.last_chunk().expect("a matrix")))
            }
            Values::Integers(seed) => random::fill_integers(self.dtype, seed, &mut bytes),
            Values::Normals(seed) => random::fill(self.dtype, seed, &mut bytes),
            Values::RotatedNormals(seed) => {
                random::fill(self.dtype, seed, &mut bytes);
                bytes.rotate_left(self.shape[self.shape.len() - 1] * size);
            }
        }
        bytes
    }

    /// The elements and their surroundings, on the CPU.
    pub(crate) fn buffer(&self) -> Result<Tensor> {
        let mut buffer = Tensor::zeros(&Device::cpu(), self.dtype, [self.extent().1])?;
        buffer.as_bytes_mut()?.fill(self.poison());
        self.view_mut(&mut buffer)?.copy_from_bytes(&self.elements(self.values))?;
        Ok(buffer)
    }

    pub(crate) fn view<'a>(&self, buffer: &'a Tensor) -> Result<TensorView<'a>> {
        buffer.view().as_strided(&self.shape, &self.strides, self.extent().0)
    }

    pub(crate) fn view_mut<'a>(&self, buffer: &'a mut Tensor) -> Result<TensorViewMut<'a>> {
        buffer.view_mut().as_strided(&self.shape, &self.strides, self.extent().0)
    }

    pub(crate) fn placeholder(&self) -> Result<TensorView<'static>> {
        let (first, length) = self.extent();
        TensorView::placeholder(self.dtype, [length])?.as_strided(&self.shape, &self.strides, first)
    }

    /// Fails if anything but the elements has changed in a buffer on the CPU.
    pub(crate) fn check_surroundings(&self, mut buffer: Tensor) -> Result<()> {
        self.view_mut(&mut buffer)?.copy_from_bytes(&self.elements(Values::Poison))?;
        let changed = buffer.as_bytes()?.iter().position(|&byte| byte != self.poison());
        let offset =
            changed.map(|byte| (byte / self.dtype.bytes() as usize) as isize - self.extent().0 as isize);
        ensure!(
            offset.is_none(),
            Internal,
            "memory outside the output was written, {} elements from its first",
            offset.unwrap_or(0)
        );
        Ok(())
    }
}

impl fmt::Display for Operand {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}{:?}", self.dtype, self.shape)?;
        if self.strides != Self::dense(self.dtype, &self.shape, self.values).strides {
            write!(f, " strides {:?}", self.strides)?;
        }
        if self.shift != 0 {
            write!(f, " shifted by {}", self.shift)?;
        }
        Ok(())
    }
}

/// Every element as an f64, in row-major order.
pub(crate) fn numbers(view: TensorView) -> Result<Vec<f64>> {
    let (dtype, bytes) = (view.dtype(), view.to_bytes()?);
    Ok(bytes.chunks_exact(dtype.bytes() as usize).map(|bytes| element::read_f64(dtype, bytes)).collect())
}
