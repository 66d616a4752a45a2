//! Connects to the Redis server of `[shared]`, and prints the result.

use std::io::{self, Write};

use crate::cli::exit::CliExitCode;
use crate::redis_limiter::RelayCluster;

/// Connects to the Redis server of `cluster` and writes the result to `output`. Returns the exit
/// code for the failure, or `None` on success.
pub async fn check_redis(
    output: &mut impl Write,
    cluster: &RelayCluster,
) -> io::Result<Option<CliExitCode>> {
    let label = "Redis";
    let error = match cluster.check_access().await {
        Ok(address) => {
            writeln!(output, "  ok      {label:10}  {address}")?;
            return Ok(None);
        }
        Err(error) => error,
    };
    let (exit_code, remediation) = if error.is_access_denied {
        (
            CliExitCode::NoPermission,
            "check the password under [shared], and the Redis user's permissions",
        )
    } else {
        (
            CliExitCode::Unavailable,
            "check that Redis is running, and `url` and `ca_file` under [shared]",
        )
    };
    writeln!(
        output,
        "  FAILED  {label:10}  {error}\n  To fix: {remediation}."
    )?;
    Ok(Some(exit_code))
}
