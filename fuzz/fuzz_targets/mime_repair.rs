//! Passes a message through intake, and downgrades it for an upstream with no SMTP extensions.
#![no_main]

use std::io::Read;
use std::sync::LazyLock;

use scheduler::Recipient;
use smtp_pacer::components::RelayComponents;
use smtp_pacer::config::Config;
use smtp_pacer::intake::{Envelope, Intake, MessageOrigin};
use smtp_pacer::mime::{
    MAX_LINE_LEN, MessageHeader, SmtpExtensions, downgrade_message, split_lines,
};
use tempfile::TempDir;
use tokio::runtime::{Builder, Runtime};

const CONFIG: &str = r#"
spool = "spool"
hostname = "relay.example.com"
rewrite = { from = "noreply@example.com" }
aliases = { root = ["ops@example.net"] }
sender = [{ name = "news", from = ["n*"], may_send_as = ["*@b"] }]
upstream = [{ address = "smtp.example.com:587" }]
"#;

struct Fixture {
    runtime: Runtime,
    config: Config,
    intake: Intake,
    _directory: TempDir,
}

static FIXTURE: LazyLock<Fixture> = LazyLock::new(|| {
    let directory = TempDir::new().unwrap();
    let runtime = Builder::new_current_thread().enable_all().build().unwrap();
    let config = Config::from_toml(CONFIG, &directory.path().join("config.toml")).unwrap();
    let (components, _) = runtime
        .block_on(async { RelayComponents::open_spool(&config) })
        .unwrap();
    Fixture {
        runtime,
        config,
        intake: Intake::new(components.enqueuer),
        _directory: directory,
    }
});

fn assert_valid_message(content: &[u8]) {
    for line in split_lines(content) {
        let text = line.strip_suffix(b"\r\n").unwrap();
        assert!(text.len() <= MAX_LINE_LEN && !text.contains(&b'\r'));
    }
    let header = MessageHeader::parse_stored_header(content);
    assert!(header.has_field("From") && header.has_field("Date") && !header.has_field("Bcc"));
}

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    // Up to 5 tildes expand to 490 bytes each, because mutation rarely generates a long word.
    let words: Vec<_> = bytes.splitn(6, |&byte| byte == b'~').collect();
    let content = words.join(&[b'a'; 490][..]);
    MessageHeader::parse_stored_header(&content).list_recipients();

    let envelope = Envelope {
        sender: "root".into(),
        recipients: vec![Recipient::new("root".into())],
        requests_smtputf8: bytes.len().is_multiple_of(4),
    };
    let Fixture {
        runtime,
        config,
        intake,
        ..
    } = &*FIXTURE;
    let origin = MessageOrigin::default();
    let (message, buffer) =
        match runtime.block_on(intake.prepare_message(content, envelope, &origin, config)) {
            Ok(prepared) => prepared,
            Err(error) => {
                let reason = error.to_string();
                return assert!(reason.is_ascii() && !reason.contains(char::is_control));
            }
        };
    let mut stored = Vec::new();
    buffer
        .into_reader()
        .unwrap()
        .read_to_end(&mut stored)
        .unwrap();
    assert_valid_message(&stored);
    let header = MessageHeader::parse_stored_header(&stored);
    assert_eq!(message.size, stored.len() as u64);
    assert_eq!(message.header_summary.header_len, header.get_consumed_len());
    assert_eq!(message.header_summary.is_8bit, !stored.is_ascii());
    header.rewrite_addresses(&config.addressing, &["root"]);

    let extensions = SmtpExtensions {
        has_8bitmime: false,
        has_smtputf8: false,
    };
    if let Ok(downgraded) = downgrade_message(&stored, extensions) {
        assert!(downgraded.is_ascii());
        assert_valid_message(&downgraded);
    }
});
