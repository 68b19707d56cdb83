//! Moving opaque accumulators (cooperative matrices) to registers whose coordinates are known. Products in planes need
//! that to promote the accumulators and to check their accuracy.
//!
//! Each block passes through a buffer of the warp's own in shared memory, after every stage.

use warploom_core::{DType, Result};
use warploom_kernel::{Atom, Fragment, Layout, SharedLayout, Space, Type, Value};

use crate::math::gcd;
use crate::plan::{Plan, Schedule};
use crate::tile::{Cells, SharedTile, deal};

/// Which of the lanes of `atom` gets which element of one of its accumulators, or why `plan` cannot exchange them.
pub(super) fn layout(plan: &Plan, atom: &Atom) -> Result<Layout> {
    let ([m, n, _], lanes) = (atom.shape, atom.threads);
    require!(
        plan.schedule != Schedule::Prefetch,
        "a loop carries only one set of opaque fragments, and planes have two. Use schedule=simple."
    );
    let vector = gcd(gcd((m * n / lanes).max(1), 4), n);
    let across = gcd(n / vector, lanes);
    require!(
        m.is_multiple_of(lanes / across),
        "{atom} has too few accumulators for {lanes} lanes. Use planes=no."
    );
    Ok(deal([m, n], 1, vector, across, lanes))
}

/// How one accumulator of `atom` lies in a warp's buffer.
pub(super) fn buffer(atom: &Atom) -> SharedTile {
    SharedTile {
        dtype: DType::F32,
        axis: 1,
        layout: SharedLayout::padded(atom.shape[0], 4 * atom.shape[1], 0),
    }
}

/// This lane's elements of `accumulator` in `layout`. They pass through `tile`, the warp's buffer at `address`.
pub(super) fn exchanged<'k>(
    accumulator: Fragment<'k>,
    layout: &Layout,
    (tile, address): (SharedTile, Value<'k>),
) -> Vec<Value<'k>> {
    let k = address.builder();
    accumulator.store(Space::Shared, address, tile.layout.pitch, tile.major());
    k.warp_barrier();
    let elements = tile.read(address, &Cells::new(layout, k.lane(), [k.constant(Type::U32, 0); 2]));
    // The next block overwrites what a slower lane may still be reading.
    k.warp_barrier();
    elements.into_iter().map(|element| element.number(tile.dtype)).collect()
}
