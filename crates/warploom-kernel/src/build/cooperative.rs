//! Cooperative matrices: one interface to every warp's matrix instructions.
//!
//! Where an atom's layout is known, a load or a store becomes each lane's own accesses, or `ldmatrix`. Where it is
//! opaque, as in Vulkan, it is left to the driver. Either way the rules are Vulkan's, and are checked alike, so that a
//! kernel which is right on one target is right on the others.

use std::fmt;

use warploom_core::DType;

use super::lanes::{Registers, Storage};
use super::{Builder, Operand, Value};
use crate::ir::Op;
use crate::{Atom, Role, Space, Target, Type};

/// The sizes of a matrix instruction, which multiplies an M x K matrix by a K x N one, and the type of those two.
///
/// Floats accumulate in f32, `i8` in `i32`, and `u8` in `u32`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct MatrixShape {
    /// The type of A's and B's elements.
    pub dtype: DType,
    /// The rows of A and of the accumulator.
    pub m: u32,
    /// The columns of B and of the accumulator.
    pub n: u32,
    /// The columns of A and the rows of B.
    pub k: u32,
}

impl MatrixShape {
    fn of(&Atom { input: dtype, shape: [m, n, k], .. }: &Atom) -> Self {
        Self { dtype, m, n, k }
    }
}

impl fmt::Display for MatrixShape {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}x{}x{} of {}", self.m, self.n, self.k, self.dtype)
    }
}

/// How a [`Matrix`] lies in memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Order {
    /// Each row is contiguous, and the stride leads from one row to the next.
    RowMajor,
    /// Each column is contiguous, and the stride leads from one column to the next.
    ColumnMajor,
}

/// A fragment: A, B or the accumulator of a matrix instruction, spread over the registers of a warp's lanes.
///
/// Like a [`Variable`](super::Variable), it is a handle to registers that are changed in place. All lanes of the warp
/// must call each method together, with the same address, stride or value.
#[derive(Clone, Copy)]
pub struct Matrix<'k> {
    pub(super) builder: &'k Builder,
    /// `None` after a mistake in making it. It then does nothing.
    pub(super) registers: Option<Registers<'k>>,
}

impl Target {
    /// The shapes of its warps' matrix instructions for A and B of `dtype`, the usual choice first.
    pub fn matrix_shapes(&self, dtype: DType) -> Vec<MatrixShape> {
        self.warp_atoms(dtype).map(MatrixShape::of).collect()
    }

    /// The atoms for `dtype` that one warp runs. f64 is left out: ptxas 13.0 can drop terms from a chain of those
    /// instructions on one accumulator.
    fn warp_atoms(&self, dtype: DType) -> impl Iterator<Item = &Atom> {
        let is_sound = dtype != DType::F64;
        self.atoms
            .iter()
            .filter(move |atom| is_sound && atom.input == dtype && atom.threads == self.hardware.warp_size)
    }
}

impl Builder {
    /// A fragment for the `role` of an instruction of `shape`, which must be one of the target's. Its elements are not
    /// yet set.
    #[track_caller]
    pub fn matrix(&self, shape: MatrixShape, role: Role) -> Matrix<'_> {
        let (target, dtype) = (&self.target, shape.dtype);
        let Some(atom) = target.warp_atoms(dtype).find(|atom| MatrixShape::of(atom) == shape) else {
            let shapes: Vec<_> = target.matrix_shapes(dtype).iter().map(ToString::to_string).collect();
            let has = if shapes.is_empty() { format!("none for {dtype}") } else { shapes.join(", ") };
            self.lack(format_args!("{} has no matrix instruction {shape}; it has {has}", target.name));
            return Matrix { builder: self, registers: None };
        };
        let storage = match atom.layout(role) {
            Some(layout) if role != Role::Accumulator => {
                Storage::Words(self.unset_variables(layout.slot_count() * dtype.bytes() / 4))
            }
            _ => Storage::Fragment(self.fragment(atom, role)),
        };
        Matrix { builder: self, registers: Some(Registers { atom, role, storage }) }
    }
}

impl<'k> Matrix<'k> {
    /// Sets every element to `value`, rounded to the elements' type.
    #[track_caller]
    pub fn fill(self, value: impl Operand<'k>) {
        let (k, Some(registers)) = (self.builder, self.registers) else { return };
        let value = k.typed(registers.ty(), value);
        k.expect_uniform(&[(value, "the value")], 1);
        match registers.storage {
            Storage::Fragment(fragment) => fragment.fill(value),
            Storage::Words(_) => registers.set_elements(k, &vec![value; registers.slot_count()]),
        }
    }

    /// Reads the matrix from `address` in global or shared memory, where its rows or columns lie `stride` bytes apart.
    ///
    /// The address and the stride are multiples of 16 bytes, or of one row's or column's bytes if those are fewer. A
    /// stride of 0 repeats one row or column.
    #[track_caller]
    pub fn load(self, space: Space, address: Value<'k>, stride: impl Operand<'k>, order: Order) {
        let (k, Some(registers)) = (self.builder, self.registers) else { return };
        let place = registers.place(k, space, address, stride, order);
        match (registers.storage, registers.layout()) {
            (Storage::Fragment(fragment), None) => {
                fragment.load(space, place.address, place.stride, place.major)
            }
            (Storage::Words(variables), _) if registers.suits_ldmatrix(k, &place) => {
                variables.set(&registers.load_by_ldmatrix(k, &place));
            }
            _ => registers.load_by_lanes(k, &place),
        }
    }

    /// Writes the matrix to `address` in global or shared memory, under the rules of [`load`](Self::load).
    #[track_caller]
    pub fn store(self, space: Space, address: Value<'k>, stride: impl Operand<'k>, order: Order) {
        let (k, Some(registers)) = (self.builder, self.registers) else { return };
        let place = registers.place(k, space, address, stride, order);
        k.require(place.stride.as_constant() != Some(0), "a matrix cannot be stored with a stride of 0");
        match (registers.storage, registers.layout()) {
            (Storage::Fragment(fragment), None) => {
                fragment.store(space, place.address, place.stride, place.major)
            }
            _ => registers.store_by_lanes(k, &place),
        }
    }

    /// Adds `a * b` to this accumulator.
    #[track_caller]
    pub fn accumulate(self, a: Self, b: Self) {
        let k = self.builder;
        let (Some(ours), Some(a), Some(b)) =
            (self.registers, self.matching(a, Role::A), self.matching(b, Role::B))
        else {
            return;
        };
        k.expect_uniform(&[], 1);
        let (words_of_a, words_of_b) = (a.words(), b.words());
        if let Some(accumulator) = ours.accumulator(k) {
            accumulator.accumulate(a.operand(&words_of_a), b.operand(&words_of_b));
        }
    }

    /// Sets this accumulator to `a * b + c`, and leaves the accumulator `c` as it is.
    #[track_caller]
    pub fn mul_add(self, a: Self, b: Self, c: Self) {
        self.rewrite(false, Some(c), |_, of_c, _| of_c[0]);
        self.accumulate(a, b);
    }

    /// Replaces each element `x` by `function(x)`. Elements come in the type that [holds](Type::holding) them.
    #[track_caller]
    pub fn map(self, function: impl Fn(Value<'k>) -> Value<'k>) {
        self.rewrite(true, None, |own, _, _| function(own[0]));
    }

    /// Replaces each element `x` by `function(x, y)`, where `y` is the same element of `other`, a fragment of the same
    /// shape and role.
    #[track_caller]
    pub fn zip_map(self, other: Self, function: impl Fn(Value<'k>, Value<'k>) -> Value<'k>) {
        self.rewrite(true, Some(other), |own, theirs, _| function(own[0], theirs[0]));
    }

    /// Whether it is known which lane holds which element. It is, except through Vulkan.
    pub fn has_known_layout(self) -> bool {
        self.registers.is_some_and(|registers| registers.layout().is_some())
    }

    /// Replaces each element `x` by `function(x, row, column)`. The layout must be [known](Self::has_known_layout).
    #[track_caller]
    pub fn map_with_coordinates(self, function: impl Fn(Value<'k>, Value<'k>, Value<'k>) -> Value<'k>) {
        let (k, Some(registers)) = (self.builder, self.registers) else { return };
        let Some(layout) = registers.layout() else {
            return k
                .lack(format_args!("only {}'s driver knows which lane holds which element", k.target.name));
        };
        self.rewrite(true, None, |own, _, slot| {
            let [outer, inner] = registers.coordinates(k, layout, slot);
            if registers.role == Role::B {
                function(own[0], inner, outer)
            } else {
                function(own[0], outer, inner)
            }
        });
    }

    /// Sets each element to what `function` makes of its own value if it `reads_own`, of its value in `other` if there
    /// is one, and where the layout is known, of its slot.
    #[track_caller]
    fn rewrite(
        self,
        reads_own: bool,
        other: Option<Self>,
        function: impl Fn(&[Value<'k>], &[Value<'k>], u32) -> Value<'k>,
    ) {
        let (k, Some(registers)) = (self.builder, self.registers) else { return };
        let sources = match other {
            None => [Some(registers), None],
            Some(other) => match self.matching(other, registers.role) {
                None => return,
                other => [reads_own.then_some(registers), other],
            },
        };
        k.expect_uniform(&[], 1);
        let mut read = [Vec::new(), Vec::new()];
        if let (Storage::Fragment(fragment), None) = (registers.storage, registers.layout()) {
            let length = k.produce(Op::FragmentLength(fragment.id), Type::U32, 1)[0];
            let index = k.open_loop();
            for (elements, source) in read.iter_mut().zip(sources) {
                if let Some(Registers { storage: Storage::Fragment(source), .. }) = source {
                    *elements = k.produce(Op::GetElement(source.id, index.id), registers.ty(), 1);
                }
            }
            let element = k.typed(registers.ty(), function(&read[0], &read[1], 0));
            k.effect(Op::SetElement(fragment.id, index.id, element.id));
            return k.close_loop(index, length);
        }
        for (elements, source) in read.iter_mut().zip(sources) {
            if let Some(source) = source {
                *elements = source.elements(k);
            }
        }
        let mut elements = Vec::new();
        for slot in 0..registers.slot_count() {
            let [own, theirs] = read.each_ref().map(|elements| elements.get(slot..=slot).unwrap_or_default());
            elements.push(k.typed(registers.ty(), function(own, theirs, slot as u32)));
        }
        registers.set_elements(k, &elements);
    }

    /// The registers of `other`, which must have this one's shape, and the `role`.
    #[track_caller]
    fn matching(self, other: Self, role: Role) -> Option<Registers<'k>> {
        let (k, ours, theirs) = (self.builder, self.registers?, other.registers?);
        let [wanted, found] = [ours.atom, theirs.atom].map(MatrixShape::of);
        let fits = k.require(std::ptr::eq(k, other.builder), "a matrix of another kernel is used")
            && k.require(
                (wanted, role) == (found, theirs.role),
                format_args!("expected {role:?} of {wanted}, found {:?} of {found}", theirs.role),
            );
        fits.then_some(theirs)
    }
}
