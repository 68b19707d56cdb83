//! The tutorial in the manual's page on kernels, whose every snippet is a part of this file or of an example.

use warploom::kernel::{Arguments, Fault, Kernel, Space, Type};
use warploom::{DType, Device, Matmul, Result, Target, Tensor};

/// `c = a * bᵀ` for square matrices of f32, whose size is a multiple of 32.
fn tiled(target: &Target, size: u32, pitch: u32, is_fixed: bool) -> Result<Kernel> {
    Kernel::build("tiled", target, (size / 32).pow(2), 1024, |k| {
        let (size, y, x) = (k.argument(size), k.thread() / 32, k.thread() % 32);
        let (top, left) = (k.block() / (size / 32) * 32, k.block() % (size / 32) * 32);
        let (tile_a, tile_b) = (k.shared("tile_a", 32 * pitch * 4, 4), k.shared("tile_b", 32 * pitch * 4, 4));
        let global = |tensor, row, column| k.tensor(tensor) + (size * row + column).to(Type::I64) * 4;

        let sum = k.variable(Type::F32, 0.0);
        k.for_step(0, size, 32, |depth| {
            let a = k.load(Space::Global, DType::F32, global(0, top + y, depth + x), true);
            let b = k.load(Space::Global, DType::F32, global(1, left + y, depth + x), true);
            k.store(Space::Shared, DType::F32, tile_a + (y * pitch + x) * 4, a, true);
            k.store(Space::Shared, DType::F32, tile_b + (y * pitch + x) * 4, b, true);
            k.barrier();
            for term in 0..32 {
                let a = k.load(Space::Shared, DType::F32, tile_a + (y * pitch + term) * 4, true);
                let b = k.load(Space::Shared, DType::F32, tile_b + (x * pitch + term) * 4, true);
                sum.set(a.mul_add(b, sum.get()));
            }
            if is_fixed {
                k.barrier();
            }
        });
        k.store(Space::Global, DType::F32, global(2, top + y, left + x), sum.get(), true);
    })
}

#[test]
fn the_tutorial_finds_a_race_and_a_bank_conflict() -> Result<()> {
    let (cpu, target) = (Device::cpu(), "sm_80".parse()?);
    let a = Tensor::random(&cpu, DType::F32, [64, 64], 1)?;
    let b = Tensor::random(&cpu, DType::F32, [64, 64], 2)?;
    let mut c = Tensor::zeros(&cpu, DType::F32, [64, 64])?;
    let mut check =
        |kernel: &Kernel| kernel.check(Arguments::new().input("a", &a).input("b", &b).output("c", &mut c));

    let report = check(&tiled(&target, 64, 32, false)?)?;
    assert_eq!(report.findings[0].fault, Fault::Race);
    println!("{}", report.findings[0]);
    expect_in_manual(&report.findings[0].to_string().replace(file!(), "tutorial.rs"));

    let report = check(&tiled(&target, 64, 32, true)?)?;
    assert!(report.findings.is_empty());
    let worst = report.traffic.iter().max_by_key(|line| line.bank_conflicts).unwrap();
    assert_eq!(worst.bank_conflicts, 31 * worst.shared_requests);

    let padded = tiled(&target, 64, 33, true)?;
    assert_eq!(check(&padded)?.bank_conflicts(), 0);
    Matmul::new(&a, b.t()).check(&c)?;

    let ptx = String::from_utf8(padded.emit()?.code).unwrap();
    assert_eq!((ptx.matches("bar.sync").count(), ptx.matches("fma.rn.f32").count()), (2, 32));

    let device = Device::open("sim:sm_80")?; // Or "cuda", "vulkan" or "hip".
    let (a, b) = (a.to_device(&device)?, b.to_device(&device)?);
    let mut c = Tensor::zeros(&device, DType::F32, [64, 64])?;
    let kernel = tiled(&device.target().unwrap(), 64, 33, true)?;
    // SAFETY: the checker has found nothing in this kernel with tensors like these.
    unsafe { kernel.launch(Arguments::new().input("a", &a).input("b", &b).output("c", &mut c))? };
    Matmul::new(&a, b.t()).check(&c)?;
    Ok(())
}

const MANUAL: &str = include_str!("../../../../docs/kernels.md");

fn words(text: &str) -> String {
    text.split_whitespace().collect::<Vec<_>>().join(" ")
}

#[track_caller]
fn expect_in_manual(text: &str) {
    assert!(words(MANUAL).contains(&words(text)), "the manual lacks\n{text}");
}

#[test]
fn the_manual_s_snippets_are_those_that_run_here() {
    let source = words(concat!(include_str!("tutorial.rs"), include_str!("../../examples/tensor_cores.rs")));
    let snippets: Vec<_> = MANUAL.split("```").filter_map(|block| block.strip_prefix("rust")).collect();
    assert_eq!(snippets.len(), 7);
    snippets.iter().for_each(|snippet| assert!(source.contains(&words(snippet)), "{snippet}"));
}
