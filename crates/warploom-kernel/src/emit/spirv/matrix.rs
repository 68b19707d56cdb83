//! Opaque fragments as cooperative matrices.

use rspirv::dr::Operand;
use rspirv::spirv::{
    Capability, CooperativeMatrixLayout, CooperativeMatrixOperands, CooperativeMatrixUse, GlslStd450Op, Op,
    StorageClass, Word,
};
use warploom_core::DType;

use super::Emitter;
use super::memory::Place;
use super::module::{Ty, WORD};
use crate::ir::{Access, FragmentAccess, FragmentId, FragmentType, ValueId};
use crate::{Major, Role, Type};

impl Emitter<'_> {
    pub(super) fn fill(&mut self, fragment: FragmentId, value: ValueId) {
        let ((variable, matrix), element) = (self.fragment(fragment), self.element(fragment, value));
        let filled = self.module.op(Op::CompositeConstruct, matrix, &[element]);
        self.module.effect(Op::Store, &[variable, filled], &[]);
    }

    pub(super) fn fragment_length(&mut self, fragment: FragmentId) -> Word {
        let (_, matrix) = self.fragment(fragment);
        let matrix = self.module.ty(matrix);
        self.module.op(Op::CooperativeMatrixLengthKHR, WORD, &[matrix])
    }

    pub(super) fn get_element(&mut self, fragment: FragmentId, index: ValueId) -> Word {
        let (dtype, (pointer, ty)) = (self.dtype(fragment), self.element_pointer(fragment, index));
        let element = self.module.op(Op::Load, ty, &[pointer]);
        let widening = match dtype {
            DType::F16 | DType::BF16 => Op::FConvert,
            DType::I8 => Op::SConvert,
            DType::U8 => Op::UConvert,
            DType::I32 => Op::Bitcast,
            _ => return element,
        };
        self.module.op(widening, Type::holding(dtype), &[element])
    }

    pub(super) fn set_element(&mut self, fragment: FragmentId, index: ValueId, value: ValueId) {
        let ((pointer, _), element) = (self.element_pointer(fragment, index), self.element(fragment, value));
        self.module.effect(Op::Store, &[pointer, element], &[]);
    }

    /// A pointer to the lane's element of `fragment` at `index`, and that element's type.
    fn element_pointer(&mut self, fragment: FragmentId, index: ValueId) -> (Word, Ty) {
        let (ty, chain) =
            (self.element_type(self.dtype(fragment)), [self.fragment(fragment).0, self.value(index)]);
        let pointer = self.module.pointer(StorageClass::Function, ty);
        (self.module.op(Op::AccessChain, pointer, &chain), ty)
    }

    fn dtype(&self, fragment: FragmentId) -> DType {
        let FragmentType { atom, role } = &self.kernel.fragments[fragment.index()];
        atom.dtype(*role)
    }

    /// `value`, rounded to an element of `fragment`.
    fn element(&mut self, fragment: FragmentId, value: ValueId) -> Word {
        let dtype = self.dtype(fragment);
        let (ty, value) = (self.element_type(dtype), self.value(value));
        match dtype {
            DType::F16 => self.module.op(Op::FConvert, ty, &[value]),
            DType::BF16 => {
                let exact = self.round_to_bf16(value);
                self.module.op(Op::FConvert, ty, &[exact])
            }
            DType::I8 => {
                let [least, most] = [i8::MIN, i8::MAX].map(|end| self.module.word(end as u32));
                let fitting = self.module.call(GlslStd450Op::SClamp, WORD, &[value, least, most]);
                self.module.op(Op::SConvert, ty, &[fitting])
            }
            DType::U8 => {
                let most = self.module.word(u8::MAX.into());
                let fitting = self.module.call(GlslStd450Op::UMin, WORD, &[value, most]);
                self.module.op(Op::UConvert, ty, &[fitting])
            }
            DType::I32 => self.module.op(Op::Bitcast, ty, &[value]),
            _ => value,
        }
    }

    pub(super) fn load_fragment(&mut self, access: FragmentAccess) {
        let (variable, ty) = self.fragment(access.fragment);
        let (Place { pointer, operands, .. }, layout, stride) = self.rows(access);
        let loaded =
            self.module.op_with(Op::CooperativeMatrixLoadKHR, ty, &[pointer, layout, stride], &operands);
        self.module.effect(Op::Store, &[variable, loaded], &[]);
    }

    pub(super) fn store_fragment(&mut self, access: FragmentAccess) {
        let matrix = self.matrix(access.fragment);
        let (Place { pointer, operands, .. }, layout, stride) = self.rows(access);
        self.module.effect(Op::CooperativeMatrixStoreKHR, &[pointer, matrix, layout, stride], &operands);
    }

    /// `accumulator += a * b`.
    pub(super) fn multiply(&mut self, accumulator: FragmentId, [a, b]: [FragmentId; 2]) {
        let (operands, (variable, ty)) =
            ([a, b, accumulator].map(|operand| self.matrix(operand)), self.fragment(accumulator));
        let signed = CooperativeMatrixOperands::MATRIX_A_SIGNED_COMPONENTS_KHR
            | CooperativeMatrixOperands::MATRIX_B_SIGNED_COMPONENTS_KHR
            | CooperativeMatrixOperands::MATRIX_C_SIGNED_COMPONENTS_KHR
            | CooperativeMatrixOperands::MATRIX_RESULT_SIGNED_COMPONENTS_KHR;
        let is_signed = Type::holding(self.kernel.fragments[accumulator.index()].atom.input).is_signed();
        let flags = is_signed.then_some(Operand::CooperativeMatrixOperands(signed));
        let result = self.module.op_with(Op::CooperativeMatrixMulAddKHR, ty, &operands, flags.as_slice());
        self.module.effect(Op::Store, &[variable, result], &[]);
    }

    /// A fragment's first element in memory, its layout, and its stride. The elements are as wide as the IR's
    /// alignment allows, which tells the driver that it may move whole vectors.
    fn rows(
        &mut self,
        FragmentAccess { fragment, space, address, offset, pitch, major }: FragmentAccess,
    ) -> (Place, Word, Word) {
        let FragmentType { atom, role } = &self.kernel.fragments[fragment.index()];
        let row_bytes = atom.extent(*role)[usize::from(major == Major::Inner)] * atom.dtype(*role).bytes();
        let bytes = self.element_bytes(space, 1 << row_bytes.trailing_zeros().min(4));
        // SPIR-V's B is K by N, where the IR's is N by K.
        let layout = match (major == Major::Inner) == (*role == Role::B) {
            true => CooperativeMatrixLayout::ColumnMajorKHR,
            false => CooperativeMatrixLayout::RowMajorKHR,
        };
        let stride = match self.kernel.constant(pitch) {
            Some(pitch) => self.module.word(pitch as u32 / bytes),
            None => {
                let pitch = self.value(pitch);
                self.module.word_op(Op::ShiftRightLogical, pitch, bytes.ilog2())
            }
        };
        let place = self.place(Access { space, address, offset, bytes, mask: None });
        (place, self.module.word(layout as u32), stride)
    }

    /// What a fragment holds now.
    fn matrix(&mut self, fragment: FragmentId) -> Word {
        let (variable, ty) = self.fragment(fragment);
        self.module.op(Op::Load, ty, &[variable])
    }

    /// A fragment's variable and type.
    fn fragment(&mut self, fragment: FragmentId) -> (Word, Ty) {
        let FragmentType { atom, role } = &self.kernel.fragments[fragment.index()];
        let [m, n, k] = atom.shape;
        let (rows, columns, usage) = match role {
            Role::A => (m, k, CooperativeMatrixUse::MatrixAKHR),
            Role::B => (k, n, CooperativeMatrixUse::MatrixBKHR),
            Role::Accumulator => (m, n, CooperativeMatrixUse::MatrixAccumulatorKHR),
        };
        let element = self.element_type(atom.dtype(*role));
        let ty = Ty::Matrix { element: self.module.ty(element), rows, columns, usage };
        (*self.fragments.entry(fragment).or_insert_with(|| self.module.local(ty)), ty)
    }

    fn element_type(&mut self, dtype: DType) -> Ty {
        let bits = 8 * dtype.bytes();
        match dtype {
            DType::BF16 => self.module.require(Capability::BFloat16CooperativeMatrixKHR),
            DType::I8 | DType::U8 => self.module.require(Capability::Int8),
            _ => {}
        }
        match dtype {
            DType::BF16 => Ty::Bfloat,
            DType::I8 | DType::I32 => Ty::Signed(bits),
            DType::U8 | DType::U32 => Ty::Unsigned(bits),
            _ => Ty::Float(bits),
        }
    }

    /// The nearest f32 that is a bf16, ties to even. The module's rounding mode does not cover that conversion.
    fn round_to_bf16(&mut self, number: Word) -> Word {
        let m = &mut self.module;
        let bits = m.op(Op::Bitcast, WORD, &[number]);
        let kept = m.word_op(Op::ShiftRightLogical, bits, 16);
        let halves = [m.word_op(Op::BitwiseAnd, kept, 1), m.word_op(Op::IAdd, bits, 0x7FFF)];
        let carried = m.op(Op::IAdd, WORD, &halves);
        let rounded = m.word_op(Op::BitwiseAnd, carried, 0xFFFF_0000);
        let (is_nan, nan) = (m.op(Op::IsNan, Ty::Bool, &[number]), m.word(f32::NAN.to_bits()));
        let bits = m.op(Op::Select, WORD, &[is_nan, nan, rounded]);
        m.op(Op::Bitcast, Type::F32, &[bits])
    }
}
