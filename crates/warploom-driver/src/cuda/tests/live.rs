//! What only the real driver can confirm.

use warploom_core::DType;
use warploom_kernel::{Space, Type};

use super::*;

#[test]
#[ignore = "needs a CUDA device"]
fn a_whole_gpu_takes_the_clusters_of_its_architecture() {
    let target = Cuda::open(Driver::get().unwrap(), 0).unwrap().target;
    assert_eq!(target.hardware.max_cluster, Target::named(&target.name).unwrap().hardware.max_cluster);
}

#[test]
#[ignore = "needs a CUDA device"]
fn without_its_pools_a_device_still_keeps_each_launch_s_scratch_memory_apart() {
    const WORDS: u32 = 1 << 20;
    let driver = Driver::get().unwrap();
    let mut cuda = Cuda::open(driver, 0).unwrap();
    let memory = Memory::new(cuda.context, device_at(driver, 0).unwrap(), false).unwrap();
    cuda.pool = Pool::new(memory, cuda.description.memory_bytes).unwrap();
    // Each word goes to scratch memory, and comes back one larger.
    let copy = |to_scratch: bool| {
        let k = Builder::new("copy", &cuda.target, 256);
        let own = ((k.block() * 256 + k.thread()) * 4).to(Type::I64);
        let (tensor, scratch) = (k.tensor(0) + own, k.pointer(warploom_kernel::Buffer::Scratch) + own);
        let (from, to) = if to_scratch { (tensor, scratch) } else { (scratch, tensor) };
        k.store(
            Space::Global,
            DType::U32,
            to,
            k.load(Space::Global, DType::U32, from, true) + u32::from(to_scratch),
            true,
        );
        k.finish(WORDS / 256).unwrap()
    };
    let program = Program { launches: vec![copy(true), copy(false)], scratch_bytes: 4 * u64::from(WORDS) };
    let program = Loaded::new(&cuda, &program).unwrap();
    let count_from = |first: u32| {
        let (stream, mut bytes) = (Stream::PER_THREAD, first.to_le_bytes().repeat(WORDS as usize));
        let tensor = Allocation::new(&cuda, bytes.len() as u64, stream).unwrap();
        // SAFETY: the copies and the kernels keep within the tensor and the scratch memory.
        unsafe {
            cuda.upload(tensor.address(), &bytes, stream).unwrap();
            (0..300).for_each(|_| program.launch(&[tensor.address()], &[], None, stream).unwrap());
            cuda.download(tensor.address(), &mut bytes, stream).unwrap();
        }
        assert!(bytes == (first + 300).to_le_bytes().repeat(WORDS as usize));
    };
    std::thread::scope(|scope| _ = [0, 1000, 2000].map(|first| scope.spawn(move || count_from(first))));
    assert_eq!(cuda.allocated_bytes(), Ok(Some(0)));
}
