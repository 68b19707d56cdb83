//! Stored elements in registers, which move between words without being decoded.

use warploom_core::DType;
use warploom_kernel::Value;

/// The bits of one element, somewhere in a word or filling two.
#[derive(Clone, Copy)]
pub(crate) struct Element<'k> {
    words: [Value<'k>; 2],
    /// Its place among the word's elements.
    index: u32,
}

impl<'k> Element<'k> {
    /// The first `count` elements in `words`.
    pub(crate) fn split(dtype: DType, words: &[Value<'k>], count: usize) -> Vec<Self> {
        let bytes = dtype.bytes() as usize;
        let element = |start: usize| Self {
            words: [words[start / 4], words[(start + bytes - 1) / 4]],
            index: (start % 4 / bytes) as u32,
        };
        (0..count).map(|index| element(index * bytes)).collect()
    }

    /// `numbers`, of which there is at least one, each rounded to an element of `dtype`.
    pub(crate) fn pack(dtype: DType, numbers: &[Value<'k>]) -> Vec<Self> {
        Self::split(dtype, &numbers[0].builder().pack(dtype, numbers), numbers.len())
    }

    /// Packs `elements` in words. Any bits past the last are undefined.
    pub(crate) fn join(dtype: DType, elements: &[Self]) -> Vec<Value<'k>> {
        let bits = 8 * dtype.bytes();
        if bits >= 32 {
            return elements.iter().flat_map(|it| it.words.into_iter().take(bits as usize / 32)).collect();
        }
        let word = |elements: &[Self]| {
            let (first, places) = (elements[0], elements.iter().zip(0..));
            if places
                .clone()
                .all(|(next, place)| next.words[0].is(first.words[0]) && next.index == first.index + place)
            {
                return first.words[0] >> (first.index * bits);
            }
            let moved = |(element, place): (&Self, u32)| {
                ((element.words[0] >> (element.index * bits)) & ((1 << bits) - 1)) << (place * bits)
            };
            places.map(moved).reduce(|word, element| word | element).expect("a chunk is not empty")
        };
        elements.chunks(32 / bits as usize).map(word).collect()
    }

    /// A word whose highest bits are this element's, for a `dtype` of up to 32. The lower bits are undefined.
    pub(crate) fn at_top(self, dtype: DType) -> Value<'k> {
        self.words[0] << (32 - 8 * dtype.bytes() * (self.index + 1))
    }

    /// Its value, as a number of `dtype`.
    pub(crate) fn number(self, dtype: DType) -> Value<'k> {
        self.words[0].builder().unpack(dtype, &self.words, self.index + 1)[self.index as usize]
    }
}

/// The 16 bytes that start `bytes`, from 0 to 15, into two neighbouring `vectors` of 16.
pub(crate) fn shift_down<'k>(vectors: [Vec<Value<'k>>; 2], bytes: Value<'k>) -> Vec<Value<'k>> {
    let mut words = vectors.concat();
    for (skipped, kept) in [(2, 6), (1, 5)] {
        let skips = (bytes & (4 * skipped as u32)).ne(0);
        words = (0..kept).map(|index| skips.select(words[index + skipped], words[index])).collect();
    }
    words.windows(2).map(|pair| pair[0].funnel_shift(pair[1], bytes * 8)).collect()
}
