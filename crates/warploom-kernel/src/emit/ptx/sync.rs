//! Barriers, and exchanges between lanes.

use super::register::Class;
use super::{Guard, Writer};
use crate::ir::{RAISED, ValueId};

impl Writer<'_> {
    pub(super) fn shuffle(&mut self, value: ValueId, lane: ValueId, result: ValueId) {
        let (value, lane) = (self.register(value), self.operand(lane));
        ptx!(self, "shfl.sync.idx.b32 {}, {value}, {lane}, 31, -1", self.define(result));
    }

    /// Writes `barrier` and not `bar`, which promises that all threads wait at one instruction. Producers and consumers
    /// reach a named barrier from their own code.
    pub(super) fn named_barrier(&mut self, id: ValueId, threads: u32, wait: bool) {
        ptx!(self, "barrier.{} {}, {threads}", if wait { "sync" } else { "arrive" }, self.operand(id));
    }

    pub(super) fn init_barrier(&mut self, barrier: ValueId, arrivals: ValueId) {
        let arrivals = self.operand(arrivals);
        ptx!(self, "mbarrier.init.shared::cta.b64 {}, {arrivals}", self.address(barrier, 0));
    }

    /// A remote arrival keeps the default scope of one block. `.release.cluster` would add a fence that costs a
    /// pipelined loop a third of its speed, and giving back a buffer that has been read needs none.
    pub(super) fn arrive(&mut self, guard: Guard, barrier: ValueId, bytes: Option<ValueId>, remote: bool) {
        let (barrier, space) = (self.address(barrier, 0), if remote { "cluster" } else { "cta" });
        match bytes.map(|bytes| self.operand(bytes)) {
            Some(bytes) => {
                ptx!(self, "{guard}mbarrier.arrive.expect_tx.shared::{space}.b64 _, {barrier}, {bytes}")
            }
            None => ptx!(self, "{guard}mbarrier.arrive.shared::{space}.b64 _, {barrier}"),
        }
    }

    pub(super) fn signal(&mut self, address: ValueId) {
        ptx!(self, "st.release.gpu.global.b64 {}, {RAISED:#x}", self.address(address, 0));
    }

    /// Spins on the signal at `address`, and then lowers it. The vote shows ptxas that the lanes stay together, without
    /// which it would keep nothing in uniform registers.
    pub(super) fn await_signal(&mut self, address: ValueId) {
        let (signal, retry) = (self.address(address, 0), self.label());
        self.place(retry);
        let bits = self.compute(Class::B64, "ld.acquire.gpu.global.b64", &[&signal]);
        let is_raised = self.compute(Class::Pred, "setp.eq.b64", &[&bits, &format!("{RAISED:#x}")]);
        let all_see_it = self.compute(Class::Pred, "vote.sync.all.pred", &[&is_raised, &-1]);
        ptx!(self, "@!{all_see_it} bra.uni {retry}");
        ptx!(self, "st.relaxed.gpu.global.b64 {signal}, 0");
    }

    /// `nanosleep` may take twice as long as it is asked to, so the thread sleeps in short naps.
    pub(super) fn sleep_until(&mut self, due: ValueId) {
        let (due, retry) = (self.operand(due), self.label());
        self.place(retry);
        let now = self.compute(Class::B32, "mov.u32", &[&"%clock"]);
        let left = self.compute(Class::B32, "sub.s32", &[&due, &now]);
        let is_early = self.compute(Class::Pred, "setp.gt.s32", &[&left, &0]);
        ptx!(self, "@{is_early} nanosleep.u32 40");
        ptx!(self, "@{is_early} bra {retry}");
    }

    pub(super) fn wait_barrier(&mut self, barrier: ValueId, parity: ValueId, cluster_scope: bool) {
        let (barrier, parity, retry) = (self.address(barrier, 0), self.operand(parity), self.label());
        self.place(retry);
        let scope = if cluster_scope { ".acquire.cluster" } else { "" };
        let opcode = format!("mbarrier.try_wait.parity{scope}.shared::cta.b64");
        let over = self.compute(Class::Pred, &opcode, &[&barrier, &parity]);
        ptx!(self, "@!{over} bra {retry}");
    }
}
