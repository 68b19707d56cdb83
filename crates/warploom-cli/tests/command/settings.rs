//! Whatever in a checkpoint bears on a layer's values is honoured, or refused by name.

use std::collections::BTreeSet;

use serde_json::{Value, json};
use warploom::ErrorKind::{self, Invalid, Io, Unsupported};
use warploom::files::{QuantizedLayers, load_quantized};

use crate::checkpoints::{bytes, checkpoint, expect, floats, gptq, gptq_config, tiled, words};
use crate::{Folder, Stored, safetensors_of};

/// `config` with the members of `changes` set.
fn changed(mut config: Value, changes: Value) -> Value {
    config.as_object_mut().unwrap().extend(changes.as_object().unwrap().clone());
    config
}

fn compressed(format: &str, weights: &[Value]) -> Value {
    let groups = weights.iter().enumerate().map(|(index, it)| (index.to_string(), json!({ "weights": it })));
    json!({"quant_method": "compressed-tensors", "format": format, "config_groups": Value::from_iter(groups)})
}

/// A weight of 3 x 64 whose codes are all 8.
fn eights() -> Stored {
    tiled(".weight", "F8_E4M3", &[3, 64], &[0x50], u8::to_le_bytes)
}

fn values(folder: &Folder) -> warploom::Result<Vec<f32>> {
    load_quantized(folder.path(""), "up")?.dequantize()?.to_dtype(warploom::DType::F32)?.to_vec()
}

#[track_caller]
fn refused(folder: &Folder, kind: ErrorKind, causes: &[&str]) {
    let error = values(folder).expect_err(causes[0]);
    assert!(
        error.kind() == kind && causes.iter().all(|cause| error.to_string().contains(cause)),
        "{error:?}"
    );
}

/// A config and a layer of each format.
fn formats() -> Vec<(Value, Vec<Stored>)> {
    let scales = || floats(".weight_scale", &[3, 1], &[0.5]);
    let awq = [
        words(".qweight", &[32, 1], &[9]),
        words(".qzeros", &[1, 1], &[1]),
        floats(".scales", &[1, 8], &[2.0]),
    ];
    let packed = [words(".weight_shape", &[2], &[3, 64]), words(".weight_packed", &[3, 8], &[9]), scales()];
    let row = |bits: u8, kind: &str| json!({"num_bits": bits, "type": kind, "strategy": "channel", "symmetric": true});
    let mxfp4 =
        json!({"num_bits": 4, "type": "float", "strategy": "group", "group_size": 32, "symmetric": true});
    let fp8 = json!({"quant_method": "fp8", "fmt": "e4m3", "weight_block_size": [2, 32], "scale_fmt": "float",
        "weight_scale_method": "block", "weight_scale_semantics": "multiplier"});
    let gptq_extras =
        json!({"sym": true, "desc_act": false, "pack_dtype": "int32", "is_marlin_format": false});
    vec![
        (changed(gptq_config("gptq"), gptq_extras), gptq(0x9999_9999, 0x7777_7777).into()),
        (
            json!({"quant_method": "awq", "bits": 4, "group_size": 32, "version": "gemm", "zero_point": true}),
            awq.into(),
        ),
        (compressed("pack-quantized", &[row(4, "int")]), packed.into()),
        (compressed("float-quantized", &[row(8, "float")]), vec![eights(), scales()]),
        (
            compressed("int-quantized", &[row(8, "int")]),
            vec![tiled(".weight", "I8", &[3, 64], &[-3], i8::to_le_bytes), scales()],
        ),
        (
            compressed("mxfp4-pack-quantized", &[mxfp4]),
            vec![bytes(".weight_packed", &[1, 16], &[0x72]), bytes(".weight_scale", &[1, 1], &[128])],
        ),
        (
            json!({"quant_method": "mxfp4"}),
            vec![bytes("_blocks", &[1, 1, 16], &[0x72]), bytes("_scales", &[1, 1], &[128])],
        ),
        (fp8, vec![eights(), floats(".weight_scale_inv", &[2, 2], &[4.0])]),
        (json!({"quant_method": "fbgemm_fp8"}), vec![eights(), scales()]),
        (
            json!({"quant_method": "modelopt", "quant_algo": "FP8_PER_CHANNEL_PER_TOKEN", "has_zero_point": false}),
            vec![eights(), scales()],
        ),
    ]
}

#[test]
fn in_every_format_an_unknown_setting_or_value_is_refused_by_name() {
    for (config, tensors) in formats() {
        let sound = values(&checkpoint(&config, &tensors)).unwrap();
        for place in ["", "/config_groups/0", "/config_groups/0/weights"] {
            let Some(Value::Object(members)) = config.pointer(place) else { continue };
            let with = |key: &str, value: Value| {
                let mut config = config.clone();
                config.pointer_mut(place).unwrap()[key] = value;
                checkpoint(&config, &tensors)
            };
            for key in ["rotation", "transform_config", "adapter", "unheard_of"] {
                for value in [json!("hadamard"), json!(false), json!({"a": 1})] {
                    refused(&with(key, value), Unsupported, &[key, "config.json"]);
                }
                assert_eq!(values(&with(key, Value::Null)).unwrap(), sound);
            }
            for key in members.keys() {
                let error = values(&with(key, json!("unheard of"))).expect_err(key).to_string();
                assert!(error.contains(key), "{key}: {error}");
            }
        }
    }
}

#[test]
fn in_every_format_an_unknown_tensor_is_refused_by_name_and_none_may_be_missing() {
    for (config, tensors) in formats() {
        let joint = &tensors[0].0["up".len()..][..1];
        let with =
            |ending: &str| checkpoint(&config, &[&tensors[..], &[floats(ending, &[1], &[2.0])]].concat());
        for name in ["weight_global_scale", "pre_quant_scale", "weight_scale_2", "SCB"] {
            refused(&with(&format!("{joint}{name}")), Unsupported, &[name]);
        }
        refused(&with(".lora_A.weight"), Unsupported, &["up.lora_A.weight"]);
        let sound = values(&checkpoint(&config, &tensors)).unwrap();
        for harmless in [&format!("{joint}bias"), "per.weight", "_norm.weight"] {
            assert_eq!(values(&with(harmless)).unwrap(), sound);
        }
        for index in 0..tensors.len() {
            let rest = [&tensors[..index], &tensors[index + 1..]].concat();
            assert_eq!(values(&checkpoint(&config, &rest)).unwrap_err().kind(), Io, "{}", tensors[index].0);
        }
    }
}

#[test]
fn in_every_format_a_layer_is_listed_with_its_tensors_and_codes_without_one_are_refused() {
    for (config, tensors) in formats() {
        let is_module = tensors[0].0.starts_with("up.");
        let others = [
            floats(if is_module { ".bias" } else { "_bias" }, &[1], &[2.0]),
            floats("per.weight", &[1], &[2.0]),
        ];
        let list = |tensors: &[Stored]| {
            QuantizedLayers::of(checkpoint(&config, &[tensors, &others].concat()).path(""))
        };
        let found = list(&tensors).unwrap();
        let [layer] = &found.layers[..] else { panic!("{found:?}") };
        assert_eq!(layer.name, if is_module { "up.weight" } else { "up" });
        assert_eq!(BTreeSet::from_iter(&layer.tensors), tensors.iter().map(|it| &it.0).collect());
        assert_eq!(layer.bytes, tensors.iter().map(|it| it.3.len()).sum::<usize>());
        assert_eq!(
            found.has_fp8_activations,
            ["fbgemm_fp8", "modelopt"].iter().any(|&it| config["quant_method"] == it)
        );
        if tensors[0].0 == "up.weight" {
            assert!(list(&tensors[..1]).unwrap_err().to_string().contains("is missing"), "{config}");
        }
    }
}

#[test]
fn in_every_format_a_second_file_must_agree_with_the_first() {
    for (config, tensors) in formats() {
        let folder = checkpoint(&config, &tensors);
        let sound = values(&folder).unwrap();
        folder.write("quantize_config.json", config.to_string());
        assert_eq!(values(&folder).unwrap(), sound);
        for key in config.as_object().unwrap().keys().filter(|key| *key != "config_groups") {
            folder.write("quantize_config.json", changed(config.clone(), json!({ key: 7 })).to_string());
            refused(&folder, Io, &["config.json has", "quantize_config.json has 7", key]);
        }
    }
}

#[test]
fn two_statements_of_gptq_s_version_that_differ_are_both_named() {
    let tensors = gptq(0x9999_9999, 0x8888_8888);
    let folder = checkpoint(&gptq_config("gptq_v2"), &tensors);
    for other in [gptq_config("gptq"), json!({"bits": 4, "group_size": 128})] {
        folder.write("quantize_config.json", other.to_string());
        refused(&folder, Io, &["config.json has \"gptq_v2\"", "quantize_config.json has", "\"gptq\""]);
    }
    let both = changed(gptq_config("gptq"), json!({"format": "gptq_v2"}));
    refused(&checkpoint(&both, &tensors), Io, &["for checkpoint_format", "for format"]);
}

#[test]
fn fp8_with_a_scale_for_each_row_is_scaled_by_any_of_its_names() {
    let channel = json!({"num_bits": 8, "type": "float", "strategy": "channel"});
    let [fp8, fbgemm] = ["fp8", "fbgemm_fp8"].map(|method| json!({ "quant_method": method }));
    for config in [compressed("float-quantized", &[channel]), fp8, fbgemm, Value::Null] {
        for shape in [&[3, 1][..], &[3]] {
            let scales = floats(".weight_scale", shape, &[0.5, 0.25, 2.0]);
            let folder = checkpoint(&config, &[eights(), scales, floats(".input_scale", &[], &[9.0])]);
            assert_eq!(values(&folder).unwrap(), [[4.0; 64], [2.0; 64], [16.0; 64]].concat());
            folder.save("x.npy", &[1.0_f32; 64], &[1, 64]);
            for layer in [".:up", ".:up.weight --transpose-b", "model.safetensors:up.weight --transpose-b"] {
                assert_eq!(folder.product(&format!("x.npy {layer}")).2, [256.0, 128.0, 1024.0], "{config}");
            }
        }
    }
}

#[test]
fn the_command_takes_bare_codes_only_together_with_their_scales() {
    let folder =
        checkpoint(&json!({"quant_method": "fp8"}), &[eights(), floats(".weight_scale", &[], &[0.5])]);
    folder.save("x.npy", &[1.0_f32; 64], &[1, 64]);
    folder.save("one.npy", &[1.0_f32], &[1]);
    for scales in ["--dtype e4m3 --scale-a one.npy --scale-b ", "--epilogue acc*s --operand s="] {
        let got = folder.product(&format!("x.npy .:up.weight --transpose-b {scales}.:up.weight_scale")).2;
        assert_eq!(got, [256.0; 3], "{scales}");
    }
    folder.fails("matmul .:up.weight x.npy --transpose-b", 1, &["only B"]);

    // The scale lies in another shard.
    folder.write("model.safetensors", safetensors_of([eights()]));
    folder.fails(
        "matmul x.npy model.safetensors:up.weight --transpose-b",
        1,
        &["up.weight_scale\" is missing"],
    );
    folder.write("model.safetensors", safetensors_of([eights(), floats(".scale", &[], &[0.5])]));
    folder.fails("matmul x.npy .:up.weight --transpose-b", 1, &["up.scale"]);
    let experts = [bytes("", &[3, 64], &[1]), floats("_scale_inv", &[], &[0.5])];
    checkpoint(&json!({"quant_method": "fp8"}), &experts).fails("matmul random:3 .:up", 1, &["up_scale_inv"]);
    let nf4 = [bytes(".weight", &[3, 1], &[1]), floats(".weight.absmax", &[1], &[0.5])];
    checkpoint(&json!({"quant_method": "bitsandbytes"}), &nf4).fails(
        "matmul random:3 .:up.weight",
        1,
        &["bitsandbytes"],
    );
}

#[test]
fn inverse_fp8_scales_divide_and_exponents_are_powers_of_two() {
    let config = json!({"quant_method": "fp8", "weight_block_size": [128, 128]});
    let tensors = [eights(), floats(".weight_scale_inv", &[1, 1], &[4.0])];
    let inverse = changed(config.clone(), json!({"weight_scale_semantics": "inverse"}));
    expect(&checkpoint(&inverse, &tensors), &[3, 64], |_, _| 2.0);
    let tensors = [eights(), tiled(".weight_scale_inv", "F8_E8M0", &[1, 1], &[125], u8::to_le_bytes)];
    for more in [json!({"scale_fmt": "ue8m0"}), json!({"quant_method": "mxfp8"})] {
        expect(&checkpoint(&changed(config.clone(), more), &tensors), &[3, 64], |_, _| 2.0);
    }
}

#[test]
fn compressed_tensors_bytes_take_every_strategy_and_zero_points() {
    let cases = [
        (json!({"strategy": "tensor"}), &[1][..], (|_, _| 0) as fn(usize, usize) -> usize),
        (json!({"strategy": "channel"}), &[3, 1], |row, _| row),
        (json!({"strategy": "group", "group_size": 32}), &[3, 2], |row, k| 2 * row + k / 32),
        (json!({"strategy": "block", "block_structure": [2, 32]}), &[2, 2], |row, k| row / 2 * 2 + k / 32),
    ];
    let (codes, zeros) = ([-128, 127, 5, -1], [-128, 127, 0, -1, 1, 7]);
    for (strategy, shape, place) in cases {
        let scales = floats(".weight_scale", shape, &[1.0, 2.0, 3.0, 4.0, 5.0, 6.0]);
        let float = compressed("float-quantized", &[changed(strategy.clone(), json!({"type": "float"}))]);
        expect(&checkpoint(&float, &[eights(), scales.clone()]), &[3, 64], |row, k| {
            (8 + 8 * place(row, k)) as f64
        });
        let integer = compressed("int-quantized", &[changed(strategy, json!({"symmetric": false}))]);
        let tensors = [
            tiled(".weight", "I8", &[3, 64], &codes, i8::to_le_bytes),
            tiled(".weight_zero_point", "I8", shape, &zeros, i8::to_le_bytes),
            scales,
        ];
        let want =
            |row, k| (f64::from(codes[k % 4]) - f64::from(zeros[place(row, k)])) * (1 + place(row, k)) as f64;
        expect(&checkpoint(&integer, &tensors), &[3, 64], want);
    }
}

#[test]
fn zero_points_that_contradict_a_symmetric_config_are_refused() {
    for (format, zeros, found) in [("gptq", 0x8888_8888, "of 9"), ("gptq_v2", 0x7777_7777, "of 7")] {
        let config = changed(gptq_config(format), json!({"sym": true}));
        refused(&checkpoint(&config, &gptq(0x9999_9999, zeros)), Io, &[found, "sym", "checkpoint_format"]);
    }
    let [_, (awq, layer), (packed, mut tensors), ..] = <[_; 10]>::try_from(formats()).unwrap();
    refused(&checkpoint(&changed(awq, json!({"zero_point": false})), &layer), Io, &["qzeros", "zero_point"]);
    tensors.push(words(".weight_zero_point", &[1, 1], &[0x123]));
    refused(&checkpoint(&packed, &tensors), Io, &["weight_zero_point", "symmetric"]);
}

#[test]
fn a_zero_point_of_zero_in_gptq_s_first_version_is_right_or_refused_whoever_packed_it() {
    let by_gptqmodel = changed(gptq_config("gptq"), json!({"meta": {"quantizer": ["gptqmodel:7.7.0"]}}));
    let (folders, mut refusals) = ([by_gptqmodel, gptq_config("gptq")].map(|it| checkpoint(&it, &[])), 0);
    let read = |folder: &Folder, zeros| {
        folder.write("model.safetensors", safetensors_of(gptq(0x9999_9999, zeros)));
        values(folder)
    };
    for places in 0..=u8::MAX {
        let zeros: [u32; 8] =
            std::array::from_fn(|row| if places >> row & 1 == 1 { 0 } else { 1 + row as u32 });
        let pack = |field: fn(u32) -> u32| (0..8).fold(0, |word, row| word | field(zeros[row]) << (4 * row));
        let (borrowed, smeared) =
            (pack(|zero| zero).wrapping_sub(0x1111_1111), pack(|zero| zero.wrapping_sub(1)));
        let want: Vec<_> = zeros.iter().flat_map(|&zero| [9.0 - zero as f32; 128]).collect();
        assert_eq!(read(&folders[0], borrowed).unwrap(), want);
        for word in [borrowed, smeared] {
            match read(&folders[1], word) {
                Ok(got) => assert_eq!(got, want, "{word:#x}"),
                Err(error) => refusals += usize::from(error.to_string().contains("auto-gptq")),
            }
        }
    }
    assert!((254..300).contains(&refusals), "{refusals}");
}

#[test]
fn a_layer_follows_the_override_that_it_fits_unless_two_fit_and_differ() {
    let overrides =
        json!({"dynamic": {"+:.*up": {"bits": 4}, "-:.*down": {}, ".*gate": {"bits": 3}}, "bits": 8});
    let tensors = gptq(0x9999_9999, 0x7777_7777);
    expect(&checkpoint(&changed(gptq_config("gptq"), overrides), &tensors), &[8, 128], |_, _| 1.0);
    let unknown = json!({"dynamic": {".*up": {"format": "gptq_v2"}}});
    refused(
        &checkpoint(&changed(gptq_config("gptq"), unknown), &tensors),
        Unsupported,
        &["dynamic", "format"],
    );

    // Two groups of a row of 192 may have 96 columns each, or 128 and 64.
    let schemes = [96, 128].map(|size| json!({"num_bits": 4, "group_size": size}));
    let tensors = [
        words(".weight_shape", &[2], &[1, 192]),
        words(".weight_packed", &[1, 24], &[0]),
        floats(".weight_scale", &[1, 2], &[1.0, 2.0]),
    ];
    refused(
        &checkpoint(&compressed("pack-quantized", &schemes), &tensors),
        Unsupported,
        &["group=96", "group=128"],
    );
}

#[test]
fn a_format_that_is_not_read_is_told_from_damage_and_from_a_plain_layer() {
    let fp8 = json!({"quant_method": "fp8", "weight_block_size": [1, 16]});
    let scales = floats(".weight_scale_inv", &[3, 4], &[1.0]);
    refused(&checkpoint(&fp8, &[eights(), scales.clone()]), Unsupported, &["group size is 16"]);
    let e5m2 = tiled(".weight", "F8_E5M2", &[3, 64], &[0], u8::to_le_bytes);
    refused(&checkpoint(&fp8, &[e5m2, scales]), Unsupported, &["e5m2"]);
    let sparse = changed(formats()[2].0.clone(), json!({"sparsity_config": {"format": "sparse-24-bitmask"}}));
    refused(&checkpoint(&sparse, &formats()[2].1), Unsupported, &["sparse-24-bitmask"]);
    refused(&checkpoint(&fp8, &[floats(".weight", &[3, 64], &[1.0])]), Invalid, &["not quantised"]);
}

#[test]
fn each_of_many_layers_is_its_own_and_a_change_to_the_files_is_seen() {
    const LAYERS: usize = 2000;
    let layer = |index: usize, scale: f32| {
        let tensors = [
            tiled(".weight", "F8_E4M3", &[1, 32], &[0x38], u8::to_le_bytes),
            floats(".weight_scale_inv", &[], &[scale]),
        ];
        tensors.map(|(name, dtype, shape, data)| (format!("{index}.{name}"), dtype, shape, data))
    };
    let all =
        |first: usize| (0..LAYERS).flat_map(|index| layer(index, (first + index) as f32)).collect::<Vec<_>>();
    let folder = checkpoint(&json!({"quant_method": "fp8"}), &all(0));
    let first = |index: usize| {
        load_quantized(folder.path(""), &format!("{index}.up"))?.dequantize()?.to_vec::<f32>().map(|it| it[0])
    };
    (0..LAYERS).for_each(|index| assert_eq!(first(index), Ok(index as f32)));

    folder.write("model.safetensors", safetensors_of(all(1).into_iter().rev()));
    assert_eq!(first(3), Ok(4.0));
    folder.write("quantize_config.json", r#"{"weight_scale_semantics": "inverse"}"#);
    assert_eq!(first(3), Ok(0.25));
}
