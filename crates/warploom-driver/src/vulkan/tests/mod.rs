//! The runtime and the SPIR-V emitter on a live device, with kernels that are no matrix products.

mod arithmetic;
mod facts;
mod matrices;

use std::sync::LazyLock;

use warploom_core::DType;
use warploom_kernel::{Buffer::Bound, Builder, Capability, Isa, Space, SpirvFeatures, Type};

use super::*;
use crate::{Allocation, Loaded};

const STREAM: Stream = Stream(0);

fn first_device() -> Vulkan {
    let adapters = Loader::get().and_then(Loader::adapters).unwrap();
    Vulkan::open(adapters.iter().flatten().next().expect("a usable device")).unwrap()
}

/// The first device, and the same as if it could not alias shared memory.
static DEVICES: LazyLock<[Vulkan; 2]> = LazyLock::new(|| {
    let mut plain = first_device();
    plain.target.isa = Isa::Spirv(SpirvFeatures { aliased_shared: false, ..plain.shared.context.features });
    [first_device(), plain]
});

/// The first device as if it lacked f16, and as if it could not promise subgroups as narrow as its warps.
static LESSER: LazyLock<Vulkan> = LazyLock::new(|| {
    let mut device = first_device();
    let target = &mut device.target;
    target.isa = Isa::Spirv(SpirvFeatures { wider_subgroups: true, ..device.shared.context.features });
    target.hardware.warp_size /= 2;
    target.capabilities.remove(&Capability::F16Conversions);
    device
});

fn uploaded<'a>(device: &'a Vulkan, bytes: &[u8]) -> Allocation<'a> {
    let memory = Allocation::new(device, bytes.len() as u64, STREAM).unwrap();
    // SAFETY: the allocation has that size.
    unsafe { device.upload(memory.address(), bytes, STREAM) }.unwrap();
    memory
}

fn downloaded(device: &Vulkan, address: u64, count: usize) -> Vec<u8> {
    let mut bytes = vec![0; count];
    // SAFETY: this back end checks the range.
    unsafe { device.download(address, &mut bytes, STREAM) }.unwrap();
    bytes
}

/// What the launches leave in buffer 1, which starts as 0xEE, when buffer 0 holds the input.
fn run(device: &Vulkan, launches: Vec<Launch>, input: &[u8], output_bytes: usize) -> Vec<u8> {
    let buffers = [uploaded(device, input), uploaded(device, &vec![0xEE; output_bytes])];
    let program = Loaded::new(device, &Program { launches, scratch_bytes: 0 }).unwrap();
    // SAFETY: each test's kernels stay within the sizes that it gives.
    unsafe { program.launch(&buffers.each_ref().map(Allocation::address), &[], None, STREAM) }.unwrap();
    drop(program);
    downloaded(device, buffers[1].address(), output_bytes)
}

fn words(bytes: &[u8]) -> Vec<u32> {
    bytes.as_chunks().0.iter().map(|&word| u32::from_le_bytes(word)).collect()
}

fn pattern(count: usize) -> Vec<u8> {
    (0..count).map(|index| (index % 251) as u8 + 1).collect()
}

#[test]
#[ignore = "needs a Vulkan device"]
fn copies_start_at_any_byte_and_may_exceed_the_staging_buffer() {
    let (device, mut want) = (&DEVICES[0], pattern(STAGING_BYTES + 1001));
    let memory = uploaded(device, &want);
    assert_eq!(memory.address() % 256, 0);
    // SAFETY: both ranges lie in the allocation.
    unsafe {
        device.clear(memory.address(), 8, STREAM).unwrap();
        device.upload(memory.address() + 5, &[7; 2], STREAM).unwrap();
    }
    want[..8].copy_from_slice(&[0, 0, 0, 0, 0, 7, 7, 0]);
    assert!(downloaded(device, memory.address() + 3, want.len() - 3) == want[3..]);
}

#[test]
#[ignore = "needs a Vulkan device"]
fn an_impossible_allocation_is_refused_with_the_limit_and_harms_nothing() {
    let device = &DEVICES[0];
    let (memory, one_buffer) = (device.description.memory_bytes, device.shared.context.max_buffer);
    let error = device.allocate(u64::MAX, STREAM).unwrap_err();
    assert!(
        error.kind() == ErrorKind::OutOfMemory && error.to_string().contains(&memory.to_string()),
        "{error}"
    );
    let error = device.allocate(memory.min(one_buffer) + 1, STREAM).unwrap_err();
    assert_eq!(
        error.kind(),
        if one_buffer < memory { ErrorKind::Unsupported } else { ErrorKind::OutOfMemory }
    );
    assert_eq!(downloaded(device, uploaded(device, &[9]).address(), 1), [9]);
}

#[test]
#[ignore = "needs a Vulkan device"]
fn accesses_of_every_size_pass_through_shared_memory_and_obey_their_masks() {
    const THREADS: u32 = 128;
    for (device, bytes) in DEVICES.iter().flat_map(|device| [1, 2, 4, 8, 16].map(|bytes| (device, bytes))) {
        let k = Builder::new("reverse", &device.target, THREADS);
        let (thread, size) = (k.thread(), THREADS * bytes);
        let (_before, tile) = (k.shared("before", 48, 16), k.shared("tile", size, 16));
        let own = (thread * bytes).to(Type::I64);
        let loaded = k.load_words(Space::ReadOnly, k.pointer(Bound(0)) + own, bytes, (thread % 3).ne(0));
        // The address without its constant part lies below zero.
        k.store_words(Space::Shared, tile + (size - bytes) - thread * bytes, bytes, &loaded, true);
        k.barrier();
        k.for_step(thread, size, THREADS, |byte| {
            let number = k.load(Space::Shared, DType::U8, tile + byte, true);
            k.store(Space::Global, DType::U8, k.pointer(Bound(1)) + byte.to(Type::I64), number, true);
        });
        let again = k.load_words(Space::Shared, tile + thread * bytes, bytes, true);
        k.store_words(Space::Global, k.pointer(Bound(1)) + own + size, bytes, &again, thread.lt(THREADS - 1));

        let mut input = pattern(size as usize);
        let got = run(device, vec![k.finish(1).unwrap()], &input, 2 * size as usize);
        input.chunks_mut(bytes as usize).step_by(3).for_each(|masked| masked.fill(0));
        let mut want = input.rchunks(bytes as usize).collect::<Vec<_>>().concat().repeat(2);
        want[(2 * size - bytes) as usize..].fill(0xEE);
        assert_eq!(got, want, "{bytes} bytes, {:?}", device.target.isa);
    }
}

#[test]
#[ignore = "needs a Vulkan device"]
fn lanes_and_warps_agree_with_the_thread_index_through_loops_and_atomics() {
    [&DEVICES[0], &*LESSER].into_iter().for_each(lanes_and_warps_agree_on);
}

fn lanes_and_warps_agree_on(device: &Vulkan) {
    let lanes = device.target.hardware.warp_size;
    let k = Builder::new("lanes", &device.target, 4 * lanes);
    let (counter, count) = (k.shared("counter", 4, 4), k.variable(Type::U32, 0));
    k.store(Space::Shared, DType::U32, counter, count.get(), k.thread().eq(0));
    k.barrier();
    let (neighbour, warp) = (k.shuffle(k.thread(), k.lane() ^ 1), k.warp());
    k.while_loop(
        || count.get().lt(k.thread() % 5),
        || k.if_else(k.thread().lt(7), || count.set(count.get() + 1), || count.set(count.get() + 4)),
    );
    k.atomic_add(Space::Shared, counter, 3);
    k.warp_barrier();
    k.barrier();
    let row = [neighbour, warp, count.get(), k.load(Space::Shared, DType::U32, counter, true)];
    k.store_words(Space::Global, k.pointer(Bound(1)) + (k.thread() * 16).to(Type::I64), 16, &row, true);

    let got = words(&run(device, vec![k.finish(1).unwrap()], &[0], 64 * lanes as usize));
    let row = |thread: u32| {
        [
            thread ^ 1,
            thread / lanes,
            (thread % 5).next_multiple_of(if thread < 7 { 1 } else { 4 }),
            12 * lanes,
        ]
    };
    assert_eq!(got, (0..4 * lanes).flat_map(row).collect::<Vec<_>>());
}

#[test]
#[ignore = "needs a Vulkan device"]
fn a_launch_sees_the_one_before_it_whatever_its_grid_and_its_arguments() {
    const BLOCKS: u32 = 2 * 65535 + 3;
    let device = &DEVICES[0];
    let launch = |arguments: u32, first: u32| {
        let k = Builder::new("count", &device.target, device.target.hardware.warp_size);
        let pair =
            |index| k.argument(first + index) + (k.wide_argument(i64::from(index) << 32) >> 32).to(Type::U32);
        let addend = (0..arguments / 2).map(pair).fold(k.block() + k.blocks(), |sum, pair| sum + pair);
        let own = k.pointer(Bound(1)) + (k.block() * 4).to(Type::I64);
        k.when(k.thread().eq(0), || _ = k.atomic_add(Space::Global, own, addend));
        k.finish(BLOCKS).unwrap()
    };
    let launches = vec![launch(2, 1), launch(200, 10), launch(200, 1000)];
    let got = words(&run(device, launches, &[0], 4 * BLOCKS as usize));
    let constant = 0xEEEE_EEEE + 3 * BLOCKS + 1 + 100 * (10 + 1000) + 4 * (0..100).sum::<u32>();
    assert!(got.into_iter().eq((0..BLOCKS).map(|block| constant + 3 * block)));
}

#[test]
#[ignore = "needs a Vulkan device"]
fn timing_survives_a_wait_or_a_failure_in_its_work() {
    let device = &DEVICES[0];
    let mut wait = || {
        drop(uploaded(device, &pattern(1 << 20)));
        Ok(())
    };
    assert_eq!(device.time(STREAM, &mut || Err(error!(Io, "no"))), Err(error!(Io, "no")));
    assert!(device.time(STREAM, &mut wait).unwrap() > Duration::ZERO);
}

#[test]
#[ignore = "needs a Vulkan device"]
fn every_f16_widens_and_narrows_again_to_itself_with_or_without_the_device_s_help() {
    let halves: Vec<_> =
        (0..=u16::MAX).filter(|half| half & 0x7FFF <= 0x7C00).flat_map(u16::to_le_bytes).collect();
    for device in [&DEVICES[0], &*LESSER] {
        let k = Builder::new("halves", &device.target, 64);
        let own = (k.block() * 64 + k.thread()) * 2;
        let (inside, own) = (own.lt(halves.len() as u32), own.to(Type::I64));
        let number = k.load(Space::ReadOnly, DType::F16, k.tensor(0) + own, inside);
        k.store(Space::Global, DType::F16, k.tensor(1) + own, number * 4.0 * 0.25, inside);
        assert!(run(device, vec![k.finish(1024).unwrap()], &halves, halves.len()) == halves);
    }
}

#[test]
#[ignore = "needs a Vulkan device"]
fn long_work_goes_in_many_submissions_even_while_it_is_timed() {
    let device = &first_device();
    let (blocks, submitted) =
        (64 * device.target.hardware.sm_count, || lock(&device.shared.state).queue.submitted);
    let k = Builder::new("long", &device.target, device.target.hardware.warp_size);
    let sum = k.variable(Type::U32, k.block());
    k.for_range(0, k.argument(100), |index| sum.set(sum.get() + index));
    k.store(
        Space::Global,
        DType::U32,
        k.tensor(1) + (k.block() * 4).to(Type::I64),
        sum.get(),
        k.thread().eq(0),
    );
    let launch = k.finish(blocks).unwrap();
    let time = launch.block_time(&device.target.hardware, |_| 100) * blocks;

    // A limit of a sixteenth of the launch, and then of two and a half launches.
    for (limit, launches, least) in [(time / 16, 1, 16), (time * 5 / 2, 40, 20)] {
        lock(&device.shared.state).queue.batch_limit = limit;
        let (before, mut got) = (submitted(), Vec::new());
        let mut work = || {
            got = words(&run(device, vec![launch.clone(); launches], &[0], 4 * blocks as usize));
            Ok(())
        };
        device.time(STREAM, &mut work).unwrap();
        assert!((least..least + 8).contains(&(submitted() - before)), "{}", submitted() - before);
        assert!(got.into_iter().eq((0..blocks).map(|block| block + 4950)));
    }
}

#[test]
#[ignore = "needs a Vulkan device"]
fn a_large_buffer_that_was_released_goes_back_at_the_next_wait() {
    let device = &first_device();
    let held = || lock(&device.shared.context.allocator).generate_report().total_allocated_bytes;
    let before = held();
    drop(
        Allocation::new(device, crate::pool::idle_limit(device.description.memory_bytes) + 1, STREAM)
            .unwrap(),
    );
    assert!(held() > before);
    device.synchronize(STREAM).unwrap();
    assert_eq!(held(), before);
}
