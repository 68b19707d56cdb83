//! Kernels of your own: build one, check it for races without a GPU, read its code, and launch it.
//!
//! A kernel is ordinary Rust that calls a [`Builder`]. It runs once, and records what each thread will do. The
//! manual's page on kernels is a tutorial.
//!
//! ```
//! use warploom::kernel::{Arguments, Kernel, Space, Type};
//! use warploom::{DType, Device, Tensor};
//!
//! let squares = Kernel::build("squares", &"sm_80".parse()?, 2, 32, |k| {
//!     let index = k.block() * 32 + k.thread();
//!     k.store(Space::Global, DType::U32, k.tensor(0) + index.to(Type::I64) * 4, index * index, true);
//! })?;
//!
//! let mut out = Tensor::zeros(&Device::cpu(), DType::U32, [64])?;
//! let report = squares.check(Arguments::new().output("out", &mut out))?;
//! assert!(report.findings.is_empty());
//! assert_eq!(out.as_slice::<u32>()?[40], 1600);
//! # Ok::<(), warploom::Error>(())
//! ```
//!
//! A [`Matrix`] is a fragment for the matrix instructions of any target. [`Tile`] and [`TileMap`] are for Hopper's
//! `wgmma` and TMA.
//!
//! To change only the step with which a product sums, implement [`Accumulate`] instead.

mod arguments;
pub(crate) mod replica;

use std::fmt;

pub use warploom_gemm::{Accumulate, MinPlus};
pub use warploom_kernel::sim::{Event, Fault, Finding, Report, SyncPoint, Traffic};
pub use warploom_kernel::{
    Barrier, Builder, Capability, Matrix, MatrixShape, Operand, Order, Precision, Role, Space, Tile, TileMap,
    Type, Value, Variable,
};

use warploom_core::{ensure, error};
use warploom_driver::Loaded;
use warploom_kernel::{Launch, Program, sim};

use crate::{DType, EmittedKernel, Result, Target};
pub use arguments::Arguments;
use replica::Replica;

/// What the author of a kernel needs to know.
impl Target {
    /// The lanes in a warp, wave or subgroup.
    pub fn warp_size(&self) -> u32 {
        self.0.hardware.warp_size
    }

    /// The most bytes of shared memory for a block.
    pub fn shared_bytes(&self) -> u32 {
        self.0.hardware.shared_per_block
    }

    /// Whether kernels for it may use the operations of `capability`.
    pub fn has(&self, capability: Capability) -> bool {
        self.0.has(capability)
    }

    /// The shapes of its warps' matrix instructions for A and B of `dtype`, the usual choice first. There may be none.
    pub fn matrix_shapes(&self, dtype: DType) -> Vec<MatrixShape> {
        self.0.matrix_shapes(dtype)
    }
}

/// A verified kernel for one target, with the size of its grid.
#[derive(Clone)]
pub struct Kernel {
    target: Target,
    /// It has one launch.
    program: Program,
}

impl Kernel {
    /// Builds a kernel of `blocks` blocks, each of `threads` threads, which `body` describes.
    ///
    /// The error gives the line of the first mistake, or of the first operation that `target` lacks.
    #[track_caller]
    pub fn build(
        name: &str,
        target: &Target,
        blocks: u32,
        threads: u32,
        body: impl FnOnce(&Builder),
    ) -> Result<Self> {
        let builder = Builder::new(name, &target.0, threads);
        body(&builder);
        let program = Program { launches: vec![builder.finish(blocks)?], scratch_bytes: 0 };
        Ok(Self { target: target.clone(), program })
    }

    fn only_launch(&self) -> &Launch {
        &self.program.launches[0]
    }

    /// Runs the kernel in the simulator, on copies of tensors from any device, and writes the outputs back.
    ///
    /// What the kernel does wrong is in the report. An error means that it could not be run.
    pub fn check(&self, mut arguments: Arguments) -> Result<Report> {
        arguments.expect_all_of(self.only_launch())?;
        let (names, mut replica) = (arguments.names(), Replica::default());
        let buffers = arguments.copy_to(&mut replica)?;
        let report = replica.run(&self.program, &self.target, &names, &buffers, &arguments.scalars)?;
        for (index, mut output) in arguments.outputs() {
            replica.copy_back(buffers[index], &mut output)?;
        }
        Ok(report)
    }

    /// The code that the target's driver would receive.
    pub fn emit(&self) -> Result<EmittedKernel> {
        EmittedKernel::of(self.only_launch(), &self.target)
    }

    /// Queues the kernel on the tensors' device, for whose [`target`](crate::Device::target) it must have been
    /// built. The device compiles it once, whatever its grid and its arguments.
    ///
    /// # Safety
    ///
    /// With these arguments the kernel has none of the faults that [`check`](Self::check) looks for.
    pub unsafe fn launch(&self, arguments: Arguments) -> Result<()> {
        arguments.expect_all_of(self.only_launch())?;
        let (device, ours) = (arguments.device()?, &self.target);
        let gpu =
            device.gpu.ok_or_else(|| error!(Unsupported, "the CPU runs no kernels; use check instead"))?;
        ensure!(
            *gpu.backend.target() == ours.0,
            Invalid,
            "the kernel was built for {ours} with other limits than {device} has; build it for Device::target"
        );
        let buffers: Vec<_> = arguments.regions().map(|region| region.address).collect();
        let loaded = Loaded::new(&*gpu.backend, &self.program)?;
        // SAFETY: every buffer and scalar is bound, and the caller answers for what the kernel does with them.
        unsafe { loaded.launch(&buffers, &arguments.scalars, None, device.stream) }
    }

    /// Its barriers, waits and fences, in the order in which they were built.
    pub fn sync_points(&self) -> Vec<SyncPoint> {
        sim::sync_points(&self.program)
    }

    /// The same kernel without one of its [`sync_points`](Self::sync_points), to learn what that protects.
    pub fn without_sync(&self, index: usize) -> Result<Self> {
        Ok(Self { target: self.target.clone(), program: sim::without_sync(&self.program, index)? })
    }
}

impl fmt::Debug for Kernel {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Launch { kernel, blocks, .. } = self.only_launch();
        write!(f, "{} for {}, {blocks} blocks of {} threads", kernel.name(), self.target, kernel.threads())
    }
}
