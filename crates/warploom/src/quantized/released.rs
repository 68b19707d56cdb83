//! Weights that release 0.1.0 quantised still open, and still stand for the same numbers.
//!
//! That release wrote the files in `tests/stored/weights`, and they are never written again. Each holds a `v1`
//! description, a line break, the weight's data, and the bytes that `dequantize` gave.

use std::fs;
use std::path::Path;

use super::{Encoding, QuantizedView};
use crate::{Device, Matmul, Result, Tensor, TensorView};

#[test]
fn every_format_of_the_last_release_decodes_and_multiplies_as_it_did() -> Result<()> {
    let folder = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/stored/weights");
    let files: Vec<_> =
        fs::read_dir(folder).unwrap().map(|it| fs::read(it.unwrap().path()).unwrap()).collect();
    assert_eq!(files.len(), 7);
    for file in files {
        let end = file.iter().position(|&byte| byte == b'\n').unwrap();
        let description = str::from_utf8(&file[..end]).unwrap();
        let (data, values) = file[end + 1..].split_at(description.parse::<Encoding>()?.parts().1);
        let weight = QuantizedView::from_data(description, TensorView::from_slice(data, [data.len()])?)?;
        let decoded = weight.dequantize()?;
        assert_eq!((weight.description().as_str(), decoded.as_bytes()?), (description, values));
        assert_eq!(weight.measured()?.description(), description.replace("moderate", "narrow"));

        for device in [Device::cpu(), Device::open("sim:sm_90a")?] {
            let x = Tensor::random(&device, weight.dtype(), [3, weight.encoding.sizes().2], 1)?;
            let y = Matmul::quantized(&x, &weight.to_device(&device)?).run()?;
            Matmul::new(&x, decoded.to_device(&device)?.t()).check(&y)?;
        }
    }
    Ok(())
}
