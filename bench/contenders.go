package main

import (
	"context"
	"errors"
	"fmt"
	"hash/maphash"
	"net/http"
	"net/netip"
	"time"

	"github.com/go-chi/httprate"
	redisrate "github.com/go-redis/redis_rate/v10"
	"github.com/redis/go-redis/v9"
	"github.com/sethvargo/go-limiter/memorystore"
	"github.com/throttled/throttled/v2"
	throttledredis "github.com/throttled/throttled/v2/store/goredisstore.v9"
	ululelimiter "github.com/ulule/limiter/v3"
	ululehttp "github.com/ulule/limiter/v3/drivers/middleware/stdlib"
	ululeredis "github.com/ulule/limiter/v3/drivers/store/redis"

	"github.com/ratelimit/ratelimit"
)

// A setup is what a contender is built for, afresh for each turn.
type setup struct {
	*cleanups
	rdb  redis.UniversalClient // on default settings; nil for memory
	rate ratelimit.Rate
	keys []string
}

type decide func(ctx context.Context, key string) (allowed bool, err error)

// A contender is called either directly or as middleware.
type contender struct {
	name       string
	direct     func(setup) decide
	middleware func(setup) func(http.Handler) http.Handler
}

func (s setup) store(opts ...ratelimit.StoreOption) *ratelimit.Store {
	if s.rdb == nil {
		return ratelimit.NewMemoryStore(opts...)
	}
	return ratelimit.NewRedisStore(s.rdb, opts...)
}

var errDegraded = errors.New("an answer was degraded")

func ask(ctx context.Context, l ratelimit.Limiter, key string) (bool, error) {
	res, err := l.AllowN(ctx, key, 1)
	if res.Degraded {
		err = errDegraded
	}
	return res.Allowed, err
}

func ours(name string, build func(setup) (ratelimit.Limiter, error)) contender {
	return contender{name: name, direct: func(s setup) decide {
		l := must(build(s))
		return func(ctx context.Context, key string) (bool, error) { return ask(ctx, l, key) }
	}}
}

var (
	fixed = ours("fixed", func(s setup) (ratelimit.Limiter, error) {
		return ratelimit.NewFixedWindow(s.store(), "api", s.rate)
	})
	sliding = ours("sliding", func(s setup) (ratelimit.Limiter, error) {
		return ratelimit.NewSlidingWindow(s.store(), "api", s.rate)
	})
	bucket = ours("bucket", func(s setup) (ratelimit.Limiter, error) {
		return ratelimit.NewTokenBucket(s.store(), "api", s.rate)
	})
	fixedCached = ours("fixed, refusal cache", func(s setup) (ratelimit.Limiter, error) {
		return ratelimit.NewFixedWindow(s.store(ratelimit.WithRefusalCache(100*time.Millisecond)), "api", s.rate)
	})
	threeRates = ours("fixed, three rates", func(s setup) (ratelimit.Limiter, error) {
		return ratelimit.NewFixedWindow(s.store(), "api", ratelimit.Per(1000, time.Minute), ratelimit.Per(5000, time.Hour), s.rate)
	})

	fiftyLimiters = contender{name: "fixed, 50 limiters", direct: func(s setup) decide {
		store, seed := s.store(), maphash.MakeSeed()
		var limiters [50]ratelimit.Limiter
		for i := range limiters {
			limiters[i] = must(ratelimit.NewFixedWindow(store, fmt.Sprint("api", i), ratelimit.Per(s.rate.Limit+i, s.rate.Window)))
		}
		return func(ctx context.Context, key string) (bool, error) {
			return ask(ctx, limiters[maphash.String(seed, key)%uint64(len(limiters))], key)
		}
	}}
	builtPerCall = contender{name: "fixed, built for each call", direct: func(s setup) decide {
		store := s.store()
		return func(ctx context.Context, key string) (bool, error) {
			return ask(ctx, must(ratelimit.NewFixedWindow(store, "api", s.rate)), key)
		}
	}}

	middleware = contender{name: "fixed", middleware: func(s setup) func(http.Handler) http.Handler {
		l := must(ratelimit.NewFixedWindow(s.store(), "api", s.rate))
		return ratelimit.Middleware(l, ratelimit.ByIP(ratelimit.TrustProxies(netip.MustParsePrefix("127.0.0.1/32"))),
			ratelimit.WithObserver(func(_ *http.Request, res ratelimit.Result, _ error) {
				if res.Degraded {
					panic(errDegraded) // drops the connection, which fails the turn
				}
			}))
	}}
)

// slidingWith returns a sliding window in which every key already holds entries.
func slidingWith(name string, entries, limit int) contender {
	return ours(name, func(s setup) (ratelimit.Limiter, error) {
		l := must(ratelimit.NewSlidingWindow(s.store(), "api", ratelimit.Per(limit, day)))
		for _, key := range s.keys {
			must(l.AllowN(context.Background(), key, entries))
		}
		return l, nil
	})
}

func slidingHolding(n int) contender { return slidingWith(fmt.Sprint("sliding, ", n), n, n) }
func slidingFrom(n int) contender    { return slidingWith("sliding", n, 100_000) }

func newUlule(s setup) *ululelimiter.Limiter {
	rate := ululelimiter.Rate{Limit: int64(s.rate.Limit), Period: s.rate.Window}
	return ululelimiter.New(must(ululeredis.NewStore(s.rdb)), rate, ululelimiter.WithTrustForwardHeader(true))
}

func newThrottled(s setup) *throttled.GCRARateLimiterCtx {
	quota := throttled.RateQuota{MaxRate: throttled.PerDuration(s.rate.Limit, s.rate.Window), MaxBurst: s.rate.Limit - 1}
	return must(throttled.NewGCRARateLimiterCtx(must(throttledredis.NewCtx(s.rdb, "throttled:")), quota))
}

var (
	ulule = contender{name: "ulule/limiter", direct: func(s setup) decide {
		l := newUlule(s)
		return func(ctx context.Context, key string) (bool, error) {
			res, err := l.Get(ctx, key)
			return !res.Reached, err
		}
	}}
	redisRate = contender{name: "redis_rate", direct: func(s setup) decide {
		l, limit := redisrate.NewLimiter(s.rdb), redisrate.Limit{Rate: s.rate.Limit, Burst: s.rate.Limit, Period: s.rate.Window}
		return func(ctx context.Context, key string) (bool, error) {
			res, err := l.Allow(ctx, key, limit)
			return err == nil && res.Allowed > 0, err
		}
	}}
	throttledGCRA = contender{name: "throttled", direct: func(s setup) decide {
		l := newThrottled(s)
		return func(ctx context.Context, key string) (bool, error) {
			limited, _, err := l.RateLimitCtx(ctx, key, 1)
			return !limited, err
		}
	}}
	goLimiter = contender{name: "go-limiter", direct: func(s setup) decide {
		store := must(memorystore.New(&memorystore.Config{Tokens: uint64(s.rate.Limit), Interval: s.rate.Window}))
		s.Cleanup(func() { check(store.Close(context.Background())) })
		return func(ctx context.Context, key string) (bool, error) {
			_, _, _, ok, err := store.Take(ctx, key)
			return ok, err
		}
	}}
	// OnLimit is httprate's only direct call. With no header names it writes nothing.
	httprateDirect = contender{name: "httprate", direct: func(s setup) decide {
		l := httprate.NewRateLimiter(s.rate.Limit, s.rate.Window, httprate.WithResponseHeaders(httprate.ResponseHeaders{}))
		r := new(http.Request)
		return func(_ context.Context, key string) (bool, error) { return !l.OnLimit(nil, r, key), nil }
	}}

	httprateMiddleware = contender{name: "httprate", middleware: func(s setup) func(http.Handler) http.Handler {
		return httprate.LimitBy(s.rate.Limit, s.rate.Window, httprate.KeyByIP) //nolint:staticcheck // Its cheapest key by address.
	}}
	ululeMiddleware = contender{name: "ulule/limiter", middleware: func(s setup) func(http.Handler) http.Handler {
		return ululehttp.NewMiddleware(newUlule(s)).Handler
	}}
	throttledMiddleware = contender{name: "throttled", middleware: func(s setup) func(http.Handler) http.Handler {
		l := &throttled.HTTPRateLimiterCtx{RateLimiter: newThrottled(s), VaryBy: &throttled.VaryBy{Headers: []string{"X-Forwarded-For"}}}
		return l.RateLimit
	}}
)
