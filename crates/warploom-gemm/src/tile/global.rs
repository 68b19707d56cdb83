//! Matrices in global memory, with their edges.

use std::collections::HashMap;

use warploom_core::DType;
use warploom_kernel::{Builder, Capability, Space, Type, Value};

use super::{Cells, Element};
use crate::problem::Tensor;

/// A tensor as kernel parameters. The kernel's code depends only on which stride is 1 and on the width of its vectors.
#[derive(Clone)]
pub(crate) struct View<'k> {
    pub dtype: DType,
    /// Its contiguous axis.
    pub axis: usize,
    /// The most elements in an aligned access, and in one that also never crosses the end of a stored row.
    pub vector: u32,
    pub whole_vector: u32,
    /// The strides in bytes.
    pub strides: [Value<'k>; 2],
    base: Value<'k>,
    batch_strides: Vec<Value<'k>>,
    size: [Value<'k>; 2],
}

/// A view from some element on, which may lie past its edges.
#[derive(Clone, Copy)]
pub(crate) struct Window<'k> {
    address: Value<'k>,
    strides: [Value<'k>; 2],
    /// The elements from here to each edge, as an `i32`.
    pub room: [Value<'k>; 2],
}

/// One access that stores some of a thread's cells, from the one at `offset` on, where `inside` holds.
pub(crate) struct Write<'k> {
    pub offset: [u32; 2],
    pub bytes: u32,
    pub words: Vec<Value<'k>>,
    pub inside: Value<'k>,
}

/// Whether an edge cuts a vector, and the pieces of it that may then be inside.
type Cut<'k> = (Value<'k>, Vec<Write<'k>>);

impl<'k> View<'k> {
    pub(crate) fn new(k: &'k Builder, tensor: &Tensor) -> Self {
        let (axis, bytes) = (tensor.axis(), i64::from(tensor.dtype.bytes()));
        let base = k.pointer(tensor.address).named(tensor.name);
        let name = base.name();
        let batch_stride =
            |(index, it)| k.wide_argument(it * bytes).named(format!("{name}_batch_stride{index}"));
        let stride = |along: usize| match along == axis && tensor.is_contiguous() {
            true => k.constant(Type::I64, bytes),
            false => k.wide_argument(tensor.strides[along] * bytes).named(format!("{name}_stride{along}")),
        };
        Self {
            dtype: tensor.dtype,
            axis,
            vector: tensor.widest_vector(),
            whole_vector: tensor.widest_whole_vector(),
            base,
            strides: [stride(0), stride(1)],
            batch_strides: tensor.batch_strides.iter().enumerate().map(batch_stride).collect(),
            size: [0, 1].map(|axis| k.argument(tensor.size[axis] as u32).named(format!("{name}_size{axis}"))),
        }
    }

    /// A view whose kernel also depends on which axes of `tensor` are broadcast, and so reads each element once.
    pub(crate) fn broadcasting(k: &'k Builder, tensor: &Tensor) -> Self {
        let mut view = Self::new(k, tensor);
        for axis in (0..2).filter(|&axis| tensor.strides[axis] == 0) {
            view.strides[axis] = k.constant(Type::I64, 0);
        }
        view
    }

    /// The window at coordinates `at` of the matrix with the indices `batch`.
    pub(crate) fn window(&self, batch: &[Value<'k>], at: [Value<'k>; 2]) -> Window<'k> {
        let step =
            |address, (index, &stride): (&Value<'k>, &Value<'k>)| index.to(Type::I64) * stride + address;
        let address = batch.iter().zip(&self.batch_strides).fold(self.base, step);
        Window { address, strides: self.strides, room: self.size.map(|size| size.to(Type::I32)) }.moved(at)
    }

    /// The numbers at a thread's `cells`, counted from `window`. Past the edges they are zeros or repeats.
    pub(crate) fn read(&self, window: Window<'k>, cells: &Cells<'k>) -> Vec<Value<'k>> {
        self.load(window, cells).into_iter().map(|element| element.number(self.dtype)).collect()
    }

    /// Starts to load the elements at `cells`, counted from `window`. They stay undecoded, so nothing waits yet.
    pub(crate) fn load(&self, window: Window<'k>, cells: &Cells<'k>) -> Vec<Element<'k>> {
        let window = window.moved(cells.origin());
        let broadcast = self.strides.map(|stride| stride.as_constant() == Some(0));
        let distinct = |offset: [u32; 2]| [0, 1].map(|axis| if broadcast[axis] { 0 } else { offset[axis] });
        let mut numbers = HashMap::new();
        for vector in cells.vectors(self.axis, self.whole_vector) {
            let first = distinct(cells.offsets[vector[0]]);
            if !numbers.contains_key(&first) {
                let count = vector.len() as u32;
                let words = window.load(first, count * self.dtype.bytes());
                let offsets = vector.iter().map(|&index| distinct(cells.offsets[index]));
                numbers.extend(offsets.zip(Element::split(self.dtype, &words, vector.len())));
            }
        }
        cells.offsets.iter().map(|&offset| numbers[&distinct(offset)]).collect()
    }

    /// Writes `elements` to a thread's `cells`, counted from `window`, as far as they are inside the edges.
    pub(crate) fn store(&self, window: Window<'k>, cells: &Cells<'k>, elements: &[Element<'k>]) {
        let (k, origin) = (self.base.builder(), window.moved(cells.origin()));
        let store = |Write { offset, bytes, words, inside }| {
            k.store_words(Space::Global, origin.address(offset), bytes, &words, inside);
        };
        for (whole, cut) in self.writes(window, cells, elements) {
            store(whole);
            cut.into_iter()
                .for_each(|(is_cut, pieces)| k.when(is_cut, || pieces.into_iter().for_each(store)));
        }
    }

    /// The widest accesses that write exactly the cells inside: each vector, and its pieces if an edge may cut it.
    pub(crate) fn writes(
        &self,
        window: Window<'k>,
        cells: &Cells<'k>,
        elements: &[Element<'k>],
    ) -> impl Iterator<Item = (Write<'k>, Option<Cut<'k>>)> {
        let window = window.moved(cells.origin());
        let write = move |indices: &[usize]| {
            let elements: Vec<_> = indices.iter().map(|&index| elements[index]).collect();
            let (offset, last) = (cells.offsets[indices[0]], cells.offsets[indices[indices.len() - 1]]);
            let is_never_cut = indices.len() as u32 <= self.whole_vector;
            Write {
                offset,
                bytes: indices.len() as u32 * self.dtype.bytes(),
                words: Element::join(self.dtype, &elements),
                inside: window.contains(if is_never_cut { offset } else { last }),
            }
        };
        cells.vectors(self.axis, self.vector).into_iter().map(move |vector| {
            let (whole, pieces) = (write(&vector), vector.chunks(self.whole_vector as usize).rev().skip(1));
            let cut = (pieces.len() > 0)
                .then(|| (window.contains(whole.offset) & !whole.inside, pieces.map(write).collect()));
            (whole, cut)
        })
    }
}

impl<'k> Window<'k> {
    /// The window `by` elements further along each axis.
    pub(crate) fn moved(self, by: [Value<'k>; 2]) -> Self {
        let step = |axis: usize| by[axis].to(Type::I64) * self.strides[axis];
        let room = [0, 1].map(|axis| self.room[axis] - by[axis].to(Type::I32));
        Self { address: self.address + step(0) + step(1), room, ..self }
    }

    /// A window with the same strides, at an `address` and with a `room` that the caller has stepped on.
    pub(crate) fn at(self, address: Value<'k>, room: [Value<'k>; 2]) -> Self {
        Self { address, room, ..self }
    }

    pub(crate) fn address(self, offset: [u32; 2]) -> Value<'k> {
        self.address + self.strides[0] * offset[0] + self.strides[1] * offset[1]
    }

    /// Whether the element at `offset` is inside the edges.
    pub(crate) fn contains(self, offset: [u32; 2]) -> Value<'k> {
        self.room[0].gt(offset[0]) & self.room[1].gt(offset[1])
    }

    /// The words of the `bytes` at `offset`, or zeros if they start past an edge.
    pub(crate) fn load(self, offset: [u32; 2], bytes: u32) -> Vec<Value<'k>> {
        self.address.builder().load_words(Space::Global, self.address(offset), bytes, self.contains(offset))
    }

    /// The words of the `bytes` at `offset`, in memory that this kernel never writes. Barriers then need not wait for
    /// the load.
    pub(crate) fn load_input(self, offset: [u32; 2], bytes: u32) -> Vec<Value<'k>> {
        let k = self.address.builder();
        // Under dependent launch, the previous kernel still writes while this one runs.
        let space = if k.target().has(Capability::DependentLaunch) { Space::Global } else { Space::ReadOnly };
        k.load_words(space, self.address(offset), bytes, self.contains(offset))
    }
}
