//! The kernels that cut f32 operands into [planes](crate::problem::Gemm::in_planes).
//!
//! Some threads share each row. They read it once for its [`Summary`], which gives its scale and its record, and again
//! to write the planes. Where K runs across the stored rows, a block must take many rows to read whole cache lines. Too
//! few blocks would be left, so K is cut into *segments* too, and a kernel of its own first summarises those.

use warploom_core::{DType, Result};
use warploom_kernel::{Builder, Digit, Launch, Layout, Space, Target, Type, Value};

use super::elementwise::{block_threads, share_grid};
use super::summary::Summary;
use crate::problem::{LIFT, PLANE_RUN, RowRecord, SIZE_LIMIT, Scratch, Split, Tensor};
use crate::schedule::{BatchIndex, Divisor, await_previous_kernel, let_next_kernel_start};
use crate::tile::{Cells, View};

/// The steps of K that a thread takes at once: 16 bytes of each plane.
const VECTOR: u32 = 8;

/// The longest K that is never cut, the shortest segment, and the most segments, whose summaries every block reads.
const WHOLE_K: u64 = 512;
const LEAST_SEGMENT: u64 = 128;
const MOST_SEGMENTS: u32 = 16;

#[derive(Clone, Debug)]
pub(crate) struct SplitPlanes {
    split: Split,
    /// Which thread takes which of a block's rows, and which steps of K in one turn; and how many those are.
    layout: Layout,
    extent: [u32; 2],
    /// The segments of K and the turns in each. If there are several, each row's summaries, side by side.
    segments: u32,
    turns: u32,
    summaries: Option<Tensor>,
    /// The blocks for one segment of one matrix, and for all.
    strips: u32,
    blocks: u32,
}

impl SplitPlanes {
    pub(crate) fn new(split: Split, target: &Target, scratch: &mut Scratch) -> Result<Self> {
        let (threads, [rows, k]) = (block_threads(target), split.from.size);
        let (vector, is_segmented) = (Digit::columns(VECTOR, 1), Self::segments(&split.from));
        let sharers = k.div_ceil(VECTOR.into()).next_power_of_two().clamp(4, threads.into()) as u32;
        let (layout, extent) = if split.from.axis() == 1 {
            let threads @ [_, down] = [Digit::columns(sharers, VECTOR), Digit::rows(threads / sharers, 1)];
            (Layout::new(threads, [vector]), [down.size, sharers * VECTOR])
        } else {
            // A thread reads two rows at once, and four threads together write a whole run of each plane.
            let across = if is_segmented { 32 } else { (threads / sharers).max(8) };
            let runs = Digit::columns(threads / across / 4, PLANE_RUN);
            let lanes = [Digit::columns(4, VECTOR), Digit::rows(across, 2), runs];
            (Layout::new(lanes, [vector, Digit::rows(2, 1)]), [2 * across, runs.size * PLANE_RUN])
        };
        let length = if is_segmented { k.div_ceil(MOST_SEGMENTS.into()).max(LEAST_SEGMENT) } else { k };
        let turns = length.div_ceil(extent[1].into());
        let (segments, strips) = (k.div_ceil(turns * u64::from(extent[1])), rows.div_ceil(extent[0].into()));
        let blocks = split.batch.iter().fold(segments * strips, |blocks, &size| blocks.saturating_mul(size));
        require!(blocks < SIZE_LIMIT / 4, "{blocks} blocks are too many to make planes. Use planes=no.");
        let summaries = is_segmented
            .then(|| scratch.take("summaries", DType::U32, &split.batch, [rows, 4 * segments], 1));
        let [segments, turns, strips, blocks] = [segments, turns, strips, blocks].map(|count| count as u32);
        Ok(Self { split, layout, extent, segments, turns, summaries: summaries.transpose()?, strips, blocks })
    }

    /// Whether the K of the operand `from` is cut into segments, which takes one more launch.
    pub(crate) fn segments(from: &Tensor) -> bool {
        from.axis() == 0 && from.size[1] > WHOLE_K
    }

    fn is_segmented(&self) -> bool {
        self.summaries.is_some()
    }

    /// The launches for `all` of a product's planes. Those before `first_side` get no blocks.
    pub(crate) fn launches(
        all: &[Self],
        first_side: usize,
        target: &Target,
    ) -> impl Iterator<Item = Result<Launch>> {
        let launch = |name, parts: Vec<&Self>, run: fn(&Self, Value<'_>)| {
            if parts.iter().all(|part| part.split.side < first_side) {
                return None;
            }

            let k = Builder::new(name, target, block_threads(target));
            k.set_blocks_per_core(4);
            let_next_kernel_start(&k);
            await_previous_kernel(&k);
            let count = |part: &&Self| if part.split.side < first_side { 0 } else { part.blocks };
            let blocks = share_grid(&k, &parts, count, |part, block| run(part, block));
            Some(k.finish(blocks))
        };
        let segmented = all.iter().filter(|part| part.is_segmented()).collect();
        [launch("summarize", segmented, Self::summarize), launch("planes", all.iter().collect(), Self::cut)]
            .into_iter()
            .flatten()
    }

    /// Stores the summaries of the rows and the segment of number `block` of the blocks.
    fn summarize(&self, block: Value<'_>) {
        let (k, strip) = (block.builder(), Strip::new(self, block));
        let summaries = View::new(k, self.summaries.as_ref().expect("only segments are summarised"));
        let [row, column] = strip.cells.origin();
        let window = summaries.window(&strip.batch, [row, strip.segment * 4]);
        for (Summary(words), at) in
            self.merged(&strip.summaries_of_elements()).iter().zip((0..).map(|row| [row, 0]))
        {
            k.store_words(Space::Global, window.address(at), 16, words, window.contains(at) & column.eq(0));
        }
    }

    /// Writes the planes of number `block` of the blocks, and in the first segment the records too.
    fn cut(&self, block: Value<'_>) {
        // Reading backwards finds the most still in the caches.
        let k = block.builder();
        let backwards = || k.argument(self.blocks - 1).named("last_block") - block;
        let strip = Strip::new(self, if self.is_segmented() { backwards() } else { block });
        let own = match &self.summaries {
            Some(summaries) => strip.summaries_of_segments(&View::new(k, summaries)),
            None => strip.summaries_of_elements(),
        };
        let largest = self.over_rows(own.iter().map(Summary::largest).collect(), Value::max);
        let ([planes, records], [row, column]) = (
            [&self.split.planes, &self.split.records].map(|tensor| View::new(k, tensor)),
            strip.cells.origin(),
        );
        k.for_range(0, strip.turns, |turn| {
            let turn = strip.turns - 1 - turn;
            let step = strip.first_step(turn) + column;
            let window = planes.window(&strip.batch, [row, step + step / PLANE_RUN * PLANE_RUN]);
            for ((numbers, &largest), row) in strip.read(turn).chunks(VECTOR as usize).zip(&largest).zip(0..)
            {
                let [high, low] = cut(&Vec::from_iter(numbers.iter().map(|&x| x * Summary::scale(largest))));
                for (words, at) in [(high, [row, 0]), (low, [row, PLANE_RUN])] {
                    k.store_words(Space::Global, window.address(at), 16, &words, window.contains(at));
                }
            }
        });
        k.when(strip.segment.eq(0), || {
            let own: Vec<_> = own.iter().zip(&largest).map(|(own, &largest)| own.tally(largest)).collect();
            let window = records.window(&strip.batch, [row, k.constant(Type::U32, 0)]);
            let [counts, tiny, kinds] = [0, 1, 2].map(|word| {
                self.over_rows(own.iter().map(|tally| tally[word]).collect(), Summary::TALLY_FOLDS[word])
            });
            for (index, at) in (0..own.len()).map(|index| (index, [index as u32, 0])) {
                let tally = [counts[index], tiny[index], kinds[index]];
                let RowRecord(words) = Summary::record(largest[index], tally, self.split.side);
                k.store_words(
                    Space::Global,
                    window.address(at),
                    8,
                    &words,
                    window.contains(at) & column.eq(0),
                );
            }
        });
    }

    /// For each of this thread's rows, the summary of all threads that share that row, from its `own`.
    fn merged<'k>(&self, own: &[Summary<'k>]) -> Vec<Summary<'k>> {
        let words = [0, 1, 2, 3]
            .map(|word| self.over_rows(own.iter().map(|own| own.0[word]).collect(), Summary::FOLDS[word]));
        (0..own.len()).map(|row| Summary(words.each_ref().map(|words| words[row]))).collect()
    }

    /// For each of this thread's rows, the result of `fold` over the `values` of all threads that share that row.
    fn over_rows<'k>(
        &self,
        mut values: Vec<Value<'k>>,
        fold: fn(Value<'k>, Value<'k>) -> Value<'k>,
    ) -> Vec<Value<'k>> {
        let (k, places) = (values[0].builder(), 0..self.layout.thread_count().ilog2());
        let sharing = places.map(|place| 1 << place).filter(|&bit| self.layout.origin(bit)[0] == 0);
        let (of_lanes, of_warps): (Vec<u32>, Vec<u32>) = sharing.partition(|&bit| bit < k.warp_size());
        for &bit in &of_lanes {
            values.iter_mut().for_each(|value| *value = fold(*value, k.shuffle(*value, k.lane() ^ bit)));
        }
        if of_warps.is_empty() {
            return values;
        }
        let (warps, pitch, bytes) = (1 << of_warps.len(), 4 * self.extent[0], 4 * values.len() as u32);
        let own = k.shared("rows", warps * pitch, 16) + self.layout.origin(k.thread())[0] * 4;
        let place = of_warps.iter().zip(0..).map(|(&bit, place)| (k.thread() / bit % 2) << place);
        let is_first = (k.lane() & of_lanes.iter().sum::<u32>()).eq(0);
        k.store_words(Space::Shared, place.fold(own, |at, warp| at + warp * pitch), bytes, &values, is_first);
        k.barrier();
        let of_warp = |warp: u32| k.load_words(Space::Shared, own + warp * pitch, bytes, true);
        (1..warps).fold(of_warp(0), |all, warp| {
            all.into_iter().zip(of_warp(warp)).map(|(a, b)| fold(a, b)).collect()
        })
    }
}

/// A block's rows and its segment of K, as one of its threads sees them.
struct Strip<'a, 'k> {
    spec: &'a SplitPlanes,
    from: View<'k>,
    batch: Vec<Value<'k>>,
    segment: Value<'k>,
    turns: Value<'k>,
    cells: Cells<'k>,
}

impl<'a, 'k> Strip<'a, 'k> {
    /// The strip of number `block` of the blocks. Neighbouring blocks take neighbouring rows.
    fn new(spec: &'a SplitPlanes, block: Value<'k>) -> Self {
        let (k, zero) = (block.builder(), block.builder().constant(Type::U32, 0));
        let (batch, block) = BatchIndex::new(k, &spec.split.batch, spec.segments * spec.strips).split(block);
        let (segment, strip) = if spec.is_segmented() {
            Divisor::new(k, "strips", spec.strips).divide(block)
        } else {
            (zero, block)
        };
        let cells = Cells::new(&spec.layout, k.thread(), [strip * spec.extent[0], zero]);
        Self {
            spec,
            from: View::new(k, &spec.split.from),
            batch,
            segment,
            turns: k.argument(spec.turns).named("turns"),
            cells,
        }
    }

    /// The block's first step of K in `turn`.
    fn first_step(&self, turn: Value<'k>) -> Value<'k> {
        (self.segment * self.turns + turn) * self.spec.extent[1]
    }

    /// This thread's elements in `turn`: a vector of each of its rows.
    fn read(&self, turn: Value<'k>) -> Vec<Value<'k>> {
        let window =
            self.from.window(&self.batch, [turn.builder().constant(Type::U32, 0), self.first_step(turn)]);
        self.from.read(window, &self.cells).into_iter().map(|number| number.to(Type::F32)).collect()
    }

    fn rows(&self) -> u32 {
        self.spec.layout.slot_count() / VECTOR
    }

    /// For each of this thread's rows, the summary of its own elements in all turns.
    fn summaries_of_elements(&self) -> Vec<Summary<'k>> {
        let k = self.turns.builder();
        let rows: Vec<_> = (0..self.rows()).map(|_| [0; 4].map(|zero| k.variable(Type::U32, zero))).collect();
        k.for_range(0, self.turns, |turn| {
            for (words, numbers) in rows.iter().zip(self.read(turn).chunks(VECTOR as usize)) {
                let before = Summary(words.map(|word| word.get()));
                let Summary(after) = numbers.iter().map(|&x| Summary::of(x)).fold(before, Summary::merge);
                words.iter().zip(after).for_each(|(word, after)| word.set(after));
            }
        });
        rows.iter().map(|words| Summary(words.map(|word| word.get()))).collect()
    }

    /// For each of this thread's rows, the summary of its share of the segments, from their `stored` summaries.
    fn summaries_of_segments(&self, stored: &View<'k>) -> Vec<Summary<'k>> {
        let ([row, column], sharers) = (self.cells.origin(), self.spec.extent[1] / VECTOR);
        let window = stored.window(&self.batch, [row, column / VECTOR * 4]);
        let of_row = |row| {
            let words =
                (0..MOST_SEGMENTS).step_by(sharers as usize).map(|first| window.load([row, 4 * first], 16));
            words.map(|words| Summary(std::array::from_fn(|word| words[word]))).reduce(Summary::merge)
        };
        (0..self.rows()).filter_map(of_row).collect()
    }
}

/// The words of the high plane of `scaled`, and those of its low plane.
fn cut<'k>(scaled: &[Value<'k>]) -> [Vec<Value<'k>>; 2] {
    let k = scaled[0].builder();
    let high = k.pack(DType::F16, scaled);
    let rests = scaled.iter().zip(k.unpack(DType::F16, &high, VECTOR)).map(|(&x, high)| (x - high) * LIFT);
    [high, k.pack(DType::F16, &Vec::from_iter(rests))]
}
