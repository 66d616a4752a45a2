//! Parses the argument that selects table rows and a scale factor: `100kb,sendmail`, `0.1`, or
//! `100kb,10`.

use std::convert::Infallible;
use std::str::FromStr;

use anyhow::{Result, bail};

pub struct RowSelection {
    /// Keys of the selected rows. If empty, every row is selected.
    keys: Vec<String>,
    scale: f64,
}

impl FromStr for RowSelection {
    type Err = Infallible;

    fn from_str(text: &str) -> Result<RowSelection, Infallible> {
        let mut selection = RowSelection {
            keys: Vec::new(),
            scale: 1.0,
        };
        for token in text.split(',') {
            match token.parse() {
                Ok(scale) => selection.scale = scale,
                Err(_) => selection.keys.push(token.into()),
            }
        }
        Ok(selection)
    }
}

impl RowSelection {
    pub fn validate_keys<'a>(&self, known_keys: impl Iterator<Item = &'a str>) -> Result<()> {
        let known_keys: Vec<_> = known_keys.collect();
        match self
            .keys
            .iter()
            .find(|key| !known_keys.contains(&key.as_str()))
        {
            Some(key) => bail!(
                "unknown row {key:?}; expected one of: {}",
                known_keys.join(", ")
            ),
            None => Ok(()),
        }
    }

    pub fn is_selected(&self, key: &str) -> bool {
        self.keys.is_empty() || self.keys.iter().any(|selected_key| selected_key == key)
    }

    pub fn scale_count(&self, default_count: usize) -> usize {
        (default_count as f64 * self.scale).ceil() as usize
    }
}
