//! Builds the refusals of the HTTP transport, whose text may come from a server or a library.

use scheduler::{Refusal, RefusalClass, SmtpStage};

use crate::mime::sanitize_line;
use crate::transport::refusal::build_refusal;

/// Maximum length of the text in a submission result.
pub const MAX_TEXT_LENGTH: usize = 500;

/// Builds a refusal whose `text` is reduced to one line of at most `MAX_TEXT_LENGTH`.
pub fn build_sanitized_refusal(stage: SmtpStage, class: RefusalClass, text: &str) -> Refusal {
    build_refusal(stage, class, sanitize_line(text, MAX_TEXT_LENGTH))
}

/// Builds a refusal for a configuration error that prevents any request.
pub fn build_configuration_refusal(description: &str) -> Refusal {
    build_sanitized_refusal(SmtpStage::Connect, RefusalClass::Account, description)
}

/// Builds a refusal for a credential error that an operator must fix.
pub fn build_account_refusal(description: impl ToString) -> Refusal {
    build_sanitized_refusal(
        SmtpStage::Auth,
        RefusalClass::Account,
        &description.to_string(),
    )
}
