//! Control flow, warps of any size, and memory.

use super::*;

#[test]
fn lanes_branch_and_loop_each_their_own_way_in_warps_of_any_size() {
    for warp_size in [4, 32, 64, 128] {
        let mut target = Target::named("vulkan").unwrap();
        target.hardware.warp_size = warp_size;
        let case = Case::on(target, 2, 128, |k| {
            let (start, sum) = (k.block() * 128 + k.thread() + 1, k.variable(Type::U32, 0));
            let number = k.variable(Type::U32, start);
            k.while_loop(
                || number.get().ne(1),
                || {
                    let now = number.get();
                    k.if_else((now % 2).eq(0), || number.set(now / 2), || number.set(now * 3 + 1));
                    k.for_step(start % 5, 4, 2, |index| sum.set(sum.get() + index + start));
                },
            );
            give(128, k.shuffle(sum.get(), k.lane() ^ 1));
        });
        let sum = |start: u32| {
            let next = |&n: &u32| Some(if n % 2 == 0 { n / 2 } else { 3 * n + 1 });
            let steps = std::iter::successors(Some(start), next).take_while(|&n| n != 1).count() as u32;
            steps * (start % 5..4).step_by(2).map(|index| index + start).sum::<u32>()
        };
        assert_eq!(case.output(), (0..256).map(|thread| sum((thread ^ 1) + 1)).collect::<Vec<_>>());
    }
}

#[test]
fn any_lane_may_ask_for_its_warp() {
    let case = Case::new("sm_80", 1, 64, |k| k.when(k.lane().eq(3), || give(64, k.warp())));
    assert_eq!([case.output()[3], case.output()[35]], [0, 1]);
}

#[test]
fn a_masked_load_gives_zero_and_touches_nothing() {
    let case = Case::new("sm_80", 1, 32, |k| {
        give(32, k.load(Space::ReadOnly, DType::U32, word(0, k.thread() + 4090), k.thread().lt(6)));
    });
    assert_eq!(case.output()[4..8], [4094, 4095, 0, 0]);
}

#[test]
fn atomics_do_not_race_with_each_other() {
    let case = Case::new("sm_80", 1, 64, |k| {
        let counter = k.shared("counter", 4, 4);
        k.when(k.thread().eq(0), || poke(counter, k.thread()));
        k.barrier();
        k.atomic_add(Space::Shared, counter, k.thread());
        k.barrier();
        give(64, peek(counter));
    });
    assert_eq!(case.output(), [2016; 64]);
    assert_eq!(case.mutants(), [("block barrier", Some(Fault::Race)); 2]);
}

#[test]
fn a_buffer_store_is_dropped_past_its_size() {
    let mut target = Target::named("sm_80").unwrap();
    target.capabilities.insert(warploom_kernel::Capability::BufferStores);
    let case = Case::on(target, 1, 32, |k| {
        k.buffer_store(k.pointer(Buffer::Bound(1)), 11, k.thread() * 4, 4, &[k.thread()]);
    });
    assert_eq!(case.output()[..3], [0, 1, u32::MAX]);
}

#[test]
fn only_the_chosen_blocks_of_a_huge_grid_run() {
    let case = Case::new("sm_80", 1 << 26, 32, |k| give(32, k.thread() + k.block()));
    let (mut memory, mut last) = (Memory::default(), [0; 4]);
    let buffers = [0, memory.allocate(1 << 33).unwrap()];
    let setup = Setup { blocks: (1 << 26) - 1..1 << 26, ..Setup::new(&buffers, &[]) };
    sim::run(&case.program, &case.target, &mut memory, &setup).unwrap().into_result().unwrap();
    memory.read(buffers[1] + (1 << 33) - 4, &mut last).unwrap();
    assert_eq!(u32::from_le_bytes(last), (1 << 26) + 30);
    assert!(memory.read(buffers[1] + (1 << 33) - 3, &mut last).is_err());
}

#[test]
fn an_asynchronous_copy_fills_with_zeros_and_is_ordered_only_by_its_wait() {
    let case = Case::new("sm_80", 1, 64, |k| {
        let tile = k.shared("tile", 64 * 16, 16);
        k.copy_async(tile + k.thread() * 16, word(0, k.thread() * 4), 16, k.thread() % 2 * 8);
        k.commit_copies();
        k.commit_copies();
        k.wait_copies(1);
        k.barrier();
        give(64, peek(tile + k.thread() * 4));
    });
    assert_eq!(case.output()[8..16], [0, 0, 0, 0, 12, 13, 0, 0]);
    let in_flight = Some(Fault::InFlight);
    assert_eq!(case.mutants(), [("wait for copies", in_flight), ("block barrier", in_flight)]);
}

#[test]
fn a_missing_binding_or_sync_point_is_an_error() {
    let case = Case::new("sm_80", 1, 32, |k| {
        k.barrier();
        give(32, k.thread());
    });
    let error = sim::run(&case.program, &case.target, &mut Memory::default(), &Setup::new(&[0], &[]));
    assert!(error.unwrap_err().to_string().contains("buffer 1"));
    assert!(sim::without_sync(&case.program, 1).unwrap_err().to_string().contains("there are 1"));
}
