//! `queue export`: writes messages as stored. Each file is readable only by its owner, and is
//! renamed to its final name once complete.

use std::fs;
use std::io::{self, Write};
use std::path::Path;

use anyhow::Result;
use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use tempfile::NamedTempFile;

use super::selection::{
    SelectionArgs, collect_requested_ids, ensure_none_missing, format_message_count,
};
use crate::admin::socket::{ControlClient, ControlRequest, ControlResponse};
use crate::cli::exit::CliExitCode;

pub async fn run_export_command(
    control: &ControlClient,
    selection: SelectionArgs,
    output_directory: &Path,
) -> Result<()> {
    let map_write_error = |error: io::Error| {
        CliExitCode::CannotCreate.with_message(format!(
            "cannot write to {}: {error}",
            output_directory.display()
        ))
    };
    fs::create_dir_all(output_directory).map_err(map_write_error)?;
    let mut missing_ids = collect_requested_ids(&selection.filter);
    let mut found_count = 0;
    let mut written_count = 0;
    let mut current_file = None;
    let mut responses = control
        .send_request(ControlRequest::Export(selection.filter))
        .await?;
    while let Some(response) = responses.read_response().await? {
        current_file = match (response, current_file) {
            (ControlResponse::Entry(entry), _) => {
                missing_ids.remove(&entry.id);
                found_count += 1;
                Some((
                    NamedTempFile::new_in(output_directory).map_err(map_write_error)?,
                    entry.id,
                ))
            }
            (ControlResponse::Content(chunk), Some((file, id))) if chunk.is_empty() => {
                file.persist(output_directory.join(id + ".eml"))
                    .map_err(|error| map_write_error(error.error))?;
                written_count += 1;
                None
            }
            (ControlResponse::Content(chunk), Some((mut file, id))) => {
                file.write_all(&BASE64_STANDARD.decode(chunk)?)
                    .map_err(map_write_error)?;
                Some((file, id))
            }
            _ => None,
        };
    }
    if selection.json {
        writeln!(
            io::stdout(),
            "{}",
            serde_json::json!({"exported": written_count})
        )?;
    } else {
        writeln!(
            io::stdout(),
            "{} written to {}",
            format_message_count(written_count),
            output_directory.display()
        )?;
    }
    if written_count < found_count {
        return Err(CliExitCode::DataError.with_message(format!(
            "{} could not be read from the spool",
            format_message_count(found_count - written_count)
        )));
    }
    ensure_none_missing(missing_ids)
}
