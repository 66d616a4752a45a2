//! Rate limits password login attempts. Login links from `smtp-pacer console` are not limited.

use std::collections::VecDeque;
use std::hash::{BuildHasher, RandomState};
use std::net::{IpAddr, Ipv6Addr};
use std::time::{Duration, Instant};

const WINDOW: Duration = Duration::from_mins(10);
const MAX_ATTEMPTS_PER_CLIENT: usize = 10;
/// Higher than the per-client limit, so that one client cannot lock another user out.
const MAX_ATTEMPTS_PER_NAME: usize = 50;
const MAX_ATTEMPTS_TOTAL: usize = 1000;

/// The failed and unverified login attempts within `WINDOW`, oldest first.
#[derive(Default)]
pub struct LoginRateLimiter {
    recent_attempts: VecDeque<LoginAttempt>,
    hasher: RandomState,
}

struct LoginAttempt {
    attempted_at: Instant,
    client: IpAddr,
    /// Hashed, because the name may be long, or may be a password typed into the wrong field.
    name_hash: u64,
}

impl LoginRateLimiter {
    /// Records an attempt from `ip` for `name`, or returns the required delay if a limit is
    /// reached. Call it before verifying the password, so that concurrent attempts are counted.
    pub fn record_attempt(&mut self, ip: IpAddr, name: &str, now: Instant) -> Result<(), Duration> {
        self.recent_attempts
            .retain(|attempt| now < attempt.attempted_at + WINDOW);
        let new_attempt = LoginAttempt {
            attempted_at: now,
            client: to_client_key(ip),
            name_hash: self.hasher.hash_one(name),
        };
        let compute_delay = |limit: usize, is_in_scope: &dyn Fn(&&LoginAttempt) -> bool| {
            let blocking_attempt = self
                .recent_attempts
                .iter()
                .rev()
                .filter(is_in_scope)
                .nth(limit - 1)?;
            Some(blocking_attempt.attempted_at + WINDOW - now)
        };
        let max_delay = compute_delay(MAX_ATTEMPTS_PER_CLIENT, &|attempt| {
            attempt.client == new_attempt.client
        })
        .max(compute_delay(MAX_ATTEMPTS_PER_NAME, &|attempt| {
            attempt.name_hash == new_attempt.name_hash
        }))
        .max(compute_delay(MAX_ATTEMPTS_TOTAL, &|_| true));
        if let Some(delay) = max_delay {
            return Err(delay);
        }
        self.recent_attempts.push_back(new_attempt);
        Ok(())
    }

    /// Clears the attempts from `ip` for `name` after a successful login. Attempts for other names
    /// still count; otherwise a viewer could reset the limit by logging in.
    pub fn clear_attempts(&mut self, ip: IpAddr, name: &str) {
        let name_hash = self.hasher.hash_one(name);
        self.recent_attempts.retain(|attempt| {
            attempt.client != to_client_key(ip) || attempt.name_hash != name_hash
        });
    }
}

/// Truncates an IPv6 `ip` to its /64 prefix, because one host commonly controls a whole /64.
fn to_client_key(ip: IpAddr) -> IpAddr {
    match ip {
        IpAddr::V4(_) => ip,
        IpAddr::V6(ip) => Ipv6Addr::from_bits(ip.to_bits() >> 64 << 64).into(),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn parse_ip(text: &str) -> IpAddr {
        text.parse().unwrap()
    }

    #[test]
    fn limiter_blocks_client_until_oldest_attempt_expires() {
        let mut limiter = LoginRateLimiter::default();
        let start = Instant::now();
        let time_at = |minutes| start + Duration::from_mins(minutes);
        for host in 0..10 {
            let ip = parse_ip(&format!("2001:db8::{host}"));
            assert_eq!(limiter.record_attempt(ip, "ops", time_at(host / 2)), Ok(()));
        }
        let same_network = parse_ip("2001:db8::ff");
        limiter.clear_attempts(same_network, "support");
        let refused = limiter.record_attempt(same_network, "other", time_at(6));
        assert_eq!(refused, Err(Duration::from_mins(4)));
        assert_eq!(
            limiter.record_attempt(parse_ip("192.0.2.1"), "ops", time_at(6)),
            Ok(())
        );
        assert_eq!(
            limiter.record_attempt(same_network, "ops", time_at(10)),
            Ok(())
        );
    }

    #[test]
    fn limiter_enforces_per_name_and_total_limits() {
        let mut limiter = LoginRateLimiter::default();
        let now = Instant::now();
        let mut count_allowed = |build_name: fn(u32) -> String| {
            let is_allowed = |&index: &u32| {
                let ip = IpAddr::V4(index.into());
                limiter.record_attempt(ip, &build_name(index), now).is_ok()
            };
            (0..2000).filter(is_allowed).count()
        };
        assert_eq!(count_allowed(|_| "ops".into()), 50);
        assert_eq!(count_allowed(|index| index.to_string()), 950);
    }
}
