//! Which thread holds which element of a tile, and in which of its slots.

use std::ops::{Add, Div, Mul, Rem};

/// One digit of an index. As it counts from 0 to `size`, the coordinates move by `step`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Digit {
    /// The radix.
    pub size: u32,
    /// The move along each coordinate.
    pub step: [u32; 2],
}

impl Digit {
    /// A digit that moves along one coordinate.
    pub const fn along(axis: usize, size: u32, step: u32) -> Self {
        Self { size, step: if axis == 0 { [step, 0] } else { [0, step] } }
    }

    /// A digit that moves along the first coordinate.
    pub const fn rows(size: u32, step: u32) -> Self {
        Self::along(0, size, step)
    }

    /// A digit that moves along the second coordinate.
    pub const fn columns(size: u32, step: u32) -> Self {
        Self::along(1, size, step)
    }

    /// A digit whose values all hold the same element.
    pub const fn copies(size: u32) -> Self {
        Self { size, step: [0, 0] }
    }
}

/// A map from (thread, slot) to two coordinates: the sum of what each index's digits give.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct Layout {
    /// The digits of the thread's index, least significant first.
    pub threads: Vec<Digit>,
    /// The digits of the slot's index, least significant first.
    pub slots: Vec<Digit>,
}

impl Layout {
    /// A layout of those digits.
    pub fn new(threads: impl IntoIterator<Item = Digit>, slots: impl IntoIterator<Item = Digit>) -> Self {
        Self::default().tiled(threads, slots)
    }

    /// This layout repeated over more threads and more slots, whose digits become the most significant.
    #[must_use]
    pub fn tiled(
        &self,
        threads: impl IntoIterator<Item = Digit>,
        slots: impl IntoIterator<Item = Digit>,
    ) -> Self {
        let counts = |digit: &Digit| digit.size != 1;
        Self {
            threads: self.threads.iter().copied().chain(threads).filter(counts).collect(),
            slots: self.slots.iter().copied().chain(slots).filter(counts).collect(),
        }
    }

    /// This layout with the two coordinates exchanged.
    #[must_use]
    pub fn transposed(&self) -> Self {
        let transpose = |digit: &Digit| Digit { step: [digit.step[1], digit.step[0]], ..*digit };
        Self::new(self.threads.iter().map(transpose), self.slots.iter().map(transpose))
    }

    /// How many threads it has.
    pub fn thread_count(&self) -> u32 {
        self.threads.iter().map(|digit| digit.size).product()
    }

    /// How many slots each thread has.
    pub fn slot_count(&self) -> u32 {
        self.slots.iter().map(|digit| digit.size).product()
    }

    /// The coordinates of a thread's slot 0, for an index on the host or a [`Value`](crate::Value) in a kernel.
    pub fn origin<T>(&self, thread: T) -> [T; 2]
    where
        T: Copy + Add<Output = T> + Mul<u32, Output = T> + Div<u32, Output = T> + Rem<u32, Output = T>,
    {
        place(&self.threads, thread)
    }

    /// How far a slot lies from slot 0.
    pub fn offset(&self, slot: u32) -> [u32; 2] {
        place(&self.slots, slot)
    }

    /// The coordinates of a thread's slot.
    pub fn at(&self, thread: u32, slot: u32) -> [u32; 2] {
        let (origin, offset) = (self.origin(thread), self.offset(slot));
        [origin[0] + offset[0], origin[1] + offset[1]]
    }

    /// The most elements that a thread holds side by side along an axis, in runs that start at multiples of it.
    pub fn run(&self, axis: usize) -> u32 {
        let mut run = 1;
        while let Some(digit) = self.slots.iter().find(|digit| **digit == Digit::along(axis, digit.size, run))
        {
            run *= digit.size;
        }
        run
    }

    /// How often each element of a tile is held, if all are held equally often and none lies outside.
    pub fn copies(&self, [rows, columns]: [u32; 2]) -> Option<u32> {
        let mut held = vec![0; (rows * columns) as usize];
        for thread in 0..self.thread_count() {
            for slot in 0..self.slot_count() {
                let [row, column] = self.at(thread, slot);
                if row >= rows || column >= columns {
                    return None;
                }
                held[(row * columns + column) as usize] += 1;
            }
        }
        held.iter().all(|&count| count == held[0]).then(|| held[0])
    }
}

#[expect(clippy::erasing_op, reason = "the only way to a zero of the index's own type")]
fn place<T>(digits: &[Digit], index: T) -> [T; 2]
where
    T: Copy + Add<Output = T> + Mul<u32, Output = T> + Div<u32, Output = T> + Rem<u32, Output = T>,
{
    let (mut place, mut weight) = ([index * 0; 2], 1);
    for digit in digits {
        let value = index / weight % digit.size;
        place = [0, 1].map(|axis| place[axis] + value * digit.step[axis]);
        weight *= digit.size;
    }
    place
}
