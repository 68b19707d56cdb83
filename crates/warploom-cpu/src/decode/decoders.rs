//! The ways to decode a run of codes, and the choice among them.

use bytemuck::Pod;
use warploom_core::quantized::Record;
use warploom_core::{Code, DType};

use super::{Format, RUN};
use crate::pack::Packer;
use crate::simd::{Processor, Simd, with_isa};
use crate::stored::{E4m3, Stored};

/// A run of weights as f32.
pub(super) type Floats = [[f32; 16]; 2];

/// The vector in which `D` sums products.
pub(super) type Accumulator<D> = <<D as Decoder>::Isa as Simd<f32>>::Vector;

/// Turns runs of one kind of code into weights, in the order of K. A value proves that the processor can.
pub(super) trait Decoder: Copy {
    /// A run of codes.
    type Codes: Pod;
    /// What the runs under one scale share.
    type Group: Copy;
    /// A run of weights, or of A.
    type Run: Pod;
    /// Has the vectors of f32 in which products are summed.
    type Isa: Simd<f32>;
    /// Whether a run takes so few instructions that a loop should take four at a time.
    const IS_QUICK: bool = false;
    /// How many rows of A the registers let it multiply at once.
    const ROWS: usize = 1;

    fn isa(self) -> Self::Isa;

    /// As [`Processor::vectorize`].
    #[inline(always)]
    fn vectorize<R>(self, body: impl FnOnce() -> R) -> R {
        self.isa().vectorize(body)
    }

    /// `shift` is one of the [loaded](super::Loaded::shifts) ones.
    fn group(self, format: &Format, scale: f32, shift: f32) -> Self::Group;

    fn decode(self, format: &Format, group: &Self::Group, codes: &Self::Codes) -> Self::Run;

    /// The weights that meet one `run` of A in a trip through `codes`, once A is [arranged](super::Codes::arrange).
    #[inline(always)]
    fn decode_arranged(
        self,
        format: &Format,
        group: &Self::Group,
        codes: &[Self::Codes],
        run: usize,
    ) -> Self::Run {
        self.decode(format, group, &codes[run])
    }

    /// Adds the products of two runs to `accumulator`.
    fn accumulate(self, accumulator: Accumulator<Self>, a: &Self::Run, b: &Self::Run) -> Accumulator<Self>;
}

/// A loop that is compiled for each decoder.
pub(super) trait Task {
    fn run<D: Decoder>(self, decoder: D);
}

/// Runs `task` with the fastest decoder to the packer's element, for any scales or for those [in
/// range](Format::are_in_range).
pub(super) fn with_decoder(packer: Packer, format: &Format, is_in_range: bool, task: impl Task) {
    fn general<I: Simd<f32>, const IS_IN_RANGE: bool>(isa: I, code: Code, task: impl Task) {
        match code {
            Code::Int4 | Code::E2M1 => task.run(Table::<I, IS_IN_RANGE>(isa)),
            Code::Int8 => task.run(Bytes::<I, false, IS_IN_RANGE>(isa)),
            Code::E4M3 => task.run(Bytes::<I, true, IS_IN_RANGE>(isa)),
            _ => unreachable!("{code:?} is decoded from its record"),
        }
    }
    #[cfg(target_arch = "x86_64")]
    {
        use super::shuffles::Shuffles;
        use crate::simd::Vectors::Avx2;
        use warploom_core::DType::{BF16, F16};
        match (packer.element, packer.set.vectors, format.scale_type, is_in_range && format.code.bits() == 4)
        {
            (BF16, ..) => return super::pairs::with_decoder(format.code, task),
            (_, Avx2(isa), F16, true) => return task.run(Shuffles::<true>(isa)),
            (_, Avx2(isa), BF16, true) => return task.run(Shuffles::<false>(isa)),
            _ => {}
        }
    }
    with_isa!(packer.set, |isa| match is_in_range {
        true => general::<_, true>(isa, format.code, task),
        false => general::<_, false>(isa, format.code, task),
    });
}

/// Whether `code` has a decoder to the element of `packer`.
pub(crate) fn has_decoder(packer: Packer, code: Code) -> bool {
    let Record { planes, subscales, .. } = *code.record();
    let is_in_runs = matches!(planes, [4 | 8, 0]) && subscales.is_none_or(|it| it.span as usize == RUN);
    match packer.element {
        DType::BF16 => is_in_runs && super::has_bf16(),
        _ => code.is_rounded(),
    }
}

/// Up to how many rows of A it is faster to decode in registers, once for every [few](Decoder::ROWS), than once into
/// L1.
pub(crate) fn most_rows(packer: Packer, code: Code) -> usize {
    fn lanes<I: Simd<f32>>(_: I) -> usize {
        I::LANES
    }
    match (code.bits(), with_isa!(packer.set, |isa| lanes(isa)), packer.element) {
        // The look-ups take other ports than the multiplies.
        (4, 16, DType::BF16) => 15,
        (4, 16, _) => 10,
        (_, _, DType::BF16) => 4,
        (4, ..) => 2,
        _ => 1,
    }
}

/// A group of 4-bit codes has only 16 weights, which are rounded once and then looked up.
#[derive(Clone, Copy)]
struct Table<I, const IS_IN_RANGE: bool>(I);

impl<I: Simd<f32>, const IS_IN_RANGE: bool> Decoder for Table<I, IS_IN_RANGE> {
    type Codes = [u8; 16];
    type Group = [f32; 16];
    type Run = Floats;
    type Isa = I;
    const IS_QUICK: bool = IS_IN_RANGE && I::LANES == 16;
    const ROWS: usize = if Self::IS_QUICK { 4 } else { 1 };

    #[inline(always)]
    fn isa(self) -> I {
        self.0
    }

    #[inline(always)]
    fn group(self, format: &Format, scale: f32, zero: f32) -> [f32; 16] {
        let mut weights = format.weights(scale, zero);
        for weight in &mut weights {
            *weight = format.rounded::<IS_IN_RANGE>(*weight);
        }
        weights
    }

    #[inline(always)]
    fn decode(self, _: &Format, table: &[f32; 16], codes: &[u8; 16]) -> Floats {
        self.0.look_up(*table, codes)
    }

    #[inline(always)]
    fn decode_arranged(self, _: &Format, table: &[f32; 16], codes: &[[u8; 16]], run: usize) -> Floats {
        self.0.look_up_arranged(*table, &codes[run])
    }

    #[inline(always)]
    fn accumulate(self, accumulator: I::Vector, a: &Floats, b: &Floats) -> I::Vector {
        accumulate(self.0, accumulator, a, b)
    }
}

/// 8-bit codes are scaled and rounded one by one.
#[derive(Clone, Copy)]
struct Bytes<I, const IS_FLOAT: bool, const IS_IN_RANGE: bool>(I);

impl<I: Simd<f32>, const IS_FLOAT: bool, const IS_IN_RANGE: bool> Decoder
    for Bytes<I, IS_FLOAT, IS_IN_RANGE>
{
    type Codes = [[u8; 16]; 2];
    type Group = [f32; 2];
    type Run = Floats;
    type Isa = I;

    #[inline(always)]
    fn isa(self) -> I {
        self.0
    }

    #[inline(always)]
    fn group(self, _: &Format, scale: f32, zero: f32) -> [f32; 2] {
        [scale, zero]
    }

    #[inline(always)]
    fn decode(self, format: &Format, &[scale, zero]: &[f32; 2], codes: &[[u8; 16]; 2]) -> Floats {
        let mut run = [[0.0; 16]; 2];
        for (weights, &codes) in run.iter_mut().zip(codes) {
            *weights = values::<IS_FLOAT>(self.0, codes);
            for weight in weights {
                *weight = format.rounded::<IS_IN_RANGE>(match IS_FLOAT {
                    true => format.coarsened(scale * *weight),
                    false => scale * (*weight - zero),
                });
            }
        }
        run
    }

    #[inline(always)]
    fn accumulate(self, accumulator: I::Vector, a: &Floats, b: &Floats) -> I::Vector {
        accumulate(self.0, accumulator, a, b)
    }
}

/// What 16 packed e4m3 or u8 codes stand for, in the order of K.
#[inline(always)]
pub(super) fn values<const IS_FLOAT: bool>(processor: impl Processor, codes: [u8; 16]) -> [f32; 16] {
    if IS_FLOAT {
        E4m3::read_vector(processor, &processor.unzip(codes))
    } else {
        processor.widen_unzipped(codes)
    }
}

#[inline(always)]
pub(super) fn accumulate<I: Simd<f32>>(
    isa: I,
    mut accumulator: I::Vector,
    a: &Floats,
    b: &Floats,
) -> I::Vector {
    for index in 0..RUN / I::LANES {
        let [a, b] = [I::vector(a.as_flattened(), index), I::vector(b.as_flattened(), index)];
        accumulator = isa.mul_add(a, b, accumulator);
    }
    accumulator
}

#[cfg(test)]
mod tests {
    use warploom_core::{Packing, Scalar, element};

    use super::*;
    use crate::simd::InstructionSet;

    /// Decodes the first run of some codes under a scale and a shift.
    struct Decode<'a>(&'a Format, [f32; 2], &'a [u8; RUN], &'a mut [u8]);

    impl Task for Decode<'_> {
        fn run<D: Decoder>(self, decoder: D) {
            let Self(format, [scale, shift], codes, weights) = self;
            let run = decoder.vectorize(
                #[inline(always)]
                || {
                    decoder.decode(
                        format,
                        &decoder.group(format, scale, shift),
                        &bytemuck::cast_slice(codes)[0],
                    )
                },
            );
            weights[..size_of_val(&run)].copy_from_slice(bytemuck::bytes_of(&run));
        }
    }

    #[test]
    fn every_code_under_scales_of_every_size_decodes_as_in_core() {
        let codes = [(Code::Int4, 5), (Code::Int8, 131), (Code::E4M3, 0)];
        let cases = [DType::F16, DType::BF16].into_iter().flat_map(|dtype| codes.map(|code| (dtype, code)));
        for (dtype, (code, zero)) in cases.chain([(DType::BF16, (Code::E2M1, 0))]) {
            let (format, scales) =
                (Format::new(code, dtype), (0..=u16::MAX).step_by(31).chain([0x7c00, 0x7f80]));
            for (bits, first) in scales.zip((0..=255).step_by(32).cycle()) {
                let scale = element::read_f64(dtype, &bits.to_ne_bytes());
                let codes: [u8; RUN] = std::array::from_fn(|byte| first + (byte * 13 % RUN) as u8);
                let suits_bf16 =
                    dtype == DType::BF16 && Packing::is_bounded(code, scale) && super::super::has_bf16();
                let packers = InstructionSet::available().map(|set| Packer { set, element: DType::F32 });
                let to_bf16 =
                    suits_bf16.then(|| Packer { set: InstructionSet::best(), element: DType::BF16 });
                for packer in packers.chain(to_bf16) {
                    let mut weights = [0; 4 * RUN];
                    let shift =
                        f32::from(zero) * if packer.element == DType::BF16 { -scale as f32 } else { 1.0 };
                    let task = Decode(&format, [scale as f32, shift], &codes, &mut weights);
                    with_decoder(packer, &format, format.are_in_range(&[scale as f32]), task);
                    for k in 0..RUN {
                        let exact = Scalar::Float(scale * code.value(code.read(&codes, k), zero));
                        let got = element::read_f64(packer.element, &weights[packer.bytes(k)..]);
                        let want = element::round(dtype, exact).to_f64();
                        assert!(
                            got == want || (got.is_nan() && want.is_nan()),
                            "{code:?} by {scale} with {:?}: {got}, not {want}",
                            packer.set
                        );
                    }
                }
            }
        }
    }
}
