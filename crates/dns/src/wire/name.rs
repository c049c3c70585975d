//! Domain names.

use std::fmt;
use std::str::FromStr;

const LONGEST_LABEL: usize = 63;

/// Without the root's zero byte.
const LONGEST_NAME: usize = 254;

/// An absolute name, as uncompressed labels that each follow their length. Equality minds case.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Name(Vec<u8>);

impl Name {
    pub(crate) fn labels(&self) -> impl Iterator<Item = &[u8]> {
        let mut rest = self.0.as_slice();
        std::iter::from_fn(move || {
            let (&length, tail) = rest.split_first()?;
            let (label, tail) = tail.split_at(length.into());
            rest = tail;
            Some(label)
        })
    }

    pub(crate) fn as_bytes(&self) -> &[u8] {
        &self.0
    }

    /// No length is as large as a capital letter, so the lengths come through unchanged.
    pub(crate) fn to_lowercase(&self) -> Self {
        Self(self.0.to_ascii_lowercase())
    }

    /// `labels` in front of this name, unless DNS cannot carry that.
    pub(crate) fn child<'a>(&self, labels: impl IntoIterator<Item = &'a str>) -> Option<Self> {
        let mut child = Self::default();
        labels.into_iter().try_for_each(|label| child.push(label.as_bytes()))?;
        self.labels().try_for_each(|label| child.push(label))?;
        Some(child)
    }

    /// The labels in front of `parent`, if the name is that or lies beneath it.
    pub(crate) fn beneath(&self, parent: &Self) -> Option<Vec<&[u8]>> {
        let mut labels: Vec<_> = self.labels().collect();
        let own = labels.len().checked_sub(parent.labels().count())?;
        let is_beneath = labels.drain(own..).eq(parent.labels());
        is_beneath.then_some(labels)
    }

    pub(super) fn push(&mut self, label: &[u8]) -> Option<()> {
        let fits = self.0.len() + 1 + label.len() <= LONGEST_NAME;
        if !fits || !(1..=LONGEST_LABEL).contains(&label.len()) {
            return None;
        }
        self.0.push(u8::try_from(label.len()).ok()?);
        self.0.extend_from_slice(label);
        Some(())
    }

    /// The name as a record's data holds it.
    pub(crate) fn to_data(&self) -> Vec<u8> {
        [self.as_bytes(), &[0]].concat()
    }
}

impl FromStr for Name {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let is_plain = |byte: u8| byte.is_ascii_alphanumeric() || b"-_.".contains(&byte);
        let labels = text.strip_suffix('.').unwrap_or(text).split('.');
        (Self::default().child(labels).filter(|_| text.bytes().all(is_plain))).ok_or(
            "a domain name is labels of 1 to 63 letters, digits and hyphens with dots between, \
             and at most 253 characters",
        )
    }
}

/// Without the final dot.
impl fmt::Display for Name {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for (index, label) in self.labels().enumerate() {
            write!(f, "{}{}", if index > 0 { "." } else { "" }, label.escape_ascii())?;
        }
        Ok(())
    }
}
