//! Migration help: maps the environment variables of the boky/postfix image to their equivalents.

use super::source::ConfigError;

const VARIABLE_EQUIVALENTS: [(&str, &str); 18] = [
    ("RELAYHOST", "SMTP_PACER_UPSTREAM_ADDRESS"),
    ("RELAYHOST_USERNAME", "SMTP_PACER_UPSTREAM_USERNAME"),
    ("RELAYHOST_PASSWORD", "SMTP_PACER_UPSTREAM_PASSWORD"),
    (
        "RELAYHOST_PASSWORD_FILE",
        "SMTP_PACER_UPSTREAM_PASSWORD_FILE",
    ),
    (
        "RELAYHOST_TLS_LEVEL",
        "SMTP_PACER_UPSTREAM_TLS (starttls, implicit or none)",
    ),
    (
        "POSTFIX_smtp_tls_security_level",
        "SMTP_PACER_UPSTREAM_TLS (starttls, implicit or none)",
    ),
    ("XOAUTH2_CLIENT_ID", "SMTP_PACER_UPSTREAM_OAUTH_CLIENT_ID"),
    ("XOAUTH2_SECRET", "SMTP_PACER_UPSTREAM_OAUTH_CLIENT_SECRET"),
    (
        "XOAUTH2_INITIAL_REFRESH_TOKEN",
        "SMTP_PACER_UPSTREAM_OAUTH_REFRESH_TOKEN",
    ),
    (
        "XOAUTH2_TOKEN_ENDPOINT",
        "SMTP_PACER_UPSTREAM_OAUTH_TOKEN_URL",
    ),
    (
        "ALLOWED_SENDER_DOMAINS",
        "SMTP_PACER_SENDERS='[{ name = \"all\", may_send_as = [\"*@example.com\"] }]'",
    ),
    (
        "ALLOW_EMPTY_SENDER_DOMAINS",
        "nothing: every sender is allowed by default",
    ),
    ("POSTFIX_mynetworks", "SMTP_PACER_LISTEN_NETWORKS"),
    ("POSTFIX_myhostname", "SMTP_PACER_HOSTNAME"),
    ("POSTFIX_message_size_limit", "SMTP_PACER_MAX_MESSAGE_SIZE"),
    (
        "SMTPD_SASL_USERS",
        "SMTP_PACER_LISTEN_LOGINS, with hashes from `smtp-pacer hash-password`",
    ),
    ("DKIM_AUTOGENERATE", "nothing: the provider signs the mail"),
    ("LOG_FORMAT", "SMTP_PACER_LOG_FORMAT (text or json)"),
];

/// Returns an error that lists the equivalent of each boky/postfix variable for which `is_set` is
/// true, or `None` if there is none.
pub fn build_migration_error(is_set: impl Fn(&str) -> bool) -> Option<ConfigError> {
    let set_variables: Vec<_> = VARIABLE_EQUIVALENTS
        .iter()
        .filter(|(postfix_variable, _)| is_set(postfix_variable))
        .collect();
    // `LOG_FORMAT` alone does not indicate that image, because many other programs read it.
    if set_variables
        .iter()
        .all(|(postfix_variable, _)| *postfix_variable == "LOG_FORMAT")
    {
        return None;
    }
    let lines = set_variables.iter().map(|(postfix_variable, equivalent)| {
        format!("\n  {postfix_variable} becomes {equivalent}")
    });
    Some(ConfigError {
        origin: "the environment".into(),
        message: format!(
            "these variables are for boky/postfix, and are not read here:{}\n  \
             Also set SMTP_PACER_UPSTREAM_LIMITS to your quota and SMTP_PACER_LISTEN_NETWORKS to who \
             may send, and send to port 2525",
            lines.collect::<String>()
        ),
    })
}
