//! Seeded data that is the same on every platform and in every release.

use crate::{DType, Scalar, element};

/// Fills `bytes` with standard normals rounded to `dtype`, or as [`fill_integers`] for an integer type.
pub fn fill(dtype: DType, seed: u64, bytes: &mut [u8]) {
    if !dtype.is_float() {
        return fill_integers(dtype, seed, bytes);
    }
    let mut random = Random::new(seed);
    let size = dtype.bytes() as usize;
    for pair in bytes.chunks_mut(2 * size) {
        for (bytes, value) in pair.chunks_exact_mut(size).zip(random.normals()) {
            element::write_f64(dtype, value, bytes);
        }
    }
}

/// Fills `bytes` with integers from -3 to 4 (0 to 7 if unsigned), which every type holds and sums exactly.
pub fn fill_integers(dtype: DType, seed: u64, bytes: &mut [u8]) {
    let lowest = if matches!(dtype, DType::U8 | DType::U32) { 0 } else { -3 };
    let mut random = Random::new(seed);
    for bytes in bytes.chunks_exact_mut(dtype.bytes() as usize) {
        element::write(dtype, Scalar::Integer(lowest + random.below(8) as i64), bytes);
    }
}

/// The SplitMix64 generator.
#[derive(Clone, Debug)]
pub struct Random(u64);

impl Random {
    /// Starts the sequence that belongs to `seed`.
    pub fn new(seed: u64) -> Self {
        Self(seed)
    }

    /// 64 uniform bits.
    #[inline]
    pub fn bits(&mut self) -> u64 {
        self.0 = self.0.wrapping_add(0x9e37_79b9_7f4a_7c15);
        let mixed = (self.0 ^ (self.0 >> 30)).wrapping_mul(0xbf58_476d_1ce4_e5b9);
        let mixed = (mixed ^ (mixed >> 27)).wrapping_mul(0x94d0_49bb_1331_11eb);
        mixed ^ (mixed >> 31)
    }

    /// A uniform integer in `0..end`.
    #[inline]
    pub fn below(&mut self, end: u64) -> u64 {
        ((u128::from(self.bits()) * u128::from(end)) >> 64) as u64
    }

    /// One of `choices`, which must not be empty.
    pub fn pick<T: Copy>(&mut self, choices: &[T]) -> T {
        choices[self.below(choices.len() as u64) as usize]
    }

    /// Two standard normals by the polar method. The system's logarithm would differ between platforms.
    fn normals(&mut self) -> [f64; 2] {
        loop {
            let bits = self.bits();
            let [x, y] = [bits, bits >> 32].map(|half| f64::from(half as i32) * element::power_of_two(-31));
            let square = x * x + y * y;
            if 0.0 < square && square < 1.0 {
                let scale = (-2.0 * libm::log(square) / square).sqrt();
                return [x * scale, y * scale];
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn values(dtype: DType, seed: u64, count: usize) -> Vec<f64> {
        let mut bytes = vec![0xff; count * dtype.bytes() as usize];
        fill(dtype, seed, &mut bytes);
        bytes.chunks(dtype.bytes() as usize).map(|bytes| element::read_f64(dtype, bytes)).collect()
    }

    #[test]
    fn floats_have_the_moments_of_a_standard_normal() {
        let values = values(DType::BF16, 1, 100_001);
        for (power, want, slack) in [(1, 0.0, 0.01), (2, 1.0, 0.02), (4, 3.0, 0.1)] {
            let moment = values.iter().map(|x| x.powi(power)).sum::<f64>() / values.len() as f64;
            assert!((moment - want).abs() < slack, "moment {power} is {moment}");
        }
    }

    #[test]
    fn the_seed_alone_decides_the_values() {
        assert_eq!(Random::new(0).bits(), 0xe220_a839_7b1d_cdaf);
        assert_eq!(values(DType::I8, 5, 64), values(DType::I64, 5, 64));
        assert_ne!(values(DType::F32, 5, 64), values(DType::F32, 6, 64));
    }
}
