//! Fragments: their slots in a warp's registers, and their way to and from memory.

use warploom_core::{DType, Scalar, element};

use super::access::MemoryOp;
use super::cluster::Cluster;
use super::memory::CHUNK;
use super::order::Queue;
use super::place::Place;
use super::report::{Fault, Outcome};
use super::warp::{Register, Warp, map};
use crate::ir::{FragmentAccess, FragmentId, FragmentType, ValueId, eval};
use crate::{Atom, Major, Role, Space, Type};

/// What a warp has done to a fragment.
#[derive(Clone, Copy, Default)]
pub(super) struct FragmentState {
    pub is_set: bool,
    /// Whether a fence has followed its last access by anything but a multiply.
    pub is_fenced: bool,
}

/// An operand as it lies in memory: rows of contiguous elements, which move in runs of up to a chunk.
#[derive(Clone, Copy)]
pub(super) struct Rows {
    count: u32,
    length: u32,
    pub major: Major,
    element_bytes: u32,
    pub run_bytes: u32,
}

/// Where a run of [`Rows`] starts.
#[derive(Clone, Copy)]
pub(super) struct Run {
    pub row: u32,
    pub byte: u32,
}

impl Rows {
    pub(super) fn new(atom: &Atom, role: Role, major: Major) -> Self {
        let ([outer, inner], element_bytes) = (atom.extent(role), atom.dtype(role).bytes());
        let (count, length) = if major == Major::Inner { (outer, inner) } else { (inner, outer) };
        Self { count, length, major, element_bytes, run_bytes: (length * element_bytes).min(CHUNK as u32) }
    }

    pub(super) fn bytes(self) -> u64 {
        (self.count * self.length * self.element_bytes).into()
    }

    pub(super) fn runs(self) -> impl Iterator<Item = Run> {
        let bytes = (0..self.length * self.element_bytes).step_by(self.run_bytes as usize);
        (0..self.count).flat_map(move |row| bytes.clone().map(move |byte| Run { row, byte }))
    }

    /// Gives `set` each element of a run's bits, with its index in the operand.
    #[inline]
    pub(super) fn unpack(self, run: Run, mut bits: u128, set: &mut impl FnMut(usize, u64)) {
        for index in self.indices(run) {
            set(index, bits as u64 & ones(self.element_bytes));
            bits >>= 8 * self.element_bytes;
        }
    }

    /// The bits of `run`, where `get` gives an element by its index in the operand.
    #[inline]
    fn pack(self, run: Run, get: impl Fn(usize) -> u64) -> u128 {
        self.indices(run)
            .rev()
            .fold(0, |bits, index| bits << (8 * self.element_bytes) | u128::from(get(index)))
    }

    /// The index in the operand, counted row by row, of each element of a run.
    #[inline]
    fn indices(self, Run { row, byte }: Run) -> impl DoubleEndedIterator<Item = usize> {
        let (across, along) = if self.major == Major::Inner { (self.length, 1) } else { (1, self.count) };
        let first = row * across + byte / self.element_bytes * along;
        (0..self.run_bytes / self.element_bytes).map(move |element| (first + element * along) as usize)
    }
}

/// The bits of an element of `bytes` bytes.
#[inline]
pub(super) fn ones(bytes: u32) -> u64 {
    u64::MAX >> (64 - 8 * bytes)
}

/// The bits of the element of `dtype` that is nearest to the `bits` of a value of `ty`.
fn to_element(dtype: DType, ty: Type, bits: u64) -> u64 {
    let number = if ty.is_float() {
        Scalar::Float(eval::to_float(ty, bits))
    } else {
        Scalar::Integer(eval::to_integer(ty, bits) as i64)
    };
    let mut bytes = [0; 8];
    element::write(dtype, number, &mut bytes[..dtype.bytes() as usize]);
    u64::from_le_bytes(bytes)
}

impl<'a> Warp<'a> {
    /// A fragment's slots, each for all lanes. They hold the bits of its elements as memory would.
    pub(super) fn fragment(&self, fragment: FragmentId) -> &'a Register {
        let registers = &self.code.fragments[fragment.index()];
        &self.file[registers.start * self.size..registers.end * self.size]
    }

    pub(super) fn slot(&self, fragment: FragmentId, slot: u32) -> &'a Register {
        self.register(self.code.fragments[fragment.index()].start + slot as usize)
    }

    pub(super) fn fragment_type(&self, fragment: FragmentId) -> &'a FragmentType {
        &self.code.kernel.fragments[fragment.index()]
    }

    /// All ones are a NaN in every floating-point type.
    pub(super) fn poison_fragments(&self) {
        for (index, FragmentType { atom, role }) in (0..).zip(&self.code.kernel.fragments) {
            let poison = ones(atom.dtype(*role).bytes());
            self.fragment(FragmentId(index)).iter().for_each(|cell| cell.set(poison));
        }
    }
}

impl Cluster<'_> {
    pub(super) fn fill(&mut self, warp: &Warp, fragment: FragmentId, value: ValueId) -> Outcome {
        let FragmentType { atom, role } = warp.fragment_type(fragment);
        if atom.is_opaque() && !warp.is_whole() {
            return Err(self.fail(Fault::Divergence, warp, "only some lanes fill an opaque fragment"));
        }
        let (ty, bits) = (warp.code.kernel.type_of(value), self.uniform(&[*warp], value, "the value")?);
        let element = to_element(atom.dtype(*role), ty, bits);
        for slot in warp.fragment(fragment).chunks(warp.size) {
            warp.lanes.iter().for_each(|lane| slot[lane].set(element));
        }
        self.mark_set(warp, fragment);
        Ok(())
    }

    pub(super) fn get_slot(&mut self, warp: &Warp, fragment: FragmentId, slot: u32) -> Outcome {
        map(warp.result(0), [warp.slot(fragment, slot)], |[bits]| bits);
        self.warps[warp.index].fragments[fragment.index()].is_fenced = false;
        self.expect_set(warp, fragment)
    }

    pub(super) fn get_element(&mut self, warp: &Warp, fragment: FragmentId, index: ValueId) -> Outcome {
        let FragmentType { atom, role } = warp.fragment_type(fragment);
        let (dtype, slot) = (atom.dtype(*role), warp.slot(fragment, warp.get(index, 0) as u32));
        let (ty, bytes) = (Type::holding(dtype), dtype.bytes() as usize);
        map(warp.result(0), [slot], |[bits]| {
            let number = element::read_f64(dtype, &bits.to_le_bytes()[..bytes]);
            if ty.is_float() { eval::from_float(ty, number) } else { number as i64 as u64 & ty.mask() }
        });
        self.expect_set(warp, fragment)
    }

    pub(super) fn set_element(&mut self, warp: &Warp, fragment: FragmentId, index: ValueId, value: ValueId) {
        let FragmentType { atom, role } = warp.fragment_type(fragment);
        let (dtype, slot) = (atom.dtype(*role), warp.slot(fragment, warp.get(index, 0) as u32));
        map(slot, [warp.register_of(value)], |[bits]| to_element(dtype, Type::holding(dtype), bits));
        self.mark_set(warp, fragment);
    }

    pub(super) fn set_slot(&mut self, warp: &Warp, fragment: FragmentId, slot: u32, value: ValueId) {
        warp.assign(warp.slot(fragment, slot), warp.register_of(value));
        self.mark_set(warp, fragment);
    }

    pub(super) fn load_fragment(&mut self, warp: &Warp, access: &FragmentAccess) -> Outcome {
        let ((rows, place), cells) = (self.request_fragment(warp, access)?, warp.fragment(access.fragment));
        for (index, run) in rows.runs().enumerate() {
            let accessor = self.reader(warp, index % warp.size, access.space);
            let bits = self.access_aligned(&accessor, place(run), rows.run_bytes, MemoryOp::READ)?;
            rows.unpack(run, bits, &mut |index, element| cells[index].set(element));
        }
        self.mark_set(warp, access.fragment);
        Ok(())
    }

    pub(super) fn store_fragment(&mut self, warp: &Warp, access: &FragmentAccess) -> Outcome {
        self.expect_set(warp, access.fragment)?;
        let ((rows, place), cells) = (self.request_fragment(warp, access)?, warp.fragment(access.fragment));
        for (index, run) in rows.runs().enumerate() {
            // Nobody knows which lane moves which element, so a store is given other lanes than a load.
            let accessor = self.accessor(warp, (index + 1) % warp.size, Queue::Own);
            let bits = rows.pack(run, |index| cells[index].get());
            self.access_aligned(&accessor, place(run), rows.run_bytes, MemoryOp::Write(bits))?;
        }
        Ok(())
    }

    /// The rows of a fragment in memory, and the place of each of their runs. It counts as one request.
    fn request_fragment(
        &mut self,
        warp: &Warp,
        access: &FragmentAccess,
    ) -> Outcome<(Rows, impl Fn(Run) -> Place + use<>)> {
        let FragmentAccess { fragment, space, address, offset, pitch, major } = *access;
        let FragmentType { atom, role } = warp.fragment_type(fragment);
        let start = self.uniform(&[*warp], address, "the address")?.wrapping_add_signed(offset.into());
        let pitch = self.uniform(&[*warp], pitch, "the pitch")?;
        let (rows, rank) = (Rows::new(atom, *role, major), warp.rank);
        if !pitch.is_multiple_of(rows.run_bytes.into()) {
            let message = format!("the pitch of {pitch} bytes is not a multiple of {}", rows.run_bytes);
            return Err(self.fail(Fault::Misaligned, warp, message));
        }
        let place = move |Run { row, byte }| {
            Place::new(space, start.wrapping_add(u64::from(row) * pitch + u64::from(byte)), rank)
        };
        if space == Space::Shared {
            self.count_shared(warp, rows.bytes());
        } else {
            self.count_global(warp, rows.runs().map(|run| (place(run), rows.run_bytes)));
        }
        Ok((rows, place))
    }

    pub(super) fn expect_set(&mut self, warp: &Warp, fragment: FragmentId) -> Outcome {
        if self.warps[warp.index].fragments[fragment.index()].is_set {
            return Ok(());
        }
        self.report(Fault::Uninitialised, &[warp.into()], "a fragment is read before it is set")
    }

    fn mark_set(&mut self, warp: &Warp, fragment: FragmentId) {
        self.warps[warp.index].fragments[fragment.index()] = FragmentState { is_set: true, is_fenced: false };
    }
}
