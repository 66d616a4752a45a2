//! The reasons for rejecting an incoming message. Each error message is a single line of ASCII.

use std::io;

use crate::mime::MessageError;

#[derive(Debug, thiserror::Error)]
pub enum IntakeError {
    #[error("The message is larger than the limit of {0} bytes")]
    TooLarge(u64),
    #[error(transparent)]
    InvalidMessage(#[from] MessageError),
    #[error("<{}> is not a valid address", .0.escape_default())]
    InvalidAddress(String),
    #[error("A message needs from 1 to {} recipients", crate::mime::MAX_RECIPIENTS)]
    InvalidRecipientCount,
    #[error("The sender {} may not send as <{}>; see its may_send_as", .sender.escape_default(), .from.escape_default())]
    ForbiddenFrom { sender: String, from: String },
    #[error("The relay's disk is nearly full; try again later")]
    LowDiskSpace,
    #[error("The message could not be stored; try again later")]
    Spool(#[source] spool::SpoolError),
    #[error("The relay is stopping; try again later")]
    Stopping,
}

impl IntakeError {
    /// Returns whether a retry of the same message may succeed.
    pub fn is_temporary(&self) -> bool {
        matches!(
            self,
            IntakeError::LowDiskSpace | IntakeError::Spool(_) | IntakeError::Stopping
        )
    }
}

impl From<spool::SpoolError> for IntakeError {
    fn from(error: spool::SpoolError) -> IntakeError {
        match error {
            spool::SpoolError::DiskFull => IntakeError::LowDiskSpace,
            spool::SpoolError::Io(error) if error.kind() == io::ErrorKind::StorageFull => {
                IntakeError::LowDiskSpace
            }
            error => IntakeError::Spool(error),
        }
    }
}

impl From<io::Error> for IntakeError {
    fn from(error: io::Error) -> IntakeError {
        spool::SpoolError::Io(error).into()
    }
}
