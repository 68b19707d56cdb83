//! Runs the kernels of `warploom check` on a real CUDA device, for `scripts/compare-checkers`.
//!
//!     mutant MxNxK TARGET DTYPE PLAN [SYNC]
//!
//! The target may be older than the device, and SYNC is a barrier, wait or fence to leave out. Such a kernel may
//! hang. The exit status is 1 if a value is wrong.

use warploom_core::reference::{self, Coverage};
use warploom_core::{HostInputs, HostMatrix, Problem, random};
use warploom_driver::{Allocation, Api, Loaded, Stream};
use warploom_kernel::{Target, sim};

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let arguments: Vec<_> = std::env::args().skip(1).collect();
    let [sizes, target, dtype, plan, sync @ ..] = &arguments[..] else {
        return Err("usage: mutant MxNxK TARGET DTYPE PLAN [SYNC]".into());
    };
    let sizes = sizes.split('x').map(str::parse).collect::<Result<Vec<u64>, _>>()?;
    let [m, n, k] = sizes[..] else { return Err("a product has three sizes".into()) };
    let (problem, target) = (Problem::dense(dtype.parse()?, &[], [m, n, k]), Target::named(target)?);
    let plan = warploom_gemm::plan(&problem, &target, &plan.parse()?)?;
    let mut program = warploom_gemm::build(&problem, &target, &plan)?;
    if let Some(index) = sync.first() {
        program = sim::without_sync(&program, index.parse()?)?;
    }

    let (device, stream) = (Api::Cuda.open(0)?, Stream::default());
    let (mut hosts, mut allocations) = (Vec::new(), Vec::new());
    for (matrix, elements) in [(problem.a.data(), m * k), (problem.b.data(), k * n), (&problem.output, m * n)]
    {
        let mut bytes = vec![0; (elements * u64::from(matrix.dtype.bytes())) as usize];
        random::fill_integers(matrix.dtype, hosts.len() as u64, &mut bytes);
        let allocation = Allocation::new(&*device, bytes.len() as u64, stream)?;
        // SAFETY: the allocation has as many bytes.
        unsafe { device.upload(allocation.address(), &bytes, stream)? };
        hosts.push(bytes);
        allocations.push(allocation);
    }
    let buffers: Vec<_> = allocations.iter().map(Allocation::address).collect();
    // SAFETY: the buffers are the problem's. A missing sync can spoil their values, but moves no address.
    unsafe {
        Loaded::new(&*device, &program)?.launch(&buffers, &[], None, stream)?;
        device.download(buffers[2], &mut hosts[2], stream)?;
    }

    let [a, b, output] = [0, 1, 2].map(|index| HostMatrix { bytes: &hosts[index], origin: 0 });
    reference::check(
        &problem,
        &HostInputs { a, b, operands: Vec::new(), scalars: &[] },
        output,
        Coverage::All,
    )?;
    println!("right: {plan}");
    Ok(())
}
