//! Simulates relays that share one quota, with a minimal scheduler and provider.

use std::sync::Mutex;
use std::time::Duration;

use fastrand::Rng;
use redis::Script;
use scheduler::MonotonicTime;
use scheduler::rate_limit::{
    Channel, Cost, Limit, LocalRateLimiter, Quota, QuotaPriority, RateLimiter, ReserveAccess, Usage,
};
use test_support::RedisProcess;

use crate::redis_limiter::member::{ClusterMember, MemberRole};
use crate::redis_limiter::protocol::LIMITER_SCRIPT;
use crate::redis_limiter::rate_limiter::{RedisRateLimiter, lock_member};
use crate::redis_limiter::snapshot::ClusterSnapshot;

pub const SINGLE_MESSAGE_COST: Cost = Cost::from_message(1, 1);
pub const BACKLOG_PRIORITY: QuotaPriority = QuotaPriority {
    reserve_access: ReserveAccess::Backlog,
    is_urgent: false,
};
pub const URGENT_PRIORITY: QuotaPriority = QuotaPriority {
    reserve_access: ReserveAccess::High,
    is_urgent: true,
};
pub const LATENCY: Duration = Duration::from_millis(4);
const CONNECTION_COUNT: usize = 4;

/// Returns the virtual time `seconds` after the start of the simulation.
pub fn to_time(seconds: u64) -> MonotonicTime {
    MonotonicTime(Duration::from_secs(1_800_000_000 + seconds))
}

pub fn create_limiter(relay_index: usize, role: MemberRole, limit: Limit) -> RedisRateLimiter {
    let quota = Quota {
        limits: vec![limit],
        reserve: 0.1,
    };
    let local_limiter = LocalRateLimiter::new(&quota, &Usage::default(), to_time(0));
    RedisRateLimiter::new(ClusterMember::new(
        format!("{relay_index:016x}"),
        role,
        local_limiter,
        ClusterSnapshot::default(),
    ))
}

pub struct VirtualTimeRedis {
    pub server: RedisProcess,
    connection: redis::Connection,
    script: Script,
    /// If set, one response in five is dropped at random.
    pub response_loss_rng: Option<Rng>,
}

impl VirtualTimeRedis {
    fn start_server() -> VirtualTimeRedis {
        let server = RedisProcess::start_server();
        VirtualTimeRedis {
            connection: server.open_connection(),
            server,
            script: Script::new(
                &LIMITER_SCRIPT.replace("redis.call('TIME')", "{ ARGV[2], ARGV[3] }"),
            ),
            response_loss_rng: None,
        }
    }

    fn exchange_due_reports(&mut self, member: &Mutex<ClusterMember>, now: MonotonicTime) -> bool {
        let (mut member, mut should_wake) = (lock_member(member), false);
        while member.compute_next_report_time() <= now {
            let report = member.build_report(now);
            let mut invocation = self.script.key(report.list_redis_keys("provider"));
            invocation
                .arg(serde_json::to_string(&report).unwrap())
                .arg(now.0.as_secs())
                .arg(now.0.subsec_micros());
            let json: Option<String> = invocation.invoke(&mut self.connection).unwrap();
            if self
                .response_loss_rng
                .as_mut()
                .is_some_and(|rng| rng.u8(..5) == 0)
            {
                member.mark_changed(MonotonicTime::ZERO);
            } else {
                should_wake |= member
                    .handle_response(json.map(|json| serde_json::from_str(&json).unwrap()), now);
            }
        }
        should_wake
    }
}

pub struct SimulatedRelay {
    pub limiter: RedisRateLimiter,
    pub backlog: usize,
    pub cost: Cost,
    pub priority: QuotaPriority,
    pub send_times: Vec<MonotonicTime>,
    reply_times: Vec<MonotonicTime>,
    retry_at: MonotonicTime,
    paused_until: MonotonicTime,
}

pub struct ClusterSimulation {
    pub redis: VirtualTimeRedis,
    pub is_redis_down: bool,
    pub limit: Limit,
    /// The quota that the provider enforces, if any.
    pub provider_quota: Option<mock_provider::MockQuota>,
    pub relays: Vec<SimulatedRelay>,
    pub now: MonotonicTime,
}

impl ClusterSimulation {
    pub fn new(limit: &str, backlogs: &[usize]) -> ClusterSimulation {
        ClusterSimulation::with_role(MemberRole::Upstream, limit, backlogs)
    }

    pub fn with_role(role: MemberRole, limit: &str, backlogs: &[usize]) -> ClusterSimulation {
        let limit = limit.parse().unwrap();
        let build_relay = |(relay_index, &backlog)| SimulatedRelay {
            limiter: create_limiter(relay_index, role, limit),
            backlog,
            cost: SINGLE_MESSAGE_COST,
            priority: BACKLOG_PRIORITY,
            send_times: Vec::new(),
            reply_times: Vec::new(),
            retry_at: MonotonicTime::ZERO,
            paused_until: MonotonicTime::ZERO,
        };
        ClusterSimulation {
            redis: VirtualTimeRedis::start_server(),
            is_redis_down: false,
            limit,
            provider_quota: None,
            relays: backlogs.iter().enumerate().map(build_relay).collect(),
            now: to_time(0),
        }
    }

    /// Restarts the relay at `relay_index`, keeping only the state that the spool stores.
    pub fn restart_relay(&mut self, relay_index: usize) {
        let limiter = &mut self.relays[relay_index].limiter;
        let member = lock_member(&limiter.member);
        let local_limiter = LocalRateLimiter::new(
            &member.local_limiter.get_effective_quota(),
            &member.local_limiter.get_usage(),
            self.now,
        );
        let snapshot = minicbor::decode(&minicbor::to_vec(&member.snapshot).unwrap()).unwrap();
        drop(member);
        *limiter = RedisRateLimiter::new(ClusterMember::new(
            format!("{relay_index:016x}"),
            MemberRole::Upstream,
            local_limiter,
            snapshot,
        ));
    }

    pub fn advance_time_to(&mut self, deadline: MonotonicTime) {
        while self.now < deadline {
            let mut next_event_at = deadline;
            for relay in &mut self.relays {
                relay.process_replies(self.provider_quota.as_mut(), self.now);
                relay.send_messages(self.now);
                if self.is_redis_down {
                    lock_member(&relay.limiter.member)
                        .handle_connection_failure("down".into(), self.now);
                    relay.send_messages(self.now);
                } else {
                    while self
                        .redis
                        .exchange_due_reports(&relay.limiter.member, self.now)
                    {
                        relay.send_messages(self.now);
                    }
                }
                let deadlines = [
                    lock_member(&relay.limiter.member).compute_next_report_time(),
                    relay.retry_at,
                ];
                next_event_at = deadlines
                    .iter()
                    .chain(&relay.reply_times)
                    .copied()
                    .fold(next_event_at, MonotonicTime::min);
            }
            self.now = next_event_at;
        }
    }

    pub fn count_sent_by_relay(&self) -> Vec<usize> {
        self.relays
            .iter()
            .map(|relay| relay.send_times.len())
            .collect()
    }

    pub fn count_sent(&self) -> usize {
        self.count_sent_by_relay().iter().sum()
    }

    pub fn list_send_times(&self) -> Vec<MonotonicTime> {
        let mut times = Vec::from_iter(
            self.relays
                .iter()
                .flat_map(|relay| relay.send_times.clone()),
        );
        times.sort();
        times
    }

    pub fn assert_within_quota(&self) {
        let quota = self.limit.quota as usize;
        let is_within =
            |send_times: &[MonotonicTime]| send_times[quota] - send_times[0] >= self.limit.window;
        assert!(
            self.list_send_times().windows(quota + 1).all(is_within),
            "the messages sent in one window exceed the quota"
        );
    }

    pub fn count_relays_in_fallback(&self) -> usize {
        self.relays
            .iter()
            .filter_map(|relay| relay.limiter.get_shared_status().unwrap().problem)
            .count()
    }
}

impl SimulatedRelay {
    fn process_replies(
        &mut self,
        mut provider_quota: Option<&mut mock_provider::MockQuota>,
        now: MonotonicTime,
    ) {
        for _ in self.reply_times.extract_if(.., |reply_at| *reply_at <= now) {
            let Some(Err(delay)) = provider_quota
                .as_mut()
                .map(|quota| quota.acquire_unit(now.0))
            else {
                self.limiter.settle_reservation(self.cost, self.cost, now);
                continue;
            };
            self.send_times.pop();
            self.limiter.settle_reservation(self.cost, Cost::ZERO, now);
            self.paused_until = now + delay;
            self.limiter
                .record_throttle(Channel::Single, now + delay, now);
            self.limiter
                .publish_retry_after(Channel::Single, "452 wait", now + delay, now);
        }
    }

    fn send_messages(&mut self, now: MonotonicTime) {
        self.retry_at = MonotonicTime::NEVER;
        if now < self.paused_until {
            self.retry_at = self.paused_until;
            return self.limiter.mark_idle(self.cost.get_channel());
        }
        while self.reply_times.len() < CONNECTION_COUNT {
            if self.backlog == 0 {
                return self.limiter.mark_idle(self.cost.get_channel());
            }
            if let Err(wait) = self.limiter.check_quota(self.cost, self.priority, now) {
                self.retry_at = wait.until;
                return;
            }
            self.limiter.reserve_quota(self.cost, self.priority, now);
            self.backlog -= 1;
            self.send_times.push(now);
            self.reply_times.push(now + LATENCY);
        }
    }
}
