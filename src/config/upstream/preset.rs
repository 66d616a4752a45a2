//! Built-in provider presets, loaded from `presets.toml`.

use std::sync::LazyLock;

use serde::Deserialize;

use super::api::ApiKind;
use super::raw::RawUpstream;

/// A provider's default settings, and the hints that `init` shows for it.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Preset {
    pub name: String,
    pub title: String,
    #[serde(rename = "also")]
    #[serde(default)]
    alternative_names: Vec<String>,
    /// The provider's term for the secret.
    #[serde(rename = "secret")]
    pub secret_name: String,
    /// Prompt text for `init`. Set if the quota depends on the plan, so that the user must supply
    /// it.
    pub quota_hint: Option<String>,
    pub username_hint: Option<String>,
    /// Set if the user must supply the region.
    pub region_example: Option<String>,
    /// Whether the provider refuses any sender address other than the login.
    #[serde(default)]
    pub sends_only_as_login: bool,
    /// The `[upstream.oauth]` table that `init` writes, for a provider that normally uses OAuth.
    pub oauth_template: Option<String>,
    pub api: Option<PresetApi>,
    pub(super) upstream: RawUpstream,
}

/// A provider's HTTP API.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct PresetApi {
    pub kind: ApiKind,
    pub(super) url: String,
    /// The provider's term for the API secret, if it differs from the SMTP secret.
    #[serde(rename = "secret")]
    pub secret_name: Option<String>,
    /// The OAuth scope that replaces the SMTP scope.
    pub(super) scope: Option<String>,
}

/// A provider name that matches no preset.
#[derive(Debug, thiserror::Error)]
#[error("there is no preset for {0:?}; choose from {names}", names = Preset::format_names())]
pub struct UnknownPresetError(String);

impl Preset {
    pub fn list_presets() -> &'static [Preset] {
        #[derive(Deserialize)]
        struct PresetsFile {
            preset: Vec<Preset>,
        }
        static PRESETS: LazyLock<PresetsFile> = LazyLock::new(|| {
            toml::from_str(include_str!("presets.toml")).expect("the presets are valid")
        });
        &PRESETS.preset
    }

    /// Returns the names of all presets, separated by commas.
    pub fn format_names() -> String {
        let names = Preset::list_presets().iter().map(|preset| &*preset.name);
        names.collect::<Vec<_>>().join(", ")
    }

    /// Finds the preset called `name`, ignoring case, spaces, hyphens and underscores.
    pub fn find_preset(name: &str) -> Result<&'static Preset, UnknownPresetError> {
        let normalized_name = name.to_lowercase().replace([' ', '-', '_'], "");
        Preset::list_presets()
            .iter()
            .find(|preset| {
                preset.name == normalized_name
                    || preset.alternative_names.contains(&normalized_name)
            })
            .ok_or_else(|| UnknownPresetError(name.into()))
    }

    pub fn has_address(&self) -> bool {
        self.upstream.address.is_some()
    }
}
