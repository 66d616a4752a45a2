//! Queues the bounce (DSN) for a failed message. A crash can lose a bounce but cannot duplicate
//! one.

use std::sync::Arc;

use anyhow::{Context, Result};
use scheduler::{Message, MessageId};
use tracing::{info, warn};

use crate::config::Config;
use crate::intake::{self, Enqueuer};
use crate::storage::MessageStore;

/// Queues a bounce for `failed_message` that also summarizes `other_message_count` failed
/// messages, and logs the result.
pub async fn send_bounce(
    failed_message: Arc<Message>,
    other_message_count: u64,
    store: Arc<MessageStore>,
    enqueuer: Arc<Enqueuer>,
    config: Arc<Config>,
) {
    let id = failed_message.id;
    match enqueue_bounce(
        &failed_message,
        other_message_count,
        &store,
        &enqueuer,
        &config,
    )
    .await
    {
        Ok(bounce_id) => info!(%id, notice = %bounce_id, "failure notice written"),
        Err(reason) => warn!(%id, reason = reason.to_string(), "no failure notice"),
    }
}

async fn enqueue_bounce(
    failed_message: &Message,
    other_message_count: u64,
    store: &MessageStore,
    enqueuer: &Enqueuer,
    config: &Config,
) -> Result<MessageId> {
    let mut content = store
        .open_content(failed_message.id)?
        .context("the message has been deleted")?;
    let header = content.read_chunk(failed_message.header_summary.header_len)?;
    let (dsn, content) = intake::build_bounce(
        enqueuer,
        config,
        failed_message,
        other_message_count,
        &header,
    )?;
    let mut message_buffer = enqueuer.create_message_buffer();
    message_buffer.append_bytes(&content)?;
    let id = dsn.id;
    enqueuer
        .enqueue_message(dsn, message_buffer, config)
        .await?;
    Ok(id)
}
