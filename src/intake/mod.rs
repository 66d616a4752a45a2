//! Validates, repairs and classifies a message from any source. It does not depend on the SMTP
//! server.
//!
//! The result is a [`Message`] and its content, ready for the queue. A message is not durable until
//! the queue has stored it, and nothing persists if it is discarded before then.

mod admission;
mod bounce;
mod enqueuer;
mod envelope;
mod error;
mod incoming_message;

use std::io::{self, Read};
use std::sync::Arc;

use scheduler::{Message, MessageId};
use spool::MessageBuffer;
use tokio::sync::Semaphore;
use tokio::task::spawn_blocking;

use crate::config::Config;
use crate::mime::{SmtpExtensions, allocate_message_buffer, downgrade_message_in_chunks};

pub use bounce::build_bounce;
pub use enqueuer::{AcceptedEventReceiver, Enqueuer};
pub use envelope::{Envelope, MessageOrigin, normalize_sender};
pub use error::IntakeError;
pub use incoming_message::IncomingMessage;

/// Maximum total size in bytes of the messages under repair, each of which is held in memory. A
/// larger message is repaired exclusively.
const MAX_CONCURRENT_REPAIR_BYTES: u32 = 16 << 20;

/// The entry point through which incoming messages reach the queue.
pub struct Intake {
    enqueuer: Arc<Enqueuer>,
    repair_permits: Semaphore,
}

impl Intake {
    pub fn new(enqueuer: Arc<Enqueuer>) -> Intake {
        Intake {
            enqueuer,
            repair_permits: Semaphore::new(MAX_CONCURRENT_REPAIR_BYTES as usize),
        }
    }

    /// Returns an empty buffer for the content of a new message.
    pub fn begin_message(&self) -> IncomingMessage {
        IncomingMessage::new(self.enqueuer.create_message_buffer())
    }

    /// Rejects the messages whose repair has not started, so that a shutdown does not wait for
    /// them.
    pub fn stop_repairs(&self) {
        self.repair_permits.close();
    }

    /// Validates `incoming` and adds it to the queue. The message is durable when this returns its
    /// id. The future is not cancellation safe, and must be awaited to completion.
    pub async fn store_message(
        &self,
        incoming: IncomingMessage,
        envelope: Envelope,
        origin: &MessageOrigin,
        config: &Config,
    ) -> Result<MessageId, IntakeError> {
        let (message, buffer) = self
            .finalize_message(incoming, envelope, origin, config)
            .await?;
        let id = message.id;
        self.enqueuer
            .enqueue_message(message, buffer, config)
            .await?;
        Ok(id)
    }

    /// Validates `envelope` and the complete `content`, which may have any line endings. Returns
    /// the message and its buffer, ready for the [`Enqueuer`].
    pub async fn prepare_message(
        &self,
        content: Vec<u8>,
        envelope: Envelope,
        origin: &MessageOrigin,
        config: &Config,
    ) -> Result<(Message, MessageBuffer), IntakeError> {
        envelope.validate_addresses()?;
        let mut incoming = self.begin_message();
        let max_size = config.max_message_size;
        let incoming = run_blocking(move || {
            incoming.append_lines(&content, max_size);
            Ok(incoming)
        });
        self.finalize_message(incoming.await?, envelope, origin, config)
            .await
    }

    async fn finalize_message(
        &self,
        incoming: IncomingMessage,
        envelope: Envelope,
        origin: &MessageOrigin,
        config: &Config,
    ) -> Result<(Message, MessageBuffer), IntakeError> {
        let has_long_line = incoming.has_long_line;
        let (mut message, mut buffer) = admission::admit_message(
            incoming.into_content()?,
            envelope,
            origin,
            &self.enqueuer,
            config,
        )?;
        if has_long_line {
            let permit_count = buffer.get_size().min(MAX_CONCURRENT_REPAIR_BYTES.into()) as u32;
            let permit = self.repair_permits.acquire_many(permit_count).await;
            let _permit = permit.map_err(|_| IntakeError::Stopping)?;
            let output_buffer = self.enqueuer.create_message_buffer();
            (message, buffer) =
                run_blocking(move || repair_long_lines(message, buffer, output_buffer)).await?;
        }
        Ok((message, buffer))
    }
}

async fn run_blocking<T: Send + 'static>(
    task: impl FnOnce() -> Result<T, IntakeError> + Send + 'static,
) -> Result<T, IntakeError> {
    spawn_blocking(task).await.map_err(io::Error::other)?
}

/// Copies `original` to `repaired`, folding or re-encoding lines that exceed the length limit, and
/// updates the size and the header summary of `message`.
fn repair_long_lines(
    mut message: Message,
    original: MessageBuffer,
    mut repaired: MessageBuffer,
) -> Result<(Message, MessageBuffer), IntakeError> {
    let mut content = allocate_message_buffer(original.get_size() as usize);
    original.into_reader()?.read_to_end(&mut content)?;
    let mut header = Vec::new();
    let mut is_8bit = false;
    let mut write_result = Ok(());
    downgrade_message_in_chunks(&content, SmtpExtensions::ALL, &mut |chunk| {
        incoming_message::extend_to_blank_line(&mut header, chunk, usize::MAX);
        is_8bit |= !chunk.is_ascii();
        if write_result.is_ok() {
            write_result = repaired.append_bytes(chunk);
        }
    })?;
    write_result?;
    message.size = repaired.get_size();
    message.header_summary.header_len = header.len();
    message.header_summary.is_8bit = is_8bit;
    message.header_summary.has_utf8_header &= !header.is_ascii();
    Ok((message, repaired))
}
