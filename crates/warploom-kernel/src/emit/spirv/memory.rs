//! Loads, stores and barriers.
//!
//! SPIR-V has no byte addresses, so memory is seen through arrays whose elements have the size of the access. A
//! global address becomes a pointer to such an array, and a shared address an index into one of several arrays that
//! overlay the same bytes.

use rspirv::dr::Operand;
use rspirv::spirv::{Capability, Decoration, MemoryAccess, MemorySemantics, Op, Scope, StorageClass, Word};

use super::Emitter;
use super::module::{Ty, WORD};
use crate::ir::{Access, ValueId};
use crate::{Space, Type};

/// A pointer to an element of an array, with the operands that an access through it takes.
pub(super) struct Place {
    pub pointer: Word,
    pub ty: Ty,
    pub operands: Vec<Operand>,
}

impl Emitter<'_> {
    pub(super) fn load(&mut self, access: Access) -> Vec<Word> {
        let count = access.bytes.div_ceil(4);
        let ty = self.module.vector(WORD, count);
        let loaded = match access.mask {
            None => self.read(access),
            Some(mask) => {
                let before = self.module.label();
                let (loaded, inside) = self.when(mask, |this| (this.read(access), this.module.label()));
                let zeros = self.module.constant(ty, 0);
                self.module.op(Op::Phi, ty, &[loaded, inside, zeros, before])
            }
        };
        (0..count)
            .map(|index| if count == 1 { loaded } else { self.module.extract(WORD, loaded, index) })
            .collect()
    }

    pub(super) fn store(&mut self, access: Access, words: &[ValueId]) {
        let words: Vec<_> = words.iter().map(|&word| self.value(word)).collect();
        match access.mask {
            None => self.write(access, &words),
            Some(mask) => self.when(mask, |this| this.write(access, &words)),
        }
    }

    pub(super) fn atomic_add(&mut self, access: Access, addend: ValueId) -> Word {
        let addend = self.value(addend);
        self.atomic(Op::AtomicIAdd, access, addend)
    }

    /// A barrier among the threads of a warp or a block.
    pub(super) fn barrier(&mut self, scope: Scope) {
        let mut semantics = MemorySemantics::ACQUIRE_RELEASE
            | MemorySemantics::MAKE_AVAILABLE
            | MemorySemantics::MAKE_VISIBLE
            | MemorySemantics::WORKGROUP_MEMORY;
        // Ordering global memory may wait for loads that are still in flight, so it is asked for only when needed.
        semantics.set(MemorySemantics::UNIFORM_MEMORY, self.has_touched_global);
        let operands = [scope as u32, scope as u32, semantics.bits()].map(|number| self.module.word(number));
        self.module.effect(Op::ControlBarrier, &operands, &[]);
    }

    /// The size of the elements through which an access of `bytes` bytes sees its space.
    pub(super) fn element_bytes(&self, space: Space, bytes: u32) -> u32 {
        if space == Space::Shared && !self.features.aliased_shared { 4 } else { bytes }
    }

    /// The element of that size which holds the access's first byte.
    pub(super) fn place(&mut self, Access { space, address, offset, bytes, .. }: Access) -> Place {
        let bytes = self.element_bytes(space, bytes);
        let ty = self.module.vector(Ty::Unsigned(8 * bytes.min(4)), bytes.div_ceil(4));
        let (address, zero) = (self.value(address), self.module.word(0));
        let (class, chain) = if space == Space::Shared {
            let (view, index) = (self.shared_view(ty, bytes), self.shared_index(address, offset, bytes));
            let member = self.features.aliased_shared.then_some(zero);
            (StorageClass::Workgroup, [view].into_iter().chain(member).chain([index]).collect())
        } else {
            let class = StorageClass::PhysicalStorageBuffer;
            let (view, m) = (self.global_view(space, ty, bytes), &mut self.module);
            let offset = m.constant(Type::I64, i64::from(offset) as u64);
            let address = m.op(Op::IAdd, Type::I64, &[address, offset]);
            (class, vec![m.op(Op::ConvertUToPtr, Ty::Pointer(class, view), &[address]), zero, zero])
        };
        let pointer = self.module.pointer(class, ty);
        let pointer = self.module.op(Op::AccessChain, pointer, &chain);

        // Barriers order only accesses that are not private.
        let mut flags = MemoryAccess::empty();
        flags.set(MemoryAccess::NON_PRIVATE_POINTER, space != Space::ReadOnly);
        flags.set(MemoryAccess::ALIGNED, space != Space::Shared);
        let alignment = (space != Space::Shared).then_some(Operand::LiteralBit32(bytes));
        Place { pointer, ty, operands: [Operand::MemoryAccess(flags)].into_iter().chain(alignment).collect() }
    }

    /// Gives a word, or a vector of words.
    fn read(&mut self, access: Access) -> Word {
        let element = self.element_bytes(access.space, access.bytes);
        if access.bytes > element {
            let words: Vec<_> = words_of(access).map(|word| self.read(word)).collect();
            let vector = self.module.vector(WORD, access.bytes / 4);
            return self.module.op(Op::CompositeConstruct, vector, &words);
        }
        let Place { pointer, ty, operands } = self.place(access);
        let loaded = self.module.op_with(Op::Load, ty, &[pointer], &operands);
        if access.bytes < element {
            let field = [loaded, self.first_bit(access), self.module.word(8 * access.bytes)];
            self.module.op(Op::BitFieldUExtract, WORD, &field)
        } else if access.bytes < 4 {
            self.module.op(Op::UConvert, WORD, &[loaded])
        } else {
            loaded
        }
    }

    fn write(&mut self, access: Access, words: &[Word]) {
        let element = self.element_bytes(access.space, access.bytes);
        if access.bytes > element {
            return words_of(access).zip(words).for_each(|(access, &word)| self.write(access, &[word]));
        }
        if access.bytes < element {
            // Other threads may be writing the rest of the word.
            let (first, bits) = (self.first_bit(access), self.module.word(8 * access.bytes));
            let (zeros, ones) = (self.module.word(0), self.module.word(u32::MAX));
            for (op, around, field) in [(Op::AtomicAnd, ones, zeros), (Op::AtomicOr, zeros, words[0])] {
                let operand = self.module.op(Op::BitFieldInsert, WORD, &[around, field, first, bits]);
                self.atomic(op, access, operand);
            }
            return;
        }
        let Place { pointer, ty, operands } = self.place(access);
        let stored = match access.bytes {
            1 | 2 => self.module.op(Op::UConvert, ty, words),
            4 => words[0],
            _ => self.module.op(Op::CompositeConstruct, ty, words),
        };
        self.module.effect(Op::Store, &[pointer, stored], &operands);
    }

    fn atomic(&mut self, op: Op, access: Access, operand: Word) -> Word {
        let scope = if access.space == Space::Shared { Scope::Workgroup } else { Scope::QueueFamily };
        let pointer = self.place(access).pointer;
        let [scope, relaxed] = [scope as u32, MemorySemantics::RELAXED.bits()].map(|n| self.module.word(n));
        self.module.op(op, WORD, &[pointer, scope, relaxed, operand])
    }

    /// Where a narrow shared access starts within its word.
    fn first_bit(&mut self, access: Access) -> Word {
        let (address, m) = (self.value(access.address), &mut self.module);
        let address = m.word_op(Op::IAdd, address, access.offset as u32);
        let byte = m.word_op(Op::BitwiseAnd, address, 3);
        m.word_op(Op::IMul, byte, 8)
    }

    /// Keeps whole elements of the offset outermost, where the driver can make them an immediate. The address alone
    /// may have wrapped below zero.
    fn shared_index(&mut self, address: Word, offset: i32, bytes: u32) -> Word {
        let (m, shift) = (&mut self.module, bytes.ilog2());
        let rest = offset as u32 % bytes;
        let address = if rest == 0 { address } else { m.word_op(Op::IAdd, address, rest) };
        let index = m.word_op(Op::ShiftRightArithmetic, address, shift);
        m.word_op(Op::IAdd, index, (offset >> shift) as u32)
    }

    /// The variable that is all of shared memory as elements of one type.
    fn shared_view(&mut self, ty: Ty, bytes: u32) -> Word {
        let (m, length) = (&mut self.module, Some(self.kernel.shared_bytes().div_ceil(bytes).max(1)));
        *self.views.entry((Space::Shared, bytes)).or_insert_with(|| {
            if !self.features.aliased_shared {
                let array = m.array(ty, length, None);
                return m.global(StorageClass::Workgroup, array);
            }
            m.require(Capability::WorkgroupMemoryExplicitLayoutKHR);
            match bytes {
                1 => m.require(Capability::WorkgroupMemoryExplicitLayout8BitAccessKHR),
                2 => m.require(Capability::WorkgroupMemoryExplicitLayout16BitAccessKHR),
                _ => {}
            }
            let array = m.array(ty, length, Some(bytes));
            let block = m.block(&[(array, 0)], None);
            let variable = m.global(StorageClass::Workgroup, block);
            m.decorate(variable, Decoration::Aliased, []);
            variable
        })
    }

    /// The type of global memory as elements of one type.
    fn global_view(&mut self, space: Space, ty: Ty, bytes: u32) -> Word {
        let (m, is_movable) = (&mut self.module, space == Space::ReadOnly && !self.kernel.pins_loads);
        *self.views.entry((space, bytes)).or_insert_with(|| {
            match bytes {
                1 => m.require(Capability::StorageBuffer8BitAccess),
                2 => m.require(Capability::StorageBuffer16BitAccess),
                _ => {}
            }
            let array = m.array(ty, None, Some(bytes));
            m.block(&[(array, 0)], is_movable.then_some(Decoration::NonWritable))
        })
    }
}

fn words_of(access: Access) -> impl Iterator<Item = Access> {
    let word =
        move |byte: u32| Access { offset: access.offset.wrapping_add_unsigned(byte), bytes: 4, ..access };
    (0..access.bytes).step_by(4).map(word)
}
