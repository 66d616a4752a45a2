//! `init`: writes an initial configuration file and its secret files, and prints the next steps. It
//! overwrites nothing, and writes nothing unless the generated configuration is valid.

mod options;

use std::fs::{self, DirBuilder, File, Permissions};
use std::io::{self, Write};
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt, PermissionsExt};
use std::path::Path;

use anyhow::Result;

use super::exit::CliExitCode;
use crate::config::upstream::TransportMode;
use crate::config::{self, Config, SecretFile, UpstreamConfig, UpstreamCredentials};
pub use options::InitArgs;
use options::InitOptions;

pub fn run_init_command(config_path: Option<&Path>, arguments: InitArgs) -> Result<CliExitCode> {
    let config_path =
        std::path::absolute(config_path.unwrap_or(Path::new(config::DEFAULT_CONFIG_PATH)))?;
    if config_path.symlink_metadata().is_ok() {
        let hint = "edit it, or specify another path with --config";
        return Err(CliExitCode::CannotCreate
            .with_message(format!("{} exists already; {hint}", config_path.display())));
    }
    let is_system_service = config_path == Path::new(config::DEFAULT_CONFIG_PATH);
    let options = InitOptions::collect_options(arguments)?;
    let text = render_config(&options, is_system_service);
    let config = Config::from_toml(&text, &config_path)
        .map_err(|error| CliExitCode::Usage.with_message(error.message))?;

    create_directory(config_path.parent().unwrap_or(&config_path), 0o755)
        .map_err(map_create_error(&config_path))?;
    let mut next_steps = Vec::new();
    for (secret_path, secret_name) in
        list_secret_files(&config.upstreams[0], options.get_secret_name())
    {
        if !secret_path.exists() {
            create_secret_file(secret_path, &options::prompt_secret(secret_name)?)
                .map_err(map_create_error(secret_path))?;
        }
        if secret_path.metadata()?.len() == 0 {
            next_steps.push(format!(
                "Put the {secret_name} in {}",
                secret_path.display()
            ));
        }
    }
    // World-readable, because `sendmail` reads it as any user.
    create_file(&config_path, &text, 0o644).map_err(map_create_error(&config_path))?;

    let config_flag = if is_system_service {
        String::new()
    } else {
        format!(" --config {}", config_path.display())
    };
    let start_command = if is_system_service {
        "systemctl enable --now smtp-pacer"
    } else {
        "smtp-pacer serve"
    };
    next_steps.push(format!("Try the login:    smtp-pacer check{config_flag}"));
    next_steps.push(format!("Start the relay:  {start_command}{config_flag}"));
    next_steps.push(
        "Have your application send to localhost, port 2525, with no TLS and no login.".into(),
    );
    let mut output = io::stdout();
    writeln!(output, "Wrote {}. Next:", config_path.display())?;
    for (number, step) in (1..).zip(next_steps) {
        writeln!(output, "  {number}. {step}")?;
    }
    Ok(CliExitCode::Ok)
}

fn render_config(options: &InitOptions, is_system_service: bool) -> String {
    let InitOptions { preset, .. } = options;
    let quote_toml = |text: &str| toml::Value::from(text).to_string();
    let format_line = |key, value: &Option<String>| {
        value
            .as_ref()
            .map_or_default(|value| format!("{key} = {}\n", quote_toml(value)))
    };

    let mut text = String::from(
        "# smtp-pacer configuration; see configuration.md. Paths are relative to this file's directory.\n\
         # Keep secrets out of this file: any user's `sendmail` must be able to read it.\n\n",
    );
    if !is_system_service {
        text += "# The directory that stores queued mail.\nspool = \"spool\"\n\n";
    }
    if options.aliases_file.is_some() {
        text += "# Aliases for root and other local recipients.\n";
        text += &(format_line("aliases_file", &options.aliases_file) + "\n");
    }
    text += "[[listen]]\naddress = \"localhost:2525\"\n\n[[upstream]]\n";
    text += &format_line(
        "provider",
        &preset.has_address().then(|| preset.name.clone()),
    );
    match options.transport {
        TransportMode::Smtp => {}
        TransportMode::Https => text += "transport = \"https\"\n",
        TransportMode::Both => text += "transport = \"both\"\n",
    }
    text += &format_line("address", &options.address);
    text += &format_line("region", &options.region);
    text += &format_line("username", &options.username);
    text += &format_line("domain", &options.domain);
    if preset.oauth_template.is_none() && !options.uses_aws_credential_chain() {
        text += &format!("password_file = \"secrets/{}.key\"\n", preset.name);
    }
    if let Some(limits) = &options.limits {
        let limits = toml::Value::from(limits.clone());
        text +=
            "# Your quota. All limits apply simultaneously. Change them when your plan changes.\n";
        text += &format!("limits = {limits}\n");
    }
    if let Some(template) = &preset.oauth_template {
        let quote_or_empty =
            |value: &Option<String>| quote_toml(value.as_deref().unwrap_or_default());
        text += "\n[upstream.oauth]\n";
        text += &template
            .replace("{tenant}", &quote_or_empty(&options.tenant))
            .replace("{client_id}", &quote_or_empty(&options.client_id));
    }
    if preset.sends_only_as_login {
        text += &format!(
            "\n# {} refuses any sender but the login.\n[rewrite]\n",
            preset.title
        );
        text += &format_line("from", &options.username);
    } else {
        text += "\n# Rewrite sender addresses that the provider would refuse, such as cron's.\n\
                 # [rewrite]\n# from = \"noreply@example.com\"\n# keep = [\"*@example.com\"]\n";
    }
    if options.aliases_file.is_none() {
        text += "\n# Aliases for root and other local recipients. `aliases_file` can name /etc/aliases instead.\n\
                 # [aliases]\n# \"*\" = [\"ops@example.com\"]\n";
    }
    text + "\n# Rate limit per recipient, so that a program in a loop cannot exhaust the quota. Excess mail stays queued.\n\
            [recipients]\nlimits = [\"100/1h\"]\n"
}

/// Returns the path and display name of each secret file of `upstream`. `secret_name` is the name
/// of the password or client secret.
fn list_secret_files<'a>(
    upstream: &'a UpstreamConfig,
    secret_name: &'a str,
) -> Vec<(&'a Path, &'a str)> {
    let secrets = match &upstream.login {
        Some((_, UpstreamCredentials::Password(password))) => [Some(password), None],
        Some((_, UpstreamCredentials::OAuth(oauth))) => {
            [Some(&oauth.client_secret), oauth.refresh_token.as_ref()]
        }
        None => [None, None],
    };
    let to_path_and_name = |(secret, secret_name): (Option<&'a SecretFile>, _)| {
        Some((secret?.0.path.as_path(), secret_name))
    };
    secrets
        .into_iter()
        .zip([secret_name, "refresh token"])
        .filter_map(to_path_and_name)
        .collect()
}

fn create_secret_file(path: &Path, secret: &str) -> io::Result<()> {
    const SETGID: u32 = 0o2000;
    let directory = path.parent().unwrap_or(path);
    create_directory(directory, 0o700)?;
    // The packaged secrets directory is setgid, so its files inherit the service's group. They must
    // be group-readable for a reload to read them.
    let is_group_readable = directory.metadata()?.permissions().mode() & SETGID != 0;
    create_file(path, secret, if is_group_readable { 0o640 } else { 0o600 })
}

/// Creates the directory `path` with `mode`, regardless of the umask. An existing directory is left
/// unchanged.
fn create_directory(path: &Path, mode: u32) -> io::Result<()> {
    if path.is_dir() {
        return Ok(());
    }
    DirBuilder::new().recursive(true).mode(mode).create(path)?;
    fs::set_permissions(path, Permissions::from_mode(mode))
}

fn create_file(path: &Path, text: &str, mode: u32) -> io::Result<()> {
    let mut file = File::options()
        .write(true)
        .create_new(true)
        .mode(mode)
        .open(path)?;
    file.set_permissions(Permissions::from_mode(mode))?;
    file.write_all(text.as_bytes())
}

/// Returns a function that converts an I/O error on `path` into a `CannotCreate` error.
fn map_create_error(path: &Path) -> impl Fn(io::Error) -> anyhow::Error {
    move |error| {
        let hint = match error.kind() {
            io::ErrorKind::PermissionDenied => "; use sudo, or specify another path with --config",
            _ => "",
        };
        CliExitCode::CannotCreate
            .with_message(format!("cannot create {}: {error}{hint}", path.display()))
    }
}
