//! The tutorial's product on matrix instructions, from one source for every target. It is checked, and then timed.
//!
//!     cargo run --release --example tensor_cores [DEVICE [SIZE]]

use warploom::kernel::{Arguments, Capability, Kernel, Order, Role, Space, Type, Value};
use warploom::{DType, Device, Matmul, Result, Target, Tensor};

/// `c = a * bᵀ` for square matrices of f16, in f32. The size is a multiple of 256.
fn product(target: &Target, size: u32) -> Result<Kernel> {
    let shape = target.matrix_shapes(DType::F16)[0];
    // Eight warps, two by four, each with a square of the block's tile.
    let (square, threads) = (4 * shape.m, 8 * target.warp_size());
    let (height, width) = (2 * square, 4 * square);
    // A stage holds the tile's rows of A and then of B, for as much of K as fits. Padding spreads them over the banks.
    let is_async = target.has(Capability::AsyncCopies);
    let stages = if is_async { 3 } else { 2 };
    let pitch_of = |depth: u32| 2 * depth + 16;
    let fits = |&depth: &u32| stages * (height + width) * pitch_of(depth) <= target.shared_bytes();
    let depth = [64, 32].into_iter().find(fits).unwrap_or(16);
    let (pitch, stage_bytes) = (pitch_of(depth), (height + width) * pitch_of(depth));

    Kernel::build("product", target, size / height * (size / width), threads, |k| {
        let (size, ring) = (k.argument(size), k.shared("stages", stages * stage_bytes, 16));
        let (top, left) = (k.block() / (size / width) * height, k.block() % (size / width) * width);
        let (down, across, steps) = (k.warp() / 4 * square, k.warp() % 4 * square, size / depth);
        let wide = |index| Value::to(index, Type::I64);
        let global = |tensor, row, column, bytes: u32| {
            k.tensor(tensor) + (wide(row) * wide(size) + wide(column)) * bytes
        };

        // Each thread copies 16 bytes of a row at a time.
        let (row, column) = (k.thread() / (depth / 8), k.thread() % (depth / 8) * 8);
        let fetch = |step| {
            k.when(Value::lt(step, steps), || {
                for first in (0..height + width).step_by((threads * 8 / depth) as usize) {
                    let (tensor, start) = if first < height { (0, top) } else { (1, left - height) };
                    let from = global(tensor, start + row + first, step * depth + column, 2);
                    let to = ring + step % stages * stage_bytes + (row + first) * pitch + column * 2;
                    if is_async {
                        k.copy_async(to, from, 16, 16);
                    } else {
                        k.store_words(
                            Space::Shared,
                            to,
                            16,
                            &k.load_words(Space::ReadOnly, from, 16, true),
                            true,
                        );
                    }
                }
            });
            if is_async {
                k.commit_copies();
            }
        };

        let [rows, columns] =
            [shape.m, shape.n].map(|step| Vec::from_iter((0..square).step_by(step as usize)));
        let places: Vec<_> = (0..rows.len()).flat_map(|i| (0..columns.len()).map(move |j| (i, j))).collect();
        let matrices = |role, count| Vec::from_iter((0..count).map(|_| k.matrix(shape, role)));
        let (a, b) = (matrices(Role::A, rows.len()), matrices(Role::B, columns.len()));
        let c = matrices(Role::Accumulator, places.len());
        c.iter().for_each(|c| c.fill(0.0));

        (0..stages - 1).for_each(|step| fetch(k.constant(Type::U32, step)));
        k.for_range(0, steps, |step| {
            if is_async {
                k.wait_copies(stages - 2);
            }
            // This step's stage is now full, and every warp has finished with the last step's.
            k.barrier();
            for term in (0..depth).step_by(shape.k as usize) {
                let start = ring + step % stages * stage_bytes + 2 * term;
                for (a, &row) in a.iter().zip(&rows) {
                    a.load(Space::Shared, start + (down + row) * pitch, pitch, Order::RowMajor);
                }
                for (b, &column) in b.iter().zip(&columns) {
                    b.load(
                        Space::Shared,
                        start + (across + height + column) * pitch,
                        pitch,
                        Order::ColumnMajor,
                    );
                }
                c.iter().zip(&places).for_each(|(c, &(i, j))| c.accumulate(a[i], b[j]));
                // Behind the first multiplies, the copies' instructions leave no tensor core idle.
                if term == 0 {
                    fetch(step + (stages - 1));
                }
            }
        });
        for (c, &(i, j)) in c.iter().zip(&places) {
            let corner = global(2, top + down + rows[i], left + across + columns[j], 4);
            c.store(Space::Global, corner, size * 4, Order::RowMajor);
        }
    })
}

/// Runs the product of random matrices `launches` times after a first, which is checked, and gives the seconds of each.
fn run(device: &Device, size: usize, launches: u32) -> Result<f64> {
    let kernel = product(&device.target().expect("a GPU or a simulated one"), size as u32)?;
    let [a, b] = [1, 2].map(|seed| Tensor::random(device, DType::F16, [size, size], seed));
    let (a, b, mut c) = (a?, b?, Tensor::zeros(device, DType::F32, [size, size])?);
    // SAFETY: the checker finds nothing in this kernel, as the tests below show.
    let launch = |c: &mut Tensor| unsafe {
        kernel.launch(Arguments::new().input("a", &a).input("b", &b).output("c", c))
    };
    launch(&mut c)?;
    Matmul::new(&a, b.t()).out_dtype(DType::F32).check(&c)?;
    let time = device.time(|| (0..launches).try_for_each(|_| launch(&mut c)))?;
    Ok(time.as_secs_f64() / f64::from(launches))
}

fn main() -> Result<()> {
    let device = Device::open(&std::env::args().nth(1).unwrap_or("sim:sm_80".into()))?;
    let size: usize = std::env::args().nth(2).map_or(256, |size| size.parse().expect("the size is a number"));
    assert!(size > 0 && size.is_multiple_of(256), "the size is a multiple of 256");
    let seconds = run(&device, size, if device.info().is_software { 1 } else { 20 })?;
    let rate = 2e-12 * (size as f64).powi(3) / seconds;
    println!("{size}x{size}x{size} on {device} is right, in {:.1} µs: {rate:.1} TFLOP/s", 1e6 * seconds);
    Ok(())
}

#[test]
fn one_source_is_right_and_has_no_race_on_every_simulated_target() -> Result<()> {
    Target::names().try_for_each(|name| run(&format!("sim:{name}").parse()?, 256, 0).map(drop))
}

#[test]
fn on_nvidia_s_gpus_it_reads_its_stages_by_ldmatrix_without_a_bank_conflict() -> Result<()> {
    let kernel = product(&"sm_90a".parse()?, 256)?;
    let ptx = String::from_utf8(kernel.emit()?.code).unwrap();
    assert_eq!(["mma.sync", "ldmatrix", "ld.shared"].map(|name| ptx.matches(name).count()), [128, 48, 0]);
    let (a, mut c) = (
        Tensor::zeros(&Device::cpu(), DType::F16, [256, 256])?,
        Tensor::zeros(&Device::cpu(), DType::F32, [256, 256])?,
    );
    assert_eq!(
        kernel.check(Arguments::new().input("a", &a).input("b", &a).output("c", &mut c))?.bank_conflicts(),
        0
    );
    Ok(())
}

#[test]
#[ignore = "needs a GPU, named by WARPLOOM_TEST_DEVICE"]
fn the_same_source_is_right_on_a_real_device() -> Result<()> {
    run(&std::env::var("WARPLOOM_TEST_DEVICE").unwrap().parse()?, 512, 0).map(drop)
}
