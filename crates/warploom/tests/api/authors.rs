//! Kernels of an author's own.

use warploom::kernel::{Arguments, Fault, Kernel, Space, Type};
use warploom::{DType, Device, ErrorKind, Target, Tensor, TensorView};

/// `y[i] = factor * x[63 - i]`, by way of shared memory.
fn reverse(target: &Target) -> Kernel {
    let kernel = Kernel::build("reverse", target, 1, 64, |k| {
        let (tile, own) = (k.shared("tile", 256, 4), k.thread() * 4);
        let value = k.load(Space::ReadOnly, DType::F32, k.tensor(0) + own.to(Type::I64), true);
        k.store(Space::Shared, DType::F32, tile + own, value, true);
        k.barrier();
        let value = k.load(Space::Shared, DType::F32, tile + 252 - own, true) * k.scalar(0, Type::F32);
        k.store(Space::Global, DType::F32, k.tensor(1) + own.to(Type::I64), value, true);
    });
    kernel.unwrap()
}

fn ramp(device: &Device) -> Tensor {
    Tensor::from_slice(device, &std::array::from_fn::<_, 64, _>(|index| index as f32), [64]).unwrap()
}

fn checks_and_launches_on(device: &Device) {
    let (kernel, x) = (reverse(&device.target().unwrap()), ramp(device));
    let (mut checked, mut launched) = (ramp(device), ramp(device));
    let arguments = |y| Arguments::new().input("x", &x).output("y", y).scalar(2.0_f32);
    assert_eq!(kernel.check(arguments(&mut checked)).unwrap().findings, []);
    // SAFETY: the checker has found nothing with arguments like these.
    unsafe { kernel.launch(arguments(&mut launched)) }.unwrap();
    let want: Vec<_> = (0..64).rev().map(|index| 2.0 * index as f32).collect();
    assert_eq!([checked.to_vec::<f32>().unwrap(), launched.to_vec().unwrap()], [&*want; 2]);
    assert!(!kernel.emit().unwrap().code.is_empty());
}

#[test]
fn one_kernel_serves_every_target() {
    Target::names().for_each(|name| checks_and_launches_on(&format!("sim:{name}").parse().unwrap()));
}

#[test]
#[ignore = "needs a GPU, named by WARPLOOM_TEST_DEVICE"]
fn the_same_kernel_runs_on_a_real_device() {
    checks_and_launches_on(&std::env::var("WARPLOOM_TEST_DEVICE").unwrap().parse().unwrap());
}

#[test]
fn findings_name_the_author_s_tensors_and_lines() {
    let (kernel, x, mut y) = (reverse(&"sm_80".parse().unwrap()), ramp(&Device::cpu()), ramp(&Device::cpu()));
    let mut first = |kernel: &Kernel, x: TensorView| {
        kernel
            .check(Arguments::new().input("x", x).output("y", &mut y).scalar(1.0_f32))
            .unwrap()
            .findings
            .remove(0)
    };
    let stray = first(&kernel, x.view().narrow(0, 0..60).unwrap());
    let event = &stray.events[0];
    assert_eq!((stray.fault, event.buffer.as_deref(), event.element), (Fault::OutOfBounds, Some("x"), 60));
    assert_eq!(event.at.file(), file!());
    assert_eq!(kernel.sync_points().len(), 1);
    assert_eq!(first(&kernel.without_sync(0).unwrap(), x.view()).fault, Fault::Race);
    assert_eq!(kernel.without_sync(1).unwrap_err().kind(), ErrorKind::Invalid);
}

#[test]
fn wrong_arguments_are_refused_before_anything_runs() {
    let device: Device = "sim:sm_80".parse().unwrap();
    let (kernel, x, mut y) = (reverse(&device.target().unwrap()), ramp(&device), ramp(&device));
    // SAFETY: each launch is refused.
    let refusal = |kernel: &Kernel, arguments| unsafe { kernel.launch(arguments) }.unwrap_err().to_string();
    let (mut host, mut other) = (ramp(&Device::cpu()), ramp(&device));
    let start = || Arguments::new().input("x", &x);
    assert!(refusal(&kernel, start().scalar(1.0_f32)).contains("uses tensor 1, but 1 are given"));
    assert!(
        refusal(&kernel, start().output("y", &mut y).scalar(1.0_f64))
            .contains("scalar 0 must be given, as f32")
    );
    assert!(refusal(&kernel, start().output("y", &mut host).scalar(1.0_f32)).contains("y is on cpu"));
    let foreign = reverse(&"gfx942".parse().unwrap());
    assert!(refusal(&foreign, start().output("y", &mut other).scalar(1.0_f32)).contains("built for gfx942"));
}

#[test]
fn a_grid_that_does_not_fit_is_refused() {
    let target = "sm_80".parse().unwrap();
    let mistake = Kernel::build("odd", &target, 1, 33, |_| {}).unwrap_err().to_string();
    assert!(mistake.starts_with(&format!("{}:{}", file!(), line!() - 1)), "{mistake}");
    let huge = Kernel::build("huge", &target, 1 << 30, 1024, |_| {}).unwrap();
    assert!(huge.check(Arguments::new()).unwrap_err().to_string().contains("Use a grid of 32768 blocks"));
}

#[test]
fn asking_for_a_tensor_a_scalar_or_an_argument_600_times_is_no_mistake() {
    for target in Target::names().map(|name| name.parse().unwrap()) {
        let kernel = Kernel::build("often", &target, 1, 64, |k| {
            for index in 0..600 {
                let value =
                    k.scalar(0, Type::U32) + k.argument(index % 3) + k.wide_argument(10).to(Type::U32);
                k.when(k.thread().eq(index % 64), || {
                    k.store(Space::Global, DType::U32, k.tensor(0) + 4 * index, value, true);
                });
            }
        });
        let (kernel, mut y) = (kernel.unwrap(), Tensor::zeros(&Device::cpu(), DType::U32, [600]).unwrap());
        assert_eq!(kernel.check(Arguments::new().output("y", &mut y).scalar(100_u32)).unwrap().findings, []);
        assert_eq!(y.as_slice::<u32>().unwrap(), [110, 111, 112].repeat(200));
        assert!(!kernel.emit().unwrap().code.is_empty());
    }
}

#[test]
fn writing_an_input_is_a_finding() {
    let (kernel, x) = (reverse(&"sm_80".parse().unwrap()), ramp(&Device::cpu()));
    let report = kernel.check(Arguments::new().input("x", &x).input("y", &x).scalar(1.0_f32)).unwrap();
    let finding = report.findings[0].to_string();
    assert!(finding.contains("an input is written") && finding.contains("store at y["), "{finding}");
}
