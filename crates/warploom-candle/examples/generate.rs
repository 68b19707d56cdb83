//! Continues a prompt with a GGUF model of Llama's architecture and a byte-level tokeniser, such as SmolLM2.
//!
//!     cargo run --release --example generate -- model.gguf "The capital of France is" 24
//!
//! candle reads the file and does all but the products, which go through Warploom. With `--features cuda` it runs on the
//! first GPU. Each token is the likeliest one.

use std::fs::File;
use std::io::BufReader;

use candle_core::quantized::gguf_file::Content;
use candle_core::quantized::tokenizer::TokenizerFromGguf;
use candle_core::{Context, D, DType, Device, Error, Module, Result, Tensor, bail};
use tokenizers::Tokenizer;
use warploom_candle::warploom::Activation;
use warploom_candle::{QMatMul, matmul};

struct Layer {
    norms: [Tensor; 2],
    /// The queries', the keys', the values' and the output's.
    attention: [QMatMul; 4],
    /// The gate's, up's and down's.
    mlp: [QMatMul; 3],
    /// The keys and the values of the tokens so far, as `[key heads, 1, tokens, width]`.
    cache: Option<[Tensor; 2]>,
}

struct Model {
    embedding: QMatMul,
    layers: Vec<Layer>,
    norm: Tensor,
    output: QMatMul,
    key_heads: usize,
    /// By how much each pair of a head's elements turns from one position to the next.
    frequencies: Tensor,
    epsilon: f64,
    /// How many tokens the caches hold.
    length: usize,
}

impl Model {
    fn load(content: &Content, file: &mut BufReader<File>, device: &Device) -> Result<Self> {
        let setting = |key: &str| {
            content.metadata.get(&format!("llama.{key}")).with_context(|| format!("no llama.{key}"))
        };
        let count = |key: &str| Result::Ok(setting(key)?.to_u32()? as usize);
        if content.tensor_infos.contains_key("rope_freqs.weight") {
            bail!("this example does not scale rotary positions, as the model asks");
        }
        let mut read = |name: &str| content.tensor(file, &format!("{name}.weight"), device);
        let mut layers = Vec::new();
        for index in 0..count("block_count")? {
            let mut read = |name: &str| read(&format!("blk.{index}.{name}"));
            let norms = [read("attn_norm")?.dequantize(device)?, read("ffn_norm")?.dequantize(device)?];
            let mut weight = |name: &str| QMatMul::from_qtensor(&read(name)?);
            let attention = [weight("attn_q")?, weight("attn_k")?, weight("attn_v")?, weight("attn_output")?];
            let mlp = [weight("ffn_gate")?, weight("ffn_up")?, weight("ffn_down")?];
            layers.push(Layer { norms, attention, mlp, cache: None });
        }
        let embedding = QMatMul::from_qtensor(&read("token_embd")?)?;
        let is_tied = !content.tensor_infos.contains_key("output.weight");
        let (width, base) = (count("rope.dimension_count")?, setting("rope.freq_base")?.to_f32()?);
        let frequencies = (0..width).step_by(2).map(|pair| base.powf(-(pair as f32) / width as f32));
        Ok(Self {
            output: if is_tied { embedding.clone() } else { QMatMul::from_qtensor(&read("output")?)? },
            norm: read("output_norm")?.dequantize(device)?,
            embedding,
            layers,
            key_heads: count("attention.head_count_kv")?,
            frequencies: Tensor::from_iter(frequencies, device)?,
            epsilon: setting("attention.layer_norm_rms_epsilon")?.to_f32()?.into(),
            length: 0,
        })
    }

    /// The token that is likeliest to follow `tokens`, which follow those of earlier calls.
    fn next(&mut self, tokens: &[u32]) -> Result<u32> {
        let (device, width, epsilon) = (self.norm.device(), 2 * self.frequencies.elem_count(), self.epsilon);
        let (new, all) = (tokens.len(), self.length + tokens.len());
        let positions = Tensor::arange(0.0, all as f32, device)?;
        let own = positions.narrow(0, self.length, new)?.unsqueeze(1)?;
        let (angles, is_seen) = (own.broadcast_mul(&self.frequencies)?, own.broadcast_ge(&positions)?);
        let mask = is_seen.to_dtype(DType::F32)?.log()?;
        let normed = |x: &Tensor, weight: &Tensor| {
            x.broadcast_div(&(x.sqr()?.mean_keepdim(1)? + epsilon)?.sqrt()?)?.broadcast_mul(weight)
        };

        let mut x = self.embedding.embedding(&Tensor::new(tokens, device)?, DType::F32)?;
        for Layer { norms, attention: [query, key, value, output], mlp: [gate, up, down], cache } in
            &mut self.layers
        {
            let input = normed(&x, &norms[0])?;
            let heads = |weight: &QMatMul| {
                weight.forward(&input)?.reshape((new, self.key_heads, (), width))?.permute((1, 2, 0, 3))
            };
            let (mut keys, mut values) = (rotated(&heads(key)?, &angles)?, heads(value)?);
            if let Some([old_keys, old_values]) = cache.take() {
                (keys, values) = (Tensor::cat(&[old_keys, keys], 2)?, Tensor::cat(&[old_values, values], 2)?);
            }
            let scores = matmul(&rotated(&heads(query)?, &angles)?, &keys.t()?)?;
            let scores = (scores / (width as f64).sqrt())?.broadcast_add(&mask)?;
            let shares = scores.broadcast_sub(&scores.max_keepdim(D::Minus1)?)?.exp()?;
            let mixed = matmul(&shares, &values)?.broadcast_div(&shares.sum_keepdim(D::Minus1)?)?;
            *cache = Some([keys, values]);
            x = (x + output.forward(&mixed.permute((2, 0, 1, 3))?.flatten_from(1)?)?)?;
            x = (down.forward(&gate.gated(&normed(&x, &norms[1])?, up, Activation::Swiglu)?)? + x)?;
        }
        self.length = all;
        self.output
            .forward(&normed(&x.narrow(0, new - 1, 1)?, &self.norm)?)?
            .flatten_all()?
            .argmax(0)?
            .to_scalar()
    }
}

/// Turns each pair of neighbours in `heads`, which is `[.., tokens, width]`, by its token's one of the `angles`.
fn rotated(heads: &Tensor, angles: &Tensor) -> Result<Tensor> {
    let pairs = heads.reshape([&heads.dims()[..3], &[angles.dim(1)?, 2]].concat())?;
    let (even, odd, cos, sin) =
        (pairs.get_on_dim(4, 0)?, pairs.get_on_dim(4, 1)?, angles.cos()?, angles.sin()?);
    let first = (even.broadcast_mul(&cos)? - odd.broadcast_mul(&sin)?)?;
    let second = (even.broadcast_mul(&sin)? + odd.broadcast_mul(&cos)?)?;
    Tensor::stack(&[first, second], 4)?.flatten_from(3)
}

fn main() -> Result<()> {
    let arguments: Vec<_> = std::env::args().skip(1).collect();
    let [path, prompt, count] = &arguments[..] else {
        bail!("give a GGUF file, a prompt and a number of tokens")
    };
    let mut file = BufReader::new(File::open(path).with_context(|| path.clone())?);
    let content = Content::read(&mut file)?;
    let tokenizer = Tokenizer::from_gguf(&content)?;
    let mut model = Model::load(&content, &mut file, &Device::cuda_if_available(0)?)?;

    let mut tokens = tokenizer.encode(prompt.as_str(), true).map_err(Error::msg)?.get_ids().to_vec();
    if tokens.is_empty() {
        bail!("the prompt is empty");
    }
    for _ in 0..count.parse::<usize>()? {
        tokens.push(model.next(&tokens[model.length..])?);
    }
    println!("{}", tokenizer.decode(&tokens, false).map_err(Error::msg)?);
    Ok(())
}
