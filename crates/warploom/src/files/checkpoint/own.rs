//! The checkpoints that Warploom saves through transformers.
//!
//! A weight's [data](crate::QuantizedView::data) has the name of its plain form. Beside it lies its description, as
//! bytes that spaces may pad, under that name with `_description`.

use warploom_core::DType::U8;
use warploom_core::{Result, error};

use super::layer::Layer;
use super::settings::{Settings, Source, Vocabulary};
use crate::{Device, QuantizedView, QuantizedWeight, TensorView};

const KEYS: Vocabulary = Vocabulary { read: &[&["version"], &["activations"]], implied: &[], ignored: &[] };

pub(super) fn schemes(sources: &[Source]) -> Result<Vec<Settings>> {
    let settings = Settings::new(sources, &KEYS)?;
    settings.one_of("version", &["1"])?;
    settings.one_of("activations", &["fp8"])?;
    Ok(vec![settings])
}

pub(super) fn import(layer: &Layer, _: &Settings) -> Result<QuantizedWeight> {
    let [data, description] =
        if layer.has("_description") { ["", "_description"] } else { [".weight", ".weight_description"] };
    layer.expect_only(&[data, description])?;
    let (data, description) = (layer.part(data, &[U8])?, layer.part(description, &[U8])?);
    let bytes = TensorView::from_bytes(data.bytes(), U8, data.shape())?;
    let weight = QuantizedView::from_data(&String::from_utf8_lossy(description.bytes()), bytes)
        .map_err(|cause| error!(Io, "{:?}: {cause}", layer.stem))?;
    weight.measured()?.to_device(&Device::cpu())
}
