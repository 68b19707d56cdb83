//! Greedy decoding of SmolLM2, or of another model with Llama's layers, with a KV cache and grouped-query attention.
//!
//!     cargo run --release --features files --example smollm2 -- FOLDER 20 504 3575 282 4649 314
//!
//! The arguments are a folder with `config.json` and safetensors files, how many tokens to add, and the prompt's token
//! ids. It prints the new ids. The model runs in f32 on the CPU, where norms, rotations and softmax work on slices.

use std::error::Error;
use std::path::Path;

use serde::Deserialize;
use warploom::DType::F32;
use warploom::files::ArrayFile;
use warploom::{Activation, Device, Expr, Matmul, Result, Tensor};

const CPU: &Device = &Device::cpu();

#[derive(Deserialize)]
struct Config {
    hidden_size: usize,
    num_hidden_layers: usize,
    num_attention_heads: usize,
    num_key_value_heads: usize,
    rms_norm_eps: f32,
    rope_theta: f32,
    rope_scaling: Option<serde_json::Value>,
    tie_word_embeddings: bool,
}

impl Config {
    /// The number of KV heads, the query heads that share each, and a head's size.
    fn heads(&self) -> [usize; 3] {
        let (queries, keys) = (self.num_attention_heads, self.num_key_value_heads);
        [keys, queries / keys, self.hidden_size / queries]
    }

    /// RMS normalisation of each row of `x`.
    fn normalised(&self, x: &Tensor, gains: &Tensor) -> Result<Tensor> {
        let (mut y, gains) = (x.to_device(CPU)?, gains.as_slice::<f32>()?);
        for row in y.as_mut_slice::<f32>()?.chunks_exact_mut(self.hidden_size) {
            let mean_square = row.iter().map(|x| x * x).sum::<f32>() / row.len() as f32;
            let scale = (mean_square + self.rms_norm_eps).sqrt().recip();
            row.iter_mut().zip(gains).for_each(|(x, gain)| *x *= scale * gain);
        }
        Ok(y)
    }

    /// The rotary embedding of each head of `x`, whose first row is at position `start`.
    fn rotated(&self, mut x: Tensor, start: usize) -> Result<Tensor> {
        let [.., size] = self.heads();
        for token in 0..x.shape()[0] {
            for head in x.view_mut().select(0, token)?.into_slice::<f32>()?.chunks_exact_mut(size) {
                let (first, second) = head.split_at_mut(size / 2);
                for (pair, (a, b)) in first.iter_mut().zip(second).enumerate() {
                    let frequency = self.rope_theta.powf(-2.0 * pair as f32 / size as f32);
                    let (sin, cos) = ((start + token) as f32 * frequency).sin_cos();
                    (*a, *b) = (*a * cos - *b * sin, *b * cos + *a * sin);
                }
            }
        }
        Ok(x)
    }
}

struct Layer {
    attention_gains: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    output: Tensor,
    mlp_gains: Tensor,
    gate: Tensor,
    up: Tensor,
    down: Tensor,
    /// The keys and then the values of the tokens so far: `[2, KV heads, capacity, head size]`.
    cache: Tensor,
}

impl Layer {
    /// Adds the attention's result to `x`, whose rows are the tokens from position `start` on.
    fn attend(&mut self, config: &Config, x: &mut Tensor, start: usize) -> Result<()> {
        let ([kv_heads, group, size], tokens) = (config.heads(), x.shape()[0]);
        let (h, end) = (config.normalised(x, &self.attention_gains)?, start + tokens);
        let project = |weight: &Tensor| Matmul::new(&h, weight.t()).run();
        let queries = config.rotated(project(&self.query)?, start)?;
        let new = [config.rotated(project(&self.key)?, start)?, project(&self.value)?];
        for (index, new) in new.iter().enumerate() {
            let by_head = new.view().reshape([tokens, kv_heads, size])?.permute([1, 0, 2])?;
            self.cache.view_mut().select(0, index)?.narrow(1, start..end)?.copy_from(by_head)?;
        }

        // Each KV head is broadcast over its group of query heads: `[KV heads, group, tokens, size]`.
        let (split, by_head) = ([tokens, kv_heads, group, size], [1, 2, 0, 3]);
        let cached = |index| self.cache.view().select(0, index)?.narrow(1, 0..end)?.unsqueeze(1);
        let causal: Expr = "where(column <= row + start, acc * scale, -inf)".parse()?;
        let mut scores = Matmul::new(queries.view().reshape(split)?.permute(by_head)?, cached(0)?.t())
            .epilogue(causal)
            .integer("start", start as i64)
            .scalar("scale", (size as f64).sqrt().recip())
            .run()?;
        scores.as_mut_slice()?.chunks_exact_mut(end).for_each(softmax);

        let mut mixed = Tensor::zeros(CPU, F32, x.shape())?;
        Matmul::new(&scores, cached(1)?).run_into(mixed.view_mut().reshape(split)?.permute(by_head)?)?;
        Matmul::new(&mixed, self.output.t()).add_in_place().run_into(x)
    }

    /// Adds the MLP's result to `x`.
    fn feed_forward(&self, config: &Config, x: &mut Tensor) -> Result<()> {
        let h = config.normalised(x, &self.mlp_gains)?;
        let hidden = Matmul::new(&h, self.gate.t()).up(self.up.t()).activation(Activation::Swiglu).run()?;
        Matmul::new(&hidden, self.down.t()).add_in_place().run_into(x)
    }
}

fn softmax(row: &mut [f32]) {
    let largest = row.iter().copied().fold(f32::NEG_INFINITY, f32::max);
    row.iter_mut().for_each(|x| *x = (*x - largest).exp());
    let sum: f32 = row.iter().sum();
    row.iter_mut().for_each(|x| *x /= sum);
}

struct Model {
    config: Config,
    embeddings: Tensor,
    layers: Vec<Layer>,
    gains: Tensor,
    /// How many tokens the caches hold.
    length: usize,
}

impl Model {
    /// Loads the weights, with room in the caches for `capacity` tokens.
    fn load(folder: &Path, config: Config, capacity: usize) -> Result<Self> {
        let (checkpoint, [kv_heads, _, size]) = (ArrayFile::read(folder)?, config.heads());
        let weight =
            |name: &str| checkpoint.array(Some(&format!("model.{name}.weight")))?.view()?.to_dtype(F32);
        let layer = |index| {
            let weight = |name: &str| weight(&format!("layers.{index}.{name}"));
            Ok(Layer {
                attention_gains: weight("input_layernorm")?,
                query: weight("self_attn.q_proj")?,
                key: weight("self_attn.k_proj")?,
                value: weight("self_attn.v_proj")?,
                output: weight("self_attn.o_proj")?,
                mlp_gains: weight("post_attention_layernorm")?,
                gate: weight("mlp.gate_proj")?,
                up: weight("mlp.up_proj")?,
                down: weight("mlp.down_proj")?,
                cache: Tensor::zeros(CPU, F32, [2, kv_heads, capacity, size])?,
            })
        };
        let layers = (0..config.num_hidden_layers).map(layer).collect::<Result<_>>()?;
        Ok(Self { config, embeddings: weight("embed_tokens")?, layers, gains: weight("norm")?, length: 0 })
    }

    /// Reads further `tokens`, and gives the likeliest next one.
    fn next(&mut self, tokens: &[usize]) -> Result<usize> {
        let mut x = Tensor::zeros(CPU, F32, [tokens.len(), self.config.hidden_size])?;
        for (row, &token) in tokens.iter().enumerate() {
            x.view_mut().select(0, row)?.copy_from(self.embeddings.view().select(0, token)?)?;
        }
        for layer in &mut self.layers {
            layer.attend(&self.config, &mut x, self.length)?;
            layer.feed_forward(&self.config, &mut x)?;
        }
        self.length += tokens.len();

        let h = self.config.normalised(&x, &self.gains)?;
        let logits = Matmul::new(h.view().select(0, tokens.len() - 1)?, self.embeddings.t()).run()?;
        let likeliest = logits.as_slice::<f32>()?.iter().enumerate().max_by(|a, b| a.1.total_cmp(b.1));
        Ok(likeliest.map_or(0, |(token, _)| token))
    }
}

fn main() -> Result<(), Box<dyn Error>> {
    let arguments: Vec<_> = std::env::args().skip(1).collect();
    let [folder, count, _, ..] = &arguments[..] else {
        return Err("give the model's folder, the number of tokens to add, and the prompt's token ids".into());
    };
    let (folder, count) = (Path::new(folder), count.parse::<usize>()?);
    let mut tokens = arguments[2..].iter().map(|id| id.parse()).collect::<Result<Vec<usize>, _>>()?;
    let config: Config = serde_json::from_slice(&std::fs::read(folder.join("config.json"))?)?;
    if config.rope_scaling.is_some() || !config.tie_word_embeddings {
        return Err("this example needs tied embeddings and no rope_scaling".into());
    }

    let mut model = Model::load(folder, config, tokens.len() + count)?;
    for _ in 0..count {
        tokens = vec![model.next(&tokens)?];
        println!("{}", tokens[0]);
    }
    Ok(())
}
