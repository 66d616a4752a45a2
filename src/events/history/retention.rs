//! Deletes the oldest messages when their retention period ends or the history exceeds its size
//! limit. Works in small batches, so that writes and searches are not blocked for long.

use std::time::Duration;

use bytesize::ByteSize;
use rusqlite::{Connection, OptionalExtension};
use scheduler::MonotonicTime;

use super::schema::{self, MessageNumber, key};
use crate::config::history::HistoryConfig;
use crate::duration::format_duration_short;
use crate::events::database::{self, EventDatabase, Result};

const MAX_MESSAGES_PER_BATCH: i64 = 16_384;

#[derive(Default)]
pub struct Pruner {
    /// `Some` while the size limit forces messages out before their retention period ends.
    eviction: Option<SizeLimitEviction>,
}

struct SizeLimitEviction {
    config: HistoryConfig,
    size_limit: u64,
    /// The age of the oldest message at the most recent eviction.
    oldest_age: Duration,
}

impl Pruner {
    /// Deletes at most one batch. Returns the delay until the next call is due, or `None` if the
    /// history is empty.
    pub fn prune_batch(
        &mut self,
        database: &mut EventDatabase,
        config: &HistoryConfig,
        now: MonotonicTime,
    ) -> Result<Option<Duration>> {
        let size_limit = database.compute_size_limit(config.max_size)?;
        self.eviction
            .take_if(|eviction| eviction.config != *config || eviction.size_limit < size_limit);
        let next_delay = database.with_connection(|connection| {
            let Some(oldest_time) = query_oldest_time(connection)? else {
                return Ok(database::reclaim_free_pages(connection)?.then_some(Duration::ZERO));
            };
            // The grace period batches deletions, so that an idle relay rarely wakes.
            let grace_period = (config.retention / 100).min(Duration::from_hours(1));
            let expires_at = oldest_time + config.retention + grace_period;
            if expires_at <= now {
                delete_expired_messages(
                    connection,
                    MonotonicTime(now.0.saturating_sub(config.retention)),
                )?;
                self.eviction = None;
            } else if delete_excess_messages(connection, size_limit)? {
                self.eviction = Some(SizeLimitEviction {
                    config: config.clone(),
                    size_limit,
                    oldest_age: now - oldest_time,
                });
            } else if !database::reclaim_free_pages(connection)? {
                return Ok(Some(expires_at - now));
            }
            Ok(Some(Duration::ZERO))
        })?;
        if next_delay.is_none() {
            self.eviction = None;
        }
        Ok(next_delay.flatten())
    }

    pub fn get_problem(&self) -> Option<String> {
        let SizeLimitEviction {
            config,
            size_limit,
            oldest_age,
        } = self.eviction.as_ref()?;
        let advice = if *size_limit < config.max_size {
            "free some space on the spool's disk"
        } else {
            "raise `max_size` or lower `keep` under [history]"
        };
        Some(format!(
            "the history is full at {}, and retains only {} of {}; {advice}",
            ByteSize(*size_limit).display().si(),
            format_duration_short(oldest_age.as_secs_f64()),
            format_duration_short(config.retention.as_secs_f64()),
        ))
    }
}

pub fn to_millis(time: MonotonicTime) -> i64 {
    time.0.as_millis() as i64
}

fn query_oldest_time(connection: &Connection) -> Result<Option<MonotonicTime>> {
    let query = "SELECT kept_at FROM messages ORDER BY number";
    let oldest_time = connection.query_row(query, [], |row| row.get::<_, i64>(0));
    let to_monotonic_time = |millis| MonotonicTime(Duration::from_millis(millis as u64));
    Ok(oldest_time.optional()?.map(to_monotonic_time))
}

fn delete_expired_messages(connection: &mut Connection, cutoff: MonotonicTime) -> Result<()> {
    let query = "SELECT ifnull(max(number), 0)
                 FROM (SELECT number, kept_at FROM messages ORDER BY number LIMIT ?)
                 WHERE kept_at <= ?";
    let last_number =
        connection.query_one(query, (MAX_MESSAGES_PER_BATCH, to_millis(cutoff)), |row| {
            row.get(0)
        })?;
    delete_messages_through(connection, last_number)?;
    // If a reader blocks the truncation, later writes overwrite the write-ahead log instead.
    database::truncate_wal(connection).map(drop)
}

/// Deletes the oldest messages if the database exceeds `size_limit` bytes. Returns whether it
/// exceeded the limit.
fn delete_excess_messages(connection: &mut Connection, size_limit: u64) -> Result<bool> {
    let used_bytes = database::get_used_bytes(connection)?;
    let Some(numbers) = schema::query_number_range(connection)?.filter(|_| used_bytes > size_limit)
    else {
        return Ok(false);
    };
    // Delete 2% more than the excess, so that the next write does not trigger another eviction.
    let fraction = (used_bytes - size_limit) as f64 / used_bytes as f64 + 0.02;
    let message_count = ((numbers.end() - numbers.start()) as f64 * fraction) as i64;
    delete_messages_through(
        connection,
        numbers.start() + message_count.min(MAX_MESSAGES_PER_BATCH),
    )?;
    Ok(true)
}

fn delete_messages_through(connection: &mut Connection, last_number: MessageNumber) -> Result<()> {
    let transaction = database::begin_transaction(connection)?;
    transaction.execute("DELETE FROM messages WHERE number <= ?", [last_number])?;
    transaction.execute("DELETE FROM later_steps WHERE message <= ?", [last_number])?;
    let group = key::get_group(last_number);
    transaction.execute(
        "DELETE FROM keys WHERE key < ?2 AND (key < ?1 OR key & ?3 <= ?4 & ?3)",
        (
            key::get_first_key(group),
            key::get_first_key(group + 1),
            key::LAST_OFFSET,
            last_number,
        ),
    )?;
    Ok(transaction.commit()?)
}
