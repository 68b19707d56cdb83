//! Cooperative matrices, `wgmma` and TMA in kernels of an author's own.

use warploom::DType::{self, BF16, F16, F32, F64, I8, TF32, U8};
use warploom::kernel::Order::{ColumnMajor, RowMajor};
use warploom::kernel::Space::{Global, ReadOnly, Shared};
use warploom::kernel::{
    Arguments, Barrier, Builder, Capability, Fault, Kernel, MatrixShape, Order, Role, Type,
};
use warploom::{Device, ErrorKind, Matmul, Result, Target, Tensor};

/// Each matrix lies in the corner of a square of this side.
const SIDE: u32 = 64;
const ROLES: [Role; 3] = [Role::A, Role::B, Role::Accumulator];

fn real_device() -> Device {
    std::env::var("WARPLOOM_TEST_DEVICE").unwrap().parse().unwrap()
}

fn simulated(name: &str) -> Device {
    format!("sim:{name}").parse().unwrap()
}

/// The type in memory, and the rows and columns, of an operand.
fn operand(MatrixShape { dtype, m, n, k }: MatrixShape, role: Role) -> (DType, [u32; 2]) {
    let stored = if dtype == TF32 { F32 } else { dtype };
    let accumulator = match dtype {
        I8 => DType::I32,
        U8 => DType::U32,
        _ => F32,
    };
    [(stored, [m, k]), (stored, [k, n]), (accumulator, [m, n])][role as usize]
}

/// A small number that differs when the row and the column are exchanged. It is negative only where that is possible.
fn number(shape: MatrixShape, role: Role, row: u32, column: u32) -> f64 {
    f64::from((3 * row + 7 * column + role as u32) % 11) - if shape.dtype == U8 { 0.0 } else { 4.0 }
}

/// A square with `element(row, column)` in its corner of `[rows, columns]`, and 99 elsewhere.
fn square([rows, columns]: [u32; 2], order: Order, element: impl Fn(u32, u32) -> f64) -> Vec<f64> {
    let at = |index: u32| {
        if order == RowMajor { (index / SIDE, index % SIDE) } else { (index % SIDE, index / SIDE) }
    };
    (0..SIDE * SIDE)
        .map(at)
        .map(|(row, column)| if row < rows && column < columns { element(row, column) } else { 99.0 })
        .collect()
}

/// Loads A, B and C in `order`, by way of shared memory if `is_staged`, and computes `3 (a + 1) b + c + 2 c`. It stores
/// that, `a + 1` and B in the other order, and where it can, adds each element's coordinates first.
fn every_operation(
    target: &Target,
    shape: MatrixShape,
    order: Order,
    is_staged: bool,
) -> Result<(Kernel, bool)> {
    let mut has_coordinates = false;
    let kernel = Kernel::build("every_operation", target, 1, target.warp_size(), |k| {
        let stride = |role| k.argument(SIDE * operand(shape, role).0.bytes());
        let bytes = |role| SIDE * SIDE * operand(shape, role).0.bytes();
        let tile = k.shared("tile", bytes(Role::Accumulator), 16);
        let [a, b, c] = ROLES.map(|role| {
            let (matrix, source) = (k.matrix(shape, role), k.tensor(role as usize));
            if is_staged {
                k.for_step(k.thread() * 16, bytes(role), 16 * k.warp_size(), |byte| {
                    let words = k.load_words(ReadOnly, source + byte.to(Type::I64), 16, true);
                    k.store_words(Shared, tile + byte, 16, &words, true);
                });
                k.barrier();
                matrix.load(Shared, tile, stride(role), order);
                k.barrier();
            } else {
                matrix.load(ReadOnly, source, stride(role), order);
            }
            matrix
        });
        let (ones, d) = (k.matrix(shape, Role::A), k.matrix(shape, Role::Accumulator));
        ones.fill(k.argument(1).to(Type::holding(shape.dtype)));
        a.zip_map(ones, |x, one| x + one);
        d.mul_add(a, b, c);
        k.for_range(0, k.argument(2), |_| d.accumulate(a, b));
        c.map(|x| x * 2);
        d.zip_map(c, |x, y| x + y);
        has_coordinates = d.has_known_layout();
        for (role, matrix) in ROLES.into_iter().zip([a, b, d]) {
            if has_coordinates {
                matrix.map_with_coordinates(|x, row, column| x + (row % 5 + column * 2 % 7).to(x.ty()));
            }
            let other = if order == RowMajor { ColumnMajor } else { RowMajor };
            matrix.store(Global, k.tensor(3 + role as usize), stride(role), other);
        }
    })?;
    Ok((kernel, has_coordinates))
}

fn check_every_operation(device: &Device, shape: MatrixShape, order: Order, is_staged: bool) -> Result<()> {
    let (kernel, has_coordinates) = every_operation(&device.target().unwrap(), shape, order, is_staged)?;
    let upload = |role, size, order| {
        let elements = square(size, order, |row, column| number(shape, role, row, column));
        Tensor::from_slice(&Device::cpu(), &elements, [elements.len()])?
            .to_dtype(operand(shape, role).0)?
            .to_device(device)
    };
    let [a, b, c] = ROLES.map(|role| upload(role, operand(shape, role).1, order).unwrap());
    let mut outputs = ROLES.map(|role| upload(role, [0, 0], order).unwrap());
    let arguments = Arguments::new().input("a", &a).input("b", &b).input("c", &c);
    // SAFETY: the simulated devices check this very kernel.
    unsafe { kernel.launch(outputs.iter_mut().fold(arguments, |all, output| all.output("out", output)))? };

    let given = |role, row, column| number(shape, role, row, column) + f64::from(role == Role::A);
    for (role, got) in ROLES.into_iter().zip(outputs) {
        let want = square(
            operand(shape, role).1,
            if order == RowMajor { ColumnMajor } else { RowMajor },
            |row, column| {
                let product =
                    || (0..shape.k).map(|k| given(Role::A, row, k) * given(Role::B, k, column)).sum::<f64>();
                let value = given(role, row, column);
                let value = if role == Role::Accumulator { 3.0 * (product() + value) } else { value };
                value + if has_coordinates { f64::from(row % 5 + column * 2 % 7) } else { 0.0 }
            },
        );
        let got = got.to_dtype(F64)?.to_vec::<f64>()?;
        assert!(got == want, "{role:?} of {shape} on {device}, {order:?}, staged: {is_staged}");
    }
    Ok(())
}

fn check_every_shape(device: &Device) -> Result<()> {
    let target = device.target().unwrap();
    let shapes = [F16, BF16, TF32, F32, I8, U8].map(|dtype| target.matrix_shapes(dtype)).concat();
    assert!(shapes.len() >= 2, "{device}");
    for shape in shapes {
        for (order, is_staged) in
            [(RowMajor, false), (RowMajor, true), (ColumnMajor, false), (ColumnMajor, true)]
        {
            check_every_operation(device, shape, order, is_staged)?;
        }
    }
    Ok(())
}

#[test]
fn every_shape_of_every_target_loads_fills_maps_multiplies_and_stores_in_either_order() -> Result<()> {
    Target::names().try_for_each(|name| check_every_shape(&simulated(name)))
}

#[test]
#[ignore = "needs a GPU, named by WARPLOOM_TEST_DEVICE"]
fn every_shape_of_a_real_device_does_too() -> Result<()> {
    check_every_shape(&real_device())
}

/// Misuses a target's first shape for f16, and gives the line that does.
type Misuse = fn(&Builder, MatrixShape) -> u32;

fn build(target: &Target, misuse: Misuse) -> (Result<Kernel>, u32) {
    let (shape, mut line) = (target.matrix_shapes(F16)[0], 0);
    (Kernel::build("misuse", target, 1, 2 * target.warp_size(), |k| line = misuse(k, shape)), line)
}

#[test]
#[rustfmt::skip]
fn a_mistake_that_shows_in_the_source_is_an_error_with_the_author_s_line() {
    use ErrorKind::{Invalid, Unsupported};
    let mistakes: [(ErrorKind, &str, Misuse); 11] = [
        (Unsupported, "has no matrix instruction 24x", |k, it| { k.matrix(MatrixShape { m: 24, ..it }, Role::A).fill(0); line!() }),
        (Unsupported, "it has none for i64", |k, it| { k.matrix(MatrixShape { dtype: DType::I64, ..it }, Role::B); line!() }),
        (Invalid, "stride of 40 bytes is not a multiple of 16", |k, it| { k.matrix(it, Role::A).load(Global, k.tensor(0), 40, RowMajor); line!() }),
        (Invalid, "stride of 136 bytes", |k, it| { k.matrix(it, Role::A).load(Global, k.tensor(0), k.argument(68) * 2, RowMajor); line!() }),
        (Invalid, "stride of 0", |k, it| { k.matrix(it, Role::A).store(Global, k.tensor(0), 0, RowMajor); line!() }),
        (Invalid, "only 5 of a warp's", |k, it| { k.when(k.thread().lt(k.warp_size() + 5), || k.matrix(it, Role::A).fill(0)); line!() }),
        (Invalid, "expected B of", |k, it| { let a = k.matrix(it, Role::A); k.matrix(it, Role::Accumulator).accumulate(a, a); line!() }),
        (Invalid, "only an accumulator", |k, it| { let a = k.matrix(it, Role::A); a.accumulate(a, k.matrix(it, Role::B)); line!() }),
        (Invalid, "expected f32, found u32", |k, it| { k.matrix(it, Role::Accumulator).map(|_| k.lane()); line!() }),
        (Invalid, "expected u32, found i64", |k, it| { k.matrix(it, Role::B).load(Shared, k.tensor(0), 64, RowMajor); line!() }),
        (Invalid, "a tile has 8 to 256 rows", |k, _| { k.tiles("odd", F16, [64, 24], 1); line!() }),
    ];
    for target in Target::names().map(|name| name.parse().unwrap()) {
        for (kind, words, misuse) in mistakes {
            let (kernel, line) = build(&target, misuse);
            let error = kernel.unwrap_err();
            let (text, place) = (error.to_string(), format!("{}:{line}:", file!()));
            assert!(error.kind() == kind && text.contains(words) && text.starts_with(&place), "{target}: {text}");
        }
    }
}

#[test]
#[rustfmt::skip]
fn a_mistake_that_shows_only_in_a_run_is_a_finding_with_the_author_s_line() {
    let faults: [(Fault, Misuse); 7] = [
        (Fault::Misaligned, |k, it| { k.matrix(it, Role::A).load(Global, k.tensor(0), k.scalar(0, Type::U32) + 64, RowMajor); line!() }),
        (Fault::Misaligned, |k, it| { k.matrix(it, Role::B).load(Global, k.tensor(0) + 8, 64, ColumnMajor); line!() }),
        (Fault::Divergence, |k, it| { k.matrix(it, Role::A).load(Global, k.tensor(0), k.lane() * 16, RowMajor); line!() }),
        (Fault::Divergence, |k, it| { k.when(k.lane().lt(k.scalar(0, Type::U32)), || k.matrix(it, Role::Accumulator).fill(0)); line!() }),
        (Fault::OutOfBounds, |k, it| { k.matrix(it, Role::A).load(Global, k.tensor(0), 1024, RowMajor); line!() }),
        (Fault::Uninitialised, |k, it| { k.when(k.warp().eq(0), || k.matrix(it, Role::Accumulator).store(Global, k.tensor(0), 64, RowMajor)); line!() }),
        (Fault::Race, |k, it| { let a = k.matrix(it, Role::A); a.fill(1); a.store(Global, k.tensor(0), 64, RowMajor); line!() }),
    ];
    let mut x = Tensor::zeros(&Device::cpu(), F16, [1024]).unwrap();
    for target in Target::names().map(|name| name.parse().unwrap()) {
        for (fault, misuse) in faults {
            let (kernel, line) = build(&target, misuse);
            let report = kernel.unwrap().check(Arguments::new().output("x", &mut x).scalar(8_u32)).unwrap();
            let (finding, at) = (&report.findings[0], report.findings[0].events[0].at);
            assert_eq!((finding.fault, at.file(), at.line()), (fault, file!(), line), "{target}: {finding}");
        }
    }
}

#[test]
fn what_only_some_targets_have_is_refused_on_the_others() {
    let refusal = |name: &str, misuse| build(&name.parse().unwrap(), misuse).0.unwrap_err();
    let coordinates: Misuse = |k, shape| {
        k.matrix(shape, Role::A).map_with_coordinates(|x, _, _| x);
        0
    };
    assert!(refusal("vulkan", coordinates).to_string().contains("driver knows which lane"));
    for target in Target::names().map(|name| name.parse::<Target>().unwrap()) {
        let kind = hopper_product(&target).map(drop).map_err(|why| why.kind());
        assert_eq!(
            kind,
            if target.has(Capability::AsyncMultiplies) { Ok(()) } else { Err(ErrorKind::Unsupported) }
        );
    }
}

/// `c = a * bᵀ` for `a` of 60 x 200 and `b` of 32 x 200, through TMA and `wgmma`. TMA pads the edges with zeros.
fn hopper_product(target: &Target) -> Result<Kernel> {
    Kernel::build("hopper", target, 1, 128, |k| {
        let (a, b) = (k.tiles("a", F16, [64, 64], 1), k.tiles("b", F16, [32, 64], 1));
        let (of_a, of_b) = (k.tile_map(0, [60, 200], 400, a), k.tile_map(1, [32, 200], 400, b));
        let (full, is_first) = (Barrier::at(k.shared("full", 8, 8)), k.thread().eq(0));
        k.when(is_first, || full.init(1));
        k.fence_barrier_init();
        let c = k.warpgroup_accumulator(F16, 32);
        c.fill(0.0);
        k.for_range(0, 4, |step| {
            k.barrier();
            k.when(is_first, || {
                full.arrive_expecting(a.bytes() + b.bytes());
                of_a.load(a, 0, step * 64, full);
                of_b.load(b, 0, step * 64, full);
            });
            full.wait(step % 2);
            k.fence_multiplies();
            c.accumulate_tiles(a, b);
            k.commit_multiplies();
            k.wait_multiplies(0);
        });
        let out = k.tiles("out", F32, [64, 32], 2).nth(1);
        c.map_with_coordinates(|x, row, column| {
            k.store(Shared, F32, out.address(row, column), x, true);
            x
        });
        k.fence_proxy();
        k.barrier();
        k.when(is_first, || {
            k.tile_map(2, [60, 32], 128, out).store(out, 0, 0);
            k.commit_stores();
            k.wait_stores(0);
        });
    })
}

fn check_hopper_product(device: &Device) -> Result<()> {
    let (a, b) = (Tensor::random(device, F16, [60, 200], 1)?, Tensor::random(device, F16, [32, 200], 2)?);
    let (kernel, mut c) = (hopper_product(&device.target().unwrap())?, Tensor::zeros(device, F32, [60, 32])?);
    let inputs = || Arguments::new().input("a", &a).input("b", &b);
    assert!(kernel.check(inputs()).unwrap_err().to_string().contains("uses tensor 2"));
    // SAFETY: the simulated device checks this very kernel.
    unsafe { kernel.launch(inputs().output("c", &mut c))? };
    Matmul::new(&a, b.t()).out_dtype(F32).check(&c).map(drop)
}

#[test]
fn wgmma_multiplies_the_tiles_that_tma_loads() -> Result<()> {
    check_hopper_product(&simulated("sm_90a"))
}

#[test]
#[ignore = "needs an H100"]
fn wgmma_does_so_on_hopper() -> Result<()> {
    check_hopper_product(&"cuda".parse()?)
}

#[test]
fn the_simulated_gfx90a_flushes_subnormal_f16_as_the_card_does_and_stays_within_the_bound() -> Result<()> {
    for (name, want) in [("gfx90a", 0.0), ("gfx942", 64.0 * 2_f32.powi(-20))] {
        let filled =
            |value| Tensor::from_slice(&simulated(name), &[warploom::f16::from_f32(value); 4096], [64, 64]);
        let (tiny, ones) = (filled(2_f32.powi(-20))?, filled(1.0)?);
        let product = Matmul::new(&tiny, &ones).out_dtype(F32).plan("atom=mfma".parse()?);
        let result = product.run()?;
        assert_eq!(result.to_vec::<f32>()?, [want; 4096]);
        product.check(&result)?;
    }
    Ok(())
}
