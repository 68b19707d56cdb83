//! f32 on the f16 matrix units. Each element becomes two f16 numbers, and each product three multiplies.
//!
//! A row is scaled by a power of two, so that its largest magnitude lies in [2^14, 2^15). An element `x` is then cut
//! into `high = f16(x)` and `low = f16((x - high) * LIFT)`, which hold 23 of its 24 bits unless it is tiny. The
//! product is `high·high + (high·low + low·high) / LIFT`.
//!
//! Each row has a [record](RowRecord), from which a guard tells whether an element of the product may be less accurate
//! than the contract allows. A tile with such an element is *marked* and not stored, and a second kernel computes it
//! from the operands themselves. So the epilogue runs once on every element.

use warploom_core::{DType, Options, Result};
use warploom_kernel::{Type, Value};

use super::{Format, Gemm, Part, Scratch, Tensor};

/// The high halves of this many steps of K are stored together, and then their low halves: 128 bytes in all.
pub(crate) const PLANE_RUN: u32 = 32;

/// The low plane is stored this much too large, which keeps it clear of f16's subnormals.
pub(crate) const LIFT: f64 = 2048.0;

/// The shortest K at which the contract's bound, which grows with K, covers the bits that the planes drop.
pub(crate) const PLANES_LEAST_K: u64 = 128;

/// One part of an operand, and the planes and records that must be made of it before the main kernel runs.
#[derive(Clone, Debug)]
pub(crate) struct Split {
    pub from: Tensor,
    pub planes: Tensor,
    pub records: Tensor,
    /// The sizes of the batch of those two, and the side of the product that they are on.
    pub batch: Vec<u64>,
    pub side: usize,
}

/// One word for each tile of a product in planes, which is not zero if the tile must be repaired.
#[derive(Clone, Debug)]
pub(crate) struct Marks {
    pub tensor: Tensor,
    /// The output's rows and columns in such a tile.
    pub extent: [u32; 2],
}

/// What the product must know of a row in planes, in two words.
#[derive(Clone, Copy)]
pub(crate) struct RowRecord<'k>(pub [Value<'k>; 2]);

impl<'k> RowRecord<'k> {
    /// The type of a stored record.
    pub(crate) const DTYPE: DType = DType::I64;

    /// A [floor](Self::floor) far above any sum of scaled products, and that of a row of zeros, which outweighs it.
    pub(crate) const UNREACHABLE_FLOOR: f64 = (1_u128 << 100) as f64;
    pub(crate) const FLOOR_OF_ZEROS: f64 = -((1_u128 << 120) as f64);

    /// The record of a row that was scaled by `2^shift`. `floor` and the two bits of `whole` are as their getters say.
    pub(crate) fn new(shift: Value<'k>, floor: Value<'k>, whole: Value<'k>) -> Self {
        // Powers of two are exact in bf16.
        let power = |exponent: Value<'k>| (exponent + 127).to(Type::U32) << 7;
        let half = -shift >> 1;
        Self([power(half) | power(-shift - half) << 16, floor.bitcast(Type::U32) & !3_u32 | whole])
    }

    /// Two like powers of two whose product undoes the row's scale. One alone could not cover f32's range.
    pub(crate) fn factors(self) -> [Value<'k>; 2] {
        [self.0[0] << 16, self.0[0] & 0xFFFF_0000_u32].map(|bits| bits.bitcast(Type::F32))
    }

    /// An element of the product is accurate if its scaled `Σ|a||b|` is at least the sum of its two rows' floors.
    pub(crate) fn floor(self) -> Value<'k> {
        (self.0[1] & !3_u32).bitcast(Type::F32)
    }

    /// Two rows have a bit of this in common if both hold whole numbers, and either's need the low plane.
    pub(crate) fn whole(self) -> Value<'k> {
        self.0[1] & 3
    }

    /// A number that is positive if the floor is, or if the row holds whole numbers. Most rows do neither.
    pub(crate) fn concern(self) -> Value<'k> {
        self.0[1].bitcast(Type::I32)
    }
}

impl Gemm {
    pub(crate) fn is_in_planes(&self) -> bool {
        matches!(self.operands[0].format, Format::Planes)
    }

    /// Refuses a product that cannot be multiplied in planes, whatever the plan.
    pub(crate) fn check_planes(&self) -> Result<()> {
        let (way_out, k) = ("Use planes=no.", self.size[2]);
        let is_plain =
            self.operands.iter().all(|it| matches!(it.format, Format::Plain) && it.repack_reason().is_none());
        require!(
            self.compute == DType::F32,
            "only f32 is multiplied in planes, not {}. {way_out}",
            self.compute
        );
        require!(
            k >= PLANES_LEAST_K,
            "planes keep the error bound only from a K of {PLANES_LEAST_K} on, not {k}. {way_out}"
        );
        require!(
            is_plain && self.grouped_axis().is_none() && self.k_ends().is_none() && !self.is_empty(),
            "planes are made of whole matrices, not of empty, quantised, gathered or grouped ones. {way_out}"
        );
        require!(
            !self.batch_invariant,
            "whether a row in planes is repaired depends on its neighbours. {way_out}"
        );
        let least_scratch = self.output.size.map(|size| size.min(512)).iter().sum::<u64>() * 4 * k;
        require!(
            least_scratch <= self.scratch_limit.max(Options::SCRATCH_LIMIT),
            "the planes of a few tiles would take {least_scratch} bytes of scratch memory. {way_out}"
        );
        Ok(())
    }

    /// The same product on f16 planes of both operands, and how to make those.
    pub(crate) fn in_planes(&self, scratch: &mut Scratch) -> Result<(Self, Vec<Split>)> {
        self.check_planes()?;
        let (mut gemm, mut splits) = (Self { compute: DType::F16, ..self.clone() }, Vec::new());
        for (side, operand) in gemm.operands.iter_mut().enumerate() {
            (operand.format, operand.constant) = (Format::Planes, false);
            for part in &mut operand.parts {
                let (from, batch, [rows, k]) = (part.data.clone(), self.batch_of(&part.data), part.data.size);
                let planes = scratch.take(
                    ["a_planes", "b_planes"][operand.id as usize],
                    DType::F16,
                    &batch,
                    [rows, 2 * k.next_multiple_of(PLANE_RUN.into())],
                    1,
                )?;
                let records = scratch.take(
                    ["a_records", "b_records"][operand.id as usize],
                    RowRecord::DTYPE,
                    &batch,
                    [rows, 1],
                    0,
                )?;
                *part = Part { scales: Some(records.clone()), ..Part::new(planes.clone(), |_| None) };
                splits.push(Split { from, planes, records, batch, side });
            }
        }
        Ok((gemm, splits))
    }

    /// Gives this product in planes a mark for each `tile`. Returns the product that repairs the marked tiles from the
    /// operands of `plain`, over `k` steps in all, so that any slices of K are as long in both.
    pub(crate) fn with_marks(
        &mut self,
        plain: &Self,
        tile: [u32; 3],
        k: u64,
        scratch: &mut Scratch,
    ) -> Result<Self> {
        let extent = self.output_extent(tile);
        let tiles = [0, 1].map(|axis| self.output.size[axis].div_ceil(extent[axis].into()));
        self.marks =
            Some(Marks { tensor: scratch.take("marks", DType::U32, &self.batch, tiles, 1)?, extent });
        let mut operands = plain.operands.clone();
        if self.batch.len() > plain.batch.len() {
            operands.iter_mut().for_each(|operand| operand.broadcast_outermost());
        }
        Ok(Self { operands, compute: plain.compute, size: [self.size[0], self.size[1], k], ..self.clone() })
    }
}
