//! Parsed field values of the form `type/subtype; name=value` (RFC 2045 §5.1).

use mail_parser::{ContentType, HeaderForm, ParsedValue};

/// A field value with a type, an optional subtype and parameters. It owns the parse result, which
/// `mail-parser` exposes only through borrowed views.
pub struct ParameterizedValue<'a>(ParsedValue<'a>);

impl<'a> ParameterizedValue<'a> {
    /// Returns `None` if `value` has no type.
    pub fn from_bytes(value: &'a [u8]) -> Option<Self> {
        let parsed = ParameterizedValue(HeaderForm::ContentType.parse(value));
        parsed.as_content_type().is_some().then_some(parsed)
    }

    /// Returns the lowercase type, such as `text` or `attachment`.
    pub fn get_type(&self) -> &str {
        self.as_content_type().map_or_default(|value| value.ctype())
    }

    /// Returns the lowercase subtype, such as `plain`.
    pub fn get_subtype(&self) -> Option<&str> {
        self.as_content_type()?.subtype()
    }

    /// Returns the decoded value of the parameter `name`.
    pub fn get_parameter(&self, name: &str) -> Option<&str> {
        self.as_content_type()?.attribute(name)
    }

    /// Returns the name and decoded value of each parameter.
    pub fn iter_parameters(&self) -> impl Iterator<Item = (&str, &str)> {
        self.as_content_type()
            .into_iter()
            .flat_map(|value| value.attributes())
    }

    fn as_content_type(&self) -> Option<ContentType<'_>> {
        self.0.value().as_content_type()
    }
}
