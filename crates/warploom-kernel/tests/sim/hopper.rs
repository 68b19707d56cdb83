//! Tensor copies, transaction barriers, clusters, register budgets and dependent launch.

use warploom_kernel::{Address, Barrier, Swizzle, TensorMap, TensorMapHandle};

use super::*;

/// A bound buffer as rows of 64 words, of which `sizes` are the tensor.
fn map(
    k: &Builder,
    buffer: usize,
    sizes: [u64; 2],
    box_sizes: [u32; 2],
    swizzle: Swizzle,
) -> TensorMapHandle<'_> {
    let (base, sizes, box_sizes) = (Buffer::Bound(buffer).into(), sizes.into(), box_sizes.into());
    k.tensor_map(TensorMap { base, element_bytes: 4, sizes, strides: vec![256], box_sizes, swizzle })
}

/// Barriers that thread 0 has initialised with those counts, and fenced.
fn barriers<'k>(k: &'k Builder, counts: &[u32]) -> Barrier<'k> {
    let first = Barrier::at(k.shared("barriers", 8 * counts.len() as u32, 8));
    k.when(k.thread().eq(0), || {
        (0..).zip(counts).for_each(|(index, &count): (u32, _)| first.nth(index).init(count));
        k.fence_barrier_init();
    });
    first
}

/// Loads one box of 8 by 32 words from a tensor of 5 by 30, and gives shared memory as it lies.
fn load_box(origin: [i32; 2], swizzle: Swizzle, expected: u32) -> Case {
    Case::new("sm_90a", 1, 256, |k| {
        let (tile, full) = (k.shared("tile", 1024, 1024), barriers(k, &[1]));
        k.barrier();
        k.when(k.thread().eq(0), || {
            full.arrive_expecting(expected);
            let origin = origin.map(|coordinate| k.argument(coordinate as u32));
            map(k, 0, [30, 5], [32, 8], swizzle).load(&origin, tile, full, None);
        });
        full.wait(0);
        give(256, peek(tile + k.thread() * 4));
    })
}

#[test]
fn a_box_is_swizzled_and_filled_with_zeros() {
    let output = load_box([-4, -1], Swizzle::Bytes128, 1024).output();
    let at = |row: usize, column: usize| output[32 * row + (column ^ (4 * row))];
    assert_eq!([at(0, 9), at(1, 3), at(1, 5), at(5, 31), at(6, 9)], [0, 0, 1, 4 * 64 + 27, 0]);
    assert_eq!(load_box([4, 0], Swizzle::None, 1024).output()[24..28], [28, 29, 0, 0]);
    load_box([2, 0], Swizzle::None, 1024).finding(Fault::Misaligned);
}

#[test]
fn a_map_that_begins_before_its_buffer_is_found_although_its_box_lies_within() {
    let case = Case::new("sm_90a", 1, 32, |k| {
        let (tile, full) = (k.shared("tile", 1024, 1024), barriers(k, &[1]));
        let base = Address { buffer: Buffer::Bound(0), offset: -256 };
        let (sizes, strides, box_sizes) = (vec![32, 2], vec![256], vec![32, 1]);
        let map = TensorMap { base, element_bytes: 4, sizes, strides, box_sizes, swizzle: Swizzle::None };
        k.when(k.thread().eq(0), || {
            full.arrive_expecting(128);
            k.tensor_map(map).load(&[0, 1].map(|at| k.constant(Type::U32, at)), tile, full, None);
            full.wait(0);
        });
    });
    let finding = case.finding(Fault::OutOfBounds);
    assert!(finding.to_string().contains("a tensor map begins"), "{finding}");
}

#[test]
fn wrong_transaction_counts_are_found() {
    let short = load_box([0, 0], Swizzle::None, 1040).finding(Fault::Deadlock);
    assert!(short.to_string().contains("lacks 0 arrivals and 16 bytes"), "{short}");
    load_box([0, 0], Swizzle::None, 1008).finding(Fault::TransactionCount);
}

#[test]
fn a_count_of_arrivals_that_no_barrier_can_hold_is_found_as_the_kernel_runs() {
    for count in [0, 1 << 20] {
        let case = Case::new("sm_90a", 1, 32, |k| {
            let barrier = Barrier::at(k.shared("barrier", 8, 8));
            k.when(k.thread().eq(0), || barrier.init(k.argument(count)));
        });
        case.finding(Fault::Undefined);
    }
}

#[test]
fn a_stored_box_is_clipped_to_16_bytes_and_needs_its_fence_and_waits() {
    let case = Case::new("sm_90a", 1, 256, |k| {
        let tile = k.shared("tile", 1024, 128);
        k.for_range(0, 2, |_| {
            poke(tile + k.thread() * 4, k.thread());
            k.fence_proxy();
            k.barrier();
            k.when(k.thread().eq(0), || {
                map(k, 1, [5, 2], [32, 8], Swizzle::None).store(&[k.argument(0); 2], tile);
                k.commit_stores();
                k.wait_stores(0);
            });
            k.barrier();
        });
    });
    // Nothing orders the writes of two stores to one place.
    let (report, output) = case.run_program(&case.program);
    assert_eq!(report.findings.len(), 1);
    assert_eq!(report.findings[0].events[1].buffer.as_deref(), Some("output"));
    assert_eq!([output[64 + 7], output[64 + 8], output[128]], [39, u32::MAX, u32::MAX]);
    let faults: Vec<_> = case.mutants().into_iter().map(|(_, fault)| fault.unwrap()).collect();
    assert_eq!(faults[..3], [Fault::MissingFence, Fault::Race, Fault::InFlight]);
}

#[test]
fn each_sync_of_a_multicast_ring_is_needed() {
    let case = Case::new("sm_90a", 2, 64, |k| {
        k.set_cluster(2);
        let (stage, full) = (k.shared("stage", 256, 128), barriers(k, &[1, 2]));
        let (empty, rank) = (full.nth(1), k.block());
        k.cluster_arrive_relaxed();
        k.cluster_wait();
        k.when(k.thread().eq(32), || {
            k.wait_for_previous();
            k.for_range(0, 4, |step| {
                empty.wait((step % 2) ^ 1);
                full.arrive_expecting(256);
                let both = Some(k.constant(Type::U32, 3));
                map(k, 0, [64, 64], [32, 1], Swizzle::None).load(
                    &[rank * 32, step],
                    stage + rank * 128,
                    full,
                    both,
                );
            });
            empty.wait(1);
        });
        k.when(k.thread().lt(32), || {
            let sum = k.variable(Type::U32, 0);
            k.for_range(0, 4, |step| {
                full.wait(step % 2);
                sum.set(sum.get() + peek(stage + k.lane() * 8));
                k.fence_proxy();
                k.warp_barrier();
                k.when(k.lane().lt(2), || empty.in_block(k.lane()).arrive());
            });
            give(64, sum.get());
        });
    });
    assert_eq!(case.output()[64 + 31], 4 * 62 + 6 * 64);
    let mutants = case.mutants();
    assert_eq!((mutants.len(), mutants[6]), (8, ("proxy fence", Some(Fault::MissingFence))));
    assert!(mutants.iter().all(|(_, fault)| fault.is_some()), "{mutants:?}");
}

#[test]
fn a_block_must_have_started_and_must_stay_while_another_uses_its_memory() {
    let case = Case::new("sm_90a", 2, 32, |k| {
        k.set_cluster(2);
        let (received, full) = (k.shared("received", 256, 4) + k.lane() * 8, barriers(k, &[1]));
        let (peer, mark) = (k.block() ^ 1, k.block() * 100 + k.lane());
        poke(received + 4, mark);
        k.cluster_arrive();
        k.cluster_wait();
        k.store_async(k.in_block(received, peer), &[mark], full.in_block(peer));
        k.when(k.lane().eq(0), || full.arrive_expecting(128));
        full.wait_for_peers(0);
        give(32, peek(received) + k.load(Space::Cluster, DType::U32, k.in_block(received + 4, peer), true));
        k.cluster_arrive();
        k.cluster_wait();
    });
    assert_eq!([case.output()[3], case.output()[35]], [206, 6]);
    let mutants = case.mutants();
    assert!(mutants.iter().all(|(_, fault)| fault.is_some()), "{mutants:?}");
    assert_eq!(mutants[3], ("wait for the cluster", Some(Fault::InFlight)));
}

#[test]
fn only_a_wait_at_cluster_scope_acquires_another_block_s_asynchronous_store() {
    let case = Case::new("sm_90a", 2, 32, |k| {
        k.set_cluster(2);
        let (received, full) = (k.shared("received", 128, 4) + k.lane() * 4, barriers(k, &[1]));
        k.cluster_arrive();
        k.cluster_wait();
        k.store_async(k.in_block(received, k.block() ^ 1), &[k.lane()], full.in_block(k.block() ^ 1));
        k.when(k.lane().eq(0), || full.arrive_expecting(128));
        full.wait(0);
    });
    assert!(case.finding(Fault::MissingFence).message.contains("block scope"));
}

#[test]
fn a_wait_that_skips_a_phase_is_a_race() {
    let case = Case::new("sm_90a", 1, 64, |k| {
        let barrier = barriers(k, &[1]);
        k.barrier();
        k.when(k.thread().eq(0), || {
            for phase in 0..3 {
                barrier.arrive();
                barrier.wait(phase % 2);
            }
        });
        k.when(k.thread().eq(32), || barrier.wait(0));
    });
    assert!(case.finding(Fault::Race).message.contains("two phases early"));
}

#[test]
fn register_budgets_must_fit_the_pool() {
    let build = |producer| {
        Case::new("sm_90a", 1, 384, |k| {
            k.if_else(k.thread().lt(256), || k.raise_registers(240), || k.lower_registers(producer));
            give(384, k.thread());
        })
    };
    assert_eq!(build(24).output()[383], 383);
    assert!(build(40).finding(Fault::Deadlock).to_string().contains("from 168 to 240"));
}

#[test]
fn a_wait_that_the_next_phase_does_not_need_is_a_race() {
    let case = Case::new("sm_90a", 1, 64, |k| {
        let barrier = barriers(k, &[1]);
        k.barrier();
        k.when(k.thread().eq(32), || barrier.wait(1));
        k.when(k.thread().eq(0), || barrier.arrive());
    });
    assert!(case.finding(Fault::Race).message.contains("could miss its phase"));
}

#[test]
fn an_arrival_must_follow_the_end_of_the_phase_before() {
    let case = Case::new("sm_90a", 1, 64, |k| {
        let barrier = barriers(k, &[2]);
        k.barrier();
        k.when(k.lane().eq(0), || (0..2).for_each(|_| barrier.arrive()));
    });
    assert!(case.finding(Fault::Race).message.contains("previous phase"));
}

#[test]
fn a_barrier_s_bytes_may_be_overwritten_only_after_its_last_use() {
    let uses: [fn(Barrier); 2] = [|barrier| barrier.arrive(), |barrier| barrier.wait(1)];
    for last_use in uses {
        let case = Case::new("sm_90a", 1, 64, |k| {
            let bytes = k.shared("barrier", 8, 8);
            k.when(k.thread().eq(0), || Barrier::at(bytes).init(1));
            k.barrier();
            k.when(k.thread().eq(32), || last_use(Barrier::at(bytes)));
            k.named_barrier(1, 64);
            k.when(k.thread().eq(0), || poke(bytes, k.thread()));
        });
        case.output();
        assert!(case.mutants().contains(&("named barrier", Some(Fault::Race))));
    }
}

#[test]
fn an_endless_loop_that_initialises_barriers_stops_too() {
    let case = Case::new("sm_90a", 1, 32, |k| k.while_loop(|| k.thread().eq(0), || _ = barriers(k, &[1])));
    assert!(case.finding(Fault::StepLimit).message.contains("8192 initialisations"));
}

/// Two blocks. The first thread of block `sender` writes a word `before` or after it signals. The other block waits for the
/// signal and reads that word, if it `awaits`.
fn handing_over(sender: u32, before: bool, awaits: bool) -> Case {
    Case::new("sm_90a", 2, 32, |k| {
        let (signal, word) = (k.pointer(Buffer::Scratch), k.pointer(Buffer::Scratch) + 16);
        let write = |now: bool| k.store(Space::Global, DType::U32, word, 7, now);
        k.when(k.block().eq(sender) & k.thread().eq(0), || {
            write(before);
            k.signal(signal);
            write(!before);
        });
        k.when(k.block().ne(sender) & awaits, || {
            k.await_signal(signal);
            give(32, k.load(Space::Global, DType::U32, word, true));
        });
    })
}

#[test]
fn a_signal_hands_earlier_writes_to_a_later_block() {
    assert_eq!(handing_over(0, true, true).output()[32..], [7; 32]);
    handing_over(0, false, true).finding(Fault::Race);
    handing_over(1, true, true).finding(Fault::Deadlock);
    assert!(handing_over(0, true, false).finding(Fault::Race).to_string().contains("outlasts the kernel"));
}
