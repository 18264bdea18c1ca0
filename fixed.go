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

var fixedProgram = program{algorithm: fixed{}, code: "f", readingWidth: 3}.
	withLua(fixedDecideLua, fixedRefundLua)

// The value in Redis is the count followed by a tag of 15 digits: 6 random ones,
// and the last 9 of the microsecond at which the window opened.
const fixedDecideLua = `
local function read(key, claim, serial)
  local value, window = try('GET', key), claim.window
  if value then
    if value.err then return foreign(value) end
    local used, tag = tonumber(sub(value, 1, -16)), tonumber(sub(value, -15))
    if not (used and tag) then return end
    local left = call('PTTL', key) * 1000
    if left < 0 or left > window then -- the TTL was lost, or the clock set back
      call('PEXPIRE', key, format('%d', window / 1000))
      left = window
    end
    if used + claim.cost <= claim.limit then return true, used, left > 0 and left or 1, tag end

    -- A TTL counts whole milliseconds, and the key outlives it by up to one. Where
    -- TIME agrees with it, the opening time gives the wait that is really true.
    local rest = (tag + window % 1e9 - (time or read_time()) % 1e9 - left % 1e9) % 1e9
    if rest > 0 and rest < 1000 then return false, used, left + rest, tag end
    if left > 0 then return false, used, left, tag end
    if rest > 0 and rest < 999e6 then return false, used, 1000, tag end
    call('DEL', key)
  end
  return true, 0, 0, (1e5 + (ARGV[1] + serial) % 9e5) * 1e9 + (time or read_time()) % 1e9
end

local function charge(key, claim, used, left, tag)
  local count, window = used + claim.cost, claim.window
  if left == 0 then
    local unit, scale = 'EX', 1e6
    if window % scale ~= 0 then unit, scale = 'PX', 1e3 end
    call('SET', key, format('%d%d', count, tag), 'NX', unit, format('%d', window / scale))
  elseif claim.cost == 1 and used > 0 and used < 9000 then -- a 64-bit integer, so no string need be built
    call('INCRBY', key, '1000000000000000')
  else
    call('SET', key, format('%d%d', count, tag), 'KEEPTTL')
  end
end
`

const fixedRefundLua = `
local function refund(key, claim, _, _, tag)
  local value = try('GET', key) or ''
  if value.err then return foreign(value) end
  local count = string.match(value, format('^(%%d+)%d$', tag))
  if count then call('SET', key, format('%d%d', math.max(count - claim.cost, 0), tag), 'KEEPTTL') end
end
`

func (fixed) claim(rate Rate, n int) (claim, error) { return plainClaim(rate, n), nil }

func (fixed) read(c *counter, _ claim, now int64) reading {
	return reading{used: c.used, left: max(c.end-now, 0), tag: c.tag, now: now}
}

func (fixed) charge(c *counter, cl claim, seen reading) {
	if seen.left == 0 {
		c.end = seen.now + cl.window
	}
	c.used += cl.cost
}

func (fixed) refund(c *counter, cl claim, _ reading, _ int64) { c.used -= cl.cost }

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
