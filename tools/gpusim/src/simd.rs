//! Vector instructions, chosen at run time.

/// Runs `work` compiled for AVX2 and FMA where the CPU has them. Only code inlined into it gains.
#[inline(always)]
pub fn vectorised<R>(work: impl FnOnce() -> R) -> R {
    #[cfg(target_arch = "x86_64")]
    if is_x86_feature_detected!("avx2") && is_x86_feature_detected!("fma") {
        #[target_feature(enable = "avx2,fma")]
        fn with_avx2<R>(work: impl FnOnce() -> R) -> R {
            work()
        }
        // SAFETY: both features were just detected.
        return unsafe { with_avx2(work) };
    }
    work()
}
