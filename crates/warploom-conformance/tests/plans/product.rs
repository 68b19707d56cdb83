//! Seeded products with all options together. They have no data, so they can be of any size.

use warploom::DType::{self, *};
use warploom::{Matmul, Quantization, QuantizedView, Result, TensorView};
use warploom_core::Problem;
use warploom_core::random::Random;

const TYPES: [DType; 14] = [BF16, BF16, BF16, F16, F16, F32, TF32, F64, E4M3, E5M2, I8, U8, I32, U32];
const FORMATS: [Quantization; 4] =
    [Quantization::INT4, Quantization::INT8, Quantization::MXFP4, Quantization::FP8];

/// Epilogues of `x`, which stands for the accumulators or, in a gated product, for `silu(gate) * up`.
const EPILOGUES: [&str; 11] = [
    "x",
    "x",
    "x",
    "gelu(x + bias)",
    "x * each_row + addend",
    "f32(x)",
    "e4m3(x), f32(x + addend)",
    "x, row_absmax(x)",
    "x, column_sum(x), total_max(x)",
    "where(column <= row + batch, x, 0)",
    "scatter(x, row * 7 + column)",
];

/// The product of `seed`, or why the library takes it for no product at all. `rows` replaces its M.
pub(crate) fn draw(seed: u64, rows: Option<usize>, has_f64: bool) -> Result<Problem> {
    let mut draw = Draw(Random::new(seed));
    let [m, n, k] = [(); 3].map(|()| draw.size());
    let (m, is_grouped, is_gathered) = (rows.unwrap_or(m), draw.one_in(5), draw.one_in(6));
    let batch = if is_grouped { vec![draw.0.pick(&[1, 3, 64])] } else { draw.batch() };
    let (of_a, of_b) =
        if is_grouped { (&[][..], &batch[..]) } else { (&batch[..], draw.0.pick(&[&batch[..], &[]])) };
    let [is_gated, is_separate] = [4, 2].map(|odds| draw.one_in(odds));
    let (has_up, stored_rows) = (is_gated && is_separate, if is_gathered { draw.size() } else { m });
    let (sums, columns) = (n << u8::from(is_gated), n << u8::from(is_gated && !has_up));

    let mut product = if draw.one_in(4) {
        let (dtype, format) = (draw.0.pick(&[BF16, BF16, F16, F32]), draw.format());
        let shape = [of_b, &[columns, k]].concat();
        let weight = QuantizedView::placeholder(format, draw.0.pick(&[dtype, BF16]), shape)?;
        let product = Matmul::quantized(draw.matrix(dtype, of_a, [stored_rows, k])?, weight);
        if has_up { product.up_quantized(weight) } else { product }
    } else {
        let is_scaled = draw.one_in(3);
        let left = if is_scaled { draw.0.pick(&[E4M3, E4M3, E5M2, I8]) } else { draw.dtype(has_f64) };
        let right = if draw.one_in(8) && !is_scaled { draw.dtype(has_f64) } else { left };
        let [a, b] = [left, right].map(|dtype| if dtype == TF32 { F32 } else { dtype });
        let mut product =
            Matmul::new(draw.matrix(a, of_a, [stored_rows, k])?, draw.matrix(b, of_b, [k, columns])?);
        if has_up {
            product = product.up(draw.matrix(b, of_b, [k, columns])?);
        }
        if is_scaled {
            let ([tall, wide], steps) = ([(); 2].map(|()| draw.0.pick(&[1, 128])), k.div_ceil(128));
            let blocks = [
                [stored_rows.div_ceil(tall), steps],
                [steps, if is_gated { sums } else { n.div_ceil(wide) }],
            ];
            let [a, b] = draw.0.pick(&[blocks, blocks, blocks, [[stored_rows, 1], [1, sums]], [[1; 2]; 2]]);
            product = product.scales(draw.matrix(F32, of_a, a)?, draw.matrix(F32, of_b, b)?);
        }
        product.tf32(left == TF32)
    };
    if is_gathered {
        product = product.gather_rows(TensorView::placeholder(I32, [m])?);
    }
    if is_grouped {
        product = product.groups(TensorView::placeholder(I32, &batch)?);
    }
    let epilogue = draw.0.pick(&EPILOGUES[..if is_grouped { 7 } else { EPILOGUES.len() }]);
    for (name, shape) in [("bias", [1, n]), ("each_row", [m, 1]), ("addend", [m, n])] {
        if epilogue.contains(name) {
            let dtype = draw.0.pick(&[BF16, F32]);
            product = product.operand(name, draw.matrix(dtype, &[], shape)?);
        }
    }
    let sum = if is_gated { "silu(gate) * up" } else { "acc" };
    product =
        product.epilogue(epilogue.replace("max", "MAX").replace('x', sum).replace("MAX", "max").parse()?);
    if draw.one_in(3) {
        product = product.core_limit(draw.0.pick(&[1, 3, 20, 1000]));
    }
    let product = product.interleaved(is_gated && !has_up && draw.one_in(2)).constant_weight(draw.one_in(2));
    product.batch_invariant(draw.one_in(3)).problem()
}

struct Draw(Random);

impl Draw {
    fn one_in(&mut self, count: u64) -> bool {
        self.0.below(count) == 0
    }

    /// Sometimes 0, and otherwise log-uniform up to 16384 and often round.
    fn size(&mut self) -> usize {
        let bits = self.0.below(15);
        let size = (1 + self.0.below(1 << bits) as usize).next_multiple_of(self.0.pick(&[1, 1, 16, 128]));
        if self.one_in(14) { 0 } else { size }
    }

    fn batch(&mut self) -> Vec<usize> {
        self.0.pick::<&[usize]>(&[&[], &[], &[], &[], &[], &[], &[3], &[2, 5], &[500], &[0]]).to_vec()
    }

    fn dtype(&mut self, has_f64: bool) -> DType {
        Some(self.0.pick(&TYPES)).filter(|&dtype| has_f64 || dtype != F64).unwrap_or(F32)
    }

    fn format(&mut self) -> Quantization {
        match self.0.pick(&FORMATS) {
            format @ Quantization::MXFP4 => format,
            format => {
                let format = format.zero_points(format != Quantization::FP8 && self.one_in(2));
                self.0.pick(&[
                    format,
                    format,
                    format.group_size(32),
                    format.group_size(96),
                    format.whole_rows(),
                ])
            }
        }
    }

    /// Matrices by rows or by columns, some of them a misaligned window of larger ones.
    fn matrix(
        &mut self,
        dtype: DType,
        batch: &[usize],
        [rows, columns]: [usize; 2],
    ) -> Result<TensorView<'static>> {
        let (is_transposed, margin) = (self.one_in(2), self.0.pick(&[0, 0, 0, 0, 1, 8]));
        let [outer, inner] = if is_transposed { [columns, rows] } else { [rows, columns] };
        let whole = TensorView::placeholder(dtype, [batch, &[outer, inner + margin]].concat())?;
        let window = whole.narrow(batch.len() + 1, margin..margin + inner)?;
        Ok(if is_transposed { window.t() } else { window })
    }
}
