package main

import (
	"fmt"
	"net/netip"
	"strings"
	"time"

	"github.com/ratelimit/ratelimit"
)

const day = 24 * time.Hour

// roomy admits every call of a turn, and keeps each key alive throughout it.
var roomy = ratelimit.Per(10_000, day)

// A workload is a way of calling, with the contenders that can serve it.
type workload struct {
	name        string
	ours, peers []contender
	servers     topology
	callers     int
	keys        int
	key         func(i int) string // nil for IPv4 addresses
	rate        ratelimit.Rate     // zero for roomy
	refused     bool               // every call, in place of admitted
	wrk         bool               // calls come over TCP, from wrk
}

var (
	allThree    = []contender{fixed, bucket, sliding}
	redisPeers  = []contender{ulule, redisRate, throttledGCRA}
	scriptPeers = []contender{ulule, redisRate} // throttled is far behind both
)

var workloads = []workload{
	{name: "256 callers", ours: allThree, peers: redisPeers, servers: single, callers: 256, keys: 100_000},
	{name: "cluster of 3, 256 callers", ours: allThree, peers: redisPeers, servers: cluster, callers: 256, keys: 100_000},
	{name: "1 caller", ours: allThree, peers: redisPeers, servers: single, callers: 1, keys: 100_000},
	{name: "1 ms away, 256 callers", ours: allThree, peers: redisPeers, servers: distant, callers: 256, keys: 10_000},
	{name: "1 ms away, 8 callers", ours: []contender{fixed}, peers: redisPeers, servers: distant, callers: 8, keys: 1000},
	{name: "1 ms away, 1 caller", ours: []contender{fixed}, peers: redisPeers, servers: distant, callers: 1, keys: 1000},
	{name: "one key flooded", ours: []contender{fixedCached, fixed}, peers: redisPeers, servers: single, callers: 256, keys: 1, rate: ratelimit.Per(1, day), refused: true},
	{name: "memory, 8 callers", ours: allThree, peers: []contender{goLimiter, httprateDirect}, callers: 8, keys: 100_000},
	{name: "middleware in process", ours: []contender{middleware}, peers: []contender{httprateMiddleware}, callers: 1, keys: 100_000},
	{name: "middleware in process, 1,000 keys", ours: []contender{middleware}, peers: []contender{httprateMiddleware}, callers: 1, keys: 1000},
	{name: "HTTP, wrk with 256 connections", ours: []contender{middleware}, peers: []contender{ululeMiddleware, throttledMiddleware}, servers: single, callers: 256, keys: 100_000, wrk: true},

	{name: "wide: 16 callers", ours: allThree, peers: scriptPeers, servers: single, callers: 16, keys: 100_000},
	{name: "wide: 4,096 callers", ours: allThree, peers: scriptPeers, servers: single, callers: 4096, keys: 100_000},
	{name: "wide: many limiters and rates", ours: []contender{fiftyLimiters, builtPerCall, threeRates}, peers: scriptPeers, servers: single, callers: 256, keys: 100_000},
	{name: "wide: keys that lapse between calls", ours: allThree, peers: scriptPeers, servers: single, callers: 256, keys: 100_000, rate: ratelimit.Per(1000, 20*time.Millisecond)},
	{name: "wide: 1 KB keys", ours: []contender{fixed}, peers: scriptPeers, servers: single, callers: 256, keys: 100_000, key: longKey},
	{name: "wide: IPv6 keys", ours: []contender{fixed}, peers: scriptPeers, servers: single, callers: 256, keys: 100_000, key: ipv6Key},
	{name: "wide: 1,000,000 keys", ours: []contender{fixed, bucket}, peers: []contender{ulule}, servers: single, callers: 256, keys: 1_000_000},
	{name: "wide: full sliding windows", ours: []contender{slidingHolding(10), slidingHolding(1000), slidingHolding(100_000)}, peers: scriptPeers, servers: single, callers: 256, keys: 10, rate: ratelimit.Per(1, day), refused: true},
	{name: "wide: sliding windows from 10,000 entries up", ours: []contender{slidingFrom(10_000)}, peers: scriptPeers, servers: single, callers: 256, keys: 50, rate: ratelimit.Per(100_000, day)},
	{name: "wide: memory, hashed keys", ours: []contender{fixed}, peers: []contender{goLimiter, httprateDirect}, callers: 8, keys: 100_000, key: userKey},
}

func ipv4Key(i int) string {
	// Multiplying by an odd number scatters the addresses and keeps them distinct.
	n := uint32(i) * 2654435761
	return netip.AddrFrom4([4]byte{byte(n >> 24), byte(n >> 16), byte(n >> 8), byte(n)}).String()
}

func ipv6Key(i int) string { return fmt.Sprintf("2001:db8:%x:%x::/64", i>>16+1, i&0xffff) }
func userKey(i int) string { return fmt.Sprint("user-", i) }
func longKey(i int) string { return fmt.Sprint(strings.Repeat("x", 1000), i) }
