//! Loads, stores and copies.

use super::register::{Class, Register, list, vector};
use super::{Guard, Writer};
use crate::ir::{Access, TensorCopy, ValueId};
use crate::{Eviction, Space};

fn space(space: Space) -> &'static str {
    match space {
        Space::Global | Space::ReadOnly => "global",
        Space::Shared => "shared",
        Space::Cluster => "shared::cluster",
    }
}

/// The suffix and the operand that move `bytes` bytes in these registers.
fn data(bytes: u32, registers: &[Register]) -> (String, String) {
    match registers {
        [word] => (format!("u{}", 8 * bytes), word.to_string()),
        words => (format!("v{}.b32", words.len()), vector(words)),
    }
}

fn matrices(count: usize, transposed: bool) -> String {
    format!("sync.aligned.m8n8.x{count}{}.shared.b16", if transposed { ".trans" } else { "" })
}

/// The policy that acts as no hint at all, which CUTLASS also passes. With `createpolicy`'s own `evict_normal`, SMs no
/// longer share L2's answers, and a large product takes 30% longer on an H100.
const NO_POLICY: &str = "0x1000000000000000";

impl Writer<'_> {
    pub(super) fn address(&mut self, base: ValueId, offset: i32) -> String {
        match (self.register(base), offset) {
            (base, 0) => format!("[{base}]"),
            (base, _) => format!("[{base}+{offset}]"),
        }
    }

    fn words(&mut self, words: &[ValueId]) -> Vec<Register> {
        words.iter().map(|&word| self.register(word)).collect()
    }

    fn define_all(&mut self, words: &[ValueId]) -> Vec<Register> {
        words.iter().map(|&word| self.define(word)).collect()
    }

    pub(super) fn load(&mut self, access: &Access, results: &[ValueId]) {
        let (address, results) = (self.address(access.address, access.offset), self.define_all(results));
        if self.multiplies_doubles
            && access.space == Space::Shared
            && access.mask.is_none()
            && access.bytes >= 8
        {
            return self.load_doubles(&address, &results);
        }
        let guard = Guard(access.mask.map(|mask| self.register(mask)));
        if access.mask.is_some() {
            results.iter().for_each(|word| ptx!(self, "mov.b32 {word}, 0"));
        }
        let (width, words) = data(access.bytes, &results);
        // ptxas moves a non-coherent load above `griddepcontrol.wait`, where it would race with the previous kernel.
        let path = if access.space == Space::ReadOnly && !self.is_dependent { ".nc" } else { "" };
        ptx!(self, "{guard}ld.{}{path}.{width} {words}, {address}", space(access.space));
    }

    /// Loads `words` from shared memory at `address` as 64-bit elements. Were they loaded as words, ptxas would move each
    /// into its place in the operand of an f64 `mma.sync`, which takes more instructions than all the rest of a K loop.
    fn load_doubles(&mut self, address: &str, words: &[Register]) {
        let doubles: Vec<_> = words.chunks(2).map(|_| self.registers.fresh(Class::B64)).collect();
        match &doubles[..] {
            [double] => ptx!(self, "ld.shared.b64 {double}, {address}"),
            doubles => ptx!(self, "ld.shared.v2.b64 {}, {address}", vector(doubles)),
        }
        for (pair, double) in words.chunks(2).zip(doubles) {
            ptx!(self, "mov.b64 {}, {double}", vector(pair));
        }
    }

    /// Stores `words`, under the mask of `access` if it has one, and else under `guard`. None has both.
    pub(super) fn store(&mut self, guard: Guard, access: &Access, words: &[ValueId]) {
        let address = self.address(access.address, access.offset);
        let guard = access.mask.map_or(guard, |mask| Guard(Some(self.register(mask))));
        let (width, words) = data(access.bytes, &self.words(words));
        ptx!(self, "{guard}st.{}.{width} {address}, {words}", space(access.space));
    }

    pub(super) fn atomic_add(&mut self, access: &Access, addend: ValueId, result: ValueId) {
        let (address, addend) = (self.address(access.address, access.offset), self.operand(addend));
        ptx!(self, "atom.{}.add.u32 {}, {address}, {addend}", space(access.space), self.define(result));
    }

    pub(super) fn load_matrices(
        &mut self,
        base: ValueId,
        offset: i32,
        transposed: bool,
        results: &[ValueId],
    ) {
        let (address, words) = (self.address(base, offset), vector(&self.define_all(results)));
        ptx!(self, "ldmatrix.{} {words}, {address}", matrices(results.len(), transposed));
    }

    pub(super) fn store_matrices(&mut self, base: ValueId, offset: i32, transposed: bool, words: &[ValueId]) {
        let address = self.address(base, offset);
        ptx!(self, "stmatrix.{} {address}, {}", matrices(words.len(), transposed), self.vector(words));
    }

    pub(super) fn copy_async(&mut self, guard: Guard, shared: &Access, global: &Access, valid: ValueId) {
        let [to, from] = [shared, global].map(|access| self.address(access.address, access.offset));
        let bytes = shared.bytes;
        // Only whole 16-byte copies can bypass the first-level cache.
        let caching = if bytes == 16 { "cg" } else { "ca" };
        let whole = self.kernel.constant(valid) == Some(bytes.into());
        let valid = if whole { String::new() } else { format!(", {}", self.register(valid)) };
        ptx!(self, "{guard}cp.async.{caching}.shared.global {to}, {from}, {bytes}{valid}");
    }

    pub(super) fn store_async(&mut self, address: ValueId, barrier: ValueId, words: &[ValueId]) {
        self.require_version(81);
        let [address, barrier] = [address, barrier].map(|address| self.address(address, 0));
        let (width, words) = data(4, &self.words(words));
        ptx!(
            self,
            "st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.{width} {address}, {words}, {barrier}"
        );
    }

    pub(super) fn map(&self, parameter: usize) -> Register {
        self.maps[parameter].expect("the builder makes handles only to tensor maps")
    }

    pub(super) fn tensor_load(&mut self, copy: &TensorCopy, barrier: ValueId, multicast: Option<ValueId>) {
        // Where PTX can say that the destination is this block's, saying so spares a check at run time.
        let space = if self.sm >= 100 && multicast.is_none() { "cta" } else { "cluster" };
        let mut form = format!("shared::{space}.global.mbarrier::complete_tx::bytes");
        let mut operands =
            vec![self.address(copy.shared, 0), self.tensor_box(copy), self.address(barrier, 0)];
        if let Some(ranks) = multicast {
            let ranks = self.register(ranks);
            form += ".multicast::cluster";
            operands.push(self.compute(Class::B16, "cvt.u16.u32", &[&ranks]).to_string());
        }
        self.tensor_copy(copy, &form, &operands);
    }

    pub(super) fn tensor_store(&mut self, copy: &TensorCopy) {
        let operands = [self.tensor_box(copy), self.address(copy.shared, 0)];
        self.tensor_copy(copy, "global.shared::cta.bulk_group", &operands);
    }

    pub(super) fn prefetch_box(&mut self, map: usize, coordinates: &[ValueId], policy: Option<ValueId>) {
        let (axes, map, at) = (coordinates.len(), self.map(map), self.vector(coordinates));
        self.with_policy(
            &format!("cp.async.bulk.prefetch.tensor.{axes}d.L2.global"),
            format!("[{map}, {at}]"),
            policy,
        );
    }

    fn tensor_box(&mut self, copy: &TensorCopy) -> String {
        format!("[{}, {}]", self.map(copy.map), self.vector(&copy.coordinates))
    }

    fn tensor_copy(&mut self, copy: &TensorCopy, form: &str, operands: &[String]) {
        let opcode = format!("cp.async.bulk.tensor.{}d.{form}", copy.coordinates.len());
        self.with_policy(&opcode, list(operands), copy.policy);
    }

    fn with_policy(&mut self, opcode: &str, operands: String, policy: Option<ValueId>) {
        match policy.map(|policy| self.register(policy)) {
            Some(policy) => ptx!(self, "{opcode}.L2::cache_hint {operands}, {policy}"),
            None => ptx!(self, "{opcode} {operands}"),
        }
    }

    pub(super) fn cache_policy(&mut self, eviction: ValueId, result: ValueId) {
        let eviction = self.register(eviction);
        let [first, last] = ["first", "last"].map(|priority| {
            self.compute(Class::B64, &format!("createpolicy.fractional.L2::evict_{priority}.b64"), &[&"1.0"])
        });
        let [is_first, is_last] = [Eviction::First, Eviction::Last]
            .map(|number| self.compute(Class::Pred, "setp.eq.u32", &[&eviction, &(number as u32)]));
        let other = self.compute(Class::B64, "selp.b64", &[&last, &NO_POLICY, &is_last]);
        ptx!(self, "selp.b64 {}, {first}, {other}, {is_first}", self.define(result));
    }
}
