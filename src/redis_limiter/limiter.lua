-- The cluster's rate limiter for one upstream or sender. Each call applies one relay's report and
-- returns a response. Times are in milliseconds.
--
-- ARGV[1] is a `MemberReport` and the result is a `LimiterResponse`, both in JSON. protocol.rs
-- documents their fields. A report contains absolute usage, not increments, so it is idempotent.
--
-- KEYS[1] stores this state as MessagePack:
--   relays[name]  `seen` (time of the last report), `open` (reserved units), `must_restore`
--                 (whether its next report must be complete) and `channels`, each with `want`
--                 (the queued request) and `ticket` (its sequence number)
--   totals[name]  for each limit: `held` (units in the window) and `spread` (cumulative units
--                 counted by the burst limiter)
--   tickets       the last sequence number assigned
--   channels      `next` (time of the next paced slot) and `delay` (the shared retry delay, where
--                 `told` is the relay that reported it)
--
-- Each limit has three more keys, whose members are usage record ids:
--   ends    sorted set, scored by expiry time
--   sizes   hash of unit counts
--   starts  sorted set of the burst limiter's interval starts

local HEARTBEAT_INTERVAL, LIVENESS_TIMEOUT, DAY = 1000, 5000, 86400000
-- One grant has at most 64 slots, and those after the first total at most 1% of the quota.
local MAX_GRANT_SLOTS, MAX_GRANT_FRACTION = 64, 0.01
-- How late a paced slot may be used without delaying the next, as in the scheduler's `GcraLimiter`.
local PACING_TOLERANCE = 20
-- The id of the record that holds the units of evicted records until their relays restore them.
local EVICTED_RECORD_ID = 'evicted'

local report = cjson.decode(ARGV[1])
local time = redis.call('TIME')
local now = time[1] * 1000 + time[2] / 1000
local packed_state = redis.call('GET', KEYS[1])
local state = packed_state and cmsgpack.unpack(packed_state)
  or { relays = {}, totals = {}, tickets = 0, channels = { { next = 0 }, { next = 0 } } }
local limits, caller = report.limits, state.relays[report.relay]

if not caller and not report.is_complete then
  return false
end

-- Recovery from the eviction of some of the keys

-- Computes the totals of `limit` from its records. Deletes the records if they are incomplete.
local function rebuild_totals(limit)
  if redis.call('EXISTS', limit.ends, limit.sizes) < 2 then
    redis.call('DEL', limit.ends, limit.sizes)
  end
  local totals = { held = 0 }
  for _, units in ipairs(redis.call('HVALS', limit.sizes)) do
    totals.held = totals.held + tonumber(units)
  end
  return totals
end

-- Replaces the records of `limit` with one of `units`, which expires no earlier than any of them,
-- and requires a complete report from every relay.
local function replace_evicted_records(limit, units)
  local last_report_at = 0
  for _, relay in pairs(state.relays) do
    relay.must_restore = true
    last_report_at = math.max(last_report_at, relay.seen)
  end
  redis.call('DEL', limit.ends, limit.sizes)
  redis.call('HSET', limit.sizes, EVICTED_RECORD_ID, units)
  redis.call('ZADD', limit.ends, last_report_at + limit.window, EVICTED_RECORD_ID)
  redis.call('PEXPIRE', limit.sizes, limit.window + DAY)
  redis.call('PEXPIRE', limit.ends, limit.window + DAY)
end

for limit_index, limit in ipairs(limits) do
  limit.ends, limit.sizes, limit.starts = unpack(KEYS, 3 * limit_index - 1, 3 * limit_index + 1)
  limit.totals = state.totals[limit.name] or rebuild_totals(limit)
  state.totals[limit.name] = limit.totals
  if limit.totals.held > 0 and redis.call('EXISTS', limit.ends, limit.sizes) < 2 then
    replace_evicted_records(limit, limit.totals.held)
  end
end

local is_restoring = caller and caller.must_restore
if is_restoring and not report.is_complete then
  redis.call('SET', KEYS[1], cmsgpack.pack(state), 'KEEPTTL')
  return false
end
caller = caller or { channels = { { accepted = 0 }, { accepted = 0 } } }
caller.must_restore = nil
caller.seen = now
caller.open = report.open
state.relays[report.relay] = caller

-- Sliding-window log

local function get_record_units(limit, record_id)
  return tonumber(redis.call('HGET', limit.sizes, record_id)) or 0
end

local function expire_records(limit)
  for _, record_id in ipairs(redis.call('ZRANGEBYSCORE', limit.ends, '-inf', now)) do
    limit.totals.held = math.max(0, limit.totals.held - get_record_units(limit, record_id))
    redis.call('HDEL', limit.sizes, record_id)
    redis.call('ZREM', limit.ends, record_id)
    redis.call('ZREM', limit.starts, record_id)
  end
end

-- Subtracts up to `units` from the evicted record, so that restored usage is counted once.
local function reduce_evicted_record(limit, units)
  local evicted_units = get_record_units(limit, EVICTED_RECORD_ID)
  limit.totals.held = limit.totals.held - math.min(units, evicted_units)
  if units < evicted_units then
    redis.call('HSET', limit.sizes, EVICTED_RECORD_ID, evicted_units - units)
  else
    redis.call('HDEL', limit.sizes, EVICTED_RECORD_ID)
    redis.call('ZREM', limit.ends, EVICTED_RECORD_ID)
  end
end

-- Adds or increases `record`. Its score in `starts` ranks the usage of the interval that begins with
-- it, as in the scheduler's `BurstLimiter`. Old records that a relay restores arrive out of order,
-- so they are not added to `starts`.
local function record_usage(limit, record)
  local record_id, totals = report.relay .. ':' .. record.serial, limit.totals
  local added_units, age = record.units - get_record_units(limit, record_id), limit.window - record.ends_in
  if added_units <= 0 then
    return
  end
  totals.held = totals.held + added_units
  redis.call('HSET', limit.sizes, record_id, record.units)
  redis.call('ZADD', limit.ends, now + record.ends_in, record_id)
  if is_restoring then
    reduce_evicted_record(limit, added_units)
  end
  if limit.spread and age < HEARTBEAT_INTERVAL then
    redis.call('ZADD', limit.starts, 'NX', now - age - totals.spread * limit.spread.step, record_id)
    totals.spread = totals.spread + added_units
  end
end

local max_window = 0
for _, limit in ipairs(limits) do
  local totals = limit.totals
  if totals.quota ~= limit.quota then
    redis.call('DEL', limit.starts)
    totals.quota = limit.quota
    totals.spread = 0
  end
  limit.open = 0
  expire_records(limit)
  for _, record in ipairs(limit.spends) do
    record_usage(limit, record)
  end
  if #limit.spends > 0 then
    for _, key in ipairs({ limit.ends, limit.sizes, limit.starts }) do
      redis.call('PEXPIRE', key, limit.window + DAY)
    end
  end
  limit.peak_interval = limit.spread and redis.call('ZREVRANGE', limit.starts, 0, 0, 'WITHSCORES') or {}
  max_window = math.max(max_window, limit.window)
end

-- Membership. An unresponsive relay may have used its reservations until its first missed heartbeat.

local peers, rank = {}, 0
for name, relay in pairs(state.relays) do
  local report_age = now - relay.seen
  for _, limit in ipairs(limits) do
    if report_age < HEARTBEAT_INTERVAL + limit.window then
      limit.open = limit.open + relay.open[limit.counts]
    end
  end
  if report_age >= LIVENESS_TIMEOUT + max_window then
    state.relays[name] = nil
  elseif report_age < LIVENESS_TIMEOUT and relay ~= caller then
    peers[#peers + 1] = relay
    rank = rank + (name < report.relay and 1 or 0)
  end
end

-- Updates from the caller to its peers

-- Stores `delay` for `channel` if it is a cancellation, or ends later than the current delay.
local function share_delay(channel, delay)
  local current_delay = channel.delay or { ends = 0, kept_until = 0 }
  local ends_at = now + delay.left
  if delay.left == 0 or ends_at > current_delay.ends then
    channel.delay = {
      told = report.relay,
      reason = delay.reason,
      is_lifted = delay.left == 0,
      ends = ends_at,
      kept_until = math.max(ends_at + LIVENESS_TIMEOUT, current_delay.kept_until),
    }
  end
end

for channel_index, channel_report in ipairs(report.channels) do
  local channel, caller_channel = state.channels[channel_index], caller.channels[channel_index]
  if channel.delay and channel.delay.kept_until <= now then
    channel.delay = nil
  end
  if channel_report.delay then
    share_delay(channel, channel_report.delay)
  end
  channel.next = channel.next - channel_report.refund
  for _, peer in ipairs(peers) do
    local peer_channel = peer.channels[channel_index]
    peer_channel.accepted = peer_channel.accepted + channel_report.accepted
    peer_channel.throttled_until = channel_report.throttled_for and now + channel_report.throttled_for
      or peer_channel.throttled_until
  end
  -- A request keeps its queue position until it is granted or withdrawn.
  if not caller_channel.want then
    state.tickets = state.tickets + 1
    caller_channel.ticket = state.tickets
  end
  caller_channel.want = channel_report.want
  caller_channel.is_busy = channel_report.is_busy
end

-- Request queue and grants

-- Returns the units of `limit` that are available to `request`. A request that exceeds its whole
-- allowance fits when there is no other usage.
local function compute_available_units(limit, request)
  return math.max(limit.allowances[request.reach], request.cost[limit.counts]) - limit.totals.held - limit.open
end

-- Returns whether the request of `peer_channel` precedes that of `caller_channel`.
local function has_precedence(peer_channel, caller_channel)
  for _, limit in ipairs(limits) do
    local exceeds_long_limit = not limit.spread
      and compute_available_units(limit, peer_channel.want) < peer_channel.want.cost[limit.counts]
    if exceeds_long_limit and caller_channel.want.reach > 1 then
      return false -- It could wait for hours, and must not block a request with reserve access.
    end
  end
  if peer_channel.want.goes_first ~= caller_channel.want.goes_first then
    return peer_channel.want.goes_first
  end
  return peer_channel.ticket < caller_channel.ticket
end

-- Returns the units that would remain in the sliding window and in the burst limiter if every
-- request in `queue` were granted.
local function compute_remaining_units(limit, request, queue)
  local window_units, burst_limit, burst_units = compute_available_units(limit, request), limit.spread, math.huge
  if burst_limit then
    local peak_units = limit.peak_interval[2]
      and limit.totals.spread - (now - limit.peak_interval[2]) / burst_limit.step or 0
    burst_units = burst_limit.burst - limit.open - math.max(0, peak_units)
  end
  for _, entry in ipairs(queue) do
    local units = entry.want.cost[limit.counts]
    window_units = window_units - units
    burst_units = burst_units - math.min(units, burst_limit and burst_limit.burst or 0)
  end
  return window_units, burst_units
end

-- Returns the delay until neither `window_units` nor `burst_units` is negative, or until they
-- should be computed again.
local function compute_wait_time(limit, window_units, burst_units)
  local wait_time, index = 0, 0
  if burst_units < 0 then
    local expires_at = limit.peak_interval[1] and redis.call('ZSCORE', limit.ends, limit.peak_interval[1])
    wait_time = math.min(-burst_units * limit.spread.step, expires_at and expires_at - now or limit.window)
  end
  while window_units < 0 do
    local record = redis.call('ZRANGE', limit.ends, index, index, 'WITHSCORES')
    if not record[1] then
      return limit.window
    end
    wait_time = math.max(wait_time, record[2] - now)
    window_units = window_units + get_record_units(limit, record[1])
    index = index + 1
  end
  return wait_time
end

-- Grants slots for the caller's request on `channel_index`, or sets the wait in `channel_response`.
-- Capacity is reserved for preceding requests, so a relay that polls late does not block the others.
local function grant_slots(channel_index, channel_response)
  local channel, caller_channel = state.channels[channel_index], caller.channels[channel_index]
  local request, queue, all_requests = caller_channel.want, { caller_channel }, { caller_channel }
  local next_slot_at = math.max(channel.next, now - PACING_TOLERANCE)
  local caller_slot_at, slot_count = next_slot_at, MAX_GRANT_SLOTS
  for _, peer in ipairs(peers) do
    for peer_channel_index, peer_channel in ipairs(peer.channels) do
      all_requests[#all_requests + 1] = peer_channel.want and peer_channel
      if peer_channel.want and has_precedence(peer_channel, caller_channel) then
        queue[#queue + 1] = peer_channel
        caller_slot_at = caller_slot_at + (peer_channel_index == channel_index and peer_channel.want.price or 0)
      end
    end
  end
  channel_response.wait = math.max(0, channel.delay and channel.delay.ends - now or 0)
  if request.price > 0 then
    channel_response.wait = math.max(channel_response.wait, request.is_urgent and 0 or caller_slot_at - now)
    slot_count = math.min(slot_count, 1 + math.floor(math.max(0, now - caller_slot_at) / request.price))
  end
  for _, limit in ipairs(limits) do
    local units = request.cost[limit.counts]
    if units > 0 then
      local wait_time = compute_wait_time(limit, compute_remaining_units(limit, request, queue))
      if wait_time > channel_response.wait then
        channel_response.wait = wait_time
        channel_response.tightest = limit.name
      end
      local surplus_units =
        math.min(limit.quota * MAX_GRANT_FRACTION, compute_remaining_units(limit, request, all_requests))
      slot_count = math.min(slot_count, 1 + math.floor(math.max(0, surplus_units) / units))
    end
  end
  if channel_response.wait > 0 then
    return
  end
  for unit_name, units in pairs(request.cost) do
    caller.open[unit_name] = caller.open[unit_name] + slot_count * units
  end
  for _, limit in ipairs(limits) do
    limit.open = limit.open + slot_count * request.cost[limit.counts]
  end
  channel.next =
    math.min(next_slot_at + slot_count * request.price, now + math.max(request.price, request.longest_debt))
  channel_response.granted = slot_count
  caller_channel.want = nil
end

local response = { relays = #peers + 1, rank = rank, used = {}, channels = {} }
for _, limit in ipairs(limits) do
  response.used[limit.name] = limit.totals.held + limit.open
end
for channel_index, caller_channel in ipairs(caller.channels) do
  local delay = state.channels[channel_index].delay
  local channel_response = { granted = 0, wait = 0, others_busy = 0, accepted = caller_channel.accepted }
  channel_response.throttled_for = caller_channel.throttled_until
    and math.max(0, caller_channel.throttled_until - now)
  caller_channel.accepted = 0
  caller_channel.throttled_until = nil
  for _, peer in ipairs(peers) do
    channel_response.others_busy = channel_response.others_busy + (peer.channels[channel_index].is_busy and 1 or 0)
  end
  if delay and delay.told ~= report.relay then
    local remaining = math.max(0, delay.ends - now)
    channel_response.delay = { ends = delay.ends, reason = delay.reason, is_lifted = delay.is_lifted, left = remaining }
  end
  if caller_channel.want then
    grant_slots(channel_index, channel_response)
  end
  response.channels[channel_index] = channel_response
end

redis.call('SET', KEYS[1], cmsgpack.pack(state), 'PX', max_window + 2 * DAY)
return cjson.encode(response)
