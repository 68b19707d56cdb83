//! Which kernel takes a product. The limits were measured on a Zen 5 and on a Xeon with AMX.
//!
//! The types choose a micro-kernel, and then the first of these that fits takes the product:
//!
//! | Kernel | B | Rows of A |
//! |---|---|---|
//! | [`Unpacking`] | Codes, with A rounded to bytes | Any, or beside AMX [`most_rounded_rows`] |
//! | [`Unpacking`] | Codes that have no decoder along K | Up to 18 |
//! | [`Small`] | Floats, up to 32 x 64 | Up to 32 |
//! | [`Decoding`] | Codes with a decoder | Up to [`decode::most_rows`] |
//! | [`FewRows`] | Dense along K | From where [`Thin`] ends, up to the micro-kernel's `few_rows` |
//! | [`Thin`] | Plain, and dense along either axis | Up to 4, or 20 of f32 or f64 if B is dense along N |
//! | [`Transposed`] | Dense along K | Up to 256 |
//! | [`Packed`] | Any | Any |
//!
//! With `batch_invariant`, only the first and the last are used.

use warploom_core::{BlockScales, DType, Packing, Problem};

use super::Kernel;
use super::block_scaled::BlockScaled;
use super::decoding::Decoding;
use super::few_rows::FewRows;
use super::packed::Packed;
use super::small::{self, Small};
use super::thin::{self, Thin};
use super::transposed::{self, Transposed};
use super::unpacking::Unpacking;
use crate::decode::{self, RUN};
use crate::job::Job;
use crate::micro::{self, MicroKernel, Types};
use crate::pack::Packer;
use crate::planes;
use crate::scratch::CACHE_LINE;
use crate::simd::InstructionSet;

/// Planes pay if M N / (M + N), the multiplies for each element that is split, is at least this.
const FEWEST_USES_OF_PLANES: f64 = 44.0;

/// Up to this many rows, a dot product of bf16 takes codes faster as they are decoded than once they are packed.
const MOST_ROWS_FOR_CODES: usize = 28;

/// What decides the kernel, beside the job.
#[derive(Clone, Copy)]
pub(crate) struct Choice {
    pub set: InstructionSet,
    /// Whether the product can be [run again](Interrupt::request_retry), should its numbers be out of range for bf16
    /// or for planes.
    pub can_retry: bool,
}

impl Choice {
    /// The kernel for matrices or groups of `rows` rows.
    pub(crate) fn kernel(self, job: &Job, rows: usize) -> Box<dyn Kernel> {
        let k = job.problem.k as usize;
        if !job.problem.is_block_scaled() {
            return self.unscaled(job, rows, k);
        }
        let inner = self.unscaled(job, rows, k.min(BlockScales::DEPTH as usize));
        Box::new(BlockScaled::new(self.set, inner, rows))
    }

    fn unscaled(self, job: &Job, rows: usize, k: usize) -> Box<dyn Kernel> {
        let (set, problem, types) = (self.set, &*job.problem, self.types(job, rows, k));
        let best = quickest(set, types);
        let packed = || Box::new(Packed::new(set, best, types.sums, rows)) as _;
        if let Some(kernel) = self.unpacking(job, rows, best).filter(|_| k > 0) {
            return Box::new(kernel);
        }
        // The other kernels sum in other orders.
        if problem.options.batch_invariant || k == 0 || !can_decode(problem, best.packer(set)) {
            return packed();
        }
        if small::suits(problem) {
            return Box::new(Small(Packer { set, element: types.sums }));
        }
        let weights = || [&job.b].into_iter().chain(&job.up).map(|b| b.matrix(0));
        let is_plain = weights().all(|b| b.plain().is_some());
        let product = Product { set, problem, types, best, rows, k, is_plain };
        let kernel = if k > 1 && weights().all(|b| b.has_dense_rows()) {
            product.dots().or_else(|| product.thin(true)).or_else(|| product.transposed())
        } else {
            product
                .thin(false)
                .filter(|_| weights().all(|b| b.plain().is_some_and(|b| b.transposed().has_dense_rows())))
        };
        kernel.unwrap_or_else(packed)
    }

    /// The kernel that multiplies `rows` rows by unpacked codes, if it may and beats packing them for `best`.
    fn unpacking(self, job: &Job, rows: usize, best: &MicroKernel) -> Option<Unpacking> {
        let (problem, unpacker) = (&*job.problem, job.b.unpacker?);
        let is_invariant = problem.options.batch_invariant;
        let is_outrun = best.is_amx && rows > most_rounded_rows(job);
        let rounding = micro::rounding(self.set, &unpacker).filter(|_| may_round(job) && !is_outrun);
        // AMX takes as long for one row as for 16, and only the formats that round their weights decode to f32.
        let is_short = best.is_amx && rows <= 8 && job.b.matrix(0).is_unpacked();
        let is_decoded = can_decode(problem, best.packer(self.set)) && !is_short;
        let exact = (!is_invariant && !is_decoded).then(|| micro::exact(self.set));
        let inner = rounding.or(exact).filter(|inner| rows <= inner.most_rows)?;
        Some(Unpacking::new(self.set, inner, unpacker, rows))
    }

    fn types(self, job: &Job, rows: usize, k: usize) -> Types {
        let (problem, packing) = (&*job.problem, job.problem.b.format.packing());
        let operands @ [a, b] = [problem.a.data().dtype, problem.b.data().dtype];
        let is_held = |dtype: DType| dtype.bytes() == 1 || (dtype == DType::BF16 && self.can_retry);
        let is_b_held = packing.map_or(is_held(b), |packing| {
            let scales = problem.b.parts[0].scales.as_ref().map(|scales| scales.dtype);
            // A weight that its format leaves in f32 may be rounded to the product's type.
            let is_bf16 = match packing.code.is_rounded() {
                true => scales == Some(DType::BF16) && decode::has_bf16(),
                false => problem.compute == DType::BF16,
            };
            packing.bounded && is_bf16
        });
        let uses = rows as f64 * problem.n as f64 / (rows as f64 + problem.n as f64);
        let suit_planes = self.can_retry && k >= planes::DEPTH && uses >= FEWEST_USES_OF_PLANES;
        let narrowed = Types {
            operands,
            sums: problem.compute.sum_type(),
            suit_bf16: true,
            suit_planes,
            is_swapped: false,
        };
        // AMX multiplies many rows of bf16 faster than anything does bytes whose scales change every few steps.
        let narrows = may_round(job)
            && rows > most_rounded_rows(job)
            && (a != DType::BF16 || self.can_retry)
            && (job.b.matrix(0).is_unpacked() || decode::has_bf16())
            && quickest(self.set, narrowed).is_amx;
        Types { suit_bf16: narrows || (is_held(a) && is_b_held), ..narrowed }
    }
}

/// Whether the activations of `job` may be rounded. Under unbounded scales a sum could overflow before it met their
/// scale.
fn may_round(job: &Job) -> bool {
    job.problem.options.activations == Some(DType::I8)
        && job.problem.b.format.packing().is_some_and(|packing| packing.bounded)
        && job.b.unpacker.is_some()
}

/// Up to how many rows of `job` are multiplied as bytes beside AMX. A format with one plane is quicker to decode for
/// it.
fn most_rounded_rows(job: &Job) -> usize {
    match job.problem.b.format.packing().map(|packing| packing.code.record().planes) {
        _ if job.problem.options.batch_invariant => usize::MAX,
        Some([4 | 8, 0]) => 16,
        _ => 32,
    }
}

/// Whether the rows of `problem`'s B can be converted or decoded along K into the element of `packer`.
fn can_decode(problem: &Problem, packer: Packer) -> bool {
    problem.b.format.packing().is_none_or(|packing| decode::has_decoder(packer, packing.code))
}

fn quickest(set: InstructionSet, types: Types) -> &'static MicroKernel {
    micro::candidates(set, types).find(|it| (it.is_quick)()).expect("every type has a micro-kernel")
}

/// A product for which the kernels that do not pack B are tried. Each method gives its kernel if that is faster.
struct Product<'a> {
    set: InstructionSet,
    problem: &'a Problem,
    types: Types,
    /// The micro-kernel for which B would be packed.
    best: &'static MicroKernel,
    rows: usize,
    k: usize,
    /// Whether B is multiplied as it lies.
    is_plain: bool,
}

impl Product<'_> {
    /// One of those that take dot products with a B that is dense along K.
    fn dots(&self) -> Option<Box<dyn Kernel>> {
        let Self { set, types, rows, k, is_plain, .. } = *self;
        let is_in_place = |micro: &MicroKernel| is_plain && micro.packer(set).keeps(types.operands[1]);
        // Weights of 8 bits are each rounded, and one instruction for 32 of them makes up for a slow dot product.
        let has_byte_codes =
            self.problem.b.format.packing().is_some_and(|it| it.code.is_rounded() && it.code.bits() == 8);
        let micro = micro::candidates(set, types)
            .find(|it| it.dots.is_some() && ((it.is_quick)() || is_in_place(it) || has_byte_codes))
            .filter(|it| can_decode(self.problem, it.packer(set)))?;
        let (packer, is_in_place) = (micro.packer(set), is_in_place(micro));
        // The transposed kernel would pad these rows by more than a third.
        let is_awkward = !self.best.is_amx && 4 * rows < 3 * rows.next_multiple_of(self.best.lanes);
        let few = match self.best {
            best if !is_plain && best.elements[0] == DType::BF16 && !best.is_amx => MOST_ROWS_FOR_CODES,
            best if is_in_place && !is_awkward => best.few_rows_in_place,
            best => best.few_rows_converted,
        };
        // Summing each element's lanes costs about a third of packing a vector.
        let most = few.min(3 * packer.bytes(k) / CACHE_LINE).max(thin::MAX_ROWS);
        if let Some(Packing { code, .. }) = self.problem.b.format.packing()
            && rows <= most.min(decode::most_rows(packer, code))
            && k.is_multiple_of(RUN)
        {
            return Some(Box::new(Decoding { packer, rows }));
        }
        // The thin kernel converts B in registers, once for each row.
        let is_thin =
            is_plain && types.sums.is_float() && rows <= if is_in_place { 1 } else { thin::MAX_ROWS };
        (rows <= most && !is_thin)
            .then(|| Box::new(FewRows::new(set, micro, types.sums, rows, is_in_place)) as _)
    }

    /// The thin kernel, for a B that `runs_along_k` or else along N.
    fn thin(&self, runs_along_k: bool) -> Option<Box<dyn Kernel>> {
        let Self { set, types: Types { sums, operands, .. }, rows, .. } = *self;
        let most = match runs_along_k {
            true => thin::MAX_ROWS,
            false if sums.is_float() && (Packer { set, element: sums }).keeps(operands[1]) => {
                thin::MAX_NATIVE_ROWS
            }
            // A dot product takes several steps at once, which soon pays for packing B.
            false => thin::MAX_ROWS / self.best.packer(set).word_steps(),
        };
        (self.is_plain && rows <= most).then(|| Box::new(Thin { set, sums, runs_along_k, rows }) as _)
    }

    /// The transposed kernel, for a B that is dense along K.
    fn transposed(&self) -> Option<Box<dyn Kernel>> {
        let Self { set, problem, types, best, rows, k, .. } = *self;
        // The rows of A are padded to whole registers, which a weight that has to be decoded anyway makes up for less.
        let fills_registers = rows.wrapping_neg() % best.lanes <= best.lanes / 2;
        // Only AMX has strips of whole vectors of rows, without which GGUF's scales are slow to load.
        let is_quick = |packing: Packing| best.is_amx || (packing.code.is_rounded() && fills_registers);
        let streams = self.is_plain || problem.b.format.packing().is_some_and(is_quick);
        // It transposes A and the sums, which must be much smaller than B.
        let most =
            transposed::MAX_ROWS.min(problem.n as usize / 2).min(k / best.packer(set).word_steps() / 2);
        let micro = || quickest(set, Types { is_swapped: true, ..types });
        (streams && rows <= most).then(|| Box::new(Transposed::new(set, micro(), types.sums)) as _)
    }
}
