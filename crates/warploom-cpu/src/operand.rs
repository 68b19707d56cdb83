//! A and B as the kernels read them: rows along K that may be gathered, reordered or packed as codes.

use std::ops::Range;

use warploom_core::{DType, HostInputs, OperandId, Problem, Result, Rows, Slot, element, ensure, error};

use crate::decode::{Codes, Format, Scales, Unpacker};
use crate::pack::Packer;
use crate::prefetcher::Prefetcher;
use crate::scratch::{CACHE_LINE, Scratch};
use crate::sign_flip::SignFlip;
use crate::simd::MAX_LANES;
use crate::view::{Batch, View, pieces};

/// One part of an operand, for the whole batch.
pub(crate) struct Operands<'a> {
    pub stored: Batch<'a>,
    /// The buffer in which that lies.
    buffer: &'a [u8],
    /// The rows that are multiplied, and K.
    shape: [usize; 2],
    gather: Option<Batch<'a>>,
    order: Option<Batch<'a>>,
    scales: Option<Batch<'a>>,
    zeros: Option<Batch<'a>>,
    subscales: Option<Batch<'a>>,
    high_bits: Option<Batch<'a>>,
    /// The rows and the steps of K that share a scale.
    block: [usize; 2],
    format: Option<Format>,
    /// What turns its codes into bytes, if it holds such.
    pub unpacker: Option<Unpacker>,
}

impl<'a> Operands<'a> {
    pub(crate) fn new(
        name: &str,
        (id, part): (OperandId, usize),
        problem: &Problem,
        inputs: &HostInputs<'a>,
    ) -> Result<Self> {
        let (operand, matrices) = (&problem[id], &problem[id].parts[part]);
        // Looking for the tensors that a plain operand lacks would take longer than a small product.
        let is_plain = operand.format == warploom_core::Format::Plain && operand.rows == Rows::default();
        let stored = bind(name, Slot::Data(id, part), problem, inputs)?.expect("the operand has this part");
        let bind = |name, slot| if is_plain { Ok(None) } else { bind(name, slot, problem, inputs) };
        let codes = operand.format.packing().zip(matrices.scales.as_ref());
        ensure!(
            codes.is_none() || matrices.data.strides[1] == 1,
            Invalid,
            "{name}'s rows of codes are not contiguous"
        );
        Ok(Self {
            stored,
            buffer: inputs.get(problem, Slot::Data(id, part)).map_or(&[], |data| data.bytes),
            shape: [if id == OperandId::A { problem.m } else { problem.n }, problem.k]
                .map(|size| size as usize),
            gather: bind("the row indices", Slot::Indices(id))?,
            order: bind("the order of K", Slot::Order(id))?,
            scales: bind("the scales", Slot::Scales(id, part))?,
            zeros: bind("the zero points", Slot::Zeros(id, part))?,
            subscales: bind("the subscales", Slot::Subscales(id, part))?,
            high_bits: bind("the high bits", Slot::HighBits(id, part))?,
            block: operand.format.scale_block().unwrap_or([1; 2]).map(|size| size as usize),
            format: codes.map(|(packing, scales)| Format::new(packing.code, scales.dtype)),
            unpacker: codes
                .and_then(|(it, _)| Unpacker::new(it.code, it.group as usize, matrices.zeros.is_some())),
        })
    }

    pub(crate) fn matrix(&self, index: usize) -> Operand<'_> {
        Operand {
            whole: self,
            index,
            stored: self.stored.matrix(index),
            corner: [0; 2],
            shape: self.shape,
            reuse: Reuse::None,
        }
    }
}

/// Binds the input in `slot`, if the problem has one.
pub(crate) fn bind<'a>(
    name: &str,
    slot: Slot,
    problem: &Problem,
    inputs: &HostInputs<'a>,
) -> Result<Option<Batch<'a>>> {
    let Some(matrix) = problem.matrix(slot) else { return Ok(None) };
    let data = inputs.get(problem, slot).ok_or_else(|| error!(Invalid, "no data was given for {name}"))?;
    Batch::new(name, matrix, &problem.batch, problem.shape(slot), data).map(Some)
}

/// The integer at `place` in a column of them. A negative one comes out too large for any index.
#[inline(always)]
pub(crate) fn index(list: View, place: usize) -> usize {
    let bytes = list.run(place, 0, 1);
    match list.dtype() {
        DType::I32 => bytemuck::pod_read_unaligned::<i32>(bytes) as usize,
        dtype => element::read(dtype, bytes).bits(DType::I64).try_into().unwrap_or(usize::MAX),
    }
}

/// Whether an operand is the one that the tiles of a [`Division`](crate::kernels::Division) share.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Reuse {
    None,
    /// The kernel is to leave all of it packed, and its scratch has the room.
    Keep,
    /// The kernel's last product in the same scratch did that.
    Packed,
}

/// Some rows and steps of K of one matrix of an operand. If that holds codes, the steps start at a whole run.
#[derive(Clone, Copy)]
pub(crate) struct Operand<'a> {
    whole: &'a Operands<'a>,
    index: usize,
    /// The whole matrix.
    stored: View<'a>,
    corner: [usize; 2],
    shape: [usize; 2],
    reuse: Reuse,
}

impl<'a> Operand<'a> {
    pub(crate) fn shape(&self) -> [usize; 2] {
        self.shape
    }

    /// The type of the stored elements, which for codes is U8.
    pub(crate) fn dtype(&self) -> DType {
        self.stored.dtype()
    }

    pub(crate) fn part(self, rows: Range<usize>, steps: Range<usize>) -> Self {
        let corner = [self.corner[0] + rows.start, self.corner[1] + steps.start];
        Self { corner, shape: [rows.len(), steps.len()], reuse: Reuse::None, ..self }
    }

    /// The same steps of the next `rows` rows of the whole matrix, or of as many as are left.
    pub(crate) fn following(self, rows: usize) -> Self {
        let (first, left) = (self.shape[0], self.whole.shape[0] - self.range(0).end);
        self.part(first..first + rows.min(left), 0..self.shape[1])
    }

    pub(crate) fn reuse(&self) -> Reuse {
        self.reuse
    }

    /// The same, for a kernel to treat as `reuse` says. No part of it inherits that.
    pub(crate) fn with_reuse(self, reuse: Reuse) -> Self {
        Self { reuse, ..self }
    }

    fn range(&self, axis: usize) -> Range<usize> {
        self.corner[axis]..self.corner[axis] + self.shape[axis]
    }

    /// Which rows of the whole matrix these are.
    pub(crate) fn rows(&self) -> Range<usize> {
        self.range(0)
    }

    /// Whether each stored row is contiguous.
    pub(crate) fn has_dense_rows(&self) -> bool {
        self.stored.has_dense_rows()
    }

    /// The elements, if they are multiplied as they lie. Block scales are left to the sums.
    pub(crate) fn plain(&self) -> Option<View<'a>> {
        let Operands { gather, order, format, .. } = self.whole;
        (gather.is_none() && order.is_none() && format.is_none())
            .then(|| self.stored.part(self.range(0), self.range(1)))
    }

    /// The bytes from the first element on, and those from one row to the next, if the rows are plain, dense and
    /// ascending.
    pub(crate) fn in_place(&self) -> Option<(&'a [u8], usize)> {
        let (rows, buffer) = (self.plain().filter(View::has_dense_rows)?, self.whole.buffer);
        let [first, second] = [0, 1].map(|row| rows.address(row, 0).addr());
        Some((&buffer[first - buffer.as_ptr().addr()..], second.checked_sub(first)?))
    }

    /// What prefetches the stored elements, or the low plane of codes. Rows that are gathered or reordered have none.
    pub(crate) fn prefetcher(&self) -> Prefetcher {
        let column = |k: usize| self.whole.format.map_or(k, |format| format.row_bytes(k));
        let stored = || self.stored.part(self.range(0), column(self.corner[1])..column(self.range(1).end));
        if self.whole.gather.is_some() || self.whole.order.is_some() {
            Prefetcher::default()
        } else {
            Prefetcher::of(stored())
        }
    }

    /// Whether it holds codes that are unpacked into panels, and not decoded along K and then transposed.
    pub(crate) fn is_unpacked(&self) -> bool {
        self.whole.format.is_some_and(|format| !format.code.is_rounded())
    }

    /// The codes, if the operand holds them.
    pub(crate) fn codes(&self) -> Option<Codes<'a>> {
        let Operands { scales, zeros, subscales, high_bits, format, block, .. } = self.whole;
        let rows = |matrix: View<'a>| matrix.part(self.range(0), 0..matrix.shape()[1]);
        Some(Codes {
            format: format.as_ref()?,
            unpacker: self.whole.unpacker.as_ref(),
            bytes: rows(self.stored),
            scales: rows(scales.as_ref()?.matrix(self.index)),
            zeros: zeros.as_ref().map(|zeros| rows(zeros.matrix(self.index))),
            subscales: subscales.as_ref().map(|all| rows(all.matrix(self.index))),
            high_bits: high_bits.as_ref().map(|all| rows(all.matrix(self.index))),
            group: block[1],
            steps: self.range(1),
        })
    }

    /// The stored row behind each of the rows, or `None` where a gathered one is zeros.
    fn stored_rows(&self) -> impl Iterator<Item = Option<usize>> {
        let indices = self.whole.gather.as_ref().map(|indices| indices.matrix(self.index));
        let row = move |row| indices.map_or(row, |indices| index(indices, row));
        self.range(0).map(row).map(|row| (row < self.stored.shape()[0]).then_some(row))
    }

    /// Gives each row its block scale at the first step.
    pub(crate) fn load_block_scales(&self, target: &mut [f64]) {
        let [span, depth] = self.whole.block;
        let scales = self.whole.scales.as_ref().expect("the operand is block-scaled").matrix(self.index);
        let scale = |row| bytemuck::pod_read_unaligned(scales.run(row / span, self.corner[1] / depth, 1));
        for (target, row) in target.iter_mut().zip(self.stored_rows()) {
            *target = row.map_or(0.0_f32, scale).into();
        }
    }

    /// Converts an operand that holds no codes into rows `pitch` bytes apart, each padded with zeros to whole cache
    /// lines.
    pub(crate) fn load(&self, packer: Packer, target: &mut [u8], pitch: usize) {
        if self.shape[1] == 0 {
            return;
        }
        match (self.plain(), &self.whole.order) {
            (Some(plain), _) => packer.rows(plain, target, pitch),
            (None, order) => {
                for (row, target) in self.stored_rows().zip(target.chunks_mut(pitch)) {
                    let row = row.map(|row| self.stored.part(row..row + 1, 0..self.stored.shape()[1]));
                    match (row, order) {
                        (None, _) => target[..packer.bytes(self.shape[1])].fill(0),
                        (Some(row), None) => packer.convert(row.part(0..1, self.range(1)), target, pitch),
                        (Some(row), Some(order)) => {
                            load_reordered(packer, row, order.matrix(0).part(self.range(1), 0..1), target)
                        }
                    }
                }
            }
        }
        self.pad(packer, self.shape[0], target, pitch);
    }

    /// As [`load`](Self::load), and returns whether the rows [would flush](Packer::would_flush).
    pub(crate) fn load_checked(&self, packer: Packer, target: &mut [u8], pitch: usize) -> bool {
        if let Some(plain) =
            self.plain().filter(|plain| plain.has_dense_rows() && packer.keeps(plain.dtype()))
        {
            return packer.copy_rows(plain, None, target, pitch);
        }
        self.load(packer, target, pitch);
        let mut rows = target.chunks(pitch).take(self.shape[0]);
        rows.any(|row| packer.would_flush(self.dtype(), &row[..packer.bytes(self.shape[1])]))
    }

    /// Copies, converts or decodes dense rows, padded as by [`load`](Self::load), and applies the `flip`. `target` has
    /// room for a multiple of four rows. Returns whether they [would flush](Packer::would_flush).
    pub(crate) fn load_strip(
        &self,
        packer: Packer,
        flip: Option<SignFlip>,
        scales: &mut Scales,
        target: &mut [u8],
        pitch: usize,
    ) -> bool {
        if let Some(plain) = self.plain().filter(|plain| packer.keeps(plain.dtype())) {
            return packer.copy_rows(plain, flip, target, pitch);
        }
        for rows in pieces(self.shape[0], MAX_LANES) {
            let (part, target) =
                (self.part(rows.clone(), 0..self.shape[1]), &mut target[rows.start * pitch..]);
            match part.codes() {
                Some(codes) => {
                    codes.decode(packer, &scales.load(packer, &codes), 0..rows.len(), target, pitch);
                    self.pad(packer, rows.len(), target, pitch);
                }
                None => part.load(packer, target, pitch),
            }
        }
        false
    }

    fn pad(&self, packer: Packer, rows: usize, target: &mut [u8], pitch: usize) {
        let length = packer.bytes(self.shape[1]);
        if !length.is_multiple_of(CACHE_LINE) {
            for row in target.chunks_mut(pitch).take(rows) {
                row[length..length.next_multiple_of(CACHE_LINE)].fill(0);
            }
        }
    }

    /// Converts or decodes a few rows at a time into `stage`, padded as by [`load`](Self::load), and shows `visit`
    /// which they are and where.
    pub(crate) fn stage(
        &self,
        packer: Packer,
        stage: &mut Stage,
        visit: &mut dyn FnMut(Range<usize>, &mut [u8]),
    ) {
        let Stage { bytes, rows, pitch, scales } = stage;
        for vector in pieces(self.shape[0], MAX_LANES) {
            let part = self.part(vector.clone(), 0..self.shape[1]);
            let codes = part.codes().map(|codes| (scales.load(packer, &codes), codes));
            for rows in pieces(vector.len(), *rows) {
                match &codes {
                    Some((scales, codes)) => {
                        codes.decode(packer, scales, rows.clone(), bytes, *pitch);
                        self.pad(packer, rows.len(), bytes, *pitch);
                    }
                    None => part.part(rows.clone(), 0..self.shape[1]).load(packer, bytes, *pitch),
                }
                visit(vector.start + rows.start..vector.start + rows.end, bytes);
            }
        }
    }
}

/// Converts the columns of one `row` that `order` lists. One that the row lacks is zero.
fn load_reordered(packer: Packer, row: View, order: View, target: &mut [u8]) {
    fn pick<const BYTES: usize>(row: View, order: View, picked: &mut [u8]) {
        for (step, picked) in (0..order.shape()[0]).zip(picked.as_chunks_mut::<BYTES>().0) {
            let column = Some(index(order, step)).filter(|&column| column < row.shape()[1]);
            *picked = column.map_or([0; BYTES], |column| bytemuck::pod_read_unaligned(row.run(0, column, 1)));
        }
    }
    const STEPS: usize = 256;
    let mut picked = [0; 4 * STEPS];
    for steps in pieces(order.shape()[0], STEPS) {
        let order = order.part(steps.clone(), 0..1);
        match row.dtype().bytes() {
            2 => pick::<2>(row, order, &mut picked),
            4 => pick::<4>(row, order, &mut picked),
            _ => unreachable!("what meets codes is f16, bf16 or f32"),
        }
        let picked = View::of_rows(row.dtype(), &picked, [1, steps.len()], STEPS);
        packer.convert(picked, &mut target[packer.bytes(steps.start)..], 0);
    }
}

/// Room in L1 for a few converted rows of a slice of K.
pub(crate) struct Stage<'a> {
    bytes: &'a mut [u8],
    /// How many it holds: 4, 8 or 16.
    rows: usize,
    /// The bytes from one to the next.
    pub pitch: usize,
    scales: Scales<'a>,
}

impl<'a> Stage<'a> {
    /// The scratch that [`new`](Self::new) takes.
    pub(crate) fn bytes(packer: Packer, rows: usize, steps: usize) -> usize {
        rows * Self::pitch(packer, steps) + Scales::bytes(steps)
    }

    pub(crate) fn new(packer: Packer, rows: usize, steps: usize, scratch: &mut Scratch<'a>) -> Self {
        let pitch = Self::pitch(packer, steps);
        Self { bytes: scratch.take(rows * pitch), rows, pitch, scales: Scales::new(steps, scratch) }
    }

    /// The spare cache line keeps neighbours in different sets, and takes the end of a last run of codes.
    fn pitch(packer: Packer, steps: usize) -> usize {
        Scratch::bytes::<u8>(packer.bytes(steps)) + CACHE_LINE
    }
}
