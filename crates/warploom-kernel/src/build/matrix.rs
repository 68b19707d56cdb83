//! Fragments, and the one multiply that takes any atom.

use super::{Builder, Operand, Value};
use crate::ir::{Access, FragmentAccess, FragmentId, FragmentType, Op, OperandSource, ValueId};
use crate::{Atom, Major, Role, SharedLayout, Space, Swizzle, Type};

/// An atom's operand, in fixed registers that are updated in place.
#[derive(Clone, Copy)]
pub struct Fragment<'k> {
    builder: &'k Builder,
    pub(super) id: FragmentId,
}

/// A tile in shared memory, as an atom that reads it from there sees it.
#[derive(Clone, Copy)]
pub struct Descriptor<'k> {
    /// The address, and the distance between panels, each in units of 16 bytes.
    low: Value<'k>,
    /// The distance between groups of 8 rows, and the swizzle.
    high: u32,
    major: Major,
}

/// A or B of one multiply.
#[derive(Clone, Copy)]
pub enum MmaOperand<'a, 'k> {
    /// This thread's slots of the atom's layout, packed in words.
    Words(&'a [Value<'k>]),
    /// A tile in shared memory.
    Shared(Descriptor<'k>),
    /// An opaque fragment.
    Fragment(Fragment<'k>),
}

impl<'k> Descriptor<'k> {
    /// Describes a swizzled tile whose rows run along the `major` axis.
    #[track_caller]
    pub fn new(address: Value<'k>, layout: &SharedLayout, major: Major) -> Self {
        let mode: u32 = match layout.swizzle {
            Swizzle::None => 0,
            Swizzle::Bytes128 => 1,
            Swizzle::Bytes64 => 2,
            Swizzle::Bytes32 => 3,
        };
        address.builder.require(mode != 0, "a descriptor needs a swizzled tile");
        // One multiply's K never leaves a panel of K-major rows, so there the field is not read.
        let leading = if major == Major::Inner { 1 } else { layout.panel_bytes() / 16 };
        Self {
            low: (address & 0x3FFFF) / 16 + (leading << 16),
            high: (8 * layout.pitch / 16) | mode << 30,
            major,
        }
    }

    /// This descriptor, moved on by `chunks` units of 16 bytes, which are counted before swizzling.
    #[track_caller]
    pub fn advanced(self, chunks: impl Operand<'k>) -> Self {
        Self { low: self.low + chunks, ..self }
    }
}

impl Builder {
    /// A fragment whose elements are not yet set. Operands are fragments only if the atom is opaque.
    #[doc(hidden)]
    #[track_caller]
    pub fn fragment(&self, atom: &Atom, role: Role) -> Fragment<'_> {
        self.require(
            role == Role::Accumulator || atom.is_opaque(),
            format_args!("{atom} takes no operand as a fragment"),
        );
        let fragments = &mut self.state.borrow_mut().kernel.fragments;
        fragments.push(FragmentType { atom: atom.clone(), role });
        Fragment { builder: self, id: FragmentId(fragments.len() as u32 - 1) }
    }

    /// Orders earlier accesses to registers before the `wgmma`s that follow.
    #[track_caller]
    pub fn fence_multiplies(&self) {
        self.effect(Op::FenceMultiplies);
    }

    /// Closes this warpgroup's group of `wgmma`s.
    #[track_caller]
    pub fn commit_multiplies(&self) {
        self.effect(Op::CommitMultiplies);
    }

    /// Waits until at most `pending` of this warpgroup's latest groups of `wgmma`s are incomplete.
    #[track_caller]
    pub fn wait_multiplies(&self, pending: u32) {
        self.effect(Op::WaitMultiplies(pending));
    }
}

impl<'k> Fragment<'k> {
    fn inspect<T>(self, look: impl FnOnce(&Atom, Role) -> T) -> T {
        let FragmentType { atom, role } = &self.builder.state.borrow().kernel.fragments[self.id.index()];
        look(atom, *role)
    }

    fn element_type(self) -> Type {
        self.inspect(|atom, role| Type::holding(atom.dtype(role)))
    }

    /// Sets every element to a value that is uniform over the atom's threads.
    #[track_caller]
    pub fn fill(self, value: impl Operand<'k>) {
        self.builder.effect(Op::Fill(self.id, self.builder.typed(self.element_type(), value).id));
    }

    /// Reads this thread's `slot` of an accumulator whose layout is known.
    #[track_caller]
    pub fn get(self, slot: u32) -> Value<'k> {
        self.builder.produce(Op::GetSlot(self.id, self.slot(slot)), self.element_type(), 1)[0]
    }

    /// Sets this thread's `slot` of an accumulator whose layout is known to `value`.
    #[track_caller]
    pub fn set(self, slot: u32, value: impl Operand<'k>) {
        let value = self.builder.typed(self.element_type(), value).id;
        self.builder.effect(Op::SetSlot(self.id, self.slot(slot), value));
    }

    #[track_caller]
    fn slot(self, slot: u32) -> u32 {
        let count = self.inspect(|atom, role| atom.layout(role).map_or(0, |layout| layout.slot_count()));
        self.builder
            .require(slot < count, format_args!("slot {slot} of a fragment with {count} known slots"));
        slot
    }

    /// Reads an opaque fragment from rows that lie `pitch` bytes apart.
    #[track_caller]
    pub fn load(self, space: Space, address: Value<'k>, pitch: impl Operand<'k>, major: Major) {
        self.builder.effect(Op::LoadFragment(self.access(space, address, pitch, major)));
    }

    /// Writes an opaque fragment to rows that lie `pitch` bytes apart.
    #[track_caller]
    pub fn store(self, space: Space, address: Value<'k>, pitch: impl Operand<'k>, major: Major) {
        self.builder.require(space != Space::ReadOnly, "read-only memory is written");
        self.builder.effect(Op::StoreFragment(self.access(space, address, pitch, major)));
    }

    #[track_caller]
    fn access(
        self,
        space: Space,
        address: Value<'k>,
        pitch: impl Operand<'k>,
        major: Major,
    ) -> FragmentAccess {
        let k = self.builder;
        k.require(self.inspect(|atom, _| atom.is_opaque()), "only opaque fragments are moved whole");
        k.require(space != Space::Cluster, "fragments do not move between blocks");
        let Access { address, offset, .. } = k.access(space, address, 16, true);
        FragmentAccess { fragment: self.id, space, address, offset, pitch: k.word(pitch), major }
    }

    /// `self += a * b`.
    #[track_caller]
    pub fn accumulate(self, a: MmaOperand<'_, 'k>, b: MmaOperand<'_, 'k>) {
        self.multiply(a, b, None);
    }

    /// `self = a * b`, plus what it held where the uniform `keep` holds. Only for asynchronous atoms.
    #[track_caller]
    pub fn accumulate_if(self, keep: impl Operand<'k>, a: MmaOperand<'_, 'k>, b: MmaOperand<'_, 'k>) {
        let k = self.builder;
        k.require(
            self.inspect(|atom, _| atom.is_asynchronous),
            "this atom cannot drop its accumulator; fill it",
        );
        let keep = k.typed(Type::Bool, keep);
        self.multiply(a, b, (keep.as_constant() != Some(1)).then_some(keep.id));
    }

    fn pairs_with(self, other: Self, wanted: Role) -> bool {
        std::ptr::eq(self.builder, other.builder)
            && self.inspect(|ours, _| other.inspect(|theirs, role| ours == theirs && role == wanted))
    }

    #[track_caller]
    fn multiply(self, a: MmaOperand<'_, 'k>, b: MmaOperand<'_, 'k>, keep: Option<ValueId>) {
        self.builder.require(self.pairs_with(self, Role::Accumulator), "only an accumulator takes a product");
        let (a, b) = (self.source(a, Role::A), self.source(b, Role::B));
        self.builder.effect(Op::Multiply { accumulator: self.id, a, b, keep });
    }

    #[track_caller]
    fn source(self, operand: MmaOperand<'_, 'k>, role: Role) -> OperandSource {
        let k = self.builder;
        let (fits, source) = match operand {
            MmaOperand::Words(words) => {
                let bytes =
                    self.inspect(|atom, _| Some(atom.layout(role)?.slot_count() * atom.input.bytes()));
                (bytes == Some(4 * words.len() as u32), OperandSource::Words(k.words(words)))
            }
            MmaOperand::Shared(Descriptor { low, high, major }) => {
                // The hardware transposes only 16-bit elements.
                let reads =
                    |atom: &Atom| atom.reads_shared && (major == Major::Inner || atom.input.bytes() == 2);
                let descriptor = k.typed(Type::U64, low.join(high, Type::U64)).id;
                (self.inspect(|atom, _| reads(atom)), OperandSource::Shared { descriptor, major })
            }
            MmaOperand::Fragment(fragment) => {
                (self.pairs_with(fragment, role), OperandSource::Fragment(fragment.id))
            }
        };
        if !fits {
            let atom = self.inspect(|atom, _| atom.to_string());
            k.require(false, format_args!("{atom} cannot take this as its {role:?}"));
        }
        source
    }
}
