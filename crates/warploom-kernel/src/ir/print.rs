//! The IR as text, for people. Nothing parses it.

use std::fmt::{self, Display, Formatter};

use super::eval::{to_float, to_integer};
use super::{Access, Block, Expr, Instruction, Kernel, Op, OperandSource, TensorCopy, Type, ValueId};

impl Display for Kernel {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        let Self { name, threads, blocks_per_sm, .. } = self;
        writeln!(f, "kernel {name}: {threads} threads, {blocks_per_sm} an SM")?;
        for (index, (parameter, name)) in self.parameters.iter().zip(&self.parameter_names).enumerate() {
            writeln!(f, "  parameter {index}: {}, {name}", lower(parameter))?;
        }
        for buffer in &self.shared {
            writeln!(f, "  shared {}: {} bytes at {}", buffer.name, buffer.bytes, buffer.offset)?;
        }
        for (index, fragment) in self.fragments.iter().enumerate() {
            writeln!(f, "  fragment{index}: {:?} of {}", fragment.role, fragment.atom)?;
        }
        self.print_block(f, &self.body, 1)
    }
}

fn lower(item: impl fmt::Debug) -> String {
    format!("{item:?}").to_lowercase()
}

impl Kernel {
    fn print_block(&self, f: &mut Formatter<'_>, block: &Block, depth: usize) -> fmt::Result {
        let indent = "  ".repeat(depth);
        if let Some(role) = block.role {
            writeln!(f, "{indent}role {role}")?;
        }
        for Instruction { op, results, .. } in &block.instructions {
            write!(f, "{indent}")?;
            if let Some(&first) = results.first() {
                write!(f, "{}: {} = ", self.list(results), self.type_of(first))?;
            }
            writeln!(f, "{}", self.operation(op))?;
            for (index, inner) in op.blocks().enumerate() {
                if index > 0 && !inner.instructions.is_empty() {
                    writeln!(f, "{indent}{}", if matches!(op, Op::If { .. }) { "else" } else { "do" })?;
                }
                self.print_block(f, inner, depth + 1)?;
            }
        }
        Ok(())
    }

    fn value(&self, value: ValueId) -> String {
        match (self.constant(value), self.type_of(value)) {
            (None, _) => format!("{value:?}"),
            (Some(bits), Type::Bool) => (bits != 0).to_string(),
            (Some(bits), ty) if ty.is_float() => format!("{:?}", to_float(ty, bits)),
            (Some(bits), ty) => to_integer(ty, bits).to_string(),
        }
    }

    fn list(&self, values: &[ValueId]) -> String {
        values.iter().map(|&value| self.value(value)).collect::<Vec<_>>().join(", ")
    }

    fn access(&self, access: &Access) -> String {
        let Access { space, address, offset, bytes, mask } = *access;
        let mask = mask.map(|mask| format!(" if {}", self.value(mask))).unwrap_or_default();
        format!("{bytes} bytes of {}[{}{offset:+}]{mask}", lower(space), self.value(address))
    }

    fn tensor_copy(&self, TensorCopy { map, coordinates, shared, policy }: &TensorCopy) -> String {
        let (coordinates, shared) = (self.list(coordinates), self.value(*shared));
        let policy = policy.map(|policy| format!(", policy {}", self.value(policy))).unwrap_or_default();
        format!("parameter {map}[{coordinates}], shared[{shared}]{policy}")
    }

    fn mma_operand(&self, source: &OperandSource) -> String {
        match source {
            OperandSource::Words(words) => format!("[{}]", self.list(words)),
            OperandSource::Shared { descriptor, major } => {
                format!("{}-major {}", lower(major), self.value(*descriptor))
            }
            OperandSource::Fragment(fragment) => lower(fragment),
        }
    }

    fn operation(&self, op: &Op) -> String {
        let mut operands = Vec::new();
        op.for_each_operand(|operand| operands.push(operand));
        let (all, one) = (self.list(&operands), |value: &ValueId| self.value(*value));
        let layout = |transposed: &bool| if *transposed { ", transposed" } else { "" };
        match op {
            Op::Pure(expr) => format!("{} {all}", mnemonic(expr)).trim_end().to_owned(),
            Op::Get(variable) => lower(variable),
            Op::Set(variable, _) => format!("{variable:?}: {} = {all}", self.variables[variable.index()]),
            Op::If { .. } => format!("if {all}"),
            Op::For { index, start, end, step, .. } => {
                format!("for {index:?} in {}..{} by {}", one(start), one(end), one(step))
            }
            Op::While { .. } => format!("while {all} of"),
            Op::Load(access) => format!("load {}", self.access(access)),
            Op::Store(access, words) => format!("store {} as {}", self.list(words), self.access(access)),
            Op::AtomicAdd(access, value) => format!("atomic_add {} to {}", one(value), self.access(access)),
            Op::BufferStore { bytes, .. } => format!("buffer_store {bytes} bytes {all}"),
            Op::LoadMatrices { offset, transposed, .. } => {
                format!("load_matrices {all}{offset:+}{}", layout(transposed))
            }
            Op::StoreMatrices { address, offset, transposed, words } => {
                format!(
                    "store_matrices {} at {}{offset:+}{}",
                    self.list(words),
                    one(address),
                    layout(transposed)
                )
            }
            Op::Shuffle { .. } => format!("shuffle {all}"),
            Op::Elect => "elect".into(),
            Op::Clock => "clock".into(),
            Op::SleepUntil(_) => format!("sleep_until {all}"),
            Op::CachePolicy(_) => format!("cache_policy {all}"),
            Op::CopyAsync { shared, global, valid } => {
                format!(
                    "copy_async {}, {} valid, to {}",
                    self.access(global),
                    one(valid),
                    self.access(shared)
                )
            }
            Op::CommitCopies => "commit_copies".into(),
            Op::WaitCopies(pending) => format!("wait_copies {pending}"),
            Op::PrefetchBox { map, .. } => format!("prefetch_box parameter {map} at {all}"),
            Op::PrefetchTensorMap(map) => format!("prefetch parameter {map}"),
            Op::TensorLoad { copy, barrier, multicast } => {
                let ranks = multicast.map(|ranks| format!(", ranks {}", one(&ranks))).unwrap_or_default();
                format!("tensor_load {}, barrier {}{ranks}", self.tensor_copy(copy), one(barrier))
            }
            Op::TensorStore(copy) => format!("tensor_store {}", self.tensor_copy(copy)),
            Op::CommitStores => "commit_stores".into(),
            Op::WaitStores(pending) => format!("wait_stores {pending}"),
            Op::FenceProxy => "fence_proxy".into(),
            Op::WarpBarrier => "warp_barrier".into(),
            Op::BlockBarrier => "barrier".into(),
            Op::NamedBarrier { threads, wait, .. } => {
                format!("named_{} {all}, {threads} threads", if *wait { "barrier" } else { "arrive" })
            }
            Op::ClusterArrive { release } => {
                format!("cluster_arrive{}", if *release { "" } else { " relaxed" })
            }
            Op::ClusterWait => "cluster_wait".into(),
            Op::InitBarrier { .. } => format!("init_barrier {all}"),
            Op::FenceBarrierInit => "fence_barrier_init".into(),
            Op::Arrive { remote, .. } => format!("arrive{} {all}", if *remote { " remote" } else { "" }),
            Op::WaitBarrier { cluster_scope, .. } => {
                format!("wait_barrier{} {all}", if *cluster_scope { " cluster" } else { "" })
            }
            Op::StoreAsync { .. } => format!("store_async {all}"),
            Op::Prefetch(_) => format!("prefetch global[{all}]"),
            Op::Signal(_) => format!("signal global[{all}]"),
            Op::AwaitSignal(_) => format!("await_signal global[{all}]"),
            Op::LaunchDependents => "launch_dependents".into(),
            Op::WaitForPrevious => "wait_for_previous".into(),
            Op::RegisterBudget { registers, increase } => {
                format!("{} registers to {registers}", if *increase { "raise" } else { "lower" })
            }
            Op::Fill(fragment, _) => format!("fill {fragment:?} with {all}"),
            Op::GetSlot(fragment, slot) => format!("{fragment:?}[{slot}]"),
            Op::SetSlot(fragment, slot, _) => format!("{fragment:?}[{slot}] = {all}"),
            Op::FragmentLength(fragment) => format!("length of {fragment:?}"),
            Op::GetElement(fragment, _) => format!("{fragment:?}[{all}]"),
            Op::SetElement(fragment, index, value) => {
                format!("{fragment:?}[{}] = {}", one(index), one(value))
            }
            Op::AssertUniform { alignment, .. } => format!("assert_uniform [{all}], aligned to {alignment}"),
            Op::LoadFragment(access) | Op::StoreFragment(access) => {
                let verb = if matches!(op, Op::LoadFragment(_)) { "load" } else { "store" };
                let (space, major) = (lower(access.space), lower(access.major));
                format!(
                    "{verb} {:?}, {space} {all}, offset {}, {major}-major",
                    access.fragment, access.offset
                )
            }
            Op::Multiply { accumulator, a, b, keep } => {
                let addend = keep
                    .as_ref()
                    .map_or(lower(accumulator), |keep| format!("{accumulator:?} if {}", one(keep)));
                format!("{accumulator:?} = {} * {} + {addend}", self.mma_operand(a), self.mma_operand(b))
            }
            Op::FenceMultiplies => "fence_multiplies".into(),
            Op::CommitMultiplies => "commit_multiplies".into(),
            Op::WaitMultiplies(pending) => format!("wait_multiplies {pending}"),
        }
    }
}

fn mnemonic(expr: &Expr) -> String {
    match expr {
        Expr::Parameter(index) => format!("parameter {index}"),
        Expr::Special(special) => lower(special),
        Expr::Unary(op, _) => lower(op),
        Expr::Binary(op, ..) => lower(op),
        Expr::Compare(how, ..) => lower(how),
        Expr::Select(..) => "select".into(),
        Expr::Fma(..) => "fma".into(),
        Expr::PairFma(dtype, ..) => format!("fma of {dtype} pairs"),
        Expr::Dot4(..) => "dot4".into(),
        Expr::Convert(_) => "convert".into(),
        Expr::Bitcast(_) => "bitcast".into(),
        Expr::Join(..) => "join".into(),
        Expr::Split(_, word) => format!("word {word} of"),
        Expr::Narrow(dtype, ..) => format!("narrow to {dtype}"),
        Expr::Widen(_, half) => format!("widen half {half} of"),
        Expr::WidenE4m3(_, half) => format!("widen the e4m3 in half {half} of"),
        Expr::FunnelShift(..) => "funnel_shift".into(),
        Expr::Permute(..) => "permute".into(),
        Expr::InBlock(..) => "in_block".into(),
    }
}
