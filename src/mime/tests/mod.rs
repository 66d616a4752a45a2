//! Tests of the module's public interface, and their shared helpers.

mod addresses;
mod downgrades;
mod dsns;
mod headers;
mod normalization;
mod properties;

use jiff::Timestamp;
use mail_parser::{Message, MessageParser};

use super::field::{CRLF, has_long_line};
use super::*;

const NO_EXTENSIONS: SmtpExtensions = SmtpExtensions {
    has_8bitmime: false,
    has_smtputf8: false,
};

fn get_fixed_timestamp() -> Timestamp {
    "2027-01-12T10:00:00Z".parse().unwrap()
}

fn build_reception_info() -> ReceptionInfo<'static> {
    ReceptionInfo {
        hostname: "relay.test",
        helo: "client",
        peer: Some([192, 0, 2, 1].into()),
        protocol: "ESMTP",
        queue_id: "Q1",
        timestamp: get_fixed_timestamp(),
        sender: "root",
        message_id: "<Q1@relay.test>",
        sole_recipient: None,
        allows_utf8: false,
        body_charset: Charset::Ascii,
    }
}

fn build_addressing_config() -> AddressingConfig {
    let build_alias = |name: &str, targets: &[&str]| {
        (
            name.into(),
            targets.iter().map(|&target| target.into()).collect(),
        )
    };
    AddressingConfig {
        hostname: "relay.test".into(),
        rewrite: Some(
            toml::from_str("from = 'noreply@example.com'\nkeep = ['*@example.com']").unwrap(),
        ),
        aliases: [
            build_alias("root", &["a@example.net", "b@example.net"]),
            build_alias("postmaster", &["pm@example.net"]),
        ]
        .into(),
        ..AddressingConfig::default()
    }
}

fn decode_utf8(bytes: impl AsRef<[u8]>) -> String {
    String::from_utf8(bytes.as_ref().to_vec()).unwrap()
}

fn parse_message(message: &[u8]) -> Message<'_> {
    MessageParser::new().parse(message).unwrap()
}

fn assert_valid_7bit_message(message: &[u8]) {
    assert!(message.is_ascii() && !has_long_line(message) && message.ends_with(CRLF));
    assert!(
        !decode_utf8(message)
            .replace("\r\n", "")
            .contains(['\r', '\n'])
    );
}

fn repair_long_lines(message: &[u8]) -> Result<Vec<u8>, MessageError> {
    downgrade_message(message, SmtpExtensions::ALL)
}
