//! Each kind of finding, in portable kernels.

use super::*;

#[test]
fn a_race_names_both_threads_with_their_roles_the_element_and_the_lines() {
    let line = line!();
    let case = Case::new("sm_80", 1, 64, |k| {
        let tile = k.shared_at("tile", 16, 128);
        k.when(k.warp().eq(0), || {
            k.name_role("writer");
            poke(tile + k.lane() * 4, k.lane());
        });
        k.when(k.thread().eq(39), || give(64, peek(tile + k.lane() * 4)));
    });
    let finding = case.finding(Fault::Race);
    let events = finding.events.iter().map(|event| {
        (event.thread, event.role, event.buffer.as_deref().unwrap(), event.element, event.at.line() - line)
    });
    assert_eq!(events.collect::<Vec<_>>(), [(7, Some("writer"), "tile", 7, 5), (39, None, "tile", 7, 7)]);
}

#[test]
fn lanes_of_one_warp_race_without_a_warp_barrier() {
    let case = Case::new("sm_80", 1, 32, |k| {
        let tile = k.shared("tile", 128, 4);
        k.for_range(0, 40, |round| {
            poke(tile + k.lane() * 4, k.lane() + round);
            k.warp_barrier();
            give(32, peek(tile + (k.lane() ^ 1) * 4));
            k.warp_barrier();
        });
    });
    assert_eq!(case.output()[..2], [40, 39]);
    assert_eq!(case.mutants(), [("warp barrier", Some(Fault::Race)); 2]);
}

#[test]
fn one_unordered_read_is_found_among_many_ordered_ones() {
    let build = |threads| {
        Case::new("sm_80", 1, 128, |k| {
            let cell = k.shared("cell", 4, 4);
            k.when(k.thread().eq(127), || poke(cell, k.thread()));
            k.barrier();
            k.for_range(0, 8, |_| {
                give(128, peek(cell));
                k.warp_barrier();
            });
            k.when(k.thread().ge(128 - threads), || k.named_barrier(1, threads));
            k.when(k.thread().eq(127), || poke(cell, k.thread()));
        })
    };
    assert_eq!(build(128).output(), [127; 128]);
    assert!(build(96).finding(Fault::Race).events[0].thread < 32);
}

#[test]
fn neighbouring_bytes_do_not_race() {
    let case = Case::new("sm_80", 2, 64, |k| {
        let index = k.block() * 64 + k.thread();
        k.store(Space::Global, DType::U8, k.pointer(Buffer::Bound(1)) + index.to(Type::I64), index, true);
    });
    assert_eq!(case.output()[31], 0x7F7E_7D7C);
}

#[test]
fn blocks_race_in_global_memory() {
    let case = Case::new("sm_80", 3, 32, |k| {
        let value = k.load(Space::Global, DType::U32, word(0, k.thread()), true);
        k.barrier();
        k.store(Space::Global, DType::U32, word(0, k.thread()), value, k.block().eq(2));
    });
    let events = case.finding(Fault::Race).events;
    assert_eq!((events[0].block, events[1].block, events[1].buffer.as_deref()), (0, 2, Some("input")));
}

#[test]
fn read_only_memory_may_not_be_written_even_by_its_reader() {
    let case = Case::new("sm_80", 1, 32, |k| {
        let place = word(0, k.thread());
        k.store(Space::Global, DType::U32, place, k.load(Space::ReadOnly, DType::U32, place, true), true);
    });
    assert!(case.finding(Fault::Race).message.contains("read-only"));
}

#[test]
fn no_barrier_makes_a_write_visible_to_a_read_only_load() {
    let build = |space| {
        Case::new("sm_80", 1, 32, |k| {
            k.store(Space::Global, DType::U32, word(0, k.thread()), k.thread() + 100, true);
            k.barrier();
            give(32, k.load(space, DType::U32, word(0, k.thread() ^ 1), true));
        })
    };
    assert_eq!(build(Space::Global).output()[..2], [101, 100]);
    assert!(build(Space::ReadOnly).finding(Fault::Race).message.contains("read-only"));
}

#[test]
fn a_variable_that_is_made_in_a_branch_is_unset_in_the_other_lanes() {
    let build = |readers: u32| {
        Case::new("sm_80", 1, 32, |k| {
            let mut made = None;
            k.when(k.thread().lt(5), || made = Some(k.variable(Type::U32, 7)));
            k.when(k.thread().lt(readers), || give(32, made.unwrap().get()));
        })
    };
    assert_eq!(build(5).output()[4], 7);
    assert_eq!(build(6).finding(Fault::Uninitialised).events[0].thread, 5);
}

#[test]
fn only_the_words_that_are_used_must_be_initialised() {
    let build = |used: usize| {
        Case::new("sm_80", 1, 32, |k| {
            let own = k.shared("tile", 256, 8) + k.lane() * 8;
            poke(own, k.lane());
            give(32, k.load_words(Space::Shared, own, 8, true)[used]);
        })
    };
    assert_eq!(build(0).output()[5], 5);
    assert_eq!(build(1).finding(Fault::Uninitialised).events[0].byte, 4);
    let scratch = Case::new("sm_80", 1, 32, |k| {
        give(32, k.load(Space::Global, DType::U32, k.pointer(Buffer::Scratch), true));
    });
    assert_eq!(scratch.finding(Fault::Uninitialised).events[0].buffer.as_deref(), Some("scratch"));
}

#[test]
fn stray_addresses_stop_the_run() {
    let load = |offset: i64| {
        Case::new("sm_80", 1, 32, |k| {
            give(32, k.load(Space::Global, DType::U32, word(0, k.lane()) + offset, true))
        })
    };
    assert_eq!(load(4 * 4090).finding(Fault::OutOfBounds).events[0].thread, 6);
    assert_eq!(load(-4).finding(Fault::OutOfBounds).events[0].element, -1);
    load(i64::MIN).finding(Fault::OutOfBounds);
    load(2).finding(Fault::Misaligned);
    assert!(!load(2).report().is_complete);
    Case::new("sm_80", 1, 32, |k| poke(k.shared("tile", 124, 4) + k.lane() * 4, k.lane()))
        .finding(Fault::OutOfBounds);
}

#[test]
fn a_barrier_that_not_all_threads_reach_is_found() {
    Case::new("sm_80", 1, 64, |k| k.when(k.thread().lt(40), || k.barrier())).finding(Fault::Divergence);
    let stuck = Case::new("sm_80", 1, 64, |k| k.when(k.thread().lt(32), || k.barrier()));
    assert!(stuck.finding(Fault::Deadlock).to_string().contains("32 of 64 threads"));
}

#[test]
fn only_a_named_barrier_lets_warps_meet_from_different_branches() {
    let split = |target, barrier: fn(&Builder)| {
        Case::new(target, 1, 128, |k| k.if_else(k.thread().lt(64), || barrier(k), || barrier(k)))
    };
    for target in ["sm_80", "gfx942", "vulkan"] {
        assert!(
            split(target, Builder::barrier).finding(Fault::Divergence).message.contains("different barriers")
        );
    }
    split("sm_80", |k| k.named_barrier(1, 128)).output();
}

#[test]
fn a_warp_may_not_be_counted_twice_in_one_round() {
    let case = Case::new("sm_80", 1, 64, |k| {
        k.when(k.warp().eq(0), || {
            k.named_arrive(1, 64);
            k.named_barrier(1, 64);
        });
    });
    assert!(case.finding(Fault::Race).message.contains("earlier round of barrier 1"));
}

#[test]
fn an_endless_loop_stops_at_the_stated_limit() {
    let case = Case::new("sm_80", 1, 32, |k| k.while_loop(|| k.thread().lt(3), || {}));
    assert!(case.finding(Fault::StepLimit).message.contains("500000 steps"));
}

#[test]
fn two_groups_that_share_a_named_barrier_race_though_their_warps_happen_to_pair_up() {
    let build = |id: fn(Value) -> Value| Case::new("sm_80", 1, 128, |k| k.named_barrier(id(k.warp()), 64));
    build(|warp| warp / 2 + 1).output();
    assert!(build(|warp| warp / 4 + 1).finding(Fault::Race).message.contains("earlier round of barrier 1"));
}

#[test]
fn a_block_must_wait_for_its_copies_before_it_ends() {
    let case = Case::new("sm_80", 1, 32, |k| {
        k.copy_async(k.shared("tile", 128, 4) + k.lane() * 4, word(0, k.lane()), 4, 4);
        k.commit_copies();
        k.wait_copies(0);
    });
    case.output();
    assert_eq!(case.mutants(), [("wait for copies", Some(Fault::InFlight))]);
}

#[test]
fn turing_needs_an_address_from_every_lane_of_a_matrix_load() {
    let build = |target| {
        Case::new(target, 1, 32, |k| {
            let tile = k.shared("tile", 128, 16);
            poke(tile + k.lane() * 4, k.lane());
            k.warp_barrier();
            give(32, k.load_matrices(tile + k.lane() * 16, 1, false)[0]);
        })
    };
    assert_eq!(build("sm_80").output()[9], 9);
    assert_eq!(build("sm_75").finding(Fault::OutOfBounds).events[0].thread, 8);
}
