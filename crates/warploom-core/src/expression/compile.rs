//! From an expression and the meaning of its names to a graph.
//!
//! Two things are settled on the way. `gate` and `up` are pushed down to the leaves, where they pick a sum or
//! half an operand's columns. And whatever is made of integers and coordinates alone becomes an index, so that it
//! is exact whatever the epilogue's type.

use super::functions::WORDS;
use super::{Expr, Half, MAX_TERMS, Operation, suggestion};
use crate::{
    Activation, Binary, DType, Epilogue, Node, NodeId, Reduction, Result, Scalar, Unary, element, ensure,
    error,
};

/// The most results of an expression.
const MAX_RESULTS: usize = 8;
/// The most tensors and scalars that an expression may name.
const MAX_NAMES: usize = 16;

/// What a name stands for.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Binding {
    /// A tensor of this type.
    Tensor(DType),
    /// A number that is bound at each launch.
    Scalar(Scalar),
}

/// One of an expression's results.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Output {
    /// The type of the cast around it.
    pub dtype: Option<DType>,
    /// How its elements are joined.
    pub reduction: Option<Reduction>,
    /// The term that is stored or reduced.
    term: usize,
    /// The terms of the offset and the valid flag.
    scatter: Option<[usize; 2]>,
}

impl Output {
    /// Whether an address map places its elements.
    pub fn is_scattered(&self) -> bool {
        self.scatter.is_some()
    }
}

/// A graph, and what its owner must add once the outputs' layouts are known.
#[derive(Clone, Debug)]
pub struct Compiled {
    /// Has neither extras nor a scatter yet.
    pub graph: Epilogue,
    /// The type in which it runs.
    pub dtype: DType,
    /// For each operand, the place of its name, and which of its columns are meant if it has both halves.
    pub operands: Vec<(usize, Option<Half>)>,
    /// The value of each scalar.
    pub scalars: Vec<Scalar>,
    /// The name of each scalar.
    pub scalar_names: Vec<String>,
    /// The results after the first.
    pub extras: Vec<(NodeId, Output)>,
    /// The offset and the valid flag of the first result.
    pub scatter: Option<[NodeId; 2]>,
}

impl Expr {
    /// Whether it takes the product as a gate and an up half.
    #[doc(hidden)]
    pub fn is_gated(&self) -> bool {
        self.terms.iter().any(|term| matches!(term.operation, Operation::Half(_)))
    }

    /// The expression's results, in order.
    #[doc(hidden)]
    pub fn outputs(&self) -> Result<Vec<Output>> {
        ensure!(
            !self.terms.is_empty(),
            Invalid,
            "the epilogue has more than {MAX_TERMS} names, numbers and operations"
        );
        let (mut outputs, mut pending) = (Vec::new(), vec![self.terms.len() - 1]);
        while let Some(term) = pending.pop() {
            match self.terms[term].operation {
                Operation::Also => pending.extend([self.input(term, 1), self.input(term, 0)]),
                _ => outputs.push(self.output(term)),
            }
            ensure!(
                outputs.len() <= MAX_RESULTS,
                Invalid,
                "the epilogue has more than {MAX_RESULTS} results"
            );
        }
        ensure!(
            outputs[0].reduction.is_none(),
            Invalid,
            "the epilogue's first result is the output matrix; put a reduction after it, as in \"acc, row_sum(acc)\""
        );
        ensure!(
            !outputs[1..].iter().any(Output::is_scattered),
            Invalid,
            "only the first result can be scattered"
        );
        Ok(outputs)
    }

    /// Peels off what says how a result is stored.
    fn output(&self, term: usize) -> Output {
        let mut output = Output { dtype: None, reduction: None, term, scatter: None };
        while output.reduction.is_none() {
            let input = |index| self.input(output.term, index);
            match self.terms[output.term].operation {
                Operation::Cast(dtype) if output.dtype.is_none() => output.dtype = Some(dtype),
                Operation::Scatter if output.scatter.is_none() => output.scatter = Some([input(1), input(2)]),
                Operation::Reduce(reduction) => output.reduction = Some(reduction),
                _ => break,
            }
            output.term = self.input(output.term, 0);
        }
        output
    }

    fn input(&self, term: usize, index: usize) -> usize {
        self.terms[term].inputs[index].expect("a term has as many inputs as its operation").into()
    }

    /// The graph for a product that multiplies in `compute`.
    #[doc(hidden)]
    pub fn compile(&self, names: &[(&str, Binding)], compute: DType) -> Result<Compiled> {
        let outputs = self.outputs()?;
        let mut compiler = Compiler::new(self, names, compute)?;
        let result = compiler.node(outputs[0].term, None, false)?;
        compiler.graph.set_result(result);
        let extra = |&output: &Output| Ok((compiler.node(output.term, None, false)?, output));
        let extras = outputs[1..].iter().map(extra).collect::<Result<_>>()?;
        let scatter = match outputs[0].scatter {
            Some([offset, valid]) => Some([compiler.address(offset)?, compiler.address(valid)?]),
            None => None,
        };

        let Compiler { graph, operands, scalars, .. } = compiler;
        let types = operands.iter().filter_map(|&(name, _)| match names[name].1 {
            Binding::Tensor(dtype) => Some(dtype),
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
        Ok(Compiled { graph, dtype, operands, scalars, scalar_names, extras, scatter })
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
#[derive(Clone, Copy, Default)]
struct Facts {
    /// The place of its name, if it is one.
    name: usize,
    /// Whether it can be evaluated as an index.
    is_whole: bool,
    /// The term's nodes so far: by half, and then by whether they are indices.
    nodes: [[Option<NodeId>; 2]; 3],
}

struct Compiler<'a> {
    expr: &'a Expr,
    names: &'a [(&'a str, Binding)],
    compute: DType,
    facts: Vec<Facts>,
    graph: Epilogue,
    operands: Vec<(usize, Option<Half>)>,
    /// Each one's name, whether it is an index, and its value.
    scalars: Vec<(usize, bool, Scalar)>,
}

impl<'a> Compiler<'a> {
    fn new(expr: &'a Expr, names: &'a [(&'a str, Binding)], compute: DType) -> Result<Self> {
        if let Some((name, _)) = names.iter().find(|(name, _)| WORDS.contains(name)) {
            return Err(error!(Invalid, "{name:?} is built into epilogues; give the operand another name"));
        }
        let named = expr.terms.iter().filter(|term| matches!(term.operation, Operation::Name(_))).count();
        ensure!(named <= MAX_NAMES, Invalid, "the epilogue names {named} operands; the limit is {MAX_NAMES}");
        let mut facts: Vec<Facts> = Vec::with_capacity(expr.terms.len());
        for term in &expr.terms {
            let mut name = 0;
            let keeps_whole = match term.operation {
                Operation::Name(ref text) => {
                    name = find(text, names)?;
                    match names[name].1 {
                        Binding::Tensor(dtype) => !dtype.is_float(),
                        Binding::Scalar(scalar) => matches!(scalar, Scalar::Integer(_)),
                    }
                }
                Operation::Position(_) | Operation::Integer(_) | Operation::Select | Operation::Half(_) => {
                    true
                }
                Operation::Unary(function) => matches!(function, Unary::Negate | Unary::Abs),
                Operation::Binary(function) => !matches!(function, Binary::Divide | Binary::Power),
                Operation::Activate(activation) => activation == Activation::Relu,
                _ => false,
            };
            let mut inputs = term.inputs.iter().flatten();
            let is_whole = keeps_whole && inputs.all(|&input| facts[usize::from(input)].is_whole);
            facts.push(Facts { name, is_whole, ..Facts::default() });
        }
        let (graph, operands, scalars) = Default::default();
        Ok(Self { expr, names, compute, facts, graph, operands, scalars })
    }

    fn address(&mut self, term: usize) -> Result<NodeId> {
        ensure!(
            self.facts[term].is_whole,
            Invalid,
            "scatter's offset and flag are made of row, column, batch, integers and integer operands; divide with //"
        );
        self.node(term, None, true)
    }

    fn node(&mut self, term: usize, half: Option<Half>, is_index: bool) -> Result<NodeId> {
        let place = half.map_or(0, |half| 1 + half as usize);
        if let Some(id) = self.facts[term].nodes[place][usize::from(is_index)] {
            return Ok(id);
        }
        let id = self.new_node(term, half, is_index)?;
        self.facts[term].nodes[place][usize::from(is_index)] = Some(id);
        Ok(id)
    }

    fn new_node(&mut self, term: usize, half: Option<Half>, is_index: bool) -> Result<NodeId> {
        let (expr, Facts { name, is_whole, .. }) = (self.expr, self.facts[term]);
        let mut input = |index| self.node(expr.input(term, index), half, is_index);
        let node = match expr.terms[term].operation {
            Operation::Acc if half == Some(Half::Up) => Node::Up,
            Operation::Acc => {
                ensure!(
                    half.is_some() || !expr.is_gated(),
                    Invalid,
                    "in a gated epilogue, acc has twice the output's columns; write gate or up"
                );
                Node::Sum
            }
            Operation::Name(_) => self.named(name, half, is_index),
            Operation::Integer(value) => Node::Integer(value),
            Operation::Float(bits) => Node::Float(bits),
            Operation::Half(inner) => {
                ensure!(
                    half.is_none(),
                    Invalid,
                    "gate and up cannot stand inside each other or a gated activation"
                );
                return self.node(expr.input(term, 0), Some(inner), is_index);
            }
            _ if is_whole && !is_index => Node::FromIndex(self.node(term, half, true)?),
            Operation::Position(position) => Node::Position(position),
            Operation::Unary(function) => Node::Unary(function, input(0)?),
            Operation::Binary(function) => Node::Binary(function, input(0)?, input(1)?),
            Operation::Select => Node::Select(input(0)?, input(1)?, input(2)?),
            Operation::Activate(activation) => Node::Activate(activation, input(0)?),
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

    fn named(&mut self, name: usize, half: Option<Half>, is_index: bool) -> Node {
        let Binding::Scalar(scalar) = self.names[name].1 else {
            let known = self.operands.iter().position(|&operand| operand == (name, half));
            return Node::Operand(known.unwrap_or_else(|| append(&mut self.operands, (name, half))));
        };
        let known = self.scalars.iter().position(|known| (known.0, known.1) == (name, is_index));
        let index = known.unwrap_or_else(|| append(&mut self.scalars, (name, is_index, scalar)));
        // Where it cannot matter whether a scalar is whole, the graph does not say, and one kernel serves both.
        let float = !is_index && (self.compute.is_float() || matches!(scalar, Scalar::Float(_)));
        Node::Scalar { index, float }
    }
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
