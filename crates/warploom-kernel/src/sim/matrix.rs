//! Fragments, and the multiply of any atom, driven by the atom's record.

use std::cell::Cell;

use warploom_core::{DType, Scalar, element};

use super::access::{Actor, Deed, Place};
use super::cluster::{Cluster, Flow, running};
use super::memory::CHUNK;
use super::order::Queue;
use super::report::{Fault, Outcome};
use super::warp::{Warp, map};
use crate::ir::{FactorSource, FragmentAccess, FragmentId, FragmentType, ValueId, eval};
use crate::{Atom, Major, Role, Space, Swizzle, Type};

/// What a warp has done to a fragment.
#[derive(Clone, Copy, Default)]
pub(super) struct FragmentState {
    is_set: bool,
    /// Whether a fence has followed its last access by anything but a multiply.
    is_fenced: bool,
}

impl<'a> Warp<'a> {
    /// A fragment's slots, each for all lanes. They hold the bits of its elements as memory would.
    fn fragment(&self, fragment: FragmentId) -> &'a [Cell<u64>] {
        let registers = &self.code.fragments[fragment.index()];
        &self.file[registers.start * self.size..registers.end * self.size]
    }

    fn slot(&self, fragment: FragmentId, slot: u32) -> &'a [Cell<u64>] {
        self.register(self.code.fragments[fragment.index()].start + slot as usize)
    }

    fn fragment_type(&self, fragment: FragmentId) -> &'a FragmentType {
        &self.code.kernel.fragments[fragment.index()]
    }

    pub(super) fn poison_fragments(&self) {
        for (index, FragmentType { atom, role }) in self.code.kernel.fragments.iter().enumerate() {
            let poison = u64::MAX >> (64 - 8 * atom.dtype(*role).bytes());
            self.fragment(FragmentId(index as u32)).iter().for_each(|cell| cell.set(poison));
        }
    }
}

impl<'a> Cluster<'a> {
    fn mark_set(&mut self, warp: &Warp, fragment: FragmentId) {
        self.warps[warp.index].fragments[fragment.index()] = FragmentState { is_set: true, is_fenced: false };
    }

    pub(super) fn fill(&mut self, warp: &Warp, fragment: FragmentId, value: ValueId) -> Outcome {
        let FragmentType { atom, role } = warp.fragment_type(fragment);
        if atom.is_opaque() && !warp.is_whole() {
            return Err(self.fail(Fault::Divergence, warp, "only some lanes fill an opaque fragment".into()));
        }
        let (ty, bits) = (warp.code.kernel.type_of(value), self.uniform(&[*warp], value, "the value")?);
        let number = if ty.is_float() {
            Scalar::Float(eval::to_float(ty, bits))
        } else {
            Scalar::Integer(eval::to_integer(ty, bits) as i64)
        };
        let (dtype, mut bytes) = (atom.dtype(*role), [0; 8]);
        element::write(dtype, number, &mut bytes[..dtype.bytes() as usize]);
        for slot in warp.fragment(fragment).chunks(warp.size) {
            warp.lanes.iter().for_each(|lane| slot[lane].set(u64::from_le_bytes(bytes)));
        }
        self.mark_set(warp, fragment);
        Ok(())
    }

    pub(super) fn get_slot(&mut self, warp: &Warp, fragment: FragmentId, slot: u32) {
        map(warp.result(0), [warp.slot(fragment, slot)], |[bits]| bits);
        self.warps[warp.index].fragments[fragment.index()].is_fenced = false;
    }

    pub(super) fn set_slot(&mut self, warp: &Warp, fragment: FragmentId, slot: u32, value: ValueId) {
        warp.assign(warp.slot(fragment, slot), warp.row(value));
        self.mark_set(warp, fragment);
    }

    pub(super) fn fence_multiplies(&mut self, warp: &Warp) {
        self.warps[warp.index].last_fence = warp.step;
        self.warps[warp.index].fragments.iter_mut().for_each(|fragment| fragment.is_fenced = true);
    }

    pub(super) fn move_fragment(&mut self, warp: &Warp, access: &FragmentAccess, is_store: bool) -> Outcome {
        let FragmentType { atom, role } = warp.fragment_type(access.fragment);
        let address = self.uniform(&[*warp], access.address, "the address")?;
        let address = address.wrapping_add_signed(access.offset.into());
        let pitch = self.uniform(&[*warp], access.pitch, "the pitch")?;
        let (width, tile) = (atom.dtype(*role).bytes(), Lines::new(atom, *role, access.major));
        let bytes = (tile.length * width).min(CHUNK as u32);
        if !pitch.is_multiple_of(bytes.into()) {
            let message = format!("the pitch of {pitch} bytes is not a multiple of {bytes}");
            return Err(self.fail(Fault::Misaligned, warp, message));
        }
        let (cells, mut places) = (warp.fragment(access.fragment), Vec::new());
        for (index, (line, first)) in tile.pieces(bytes / width).enumerate() {
            let offset = u64::from(line) * pitch + u64::from(first * width);
            let place = Place::new(access.space, address.wrapping_add(offset), warp.rank());
            // Nobody knows which lane moves which element, so a load and a store are given different ones.
            let actor = self.direct_actor(warp, (index + usize::from(is_store)) % warp.size, access.space);
            let elements =
                (0..bytes / width).map(|index| (&cells[tile.index(line, first + index)], 8 * width * index));
            if is_store {
                let bits = elements.fold(0, |bits, (cell, shift)| bits | u128::from(cell.get()) << shift);
                self.touch_aligned(&actor, place, bytes, Deed::Write(bits))?;
            } else {
                let bits = self.touch_aligned(&actor, place, bytes, Deed::READ)?;
                elements.for_each(|(cell, shift)| {
                    cell.set((bits >> shift) as u64 & u64::MAX >> (64 - 8 * width))
                });
            }
            places.push((place, bytes));
        }
        if matches!(access.space, Space::Shared) {
            self.count_bulk(warp, places.len() as u64 * u64::from(bytes), std::iter::empty());
        } else {
            self.count_bulk(warp, 0, places.into_iter());
        }
        if !is_store {
            self.mark_set(warp, access.fragment);
        }
        Ok(())
    }

    pub(super) fn multiply(
        &mut self,
        warp: &Warp<'a>,
        sum: FragmentId,
        [a, b]: [&FactorSource; 2],
        keep: Option<ValueId>,
    ) -> Outcome<Flow> {
        let atom = &warp.fragment_type(sum).atom;
        let Some(group) = self.gather(warp, atom.threads)? else { return Ok(Flow::Park) };
        let keep = keep.map_or(Ok(1), |keep| self.uniform(&group, keep, "whether to keep the sum"))?;
        let addend = (keep != 0).then_some(sum);
        for member in &group {
            self.check_operands(member, sum, [a, b], addend)?;
        }
        let (a, b) = (self.factor(&group, sum, Role::A, a)?, self.factor(&group, sum, Role::B, b)?);

        let [_, n, k] = atom.shape.map(|size| size as usize);
        let mut products = Vec::with_capacity(a.len() / k * n);
        for row in a.chunks_exact(k) {
            products.extend(b.chunks_exact(k).map(|column| dot(row, column)));
        }
        let ty = Type::holding(atom.input);
        let places = &warp.code.places[sum.index()][Role::Sum as usize];
        for (index, places) in places.chunks(warp.size).enumerate() {
            let (member, slot) = (&group[index % group.len()], (index / group.len()) as u32);
            let (out, old) = (member.slot(sum, slot), addend.map(|addend| member.slot(addend, slot)));
            for (lane, &place) in places.iter().enumerate() {
                let (product, old) = (products[place as usize], old.map_or(0, |old| old[lane].get()));
                out[lane].set(if ty.is_float() {
                    eval::from_float(ty, eval::to_float(ty, old) + product)
                } else {
                    old.wrapping_add_signed(product as i64) & ty.mask()
                });
            }
        }
        Ok(self.move_on(warp, group.iter().map(|member| member.index)))
    }

    fn check_operands(
        &mut self,
        warp: &Warp,
        sum: FragmentId,
        factors: [&FactorSource; 2],
        addend: Option<FragmentId>,
    ) -> Outcome {
        let states = &mut self.warps[warp.index].fragments;
        let opaque =
            factors.map(|factor| if let FactorSource::Fragment(id) = factor { Some(*id) } else { None });
        let are_set = opaque.into_iter().chain([addend]).flatten().all(|read| states[read.index()].is_set);
        states[sum.index()].is_set = true;
        let is_fenced = states[sum.index()].is_fenced;
        if warp.fragment_type(sum).atom.completes_later() {
            let since_fence = self.warps[warp.index].last_fence..warp.step;
            let is_fresh =
                |word: &ValueId| warp.code.defined[word.index()].is_some_and(|at| since_fence.contains(&at));
            if !is_fenced {
                self.report_warps(
                    Fault::MissingFence,
                    &[*warp],
                    "no fence lies between a sum's last use and this multiply",
                )?;
            } else if matches!(factors[0], FactorSource::Words(words) if words.iter().any(is_fresh)) {
                self.report_warps(
                    Fault::MissingFence,
                    &[*warp],
                    "no fence lies between the making of A and this multiply",
                )?;
            }
        }
        if are_set {
            Ok(())
        } else {
            self.report_warps(Fault::Uninitialised, &[*warp], "a fragment is read before it is set")
        }
    }

    /// A factor's elements, row by row. An f64 holds each of them, and any atom's integer sums, exactly.
    fn factor(
        &mut self,
        group: &[Warp],
        sum: FragmentId,
        role: Role,
        source: &FactorSource,
    ) -> Outcome<Vec<f64>> {
        let atom = &group[0].fragment_type(sum).atom;
        let count = atom.extent(role).iter().product::<u32>() as usize;
        let bits = match *source {
            FactorSource::Fragment(fragment) => {
                group[0].fragment(fragment)[..count].iter().map(Cell::get).collect()
            }
            FactorSource::Words(ref words) => self.factor_in_words(group, sum, role, words, count)?,
            FactorSource::Shared { descriptor, major } => {
                let descriptor = self.uniform(group, descriptor, "the descriptor")?;
                self.factor_in_shared(group, atom, Lines::new(atom, role, major), descriptor)?
            }
        };
        Ok(bits.into_iter().map(|bits| decode(atom.input, bits)).collect())
    }

    fn factor_in_words(
        &mut self,
        group: &[Warp],
        sum: FragmentId,
        role: Role,
        words: &[ValueId],
        count: usize,
    ) -> Outcome<Vec<u64>> {
        let width = group[0].fragment_type(sum).atom.input.bytes() as usize;
        let (mut elements, mask) = (vec![None; count], u64::MAX >> (64 - 8 * width));
        for (index, places) in
            group[0].code.places[sum.index()][role as usize].chunks(group[0].size).enumerate()
        {
            let (member, byte) = (&group[index % group.len()], index / group.len() * width);
            let (low, high) = (member.row(words[byte / 4]), member.row(words[(byte + width - 1) / 4]));
            for (lane, &place) in places.iter().enumerate() {
                let bits = (low[lane].get() | high[lane].get() << 32) >> (byte % 4 * 8) & mask;
                if *elements[place as usize].get_or_insert(bits) != bits {
                    let message =
                        format!("lanes that hold the same element of {role:?} give it different values");
                    return Err(self.fail(Fault::Undefined, member, message));
                }
            }
        }
        Ok(elements.into_iter().map(Option::unwrap_or_default).collect())
    }

    fn factor_in_shared(
        &mut self,
        group: &[Warp],
        atom: &Atom,
        tile: Lines,
        descriptor: u64,
    ) -> Outcome<Vec<u64>> {
        // The warps share one agent. Each one reads all of the tile, as each must know that it is ready.
        let agent = self.actor(&group[0], 0, Queue::Multiplies).stamp.agent;
        let mut actors = Vec::new();
        for member in group {
            running(&mut self.threads, member)
                .for_each(|thread| _ = thread.stamp(Queue::Multiplies, || agent));
            actors.push(Actor { by_proxy: true, ..self.actor(member, 0, Queue::Multiplies) });
        }
        let width = atom.input.bytes();
        let (run, mut elements) = (CHUNK as u32 / width, vec![0; (tile.count * tile.length) as usize]);
        for (line, first) in tile.pieces(run) {
            let address = locate(descriptor, tile.major, line, first * width);
            let (place, mut bits) = (Place::new(Space::Shared, address.into(), group[0].rank()), 0);
            for actor in &actors {
                bits = self.touch(actor, place, 16, Deed::READ)?;
            }
            for index in 0..run {
                let element = (bits >> (8 * width * index)) as u64 & u64::MAX >> (64 - 8 * width);
                elements[tile.index(line, first + index)] = element;
            }
        }
        self.count_bulk(&group[0], elements.len() as u64 * u64::from(width), std::iter::empty());
        Ok(elements)
    }
}

/// An operand as lines of elements that are contiguous in memory.
#[derive(Clone, Copy)]
struct Lines {
    count: u32,
    length: u32,
    major: Major,
}

impl Lines {
    fn new(atom: &Atom, role: Role, major: Major) -> Self {
        let [rows, columns] = atom.extent(role);
        let (count, length) = if major == Major::Inner { (rows, columns) } else { (columns, rows) };
        Self { count, length, major }
    }

    /// The line and first element of each run of so many elements.
    fn pieces(self, run: u32) -> impl Iterator<Item = (u32, u32)> {
        (0..self.count)
            .flat_map(move |line| (0..self.length).step_by(run as usize).map(move |first| (line, first)))
    }

    /// The index, row by row, of an element of a line.
    fn index(self, line: u32, element: u32) -> usize {
        (if self.major == Major::Inner { line * self.length + element } else { element * self.count + line })
            as usize
    }
}

/// The shared address of a byte of a line, by the PTX ISA's canonical layouts for `wgmma`.
fn locate(descriptor: u64, major: Major, line: u32, byte: u32) -> u32 {
    let [start, leading, stride] = [0, 16, 32].map(|bit| (descriptor >> bit) as u32 % (1 << 14) * 16);
    let swizzle =
        [Swizzle::None, Swizzle::Bytes128, Swizzle::Bytes64, Swizzle::Bytes32][(descriptor >> 62) as usize];
    let is_exchanged = major == Major::Outer && swizzle == Swizzle::None;
    let (across_lines, along_line) = if is_exchanged { (leading, stride) } else { (stride, leading) };
    let width = swizzle.bytes();
    swizzle
        .apply(start + line / 8 * across_lines + line % 8 * width + byte / width * along_line + byte % width)
}

#[inline]
fn decode(dtype: DType, bits: u64) -> f64 {
    match dtype {
        DType::F16 => half::f16::from_bits(bits as u16).to_f64_const(),
        DType::I8 => (bits as i8).into(),
        DType::BF16 => f32::from_bits((bits as u32) << 16).into(),
        DType::TF32 => f32::from_bits(bits as u32 & !0x1FFF).into(),
        _ => element::read_f64(dtype, &bits.to_le_bytes()[..dtype.bytes() as usize]),
    }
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
