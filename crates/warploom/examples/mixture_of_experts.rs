//! A mixture-of-experts layer with 4-bit weights in three products, beside the same layer in plain loops.
//!
//!     cargo run --release --example mixture_of_experts [DEVICE]

use warploom::DType::{BF16, F32, F64, I32};
use warploom::{
    Activation, Device, Expr, Matmul, Quantization, QuantizedWeight, Result, Routes, Tensor, bf16,
};

const TOKENS: usize = 24;
const EXPERTS: usize = 8;
/// How many experts each token goes to.
const CHOICES: usize = 2;
const WIDTH: usize = 128;
const HIDDEN: usize = 192;
/// Of the largest element. The hidden layer is rounded to bf16.
const TOLERANCE: f64 = 1e-2;

/// One of a token's choices. `slot` is its place among all of them: `token * CHOICES + choice`.
struct Route {
    slot: usize,
    expert: usize,
    weight: f32,
}

/// A router's softmax over each token's best experts.
fn routes() -> Result<Vec<Route>> {
    let logits = Tensor::random(&Device::cpu(), F32, [TOKENS, EXPERTS], 1)?;
    let mut routes = Vec::new();
    for logits in logits.as_slice::<f32>()?.chunks(EXPERTS) {
        let mut experts: Vec<_> = (0..EXPERTS).collect();
        experts.sort_by(|&x, &y| logits[y].total_cmp(&logits[x]));
        let total: f32 = experts[..CHOICES].iter().map(|&expert| logits[expert].exp()).sum();
        for &expert in &experts[..CHOICES] {
            routes.push(Route { slot: routes.len(), expert, weight: logits[expert].exp() / total });
        }
    }
    Ok(routes)
}

fn fused(x: &Tensor, gate_up: &QuantizedWeight, down: &QuantizedWeight, routes: &[Route]) -> Result<Tensor> {
    let (device, count) = (x.device(), routes.len());
    let experts = Vec::from_iter(routes.iter().map(|route| route.expert as i32));
    let shares = Vec::from_iter(routes.iter().map(|route| route.weight));
    let experts = Tensor::from_slice(device, &experts, [TOKENS, CHOICES])?;
    let shares = Tensor::from_slice(device, &shares, [TOKENS, CHOICES])?;

    // The choices are sorted by expert, on the device.
    let (mut ends, mut weights) =
        (Tensor::zeros(device, I32, [EXPERTS])?, Tensor::zeros(device, F32, [count])?);
    let (mut tokens, mut slots) =
        (Tensor::zeros(device, I32, [count])?, Tensor::zeros(device, I32, [count])?);
    let sorted = Routes {
        ends: ends.view_mut(),
        rows: tokens.view_mut(),
        slots: slots.view_mut(),
        shares: weights.view_mut(),
    };
    warploom::route(&experts, &shares, sorted)?;
    let (weights, slots) = (weights.view().unsqueeze(1)?, slots.view().unsqueeze(1)?);

    // Each expert gathers its tokens, and gates them.
    let hidden = Matmul::quantized(x, gate_up)
        .groups(&ends)
        .gather_rows(&tokens)
        .activation(Activation::Swiglu)
        .run()?;
    // Its results are weighted, and go back to their tokens' slots.
    let epilogue: Expr = "scatter(f32(acc * weight), slot * width + column)".parse()?;
    let product = Matmul::quantized(&hidden, down).groups(&ends).epilogue(epilogue);
    let parts =
        product.operand("weight", weights).operand("slot", slots).integer("width", WIDTH as i64).run()?;
    // A product with ones sums each token's slots, in the same order every time.
    let ones = Tensor::from_slice(device, &[bf16::ONE; CHOICES], [CHOICES])?;
    Matmul::new(&ones, parts.view().reshape([TOKENS, CHOICES, WIDTH])?).run()
}

fn plain(x: &[f64], gate_up: &[f64], down: &[f64], routes: &[Route]) -> Vec<f64> {
    let times = |weights: &[f64], expert: usize, x: &[f64]| -> Vec<f64> {
        let rows = weights
            .chunks(weights.len() / EXPERTS)
            .nth(expert)
            .into_iter()
            .flat_map(|all| all.chunks(x.len()));
        rows.map(|row| row.iter().zip(x).map(|(w, x)| w * x).sum()).collect()
    };
    let mut y = vec![0.0; TOKENS * WIDTH];
    for &Route { slot, expert, weight } in routes {
        let token = slot / CHOICES * WIDTH..(slot / CHOICES + 1) * WIDTH;
        let both = times(gate_up, expert, &x[token.clone()]);
        let hidden: Vec<_> =
            both.iter().zip(&both[HIDDEN..]).map(|(gate, up)| gate / (1.0 + (-gate).exp()) * up).collect();
        for (y, part) in y[token].iter_mut().zip(times(down, expert, &hidden)) {
            *y += f64::from(weight) * part;
        }
    }
    y
}

fn compare_on(device: &Device) -> Result<()> {
    let experts = |shape: [usize; 3], seed| {
        QuantizedWeight::new(&Tensor::random(device, BF16, shape, seed)?, Quantization::INT4)
    };
    let (gate_up, down) = (experts([EXPERTS, 2 * HIDDEN, WIDTH], 2)?, experts([EXPERTS, WIDTH, HIDDEN], 3)?);
    let (x, routes) = (Tensor::random(device, BF16, [TOKENS, WIDTH], 4)?, routes()?);

    let numbers = |tensor: &Tensor| tensor.to_device(&Device::cpu())?.to_dtype(F64)?.to_vec::<f64>();
    let got = numbers(&fused(&x, &gate_up, &down, &routes)?)?;
    let want =
        plain(&numbers(&x)?, &numbers(&gate_up.dequantize()?)?, &numbers(&down.dequantize()?)?, &routes);
    let largest = want.iter().fold(0.0, |largest, want| want.abs().max(largest));
    let error = got.iter().zip(&want).map(|(got, want)| (got - want).abs() / largest).max_by(f64::total_cmp);
    let error = error.unwrap_or(f64::NAN);
    println!(
        "{TOKENS} tokens through {CHOICES} of {EXPERTS} experts on {device}: off by {error:.1e} of the largest"
    );
    assert!(error <= TOLERANCE);
    Ok(())
}

fn main() -> Result<()> {
    compare_on(&Device::open(&std::env::args().nth(1).unwrap_or("auto".into()))?)
}

#[test]
fn it_matches_the_plain_layer() -> Result<()> {
    ["cpu", "sim:sm_90a"].into_iter().try_for_each(|device| compare_on(&Device::open(device)?))
}
