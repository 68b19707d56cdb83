//! B as the kernels read it: plain, with block scales, or packed.

use std::ops::Range;

use bytemuck::Pod;
use warploom_core::OperandId::B;
use warploom_core::{Code, HostInputs, Problem, Result, Slot, element, ensure};

use crate::copy::{self, STAGE_LENGTH, Stage};
use crate::decode::{Decoder, Format, RUN, with_decoder};
use crate::gather::bind;
use crate::number::Number;
use crate::simd::{MAX_LANES, Processor, Simd};
use crate::view::{Batch, View, pieces};

/// A batch of weights.
pub(crate) struct Weights<'a> {
    stored: Batch<'a>,
    shape: [usize; 2],
    code: Option<Code>,
    scales: Option<Batch<'a>>,
    zeros: Option<Batch<'a>>,
    block: [usize; 2],
}

impl<'a> Weights<'a> {
    /// Binds one `part` of B, which errors call `name`.
    pub(crate) fn new(name: &str, part: usize, problem: &Problem, inputs: &HostInputs<'a>) -> Result<Self> {
        let Problem { n, k, ref b, .. } = *problem;
        let code = b.format.packing().map(|packing| packing.code);
        let [span, depth] = b.format.scale_block().unwrap_or([1; 2]);
        ensure!(
            code.is_none() || b.parts[part].data.strides[1] == 1,
            Invalid,
            "{name}'s lines of codes are not contiguous"
        );
        Ok(Self {
            stored: bind(name, Slot::Data(B, part), problem, inputs)?.expect("every part has data"),
            shape: [k as usize, n as usize],
            code,
            scales: bind("the scales", Slot::Scales(B, part), problem, inputs)?,
            zeros: bind("the zero points", Slot::Zeros(B, part), problem, inputs)?,
            block: [depth as usize, span as usize],
        })
    }

    pub(crate) fn matrix(&self, index: usize) -> Weight<'a> {
        let [scales, zeros] = [&self.scales, &self.zeros].map(|grid| Some(grid.as_ref()?.matrix(index)));
        let Self { shape, code, block, .. } = *self;
        Weight { stored: self.stored.matrix(index), corner: [0; 2], shape, code, scales, zeros, block }
    }
}

/// A part of one weight. If that is packed, the part starts and ends at whole runs of K.
#[derive(Clone, Copy)]
pub(crate) struct Weight<'a> {
    /// The whole weight, as are the scales and the zero points.
    stored: View<'a>,
    corner: [usize; 2],
    shape: [usize; 2],
    code: Option<Code>,
    scales: Option<View<'a>>,
    zeros: Option<View<'a>>,
    /// The steps of K and the columns that share a scale.
    block: [usize; 2],
}

/// The scales and the zero points of up to a vector's worth of columns, for each group of a part of K.
pub(crate) struct Grid<'a> {
    pub scales: &'a mut [[f32; MAX_LANES]],
    pub zeros: &'a mut [[f32; MAX_LANES]],
}

impl<'a> Weight<'a> {
    pub(crate) fn shape(&self) -> [usize; 2] {
        self.shape
    }

    pub(crate) fn code(&self) -> Option<Code> {
        self.code
    }

    pub(crate) fn part(self, rows: Range<usize>, columns: Range<usize>) -> Self {
        let corner = [self.corner[0] + rows.start, self.corner[1] + columns.start];
        Self { corner, shape: [rows.len(), columns.len()], ..self }
    }

    fn range(&self, axis: usize) -> Range<usize> {
        self.corner[axis]..self.corner[axis] + self.shape[axis]
    }

    /// The elements, if they are the numbers themselves.
    pub(crate) fn plain(&self) -> Option<View<'a>> {
        self.scales.is_none().then(|| self.stored.part(self.range(0), self.range(1)))
    }

    pub(crate) fn has_dense_rows(&self) -> bool {
        self.code.is_none() && self.stored.has_dense_rows()
    }

    /// As [`copy::load_any_order`].
    pub(crate) fn load<I: Simd<T>, T: Number>(
        &self,
        isa: I,
        target: &mut [T],
        pitch: usize,
        stage: &mut Stage<T>,
    ) {
        let Some(code) = self.code else {
            copy::load_any_order(isa, self.stored.part(self.range(0), self.range(1)), target, pitch, stage);
            return self.scales.into_iter().for_each(|scales| self.scale(isa, scales, target, pitch));
        };
        for columns in pieces(self.shape[1], I::LANES) {
            for rows in pieces(self.shape[0], STAGE_LENGTH) {
                let (part, lines) = (self.part(rows.clone(), columns.clone()), stage.as_flattened_mut());
                with_decoder!(code, tame: false, |D| part.decode::<_, D>(isa, bytemuck::cast_slice_mut(lines)));
                let target = &mut target[rows.start * pitch + columns.start..];
                isa.vectorize(
                    #[inline(always)]
                    || copy::transpose(isa, stage, rows.len(), target, pitch),
                );
            }
        }
    }

    /// Multiplies loaded rows by their blocks' scales.
    fn scale<T: Number>(&self, processor: impl Processor, scales: View, target: &mut [T], pitch: usize) {
        for columns in pieces(self.shape[1], MAX_LANES) {
            for (block, rows) in self.groups() {
                let mut factors = [T::default(); MAX_LANES];
                for (factor, column) in factors.iter_mut().zip(columns.clone()) {
                    let bytes = scales.run(block, (self.corner[1] + column) / self.block[1], 1);
                    *factor = T::from_f64(element::read_f64(scales.dtype(), bytes));
                }
                processor.vectorize(
                    #[inline(always)]
                    || {
                        for row in rows {
                            for (value, factor) in
                                target[row * pitch..][columns.clone()].iter_mut().zip(factors)
                            {
                                *value = value.times(factor);
                            }
                        }
                    },
                );
            }
        }
    }

    /// Decodes each column into a line of a [`Stage`].
    fn decode<P: Processor, D: Decoder>(&self, processor: P, lines: &mut [f32]) {
        let [scales, zeros] = &mut [[[0.0; MAX_LANES]; STAGE_LENGTH / RUN]; 2];
        let mut grid = Grid { scales, zeros };
        self.load_grid(processor, &mut grid);
        let format = &self.format();
        processor.vectorize(
            #[inline(always)]
            || {
                for (index, (_, rows)) in self.groups().enumerate() {
                    for (column, line) in lines.chunks_exact_mut(STAGE_LENGTH).take(self.shape[1]).enumerate()
                    {
                        let decoder = D::new(format, grid.scales[index][column], grid.zeros[index][column]);
                        let codes = &self.line::<D::Codes>(column)[rows.start / RUN..];
                        for (run, codes) in line[rows.clone()].chunks_exact_mut(RUN).zip(codes) {
                            run.copy_from_slice(decoder.decode(processor, format, codes).as_flattened());
                        }
                    }
                }
            },
        );
    }

    /// Each group or block that the part reaches, with its steps of K counted from the part's first.
    #[inline(always)]
    pub(crate) fn groups(&self) -> impl Iterator<Item = (usize, Range<usize>)> + use<> {
        let (Range { start, end }, length) = (self.range(0), self.block[0]);
        let groups = start / length..end.div_ceil(length);
        groups.map(move |group| {
            (group, start.max(group * length) - start..end.min((group + 1) * length) - start)
        })
    }

    /// Fills a row of `grid` for each of the [`groups`](Self::groups).
    pub(crate) fn load_grid(&self, processor: impl Processor, grid: &mut Grid) {
        let groups = self.corner[0] / self.block[0]..self.range(0).end.div_ceil(self.block[0]);
        for (source, target) in [(self.scales, &mut *grid.scales), (self.zeros, &mut *grid.zeros)] {
            let target = target[..groups.len()].as_flattened_mut();
            match source {
                Some(source) => {
                    copy::load(processor, source.part(groups.clone(), self.range(1)), target, MAX_LANES)
                }
                None => target.fill(self.code.map_or(0, Code::default_zero).into()),
            }
        }
    }

    /// The type of the values that the codes stand for, if those have 4 bits.
    #[cfg(target_arch = "x86_64")]
    pub(crate) fn table_type(&self) -> Option<warploom_core::DType> {
        self.scales
            .filter(|_| matches!(self.code, Some(Code::Int4 | Code::E2M1)))
            .map(|scales| scales.dtype())
    }

    /// The bytes of a line that hold so many steps of K.
    #[inline(always)]
    fn line_bytes(&self, steps: usize) -> usize {
        self.code.map_or(0, |code| code.line_bytes(steps as u64) as usize)
    }

    /// The bytes of a line that share a scale.
    pub(crate) fn group_bytes(&self) -> usize {
        self.line_bytes(self.block[0])
    }

    /// The address of a column's first scale, which is good only for prefetching, and the bytes to its next.
    pub(crate) fn scales_at(&self, column: usize) -> (*const u8, usize) {
        let scales = self.scales.expect("the weight has scales");
        let [first, second] = [0, 1].map(|group| scales.address(group, self.corner[1] + column));
        (first, second.addr().wrapping_sub(first.addr()))
    }

    /// What the groups of a packed weight share.
    pub(crate) fn format(&self) -> Format {
        let (Some(code), Some(scales)) = (self.code, &self.scales) else {
            unreachable!("the weight is packed")
        };
        Format::new(code, scales.dtype())
    }

    /// The codes of one column.
    #[inline(always)]
    pub(crate) fn line<Codes: Pod>(&self, column: usize) -> &'a [Codes] {
        let [start, length] = [self.corner[0], self.shape[0]].map(|steps| self.line_bytes(steps));
        bytemuck::cast_slice(self.stored.transposed().run(self.corner[1] + column, start, length))
    }
}
