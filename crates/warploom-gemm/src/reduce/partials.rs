//! Stream-K's reduction: a helper's accumulators pass through scratch memory to the block that owns their tile.
//!
//! Each warp hands its own over, lane for lane, to the same warp of the owner. So no block's warps wait for each other,
//! and the accumulators' layout does not matter. The owner adds its helpers' sums in the order of K.

use warploom_core::{DType, Result};
use warploom_kernel::{Builder, Space, Type, Value};

use crate::math::gcd;
use crate::mma::{Mma, MmaSpec};
use crate::plan::Plan;
use crate::problem::{Gemm, Scratch, Tensor};
use crate::schedule::Cluster;
use crate::tile::View;

/// Room for the partial sums of a launch.
#[derive(Clone, Debug)]
pub(crate) struct PartialsSpec {
    /// A row for each warp of each sum: its lanes' words in vectors, and then its signal.
    rows: Tensor,
    warps: u32,
    dtype: DType,
    /// The words of a lane.
    words: u32,
}

impl PartialsSpec {
    /// Takes the room from `scratch`, for the kernel of `plan` that multiplies `gemm` by `mma` and hands that many
    /// `sums` over.
    pub(crate) fn new(
        gemm: &Gemm,
        plan: &Plan,
        mma: &MmaSpec,
        sums: u32,
        lanes: u32,
        scratch: &mut Scratch,
    ) -> Result<Self> {
        let (warps, words) =
            (plan.consumer_warps(), mma.tile.accumulator_registers >> u32::from(mma.widens()));
        let size = [sums * plan.cluster() * warps, words * lanes + 2].map(u64::from);
        Ok(Self {
            rows: scratch.take("partials", DType::U32, &[], size, 1)?,
            warps,
            dtype: gemm.accumulator_type(),
            words,
        })
    }
}

/// One warp's part in the reduction.
pub(crate) struct Partials<'a, 'k> {
    k: &'k Builder,
    spec: &'k PartialsSpec,
    rows: View<'k>,
    cluster: Cluster<'k>,
    mma: &'a Mma<'k>,
}

impl<'a, 'k> Partials<'a, 'k> {
    pub(crate) fn new(spec: &'k PartialsSpec, cluster: Cluster<'k>, mma: &'a Mma<'k>) -> Self {
        Self { k: mma.warp.k, spec, rows: View::new(mma.warp.k, &spec.rows), cluster, mma }
    }

    /// Writes the accumulators out as number `sum`. Here and in [`Self::take`], the multiplies must be complete.
    pub(crate) fn give(&self, sum: Value<'k>) {
        let words: Vec<_> = self.mma.sums().into_iter().flat_map(Value::to_words).collect();
        for (address, vector) in self.addresses(sum).0.zip(words.chunks(self.vector_words() as usize)) {
            self.k.store_words(Space::Global, address, 4 * self.vector_words(), vector, true);
        }
    }

    /// Tells their owners that the half-open range of `sums` has been given. They need none sooner, and each time that a
    /// warp signals, it waits for its stores to reach L2.
    pub(crate) fn announce(&self, sums: [Value<'k>; 2]) {
        let k = self.k;
        k.warp_barrier();
        k.for_step(sums[0] + k.lane(), sums[1], k.warp_size(), |sum| k.signal(self.addresses(sum).1));
    }

    /// Waits for each of the half-open range of `sums`, and adds it to the accumulators.
    pub(crate) fn take(&self, sums: [Value<'k>; 2]) {
        self.k.for_range(sums[0], sums[1], |sum| self.mma.add_to_sums(&self.awaited(sum)));
    }

    /// Waits for number `sum`, and makes it the accumulators.
    pub(crate) fn resume(&self, sum: Value<'k>) {
        self.mma.set_sums(self.awaited(sum).into_iter());
    }

    /// This lane's share of number `sum`, once it has been announced.
    fn awaited(&self, sum: Value<'k>) -> Vec<Value<'k>> {
        let (&Self { k, spec: &PartialsSpec { dtype, words, .. }, .. }, (vectors, signal)) =
            (self, self.addresses(sum));
        k.await_signal(signal);
        let load = |address| k.load_words(Space::Global, address, 4 * self.vector_words(), true);
        k.unpack(dtype, &Vec::from_iter(vectors.flat_map(load)), 4 * words / dtype.bytes())
    }

    fn vector_words(&self) -> u32 {
        gcd(self.spec.words, 4)
    }

    /// The addresses of this lane's vectors of partial sum number `sum`, and of this warp's signal that they are there.
    fn addresses(&self, sum: Value<'k>) -> (impl Iterator<Item = Value<'k>>, Value<'k>) {
        let (&Self { k, spec, cluster, .. }, lanes, bytes) =
            (self, self.k.warp_size(), 4 * self.vector_words());
        let row = (sum * cluster.sharers() + cluster.rank) * spec.warps + self.mma.warp.index;
        let start = self.rows.window(&[], [row, k.constant(Type::U32, 0)]).address([0, 0]);
        let first = start + (k.lane() * bytes).to(Type::I64);
        let vectors = (0..4 * spec.words / bytes).map(move |vector| first + vector * lanes * bytes);
        (vectors, start + 4 * spec.words * lanes)
    }
}
