//! Micro-kernels as records: the inner loops of the kernels, and the tables that they are chosen from.
//!
//! All but those of `blocks` read operands as *words*. A word is as wide as a sum, and holds one step of K, two of bf16
//! or four of bytes. Packed A is rows of words, and packed B is panels in which each word of K is a row of the tile's
//! width.

mod amx;
#[cfg(target_arch = "aarch64")]
#[expect(unsafe_code, reason = "instructions need their extension")]
mod arm;
mod blocks;
mod vector;
#[cfg(target_arch = "x86_64")]
#[expect(unsafe_code, reason = "instructions need their extension")]
mod x86;

use warploom_core::DType;

use crate::decode::Unpacker;
use crate::pack::Packer;
use crate::prefetcher::Prefetcher;
use crate::simd::{Extension, InstructionSet, Isa, MAX_LANES, with_isa};
use amx::model::Model;
pub(crate) use blocks::{BlockKernel, Blocks};
use vector::{Fma, record, with_dots};

#[cfg(target_arch = "x86_64")]
pub(crate) use amx::hardware::is_present as has_amx;
#[cfg(target_arch = "x86_64")]
pub(crate) use x86::is_amd;

/// The words in a slice of K, for [`Sweep`].
pub(crate) const DEPTH: usize = 256;
/// The words from one packed row of A to the next. The padding keeps neighbours in different sets of the cache.
pub(crate) const A_PITCH: usize = DEPTH + MAX_LANES;
/// The words of K from one round of prefetches to the next.
pub(crate) const BEAT: usize = 16;
/// The most bytes of a row in a slice of K, for [`Dots`].
pub(crate) const DOTS_DEPTH: usize = 16384;
/// The bytes from one of its rows of A to the next.
pub(crate) const DOTS_PITCH: usize = DOTS_DEPTH + 64;
/// How many rows of B it reads side by side.
pub(crate) const STREAMS: usize = 4;

/// One way to multiply packed operands.
#[derive(Clone, Copy)]
pub(crate) struct MicroKernel {
    /// The types to which A and B are packed. Only bytes can differ, in their signedness.
    pub elements: [DType; 2],
    /// The type of the sums, in which I32 also stands for U32.
    pub sums: DType,
    /// The rows and the columns of the accumulators. A panel of B has as many columns.
    pub tile: [usize; 2],
    /// The columns in a register. The last panel is only as many registers wide as it needs.
    pub lanes: usize,
    /// A slice of K is padded with zeros to a multiple of this many words.
    pub word_granule: usize,
    /// Whether a panel's rows come in pairs, in which a column's two words are adjacent: a register of the first row
    /// has the first half of its columns, and that of the second row the rest.
    pub pairs_words: bool,
    /// Whether it multiplies tile registers. It then has a record for every pair of signs, and reads A at any pitch.
    pub is_amx: bool,
    /// Whether it multiplies f32 as [planes](crate::planes).
    pub has_planes: bool,
    /// Up to this many rows of A, dot products with a converted B are faster than packing B for this.
    pub few_rows_converted: usize,
    /// Up to this many rows of A, dot products with a B that is read as it lies are faster than packing B for this.
    pub few_rows_in_place: usize,
    /// Whether this processor has the instructions. The other functions panic if not.
    pub is_available: fn() -> bool,
    /// Whether it multiplies faster on this processor than those after it in the table. If not, it only saves
    /// converting B.
    pub is_quick: fn() -> bool,
    pub sweep: fn(Sweep),
    pub dots: Option<fn(Dots)>,
}

/// The work of adding the product of some rows of A and every panel of a block of B to their sums.
pub(crate) struct Sweep<'a> {
    /// Has room for whole tiles' rows, as do the sums.
    pub a: &'a [u8],
    /// The bytes from one to the next: [`A_PITCH`] words, except for AMX.
    pub a_pitch: usize,
    pub panels: &'a [u8],
    /// The rows of A, the columns of B and the words of K.
    pub shape: [usize; 3],
    pub sums: &'a mut [u8],
    /// The words from one row of sums to the next.
    pub pitch: usize,
    /// Whether the sums hold nothing yet.
    pub is_fresh: bool,
    /// What to prefetch meanwhile. Each gets a beat for every [`BEAT`] words of every tile.
    pub prefetchers: [&'a mut Prefetcher; 2],
}

/// The work of adding the dot products of some rows of A and [`STREAMS`] rows of B to their sums.
pub(crate) struct Dots<'a> {
    /// Rows [`DOTS_PITCH`] bytes apart, each padded with zeros to whole cache lines.
    pub a: &'a [u8],
    /// Rows of one length, with any alignment.
    pub b: [&'a [u8]; STREAMS],
    /// What each byte of B is to be xored with, if the elements are bytes.
    pub flip: u8,
    pub sums: &'a mut [u8],
    /// The words from a sum to that of the next row of A, and to that of the next stream.
    pub strides: [usize; 2],
    /// The rows of B to prefetch meanwhile.
    pub upcoming: [*const u8; STREAMS],
}

/// What a micro-kernel is chosen by.
#[derive(Clone, Copy)]
pub(crate) struct Types {
    /// The stored types of A and B.
    pub operands: [DType; 2],
    pub sums: DType,
    /// Whether both operands may be multiplied as bf16, by instructions that take subnormals as zero.
    pub suit_bf16: bool,
    /// Whether f32 may be multiplied as planes.
    pub suit_planes: bool,
    /// Whether A is to be the micro-kernel's second operand, and B its first.
    pub is_swapped: bool,
}

impl MicroKernel {
    /// What packs its operands with the vectors of `set`.
    pub(crate) fn packer(&self, set: InstructionSet) -> Packer {
        Packer { set, element: self.elements[0] }
    }

    /// The rows of a tile whose panel has at most half the width. No [`Sweep`] has more.
    pub(crate) fn tallest(&self) -> usize {
        if self.is_amx { self.tile[0] } else { 2 * self.tile[0] }
    }

    /// By what share of a tile the slowest thread is likely to finish after the others. While a core's other thread is
    /// busy, AMX has a third of its rate, and planes leave it little else to wait for.
    pub(crate) fn unevenness(&self) -> f64 {
        if self.has_planes { 1.0 / 3.0 } else { 0.0 }
    }

    /// About how many beats sweeps over this `shape` have.
    pub(crate) fn beats(&self, [rows, columns, words]: [usize; 3]) -> usize {
        let [height, width] = self.tile;
        let last = match columns % width {
            0 => 0,
            rest => rows.div_ceil(if 2 * rest <= width { self.tallest() } else { height }),
        };
        (columns / width * rows.div_ceil(height) + last) * words.div_ceil(BEAT)
    }

    fn takes(&self, Types { operands, sums, suit_bf16, suit_planes, is_swapped }: Types) -> bool {
        let are_bytes = operands.iter().all(|dtype| matches!(dtype, DType::I8 | DType::U8));
        self.sums == if sums == DType::U32 { DType::I32 } else { sums }
            && (suit_planes || !self.has_planes)
            && match self.elements[usize::from(is_swapped)] {
                DType::BF16 => suit_bf16,
                element @ (DType::I8 | DType::U8) => {
                    let is_b_taken = !self.is_amx || operands[1] == self.elements[usize::from(!is_swapped)];
                    are_bytes && operands[0] == element && is_b_taken
                }
                element => are_bytes || element == self.sums,
            }
    }
}

/// The micro-kernels of `set` that take these `types` on this processor, fastest first. There is at least one.
pub(crate) fn candidates(set: InstructionSet, types: Types) -> impl Iterator<Item = &'static MicroKernel> {
    fn plain<I: Isa>(_: I) -> &'static [MicroKernel] {
        const {
            &[
                with_dots::<Fma<I, f32>>([DType::F32; 2]),
                with_dots::<Fma<I, f64>>([DType::F64; 2]),
                record::<Fma<I, f32>, i32>([DType::F32; 2]),
                record::<Fma<I, i32>, i32>([DType::I32; 2]),
                record::<Fma<I, i64>, i64>([DType::I64; 2]),
            ]
        }
    }
    let tiles: &[_] = match set.extension {
        #[cfg(target_arch = "x86_64")]
        Extension::Amx => const { &amx::micro_kernels::<amx::hardware::Hardware>() },
        Extension::AmxModel => const { &amx::micro_kernels::<Model>() },
        _ => &[],
    };
    let all = tiles.iter();
    #[cfg(target_arch = "x86_64")]
    let all = all.chain(x86::micro_kernels(set));
    #[cfg(target_arch = "aarch64")]
    let all = all.chain(arm::micro_kernels(set));
    all.chain(with_isa!(set, |isa| plain(isa))).filter(move |it| it.takes(types) && (it.is_available)())
}

/// Gives back the registers that micro-kernels keep from one sweep to the next. A thread calls this before it runs any
/// code that is not this crate's.
pub(crate) fn release_registers() {
    #[cfg(target_arch = "x86_64")]
    amx::hardware::release();
}

/// The kernel of `set` that multiplies blocks by A as it is.
pub(crate) fn exact(set: InstructionSet) -> &'static BlockKernel {
    fn of<I: Isa>(_: I) -> &'static BlockKernel {
        const { &blocks::exact::<I>() }
    }
    with_isa!(set, |isa| of(isa))
}

/// The fastest kernel of `set` that rounds A to bytes and takes those of `unpacker`, if this processor has one.
pub(crate) fn rounding(set: InstructionSet, unpacker: &Unpacker) -> Option<&'static BlockKernel> {
    #[cfg(target_arch = "x86_64")]
    let all = x86::rounding(set);
    #[cfg(target_arch = "aarch64")]
    let all = arm::rounding(set);
    #[cfg(not(any(target_arch = "x86_64", target_arch = "aarch64")))]
    let (all, _): (&[BlockKernel], _) = (&[], set);
    all.iter().find(|it| unpacker.largest <= it.largest && (it.is_available)())
}
