//! Resolves senders, routes and recipients for the scheduler, from the configuration.

use std::sync::Arc;

use scheduler::{
    AddressResolution, AddressResolver, Lane, Message, Recipient, RouteError, SenderId, UpstreamId,
};

use crate::config::Config;

pub struct ConfigAddressResolver {
    pub config: Arc<Config>,
    /// The id of each upstream in `config`, in the same order.
    pub upstream_ids: Vec<UpstreamId>,
}

impl AddressResolver for ConfigAddressResolver {
    fn resolve_sender(&self, message: &Message) -> Option<(SenderId, Lane)> {
        let sender = self.config.senders.find_by_message(message)?;
        Some((sender.id.clone(), sender.highest_lane))
    }

    /// Matches each upstream's `senders` against the `From` address as it will be sent, because
    /// that is the address that providers check.
    fn resolve_route(&self, message: &Message) -> Result<Vec<UpstreamId>, RouteError> {
        let from_address = self
            .config
            .addressing
            .rewrite_sender(&message.header_summary.from);
        let size = message.size + message.delivery_state.encoding_overhead;
        let mut route = Vec::new();
        let mut first_size_error = None;
        for (upstream, id) in self.config.upstreams.iter().zip(&self.upstream_ids) {
            if upstream.is_sender_allowed(&from_address) {
                match upstream.find_size_violation(size, message.header_summary.header_len) {
                    Some(reason) => first_size_error = first_size_error.or(Some(reason)),
                    None => route.push(id.clone()),
                }
            }
        }
        if route.is_empty() {
            return Err(match first_size_error {
                Some(reply) => RouteError::TooLarge { reply },
                None => RouteError::SenderNotAllowed {
                    from_address: from_address.into(),
                },
            });
        }
        Ok(route)
    }

    fn is_redirect_address(&self, address: &str) -> bool {
        self.config.recipients.is_redirect_address(address)
    }

    fn resolve_recipient(&self, recipient: &Recipient) -> AddressResolution {
        let Config {
            addressing,
            recipients,
            ..
        } = &*self.config;
        let address = &recipient.address;
        if !recipient.is_from_alias && addressing.is_local(address) {
            return match addressing.resolve_alias(address) {
                Some(addresses) => AddressResolution::Alias(addresses.into()),
                None => AddressResolution::Refused(
                    "5.1.1 A local name needs an entry under [aliases]".into(),
                ),
            };
        }
        match &recipients.redirect {
            _ if recipients.is_allowed(address) => AddressResolution::Direct,
            Some(redirect) => AddressResolution::Redirect(redirect.clone()),
            None => AddressResolution::Refused(
                "5.7.1 The address is not in `allow` under [recipients]".into(),
            ),
        }
    }
}
