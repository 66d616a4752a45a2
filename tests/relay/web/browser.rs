//! Controls headless Chromium through the `DevTools` protocol over its debugging pipe.

use std::io::{BufRead, BufReader, Write};
use std::process::{Child, ChildStdout, Command, Stdio};
use std::sync::{Mutex, MutexGuard, PoisonError};

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use rustix::process::geteuid;
use serde_json::{Value, json};
use tempfile::TempDir;

use crate::harness::wait_until;

/// Starts Chromium, which reads commands from file descriptor 3 and writes responses to descriptor
/// 4. Host name resolution is disabled.
const LAUNCH_SCRIPT: &str = "exec chromium --headless --disable-gpu --disable-quic --no-first-run \
                      --disable-background-networking --disable-component-update --disable-sync \
                      --host-resolver-rules='MAP * ~NOTFOUND, EXCLUDE 127.*' --hide-scrollbars \
                      --remote-debugging-pipe --user-data-dir=\"$0\" \"$@\" 3<&0 4>&1 >/dev/null 2>&1";

/// Serializes the browser tests, because Chromium uses a lot of CPU and memory.
static BROWSER_LOCK: Mutex<()> = Mutex::new(());

/// A Chromium process with one page. Dropping it terminates the process.
pub struct HeadlessBrowser {
    child: Child,
    responses: BufReader<ChildStdout>,
    session: Option<Value>,
    _profile: TempDir,
    _lock_guard: MutexGuard<'static, ()>,
}

impl HeadlessBrowser {
    pub fn open_url(url: &str) -> HeadlessBrowser {
        let lock_guard = BROWSER_LOCK.lock().unwrap_or_else(PoisonError::into_inner);
        let profile = TempDir::new().unwrap();
        let mut shell = Command::new("sh");
        shell
            .args(["-c", LAUNCH_SCRIPT])
            .arg(profile.path())
            // Chromium refuses to run as root with its sandbox enabled.
            .args(geteuid().is_root().then_some("--no-sandbox"))
            .stdin(Stdio::piped())
            .stdout(Stdio::piped());
        let mut child = shell.spawn().unwrap();
        let responses = BufReader::new(child.stdout.take().unwrap());
        let mut browser = HeadlessBrowser {
            child,
            responses,
            session: None,
            _profile: profile,
            _lock_guard: lock_guard,
        };
        let page = browser.call_method("Target.createTarget", json!({"url": "about:blank"}));
        let attach_result = browser.call_method(
            "Target.attachToTarget",
            json!({"targetId": page["targetId"], "flatten": true}),
        );
        browser.session = Some(attach_result["sessionId"].clone());
        browser.navigate_to_url(url);
        browser
    }

    pub fn navigate_to_url(&mut self, url: &str) {
        self.wait_for_navigation(|browser| {
            drop(browser.call_method("Page.navigate", json!({"url": url})));
        });
    }

    /// Sets the viewport to `width` by `height` CSS pixels and the color `scheme` to `light` or
    /// `dark`.
    pub fn set_viewport(&mut self, width: u32, height: u32, scheme: &str) {
        let device_metrics =
            json!({"width": width, "height": height, "deviceScaleFactor": 1, "mobile": false});
        self.call_method("Emulation.setDeviceMetricsOverride", device_metrics);
        let media = json!({"features": [{"name": "prefers-color-scheme", "value": scheme}]});
        self.call_method("Emulation.setEmulatedMedia", media);
    }

    pub fn evaluate_expression(&mut self, expression: &str) -> Value {
        self.call_method("Runtime.evaluate", json!({"expression": expression}))["result"]["value"]
            .take()
    }

    /// Waits until the JavaScript `expression` evaluates to `expected_value`.
    #[track_caller]
    pub fn wait_for_value(&mut self, expression: &str, expected_value: impl Into<Value>) {
        let expected_value = expected_value.into();
        wait_until(&format!("{expression} is {expected_value}"), || {
            self.evaluate_expression(expression) == expected_value
        });
    }

    #[track_caller]
    pub fn wait_for_text(&mut self, expected_text: &str) {
        self.wait_for_value(
            &format!("document.body.innerText.includes({expected_text:?})"),
            true,
        );
    }

    pub fn type_text(&mut self, text: &str) {
        for key in text.chars() {
            self.press_key(json!({"key": key, "text": key}));
        }
    }

    pub fn press_tab(&mut self) {
        self.press_key(json!({"key": "Tab", "windowsVirtualKeyCode": 9}));
    }

    /// Presses Enter and waits for the resulting page to load.
    #[track_caller]
    pub fn press_enter(&mut self) {
        let key = json!({"key": "Enter", "windowsVirtualKeyCode": 13, "text": "\r"});
        self.wait_for_navigation(|browser| browser.press_key(key));
    }

    /// Presses Tab until a link or button whose text starts with `label` has focus, then presses
    /// Enter.
    #[track_caller]
    pub fn activate_control(&mut self, label: &str) {
        let is_focused_expression = format!(
            "document.activeElement.matches(':focus-visible') \
             && document.activeElement.innerText.startsWith({label:?})"
        );
        for _ in 0..100 {
            self.press_tab();
            if self.evaluate_expression(&is_focused_expression) == true {
                return self.press_enter();
            }
        }
        panic!("{label:?} has no focus after 100 Tab presses");
    }

    /// Returns a PNG screenshot of the full page.
    pub fn capture_screenshot(&mut self) -> Vec<u8> {
        let clip = self.evaluate_expression("JSON.stringify({x: 0, y: 0, scale: 1, width: innerWidth, height: document.documentElement.scrollHeight})");
        let clip: Value = serde_json::from_str(clip.as_str().unwrap()).unwrap();
        let screenshot = self.call_method(
            "Page.captureScreenshot",
            json!({"clip": clip, "captureBeyondViewport": true}),
        );
        BASE64_STANDARD
            .decode(screenshot["data"].as_str().unwrap())
            .unwrap()
    }

    /// Runs `action` and waits until a new document has finished loading.
    #[track_caller]
    fn wait_for_navigation(&mut self, action: impl FnOnce(&mut HeadlessBrowser)) {
        self.evaluate_expression("window.isOld = true");
        action(self);
        self.wait_for_value("!window.isOld && document.readyState", "complete");
    }

    fn press_key(&mut self, mut key: Value) {
        for event_type in ["keyDown", "keyUp"] {
            key["type"] = event_type.into();
            self.call_method("Input.dispatchKeyEvent", key.clone());
        }
    }

    fn call_method(&mut self, method: &str, parameters: Value) -> Value {
        let mut command = json!({"id": 1, "method": method, "params": parameters});
        if let Some(session) = &self.session {
            command["sessionId"] = session.clone();
        }
        write!(self.child.stdin.as_mut().unwrap(), "{command}\0").unwrap();
        let mut messages = (&mut self.responses)
            .split(0)
            .map(|bytes| serde_json::from_slice(&bytes.unwrap()).unwrap());
        messages
            .find(|message: &Value| message["id"] == 1)
            .expect("Chromium closed the debugging pipe")["result"]
            .take()
    }
}

impl Drop for HeadlessBrowser {
    /// `Child::wait` first closes the command pipe, which makes Chromium exit.
    fn drop(&mut self) {
        let _ = self.child.wait();
    }
}
