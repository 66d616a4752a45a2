//! A private Postfix instance on loopback, with its configuration, queue and log in a temporary
//! directory. It is tuned for throughput: no flow delay, no DNS lookups, and the connection cache
//! enabled.

use std::fs::{self, Permissions};
use std::net::{SocketAddr, TcpListener};
use std::os::unix::fs::PermissionsExt;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Child, Command, Stdio};

use anyhow::{Result, ensure};
use mock_provider::TestCertificates;
use tempfile::TempDir;

const POSTFIX_PATH: &str = "/usr/sbin/postfix";

const MASTER_SERVICES: &str = "\
pickup   unix       n - n 60   1 pickup
cleanup  unix       n - n -    0 cleanup
qmgr     unix       n - n 300  1 qmgr
tlsmgr   unix       - - n 1000 1 tlsmgr
tlsproxy unix       - - n -    0 tlsproxy
rewrite  unix       - - n -    - trivial-rewrite
bounce   unix       - - n -    0 bounce
defer    unix       - - n -    0 bounce
trace    unix       - - n -    0 bounce
flush    unix       n - n 1000 0 flush
proxymap unix       - - n -    - proxymap
smtp     unix       - - n -    - smtp
error    unix       - - n -    - error
retry    unix       - - n -    - error
anvil    unix       - - n -    1 anvil
scache   unix       - - n -    1 scache
postlog  unix-dgram n - n -    1 postlogd
";

const BASE_CONFIG: &str = "\
compatibility_level = 3.6
myhostname = postfix.example.com
mydestination =
mynetworks = 127.0.0.0/8
inet_interfaces = 127.0.0.1
inet_protocols = ipv4
alias_maps =
alias_database =
message_size_limit = 30000000
always_add_missing_headers = yes
in_flow_delay = 0
smtpd_peername_lookup = no
smtp_dns_support_level = disabled
smtp_connection_cache_destinations = static:all
";

const TLS_CONFIG: &str = "\
smtpd_tls_security_level = may
smtpd_tls_chain_files = $config_directory/chain.pem
smtp_tls_security_level = secure
smtp_tls_secure_cert_match = localhost
smtp_tls_CAfile = $config_directory/ca.pem
smtp_tls_connection_reuse = yes
";

pub struct PostfixInstance {
    pub address: SocketAddr,
    /// A shell that stops Postfix when its stdin closes, which also happens if this process is
    /// killed.
    watchdog: Child,
    pub directory: TempDir,
}

impl PostfixInstance {
    pub fn is_available() -> bool {
        Path::new(POSTFIX_PATH).exists() && rustix::process::geteuid().is_root()
    }

    /// Starts Postfix with `extra_config` appended to `main.cf`. With `certificates`, it offers
    /// STARTTLS and verifies `relayhost` against the same CA.
    pub fn start_instance(
        relayhost: SocketAddr,
        certificates: Option<&TestCertificates>,
        extra_config: &str,
    ) -> Result<PostfixInstance> {
        let directory = TempDir::with_prefix("postfix-")?;
        let (root, config_directory) =
            (directory.path().display(), directory.path().join("config"));
        fs::set_permissions(&directory, Permissions::from_mode(0o755))?;
        fs::create_dir(&config_directory)?;
        fs::create_dir(directory.path().join("queue"))?;
        let mut main_config = format!(
            "{BASE_CONFIG}queue_directory = {root}/queue\ndata_directory = {root}/data\n\
             maillog_file = {root}/log\nmaillog_file_prefixes = {root}\n\
             relayhost = [{}]:{}\n{extra_config}\n",
            relayhost.ip(),
            relayhost.port(),
        );
        if let Some(TestCertificates {
            ca,
            certificate,
            key,
        }) = certificates
        {
            fs::write(
                config_directory.join("chain.pem"),
                format!("{key}{certificate}"),
            )?;
            fs::write(config_directory.join("ca.pem"), ca)?;
            main_config += TLS_CONFIG;
        }
        let address = TcpListener::bind("127.0.0.1:0")?.local_addr()?;
        for (name, text) in [
            ("main.cf", main_config),
            (
                "master.cf",
                format!("{address} inet n - n - - smtpd\n{MASTER_SERVICES}"),
            ),
        ] {
            fs::write(config_directory.join(name), text)?;
            // Postfix delays reading a configuration file whose modification time is very recent.
            fs::File::open(config_directory.join(name))?.set_modified(std::time::UNIX_EPOCH)?;
        }

        let mut watchdog = Command::new("sh");
        watchdog
            .args(["-c", r#"read _; "$0" -c "$1" stop"#, POSTFIX_PATH])
            .arg(&config_directory)
            .process_group(0);
        let watchdog = watchdog
            .stdin(Stdio::piped())
            .stdout(Stdio::null())
            .stderr(Stdio::null())
            .spawn()?;
        let postfix = PostfixInstance {
            address,
            watchdog,
            directory,
        };
        let output = Command::new(POSTFIX_PATH)
            .arg("-c")
            .arg(&config_directory)
            .arg("start")
            .output()?;
        let log = fs::read_to_string(postfix.directory.path().join("log")).unwrap_or_default();
        ensure!(
            output.status.success(),
            "Postfix did not start: {}{log}",
            String::from_utf8_lossy(&output.stderr)
        );
        Ok(postfix)
    }
}

impl Drop for PostfixInstance {
    fn drop(&mut self) {
        // `wait` closes the child's stdin first.
        let _ = self.watchdog.wait();
    }
}
