//! AMX's tile registers in plain code, so that any machine can test the micro-kernel and its packing.

use bytemuck::cast;
use warploom_core::DType;

use super::{ROW_BYTES, SIDE, Tiles, WORD};

type Word = [u8; WORD];

pub(crate) struct Model([[[Word; SIDE]; SIDE]; 8]);

impl Tiles for Model {
    fn is_available() -> bool {
        true
    }

    fn with(body: impl FnOnce(&mut Self)) {
        body(&mut Self([[[[0; WORD]; SIDE]; SIDE]; 8]));
    }

    fn zero<const T: usize>(&mut self) {
        self.0[T] = Default::default();
    }

    fn load<const T: usize>(&mut self, bytes: &[u8], pitch: usize) {
        for (index, row) in self.0[T].iter_mut().enumerate() {
            row.as_flattened_mut().copy_from_slice(&bytes[index * pitch..][..ROW_BYTES]);
        }
    }

    fn store<const T: usize>(&mut self, bytes: &mut [u8], pitch: usize) {
        for (index, row) in self.0[T].iter().enumerate() {
            bytes[index * pitch..][..ROW_BYTES].copy_from_slice(row.as_flattened());
        }
    }

    fn multiply<const C: usize, const A: usize, const B: usize>(&mut self, elements: [DType; 2]) {
        let [c, a, b] = self.0.get_disjoint_mut([C, A, B]).expect("the three registers differ");
        for (c, a) in c.iter_mut().zip(a) {
            for (column, c) in c.iter_mut().enumerate() {
                let words = a.iter().zip(b.iter()).map(|(&a, b)| (a, b[column]));
                *c = match elements[0] {
                    DType::BF16 => cast(dot_bf16(cast(*c), words)),
                    _ => cast(words.fold(cast(*c), |sum, (a, b)| dot_bytes(sum, [a, b], elements))),
                };
            }
        }
    }
}

/// The even and the odd steps of K are summed apart, and every subnormal, in or out, becomes zero.
fn dot_bf16(sum: f32, words: impl Iterator<Item = (Word, Word)>) -> f32 {
    let flushed = |x: f32| if x.is_subnormal() { 0.0_f32.copysign(x) } else { x };
    let widened = |bits: u16| f64::from(flushed(f32::from_bits(u32::from(bits) << 16)));
    let mut halves = [0.0_f32; 2];
    for (a, b) in words {
        let [a, b]: [[u16; 2]; 2] = cast([a, b]);
        for half in 0..2 {
            halves[half] = flushed((f64::from(halves[half]) + widened(a[half]) * widened(b[half])) as f32);
        }
    }
    flushed(flushed(sum) + flushed(halves[0] + halves[1]))
}

fn dot_bytes(sum: i32, words: [Word; 2], elements: [DType; 2]) -> i32 {
    let value = |operand: usize, index: usize| match (words[operand][index], elements[operand]) {
        (byte, DType::I8) => i32::from(byte.cast_signed()),
        (byte, _) => i32::from(byte),
    };
    sum.wrapping_add((0..WORD).map(|index| value(0, index) * value(1, index)).sum())
}
