//! The `sendmail` and `mailq` commands, as invoked by cron, PHP and interactive users.

use std::fs;
use std::os::unix::fs::{PermissionsExt, symlink};
use std::process::Command;

use crate::clients::{LOCAL_ADDRESS_CONFIG, capture_delivery, decode_body};
use crate::harness::*;
use crate::listeners::add_listener_login;

fn build_config(provider: &MockProvider) -> ConfigBuilder {
    ConfigBuilder::new(provider)
        .add_listener("./smtp.sock")
        .with_global_keys(LOCAL_ADDRESS_CONFIG)
}

/// Runs the binary through a symlink called `name`, with `HOME` set to the relay's directory.
pub fn run_symlinked_binary(
    relay: &TestRelay,
    name: &str,
    arguments: &[&str],
    input: impl AsRef<[u8]>,
) -> CommandOutput {
    let _ = symlink(BINARY, relay.resolve_path(name));
    let mut command = Command::new(relay.resolve_path(name));
    run_command(
        command
            .args(arguments)
            .env("SMTP_PACER_CONFIG", relay.get_config_path())
            .env("HOME", relay.resolve_path("")),
        input,
    )
}

pub fn run_sendmail(relay: &TestRelay, arguments: &str, input: impl AsRef<[u8]>) -> CommandOutput {
    run_symlinked_binary(
        relay,
        "sendmail",
        &Vec::from_iter(arguments.split_whitespace()),
        input,
    )
}

#[test]
fn cron_output_is_delivered_to_root_alias() {
    let provider = start_provider();
    let relay = TestRelay::start_daemon(build_config(&provider));
    let cron_output = "From: root (Cron Daemon)\nTo: root\nSubject: job\n\n10%\r20%\n.\ndone";
    for arguments in [
        "-i -FCronDaemon -B8BITMIME -oem root",
        "-FCronDaemon -odi -oem -oi -t -f root",
        "-ti -v -N never -em -R hdrs -V id -Am -L tag -U -bm -r root -- root",
    ] {
        let mail = capture_delivery(&provider, || {
            run_sendmail(&relay, arguments, cron_output).expect_success()
        });
        assert!(
            mail.sender == "noreply@example.com" && mail.recipients == ["ops@example.net"],
            "{mail:?}"
        );
        assert_eq!(decode_body(&mail), "10%\n20%\n.\ndone\n");
    }
}

#[test]
fn sendmail_reads_recipients_from_arguments_and_from_headers_with_t_flag() {
    let provider = start_provider();
    let relay = TestRelay::start_daemon(build_config(&provider));
    let input =
        "To: A <a@example.net>\r\r\nBcc: b@example.net\nSubject: php\r\n\r\nhi\n.\nunsent\n";
    let recipient_list = "C <c@example.net>, d@example.net";
    let submit_message = |arguments: &[&str]| {
        capture_delivery(&provider, || {
            run_symlinked_binary(&relay, "sendmail", arguments, input).expect_success()
        })
    };

    let mail = submit_message(&["-t", "-fShop <shop@example.com>", recipient_list]);
    assert_eq!(
        mail.recipients,
        ["c", "d", "a", "b"].map(|name| format!("{name}@example.net"))
    );
    assert_eq!(
        (mail.get_header("Bcc"), decode_body(&mail), &*mail.sender),
        (None, "hi\n".into(), "shop@example.com")
    );
    assert_eq!(
        submit_message(&["-i", "--", "-t@example.net"]).recipients,
        ["-t@example.net"]
    );
    assert_eq!(
        submit_message(&["--", "-t@example.net"]).recipients,
        ["-t@example.net"]
    );
}

#[test]
fn sendmail_defaults_sender_to_user_and_applies_full_name_flag() {
    let provider = start_provider();
    let relay = TestRelay::start_daemon(ConfigBuilder::new(&provider).add_listener("./smtp.sock"));
    let user = run_command(Command::new("id").arg("-un"), "").expect_success();
    let address = format!("{}@relay.example.com", user.trim());
    for input in [
        "  disk full\n",
        "Subject: disk\n\n  disk full\n",
        "From x Thu\nSubject: disk\n\n  disk full\n",
    ] {
        let mail = capture_delivery(&provider, || {
            run_sendmail(&relay, "-F Backup a@example.net", input).expect_success()
        });
        assert_eq!(
            mail.get_header("From").unwrap().replace('"', ""),
            format!("Backup <{address}>")
        );
        assert_eq!(
            (decode_body(&mail), &mail.sender),
            ("  disk full\n".into(), &address)
        );
    }
}

#[test]
fn sendmail_falls_back_to_loopback_without_usable_socket() {
    let provider = start_provider();
    let login_config = add_listener_login(
        ConfigBuilder::new(&provider).add_listener("./guarded.sock"),
        "app",
        "secret",
    );
    let relay = TestRelay::start_daemon(login_config.clone());
    let address = format!("address = '127.0.0.1:{}'", relay.get_address().port());
    relay.write_config(
        login_config
            .add_listener("./absent.sock")
            .add_listener("")
            .with_listener_keys(&address),
    );
    let mail = capture_delivery(&provider, || {
        run_sendmail(&relay, "a@example.net", "hi\n").expect_success()
    });
    assert!(mail.get_header("Received").unwrap().contains("[127.0.0.1]"));
}

#[test]
fn sendmail_bs_flag_runs_smtp_on_stdin() {
    let provider = start_provider();
    let relay = TestRelay::start_daemon(build_config(&provider));
    let smtp_commands =
        "HELO app\r\nMAIL FROM:<app@example.com>\r\nRCPT TO:<a@example.net>\r\nDATA\r\nhi\r\n.\r\n";
    for (final_command, expected) in [
        ("QUIT\r\n", "220 250 250 250 354 250 221"),
        ("", "220 250 250 250 354 250"),
    ] {
        let mut replies = String::new();
        let mail = capture_delivery(&provider, || {
            replies = run_sendmail(&relay, "-bs", smtp_commands.to_owned() + final_command)
                .expect_success();
        });
        assert_eq!(
            Vec::from_iter(replies.lines().map(|line| &line[..3])).join(" "),
            expected
        );
        assert_eq!(decode_body(&mail), "hi\n");
    }
}

#[test]
fn sendmail_appends_to_private_dead_letter_without_daemon_or_drop_directory() {
    let relay = TestRelay::new(build_config(&start_provider()));
    for text in ["first", "From second"] {
        let output = run_sendmail(&relay, "-f cron root", format!("Subject: job\n\n{text}\n"));
        assert!(
            output.exit_code == 75
                && output.stderr.contains("smtp.sock")
                && output.stderr.contains("dead.letter"),
            "{output:?}"
        );
    }
    let dead_letter = fs::read_to_string(relay.resolve_path("dead.letter")).unwrap();
    assert!(
        dead_letter.contains("X-Envelope-To: root\nSubject: job\n\nfirst\n\nFrom cron "),
        "{dead_letter}"
    );
    assert!(
        dead_letter.starts_with("From cron ") && dead_letter.ends_with("\n>From second\n\n"),
        "{dead_letter}"
    );
    assert_eq!(
        fs::metadata(relay.resolve_path("dead.letter"))
            .unwrap()
            .permissions()
            .mode()
            & 0o777,
        0o600
    );
}

#[test]
fn sendmail_reports_rejection_and_delivers_to_no_recipient() {
    let provider = start_provider();
    let relay = TestRelay::start_daemon(
        build_config(&provider).with_global_keys("max_message_size = '1KB'"),
    );
    let (oversized_input, too_many_recipients) = (
        "line\n".repeat(1000),
        (0..1001)
            .map(|index| format!("{index}@example.net "))
            .collect::<String>(),
    );
    for (arguments, input, expected_code, expected_error) in [
        ("", "", 64, "specify the recipients"),
        ("-Z root", "", 64, "-Z"),
        ("-t", "Subject: to whom\n", 65, "no address in To"),
        (
            "root a@",
            "bad argument\n",
            65,
            "\"a@\" is not a valid address",
        ),
        (
            "-t",
            "To: root, a@b..c\n",
            65,
            "\"a@b..c\" is not a valid address",
        ),
        ("root", "X-Pacer-Priority: now\n", 65, "554 5.6.0"),
        ("root", &oversized_input, 65, "552 5.3.4"),
        (
            &too_many_recipients,
            "crowd\n",
            65,
            "at most 1000 recipients",
        ),
    ] {
        let output = run_sendmail(&relay, arguments, input);
        assert!(
            output.exit_code == expected_code && output.stderr.contains(expected_error),
            "{output:?}"
        );
        assert!(
            fs::read_to_string(relay.resolve_path("dead.letter"))
                .unwrap_or_default()
                .contains(input)
        );
    }
    let injection_output = run_symlinked_binary(
        &relay,
        "sendmail",
        &["root>\r\nRCPT TO:<other@example.net"],
        "",
    );
    assert_eq!(injection_output.exit_code, 65);
    assert_eq!(
        decode_body(&capture_delivery(&provider, || run_sendmail(
            &relay, "root", "good\n"
        )
        .expect_success())),
        "good\n"
    );
}

#[test]
fn mailq_lists_queued_messages() {
    let mut provider = start_provider();
    provider.stop_server();
    let relay = TestRelay::start_daemon(build_config(&provider));
    run_sendmail(&relay, "waiting@example.net", "hi\n").expect_success();
    for output in [
        run_symlinked_binary(&relay, "mailq", &[], ""),
        run_sendmail(&relay, "-bp", ""),
    ] {
        assert!(output.expect_success().contains("waiting@example.net"));
    }
}

#[test]
fn sendmail_uses_qualified_from_address_as_sender_without_f_flag() {
    let provider = start_provider();
    let relay = TestRelay::start_daemon(ConfigBuilder::new(&provider).add_listener("./smtp.sock"));
    let send_and_get_sender = |arguments, from| {
        let input = format!("From: {from}\nTo: a@example.net\n\nhi\n");
        capture_delivery(&provider, || {
            run_sendmail(&relay, arguments, &input).expect_success()
        })
        .sender
    };
    assert_eq!(
        send_and_get_sender("-t", "Shop <shop@example.com>"),
        "shop@example.com"
    );
    assert_eq!(
        send_and_get_sender("-t -f b@example.com", "shop@example.com"),
        "b@example.com"
    );
    let user = run_command(Command::new("id").arg("-un"), "").expect_success();
    assert_eq!(
        send_and_get_sender("-t", "shop (Shop)"),
        format!("{}@relay.example.com", user.trim())
    );
}

#[test]
fn sendmail_t_flag_parses_obsolete_and_malformed_address_lists() {
    let provider = start_provider();
    let relay = TestRelay::start_daemon(build_config(&provider));
    for (address_list, expected) in [
        (
            "Ann <@a.example,@b.example:ann@example.net>",
            "ann@example.net",
        ),
        ("ann . lee@example.net", "ann.lee@example.net"),
        ("\"ann\".lee@example.net", "ann.lee@example.net"),
        ("a@example.net b@example.net", "a@example.net b@example.net"),
        (
            "a@example.net\n b@example.net",
            "a@example.net b@example.net",
        ),
    ] {
        let mail = capture_delivery(&provider, || {
            run_sendmail(&relay, "-t", format!("To: {address_list}\n\nhi\n")).expect_success()
        });
        assert_eq!(mail.recipients.join(" "), expected, "{address_list}");
    }
}

#[test]
fn sendmail_applies_aliases_file_and_bv_flag_prints_expansion() {
    let provider = start_provider();
    let aliases = "postmaster: root\nroot: ops@example.net\nnobody: /dev/null\n";
    let config = ConfigBuilder::new(&provider)
        .add_listener("./smtp.sock")
        .with_global_keys("aliases_file = 'aliases'");
    let relay = TestRelay::start_daemon(config.with_file("aliases", aliases));
    run_sendmail(&relay, "nobody", "discarded\n").expect_success();
    let hostname = run_command(Command::new("uname").arg("-n"), "").expect_success();
    let short_hostname = hostname.trim().split('.').next().unwrap();
    for recipient in [
        "postmaster+disk",
        "root@relay",
        &format!("root@{short_hostname}"),
    ] {
        let mail = capture_delivery(&provider, || {
            run_sendmail(&relay, recipient, "hi\n").expect_success()
        });
        assert_eq!(mail.recipients, ["ops@example.net"], "{recipient}");
    }
    relay.wait_for_status("/queued", 0);
    assert_eq!(
        (provider.count_accepted(), &relay.get_status()["failed"]),
        (3, &0.into())
    );

    assert_eq!(
        run_sendmail(&relay, "-bv postmaster nobody a@example.net", "").expect_success(),
        "postmaster goes to ops@example.net\nnobody is discarded\na@example.net goes to the provider\n"
    );
    assert_eq!(run_sendmail(&relay, "-bv www", "").exit_code, 67);
    for option in ["-bi", "-I"] {
        run_sendmail(&relay, option, "").expect_success();
    }
}

#[test]
fn sendmail_tolerates_errors_in_unrelated_config_keys() {
    let provider = start_provider();
    let relay = TestRelay::start_daemon(build_config(&provider));
    let valid_toml = fs::read_to_string(relay.get_config_path()).unwrap();
    for invalid_toml in [
        "[retry]\nunknown = 1\n",
        "[retry]\ngive_up_after = 5 days\n",
    ] {
        fs::write(
            relay.get_config_path(),
            format!("{valid_toml}\n{invalid_toml}"),
        )
        .unwrap();
        capture_delivery(&provider, || {
            run_sendmail(&relay, "root", "hi\n").expect_success()
        });
    }
    fs::write(
        relay.get_config_path(),
        valid_toml.replace("\"spool\"", "\"spool"),
    )
    .unwrap();
    assert_eq!(run_sendmail(&relay, "root", "hi\n").exit_code, 78);
}

#[test]
fn sendmail_t_flag_rejects_recipients_after_malformed_header_line() {
    let relay = TestRelay::start_daemon(ConfigBuilder::new(&start_provider()));
    let text = "Subject: one\ntwo\nTo: customer@example.net\nBcc: archive@example.com\n\nHello\n";
    let output = relay.run_cli_with_input(&["sendmail", "-t"], text);
    assert!(
        output.exit_code == 65 && output.stderr.contains("precedes To or Cc"),
        "{output:?}"
    );
}
