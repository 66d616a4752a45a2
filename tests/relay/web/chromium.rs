//! The web console in a real browser. Screenshots are saved in `target/tmp/console/`.

use std::fs;
use std::net::TcpListener;
use std::path::Path;

use super::browser::HeadlessBrowser;
use super::fixtures::*;
use crate::harness::*;

const PHONE_VIEWPORT: (u32, u32) = (375, 667);
const DESKTOP_VIEWPORT: (u32, u32) = (1200, 700);

/// JavaScript that returns the HTML of every element whose text has a contrast ratio below the WCAG
/// minimum of 4.5 or a font size below 11.5 px.
const FIND_ILLEGIBLE_TEXT_SCRIPT: &str = r#"(() => {
  const context = new OffscreenCanvas(1, 1).getContext("2d", { willReadFrequently: true });
  const computeLuminance = (...layers) => {
    for (const colour of layers) { context.fillStyle = colour; context.fillRect(0, 0, 1, 1); }
    const [r, g, b] = [...context.getImageData(0, 0, 1, 1).data].map((c) => ((c / 255 + 0.055) / 1.055) ** 2.4);
    return 0.2126 * r + 0.7152 * g + 0.0722 * b + 0.05;
  };
  const listBackgrounds = (element) => (element ? [...listBackgrounds(element.parentElement), getComputedStyle(element).backgroundColor] : []);
  const hasText = (element) => [...element.childNodes].some((node) => node.data?.trim()) && element.checkVisibility();
  return [...document.body.querySelectorAll("*")].filter(hasText).filter((element) => {
    const { color, fontSize } = getComputedStyle(element);
    const ratio = computeLuminance(color) / computeLuminance(...listBackgrounds(element));
    return Math.max(ratio, 1 / ratio) < 4.5 || parseFloat(fontSize) < 11.5;
  }).map((element) => element.outerHTML).join();
})()"#;

fn save_screenshot(browser: &mut HeadlessBrowser, name: &str) {
    let directory = Path::new(env!("CARGO_TARGET_TMPDIR")).join("console");
    fs::create_dir_all(&directory).unwrap();
    fs::write(
        directory.join(format!("{name}.png")),
        browser.capture_screenshot(),
    )
    .unwrap();
}

/// Asserts that the page has no horizontal overflow and no illegible text in each viewport and
/// color scheme, and saves screenshots prefixed with `name`.
#[track_caller]
fn assert_page_legible(browser: &mut HeadlessBrowser, name: &str) {
    for (width, height) in [PHONE_VIEWPORT, DESKTOP_VIEWPORT] {
        for scheme in ["dark", "light"] {
            let name = format!("{name}-{width}-{scheme}");
            browser.set_viewport(width, height, scheme);
            save_screenshot(browser, &name);
            let scroll_width = browser.evaluate_expression("document.documentElement.scrollWidth");
            assert_eq!(scroll_width, width, "{name}");
            assert_eq!(
                browser.evaluate_expression(FIND_ILLEGIBLE_TEXT_SCRIPT),
                "",
                "{name}"
            );
        }
    }
}

#[test]
#[ignore = "needs chromium"]
fn console_workflows_work_by_keyboard_and_pages_are_legible() {
    let provider = start_provider_rejecting_user(1);
    let sender_table = "[[sender]]\nname = 'app'\nfrom = ['app@*']\nlimits = ['1500/24h']";
    let config =
        build_web_config_with_keys(&provider, &build_account_keys()).with_global_keys(sender_table);
    let relay = TestRelay::start_daemon(config.with_upstream_keys("limits = ['1234103/month']"));
    relay.send_messages(0..2);
    relay.wait_for_status("/failed", 1);
    reset_script(&provider);

    let mut browser = HeadlessBrowser::open_url(&format!("http://{}/", get_web_address(&relay)));
    assert_page_legible(&mut browser, "public");
    browser.activate_control("Log in");
    assert_page_legible(&mut browser, "login");
    browser.wait_for_value("document.activeElement.name", "name");
    browser.type_text("ops");
    browser.press_tab();
    browser.type_text(PASSWORD);
    browser.press_enter();

    browser.activate_control("Pause sending");
    let (long_subject, long_recipient) = (
        "Unbroken".repeat(20),
        format!("{}@example.net", "o".repeat(60)),
    );
    (0..7).for_each(|_| {
        relay.send_message(build_message(
            "app@example.com",
            &long_recipient,
            &long_subject,
        ));
    });
    browser.wait_for_value("document.getElementById('queued').innerText", "7");
    assert_page_legible(&mut browser, "overview");

    browser.type_text("/user1@");
    browser.press_enter();
    assert_page_legible(&mut browser, "search");
    browser.activate_control("Message 1");
    browser.activate_control("Retry");
    browser.activate_control("Hold");
    browser.wait_for_text("1 message held.");
    assert_page_legible(&mut browser, "message");
    browser.activate_control("Release");

    browser.activate_control("What fills the queue");
    assert_page_legible(&mut browser, "top");
    browser.set_viewport(PHONE_VIEWPORT.0, PHONE_VIEWPORT.1, "dark");
    browser.activate_control(&long_recipient);
    browser.activate_control("Delete all");
    assert_page_legible(&mut browser, "delete");
    browser.activate_control("Delete 7 messages");
    browser.activate_control("Overview");
    browser.activate_control("Resume sending");
    relay.wait_for_status("/queued", 0);
    assert!(list_message_numbers(&provider).contains(&1));
    assert!(
        provider
            .get_messages()
            .iter()
            .all(|mail| !mail.to_text().contains(&long_subject))
    );
    browser.activate_control("Log out");
    browser.wait_for_text("To search mail or change anything");
}

#[test]
#[ignore = "needs chromium"]
fn auto_refresh_preserves_selection_and_focus() {
    let provider = start_provider();
    let relay = start_refused_relay(&provider);
    let mut browser = HeadlessBrowser::open_url(&create_login_link(&relay));
    browser.wait_for_value(
        "document.querySelector('h2').innerText",
        format!("{MARKUP_UPSTREAM_NAME} refused"),
    );
    browser.wait_for_value("document.querySelectorAll('main img, i').length", 0);
    assert_page_legible(&mut browser, "refused");
    for (number, selector) in [(3, ".why"), (4, ".problem")] {
        browser.evaluate_expression("document.getElementById('pause').focus()");
        let selected_text = browser.evaluate_expression(&format!(
            "getSelection().selectAllChildren(document.querySelector('{selector}')); `${{getSelection()}}`"
        ));
        assert!(
            selected_text.as_str().unwrap().contains("530 5.7.0"),
            "{selected_text}"
        );
        relay.send_messages([number]);
        browser.wait_for_value(
            "document.getElementById('queued').innerText",
            (number + 1).to_string(),
        );
        assert_eq!(
            browser.evaluate_expression("`${getSelection()}`"),
            selected_text
        );
        assert_eq!(
            browser.evaluate_expression("document.activeElement.id"),
            "pause"
        );
    }
}

#[test]
#[ignore = "needs chromium"]
fn phone_layout_fits_large_numbers_and_shows_stale_banner_while_relay_is_stopped() {
    let provider = start_provider();
    let socket = TcpListener::bind("127.0.0.46:0").unwrap();
    let address = socket.local_addr().unwrap();
    drop(socket);
    let config = ConfigBuilder::new(&provider)
        .with_global_keys(&format!("[metrics]\naddress = '{address}'"));
    let mut relay = start_paused_relay(config, 0..3);
    let mut browser = HeadlessBrowser::open_url(&create_login_link(&relay));
    browser.set_viewport(PHONE_VIEWPORT.0, PHONE_VIEWPORT.1, "light");
    let overflow_check_script = "[...document.querySelectorAll('.tiles strong')].every((it) => { \
                  const height = it.offsetHeight; it.textContent = '1,234,103'; \
                  return it.offsetHeight == height && it.scrollWidth <= it.clientWidth \
                    && document.documentElement.scrollWidth == innerWidth })";
    assert_eq!(browser.evaluate_expression(overflow_check_script), true);
    browser.wait_for_value("document.getElementById('queued').innerText", "3");

    assert_eq!(
        browser.evaluate_expression("scrollTo(0, 9999); scrollY > 100"),
        true
    );
    relay.stop_daemon();
    browser.wait_for_value("document.elementFromPoint(5, 5).id", "stale");
    browser.wait_for_text("seconds ago");
    browser.wait_for_value("document.title", "⚠ Not answering · relay.example.com");
    save_screenshot(&mut browser, "stopped");

    relay.restart_daemon();
    relay.send_messages([3]);
    browser.wait_for_value("document.title", "4 queued · relay.example.com");
    browser.wait_for_value("document.getElementById('stale').checkVisibility()", false);
    browser.wait_for_text("Log in");
}
