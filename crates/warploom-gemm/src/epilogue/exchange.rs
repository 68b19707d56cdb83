//! Values that pass between the threads of different warps, through a little shared memory, a few words at a time.

use warploom_kernel::{Space, Type, Value};

/// The words that a thread exchanges at once for a reduction. A large tile leaves no shared memory for more.
pub(super) const REDUCED_WORDS: u32 = 2;
/// The words that a thread exchanges at once for a partner column. More rounds would show in a small product's time.
pub(super) const PARTNER_WORDS: u32 = 8;

/// Shared memory with the same room for each thread of the consumers.
#[derive(Clone, Copy)]
pub(super) struct Exchange<'k> {
    pub memory: Value<'k>,
    /// A thread's words, and the threads.
    pub words: u32,
    pub threads: u32,
}

impl<'k> Exchange<'k> {
    /// Hands over this thread's `values` in rounds. In each, `receive` gets the index of the round's first value, and
    /// what reads that round's values of any thread. `barrier` waits for all the threads that take part.
    pub(super) fn rounds(
        &self,
        values: &[Value<'k>],
        barrier: impl Fn(),
        mut receive: impl FnMut(usize, &dyn Fn(Value<'k>) -> Vec<Value<'k>>),
    ) {
        let (k, ty) = (self.memory.builder(), values[0].ty());
        let (size, vector) = (ty.bits() as usize / 32, self.words.min(4));
        let at_once = self.words as usize / size;
        // Neighbouring threads' vectors lie side by side, so they meet no bank twice.
        let address =
            |thread: Value<'k>, index: u32| self.memory + (thread + index * self.threads) * (4 * vector);
        for (round, values) in values.chunks(at_once).enumerate() {
            let mut words: Vec<_> = values.iter().flat_map(|value| value.to_words()).collect();
            words.resize(words.len().next_multiple_of(vector as usize), k.constant(Type::U32, 0));
            for (words, index) in words.chunks(vector as usize).zip(0..) {
                k.store_words(Space::Shared, address(k.thread(), index), 4 * vector, words, true);
            }
            barrier();
            receive(round * at_once, &|thread| {
                let load = |index| k.load_words(Space::Shared, address(thread, index), 4 * vector, true);
                let words: Vec<_> = (0..words.len() as u32 / vector).flat_map(load).collect();
                let value = |words: &[Value<'k>]| {
                    if let [low, high] = *words { low.join(high, ty) } else { words[0].bitcast(ty) }
                };
                words.chunks(size).take(values.len()).map(value).collect()
            });
            // The next round, or the next tile, overwrites what a slower warp may still be reading.
            barrier();
        }
    }
}

/// Of each pair of `values`, a lane keeps the second if `bit` is set in its index and else the first, and sends the
/// other to the lane that differs in that bit. Gives what it kept and what it received, so a pair costs one shuffle.
pub(super) fn trade<'k>(bit: u32, [first, second]: [Value<'k>; 2]) -> [Value<'k>; 2] {
    let k = first.builder();
    let is_upper = (k.lane() & bit).ne(0);
    [is_upper.select(second, first), k.shuffle(is_upper.select(first, second), k.lane() ^ bit)]
}
