//! What L2 should keep while a product runs.
//!
//! With a short K, the epilogue streams more bytes through L2 than the operands have. Left alone, those would drive out
//! the operand that every wave reads again.

use warploom_kernel::{Eviction, Target};

use super::{Format, Gemm};

/// The rows in a band of tiles while all of B stays in L2, so that A's band takes little room beside it.
const SHORT_BAND: u64 = 512;

/// An operand that is loaded as evict-last.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Kept {
    pub side: usize,
    /// The rows that a band of tiles should have. For A, these are the rows that are kept at a time, and a band may
    /// have more.
    pub band_rows: u64,
}

impl Gemm {
    /// The operand to keep in the L2 of `target`, if the epilogue would drive it out and it is small enough to stay.
    pub(crate) fn kept(&self, target: &Target) -> Option<Kept> {
        let l2 = u64::from(target.hardware.l2_bytes);
        let row = (self.size[2] * u64::from(self.compute.bytes())).max(1);
        let is_plain = self.operands.iter().all(|operand| matches!(operand.format, Format::Plain));
        let is_one_matrix = self.batch.is_empty() && self.grouped_axis().is_none();
        if !is_plain || !is_one_matrix || self.is_shallow() || self.epilogue_bytes() < l2 as f64 / 2.0 {
            None
        } else if self.size[1] * row <= l2 / 4 {
            Some(Kept { side: 1, band_rows: SHORT_BAND })
        } else {
            // A band of about 2048 rows makes a wave square.
            (2048 * row <= l2 / 3).then(|| Kept { side: 0, band_rows: l2 / 8 / row })
        }
    }

    /// The L2 eviction hint for the outputs and for the epilogue's matrices on `target`. Rows that straddle L2's lines
    /// leave half of a line to the neighbouring tile, which should still find it there.
    pub(crate) fn epilogue_eviction(&self, target: &Target) -> Eviction {
        let is_large = self.is_shallow() && self.epilogue_bytes() > target.hardware.l2_bytes.into();
        let makes_room = self.kept(target).is_some() && self.output.row_alignment() >= 128;
        if is_large || makes_room { Eviction::First } else { Eviction::Normal }
    }

    /// The bytes of the whole matrices that the epilogue reads, and of those that it stores beside the first.
    pub(crate) fn further_bytes(&self) -> [f64; 2] {
        let inputs = self.epilogue.inputs.iter().filter(|input| !input.strides.contains(&0));
        let outputs = self.stored().skip(1).map(|(_, output)| self.footprint(output));
        [inputs.map(|input| self.footprint(input)).sum(), outputs.sum()]
    }

    /// The bytes that the epilogue reads and stores.
    fn epilogue_bytes(&self) -> f64 {
        let tensors = self.stored().map(|(_, output)| output).chain(&self.epilogue.inputs);
        tensors.map(|tensor| self.footprint(tensor)).sum()
    }
}
