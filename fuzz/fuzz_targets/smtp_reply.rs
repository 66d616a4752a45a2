//! Parses and classifies a provider's negative SMTP reply.
#![no_main]

use jiff::Timestamp;
use scheduler::SmtpStage;
use smtp_pacer::transport::reply_classifier::parse_refusal;
use smtp_pacer::transport::smtp::SmtpReply;

const STAGES: [SmtpStage; 6] = [
    SmtpStage::Connect,
    SmtpStage::Auth,
    SmtpStage::Mail,
    SmtpStage::Rcpt,
    SmtpStage::Data,
    SmtpStage::End,
];

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let [stage, code, wire @ ..] = bytes else {
        return;
    };
    let reply = SmtpReply::from_wire(400 + u16::from(*code) % 200, wire);
    assert!(!reply.text.contains(char::is_control));
    let stage = STAGES[usize::from(*stage) % STAGES.len()];
    let now = Timestamp::constant(1_800_000_000, 0);
    parse_refusal(stage, &reply.text, ["a@example.net"], &[], now);
});
