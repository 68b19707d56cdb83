//! The numbers that are multiplied: A and B once they are gathered, scaled and decoded.

use super::sum::Line;
use crate::{Axis, BlockScales, DType, Packing, Problem, Scalar, Side, element};

/// One matrix of the batch of each input, read by row and column.
pub(super) struct Factors<'a, R> {
    pub problem: &'a Problem,
    pub a: R,
    pub b: R,
    pub sides: Vec<R>,
}

impl<R: Fn(u64, u64) -> Scalar> Factors<'_, R> {
    fn side(&self, side: Side) -> Option<&R> {
        self.problem.side(side).map(|_| &self.sides[self.problem.side_input(side)])
    }

    fn up_along(&self, axis: Axis) -> Option<&R> {
        self.problem.up.as_ref().filter(|up| up.axis == axis).and(self.side(Side::Up))
    }

    /// Where `index` leads through a list of places below `count`, if the problem has that list.
    fn follow(&self, list: Side, index: u64, count: u64) -> Option<u64> {
        let place = |list: &R| Some(list(index, 0).bits(DType::I64)).filter(|&place| place < count);
        self.side(list).map_or(Some(index), place)
    }

    /// A row of the left factor, and of a second weight on that side.
    pub(super) fn row(&self, row: u64) -> (Line, Option<Line>) {
        let problem = self.problem;
        let source = self.follow(Side::Rows, row, problem.gather.as_ref().map_or(0, |gather| gather.rows));
        let scales = self.side(Side::ScalesOfA).zip(problem.scales.as_ref());
        let line =
            Line::new(problem, |k| match (source.zip(self.follow(Side::Order, k, problem.k)), scales) {
                (None, _) => Scalar::Integer(0),
                (Some((row, k)), None) => (self.a)(row, k),
                (Some((row, k)), Some((scales, BlockScales { span, .. }))) => {
                    times((self.a)(row, k), scales(row / span[0], k / BlockScales::DEPTH))
                }
            });
        (line, self.up_along(Axis::Row).map(|up| Line::new(problem, |k| up(row, k))))
    }

    /// A column of the right factor, and of a second weight on that side.
    pub(super) fn column(&self, column: u64) -> (Line, Option<Line>) {
        let up = |up| self.weight(up, column, Side::ScalesOfUp, Side::ZerosOfUp);
        (self.weight(&self.b, column, Side::ScalesOfB, Side::ZerosOfB), self.up_along(Axis::Column).map(up))
    }

    fn weight(&self, stored: &R, column: u64, scales: Side, zeros: Side) -> Line {
        let (problem, zeros) = (self.problem, self.side(zeros));
        match (self.side(scales), &problem.scales, &problem.packing) {
            (Some(scales), Some(BlockScales { span, .. }), _) => Line::new(problem, |k| {
                times(stored(k, column), scales(k / BlockScales::DEPTH, column / span[1]))
            }),
            (Some(scales), _, Some(Packing { code, group, b, .. })) => {
                let byte = |matrix: &R, row| matrix(row, column).bits(DType::U8) as u8;
                let line: Vec<_> = (0..code.line_bytes(problem.k)).map(|row| byte(stored, row)).collect();
                Line::new(problem, |k| {
                    let zero = zeros.map_or(code.default_zero(), |zeros| byte(zeros, k / group));
                    let value = Scalar::Float(code.value(code.read(&line, k as usize), zero));
                    element::round(b.scales.dtype, times(value, scales(k / group, column)))
                })
            }
            _ => Line::new(problem, |k| stored(k, column)),
        }
    }
}

/// Exact, because neither factor has more than 24 bits.
fn times(value: Scalar, scale: Scalar) -> Scalar {
    Scalar::Float(value.to_f64() * scale.to_f64())
}
