//! Streams and graphs, on a CUDA device whose streams another library owns.

use std::ffi::c_void;
use std::mem::zeroed;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, MutexGuard};

use cudarc::driver::sys::{self, CUgraphInstantiate_flags, CUstreamCaptureMode};
use cudarc::driver::{CudaContext, CudaGraph, CudaStream};
use warploom::{DType, Device, Matmul, Tensor, TensorView, bf16};

/// The handle of each thread's own stream.
const PER_THREAD: *mut c_void = std::ptr::without_provenance_mut(2);

struct Cuda {
    context: Arc<CudaContext>,
    device: Device,
    _alone: MutexGuard<'static, ()>,
}

impl Cuda {
    fn open() -> Self {
        let (_alone, device) = (crate::alone(), Device::open("cuda:0").unwrap());
        Self { context: CudaContext::new(0).unwrap(), device, _alone }
    }

    fn side_stream(&self) -> Side {
        let stream = self.context.new_stream().unwrap();
        // SAFETY: each test declares its streams before their tensors, and waits before it changes stream.
        Side { device: unsafe { self.device.with_stream(stream.cu_stream().cast()) }, stream }
    }
}

struct Side {
    device: Device,
    stream: Arc<CudaStream>,
}

impl Side {
    /// Capturing in the strictest mode fails on any synchronisation, and any work on the default stream.
    fn capture(&self, work: impl FnOnce() -> warploom::Result<()>) -> CudaGraph {
        self.device.synchronize().unwrap();
        self.stream.begin_capture(CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_GLOBAL).unwrap();
        let result = work();
        let graph =
            self.stream.end_capture(CUgraphInstantiate_flags::CUDA_GRAPH_INSTANTIATE_FLAG_USE_NODE_PRIORITY);
        result.unwrap();
        graph.unwrap().expect("the stream was given work")
    }
}

fn filled(device: &Device, value: f32, [rows, columns]: [usize; 2]) -> Tensor {
    Tensor::from_slice(device, &vec![bf16::from_f32(value); rows * columns], [rows, columns]).unwrap()
}

fn refill(tensor: &mut Tensor, value: f32) {
    let count = tensor.shape().iter().product();
    tensor.view_mut().copy_from_slice(&vec![bf16::from_f32(value); count]).unwrap();
}

fn zeros(device: &Device, shape: [usize; 2]) -> Tensor {
    Tensor::zeros(device, DType::F32, shape).unwrap()
}

#[track_caller]
fn assert_all(tensor: &Tensor, want: f32) {
    assert_eq!(tensor.to_vec::<f32>().unwrap().into_iter().find(|&got| got != want), None, "want {want}");
}

/// A product whose partial accumulators are reduced in scratch memory.
fn split<'a>(a: impl Into<TensorView<'a>>, b: &'a Tensor) -> Matmul<'a> {
    Matmul::new(a, b).out_dtype(DType::F32).plan("atom=mma,split=4,reduce=global".parse().unwrap())
}

fn usual<'a>(a: impl Into<TensorView<'a>>, b: &'a Tensor) -> Matmul<'a> {
    Matmul::new(a, b).out_dtype(DType::F32)
}

#[test]
#[ignore = "needs a CUDA device"]
fn a_cold_launch_is_captured_from_the_callers_stream() {
    let cuda = Cuda::open();
    let side = cuda.side_stream();
    // The odd sizes are repacked in scratch memory.
    for [m, n, k] in [[64, 64, 64], [1, 128, 16384], [1023, 1025, 1027]] {
        let (mut a, b) = (filled(&side.device, 1.0, [m, k]), filled(&side.device, 1.0, [k, n]));
        let mut output = zeros(&side.device, [m, n]);
        // No other test has this epilogue, so the kernel is compiled during the capture.
        let graph = side.capture(|| {
            usual(&a, &b).alpha(-1.0).add(a.view().narrow(1, 0..1)?).beta(2.0).run_into(&mut output)
        });
        assert_all(&output, 0.0);
        refill(&mut a, 2.0);
        graph.launch().unwrap();
        assert_all(&output, 4.0 - 2.0 * k as f32);
    }
}

#[test]
#[ignore = "needs a CUDA device"]
fn a_captured_call_gives_the_bits_of_an_eager_one_even_with_a_kernel_of_its_own() {
    let cuda = Cuda::open();
    let side = cuda.side_stream();
    let random = |shape| Tensor::random(&side.device, DType::BF16, shape, 1).unwrap();
    let (weight, mut changed) = (random([4096, 1024]), 0);
    for m in (300..2000).step_by(200) {
        let (a, mut output) = (random([m, 1024]), random([m, 4096]));
        let product = Matmul::new(&a, weight.t());
        let (eager, shared) = (product.run().unwrap(), product.running_plan().unwrap());
        side.capture(|| product.run_into(&mut output)).launch().unwrap();
        assert!(output.view().to_bytes().unwrap() == eager.view().to_bytes().unwrap(), "{m} rows");
        changed += usize::from(product.running_plan().unwrap() != shared);
    }
    assert!(changed > 0, "every size stayed in the kernel set");
}

#[test]
#[ignore = "needs a CUDA device"]
fn a_graph_keeps_its_scratch_memory() {
    let cuda = Cuda::open();
    let (warm, side) = (cuda.side_stream(), cuda.side_stream());
    let operands = |device, value, m| (filled(device, value, [m, 16384]), filled(device, 1.0, [16384, 128]));
    let (a, b) = operands(&warm.device, 3.0, 1);
    assert_all(&split(&a, &b).run().unwrap(), 3.0 * 16384.0);

    let ((a, b), mut output) = (operands(&side.device, 1.0, 1), zeros(&side.device, [1, 128]));
    let graph = side.capture(|| split(&a, &b).run_into(&mut output));
    let (large, weight) = operands(&warm.device, 2.0, 512);
    for _ in 0..20 {
        let larger = split(&large, &weight).run().unwrap();
        output.view_mut().copy_from_slice(&[0.0_f32; 128]).unwrap();
        graph.launch().unwrap();
        assert_all(&output, 16384.0);
        assert_all(&larger, 32768.0);
    }
}

#[test]
#[ignore = "needs a CUDA device"]
fn streams_share_no_scratch_memory() {
    let cuda = Cuda::open();
    let sides = [cuda.side_stream(), cuda.side_stream()];
    // SAFETY: the per-thread stream always exists, and each tensor stays on the thread that made it.
    let per_thread = unsafe { cuda.device.with_stream(PER_THREAD) };
    let repeat = |device: &Device, value: f32| {
        let (a, b) = (filled(device, value, [1, 16384]), filled(device, 1.0, [16384, 128]));
        let products: Vec<_> = (0..1000)
            .flat_map(|_| [split(&a, &b), usual(&a, &b)])
            .map(|matmul| matmul.run().unwrap())
            .collect();
        products.iter().for_each(|product| assert_all(product, 16384.0 * value));
    };
    for [one, other] in [[&sides[0].device, &sides[1].device], [&per_thread, &per_thread]] {
        std::thread::scope(|scope| {
            scope.spawn(|| repeat(one, 1.0));
            scope.spawn(|| repeat(other, 2.0));
        });
    }
}

#[test]
#[ignore = "needs a CUDA device"]
fn scratch_memory_may_come_from_the_caller() {
    let cuda = Cuda::open();
    let (a, b) = (filled(&cuda.device, 1.0, [1, 16384]), filled(&cuda.device, 1.0, [16384, 128]));
    let (scratch, asked) = (zeros(&cuda.device, [1024, 1024]), AtomicUsize::new(0));
    let allocate = |bytes| {
        assert!(bytes <= 4 << 20 && asked.swap(bytes, Relaxed) == 0);
        Ok(scratch.view().as_ptr().cast_mut())
    };
    // SAFETY: the allocation is large enough, and serves this one launch.
    assert_all(&unsafe { split(&a, &b).scratch_from(&allocate) }.run().unwrap(), 16384.0);
    let used = scratch.to_bytes().unwrap().iter().rposition(|&byte| byte != 0);
    assert!(used.is_some_and(|last| last < asked.load(Relaxed)), "{used:?} of {asked:?} bytes");
}

#[test]
#[ignore = "needs a CUDA device"]
fn a_chain_of_products_on_one_stream_runs_in_order() {
    let cuda = Cuda::open();
    let side = cuda.side_stream();
    // Each step doubles or halves what the last one wrote, while its own kernel may already have started.
    let weights = [2.0, 0.5].map(|factor| filled(&side.device, factor / 2048.0, [2048, 2048]));
    for m in [1, 256] {
        let (mut x, mut y) =
            (filled(&side.device, 1.0, [m, 2048]), filled(&side.device, f32::NAN, [m, 2048]));
        for step in 0..201 {
            Matmul::new(&x, weights[step % 2].t()).constant_weight(true).run_into(&mut y).unwrap();
            std::mem::swap(&mut x, &mut y);
        }
        assert_all(&x.to_dtype(DType::F32).unwrap(), 2.0);
    }
}

#[test]
#[ignore = "needs a CUDA device"]
fn a_prepared_call_is_captured_and_then_serves_other_tensors() {
    let cuda = Cuda::open();
    let side = cuda.side_stream();
    let [a, other, b] = [1.0, 3.0, 1.0].map(|value| filled(&side.device, value, [256, 256]));
    let [mut captured, mut direct] = [(); 2].map(|()| zeros(&side.device, [256, 256]));
    let prepared = usual(&a, &b).prepare().unwrap();
    let graph = side.capture(|| prepared.launch(&a, &b, &[], &mut captured));
    prepared.launch(&other, &b, &[], &mut direct).unwrap();
    drop(prepared);
    graph.launch().unwrap();
    assert_all(&captured, 256.0);
    assert_all(&direct, 768.0);
}

#[test]
#[ignore = "needs a CUDA device"]
fn the_device_goes_on_after_its_memory_runs_out() {
    let cuda = Cuda::open();
    let held = || cuda.device.synchronize().and_then(|()| cuda.device.allocated_bytes()).unwrap();
    let (one, before) = (filled(&cuda.device, 1.0, [1, 1]), held());
    let spread = |shape: [usize; 2]| one.view().as_strided(shape, [0, 0], 0).unwrap();
    let refusal = Matmul::new(spread([1 << 20, 8]), spread([8, 1 << 20])).run().unwrap_err();
    assert_eq!(refusal.kind(), warploom::ErrorKind::OutOfMemory, "{refusal}");
    assert_all(&split(spread([1, 4096]), &filled(&cuda.device, 1.0, [4096, 8])).run().unwrap(), 4096.0);
    assert_eq!(held(), before);
}

#[test]
#[ignore = "needs a CUDA device"]
fn the_device_goes_on_after_a_kernel_fails_to_compile() {
    let cuda = Cuda::open();
    for (version, body, cause) in [("7.0", "frobnicate;", "frobnicate"), ("99.0", "ret;", "Update")] {
        let ptx = format!(".version {version}\n.target sm_75\n.address_size 64\n.entry k() {{ {body} }}");
        let message = warploom_driver::precompile_ptx(0, ptx.into()).unwrap_err().to_string();
        assert!(message.contains(cause) && !message.contains('\n'), "{message}");
    }
    let ones = filled(&cuda.device, 1.0, [24, 24]);
    assert_all(&usual(&ones, &ones).run().unwrap(), 24.0);
}

#[test]
#[ignore = "needs a CUDA device"]
fn a_capture_refuses_a_new_tensor_and_outlives_an_old_one_s_drop() {
    let cuda = Cuda::open();
    let side = cuda.side_stream();
    let held = || side.device.synchronize().and_then(|()| side.device.allocated_bytes()).unwrap();
    let (ones, mut output) = (filled(&side.device, 1.0, [64, 64]), zeros(&side.device, [64, 64]));
    let before = held();
    let unused = zeros(&side.device, [1024, 1024]);
    let graph = side.capture(|| {
        let refusal = usual(&ones, &ones).run().unwrap_err();
        assert!(refusal.to_string().contains("Allocate the output before the capture"), "{refusal}");
        drop(unused);
        usual(&ones, &ones).run_into(&mut output)
    });
    (0..2).for_each(|_| graph.launch().unwrap());
    assert_all(&output, 64.0);
    assert_eq!(held(), before);
}

#[test]
#[ignore = "needs a CUDA device of 16 GiB that no other process uses"]
fn idle_memory_past_a_gibibyte_goes_back_to_the_device() {
    let cuda = Cuda::open();
    let free = || cuda.device.synchronize().map(|()| cuda.context.mem_get_info().unwrap().0).unwrap();
    let (_kept, before) = (zeros(&cuda.device, [1 << 15, 1 << 14]), free());
    drop(zeros(&cuda.device, [1 << 16, 1 << 15]));
    let taken = before.saturating_sub(free());
    // The driver maps memory in pieces of 32 MiB.
    assert!(taken <= (1 << 30) + (64 << 20), "{taken}");
}

#[test]
#[ignore = "needs a CUDA device and driver 550"]
fn the_default_stream_of_a_green_or_a_private_context_orders_a_product() {
    let cuda = Cuda::open();
    let (mut green, mut private) = (std::ptr::null_mut(), std::ptr::null_mut());
    // SAFETY: each call writes to locals of its types. The contexts are never destroyed.
    unsafe {
        let (mut all, mut some, mut rest) = (zeroed(), zeroed(), zeroed());
        let (mut groups, mut description, mut context) = (1, zeroed(), zeroed());
        sys::cuDeviceGetDevResource(0, &mut all, sys::CUdevResourceType::CU_DEV_RESOURCE_TYPE_SM)
            .result()
            .unwrap();
        sys::cuDevSmResourceSplitByCount(&mut some, &mut groups, &all, &mut rest, 0, 16).result().unwrap();
        sys::cuDevResourceGenerateDesc(&mut description, &mut some, 1).result().unwrap();
        sys::cuGreenCtxCreate(&mut context, description, 0, 1).result().unwrap();
        sys::cuCtxFromGreenCtx(&mut green, context).result().unwrap();
        sys::cuCtxCreate_v4(&mut private, std::ptr::null_mut(), 0, 0).result().unwrap();
        sys::cuCtxPopCurrent_v2(&mut zeroed()).result().unwrap();
    }
    for context in [green, private] {
        // SAFETY: the context is live.
        unsafe { sys::cuCtxPushCurrent_v2(context) }.result().unwrap();
        let (a, b) = (filled(&cuda.device, 0.0, [64, 16384]), filled(&cuda.device, 1.0, [16384, 128]));
        let (delay, mut output) = (zeros(&cuda.device, [1 << 14, 1 << 14]), zeros(&cuda.device, [64, 128]));
        for matmul in [split(&a, &b), usual(&a, &b)] {
            for value in [1.0, 2.0, 3.0] {
                let ([a, delay, result], mut first) =
                    ([&a, &delay, &output].map(|it| it.view().as_ptr() as u64), 0.0_f32);
                let stream = std::ptr::null_mut();
                // SAFETY: each range lies within its tensor, and the stream orders all the work.
                unsafe {
                    (0..20).for_each(|_| sys::cuMemsetD8Async(delay, 0, 1 << 30, stream).result().unwrap());
                    sys::cuMemsetD16Async(a, bf16::from_f32(value).to_bits(), 64 * 16384, stream)
                        .result()
                        .unwrap();
                    matmul.run_into(&mut output).unwrap();
                    sys::cuMemcpyDtoH_v2((&raw mut first).cast(), result, 4).result().unwrap();
                }
                assert_eq!(first, value * 16384.0);
            }
        }
        cuda.device.synchronize().unwrap();
        drop((a, b, delay, output));
        // SAFETY: it writes one handle.
        unsafe { sys::cuCtxPopCurrent_v2(&mut zeroed()) }.result().unwrap();
    }
}
