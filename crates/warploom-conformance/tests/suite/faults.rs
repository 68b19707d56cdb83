//! A device goes on, and holds no more memory than before, when an allocation fails and when threads crowd it.

use std::sync::Barrier;

use warploom::{Activation, DType, Device, ErrorKind, Matmul, Result, Tensor};

use crate::{alone, setting};

const THREADS: usize = 12;

/// Each thread asks for 4 TiB between products, whose kernels they all first need at the same moment.
fn survives_a_crowd_that_runs_out_of_memory(device: &str) -> Result<()> {
    let device = &Device::open(device)?;
    let held = || device.synchronize().and_then(|()| device.allocated_bytes());
    let (weight, start) = (&Tensor::random(device, DType::F16, [72, 40], 0)?, &Barrier::new(THREADS));
    let before = held()?;
    let work = |thread: usize| -> Result<()> {
        start.wait();
        for round in 0..3 {
            let x = Tensor::random(device, DType::F16, [8 + round, 72], thread as u64)?;
            let product =
                Matmul::new(&x, weight).activation([Activation::Relu, Activation::Tanh][thread % 2]);
            let y = product.run()?;
            let refusal = Tensor::zeros(device, DType::F32, [1 << 20, 1 << 20]).unwrap_err();
            assert_eq!(refusal.kind(), ErrorKind::OutOfMemory, "{refusal}");
            product.check(&y)?;
        }
        Ok(())
    };
    std::thread::scope(|scope| {
        let threads: Vec<_> = (0..THREADS).map(|thread| scope.spawn(move || work(thread))).collect();
        threads.into_iter().try_for_each(|thread| thread.join().unwrap())
    })?;
    assert_eq!(held()?, before);
    Ok(())
}

#[test]
fn the_simulator_survives_a_crowd_that_runs_out_of_memory() -> Result<()> {
    // No other test of this process uses this target, so all of its memory is this test's.
    survives_a_crowd_that_runs_out_of_memory("sim:sm_120")
}

#[test]
#[ignore = "needs a GPU"]
fn the_device_survives_a_crowd_that_runs_out_of_memory() -> Result<()> {
    let _alone = alone();
    survives_a_crowd_that_runs_out_of_memory(&setting("DEVICE").unwrap_or("cuda".to_owned()))
}
