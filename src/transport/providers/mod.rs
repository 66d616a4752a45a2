//! The `ProviderApi` implementation for each provider.

mod bird;
mod graph;
mod mailgun;
mod resend;
mod ses;
#[cfg(test)]
mod tests;

pub use bird::BirdApi;
pub use graph::GraphApi;
pub use mailgun::MailgunApi;
pub use resend::ResendApi;
pub use ses::SesApi;

use super::http::api::ProviderApi;
use crate::config::upstream::{self, ApiKind};

pub fn create_provider_api(api_config: &upstream::ApiConfig) -> Box<dyn ProviderApi> {
    let account = api_config.account.clone();
    match api_config.kind {
        ApiKind::Bird => Box::new(BirdApi),
        ApiKind::Resend => Box::new(ResendApi),
        ApiKind::Graph => Box::new(GraphApi { mailbox: account }),
        ApiKind::Ses => Box::new(SesApi),
        ApiKind::Mailgun => Box::new(MailgunApi { domain: account }),
    }
}
