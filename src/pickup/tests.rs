//! Simulates a crash after each step of an import. After the restart, the message must have been
//! queued exactly once and its drop file removed.

use std::ffi::OsString;
use std::sync::Arc;

use super::*;
use crate::components::RelayComponents;
use crate::intake::{self, Intake, MessageOrigin};

#[derive(Clone, Copy, Debug, PartialEq, PartialOrd)]
enum CrashAfter {
    FirstCheckpoint,
    Storing,
    SecondCheckpoint,
    Sending,
}

async fn import_until_crash(crash_point: CrashAfter, file_name: &OsString, config: &Config) {
    let (components, _accepted_receiver) = RelayComponents::open_spool(config).unwrap();
    let envelope = intake::Envelope {
        recipients: vec![scheduler::Recipient::new("a@example.net".into())],
        ..Default::default()
    };
    let (intake, origin) = (
        Intake::new(components.enqueuer.clone()),
        MessageOrigin::default(),
    );
    let (message, buffer) = intake
        .prepare_message(b"hi\r\n".into(), envelope, &origin, config)
        .await
        .unwrap();
    let id = message.id;
    let checkpoints = components.create_checkpoint_store();
    checkpoints.record_import_started(file_name, &message);
    if crash_point >= CrashAfter::Storing {
        components
            .enqueuer
            .enqueue_message(message, buffer, config)
            .await
            .unwrap();
    }
    if crash_point >= CrashAfter::SecondCheckpoint {
        checkpoints.record_message_stored(file_name);
    }
    if crash_point >= CrashAfter::Sending {
        components.store.remove_message(id);
    }
    components.close_spool().unwrap();
}

#[tokio::test]
async fn pickup_imports_message_exactly_once_after_crash_at_any_step() {
    use CrashAfter::*;
    for (crash_point, expected_queued_count) in [
        (FirstCheckpoint, 1),
        (Storing, 1),
        (SecondCheckpoint, 1),
        (Sending, 0),
    ] {
        let temp_directory = tempfile::tempdir().unwrap();
        let config_toml = "spool = 'spool'\n[[upstream]]\naddress = 'example.com'";
        let config = Arc::new(
            Config::from_toml(config_toml, &temp_directory.path().join("config.toml")).unwrap(),
        );
        let directories = PickupDirectories::from_spool_directory(&config.spool);
        directories.create_directories().unwrap();
        let envelope = DropEnvelope {
            recipients: vec!["a@example.net".into()],
            ..DropEnvelope::default()
        };
        directories.write_message(&envelope, b"hi\r\n").unwrap();
        let file_name = directories
            .drop
            .read_dir()
            .unwrap()
            .next()
            .unwrap()
            .unwrap()
            .file_name();
        import_until_crash(crash_point, &file_name, &config).await;

        let (components, _accepted_receiver) = RelayComponents::open_spool(&config).unwrap();
        components.start_pickup(&config).await.stop_pickup().await;
        let actual_counts = (
            components.store.get_message_counts().queued,
            count_pending_files(&config.spool),
        );
        assert_eq!(actual_counts, (expected_queued_count, 0), "{crash_point:?}");
    }
}
