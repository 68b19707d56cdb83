//! A cooperative matrix as each lane holds it: its registers, and their way to and from memory.

use warploom_core::DType;

use super::control::Variables;
use super::{Builder, Fragment, MmaOperand, Operand, Order, Value};
use crate::{Atom, Capability, Layout, Major, Role, Space, Type};

/// The registers that hold a [`Matrix`](super::Matrix), and which operand of which atom they are.
#[derive(Clone, Copy)]
pub(super) struct Registers<'k> {
    pub atom: &'k Atom,
    pub role: Role,
    pub storage: Storage<'k>,
}

#[derive(Clone, Copy)]
pub(super) enum Storage<'k> {
    /// An accumulator, or any operand of an opaque atom.
    Fragment(Fragment<'k>),
    /// The lane's elements of A or B, packed in words.
    Words(Variables<'k>),
}

/// A matrix in memory.
pub(super) struct Place<'k> {
    space: Space,
    pub address: Value<'k>,
    pub stride: Value<'k>,
    pub major: Major,
}

impl<'k> Place<'k> {
    /// Which of the operand's two coordinates is contiguous.
    fn axis(&self) -> usize {
        usize::from(self.major == Major::Inner)
    }

    /// The address that is `strides` strides and `bytes` bytes past the first.
    fn at(&self, strides: Value<'k>, bytes: Value<'k>) -> Value<'k> {
        let ty = self.address.ty();
        self.address + strides.to(ty) * self.stride.to(ty) + bytes.to(ty)
    }
}

// No access is built in a closure here, since a finding would then name the closure's line and not the caller's.
impl<'k> Registers<'k> {
    pub(super) fn layout(self) -> Option<&'k Layout> {
        self.atom.layout(self.role)
    }

    fn dtype(self) -> DType {
        self.atom.dtype(self.role)
    }

    pub(super) fn ty(self) -> Type {
        Type::holding(self.dtype())
    }

    pub(super) fn slot_count(self) -> usize {
        self.layout().map_or(0, Layout::slot_count) as usize
    }

    #[track_caller]
    pub(super) fn accumulator(self, k: &Builder) -> Option<Fragment<'k>> {
        match (self.role, self.storage) {
            (Role::Accumulator, Storage::Fragment(fragment)) => return Some(fragment),
            (role, _) => k.require(false, format_args!("only an accumulator takes a product, not {role:?}")),
        };
        None
    }

    /// The lane's words of A or B, if their layout is known.
    #[track_caller]
    pub(super) fn words(self) -> Vec<Value<'k>> {
        if let Storage::Words(variables) = self.storage { variables.get() } else { Vec::new() }
    }

    pub(super) fn operand<'a>(self, words: &'a [Value<'k>]) -> MmaOperand<'a, 'k> {
        match self.storage {
            Storage::Fragment(fragment) => MmaOperand::Fragment(fragment),
            Storage::Words(_) => MmaOperand::Words(words),
        }
    }

    /// The lane's elements, slot by slot. The layout is known.
    #[track_caller]
    pub(super) fn elements(self, k: &'k Builder) -> Vec<Value<'k>> {
        let Storage::Fragment(fragment) = self.storage else {
            return k.unpack(self.dtype(), &self.words(), self.slot_count() as u32);
        };
        let mut elements = Vec::new();
        for slot in 0..self.slot_count() as u32 {
            elements.push(fragment.get(slot));
        }
        elements
    }

    #[track_caller]
    pub(super) fn set_elements(self, k: &'k Builder, elements: &[Value<'k>]) {
        match self.storage {
            Storage::Words(variables) => variables.set(&k.pack(self.dtype(), elements)),
            Storage::Fragment(fragment) => {
                for (slot, &element) in (0..).zip(elements) {
                    fragment.set(slot, element);
                }
            }
        }
    }

    /// The two coordinates of this thread's `slot`, in the order of the [`Role`].
    pub(super) fn coordinates(self, k: &'k Builder, layout: &Layout, slot: u32) -> [Value<'k>; 2] {
        let (origin, offset) = (layout.origin(k.thread() % self.atom.threads), layout.offset(slot));
        [origin[0] + offset[0], origin[1] + offset[1]]
    }

    #[track_caller]
    pub(super) fn place(
        self,
        k: &'k Builder,
        space: Space,
        address: Value<'k>,
        stride: impl Operand<'k>,
        order: Order,
    ) -> Place<'k> {
        k.require(space != Space::Cluster, "a matrix does not move between blocks");
        // An atom's B has the coordinates (n, k), where the author's has K rows.
        let major =
            if (order == Order::RowMajor) == (self.role == Role::B) { Major::Outer } else { Major::Inner };
        let place =
            Place { space, address: k.address(space, address), stride: k.typed(Type::U32, stride), major };
        let alignment = (self.atom.extent(self.role)[place.axis()] * self.dtype().bytes()).min(16);
        k.expect_uniform(&[(place.address, "the address"), (place.stride, "the stride")], alignment);
        place
    }

    /// The address of each run of the lane's slots that one access can move, and the bytes of a run.
    fn runs(self, k: &'k Builder, place: &Place<'k>) -> (Vec<Value<'k>>, u32) {
        let (layout, axis, bytes) =
            (self.layout().expect("the layout is known"), place.axis(), self.dtype().bytes());
        let first = layout.slots.first().filter(|digit| digit.step[axis] == 1);
        let run = first.map_or(1, |digit| digit.size).min(16 / bytes);
        let address = |slot| {
            let at = self.coordinates(k, layout, slot);
            place.at(at[1 - axis], at[axis] * bytes)
        };
        ((0..layout.slot_count()).step_by(run as usize).map(address).collect(), run * bytes)
    }

    #[track_caller]
    pub(super) fn load_by_lanes(self, k: &'k Builder, place: &Place<'k>) {
        let ((addresses, bytes), mut loaded) = (self.runs(k, place), Vec::new());
        for address in addresses {
            loaded.extend(k.load_words(place.space, address, bytes, true));
        }
        let per_word = (4 / bytes).max(1) as usize;
        let join = |runs: &[Value<'k>]| {
            (1..)
                .zip(&runs[1..])
                .fold(runs[0], |word, (index, &run): (u32, _)| word | run << (8 * bytes * index))
        };
        let words: Vec<_> = loaded.chunks(per_word).map(join).collect();
        match self.storage {
            Storage::Words(variables) => variables.set(&words),
            Storage::Fragment(_) => {
                self.set_elements(k, &k.unpack(self.dtype(), &words, self.slot_count() as u32))
            }
        }
    }

    #[track_caller]
    pub(super) fn store_by_lanes(self, k: &'k Builder, place: &Place<'k>) {
        let (addresses, bytes) = self.runs(k, place);
        let words = match self.storage {
            Storage::Words(variables) => variables.get(),
            Storage::Fragment(_) => k.pack(self.dtype(), &self.elements(k)),
        };
        // Of the lanes that hold the same elements, only the first writes them.
        let (mut is_first, mut weight) = (k.constant(Type::Bool, true), 1);
        for digit in self.layout().iter().flat_map(|layout| &layout.threads) {
            if digit.step == [0, 0] {
                is_first = is_first & (k.lane() / weight % digit.size).eq(0);
            }
            weight *= digit.size;
        }
        for (first_byte, address) in (0_u32..).step_by(bytes as usize).zip(addresses) {
            let mut run = words[first_byte as usize / 4..][..bytes.div_ceil(4) as usize].to_vec();
            run[0] = run[0] >> (first_byte % 4 * 8);
            k.store_words(place.space, address, bytes, &run, is_first);
        }
    }

    /// `ldmatrix` gives each lane a word of each 8 rows of 16 bytes, which is how `mma.sync` holds A and B. It can
    /// transpose only 16-bit elements.
    pub(super) fn suits_ldmatrix(self, k: &Builder, place: &Place) -> bool {
        let bytes = self.dtype().bytes();
        k.target.has(Capability::LoadMatrices)
            && place.space == Space::Shared
            && (bytes == 2 || place.major == Major::Inner)
    }

    #[track_caller]
    pub(super) fn load_by_ldmatrix(self, k: &'k Builder, place: &Place<'k>) -> Vec<Value<'k>> {
        let [rows, depth] = self.atom.extent(self.role);
        let (down, count) = (rows / 8, rows / 8 * depth * self.dtype().bytes() / 16);
        let (row, block) = (k.lane() % 8, k.lane() / 8 % count);
        let [outer, inner] = [block % down, block / down];
        let is_transposed = place.major == Major::Outer;
        let [across, along] = if is_transposed { [inner, outer] } else { [outer, inner] };
        k.load_matrices(place.at(across * 8 + row, along * 16), count, is_transposed)
    }
}
