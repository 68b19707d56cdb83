//! How a launch's arguments and its place in the grid reach a kernel.

use rspirv::dr::Operand;
use rspirv::spirv::{BuiltIn, Capability, Decoration, MemoryAccess, Op, StorageClass, Word};

use super::Emitter;
use super::module::{Module, Ty, WORD};
use crate::ir::{Special, ValueId};
use crate::{Kernel, Parameter, SpirvFeatures, Type};

/// Where a SPIR-V kernel finds its arguments.
///
/// The push constants start with two words: the index of the dispatch's first block, and the number of blocks in
/// the grid, so that a grid past the device's limit can be several dispatches. The arguments follow, or if they do
/// not fit, the address of memory that holds them.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ArgumentLayout {
    /// Each argument's bytes, counted from the first's.
    pub ranges: Vec<std::ops::Range<usize>>,
    /// Whether they lie in memory.
    pub is_indirect: bool,
}

impl ArgumentLayout {
    /// The bytes of push constants that come first.
    pub const HEADER_BYTES: usize = 8;

    /// The layout for a kernel on a device with those features.
    pub fn new(kernel: &Kernel, features: &SpirvFeatures) -> Self {
        let mut end = 0_usize;
        let place = |ty: Type| {
            let bytes = ty.bits() as usize / 8;
            end = end.next_multiple_of(bytes) + bytes;
            end - bytes..end
        };
        let ranges = types(kernel).map(place).collect();
        Self { ranges, is_indirect: Self::HEADER_BYTES + end > features.push_bytes as usize }
    }

    /// The size of all arguments.
    pub fn bytes(&self) -> usize {
        self.ranges.last().map_or(0, |last| last.end)
    }
}

/// A tensor map that no operation uses passes verification; it keeps an address's place.
fn types(kernel: &Kernel) -> impl Iterator<Item = Type> {
    kernel.parameters().iter().map(|parameter| match parameter {
        Parameter::Value(ty) => *ty,
        Parameter::TensorMap => Type::U64,
    })
}

/// The push constants, as declared in a module.
pub(super) struct Arguments {
    variable: Word,
    /// The type of the block in memory, if the arguments lie there.
    indirect: Option<Word>,
}

impl Arguments {
    const FIRST_BLOCK: u32 = 0;
    const BLOCKS: u32 = 1;
    const REST: u32 = 2;

    pub(super) fn declare(module: &mut Module, kernel: &Kernel, features: &SpirvFeatures) -> Self {
        let layout = ArgumentLayout::new(kernel, features);
        let mut members: Vec<_> = types(kernel)
            .zip(&layout.ranges)
            .map(|(ty, range)| (module.ty(ty), range.start as u32))
            .collect();
        let indirect = layout.is_indirect.then(|| {
            let address = vec![(module.ty(Type::U64), 0)];
            module.block(&std::mem::replace(&mut members, address), Some(Decoration::NonWritable))
        });
        let mut pushed = vec![(module.ty(WORD), 0), (module.ty(WORD), 4)];
        pushed.extend(members.iter().map(|&(ty, offset)| (ty, offset + ArgumentLayout::HEADER_BYTES as u32)));
        let block = module.block(&pushed, None);
        let (holder, first) = indirect.map_or((block, Self::REST), |in_memory| (in_memory, 0));
        module.name_members(holder, first, kernel.parameter_names());
        Self { variable: module.global(StorageClass::PushConstant, block), indirect }
    }
}

impl Emitter<'_> {
    pub(super) fn parameter(&mut self, index: usize, ty: Type) -> Word {
        let Some(block) = self.arguments.indirect else {
            return self.pushed(Arguments::REST + index as u32, ty);
        };
        let (address, class) = (self.pushed(Arguments::REST, Type::U64), StorageClass::PhysicalStorageBuffer);
        let m = &mut self.module;
        let block = m.op(Op::ConvertUToPtr, Ty::Pointer(class, block), &[address]);
        let (pointer, member) = (m.pointer(class, ty.into()), m.word(index as u32));
        let place = m.op(Op::AccessChain, pointer, &[block, member]);
        let aligned = [Operand::MemoryAccess(MemoryAccess::ALIGNED), Operand::LiteralBit32(ty.bits() / 8)];
        m.op_with(Op::Load, ty, &[place], &aligned)
    }

    pub(super) fn special(&mut self, special: Special) -> Word {
        match special {
            // Metal fills its SIMD groups with threads in the order of their indices.
            Special::Thread if self.features.wider_subgroups => {
                self.built_in(BuiltIn::LocalInvocationIndex, WORD)
            }
            Special::Warp if self.features.wider_subgroups => {
                let thread = self.special(Special::Thread);
                self.module.word_op(Op::UDiv, thread, self.kernel.warp_size)
            }
            // Vulkan does not say how local invocation indices are dealt to subgroups, so others do not use them.
            Special::Thread => {
                let warp = self.special(Special::Warp);
                let lane = self.built_in(BuiltIn::SubgroupLocalInvocationId, WORD);
                let first = self.module.word_op(Op::IMul, warp, self.kernel.warp_size);
                self.module.op(Op::IAdd, WORD, &[first, lane])
            }
            Special::Warp => {
                self.module.require(Capability::GroupNonUniform);
                self.built_in(BuiltIn::SubgroupId, WORD)
            }
            Special::Block => {
                let triple = self.module.vector(WORD, 3);
                let place = self.built_in(BuiltIn::WorkgroupId, triple);
                let within = self.module.extract(WORD, place, 0);
                let first = self.pushed(Arguments::FIRST_BLOCK, Type::U32);
                self.module.op(Op::IAdd, WORD, &[first, within])
            }
            Special::Blocks => self.pushed(Arguments::BLOCKS, Type::U32),
            Special::SharedBase => self.module.word(0),
        }
    }

    /// The index in the subgroup of a `lane` of this thread's warp.
    pub(super) fn in_subgroup(&mut self, lane: ValueId) -> Word {
        let lane = self.value(lane);
        if !self.features.wider_subgroups {
            return lane;
        }
        let own = self.built_in(BuiltIn::SubgroupLocalInvocationId, WORD);
        let first = self.module.word_op(Op::BitwiseAnd, own, !(self.kernel.warp_size - 1));
        self.module.op(Op::IAdd, WORD, &[first, lane])
    }

    fn pushed(&mut self, member: u32, ty: Type) -> Word {
        let m = &mut self.module;
        let (pointer, member) = (m.pointer(StorageClass::PushConstant, ty.into()), m.word(member));
        let place = m.op(Op::AccessChain, pointer, &[self.arguments.variable, member]);
        m.op(Op::Load, ty, &[place])
    }

    fn built_in(&mut self, name: BuiltIn, ty: Ty) -> Word {
        let m = &mut self.module;
        let variable = *self.built_ins.entry(name).or_insert_with(|| {
            let pointee = m.ty(ty);
            let variable = m.global(StorageClass::Input, pointee);
            m.decorate(variable, Decoration::BuiltIn, [Operand::BuiltIn(name)]);
            variable
        });
        m.op(Op::Load, ty, &[variable])
    }
}
