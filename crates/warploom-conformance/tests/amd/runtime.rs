//! The HIP back end's dealings with ROCm.

use warploom::ErrorKind;
use warploom_driver::Api;

fn refusal(index: usize) -> String {
    let error = Api::Hip.open(index).err().unwrap();
    assert_eq!(error.kind(), ErrorKind::Device, "{error}");
    error.to_string()
}

mod absent {
    use super::*;

    #[test]
    #[ignore = "needs a machine without ROCm"]
    fn without_rocm_there_is_no_device_and_the_way_out_is_named() {
        assert_eq!(Api::Hip.list(), []);
        assert!(refusal(0).contains("set ROCM_PATH"), "{}", refusal(0));
        assert_eq!(Api::Hip.obstacles(), []);
    }
}

mod real {
    use super::*;

    #[test]
    #[ignore = "needs ROCm and no AMD GPU"]
    fn the_real_library_has_every_function_and_finds_no_device() {
        assert_eq!(Api::Hip.list(), []);
        assert!(refusal(0).contains("Check that there is an AMD GPU"), "{}", refusal(0));
        assert!(warploom::Device::obstacles().iter().any(|obstacle| obstacle.to_string() == refusal(0)));
    }
}

mod shared {
    use libloading::Library;

    use super::*;

    #[test]
    #[ignore = "needs the stand-ins for HIP 6 and 7 on the path, and a process to itself"]
    fn the_runtime_that_the_process_holds_is_used_though_a_newer_is_on_the_path() {
        let holds = |name| std::fs::read_to_string("/proc/self/maps").unwrap().contains(name);
        // SAFETY: the stand-ins run no code when they are loaded.
        let load = |name| unsafe { Library::new(name) }.unwrap();
        let _pytorch = load("libamdhip64.so.6");
        let backend = Api::Hip.open(0).unwrap();
        assert!(holds("libamdhip64.so.6") && !holds("libamdhip64.so.7"));

        let _latecomer = load("libamdhip64.so.7");
        let refused = backend.prepare(&Default::default()).err().unwrap().to_string();
        assert!(refused.contains("two releases of the HIP runtime") && refused == refusal(1), "{refused}");
    }
}

mod recorded {
    use std::time::Duration;

    use warploom::{DType, Device};
    use warploom_driver::{Allocation, Loaded, Stream};
    use warploom_kernel::{Address, Buffer, Builder, Launch, Program, Space, Target, Type};

    use super::*;
    use crate::{PROCESSORS, index, kernels, open, take_calls};

    const STREAM: Stream = Stream(7);

    /// Writes the sum of a word, one argument of each width and a scalar.
    fn add(target: &Target, from: Address, to: Address) -> Launch {
        let k = Builder::new("add", target, 128);
        let word = k.load(Space::Global, DType::U32, k.pointer(from), true);
        let numbers = k.argument(20) + (k.wide_argument(300 << 32) >> 32).to(Type::U32);
        let sum = word + numbers + k.scalar(0, Type::F32).to(Type::U32);
        k.store(Space::Global, DType::U32, k.pointer(to), sum, true);
        k.finish(3).unwrap()
    }

    #[test]
    #[ignore = "needs the stand-ins for ROCm"]
    fn a_program_is_loaded_once_and_launched_on_the_callers_stream() {
        let backend = open("gfx90a");
        assert_eq!(take_calls(), ["hipMemPoolSetAttribute pool=100 attribute=4 0x40000000"]);
        let (first, scratch) = (Buffer::Bound(0).into(), Buffer::Scratch.into());
        let second = Address { offset: 4, ..first };
        let launches = vec![add(backend.target(), first, scratch), add(backend.target(), scratch, second)];
        let loaded = Loaded::new(&*backend, &Program { launches, scratch_bytes: 4 }).unwrap();
        let mut calls = take_calls();
        assert!(calls.remove(0).starts_with("hipModuleLoadData"));
        assert_eq!(calls, ["hipModuleGetFunction add mode=2"]);

        let (memory, mut bytes) = (Allocation::new(&*backend, 8, STREAM).unwrap(), [0; 4]);
        // SAFETY: the copies and the kernels keep within the two words.
        unsafe {
            backend.clear(memory.address(), 8, STREAM).unwrap();
            backend.upload(memory.address(), &[1], STREAM).unwrap();
            loaded.launch(&[memory.address()], &[4000_f32.to_bits().into()], None, STREAM).unwrap();
            backend.download(memory.address() + 4, &mut bytes, STREAM).unwrap();
        }
        assert_eq!(u32::from_le_bytes(bytes), 1 + 2 * 4320);
        let expected = [
            "hipMallocFromPoolAsync 8 pool=100 stream=7",
            "hipMemsetAsync 8 stream=7",
            "hipMemcpyWithStream 1 kind=1 stream=7",
            "hipMallocFromPoolAsync 4 pool=100 stream=7",
            "hipModuleLaunchKernel grid=3x1x1 block=128x1x1 shared=0 stream=7 mode=0",
            "hipModuleLaunchKernel grid=3x1x1 block=128x1x1 shared=0 stream=7 mode=0",
            "hipFreeAsync stream=7",
            "hipMemcpyWithStream 4 kind=2 stream=7",
        ];
        assert_eq!(take_calls(), expected);
    }

    #[test]
    #[ignore = "needs the stand-ins for ROCm"]
    fn the_callers_current_device_is_restored_even_after_a_failure() {
        let backend = open("gfx1100");
        take_calls();
        backend.synchronize(STREAM).unwrap();
        assert_eq!(take_calls(), ["hipSetDevice 3", "hipStreamSynchronize stream=7", "hipSetDevice 0"]);
        assert_eq!(backend.allocate(1 << 40, STREAM).unwrap_err().kind(), ErrorKind::OutOfMemory);
        assert_eq!(take_calls(), ["hipSetDevice 3", "hipSetDevice 0"].repeat(2));
    }

    #[test]
    #[ignore = "needs the stand-ins for ROCm"]
    fn a_captured_stream_takes_no_tensor_and_is_never_waited_for() {
        let (backend, captured) = (open("gfx90a"), Stream(9));
        let memory = Allocation::new(&*backend, 4, STREAM).unwrap();
        take_calls();
        let tensor = Allocation::new(&*backend, 4, captured).map(drop);
        // SAFETY: both copies keep within the word.
        let copies = unsafe {
            [
                backend.upload(memory.address(), &[0; 4], captured),
                backend.download(memory.address(), &mut [0; 4], captured),
            ]
        };
        let waits = [backend.synchronize(captured), backend.time(captured, &mut || Ok(())).map(drop)];
        for outcome in copies.into_iter().chain(waits).chain([tensor]) {
            assert!(outcome.unwrap_err().to_string().contains("captured into a graph"));
        }
        assert_eq!(take_calls(), [""; 0]);
    }

    #[test]
    #[ignore = "needs the stand-ins for ROCm"]
    fn the_pool_keeps_one_gibibyte_beside_the_tensors_that_live() {
        let backend = open("gfx90a");
        take_calls();
        drop(Allocation::new(&*backend, 4 << 30, STREAM).unwrap());
        let thresholds =
            take_calls().into_iter().filter_map(|call| Some(call.split_once("attribute=4 ")?.1.to_owned()));
        assert!(thresholds.eq(["0x140000000", "0x40000000"]));
    }

    #[test]
    #[ignore = "needs the stand-ins for ROCm"]
    fn work_is_timed_between_two_events() {
        let (backend, pause) = (open("gfx90a"), Duration::from_millis(20));
        take_calls();
        let mut work = || {
            std::thread::sleep(pause);
            backend.synchronize(STREAM)
        };
        assert!(backend.time(STREAM, &mut work).unwrap() >= pause);
        let (record, destroy) = ("hipEventRecord stream=7", "hipEventDestroy");
        let work = "hipStreamSynchronize stream=7";
        assert_eq!(take_calls(), [record, work, record, "hipEventSynchronize", destroy, destroy]);
    }

    #[test]
    #[ignore = "needs the stand-ins for ROCm"]
    fn devices_are_described_and_none_is_said_to_have_run() {
        let listed: Vec<_> = Device::list().into_iter().filter(|it| it.name.starts_with("hip:")).collect();
        assert_eq!(Vec::from_iter(listed.iter().map(|it| it.target.as_deref().unwrap())), PROCESSORS);
        for device in listed {
            assert_eq!((&*device.model, device.memory_bytes), ("Stand-in", Some(1 << 36)));
            assert!(!device.has_run_on_hardware);
        }
        // RDNA counts its compute units in pairs.
        assert_eq!(["gfx942", "gfx1201"].map(|name| open(name).target().hardware.sm_count), [6, 12]);
        assert!(refusal(index("gfx803")).contains("is a gfx803; Warploom needs gfx900"));
        assert!(refusal(PROCESSORS.len()).contains("HIP finds 9 devices"));
    }

    #[test]
    #[ignore = "needs the stand-ins for ROCm"]
    fn a_kernel_for_another_processor_never_reaches_the_compiler() {
        for (theirs, ours) in [("gfx950", "gfx942"), ("gfx1100", "gfx1201"), ("gfx942", "gfx1100")] {
            let (theirs, backend) = (Target::named(theirs).unwrap(), open(ours));
            take_calls();
            let program = kernels::program(kernels::product(&theirs, &theirs.atoms[0]));
            assert_eq!(backend.prepare(&program).err().unwrap().kind(), ErrorKind::Unsupported);
            assert_eq!(take_calls(), [""; 0]);
        }
    }
}
