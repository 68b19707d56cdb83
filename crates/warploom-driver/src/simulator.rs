//! The simulator as a device. Each launch runs to its end at once, and fails at the checker's first finding.

use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use warploom_core::Result;
use warploom_kernel::sim::{self, Memory, Setup};
use warploom_kernel::{Program, Target};

use crate::{Backend, Bindings, Description, Executable, Stream, lock};

/// Opens a simulated device of the named target.
pub fn simulate(target: &str) -> Result<Box<dyn Backend>> {
    let target = Target::named(target)?;
    let description = Description {
        model: "Warploom's simulator".to_owned(),
        target: target.name.clone(),
        memory_bytes: Memory::LARGEST_ALLOCATION,
        is_software: true,
        is_integrated: true,
        has_run_on_hardware: false,
    };
    Ok(Box::new(Simulator(Arc::new(Machine { description, target, memory: Mutex::default() }))))
}

struct Simulator(Arc<Machine>);

struct Machine {
    description: Description,
    target: Target,
    memory: Mutex<Memory>,
}

impl Backend for Simulator {
    fn description(&self) -> &Description {
        &self.0.description
    }

    fn target(&self) -> &Target {
        &self.0.target
    }

    fn prepare(&self, program: &Program) -> Result<Box<dyn Executable>> {
        Ok(Box::new(Simulation { machine: Arc::clone(&self.0), program: program.clone() }))
    }

    fn allocate(&self, bytes: u64, _: Stream) -> Result<u64> {
        lock(&self.0.memory).allocate(bytes)
    }

    unsafe fn free(&self, address: u64, _: Stream) {
        lock(&self.0.memory).free(address);
    }

    fn allocated_bytes(&self) -> Result<Option<u64>> {
        Ok(Some(lock(&self.0.memory).allocated_bytes()))
    }

    unsafe fn upload(&self, address: u64, bytes: &[u8], _: Stream) -> Result<()> {
        lock(&self.0.memory).write(address, bytes)
    }

    unsafe fn download(&self, address: u64, bytes: &mut [u8], _: Stream) -> Result<()> {
        lock(&self.0.memory).read(address, bytes)
    }

    unsafe fn clear(&self, address: u64, _: u64, _: Stream) -> Result<()> {
        lock(&self.0.memory).clear(address);
        Ok(())
    }

    fn synchronize(&self, _: Stream) -> Result<()> {
        Ok(())
    }

    fn time(&self, _: Stream, work: &mut dyn FnMut() -> Result<()>) -> Result<Duration> {
        let start = Instant::now();
        work().map(|()| start.elapsed())
    }
}

struct Simulation {
    machine: Arc<Machine>,
    program: Program,
}

impl Executable for Simulation {
    /// The simulator brings its own scratch memory, so as to know that it starts uninitialised.
    unsafe fn launch(&mut self, bindings: &Bindings, _: Stream) -> Result<()> {
        let setup = Setup {
            stops_early: true,
            flushes_subnormals: true,
            ..Setup::new(bindings.buffers, bindings.scalars)
        };
        sim::run(&self.program, &self.machine.target, &mut lock(&self.machine.memory), &setup)?
            .into_result()
            .map(drop)
    }
}
