//! The kernel that sorts tokens' choices of experts into the rows of a grouped product.
//!
//! Each group has a block, and one more takes the choices of no group. A block reads all choices twice: to count those
//! that come before its group's, and then to number its own in order. So the sort is stable, and needs no atomics and
//! no second launch.

use warploom_core::{DType, Matrix, Result};
use warploom_kernel::{Builder, Program, Space, Target, Type, Value};

use super::elementwise::block_threads;
use super::quantize::neighbours;
use crate::problem::{SIZE_LIMIT, Tensor};
use crate::schedule::{Divisor, await_previous_kernel, let_next_kernel_start};
use crate::tile::{Element, View};

/// The consecutive choices that a thread reads at once.
const RUN: u32 = 8;
/// The most counts that a thread adds up from shared memory at one level of the scan.
const FAN: u32 = 16;

/// The program that sorts the `picks` choices of each of `tokens` among `groups`.
///
/// It binds the `choices` and their `shares`, each as one dense row. Then come the results: each group's end, and for
/// each sorted choice its token, its index among the choices, and its share.
pub fn route(
    [choices, shares]: [&Matrix; 2],
    [tokens, picks]: [u64; 2],
    groups: u64,
    target: &Target,
) -> Result<Program> {
    let (count, most_groups) = (tokens.saturating_mul(picks), u64::from(target.hardware.max_blocks) - 1);
    require!(count < SIZE_LIMIT, "{count} choices: on a GPU, sizes are below {SIZE_LIMIT}");
    require!(groups <= most_groups, "{groups} groups; {} takes {most_groups}", target.name);
    let threads = 1 << block_threads(target).ilog2();
    let builder = Builder::new("route", target, threads);
    let k = &builder;
    let view =
        |name, index, matrix: &Matrix, size| View::new(k, &Tensor::bound(name, index, matrix, [1, size]));
    let result = |name, index, dtype: DType, size| {
        view(name, index, &Matrix { alignment: dtype.bytes(), ..Matrix::dense(dtype, &[], [1, size]) }, size)
    };
    let (choices, shares) = (view("choices", 0, choices, count), view("shares", 1, shares, count));
    let (ends, rows) = (result("ends", 2, DType::I32, groups), result("rows", 3, DType::I32, count));
    let (slots, sorted) = (result("slots", 4, DType::I32, count), result("sorted", 5, shares.dtype, count));
    let (picks, count) =
        (Divisor::new(k, "picks", picks.max(1) as u32), k.argument(count as u32).named("count"));
    let (group, zero, scan) = (k.block(), k.constant(Type::U32, 0), Scan::new(k, threads));

    let read = |view, first| read_run(view, first + k.thread() * RUN);
    // A choice of no group counts as the last block's, and one past the edge as no block's.
    let groups_from = |first| {
        let last = (k.blocks() - 1).to(Type::U64);
        Vec::from_iter(read(&choices, first).into_iter().zip(0..RUN).map(|(choice, index)| {
            let group = choice.number(choices.dtype).to(Type::I64).to(Type::U64).min(last).to(Type::U32);
            (k.thread() * RUN + index + first).lt(count).select(group, u32::MAX)
        }))
    };
    let_next_kernel_start(k);
    await_previous_kernel(k);

    let earlier = k.variable(Type::U32, 0);
    k.for_step(0, count, threads * RUN, |first| {
        earlier
            .set(groups_from(first).iter().fold(earlier.get(), |sum, it| sum + it.lt(group).to(Type::U32)));
    });
    let next = k.variable(Type::U32, scan.sums(earlier.get()).all);
    k.for_step(0, count, threads * RUN, |first| {
        let (own, shares) =
            (Vec::from_iter(groups_from(first).iter().map(|it| it.eq(group))), read(&shares, first));
        let sums = scan.sums(own.iter().fold(zero, |sum, is_own| sum + is_own.to(Type::U32)));
        let mut place = next.get() + sums.before;
        for ((is_own, share), index) in own.into_iter().zip(shares).zip(0_u32..) {
            let slot = first + k.thread() * RUN + index;
            k.when(is_own, || {
                write(&rows, place, integer(picks.divide(slot).0));
                write(&slots, place, integer(slot));
                write(&sorted, place, share);
            });
            place = place + is_own.to(Type::U32);
        }
        next.set(next.get() + sums.all);
    });
    k.when(k.thread().eq(0), || write(&ends, group, integer(next.get())));
    Ok(Program { launches: vec![builder.finish(groups as u32 + 1)?], scratch_bytes: 0 })
}

/// The [`RUN`] elements of the row `view` from `first` on.
fn read_run<'k>(view: &View<'k>, first: Value<'k>) -> Vec<Element<'k>> {
    let k = first.builder();
    view.load(view.window(&[], [k.constant(Type::U32, 0), first]), &neighbours(k, RUN))
}

/// Writes `element` at `place` of the row `view`, unless that is past its end.
fn write<'k>(view: &View<'k>, place: Value<'k>, element: Element<'k>) {
    let k = place.builder();
    view.store(view.window(&[], [k.constant(Type::U32, 0), place]), &neighbours(k, 1), &[element]);
}

fn integer(number: Value<'_>) -> Element<'_> {
    Element::pack(DType::I32, &[number.to(Type::I32)])[0]
}

/// The sum of a count from each thread before this one in its block, and from all of them.
struct Sums<'k> {
    before: Value<'k>,
    all: Value<'k>,
}

/// A block-wide prefix sum through shared memory: first within runs of threads, and then over those runs.
struct Scan<'k> {
    k: &'k Builder,
    /// For each level, its shared memory, the threads that one of its counts stands for, and the counts in a run.
    levels: Vec<(Value<'k>, u32, u32)>,
}

impl<'k> Scan<'k> {
    /// For a block of `threads`, which is a power of two.
    fn new(k: &'k Builder, threads: u32) -> Self {
        let spans =
            std::iter::successors(Some(1), |span| Some(span * FAN)).take_while(|&span| span < threads);
        let level = |span: u32| (k.shared("counts", 4 * threads / span, 16), span, (threads / span).min(FAN));
        Self { k, levels: spans.map(level).collect() }
    }

    /// The sums of each thread's `own` count. All of the block's threads call it together.
    fn sums(&self, own: Value<'k>) -> Sums<'k> {
        let (k, zero) = (self.k, self.k.constant(Type::U32, 0));
        let sums =
            self.levels.iter().fold(Sums { before: zero, all: own }, |sums, &(memory, span, length)| {
                let index = k.thread() / span;
                k.store(Space::Shared, DType::U32, memory + index * 4, sums.all, (k.thread() % span).eq(0));
                k.barrier();
                (0..length).fold(Sums { all: zero, ..sums }, |Sums { before, all }, other| {
                    let count = k.load(
                        Space::Shared,
                        DType::U32,
                        memory + (index / length * length + other) * 4,
                        true,
                    );
                    Sums { before: before + (index % length).gt(other).select(count, 0), all: all + count }
                })
            });
        // The next call overwrites what a slower warp may still be reading.
        k.barrier();
        sums
    }
}
