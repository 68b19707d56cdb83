//! Times CPU products for `bench/cpu.py`, which races them against other libraries.
//!
//! ```text
//! timed_turns BYTES TYPE WEIGHT SHAPE...
//! ```
//!
//! A shape is `MxNxK` or `BATCHxMxNxK`, and one *call* multiplies each. The weight is `nn`, `nt`, a quantised format such
//! as `int4`, or one with rounded activations such as `q4_0+i8`. It rotates through copies that fill `BYTES`. Each line of
//! the input asks for a number of calls, and is answered with the seconds that they took.

use std::error::Error;
use std::time::Instant;

use warploom::{DType, Device, Matmul, QuantizedWeight, Tensor};

type Result<T> = std::result::Result<T, Box<dyn Error>>;

/// Multiplies by the copy of the weight that a number picks.
type Product = Box<dyn FnMut(usize) -> warploom::Result<()>>;

fn main() -> Result<()> {
    let arguments: Vec<_> = std::env::args().skip(1).collect();
    let [bytes, dtype, weight, shapes @ ..] = &arguments[..] else {
        return Err("usage: timed_turns BYTES TYPE WEIGHT SHAPE...".into());
    };
    let set_up = |shape: &String| product(bytes.parse()?, dtype.parse()?, weight, shape);
    let (mut products, mut turns) = (shapes.iter().map(set_up).collect::<Result<Vec<_>>>()?, 0..);
    for line in std::io::stdin().lines() {
        let (count, start) = (line?.parse()?, Instant::now());
        for turn in turns.by_ref().take(count) {
            products.iter_mut().try_for_each(|product| product(turn))?;
        }
        println!("{}", start.elapsed().as_secs_f64());
    }
    Ok(())
}

/// The product of that `shape`, between activations of `dtype` and copies of a `weight` that fill `bytes`.
fn product(bytes: usize, dtype: DType, weight: &str, shape: &str) -> Result<Product> {
    let sizes = shape.split('x').map(|size| Ok(size.parse()?)).collect::<Result<Vec<usize>>>()?;
    let (batch, &[m, n, k]) = sizes.split_last_chunk().ok_or("a shape is MxNxK")?;
    let cpu = Device::cpu();
    let random = |matrix: [usize; 2], seed| Tensor::random(&cpu, dtype, [batch, &matrix].concat(), seed);
    let (a, b) = (random([m, k], 1)?, random(if weight == "nn" { [k, n] } else { [n, k] }, 2)?);
    let copies = |size: usize| 0..=bytes / size;
    let mut out = Tensor::zeros(&cpu, dtype.output_type(), [batch, &[m, n]].concat())?;

    if let "nn" | "nt" = weight {
        let is_transposed = weight == "nt";
        let all = copies(b.as_bytes()?.len()).map(|_| Ok(b.to_device(&cpu)?)).collect::<Result<Vec<_>>>()?;
        return Ok(Box::new(move |turn| {
            let b = &all[turn % all.len()];
            Matmul::new(&a, if is_transposed { b.t() } else { b.view() }).run_into(&mut out)
        }));
    }
    let (format, rounded) = weight.split_once('+').map_or((weight, None), |(format, to)| (format, Some(to)));
    let (b, rounded) = (QuantizedWeight::new(&b, format.parse()?)?, rounded.map(str::parse).transpose()?);
    let all =
        copies(b.view().data().shape()[0]).map(|_| Ok(b.to_device(&cpu)?)).collect::<Result<Vec<_>>>()?;
    Ok(Box::new(move |turn| {
        let product = Matmul::quantized(&a, &all[turn % all.len()]);
        rounded.into_iter().fold(product, Matmul::activations).run_into(&mut out)
    }))
}
