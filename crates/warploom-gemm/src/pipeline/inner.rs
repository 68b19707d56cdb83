//! The inner loop over one stage: the order in which a warp reads its fragments and multiplies them.

use std::ops::Range;

use warploom_kernel::{Builder, Type, Value, Variable};

use crate::mma::{Mma, OperandFragment};
use crate::plan::Schedule;

/// All of one inner step's fragments of A, and of B.
pub(super) type Step<'k> = [Vec<OperandFragment<'k>>; 2];

pub(super) struct InnerLoop<'a, 'k> {
    pub k: &'k Builder,
    pub mma: &'a Mma<'k>,
    pub schedule: Schedule,
}

/// The fragments of one inner step, which one step of K reads and the next multiplies.
pub(super) struct Carried<'k>([Vec<Held<'k>>; 2]);

enum Held<'k> {
    Variables(Vec<Variable<'k>>),
    /// An opaque fragment, which is read into the same place every time.
    Fixed(OperandFragment<'k>),
}

impl<'k> InnerLoop<'_, 'k> {
    pub(super) fn load(&self, stage: Value<'k>, inner: u32) -> Step<'k> {
        let of = |side: usize| {
            (0..self.mma.spec.tile.fragments[side]).map(move |at| self.mma.load(side, at, stage, inner))
        };
        [0, 1].map(|side| of(side).collect())
    }

    pub(super) fn multiply(&self, step: &Step<'k>) {
        self.multiply_rows(step, 0..step[0].len());
    }

    /// Multiplies only those of the fragments of A whose indices are in `rows`.
    pub(super) fn multiply_rows(&self, [a, b]: &Step<'k>, rows: Range<usize>) {
        if !rows.is_empty() {
            self.mma.multiply((rows.start as u32, &a[rows]), (0, b), self.k.constant(Type::Bool, true));
        }
    }

    /// Multiplies `stage`, calling `before` ahead of each inner step. Asynchronous multiplies are left in flight as
    /// one group, and overwrite the accumulators unless `keep` holds.
    pub(super) fn run(&self, stage: Value<'k>, keep: Value<'k>, mut before: impl FnMut(u32)) {
        let (k, steps) = (self.k, 0..self.mma.spec.inner_steps);
        match self.schedule {
            Schedule::Simple if self.mma.spec.is_asynchronous() => {
                k.fence_multiplies();
                for inner in steps.clone() {
                    let [a, b] = self.load(stage, inner);
                    self.mma.multiply((0, &a), (0, &b), keep | (inner > 0));
                }
                k.commit_multiplies();
                steps.for_each(before);
            }
            Schedule::Simple => steps.for_each(|inner| {
                before(inner);
                self.multiply(&self.load(stage, inner));
            }),
            Schedule::Prefetch | Schedule::Rotated => {
                self.multiply(&self.all_but_last(stage, self.load(stage, 0), before))
            }
            Schedule::Interleaved => steps.for_each(|inner| {
                before(inner);
                self.interleave(stage, inner);
            }),
        }
        self.end_stage(stage);
    }

    fn end_stage(&self, stage: Value<'k>) {
        let [rows, columns] = self.mma.spec.tile.blocks.count;
        self.mma.end_stage(stage, [0..rows, 0..columns], || self.mma.prefetch_scales());
    }

    /// Multiplies `now`, the first inner step of `stage`, and all later ones but the last, whose fragments it returns.
    /// Each step's fragments are read before the multiplies of the step before.
    pub(super) fn all_but_last(
        &self,
        stage: Value<'k>,
        mut now: Step<'k>,
        mut before: impl FnMut(u32),
    ) -> Step<'k> {
        for inner in 1..self.mma.spec.inner_steps {
            let next = self.load(stage, inner);
            before(inner - 1);
            self.multiply(&std::mem::replace(&mut now, next));
        }
        before(self.mma.spec.inner_steps - 1);
        now
    }

    /// Multiplies each fragment of step `inner` of `stage` as soon as it is read.
    fn interleave(&self, stage: Value<'k>, inner: u32) {
        let ([rows, columns], keep) = (self.mma.spec.tile.fragments, self.k.constant(Type::Bool, true));
        let (first, mut b) = ([self.mma.load(0, 0, stage, inner)], Vec::new());
        for column in 0..columns {
            b.push(self.mma.load(1, column, stage, inner));
            self.mma.multiply((0, &first), (column, &b[column as usize..]), keep);
        }
        (1..rows)
            .for_each(|row| self.mma.multiply((row, &[self.mma.load(0, row, stage, inner)]), (0, &b), keep));
    }

    /// Reads the first fragments of `stage` to carry into a loop, if the schedule prefetches. Opaque fragments are
    /// read in place, so another inner step must come between two reads of them.
    pub(super) fn carry(&self, stage: Value<'k>) -> Option<Carried<'k>> {
        let can_hold = self.mma.spec.tile.blocks.layout.is_some() || self.mma.spec.inner_steps > 1;
        (can_hold && self.schedule == Schedule::Prefetch).then(|| Carried::new(self.k, self.load(stage, 0)))
    }

    /// Like [`Self::run`], from `carried` fragments. Once `stage` has been read it calls `next_stage`, and carries
    /// on from the stage that gives. `next_stage` may call its argument, to have half of the last inner step
    /// multiplied meanwhile.
    pub(super) fn run_carried(
        &self,
        stage: Value<'k>,
        carried: &Carried<'k>,
        before: impl FnMut(u32),
        next_stage: impl FnOnce(&mut dyn FnMut()) -> Value<'k>,
    ) {
        let last = self.all_but_last(stage, carried.get(), before);
        let mut done = 0;
        let next = next_stage(&mut || {
            done = last[0].len() / 2;
            self.multiply_rows(&last, 0..done);
        });
        let next = self.load(next, 0);
        self.multiply_rows(&last, done..last[0].len());
        self.end_stage(stage);
        carried.set(&next);
    }
}

impl<'k> Carried<'k> {
    pub(super) fn new(k: &'k Builder, step: Step<'k>) -> Self {
        let hold = |fragment: OperandFragment<'k>| match fragment {
            OperandFragment::Registers(all) => {
                Held::Variables(all.into_iter().map(|it| k.variable(it.ty(), it)).collect())
            }
            opaque => Held::Fixed(opaque),
        };
        Self(step.map(|fragments| fragments.into_iter().map(hold).collect()))
    }

    pub(super) fn get(&self) -> Step<'k> {
        self.0.each_ref().map(|held| held.iter().map(Held::get).collect())
    }

    pub(super) fn set(&self, step: &Step<'k>) {
        self.0.iter().flatten().zip(step.iter().flatten()).for_each(|(held, fragment)| held.set(fragment));
    }
}

impl<'k> Held<'k> {
    fn get(&self) -> OperandFragment<'k> {
        match self {
            Self::Variables(all) => OperandFragment::Registers(all.iter().map(|held| held.get()).collect()),
            Self::Fixed(fragment) => fragment.clone(),
        }
    }

    fn set(&self, fragment: &OperandFragment<'k>) {
        if let Self::Variables(all) = self {
            all.iter().zip(fragment.registers()).for_each(|(held, &value)| held.set(value));
        }
    }
}
