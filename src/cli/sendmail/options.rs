//! The sendmail-compatible command-line options.

use clap::{ArgAction, Parser, ValueEnum};

/// Submit mail from standard input; compatible with the sendmail program
#[derive(Parser)]
#[command(name = "sendmail", args_override_self = true, disable_help_flag = true)]
pub struct SendmailArgs {
    /// Also send to the addresses in To, Cc and Bcc
    #[arg(short = 't')]
    pub reads_recipients: bool,
    /// Do not end the message at a line with only a dot
    #[arg(short = 'i')]
    ignores_dots: bool,
    /// The envelope sender [default: the address in From, else your user name]
    #[arg(
        short = 'f',
        short_alias = 'r',
        value_name = "ADDRESS",
        allow_hyphen_values = true
    )]
    pub sender: Option<String>,
    /// The sender's name, for a message with no From
    #[arg(short = 'F', value_name = "NAME", allow_hyphen_values = true)]
    pub full_name: Option<String>,
    /// -N never suppresses bounces
    #[arg(short = 'N', value_name = "WHEN")]
    notify: Option<String>,
    /// The operation mode
    #[arg(short = 'b', default_value = "m")]
    mode: SendmailMode,
    /// Send queued mail, like `drain`
    #[arg(short = 'q', num_args = 0..=1, default_missing_value = "", value_name = "IGNORED")]
    queue_run: Option<String>,
    /// The same as -bi
    #[arg(short = 'I')]
    rebuilds_aliases: bool,
    /// -oi is the same as -i; other values are ignored
    #[arg(short = 'o', value_name = "OPTION")]
    settings: Vec<String>,
    #[arg(short = 'B', short_aliases = ['A', 'e', 'h', 'L', 'O', 'R', 'V', 'X'], hide = true)]
    ignored_values: Vec<String>,
    #[arg(short = 'v', short_aliases = ['G', 'm', 'n', 'U'], hide = true)]
    ignored_flags: bool,
    /// Print help
    #[arg(long, action = ArgAction::Help)]
    help: Option<bool>,
    pub recipients: Vec<String>,
}

#[derive(Clone, Copy, ValueEnum)]
pub enum SendmailMode {
    /// Submit a message
    #[value(name = "m")]
    Submit,
    /// Run an SMTP session on standard input and output
    #[value(name = "s")]
    Smtp,
    /// List the queue, as mailq does
    #[value(name = "p")]
    List,
    /// Print the destination of each recipient
    #[value(name = "v")]
    Verify,
    /// Do nothing, as there is no alias database to rebuild
    #[value(name = "i")]
    RebuildAliases,
    #[value(skip)]
    Drain,
}

impl SendmailArgs {
    pub fn resolve_mode(&self) -> SendmailMode {
        if self.queue_run.is_some() {
            SendmailMode::Drain
        } else if self.rebuilds_aliases {
            SendmailMode::RebuildAliases
        } else {
            self.mode
        }
    }

    pub fn should_end_at_dot(&self) -> bool {
        !self.ignores_dots && !self.settings.iter().any(|option| option == "i")
    }

    pub fn should_suppress_dsn(&self) -> bool {
        self.notify
            .as_ref()
            .is_some_and(|notify| notify.eq_ignore_ascii_case("never"))
    }
}
