//! Threads and accumulate steps, on a simulated GPU.

use warploom::kernel::{Accumulate, Builder, Space, Type, Value};
use warploom::{DType, Device, Matmul, Tensor};

#[test]
fn threads_on_one_device_get_their_own_results_and_leave_no_memory_behind() {
    // No other test here opens this target.
    let device = Device::open("sim:sm_89").unwrap();
    let product = |value: f32, plan: &str| {
        let a = Tensor::from_slice(&device, &[value; 4 * 256], [4, 256])?;
        Matmul::new(&a, a.t()).plan(plan.parse()?).run()?.to_vec::<f32>()
    };
    std::thread::scope(|scope| {
        for value in 1..=8 {
            scope.spawn(move || {
                assert_eq!(product(value as f32, "split=2").unwrap(), [(256 * value * value) as f32; 16]);
                assert!(product(1.0, "atom=wgmma").is_err());
            });
        }
    });
    assert_eq!(device.allocated_bytes().unwrap(), Some(0));
}

struct Meddling(fn(Value));

impl Accumulate for Meddling {
    fn identity<'k>(&self, k: &'k Builder, ty: Type) -> Value<'k> {
        k.constant(ty, 0)
    }

    fn step<'k>(&self, sum: Value<'k>, a: Value<'k>, b: Value<'k>) -> Value<'k> {
        self.0(a);
        sum.max(a * b)
    }
}

#[test]
fn an_accumulate_step_may_only_compute() {
    let a = Tensor::from_slice(&Device::open("sim:sm_80").unwrap(), &[1.0_f32, -3.0, 2.0], [3]).unwrap();
    let run = |meddle| Matmul::new(&a, &a).accumulate(Meddling(meddle)).run();
    assert_eq!(run(|_| ()).unwrap().to_vec::<f32>().unwrap(), [9.0]);
    let meddlers: [fn(Value); 4] = [
        |a| {
            a.builder().when(a.gt(0.0), || {
                a.builder().store(Space::Global, DType::F32, a.bitcast(Type::U32).to(Type::I64), a, true)
            })
        },
        |a| a.builder().barrier(),
        |a| _ = a.builder().tensor(9),
        |a| a.builder().set_cluster(2),
    ];
    for meddle in meddlers {
        let refusal = run(meddle).unwrap_err();
        assert!(refusal.to_string().contains("may only compute"), "{refusal}");
    }
}
