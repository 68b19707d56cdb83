//! From NumPy's shapes to a [`Problem`].

use warploom_core::OperandId::{A, B};
use warploom_core::expression::{Compiled, Half, Output, Read};
use warploom_core::{Extra, Gather, Groups, Matrix, Operand, Part, Problem, Scatter, Slot, Table, ensure};

use super::call::{Call, Source, Tensors};
use super::epilogue::is_zero;
use super::sizes::{Sizes, alignment, expect_broadcast};
use super::{Matmul, Role};
use crate::tensor::Region;
use crate::{DType, Result};

/// Makes the matrices of A's and B's tensors, and notes where each comes from.
pub(super) struct Binder<'a> {
    pub(super) sizes: &'a Sizes,
    tensors: &'a Tensors<'a>,
    sources: Vec<(Slot, Source)>,
}

impl Binder<'_> {
    /// The matrix in `slot`, which `source` holds. `shape` is the caller's, as [`Sizes::matrix`] takes it, so for a
    /// tensor of B it has K first.
    pub(super) fn bind(&mut self, slot: Slot, source: Source, shape: [Option<usize>; 2]) -> Matrix {
        self.sources.push((slot, source));
        let matrix = self.sizes.matrix(&self.tensors.operand(source).1, shape);
        if slot.operand() == Some(B) { matrix.transposed() } else { matrix }
    }

    /// The epilogue's table number `index`, which `source` holds and `read` describes.
    fn table(&mut self, index: usize, read: &Read, source: Source) -> Table {
        let (Sizes { m, n, .. }, region) = (self.sizes, self.tensors.operand(source).1);
        if read.broadcasts {
            let matrix = self.bind(Slot::Table(index), source, [*m, *n]);
            // The graph reads only the first row of an operand that has no more.
            let rows = m.filter(|_| !matches!(region.layout.shape(), [_] | [.., 1, _]));
            return Table { matrix, shape: [rows, *n].map(|size| size.unwrap_or(1) as u64) };
        }
        self.sources.push((Slot::Table(index), source));
        let mut axes = region.layout.axes().rev();
        let [columns, rows] = [(); 2].map(|()| axes.next().unwrap_or((1, 0)));
        let matrix = unbatched(self.sizes, &region, [rows.1 as i64, columns.1 as i64]);
        Table { matrix, shape: [rows.0 as u64, columns.0 as u64] }
    }

    fn source(&self, slot: Slot) -> Option<Source> {
        self.sources.iter().find(|(bound, _)| *bound == slot).map(|&(_, source)| source)
    }
}

/// The matrix with `strides` that starts where `region` does, and is the same for the whole batch of `sizes`.
fn unbatched(sizes: &Sizes, region: &Region, strides: [i64; 2]) -> Matrix {
    let (dtype, batch_strides) = (region.layout.dtype, vec![0; sizes.batch.len()]);
    Matrix { dtype, strides, batch_strides, alignment: alignment(region.address, dtype) }
}

impl Matmul<'_> {
    /// The type in which A and B are multiplied.
    pub(super) fn compute_type(&self) -> DType {
        let a = self.a.layout.dtype;
        let dtype = match &self.settings.encodings[0] {
            Some(weight) => self.scale_range().compute_type(a, weight),
            None => a.promote(self.b.layout.dtype),
        };
        if dtype == DType::F32 && self.settings.tf32 { DType::TF32 } else { dtype }
    }

    /// The type of an output that is given none.
    pub(super) fn natural_output_type(&self) -> DType {
        match self.settings.encodings[0] {
            _ if self.given(&Role::ScaleA).is_some() => DType::BF16,
            Some(_) => self.a.layout.dtype,
            None => self.compute_type().output_type(),
        }
    }

    /// A placeholder for the output that [`run`](Self::run) would allocate.
    pub(super) fn fresh_output(&self) -> Result<Region<'static>> {
        Ok(self.fresh_outputs()?[0])
    }

    /// The call for this first output, and fresh ones for any further results.
    pub(super) fn lower(&self, output: &Region) -> Result<Call> {
        self.lower_all(output, &self.fresh_outputs()?[1..])
    }

    pub(super) fn lower_all(&self, output: &Region, extras: &[Region]) -> Result<Call> {
        let expression = self.expression()?;
        let sizes = self.sizes(&expression)?;
        let (compiled, mut sources) = self.compile(&expression, output.layout.dtype)?;
        self.validate_outputs(&sizes, &compiled, output, extras)?;
        let reads = compiled.operands.iter().chain(&compiled.tables).zip(&sources);
        let broadcast: Vec<_> =
            reads.filter(|(read, _)| read.broadcasts).map(|(_, &source)| source).collect();
        self.validate_operands(&sizes, expression.is_gated(), &broadcast)?;
        let table_sources = sources.split_off(compiled.operands.len());
        ensure!(
            self.settings.options.core_limit != Some(0),
            Invalid,
            "the core limit is 0; a product needs at least 1 SM"
        );

        let (Sizes { m, n, k, .. }, tensors) = (&sizes, self.tensors(output, extras));
        let (m, n, k) = (*m, *n, *k);
        let operands =
            sources.iter().map(|&source| sizes.matrix(&tensors.operand(source).1, [m, n])).collect();
        let mut binder = Binder { sizes: &sizes, tensors: &tensors, sources: Vec::new() };
        let [a, b] = self.bind_operands(&mut binder, expression.is_gated())?;
        let is_read = !is_zero(self.settings.alpha);
        let terms = if is_read { self.bind_terms(&mut binder, expression.is_gated()) } else { Vec::new() };

        let Compiled { mut graph, scalars, results, tables, .. } = compiled;
        graph.tables = (0..)
            .zip(&tables)
            .zip(table_sources)
            .map(|((index, read), source)| binder.table(index, read, source))
            .collect();
        let mut results = results.into_iter().zip(tensors.outputs()).map(
            |((Output { reduction, .. }, node, map), region)| {
                let scatter = map.map(|[offset, valid]| Scatter {
                    offset,
                    valid,
                    extent: region.layout.count() as u64,
                });
                let matrix = scatter.map_or_else(
                    || sizes.matrix(region, sizes.axes(reduction)),
                    |_| unbatched(&sizes, region, [0; 2]),
                );
                Extra { node, matrix, reduction, scatter }
            },
        );
        let first = results.next().expect("an epilogue has a result");
        (graph.scatter, graph.reduction, graph.extras) = (first.scatter, first.reduction, results.collect());
        let mut problem = Problem {
            m: m.unwrap_or(1) as u64,
            n: n.unwrap_or(1) as u64,
            k: if is_read { k as u64 } else { 0 },
            compute: self.compute_type(),
            a,
            b,
            terms,
            output: first.matrix,
            operands,
            epilogue: graph,
            options: self.settings.options,
            batch: sizes.batch.clone(),
        };
        sources.extend(problem.further_inputs().filter_map(|slot| binder.source(slot)));
        fold_batch(&mut problem);
        if !is_read || problem.is_quantized() {
            self.expect_no_step("alpha of 0, and no quantised operands")?;
        }
        Ok(Call { problem, plan: self.settings.plan.clone(), step: self.step.clone(), sources, scalars })
    }

    /// A and B, with all that belongs to each.
    fn bind_operands(&self, binder: &mut Binder, is_gated: bool) -> Result<[Operand; 2]> {
        let sizes @ &Sizes { m, n, k, .. } = binder.sizes;
        // A quantised B has a row for each byte of its packed rows.
        let [rows_of_a, rows_of_b] =
            [&self.a, &self.b].map(|it| it.layout.shape().iter().copied().rev().nth(1));
        let shape_of_b = [rows_of_b.or(Some(k)), n];
        let given = |role| self.given(&role).map(|(index, _)| Source::Given(index));

        let mut a = Operand::plain(sizes.matrix(&self.a, [rows_of_a, Some(k)]));
        a.rows.gather = given(Role::Rows).map(|source| Gather {
            indices: binder.bind(Slot::Indices(A), source, [m, None]),
            rows: rows_of_a.unwrap_or(1) as u64,
        });
        a.rows.groups =
            given(Role::Ends).map(|source| Groups { ends: binder.bind(Slot::Ends(A), source, [None; 2]) });
        a.rows.k_groups =
            given(Role::KEnds).map(|source| Groups { ends: binder.bind(Slot::KEnds(A), source, [None; 2]) });
        a.rows.order = given(Role::OfWeight(Slot::Order(A)))
            .map(|source| binder.bind(Slot::Order(A), source, [Some(k), None]));

        let separate = given(Role::Up);
        let gate = if is_gated && separate.is_none() { self.columns(Half::Gate).of(&self.b) } else { self.b };
        let mut b = Operand::plain(sizes.matrix(&gate, shape_of_b).transposed());
        // A kernel would load every term's weight early, but the promise is only about the first.
        b.constant = self.settings.constant_weight && self.further_terms() == 0;
        if is_gated {
            let source = separate.unwrap_or(Source::HalfOfB(self.columns(Half::Up)));
            b = b.gated(Part::plain(binder.bind(Slot::Data(B, 1), source, shape_of_b)));
        }
        self.bind_block_scales(binder, &mut a, &mut b)?;
        self.bind_codes(binder, &mut b);
        Ok([a, b])
    }

    /// Where a `part` of B finds its share of the given tensor at `index`, which serves all of B's `parts`.
    pub(super) fn share_of(&self, index: usize, part: usize, parts: usize) -> Source {
        match parts {
            1 => Source::Given(index),
            _ => Source::HalfOf(index, self.columns([Half::Gate, Half::Up][part])),
        }
    }

    fn validate_outputs(
        &self,
        sizes: &Sizes,
        compiled: &Compiled,
        output: &Region,
        extras: &[Region],
    ) -> Result<()> {
        let (wanted, given) = (compiled.results.len(), 1 + extras.len());
        ensure!(
            given == wanted,
            Invalid,
            "the product has {wanted} results, and needs an output for each, not {given}"
        );
        if let Some(asked) = self.settings.out_dtype {
            let dtype = output.layout.dtype;
            ensure!(asked == dtype, Invalid, "out holds {dtype}, but out_dtype is {asked}");
        }
        let results = compiled.results.iter().zip([output].into_iter().chain(extras));
        for (index, (&(Output { dtype: cast, reduction, .. }, _, map), Region { layout, .. })) in
            results.enumerate()
        {
            let name = || if index == 0 { "out".into() } else { format!("output {index}") };
            let (dtype, shape) = (layout.dtype, layout.shape());
            if let Some(cast) = cast {
                ensure!(
                    cast == dtype,
                    Invalid,
                    "{} holds {dtype}, but the epilogue casts it to {cast}",
                    name()
                );
            }
            // This also refuses a product with more elements than can be counted, which an address map could ask for.
            let wanted = sizes.output(dtype, reduction)?;
            if map.is_some() {
                ensure!(
                    layout.is_contiguous(),
                    Invalid,
                    "scatter needs a contiguous output, but this one has shape {:?} and strides {:?}",
                    layout.shape(),
                    layout.strides()
                );
                continue;
            }
            ensure!(
                shape == wanted.shape(),
                Invalid,
                "{} has shape {shape:?}, but the product has {:?}",
                name(),
                wanted.shape()
            );
            ensure!(
                layout.is_one_to_one(),
                Invalid,
                "{} overlaps itself: it has shape {shape:?} and strides {:?}",
                name(),
                layout.strides()
            );
        }
        Ok(())
    }

    /// The built-in operands must fit even if they are not read. A named one fits wherever it is used.
    fn validate_operands(&self, sizes: &Sizes, is_gated: bool, sources: &[Source]) -> Result<()> {
        let built_in =
            [Role::Bias, Role::Addend].map(|role| self.given(&role).map(|(index, _)| (index, is_gated)));
        let used = sources.iter().map(|&source| match source {
            Source::Given(index) => Some((index, false)),
            Source::HalfOf(index, _) => Some((index, true)),
            Source::HalfOfB(_) | Source::Output => None,
        });
        for (index, is_halved) in built_in.into_iter().chain(used).flatten() {
            let (role, operand) = &self.operands[index];
            let to = if is_halved { "gate and up together," } else { "the output's" };
            expect_broadcast(role.name(), operand, to, &sizes.operand_shape(is_halved))?;
        }
        Ok(())
    }
}

/// Leaves as few batch axes as the strides allow. A batch that shares one B becomes more rows of one product,
/// which fills tiles that a linear layer's `[batch, 1, K]` input would leave almost empty.
fn fold_batch(problem: &mut Problem) {
    if problem.batch.is_empty()
        || problem.is_empty()
        || problem.is_grouped()
        || problem.a.rows.k_groups.is_some()
    {
        return;
    }
    let follows = |outer: i64, size: u64, inner: i64| inner.checked_mul(size as i64) == Some(outer);
    for axis in (0..problem.batch.len()).rev() {
        let joins = |&size: &u64| {
            let mut strides = problem.matrices().map(|(_, matrix)| &matrix.batch_strides);
            strides.all(|strides| follows(strides[axis], size, strides[axis + 1]))
        };
        if problem.batch[axis] == 1 || problem.batch.get(axis + 1).is_some_and(joins) {
            let size = problem.batch.remove(axis);
            problem.batch.get_mut(axis).into_iter().for_each(|inner| *inner *= size);
            problem.change_matrices(|_, matrix| _ = matrix.batch_strides.remove(axis));
        }
    }
    let (Some(last), m) = (problem.batch.len().checked_sub(1), problem.m) else { return };
    let has_rows = |slot: Slot| slot.operand() != Some(B) && !matches!(slot, Slot::Order(A) | Slot::Table(_));
    let continues = |(slot, matrix): (Slot, &Matrix)| match has_rows(slot) {
        true => m == 1 || follows(matrix.batch_strides[last], m, matrix.strides[0]),
        false => matrix.batch_strides[last] == 0,
    };
    // In decoding, each matrix of the one batch axis has a single row, and so its index can be the row's.
    let keeps_places = !problem.counts_rows() || (m, last) == (1, 0);
    if keeps_places && !problem.ties_rows_together() && problem.matrices().all(continues) {
        problem.epilogue.take_batch_as_rows();
        problem.change_matrices(|slot, matrix| {
            let stride = matrix.batch_strides.remove(last);
            matrix.strides[0] = if m == 1 && has_rows(slot) { stride } else { matrix.strides[0] };
        });
        problem.m *= problem.batch.remove(last);
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::TensorView;

    fn sizes(a: TensorView, b: &[usize]) -> (Vec<u64>, u64) {
        let matmul = Matmul::new(a, TensorView::placeholder(DType::F32, b).unwrap());
        let problem = matmul.lower(&matmul.fresh_output().unwrap()).unwrap().problem;
        (problem.batch, problem.m)
    }

    #[test]
    fn batches_fold_as_far_as_their_strides_allow() {
        let a = TensorView::placeholder(DType::F32, [2, 1, 3, 5, 7]).unwrap();
        assert_eq!(sizes(a, &[7, 4]), (vec![], 30));
        assert_eq!(sizes(a, &[2, 1, 3, 7, 4]), (vec![6], 5));
        assert_eq!(sizes(a, &[3, 7, 4]), (vec![2, 3], 5));
        assert_eq!(sizes(a, &[2, 1, 1, 7, 4]), (vec![2], 15));
        assert_eq!(sizes(a.narrow(3, 0..4).unwrap(), &[7, 4]), (vec![6], 4));
        assert_eq!(sizes(a.narrow(3, 4..5).unwrap(), &[7, 4]), (vec![], 6));
    }
}
