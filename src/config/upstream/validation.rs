//! Merges each `[[upstream]]` table with its preset, and validates the result.

use std::collections::HashSet;
use std::fmt::Display;
use std::time::Duration;

use rustls::pki_types::ServerName;
use scheduler::rate_limit::Limit;
use toml::Spanned;

use super::api::{ApiConfig, ApiKind, ProviderOptions, TransportMode};
use super::model::{REGION_PLACEHOLDER, UpstreamConfig, UpstreamCredentials};
use super::preset::{Preset, PresetApi};
use super::raw::RawUpstream;
use super::url::{is_loopback, parse_secure_url};
use crate::config::source::{ConfigError, ConfigSource, SecretFile};
use crate::config::values::{TlsMode, parse_name};

const DEFAULT_RESERVE: f64 = 0.1;

pub fn validate_upstreams(
    raw_upstreams: Vec<Spanned<RawUpstream>>,
    source: &ConfigSource,
) -> Result<Vec<UpstreamConfig>, ConfigError> {
    let mut upstreams: Vec<UpstreamConfig> = Vec::new();
    for table in raw_upstreams {
        let origin = source.format_origin(table.span().start);
        let upstream =
            UpstreamValidator::new(table.into_inner(), source, origin)?.validate_config()?;
        if upstreams
            .iter()
            .any(|existing| existing.name == upstream.name)
        {
            return Err(upstream
                .build_error("two upstreams have this name or address; give each its own `name`"));
        }
        upstreams.push(upstream);
    }
    if upstreams.is_empty() {
        let message = "no upstream; add [[upstream]] with an `address` or a `provider`";
        return Err(ConfigError::new(&source.name, message));
    }
    Ok(upstreams)
}

/// Validates one `[[upstream]]` table against its preset.
struct UpstreamValidator<'a> {
    raw: RawUpstream,
    /// The preset's values, used for keys that `raw` does not set.
    preset_defaults: RawUpstream,
    preset: Option<&'static Preset>,
    transport: TransportMode,
    source: &'a ConfigSource,
    origin: String,
}

impl<'a> UpstreamValidator<'a> {
    fn new(
        raw: RawUpstream,
        source: &'a ConfigSource,
        origin: String,
    ) -> Result<Self, ConfigError> {
        let find_preset = |name: &Spanned<String>| {
            Preset::find_preset(name.get_ref()).map_err(|error| source.build_error(name, error))
        };
        let preset = raw.provider.as_ref().map(find_preset).transpose()?;
        Ok(UpstreamValidator {
            preset_defaults: preset.map_or_default(|preset| preset.upstream.clone()),
            transport: raw.transport.map_or(TransportMode::Smtp, |value| value.0),
            raw,
            preset,
            source,
            origin,
        })
    }

    fn validate_config(self) -> Result<UpstreamConfig, ConfigError> {
        let UpstreamValidator {
            raw,
            preset_defaults,
            ..
        } = &self;
        let address = self.resolve_address()?;
        let (host, port) = parse_host_and_port(&address).ok_or_else(|| match &raw.address {
            Some(raw_address) => self.source.build_error(
                raw_address,
                "`address` must be a host and a port, such as \"smtp.example.com:587\"",
            ),
            None => self.build_error("`region` is not valid in a hostname"),
        })?;
        let default_tls = if port == 465 {
            TlsMode::Implicit
        } else {
            TlsMode::Starttls
        };
        let tls = raw.tls.map_or(default_tls, |value| value.0);
        let api = self.resolve_api()?;
        let login = self.resolve_login()?;
        if login.is_some()
            && self.transport != TransportMode::Https
            && tls == TlsMode::None
            && !is_loopback(&host)
        {
            return Err(self.build_error(
                "the password would leave this host in cleartext; remove `tls = \"none\"`",
            ));
        }
        Ok(UpstreamConfig {
            name: self.resolve_name(&address)?,
            transport: self.transport,
            host,
            port,
            tls,
            ca: raw
                .ca_file
                .clone()
                .map(|path| self.source.resolve_file(path)),
            login,
            api,
            limits: self.resolve_limits(),
            reserve: self.resolve_reserve()?,
            connections: self
                .resolve_bounded_count(|table| &table.connections, 200)?
                .unwrap_or(4),
            max_recipients: self
                .resolve_bounded_count(|table| &table.max_recipients, 10_000)?
                .unwrap_or(1000),
            max_message_size: raw
                .max_message_size
                .or(preset_defaults.max_message_size)
                .map(|size| size.0),
            idempotency_header: self.resolve_idempotency_header()?,
            senders: raw.senders.clone().map(|list| list.0),
            failover_after: raw
                .failover_after
                .map_or(Duration::from_secs(30), |duration| duration.0),
            spill_over: raw.spill_over.unwrap_or(false),
            rules: self.raw.rules,
            origin: self.origin,
        })
    }

    fn build_error(&self, message: impl Display) -> ConfigError {
        ConfigError::new(&self.origin, message)
    }

    /// Returns the value that `get_field` selects from the table, or else from the preset.
    fn get_setting<T>(&self, get_field: fn(&RawUpstream) -> &Option<T>) -> Option<&T> {
        get_field(&self.raw)
            .as_ref()
            .or(get_field(&self.preset_defaults).as_ref())
    }

    fn resolve_name(&self, address: &str) -> Result<String, ConfigError> {
        let preset_name = self
            .preset
            .filter(|preset| preset.has_address())
            .map(|preset| &*preset.name);
        let name = self.raw.name.as_deref().or(preset_name).unwrap_or(address);
        parse_name(name, "bird").map_err(|error| self.build_error(error))
    }

    fn resolve_address(&self) -> Result<String, ConfigError> {
        match (&self.raw.address, &self.preset_defaults.address) {
            (Some(address), _) => Ok(address.get_ref().trim().into()),
            (None, Some(address))
                if self.raw.region.is_some() && !address.get_ref().contains(REGION_PLACEHOLDER) =>
            {
                Err(self.build_error(
                    "this preset has no regions; for another host, set `address` or `api_url`",
                ))
            }
            (None, Some(address)) => self.substitute_region(address.get_ref()),
            (None, None) => {
                Err(self
                    .build_error("an upstream needs an `address`, or a `provider` that has one"))
            }
        }
    }

    /// Replaces the region placeholder in `text` with `region`. Keeps the placeholder if `region`
    /// is unset and can be derived from the API key later.
    fn substitute_region(&self, text: &str) -> Result<String, ConfigError> {
        match &self.raw.region {
            Some(region) => Ok(text.replace(REGION_PLACEHOLDER, region.trim())),
            None if self
                .preset
                .is_some_and(|preset| preset.region_example.is_some()) =>
            {
                Err(self.build_error(
                    "this provider needs a region; add one, such as `region = \"us-east-1\"`",
                ))
            }
            None => Ok(text.into()),
        }
    }

    fn get_preset_api(&self) -> Option<&'static PresetApi> {
        self.preset?.api.as_ref()
    }

    fn resolve_api(&self) -> Result<Option<ApiConfig>, ConfigError> {
        let raw = &self.raw;
        let is_api_used = self.transport != TransportMode::Smtp;
        let Some(PresetApi { kind, url, .. }) = self.get_preset_api() else {
            if is_api_used || raw.api_url.is_some() {
                let names = Preset::list_presets()
                    .iter()
                    .filter(|preset| preset.api.is_some());
                let names: Vec<_> = names.map(|preset| &*preset.name).collect();
                return Err(self.build_error(format!(
                    "HTTPS needs one of these as `provider`: {}",
                    names.join(", ")
                )));
            }
            return Ok(None);
        };
        if self.transport == TransportMode::Both && !kind.has_batches() {
            return Err(self.build_error("\"both\" requires a provider that supports batches; use `transport = \"https\"` or \"smtp\""));
        }
        let url = match &raw.api_url {
            Some(url) => {
                let has_no_userinfo_or_query = |url: &reqwest::Url| {
                    url.username().is_empty() && url.password().is_none() && url.query().is_none()
                };
                let hint = "`api_url` must be https:// and a host, with no login or query; http:// is only for localhost";
                parse_secure_url(url.get_ref())
                    .filter(has_no_userinfo_or_query)
                    .ok_or_else(|| self.source.build_error(url, hint))?
                    .into()
            }
            None if is_api_used => self.substitute_region(url)?,
            None => url.clone(),
        };
        Ok(Some(ApiConfig {
            kind: *kind,
            url,
            account: if is_api_used {
                self.resolve_api_account(*kind)?
            } else {
                String::new()
            },
            provider_options: self.resolve_provider_options(*kind)?,
        }))
    }

    fn resolve_api_account(&self, kind: ApiKind) -> Result<String, ConfigError> {
        let raw = &self.raw;
        let account = match kind {
            ApiKind::Bird | ApiKind::Resend => "",
            ApiKind::Ses => return self.substitute_region(REGION_PLACEHOLDER),
            ApiKind::Graph => raw
                .username
                .as_deref()
                .ok_or_else(|| self.build_error("set `username` to the mailbox address"))?,
            ApiKind::Mailgun => {
                let username_domain = raw
                    .username
                    .as_deref()
                    .and_then(|name| Some(name.split_once('@')?.1));
                raw.domain.as_deref().or(username_domain).ok_or_else(|| {
                    self.build_error(
                        "add your sending domain, such as `domain = \"mg.example.com\"`",
                    )
                })?
            }
        };
        Ok(account.trim().into())
    }

    /// Rejects an option that the API `kind` does not support, instead of silently ignoring it.
    fn resolve_provider_options(&self, kind: ApiKind) -> Result<ProviderOptions, ConfigError> {
        let raw = &self.raw;
        let is_bird = kind == ApiKind::Bird;
        let can_track = is_bird || kind == ApiKind::Mailgun;
        for (name, is_unsupported) in [
            ("category", raw.category.is_some() && !is_bird),
            ("templating", raw.templating.is_some() && !is_bird),
            ("track_opens", raw.track_opens.is_some() && !can_track),
            ("track_clicks", raw.track_clicks.is_some() && !can_track),
            ("domain", raw.domain.is_some() && kind != ApiKind::Mailgun),
        ] {
            if is_unsupported {
                return Err(self.build_error(format!(
                    "this provider's API does not support `{name}`; remove it"
                )));
            }
        }
        Ok(ProviderOptions {
            category: raw.category.map_or_default(|value| value.0),
            track_opens: raw.track_opens.unwrap_or(false),
            track_clicks: raw.track_clicks.unwrap_or(false),
            templating: raw.templating.unwrap_or(false),
        })
    }

    fn resolve_login(&self) -> Result<Option<(String, UpstreamCredentials)>, ConfigError> {
        let api = self
            .get_preset_api()
            .filter(|_| self.transport != TransportMode::Smtp)
            .map(|api| api.kind);
        let username = self
            .get_setting(|table| &table.username)
            .map(|name| name.trim());
        let credentials = self.resolve_credentials()?;
        let hint = match (api, &credentials) {
            // The AWS default provider chain supplies the credentials.
            (Some(ApiKind::Ses), None) if username.is_none() => return Ok(None),
            (Some(ApiKind::Graph), Some(UpstreamCredentials::OAuth(_))) => None,
            (Some(ApiKind::Graph), _) => {
                Some("Microsoft Graph does not accept a password; use `[upstream.oauth]`")
            }
            (Some(_), None | Some(UpstreamCredentials::OAuth(_))) => {
                Some("the API needs its key; add `password_file`")
            }
            (Some(ApiKind::Mailgun), _) => None,
            (None, None)
                if self.raw.username.is_some()
                    || self.preset.is_some() && self.raw.address.is_none() =>
            {
                Some("the login needs a secret; add `password_file` or `oauth`")
            }
            (_, Some(_)) if username.is_none() => Some("the login needs a `username`"),
            _ => None,
        };
        match hint {
            Some(hint) => Err(self.build_error(hint)),
            None => {
                Ok(credentials
                    .map(|credentials| (username.unwrap_or_default().into(), credentials)))
            }
        }
    }

    fn resolve_credentials(&self) -> Result<Option<UpstreamCredentials>, ConfigError> {
        let password = self
            .raw
            .password_file
            .clone()
            .map(|path| SecretFile(self.source.resolve_file(path)));
        let Some(oauth) = self.raw.oauth.clone() else {
            return Ok(password.map(UpstreamCredentials::Password));
        };
        if password.is_some() {
            return Err(self.build_error("use `password_file` or `oauth`, not both"));
        }
        let mut oauth_defaults = self.preset_defaults.oauth.clone().unwrap_or_default();
        if self.transport == TransportMode::Https {
            oauth_defaults.scope = self.get_preset_api().and_then(|api| api.scope.clone());
        }
        let oauth = oauth
            .validate_config(oauth_defaults, self.source)
            .map_err(|error| self.build_error(error))?;
        Ok(Some(UpstreamCredentials::OAuth(Box::new(oauth))))
    }

    fn resolve_limits(&self) -> Vec<Limit> {
        let mut limits = self
            .get_setting(|table| &table.limits)
            .map_or_default(|list| list.0.clone());
        let mut seen_limits = HashSet::new();
        limits.retain(|limit| seen_limits.insert(limit.to_string()));
        limits
    }

    fn resolve_reserve(&self) -> Result<f64, ConfigError> {
        let Some(raw_reserve) = &self.raw.reserve else {
            return Ok(DEFAULT_RESERVE);
        };
        let parse_percent = |text: &str| text.trim().strip_suffix('%')?.trim().parse::<f64>().ok();
        let percent = raw_reserve
            .get_ref()
            .as_str()
            .and_then(parse_percent)
            .filter(|percent| (0.0..=90.0).contains(percent));
        percent.map(|percent| percent / 100.0).ok_or_else(|| {
            self.source.build_error(
                raw_reserve,
                "`reserve` must be a percentage from \"0%\" to \"90%\", such as \"10%\"",
            )
        })
    }

    /// Returns the setting that `get_field` selects, which must be in `1..=maximum`.
    fn resolve_bounded_count(
        &self,
        get_field: fn(&RawUpstream) -> &Option<Spanned<usize>>,
        maximum: usize,
    ) -> Result<Option<usize>, ConfigError> {
        match self.get_setting(get_field) {
            Some(count) if !(1..=maximum).contains(count.get_ref()) => Err(self
                .source
                .build_error(count, format!("expected an integer from 1 to {maximum}"))),
            count => Ok(count.map(|count| *count.get_ref())),
        }
    }

    fn resolve_idempotency_header(&self) -> Result<Option<String>, ConfigError> {
        let is_field_name = |name: &str| {
            name.bytes()
                .all(|byte| byte.is_ascii_graphic() && byte != b':')
        };
        match self.get_setting(|table| &table.idempotency_header) {
            Some(name) if !is_field_name(name.get_ref()) => Err(self.source.build_error(
                name,
                "`idempotency_header` must be a header field name, such as \"X-Idempotency-Key\"",
            )),
            name => Ok(name
                .map(|name| name.get_ref().clone())
                .filter(|name| !name.is_empty())),
        }
    }
}

/// Splits `address` into host and port. The port defaults to 587. Brackets around the host (IPv6 or
/// Postfix syntax) are removed.
fn parse_host_and_port(address: &str) -> Option<(String, u16)> {
    let (host, port) = match address.rsplit_once(':').filter(|_| !address.ends_with(']')) {
        Some((host, port)) => (host, port.trim().parse().ok().filter(|&port| port != 0)?),
        None => (address, 587),
    };
    let host = host.trim().trim_matches(['[', ']']).to_lowercase();
    ServerName::try_from(host.replace(REGION_PLACEHOLDER, "region"))
        .is_ok()
        .then_some((host, port))
}
