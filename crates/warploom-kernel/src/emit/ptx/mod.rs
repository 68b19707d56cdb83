//! PTX text, for the JIT in NVIDIA's driver.
//!
//! ptxas allocates registers and schedules, but simplifies little, and some harmless-looking forms make it wait
//! after every `wgmma`. So constants are written inline, an accumulator keeps one set of registers for the whole
//! kernel, and nothing is copied on the way round a loop unless the kernel itself sets a variable.

/// Writes one instruction.
macro_rules! ptx {
    ($writer:expr, $($text:tt)+) => {{
        let text = format!($($text)+);
        $writer.instruction(&text)
    }};
}

mod control;
mod expr;
mod matrix;
mod memory;
mod register;
mod sync;
#[cfg(test)]
mod tests;

use warploom_core::{DType, Result, error};

use self::register::{Class, Register, Registers};
use crate::ir::{Expr, Instruction, Op, Special};
use crate::{Kernel, Parameter, Role, Type};

/// A release of the PTX ISA, times ten.
type Version = u32;

/// The first release that has each architecture and all that is always written for it. Older releases load on
/// older drivers.
const FIRST_VERSIONS: [(u32, Version); 6] = [(0, 70), (86, 71), (89, 78), (90, 80), (100, 86), (120, 87)];

pub(super) fn emit(kernel: &Kernel, sm: u32) -> Result<String> {
    let mut writer = Writer::new(kernel, sm);
    writer.prologue();
    writer.block(&kernel.body)?;
    Ok(writer.finish())
}

struct Writer<'a> {
    kernel: &'a Kernel,
    sm: u32,
    is_dependent: bool,
    /// Whether the kernel has an f64 atom.
    multiplies_doubles: bool,
    version: Version,
    body: String,
    labels: u32,
    registers: Registers,
    variables: Vec<Register>,
    /// The slots of each accumulator.
    accumulators: Vec<Vec<Register>>,
    /// Whether any instruction so far writes each accumulator.
    is_defined: Vec<bool>,
    /// The generic address of each parameter that is a tensor map.
    maps: Vec<Option<Register>>,
    /// The warp's index, if the kernel asks for it.
    warp: Option<Register>,
}

impl<'a> Writer<'a> {
    fn new(kernel: &'a Kernel, sm: u32) -> Self {
        let mut registers = Registers::new(kernel);
        let variables = kernel.variables.iter().map(|&ty| registers.fresh(ty.into())).collect();
        let accumulators = kernel.fragments.iter().map(|fragment| {
            let slots = fragment.atom.layout(Role::Accumulator).map_or(0, |layout| layout.slot_count());
            (0..slots).map(|_| registers.fresh(Type::holding(fragment.atom.input).into())).collect()
        });
        Self {
            kernel,
            sm,
            is_dependent: kernel.is_dependent(),
            multiplies_doubles: kernel.fragments.iter().any(|fragment| fragment.atom.input == DType::F64),
            version: FIRST_VERSIONS.iter().rfind(|(first, _)| sm >= *first).map_or(0, |entry| entry.1),
            body: String::new(),
            labels: 0,
            variables,
            accumulators: accumulators.collect(),
            is_defined: vec![false; kernel.fragments.len()],
            registers,
            maps: Vec::new(),
            warp: None,
        }
    }

    /// Computes, while every lane is still running, what operations anywhere in the kernel may need.
    fn prologue(&mut self) {
        let mut warp = false;
        self.kernel.body.walk(&mut |it| warp |= matches!(it.op, Op::Pure(Expr::Special(Special::Warp))));
        if warp {
            // The shuffle shows ptxas that the index is uniform, so what follows from it stays in uniform registers.
            let thread = self.compute(Class::B32, "mov.u32", &[&"%tid.x"]);
            let index = self.compute(Class::B32, "shr.u32", &[&thread, &5]);
            self.warp = Some(self.compute(Class::B32, "shfl.sync.idx.b32", &[&index, &0, &31, &-1]));
        }
        for (&parameter, name) in self.kernel.parameters.iter().zip(&self.kernel.parameter_names) {
            let map = (parameter == Parameter::TensorMap).then(|| {
                let address = self.compute(Class::B64, "mov.u64", &[&format_args!("${name}")]);
                self.compute(Class::B64, "cvta.param.u64", &[&address])
            });
            self.maps.push(map);
        }
    }

    /// Writes an instruction of the IR. Only those that [`control`] counts as simple take a `guard`.
    fn operation(&mut self, Instruction { op, results, at }: &Instruction, guard: Guard) -> Result<()> {
        self.define_accumulators(op);
        match op {
            Op::Pure(expr) => self.expression(*expr, results[0]),
            Op::Get(variable) => self.read(results[0], self.variables[variable.index()]),
            Op::Set(variable, value) => self.write(guard, self.variables[variable.index()], *value),

            Op::If { condition, then, otherwise } => self.branch(*condition, then, otherwise)?,
            Op::For { index, start, end, step, body } => {
                self.for_loop(*index, [*start, *end, *step], body)?
            }
            Op::While { test, condition, body } => self.while_loop(test, *condition, body)?,

            Op::Load(access) => self.load(access, results),
            Op::Store(access, words) => self.store(guard, access, words),
            Op::AtomicAdd(access, value) => self.atomic_add(access, *value, results[0]),
            Op::LoadMatrices { address, offset, transposed } => {
                self.load_matrices(*address, *offset, *transposed, results);
            }
            Op::StoreMatrices { address, offset, transposed, words } => {
                self.store_matrices(*address, *offset, *transposed, words);
            }
            Op::Shuffle { value, lane } => self.shuffle(*value, *lane, results[0]),
            Op::Elect => ptx!(self, "elect.sync _|{}, -1", self.define(results[0])),

            Op::CopyAsync { shared, global, valid } => self.copy_async(guard, shared, global, *valid),
            Op::CommitCopies => ptx!(self, "cp.async.commit_group"),
            Op::WaitCopies(pending) => ptx!(self, "cp.async.wait_group {pending}"),

            Op::PrefetchTensorMap(map) => ptx!(self, "prefetch.tensormap [{}]", self.map(*map)),
            Op::Clock => ptx!(self, "mov.u32 {}, %clock", self.define(results[0])),
            Op::SleepUntil(due) => self.sleep_until(*due),
            Op::CachePolicy(eviction) => self.cache_policy(*eviction, results[0]),
            Op::PrefetchBox { map, coordinates, policy } => self.prefetch_box(*map, coordinates, *policy),
            Op::TensorLoad { copy, barrier, multicast } => self.tensor_load(copy, *barrier, *multicast),
            Op::TensorStore(copy) => self.tensor_store(copy),
            Op::CommitStores => ptx!(self, "cp.async.bulk.commit_group"),
            Op::WaitStores(pending) => ptx!(self, "cp.async.bulk.wait_group.read {pending}"),
            Op::FenceProxy => ptx!(self, "fence.proxy.async.shared::cta"),

            Op::WarpBarrier => ptx!(self, "bar.warp.sync -1"),
            Op::BlockBarrier => ptx!(self, "bar.sync 0"),
            Op::NamedBarrier { id, threads, wait } => self.named_barrier(*id, *threads, *wait),
            Op::ClusterArrive { release: true } => ptx!(self, "barrier.cluster.arrive.release.aligned"),
            Op::ClusterArrive { release: false } => ptx!(self, "barrier.cluster.arrive.relaxed.aligned"),
            Op::ClusterWait => ptx!(self, "barrier.cluster.wait.acquire.aligned"),

            Op::InitBarrier { barrier, arrivals } => self.init_barrier(*barrier, *arrivals),
            Op::FenceBarrierInit => ptx!(self, "fence.mbarrier_init.release.cluster"),
            Op::Arrive { barrier, bytes, remote } => self.arrive(guard, *barrier, *bytes, *remote),
            Op::WaitBarrier { barrier, parity, cluster_scope } => {
                self.wait_barrier(*barrier, *parity, *cluster_scope)
            }
            Op::StoreAsync { address, barrier, words } => self.store_async(*address, *barrier, words),

            Op::Signal(address) => self.signal(*address),
            Op::AwaitSignal(address) => self.await_signal(*address),

            Op::Prefetch(address) => ptx!(self, "prefetch.global.L2 {}", self.address(*address, 0)),
            Op::LaunchDependents => ptx!(self, "griddepcontrol.launch_dependents"),
            Op::WaitForPrevious => ptx!(self, "griddepcontrol.wait"),
            Op::RegisterBudget { registers, increase } => {
                ptx!(
                    self,
                    "setmaxnreg.{}.sync.aligned.u32 {registers}",
                    if *increase { "inc" } else { "dec" }
                );
            }

            Op::Fill(accumulator, value) => self.fill(*accumulator, *value),
            Op::GetSlot(accumulator, slot) => {
                self.read(results[0], self.accumulators[accumulator.index()][*slot as usize])
            }
            Op::SetSlot(accumulator, slot, value) => {
                self.write(guard, self.accumulators[accumulator.index()][*slot as usize], *value)
            }
            Op::Multiply { accumulator, a, b, keep } => self.multiply(*accumulator, a, b, *keep)?,
            Op::FenceMultiplies => ptx!(self, "wgmma.fence.sync.aligned"),
            Op::CommitMultiplies => ptx!(self, "wgmma.commit_group.sync.aligned"),
            Op::WaitMultiplies(pending) => ptx!(self, "wgmma.wait_group.sync.aligned {pending}"),

            Op::AssertUniform { .. } => {}

            Op::BufferStore { .. }
            | Op::FragmentLength(_)
            | Op::GetElement(..)
            | Op::SetElement(..)
            | Op::LoadFragment(_)
            | Op::StoreFragment(_) => {
                return Err(error!(Invalid, "{at}: PTX lacks this; the kernel was built for another target"));
            }
        }
        Ok(())
    }

    fn instruction(&mut self, text: &str) {
        self.body.extend(["\t", text, ";\n"]);
    }

    /// Notes that an instruction is newer than its architecture.
    fn require_version(&mut self, version: Version) {
        self.version = self.version.max(version);
    }

    /// Symbols start with `$`, which no kernel's name does.
    fn finish(self) -> String {
        let Self { kernel, sm, version, body, registers, .. } = self;
        let parameters =
            kernel.parameters.iter().zip(&kernel.parameter_names).map(|(parameter, name)| match parameter {
                Parameter::Value(ty) => format!("\n\t.param .b{} ${name}", ty.bits()),
                Parameter::TensorMap => format!("\n\t.param .align 64 .b8 ${name}[128]"),
            });
        let lines = [
            format!(".version {}.{}", version / 10, version % 10),
            format!(".target sm_{sm}{}", if sm == 90 { "a" } else { "" }),
            ".address_size 64\n".into(),
            ".extern .shared .align 1024 .b8 $shared[];\n".into(),
            format!(".visible .entry {}({})", kernel.name, parameters.collect::<Vec<_>>().join(",")),
            format!(".reqntid {}, 1, 1", kernel.threads),
            format!(".minnctapersm {}", kernel.blocks_per_sm),
            format!("{{\n{registers}\n{body}\tret;\n}}\n"),
        ];
        lines.join("\n")
    }
}

/// The predicate, if any, under which an instruction runs. It prints as the instruction's prefix.
#[derive(Clone, Copy)]
struct Guard(Option<Register>);

impl Guard {
    const ALWAYS: Self = Self(None);
}

impl std::fmt::Display for Guard {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        self.0.map_or(Ok(()), |predicate| write!(f, "@{predicate} "))
    }
}
