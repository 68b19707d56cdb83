//! A module under construction. Each type and constant is declared on first use, with the capabilities it needs.

use std::collections::{BTreeSet, HashMap};

use rspirv::binary::Assemble;
use rspirv::dr::{self, Instruction, Operand};
use rspirv::spirv::{
    AddressingModel, Capability, CooperativeMatrixUse, Decoration, ExecutionMode, ExecutionModel, FPEncoding,
    FunctionControl, GlslStd450Op, MemoryModel, Op, Scope, StorageClass, Word,
};

use crate::{Kernel, SpirvFeatures, Type};

/// A type. Only a matrix's elements are ever signed: elsewhere the instruction says how to read an integer.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) enum Ty {
    Bool,
    Unsigned(u32),
    Signed(u32),
    Float(u32),
    Bfloat,
    Vector(Word, u32),
    Pointer(StorageClass, Word),
    Matrix { element: Word, rows: u32, columns: u32, usage: CooperativeMatrixUse },
}

pub(super) const WORD: Ty = Ty::Unsigned(32);

impl From<Type> for Ty {
    fn from(ty: Type) -> Self {
        match ty {
            Type::Bool => Self::Bool,
            Type::F32 | Type::F64 => Self::Float(ty.bits()),
            Type::I32 | Type::U32 | Type::I64 | Type::U64 => Self::Unsigned(ty.bits()),
        }
    }
}

/// One compute entry point and all that it refers to.
pub(super) struct Module {
    builder: dr::Builder,
    capabilities: BTreeSet<Capability>,
    types: HashMap<Ty, Word>,
    constants: HashMap<(Ty, u64), Word>,
    glsl: Option<Word>,
    globals: Vec<Word>,
    locals: Vec<Instruction>,
    blocks: Vec<dr::Block>,
    label: Word,
}

impl Module {
    pub(super) fn new() -> Self {
        let mut module = Self {
            builder: dr::Builder::new(),
            capabilities: [
                Capability::Shader,
                Capability::VulkanMemoryModel,
                Capability::PhysicalStorageBufferAddresses,
            ]
            .into(),
            types: HashMap::new(),
            constants: HashMap::new(),
            glsl: None,
            globals: Vec::new(),
            locals: Vec::new(),
            blocks: Vec::new(),
            label: 0,
        };
        let entry = module.id();
        module.begin(entry);
        module
    }

    pub(super) fn id(&mut self) -> Word {
        self.builder.id()
    }

    pub(super) fn require(&mut self, capability: Capability) {
        self.capabilities.insert(capability);
    }

    pub(super) fn ty(&mut self, ty: impl Into<Ty>) -> Word {
        let ty = ty.into();
        if let Some(&known) = self.types.get(&ty) {
            return known;
        }
        // Narrow integers need only the capability of the memory that holds them, which their user declares.
        self.capabilities.extend(match ty {
            Ty::Unsigned(64) => Some(Capability::Int64),
            Ty::Float(16) => Some(Capability::Float16),
            Ty::Float(64) => Some(Capability::Float64),
            Ty::Bfloat => Some(Capability::BFloat16TypeKHR),
            Ty::Matrix { .. } => Some(Capability::CooperativeMatrixKHR),
            _ => None,
        });
        let id = match ty {
            Ty::Bool => self.builder.type_bool(),
            Ty::Unsigned(bits) => self.builder.type_int(bits, 0),
            Ty::Signed(bits) => self.builder.type_int(bits, 1),
            Ty::Float(bits) => self.builder.type_float(bits, None),
            Ty::Bfloat => self.builder.type_float(16, Some(FPEncoding::BFloat16KHR)),
            Ty::Vector(element, count) => self.builder.type_vector(element, count),
            Ty::Pointer(class, pointee) => self.builder.type_pointer(None, class, pointee),
            Ty::Matrix { element, rows, columns, usage } => {
                let [scope, rows, columns, usage] =
                    [Scope::Subgroup as u32, rows, columns, usage as u32].map(|number| self.word(number));
                self.builder.type_cooperative_matrix_khr(element, scope, rows, columns, usage)
            }
        };
        self.types.insert(ty, id);
        id
    }

    pub(super) fn vector(&mut self, element: Ty, count: u32) -> Ty {
        if count == 1 { element } else { Ty::Vector(self.ty(element), count) }
    }

    pub(super) fn pointer(&mut self, class: StorageClass, pointee: Ty) -> Ty {
        Ty::Pointer(class, self.ty(pointee))
    }

    /// A new array type, of unknown length unless one is given. It has a stride only in explicitly laid out memory.
    pub(super) fn array(&mut self, element: Ty, length: Option<u32>, stride: Option<u32>) -> Word {
        let (id, element) = (Some(self.id()), self.ty(element));
        let array = match length.map(|length| self.word(length)) {
            Some(length) => self.builder.type_array_id(id, element, length),
            None => self.builder.type_runtime_array_id(id, element),
        };
        if let Some(stride) = stride {
            self.builder.decorate(array, Decoration::ArrayStride, [Operand::LiteralBit32(stride)]);
        }
        array
    }

    /// A new block type whose members lie at the given offsets and all have the given decoration.
    pub(super) fn block(&mut self, members: &[(Word, u32)], each: Option<Decoration>) -> Word {
        let id = Some(self.id());
        let block = self.builder.type_struct_id(id, members.iter().map(|&(ty, _)| ty));
        self.decorate(block, Decoration::Block, []);
        for (index, &(_, offset)) in (0..).zip(members) {
            self.builder.member_decorate(block, index, Decoration::Offset, [Operand::LiteralBit32(offset)]);
            each.into_iter().for_each(|each| self.builder.member_decorate(block, index, each, []));
        }
        block
    }

    /// Gives `names` to the members of `block` from the `first` on, for debuggers and disassemblers.
    pub(super) fn name_members(&mut self, block: Word, first: u32, names: &[String]) {
        (first..).zip(names).for_each(|(index, name)| self.builder.member_name(block, index, name));
    }

    pub(super) fn decorate<const N: usize>(&mut self, id: Word, what: Decoration, operands: [Operand; N]) {
        self.builder.decorate(id, what, operands);
    }

    /// A scalar with those bits, or a vector of zeros.
    pub(super) fn constant(&mut self, ty: impl Into<Ty>, bits: u64) -> Word {
        let ty = ty.into();
        if let Some(&known) = self.constants.get(&(ty, bits)) {
            return known;
        }
        let type_id = self.ty(ty);
        let id = match ty {
            Ty::Bool if bits == 0 => self.builder.constant_false(type_id),
            Ty::Bool => self.builder.constant_true(type_id),
            Ty::Unsigned(64) | Ty::Float(64) => self.builder.constant_bit64(type_id, bits),
            Ty::Vector(..) => self.builder.constant_null(type_id),
            _ => self.builder.constant_bit32(type_id, bits as u32),
        };
        self.constants.insert((ty, bits), id);
        id
    }

    pub(super) fn word(&mut self, number: u32) -> Word {
        self.constant(WORD, number.into())
    }

    /// A new variable of the module.
    pub(super) fn global(&mut self, class: StorageClass, pointee: Word) -> Word {
        let pointer = self.ty(Ty::Pointer(class, pointee));
        let variable = self.builder.variable(pointer, None, class, None);
        self.globals.push(variable);
        variable
    }

    /// A new variable of each thread, which the driver keeps in registers.
    pub(super) fn local(&mut self, ty: Ty) -> Word {
        let pointer = self.pointer(StorageClass::Function, ty);
        let (pointer, id) = (self.ty(pointer), self.id());
        let class = vec![Operand::StorageClass(StorageClass::Function)];
        self.locals.push(Instruction::new(Op::Variable, Some(pointer), Some(id), class));
        id
    }

    /// Starts a basic block. The last one must have ended in a branch.
    pub(super) fn begin(&mut self, label: Word) {
        self.label = label;
        let label = Some(Instruction::new(Op::Label, None, Some(label), Vec::new()));
        self.blocks.push(dr::Block { label, instructions: Vec::new() });
    }

    /// The label of the current basic block.
    pub(super) fn label(&self) -> Word {
        self.label
    }

    /// Appends an instruction whose operands are ids and then others, and gives its result.
    pub(super) fn op_with(&mut self, op: Op, ty: impl Into<Ty>, ids: &[Word], rest: &[Operand]) -> Word {
        let (ty, result) = (self.ty(ty), self.id());
        self.push(Instruction::new(op, Some(ty), Some(result), operands(ids, rest)));
        result
    }

    pub(super) fn op(&mut self, op: Op, ty: impl Into<Ty>, ids: &[Word]) -> Word {
        self.op_with(op, ty, ids, &[])
    }

    /// An operation on a word and a constant.
    pub(super) fn word_op(&mut self, op: Op, word: Word, number: u32) -> Word {
        let number = self.word(number);
        self.op(op, WORD, &[word, number])
    }

    pub(super) fn extract(&mut self, ty: Ty, vector: Word, index: u32) -> Word {
        self.op_with(Op::CompositeExtract, ty, &[vector], &[Operand::LiteralBit32(index)])
    }

    /// Calls a function of the standard library.
    pub(super) fn call(&mut self, function: GlslStd450Op, ty: impl Into<Ty>, arguments: &[Word]) -> Word {
        let library = *self.glsl.get_or_insert_with(|| self.builder.ext_inst_import("GLSL.std.450"));
        let mut rest = operands(arguments, &[]);
        rest.insert(0, Operand::LiteralExtInstInteger(function as u32));
        self.op_with(Op::ExtInst, ty, &[library], &rest)
    }

    /// Appends an instruction that has no result.
    pub(super) fn effect(&mut self, op: Op, ids: &[Word], rest: &[Operand]) {
        self.push(Instruction::new(op, None, None, operands(ids, rest)));
    }

    fn push(&mut self, instruction: Instruction) {
        self.blocks.last_mut().expect("a module starts with a block").instructions.push(instruction);
    }

    /// Ends the entry point, and gives the module's words.
    pub(super) fn finish(
        mut self,
        kernel: &Kernel,
        features: &SpirvFeatures,
        floats: [bool; 3],
    ) -> Vec<Word> {
        self.effect(Op::Return, &[], &[]);
        let void = self.builder.type_void();
        let (signature, entry) = (self.builder.type_function(void, []), self.id());
        self.builder.entry_point(ExecutionModel::GLCompute, entry, kernel.name(), &self.globals);
        self.builder.execution_mode(entry, ExecutionMode::LocalSize, [kernel.threads(), 1, 1]);
        self.ask_for_ieee_arithmetic(entry, features, floats);

        // From 1.6 on, a subgroup's size may vary unless the pipeline fixes it, which not every driver can.
        self.builder.set_version(1, 5);
        self.builder.memory_model(AddressingModel::PhysicalStorageBuffer64, MemoryModel::Vulkan);
        self.capabilities.iter().for_each(|&capability| self.builder.capability(capability));
        let extensions: BTreeSet<_> = self.capabilities.into_iter().filter_map(extension).collect();
        extensions.into_iter().for_each(|name| self.builder.extension(name));

        self.blocks[0].instructions.splice(0..0, self.locals);
        let header = vec![Operand::FunctionControl(FunctionControl::NONE), Operand::IdRef(signature)];
        let mut module = self.builder.module();
        module.functions.push(dr::Function {
            def: Some(Instruction::new(Op::Function, Some(void), Some(entry), header)),
            end: Some(Instruction::new(Op::FunctionEnd, None, None, Vec::new())),
            parameters: Vec::new(),
            blocks: self.blocks,
        });
        module.assemble()
    }

    /// Left to itself, a driver may round towards zero and assume that nothing is NaN or infinite.
    ///
    /// Widths that the kernel does not use get the modes too, since a device may demand the same ones for several
    /// (`denormBehaviorIndependence` and `roundingModeIndependence`).
    fn ask_for_ieee_arithmetic(&mut self, entry: Word, features: &SpirvFeatures, floats: [bool; 3]) {
        for ((bits, subnormals), is_ieee) in [16, 32, 64].into_iter().zip(features.subnormals).zip(floats) {
            let modes = [
                (ExecutionMode::RoundingModeRTE, Capability::RoundingModeRTE, is_ieee),
                (ExecutionMode::SignedZeroInfNanPreserve, Capability::SignedZeroInfNanPreserve, is_ieee),
                (ExecutionMode::DenormPreserve, Capability::DenormPreserve, subnormals),
            ];
            for (mode, capability, available) in modes {
                if available {
                    self.require(capability);
                    self.builder.execution_mode(entry, mode, [bits]);
                }
            }
        }
    }
}

fn operands(ids: &[Word], rest: &[Operand]) -> Vec<Operand> {
    ids.iter().copied().map(Operand::IdRef).chain(rest.iter().cloned()).collect()
}

/// The extension that adds a capability to SPIR-V 1.5.
fn extension(capability: Capability) -> Option<&'static str> {
    match capability {
        Capability::BFloat16TypeKHR => Some("SPV_KHR_bfloat16"),
        Capability::CooperativeMatrixKHR => Some("SPV_KHR_cooperative_matrix"),
        Capability::DotProduct => Some("SPV_KHR_integer_dot_product"),
        Capability::WorkgroupMemoryExplicitLayoutKHR => Some("SPV_KHR_workgroup_memory_explicit_layout"),
        _ => None,
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{Builder, Target};

    #[test]
    fn every_width_gets_its_float_modes_though_the_kernel_uses_none() {
        let launch = Builder::new("empty", &Target::named("vulkan").unwrap(), 32).finish(1).unwrap();
        let features = SpirvFeatures {
            aliased_shared: true,
            wider_subgroups: false,
            subnormals: [true, false, true],
            push_bytes: 128,
        };
        let widths = |floats, mode| {
            let module = dr::load_words(Module::new().finish(&launch.kernel, &features, floats)).unwrap();
            let asked =
                module.execution_modes.iter().filter(|it| it.operands[1] == Operand::ExecutionMode(mode));
            asked.map(|it| it.operands[2].unwrap_literal_bit32()).collect::<Vec<_>>()
        };
        assert_eq!(widths([true; 3], ExecutionMode::DenormPreserve), [16, 64]);
        assert_eq!(widths([true; 3], ExecutionMode::RoundingModeRTE), [16, 32, 64]);
        assert_eq!(widths([true, true, false], ExecutionMode::RoundingModeRTE), [16, 32]);
        assert_eq!(widths([false, true, true], ExecutionMode::RoundingModeRTE), [32, 64]);
    }
}
