//! Updates the problem registry, and logs when a problem starts or ends.

use tracing::{error, info};

use crate::problem::{ProblemKind, ProblemRegistry};

/// Raises the problem `kind` with `text`, or clears it if `text` is `None`.
pub fn update_problem(problems: &ProblemRegistry, kind: ProblemKind, text: Option<String>) {
    let name = kind.get_name();
    match text {
        Some(reason) if problems.raise_problem(kind, reason.clone()) => {
            error!(reason, "the {name} has a problem; mail delivery continues");
        }
        None if problems.clear_problem(kind) => info!("the {name} has recovered"),
        _ => {}
    }
}
