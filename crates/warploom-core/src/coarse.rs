//! Which of an epilogue's functions may take their coarse forms.
//!
//! A coarse form errs by less than half a unit in bf16's last place, relative to its own value. A product hands a
//! relative error on unchanged, so a result that has one such factor, and is rounded to bf16, is within one unit. A sum
//! could cancel and magnify the error, and two factors would double it.
//!
//! Far in GELU's negative tail the bound is absolute instead, as that of the full form is. Other factors scale it with
//! the result, but a quotient by such a value would make it large.

use crate::{Activation, Binary, DType, Fold, Node, NodeId, Problem, Stored, Unary};

/// How far a coarse form may err, as a fraction of its value. Half a unit of bf16 is at least 2⁻⁹, or 1.95e-3.
pub(crate) const COARSE_ERROR: f64 = 1.8e-3;
/// How far it may err besides, in GELU's negative tail. f32's own `1 + erf(x)` errs as much there.
pub(crate) const COARSE_FLOOR: f64 = 1e-7;

impl Problem {
    /// For each of the epilogue's nodes, whether it may take a coarse form. Earlier nodes have the first claim.
    pub fn coarse_nodes(&self) -> Vec<bool> {
        let mut coarse = vec![false; self.epilogue.nodes().len()];
        if self.epilogue_type() != DType::F32 {
            return coarse;
        }
        for (id, _) in self.epilogue.steps().filter(|&(_, node)| has_coarse_form(node)) {
            coarse[id.index()] = true;
            coarse[id.index()] = self.rounding_hides(&coarse);
        }
        coarse
    }

    /// Whether the errors of the `coarse` nodes stay within one unit of every stored matrix. A reduction may only take
    /// on the error of values that are stored too.
    fn rounding_hides(&self, coarse: &[bool]) -> bool {
        const TOO_MANY: u8 = 2;
        // How many coarse errors each node's value has taken on.
        let mut errors: Vec<u8> = Vec::with_capacity(coarse.len());
        for (&node, &is_coarse) in self.epilogue.nodes().iter().zip(coarse) {
            let of = |id: NodeId| errors[id.index()];
            let inherited = match node {
                Node::Unary(Unary::Negate | Unary::Abs, x) => of(x),
                Node::Binary(Binary::Multiply, x, y) => of(x) + of(y),
                Node::Binary(Binary::Divide, x, y) if of(y) == 0 => of(x),
                Node::Select(condition, x, y) if of(condition) == 0 => of(x).max(of(y)),
                _ if node.inputs().any(|input| of(input) > 0) => TOO_MANY,
                _ => 0,
            };
            errors.push((inherited + u8::from(is_coarse)).min(TOO_MANY));
        }
        let is_bf16_matrix = |it: Stored| it.reduction.is_none() && it.matrix.dtype == DType::BF16;
        let is_stored = |node| self.results().any(|it| it.node == node && is_bf16_matrix(it));
        self.results().all(|result| match (errors[result.node.index()], result.reduction) {
            (0, _) => true,
            (1, None) => is_bf16_matrix(result),
            (1, Some(reduction)) if reduction.fold != Fold::LogSumExp => {
                let node = self.epilogue.nodes()[result.node.index()];
                is_stored(result.node) || matches!(node, Node::Unary(Unary::Abs, x) if is_stored(x))
            }
            _ => false,
        })
    }
}

fn has_coarse_form(node: Node) -> bool {
    use Activation::{Gelu, GeluTanh, Tanh};
    matches!(node, Node::Activate(Gelu | GeluTanh | Tanh, _) | Node::Slope(Gelu | GeluTanh, _))
}
