//! Causal attention in one kernel, which never writes its scores to global memory, for any target with matrix
//! instructions. It uses the public `kernel` module alone.
//!
//!     cargo run --release --example attention [DEVICE [Q K V OUT]]
//!
//! Without files it compares itself with plain loops on random heads. Q, K and V hold the raw bytes of f16
//! `[heads, 128, 64]`, and OUT receives those of f32.

use warploom::DType::{F16, F32, F64};
use warploom::kernel::Order::{ColumnMajor, RowMajor};
use warploom::kernel::Space::{Global, ReadOnly, Shared};
use warploom::kernel::{Arguments, Kernel, Role, Type, Value};
use warploom::{Device, Result, Target, Tensor};

/// The width of a head, and the keys that one step takes.
const WIDTH: u32 = 64;
const KEYS: u32 = 32;
/// The tokens of the heads that are run here. The kernel takes any multiple of `KEYS`.
const TOKENS: usize = 128;
/// Of the largest value. The weights are rounded to f16.
const TOLERANCE: f64 = 1e-3;

/// `softmax(q kᵀ / √WIDTH + mask) v` for each head. A block is one warp, with one fragment's rows of queries. It keeps
/// each row's largest score and sum of weights so far, and rescales its output whenever the largest grows.
fn attention(target: &Target, heads: u32, tokens: u32) -> Result<Kernel> {
    let (shape, lanes) = (target.matrix_shapes(F16)[0], target.warp_size());
    let starts = |end: u32, step: u32| (0..end).step_by(step as usize);
    Kernel::build("attention", target, heads * tokens / shape.m, lanes, |k| {
        // Rows are counted through all heads.
        let first_query = k.block() * shape.m;
        let first_key = first_query - first_query % k.argument(tokens);
        let global = |tensor, row, column: u32, bytes: u32| {
            k.tensor(tensor) + (Value::to(row, Type::I64) * WIDTH + column) * bytes
        };
        let (score_pitch, weight_pitch) = (4 * KEYS + 16, 2 * KEYS + 16);
        let scores = k.shared("scores", shape.m * score_pitch, 16);
        let weights = k.shared("weights", shape.m * weight_pitch, 16);
        let factors = k.shared("factors", 4 * shape.m, 16);

        let matrices =
            |role, step| Vec::from_iter(starts(WIDTH, step).map(|start| (start, k.matrix(shape, role))));
        let (queries, outputs) = (matrices(Role::A, shape.k), matrices(Role::Accumulator, shape.n));
        let [a, b, accumulator] = [Role::A, Role::B, Role::Accumulator].map(|role| k.matrix(shape, role));
        for &(start, query) in &queries {
            query.load(ReadOnly, global(0, first_query, start, 2), 2 * WIDTH, RowMajor);
        }
        outputs.iter().for_each(|(_, output)| output.fill(0.0));

        // For the softmax, neighbouring lanes share a row, and each has some of its columns.
        let sharers = lanes / shape.m;
        let (row, columns) =
            (k.lane() / sharers, starts(KEYS, sharers).map(|column| k.lane() % sharers + column));
        let across_row = |own, join: for<'k> fn(Value<'k>, Value<'k>) -> Value<'k>| {
            (0..sharers.ilog2()).fold(own, |value, bit| join(value, k.shuffle(value, k.lane() ^ (1 << bit))))
        };
        let (largest, total) = (k.variable(Type::F32, f64::NEG_INFINITY), k.variable(Type::F32, 0.0));
        // A stride of 0 gives every column the rows' factors, whichever lane holds which element.
        let scale_outputs = |factor| {
            k.store(Shared, F32, factors + row * 4, factor, (k.lane() % sharers).eq(0));
            k.warp_barrier();
            accumulator.load(Shared, factors, 0, ColumnMajor);
            outputs.iter().for_each(|(_, output)| output.zip_map(accumulator, |x, factor| x * factor));
        };

        k.for_step(first_key, first_query + shape.m, KEYS, |key| {
            for column in starts(KEYS, shape.n) {
                accumulator.fill(0.0);
                for &(start, query) in &queries {
                    b.load(ReadOnly, global(1, key + column, start, 2), 2 * WIDTH, ColumnMajor);
                    accumulator.accumulate(query, b);
                }
                accumulator.map(|score| score * f64::from(WIDTH).sqrt().recip());
                accumulator.store(Shared, scores + 4 * column, score_pitch, RowMajor);
            }
            k.warp_barrier();

            let masked = |column| {
                let is_visible = Value::le(column, first_query + row - key);
                let score = k.load(Shared, F32, scores + row * score_pitch + column * 4, true);
                is_visible.select(score, f64::NEG_INFINITY)
            };
            let (own, before): (Vec<_>, _) = (columns.clone().map(masked).collect(), largest.get());
            let after = across_row(own.iter().fold(before, |most, &score| most.max(score)), |x, y| x.max(y));
            let (factor, mut sum) = ((before - after).exp(), k.constant(Type::F32, 0.0));
            for (column, score) in columns.clone().zip(own) {
                let weight = (score - after).exp();
                k.store(Shared, F16, weights + row * weight_pitch + column * 2, weight, true);
                sum = sum + weight;
            }
            largest.set(after);
            total.set(total.get().mul_add(factor, across_row(sum, |x, y| x + y)));
            scale_outputs(factor);

            for term in starts(KEYS, shape.k) {
                a.load(Shared, weights + 2 * term, weight_pitch, RowMajor);
                for &(start, output) in &outputs {
                    b.load(ReadOnly, global(2, key + term, start, 2), 2 * WIDTH, RowMajor);
                    output.accumulate(a, b);
                }
            }
        });

        // A slower lane may still be reading the last step's factors.
        k.warp_barrier();
        scale_outputs(total.get().recip());
        for &(start, output) in &outputs {
            output.store(Global, global(3, first_query, start, 4), 4 * WIDTH, RowMajor);
        }
    })
}

fn run(device: &Device, [q, k, v]: &[Tensor; 3]) -> Result<Tensor> {
    let target = device.target().expect("a GPU or a simulated one");
    let kernel = attention(&target, q.shape()[0] as u32, TOKENS as u32)?;
    let mut out = Tensor::zeros(device, F32, q.shape())?;
    // SAFETY: the checker finds nothing in this kernel, as the test below shows.
    unsafe {
        kernel.launch(Arguments::new().input("q", q).input("k", k).input("v", v).output("out", &mut out))?
    };
    Ok(out)
}

/// The largest difference from plain loops on random heads, as a fraction of the largest value.
fn error_on(device: &Device) -> Result<f64> {
    let [q, k, v] = [1, 2, 3].map(|seed| Tensor::random(device, F16, [2, TOKENS, WIDTH as usize], seed));
    let inputs = [q?, k?, v?];
    let got = run(device, &inputs)?.to_vec::<f32>()?;
    let [q, k, v] = inputs.map(|tensor| tensor.to_dtype(F64)?.to_vec::<f64>());
    let (q, k, v, width) = (q?, k?, v?, WIDTH as usize);
    let mut worst = 0.0_f64;
    for (token, (query, got)) in q.chunks(width).zip(got.chunks(width)).enumerate() {
        let seen = token / TOKENS * TOKENS * width..(token + 1) * width;
        let score =
            |key: &[f64]| key.iter().zip(query).map(|(k, q)| k * q).sum::<f64>() / (width as f64).sqrt();
        let weights: Vec<_> = k[seen.clone()].chunks(width).map(|key| score(key).exp()).collect();
        for (column, &got) in got.iter().enumerate() {
            let values = v[seen.clone()].iter().skip(column).step_by(width);
            let want = values.zip(&weights).map(|(v, w)| v * w).sum::<f64>() / weights.iter().sum::<f64>();
            // Unlike `max`, this keeps a NaN.
            worst = std::cmp::max_by(worst, (f64::from(got) - want).abs(), f64::total_cmp);
        }
    }
    Ok(worst / v.iter().fold(0.0, |most, value| value.abs().max(most)))
}

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let arguments: Vec<_> = std::env::args().skip(1).collect();
    let device = Device::open(arguments.first().map_or("sim:sm_80", String::as_str))?;
    if let [_, q, k, v, out] = &arguments[..] {
        let read = |path| -> Result<Tensor, Box<dyn std::error::Error>> {
            let (bytes, width) = (std::fs::read(path)?, WIDTH as usize);
            Ok(Tensor::from_bytes(&device, &bytes, F16, [bytes.len() / (2 * TOKENS * width), TOKENS, width])?)
        };
        let result = run(&device, &[read(q)?, read(k)?, read(v)?])?.to_bytes()?;
        return Ok(std::io::Write::write_all(&mut std::fs::File::create_new(out)?, &result)?);
    }
    let error = error_on(&device)?;
    println!("on {device}, the largest error is {error:.1e} of the largest value");
    assert!(error < TOLERANCE);
    Ok(())
}

#[test]
fn it_is_right_and_has_no_race_on_every_simulated_target() -> Result<()> {
    for name in Target::names() {
        let error = error_on(&format!("sim:{name}").parse()?)?;
        assert!(error < TOLERANCE, "{name}: {error}");
    }
    Ok(())
}
