//! The sum of a table's row, by which a product joins the partial sums that the one before it left.
//!
//! The lanes that need the same rows divide them, so that a short row costs one wait for memory and a few shuffles.

use warploom_kernel::{Space, Type, Value};

use super::index::is_within;
use crate::tile::{Element, View};

/// The most loads that a thread has in flight, and the most of them that go to one row.
const LOADS: u32 = 16;
const LOADS_OF_A_ROW: u32 = 8;

/// The sum in `ty` of each of `rows` of the matrix of `table` at `batch`, or zero for a row that it lacks. The lanes whose
/// indices differ only in the bits `sharers` have the same `rows`, and call it together.
pub(super) fn row_sums<'k>(
    table: &View<'k>,
    batch: &[Value<'k>],
    rows: &[Value<'k>],
    ty: Type,
    sharers: &[u32],
) -> Vec<Value<'k>> {
    let k = rows[0].builder();
    let (zero, mut distinct) = (k.constant(Type::U32, 0), Vec::<Value<'k>>::new());
    let mut place_of = |&row: &Value<'k>| {
        distinct.iter().position(|known| known.is(row)).unwrap_or_else(|| {
            distinct.push(row);
            distinct.len() - 1
        })
    };
    let places: Vec<_> = rows.iter().map(&mut place_of).collect();

    let whole = table.window(batch, [zero; 2]);
    let [height, width] = whole.room.map(|room| room.to(Type::U32));
    // Without sharers the order is that of the columns, however wide the loads are.
    let vector = if table.axis == 1 { table.whole_vector } else { 1 };
    let rank = sharers.iter().fold(zero, |rank, &bit| rank * 2 + k.lane() / bit % 2);
    let (stride, loads) = (vector << sharers.len(), (LOADS / distinct.len() as u32).clamp(1, LOADS_OF_A_ROW));
    let totals: Vec<_> = distinct.iter().map(|_| k.variable(ty, 0)).collect();
    k.for_step(0, width, stride * loads, |first| {
        let load_row = |&row: &Value<'k>| {
            let (window, has_row) = (whole.moved([row, first + rank * vector]), is_within(row, height));
            let load = |column: u32| {
                let (address, inside) = (window.address([0, column]), has_row & window.room[1].gt(column));
                let words = k.load_words(Space::Global, address, vector * table.dtype.bytes(), inside);
                Element::split(table.dtype, &words, vector as usize)
            };
            Vec::from_iter((0..loads).flat_map(|index| load(index * stride)))
        };
        let loaded: Vec<_> = distinct.iter().map(load_row).collect();
        for (total, elements) in totals.iter().zip(loaded) {
            total.set(elements.into_iter().fold(total.get(), |sum, it| sum + it.number(table.dtype).to(ty)));
        }
    });
    let join = |sum: Value<'k>, &bit: &u32| sum + k.shuffle(sum, k.lane() ^ bit);
    let sums: Vec<_> = totals.iter().map(|total| sharers.iter().fold(total.get(), join)).collect();
    places.into_iter().map(|place| sums[place]).collect()
}
