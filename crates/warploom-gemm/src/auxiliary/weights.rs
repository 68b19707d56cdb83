//! The kernels that quantise a weight and dequantise one. Each binds the weight's bytes, and then the plain matrix.

use std::ops::{Add, Div, Mul, Sub};

use warploom_core::quantized::search::{Levels, Real, Search};
use warploom_core::quantized::{Storage, Values};
use warploom_core::{Code, DType, Matrix, Result, Sidecar};
use warploom_kernel::{Address, Buffer, Builder, Program, Space, Target, Type, Value};

use super::elementwise::{Vectors, block_threads};
use super::quantize::neighbours;
use crate::decode::{self, Stored};
use crate::problem::{SIZE_LIMIT, Tensor};
use crate::schedule::{Divisor, await_previous_kernel};
use crate::tile::{Element, View, Window};

/// A weight's tensors as kernel parameters.
struct Weight<'k> {
    low_plane: View<'k>,
    sidecars: Vec<(Sidecar, View<'k>)>,
    order: Option<View<'k>>,
    /// The rows in a matrix.
    n: Divisor<'k>,
}

impl<'k> Weight<'k> {
    fn new(k: &'k Builder, storage: &Storage) -> Result<Self> {
        let [n, length] = [storage.shape[1], storage.shape[2]].map(|size| size as u64);
        let rows = storage.rows() as u64;
        require!(rows.max(length) < SIZE_LIMIT, "{rows}x{length}: on a GPU, sizes are below {SIZE_LIMIT}");
        let view = |name, (start, dtype): (usize, DType), size, strides: [usize; 3]| {
            let (address, [matrix, row, column]) =
                (Address { buffer: Buffer::Bound(0), offset: start as i64 }, strides.map(|it| it as i64));
            let (strides, batch_strides) = ([row, column], vec![matrix]);
            View::new(k, &Tensor { name, dtype, address, size, strides, batch_strides, alignment: 16 })
        };
        let sidecar = |sidecar: Sidecar| {
            let (columns, pitch) = (storage.columns(sidecar), storage.column_pitch);
            let name = ["scales", "zeros", "subscales", "high_bits"][sidecar as usize];
            let place = storage.sidecars[sidecar as usize]?;
            Some((sidecar, view(name, place, [n, columns as u64], [columns * pitch, 1, pitch])))
        };
        let (bytes, pitch) = (storage.code.row_bytes(length), storage.row_pitch);
        Ok(Self {
            low_plane: view("codes", (0, DType::U8), [n, bytes], [n as usize * pitch, pitch, 1]),
            sidecars: Sidecar::ALL.into_iter().filter_map(sidecar).collect(),
            order: storage.order.map(|start| view("k_order", (start, DType::I32), [1, length], [0, 0, 1])),
            n: Divisor::new(k, "n", n as u32),
        })
    }
}

/// The program that writes the weight in `storage` to `plain`, which has a row for each of its rows. With `rows`, the type
/// and the number of indices that are bound last, it has a row for each of those instead, which is zeros if the weight
/// has no such row.
pub fn dequantize_weight(
    storage: &Storage,
    plain: &Matrix,
    rows: Option<(DType, u64)>,
    target: &Target,
) -> Result<Program> {
    let (code, scale_type) = (storage.code, storage.scale_type());
    let size = [rows.map_or(storage.rows() as u64, |(_, count)| count), storage.shape[2] as u64];
    let vectors = Vectors::new(Vec::new(), size, 1, code.vector())?;

    let builder = Builder::new("dequantize", target, block_threads(target));
    let k = &builder;
    let (weight, output) = (Weight::new(k, storage)?, View::new(k, &Tensor::bound("out", 1, plain, size)));
    let group_size = Divisor::new(k, "group_size", storage.group as u32);
    let [all_rows, n] = [(storage.rows(), "rows"), (storage.shape[1], "matrix_rows")]
        .map(|(count, name)| k.argument(count as u32).named(name));
    let (indices, zero) =
        (rows.map(|(dtype, _)| (dtype, k.tensor(2).named("indices"))), k.constant(Type::U32, 0));
    await_previous_kernel(k);
    vectors.each(k.block(), 1, |tile, cells| {
        let [row, depth] = tile.corner;
        let index = indices.map_or(row, |(dtype, first)| {
            let index = k.load(Space::Global, dtype, first + row.to(Type::I64) * dtype.bytes(), true);
            index.to(Type::I64).to(Type::U64).min(all_rows.to(Type::U64)).to(Type::U32)
        });
        // Past a matrix's last row, everything is read as zeros.
        let ((matrix, within), exists) = (weight.n.divide(index), index.lt(all_rows));
        let (batch, within) = ([matrix], exists.select(within, n));
        let words = weight.low_plane.window(&batch, [within, depth / code.vector() * 16]).load([0, 0], 16);
        let (mut stored, at) = (Stored::default(), [within, depth, group_size.divide(depth).0]);
        for (sidecar, view) in &weight.sidecars {
            stored.set(
                *sidecar,
                decode::fetch(code, (*sidecar, view.dtype), view.window(&batch, [zero; 2]), at),
            );
        }
        let mut weights = decode::vector(code, stored.scale_and_minimum(code, scale_type), &words, &stored);
        if ![DType::F32, plain.dtype].contains(&code.weight_type(scale_type)) {
            weights = k.unpack(scale_type, &k.pack(scale_type, &weights), code.vector());
        }
        let Some(order) = &weight.order else {
            return output.store(
                output.window(&[], tile.corner),
                cells,
                &Element::pack(plain.dtype, &weights),
            );
        };
        let steps = order.window(&[zero], [zero, depth]);
        for ((column, number), step) in order.read(steps, cells).into_iter().zip(weights).zip(0..) {
            let place = output.window(&[], [row, column.max(0).to(Type::U32)]);
            let is_inside = steps.contains([0, step]) & column.ge(0) & place.contains([0, 0]);
            k.store(Space::Global, plain.dtype, place.address([0, 0]), number, is_inside);
        }
    });
    let launch = builder.finish(vectors.blocks(target))?;
    Ok(Program { launches: vec![launch], scratch_bytes: 0 })
}

/// Whether [`quantize_weight`] can make weights of `code`.
pub fn can_quantize(code: Code) -> bool {
    let is_table = matches!(code.record().values, Values::Table(_));
    !is_table && !code.has_minimums() && code.record().subscales.is_none() && code.high_bits() == 0
}

/// The program that quantises `plain`, which has a row for each of the weight's, into the zeroed bytes of `storage`.
///
/// A thread takes a whole group, so that it adds up errors in the host's order. It reads the group three times, the last
/// two from a cache: for its range, for each trial's error, and for its codes.
pub fn quantize_weight(storage: &Storage, plain: &Matrix, target: &Target) -> Result<Program> {
    let (code, size) = (storage.code, [storage.rows() as u64, storage.shape[2] as u64]);
    let search = Search::new(code, storage.has_zeros(), storage.scale_type(), plain.dtype);
    let groups = Vectors::new(Vec::new(), [size[0], storage.columns(Sidecar::Scales) as u64], 1, 1)?;

    let builder = Builder::new("quantize_weight", target, block_threads(target));
    let k = &builder;
    let (weight, input) = (Weight::new(k, storage)?, View::new(k, &Tensor::bound("weight", 1, plain, size)));
    let (length, zero) = (k.argument(storage.group as u32).named("group_size"), k.constant(Type::U32, 0));
    await_previous_kernel(k);
    groups.each(k.block(), 1, |tile, _| {
        let [row, group] = tile.corner;
        let source = Group { view: &input, first: input.window(&[], [row, group * length]), length };
        let levels = source.best_levels(&search);
        let (matrix, row) = weight.n.divide(row);
        for ((_, view), number) in weight.sidecars.iter().zip([levels.scale, levels.offset]) {
            let address = view.window(&[matrix], [row, group]).address([0, 0]);
            k.store(Space::Global, view.dtype, address, number.0, true);
        }
        source.for_each(code.vector(), |step, weights| {
            let mut words = [zero; 4];
            for (index, weight) in weights.into_iter().enumerate() {
                let (byte, bit) = code.place(index);
                words[byte / 4] =
                    words[byte / 4] | levels.encode(weight).0.to(Type::U32) << (byte as u32 % 4 * 8 + bit);
            }
            let place =
                weight.low_plane.window(&[matrix], [row, (group * length + step) / code.vector() * 16]);
            k.store_words(Space::Global, place.address([0, 0]), 16, &words, place.contains([0, 0]));
        });
    });
    let launch = builder.finish(groups.blocks(target))?;
    Ok(Program { launches: vec![launch], scratch_bytes: 0 })
}

/// One thread's group of a plain weight. Past the end of its row it has zeros, which change neither range nor errors.
struct Group<'a, 'k> {
    view: &'a View<'k>,
    first: Window<'k>,
    length: Value<'k>,
}

impl<'k> Group<'_, 'k> {
    /// Loops over its weights, and shows `body` each `count` of them, with the index of the first.
    fn for_each(&self, count: u32, body: impl FnOnce(Value<'k>, Vec<Single<'k>>)) {
        let k = self.length.builder();
        k.for_step(0, self.length, count, |step| {
            let weights =
                self.view.read(self.first.moved([k.constant(Type::U32, 0), step]), &neighbours(k, count));
            body(step, weights.into_iter().map(Single).collect());
        });
    }

    /// The levels of the trial with the least error.
    fn best_levels(&self, search: &Search) -> Levels<Single<'k>> {
        let k = self.length.builder();
        // Magnitudes order as their bits do, with NaN above infinity.
        let reaches = [i32::MIN, 0].map(|sign| (sign, k.variable(Type::I32, 0)));
        self.for_each(16, |_, weights| {
            for (sign, reach) in reaches {
                reach.set(
                    weights.iter().fold(reach.get(), |most, it| most.max(it.0.bitcast(Type::I32) ^ sign)),
                );
            }
        });
        let range = reaches.map(|(_, reach)| Single(reach.get().bitcast(Type::F32)));
        let trial = |&stretch: &f32| {
            (search.trial(range, range[0].constant(stretch.into())), k.variable(Type::F32, 0))
        };
        let trials: Vec<_> = search.stretches().iter().map(trial).collect();
        self.for_each(8, |_, weights| {
            for (levels, errors) in &trials {
                errors.set(weights.iter().fold(errors.get(), |sum, &weight| sum + levels.error(weight).0));
            }
        });
        let outcomes = trials
            .iter()
            .map(|(levels, errors)| [levels.cost(Single(errors.get()), range), levels.scale, levels.offset]);
        let better = |best: [Single<'k>; 3], next: [Single<'k>; 3]| {
            [0, 1, 2].map(|at| next[0].if_less(best[0], next[at], best[at]))
        };
        let [_, scale, offset] = outcomes.reduce(better).expect("there are trials");
        search.levels(scale, offset)
    }
}

/// An f32 in a kernel.
#[derive(Clone, Copy)]
struct Single<'k>(Value<'k>);

macro_rules! operators {
    ($($trait:ident $method:ident),*) => {$(
        impl $trait for Single<'_> {
            type Output = Self;

            fn $method(self, other: Self) -> Self {
                Self(self.0.$method(other.0))
            }
        }
    )*};
}
operators!(Add add, Sub sub, Mul mul, Div div);

impl Real for Single<'_> {
    fn constant(self, number: f64) -> Self {
        Self(self.0.builder().constant(Type::F32, number))
    }

    fn if_less(self, other: Self, then: Self, otherwise: Self) -> Self {
        Self(self.0.lt(other.0).select(then.0, otherwise.0))
    }

    fn masked(self, mask: u32) -> Self {
        Self((self.0.bitcast(Type::U32) & mask).bitcast(Type::F32))
    }

    fn leading_bits(self, dropped: u32) -> Self {
        Self((self.0.bitcast(Type::U32) >> dropped).to(Type::F32))
    }

    fn clamped(self, least: Self, most: Self) -> Self {
        Self(self.0.max(least.0).min(most.0))
    }
}
