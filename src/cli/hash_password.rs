//! `hash-password`: hashes a password for a listener's `logins`.

use std::io::{self, IsTerminal, Read, Write};

use anyhow::Result;
use argon2::{Argon2, Params, PasswordHasher};
use rustix::termios::{LocalModes, OptionalActions, tcgetattr, tcsetattr};

use super::exit::CliExitCode;

// The daemon allocates this memory for each password verification. Of OWASP's equivalent Argon2id
// parameter sets, this one uses the least memory.
const ARGON2_MEMORY_KIB: u32 = 7 << 10;
const ARGON2_ITERATIONS: u32 = 5;
const MAX_PASSWORD_BYTES: usize = 256;

pub fn run_hash_password_command() -> Result<CliExitCode> {
    let input = if io::stdin().is_terminal() {
        prompt_new_password()?
    } else {
        read_piped_password()?
    };
    let password = input
        .trim_start_matches('\u{feff}')
        .trim_end_matches(['\r', '\n']);
    if password.is_empty()
        || password.len() > MAX_PASSWORD_BYTES
        || password.contains(char::is_control)
    {
        return Err(CliExitCode::DataError.with_message(format!(
            "the password must be a single line of 1 to {MAX_PASSWORD_BYTES} bytes"
        )));
    }
    let argon2 = Argon2::from(Params::new(ARGON2_MEMORY_KIB, ARGON2_ITERATIONS, 1, None)?);
    writeln!(
        io::stdout(),
        "{}",
        argon2.hash_password(password.as_bytes())?
    )?;
    Ok(CliExitCode::Ok)
}

fn prompt_new_password() -> Result<String> {
    let password = prompt_without_echo("Password")?;
    if password != prompt_without_echo("Again")? {
        return Err(CliExitCode::DataError.with_message("the two passwords differ"));
    }
    Ok(password)
}

/// Prints `prompt` and reads one line from the terminal with echo disabled.
pub fn prompt_without_echo(prompt: &str) -> io::Result<String> {
    let original_termios = tcgetattr(io::stdin())?;
    let mut no_echo_termios = original_termios.clone();
    no_echo_termios.local_modes.remove(LocalModes::ECHO);
    no_echo_termios.local_modes.insert(LocalModes::ECHONL);
    tcsetattr(io::stdin(), OptionalActions::Now, &no_echo_termios)?;
    let line =
        write!(io::stderr(), "{prompt}: ").and_then(|()| io::stdin().lines().next().transpose());
    tcsetattr(io::stdin(), OptionalActions::Now, &original_termios)?;
    Ok(line?.unwrap_or_default())
}

fn read_piped_password() -> Result<String> {
    io::read_to_string(io::stdin().take(4 * MAX_PASSWORD_BYTES as u64)).map_err(|error| {
        CliExitCode::DataError.with_message(format!("cannot read the password: {error}"))
    })
}
