//! The simulator and its checker, on small kernels that each do one thing right or wrong.

mod basics;
mod faults;
mod hopper;
mod matrices;
mod traffic;

use warploom_core::DType;
use warploom_kernel::sim::{self, Fault, Finding, Memory, Report, Setup};
use warploom_kernel::{Buffer, Builder, Program, Space, Target, Type, Value};

/// One kernel, with an input (buffer 0) and an output (buffer 1).
struct Case {
    target: Target,
    program: Program,
    input: Vec<u8>,
    output_words: usize,
}

impl Case {
    /// The input is the words 0, 1, 2 and so on, and the output has a word for each thread.
    fn new(target: &str, blocks: u32, threads: u32, build: impl FnOnce(&Builder)) -> Self {
        Self::on(Target::named(target).unwrap(), blocks, threads, build)
    }

    fn on(target: Target, blocks: u32, threads: u32, build: impl FnOnce(&Builder)) -> Self {
        let k = Builder::new("test", &target, threads);
        build(&k);
        let program = Program { launches: vec![k.finish(blocks).unwrap()], scratch_bytes: 256 };
        let input = (0..4096_u32).flat_map(u32::to_le_bytes).collect();
        Self { target, program, input, output_words: (blocks * threads) as usize }
    }

    fn run_program(&self, program: &Program) -> (Report, Vec<u32>) {
        let (mut memory, mut output) = (Memory::default(), vec![0; 4 * self.output_words]);
        let buffers =
            [memory.allocate_from(&self.input).unwrap(), memory.allocate(output.len() as u64).unwrap()];
        let setup = Setup {
            names: &["input", "output"],
            counts_traffic: true,
            step_limit: 500_000,
            ..Setup::new(&buffers, &[])
        };
        let report = sim::run(program, &self.target, &mut memory, &setup).unwrap();
        memory.read(buffers[1], &mut output).unwrap();
        (report, output.as_chunks().0.iter().copied().map(u32::from_le_bytes).collect())
    }

    fn report(&self) -> Report {
        self.run_program(&self.program).0
    }

    /// The output of a run that finds nothing.
    #[track_caller]
    fn output(&self) -> Vec<u32> {
        let (report, output) = self.run_program(&self.program);
        assert!(report.into_result().unwrap().is_complete);
        output
    }

    /// The first finding, which must be of that kind.
    #[track_caller]
    fn finding(&self, fault: Fault) -> Finding {
        let finding = self.report().findings.into_iter().next().expect("the checker finds nothing");
        assert_eq!(finding.fault, fault, "{finding}");
        finding
    }

    /// The first fault that shows without each barrier, wait and fence in turn.
    fn mutants(&self) -> Vec<(&'static str, Option<Fault>)> {
        let fault = |index| {
            let (report, _) = self.run_program(&sim::without_sync(&self.program, index).unwrap());
            report.findings.first().map(|finding| finding.fault)
        };
        let points = sim::sync_points(&self.program).into_iter().enumerate();
        points.map(|(index, point)| (point.operation, fault(index))).collect()
    }
}

/// The address of a word of a bound buffer.
#[track_caller]
fn word<'k>(buffer: usize, index: Value<'k>) -> Value<'k> {
    index.builder().pointer(Buffer::Bound(buffer)) + index.to(Type::I64) * 4
}

/// Writes this thread's word of the output.
#[track_caller]
fn give(threads: u32, value: Value) {
    let k = value.builder();
    k.store(Space::Global, DType::U32, word(1, k.block() * threads + k.thread()), value, true);
}

#[track_caller]
fn peek(address: Value) -> Value {
    address.builder().load(Space::Shared, DType::U32, address, true)
}

#[track_caller]
fn poke<'k>(address: Value<'k>, value: Value<'k>) {
    address.builder().store(Space::Shared, DType::U32, address, value, true);
}
