//! Deserializers for individual configuration values.

use std::fmt;
use std::marker::PhantomData;
use std::time::Duration;

use bytesize::ByteSize;
use clap::ValueEnum;
use serde::de::value::{SeqAccessDeserializer, StrDeserializer};
use serde::de::{Error, SeqAccess, Visitor};
use serde::{Deserialize, Deserializer};

use crate::duration::parse_duration;

#[derive(Clone, Copy, Debug, PartialEq, ValueEnum)]
pub enum TlsMode {
    Starttls,
    Implicit,
    None,
}

/// An enum variant, deserialized from its case-insensitive name.
#[derive(Clone, Copy)]
pub struct EnumValue<T>(pub T);

impl<'de, T: ValueEnum> Deserialize<'de> for EnumValue<T> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let text = String::deserialize(deserializer)?;
        T::from_str(text.trim(), true).map(EnumValue).map_err(|_| {
            let names = T::value_variants().iter().filter_map(T::to_possible_value);
            let names: Vec<_> = names.map(|name| format!("{:?}", name.get_name())).collect();
            D::Error::custom(format!("{text:?} is not one of {}", names.join(", ")))
        })
    }
}

/// A value deserialized from a string through `FromStr`.
pub struct ParsedValue<T>(pub T);

impl<'de, T: std::str::FromStr<Err: std::fmt::Display>> Deserialize<'de> for ParsedValue<T> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        String::deserialize(deserializer)?
            .parse()
            .map(ParsedValue)
            .map_err(D::Error::custom)
    }
}

/// A non-zero duration, capped at 100 years. "never" deserializes to that cap.
#[derive(Clone, Copy)]
pub struct NonZeroDuration(pub Duration);

impl<'de> Deserialize<'de> for NonZeroDuration {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        const MAX_DURATION: Duration = Duration::from_hours(100 * 365 * 24);
        let build_error = || {
            D::Error::custom(
                "expected a non-zero duration in quotes, such as \"30s\", \"10m\" or \"5d\"",
            )
        };
        let text = String::deserialize(deserializer).map_err(|_| build_error())?;
        if text.trim().eq_ignore_ascii_case("never") {
            return Ok(NonZeroDuration(MAX_DURATION));
        }
        let duration = parse_duration(&text).map_err(D::Error::custom)?;
        if duration.is_zero() {
            Err(build_error())
        } else {
            Ok(NonZeroDuration(duration.min(MAX_DURATION)))
        }
    }
}

/// A message size in bytes, from 1 KB to 1 GB.
#[derive(Clone, Copy)]
pub struct MessageSize(pub u64);

impl<'de> Deserialize<'de> for MessageSize {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let size = ByteSize::deserialize(deserializer).ok().map(|size| size.0);
        let size = size.filter(|size| (1000..=1_000_000_000).contains(size));
        size.map(MessageSize).ok_or_else(|| {
            D::Error::custom("expected a size from \"1KB\" to \"1GB\", such as \"25MB\"")
        })
    }
}

/// A list, which may also be written as a single string without brackets.
#[derive(Clone)]
pub struct OneOrMany<T>(pub Vec<T>);

impl<'de, T: Deserialize<'de>> Deserialize<'de> for OneOrMany<T> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer
            .deserialize_any(ListVisitor(PhantomData, "a list in square brackets"))
            .map(OneOrMany)
    }
}

/// Splits the limits in `text` at semicolons and commas, except at a comma after a digit, as in
/// "1,000/h".
pub fn split_limits(text: &str) -> impl Iterator<Item = &str> {
    let mut previous_char = ' ';
    let is_separator = move |c: char| {
        let is_after_digit = std::mem::replace(&mut previous_char, c).is_ascii_digit();
        c == ';' || c == ',' && !is_after_digit
    };
    text.split(is_separator)
        .map(str::trim)
        .filter(|item| !item.is_empty())
}

/// Deserializes an array of tables, with an error message that explains the `[[table]]` syntax.
pub fn deserialize_tables<'de, D: Deserializer<'de>, T: Deserialize<'de>>(
    deserializer: D,
) -> Result<Vec<T>, D::Error> {
    deserializer.deserialize_any(ListVisitor(
        PhantomData,
        "double brackets around this table's name",
    ))
}

/// Visits a sequence or a single string. The second field describes the expected syntax in errors.
struct ListVisitor<T>(PhantomData<T>, &'static str);

impl<'de, T: Deserialize<'de>> Visitor<'de> for ListVisitor<T> {
    type Value = Vec<T>;

    fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(self.1)
    }

    fn visit_str<E: Error>(self, text: &str) -> Result<Vec<T>, E> {
        Ok(vec![T::deserialize(StrDeserializer::new(text))?])
    }

    fn visit_seq<A: SeqAccess<'de>>(self, items: A) -> Result<Vec<T>, A::Error> {
        Vec::deserialize(SeqAccessDeserializer::new(items))
    }
}
