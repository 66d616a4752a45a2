//! Tests fair queuing across lanes, senders and flows, and the quota reserve.

use std::time::Duration;

use scheduler::*;

use crate::build_simulation;
use crate::simulator::*;
use crate::{build_password_reset, count_deliveries_from, set_high_priority, submit_digest};

fn build_simulation_with_limit(limit: &str) -> Simulation {
    build_simulation([build_upstream("only", &[limit])])
}

#[test]
fn flow_preserves_arrival_order() {
    let mut simulation = build_simulation_with_limit("1/3s");
    let ids: Vec<_> = (0..40)
        .map(|index| {
            (
                simulation.submit_message(build_password_reset(index)),
                simulation.advance_time_by(Duration::from_millis(1100)),
            )
                .0
        })
        .collect();
    simulation.advance_time_by(from_secs(120));
    assert_eq!(
        simulation
            .deliveries
            .iter()
            .map(|delivery| delivery.message.id)
            .collect::<Vec<_>>(),
        ids
    );
}

#[test]
fn lower_lanes_receive_about_ten_percent_each() {
    let mut simulation = build_simulation_with_limit("100/10s");
    simulation.run_command(SchedulerEvent::SetPaused(true));
    for (lane, from) in
        Lane::ALL
            .into_iter()
            .zip(["@high.example", "@normal.example", "@low.example"])
    {
        (0..1000).for_each(|index| {
            _ = simulation.submit_message(Message {
                lane,
                ..build_message(from, "News", &[&format!("reader{index}@example.net")])
            });
        });
    }
    simulation.run_command(SchedulerEvent::SetPaused(false));
    simulation.advance_time_by(from_secs(100));
    let delivery_counts = ["@high.example", "@normal.example", "@low.example"]
        .map(|from| count_deliveries_from(&simulation, from));
    assert!(
        delivery_counts[0] >= 780
            && delivery_counts[1..]
                .iter()
                .all(|delivery_count| (80..=100).contains(delivery_count)),
        "{delivery_counts:?}"
    );
}

#[test]
fn sender_share_is_independent_of_address_and_subject_count() {
    let mut simulation = build_simulation_with_limit("10/s");
    simulation.run_command(SchedulerEvent::SetPaused(true));
    for index in 0..300 {
        let subject = ["Reply", "Mention", "Quote", "Like"][index % 4];
        simulation.submit_message(build_message(
            &format!("reply+{index}@forum.example"),
            subject,
            &[&format!("member{index}@example.net")],
        ));
    }
    (0..11).for_each(|index| {
        _ = submit_digest(&mut simulation, &format!("app@service{index}.example"), 100);
    });
    simulation.run_command(SchedulerEvent::SetPaused(false));
    simulation.advance_time_by(from_secs(24));
    assert!(
        count_deliveries_from(&simulation, "@forum.example")
            .abs_diff(simulation.deliveries.len() / 12)
            <= 1
    );
}

#[test]
fn floods_and_large_recipient_lists_do_not_consume_reserve() {
    let mut simulation = build_simulation_with_limit("50/24h");
    for index in 0..100 {
        simulation.submit_message(build_message(
            "app@example.com",
            &format!("Error {index}"),
            &["admins@example.com"],
        ));
        simulation.advance_time_by(from_secs(5));
    }
    assert_eq!(simulation.deliveries.len(), 45);
    assert_eq!(
        simulation
            .build_forecast()
            .build_overview()
            .flood
            .map(|flood| flood.address),
        Some("admins@example.com".into())
    );
    let mut submit_and_count = |message| {
        (
            simulation.submit_message(message),
            simulation.advance_time_by(from_secs(60)),
            simulation.deliveries.len(),
        )
            .2
    };
    let normal_count = (0..4)
        .map(|index| submit_and_count(build_password_reset(index)))
        .last()
        .unwrap();
    assert!((47..=48).contains(&normal_count), "{normal_count}");
    assert_eq!(
        (4..8)
            .map(|index| submit_and_count(set_high_priority(build_password_reset(index))))
            .last(),
        Some(50)
    );
    assert!(
        simulation.build_forecast().build_overview().upstreams[0]
            .exhaustion
            .is_some()
    );

    let mut simulation = build_simulation_with_limit("10000 recipients/24h");
    let recipients: Vec<_> = (0..1000)
        .map(|index| format!("reader{index}@example.net"))
        .collect();
    for _ in 0..12 {
        simulation.submit_message(build_message(
            "app@example.com",
            "Notice",
            &recipients.iter().map(String::as_str).collect::<Vec<_>>(),
        ));
        simulation.advance_time_by(from_secs(60));
    }
    let id = simulation.submit_message(build_password_reset(0));
    simulation.advance_time_by(from_secs(1));
    assert_eq!(
        (
            simulation.deliveries.len(),
            simulation.find_delivery(id).is_some()
        ),
        (10, true)
    );
}

#[test]
fn deferred_message_does_not_block_flow() {
    let mut simulation = build_simulation_with_limit("10/s");
    simulation.set_script("only", |request| match request.recipient {
        Some("reader0@example.net") => SimulatedResponse::Refuse(Refusal {
            is_specific: true,
            ..build_refusal(SmtpStage::Rcpt, RefusalClass::Defer, None)
        }),
        _ => SimulatedResponse::Accept,
    });
    submit_digest(&mut simulation, "app@example.com", 50);
    simulation.advance_time_by(from_secs(6));
    assert_eq!(
        (
            simulation.deliveries.len(),
            simulation.build_forecast().build_overview().drain_time
        ),
        (49, None)
    );
}

#[test]
fn scheduled_message_waits_until_due_or_released() {
    let mut simulation = build_simulation_with_limit("10/s");
    let [first_id, second_id] = [0, 1].map(|index| {
        let mut message = build_password_reset(index);
        message.delivery_state.scheduled_for = Some(START_TIME + from_secs(3600));
        simulation.submit_message(message)
    });
    simulation.crash_and_restart();
    simulation.edit_message(MessageEdit::FlushDeferred, first_id);
    simulation.edit_message(MessageEdit::Release, second_id);
    simulation.advance_time_by(from_secs(3590));
    assert!(
        simulation.find_delivery(first_id).is_none()
            && simulation.find_delivery(second_id).is_some()
    );
    simulation.advance_time_by(from_secs(11));
    assert!(simulation.find_delivery(first_id).is_some());
}

#[test]
fn forecast_matches_delivery_time_within_five_percent() {
    let mut simulation = build_simulation_with_limit("100/1m");
    let ids = submit_digest(&mut simulation, "news@example.org", 1000);
    submit_digest(&mut simulation, "shop@example.com", 300);
    simulation.advance_time_by(from_secs(90));
    let (forecast_at, queue_forecast, message_forecast) = (
        simulation.now,
        simulation
            .build_forecast()
            .build_overview()
            .drain_time
            .unwrap(),
        simulation
            .build_forecast()
            .estimate_wait_time(ids[500])
            .unwrap(),
    );
    simulation.advance_time_by(from_secs(1000));
    for (forecast, delivered_at) in [
        (queue_forecast, simulation.deliveries[1299].delivered_at),
        (
            message_forecast,
            simulation.find_delivery(ids[500]).unwrap().delivered_at,
        ),
    ] {
        assert!(
            forecast.abs_diff(delivered_at - forecast_at) < forecast / 20,
            "forecast {forecast:?}, actual {:?}",
            delivered_at - forecast_at
        );
    }
}

#[test]
fn repeated_resets_to_one_recipient_do_not_exhaust_reserve() {
    let mut simulation = build_simulation_with_limit("400/24h");
    submit_digest(&mut simulation, "news@example.org", 400);
    for index in [0; 7].into_iter().chain(1..10) {
        simulation.advance_time_by(from_secs(60));
        simulation.submit_message(build_password_reset(index));
    }
    simulation.advance_time_by(from_secs(1));
    assert_eq!(count_deliveries_from(&simulation, "app@example.com"), 6 + 9);
}
