//! Every operation, with its meaning.

use warploom_core::DType;

use super::{Block, Expr, FragmentId, Unary, ValueId, VariableId};
use crate::Capability;

/// Where an address points.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Space {
    /// Device memory.
    Global,
    /// Device memory that nothing writes while the kernel runs.
    ReadOnly,
    /// The block's shared memory.
    Shared,
    /// The shared memory of any block of the cluster.
    Cluster,
}

/// The axis of a matrix operand along which its elements are contiguous.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Major {
    /// The second axis of its [`Role`](crate::Role): K for the operands, N for the accumulator.
    Inner,
    /// The first axis: M for A and for the accumulator, N for B.
    Outer,
}

/// How soon L2 should evict what a copy reads or writes.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub enum Eviction {
    /// As it would with no hint.
    #[default]
    Normal,
    /// Before all else, since it will not be read again soon.
    First,
    /// After all else, since it will be read again and again.
    Last,
}

/// 1, 2, 4, 8 or 16 bytes at `address + offset`, which is a multiple of that size. The sum wraps.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Access {
    pub space: Space,
    pub address: ValueId,
    pub offset: i32,
    pub bytes: u32,
    /// Where this is false, memory is not touched and the address may be anything.
    pub mask: Option<ValueId>,
}

/// A whole opaque fragment in memory. Address and pitch are uniform over the warp and multiples of 16 bytes, or
/// of one row's bytes if those are fewer.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct FragmentAccess {
    pub fragment: FragmentId,
    pub space: Space,
    pub address: ValueId,
    /// Added to the address.
    pub offset: i32,
    /// Bytes from one row to the next, a `u32`.
    pub pitch: ValueId,
    pub major: Major,
}

/// One box of a [`TensorMap`](crate::TensorMap), moved by TMA at one thread's request.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) struct TensorCopy {
    /// The index of the parameter.
    pub map: usize,
    /// The box's first element, innermost axis first, as 32-bit integers read as signed. A store's are not
    /// negative.
    pub coordinates: Vec<ValueId>,
    /// A multiple of 128. The swizzle follows the address's own bits.
    pub shared: ValueId,
    /// The result of an [`Op::CachePolicy`].
    pub policy: Option<ValueId>,
}

/// Where a matrix atom finds A or B.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) enum OperandSource {
    /// This thread's slots of the atom's layout, packed in words; an f64 takes two.
    Words(Vec<ValueId>),
    /// Shared memory, by a `u64` matrix descriptor as the PTX ISA defines it for `wgmma`.
    Shared { descriptor: ValueId, major: Major },
    /// An opaque fragment.
    Fragment(FragmentId),
}

/// The bits of a raised signal. Any others are a lowered one, so memory needs no clearing, which would take a kernel of
/// its own. No signal outlasts its kernel, and no instruction on f32 or narrower floats yields these bits: each quarter
/// is a signalling NaN in bf16 and a NaN with a payload in f16. Arbitrary bytes match them once in 2^64 times.
pub(crate) const RAISED: u64 = 0xFF93_7FA5_FFB1_7F8D;

/// An operation. One that is *collective* must be reached by all lanes of a warp together.
#[derive(Clone, Debug, Hash)]
pub(crate) enum Op {
    Pure(Expr),
    /// Gives the variable's value.
    Get(VariableId),
    Set(VariableId, ValueId),

    If {
        condition: ValueId,
        then: Block,
        otherwise: Block,
    },
    /// Runs the body for `index = start, start + step, ..` while `index < end`. All are `u32`, and the sum does
    /// not wrap. The target's compiler should not unroll it.
    For {
        index: ValueId,
        start: ValueId,
        end: ValueId,
        step: ValueId,
        body: Block,
    },
    /// Runs `test`, which defines `condition`, and while that holds, the body and `test` again.
    While {
        test: Block,
        condition: ValueId,
        body: Block,
    },

    /// Gives the words, or one word extended by zeros if it is narrower. Where masked, zeros.
    Load(Access),
    /// Writes the words, or the low bytes of one.
    Store(Access, Vec<ValueId>),
    /// Adds to a word with no ordering, and gives what it held.
    AtomicAdd(Access, ValueId),
    /// A store at `base + offset` that is dropped unless `offset + bytes <= size`. The address `base` and the
    /// `u32` `size` are uniform over the warp.
    BufferStore {
        base: ValueId,
        size: ValueId,
        offset: ValueId,
        bytes: u32,
        words: Vec<ValueId>,
    },
    /// Collective `ldmatrix`. Gives one word of each of 1, 2 or 4 matrices of 8 rows by 16 bytes. Lane
    /// `8i + r` names row `r` of matrix `i`. Lane `l` gets halves `2(l % 4)` and the next of row `l / 4`, or if
    /// transposed, half `l / 4` of rows `2(l % 4)` and the next.
    LoadMatrices {
        address: ValueId,
        offset: i32,
        transposed: bool,
    },
    /// Collective `stmatrix`, the reverse of `LoadMatrices`.
    StoreMatrices {
        address: ValueId,
        offset: i32,
        transposed: bool,
        words: Vec<ValueId>,
    },
    /// Collective. Gives the 32-bit `value` of that lane.
    Shuffle {
        value: ValueId,
        lane: ValueId,
    },
    /// Collective. Gives true in one lane, the same one each time.
    Elect,

    /// Starts to copy 4, 8 or 16 bytes to shared memory: the first `valid` (a `u32`) from `global`, the rest
    /// zeros. If `valid` is 0, `global` may be anything. Neither access has a mask.
    CopyAsync {
        shared: Access,
        global: Access,
        valid: ValueId,
    },
    /// Closes this thread's group of `CopyAsync`s, even an empty one.
    CommitCopies,
    /// Waits until at most this many of this thread's latest groups are incomplete.
    WaitCopies(u32),
    /// A hint to bring the sector at this global address into L2. It reads nothing, so it races with nothing.
    Prefetch(ValueId),

    /// Gives a `u32` count of the SM's cycles, which wraps. Only a `SleepUntil` may depend on it.
    Clock,
    /// A hint to leave the SM to other warps until the clock has passed this `u32`.
    SleepUntil(ValueId),

    /// Gives the `u64` by which tensor copies ask for the [`Eviction`] whose number is this `u32`.
    CachePolicy(ValueId),
    /// A hint to fetch the tensor map that is this parameter.
    PrefetchTensorMap(usize),
    /// A hint to bring a box into L2. It reads nothing, so it races with nothing.
    PrefetchBox {
        map: usize,
        coordinates: Vec<ValueId>,
        policy: Option<ValueId>,
    },
    /// Starts a TMA load whose bytes complete on the mbarrier. With a `u32` mask of ranks it writes to
    /// the same address, and signals the same barrier, in each of those blocks.
    TensorLoad {
        copy: TensorCopy,
        barrier: ValueId,
        multicast: Option<ValueId>,
    },
    TensorStore(TensorCopy),
    /// Closes this thread's group of `TensorStore`s, even an empty one.
    CommitStores,
    /// Waits until at most this many of this thread's latest groups still read shared memory.
    WaitStores(u32),
    /// Orders this thread's earlier accesses to shared memory before later ones by tensor copies and by atoms
    /// that read through descriptors.
    FenceProxy,

    /// Collective. Orders the memory accesses of a warp's lanes.
    WarpBarrier,
    /// Waits for every thread of the block to reach this instruction, and orders their memory accesses.
    BlockBarrier,
    /// Collective. Arrives at barrier `id` (a `u32`, 1 to 15), which opens when `threads` threads have; and may wait
    /// for that. Accesses before arriving are ordered before those after waiting.
    NamedBarrier {
        id: ValueId,
        threads: u32,
        wait: bool,
    },
    /// Collective. Arrives at the cluster's barrier, ordering earlier accesses only if `release`.
    ClusterArrive {
        release: bool,
    },
    /// Collective. Waits until every thread of the cluster has arrived or ended.
    ClusterWait,

    /// Makes 8 bytes of shared memory an mbarrier in phase 0. A phase ends when `arrivals` threads have
    /// arrived and every expected byte has come.
    InitBarrier {
        barrier: ValueId,
        arrivals: ValueId,
    },
    /// Makes this thread's `InitBarrier`s visible to copies and to the cluster, after a relaxed arrival too.
    FenceBarrierInit,
    /// Adds `bytes` to those expected, then arrives. A `remote` barrier has a cluster address and no `bytes`.
    Arrive {
        barrier: ValueId,
        bytes: Option<ValueId>,
        remote: bool,
    },
    /// Waits until the current phase's parity is not `parity`, a `u32` that is 0 or 1. It acquires what other
    /// blocks' `StoreAsync`s wrote only if it has `cluster_scope`.
    WaitBarrier {
        barrier: ValueId,
        parity: ValueId,
        cluster_scope: bool,
    },
    /// Starts to store 1, 2 or 4 words at a cluster address, whose bytes complete on an mbarrier of that block.
    StoreAsync {
        address: ValueId,
        barrier: ValueId,
        words: Vec<ValueId>,
    },

    /// Raises the signal that is the 8 bytes at this global address, by storing [`RAISED`] there.
    Signal(ValueId),
    /// Collective. Waits until a block of an earlier cluster has raised the signal at this uniform address, and lowers
    /// it. Writes that came before the raising then come before the warp's reads. One warp awaits each signal that is
    /// raised.
    AwaitSignal(ValueId),

    /// Lets the stream's next kernel start once every block has got here or ended.
    LaunchDependents,
    /// Waits until the stream's earlier kernels have ended and their writes are visible. A kernel that has this
    /// operation may be started before then.
    WaitForPrevious,
    /// Sets the registers of each thread of a warpgroup, which runs this together.
    RegisterBudget {
        registers: u32,
        increase: bool,
    },

    /// Sets every element to a uniform value of the type that holds the fragment's elements, rounding it to theirs.
    Fill(FragmentId, ValueId),
    /// Gives this thread's slot of an accumulator whose layout is known.
    GetSlot(FragmentId, u32),
    SetSlot(FragmentId, u32, ValueId),
    /// Gives the number of an opaque fragment's elements that each lane holds, a `u32`.
    FragmentLength(FragmentId),
    /// Gives the lane's element of an opaque fragment at a uniform `u32` index, in the type that holds it.
    GetElement(FragmentId, ValueId),
    /// Sets the element at that index to the value, rounding it as `Fill` does.
    SetElement(FragmentId, ValueId, ValueId),
    /// Collective, and no code. The simulator checks that each named value is uniform and a multiple of `alignment`.
    AssertUniform {
        values: Vec<(ValueId, &'static str)>,
        alignment: u32,
    },
    /// Collective. Reads a whole opaque fragment from memory.
    LoadFragment(FragmentAccess),
    /// Collective. Writes a whole opaque fragment to memory.
    StoreFragment(FragmentAccess),
    /// `accumulator += a * b` by the accumulator's atom, whose threads run this together.
    Multiply {
        accumulator: FragmentId,
        a: OperandSource,
        b: OperandSource,
        /// A uniform `bool`. Where it is false, the accumulator starts afresh. Only for asynchronous atoms.
        keep: Option<ValueId>,
    },
    /// Orders earlier accesses to registers before the asynchronous multiplies that follow.
    FenceMultiplies,
    /// Closes the warpgroup's group of asynchronous multiplies.
    CommitMultiplies,
    /// Waits until at most this many of the latest groups are incomplete.
    WaitMultiplies(u32),
}

impl Op {
    /// Visits the values that it reads, but not those that its blocks read.
    pub(crate) fn for_each_operand(&self, mut visit: impl FnMut(ValueId)) {
        let mut all = |values: &[ValueId]| values.iter().copied().for_each(&mut visit);
        match self {
            Self::Pure(expr) => expr.for_each_operand(|value| all(&[value])),
            Self::Set(_, value) | Self::Fill(_, value) | Self::SetSlot(_, _, value) => all(&[*value]),
            Self::GetElement(_, index) => all(&[*index]),
            Self::SetElement(_, index, value) => all(&[*index, *value]),
            Self::AssertUniform { values, .. } => values.iter().for_each(|&(value, _)| all(&[value])),
            Self::If { condition, .. } | Self::While { condition, .. } => all(&[*condition]),
            Self::For { start, end, step, .. } => all(&[*start, *end, *step]),
            Self::Load(access) => [&[access.address], access.mask.as_slice()].into_iter().for_each(all),
            Self::Store(access, words) => {
                [&[access.address], access.mask.as_slice(), words].into_iter().for_each(all);
            }
            Self::AtomicAdd(access, value) => all(&[access.address, *value]),
            Self::BufferStore { base, size, offset, words, .. } => {
                all(&[*base, *size, *offset]);
                all(words);
            }
            Self::LoadMatrices { address, .. } | Self::Prefetch(address) => all(&[*address]),
            Self::Signal(address) | Self::AwaitSignal(address) => all(&[*address]),
            Self::StoreMatrices { address, words, .. } => {
                all(&[*address]);
                all(words);
            }
            Self::Shuffle { value, lane } => all(&[*value, *lane]),
            Self::CopyAsync { shared, global, valid } => all(&[shared.address, global.address, *valid]),
            Self::TensorLoad { copy, barrier, multicast } => {
                all(copy.policy.as_slice());
                [&[copy.shared, *barrier], multicast.as_slice(), &copy.coordinates].into_iter().for_each(all);
            }
            Self::TensorStore(copy) => {
                [&[copy.shared], copy.policy.as_slice(), &copy.coordinates].into_iter().for_each(all)
            }
            Self::PrefetchBox { coordinates, policy, .. } => {
                [coordinates, policy.as_slice()].into_iter().for_each(all)
            }
            Self::SleepUntil(value) | Self::CachePolicy(value) => all(&[*value]),
            Self::NamedBarrier { id, .. } => all(&[*id]),
            Self::InitBarrier { barrier, arrivals } => all(&[*barrier, *arrivals]),
            Self::Arrive { barrier, bytes, .. } => [&[*barrier], bytes.as_slice()].into_iter().for_each(all),
            Self::WaitBarrier { barrier, parity, .. } => all(&[*barrier, *parity]),
            Self::StoreAsync { address, barrier, words } => {
                all(&[*address, *barrier]);
                all(words);
            }
            Self::LoadFragment(access) | Self::StoreFragment(access) => all(&[access.address, access.pitch]),
            Self::Multiply { a, b, keep, .. } => {
                for operand in [a, b] {
                    match operand {
                        OperandSource::Words(words) => all(words),
                        OperandSource::Shared { descriptor, .. } => all(&[*descriptor]),
                        OperandSource::Fragment(_) => {}
                    }
                }
                all(keep.as_slice());
            }
            Self::Get(_)
            | Self::Clock
            | Self::Elect
            | Self::CommitCopies
            | Self::WaitCopies(_)
            | Self::PrefetchTensorMap(_)
            | Self::CommitStores
            | Self::WaitStores(_)
            | Self::FenceProxy
            | Self::WarpBarrier
            | Self::BlockBarrier
            | Self::ClusterArrive { .. }
            | Self::ClusterWait
            | Self::FenceBarrierInit
            | Self::LaunchDependents
            | Self::WaitForPrevious
            | Self::RegisterBudget { .. }
            | Self::GetSlot(..)
            | Self::FragmentLength(_)
            | Self::FenceMultiplies
            | Self::CommitMultiplies
            | Self::WaitMultiplies(_) => {}
        }
    }

    /// The blocks that it holds, in the order in which they first run.
    pub(crate) fn blocks(&self) -> impl DoubleEndedIterator<Item = &Block> {
        let blocks = match self {
            Self::If { then: first, otherwise: second, .. }
            | Self::While { test: first, body: second, .. } => [Some(first), Some(second)],
            Self::For { body, .. } => [Some(body), None],
            _ => [None, None],
        };
        blocks.into_iter().flatten()
    }

    /// The blocks that it holds, in the order in which they first run, to change.
    pub(crate) fn blocks_mut(&mut self) -> impl DoubleEndedIterator<Item = &mut Block> {
        let blocks = match self {
            Self::If { then: first, otherwise: second, .. }
            | Self::While { test: first, body: second, .. } => [Some(first), Some(second)],
            Self::For { body, .. } => [Some(body), None],
            _ => [None, None],
        };
        blocks.into_iter().flatten()
    }

    /// What a target needs for it, beside its types and its atom. Operations that need nothing are portable.
    pub(crate) fn capability(&self) -> Option<Capability> {
        Some(match self {
            Self::Pure(Expr::Binary(super::Binary::MinOrNan | super::Binary::MaxOrNan, ..)) => {
                Capability::NanExtremes
            }
            Self::Pure(Expr::PairFma(..)) => Capability::PairArithmetic,
            Self::Pure(Expr::Dot4(..)) => Capability::Dot4,
            Self::Pure(Expr::Permute(..)) => Capability::Permute,
            Self::Pure(Expr::Narrow(DType::E4M3 | DType::E5M2, ..) | Expr::WidenE4m3(..)) => {
                Capability::NarrowFp8
            }
            Self::Pure(Expr::Narrow(DType::BF16, ..)) => Capability::NarrowBf16,
            Self::Pure(Expr::Narrow(..) | Expr::Widen(..)) => Capability::F16Conversions,
            Self::Pure(Expr::Unary(Unary::FastTanh, _)) => Capability::FastTanh,
            Self::Pure(Expr::InBlock(..))
            | Self::Load(Access { space: Space::Cluster, .. })
            | Self::Store(Access { space: Space::Cluster, .. }, _)
            | Self::ClusterArrive { .. }
            | Self::ClusterWait
            | Self::StoreAsync { .. } => Capability::Clusters,
            Self::BufferStore { .. } => Capability::BufferStores,
            Self::LoadMatrices { .. } => Capability::LoadMatrices,
            Self::StoreMatrices { .. } => Capability::StoreMatrices,
            Self::Shuffle { .. } => Capability::Shuffles,
            Self::CopyAsync { .. } | Self::CommitCopies | Self::WaitCopies(_) => Capability::AsyncCopies,
            Self::TensorLoad { multicast: Some(_), .. } => Capability::Multicast,
            Self::Elect
            | Self::Clock
            | Self::SleepUntil(_)
            | Self::CachePolicy(_)
            | Self::PrefetchTensorMap(_)
            | Self::PrefetchBox { .. }
            | Self::TensorLoad { .. }
            | Self::TensorStore(_)
            | Self::CommitStores
            | Self::WaitStores(_)
            | Self::FenceProxy => Capability::Tma,
            Self::NamedBarrier { .. } => Capability::NamedBarriers,
            Self::InitBarrier { .. }
            | Self::FenceBarrierInit
            | Self::Arrive { .. }
            | Self::WaitBarrier { .. } => Capability::Mbarriers,
            Self::LaunchDependents | Self::WaitForPrevious | Self::Prefetch(_) => Capability::DependentLaunch,
            Self::Signal(_) | Self::AwaitSignal(_) => Capability::Signals,
            Self::RegisterBudget { .. } => Capability::RegisterBudgets,
            Self::FenceMultiplies | Self::CommitMultiplies | Self::WaitMultiplies(_) => {
                Capability::AsyncMultiplies
            }
            _ => return None,
        })
    }
}
