//! Streams through a quantised weight's codes, to multiply them by a few rows of A or to write their weights out.
//!
//! `blocks` unpacks any format from its record, with vectors across the weight's rows. The formats with one plane of 4
//! or 8 bits also have `decoders`, whose vectors run along K and which round a group's weights once.

mod blocks;
mod decoders;
mod factors;
mod format;
#[cfg(target_arch = "x86_64")]
#[expect(unsafe_code, reason = "intrinsics need their instruction set")]
mod pairs;
mod panel;
mod scales;
#[cfg(target_arch = "x86_64")]
#[expect(unsafe_code, reason = "intrinsics need their instruction set")]
mod shuffles;
mod walk;

use std::ops::Range;

use warploom_core::{Code, DType};

use crate::pack::Packer;
use crate::simd::{Processor, vectorized};
use crate::view::View;
pub(crate) use blocks::{
    BLOCK, BLOCKS, Block, Form, FormOf, Lanes, PART, PARTS, RUN_STEPS, Unpacker, load, step_of, store,
    with_form,
};
use decoders::{Floats, with_decoder};
pub(crate) use decoders::{has_decoder, most_rows};
pub(crate) use factors::{Factors, Spans};
pub(crate) use format::Format;
pub(crate) use panel::PanelWriter;
use scales::Loaded;
pub(crate) use scales::Scales;
use walk::{Decode, Multiply};

/// How many codes are decoded at once.
pub(crate) const RUN: usize = Code::RUN as usize;

/// Whether this processor can decode to bf16.
pub(crate) fn has_bf16() -> bool {
    #[cfg(target_arch = "x86_64")]
    return crate::simd::x86::Avx512Bf16::detect().is_some();
    #[cfg(not(target_arch = "x86_64"))]
    false
}

/// Up to 16 rows of a quantised weight. The views have the whole of K.
pub(crate) struct Codes<'a> {
    pub format: &'a Format,
    pub unpacker: Option<&'a Unpacker>,
    pub bytes: View<'a>,
    pub scales: View<'a>,
    pub zeros: Option<View<'a>>,
    pub subscales: Option<View<'a>>,
    pub high_bits: Option<View<'a>>,
    /// The steps of K that share a scale.
    pub group: usize,
    /// The steps that are wanted. They start at a whole run.
    pub steps: Range<usize>,
}

impl Codes<'_> {
    /// Writes whole runs of the weights of `rows`, `pitch` bytes apart. `target` has room for a multiple of
    /// [`STREAMS`](crate::micro::STREAMS) rows.
    pub(crate) fn decode(
        &self,
        packer: Packer,
        scales: &Loaded,
        rows: Range<usize>,
        target: &mut [u8],
        pitch: usize,
    ) {
        with_decoder(
            packer,
            self.format,
            scales.are_in_range,
            Decode { codes: self, scales, rows, target, pitch },
        );
    }

    /// Puts a `row` of A, which is whole runs of the packer's element, in the order in which these codes are quickest to
    /// multiply by a product of `rows` rows.
    #[cfg_attr(not(target_arch = "x86_64"), expect(unused_variables))]
    pub(crate) fn arrange(&self, packer: Packer, rows: usize, row: &mut [u8]) {
        #[cfg(target_arch = "x86_64")]
        if pairs::Lines::suits(packer, self, rows) {
            return pairs::Lines::arrange(row);
        }
        if packer.element == DType::F32 && self.format.code.bits() == 4 {
            vectorized!(packer.set, |isa| for run in bytemuck::cast_slice_mut::<_, Floats>(row) {
                *run = isa.arrange(*run);
            });
        }
    }

    /// Adds the dot products with each row of `a`, which is [arranged](Self::arrange) for as many `rows`, to a row of
    /// `sums`. Both come with their pitch.
    #[cfg_attr(not(target_arch = "x86_64"), expect(unused_variables))]
    pub(crate) fn multiply(
        &self,
        packer: Packer,
        rows: usize,
        scales: &Loaded,
        a: (&[u8], usize),
        sums: (&mut [f32], usize),
    ) {
        let task = Multiply { codes: self, scales, a, sums };
        #[cfg(target_arch = "x86_64")]
        if pairs::Lines::suits(packer, self, rows) {
            return pairs::Lines::run(task);
        }
        with_decoder(packer, self.format, scales.are_in_range, task);
    }

    /// The steps that share one of the [loaded](Scales::load) scales.
    #[inline(always)]
    fn scale_steps(&self) -> usize {
        if self.format.code.is_rounded() { self.group } else { RUN }
    }

    /// Whether the steps come in fours of runs, each under one scale.
    #[inline(always)]
    fn has_whole_fours(&self) -> bool {
        (self.scale_steps() | self.steps.start | self.steps.end).is_multiple_of(4 * RUN)
    }
}
