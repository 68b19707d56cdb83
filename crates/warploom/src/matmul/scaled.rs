//! Products of fp8 or i8 operands with scales, whose recipe is told from their shapes.

use warploom_core::OperandId::{A, B};
use warploom_core::{BlockScales, Format, Operand, Slot, ensure, error};

use super::call::Source;
use super::lower::Binder;
use super::sizes::{Sizes, expect_broadcast};
use super::{Matmul, Role};
use crate::tensor::Region;
use crate::{DType, Expr, Result, TensorView};

const BLOCK: usize = BlockScales::DEPTH as usize;

impl<'a> Matmul<'a> {
    /// Multiplies `a * scale_a` by `b * scale_b`, where A and B hold e4m3 or e5m2, or both hold i8. The result is
    /// bf16 unless another type is asked for. The scales hold f32, with any strides, and may have batch axes.
    ///
    /// | One scale for each | `scale_a` | `scale_b` |
    /// |---|---|---|
    /// | tensor | one element | one element |
    /// | row of A, column of B | `[M, 1]` | `[1, N]` |
    /// | 128 steps of K in those | `[M, ⌈K/128⌉]` | `[⌈K/128⌉, N]` |
    /// | block of 128 x 128 | `[⌈M/128⌉, ⌈K/128⌉]` | `[⌈K/128⌉, ⌈N/128⌉]` |
    ///
    /// ```
    /// use warploom::{DType, Matmul, TensorView};
    ///
    /// let a = TensorView::from_slice(&[1_i8, 2, 3, 4], [2, 2])?;
    /// let b = TensorView::from_slice(&[10_i8, 1], [2, 1])?;
    /// let scale_a = TensorView::from_slice(&[0.5_f32, 2.0], [2, 1])?;
    /// let scale_b = TensorView::from_slice(&[0.25_f32], [])?;
    /// let y = Matmul::new(a, b).scales(scale_a, scale_b).out_dtype(DType::F32).run()?;
    /// assert_eq!(y.to_vec::<f32>()?, [1.5, 17.0]);
    /// # Ok::<(), warploom::Error>(())
    /// ```
    pub fn scales(self, scale_a: impl Into<TensorView<'a>>, scale_b: impl Into<TensorView<'a>>) -> Self {
        self.with_operand(Role::ScaleA, scale_a.into()).with_operand(Role::ScaleB, scale_b.into())
    }

    /// Both scales, each with its place among the operands.
    fn given_scales(&self) -> Option<[(usize, &Region<'a>); 2]> {
        Some([self.given(&Role::ScaleA)?, self.given(&Role::ScaleB)?])
    }

    /// Whether the scales are those of whole rows and columns of the sums, which the epilogue applies.
    pub(super) fn scales_in_epilogue(&self) -> bool {
        let Some([(_, a), (_, b)]) = self.given_scales() else { return false };
        let ([rows, a_steps], [b_steps, columns]) = (last_two(a), last_two(b));
        let is_per_row = rows == 1 || (rows == last_two(&self.a)[0] && self.given(&Role::Rows).is_none());
        // With one block of K, A's scale for each 128 rows is a lone element up to 128 rows, and no longer above.
        let would_depend_on_m =
            self.settings.options.batch_invariant && (1..=BLOCK).contains(&last_two(&self.a)[1]);
        !would_depend_on_m
            && a_steps == 1
            && b_steps == 1
            && is_per_row
            && (columns == 1 || columns == last_two(&self.b)[1] * self.weights())
    }

    /// How many tensors hold B: two if up's weight is separate from the gate's, and else one.
    fn weights(&self) -> usize {
        1 + usize::from(self.given(&Role::Up).is_some())
    }

    /// `expression` with the scaled sums as its `acc`. The scales meet first, as a block's do: a huge one may cancel a
    /// tiny one, where its product with the sum would overflow.
    pub(super) fn with_scaled_sums(expression: &Expr) -> Expr {
        let [a, b] = [Role::ScaleA.name(), Role::ScaleB.name()].map(Expr::named);
        expression.of_sum(&(Expr::acc() * (a * b)))
    }

    /// How many rows of A, and how many columns of B, share one scale. Refuses scales `a` and `b` that fit no recipe.
    fn spans(&self, [a, b]: [&Region; 2], sizes: &Sizes) -> Result<[usize; 2]> {
        let types = [&self.a, &self.b].map(|operand| operand.layout.dtype);
        let are_fp8 = types.iter().all(|dtype| matches!(dtype, DType::E4M3 | DType::E5M2));
        ensure!(
            are_fp8 || types == [DType::I8; 2],
            Invalid,
            "scales are for e4m3 or e5m2 operands, or for two of i8, but these hold {} and {}",
            types[0],
            types[1]
        );
        ensure!(
            sizes.m.is_some() && sizes.n.is_some(),
            Invalid,
            "scales are for matrices, but A or B is a vector"
        );
        let steps = sizes.k.div_ceil(BLOCK);
        let span = |role: Role, scale: &Region, axis: usize, size: usize, weights: usize| {
            let (name, dtype, shape) = (role.name(), scale.layout.dtype, scale.layout.shape());
            ensure!(dtype == DType::F32, Invalid, "{name} holds {dtype}, but scales are f32");
            let is_taken = self.given(&Role::Named(name.into())).is_some()
                || self.settings.scalars.iter().any(|it| it.0 == name);
            ensure!(!is_taken, Invalid, "{name} is the product's own scale; give the operand another name");
            let oriented = |count, steps| if axis == 0 { [count, steps] } else { [steps, count] };
            let (each, blocks) = (size * weights, size.div_ceil(BLOCK) * weights);
            let wanted = [oriented(each, 1), oriented(each, steps), oriented(blocks, steps)];
            let given = last_two(scale);
            // Beside groups, [G, N] would pass for blocks of K.
            let is_clear = axis == 0 || shape.len() > 2 || self.given(&Role::Ends).is_none();
            if given != [1, 1] && !(wanted.contains(&given) && is_clear && shape.len() + axis > 1) {
                let after = match shape.len() {
                    3.. => " as its last two axes",
                    _ if is_clear => "",
                    _ => ", after an axis for the groups",
                };
                let [per_row, per_step, per_block] = wanted;
                return Err(error!(
                    Invalid,
                    "{name} has shape {shape:?}; it needs one element, or {per_row:?}, {per_step:?} or {per_block:?}{after}"
                ));
            }
            let batch = sizes
                .batch
                .iter()
                .map(|&size| size as usize)
                .skip(usize::from(axis == 0 && sizes.is_grouped));
            expect_broadcast(name, scale, "the batch's", &batch.chain(given).collect::<Vec<_>>())?;
            Ok(if given[axis] == 1 || given[axis] == each { 1 } else { BLOCK })
        };
        Ok([
            span(Role::ScaleA, a, 0, last_two(&self.a)[0], 1)?,
            span(Role::ScaleB, b, 1, last_two(&self.b)[1], self.weights())?,
        ])
    }

    pub(super) fn validate_scales(&self, sizes: &Sizes) -> Result<()> {
        self.given_scales().map_or(Ok(()), |[(_, a), (_, b)]| self.spans([a, b], sizes).map(drop))
    }

    /// Gives the operands `a` and `b` the scales that the epilogue cannot apply, if there are any.
    pub(super) fn bind_block_scales(
        &self,
        binder: &mut Binder,
        a: &mut Operand,
        b: &mut Operand,
    ) -> Result<()> {
        let Some([(of_a, scale_a), (of_b, scale_b)]) =
            self.given_scales().filter(|_| !self.scales_in_epilogue())
        else {
            return Ok(());
        };
        let (sizes, parts) = (binder.sizes, b.parts.len());
        let (mut span, n, steps) =
            (self.spans([scale_a, scale_b], sizes)?, sizes.n.unwrap_or(1), sizes.k.div_ceil(BLOCK));
        ensure!(
            parts == 1
                || span[1] == 1
                || self.weights() == 2
                || (n % BLOCK == 0 && !self.settings.interleaved),
            Unsupported,
            "a block of scale_b would hold both gate and up columns; give a scale for each column, [{steps}, {}]",
            2 * n
        );
        // A scale that every column shares serves whole blocks, which is the cheaper recipe.
        if last_two(scale_b)[1] == 1 {
            span[1] = BLOCK;
        }
        [a.format, b.format] = span.map(|span| Format::BlockScaled(BlockScales { span: span as u64 }));
        let shape = [Some(last_two(&self.a)[0].div_ceil(span[0])), Some(steps)];
        a.parts[0].scales = Some(binder.bind(Slot::Scales(A, 0), Source::Given(of_a), shape));
        for (index, part) in b.parts.iter_mut().enumerate() {
            let shape = [Some(steps), Some(n.div_ceil(span[1]))];
            part.scales = Some(binder.bind(Slot::Scales(B, index), self.share_of(of_b, index, parts), shape));
        }
        Ok(())
    }
}

/// The sizes of the last two axes, of which a missing one has size 1.
fn last_two(region: &Region) -> [usize; 2] {
    let mut sizes = region.layout.shape().iter().rev().copied();
    let columns = sizes.next().unwrap_or(1);
    [sizes.next().unwrap_or(1), columns]
}
