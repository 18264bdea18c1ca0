package integration

import (
	"bytes"
	"context"
	"log/slog"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/alicebob/miniredis/v2"
	"github.com/redis/go-redis/v9"
	"github.com/redis/go-redis/v9/logging"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/ratelimit/ratelimit"
	"github.com/ratelimit/ratelimit/internal/redistest"
)

func TestMain(m *testing.M) {
	logging.Disable() // go-redis reports every failure that the tests cause
	m.Run()
}

const (
	minute = time.Minute
	hour   = time.Hour
	day    = 24 * hour
)

var per = ratelimit.Per

type limiter interface {
	ratelimit.Limiter
	Allow(ctx context.Context, key string) (ratelimit.Result, error)
	Peek(ctx context.Context, key string) ([]ratelimit.Result, error)
	Reset(ctx context.Context, key string) (bool, error)
}

type algorithm string

const (
	fixed   algorithm = "fixed"
	sliding algorithm = "sliding"
	bucket  algorithm = "bucket"
)

var algorithms = []algorithm{fixed, sliding, bucket}

func (a algorithm) build(t testing.TB, s *ratelimit.Store, name string, rates ...ratelimit.Rate) limiter {
	t.Helper()
	var l limiter
	var err error
	switch a {
	case fixed:
		l, err = ratelimit.NewFixedWindow(s, name, rates...)
	case sliding:
		l, err = ratelimit.NewSlidingWindow(s, name, rates...)
	case bucket:
		l, err = ratelimit.NewTokenBucket(s, name, rates...)
	}
	require.NoError(t, err)
	return l
}

func (a algorithm) named(t *testing.T, s *ratelimit.Store, name string, rates ...ratelimit.Rate) client {
	t.Helper()
	return client{a.build(t, s, name, rates...), t, "alice"}
}

func (a algorithm) on(t *testing.T, s *ratelimit.Store, rates ...ratelimit.Rate) client {
	t.Helper()
	return a.named(t, s, "api", rates...)
}

func eachAlgorithm(t *testing.T, test func(*testing.T, algorithm)) {
	for _, a := range algorithms {
		t.Run(string(a), func(t *testing.T) { test(t, a) })
	}
}

// A client makes one key's calls, none of which may return an error.
type client struct {
	limiter
	t   *testing.T
	key string
}

func (c client) as(key string) client { return client{c.limiter, c.t, key} }

func (c client) spend(n int) ratelimit.Result {
	c.t.Helper()
	res, err := c.AllowN(c.t.Context(), c.key, n)
	require.NoError(c.t, err)
	return res
}

func (c client) admitted(n, remaining int) ratelimit.Result {
	c.t.Helper()
	res := c.spend(n)
	require.True(c.t, res.Allowed, "refused: %+v", res)
	require.False(c.t, res.Degraded)
	require.Equal(c.t, remaining, res.Remaining)
	require.Zero(c.t, res.RetryAfter)
	return res
}

func (c client) refused(n int) ratelimit.Result {
	c.t.Helper()
	res := c.spend(n)
	require.False(c.t, res.Allowed, "admitted: %+v", res)
	require.False(c.t, res.Degraded)
	return res
}

func (c client) remaining() (left []int) {
	c.t.Helper()
	results, err := c.Peek(c.t.Context(), c.key)
	require.NoError(c.t, err)
	for _, res := range results {
		left = append(left, res.Remaining)
	}
	return left
}

func (c client) reset() bool {
	c.t.Helper()
	found, err := c.Reset(c.t.Context(), c.key)
	require.NoError(c.t, err)
	return found
}

func (c client) refund(res ratelimit.Result) {
	c.t.Helper()
	require.NoError(c.t, res.Refund(c.t.Context()))
}

// race makes calls at once, spread over clients, and counts those admitted.
func race(t *testing.T, calls int, clients ...client) int {
	var admitted atomic.Int64
	var wg sync.WaitGroup
	start := make(chan struct{})
	for i := range calls {
		wg.Go(func() {
			c := clients[i%len(clients)]
			<-start
			res, err := c.Allow(t.Context(), c.key)
			if assert.NoError(t, err) && assert.False(t, res.Degraded) && res.Allowed {
				admitted.Add(1)
			}
		})
	}
	close(start)
	wg.Wait()
	return int(admitted.Load())
}

// patient keeps a busy test machine from passing for an outage.
var patient = ratelimit.WithTimeout(minute)

// A backend is a store with a clock that the test moves.
type backend struct {
	t       *testing.T
	store   *ratelimit.Store
	rdb     *redis.Client // nil for memory
	advance func(time.Duration)
	slack   func() time.Duration // how far the real clock may have added to that
}

func exact() time.Duration { return 0 }

func (b *backend) near(want, got time.Duration) {
	b.t.Helper()
	require.InDelta(b.t, want, got, float64(b.slack()), "want %v, got %v", want, got)
}

func onMemory(t *testing.T, test func(*backend)) {
	synctest.Test(t, func(t *testing.T) {
		test(&backend{t: t, store: ratelimit.NewMemoryStore(), advance: time.Sleep, slack: exact})
	})
}

func startMiniredis(t *testing.T) (*miniredis.Miniredis, *redis.Client) {
	m := miniredis.RunT(t)
	return m, redistest.Closing(t, redis.NewClient(&redis.Options{Addr: m.Addr()}))
}

// onMiniredis holds TIME still, so that FastForward alone moves the clock.
func onMiniredis(t *testing.T, test func(*backend)) {
	m, rdb := startMiniredis(t)
	m.SetTime(time.Unix(1_800_000_000, 0))
	test(&backend{t, ratelimit.NewRedisStore(rdb, patient), rdb, m.FastForward, exact})
}

// onMiniredisClock moves TIME along with the TTLs, as a real server does.
func onMiniredisClock(t *testing.T, test func(*backend)) {
	m, rdb := startMiniredis(t)
	now := time.Unix(1_799_999_999, 0) // the bucket's stored digits wrap at 1,800,000,000
	m.SetTime(now)
	test(&backend{t, ratelimit.NewRedisStore(rdb, patient), rdb, func(d time.Duration) {
		now = now.Add(d)
		m.SetTime(now)
		m.FastForward(d)
	}, exact})
}

// onServer does to a real server what FastForward does to miniredis.
func onServer(t *testing.T, test func(*backend)) {
	const shorten = `for _, key in ipairs(redis.call('KEYS', '*')) do
  redis.call('PEXPIRE', key, string.format('%d', redis.call('PTTL', key) - ARGV[1]))
end return 1`
	const overshoot = 20 * time.Millisecond // more than TTLs can lose to rounding
	s := redistest.Start(t)
	start, added := time.Now(), overshoot
	test(&backend{t, ratelimit.NewRedisStore(s.Client(), patient), s.Admin, func(d time.Duration) {
		s.Do("eval", shorten, 0, (d + overshoot).Milliseconds())
		added += overshoot
	}, func() time.Duration { return time.Since(start) + added }})
}

type backends map[string]func(*testing.T, func(*backend))

var (
	everywhere = backends{"memory": onMemory, "miniredis": onMiniredis, "miniredis clock": onMiniredisClock, "server": onServer}
	exactOnes  = backends{"memory": onMemory, "miniredis": onMiniredis, "miniredis clock": onMiniredisClock}
	redisOnes  = backends{"miniredis": onMiniredis, "server": onServer}
)

func (all backends) run(t *testing.T, test func(*testing.T, *backend)) {
	for name, on := range all {
		t.Run(name, func(t *testing.T) { on(t, func(b *backend) { test(b.t, b) }) })
	}
}

func (all backends) runEach(t *testing.T, test func(*testing.T, *backend, algorithm)) {
	eachAlgorithm(t, func(t *testing.T, a algorithm) {
		all.run(t, func(t *testing.T, b *backend) { test(t, b, a) })
	})
}

// A logbook collects what a store logs.
type logbook struct {
	mu   sync.Mutex
	text bytes.Buffer
}

func (l *logbook) Write(p []byte) (int, error) {
	l.mu.Lock()
	defer l.mu.Unlock()
	return l.text.Write(p)
}

func (l *logbook) String() string {
	l.mu.Lock()
	defer l.mu.Unlock()
	return l.text.String()
}

func (l *logbook) count(text string) int { return strings.Count(l.String(), text) }

func (l *logbook) option() ratelimit.StoreOption {
	return ratelimit.WithLogger(slog.New(slog.NewTextHandler(l, nil)))
}
