//! The options of `init`. Each comes from its flag, or else from a terminal prompt.

use std::fmt::Display;
use std::io::{self, IsTerminal, Write};
use std::path::Path;

use anyhow::Result;
use clap::ValueEnum;

use crate::cli::exit::CliExitCode;
use crate::cli::hash_password::prompt_without_echo;
use crate::config::upstream::{ApiKind, TransportMode};
use crate::config::{Preset, split_limits};
use scheduler::rate_limit::{InvalidLimitError, Limit};

const SYSTEM_ALIASES_PATH: &str = "/etc/aliases";

#[derive(clap::Args)]
pub struct InitArgs {
    /// bird, ses, microsoft365, gmail, azure, resend, sendgrid, mailgun, or other
    #[arg(long, value_name = "NAME")]
    provider: Option<String>,
    /// smtp, https (the provider's API), or both (a backlog is sent in batches) [default: smtp]
    #[arg(long, value_name = "HOW")]
    transport: Option<String>,
    /// Your quota, such as "100/1m, 5000 recipients/24h", or "none"
    #[arg(long, alias = "limit", value_name = "QUOTA")]
    limits: Vec<String>,
    /// The provider's region, such as us-east-1
    #[arg(long)]
    region: Option<String>,
    /// The username, if the provider has no fixed one
    #[arg(long, value_name = "NAME")]
    username: Option<String>,
    /// The provider's SMTP server; overrides the preset
    #[arg(long, value_name = "HOST:PORT")]
    address: Option<String>,
    /// Mailgun over HTTPS: your sending domain
    #[arg(long)]
    domain: Option<String>,
    /// The aliases file for local recipients, such as /etc/aliases
    #[arg(long, value_name = "FILE")]
    aliases_file: Option<String>,
    /// Microsoft 365: your tenant (directory) id
    #[arg(long, value_name = "ID")]
    tenant: Option<String>,
    /// Microsoft 365 and Gmail: the OAuth client id
    #[arg(long, value_name = "ID")]
    client_id: Option<String>,
}

/// The resolved options of `init`. A field that is `None` uses the preset's value.
pub struct InitOptions {
    pub preset: &'static Preset,
    pub transport: TransportMode,
    pub address: Option<String>,
    pub region: Option<String>,
    pub username: Option<String>,
    pub domain: Option<String>,
    pub tenant: Option<String>,
    pub client_id: Option<String>,
    pub limits: Option<Vec<String>>,
    pub aliases_file: Option<String>,
}

/// The reason that the value of a flag, or the input at a prompt, is invalid.
#[derive(Debug, thiserror::Error)]
enum OptionValueError {
    #[error("expected smtp, https or both")]
    UnknownTransport,
    #[error("expected yes or no")]
    NotYesOrNo,
    #[error("expected one non-empty line of text")]
    NotSingleLine,
    #[error("expected a limit such as 100/1m, or \"none\"")]
    NoLimits,
    #[error(transparent)]
    InvalidLimit(#[from] InvalidLimitError),
}

impl InitOptions {
    pub fn collect_options(arguments: InitArgs) -> Result<InitOptions> {
        let provider = arguments
            .provider
            .or(arguments.address.as_ref().map(|_| "other".into()));
        let preset = resolve_required_option(
            "provider",
            provider,
            &format!("One of {}", Preset::format_names()),
            Preset::find_preset,
        )?;
        let api_kind = preset.api.as_ref().map(|api| api.kind);
        let transport = resolve_defaulted_option(
            "transport",
            arguments.transport,
            api_kind.map(build_transport_prompt),
            parse_transport,
        )?;
        let transport = transport.unwrap_or_default();
        let https_api = api_kind.filter(|_| transport == TransportMode::Https);

        let has_oauth_placeholder = |placeholder| {
            preset
                .oauth_template
                .as_ref()
                .is_some_and(|template| template.contains(placeholder))
        };
        let address_prompt =
            (!preset.has_address()).then(|| "The SMTP server, such as smtp.example.com:587".into());
        let region_example = preset
            .region_example
            .as_ref()
            .filter(|_| arguments.address.is_none());
        let region_prompt = region_example.map(|example| format!("The region, such as {example}"));
        let domain_prompt = (https_api == Some(ApiKind::Mailgun) && arguments.username.is_none())
            .then(|| "Your sending domain, such as mg.example.com".into());
        let tenant_prompt =
            has_oauth_placeholder("{tenant}").then(|| "Your Entra tenant (directory) id".into());
        let client_id_prompt =
            has_oauth_placeholder("{client_id}").then(|| "The OAuth client's id".into());
        Ok(InitOptions {
            preset,
            transport,
            address: resolve_conditional_option(
                "address",
                arguments.address,
                address_prompt,
                parse_single_line,
            )?,
            region: resolve_conditional_option(
                "region",
                arguments.region,
                region_prompt,
                parse_single_line,
            )?,
            username: resolve_username(arguments.username, preset, https_api)?,
            domain: resolve_conditional_option(
                "domain",
                arguments.domain,
                domain_prompt,
                parse_single_line,
            )?,
            tenant: resolve_conditional_option(
                "tenant",
                arguments.tenant,
                tenant_prompt,
                parse_single_line,
            )?,
            client_id: resolve_conditional_option(
                "client-id",
                arguments.client_id,
                client_id_prompt,
                parse_single_line,
            )?,
            limits: resolve_limits(arguments.limits, preset, https_api)?,
            aliases_file: resolve_aliases_file(arguments.aliases_file)?,
        })
    }

    /// Returns whether credentials come from the AWS default provider chain, so that no secret file
    /// is needed.
    pub fn uses_aws_credential_chain(&self) -> bool {
        let is_ses = self
            .preset
            .api
            .as_ref()
            .is_some_and(|api| api.kind == ApiKind::Ses);
        is_ses && self.transport == TransportMode::Https && self.username.is_none()
    }

    /// Returns the provider's term for the secret, for use in prompts.
    pub fn get_secret_name(&self) -> &str {
        let api = self
            .preset
            .api
            .as_ref()
            .filter(|_| self.transport == TransportMode::Https);
        api.and_then(|api| api.secret_name.as_deref())
            .unwrap_or(&self.preset.secret_name)
    }
}

fn build_transport_prompt(api_kind: ApiKind) -> String {
    let mut prompt = String::from(
        "How to send. Leave it empty for smtp.\n  \
         smtp   keeps each message exactly as it is\n  \
         https  uses the provider's API, for a host where SMTP is blocked",
    );
    if api_kind.has_batches() {
        prompt += "\n  both   sends a backlog many times faster, in batches, and the rest by SMTP";
    }
    prompt
}

/// Resolves `--username`. `https_api` is the API used instead of SMTP, if any.
fn resolve_username(
    flag_value: Option<String>,
    preset: &Preset,
    https_api: Option<ApiKind>,
) -> Result<Option<String>> {
    match https_api {
        Some(ApiKind::Ses) => {
            let prompt =
                "An access key's id. Leave it empty to use this host's role or AWS's variables";
            resolve_defaulted_option(
                "username",
                flag_value,
                Some(prompt.into()),
                parse_single_line,
            )
        }
        Some(ApiKind::Mailgun) => {
            resolve_conditional_option("username", flag_value, None, parse_single_line)
        }
        _ => resolve_conditional_option(
            "username",
            flag_value,
            preset.username_hint.clone(),
            parse_single_line,
        ),
    }
}

fn resolve_limits(
    flag_values: Vec<String>,
    preset: &Preset,
    https_api: Option<ApiKind>,
) -> Result<Option<Vec<String>>> {
    let flag_value = (!flag_values.is_empty()).then(|| flag_values.join(";"));
    let build_prompt = |alternative| {
        let hint = preset.quota_hint.as_ref()?;
        Some(format!(
            "Your quota. {hint}\nPut commas between limits, or {alternative}"
        ))
    };
    if https_api.is_some_and(ApiKind::can_report_quota) {
        resolve_defaulted_option(
            "limits",
            flag_value,
            build_prompt("leave it empty to use the quota that the API reports"),
            parse_limits,
        )
    } else {
        resolve_conditional_option(
            "limits",
            flag_value,
            build_prompt("enter \"none\" to throttle only on refusals"),
            parse_limits,
        )
    }
}

fn resolve_aliases_file(flag_value: Option<String>) -> Result<Option<String>> {
    if flag_value.is_some() || !Path::new(SYSTEM_ALIASES_PATH).exists() {
        return resolve_conditional_option("aliases-file", flag_value, None, parse_single_line);
    }
    let prompt = format!(
        "Should mail for root and other local names go where {SYSTEM_ALIASES_PATH} says? Leave it empty for no"
    );
    let is_confirmed = resolve_defaulted_option("yes or no", None, Some(prompt), parse_yes_no)?;
    Ok((is_confirmed == Some(true)).then(|| SYSTEM_ALIASES_PATH.into()))
}

/// Prompts for the secret called `secret_name`. Returns an empty string if there is no terminal or
/// the user enters nothing.
pub fn prompt_secret(secret_name: &str) -> io::Result<String> {
    if !can_prompt() {
        return Ok(String::new());
    }
    Ok(prompt_without_echo(&format!(
        "The {secret_name} (not shown; leave it empty to add it later)"
    ))?
    .trim()
    .into())
}

fn can_prompt() -> bool {
    io::stdin().is_terminal() && io::stderr().is_terminal()
}

/// Resolves an option that only some providers require. Returns `None` if both `flag_value` and
/// `prompt` are `None`.
fn resolve_conditional_option<T, E: Display>(
    flag: &str,
    flag_value: Option<String>,
    prompt: Option<String>,
    parse_value: impl Fn(&str) -> Result<T, E>,
) -> Result<Option<T>> {
    let is_required = flag_value.is_some() || prompt.is_some();
    is_required
        .then(|| {
            resolve_required_option(flag, flag_value, &prompt.unwrap_or_default(), parse_value)
        })
        .transpose()
}

/// Resolves an option that has a default. Prompts only on a terminal, and returns `None` for empty
/// input.
fn resolve_defaulted_option<T, E: Display>(
    flag: &str,
    flag_value: Option<String>,
    prompt: Option<String>,
    parse_value: impl Fn(&str) -> Result<T, E>,
) -> Result<Option<T>> {
    let parse_value = |text: &str| (!text.is_empty()).then(|| parse_value(text)).transpose();
    resolve_conditional_option(
        flag,
        flag_value,
        prompt.filter(|_| can_prompt()),
        parse_value,
    )
    .map(Option::flatten)
}

/// Parses `flag_value`, or else repeats `prompt` until `parse_value` succeeds. Returns a usage
/// error that names `flag` if the value is invalid, or is missing and there is no terminal.
fn resolve_required_option<T, E: Display>(
    flag: &str,
    flag_value: Option<String>,
    prompt: &str,
    parse_value: impl Fn(&str) -> Result<T, E>,
) -> Result<T> {
    if let Some(text) = flag_value {
        return parse_value(text.trim())
            .map_err(|error| CliExitCode::Usage.with_message(format!("--{flag}: {error}")));
    }
    let missing_error =
        || CliExitCode::Usage.with_message(format!("--{flag} is required. {prompt}."));
    if !can_prompt() {
        return Err(missing_error());
    }
    let mut current_prompt = prompt.to_owned();
    loop {
        write!(io::stderr(), "{current_prompt}\n{flag}: ")?;
        let line = io::stdin().lines().next().ok_or_else(missing_error)??;
        match parse_value(line.trim()) {
            Ok(value) => return Ok(value),
            Err(error) => current_prompt = error.to_string(),
        }
    }
}

fn parse_transport(text: &str) -> Result<TransportMode, OptionValueError> {
    TransportMode::from_str(text, true).map_err(|_| OptionValueError::UnknownTransport)
}

fn parse_yes_no(text: &str) -> Result<bool, OptionValueError> {
    match &*text.to_lowercase() {
        "y" | "yes" => Ok(true),
        "n" | "no" => Ok(false),
        _ => Err(OptionValueError::NotYesOrNo),
    }
}

fn parse_single_line(text: &str) -> Result<String, OptionValueError> {
    if text.is_empty() || text.contains(char::is_control) {
        return Err(OptionValueError::NotSingleLine);
    }
    Ok(text.into())
}

fn parse_limits(text: &str) -> Result<Vec<String>, OptionValueError> {
    if text.eq_ignore_ascii_case("none") {
        return Ok(Vec::new());
    }
    let limits: Vec<String> = split_limits(text).map(String::from).collect();
    if limits.is_empty() {
        return Err(OptionValueError::NoLimits);
    }
    for limit in &limits {
        Limit::try_from(limit.clone())?;
    }
    Ok(limits)
}
