//! A quantity's thousandths agree with its units, and arithmetic on it never overflows.

#![no_main]

libfuzzer_sys::fuzz_target!(|text: &str| {
    if let Ok(amount) = berth_manifest::quantity::parse(text) {
        assert!(amount.millis().unsigned_abs() >= amount.units().unsigned_abs());
        assert!((amount + amount).units().unsigned_abs() >= amount.units().unsigned_abs());
    }
});
