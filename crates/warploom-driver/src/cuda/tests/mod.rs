//! The back end on machines that we lack, and its failures, against a stand-in for the driver.

mod live;
mod stand_in;

use warploom_core::random::Random;
use warploom_kernel::{Builder, Capability};

use self::stand_in::{DRIVER, ELSEWHERE, GREEN, MEMORY_BYTES, Machine, PRIMARY, PRIVATE, machine};
use super::driver::{ERROR_INVALID_PTX, ERROR_UNSUPPORTED_PTX_VERSION};
use super::*;
use crate::{Allocation, Loaded};

const SIDE_STREAM: Stream = Stream(7);
const GIB: u64 = 1 << 30;

/// Opens the device of a fresh machine, which `change` has had its way with.
fn open(change: impl FnOnce(&mut Machine)) -> Result<Cuda> {
    machine(|m| {
        *m = Machine::default();
        (m.major, m.version, m.has_pools) = (8, 12_010, true);
        change(m);
    });
    Cuda::open(&DRIVER, 0)
}

/// Compiles and launches a kernel that has scratch memory.
fn run(cuda: &Cuda, scratch_bytes: u64, stream: Stream) -> Result<()> {
    let launches = vec![Builder::new("empty", &cuda.target, 32).finish(1)?];
    let program = Loaded::new(cuda, &Program { launches, scratch_bytes })?;
    // SAFETY: the kernel touches nothing.
    unsafe { program.launch(&[], &[], None, stream) }
}

#[test]
fn each_failure_names_its_cause_leaks_nothing_and_is_not_remembered() {
    let cuda = open(|_| {}).unwrap();
    let tensor = Allocation::new(&cuda, 8 * GIB, Stream(0)).unwrap();
    let held = || machine(|m| (m.allocations.len(), m.contexts.len()));
    for (compile, launch, scratch_bytes, kind, cause) in [
        (ERROR_INVALID_PTX, 0, 4096, ErrorKind::Internal, "(line 7: bad operand)"),
        (ERROR_UNSUPPORTED_PTX_VERSION, 0, 4096, ErrorKind::Device, "Update NVIDIA's driver"),
        (0, 0, 9 * GIB, ErrorKind::OutOfMemory, "cannot spare 9663676416 of its 17179869184 bytes"),
        (0, 719, 4096, ErrorKind::Device, "cuLaunchKernelEx failed with CUDA error 719"),
    ] {
        machine(|m| (m.compile, m.launch) = (compile, launch));
        let failure = run(&cuda, scratch_bytes, Stream(0)).unwrap_err();
        assert!(failure.kind() == kind && failure.to_string().contains(cause), "{failure:?}");
        assert_eq!(held(), (1, 0), "{failure}");
    }
    machine(|m| m.launch = 0);
    drop(tensor);
    assert_eq!((run(&cuda, 4096, Stream(0)), held()), (Ok(()), (0, 0)));
}

#[test]
fn an_absent_or_old_device_or_an_old_driver_is_refused_with_the_way_out() {
    let refusal = |opened: Result<Cuda>| opened.err().unwrap().to_string();
    assert_eq!(refusal(Cuda::open(&DRIVER, 1)), "there is no cuda:1; the driver offers 1");
    assert!(refusal(open(|m| m.major = 7)).ends_with("this device has 7.0. Use Vulkan."));
    assert!(refusal(open(|m| (m.major, m.version) = (9, 12_000))).contains("driver 530 or later"));
}

#[test]
fn the_largest_cluster_is_what_the_driver_says_up_to_the_portable_8() {
    for (reported, want) in [(0, 1), (1, 1), (2, 2), (6, 6), (8, 8), (16, 8)] {
        let target = open(|m| (m.major, m.largest_cluster) = (9, reported)).unwrap().target;
        let has = [Capability::Clusters, Capability::Multicast].map(|capability| target.has(capability));
        assert_eq!((target.hardware.max_cluster, has), (want, [want > 1; 2]));
    }
}

#[test]
fn a_launch_on_stream_0_stays_in_the_green_context_that_is_current() {
    let cuda = open(|m| m.contexts.push(GREEN)).unwrap();
    run(&cuda, 4096, Stream(0)).unwrap();
    machine(|m| assert_eq!((&*m.work, &*m.contexts), (&[GREEN; 3][..], &[GREEN][..])));
}

#[test]
fn all_work_keeps_its_place_in_the_caller_s_stream_whatever_context_is_current() {
    type Work = fn(&Cuda, Stream) -> Result<()>;
    // SAFETY: the stand-in touches no memory.
    let kinds: [Work; 5] = [
        |cuda, stream| run(cuda, 0, stream),
        |cuda, stream| run(cuda, 4096, stream),
        |cuda, stream| unsafe { cuda.clear(0, 4, stream) },
        |cuda, stream| unsafe { cuda.upload(0, &[0; 4], stream) },
        |cuda, stream| unsafe { cuda.download(0, &mut [0; 4], stream) },
    ];
    for (context, has_pools) in [PRIMARY, GREEN, PRIVATE].into_iter().flat_map(|it| [(it, true), (it, false)])
    {
        for (stream, work) in [0, 1, 2, 7].map(Stream).into_iter().flat_map(|it| kinds.map(|work| (it, work)))
        {
            let cuda = open(|m| (m.contexts, m.has_pools) = (vec![context], has_pools)).unwrap();
            let theirs = machine(|m| m.queue(Handle(stream.0)));
            work(&cuda, stream).unwrap();
            machine(|m| {
                assert_eq!(m.contexts, [context]);
                assert!(
                    m.work.len() > 1 && m.stream(Handle(stream.0)).len() == m.work.len(),
                    "{context:?} {stream:?}"
                );
                m.contexts = vec![m.work[1]];
                assert!(m.stream(Handle(stream.0)).contains(&theirs), "{context:?} {stream:?}");
            });
        }
    }
}

#[test]
fn another_device_s_context_is_left_alone() {
    let cuda = open(|m| m.contexts.push(ELSEWHERE)).unwrap();
    run(&cuda, 0, Stream(0)).unwrap();
    machine(|m| assert_eq!((&*m.work, &*m.contexts), (&[PRIMARY][..], &[ELSEWHERE][..])));
}

#[test]
fn without_pools_a_block_is_reused_only_after_the_work_that_used_it() {
    let cuda = open(|m| (m.has_pools, m.contexts) = (false, vec![PRIMARY])).unwrap();
    let first = Allocation::new(&cuda, 1000, Stream(0)).unwrap();
    let (address, user) = (first.address(), machine(|m| m.queue(Handle(0))));
    drop(first);
    let second = Allocation::new(&cuda, 900, SIDE_STREAM).unwrap();
    assert_eq!(second.address(), address);
    machine(|m| assert!(m.stream(Handle(SIDE_STREAM.0)).contains(&user) && m.events.is_empty()));
}

#[test]
fn without_pools_idle_blocks_make_way_for_a_tensor_that_needs_their_memory() {
    let cuda = open(|m| m.has_pools = false).unwrap();
    drop(Allocation::new(&cuda, GIB / 2, Stream(0)).unwrap());
    let all = Allocation::new(&cuda, MEMORY_BYTES, Stream(0)).unwrap();
    assert_eq!(machine(|m| m.allocations.clone()), [(all.address(), MEMORY_BYTES)].into());
}

#[test]
fn after_a_wait_at_most_a_sixteenth_of_the_memory_is_idle_whatever_is_in_use() {
    for has_pools in [true, false] {
        let (cuda, mut random) = (open(|m| m.has_pools = has_pools).unwrap(), Random::new(3));
        let mut tensors = Vec::new();
        for _ in 0..500 {
            let bytes = 1 + random.below(3 * GIB);
            match random.below(3) {
                0 => tensors.extend(Allocation::new(&cuda, bytes, Stream(0))),
                1 => _ = run(&cuda, bytes, Stream(0)),
                _ => tensors.truncate(random.below(8) as usize),
            }
            cuda.synchronize(Stream(0)).unwrap();
            let idle = machine(|m| m.reserved) - cuda.allocated_bytes().unwrap().unwrap();
            assert!(idle <= GIB, "{idle} bytes are idle beside {} tensors", tensors.len());
        }
    }
}

#[test]
fn scratch_memory_stays_mapped_beside_a_large_model() {
    for has_pools in [true, false] {
        let cuda = open(|m| m.has_pools = has_pools).unwrap();
        let _model = Allocation::new(&cuda, 12 * GIB, Stream(0)).unwrap();
        run(&cuda, GIB / 2, Stream(0)).unwrap();
        cuda.synchronize(Stream(0)).unwrap();
        assert_eq!(machine(|m| m.reserved), 12 * GIB + GIB / 2);
    }
}

#[test]
fn a_captured_stream_takes_no_tensor_and_releases_one_only_after_the_capture() {
    for has_pools in [true, false] {
        let cuda = open(|m| (m.major, m.has_pools) = (9, has_pools)).unwrap();
        assert_eq!(cuda.target.has(Capability::Signals), has_pools);
        let earlier = Allocation::new(&cuda, 64, SIDE_STREAM).unwrap();
        machine(|m| m.captured = Some(Handle(SIDE_STREAM.0)));
        let refusal = Allocation::new(&cuda, 64, SIDE_STREAM).err().unwrap();
        assert!(refusal.kind() == ErrorKind::Invalid && refusal.to_string().contains("before the capture"));
        let with_scratch =
            run(&cuda, 4096, SIDE_STREAM).map_err(|why| why.to_string().contains("scratch_from"));
        assert_eq!(with_scratch, if has_pools { Ok(()) } else { Err(true) });
        drop(earlier);
        assert_eq!(cuda.allocated_bytes(), Ok(Some(64)));
        machine(|m| m.captured = None);
        cuda.synchronize(SIDE_STREAM).unwrap();
        assert_eq!(cuda.allocated_bytes(), Ok(Some(0)));
    }
}
