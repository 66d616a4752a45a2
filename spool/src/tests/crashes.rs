//! Randomized crash recovery tests against the model.

use std::fs;

use fastrand::Rng;
use tempfile::tempdir;

use super::model::*;

#[tokio::test]
async fn spool_matches_model_across_restarts_and_crashes() {
    for seed in 0..6 {
        let (directory, mut rng, mut model) = (
            tempdir().unwrap(),
            Rng::with_seed(seed),
            SpoolModel::default(),
        );
        let mut spool = open_test_spool(directory.path());
        for step in 0..400 {
            let lsn = apply_random_operation(&spool, &mut model, &mut rng, step).await;
            match rng.u8(..60) {
                0 => {
                    drop(spool);
                    spool = open_test_spool(directory.path());
                }
                1..=3 => {
                    spool.wait_for_sync(lsn).await;
                    assert_eq!(
                        read_spool_state(&open_test_spool(
                            take_crash_snapshot(directory.path()).path()
                        )),
                        model,
                        "seed {seed}, step {step}"
                    );
                }
                _ => {}
            }
            assert!(
                step % 20 != 0 || read_spool_state(&spool) == model,
                "seed {seed}, step {step}"
            );
        }
    }
}

#[tokio::test]
async fn truncated_journal_recovers_to_previous_or_current_state() {
    for seed in 0..4 {
        let (directory, mut rng, mut model) = (
            tempdir().unwrap(),
            Rng::with_seed(seed),
            SpoolModel::default(),
        );
        let spool = open_test_spool(directory.path());
        let mut history = vec![model.clone()];
        for step in 0..300 {
            let snapshot_before = take_crash_snapshot(directory.path());
            spool
                .wait_for_sync(apply_random_operation(&spool, &mut model, &mut rng, step).await)
                .await;
            history.push(model.clone());
            let snapshot_after = take_crash_snapshot(directory.path());
            // Only data written since the last segment deletion can be lost.
            let list_segment_names = |path| {
                list_segments(path)
                    .iter()
                    .map(|segment_path| segment_path.file_name().unwrap().to_owned())
                    .collect::<Vec<_>>()
            };
            if step % 8 != 0
                || step == 0
                || list_segment_names(snapshot_before.path())
                    != list_segment_names(snapshot_after.path())
            {
                continue;
            }
            let find_data_len = |bytes: &[u8]| {
                bytes
                    .iter()
                    .rposition(|&byte| byte != 0)
                    .map_or(0, |last_index| last_index + 1)
            };
            let synced_len = find_data_len(
                &fs::read(list_segments(snapshot_before.path()).pop().unwrap()).unwrap(),
            ) + 8;
            let last_segment = list_segments(snapshot_after.path()).pop().unwrap();
            let mut bytes = fs::read(&last_segment).unwrap();
            let truncation_offset = rng
                .usize(synced_len..=find_data_len(&bytes).max(synced_len))
                .min(bytes.len());
            if rng.bool() {
                bytes.truncate(truncation_offset);
            } else {
                bytes[truncation_offset..].fill(0);
            }
            fs::write(&last_segment, bytes).unwrap();

            let recovered = open_test_spool(snapshot_after.path());
            assert!(
                history[history.len() - 2..].contains(&read_spool_state(&recovered)),
                "seed {seed}, step {step}"
            );
            assert_eq!(
                recovered.count_quarantined_files(),
                0,
                "a torn tail must not be quarantined: seed {seed}, step {step}"
            );
        }
    }
}
