//! A warp's registers and running lanes, and the operations that need nothing else.

use std::cell::Cell;

use super::code::Code;
use super::order::ThreadClock;
use crate::Type;
use crate::ir::{Binary, Comparison, Expr, Instruction, ValueId, eval};

/// A set of lanes.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) struct Lanes(pub u128);

impl Lanes {
    pub(super) const NONE: Self = Self(0);

    pub(super) fn all(size: usize) -> Self {
        Self(u128::MAX >> (128 - size))
    }

    pub(super) fn is_empty(self) -> bool {
        self.0 == 0
    }

    #[inline]
    pub(super) fn has(self, lane: usize) -> bool {
        self.0 >> lane & 1 != 0
    }

    pub(super) fn first(self) -> usize {
        self.0.trailing_zeros() as usize
    }

    pub(super) fn count(self) -> u32 {
        self.0.count_ones()
    }

    #[inline]
    pub(super) fn union(self, others: Self) -> Self {
        Self(self.0 | others.0)
    }

    pub(super) fn with(self, lane: usize) -> Self {
        Self(self.0 | 1 << lane)
    }

    #[inline]
    pub(super) fn without(self, others: Self) -> Self {
        Self(self.0 & !others.0)
    }

    pub(super) fn filter(self, keep: impl Fn(usize) -> bool) -> Self {
        Self(self.iter().fold(0, |kept, lane| kept | u128::from(keep(lane)) << lane))
    }

    #[inline]
    pub(super) fn iter(mut self) -> impl Iterator<Item = usize> {
        std::iter::from_fn(move || {
            let lane = (self.0 != 0).then(|| self.first());
            self.0 &= self.0.wrapping_sub(1);
            lane
        })
    }
}

/// One thread at one step. Every access leaves one behind, so it is kept small.
#[derive(Clone, Copy)]
pub(super) struct Site {
    /// The index in the grid of its cluster's first block.
    pub first_block: u32,
    step: u32,
    thread: u16,
}

impl Site {
    #[inline]
    pub(super) fn step(self) -> usize {
        self.step as usize
    }

    /// The thread's index in its cluster.
    #[inline]
    pub(super) fn thread(self) -> usize {
        self.thread.into()
    }
}

/// One register of every lane, as bits extended by zeros.
pub(super) type Register = [Cell<u64>];

/// A warp at one step.
#[derive(Clone, Copy)]
pub(super) struct Warp<'a> {
    pub code: &'a Code<'a>,
    pub file: &'a [Cell<u64>],
    /// The index in the grid of its cluster's first block.
    pub first_block: u32,
    /// The rank of its block in the cluster.
    pub rank: usize,
    /// The warp's index in the cluster.
    pub index: usize,
    pub size: usize,
    pub step: usize,
    pub lanes: Lanes,
}

impl<'a> Warp<'a> {
    #[inline]
    pub(super) fn instruction(&self) -> &'a Instruction {
        self.code.steps[self.step].instruction
    }

    #[inline]
    pub(super) fn register(&self, register: usize) -> &'a Register {
        &self.file[register * self.size..][..self.size]
    }

    #[inline]
    pub(super) fn register_of(&self, value: ValueId) -> &'a Register {
        self.register(self.code.registers[value.index()] as usize)
    }

    #[inline]
    pub(super) fn get(&self, value: ValueId, lane: usize) -> u64 {
        self.register_of(value)[lane].get()
    }

    #[inline]
    pub(super) fn result(&self, index: usize) -> &'a Register {
        self.register_of(self.instruction().results[index])
    }

    /// A lane's words as one number, the first lowest.
    pub(super) fn words(&self, words: &[ValueId], lane: usize) -> u128 {
        words.iter().rev().fold(0, |bits, &word| bits << 32 | u128::from(self.get(word, lane)))
    }

    /// A lane's index in the cluster.
    #[inline]
    pub(super) fn thread(&self, lane: usize) -> usize {
        self.index * self.size + lane
    }

    #[inline]
    pub(super) fn site(&self, lane: usize) -> Site {
        Site { first_block: self.first_block, step: self.step as u32, thread: self.thread(lane) as u16 }
    }

    /// The clock of each running lane, given those of all the cluster's `threads`.
    pub(super) fn running<'t>(
        &self,
        threads: &'t mut [ThreadClock],
    ) -> impl Iterator<Item = &'t mut ThreadClock> + use<'t> {
        let (lanes, all) = (self.lanes, &mut threads[self.thread(0)..][..self.size]);
        all.iter_mut().enumerate().filter_map(move |(lane, thread)| lanes.has(lane).then_some(thread))
    }

    pub(super) fn is_whole(&self) -> bool {
        self.lanes == Lanes::all(self.size)
    }

    /// The running lanes in which a `bool` holds.
    pub(super) fn holding(&self, condition: ValueId) -> Lanes {
        let register = self.register_of(condition);
        self.lanes.filter(|lane| register[lane].get() != 0)
    }

    /// Copies the running lanes of a register. The others may still need what they hold.
    pub(super) fn assign(&self, to: &Register, from: &Register) {
        if self.is_whole() {
            map(to, [from], |[bits]| bits);
        } else {
            self.lanes.iter().for_each(|lane| to[lane].set(from[lane].get()));
        }
    }

    /// Computes an expression that does not depend on where the thread runs. The commonest have loops of their own,
    /// over all lanes: no lane that is stopped ever reads the result.
    pub(super) fn compute(&self, expr: &Expr) {
        let kernel = self.code.kernel;
        let (out, ty) = (self.result(0), kernel.type_of(self.instruction().results[0]));
        let (mask, of) = (ty.mask(), |value| self.register_of(value));
        let float = |bits: u64| f32::from_bits(bits as u32);
        match *expr {
            Expr::Fma(a, b, c) if ty == Type::F32 => {
                map(out, [of(a), of(b), of(c)], |[a, b, c]| {
                    float(a).mul_add(float(b), float(c)).to_bits().into()
                });
            }
            Expr::Select(a, b, c) => map(out, [of(a), of(b), of(c)], |[a, b, c]| if a != 0 { b } else { c }),
            Expr::Bitcast(a) => map(out, [of(a)], |[a]| a),
            Expr::Convert(a) => {
                let from = kernel.type_of(a);
                map(out, [of(a)], |[a]| eval::convert(from, ty, a));
            }
            Expr::Compare(Comparison::Less, a, b) if kernel.type_of(a) == Type::I32 => {
                map(out, [of(a), of(b)], |[a, b]| ((a as i32) < b as i32).into());
            }
            Expr::Compare(Comparison::Less, a, b) if kernel.type_of(a) == Type::U32 => {
                map(out, [of(a), of(b)], |[a, b]| (a < b).into());
            }
            Expr::Binary(op, a, b) => {
                let sources = [of(a), of(b)];
                match op {
                    Binary::Add if ty.is_integer() => map(out, sources, |[a, b]| a.wrapping_add(b) & mask),
                    Binary::Multiply if ty.is_integer() => {
                        map(out, sources, |[a, b]| a.wrapping_mul(b) & mask)
                    }
                    Binary::And => map(out, sources, |[a, b]| a & b),
                    Binary::Or => map(out, sources, |[a, b]| a | b),
                    Binary::Xor => map(out, sources, |[a, b]| a ^ b),
                    Binary::ShiftLeft => map(out, sources, |[a, b]| a << (b % 64) & mask),
                    Binary::ShiftRight if !ty.is_signed() => map(out, sources, |[a, b]| a >> (b % 64)),
                    _ => map(out, sources, |[a, b]| eval::binary(op, ty, a, b)),
                }
            }
            _ => self.lanes.iter().for_each(|lane| {
                let bits = eval::evaluate(expr, ty, |value| (kernel.type_of(value), self.get(value, lane)));
                out[lane].set(bits.expect("the cluster computes what depends on the thread's place"));
            }),
        }
    }
}

/// Sets every lane of a register from the same lane of others.
#[inline(always)]
pub(super) fn map<const N: usize>(
    out: &Register,
    sources: [&Register; N],
    function: impl Fn([u64; N]) -> u64,
) {
    // Registers of one length need no check for each lane.
    assert!(sources.iter().all(|register| register.len() == out.len()));
    for (lane, cell) in out.iter().enumerate() {
        let mut operands = [0; N];
        for index in 0..N {
            operands[index] = sources[index][lane].get();
        }
        cell.set(function(operands));
    }
}
