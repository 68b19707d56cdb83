//! Shared buffers, loads, stores and copies.

use warploom_core::DType;

use super::{Barrier, Builder, Operand, Value};
use crate::ir::{Access, Expr, Op, SharedBuffer, Special, TensorCopy, ValueId, eval};
use crate::{Argument, Eviction, Parameter, Space, TensorMap, Type};

/// A kernel's parameter that is bound to a [`TensorMap`].
#[derive(Clone, Copy)]
pub struct TensorMapHandle<'k> {
    builder: &'k Builder,
    parameter: usize,
    axes: usize,
    policy: Option<ValueId>,
}

impl Builder {
    /// The address of `bytes` bytes of shared memory past all others, at a multiple of `alignment`.
    #[track_caller]
    pub fn shared(&self, name: &str, bytes: u32, alignment: u32) -> Value<'_> {
        let fits = alignment.is_power_of_two() && alignment <= 1024;
        self.require(fits, format_args!("an alignment is a power of two up to 1024, not {alignment}"));
        let used = self.state.borrow().kernel.shared_bytes();
        self.shared_at(name, used.checked_next_multiple_of(alignment).unwrap_or(used), bytes)
    }

    /// The address of `bytes` bytes at `offset` in shared memory, which other buffers may use too.
    #[track_caller]
    pub fn shared_at(&self, name: &str, offset: u32, bytes: u32) -> Value<'_> {
        self.state.borrow_mut().kernel.shared.push(SharedBuffer { name: name.into(), offset, bytes });
        self.special(Special::SharedBase) + offset
    }

    /// `mapa`: the [`Space::Cluster`] address of the shared `address` in the cluster's block number `rank`.
    #[track_caller]
    pub fn in_block<'k>(&'k self, address: Value<'k>, rank: impl Operand<'k>) -> Value<'k> {
        let address = self.word(address);
        let (base, offset) = self.state.borrow().split(address);
        self.pure(Type::U32, Expr::InBlock(base, self.word(rank))) + offset
    }

    /// Reads 1, 2, 4, 8 or 16 aligned `bytes` at `address` as words. Where `mask` is false it reads nothing and gives
    /// zeros.
    #[track_caller]
    pub fn load_words<'k>(
        &'k self,
        space: Space,
        address: Value<'k>,
        bytes: u32,
        mask: impl Operand<'k>,
    ) -> Vec<Value<'k>> {
        self.produce(Op::Load(self.access(space, address, bytes, mask)), Type::U32, bytes.clamp(4, 16) / 4)
    }

    /// Writes 1, 2, 4, 8 or 16 aligned `bytes` from `words` to `address`, where `mask` holds.
    #[track_caller]
    pub fn store_words<'k>(
        &'k self,
        space: Space,
        address: Value<'k>,
        bytes: u32,
        words: &[Value<'k>],
        mask: impl Operand<'k>,
    ) {
        self.require(space != Space::ReadOnly, "read-only memory is written");
        self.effect(Op::Store(self.access(space, address, bytes, mask), self.filling(bytes, words)));
    }

    /// Reads the element of `dtype` at `address`, in the type that [holds](Type::holding) it. Where `mask` is false it
    /// reads nothing and gives zero.
    #[track_caller]
    pub fn load<'k>(
        &'k self,
        space: Space,
        dtype: DType,
        address: Value<'k>,
        mask: impl Operand<'k>,
    ) -> Value<'k> {
        self.unpack(dtype, &self.load_words(space, address, dtype.bytes(), mask), 1)[0]
    }

    /// Rounds `number` to `dtype` and writes it at `address`, where `mask` holds.
    #[track_caller]
    pub fn store<'k>(
        &'k self,
        space: Space,
        dtype: DType,
        address: Value<'k>,
        number: impl Operand<'k>,
        mask: impl Operand<'k>,
    ) {
        let number = number.to_value(self, Type::holding(dtype));
        self.store_words(space, address, dtype.bytes(), &self.pack(dtype, &[number]), mask);
    }

    /// Adds `addend` to the word at `address` in global or shared memory, and gives what it held. It is relaxed: it
    /// orders no other access.
    #[track_caller]
    pub fn atomic_add<'k>(&'k self, space: Space, address: Value<'k>, addend: impl Operand<'k>) -> Value<'k> {
        self.require(
            matches!(space, Space::Global | Space::Shared),
            "atomics are for global or shared memory",
        );
        self.produce(Op::AtomicAdd(self.access(space, address, 4, true), self.word(addend)), Type::U32, 1)[0]
    }

    /// Writes at `base + offset` unless that reaches past `size` bytes. `base` and `size` are uniform.
    #[doc(hidden)]
    #[track_caller]
    pub fn buffer_store<'k>(
        &'k self,
        base: Value<'k>,
        size: impl Operand<'k>,
        offset: Value<'k>,
        bytes: u32,
        words: &[Value<'k>],
    ) {
        let (base, size, offset) = (self.typed(Type::I64, base).id, self.word(size), self.word(offset));
        self.effect(Op::BufferStore { base, size, offset, bytes, words: self.filling(bytes, words) });
    }

    /// `ldmatrix`: a word of each of 1, 2 or 4 matrices of 8 rows, whose addresses the lanes give in turn.
    #[doc(hidden)]
    #[track_caller]
    pub fn load_matrices<'k>(&'k self, address: Value<'k>, count: u32, transposed: bool) -> Vec<Value<'k>> {
        self.require(
            matches!(count, 1 | 2 | 4),
            format_args!("1, 2 or 4 matrices move at once, not {count}"),
        );
        let Access { address, offset, .. } = self.access(Space::Shared, address, 16, true);
        self.produce(Op::LoadMatrices { address, offset, transposed }, Type::U32, count.clamp(1, 4))
    }

    /// `stmatrix`: the reverse of [`Self::load_matrices`].
    #[doc(hidden)]
    #[track_caller]
    pub fn store_matrices<'k>(&'k self, address: Value<'k>, words: &[Value<'k>], transposed: bool) {
        let Access { address, offset, .. } = self.access(Space::Shared, address, 16, true);
        self.effect(Op::StoreMatrices { address, offset, transposed, words: self.vector(words) });
    }

    /// `cp.async`: starts to copy 4, 8 or 16 `bytes` from the address `global` to the address `shared`. Only the first
    /// `valid` are read, and the rest are zeros.
    #[track_caller]
    pub fn copy_async<'k>(
        &'k self,
        shared: Value<'k>,
        global: Value<'k>,
        bytes: u32,
        valid: impl Operand<'k>,
    ) {
        self.require(bytes >= 4, format_args!("an asynchronous copy moves 4, 8 or 16 bytes, not {bytes}"));
        let shared = self.access(Space::Shared, shared, bytes, true);
        let global = self.access(Space::Global, global, bytes, true);
        self.effect(Op::CopyAsync { shared, global, valid: self.word(valid) });
    }

    /// Closes this thread's group of asynchronous copies.
    #[track_caller]
    pub fn commit_copies(&self) {
        self.effect(Op::CommitCopies);
    }

    /// Waits until at most `pending` of this thread's groups of copies are incomplete.
    #[track_caller]
    pub fn wait_copies(&self, pending: u32) {
        self.effect(Op::WaitCopies(pending));
    }

    /// `st.async`: starts to store 1, 2 or 4 `words` at the cluster `address`. They complete on `barrier`, which lies
    /// in the same block.
    #[doc(hidden)]
    #[track_caller]
    pub fn store_async<'k>(&'k self, address: Value<'k>, words: &[Value<'k>], barrier: Barrier<'k>) {
        let (address, barrier) = (self.word(address), self.word(barrier.address));
        self.effect(Op::StoreAsync { address, barrier, words: self.vector(words) });
    }

    /// A parameter that this launch binds to a tensor map.
    #[doc(hidden)]
    #[track_caller]
    pub fn tensor_map(&self, map: TensorMap) -> TensorMapHandle<'_> {
        if let Err(mistake) = map.validate() {
            self.require(false, mistake);
        }
        let axes = map.sizes.len();
        let parameter = self.declare(Parameter::TensorMap, Argument::TensorMap(map));
        TensorMapHandle { builder: self, parameter, axes, policy: None }
    }

    /// The policy by which tensor copies ask for `eviction`, which is an argument called `name`. It takes some twenty
    /// instructions, so make it outside any loop.
    #[doc(hidden)]
    #[track_caller]
    pub fn cache_policy(&self, eviction: Eviction, name: impl std::fmt::Display) -> Value<'_> {
        self.produce(Op::CachePolicy(self.argument(eviction as u32).named(name).id), Type::U64, 1)[0]
    }

    /// Closes this thread's group of TMA stores.
    #[track_caller]
    pub fn commit_stores(&self) {
        self.effect(Op::CommitStores);
    }

    /// Waits until at most `pending` of this thread's latest groups of TMA stores still read shared memory.
    #[track_caller]
    pub fn wait_stores(&self, pending: u32) {
        self.effect(Op::WaitStores(pending));
    }

    #[track_caller]
    pub(super) fn access<'k>(
        &'k self,
        space: Space,
        address: Value<'k>,
        bytes: u32,
        mask: impl Operand<'k>,
    ) -> Access {
        self.require(matches!(bytes, 1 | 2 | 4 | 8 | 16), format_args!("no access has {bytes} bytes"));
        let whole = self.address(space, address);
        let (base, offset) = self.state.borrow().split(whole.id);
        let (address, offset) = match i32::try_from(eval::to_integer(whole.ty(), offset)) {
            Ok(offset) => (base, offset),
            Err(_) => (whole.id, 0),
        };
        let mask = self.typed(Type::Bool, mask);
        Access { space, address, offset, bytes, mask: (mask.as_constant() != Some(1)).then_some(mask.id) }
    }

    #[track_caller]
    pub(super) fn address<'k>(&'k self, space: Space, address: Value<'k>) -> Value<'k> {
        self.typed(
            if matches!(space, Space::Global | Space::ReadOnly) { Type::I64 } else { Type::U32 },
            address,
        )
    }

    #[track_caller]
    fn filling<'k>(&'k self, bytes: u32, words: &[Value<'k>]) -> Vec<ValueId> {
        let fills = matches!(bytes, 1 | 2 | 4 | 8 | 16) && words.len() as u32 == bytes.div_ceil(4);
        self.require(fills, format_args!("{} words are stored as {bytes} bytes", words.len()));
        self.words(words)
    }

    #[track_caller]
    fn vector<'k>(&'k self, words: &[Value<'k>]) -> Vec<ValueId> {
        self.filling(4 * words.len() as u32, words)
    }
}

impl<'k> TensorMapHandle<'k> {
    /// Gives this map, after calling its parameter `name`, as [`Value::named`] does.
    #[must_use]
    pub fn named(self, name: impl std::fmt::Display) -> Self {
        self.builder.name_parameter(self.parameter, name);
        self
    }

    /// A handle to this map whose copies carry `policy`, which is from [`Builder::cache_policy`].
    #[must_use]
    pub fn evicting(self, policy: Value<'k>) -> Self {
        Self { policy: Some(policy.id), ..self }
    }

    /// A hint to fetch the map before its first copy.
    #[track_caller]
    pub fn prefetch(self) {
        self.builder.effect(Op::PrefetchTensorMap(self.parameter));
    }

    /// A hint to bring the box at `coordinates` into L2.
    #[track_caller]
    pub fn prefetch_box(self, coordinates: &[Value<'k>]) {
        let (map, coordinates) = (self.parameter, self.coordinates(coordinates));
        self.builder.effect(Op::PrefetchBox { map, coordinates, policy: self.policy });
    }

    /// Starts to load the box at `coordinates` to the address `shared`. Its bytes complete on `barrier`. With a mask of
    /// `ranks`, it is multicast to each of those blocks of the cluster.
    #[track_caller]
    pub fn load(
        self,
        coordinates: &[Value<'k>],
        shared: Value<'k>,
        barrier: Barrier<'k>,
        ranks: Option<Value<'k>>,
    ) {
        let k = self.builder;
        let multicast = k.words(ranks.as_slice()).pop();
        k.effect(Op::TensorLoad {
            copy: self.copy(coordinates, shared),
            barrier: k.word(barrier.address),
            multicast,
        });
    }

    /// Starts to store the box at `coordinates` from the address `shared`.
    #[track_caller]
    pub fn store(self, coordinates: &[Value<'k>], shared: Value<'k>) {
        self.builder.effect(Op::TensorStore(self.copy(coordinates, shared)));
    }

    #[track_caller]
    fn coordinates(self, coordinates: &[Value<'k>]) -> Vec<ValueId> {
        let (k, axes) = (self.builder, self.axes);
        k.require(
            coordinates.len() == axes,
            format_args!("{} coordinates for {axes} axes", coordinates.len()),
        );
        k.words(coordinates)
    }

    #[track_caller]
    fn copy(self, coordinates: &[Value<'k>], shared: Value<'k>) -> TensorCopy {
        let (coordinates, shared) = (self.coordinates(coordinates), self.builder.word(shared));
        TensorCopy { map: self.parameter, coordinates, shared, policy: self.policy }
    }
}
