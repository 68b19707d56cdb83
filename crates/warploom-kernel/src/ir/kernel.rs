//! A kernel and the entities that it owns.

use std::fmt;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::panic::Location;
use std::sync::OnceLock;

use super::{Op, Type};
use crate::{Atom, Role};

macro_rules! entity {
    ($(#[$doc:meta])* $name:ident, $prefix:literal) => {
        $(#[$doc])*
        #[derive(Clone, Copy, PartialEq, Eq, Hash, PartialOrd, Ord)]
        pub(crate) struct $name(pub u32);

        impl $name {
            pub(crate) fn index(self) -> usize {
                self.0 as usize
            }
        }

        impl fmt::Debug for $name {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                write!(f, concat!($prefix, "{}"), self.0)
            }
        }
    };
}

entity!(/** An index into [`Kernel::values`]. */ ValueId, "%");
entity!(/** An index into [`Kernel::variables`]. */ VariableId, "var");
entity!(/** An index into [`Kernel::fragments`]. */ FragmentId, "fragment");

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct ValueInfo {
    pub ty: Type,
    /// A constant's bits, extended by zeros.
    pub constant: Option<u64>,
}

/// One operand of an atom, held in the registers of the atom's threads.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) struct FragmentType {
    pub atom: Atom,
    pub role: Role,
}

/// A named range of shared memory. Ranges overlap where one reuses another's bytes.
#[derive(Clone, Debug, Hash)]
pub(crate) struct SharedBuffer {
    pub name: String,
    pub offset: u32,
    pub bytes: u32,
}

#[derive(Clone, Debug)]
pub(crate) struct Instruction {
    pub op: Op,
    pub results: Vec<ValueId>,
    /// The line of Rust that built it.
    pub at: &'static Location<'static>,
}

impl Hash for Instruction {
    fn hash<H: Hasher>(&self, state: &mut H) {
        (&self.op, &self.results).hash(state);
    }
}

#[derive(Clone, Debug, Default, Hash)]
pub(crate) struct Block {
    /// What the threads that enter it are called in reports, if not what they were called outside.
    pub role: Option<&'static str>,
    pub instructions: Vec<Instruction>,
}

impl Block {
    /// Visits every instruction at any depth, each before those that it holds.
    pub(crate) fn walk<'a>(&'a self, visit: &mut impl FnMut(&'a Instruction)) {
        for instruction in &self.instructions {
            visit(instruction);
            instruction.op.blocks().for_each(|block| block.walk(visit));
        }
    }
}

/// What a kernel takes at one place of its argument list.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Parameter {
    /// A number or an address.
    Value(Type),
    /// An encoded [`TensorMap`](crate::TensorMap).
    TensorMap,
}

/// A verified kernel. It prints as readable IR.
#[derive(Clone, Debug)]
pub struct Kernel {
    pub(crate) name: String,
    /// The line of Rust that started it.
    pub(crate) at: &'static Location<'static>,
    pub(crate) threads: u32,
    pub(crate) warp_size: u32,
    /// The blocks that should fit on one SM, which bounds the registers that the compiler may use.
    pub(crate) blocks_per_sm: u32,
    /// Whether a Vulkan driver is kept from knowing that read-only memory is so, and thus from moving its loads far.
    pub(crate) pins_loads: bool,
    pub(crate) parameters: Vec<Parameter>,
    pub(crate) parameter_names: Vec<String>,
    pub(crate) shared: Vec<SharedBuffer>,
    /// Values that no instruction defines are constants, or were dropped as dead.
    pub(crate) values: Vec<ValueInfo>,
    pub(crate) variables: Vec<Type>,
    pub(crate) fragments: Vec<FragmentType>,
    pub(crate) body: Block,
    pub(crate) fingerprint: OnceLock<u128>,
}

impl Kernel {
    /// The entry point's name: letters, digits and underscores.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// Threads in a block, a multiple of the warp size.
    pub fn threads(&self) -> u32 {
        self.threads
    }

    /// Bytes of shared memory that a block needs.
    pub fn shared_bytes(&self) -> u32 {
        self.shared.iter().map(|buffer| buffer.offset.saturating_add(buffer.bytes)).max().unwrap_or(0)
    }

    /// What it takes.
    pub fn parameters(&self) -> &[Parameter] {
        &self.parameters
    }

    /// A name for each of the [`parameters`](Self::parameters), no two alike. Only people read them, so they are no
    /// part of the [`fingerprint`](Self::fingerprint).
    pub fn parameter_names(&self) -> &[String] {
        &self.parameter_names
    }

    /// Whether it waits for the stream's earlier kernels by itself, and so may be started before they end.
    pub fn is_dependent(&self) -> bool {
        let mut waits = false;
        self.body.walk(&mut |instruction| waits |= matches!(instruction.op, Op::WaitForPrevious));
        waits
    }

    /// Equal for kernels that compile to the same code. It holds within one build of Warploom, so is not for storing.
    pub fn fingerprint(&self) -> u128 {
        let half = |salt: u8| {
            let mut hasher = DefaultHasher::new();
            (salt, &self.name, self.threads, self.warp_size, self.blocks_per_sm, self.pins_loads)
                .hash(&mut hasher);
            (&self.parameters, &self.shared, &self.values, &self.variables).hash(&mut hasher);
            (&self.fragments, &self.body).hash(&mut hasher);
            u128::from(hasher.finish())
        };
        *self.fingerprint.get_or_init(|| half(0) << 64 | half(1))
    }

    pub(crate) fn type_of(&self, value: ValueId) -> Type {
        self.values[value.index()].ty
    }

    pub(crate) fn constant(&self, value: ValueId) -> Option<u64> {
        self.values[value.index()].constant
    }
}
