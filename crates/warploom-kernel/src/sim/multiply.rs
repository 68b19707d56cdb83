//! The multiply of any atom, driven by the atom's record.

use warploom_core::{DType, element};

use super::access::MemoryOp;
use super::cluster::{Cluster, Flow};
use super::fragment::{Rows, Run, ones};
use super::order::Queue;
use super::place::Place;
use super::report::{Fault, Outcome};
use super::warp::Warp;
use crate::ir::{FragmentId, OperandSource, ValueId, eval};
use crate::{Major, Role, Swizzle, Type};

impl<'a> Cluster<'a> {
    pub(super) fn fence_multiplies(&mut self, warp: &Warp) {
        let state = &mut self.warps[warp.index];
        state.last_fence = warp.step;
        state.fragments.iter_mut().for_each(|fragment| fragment.is_fenced = true);
    }

    pub(super) fn multiply(
        &mut self,
        warp: &Warp<'a>,
        accumulator: FragmentId,
        [a, b]: [&OperandSource; 2],
        keep: Option<ValueId>,
    ) -> Outcome<Flow> {
        let atom = &warp.fragment_type(accumulator).atom;
        let Some(group) = self.converged_warps(warp, atom.threads)? else { return Ok(Flow::Park) };
        let keeps =
            keep.map_or(Ok(1), |keep| self.uniform(&group, keep, "whether to keep the accumulator"))? != 0;
        for member in &group {
            if atom.is_asynchronous {
                self.check_fenced(member, accumulator, a)?;
            }
            self.check_set(member, [a, b], keeps.then_some(accumulator))?;
            self.warps[member.index].fragments[accumulator.index()].is_set = true;
        }
        let (a, b) = (
            self.mma_operand(&group, accumulator, Role::A, a)?,
            self.mma_operand(&group, accumulator, Role::B, b)?,
        );

        let [_, n, k] = atom.shape.map(|size| size as usize);
        let ty = Type::holding(atom.input);
        for (member, slot, elements) in slots(&group, accumulator, Role::Accumulator) {
            for (cell, &element) in member.slot(accumulator, slot).iter().zip(elements) {
                let (row, column) =
                    (&a[element as usize / n * k..][..k], &b[element as usize % n * k..][..k]);
                let old = if keeps { cell.get() } else { 0 };
                cell.set(if ty.is_float() {
                    let old = eval::to_float(ty, old);
                    let aligned = atom.aligned_bits.and_then(|bits| aligned_sum(old, row, column, bits));
                    eval::from_float(ty, aligned.unwrap_or_else(|| old + dot(row, column)))
                } else {
                    old.wrapping_add_signed(dot(row, column) as i64) & ty.mask()
                });
            }
        }
        Ok(self.move_on(warp, group.iter().map(|member| member.index)))
    }

    /// An asynchronous multiply needs a fence after all else that has touched its registers.
    fn check_fenced(&mut self, warp: &Warp, accumulator: FragmentId, a: &OperandSource) -> Outcome {
        let state = &self.warps[warp.index];
        let since_fence = state.last_fence..warp.step;
        let is_fresh =
            |word: &ValueId| warp.code.defined[word.index()].is_some_and(|step| since_fence.contains(&step));
        let message = if !state.fragments[accumulator.index()].is_fenced {
            "no fence lies between an accumulator's last use and this multiply"
        } else if matches!(a, OperandSource::Words(words) if words.iter().any(is_fresh)) {
            "no fence lies between the making of A and this multiply"
        } else {
            return Ok(());
        };
        self.report(Fault::MissingFence, &[warp.into()], message)
    }

    fn check_set(
        &mut self,
        warp: &Warp,
        sources: [&OperandSource; 2],
        addend: Option<FragmentId>,
    ) -> Outcome {
        let fragments = sources.into_iter().filter_map(|source| match *source {
            OperandSource::Fragment(fragment) => Some(fragment),
            _ => None,
        });
        fragments.chain(addend).try_for_each(|read| self.expect_set(warp, read))
    }

    /// An operand's elements, row by row. An f64 holds each of them, and any atom's integer sums, exactly.
    fn mma_operand(
        &mut self,
        group: &[Warp],
        accumulator: FragmentId,
        role: Role,
        source: &OperandSource,
    ) -> Outcome<Vec<f64>> {
        let atom = &group[0].fragment_type(accumulator).atom;
        let mut elements = vec![0.0; atom.extent(role).iter().product::<u32>() as usize];
        let set = |index: usize, bits| elements[index] = decode(atom.dtype(role), bits);
        match *source {
            OperandSource::Fragment(fragment) => {
                let cells = elements.iter_mut().zip(group[0].fragment(fragment));
                cells.for_each(|(element, cell)| *element = decode(atom.dtype(role), cell.get()));
            }
            OperandSource::Words(ref words) => self.read_words(group, accumulator, role, words, set)?,
            OperandSource::Shared { descriptor, major } => {
                let descriptor = self.uniform(group, descriptor, "the descriptor")?;
                self.read_shared(group, Rows::new(atom, role, major), descriptor, set)?;
            }
        }
        if atom.flushes_subnormals && self.grid.setup.flushes_subnormals {
            let least = if atom.input == DType::F16 { 2_f64.powi(-14) } else { f32::MIN_POSITIVE.into() };
            elements.iter_mut().filter(|element| element.abs() < least).for_each(|element| *element = 0.0);
        }
        Ok(elements)
    }

    /// Gives `set` the index and the bits of each element of an operand that the lanes hold.
    fn read_words(
        &mut self,
        group: &[Warp],
        accumulator: FragmentId,
        role: Role,
        words: &[ValueId],
        mut set: impl FnMut(usize, u64),
    ) -> Outcome {
        let atom = &group[0].fragment_type(accumulator).atom;
        let width = atom.input.bytes();
        let mut seen = vec![None; atom.extent(role).iter().product::<u32>() as usize];
        for (member, slot, elements) in slots(group, accumulator, role) {
            // An f64 takes two words. For narrower elements these are the same one.
            let byte = slot * width;
            let [low, high] =
                [byte, byte + width - 1].map(|byte| member.register_of(words[byte as usize / 4]));
            for (lane, &element) in elements.iter().enumerate() {
                let bits = (low[lane].get() | high[lane].get() << 32) >> (byte % 4 * 8) & ones(width);
                match seen[element as usize].replace(bits) {
                    None => set(element as usize, bits),
                    Some(earlier) if earlier == bits => {}
                    Some(_) => {
                        let message =
                            format!("lanes that hold the same element of {role:?} give it different values");
                        return Err(self.fail(Fault::Undefined, member, message));
                    }
                }
            }
        }
        Ok(())
    }

    /// Gives `set` the index and the bits of each element of the operand that `descriptor` finds in shared memory.
    fn read_shared(
        &mut self,
        group: &[Warp],
        rows: Rows,
        descriptor: u64,
        mut set: impl FnMut(usize, u64),
    ) -> Outcome {
        // The warps share one agent. Each one reads all of the tile, as each must know that it is ready.
        let agent = self.accessor(&group[0], 0, Queue::Multiplies).stamp.agent;
        let mut accessors = Vec::new();
        for member in group {
            member
                .running(&mut self.threads)
                .for_each(|thread| _ = thread.stamp(Queue::Multiplies, || agent));
            accessors.push(self.accessor(member, 0, Queue::Multiplies));
        }
        for run in rows.runs() {
            let place = Place::shared(locate(descriptor, rows.major, run).into(), group[0].rank);
            let bits = accessors
                .iter()
                .try_fold(0, |_, accessor| self.access(accessor, place, rows.run_bytes, MemoryOp::READ))?;
            rows.unpack(run, bits, &mut set);
        }
        self.count_shared(&group[0], rows.bytes());
        Ok(())
    }
}

/// Every warp's slots of one operand of `accumulator`'s atom, with the index of the element in each lane there.
fn slots<'g, 'a>(
    group: &'g [Warp<'a>],
    accumulator: FragmentId,
    role: Role,
) -> impl Iterator<Item = (&'g Warp<'a>, u32, &'a [u32])> {
    let holders = (0..).flat_map(move |slot| group.iter().map(move |member| (member, slot)));
    let elements = group[0].code.elements[accumulator.index()][role as usize].chunks(group[0].size);
    holders.zip(elements).map(|((member, slot), elements)| (member, slot, elements))
}

/// The shared address of a run, by the PTX ISA's canonical layouts for `wgmma`.
fn locate(descriptor: u64, major: Major, Run { row, byte }: Run) -> u32 {
    // Each field has 14 bits, and counts units of 16 bytes.
    let [start, leading, stride] = [0, 16, 32].map(|bit| (descriptor >> bit) as u32 % (1 << 14) * 16);
    let swizzle =
        [Swizzle::None, Swizzle::Bytes128, Swizzle::Bytes64, Swizzle::Bytes32][(descriptor >> 62) as usize];
    let is_exchanged = major == Major::Outer && swizzle == Swizzle::None;
    let (across_rows, along_row) = if is_exchanged { (leading, stride) } else { (stride, leading) };
    let width = swizzle.bytes();
    let in_group = row % 8 * width + byte % width;
    swizzle.apply(start + row / 8 * across_rows + byte / width * along_row + in_group)
}

#[inline]
fn decode(dtype: DType, bits: u64) -> f64 {
    /// The bits of an f32 that the matrix unit reads as tf32.
    const TF32: u32 = !0x1FFF;
    match dtype {
        DType::F16 => half::f16::from_bits(bits as u16).to_f64_const(),
        DType::I8 => (bits as i8).into(),
        DType::BF16 => f32::from_bits((bits as u32) << 16).into(),
        DType::TF32 => f32::from_bits(bits as u32 & TF32).into(),
        _ => element::read_f64(dtype, &bits.to_le_bytes()[..dtype.bytes() as usize]),
    }
}

/// `old` plus the products of the f16 `a` and `b`, added as [`Atom::aligned_bits`](crate::Atom::aligned_bits) says.
/// `None` if a term is not finite.
fn aligned_sum(old: f64, a: &[f64], b: &[f64], fraction_bits: u32) -> Option<f64> {
    /// The bits of an f64 that an f32 keeps.
    const F32: u64 = !0 << (f64::MANTISSA_DIGITS - f32::MANTISSA_DIGITS);
    let exponent = |x: f64| (x.to_bits() >> 52 & 0x7FF) as i32 - 1023;
    // A product is not normalised: its exponent is the sum of its factors', and a subnormal f16's is -14.
    let factor = |x: f64| if x == 0.0 { exponent(x) } else { exponent(x).max(-14) };
    let factors = || a.iter().zip(b);
    let largest = factors().map(|(&a, &b)| factor(a) + factor(b)).fold(exponent(old).max(-126), i32::max);
    let scale = 2_f64.powi(fraction_bits as i32 - largest);
    let terms = factors().map(|(a, b)| a * b).chain([old]);
    let sum = terms
        .map(|term| term * scale)
        .try_fold(0, |sum, term| term.is_finite().then(|| sum + term as i64))?;
    Some(f64::from_bits((sum as f64 / scale).to_bits() & F32))
}

/// Summed as four chains, which keeps the processor's adders busy.
#[inline]
fn dot(a: &[f64], b: &[f64]) -> f64 {
    let ((a, a_rest), (b, b_rest)) = (a.as_chunks::<4>(), b.as_chunks::<4>());
    let mut sums = [a_rest.iter().zip(b_rest).fold(0.0, |sum, (a, b)| sum + a * b), 0.0, 0.0, 0.0];
    for (a, b) in a.iter().zip(b) {
        sums = [sums[0] + a[0] * b[0], sums[1] + a[1] * b[1], sums[2] + a[2] * b[2], sums[3] + a[3] * b[3]];
    }
    (sums[0] + sums[1]) + (sums[2] + sums[3])
}
