//! Matrix instructions as records.

use std::fmt;

use warploom_core::DType;

use super::Layout;

/// A kind of matrix instruction.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub enum Family {
    /// NVIDIA's `mma.sync`: a warp, from registers.
    Mma,
    /// NVIDIA's `wgmma`: four warps, from shared memory, completing later.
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

/// One of an atom's operands.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Role {
    /// The left factor, with coordinates (m, k).
    A = 0,
    /// The right factor, with coordinates (n, k).
    B = 1,
    /// The sum, with coordinates (m, n).
    Sum = 2,
}

/// A matrix instruction: `sum[m, n] += Σₖ a[m, k] · b[n, k]`, summed in `input.sum_type()`.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Atom {
    /// Its kind.
    pub family: Family,
    /// M, N and K.
    pub shape: [u32; 3],
    /// The factors' type. TF32 factors are f32 whose low 13 bits are ignored.
    pub input: DType,
    /// The threads that run it together.
    pub threads: u32,
    /// Who holds which element, by [`Role`]. `None` where that is opaque, or the operand is never in registers.
    /// Threads that hold the same element of a factor must hold the same value.
    pub layouts: [Option<Layout>; 3],
    /// Multiply-adds by one core in one cycle.
    pub rate: u32,
}

impl Atom {
    /// Who holds which element of an operand.
    pub fn layout(&self, role: Role) -> Option<&Layout> {
        self.layouts[role as usize].as_ref()
    }

    /// An operand's sizes along its two coordinates.
    pub fn extent(&self, role: Role) -> [u32; 2] {
        let [m, n, k] = self.shape;
        [[m, k], [n, k], [m, n]][role as usize]
    }

    /// The type of an operand's elements.
    pub fn dtype(&self, role: Role) -> DType {
        if role == Role::Sum { self.input.sum_type() } else { self.input }
    }

    /// Whether the threads run on while it works. Such an atom reads its factors through descriptors.
    pub fn completes_later(&self) -> bool {
        self.family == Family::Wgmma
    }

    /// Whether its operands are fragments of unknown layout.
    pub fn is_opaque(&self) -> bool {
        self.layout(Role::Sum).is_none()
    }
}

impl fmt::Display for Atom {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let [m, n, k] = self.shape;
        write!(f, "{} {m}x{n}x{k} {}", self.family, self.input)
    }
}
