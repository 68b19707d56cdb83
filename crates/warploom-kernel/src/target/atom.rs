//! Matrix instructions as records.

use std::fmt;

use warploom_core::DType;

use super::Layout;

/// A kind of matrix instruction.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub enum Family {
    /// NVIDIA's `mma.sync`: a warp, from registers.
    Mma,
    /// NVIDIA's `wgmma`: four warps, from shared memory, asynchronously.
    Wgmma,
    /// A cooperative matrix: a subgroup, from fragments whose layout only the driver knows.
    Coopmat,
    /// AMD CDNA's matrix instructions: a wave, from registers.
    Mfma,
    /// AMD RDNA's matrix instructions: a wave, from registers.
    Wmma,
}

impl fmt::Display for Family {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&format!("{self:?}").to_lowercase())
    }
}

/// One of a matrix instruction's operands.
// An atom gives B's elements the coordinates (n, k), so that K is the second of both A's and B's.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Role {
    /// The left operand, of M x K.
    A = 0,
    /// The right operand, of K x N.
    B = 1,
    /// The accumulator, of M x N.
    Accumulator = 2,
}

/// A matrix instruction: `accumulator[m, n] += Σₖ a[m, k] · b[n, k]`, summed in `input.sum_type()`.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Atom {
    /// The kind of instruction.
    pub family: Family,
    /// M, N and K.
    pub shape: [u32; 3],
    /// The operands' type. TF32 operands are f32 whose low 13 bits are ignored.
    pub input: DType,
    /// B's type. It differs from `input` only where the two kinds of fp8 meet.
    pub b_input: DType,
    /// The threads that run it together.
    pub threads: u32,
    /// Who holds which element, by [`Role`]. `None` where that is opaque, or the operand is never in registers.
    /// Threads that hold the same element of an operand must hold the same value.
    pub layouts: [Option<Layout>; 3],
    /// Multiply-adds by one SM in one cycle.
    pub rate: u32,
    /// Whether the threads run on while it works, and must commit it and wait for it.
    pub is_asynchronous: bool,
    /// Whether it can read A and B from shared memory, through descriptors.
    pub reads_shared: bool,
    /// Whether it reads subnormal elements of A and B as zero, as the f16 and bf16 MFMAs of gfx90a do.
    pub flushes_subnormals: bool,
    /// If its way of adding is known: it aligns the products and the accumulator to the largest of their exponents,
    /// truncates each to this many fraction bits, adds them exactly, and truncates the result.
    pub aligned_bits: Option<u32>,
}

impl Atom {
    pub(super) fn new(
        family: Family,
        shape: [u32; 3],
        input: DType,
        threads: u32,
        layouts: [Option<Layout>; 3],
        rate: u32,
    ) -> Self {
        Self {
            family,
            shape,
            input,
            b_input: input,
            threads,
            layouts,
            rate,
            is_asynchronous: false,
            reads_shared: false,
            flushes_subnormals: false,
            aligned_bits: None,
        }
    }

    /// Which thread holds which element of the operand `role`, if that is known.
    pub fn layout(&self, role: Role) -> Option<&Layout> {
        self.layouts[role as usize].as_ref()
    }

    /// The sizes of the operand `role`: [M, K], [N, K] or [M, N].
    pub fn extent(&self, role: Role) -> [u32; 2] {
        let [m, n, k] = self.shape;
        [[m, k], [n, k], [m, n]][role as usize]
    }

    /// The type of the elements of the operand `role`.
    pub fn dtype(&self, role: Role) -> DType {
        [self.input, self.b_input, self.input.sum_type()][role as usize]
    }

    /// Whether its operands are fragments of unknown layout.
    pub fn is_opaque(&self) -> bool {
        self.layout(Role::Accumulator).is_none()
    }
}

impl fmt::Display for Atom {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let [m, n, k] = self.shape;
        write!(f, "{} {m}x{n}x{k} {}", self.family, self.input)?;
        if self.b_input == self.input { Ok(()) } else { write!(f, " by {}", self.b_input) }
    }
}
