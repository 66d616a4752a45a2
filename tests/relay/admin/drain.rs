//! The `drain` command.

use super::*;

#[test]
fn drain_sends_deferred_messages_with_or_without_daemon() {
    for is_running in [true, false] {
        let provider = start_provider();
        set_stage_action(
            &provider,
            MockStage::Rcpt,
            MockAction::from_reply("450 4.2.0 Greylisted"),
        );
        let mut relay = TestRelay::start_daemon(
            ConfigBuilder::new(&provider).with_global_keys("retry.message_first = '20m'"),
        );
        relay.send_messages(0..2);
        relay.wait_for_status("/deferred", 2);
        relay
            .run_cli(&["queue", "hold", "--to", "user0@*"])
            .expect_success();
        if !is_running {
            relay.stop_daemon();
        }
        reset_script(&provider);
        let text = relay.run_cli(&["drain"]).expect_success();
        assert!(
            text.ends_with("Nothing is queued. 1 held; see `smtp-pacer queue list --held`.\n"),
            "{text}"
        );
        assert_eq!(list_message_numbers(&provider), [1]);
    }
}

#[test]
fn piped_drain_prints_plain_lines_and_timeout_reason() {
    let provider = start_provider();
    let relay = TestRelay::start_daemon(
        ConfigBuilder::new(&provider).with_upstream_keys("limits = ['2/30m']"),
    );
    relay.send_messages(0..6);
    relay.wait_for_status("/queued", 5);
    let drain_output = relay.run_cli(&["drain", "--timeout", "2s"]);
    assert!(
        drain_output.stdout.starts_with("5 queued, gone in about ")
            && !drain_output.stdout.contains('\x1b'),
        "{drain_output:?}"
    );
    assert!(
        drain_output.stderr.contains("5 still queued")
            && drain_output.stderr.contains("keeping to the limit")
    );
    assert_eq!((drain_output.exit_code, provider.count_accepted()), (75, 1));
}

#[test]
#[ignore = "needs script, from util-linux"]
fn terminal_drain_shows_progress_bar_and_exits_on_ctrl_c() {
    let provider = start_provider();
    let relay = TestRelay::start_daemon(
        ConfigBuilder::new(&provider).with_upstream_keys("limits = ['2/30m']"),
    );
    relay.send_messages(0..6);
    relay.wait_for_status("/queued", 5);
    let mut terminal = TerminalProcess::spawn_command(&relay, "drain");
    terminal.wait_for_text("░ 0/5  about 1h ");
    terminal.send_keys("\x03");
    assert_eq!(terminal.wait_for_exit(), Some(75));
}
