package ratelimit

import (
	"errors"
	"math/bits"
)

// A TokenBucket holds a rate's Limit of tokens and refills them evenly over its
// Window. A client may spend them in a burst, and then goes on at a steady pace.
// It refills at most one token a nanosecond.
//
// It is safe for concurrent use.
type TokenBucket struct{ limiter }

// NewTokenBucket returns a token-bucket limiter. Its arguments are those of
// [NewFixedWindow].
func NewTokenBucket(s *Store, name string, rates ...Rate) (*TokenBucket, error) {
	l := new(TokenBucket)
	if err := l.init(s, bucketProgram, name, rates); err != nil {
		return nil, err
	}
	return l, nil
}

// The bucket is GCRA: all that it stores is the moment when it will be full.
// To stay exact, a time is whole microseconds plus parts, each 1/limit of one.
// A claim's cost and part are the time that its tokens take to refill. In a
// reading, left and used are the time until the bucket is full, and extra is how
// far refunds have brought forward the refill of tokens that were taken after them.
type bucket struct{}

var bucketProgram = program{algorithm: bucket{}, code: "b", replyWidth: 5}.
	withLua(bucketLua+bucketDecideLua, bucketLua+bucketRefundLua)

// The value in Redis is a tag of 5 serial digits and the last 14 digits of the
// microsecond, which Redis stores as one integer. Any parts and extra follow as
// ":parts/limit-extra".
const bucketLua = luaClock + `
-- Returns read's five numbers, with no tag for a full bucket.
local function load(key, claim)
  local value = try('GET', key)
  if not value then return 0, 0, nil, time or read_time(), 0 end
  if value.err then return foreign(value) end
  local tag, digits, parts, extra = tonumber(sub(value, 1, 5)), tonumber(sub(value, 6, 19)), 0, 0
  if not (tag and digits) or #value < 19 or tag < 1e4 then return end

  local ttl = call('PTTL', key)
  local near = (time or read_time()) + ttl * 1000 -- supplies the leading digits
  local full = near + (digits - near % 1e14 + 5e13) % 1e14 - 5e13
  local ends = full
  if #value > 19 then
    local stored, limit, forward = string.match(value, '^:(%d+)/([1-9]%d*)%-(%d+)$', 20)
    if not stored then return end
    parts, extra = stored + 0, forward + 0
    if parts > 0 then ends = full + 1 end
    if limit + 0 ~= claim.limit then parts = math.floor(parts * claim.limit / limit) end
  end
  local now = clock(key, ttl, ends + -ends % 1000, claim.window)
  if ends <= now then return 0, 0, nil, now, 0 end
  if ends - now > claim.window then return 0, claim.window, tag, now, extra end
  return parts, full - now, tag, now, extra
end

-- Returns the value and its TTL, or nothing for a full bucket.
local function encode(claim, parts, left, tag, now, extra)
  if parts >= claim.limit then parts, left = parts - claim.limit, left + 1 end
  if parts < 0 then parts, left = parts + claim.limit, left - 1 end
  local ends = now + left
  local value = format('%d%014d', tag, ends % 1e14)
  if parts > 0 or extra > 0 then value = format('%s:%d/%d-%d', value, parts, claim.limit, extra) end
  if parts > 0 then ends = ends + 1 end
  if ends <= now then return end
  -- Both moments are rounded up: Redis keeps a key through its last millisecond.
  local ttl = (ends + -ends % 1000 - (now + -now % 1000)) / 1000
  return value, ttl > 0 and format('%d', ttl) or '1'
end
`

const bucketDecideLua = `
local new_tag = 10000 + serial % 82003 -- a prime, so that even steps visit every tag

local function read(key, claim)
  local parts, left, tag, now, extra = load(key, claim)
  if not parts then return end
  local sum = parts + claim.part
  local carry = sum > claim.limit and 2 or sum > 0 and 1 or 0
  return left + claim.cost + carry <= claim.window, parts, left, tag or new_tag, now, extra
end

local function charge(key, claim, parts, left, tag, now, extra)
  -- Buckets that start at one moment all get the same value, formatted once.
  local starting = tag == new_tag and parts + left + extra == 0
  if not (starting and claim.started == now) then
    claim.value, claim.ttl = encode(claim, parts + claim.part, left + claim.cost, tag, now, extra)
    claim.started = starting and now
  end
  call('SET', key, claim.value, 'PX', claim.ttl)
end
`

// The Go refund explains this one.
const bucketRefundLua = `
local function refund(key, claim, seen)
  local parts, left, tag, now, extra = load(key, claim)
  if tag ~= seen.tag then return end
  local length, token = claim.cost + math.min(claim.part, 1), math.ceil(claim.window / claim.limit)
  local latest = seen.now + seen.left + claim.cost + math.ceil((seen.used + claim.part) / claim.limit) - now
  local soonest = math.max(latest - (extra - seen.extra), seen.now + length - now)
  if soonest <= 0 then return end

  local owed = math.min(latest, math.ceil(soonest / token) * token, length)
  if soonest < left + math.min(parts, 1) then extra = extra + owed end
  if owed == length then parts, owed = parts - claim.part, claim.cost end
  local value, ttl = encode(claim, parts, left - owed, tag, now, extra)
  return value and call('SET', key, value, 'PX', ttl) or call('DEL', key)
end
`

func (bucket) claim(rate Rate, n int) (claim, error) {
	if int64(rate.Limit) > rate.Window.Nanoseconds() {
		return claim{}, errors.New("a token bucket refills at most one token a nanosecond; lower the limit or count larger units")
	}
	cl := plainClaim(rate, n)
	cl.cost, cl.part = mulDiv(cl.cost, cl.window, 0, cl.limit)
	return cl, nil
}

// mulDiv divides a*b + c by d without overflow.
//
//nolint:gosec // No operand is negative, and the quotient is at most a limit or a window.
func mulDiv(a, b, c, d int64) (quotient, remainder int64) {
	high, low := bits.Mul64(uint64(a), uint64(b))
	low, carry := bits.Add64(low, uint64(c), 0)
	q, r := bits.Div64(high+carry, low, uint64(d))
	return int64(q), int64(r)
}

// plus returns the time until full once the claim is charged.
func (bucket) plus(cl claim, seen reading) (left, parts int64) {
	left, parts = seen.left+cl.cost, seen.used+cl.part
	if parts >= cl.limit {
		return left + 1, parts - cl.limit
	}
	return left, parts
}

// In memory, a counter's ttl is rounded up, and used holds the parts.
func (bucket) read(c *counter, ttl int64, cl claim, _ int64) reading {
	seen := reading{used: c.used, left: ttl - min(c.used, 1), extra: c.extra}
	if c.used > 0 && c.limit != cl.limit {
		seen.used, _ = mulDiv(c.used, cl.limit, 0, c.limit)
	}
	return seen
}

func (b bucket) charge(c *counter, cl claim, seen reading, _ int64) int64 {
	left, parts := b.plus(cl, seen)
	c.used, c.limit = parts, cl.limit
	return left + min(parts, 1)
}

// refund returns those of the admission's tokens that have not refilled. Tokens
// refill oldest first, so the refund of an older admission brings these forward.
// The bucket can't tell whose the other refunds were, so it assumes the soonest
// refill that they allow, to a whole token.
func (b bucket) refund(c *counter, ttl int64, cl claim, seen reading, charged, now int64) int64 {
	length, token := cl.cost+min(cl.part, 1), (cl.window+cl.limit-1)/cl.limit
	left, parts := b.plus(cl, seen)
	latest := charged + left + min(parts, 1) - now
	soonest := max(latest-(c.extra-seen.extra), charged+length-now)
	if soonest <= 0 {
		return ttl
	}

	current := b.read(c, ttl, cl, now)
	owed := min(latest, (soonest+token-1)/token*token, length)
	if soonest < current.left+min(current.used, 1) { // else no token was taken after these
		c.extra += owed
	}
	if owed == length {
		cl.cost, cl.part = -cl.cost-1, cl.limit-cl.part
	} else {
		cl.cost, cl.part = -owed, 0
	}
	return b.charge(c, cl, current, now)
}

func (b bucket) judge(cl claim, seen reading, charging bool) quota {
	left, parts := b.plus(cl, seen)
	q := quota{wait: max(left+min(parts, 1)-cl.window, 0)}
	if !charging || q.wait > 0 {
		left, parts = seen.left, seen.used
	}
	// Whole tokens are missing, and the next one lacks some parts.
	missing, lacking := mulDiv(left, cl.limit, parts, cl.window)
	if lacking > 0 {
		missing++
	} else {
		lacking = cl.window
	}
	q.remaining, q.reset = cl.limit-missing, (lacking+cl.limit-1)/cl.limit
	return q
}
