//! Gives a kernel's entities other numbers, so that its body can become a part of another kernel's.
//!
//! The patterns name every field, so that an operation cannot gain an operand which is not renumbered.

use super::{
    Access, Block, Expr, FragmentAccess, FragmentId, Op, OperandSource, TensorCopy, ValueId, VariableId,
};

/// What is added to the numbers of values, variables and fragments, and what becomes of a parameter's.
pub(super) struct Renumbering<'a> {
    pub values: u32,
    pub variables: u32,
    pub fragments: u32,
    pub parameter: &'a mut dyn FnMut(usize) -> usize,
}

impl Renumbering<'_> {
    pub(super) fn block(&mut self, block: &mut Block) {
        for instruction in &mut block.instructions {
            self.values(&mut instruction.results);
            self.op(&mut instruction.op);
            instruction.op.blocks_mut().for_each(|inner| self.block(inner));
        }
    }

    fn op(&mut self, op: &mut Op) {
        match op {
            Op::Pure(expr) => self.expr(expr),
            Op::Get(variable) => self.variable(variable, []),
            Op::Set(variable, value) => self.variable(variable, [value]),
            Op::If { condition, then: _, otherwise: _ } | Op::While { condition, test: _, body: _ } => {
                self.values([condition])
            }
            Op::For { index, start, end, step, body: _ } => self.values([index, start, end, step]),

            Op::Load(access) => self.access(access, []),
            Op::Store(access, words) => self.access(access, words),
            Op::AtomicAdd(access, value) => self.access(access, [value]),
            Op::BufferStore { base, size, offset, words, bytes: _ } => {
                self.values([base, size, offset].into_iter().chain(words))
            }
            Op::LoadMatrices { address, offset: _, transposed: _ } => self.values([address]),
            Op::StoreMatrices { address, words, offset: _, transposed: _ } => {
                self.values([address].into_iter().chain(words))
            }
            Op::Shuffle { value, lane } => self.values([value, lane]),
            Op::CopyAsync { shared, global, valid } => {
                self.access(shared, []);
                self.access(global, [valid]);
            }

            Op::SleepUntil(value) | Op::CachePolicy(value) => self.values([value]),
            Op::Prefetch(address) | Op::Signal(address) | Op::AwaitSignal(address) => self.values([address]),
            Op::PrefetchTensorMap(map) => self.map(map, []),
            Op::PrefetchBox { map, coordinates, policy } => {
                self.map(map, coordinates.iter_mut().chain(policy))
            }
            Op::TensorLoad { copy, barrier, multicast } => {
                self.copy(copy);
                self.values([barrier].into_iter().chain(multicast));
            }
            Op::TensorStore(copy) => self.copy(copy),

            Op::NamedBarrier { id, threads: _, wait: _ } => self.values([id]),
            Op::InitBarrier { barrier, arrivals } => self.values([barrier, arrivals]),
            Op::Arrive { barrier, bytes, remote: _ } => self.values([barrier].into_iter().chain(bytes)),
            Op::WaitBarrier { barrier, parity, cluster_scope: _ } => self.values([barrier, parity]),
            Op::StoreAsync { address, barrier, words } => {
                self.values([address, barrier].into_iter().chain(words))
            }

            Op::GetSlot(fragment, _) | Op::FragmentLength(fragment) => self.fragment(fragment, []),
            Op::Fill(fragment, value) | Op::SetSlot(fragment, _, value) | Op::GetElement(fragment, value) => {
                self.fragment(fragment, [value])
            }
            Op::SetElement(fragment, index, value) => self.fragment(fragment, [index, value]),
            Op::AssertUniform { values, alignment: _ } => {
                self.values(values.iter_mut().map(|(value, _)| value))
            }
            Op::LoadFragment(access) | Op::StoreFragment(access) => {
                let FragmentAccess { fragment, address, pitch, offset: _, space: _, major: _ } = access;
                self.fragment(fragment, [address, pitch]);
            }
            Op::Multiply { accumulator, a, b, keep } => {
                self.fragment(accumulator, keep);
                for operand in [a, b] {
                    match operand {
                        OperandSource::Words(words) => self.values(words),
                        OperandSource::Shared { descriptor, major: _ } => self.values([descriptor]),
                        OperandSource::Fragment(fragment) => self.fragment(fragment, []),
                    }
                }
            }

            Op::Elect
            | Op::Clock
            | Op::CommitCopies
            | Op::WaitCopies(_)
            | Op::CommitStores
            | Op::WaitStores(_)
            | Op::FenceProxy
            | Op::WarpBarrier
            | Op::BlockBarrier
            | Op::ClusterArrive { release: _ }
            | Op::ClusterWait
            | Op::FenceBarrierInit
            | Op::LaunchDependents
            | Op::WaitForPrevious
            | Op::RegisterBudget { registers: _, increase: _ }
            | Op::FenceMultiplies
            | Op::CommitMultiplies
            | Op::WaitMultiplies(_) => {}
        }
    }

    fn expr(&mut self, expr: &mut Expr) {
        match expr {
            Expr::Parameter(index) => *index = (self.parameter)(*index),
            Expr::Special(_) => {}
            Expr::Unary(_, a) | Expr::Convert(a) | Expr::Bitcast(a) => self.values([a]),
            Expr::Split(a, _) | Expr::Widen(a, _) | Expr::WidenE4m3(a, _) => self.values([a]),
            Expr::Binary(_, a, b) | Expr::Compare(_, a, b) | Expr::Narrow(_, a, b) => self.values([a, b]),
            Expr::Join(a, b) | Expr::InBlock(a, b) => self.values([a, b]),
            Expr::Select(a, b, c) | Expr::Fma(a, b, c) | Expr::PairFma(_, a, b, c) => self.values([a, b, c]),
            Expr::Dot4(a, b, c) | Expr::Permute(a, b, c) | Expr::FunnelShift(a, b, c) => {
                self.values([a, b, c])
            }
        }
    }

    fn values<'v>(&self, values: impl IntoIterator<Item = &'v mut ValueId>) {
        values.into_iter().for_each(|value| value.0 += self.values);
    }

    fn variable<'v>(&self, variable: &mut VariableId, with: impl IntoIterator<Item = &'v mut ValueId>) {
        variable.0 += self.variables;
        self.values(with);
    }

    fn fragment<'v>(&self, fragment: &mut FragmentId, with: impl IntoIterator<Item = &'v mut ValueId>) {
        fragment.0 += self.fragments;
        self.values(with);
    }

    fn access<'v>(&self, access: &'v mut Access, with: impl IntoIterator<Item = &'v mut ValueId>) {
        self.values([&mut access.address].into_iter().chain(&mut access.mask).chain(with));
    }

    fn map<'v>(&mut self, map: &mut usize, with: impl IntoIterator<Item = &'v mut ValueId>) {
        *map = (self.parameter)(*map);
        self.values(with);
    }

    fn copy(&mut self, TensorCopy { map, coordinates, shared, policy }: &mut TensorCopy) {
        self.map(map, coordinates.iter_mut().chain([shared]).chain(policy));
    }
}
