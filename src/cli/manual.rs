//! `manual`: prints the manual page or shell completions, both generated from the clap definitions.

use std::io::{self, Write};

use anyhow::Result;
use clap::Command;
use clap_complete::Shell;
use clap_mangen::Man;

use super::exit::CliExitCode;

const TRAILING_SECTIONS: &str = r#".SH SIGNALS
SIGHUP makes \fBserve\fR reload its configuration, secrets and certificates.
SIGTERM makes it wait for the replies in flight, then exit.
.SH "EXIT STATUS"
As in \fBsysexits.h\fR: 0 success, 64 usage, 65 bad data, 66 no input, 67 no such user (\fBsendmail \-bv\fR),
69 unreachable, 73 cannot create, 75 try again, 77 no permission, 78 configuration.
\fBstatus \-\-check\fR gives 1 for a problem.
.SH FILES
.TP
/etc/smtp\-pacer/config.toml
The configuration file.
.TP
/etc/smtp\-pacer/secrets/
Passwords and keys, one per file.
.TP
/var/lib/smtp\-pacer/
The spool, which stores queued mail.
.TP
/usr/share/doc/smtp\-pacer/
The guides, with every setting.
"#;

#[derive(clap::Args)]
pub struct ManualArgs {
    /// Print completions for this shell instead of the manual page
    shell: Option<Shell>,
}

pub fn run_manual_command(
    ManualArgs { shell }: ManualArgs,
    command: Command,
) -> Result<CliExitCode> {
    let mut command = command.disable_help_subcommand(true);
    // clap_complete panics on a write error, so the output is buffered in memory.
    let mut buffer = Vec::new();
    match shell {
        Some(shell) => clap_complete::generate(shell, &mut command, "smtp-pacer", &mut buffer),
        None => render_man_page(command, &mut buffer)?,
    }
    io::stdout().write_all(&buffer)?;
    Ok(CliExitCode::Ok)
}

/// Renders a single page for all subcommands. `clap_mangen` by itself generates one page per
/// subcommand.
fn render_man_page(command: Command, output: &mut Vec<u8>) -> io::Result<()> {
    let man = Man::new(command.clone());
    man.render_title(output)?;
    man.render_name_section(output)?;
    man.render_synopsis_section(output)?;
    man.render_options_section(output)?;
    writeln!(output, ".SH COMMANDS")?;
    render_subcommands(&command, command.get_name(), output)?;
    output.write_all(TRAILING_SECTIONS.as_bytes())
}

fn render_subcommands(
    parent: &Command,
    command_path: &str,
    output: &mut Vec<u8>,
) -> io::Result<()> {
    for command in parent
        .get_subcommands()
        .filter(|command| !command.is_hide_set())
    {
        let command_path = format!("{command_path} {}", command.get_name());
        let man = Man::new(
            command
                .clone()
                .bin_name(&command_path)
                .disable_help_flag(true)
                .disable_help_subcommand(true),
        );
        let mut sections = Vec::new();
        man.render_synopsis_section(&mut sections)?;
        man.render_description_section(&mut sections)?;
        man.render_options_section(&mut sections)?;
        writeln!(output, ".SS \"{command_path}\"")?;
        for line in String::from_utf8_lossy(&sections).lines() {
            writeln!(
                output,
                "{}",
                if line.starts_with(".SH") { ".PP" } else { line }
            )?;
        }
        render_subcommands(command, &command_path, output)?;
    }
    Ok(())
}
