//! One product, described fully but without its data.

use std::ops::{Index, IndexMut};

use crate::{
    Arrangement, DType, Epilogue, Extra, Format, Matrix, Node, Operand, OperandId, Position, Result, Rows,
    Scalar, Stored, Table, Term, ensure,
};

/// What a caller may demand beside the product itself.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct Options {
    /// A row's bits must not depend on M or on the other rows.
    pub batch_invariant: bool,
    /// The type to which A may be rounded before it meets codes: i8 with a scale for each
    /// [block](crate::BlockScales::DEPTH) of a row, or e4m3 with one for each row. A back end need not do so.
    pub activations: Option<DType>,
    /// M will not change, so the product need not share its kernels with those of other numbers of rows.
    pub fixed_size: bool,
    /// The most SMs (CUs on AMD) that a persistent kernel may occupy.
    pub core_limit: Option<u32>,
    /// The bytes of scratch memory past which a GPU computes a product in panels, if not [`Self::SCRATCH_LIMIT`].
    pub scratch_limit: Option<u64>,
    /// If the product only stands for siblings while they are planned: the columns of accumulators of its narrowest
    /// ones, whose tiles each start at their own first column. Zeros stand for none.
    pub sibling_columns: [u64; 3],
}

impl Options {
    /// The usual limit on a product's scratch memory.
    pub const SCRATCH_LIMIT: u64 = 512 << 20;
}

/// `output[b, i, j] = epilogue(Σₖ a[b, i, k] · b[b, j, k])`, for every batch index `b`. Further terms extend the sum.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Problem {
    /// The batch's sizes, outermost first. Empty for a single product.
    pub batch: Vec<u64>,
    /// The output's rows.
    pub m: u64,
    /// The output's columns.
    pub n: u64,
    /// The length of each sum in the first term.
    pub k: u64,
    /// The type in which A and B are multiplied. It holds every value of both, except that
    /// [`DType::TF32`] may stand over f32 operands.
    pub compute: DType,
    /// The left operand, M x K.
    pub a: Operand,
    /// The right operand, N x K: the transpose of the matrix that a caller multiplies by.
    pub b: Operand,
    /// The further products that are added to that of A and B. With any, no rows are gathered or grouped, and there are
    /// no block scales.
    pub terms: Vec<Term>,
    /// The first result, which is M x N unless it is a reduction. No two of its elements share an address.
    pub output: Matrix,
    /// The epilogue's operands, each M x N, with a stride of zero where it is broadcast. One may be the
    /// output itself, element for element.
    pub operands: Vec<Matrix>,
    /// What is done to each sum.
    pub epilogue: Epilogue,
    /// The caller's demands.
    pub options: Options,
}

impl Problem {
    /// A plain product of fresh row-major matrices of one type, `[m, k]` by `[k, n]`.
    pub fn dense(dtype: DType, batch: &[u64], [m, n, k]: [u64; 3]) -> Self {
        Self {
            batch: batch.to_vec(),
            m,
            n,
            k,
            compute: dtype,
            a: Operand::plain(Matrix::dense(dtype, batch, [m, k])),
            b: Operand::plain(Matrix::dense(dtype, batch, [k, n]).transposed()),
            terms: Vec::new(),
            output: Matrix::dense(dtype.output_type(), batch, [m, n]),
            operands: Vec::new(),
            epilogue: Epilogue::default(),
            options: Options::default(),
        }
    }

    /// How many products the batch holds.
    pub fn batch_count(&self) -> u64 {
        self.batch.iter().product()
    }

    /// Whether the output has no elements.
    pub fn is_empty(&self) -> bool {
        self.m == 0 || self.n == 0 || self.batch.contains(&0)
    }

    /// Whether A and B both hold fp8, of one kind or of two, and so may meet in a unit that adds in few bits.
    pub fn is_fp8(&self) -> bool {
        [&self.a, &self.b].iter().all(|it| matches!(it.data().dtype, DType::E4M3 | DType::E5M2))
    }

    /// The type of the accumulators. Integer ones wrap.
    pub fn sum_type(&self) -> DType {
        if self.is_block_scaled() { DType::F32 } else { self.compute.sum_type() }
    }

    /// The type in which the epilogue runs: that of the accumulators, f32 where integer ones meet anything floating,
    /// or i64 where unsigned ones meet anything signed. Integer operands of an integer epilogue wrap into it.
    pub fn epilogue_type(&self) -> DType {
        let tables = self.epilogue.tables.iter().map(|table| &table.matrix);
        self.epilogue.dtype(self.sum_type(), self.operands.iter().chain(tables).map(|operand| operand.dtype))
    }

    /// What each output receives, in order.
    pub fn results(&self) -> impl Iterator<Item = Stored<'_>> + Clone {
        let Epilogue { reduction, scatter, ref extras, .. } = self.epilogue;
        let first = Stored { node: self.epilogue.result(), matrix: &self.output, reduction, scatter };
        let further = extras.iter().map(|&Extra { node, ref matrix, reduction, scatter }| Stored {
            node,
            matrix,
            reduction,
            scatter,
        });
        [first].into_iter().chain(further)
    }

    /// Normalises the sizes that grow with M but have no bearing on a plan, so that problems which differ only in M
    /// compare equal. The sizes of scattered outputs, the lengths of tables and the pitch of a row reduction's result
    /// all become `rows`.
    pub fn forget_lengths(&mut self, rows: u64) {
        let Epilogue { extras, scatter, reduction, tables, .. } = &mut self.epilogue;
        for Table { shape, .. } in tables.iter_mut().filter(|table| table.shape != [1, self.n]) {
            shape[usize::from(shape[0] == 1)] = rows;
        }
        let further = extras.iter_mut().map(|extra| (&mut extra.matrix, extra.reduction, &mut extra.scatter));
        for (matrix, reduction, scatter) in further.chain([(&mut self.output, *reduction, scatter)]) {
            scatter.iter_mut().for_each(|scatter| scatter.extent = rows);
            match reduction.map(|reduction| reduction.span) {
                Some([Some(_), None]) => matrix.strides = [1, rows as i64],
                None if scatter.is_some() => matrix.strides = [0; 2],
                _ => {}
            }
        }
    }

    /// Whether the epilogue runs in f32 and every output has 16 bits or fewer, so that none could show f32's last bits.
    pub fn has_narrow_outputs(&self) -> bool {
        self.epilogue_type() == DType::F32 && self.results().all(|result| result.matrix.dtype.bytes() <= 2)
    }

    /// The bits of each of `scalars`, in the type of the node that reads it.
    pub fn scalar_bits(&self, scalars: &[Scalar]) -> Vec<u64> {
        let dtype = self.epilogue_type();
        let mut bits: Vec<_> = scalars.iter().map(|scalar| scalar.bits(dtype)).collect();
        for (id, node) in self.epilogue.steps() {
            if let (Node::Scalar { index, .. }, true) = (node, self.epilogue.is_index(id)) {
                bits[index] = scalars[index].bits(DType::I64);
            }
        }
        bits
    }

    /// Whether each output element has a sum with the gate's weight and one with up's.
    pub fn is_gated(&self) -> bool {
        [&self.a, &self.b].iter().any(|operand| operand.arrangement == Arrangement::Gated)
    }

    /// Whether the batch is one of groups, which divide the rows among them.
    pub fn is_grouped(&self) -> bool {
        [&self.a, &self.b].iter().any(|operand| operand.rows.groups.is_some())
    }

    /// For a product whose groups divide K, the ordinary product that computes the matrix of `group` from its `k`
    /// steps. Each tensor starts where that group's share of it does.
    pub fn of_k_group(&self, group: u64, k: u64) -> Self {
        let index = |graph: &mut Epilogue| graph.intern(Node::Integer(group as i64), true);
        let epilogue = self.epilogue.replacing(Node::Position(Position::Batch), index);
        let mut own = Self { batch: Vec::new(), k, epilogue, ..self.clone() };
        own.a.rows.k_groups = None;
        own.change_matrices(|_, matrix| {
            (matrix.batch_strides, matrix.alignment) = (Vec::new(), matrix.dtype.bytes())
        });
        own
    }

    /// Whether the operands have a scale for each block.
    pub fn is_block_scaled(&self) -> bool {
        [&self.a, &self.b].iter().any(|operand| matches!(operand.format, Format::BlockScaled(_)))
    }

    /// Whether an operand is block-scaled or holds codes.
    pub fn is_quantized(&self) -> bool {
        [&self.a, &self.b].iter().any(|operand| operand.format != Format::Plain)
    }

    /// Whether a row's results depend on other rows of its matrix, or on tensors that tell them apart, so that a batch
    /// cannot be taken as more rows.
    pub fn ties_rows_together(&self) -> bool {
        self.a.rows.gather.is_some()
            || self.is_grouped()
            || self.a.format.scale_block().is_some_and(|[rows, _]| rows > 1)
            || self.results().any(|result| result.reduction.is_some_and(|it| it.span[0].is_none()))
    }

    /// Whether the epilogue reads an element's row or its matrix's index.
    pub fn counts_rows(&self) -> bool {
        self.epilogue
            .nodes()
            .iter()
            .any(|node| matches!(node, Node::Position(Position::Row | Position::Batch)))
    }

    /// Refuses a problem whose weight is A, which only [`transposed`](Self::transposed) makes. Back ends take a gated
    /// or quantised operand only as B, and gathered, grouped or reordered rows only in A.
    pub fn expect_weight_in_b(&self) -> Result<()> {
        let is_a_activations = self.a.arrangement == Arrangement::Single && self.a.format.packing().is_none();
        ensure!(
            is_a_activations && self.b.rows == Rows::default(),
            Internal,
            "the problem's weight is not B"
        );
        Ok(())
    }

    /// The same product as `outputᵀ = B Aᵀ`. The operands change places, and the epilogue's matrices are transposed.
    #[must_use]
    pub fn transposed(&self) -> Self {
        Self {
            batch: self.batch.clone(),
            m: self.n,
            n: self.m,
            a: self.b.clone(),
            b: self.a.clone(),
            terms: self.terms.iter().map(Term::transposed).collect(),
            output: self.output.transposed(),
            operands: self.operands.iter().map(Matrix::transposed).collect(),
            epilogue: self.epilogue.transposed(),
            ..*self
        }
    }
}

impl Index<OperandId> for Problem {
    type Output = Operand;

    fn index(&self, id: OperandId) -> &Operand {
        if id == OperandId::A { &self.a } else { &self.b }
    }
}

impl IndexMut<OperandId> for Problem {
    fn index_mut(&mut self, id: OperandId) -> &mut Operand {
        if id == OperandId::A { &mut self.a } else { &mut self.b }
    }
}
