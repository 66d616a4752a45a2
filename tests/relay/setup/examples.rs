//! Checks that every TOML example in the documentation is a valid configuration.

use std::fs;
use std::path::Path;

use smtp_pacer::config::Config;

#[test]
fn documentation_toml_examples_parse_successfully() {
    let root = Path::new(env!("CARGO_MANIFEST_DIR"));
    let files = [root.into(), root.join("docs")]
        .into_iter()
        .flat_map(|directory| fs::read_dir(directory).unwrap());
    let mut example_count = 0;
    for markdown_path in files
        .map(|file| file.unwrap().path())
        .filter(|path| path.extension() == Some("md".as_ref()))
    {
        for remaining_text in fs::read_to_string(&markdown_path)
            .unwrap()
            .split("```toml")
            .skip(1)
        {
            let mut example = remaining_text.split_once("```").unwrap().0.to_owned();
            if !example.contains("[[upstream]]") {
                example += "\n[[upstream]]\naddress = 'smtp.example.com'\n";
            }
            if let Err(error) = Config::from_toml(&example, Path::new("example")) {
                panic!("{}: {error}\n{example}", markdown_path.display());
            }
            example_count += 1;
        }
    }
    assert!(
        example_count >= 10,
        "only {example_count} examples were found"
    );
}
