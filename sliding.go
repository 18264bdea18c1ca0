package ratelimit

import (
	"cmp"
	"fmt"
	"slices"
)

// A SlidingWindow allows a number of requests in any span of one window. It is
// the strictest limiter. It remembers each admission, so its memory grows with
// the limit, which may be at most 100,000.
//
// It is safe for concurrent use.
type SlidingWindow struct{ limiter }

// NewSlidingWindow returns a sliding-window limiter. Its arguments are those of
// [NewFixedWindow].
func NewSlidingWindow(s *Store, name string, rates ...Rate) (*SlidingWindow, error) {
	l := new(SlidingWindow)
	if err := l.init(s, slidingProgram, name, rates); err != nil {
		return nil, err
	}
	return l, nil
}

const (
	maxSlidingLimit = 100_000
	minLog          = 8 // the entries that a log in memory starts with: one cache line
)

// In a sliding reading, used is the number of admissions in the window, left is
// the time until one more would fit, and extra the time until the claim would.
type sliding struct{}

var slidingProgram = program{algorithm: sliding{}, code: "s", replyWidth: 5, storesEachUnit: true}.
	withLua(slidingLua+slidingDecideLua, slidingLua+slidingRefundLua)

// The value in Redis is a sorted set with a member for each unit of cost, scored
// by its microsecond. A member is that time, a colon and a serial number, because
// reading a member takes half as long as reading a score. The key expires one
// window after its newest member.
const slidingLua = luaClock + `
local function member_of(score, unit) return format('%s:%d', score, unit) end
local function time_of(member) return tonumber(sub(member, 1, 16)) end

local function time_at(key, rank)
  local members = try('ZRANGE', key, rank, rank)
  if members.err then return foreign(members) end
  return members[1] and time_of(members[1])
end

-- Runs command on the members of one admission, in pieces that fit Lua's stack.
local function for_members(command, key, score, first, count)
  local last, changed = first + count - 1, 0
  for from = first, last, 500 do
    local args = {}
    for unit = from, math.min(from + 499, last) do
      if command == 'ZADD' then args[#args + 1] = score end
      args[#args + 1] = member_of(score, unit)
    end
    changed = changed + call(command, key, unpack(args))
  end
  return changed
end
`

const slidingDecideLua = `
local next_serial = serial
local lapsed = {} -- the keys that hold members older than their window

local function read(key, claim)
  local window, limit, tag = claim.window, claim.limit, next_serial
  next_serial = tag + claim.cost
  -- Most clients have few admissions, and then this one command tells all.
  local tail = try('ZRANGE', key, '-4', '-1')
  local used = #tail
  if tail.err then return foreign(tail) end
  local newest, now = 0, time or read_time()
  if used > 0 then
    newest = time_of(tail[used])
    if not newest then return end
    now = clock(key, call('PTTL', key), newest + window, window)
  end
  if now < newest then now = newest end
  -- Keys with no member at this time yet can all take the same one, formatted once.
  if now > newest and claim.cost == 1 then tag = serial end
  if used == 0 then return true, 0, 0, tag, now, 0 end

  local oldest = newest
  if used == 4 then -- the tail is full, so there may be more
    used, oldest = call('ZCARD', key), time_at(key, '0') or newest
  elseif used > 1 then
    oldest = time_of(tail[1]) or newest
  end
  local stale = oldest + window <= now
  if stale then
    lapsed[key], used = true, call('ZCOUNT', key, format('(%d', now - window), '+inf')
    if used == 0 then return true, 0, 0, tag, now, 0 end
  end
  if stale or used > limit then oldest = time_at(key, format('%d', -math.min(used, limit))) or newest end

  local left = oldest + window - now
  if used + claim.cost <= limit then return true, used, left, tag, now, 0 end
  local blocking = claim.cost == 1 and oldest or time_at(key, format('%d', claim.cost - limit - 1)) or newest
  return false, used, left, tag, now, blocking + window - now
end

local scored, tagged, score, member -- the last member formatted, which most calls of a run share
local function charge(key, claim, _, _, tag, now)
  if now ~= scored then scored, score, tagged = now, format('%016d', now), nil end
  -- Adding comes first: after a delete, Redis lets a script write past maxmemory.
  if claim.cost == 1 then
    if tag ~= tagged then tagged, member = tag, member_of(score, tag) end
    call('ZADD', key, score, member)
  else
    for_members('ZADD', key, score, tag, claim.cost)
  end
  if lapsed[key] then call('ZREMRANGEBYSCORE', key, '-inf', format('%d', now - claim.window)) end
  claim.ttl = claim.ttl or format('%d', claim.window / 1000)
  call('PEXPIRE', key, claim.ttl)
end
`

const slidingRefundLua = `
local function refund(key, claim, seen)
  local ttl, newest = call('PTTL', key), time_at(key, '-1')
  if not newest then return end
  local now = clock(key, ttl, newest + claim.window, claim.window)
  if seen.now + claim.window <= now then return end
  local removed = for_members('ZREM', key, format('%016d', seen.now), seen.tag, claim.cost)
  local remaining = time_at(key, '-1')
  if remaining and remaining < newest then expire(key, remaining + claim.window - now) end
  return removed > 0
end
`

func (sliding) claim(rate Rate, n int) (claim, error) {
	if rate.Limit > maxSlidingLimit {
		return claim{}, fmt.Errorf("a sliding window stores each admission, so its limit is at most %d; use NewFixedWindow or NewTokenBucket", maxSlidingLimit)
	}
	return plainClaim(rate, n), nil
}

// after returns the end of a sorted log that is later than t.
func after(log []int64, t int64) []int64 {
	if len(log) == 0 || log[0] > t {
		return log
	}
	first, _ := slices.BinarySearch(log, t+1)
	return log[first:]
}

func (sliding) read(c *counter, _ int64, cl claim, now int64) reading {
	live := after(c.log, now-cl.window)
	seen := reading{used: int64(len(live))}
	untilBelow := func(n int64) int64 { return live[seen.used-n] + cl.window - now }
	if seen.used > 0 {
		seen.left = untilBelow(min(seen.used, cl.limit))
	}
	if seen.used+cl.cost > cl.limit {
		seen.extra = untilBelow(cl.limit - cl.cost + 1)
	}
	return seen
}

func (sliding) charge(c *counter, cl claim, seen reading, now int64) int64 {
	// Lapsed entries are dropped when the log is full, and leave room for many more.
	if need := int(seen.used + cl.cost); len(c.log)+int(cl.cost) > cap(c.log) {
		live, room := c.log[len(c.log)-int(seen.used):], max(need+need/2, int(min(cl.limit, minLog)))
		if need+need/4 > cap(c.log) || 2*room < cap(c.log) {
			c.log = slices.Grow([]int64(nil), room)
		}
		c.log = append(c.log[:0], live...)
	}
	for range cl.cost {
		c.log = append(c.log, now)
	}
	return cl.window
}

func (sliding) refund(c *counter, ttl int64, cl claim, _ reading, charged, now int64) int64 {
	if charged+cl.window <= now {
		return ttl
	}
	// Entries of the same microsecond are all alike.
	end := len(c.log) - len(after(c.log, charged))
	if c.log = slices.Delete(c.log, end-int(cl.cost), end); len(c.log) == 0 {
		return 0
	}
	return c.log[len(c.log)-1] + cl.window - now
}

func (sliding) judge(cl claim, seen reading, charging bool) quota {
	q := quota{remaining: cl.limit - seen.used, reset: seen.left, wait: seen.extra}
	if charging && q.wait == 0 {
		q.remaining -= cl.cost
		q.reset = cmp.Or(seen.left, cl.window)
	}
	return q
}
