//! The order in which a warp reads a stage's pieces and multiplies them.

use std::ops::Range;

use warploom_kernel::{Builder, Type, Value, Variable};

use crate::kernel::Context;
use crate::plan::Schedule;
use crate::product::{Geometry, Piece, Pieces, Product, Seat, product};
use crate::quantized;

/// All of one inner step's pieces of A, and of B.
type Step<'k> = [Vec<Piece<'k>>; 2];

pub(super) struct Multiplier<'k> {
    k: &'k Builder,
    pub product: Box<dyn Product<'k> + 'k>,
    geometry: &'k Geometry,
    schedule: Schedule,
}

/// A stage's first pieces, which were read while the stage before it was still being multiplied.
pub(super) struct Carried<'k>([Vec<Held<'k>>; 2]);

enum Held<'k> {
    Variables(Vec<Variable<'k>>),
    /// The product reads this piece into the same fragments every time.
    Fixed(Piece<'k>),
}

impl<'k> Multiplier<'k> {
    pub(super) fn new(context: &Context<'k>, seat: Seat<'k>) -> Self {
        let Context { k, design, shared, step, .. } = *context;
        Self {
            k,
            product: quantized::product(context, seat, product(design, seat, shared.tiles, step)),
            geometry: &design.geometry,
            schedule: design.plan.schedule,
        }
    }

    fn load(&self, stage: Value<'k>, inner: u32) -> Step<'k> {
        [0, 1].map(|side| {
            (0..self.geometry.pieces[side])
                .map(|piece| self.product.load(side, piece, stage, inner))
                .collect()
        })
    }

    fn multiply(&self, [a, b]: &Step<'k>, keep: Value<'k>) {
        self.product.multiply(Pieces { first: 0, pieces: a }, Pieces { first: 0, pieces: b }, keep);
    }

    /// Multiplies one stage, calling `before` ahead of each inner step. Multiplies that complete later are left in
    /// flight as one group, and start the sums afresh unless `keep` holds.
    pub(super) fn run(&self, stage: Value<'k>, keep: Value<'k>, mut before: impl FnMut(u32)) {
        let (k, depth, always) = (self.k, self.geometry.depth, self.k.constant(Type::Bool, true));
        match self.schedule {
            Schedule::Simple if self.geometry.is_asynchronous() => {
                k.fence_multiplies();
                (0..depth).for_each(|inner| {
                    self.multiply(&self.load(stage, inner), if inner == 0 { keep } else { always })
                });
                k.commit_multiplies();
                (0..depth).for_each(before);
            }
            Schedule::Simple => (0..depth).for_each(|inner| {
                before(inner);
                self.multiply(&self.load(stage, inner), always);
            }),
            Schedule::Prefetch => {
                self.multiply(&self.all_but_last(stage, self.load(stage, 0), before), always)
            }
            Schedule::Interleaved => (0..depth).for_each(|inner| {
                before(inner);
                self.interleave(stage, inner, always);
            }),
        }
        self.settle(stage);
    }

    fn settle(&self, stage: Value<'k>) {
        let bands = &self.geometry.bands;
        self.product.settle(stage, 0..bands.count, 0..self.geometry.span[1] / bands.grain, &|| {
            self.product.look_ahead()
        });
    }

    /// Reads each inner step's pieces before the multiplies of the one before, and returns the last step's.
    fn all_but_last(&self, stage: Value<'k>, mut now: Step<'k>, mut before: impl FnMut(u32)) -> Step<'k> {
        for inner in 1..self.geometry.depth {
            let next = self.load(stage, inner);
            before(inner - 1);
            self.multiply(&std::mem::replace(&mut now, next), self.k.constant(Type::Bool, true));
        }
        before(self.geometry.depth - 1);
        now
    }

    fn interleave(&self, stage: Value<'k>, inner: u32, keep: Value<'k>) {
        let mut b = Vec::new();
        for first in 0..self.geometry.pieces[0] {
            let a = Pieces { first, pieces: &[self.product.load(0, first, stage, inner)] };
            if first > 0 {
                self.product.multiply(a, Pieces { first: 0, pieces: &b }, keep);
                continue;
            }
            for piece in 0..self.geometry.pieces[1] {
                b.push(self.product.load(1, piece, stage, inner));
                self.product.multiply(a, Pieces { first: piece, pieces: &b[piece as usize..] }, keep);
            }
        }
    }

    /// Reads a stage's first pieces to carry into a loop, if the schedule prefetches. Opaque pieces stay in their
    /// fragments, so another inner step must come between two reads of them.
    pub(super) fn carry(&self, stage: Value<'k>) -> Option<Carried<'k>> {
        let can_hold = self.geometry.bands.layout.is_some() || self.geometry.depth > 1;
        let hold = |piece: Piece<'k>| match piece {
            Piece::Values(values) => {
                Held::Variables(values.into_iter().map(|value| self.k.variable(value.ty(), value)).collect())
            }
            fixed => Held::Fixed(fixed),
        };
        (can_hold && self.schedule == Schedule::Prefetch)
            .then(|| Carried(self.load(stage, 0).map(|pieces| pieces.into_iter().map(hold).collect())))
    }

    /// Like [`Self::run`]. Once the stage has been read it calls `turn` for the next stage, and reads from that.
    /// `turn` may call its argument, to have half of the last inner step multiplied meanwhile.
    pub(super) fn run_carried(
        &self,
        stage: Value<'k>,
        Carried(carried): &Carried<'k>,
        before: impl FnMut(u32),
        turn: impl FnOnce(&mut dyn FnMut()) -> Value<'k>,
    ) {
        let first = carried.each_ref().map(|pieces| pieces.iter().map(Held::get).collect());
        let [a, b] = self.all_but_last(stage, first, before);
        let multiply = |rows: Range<usize>| {
            let (a, b) =
                (Pieces { first: rows.start as u32, pieces: &a[rows] }, Pieces { first: 0, pieces: &b });
            if !a.pieces.is_empty() {
                self.product.multiply(a, b, self.k.constant(Type::Bool, true));
            }
        };
        let mut done = 0;
        let next_stage = turn(&mut || {
            done = a.len() / 2;
            multiply(0..done);
        });
        let next = self.load(next_stage, 0);
        multiply(done..a.len());
        self.settle(stage);
        carried.iter().flatten().zip(next.iter().flatten()).for_each(|(held, piece)| held.set(piece));
    }
}

impl<'k> Held<'k> {
    fn get(&self) -> Piece<'k> {
        match self {
            Self::Variables(variables) => Piece::Values(variables.iter().map(|held| held.get()).collect()),
            Self::Fixed(piece) => piece.clone(),
        }
    }

    fn set(&self, piece: &Piece<'k>) {
        if let Self::Variables(variables) = self {
            variables.iter().zip(piece.values()).for_each(|(held, &value)| held.set(value));
        }
    }
}
