//! Kubernetes quantities, such as `250m`, `1.5Gi` and `12e6`, without floating point.

use std::iter::Sum;
use std::num::IntErrorKind;
use std::ops::Add;

const UNIT: i128 = 1_000_000_000;
const MILLI: i128 = UNIT / 1000;
const LARGEST: i128 = i64::MAX as i128 * UNIT;

/// Each is a thousand times the one before, starting from 10⁻⁹.
const DECIMAL: [&str; 10] = ["n", "u", "m", "", "k", "M", "G", "T", "P", "E"];
/// Each is 1024 times the one before, starting from 1.
const BINARY: [&str; 7] = ["", "Ki", "Mi", "Gi", "Ti", "Pi", "Ei"];

/// An amount of some resource, exact to a billionth. It saturates at `i64::MAX` units.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Amount {
    nanos: i128,
}

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum QuantityError {
    #[error("it must start with a number, as in 500m, 2 or 128Mi")]
    Number,
    #[error("the suffix must be one of n, u, m, k, M, G, T, P, E, Ki, Mi, Gi, Ti, Pi, Ei")]
    Suffix,
}

/// Reads a quantity. Anything finer than a billionth is rounded away from zero.
pub fn parse(text: &str) -> Result<Amount, QuantityError> {
    parse_with_notation(text).map(|(amount, _)| amount)
}

impl Amount {
    pub const ZERO: Self = Self { nanos: 0 };

    /// Whole units, such as bytes or CPUs, rounded away from zero.
    pub fn units(self) -> i64 {
        self.count(UNIT)
    }

    /// Thousandths of a unit, rounded away from zero.
    pub fn millis(self) -> i64 {
        self.count(MILLI)
    }

    pub(crate) fn is_whole(self) -> bool {
        self.nanos % UNIT == 0
    }

    /// The API server keeps requests and limits no finer than this.
    pub(crate) fn rounded_to_millis(self) -> Self {
        Self::new(self.steps(MILLI) * MILLI)
    }

    /// The form that the API server stores: no fraction, and the largest suffix that allows.
    pub(crate) fn canonical(self, notation: Notation) -> String {
        if self == Self::ZERO {
            return "0".to_owned();
        }
        if notation == Notation::Binary && self.is_whole() && self.nanos.abs() >= 1024 * UNIT {
            let (number, power) = factor(self.nanos / UNIT, 1024);
            return format!("{number}{}", BINARY[power]);
        }
        let (number, power) = factor(self.nanos, 1000);
        match notation {
            Notation::Exponent if power < 3 => format!("{number}e-{}", 9 - 3 * power),
            Notation::Exponent if power > 3 => format!("{number}e{}", 3 * power - 9),
            _ => format!("{number}{}", DECIMAL[power]),
        }
    }

    fn new(nanos: i128) -> Self {
        Self { nanos: nanos.clamp(-LARGEST, LARGEST) }
    }

    fn steps(self, step: i128) -> i128 {
        self.nanos / step + (self.nanos % step).signum()
    }

    fn count(self, step: i128) -> i64 {
        self.steps(step).try_into().unwrap_or(if self.nanos < 0 { i64::MIN } else { i64::MAX })
    }
}

impl Add for Amount {
    type Output = Self;

    fn add(self, other: Self) -> Self {
        Self::new(self.nanos + other.nanos)
    }
}

impl Sum for Amount {
    fn sum<I: Iterator<Item = Self>>(amounts: I) -> Self {
        amounts.fold(Self::ZERO, Add::add)
    }
}

/// The family of a quantity's suffix, which its canonical form keeps.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Notation {
    Decimal,
    Binary,
    Exponent,
}

pub(crate) fn parse_with_notation(text: &str) -> Result<(Amount, Notation), QuantityError> {
    let text = text.trim();
    let (whole, rest) = split_digits(text.strip_prefix(['+', '-']).unwrap_or(text));
    let (fraction, suffix) = rest.strip_prefix('.').map_or(("", rest), split_digits);
    if whole.is_empty() && fraction.is_empty() {
        return Err(QuantityError::Number);
    }
    // Decimal digits, least significant first: there may be more than any integer type holds.
    let mut digits: Vec<u8> =
        whole.bytes().chain(fraction.bytes()).rev().map(|digit| digit - b'0').collect();

    let decimal = (-9..).step_by(3).zip(DECIMAL).find(|(_, known)| *known == suffix);
    let (notation, exponent) = if let Some((exponent, _)) = decimal {
        (Notation::Decimal, exponent)
    } else if let Some(power) = BINARY.iter().position(|known| *known == suffix) {
        (0..power).for_each(|_| multiply(&mut digits, 1024));
        (Notation::Binary, 0)
    } else {
        (Notation::Exponent, exponent(suffix)?)
    };
    let places = i64::try_from(fraction.len()).map_err(|_| QuantityError::Number)?;
    let nanos = shift(&digits, i64::from(exponent) + 9 - places);
    Ok((Amount::new(if text.starts_with('-') { -nanos } else { nanos }), notation))
}

fn split_digits(text: &str) -> (&str, &str) {
    text.split_at(text.bytes().take_while(u8::is_ascii_digit).count())
}

fn exponent(suffix: &str) -> Result<i32, QuantityError> {
    let digits = suffix.strip_prefix(['e', 'E']).ok_or(QuantityError::Suffix)?;
    digits.parse::<i32>().or_else(|error| match error.kind() {
        IntErrorKind::PosOverflow => Ok(i32::MAX),
        IntErrorKind::NegOverflow => Ok(i32::MIN),
        _ => Err(QuantityError::Suffix),
    })
}

fn multiply(digits: &mut Vec<u8>, factor: u32) {
    let mut carry = 0;
    for digit in digits.iter_mut() {
        carry += u32::from(*digit) * factor;
        *digit = (carry % 10) as u8;
        carry /= 10;
    }
    while carry > 0 {
        digits.push((carry % 10) as u8);
        carry /= 10;
    }
}

/// `digits` times ten to the `exponent`, rounded up and saturating.
fn shift(digits: &[u8], exponent: i64) -> i128 {
    let cut = usize::try_from(-exponent).unwrap_or(0).min(digits.len());
    let (dropped, kept) = digits.split_at(cut);
    let append = |sum: i128, digit: &u8| sum.saturating_mul(10).saturating_add((*digit).into());
    let scale = 10_i128.saturating_pow(exponent.max(0).try_into().unwrap_or(u32::MAX));
    let rounding = i128::from(dropped.iter().any(|&digit| digit != 0));
    kept.iter().rev().fold(0, append).saturating_mul(scale).saturating_add(rounding)
}

/// Divides a non-zero `number` by `base` for as long as that is exact, and counts the times.
fn factor(mut number: i128, base: i128) -> (i128, usize) {
    let mut power = 0;
    while number % base == 0 {
        number /= base;
        power += 1;
    }
    (number, power)
}
