//! The thread's floating-point mode: how it rounds, and whether it flushes subnormals.
//!
//! Other libraries change it, as `torch.set_flush_denormal` does, and only for some threads. A sum would then depend on
//! which thread took its tile.

/// Runs `body` with rounding to nearest even, subnormals kept and no traps, then restores the thread's own mode.
pub fn with_standard_floats<R>(body: impl FnOnce() -> R) -> R {
    struct Restore(register::Bits);
    impl Drop for Restore {
        fn drop(&mut self) {
            register::write(self.0);
        }
    }
    /// The compiler does not know that arithmetic reads the mode, so only a call keeps it between the two writes.
    #[inline(never)]
    fn call<R>(body: impl FnOnce() -> R) -> R {
        std::hint::black_box(body)()
    }

    let own = register::read();
    let _restore = (own & register::CONTROL != register::STANDARD).then(|| {
        register::write(register::STANDARD);
        Restore(own)
    });
    std::hint::black_box(call(body))
}

/// MXCSR.
#[cfg(target_arch = "x86_64")]
mod register {
    use std::arch::asm;

    pub(super) type Bits = u32;
    /// The low six bits only record exceptions.
    pub(super) const CONTROL: Bits = !0x3f;
    pub(super) const STANDARD: Bits = 0x1f80;

    pub(super) fn read() -> Bits {
        let mut bits = 0;
        // SAFETY: it writes the four bytes of `bits`.
        unsafe { asm!("stmxcsr [{}]", in(reg) &raw mut bits, options(nostack, preserves_flags)) };
        bits
    }

    pub(super) fn write(bits: Bits) {
        // SAFETY: the mode is the one that Rust assumes, or the one that the thread came with.
        unsafe { asm!("ldmxcsr [{}]", in(reg) &raw const bits, options(nostack)) };
    }
}

/// FPCR.
#[cfg(target_arch = "aarch64")]
mod register {
    use std::arch::asm;

    pub(super) type Bits = u64;
    pub(super) const CONTROL: Bits = !0;
    pub(super) const STANDARD: Bits = 0;

    pub(super) fn read() -> Bits {
        let bits;
        // SAFETY: any program may read this register.
        unsafe { asm!("mrs {}, fpcr", out(reg) bits, options(nostack, preserves_flags)) };
        bits
    }

    pub(super) fn write(bits: Bits) {
        // SAFETY: the mode is the one that Rust assumes, or the one that the thread came with.
        unsafe { asm!("msr fpcr, {}", in(reg) bits, options(nostack)) };
    }
}

/// Other processors are taken to stay in the standard mode.
#[cfg(not(any(target_arch = "x86_64", target_arch = "aarch64")))]
mod register {
    pub(super) type Bits = u8;
    pub(super) const CONTROL: Bits = !0;
    pub(super) const STANDARD: Bits = 0;

    pub(super) fn read() -> Bits {
        STANDARD
    }

    pub(super) fn write(_: Bits) {}
}
