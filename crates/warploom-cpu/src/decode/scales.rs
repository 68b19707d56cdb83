//! The scales of a few rows of a weight, as the decoders read them: in f32, by group, and with a lane for each row.

use warploom_core::DType;

use super::factors::{Groups, Loader, Sidecar};
use super::{Codes, Lanes, RUN, RUN_STEPS};
use crate::pack::Packer;
use crate::scratch::Scratch;
use crate::simd::{InstructionSet, vectorized};
use crate::view::pieces;

/// Room for the scales and the shifts of some [`Codes`].
pub(crate) struct Scales<'a> {
    factors: [&'a mut [Lanes<f32>]; 2],
    groups: &'a mut Groups,
}

/// The scales and the shifts of some [`Codes`], as [`Scales::load`] leaves them.
pub(crate) struct Loaded<'a> {
    pub(super) scales: &'a [Lanes<f32>],
    /// For decoders to f32, the zero points. For those to bf16, what is added to a scaled code, which can also be a
    /// minimum.
    pub(super) shifts: &'a [Lanes<f32>],
    pub(super) are_in_range: bool,
}

impl<'a> Scales<'a> {
    /// The scratch that [`new`](Self::new) takes.
    pub(crate) fn bytes(steps: usize) -> usize {
        2 * Scratch::bytes::<Lanes<f32>>(Self::most_groups(steps)) + Scratch::bytes::<Groups>(1)
    }

    pub(crate) fn new(steps: usize, scratch: &mut Scratch<'a>) -> Self {
        let factors = [(); 2].map(|()| scratch.take(Self::most_groups(steps)));
        Self { factors, groups: &mut scratch.take(1)[0] }
    }

    /// A word of subscales serves two runs.
    fn most_groups(steps: usize) -> usize {
        steps.div_ceil(RUN).next_multiple_of(2)
    }

    /// Loads the scales and the shifts of `codes`, for the decoder to the element of `packer`.
    pub(crate) fn load(&mut self, packer: Packer, codes: &Codes) -> Loaded<'_> {
        let (set, code) = (packer.set, codes.format.code);
        let count = match code.is_rounded() {
            true => self.load_groups(set, codes),
            false => self.load_runs(set, codes),
        };
        let [scales, shifts] = self.factors.each_mut().map(|all| &mut all[..count]);
        let zero = f32::from(code.default_zero());
        // Over whole arrays of lanes, the compiler would vectorise across the groups, with scatters.
        let pairs = scales.as_flattened().iter().zip(shifts.as_flattened_mut());
        match (packer.element, codes.zeros.is_some()) {
            _ if code.has_minimums() => {}
            (DType::BF16, true) => vectorized!(
                set,
                for (scale, shift) in pairs {
                    *shift *= -scale;
                }
            ),
            (DType::BF16, false) => vectorized!(
                set,
                for (scale, shift) in pairs {
                    *shift = -zero * scale;
                }
            ),
            (_, true) => {}
            (_, false) => vectorized!(set, shifts.as_flattened_mut().fill(zero)),
        }
        let are_in_range = packer.element == DType::BF16
            || vectorized!(set, codes.format.are_in_range(scales.as_flattened()));
        Loaded { scales, shifts, are_in_range }
    }

    /// Loads the scale and any zero point of each group, and returns how many groups there are.
    fn load_groups(&mut self, set: InstructionSet, codes: &Codes) -> usize {
        let groups = codes.steps.start / codes.group..codes.steps.end.div_ceil(codes.group);
        for (source, target) in [Some(codes.scales), codes.zeros].into_iter().flatten().zip(&mut self.factors)
        {
            vectorized!(set, |isa| Sidecar::new(source).floats(
                isa,
                groups.start,
                &mut target[..groups.len()]
            ));
        }
        groups.len()
    }

    /// Works out the scale and any minimum of each run from both levels, and returns how many runs there are.
    fn load_runs(&mut self, set: InstructionSet, codes: &Codes) -> usize {
        let unpacker = codes.unpacker.expect("bytes hold the format's values");
        for steps in pieces(codes.steps.len(), RUN_STEPS) {
            let spans = self.factors.each_mut().map(|all| &mut all[steps.start / RUN..]);
            Loader { spans, groups: self.groups }.load(set, unpacker, codes, codes.steps.start + steps.start);
        }
        codes.steps.len().div_ceil(RUN)
    }
}
