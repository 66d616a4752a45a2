//! Corrupts a journal segment and opens the spool. Messages may be lost, but each one that loads
//! must equal the stored one.
#![no_main]

use std::fs;
use std::io::Read;
use std::path::PathBuf;
use std::sync::LazyLock;

use scheduler::{FlowId, Message, MessageId, Recipient};
use smtp_pacer::storage::open_stores;
use tempfile::TempDir;

const MESSAGE_COUNT: u32 = 4;

fn build_message(index: u32) -> (Message, Vec<u8>) {
    let content = format!("Subject: {index}\r\n\r\nHello\r\n").into_bytes();
    let message = Message {
        id: MessageId {
            flow: FlowId(1),
            index,
        },
        size: content.len() as u64,
        recipients: vec![Recipient::new(format!("{index}@example.net"))],
        ..Message::default()
    };
    (message, content)
}

/// An intact segment: its path relative to the spool directory, and its bytes.
static SEGMENT: LazyLock<(PathBuf, Vec<u8>)> = LazyLock::new(|| {
    let spool_directory = TempDir::new().unwrap();
    let store = open_stores(spool_directory.path()).unwrap().messages;
    let runtime = tokio::runtime::Builder::new_current_thread()
        .build()
        .unwrap();
    for (message, content) in (0..MESSAGE_COUNT).map(build_message) {
        let mut buffer = store.create_message_buffer();
        buffer.append_bytes(&content).unwrap();
        runtime
            .block_on(store.add_message(&message, buffer))
            .unwrap();
    }
    store.close_journal().unwrap();
    let mut segments = fs::read_dir(spool_directory.path().join("journal-v2")).unwrap();
    let path = segments.next().unwrap().unwrap().path();
    let relative_path = path
        .strip_prefix(spool_directory.path())
        .unwrap()
        .to_owned();
    (relative_path, fs::read(&path).unwrap())
});

// Each edit is an offset, the number of bytes to remove there, and the bytes to insert.
libfuzzer_sys::fuzz_target!(|edits: Vec<(u16, u8, &[u8])>| {
    let (relative_path, mut bytes) = SEGMENT.clone();
    for &(offset, removed_len, inserted) in &edits {
        let start = usize::from(offset) % (bytes.len() + 1);
        let end = bytes.len().min(start + usize::from(removed_len));
        bytes.splice(start..end, inserted.iter().copied());
    }
    let spool_directory = TempDir::new().unwrap();
    let path = spool_directory.path().join(relative_path);
    fs::create_dir(path.parent().unwrap()).unwrap();
    fs::write(path, bytes).unwrap();

    let store = open_stores(spool_directory.path()).unwrap().messages;
    let mut intact_count = 0;
    for (message, content) in (0..MESSAGE_COUNT).map(build_message) {
        if let Ok(Some(loaded)) = store.load_message(message.id) {
            assert_eq!(loaded, message);
        }
        let mut actual = Vec::new();
        if let Ok(Some(mut reader)) = store.open_content(message.id)
            && reader.read_to_end(&mut actual).is_ok()
        {
            assert_eq!(actual, content);
            intact_count += 1;
        }
    }
    assert!(intact_count == MESSAGE_COUNT || !edits.is_empty());
    store.close_journal().unwrap();
});
