//! Quantised layers whose words are written out by hand, from each format's description.

use serde_json::{Value, json};
use warploom::files::load_quantized;
use warploom_core::fuzz;

use crate::{Folder, Stored, safetensors_of};

/// A tensor of the layer `up`, filled with `pattern` again and again.
pub(crate) fn tiled<T: Copy, const N: usize>(
    ending: &str,
    dtype: &'static str,
    shape: &[usize],
    pattern: &[T],
    bytes: fn(T) -> [u8; N],
) -> Stored {
    let elements = pattern.iter().cycle().take(shape.iter().product());
    (format!("up{ending}"), dtype, shape.to_vec(), elements.flat_map(|&element| bytes(element)).collect())
}

pub(crate) fn words(ending: &str, shape: &[usize], pattern: &[u32]) -> Stored {
    tiled(ending, "I32", shape, pattern, u32::to_le_bytes)
}

pub(crate) fn bytes(ending: &str, shape: &[usize], pattern: &[u8]) -> Stored {
    tiled(ending, "U8", shape, pattern, u8::to_le_bytes)
}

pub(crate) fn floats(ending: &str, shape: &[usize], pattern: &[f32]) -> Stored {
    tiled(ending, "F32", shape, pattern, f32::to_le_bytes)
}

pub(crate) fn checkpoint(config: &Value, tensors: &[Stored]) -> Folder {
    let folder = Folder(tempfile::tempdir().unwrap());
    folder.write("config.json", json!({ "quantization_config": config }).to_string());
    folder.write("model.safetensors", safetensors_of(tensors.to_vec()));
    folder
}

/// The layer must have this shape, and `want` at each row and column. Damaged, it is read or refused in one line.
#[track_caller]
pub(crate) fn expect(folder: &Folder, shape: &[usize], want: impl Fn(usize, usize) -> f64) {
    let load = || load_quantized(folder.path(""), "up")?.dequantize();
    let layer = load().unwrap();
    let got = layer.to_dtype(warploom::DType::F64).unwrap().to_vec::<f64>().unwrap();
    let k = shape[shape.len() - 1];
    assert_eq!(layer.shape(), shape);
    assert_eq!(got, (0..got.len()).map(|index| want(index / k, index % k)).collect::<Vec<_>>());

    let words = "true false null ] } : -1 gptq awq fp8 mxfp4 channel group I U F BF scales qzeros g_idx";
    for name in ["config.json", "model.safetensors"] {
        let whole = [folder.read(name)];
        for bytes in fuzz::damaged(&whole, words, 100) {
            folder.write(name, &bytes);
            fuzz::is_taken(&load(), &bytes);
        }
        folder.write(name, &whole[0]);
    }
}

/// K = 128 and N = 8, with scales of 1.
pub(crate) fn gptq(codes: u32, zeros: u32) -> [Stored; 3] {
    [
        words(".qweight", &[16, 8], &[codes]),
        words(".qzeros", &[1, 1], &[zeros]),
        floats(".scales", &[1, 8], &[1.0]),
    ]
}

pub(crate) fn gptq_config(format: &str) -> Value {
    json!({"quant_method": "gptq", "bits": 4, "group_size": 128, "checkpoint_format": format})
}

#[test]
fn gptq_s_first_version_stores_zero_points_one_lower_and_its_second_does_not() {
    for (format, zeros) in [("gptq", 0x7777_7777), ("gptq_v2", 0x8888_8888)] {
        let folder = checkpoint(&gptq_config(format), &gptq(0x9999_9999, zeros));
        folder.save("x.npy", &[1.0_f32; 128], &[128]);
        for layer in [".:up", "model.safetensors:up --transpose-b"] {
            assert_eq!(folder.product(&format!("x.npy {layer}")).2, [128.0; 8]);
        }
    }
}

#[test]
fn a_config_is_read_as_python_and_editors_save_it() {
    let folder = checkpoint(&Value::Null, &gptq(0x9999_9999, 0x7777_7777));
    let settings = json!({"quant_method": "GPTQ", "bits": 4.0, "group_size": 128.0});
    let text = format!(r#"{{"time_step_limit": [NaN, Infinity], "quantization_config": {settings:#}}}"#);
    folder.write("config.json", format!("\u{feff}{}", text.replace('\n', "\r\n")));
    assert_eq!(folder.product("random:128 .:up.weight").1, [8]);
}

#[test]
fn a_zero_point_of_zero_borrows_from_the_next_column_as_gptqmodel_has_it() {
    let folder = checkpoint(&gptq_config("gptq"), &gptq(0x7654_3210, 0x7777_6f77));
    expect(&folder, &[8, 128], |row, k| (k % 8) as f64 - if row == 2 { 0.0 } else { 8.0 });
}

#[test]
fn gptq_takes_8_bits_a_partial_last_group_and_any_order_of_columns() {
    let config = json!({"quant_method": "gptq", "bits": 8, "group_size": 64, "desc_act": true});
    let mut tensors = vec![
        words(".qweight", &[24, 4], &[0x0302_0100]),
        words(".qzeros", &[2, 1], &[0x7f7f_7f7f, 0x0302_0100]),
        floats(".scales", &[2, 4], &[1.0, 1.0, 1.0, 1.0, 2.0, 2.0, 2.0, 2.0]),
    ];
    checkpoint(&config, &tensors).fails("matmul random:96 .:up", 1, &["no g_idx"]);
    tensors.push(words(".g_idx", &[96], &[0, 1, 0]));
    let want = |row: usize, k: usize| match (k % 4) as f64 {
        code if k % 3 == 1 => 2.0 * (code - (row + 1) as f64),
        code => code - 128.0,
    };
    expect(&checkpoint(&config, &tensors), &[4, 96], want);
    tensors[3] = words(".g_idx", &[96], &[0, 1]);
    checkpoint(&config, &tensors).fails("matmul random:96 .:up", 1, &["64 columns in each of 2 groups"]);
}

#[test]
fn awq_holds_a_word_s_even_columns_first() {
    let config = json!({"quant_method": "awq", "bits": 4, "group_size": -1, "version": "GEMM"});
    let tensors = [
        words(".qweight", &[40, 1], &[0x7531_6420]),
        words(".qzeros", &[1, 1], &[0x1111_0000]),
        floats(".scales", &[1, 8], &[2.0]),
    ];
    expect(&checkpoint(&config, &tensors), &[8, 40], |row, _| 2.0 * (row - row % 2) as f64);
}

#[test]
fn a_compressed_tensors_layer_follows_the_scheme_that_fits_its_tensors() {
    let scheme = |bits, strategy| json!({"weights": {"num_bits": bits, "strategy": strategy, "group_size": 32, "symmetric": true}});
    let needing_more =
        json!({"weights": {"num_bits": 4, "group_size": 32, "symmetric": false, "actorder": "group"}});
    let groups =
        json!({"group_0": needing_more, "group_1": scheme(4, "group"), "group_2": scheme(8, "channel")});
    let config =
        json!({"quant_method": "compressed-tensors", "format": "pack-quantized", "config_groups": groups});
    let layer = |columns, codes, groups| {
        let shape = tiled(".weight_shape", "I64", &[2], &[3, 62], i64::to_le_bytes);
        let scales = floats(".weight_scale", &[3, groups], &[0.5]);
        checkpoint(&config, &[shape, words(".weight_packed", &[3, columns], &[codes]), scales])
    };
    expect(&layer(8, 0x7654_3210, 2), &[3, 62], |_, k| ((k % 8) as f64 - 8.0) / 2.0);
    expect(&layer(16, 0x8281_807f, 1), &[3, 62], |_, k| ((k % 4) as f64 - 1.0) / 2.0);
    layer(8, 0, 3).fails("matmul random:62 .:up", 1, &["up.weight_"]);
}

#[test]
fn compressed_tensors_also_has_an_activation_order_and_mxfp4() {
    let config = |format| {
        let order = (format == "pack-quantized").then_some("group");
        let weights = json!({"num_bits": 4, "group_size": 32, "actorder": order});
        json!({"quant_method": "compressed-tensors", "format": format, "config_groups": {"0": {"weights": weights}}})
    };
    let shuffled = [
        words(".weight_shape", &[2], &[1, 64]),
        words(".weight_packed", &[1, 8], &[0xfedc_ba98]),
        floats(".weight_scale", &[1, 2], &[1.0, 3.0]),
        words(".weight_g_idx", &[64], &[1, 0]),
    ];
    expect(&checkpoint(&config("pack-quantized"), &shuffled), &[1, 64], |_, k| {
        (k % 8 * [3, 1][k % 2]) as f64
    });
    let floats = [bytes(".weight_packed", &[1, 16], &[0x72]), bytes(".weight_scale", &[1, 1], &[128])];
    expect(&checkpoint(&config("mxfp4-pack-quantized"), &floats), &[1, 32], |_, k| [2.0, 12.0][k % 2]);
    checkpoint(&config("mxfp6-pack-quantized"), &floats).fails("matmul random:32 .:up", 1, &["mxfp6"]);
}

#[test]
fn nvfp4_s_scale_for_the_tensor_divides_in_compressed_tensors_and_multiplies_in_model_optimizer() {
    let scales = || tiled(".weight_scale", "F8_E4M3", &[2, 3], &[0x38, 0x40, 0x44, 0x30], u8::to_le_bytes);
    let want = |row: usize, k: usize| [1.0, -6.0][k % 2] * [1.0, 2.0, 3.0, 0.5][(3 * row + k / 16) % 4] / 4.0;
    let weights = json!({"num_bits": 4, "type": "float", "strategy": "tensor_group", "group_size": 16});
    let tensors =
        [bytes(".weight_packed", &[2, 24], &[0xf2]), scales(), floats(".weight_global_scale", &[1], &[4.0])];
    for format in ["nvfp4-pack-quantized", "mixed-precision"] {
        let config = json!({"quant_method": "compressed-tensors", "format": format, "config_groups": {"0": {"weights": weights}}});
        expect(&checkpoint(&config, &tensors), &[2, 48], want);
    }

    let tensors = [bytes(".weight", &[2, 24], &[0xf2]), scales(), floats(".weight_scale_2", &[], &[0.25])];
    let layers = json!({"down": {"quant_algo": "FP8"}, "up": {"quant_algo": "NVFP4", "group_size": 16}});
    let mixed =
        json!({"quant_method": "modelopt", "quant_algo": "MIXED_PRECISION", "quantized_layers": layers});
    expect(&checkpoint(&mixed, &tensors), &[2, 48], want);
    let folder = checkpoint(&Value::Null, &tensors);
    folder.write("hf_quant_config.json", r#"{"quantization": {"quant_algo": "NVFP4", "group_size": 16}}"#);
    expect(&folder, &[2, 48], want);
}

#[test]
fn mxfp4_holds_the_even_code_low_and_a_matrix_for_each_expert() {
    let tensors =
        [bytes("_blocks", &[2, 1, 1, 16], &[0x72, 0x09]), bytes("_scales", &[2, 1, 1], &[128, 125])];
    let folder = checkpoint(&json!({"quant_method": "mxfp4"}), &tensors);
    expect(&folder, &[2, 1, 32], |expert, k| [2.0, 12.0, -1.0, 0.0][k % 4] / [1.0, 8.0][expert]);
}

#[test]
fn fp8_blocks_have_the_config_s_size_though_the_edges_are_partial_and_the_shards_apart() {
    let config = json!({"quant_method": "fp8", "weight_block_size": [128, 128]});
    let folder =
        checkpoint(&config, &[tiled(".weight", "F8_E4M3", &[192, 160], &[0x38, 0xc0], u8::to_le_bytes)]);
    folder.write(
        "second.safetensors",
        safetensors_of([floats(".weight_scale_inv", &[2, 2], &[1.0, 2.0, 3.0, 4.0])]),
    );
    let want = |row: usize, k: usize| [1.0, -2.0][k % 2] * (1 + row / 128 * 2 + k / 128) as f64;
    expect(&folder, &[192, 160], want);
    let shards =
        json!({"up.weight": "model.safetensors", "up.weight_scale_inv": "second.safetensors", "x": "absent"});
    folder.write("model.safetensors.index.json", json!({ "weight_map": shards }).to_string());
    expect(&folder, &[192, 160], want);
    assert_eq!(folder.product("random:2x160 model.safetensors.index.json:up").1, [2, 192]);
}

#[test]
fn a_checkpoint_that_cannot_be_read_says_what_was_expected() {
    let (config, tensors) = (gptq_config("gptq"), gptq(0, 0));
    let changes: [(&str, Value, &[&str]); 6] = [
        ("quant_method", json!("bitsandbytes"), &["bitsandbytes", "gptq, awq"]),
        ("quant_method", Value::Null, &["cannot be told", "quant_method"]),
        ("checkpoint_format", json!("marlin"), &["marlin", "gptq_v2"]),
        ("bits", json!(3), &["3 for bits", "4 and 8"]),
        ("group_size", json!(64), &["up.scales", "[1, 8]", "[2, 8]"]),
        ("group_size", json!("128"), &["needs an integer"]),
    ];
    for (key, value, causes) in changes {
        let mut config = config.clone();
        config[key] = value;
        checkpoint(&config, &tensors).fails("matmul random:128 model.safetensors:up", 1, causes);
    }
    checkpoint(&config, &[tensors[0].clone(), tensors[2].clone()]).fails(
        "matmul random:128 .:up",
        1,
        &["up.qzeros"],
    );

    let folder = checkpoint(&config, &tensors);
    folder.fails("matmul random:128 .:down", 1, &["\"down\"", "up"]);
    folder.fails("matmul .:up random:128", 1, &["only B"]);
    let whole = folder.read("model.safetensors");
    for length in [0, 7, 50, whole.len() - 1] {
        folder.write("model.safetensors", &whole[..length]);
        folder.fails("matmul random:128 .:up", 1, &["model.safetensors"]);
    }
}
