//! The first MLP of SmolLM2, or of any model with Llama's names, as two fused products and as candle computes it.
//!
//!     cargo run --release --example smollm2_mlp -- model.safetensors
//!
//! With `--features cuda` it runs on the first GPU.

use candle_core::safetensors::BufferedSafetensors;
use candle_core::{DType, Device, Result, Tensor, bail};
use warploom_candle::warploom::Activation;

const TOKENS: usize = 64;
/// Both sum in f32, in different orders.
const TOLERANCE: f32 = 1e-5;

fn main() -> Result<()> {
    let Some(path) = std::env::args_os().nth(1) else {
        bail!("give the path of the model's model.safetensors")
    };
    let (model, device) = (BufferedSafetensors::new(std::fs::read(path)?)?, Device::cuda_if_available(0)?);
    let load = |name: &str| model.load(&format!("model.{name}.weight"), &device);
    let weight = |name: &str| load(&format!("layers.0.mlp.{name}_proj"))?.to_dtype(DType::F32);
    let (gate, up, down) = (weight("gate")?, weight("up")?, weight("down")?);
    let x = load("embed_tokens")?.narrow(0, 1000, TOKENS)?.force_contiguous()?.to_dtype(DType::F32)?;

    let hidden = warploom_candle::gated(&x, &gate, &up, Activation::Swiglu)?;
    let ours = warploom_candle::linear(&hidden, &down, None, None)?;

    let theirs = (x.matmul(&gate.t()?)?.silu()? * x.matmul(&up.t()?)?)?.matmul(&down.t()?)?;
    let norm = |tensor: &Tensor| tensor.sqr()?.sum_all()?.sqrt()?.to_scalar::<f32>();
    let error = norm(&(&ours - &theirs)?)? / norm(&theirs)?;
    println!(
        "{:?} on {:?}: the relative distance from candle's result is {error:.1e}",
        ours.shape(),
        device.location()
    );
    if error.is_nan() || error > TOLERANCE {
        bail!("that is above {TOLERANCE}");
    }
    Ok(())
}
