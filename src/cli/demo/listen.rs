//! `demo --listen`: prints the address to send to, then each message that reaches the provider.

use std::io::{self, Write};
use std::net::{Ipv4Addr, TcpListener};
use std::time::Duration;

use anyhow::{Result, ensure};
use bytesize::ByteSize;
use console::style;
use mail_parser::MessageParser;

use super::environment::{DemoEnvironment, QUOTA};
use crate::mime::sanitize_line;
use mock_provider::RecordedMessage;

const DEFAULT_PORT: u16 = 2525;
const MAX_FIELD_LENGTH: usize = 200;
const POLL_INTERVAL: Duration = Duration::from_millis(100);

/// Returns the relay's default port if it is free, otherwise 0 (an ephemeral port).
pub fn select_listen_port() -> u16 {
    TcpListener::bind((Ipv4Addr::LOCALHOST, DEFAULT_PORT)).map_or(0, |_| DEFAULT_PORT)
}

pub fn run_listen_demo(mut environment: DemoEnvironment) -> Result<()> {
    let address = style(environment.relay.get_tcp_address()?).bold();
    let program = std::env::args().next().unwrap_or_default();
    let config_path = environment.directory.get_config_path();
    let log_path = environment.directory.join_path("log");
    let link = style(request_console_link(&environment)?).cyan();
    writeln!(
        io::stdout(),
        "Point your application at {address}, with no TLS and no login.\n\
         A mock provider accepts {QUOTA} messages a second, and nothing leaves this host.\n\n\
         Watch it in the console. This login link is single-use:\n\n  {link}\n\n\
         Or, in another terminal:\n\n  \
           export SMTP_PACER_CONFIG={}\n  \
           echo 'Subject: Hello' | {program} sendmail you@example.net\n  \
           {program} status\n  \
           {program} console\n  \
           tail {}\n\n\
         Waiting for mail. Ctrl-C stops, and removes everything.\n",
        config_path.display(),
        log_path.display(),
    )?;
    let mut message_count = 0;
    while environment.sleep_and_check_running(POLL_INTERVAL)? {
        for message in environment.provider.take_recording().messages {
            message_count += 1;
            writeln!(
                io::stdout(),
                "{message_count:4}  {}",
                format_arrival(&message)
            )?;
        }
    }
    Ok(())
}

fn request_console_link(environment: &DemoEnvironment) -> Result<String> {
    let output = environment
        .directory
        .build_command()
        .arg("console")
        .output()?;
    ensure!(
        output.status.success(),
        "cannot get a console link: {}",
        String::from_utf8_lossy(&output.stderr).trim()
    );
    Ok(String::from_utf8(output.stdout)?.trim().into())
}

fn format_arrival(message: &RecordedMessage) -> String {
    let headers = MessageParser::new().parse_headers(&message.content);
    let subject = headers
        .as_ref()
        .and_then(|headers| headers.subject())
        .unwrap_or("(no subject)");
    let time = jiff::ZonedDateTime::now().strftime("%H:%M:%S").to_string();
    let envelope = sanitize_line(
        &format!("{} → {}", message.sender, message.recipients.join(", ")),
        MAX_FIELD_LENGTH,
    );
    let size = ByteSize(message.content.len() as u64);
    format!(
        "{}  {envelope}  {}  {}",
        style(time).dim(),
        style(sanitize_line(subject, MAX_FIELD_LENGTH)).bold(),
        style(size).dim()
    )
}
