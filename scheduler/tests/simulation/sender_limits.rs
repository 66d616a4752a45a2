//! Tests per-sender limits and lanes, and per-recipient limits.

use std::time::Duration;

use scheduler::*;

use crate::simulator::*;
use crate::{build_password_reset, count_deliveries_from, set_high_priority, submit_digest};

fn build_simulation(senders: Vec<(&'static str, Vec<rate_limit::Limit>, Lane)>) -> Simulation {
    Simulation::new(
        SimulationConfig {
            senders,
            ..SimulationConfig::from_upstreams([build_upstream("only", &["20/s"])])
        },
        1,
    )
}

#[test]
fn senders_share_quota_equally_and_use_spare_capacity() {
    let mut simulation = build_simulation(
        ["a.example", "b.example", "c.example"]
            .map(|name| {
                (
                    name,
                    parse_limits(&["2/s"][..usize::from(name == "c.example")]),
                    Lane::High,
                )
            })
            .into(),
    );
    simulation.run_command(SchedulerEvent::SetPaused(true));
    for from in ["app@a.example", "app@b.example", "app@c.example"] {
        submit_digest(&mut simulation, from, 1000);
    }
    simulation.run_command(SchedulerEvent::SetPaused(false));
    simulation.advance_time_by(from_secs(100));
    let [a_count, b_count, c_count] = ["a.example", "b.example", "c.example"]
        .map(|from| count_deliveries_from(&simulation, from));
    assert!(
        a_count.abs_diff(b_count) <= 1
            && (180..=202).contains(&c_count)
            && a_count + b_count + c_count >= 1940,
        "{a_count} {b_count} {c_count}"
    );
}

#[test]
fn sender_limit_survives_restart_and_does_not_delay_other_senders() {
    let mut simulation = build_simulation(vec![(
        "news.example",
        parse_limits(&["30/24h"]),
        Lane::High,
    )]);
    submit_digest(&mut simulation, "sale@news.example", 500);
    simulation.advance_time_by(from_secs(10));
    simulation.crash_and_restart();
    let id = simulation.submit_message(build_password_reset(0));
    simulation.advance_time_by(from_secs(3600));
    assert_eq!(
        (
            count_deliveries_from(&simulation, "news.example"),
            simulation.count_failed_messages()
        ),
        (30, 0)
    );
    assert!(simulation.find_delivery(id).unwrap().compute_latency() < Duration::from_millis(50));
}

#[test]
fn reload_applies_sender_lane_and_limit_to_queued_messages() {
    let mut simulation = build_simulation(Vec::new());
    simulation.run_command(SchedulerEvent::SetPaused(true));
    for index in 0..400 {
        let from = ["pushy@example.com", "app@example.com"][index % 2];
        simulation.submit_message(set_high_priority(build_message(
            from,
            "Offer",
            &[&format!("reader{index}@example.net")],
        )));
    }
    simulation.config.senders = vec![("pushy@example.com", parse_limits(&["5/24h"]), Lane::Low)];
    simulation.reload_config();
    simulation.run_command(SchedulerEvent::SetPaused(false));
    simulation.advance_time_by(from_secs(60));
    assert_eq!(
        (
            count_deliveries_from(&simulation, "pushy@example.com"),
            count_deliveries_from(&simulation, "app@example.com")
        ),
        (5, 200)
    );
    assert!(
        simulation.deliveries[..9]
            .iter()
            .all(|delivery| delivery.message.header_summary.from == "app@example.com")
    );
}

#[test]
fn recipient_limit_does_not_delay_other_recipients() {
    let mut simulation = Simulation::new(
        SimulationConfig {
            address_limits: parse_limits(&["20/1h"]),
            ..SimulationConfig::from_upstreams([build_upstream("only", &[])])
        },
        1,
    );
    for index in 0..100 {
        simulation.submit_message(build_message(
            "app@example.com",
            "Error",
            &["admins@example.com", &format!("dev{index}@example.com")],
        ));
    }
    let count_deliveries_to = |simulation: &Simulation, address_prefix: &str| {
        simulation
            .deliveries
            .iter()
            .flat_map(|delivery| &delivery.recipients)
            .filter(|address| address.starts_with(address_prefix))
            .count()
    };
    simulation.advance_time_by(from_secs(60));
    assert_eq!(
        (
            count_deliveries_to(&simulation, "admins"),
            count_deliveries_to(&simulation, "dev")
        ),
        (20, 100)
    );
    simulation.advance_time_by(from_secs(3600));
    assert_eq!(
        (
            count_deliveries_to(&simulation, "admins"),
            count_deliveries_to(&simulation, "dev")
        ),
        (40, 100)
    );
}

#[test]
fn redirect_applies_to_unconfirmed_message() {
    let mut simulation = build_simulation(Vec::new());
    simulation.set_script("only", |request| {
        if request.stage == SmtpStage::End {
            SimulatedResponse::Disconnect
        } else {
            SimulatedResponse::Accept
        }
    });
    simulation.submit_message(build_message(
        "app@example.com",
        "Hello",
        &["dev@example.com", "a@example.net", "b@example.net"],
    ));
    simulation.advance_time_by(from_secs(1));
    simulation.config.redirected_domain = Some("@example.net");
    simulation.reload_config();
    simulation.set_script("only", |_| SimulatedResponse::Accept);
    simulation.advance_time_by(from_secs(60));
    let delivered_addresses: Vec<_> = simulation
        .deliveries
        .iter()
        .flat_map(|delivery| &delivery.recipients)
        .collect();
    assert_eq!(delivered_addresses, ["dev@example.com", "qa@example.com"]);
}

#[test]
fn sender_quota_is_refunded_after_outage() {
    let mut simulation =
        build_simulation(vec![("news.example", parse_limits(&["3/24h"]), Lane::High)]);
    simulation.set_script("only", |_| SimulatedResponse::Disconnect);
    submit_digest(&mut simulation, "sale@news.example", 50);
    simulation.advance_time_by(from_secs(5));
    simulation.set_script("only", |_| SimulatedResponse::Accept);
    simulation.advance_time_by(from_secs(60));
    assert_eq!(simulation.deliveries.len(), 3);
}

#[test]
fn forecast_excludes_rate_limited_sender() {
    let mut simulation = build_simulation(vec![(
        "news.example",
        parse_limits(&["10/24h"]),
        Lane::High,
    )]);
    submit_digest(&mut simulation, "sale@news.example", 500);
    let last_id = submit_digest(&mut simulation, "app@example.com", 500)[499];
    simulation.advance_time_by(from_secs(5));
    let forecast_at = simulation.now;
    let forecast = simulation
        .build_forecast()
        .estimate_wait_time(last_id)
        .unwrap();
    simulation.advance_time_by(from_secs(60));
    let elapsed = simulation.find_delivery(last_id).unwrap().delivered_at - forecast_at;
    assert!(
        forecast.abs_diff(elapsed) < from_secs(2),
        "forecast {forecast:?}, actual {elapsed:?}"
    );
}
