//! How a warp shares out its epilogue's shared memory: in equal *slots*, each of which holds a subtile of one tensor.
//!
//! Outputs go round their slots, so that TMA reads one while the warp fills the next. Inputs that the warp fetches for
//! itself have slots for a few subtiles ahead. Where that leaves too few, the outputs overwrite the inputs.

use warploom_kernel::{TensorMapHandle, Value};

use crate::tile::BoxView;

/// Where one warp's slots are, and the cache policy with which TMA fills and empties them, if it does.
#[derive(Clone, Copy)]
pub(super) struct Staging<'k> {
    pub address: Value<'k>,
    pub policy: Option<Value<'k>>,
}

impl<'k> Staging<'k> {
    /// The map of `view`, with the policy.
    pub(super) fn hinted(&self, view: &BoxView<'k>) -> TensorMapHandle<'k> {
        self.policy.map_or(view.map, |policy| view.map.evicting(policy))
    }
}

#[derive(Clone, Copy, Debug)]
pub(super) struct Slots {
    /// The size of one.
    pub bytes: u32,
    /// The inputs and the outputs that pass through them.
    pub inputs: u32,
    pub outputs: u32,
    /// The subtiles whose inputs can be on their way at once.
    pub depth: u32,
    /// The slots that only outputs use. There are none if the outputs overwrite the inputs.
    pub for_outputs: u32,
}

impl Slots {
    /// One slot of `bytes`, for a store that has finished with it by the time that it returns.
    pub(super) fn single(bytes: u32) -> Self {
        Self { bytes, inputs: 0, outputs: 1, depth: 0, for_outputs: 1 }
    }

    /// Up to `available` slots of `bytes`, for TMA to move `inputs` and `outputs` in each of `subtiles` subtiles. With
    /// inputs, there must be a slot for each input and each output.
    pub(super) fn new(bytes: u32, [inputs, outputs]: [u32; 2], subtiles: u32, available: u32) -> Self {
        let (slots, available) =
            (Self { bytes, inputs, outputs, depth: 0, for_outputs: 0 }, available.max(2));
        if inputs == 0 {
            // A lone output gains nothing from a third slot.
            let useful = if outputs == 1 { 2 } else { available };
            return Self { for_outputs: useful.min(subtiles * outputs), ..slots };
        }
        if inputs >= outputs && available / inputs >= subtiles.min(3) {
            return Self { depth: subtiles.min(available / inputs), ..slots };
        }
        let depth = (available / (inputs + outputs)).max(2).min((available - outputs) / inputs).min(subtiles);
        Self { depth, for_outputs: (available - depth * inputs).min(subtiles * outputs), ..slots }
    }

    /// The bytes of all of a warp's slots.
    pub(super) fn total_bytes(&self) -> u32 {
        (self.depth * self.inputs + self.for_outputs) * self.bytes
    }

    /// Whether each output overwrites an input of the same subtile.
    pub(super) fn is_in_place(&self) -> bool {
        self.for_outputs == 0
    }

    /// The offset of the slot for number `input` of `subtile`.
    pub(super) fn of_input(&self, subtile: u32, input: u32) -> u32 {
        (subtile % self.depth * self.inputs + input) * self.bytes
    }

    /// The offset of the slot for number `output` of `subtile`.
    pub(super) fn of_output(&self, subtile: u32, output: u32) -> u32 {
        if self.is_in_place() {
            return self.of_input(subtile, output);
        }
        (self.depth * self.inputs + (subtile * self.outputs + output) % self.for_outputs) * self.bytes
    }
}
