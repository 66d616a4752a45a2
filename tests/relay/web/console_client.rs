//! A plain HTTP client for the web console that behaves like a browser without JavaScript: it
//! stores the session cookie, follows links and redirects, and submits forms.

use std::io::{Read, Write};
use std::net::{SocketAddr, TcpStream};

use regex_lite::Regex;

use super::fixtures::{create_login_link, get_web_address};
use crate::harness::TestRelay;

pub struct ConsoleClient {
    address: SocketAddr,
    pub cookie: String,
    /// CRLF-terminated header lines sent with every request.
    pub headers: String,
}

/// The final HTTP response to a request, after redirects.
#[derive(Debug)]
pub struct ConsolePage {
    pub status_code: u16,
    pub response_head: String,
    pub html: String,
}

impl ConsoleClient {
    pub fn new_anonymous(relay: &TestRelay) -> ConsoleClient {
        let address = get_web_address(relay);
        ConsoleClient {
            address,
            cookie: String::new(),
            headers: format!("Host: {address}\r\nOrigin: http://{address}\r\n"),
        }
    }

    /// Returns a client that is logged in through the link printed by the `console` command.
    pub fn log_in_as_operator(relay: &TestRelay) -> ConsoleClient {
        let link = create_login_link(relay);
        let mut client = ConsoleClient::new_anonymous(relay);
        client
            .open_login_link(&link)
            .assert_contains_text("Log out");
        client
    }

    pub fn open_login_link(&mut self, link: &str) -> ConsolePage {
        self.get_page(
            link.strip_prefix(&format!("http://{}/", self.address))
                .unwrap(),
        )
    }

    pub fn submit_login(&mut self, name: &str, password: &str) -> ConsolePage {
        self.post_form("login", &[("name", name), ("password", password)])
    }

    pub fn get_page(&mut self, url: &str) -> ConsolePage {
        self.send_request("GET", url, "")
    }

    pub fn post_form(&mut self, url: &str, fields: &[(&str, &str)]) -> ConsolePage {
        self.send_request("POST", url, &serde_urlencoded::to_string(fields).unwrap())
    }

    /// Follows the first link in `page` whose text contains `link_text`.
    #[track_caller]
    pub fn follow_link(&mut self, page: &ConsolePage, link_text: &str) -> ConsolePage {
        let links = find_elements("a", &page.html);
        let link = links
            .iter()
            .find(|link| extract_text(link).contains(link_text));
        let link = link.unwrap_or_else(|| panic!("no link {link_text:?} in {}", page.html));
        self.get_page(&get_attribute(link, "href").unwrap())
    }

    /// Submits the first form in `page` that has a button with the text `label`.
    #[track_caller]
    pub fn press_button(&mut self, page: &ConsolePage, label: &str) -> ConsolePage {
        for form in find_elements("form", &page.html) {
            let buttons = find_elements("button", form);
            let Some(button) = buttons
                .into_iter()
                .find(|element| extract_text(element) == label)
            else {
                continue;
            };
            let fields: Vec<_> = (form.split("<input").skip(1).chain([button]))
                .filter_map(|element| {
                    get_attribute(element, "name").zip(get_attribute(element, "value"))
                })
                .collect();
            let body = serde_urlencoded::to_string(fields).unwrap();
            return self.send_request("POST", &get_attribute(form, "action").unwrap(), &body);
        }
        panic!("no button {label:?} in {}", page.html)
    }

    fn send_request(&mut self, method: &str, url: &str, body: &str) -> ConsolePage {
        let mut socket = TcpStream::connect(self.address).unwrap();
        let request = format!(
            "{method} /{} HTTP/1.1\r\n{}Cookie: other=é; {}\r\nConnection: close\r\n\
             Content-Type: application/x-www-form-urlencoded\r\nContent-Length: {}\r\n\r\n{body}",
            url.trim_start_matches("./"),
            self.headers,
            self.cookie,
            body.len()
        );
        socket.write_all(request.as_bytes()).unwrap();
        let mut response = String::new();
        socket.read_to_string(&mut response).unwrap();
        let (response_head, html) = response.split_once("\r\n\r\n").unwrap();
        let find_header = |name| {
            response_head
                .lines()
                .find_map(|line| line.strip_prefix(name))
        };
        if let Some(cookie) = find_header("set-cookie: ") {
            self.cookie = cookie.split(';').next().unwrap().into();
        }
        match find_header("location: ") {
            Some(url) => self.get_page(url),
            None => ConsolePage {
                status_code: response_head[9..12].parse().unwrap(),
                response_head: response_head.into(),
                html: html.into(),
            },
        }
    }
}

impl ConsolePage {
    /// Asserts that `status_code` is 200 and returns the body.
    #[track_caller]
    pub fn expect_success(self) -> String {
        assert_eq!(self.status_code, 200, "{self:?}");
        self.html
    }

    pub fn get_text(&self) -> String {
        extract_text(&self.html)
    }

    #[track_caller]
    pub fn assert_contains_text(&self, expected_text: &str) -> &ConsolePage {
        assert!(
            self.get_text().contains(expected_text),
            "no {expected_text:?} in {}",
            self.get_text()
        );
        self
    }

    /// Asserts that `forbidden_text` appears nowhere in the HTML source.
    #[track_caller]
    pub fn assert_omits_html(&self, forbidden_text: &str) -> &ConsolePage {
        assert!(
            !self.html.contains(forbidden_text),
            "{forbidden_text:?} in {}",
            self.html
        );
        self
    }

    /// Returns the number of messages that the page lists.
    pub fn count_message_rows(&self) -> usize {
        self.html.matches("href=\"message?id=").count()
    }
}

fn find_elements<'a>(tag: &str, html: &'a str) -> Vec<&'a str> {
    let pattern = Regex::new(&format!(r"(?s)<{tag}\b.*?</{tag}>")).unwrap();
    pattern
        .find_iter(html)
        .map(|element_match| element_match.as_str())
        .collect()
}

/// Returns the unescaped value of the attribute `name` on the first tag in `html`.
fn get_attribute(html: &str, name: &str) -> Option<String> {
    let (_, value_suffix) = html.split('>').next()?.split_once(&format!(" {name}=\""))?;
    Some(unescape_html(value_suffix.split('"').next()?))
}

fn extract_text(html: &str) -> String {
    unescape_html(&Regex::new("<[^>]*>").unwrap().replace_all(html, ""))
}

fn unescape_html(text: &str) -> String {
    let text = text.replace("&lt;", "<").replace("&gt;", ">");
    text.replace("&quot;", "\"").replace("&amp;", "&")
}
