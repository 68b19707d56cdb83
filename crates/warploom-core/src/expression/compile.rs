//! From an expression and the meaning of its names to a graph.
//! Two things are resolved on the way. `gate`, `up` and `partner` are pushed down to the leaves, where they pick a sum
//! or some of an operand's columns. And whatever is made of integers and coordinates alone becomes an index, so that it
//! is exact whatever the epilogue's type.

use std::collections::HashMap;

use super::functions::WORDS;
use super::{Expr, Half, Operation, Output, suggestion};
use crate::{
    Activation, Binary, DType, Epilogue, Fold, Node, NodeId, Partner, Position, Result, Scalar, Unary,
    element, ensure, error,
};

/// The most tensors and scalars that an expression may name.
const MAX_NAMES: usize = 16;
/// The most other columns that an expression may read through `partner`. Each may repeat all of its operations.
const MAX_PARTNERS: usize = 7;

/// What a name stands for.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Binding<'a> {
    /// A tensor of this type and shape.
    Tensor(DType, &'a [usize]),
    /// A number that is bound at each launch.
    Scalar(Scalar),
}

/// A tensor that a graph reads.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Read {
    /// The index of its name in the list that [`Expr::compile`] was given.
    pub name: usize,
    /// Which of its columns are meant, if it has both halves of a gated product.
    pub half: Option<Half>,
    /// Whether it broadcasts to the output. Otherwise the expression indexes its own axes.
    pub broadcasts: bool,
}

/// A graph, and what its owner must add once the tensors' layouts are known.
#[derive(Clone, Debug)]
pub struct Compiled {
    /// Has no tables, extras, reduction or scatter yet.
    pub graph: Epilogue,
    /// The type in which it runs.
    pub dtype: DType,
    /// What each [`Node::Operand`] reads.
    pub operands: Vec<Read>,
    /// What each [`Node::Element`] and [`Node::RowSum`] reads.
    pub tables: Vec<Read>,
    /// The value of each scalar.
    pub scalars: Vec<Scalar>,
    /// The name of each scalar.
    pub scalar_names: Vec<String>,
    /// Each result with its node, and with the offset and the valid flag of any address map.
    pub results: Vec<(Output, NodeId, Option<[NodeId; 2]>)>,
}

impl Expr {
    /// The graph for a product that multiplies in `compute`, where `names` says what each name stands for.
    #[doc(hidden)]
    pub fn compile(&self, names: &[(&str, Binding)], compute: DType) -> Result<Compiled> {
        let outputs = self.outputs()?;
        let mut compiler = Compiler::new(self, names, compute)?;
        let nodes = outputs.iter().map(|output| compiler.result(output)).collect::<Result<Vec<_>>>()?;
        compiler.graph.set_result(nodes[0]);
        let mut results = Vec::with_capacity(outputs.len());
        for (output, node) in outputs.into_iter().zip(nodes) {
            let mut address = |term| compiler.index(term, Columns::default(), "scatter's offset and flag");
            let map = match output.scatter {
                Some([offset, valid]) => Some([address(offset)?, address(valid)?]),
                None => None,
            };
            results.push((output, node, map));
        }

        let Compiler { graph, operands, tables, scalars, .. } = compiler;
        let types = operands.iter().chain(&tables).filter_map(|read| match names[read.name].1 {
            Binding::Tensor(dtype, _) => Some(dtype),
            Binding::Scalar(_) => None,
        });
        let dtype = graph.dtype(compute.sum_type(), types);
        let divides = |(id, node)| {
            matches!(node, Node::Binary(Binary::FloorDivide | Binary::Remainder, ..)) && !graph.is_index(id)
        };
        ensure!(
            !(dtype.is_float() && graph.steps().any(divides)),
            Invalid,
            "// and % are for integers, such as row and column, but here they meet {dtype}"
        );
        let (scalar_names, scalars): (_, Vec<_>) =
            scalars.into_iter().map(|(name, _, scalar)| (names[name].0.to_owned(), scalar)).unzip();
        if !dtype.is_float() {
            check_numbers(&graph, &scalars, dtype)?;
        }
        Ok(Compiled { graph, dtype, operands, tables, scalars, scalar_names, results })
    }
}

/// Refuses a constant or a scalar that an integer epilogue would read as another number.
fn check_numbers(graph: &Epilogue, scalars: &[Scalar], dtype: DType) -> Result<()> {
    let mut numbers: Vec<Option<i64>> = Vec::new();
    for (id, node) in graph.steps() {
        let at = |id: NodeId| numbers[id.index()];
        let both = |x, y, function: fn(i64, i64) -> i64| Some(function(at(x)?, at(y)?));
        let number = match node {
            Node::Integer(value) => Some(value),
            Node::Scalar { index, .. } => match scalars[index] {
                Scalar::Integer(value) => Some(value),
                Scalar::Float(_) => None,
            },
            Node::FromIndex(x) => at(x),
            Node::Unary(Unary::Negate, x) => at(x).map(i64::wrapping_neg),
            Node::Binary(Binary::Add, x, y) => both(x, y, i64::wrapping_add),
            Node::Binary(Binary::Subtract, x, y) => both(x, y, i64::wrapping_sub),
            Node::Binary(Binary::Multiply, x, y) => both(x, y, i64::wrapping_mul),
            _ => None,
        };
        if let Some(value) = number.filter(|_| !graph.is_index(id)) {
            ensure!(
                element::round(dtype, Scalar::Integer(value)) == Scalar::Integer(value),
                Invalid,
                "{value} does not fit {dtype}, in which this product's epilogue runs"
            );
        }
        numbers.push(number);
    }
    Ok(())
}

/// What is known of a term.
#[derive(Clone, Copy)]
struct Facts {
    /// The index of its name in [`Compiler::names`], if it has one.
    name: usize,
    /// Whether it can be evaluated as an index.
    is_whole: bool,
}

/// The columns in which a term is evaluated.
#[derive(Clone, Copy, Default, PartialEq, Eq, Hash)]
struct Columns {
    half: Option<Half>,
    /// An index into [`Compiler::routes`]. The first stays in the element's own column.
    route: usize,
}

struct Compiler<'a> {
    expr: &'a Expr,
    names: &'a [(&'a str, Binding<'a>)],
    compute: DType,
    facts: Vec<Facts>,
    /// The node of each term so far, by its columns and by whether it is an index.
    nodes: HashMap<(usize, Columns, bool), NodeId>,
    /// The [`Partner::distances`] of each column that the expression reads.
    routes: Vec<Vec<u32>>,
    graph: Epilogue,
    operands: Vec<Read>,
    tables: Vec<Read>,
    /// For each scalar so far: the index of its name, whether it is read as an index, and its value.
    scalars: Vec<(usize, bool, Scalar)>,
}

impl<'a> Compiler<'a> {
    fn new(expr: &'a Expr, names: &'a [(&'a str, Binding<'a>)], compute: DType) -> Result<Self> {
        if let Some((name, _)) = names.iter().find(|(name, _)| WORDS.contains(name)) {
            return Err(error!(Invalid, "{name:?} is built into epilogues; give the operand another name"));
        }
        let mut named = Vec::new();
        for term in &expr.terms {
            if let Operation::Name(text) | Operation::Element(text) | Operation::RowSum(text) =
                &term.operation
            {
                intern(&mut named, text);
            }
        }
        let named = named.len();
        ensure!(named <= MAX_NAMES, Invalid, "the epilogue names {named} operands; the limit is {MAX_NAMES}");
        let mut facts: Vec<Facts> = Vec::with_capacity(expr.terms.len());
        for term in &expr.terms {
            let mut name = 0;
            let keeps_whole = match term.operation {
                Operation::Name(ref text) | Operation::Element(ref text) => {
                    name = find(text, names)?;
                    match names[name].1 {
                        Binding::Tensor(dtype, _) => !dtype.is_float(),
                        Binding::Scalar(scalar) => matches!(scalar, Scalar::Integer(_)),
                    }
                }
                Operation::RowSum(ref text) => {
                    name = find(text, names)?;
                    false
                }
                Operation::Position(_) | Operation::Integer(_) | Operation::Select => true,
                Operation::Half(_) | Operation::Partner(_) => true,
                Operation::Unary(function) => matches!(function, Unary::Negate | Unary::Abs),
                Operation::Binary(function) => !matches!(function, Binary::Divide | Binary::Power),
                Operation::Activate(activation) => activation == Activation::Relu,
                _ => false,
            };
            let mut inputs = term.inputs.iter().flatten();
            let is_whole = keeps_whole && inputs.all(|&input| facts[usize::from(input)].is_whole);
            facts.push(Facts { name, is_whole });
        }
        let (nodes, graph, operands, tables, scalars) = Default::default();
        Ok(Self {
            expr,
            names,
            compute,
            facts,
            nodes,
            routes: vec![Vec::new()],
            graph,
            operands,
            tables,
            scalars,
        })
    }

    /// The node that `output` stores or reduces.
    fn result(&mut self, output: &Output) -> Result<NodeId> {
        let node = self.node(output.term, Columns::default(), false)?;
        if self.compute.is_float() || output.reduction.is_none_or(|it| it.fold != Fold::LogSumExp) {
            return Ok(node);
        }
        // This takes an integer product's epilogue to floats.
        let one = self.graph.intern(Node::Float(1_f64.to_bits()), false);
        Ok(self.graph.intern(Node::Binary(Binary::Multiply, node, one), false))
    }

    /// The node of `term` as an index. `what` names the indices of its kind, should it be none.
    fn index(&mut self, term: usize, columns: Columns, what: &str) -> Result<NodeId> {
        ensure!(
            self.facts[term].is_whole,
            Invalid,
            "{what} are made of row, column, batch, integers and integer operands; divide with //"
        );
        self.node(term, columns, true)
    }

    fn node(&mut self, term: usize, columns: Columns, is_index: bool) -> Result<NodeId> {
        if let Some(&id) = self.nodes.get(&(term, columns, is_index)) {
            return Ok(id);
        }
        let id = self.new_node(term, columns, is_index)?;
        self.nodes.insert((term, columns, is_index), id);
        Ok(id)
    }

    fn new_node(&mut self, term: usize, columns: Columns, is_index: bool) -> Result<NodeId> {
        let (expr, Facts { name, is_whole }) = (self.expr, self.facts[term]);
        let mut input = |index| self.node(expr.input(term, index), columns, is_index);
        let node = match expr.terms[term].operation {
            Operation::Acc => self.sum(columns)?,
            Operation::Name(_) => self.named(name, columns, is_index),
            Operation::Element(_) => self.element(term, columns)?,
            Operation::RowSum(_) => self.row_sum(term, columns)?,
            Operation::Integer(value) => Node::Integer(value),
            Operation::Float(bits) => Node::Float(bits),
            Operation::Half(half) => {
                ensure!(
                    columns.half.is_none(),
                    Invalid,
                    "gate and up cannot stand inside each other or a gated activation"
                );
                return self.node(expr.input(term, 0), Columns { half: Some(half), ..columns }, is_index);
            }
            Operation::Partner(distance) => {
                let columns = self.step(columns, distance)?;
                return self.node(expr.input(term, 0), columns, is_index);
            }
            _ if is_whole && !is_index => Node::FromIndex(self.node(term, columns, true)?),
            Operation::Position(Position::Column) => return Ok(self.column(columns)),
            Operation::Position(position) => Node::Position(position),
            Operation::Unary(function) => Node::Unary(function, input(0)?),
            Operation::Binary(function) => Node::Binary(function, input(0)?, input(1)?),
            Operation::Select => Node::Select(input(0)?, input(1)?, input(2)?),
            Operation::Activate(activation) => Node::Activate(activation, input(0)?),
            Operation::Slope(activation @ (Activation::Swiglu | Activation::Geglu)) => {
                return Err(error!(Invalid, "{activation} has two arguments, and so no one slope"));
            }
            Operation::Slope(activation) => Node::Slope(activation, input(0)?),
            Operation::Cast(dtype @ (DType::I64 | DType::TF32)) => {
                return Err(error!(
                    Invalid,
                    "{dtype} can be an output's type, but no cast within an expression"
                ));
            }
            Operation::Cast(dtype) => Node::Round(dtype, input(0)?),
            Operation::Reduce(_) | Operation::Scatter | Operation::Also => {
                return Err(error!(
                    Invalid,
                    "a reduction or a scatter is a whole result; nothing is computed from it"
                ));
            }
        };
        Ok(self.graph.intern(node, is_index))
    }

    /// The columns that are the partners of `columns`, `distance` away.
    fn step(&mut self, columns: Columns, distance: u32) -> Result<Columns> {
        ensure!(
            columns.half.is_none(),
            Invalid,
            "partner counts the output's columns, so it stands outside gate, up and gated activations"
        );
        let mut route = self.routes[columns.route].clone();
        // A column is its partner's partner.
        if route.pop_if(|last| *last == distance).is_none() {
            route.push(distance);
        }
        let route = intern(&mut self.routes, route);
        ensure!(
            route <= MAX_PARTNERS,
            Invalid,
            "the epilogue's partners reach more than {MAX_PARTNERS} other columns"
        );
        Ok(Columns { route, ..columns })
    }

    fn sum(&mut self, columns: Columns) -> Result<Node> {
        ensure!(
            columns.half.is_some() || !self.expr.is_gated(),
            Invalid,
            "in a gated epilogue, acc has twice the output's columns; write gate or up"
        );
        let (is_up, distances) = (columns.half == Some(Half::Up), self.routes[columns.route].clone());
        Ok(match (distances.is_empty(), is_up) {
            (true, false) => Node::Sum,
            (true, true) => Node::Up,
            (false, _) => Node::Partner(intern(&mut self.graph.partners, Partner { is_up, distances })),
        })
    }

    /// The node that computes the index of each of `columns`.
    fn column(&mut self, columns: Columns) -> NodeId {
        self.graph.partner_column(&self.routes[columns.route])
    }

    fn named(&mut self, name: usize, columns: Columns, is_index: bool) -> Node {
        let read = Read { name, half: columns.half, broadcasts: true };
        let scalar = match self.names[name].1 {
            Binding::Scalar(scalar) => scalar,
            Binding::Tensor(_, [] | [.., 1]) => return Node::Operand(intern(&mut self.operands, read)),
            Binding::Tensor(..) if columns.route == 0 => {
                return Node::Operand(intern(&mut self.operands, read));
            }
            Binding::Tensor(_, shape) => {
                let row = if matches!(shape, [_] | [.., 1, _]) {
                    Node::Integer(0)
                } else {
                    Node::Position(Position::Row)
                };
                let indices = [self.graph.intern(row, true), self.column(columns)];
                return Node::Element(intern(&mut self.tables, read), indices);
            }
        };
        let known = self.scalars.iter().position(|known| (known.0, known.1) == (name, is_index));
        let index = known.unwrap_or_else(|| append(&mut self.scalars, (name, is_index, scalar)));
        // Where it cannot matter whether a scalar is whole, the graph does not say, and one kernel serves both.
        let float = !is_index && (self.compute.is_float() || matches!(scalar, Scalar::Float(_)));
        Node::Scalar { index, float }
    }

    /// The node of `term`, which adds up a row of a tensor.
    fn row_sum(&mut self, term: usize, columns: Columns) -> Result<Node> {
        let (name, row) = (self.facts[term].name, self.index(self.expr.input(term, 0), columns, "indices")?);
        let (text, binding) = self.names[name];
        ensure!(
            matches!(binding, Binding::Tensor(_, [_, _])),
            Invalid,
            "sum takes a row of a matrix, but {text} is none"
        );
        Ok(Node::RowSum(intern(&mut self.tables, Read { name, half: None, broadcasts: false }), row))
    }

    /// The node of `term`, which indexes a tensor.
    fn element(&mut self, term: usize, columns: Columns) -> Result<Node> {
        let (name, inputs) = (self.facts[term].name, self.expr.terms[term].inputs);
        let (text, Binding::Tensor(_, shape)) = self.names[name] else {
            return Err(error!(Invalid, "{} is a number, and has no elements to index", self.names[name].0));
        };
        let count = inputs.iter().flatten().count();
        ensure!(
            shape.len() == count,
            Invalid,
            "{text} has shape {shape:?}, but {count} {}; index a vector with one, and a matrix with two",
            if count == 1 { "index" } else { "indices" }
        );
        let mut index = |number| self.index(self.expr.input(term, number), columns, "indices");
        let indices = match (index(0)?, count) {
            (row, 2) => [row, index(1)?],
            (column, _) => [self.graph.intern(Node::Integer(0), true), column],
        };
        Ok(Node::Element(intern(&mut self.tables, Read { name, half: None, broadcasts: false }), indices))
    }
}

/// The index of `item` in `list`, to which it is added if it is new.
fn intern<T: PartialEq>(list: &mut Vec<T>, item: T) -> usize {
    list.iter().position(|known| *known == item).unwrap_or_else(|| append(list, item))
}

fn append<T>(list: &mut Vec<T>, item: T) -> usize {
    list.push(item);
    list.len() - 1
}

fn find(name: &str, names: &[(&str, Binding)]) -> Result<usize> {
    names.iter().position(|&(known, _)| known == name).ok_or_else(|| {
        let given: Vec<_> = names.iter().map(|&(name, _)| name).collect();
        let hint = suggestion(name, given.iter().chain(&WORDS)).unwrap_or_else(|| match given[..] {
            [] => "; give it as an operand".into(),
            _ => format!("; the operands are {given:?}"),
        });
        error!(Invalid, "unknown name {name:?} in the epilogue{hint}")
    })
}
