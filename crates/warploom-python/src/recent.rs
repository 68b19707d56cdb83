//! The products that a thread ran last on the CPU, by their requests and their arrays' layouts. One that comes again goes
//! straight to its lowered call.

use std::cell::RefCell;
use std::rc::Rc;
use std::sync::Arc;

use pyo3::prelude::*;
use warploom::{Device, Matmul, Replay, TensorView};

use crate::OrRaise;
use crate::array::{Array, Layout};
use crate::framework::Caller;
use crate::product::detached;
use crate::request::{Described, Input, Options, Request, Role};

/// How many products each thread remembers.
const KEPT: usize = 32;

thread_local! {
    /// The latest comes first.
    static RECENT: RefCell<Vec<Rc<Known>>> = const { RefCell::new(Vec::new()) };
}

/// A product with one result, and all that decides how it is lowered.
struct Known {
    inputs: Vec<KnownInput>,
    options: Options,
    output: Layout,
    /// A placeholder for the output, unless the request gave one.
    fresh: Option<TensorView<'static>>,
    replay: Replay,
}

/// An [`Input`] without its elements.
struct KnownInput {
    layout: Layout,
    role: Role,
    key: String,
    quantized: Option<Arc<Described>>,
}

impl KnownInput {
    fn new((input, array): (&Input, &Array)) -> Self {
        let (layout, quantized) = (array.layout.clone(), input.quantized.clone());
        Self { layout, role: input.role, key: input.key.to_string(), quantized }
    }

    fn is(&self, input: &Input, array: &Array) -> bool {
        self.layout == array.layout
            && self.role == input.role
            && self.key == *input.key
            && self.quantized == input.quantized
    }
}

impl Known {
    fn is(&self, request: &Request, arrays: &[Array], out: Option<&Array>) -> bool {
        let inputs = request.inputs.iter().zip(arrays);
        self.inputs.len() == arrays.len()
            && self.inputs.iter().zip(inputs).all(|(known, (input, array))| known.is(input, array))
            && self.fresh.is_none().then_some(&self.output) == out.map(|out| &out.layout)
            && self.options == request.options
    }
}

/// Computes `request` of `arrays`, which are on the CPU, into `out` or a new array, if this thread remembers the product.
pub(crate) fn repeat<'py>(
    request: &Request,
    caller: &Caller,
    arrays: &[Array<'py>],
    out: Option<&Array<'py>>,
) -> PyResult<Option<Bound<'py, PyAny>>> {
    let Some(known) = find(request, arrays, out) else { return Ok(None) };
    let py = arrays[0].object.py();
    let fresh = known.fresh.as_ref().map(|model| caller.empty(py, model)).transpose()?;
    let Some(output) = out.or(fresh.as_ref()).filter(|it| it.layout == known.output) else { return Ok(None) };
    // SAFETY: the layouts are the known ones, and the rest is as in `Array::view` and `Array::view_mut`.
    let Some(run) = (unsafe { known.replay.bind(|index| arrays[index].first, output.first) }) else {
        return Ok(None);
    };
    detached(py, run)?.or_raise()?;
    Ok(Some(output.object.clone()))
}

/// Remembers `matmul`, which `request` asks of `arrays` on the `cpu` and into `output`, if it can be repeated.
pub(crate) fn remember(
    request: &Request,
    matmul: &Matmul,
    arrays: &[Array],
    output: &Array,
    cpu: &Device,
) -> PyResult<()> {
    // An addend in place is common and has no replay, which would take a microsecond to find out.
    if arrays.iter().any(|array| array.first == output.first) {
        return Ok(());
    }
    let views = arrays.iter().map(|array| array.view(cpu)).collect::<PyResult<Vec<_>>>()?;
    let result = output.view(cpu)?;
    let Some(replay) = matmul.replay(&views, result) else { return Ok(()) };
    let fresh = request.out.is_none().then(|| TensorView::placeholder(result.dtype(), result.shape()));
    let known = Known {
        inputs: request.inputs.iter().zip(arrays).map(KnownInput::new).collect(),
        options: request.options.clone(),
        output: output.layout.clone(),
        fresh: fresh.transpose().or_raise()?,
        replay,
    };
    // A thread that is ending has lost its list.
    _ = RECENT.try_with(|recent| {
        let mut recent = recent.borrow_mut();
        recent.truncate(KEPT - 1);
        recent.insert(0, Rc::new(known));
    });
    Ok(())
}

fn find(request: &Request, arrays: &[Array], out: Option<&Array>) -> Option<Rc<Known>> {
    let look_up = |recent: &RefCell<Vec<Rc<Known>>>| {
        let mut recent = recent.borrow_mut();
        let place = recent.iter().position(|known| known.is(request, arrays, out))?;
        recent[..=place].rotate_right(1);
        Some(Rc::clone(&recent[0]))
    };
    RECENT.try_with(look_up).ok()?
}
