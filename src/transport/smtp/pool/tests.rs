//! Tests for the SMTP connection pool.

use std::pin::Pin;

use futures_util::FutureExt;
use smtp_proto::EXT_PIPELINING;
use tokio::io::{AsyncReadExt, AsyncWriteExt, DuplexStream, duplex};

use super::*;

type PendingLease<'a> = Pin<Box<dyn Future<Output = ConnectionLease<'a>> + 'a>>;

const NO_EXTENSIONS: SmtpExtensions = SmtpExtensions {
    has_8bitmime: false,
    has_smtputf8: false,
};

fn build_envelope() -> SmtpEnvelope {
    SmtpEnvelope {
        sender: "next@example.com".into(),
        recipients: vec!["to@example.net".into()],
        size: None,
        is_8bit: false,
        is_utf8: false,
    }
}

/// Returns a lease with a new in-memory connection, and the server end of that connection.
fn acquire_connected_lease(
    pool: &Arc<ConnectionPool>,
    max_connections: usize,
) -> (ConnectionLease<'_>, DuplexStream) {
    let mut lease = pool
        .acquire_lease(max_connections, None)
        .now_or_never()
        .unwrap();
    let (client_stream, server_stream) = duplex(1024);
    lease.connection = Some(SmtpConnection::new(Box::new(client_stream), EXT_PIPELINING));
    lease.handle.set_connected(true);
    (lease, server_stream)
}

#[track_caller]
fn enqueue_waiter(
    pool: &Arc<ConnectionPool>,
    max_connections: usize,
    envelope: SmtpEnvelope,
) -> PendingLease<'_> {
    let mut pending_lease: PendingLease =
        Box::pin(pool.acquire_lease(max_connections, Some(envelope.into())));
    assert!(poll_lease(&mut pending_lease).is_none());
    pending_lease
}

fn poll_lease<'a>(pending_lease: &mut PendingLease<'a>) -> Option<ConnectionLease<'a>> {
    pending_lease.now_or_never()
}

async fn complete_transaction(
    mut lease: ConnectionLease<'_>,
    next_envelope: &SmtpEnvelope,
    provider: &mut DuplexStream,
) {
    provider.write_all(b"250 Ok\r\n").await.unwrap();
    let connection = lease.connection.as_mut().unwrap();
    assert!(
        connection
            .send_final_dot(Some(next_envelope))
            .await
            .unwrap()
            .is_positive()
    );
}

#[tokio::test]
async fn released_connection_goes_to_first_remaining_waiter() {
    let pool = Arc::default();
    let (first, _provider) = acquire_connected_lease(&pool, 1);
    let [cancelled, unpolled, mut last] =
        [(); 3].map(|()| enqueue_waiter(&pool, 1, build_envelope()));
    drop(cancelled);
    drop(first);
    assert!(poll_lease(&mut last).is_none());
    drop(unpolled);
    assert!(poll_lease(&mut last).unwrap().connection.is_some());
    assert_eq!(pool.count_connections(), 1);
}

#[tokio::test]
async fn stalled_connection_frees_permit_and_closes_when_over_limit() {
    let pool = Arc::default();
    let (stalled, _provider) = acquire_connected_lease(&pool, 1);
    let mut next = enqueue_waiter(&pool, 1, build_envelope());
    stalled.handle.mark_stalled();
    let next = poll_lease(&mut next).unwrap();
    assert_eq!(
        (
            pool.count_connections(),
            next.handle.count_other_connections()
        ),
        (1, 0)
    );
    drop(stalled);
    assert_eq!(pool.count_connections(), 0);
}

#[tokio::test]
async fn pipelined_waiter_receives_only_connection_that_sent_its_envelope() {
    let pool = Arc::default();
    let (leader, mut provider) = acquire_connected_lease(&pool, 2);
    let (other, _other_provider) = acquire_connected_lease(&pool, 2);
    let mut pipelined = enqueue_waiter(&pool, 2, build_envelope());
    let pipelined_envelope = leader
        .handle
        .take_pipelined_envelope(NO_EXTENSIONS)
        .unwrap();
    assert!(
        other
            .handle
            .take_pipelined_envelope(NO_EXTENSIONS)
            .is_none()
    );
    drop(other);
    assert!(poll_lease(&mut pipelined).is_none());
    complete_transaction(leader, &pipelined_envelope, &mut provider).await;
    let pipelined = poll_lease(&mut pipelined).unwrap();
    assert!(
        pipelined
            .connection
            .as_ref()
            .unwrap()
            .has_pipelined_envelope()
    );
}

#[tokio::test]
async fn cancelling_pipelined_waiter_closes_connection_without_final_dot() {
    let pool = Arc::default();
    let (leader, mut provider) = acquire_connected_lease(&pool, 1);
    let [pipelined, mut next] = [(); 2].map(|()| enqueue_waiter(&pool, 1, build_envelope()));
    let pipelined_envelope = leader
        .handle
        .take_pipelined_envelope(NO_EXTENSIONS)
        .unwrap();
    drop(pipelined);
    complete_transaction(leader, &pipelined_envelope, &mut provider).await;
    assert!(poll_lease(&mut next).unwrap().connection.is_none());
    let mut received = String::new();
    provider.read_to_string(&mut received).await.unwrap();
    assert_eq!(
        received,
        ".\r\nMAIL FROM:<next@example.com>\r\nRCPT TO:<to@example.net>\r\nDATA\r\n"
    );
}

#[tokio::test]
async fn slow_final_dot_reply_releases_waiter_and_disables_pipelining() {
    let pool = Arc::default();
    let (slow, _provider) = acquire_connected_lease(&pool, 2);
    let (other, _other_provider) = acquire_connected_lease(&pool, 2);
    let mut pipelined = enqueue_waiter(&pool, 2, build_envelope());
    slow.handle.take_pipelined_envelope(NO_EXTENSIONS).unwrap();
    slow.handle.cancel_pipelining();
    assert!(
        other
            .handle
            .take_pipelined_envelope(NO_EXTENSIONS)
            .is_none()
    );
    drop(other);
    assert!(poll_lease(&mut pipelined).unwrap().connection.is_some());
}

#[tokio::test]
async fn envelope_requiring_conversion_is_not_pipelined() {
    let pool = Arc::default();
    let (leader, _provider) = acquire_connected_lease(&pool, 1);
    let eight_bit_envelope = SmtpEnvelope {
        is_8bit: true,
        ..build_envelope()
    };
    let _pending_lease = enqueue_waiter(&pool, 1, eight_bit_envelope);
    assert!(
        leader
            .handle
            .take_pipelined_envelope(NO_EXTENSIONS)
            .is_none()
    );
}

#[tokio::test]
async fn closed_pool_closes_released_connection() {
    let pool: Arc<ConnectionPool> = Arc::default();
    let (busy, mut provider) = acquire_connected_lease(&pool, 1);
    pool.close_connections().await;
    drop(busy);
    let mut received = [0; 6];
    provider.read_exact(&mut received).await.unwrap();
    assert_eq!((&received, pool.count_connections()), (b"QUIT\r\n", 0));
}
