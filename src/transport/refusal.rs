//! Constructors for a [`Refusal`] that has no retry delay.

use scheduler::{Refusal, RefusalClass, SmtpStage};

/// Builds a refusal that is not attributed to a specific message or recipient.
pub fn build_refusal(stage: SmtpStage, class: RefusalClass, text: String) -> Refusal {
    Refusal {
        stage,
        class,
        retry_after: None,
        is_specific: false,
        text,
    }
}

/// Builds a refusal that one message or recipient caused, which indicates no upstream fault.
pub fn build_specific_refusal(stage: SmtpStage, class: RefusalClass, text: String) -> Refusal {
    Refusal {
        is_specific: true,
        ..build_refusal(stage, class, text)
    }
}
