//! Making a quantised weight's bytes and reading them back, row by row on every thread.

mod quantizer;

use std::sync::{Mutex, PoisonError};

use warploom_core::quantized::{Storage, Subscales};
use warploom_core::{Code, DType, Result, Sidecar, element};

use crate::copy;
use crate::quantize::{in_parallel, zeros};
use crate::simd::{InstructionSet, with_isa};
use crate::view::{View, ViewMut};
pub use quantizer::quantize_weight;

/// How many rows a thread takes at once. Their elements of a sidecar share cache lines.
const SHARE: usize = 32;

/// One row of a quantised weight, in the order of K.
#[derive(Clone, Debug)]
pub struct Unpacked {
    /// A code in each byte. Those past K pad the row, and must stand for finite numbers.
    pub codes: Vec<u8>,
    /// Each group's scale.
    pub scales: Vec<f32>,
    /// Each group's zero point or minimum, if the weight has those.
    pub zeros: Vec<f32>,
    /// A byte for every 16 codes, [as they are stored](Subscales::place), if the format has subscales.
    pub subscales: Vec<u8>,
    /// The high plane, on its way to or from the codes.
    high_bits: Vec<u64>,
}

impl Unpacked {
    fn new(storage: &Storage) -> Result<Self> {
        Ok(Self {
            codes: zeros(storage.shape[2].next_multiple_of(storage.code.run() as usize))?,
            scales: zeros(storage.columns(Sidecar::Scales))?,
            zeros: zeros(storage.columns(Sidecar::Zeros))?,
            subscales: zeros(4 * storage.columns(Sidecar::Subscales))?,
            high_bits: zeros(storage.columns(Sidecar::HighBits))?,
        })
    }

    /// Writes the codes' low plane to `row`, and keeps their high one.
    fn pack_codes(&mut self, planes: &Planes, row: &mut [u8]) {
        let vectors = self.codes.chunks_exact(planes.vector).zip(row.as_chunks_mut::<16>().0);
        for (index, (codes, bytes)) in vectors.enumerate() {
            let high = planes.pack(codes, bytes);
            self.high_bits.get_mut(index).into_iter().for_each(|element| *element = high);
        }
    }

    /// Writes this row's sidecars to `row` of a weight's bytes, of which `data` are those from `skipped` on.
    fn store_sidecars(&self, storage: &Storage, row: usize, data: &mut [u8], skipped: usize) {
        for sidecar in Sidecar::ALL {
            let Some((dtype, places)) = storage.places(sidecar, row) else { continue };
            for (column, place) in places.enumerate() {
                let (target, high) = (&mut data[place - skipped..], || self.high_bits[column].to_le_bytes());
                match (sidecar, dtype) {
                    (Sidecar::Scales, _) => element::write_f64(dtype, self.scales[column].into(), target),
                    (Sidecar::Zeros, _) => element::write_f64(dtype, self.zeros[column].into(), target),
                    (Sidecar::Subscales, _) => {
                        target[..4].copy_from_slice(&self.subscales[4 * column..][..4])
                    }
                    (Sidecar::HighBits, DType::U32) => target[..4].copy_from_slice(&high()[..4]),
                    (Sidecar::HighBits, _) => target[..8].copy_from_slice(&high()),
                }
            }
        }
    }

    /// Reads `row` of the weight whose bytes are `data`.
    fn load(&mut self, storage: &Storage, planes: &Planes, row: usize, data: &[u8]) {
        for sidecar in Sidecar::ALL {
            let Some((dtype, places)) = storage.places(sidecar, row) else { continue };
            for (column, bytes) in places.map(|place| &data[place..]).enumerate() {
                match sidecar {
                    Sidecar::Scales => self.scales[column] = element::read_f64(dtype, bytes) as f32,
                    Sidecar::Zeros => self.zeros[column] = element::read_f64(dtype, bytes) as f32,
                    Sidecar::Subscales => self.subscales[4 * column..][..4].copy_from_slice(&bytes[..4]),
                    Sidecar::HighBits => {
                        self.high_bits[column] = element::read(dtype, bytes).bits(DType::I64)
                    }
                }
            }
        }
        let (vectors, _) = data[row * storage.row_pitch..].as_chunks::<16>();
        for (index, (codes, bytes)) in self.codes.chunks_exact_mut(planes.vector).zip(vectors).enumerate() {
            planes.unpack(bytes, self.high_bits.get(index).copied().unwrap_or(0), codes);
        }
    }

    /// The factor, the zero point and the addend of the values at step `k`.
    #[inline(always)]
    fn factors(&self, storage: &Storage, k: usize) -> [f32; 3] {
        let (code, group) = (storage.code, k / storage.group);
        let word = u32::from_le_bytes(self.subscales.as_chunks().0[k / Subscales::DEPTH as usize]);
        let minimum = if code.has_minimums() { self.zeros[group] } else { 0.0 };
        let [scale, minimum] = code.factors(k, [self.scales[group], minimum], word);
        let zero = if storage.has_zeros() { self.zeros[group] } else { code.default_zero().into() };
        // Adding a negative zero changes nothing.
        [scale, zero, if code.has_minimums() { minimum } else { -0.0 }]
    }
}

/// Moves one vector of codes between a byte each and their planes.
///
/// Eight neighbours are one field of every other byte of the low plane, so they move together, as a u64.
struct Planes {
    vector: usize,
    bits: [u32; 2],
    high_places: [u32; 64],
}

impl Planes {
    const EACH_BYTE: u64 = u64::MAX / 0xFF;

    fn new(code: Code) -> Self {
        let high_places = std::array::from_fn(|k| code.high_place(k));
        Self { vector: code.vector() as usize, bits: code.record().planes, high_places }
    }

    /// Writes the low plane of `codes` to `bytes`, and gives the high one.
    #[inline(always)]
    fn pack(&self, codes: &[u8], bytes: &mut [u8; 16]) -> u64 {
        let [low, high] = self.bits;
        for (half, codes) in codes.chunks_exact(self.vector / 2).enumerate() {
            let field = |eight: &[u8; 8]| u64::from_le_bytes(*eight) & (((1 << low) - 1) * Self::EACH_BYTE);
            let fields = codes.as_chunks().0.iter().rfold(0, |later, eight| later << low | field(eight));
            for (pair, byte) in bytes.as_chunks_mut::<2>().0.iter_mut().zip(fields.to_le_bytes()) {
                pair[half] = byte;
            }
        }
        let placed = |(&code, place): (&u8, u32)| u64::from(code) >> low << place;
        if high == 0 { 0 } else { codes.iter().zip(self.high_places).map(placed).sum() }
    }

    #[inline(always)]
    fn unpack(&self, bytes: &[u8; 16], high_bits: u64, codes: &mut [u8]) {
        let [low, high] = self.bits;
        for (half, codes) in codes.chunks_exact_mut(self.vector / 2).enumerate() {
            let mut fields = u64::from_le_bytes(std::array::from_fn(|index| bytes[2 * index + half]));
            for eight in codes.as_chunks_mut().0 {
                *eight = (fields & (((1 << low) - 1) * Self::EACH_BYTE)).to_le_bytes();
                fields >>= low;
            }
        }
        for (code, place) in codes.iter_mut().zip(self.high_places).take_while(|_| high > 0) {
            *code |= ((high_bits >> place & ((1 << high) - 1)) << low) as u8;
        }
    }
}

/// Fills `data`, the zeroed bytes of a weight, with the rows that `fill` unpacks for their indices.
pub fn pack_weight(
    storage: &Storage,
    data: &mut [u8],
    fill: &(dyn Fn(usize, &mut Unpacked) -> Result<()> + Sync),
) -> Result<()> {
    let (planes, pitch, skipped) =
        (Planes::new(storage.code), storage.row_pitch, storage.rows() * storage.row_pitch);
    let (low_plane, sidecars) = data.split_at_mut(skipped);
    let (sidecars, elements) = (Mutex::new(sidecars), storage.rows() * storage.shape[2]);
    in_parallel(low_plane.chunks_mut(SHARE * pitch), 1, elements, |share, rows| {
        let mut all = Vec::new();
        for (row, bytes) in (share * SHARE..).zip(rows.chunks_exact_mut(pitch)) {
            let mut unpacked = Unpacked::new(storage)?;
            fill(row, &mut unpacked)?;
            unpacked.pack_codes(&planes, bytes);
            all.push((row, Unpacked { codes: Vec::new(), ..unpacked }));
        }
        let mut sidecars = sidecars.lock().unwrap_or_else(PoisonError::into_inner);
        all.iter().for_each(|(row, unpacked)| unpacked.store_sidecars(storage, *row, &mut sidecars, skipped));
        Ok(())
    })
}

/// Fills the dense rows of `target`, which holds `dtype`, from the weight whose bytes are `data`. `source` gives the
/// weight's row for each. One that the weight lacks is zeros.
pub fn dequantize_weight(
    storage: &Storage,
    data: &[u8],
    source: &(dyn Fn(usize) -> usize + Sync),
    (dtype, target): (DType, &mut [u8]),
) -> Result<()> {
    const SPAN: usize = 16;
    let (code, k, size) = (storage.code, storage.shape[2], dtype.bytes() as usize);
    let (planes, weight_type) = (Planes::new(code), code.weight_type(storage.scale_type()));
    let values: [f32; 256] = std::array::from_fn(|bits| code.value(bits as u8, 0) as f32);
    let (order, elements) =
        (storage.order.map(|start| data[start..][..4 * k].as_chunks().0), target.len() / size);
    in_parallel(target.chunks_mut(SHARE * k * size), 1, elements, |share, rows| {
        let (mut unpacked, mut weights, mut words) =
            (Unpacked::new(storage)?, zeros::<f32>(k)?, zeros::<u64>(k)?);
        for (target, row) in rows.chunks_exact_mut(k * size).zip((share * SHARE..).map(source)) {
            if row >= storage.rows() {
                target.fill(0);
                continue;
            }
            unpacked.load(storage, &planes, row, data);
            for (span, (weights, codes)) in
                weights.chunks_mut(SPAN).zip(unpacked.codes.chunks(SPAN)).enumerate()
            {
                let [scale, zero, minimum] = unpacked.factors(storage, span * SPAN);
                for (weight, &code) in weights.iter_mut().zip(codes) {
                    *weight = (values[usize::from(code)] - zero) * scale + minimum;
                }
            }
            with_isa!(InstructionSet::best(), |isa| {
                if weight_type != DType::F32 && weight_type != dtype {
                    copy::store(isa, &weights, ViewMut::of_rows(weight_type, &mut words, [1, k]));
                    copy::load(isa, View::of_rows(weight_type, &words, [1, k], k), &mut weights, k);
                }
                copy::store(isa, &weights, ViewMut::of_rows(dtype, &mut words, [1, k]));
            });
            let elements = &bytemuck::cast_slice(&words)[..k * size];
            match order {
                Some(order) => scatter(elements, order, target),
                None => target.copy_from_slice(elements),
            }
        }
        Ok(())
    })
}

/// Puts each of a row's `elements` in the column of `target` that `order` names, if there is one. The others are zeros.
fn scatter(elements: &[u8], order: &[[u8; 4]], target: &mut [u8]) {
    let size = elements.len() / order.len();
    target.fill(0);
    for (element, &column) in elements.chunks_exact(size).zip(order) {
        let place = target.chunks_exact_mut(size).nth(u32::from_ne_bytes(column) as usize);
        place.into_iter().for_each(|place| place.copy_from_slice(element));
    }
}
