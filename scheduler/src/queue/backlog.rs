//! Selects the next message to send. Keeps a small cursor per subflow in memory; the messages stay
//! on disk.
//!
//! A flow is scanned in order. A message that cannot be sent yet is skipped, and the flow is
//! rescanned from the first skipped index once any skipped message is due. This one rule handles
//! deferred, scheduled and rate-limited messages.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::sync::Arc;
use std::time::Duration;

use super::cursor::{BlockReason, HeadState, SkippedRange, SubflowCursor};
use super::fair_queue::{DispatchCandidate, FairQueue, PriorityTier, RouteId, SubflowId};
use super::flow_classifier::FairnessKey;
use crate::action::{FetchRequest, SchedulerAction, SchedulerContext};
use crate::event::NotDueSummary;
use crate::ids::{FlowId, MessageId, SenderId, UpstreamId};
use crate::message::{Lane, Message};
use crate::time::MonotonicTime;

/// Minimum delay before a rescan, per skipped message. It limits rescans of a large blocked flow to
/// a small fraction of the time.
const RESCAN_DELAY_PER_SKIP: Duration = Duration::from_micros(10);
/// Like `RESCAN_DELAY_PER_SKIP`, for a message that was loaded before it was skipped.
const RESCAN_DELAY_PER_LOAD: Duration = Duration::from_micros(200);

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Route {
    /// In priority order. If empty, `MessageQueue::process_unrouted_messages` handles the messages.
    pub upstreams: Vec<UpstreamId>,
    pub is_unbatchable: bool,
}

/// The subflows with queued messages, and a fair queue of them per route.
#[derive(Default)]
pub struct Backlog {
    routes: Vec<(Route, FairQueue)>,
    cursors: BTreeMap<SubflowId, SubflowCursor>,
    /// When to rescan each subflow.
    rescan_timers: BTreeSet<(MonotonicTime, SubflowId)>,
    /// Subflows removed from the fair queue until their sender has quota. They keep their queue
    /// positions.
    suspension_timers: BTreeSet<(MonotonicTime, SubflowId)>,
    /// The number of subflows with unscanned messages, per sender. A sender whose count drops to
    /// zero is added to `idle_senders`.
    active_subflow_counts: HashMap<SenderId, usize>,
    idle_senders: Vec<SenderId>,
    bulk_threshold: u32,
    dequeue_count: u64,
}

impl Backlog {
    pub fn new(bulk_threshold: u32) -> Backlog {
        Backlog {
            bulk_threshold,
            ..Backlog::default()
        }
    }

    pub fn is_empty(&self) -> bool {
        self.routes
            .iter()
            .all(|(_, fair_queue)| fair_queue.iter_candidates().next().is_none())
    }

    pub fn bulk_threshold(&self) -> u32 {
        self.bulk_threshold
    }

    /// Returns the id of `route`, registering the route if it is new.
    pub fn intern_route(&mut self, route: Route) -> RouteId {
        RouteId(
            self.routes
                .iter()
                .position(|(known_route, _)| *known_route == route)
                .unwrap_or_else(|| {
                    self.routes.push((route, FairQueue::default()));
                    self.routes.len() - 1
                }),
        )
    }

    pub fn get_route(&self, id: RouteId) -> &Route {
        &self.routes[id.0].0
    }

    pub fn iter_routes(&self) -> impl Iterator<Item = (RouteId, &Route)> {
        self.routes
            .iter()
            .enumerate()
            .map(|(index, (route, _))| (RouteId(index), route))
    }

    /// Returns the first subflow of each priority tier of `routes`, in dispatch order.
    pub fn list_candidates(&self, routes: &[RouteId]) -> Vec<DispatchCandidate> {
        let mut candidates: Vec<_> = routes
            .iter()
            .flat_map(|route| self.routes[route.0].1.iter_candidates())
            .collect();
        candidates.sort();
        candidates
    }

    /// Returns whether every subflow of `routes` with unscanned messages is in the low lane.
    pub fn is_low_lane_only(&self, routes: &[RouteId]) -> bool {
        self.list_candidates(routes)
            .iter()
            .all(|candidate| candidate.tier.lane == Lane::Low)
    }

    /// Adds `message` to subflow `id`, or restores it at its original index. Its flow extends at
    /// least to `last_index`.
    pub fn enqueue_message(
        &mut self,
        id: &SubflowId,
        message: &Message,
        last_index: u32,
        now: MonotonicTime,
    ) {
        let index = message.id.index;
        let cursor = self
            .cursors
            .entry(id.clone())
            .or_insert_with(|| SubflowCursor {
                fairness_key: FairnessKey::from_message(message, id.sender.as_ref()),
                next_index: index + 1,
                first_index: 0,
                last_index: index,
                position: None,
                suspended_until: None,
                head: HeadState::NotLoaded,
                skipped: None,
            });
        let due_at = message.compute_queue_status().due_at;
        if cursor.position.is_none() {
            cursor.next_index = cursor.next_index.max(index + 1);
            // Blocked messages keep the cursor alive, which must not reclassify a small flow as a
            // backlog.
            if cursor
                .skipped
                .is_some_and(|skipped| skipped.block_reason.is_some())
                && !cursor.is_backlog(self.bulk_threshold)
            {
                cursor.first_index = cursor.first_index.max(index);
            }
        }
        cursor.last_index = cursor.last_index.max(last_index);
        if due_at > now {
            self.record_skip(id, index, due_at, Duration::ZERO, now);
        } else {
            cursor.rewind_to_index(index);
        }
        self.update_subflow_tier(id);
    }

    /// Returns whether the scan of subflow `id` will reach `index` by `due_at` without a call to
    /// `enqueue_message`.
    pub fn is_index_covered(&self, id: &SubflowId, index: u32, due_at: MonotonicTime) -> bool {
        self.cursors.get(id).is_some_and(|cursor| {
            let first_skipped_index = cursor
                .skipped
                .filter(|skipped| skipped.earliest_due_at <= due_at)
                .map(|skipped| skipped.first_index);
            (cursor
                .next_index
                .min(first_skipped_index.unwrap_or(u32::MAX))..=cursor.last_index)
                .contains(&index)
        })
    }

    /// Returns the next message of subflow `id`, and whether it is returned for the first time.
    /// Returns `None` while the message is being fetched, and requests the fetch if necessary.
    pub fn poll_head(
        &mut self,
        id: &SubflowId,
        context: &mut SchedulerContext,
    ) -> Option<(Arc<Message>, bool)> {
        let cursor = self.cursors.get_mut(id)?;
        match &cursor.head {
            HeadState::Resolved(message) => return Some((message.clone(), false)),
            HeadState::Unresolved(message) => {
                let message = message.clone();
                cursor.head = HeadState::Resolved(message.clone());
                return Some((message, true));
            }
            HeadState::Fetching => {}
            HeadState::NotLoaded => {
                let build_id = |index| MessageId {
                    flow: id.flow,
                    index,
                };
                context.push_action(SchedulerAction::Fetch(FetchRequest {
                    subflow: id.clone(),
                    first_id: build_id(cursor.next_index),
                    last_id: build_id(cursor.last_index),
                }));
                cursor.head = HeadState::Fetching;
            }
        }
        None
    }

    /// Records that the scan for `request` reached `next_index`. `head` is the message at that
    /// index, if it belongs to the subflow.
    pub fn apply_fetch_result(
        &mut self,
        request: &FetchRequest,
        not_due: Option<NotDueSummary>,
        next_index: u32,
        head: Option<Arc<Message>>,
        now: MonotonicTime,
    ) {
        let id = &request.subflow;
        let is_fetching = |cursor: &&mut SubflowCursor| matches!(cursor.head, HeadState::Fetching);
        let Some(cursor) = self.cursors.get_mut(id).filter(is_fetching) else {
            return;
        };
        cursor.next_index = next_index;
        cursor.head = head.map_or(HeadState::NotLoaded, HeadState::Unresolved);
        if let Some(NotDueSummary {
            message_count,
            earliest_due_at,
        }) = not_due
        {
            self.record_skip(
                id,
                request.first_id.index,
                earliest_due_at,
                RESCAN_DELAY_PER_SKIP * message_count,
                now,
            );
        }
        self.update_subflow_tier(id);
    }

    /// Discards any cached copy of message `message_id`, which has changed.
    pub fn invalidate_head(&mut self, message_id: MessageId) {
        let flow_cursors = self
            .cursors
            .range_mut(build_min_subflow_id(message_id.flow)..);
        for (_, cursor) in flow_cursors.take_while(|(id, _)| id.flow == message_id.flow) {
            if cursor.next_index == message_id.index {
                cursor.head = HeadState::NotLoaded;
            }
        }
    }

    /// Moves subflow `id` past `index` if that is its head. It does not count as a dequeue.
    pub fn remove_head(&mut self, id: &SubflowId, index: u32) {
        if let Some(cursor) = self.cursors.get_mut(id)
            && cursor.next_index == index
            && index <= cursor.last_index
        {
            cursor.next_index += 1;
            cursor.head = HeadState::NotLoaded;
            self.update_subflow_tier(id);
        }
    }

    /// Moves subflow `id` past its head message, and records that the lower tiers of
    /// `competing_routes` were bypassed.
    pub fn advance_cursor(&mut self, id: &SubflowId, competing_routes: &[RouteId]) {
        let Some(cursor) = self.cursors.get_mut(id) else {
            return;
        };
        cursor.next_index += 1;
        cursor.head = HeadState::NotLoaded;
        let Some(position) = cursor.position else {
            return;
        };
        self.dequeue_count += 1;
        let fair_queue = &mut self.routes[id.route.0].1;
        fair_queue.record_dequeue(position, self.dequeue_count);
        if cursor.next_index <= cursor.last_index {
            fair_queue.remove_subflow(position, id);
            let next_position = fair_queue.allocate_position(position.tier, cursor.fairness_key);
            fair_queue.insert_subflow(next_position, id);
            cursor.position = Some(next_position);
        }
        competing_routes.iter().for_each(|route| {
            self.routes[route.0]
                .1
                .record_lower_tier_bypass(position.tier);
        });
        self.update_subflow_tier(id);
    }

    /// Skips the head message, which cannot be sent before `until`, so that later messages can be
    /// sent. The skip counts as a dequeue, so that scanning a long blocked flow does not delay
    /// other flows.
    pub fn skip_head_until(
        &mut self,
        id: &SubflowId,
        until: MonotonicTime,
        reason: BlockReason,
        competing_routes: &[RouteId],
        now: MonotonicTime,
    ) {
        if let Some(cursor) = self.cursors.get(id) {
            self.record_skip(id, cursor.next_index, until, RESCAN_DELAY_PER_LOAD, now);
            let skipped = self
                .cursors
                .get_mut(id)
                .and_then(|cursor| cursor.skipped.as_mut());
            skipped
                .into_iter()
                .for_each(|skipped| skipped.block_reason = Some(reason));
            self.advance_cursor(id, competing_routes);
        }
    }

    /// Removes subflow `id` from the fair queue until the time `until`.
    pub fn suspend_subflow(&mut self, id: &SubflowId, until: MonotonicTime) {
        let Some(cursor) = self.cursors.get_mut(id) else {
            return;
        };
        if let Some(position) = cursor.position {
            self.routes[id.route.0].1.remove_subflow(position, id);
            cursor.head = HeadState::NotLoaded;
            cursor.suspended_until = Some(until);
            self.suspension_timers.insert((until, id.clone()));
        }
    }

    /// Resumes the subflows whose suspension ends at or before `deadline`.
    pub fn resume_subflows(&mut self, deadline: MonotonicTime) {
        while let Some((_, id)) = pop_due_timer(&mut self.suspension_timers, deadline) {
            if let Some(cursor) = self.cursors.get_mut(&id) {
                cursor.suspended_until = None;
                cursor
                    .position
                    .inspect(|&position| self.routes[id.route.0].1.insert_subflow(position, &id));
            }
        }
    }

    /// Resumes and rescans the subflows whose timers are due at `now`.
    pub fn fire_due_timers(&mut self, now: MonotonicTime) {
        self.resume_subflows(now);
        while let Some((_, id)) = pop_due_timer(&mut self.rescan_timers, now) {
            self.rescan_subflow(&id);
        }
    }

    /// Rewinds subflow `id` to its first skipped message.
    pub fn rescan_subflow(&mut self, id: &SubflowId) {
        if let Some(cursor) = self.cursors.get_mut(id)
            && let Some(skipped) = cursor.skipped.take()
        {
            self.rescan_timers
                .remove(&(skipped.compute_rescan_time(), id.clone()));
            cursor.rewind_to_index(skipped.first_index);
            self.update_subflow_tier(id);
        }
    }

    pub fn get_next_wake_time(&self) -> MonotonicTime {
        let earliest_timers = [self.rescan_timers.first(), self.suspension_timers.first()];
        earliest_timers
            .into_iter()
            .flatten()
            .map(|(time, _)| *time)
            .min()
            .unwrap_or(MonotonicTime::NEVER)
    }

    /// Returns the senders that have run out of messages since the last call.
    pub fn take_idle_senders(&mut self) -> Vec<SenderId> {
        std::mem::take(&mut self.idle_senders)
    }

    /// Returns why `flow` has due messages that were skipped, if it has any. Their send time cannot
    /// be predicted.
    pub fn find_block_reason(&self, flow: FlowId) -> Option<BlockReason> {
        self.iter_subflows(flow)
            .find_map(|(_, cursor)| cursor.skipped?.block_reason)
    }

    /// Returns whether a subflow of `flow` has unscanned messages, and all such subflows are urgent.
    pub fn is_flow_urgent(&self, flow: FlowId) -> bool {
        let positions = self
            .iter_subflows(flow)
            .filter_map(|(_, cursor)| cursor.position);
        positions
            .map(|position| position.tier.to_quota_priority().is_urgent)
            .min()
            == Some(true)
    }

    /// Returns whether a subflow of `flow` waits for its sender's quota until after `time`.
    pub fn is_suspended_beyond(&self, flow: FlowId, time: MonotonicTime) -> bool {
        self.iter_subflows(flow)
            .any(|(_, cursor)| cursor.suspended_until > Some(time))
    }

    /// Returns whether any queued message, due or not, has `upstream` on its route.
    pub fn has_messages_for(&self, upstream: &UpstreamId) -> bool {
        self.cursors
            .keys()
            .any(|id| self.get_route(id.route).upstreams.contains(upstream))
    }

    /// Returns whether any route lists another upstream after `upstream`.
    pub fn has_standby_for(&self, upstream: &UpstreamId) -> bool {
        self.iter_routes().any(|(_, route)| {
            route
                .upstreams
                .iter()
                .rev()
                .skip(1)
                .any(|id| id == upstream)
        })
    }

    /// Returns the id, fairness key and next index of the subflow of `flow` with the most unscanned
    /// messages. Subflows with no upstream rank last.
    pub fn find_main_subflow(&self, flow: FlowId) -> Option<(&SubflowId, FairnessKey, u32)> {
        let compute_rank = |(id, cursor): &(&SubflowId, &SubflowCursor)| {
            (
                !self.get_route(id.route).upstreams.is_empty(),
                (cursor.last_index + 1).saturating_sub(cursor.next_index),
            )
        };
        self.iter_subflows(flow)
            .max_by_key(compute_rank)
            .map(|(id, cursor)| (id, cursor.fairness_key, cursor.next_index))
    }

    fn iter_subflows(&self, flow: FlowId) -> impl Iterator<Item = (&SubflowId, &SubflowCursor)> {
        self.cursors
            .range(build_min_subflow_id(flow)..)
            .take_while(move |(id, _)| id.flow == flow)
    }

    fn record_skip(
        &mut self,
        id: &SubflowId,
        index: u32,
        until: MonotonicTime,
        rescan_delay: Duration,
        now: MonotonicTime,
    ) {
        let Some(cursor) = self.cursors.get_mut(id) else {
            return;
        };
        let previous = cursor.skipped.unwrap_or(SkippedRange {
            first_index: index,
            earliest_due_at: until,
            rescan_not_before: now,
            block_reason: None,
        });
        self.rescan_timers
            .remove(&(previous.compute_rescan_time(), id.clone()));
        let updated = SkippedRange {
            first_index: previous.first_index.min(index),
            earliest_due_at: previous.earliest_due_at.min(until),
            rescan_not_before: previous.rescan_not_before + rescan_delay,
            ..previous
        };
        self.rescan_timers
            .insert((updated.compute_rescan_time(), id.clone()));
        cursor.skipped = Some(updated);
    }

    /// Moves subflow `id` to its current priority tier. If it has no unscanned messages, removes it
    /// from the fair queue, and drops its cursor unless messages were skipped.
    fn update_subflow_tier(&mut self, id: &SubflowId) {
        let Some(cursor) = self.cursors.get_mut(id) else {
            return;
        };
        let tier = PriorityTier {
            lane: id.lane,
            is_backlog: cursor.is_backlog(self.bulk_threshold),
        };
        let target_tier = (cursor.next_index <= cursor.last_index).then_some(tier);
        let was_active = cursor.position.is_some();
        if cursor.position.map(|position| position.tier) != target_tier {
            let fair_queue = &mut self.routes[id.route.0].1;
            cursor
                .position
                .inspect(|&position| fair_queue.remove_subflow(position, id));
            if let Some(until) = cursor.suspended_until.take() {
                self.suspension_timers.remove(&(until, id.clone()));
            }
            cursor.position =
                target_tier.map(|tier| fair_queue.allocate_position(tier, cursor.fairness_key));
            cursor
                .position
                .inspect(|&position| fair_queue.insert_subflow(position, id));
        }
        if target_tier.is_none() && cursor.skipped.is_none() {
            self.cursors.remove(id);
        }
        if let Some(sender) = id
            .sender
            .as_ref()
            .filter(|_| was_active != target_tier.is_some())
        {
            let active_count = self
                .active_subflow_counts
                .entry(sender.clone())
                .or_default();
            *active_count = if was_active {
                *active_count - 1
            } else {
                *active_count + 1
            };
            if *active_count == 0 {
                self.idle_senders.push(sender.clone());
            }
        }
    }
}

/// Returns the lowest `SubflowId` of `flow`, as a lower bound for range queries.
fn build_min_subflow_id(flow: FlowId) -> SubflowId {
    SubflowId {
        flow,
        route: RouteId(0),
        lane: Lane::High,
        sender: None,
    }
}

fn pop_due_timer(
    timers: &mut BTreeSet<(MonotonicTime, SubflowId)>,
    now: MonotonicTime,
) -> Option<(MonotonicTime, SubflowId)> {
    timers
        .first()
        .is_some_and(|(due_at, _)| *due_at <= now)
        .then(|| timers.pop_first())?
}
