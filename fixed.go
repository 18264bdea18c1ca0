package ratelimit

import "cmp"

// A FixedWindow allows a number of requests in a window that opens at a key's
// first request. It is the fastest limiter and the smallest in Redis. Around the
// end of a window, a client can fit two limits into a short time.
//
// It is safe for concurrent use.
type FixedWindow struct{ limiter }

// NewFixedWindow returns a limiter that admits a request only if all rates do.
// The rates need distinct windows. The name, up to 128 printable ASCII
// characters, appears in Redis keys and response headers; limiters of one
// algorithm, name and window share their counts.
//
// It does no I/O, and is cheap enough to call for each request.
func NewFixedWindow(s *Store, name string, rates ...Rate) (*FixedWindow, error) {
	l := new(FixedWindow)
	if err := l.init(s, fixedProgram, name, rates); err != nil {
		return nil, err
	}
	return l, nil
}

// In a fixed reading, used is the count, and left is the time to the end of the
// window, or 0 if none is open.
type fixed struct{}

var fixedProgram = program{algorithm: fixed{}, code: "f", replyWidth: 3}.
	withLua(fixedDecideLua, fixedRefundLua)

// The value in Redis is the count, unless 0, followed by a tag of 12 digits: 5
// from a serial number, and the microsecond at which the window opened modulo 2^23. Below
// a count of 9 million, that is one integer to Redis.
const fixedLua = `
local function parse(value)
  if value.err then return foreign(value) end
  local count, tag
  local whole = #value <= 15 and tonumber(value) -- exact, and faster than two pieces
  if whole then
    tag = whole % 1e12
    count = (whole - tag) / 1e12
  else
    count, tag = tonumber(sub(value, 1, -13)), tonumber(sub(value, -12))
  end
  if count and tag and count >= 0 and tag >= 1e11 and tag % 1 == 0 then return count, tag end
end
`

const fixedDecideLua = fixedLua + `
-- Adding first and looking afterwards saves a command in three, but a refusal must
-- then be undone. So only a batch does it, and only until its first refusal.
local eager = #KEYS > ARGV[3] + 0 -- more keys than the first call has rates

local function step(claim)
  claim.step = format('%d000000000000', claim.cost)
  return claim.step
end

local function undo(key, claim)
  eager = false
  call('DECRBY', key, claim.step)
end

local function read(key, claim, admit)
  local left, window = call('PTTL', key) * 1000, claim.window
  if eager and admit and left > 0 and left <= window then
    local sum = try('INCRBY', key, claim.step or step(claim))
    if type(sum) == 'number' then
      local tag = sum % 1e12 -- inexact above 2^53, so the count is rounded
      local count = (sum - tag) / 1e12 + 0.5
      count = count - count % 1
      local ours = tag > 1e11 - 1e4 and count >= claim.cost
      if ours and count <= claim.limit then return 'charged', count - claim.cost, left, tag end
      undo(key, claim)
    end
    eager = false
  end

  if left ~= -2000 then -- the key exists
    local used, tag = parse(try('GET', key))
    if not used then return end
    if left < 0 or left > window then -- the TTL was lost, or the clock set back
      call('PEXPIRE', key, format('%d', window / 1000))
      left = window
    end
    if used + claim.cost <= claim.limit then return true, used, left > 0 and left or 1, tag end

    -- A TTL counts whole milliseconds, and the key outlives it by up to one. Where
    -- TIME agrees with it, the opening time gives the wait that is really true.
    local rest = (tag % 1e7 + window - left - (time or read_time())) % 2^23
    if rest > 0 and rest < 1000 then return false, used, left + rest, tag end
    if left > 0 then return false, used, left, tag end
    if rest > 0 and rest < 2^23 - 1e5 then return false, used, 1000, tag end
    call('DEL', key) -- the window has just ended
  end
  return true, 0, 0, (1e4 + serial % 9e4) * 1e7 + (time or read_time()) % 2^23
end

local function charge(key, claim, used, left, tag)
  if left == 0 then
    if not claim.value then -- the windows that a run opens are all alike
      local whole = claim.window % 1e6 == 0
      claim.unit, claim.ttl = whole and 'EX' or 'PX', format('%d', claim.window / (whole and 1e6 or 1e3))
      claim.value = format('%d%d', claim.cost, tag)
    end
    return call('SET', key, claim.value, 'NX', claim.unit, claim.ttl)
  end
  local count = used + claim.cost
  if count >= 9e6 or type(try('INCRBY', key, claim.step or step(claim))) ~= 'number' then
    call('SET', key, format('%d%d', count, tag), 'KEEPTTL')
  end
end
`

// A tag that came from INCRBY is near the true one, as Lua's numbers have 53 bits.
const fixedRefundLua = fixedLua + `
local function refund(key, claim, seen)
  local used, tag = parse(try('GET', key) or '')
  if not used or math.abs(tag - seen.tag) > 2048 then return end
  local count = used - claim.cost
  return call('SET', key, count > 0 and format('%d%d', count, tag) or format('%d', tag), 'KEEPTTL')
end
`

func (fixed) claim(rate Rate, n int) (claim, error) { return plainClaim(rate, n), nil }

func (fixed) read(c *counter, ttl int64, _ claim, _ int64) reading {
	return reading{used: c.used, left: ttl}
}

func (fixed) charge(c *counter, cl claim, seen reading, _ int64) int64 {
	c.used += cl.cost
	return cmp.Or(seen.left, cl.window)
}

func (fixed) refund(c *counter, ttl int64, cl claim, _ reading, _, _ int64) int64 {
	c.used -= cl.cost
	return ttl
}

func (fixed) judge(cl claim, seen reading, charging bool) quota {
	q := quota{remaining: cl.limit - seen.used, reset: seen.left}
	if cl.cost > q.remaining {
		q.wait = seen.left
	} else if charging {
		q.remaining -= cl.cost
		q.reset = cmp.Or(seen.left, cl.window)
	}
	return q
}
