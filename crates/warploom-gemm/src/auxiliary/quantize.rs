//! The kernel that quantises activations, with one scale for each *span* of a row.
//!
//! Some threads share each span. Each holds its vectors in registers while they find the largest magnitude, so memory
//! is read once. Only a span that is too long for that is read again, from L2.

use warploom_core::{Code, DType, Matrix, Result, Scalar, element, ensure};
use warploom_kernel::{Builder, Capability, Digit, Launch, Layout, Program, Space, Target, Type, Value};

use super::elementwise::block_threads;
use super::peak::{ClusterPeak, largest_of};
use crate::decode::bytes;
use crate::problem::{BLOCK, RUN, Repacked, SIZE_LIMIT, Tensor};
use crate::schedule::{BatchIndex, Divisor, await_previous_kernel, let_next_kernel_start};
use crate::tile::{Cells, Element, View, Window};

/// The codes that a thread writes at once, and the most such vectors that it holds.
const VECTOR: u32 = 16;
const MOST_HELD: u32 = 4;
/// The most threads of a block that share a span which they can hold. An SM then has room for several blocks, and some
/// load while the others round.
const USUAL_SHARERS: u32 = 256;
/// The most threads of a block that share any span.
const MOST_SHARERS: u32 = 512;
/// Where the target has clusters, the vectors of a long span for each block, and the most blocks that share one.
const BLOCK_VECTORS: u32 = 512;
const MOST_BLOCKS: u32 = 4;

/// The program that quantises an `[m, k]` matrix to e4m3, e5m2 or i8, in spans of 128 or, if `span >= k`, of a row.
///
/// It binds the input, the codes, which are dense and row-major, and the f32 scales, `[m, ⌈k / span⌉]`, which are
/// dense and column-major. A scale is the span's largest magnitude over the type's largest number, rounded up if it
/// is subnormal, or 1 for a span of zeros. A code is the element over its scale, rounded to nearest.
pub fn quantize_rows(
    input: &Matrix,
    [m, k]: [u64; 2],
    to: DType,
    span: u64,
    target: &Target,
) -> Result<Program> {
    ensure!(
        span == BLOCK.into() || span >= k,
        Invalid,
        "a scale covers {BLOCK} elements or a row, not {span}"
    );
    if m == 0 || k == 0 {
        return Ok(Program::default());
    }
    let spans = k.div_ceil(span);
    let quantize = Quantize {
        from: &Tensor::bound("x", 0, input, [m, k]),
        to: &Tensor::bound("codes", 1, &Matrix::dense(to, &[], [m, k]), [m, k]),
        scales: &Tensor::bound(
            "scales",
            2,
            &Matrix::dense(DType::F32, &[], [spans, m]).transposed(),
            [m, spans],
        ),
        batch: &[],
        gather: None,
        order: None,
    };
    Ok(Program { launches: vec![quantize.launch(target)?], scratch_bytes: 0 })
}

/// What one launch quantises. A span is a whole row if there is one scale for each, and else [`BLOCK`] elements.
pub(super) struct Quantize<'a> {
    from: &'a Tensor,
    to: &'a Tensor,
    scales: &'a Tensor,
    batch: &'a [u64],
    /// For each row of the codes, the row of the input.
    gather: Option<&'a Tensor>,
    /// The format of the weight whose [order of K](bytes::place) the codes take.
    order: Option<Code>,
}

impl<'a> Quantize<'a> {
    /// The launch that makes `copy`, if that is a repack which rounds activations.
    pub(super) fn of(copy: &'a Repacked) -> Option<Self> {
        let Repacked { from, to, batch, gather, rounding, .. } = copy;
        let (scales, code) = rounding.as_ref()?;
        Some(Self { from, to, scales, batch, gather: gather.as_ref(), order: Some(*code) })
    }

    pub(super) fn launch(&self, target: &Target) -> Result<Launch> {
        let [rows, columns] = self.to.size;
        require!(
            self.spans().max(columns) < SIZE_LIMIT,
            "{rows}x{columns} is too large to quantise on a GPU"
        );
        let sharing @ Sharing { sharers, threads, blocks } = Sharing::new(self.length(), target);
        let k = Builder::new("quantize", target, threads);
        self.run(&k, sharing);
        k.finish((self.spans() as u32).div_ceil(threads / sharers).saturating_mul(blocks))
    }

    /// The spans in all rows of all matrices.
    fn spans(&self) -> u64 {
        self.batch.iter().chain(&self.scales.size).fold(1, |total, &size| total.saturating_mul(size))
    }

    /// The elements in a span.
    fn length(&self) -> u32 {
        if self.scales.size[1] == 1 { self.to.size[1] as u32 } else { BLOCK }
    }

    fn run<'k>(&self, k: &'k Builder, Sharing { sharers, threads, blocks }: Sharing) {
        let [input, codes, scales] = [self.from, self.to, self.scales].map(|tensor| View::new(k, tensor));
        let cluster = (blocks > 1).then(|| ClusterPeak::new(k, blocks, threads));
        let index = k.block() / blocks * (threads / sharers) + k.thread() / sharers;
        let sharer = k.block() % blocks * sharers + k.thread() % sharers;
        let [rows, spans] = self.scales.size.map(|size| size as u32);
        let (batch, within) = BatchIndex::new(k, self.batch, rows * spans).split(index);
        let (row, span) = Divisor::new(k, "spans", spans).divide(within);
        // Threads past the last span take a row past the edge, so that all reach the barrier.
        let row = index.lt(k.argument(self.spans() as u32).named("all_spans")).select(row, SIZE_LIMIT as u32);
        let (first, stride) = (sharer * VECTOR, blocks * sharers * VECTOR);
        let held_columns = Some(self.length().div_ceil(stride))
            .filter(|&count| count <= MOST_HELD)
            .map(|count| Vec::from_iter((0..count).map(|index| first + index * stride)));
        let_next_kernel_start(k);
        if let Some(columns) = held_columns.as_ref().filter(|_| self.gather.is_none() && input.axis == 1) {
            prefetch(input.window(&batch, [row, span * BLOCK]), columns, threads);
        }
        await_previous_kernel(k);
        let source = input.window(&batch, [self.source_row(&batch, row), span * BLOCK]);
        let vectors = Vectors { input: &input, source, order: self.order };
        let held = held_columns.map(|all| Vec::from_iter(all.into_iter().map(|at| (at, vectors.read(at)))));
        let each_vector = |body: &dyn Fn(Value<'k>, &[Element<'k>])| match &held {
            Some(held) => held.iter().for_each(|(column, elements)| body(*column, elements)),
            None => k.for_step(first, k.argument(self.length()).named("span_length"), stride, |column| {
                body(column, &vectors.read(column));
            }),
        };

        // Magnitudes order as their bits do, with NaN above infinity, where a float's maximum would drop it. The
        // elements stay packed meanwhile, so that they take few registers.
        let peak = k.variable(Type::U32, 0);
        each_vector(&|_, elements| {
            peak.set(elements.iter().fold(peak.get(), |peak, x| peak.max(x.at_top(input.dtype) << 1)));
        });
        let peak =
            cluster.map_or_else(|| largest_of(peak.get(), sharers, threads), |it| it.largest(peak.get()));
        let peak = peak >> (33 - 8 * input.dtype.bytes());
        let scale = scale_for(k.unpack(input.dtype, &[peak], 1)[0], codes.dtype);
        let at = scales.window(&batch, [row, span]);
        k.store(Space::Global, DType::F32, at.address([0, 0]), scale, at.contains([0, 0]) & sharer.eq(0));

        let divide = dividing_by(scale);
        each_vector(&|column, elements| {
            let quotients = Vec::from_iter(elements.iter().map(|x| divide(x.number(input.dtype))));
            let at = codes.window(&batch, [row, span * BLOCK + column]);
            codes.store(at, &neighbours(k, VECTOR), &Element::pack(codes.dtype, &quotients));
        });
    }

    /// The row of the input that becomes `row` of the codes, in the matrix with the indices `batch`. A gathered index
    /// that is out of range gives a row past the edge.
    fn source_row<'k>(&self, batch: &[Value<'k>], row: Value<'k>) -> Value<'k> {
        let (k, Some(gather)) = (row.builder(), self.gather) else { return row };
        let at = View::new(k, gather).window(batch, [row, k.constant(Type::U32, 0)]);
        let index = k.load(Space::Global, gather.dtype, at.address([0, 0]), at.contains([0, 0]));
        let index = index.to(Type::I64).to(Type::U64).min(SIZE_LIMIT).to(Type::U32);
        at.contains([0, 0]).select(index, SIZE_LIMIT as u32)
    }
}

/// How threads share out the spans. It depends on their length alone, so one kernel serves any number of rows.
#[derive(Clone, Copy)]
struct Sharing {
    /// The threads of a block that take one span, and all in the block.
    sharers: u32,
    threads: u32,
    /// The blocks that take one span, so that a few long rows still occupy many SMs.
    blocks: u32,
}

impl Sharing {
    fn new(length: u32, target: &Target) -> Self {
        let (hardware, vectors) = (&target.hardware, length.div_ceil(VECTOR));
        let blocks = vectors.div_ceil(BLOCK_VECTORS).min(hardware.max_cluster.min(MOST_BLOCKS));
        if blocks > 1 {
            return Self { sharers: USUAL_SHARERS, threads: USUAL_SHARERS, blocks };
        }
        let most = 1 << hardware.max_threads.min(MOST_SHARERS).ilog2();
        let sharers = vectors.min(USUAL_SHARERS).max(vectors.div_ceil(MOST_HELD));
        let sharers = sharers.next_power_of_two().clamp(BLOCK / VECTOR, most);
        Self { sharers, threads: sharers.max(1 << block_threads(target).ilog2()), blocks: 1 }
    }
}

/// Prefetches the vectors at `columns` of `span` to L2, in those blocks that start while the previous kernel still
/// runs. A block has `threads` threads.
fn prefetch<'k>(span: Window<'k>, columns: &[Value<'k>], threads: u32) {
    let k = columns[0].builder();
    let hardware = &k.target().hardware;
    if k.target().has(Capability::DependentLaunch) {
        let is_early = k.block().lt(hardware.sm_count * (hardware.threads_per_sm / threads));
        for at in columns.iter().map(|&column| span.moved([k.constant(Type::U32, 0), column])) {
            k.when(is_early & at.contains([0, 0]), || k.prefetch(at.address([0, 0])));
        }
    }
}

/// The cells of `count` consecutive elements of a row.
pub(super) fn neighbours(k: &Builder, count: u32) -> Cells<'_> {
    let zero = k.constant(Type::U32, 0);
    Cells::new(&Layout::new([], [Digit::columns(count, 1)]), zero, [zero; 2])
}

/// One span of the input.
struct Vectors<'a, 'k> {
    input: &'a View<'k>,
    source: Window<'k>,
    order: Option<Code>,
}

impl<'k> Vectors<'_, 'k> {
    /// The elements that become the vector of codes at `column` of the span.
    fn read(&self, column: Value<'k>) -> Vec<Element<'k>> {
        let k = column.builder();
        let read = |column, count| {
            self.input.load(self.source.moved([k.constant(Type::U32, 0), column]), &neighbours(k, count))
        };
        let Some(code) = self.order else { return read(column, VECTOR) };
        // The second vector of a run is made as the first is, from steps of K that are a fixed distance on.
        let step_at = |place: u32| {
            (0..RUN).find(|&step| bytes::place(code, step) == place).expect("each place is taken")
        };
        let start = column / RUN * RUN + column / VECTOR % 2 * step_at(VECTOR);
        let steps = Vec::from_iter((0..VECTOR).map(step_at));
        let halves = [0, steps[VECTOR as usize - 1] / 8 * 8].map(|first| read(start + first, 8));
        steps.into_iter().map(|step| halves[usize::from(step >= 8)][step as usize % 8]).collect()
    }
}

/// The scale that takes the magnitude `peak` to the largest number of `dtype`.
fn scale_for(peak: Value<'_>, dtype: DType) -> Value<'_> {
    let largest = element::round(dtype, Scalar::Float(f64::MAX)).to_f64();
    let scale = peak / largest;
    let clips = scale.lt(f64::from(f32::MIN_POSITIVE)) & (scale * largest).lt(peak);
    let scale = (scale.bitcast(Type::U32) + clips.to(Type::U32)).bitcast(Type::F32);
    scale.ne(0).select(scale, 1)
}

/// Divides numbers by `scale`, rounding as a division does, in a third of its instructions: a product with the inverse
/// is corrected once by its remainder.
fn dividing_by<'k>(scale: Value<'k>) -> impl Fn(Value<'k>) -> Value<'k> {
    let k = scale.builder();
    // A tiny scale has no finite inverse, and its remainders would be subnormal.
    let lift = scale.lt(2_f64.powi(-60)).select(k.constant(Type::F32, 2_f64.powi(64)), 1);
    let (scale, inverse) = (scale * lift, k.constant(Type::F32, 1) / (scale * lift));
    move |number| {
        let quotient = number * lift * inverse;
        (-quotient.mul_add(scale, -(number * lift))).mul_add(inverse, quotient)
    }
}
