//! The queue of undelivered webhook events. It has its own database, so that the webhook works when
//! the history is disabled, locked or corrupt.

use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use rusqlite::{Connection, OptionalExtension};
use tokio::sync::Notify;
use tracing::error;

use super::payload::build_payload;
use crate::events::database::{self, EventDatabase, Result};
use crate::events::problem_reporting::update_problem;
use crate::events::record::{HistoryRecord, UnixMillis, to_cbor};
use crate::events::secure_delete::erase_address;
use crate::problem::{ProblemKind, ProblemRegistry};

const MAX_SIZE_BYTES: u64 = 250_000_000;
const MAX_EVENT_AGE: Duration = Duration::from_hours(7 * 24);

const SCHEMA: &str = "
    CREATE TABLE events (
        number INTEGER PRIMARY KEY,
        id TEXT NOT NULL,      -- the `webhook-id`, which every try repeats
        made INTEGER NOT NULL, -- milliseconds since 1970, like `due`
        due INTEGER NOT NULL,
        tries INTEGER NOT NULL,
        record BLOB NOT NULL
    );
    CREATE INDEX turns ON events (due);";

/// The persistent queue of webhook events. Methods that access the database perform blocking I/O.
pub struct WebhookBacklog {
    pub path: PathBuf,
    database: Mutex<EventDatabase>,
    pub new_events: Notify,
    errors: Mutex<WebhookErrors>,
    problems: Arc<ProblemRegistry>,
}

/// The current errors of the outbox dispatcher and of the sender. `status` shows one webhook
/// problem, and the storage error takes precedence.
#[derive(Default)]
pub struct WebhookErrors {
    pub storage_error: Option<String>,
    pub delivery_error: Option<String>,
}

pub struct PendingWebhookEvent {
    pub number: i64,
    pub id: String,
    pub attempt_count: u32,
    pub body: String,
}

pub enum WebhookAttemptResult {
    Delivered,
    RetryAt(UnixMillis),
}

/// Timestamps of a non-empty backlog.
pub struct QueueSummary {
    pub oldest_created_at: UnixMillis,
    pub next_due_at: UnixMillis,
}

fn get_database_path(spool_directory: &Path) -> PathBuf {
    spool_directory.join("webhook.db")
}

impl WebhookBacklog {
    pub fn new(spool_directory: &Path, problems: Arc<ProblemRegistry>) -> WebhookBacklog {
        WebhookBacklog {
            path: get_database_path(spool_directory),
            database: Mutex::new(EventDatabase::new(
                get_database_path(spool_directory),
                SCHEMA,
            )),
            new_events: Notify::new(),
            errors: Mutex::default(),
            problems,
        }
    }

    pub fn lock_database(&self) -> MutexGuard<'_, EventDatabase> {
        self.database.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Enqueues `records`, each paired with its outbox sequence number, and advances the outbox
    /// position to `position`.
    pub fn enqueue_records(&self, records: &[(u64, HistoryRecord)], position: u64) -> Result<()> {
        let now = UnixMillis::now();
        let mut database = self.lock_database();
        let size_limit = database.compute_size_limit(MAX_SIZE_BYTES)?;
        database.commit_batch(position, |connection| {
            let insert = "INSERT INTO events VALUES (NULL, ?1, ?2, ?2, 0, ?3)";
            let mut insert = connection.prepare_cached(insert)?;
            for (number, record) in records {
                let id = format!("evt_{}_{number}", record.attributes.get_queue_id());
                insert.execute((id, now.0, to_cbor(record)))?;
            }
            delete_excess_events(connection, size_limit)
        })?;
        self.new_events.notify_one();
        Ok(())
    }

    /// Cancels all backoff delays, making every event due now.
    pub fn reset_due_times(&self) -> Result<()> {
        let update = "UPDATE events SET due = ?1 WHERE due > ?1";
        self.lock_database()
            .with_connection(|connection| Ok(connection.execute(update, [UnixMillis::now().0])?))
            .map(drop)
    }

    /// Returns up to `limit` due events, earliest due time first.
    pub fn list_due_events(&self, limit: u32) -> Result<Vec<PendingWebhookEvent>> {
        let due_events = self.lock_database().with_connection(|connection| {
            // A single probe uses the event with the fewest attempts, so that rejected events do
            // not block the others.
            let order = if limit == 1 { "tries, due" } else { "due" };
            let query = &format!("SELECT number, id, tries, record FROM events WHERE due <= ? ORDER BY {order} LIMIT ?");
            let mut query = connection.prepare_cached(query)?;
            let rows = query.query_map((UnixMillis::now().0, limit), |row| row.try_into())?;
            rows.map(|row| {
                let (number, id, attempt_count, record): (_, _, _, Vec<u8>) = row?;
                let body = build_payload(&minicbor::decode(&record)?).to_string();
                Ok(PendingWebhookEvent {
                    number,
                    id,
                    attempt_count,
                    body,
                })
            })
            .collect()
        })?;
        Ok(due_events.unwrap_or_default())
    }

    /// Stores the results of `attempts`. Returns `None` if the backlog is then empty.
    pub fn record_attempts(
        &self,
        attempts: &[(PendingWebhookEvent, WebhookAttemptResult)],
    ) -> Result<Option<QueueSummary>> {
        let summary = self.lock_database().with_connection(|connection| {
            let transaction = database::begin_transaction(connection)?;
            // Match on `id` too: a row number can be reused after its event is deleted, but an id
            // cannot.
            for (PendingWebhookEvent { number, id, .. }, result) in attempts {
                match result {
                    WebhookAttemptResult::Delivered => transaction.execute(
                        "DELETE FROM events WHERE number = ? AND id = ?",
                        (number, id),
                    ),
                    WebhookAttemptResult::RetryAt(due_at) => transaction.execute(
                        "UPDATE events SET due = ?, tries = tries + 1 WHERE number = ? AND id = ?",
                        (due_at.0, number, id),
                    ),
                }?;
            }
            if attempts
                .iter()
                .any(|(_, result)| !matches!(result, WebhookAttemptResult::Delivered))
            {
                delete_expired_events(&transaction)?;
            }
            transaction.commit()?;
            database::reclaim_free_pages(connection)?;
            query_summary(connection)
        })?;
        Ok(summary.flatten())
    }

    pub fn update_errors(&self, update: impl FnOnce(&mut WebhookErrors)) {
        let mut errors = self.errors.lock().unwrap_or_else(PoisonError::into_inner);
        update(&mut errors);
        let text = errors
            .storage_error
            .clone()
            .or(errors.delivery_error.clone());
        update_problem(&self.problems, ProblemKind::Webhook, text);
    }
}

fn query_summary(connection: &Connection) -> Result<Option<QueueSummary>> {
    let query = "SELECT made, (SELECT min(due) FROM events) FROM events ORDER BY number";
    let summary = connection.query_row(query, [], |row| {
        Ok(QueueSummary {
            oldest_created_at: UnixMillis(row.get(0)?),
            next_due_at: UnixMillis(row.get(1)?),
        })
    });
    Ok(summary.optional()?)
}

fn delete_excess_events(connection: &Connection, size_limit: u64) -> Result<()> {
    let delete =
        "DELETE FROM events WHERE number IN (SELECT number FROM events ORDER BY number LIMIT 100)";
    let mut deleted_count = 0;
    while database::get_used_bytes(connection)? > size_limit {
        match connection.execute(delete, [])? {
            0 => break,
            count => deleted_count += count,
        }
    }
    if deleted_count > 0 {
        error!(
            dropped = deleted_count,
            "the webhook's backlog is full, so its oldest events are lost"
        );
    }
    Ok(())
}

fn delete_expired_events(connection: &Connection) -> Result<()> {
    let cutoff = UnixMillis::now().subtract_duration(MAX_EVENT_AGE);
    if query_summary(connection)?.is_some_and(|summary| summary.oldest_created_at < cutoff) {
        let deleted_count = connection.execute("DELETE FROM events WHERE made < ?", [cutoff.0])?;
        error!(
            dropped = deleted_count,
            "discarded webhook events that were not delivered within 7 days"
        );
    }
    Ok(())
}

/// Erases the lowercase `address`. Returns the number of events that had it as a recipient.
pub fn erase_recipient(spool_directory: &Path, address: &str) -> anyhow::Result<u64> {
    erase_address(&get_database_path(spool_directory), address, |connection| {
        let mut changes = Vec::new();
        let mut query = connection.prepare("SELECT number, record FROM events")?;
        for row in query.query_map([], |row| row.try_into())? {
            let (number, bytes): (i64, Vec<u8>) = row?;
            let mut record: HistoryRecord = minicbor::decode(&bytes)?;
            if record.event.erase_address(address) {
                let has_other_recipients = !record.event.recipients.is_empty();
                changes.push((number, has_other_recipients.then(|| to_cbor(&record))));
            }
        }
        for (number, updated_record) in &changes {
            match updated_record {
                Some(updated_record) => connection.execute(
                    "UPDATE events SET record = ? WHERE number = ?",
                    (updated_record, number),
                ),
                None => connection.execute("DELETE FROM events WHERE number = ?", [number]),
            }?;
        }
        Ok(changes.len() as u64)
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Creates an in-memory backlog with one 1,000-byte event per entry of `ages`, numbered from 1.
    fn create_backlog(ages: impl IntoIterator<Item = Duration>) -> Connection {
        let connection = Connection::open_in_memory().unwrap();
        connection.execute_batch(SCHEMA).unwrap();
        for age in ages {
            let insert = "INSERT INTO events VALUES (NULL, '', ?, 0, 0, zeroblob(1000))";
            let created_at = UnixMillis::now().subtract_duration(age);
            connection.execute(insert, [created_at.0]).unwrap();
        }
        connection
    }

    fn query_number_range(connection: &Connection) -> (i64, i64) {
        let query = "SELECT min(number), max(number) FROM events";
        connection
            .query_one(query, [], |row| row.try_into())
            .unwrap()
    }

    #[test]
    fn backlog_deletes_oldest_events_above_size_limit() {
        let connection = create_backlog([Duration::ZERO; 1000]);
        delete_excess_events(&connection, 2_000_000).unwrap();
        assert_eq!(query_number_range(&connection), (1, 1000));
        delete_excess_events(&connection, 600_000).unwrap();
        assert_eq!(query_number_range(&connection), (501, 1000));
    }

    #[test]
    fn backlog_deletes_events_older_than_max_age() {
        let connection = create_backlog([169, 167, 0].map(Duration::from_hours));
        delete_expired_events(&connection).unwrap();
        assert_eq!(query_number_range(&connection), (2, 3));
    }
}
