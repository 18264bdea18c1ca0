package ratelimit

import (
	"fmt"

	"github.com/ratelimit/ratelimit/internal/script"
)

// An algorithm counts for one key and one rate. Its read, charge and refund
// exist twice, side by side: in Lua for Redis and in Go for memory. The rest,
// from several rates to outages, is written once, outside the algorithms.
//
// All times here are microseconds on the store's clock.
type algorithm interface {
	// claim returns what a call of cost n asks of rate, or why rate is unfit.
	claim(rate Rate, n int) (claim, error)

	// read changes nothing. The counter lapses in ttl; a new key's is empty, with
	// a ttl of 0. charge and refund return the counter's new ttl.
	read(c *counter, ttl int64, cl claim, now int64) reading
	charge(c *counter, cl claim, seen reading, now int64) int64
	refund(c *counter, ttl int64, cl claim, seen reading, charged, now int64) int64

	// judge turns a reading from either store into an answer: the quota after
	// the claim if charging and it fits, else as it stands.
	judge(cl claim, seen reading, charging bool) quota
}

// A claim is what one call asks of one rate.
type claim struct {
	limit, window int64
	cost, part    int64 // in the algorithm's own units
}

func plainClaim(rate Rate, n int) claim {
	return claim{limit: int64(rate.Limit), window: rate.Window.Microseconds(), cost: int64(n)}
}

// A reading is a key's state just before a decision. Each algorithm says what the
// fields mean. It has few, so that it travels in registers.
type reading struct{ used, left, extra int64 }

// A stamp marks a decision. With the reading, it is the receipt for a refund.
type stamp struct {
	tag int64 // tells the counter that was charged from a later one of the same key
	at  int64
}

// A quota is one rate's answer to one call.
type quota struct {
	remaining int64
	reset     int64 // until remaining grows
	wait      int64 // until the claim fits, or 0 if it does
}

// A counter is what the memory store keeps in place of a Redis value.
type counter struct {
	tag                int64
	used, limit, extra int64
	log                []int64
}

// A program is an algorithm with what Redis needs to run it.
type program struct {
	algorithm
	code           string // names the algorithm in Redis keys
	replyWidth     int    // how many of its read's five numbers Redis sends back: 3 or 5
	storesEachUnit bool   // so that Redis's work grows with the cost

	decideLua, refundLua *script.Script
}

// withLua completes p. The Lua in decide defines read and charge, and that in
// refund defines refund.
//
// Lua's read returns whether the claim fits, and then a reading and a stamp as
// used, left, tag, now, extra; or nothing if the key holds something else. While the
// call may still be admitted, read may charge at once. It then returns 'charged' in
// place of true, and needs an undo beside it.
func (p program) withLua(decide, refund string) *program {
	p.decideLua = script.New(luaPrelude+decide+fmt.Sprintf(luaDecide, p.replyWidth), p.replyWidth)
	p.refundLua = script.New(luaPrelude+refund+luaRefund, 1)
	return &p
}

// Numbers go to Redis through format, because Lua's own conversion keeps only 14
// digits. They are read with "+ 0", which is faster than tonumber, but never
// with a leading zero, which miniredis takes for octal.
const luaPrelude = `
local call, try, format, sub, tonumber = redis.call, redis.pcall, string.format, string.sub, tonumber
local KEYS, ARGV, serial = KEYS, ARGV, ARGV[1] + 0

local time
local function read_time()
  local t = call('TIME')
  time = t[1] * 1e6 + t[2]
  return time
end

-- Takes the error of a key's first read. A key of another type fails only its
-- own call; anything else fails the script.
local function foreign(failure)
  if not string.find(failure.err, 'WRONGTYPE', 1, true) then error(failure) end
end

local function claim_at(a)
  return {limit = ARGV[a] + 0, window = ARGV[a + 1] + 0, cost = ARGV[a + 2] + 0, part = ARGV[a + 3] + 0}
end
`

// luaClock serves the algorithms that store moments.
const luaClock = `
-- Rounds up, or clock would run ahead.
local function expire(key, micros)
  call('PEXPIRE', key, format('%d', math.ceil(micros / 1000)))
end

-- Returns the time for a key that was set to expire at the moment given. That is
-- TIME, unless the TTL has run clearly ahead, as under miniredis's FastForward.
local function clock(key, ttl, expires, window)
  if ttl < 0 or ttl * 1000 > window then -- the TTL was lost, or the clock set back
    local now = math.max(read_time(), expires - window)
    expire(key, expires - now)
    return now
  end
  local by_ttl = expires - ttl * 1000
  if by_ttl > (time or read_time()) + 1000 and by_ttl > read_time() + 1000 then return by_ttl end
  return time
end
`

// A call's arguments are its number of rates, 1 to charge or 0 to look, and a
// claim for each rate. It is charged to all its rates or to none.
const luaDecide = `
local WIDTH = %d
local reply, verdicts, k, a = {0, 0, 0}, {0}, 0, 2
while ARGV[a] do
  local calls, rates, charging, claims = ARGV[a] + 0, ARGV[a + 1] + 0, ARGV[a + 2] == '1', {0}
  for r = 1, rates do claims[r] = claim_at(a + 4 * r - 1) end
  a = a + 3 + 4 * rates
  for _ = 1, calls do
    local admit = charging
    for r = 1, rates do
      local verdict, used, left, tag, now, extra = read(KEYS[k + r], claims[r], admit)
      local n = (k + r - 1) * WIDTH
      reply[n + 1] = used or -1
      reply[n + 2] = left or 0
      reply[n + 3] = tag or 0
      if WIDTH > 3 then
        reply[n + 4] = now or 0
        reply[n + 5] = extra or 0
      end
      verdicts[r] = verdict
      if not verdict then admit = false end
    end
    for r = 1, rates do
      if admit and verdicts[r] == true then
        local n = (k + r - 1) * WIDTH
        charge(KEYS[k + r], claims[r], reply[n + 1], reply[n + 2], reply[n + 3], reply[n + 4], reply[n + 5])
      elseif not admit and verdicts[r] == 'charged' then
        undo(KEYS[k + r], claims[r])
      end
    end
    k = k + rates
  end
end
return reply
`

// A call's arguments are its number of rates and, for each, the claim and the five
// numbers that read returned. The reply is 1 for each key that got something back.
const luaRefund = `
local reply, a = {}, 2
while ARGV[a] do
  local calls, rates = ARGV[a] + 0, ARGV[a + 1] + 0
  for _ = 1, calls do
    for b = a + 2, a + 9 * rates, 9 do
      local seen = {used = ARGV[b + 4] + 0, left = ARGV[b + 5] + 0, tag = ARGV[b + 6] + 0, now = ARGV[b + 7] + 0, extra = ARGV[b + 8] + 0}
      reply[#reply + 1] = refund(KEYS[#reply + 1], claim_at(b), seen) and 1 or 0
    end
  end
  a = a + 2 + 9 * rates
end
return reply
`
