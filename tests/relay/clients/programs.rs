//! Interoperability with real mail programs that submit to the relay.

use std::fs;
use std::os::unix::fs::symlink;
use std::process::Command;

use super::{LOCAL_ADDRESS_CONFIG, capture_delivery, decode_body};
use crate::harness::*;
use crate::listeners::{add_listener_login, add_listener_tls};

const BODY_TEXT: &str = "Grüße\n.\n.dot\nend\n";

/// A relay that requires TLS and authentication on its TCP listener and has a Unix socket for
/// `sendmail`.
struct MailProgramFixture {
    provider: MockProvider,
    relay: TestRelay,
}

impl MailProgramFixture {
    fn new() -> MailProgramFixture {
        let (provider, certificates) = (
            start_provider(),
            TestCertificates::generate_chain().unwrap(),
        );
        let config = add_listener_login(
            add_listener_tls(ConfigBuilder::new(&provider), &certificates),
            "app",
            "secret",
        );
        let config = config
            .add_listener("./smtp.sock")
            .with_global_keys(LOCAL_ADDRESS_CONFIG)
            .with_file("ca.pem", certificates.ca);
        let relay = TestRelay::start_daemon(config);
        symlink(BINARY, relay.resolve_path("sendmail")).unwrap();
        MailProgramFixture { provider, relay }
    }

    /// Runs `script` in the relay's directory with `BODY_TEXT` on standard input, checks the
    /// headers and body of the delivered message, and returns it.
    #[track_caller]
    fn run_send_script(&self, script: &str) -> RecordedMessage {
        let mut shell = Command::new("sh");
        shell
            .args(["-ec", script])
            .current_dir(self.relay.resolve_path(""))
            .env_clear();
        shell
            .envs([("PATH", "/usr/bin:/bin"), ("LC_ALL", "C.UTF-8")])
            .env("HOME", self.relay.resolve_path(""));
        shell
            .env("PORT", self.relay.get_address().port().to_string())
            .env("SMTP_PACER_CONFIG", self.relay.get_config_path());
        let mail = capture_delivery(&self.provider, || {
            run_command(&mut shell, BODY_TEXT).expect_success()
        });
        assert!(decode_body(&mail).contains(BODY_TEXT), "{}", mail.to_text());
        assert!(mail.get_header("Subject").unwrap().ends_with("Hello"));
        assert!(
            ["Date", "Message-ID", "From"]
                .iter()
                .all(|name| mail.get_header(name).is_some())
        );
        assert_eq!(mail.get_header("Bcc"), None);
        mail
    }

    fn write_file(&self, name: &str, content: &str) {
        fs::write(self.relay.resolve_path(name), content).unwrap();
    }
}

#[track_caller]
fn assert_protocol_and_envelope(
    mut mail: RecordedMessage,
    protocol: &str,
    sender: &str,
    recipients: &[&str],
) {
    assert!(
        mail.get_header("Received")
            .unwrap()
            .contains(&format!("with {protocol} id")),
        "{}",
        mail.to_text()
    );
    mail.recipients.sort();
    assert_eq!(mail.sender, sender);
    assert_eq!(mail.recipients, recipients);
}

#[test]
#[ignore = "needs swaks"]
fn swaks_submits_with_starttls_and_auth() {
    let mail = MailProgramFixture::new().run_send_script(
        "swaks --server 127.0.0.1:$PORT --tls --auth LOGIN --auth-user app --auth-password secret --pipeline \
         --from app@example.com --to a@example.net --header 'Subject: Hello' --body -",
    );
    assert_protocol_and_envelope(mail, "ESMTPSA", "app@example.com", &["a@example.net"]);
}

#[test]
#[ignore = "needs msmtp"]
fn msmtp_submits_with_starttls_and_auth() {
    let mail = MailProgramFixture::new().run_send_script(
        "(printf 'To: a@example.net\\nBcc: b@example.net\\nSubject: Hello\\n\\n'; cat) | \
         msmtp --host 127.0.0.1 --port $PORT --tls --tls-trust-file ca.pem --auth=plain --user app \
         --passwordeval 'echo secret' --from app@example.com -t",
    );
    assert_protocol_and_envelope(
        mail,
        "ESMTPSA",
        "app@example.com",
        &["a@example.net", "b@example.net"],
    );
}

#[test]
#[ignore = "needs python3"]
fn python_smtplib_submits_to_utf8_recipient() {
    let fixture = MailProgramFixture::new();
    let script = "import email.message, os, smtplib, ssl, sys
mail = email.message.EmailMessage()
mail['From'], mail['To'], mail['Subject'] = 'app@example.com', 'zoë@example.net', 'Hello'
mail.set_content(sys.stdin.read())
with smtplib.SMTP('127.0.0.1', int(os.environ['PORT']), 'app') as smtp:
    smtp.starttls(context=ssl.create_default_context(cafile='ca.pem'))
    smtp.login('app', 'secret')
    smtp.send_message(mail)";
    fixture.write_file("send.py", script);
    assert_protocol_and_envelope(
        fixture.run_send_script("python3 send.py"),
        "ESMTPSA",
        "app@example.com",
        &["zoë@example.net"],
    );
}

#[test]
#[ignore = "needs php-cli and libphp-phpmailer"]
fn phpmailer_submits_message_with_attachment() {
    let fixture = MailProgramFixture::new();
    let script = "<?php
        require 'libphp-phpmailer/autoload.php';
        $mail = new PHPMailer\\PHPMailer\\PHPMailer(true);
        $mail->isSMTP();
        [$mail->Host, $mail->Port] = ['127.0.0.1', (int) getenv('PORT')];
        [$mail->SMTPAuth, $mail->Username, $mail->Password] = [true, 'app', 'secret'];
        [$mail->CharSet, $mail->Subject, $mail->Body] = ['UTF-8', 'Hello', stream_get_contents(STDIN)];
        $mail->setFrom('shop@example.com', 'Shop');
        $mail->addAddress('a@example.net');
        $mail->addBCC('b@example.net');
        $mail->addStringAttachment(random_bytes(300000), 'invoice.pdf');
        $mail->send();";
    fixture.write_file("send.php", script);
    let mail = fixture.run_send_script("php -d openssl.cafile=ca.pem send.php");
    assert_protocol_and_envelope(
        mail,
        "ESMTPSA",
        "shop@example.com",
        &["a@example.net", "b@example.net"],
    );
}

#[test]
#[ignore = "needs php-cli"]
fn php_mail_submits_through_sendmail() {
    let fixture = MailProgramFixture::new();
    let script = "<?php
        $header = ['From' => 'shop@example.com', 'Bcc' => 'b@example.net'];
        exit(mail('a@example.net', 'Hello', stream_get_contents(STDIN), $header, '-fshop@example.com') ? 0 : 1);";
    fixture.write_file("send.php", script);
    let mail = fixture.run_send_script("php -d 'sendmail_path=./sendmail -t -i' send.php");
    assert_protocol_and_envelope(
        mail,
        "ESMTP",
        "shop@example.com",
        &["a@example.net", "b@example.net"],
    );
}

#[test]
#[ignore = "needs bsd-mailx"]
fn mailx_submits_to_local_alias() {
    let mail = MailProgramFixture::new()
        .run_send_script("echo \"set sendmail=$HOME/sendmail\" > .mailrc; bsd-mailx -s Hello root");
    assert_protocol_and_envelope(mail, "ESMTP", "noreply@example.com", &["ops@example.net"]);
}

#[test]
#[ignore = "needs git-email"]
fn git_send_email_submits_through_sendmail_and_smtp() {
    let fixture = MailProgramFixture::new();
    let commit_script =
        "git init -q; git config user.name Dev; git config user.email dev@example.com
                  date > file; git add file; (printf 'Hello\\n\\n'; cat) | git commit -q -F -";
    let send_command = "git send-email --confirm=never --suppress-cc=all --to=list@example.net -1";
    let sendmail_delivery = fixture.run_send_script(&format!(
        "{commit_script}\n{send_command} --envelope-sender=auto --smtp-server=$HOME/sendmail"
    ));
    assert_protocol_and_envelope(
        sendmail_delivery,
        "ESMTP",
        "dev@example.com",
        &["list@example.net"],
    );
    let smtp_delivery = fixture.run_send_script(&format!(
        "{send_command} --smtp-server=127.0.0.1 --smtp-server-port=$PORT --smtp-domain=dev.example.com \
         --smtp-encryption=tls --smtp-ssl-cert-path=ca.pem --smtp-user=app --smtp-pass=secret --smtp-auth=PLAIN"
    ));
    assert_protocol_and_envelope(
        smtp_delivery,
        "ESMTPSA",
        "dev@example.com",
        &["list@example.net"],
    );
}
