//! Quantities.

use berth_manifest::quantity::{QuantityError, parse};

/// Expects units and thousandths.
#[track_caller]
fn check(text: &str, expected: Result<(i64, i64), QuantityError>) {
    assert_eq!(parse(text).map(|amount| (amount.units(), amount.millis())), expected, "{text}");
}

#[test]
fn every_suffix_scales() {
    for (power, (decimal, binary)) in (1..)
        .zip(["k", "M", "G", "T", "P", "E"].into_iter().zip(["Ki", "Mi", "Gi", "Ti", "Pi", "Ei"]))
    {
        for (suffix, units) in [(decimal, 1000_i64.pow(power)), (binary, 1024_i64.pow(power))] {
            check(&format!("1{suffix}"), Ok((units, units.saturating_mul(1000))));
        }
    }
    for text in ["2", "+2", "2.", "2000m", "2000000u", "2000000000n", "0.2e1", "20E-1", ".002k"] {
        check(text, Ok((2, 2000)));
    }
}

#[test]
fn fractions_round_away_from_zero() {
    check("0", Ok((0, 0)));
    check("1.1Ki", Ok((1127, 1_126_400)));
    check("-1.5", Ok((-2, -1500)));
    check("1n", Ok((1, 1)));
    check("1e-99999999999", Ok((1, 1)));
    check(&format!("1.{}1", "0".repeat(60)), Ok((2, 1001)));
}

#[test]
fn large_amounts_are_exact_then_saturate() {
    check("9223372036854775806", Ok((i64::MAX - 1, i64::MAX)));
    for text in ["8Ei", "1e19", "1e99999999999", &"9".repeat(60)] {
        check(text, Ok((i64::MAX, i64::MAX)));
    }
    check("0e99999999999", Ok((0, 0)));
}

#[test]
fn malformed_text_is_refused() {
    for text in ["", "Mi", ".", "--1"] {
        check(text, Err(QuantityError::Number));
    }
    for text in ["1K", "1mi", "1 Mi", "1GB", "1e", "1e1.5", "1.2.3", "1,5", "1e3Ki"] {
        check(text, Err(QuantityError::Suffix));
    }
}

#[test]
fn amounts_add_and_compare_across_suffixes() {
    let amount = |text| parse(text).unwrap();
    assert_eq!(amount("0.1") + amount("200m"), amount("3e-1"));
    assert_eq!(amount("7Ei") + amount("7Ei"), amount("1e30"));
    assert!(amount("1G") < amount("1Gi"));
}
