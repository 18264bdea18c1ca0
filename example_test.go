package ratelimit_test

import (
	"context"
	"fmt"
	"log"
	"net/http"
	"net/http/httptest"
	"net/netip"
	"time"

	"github.com/alicebob/miniredis/v2"
	"github.com/redis/go-redis/v9"

	"github.com/ratelimit/ratelimit"
)

var hello = http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) { fmt.Fprint(w, "Hello.") })

// show prints the status and the body that h gives to each target.
func show(h http.Handler, targets ...string) {
	for _, target := range targets {
		w := httptest.NewRecorder()
		h.ServeHTTP(w, httptest.NewRequest(http.MethodGet, target, nil))
		fmt.Println(w.Code, w.Body)
	}
}

func ExampleMiddleware() {
	once, err := ratelimit.NewFixedWindow(ratelimit.NewMemoryStore(), "action", ratelimit.Per(1, 10*time.Second))
	if err != nil {
		log.Fatal(err)
	}
	show(ratelimit.Middleware(once, ratelimit.ByIP())(hello), "/", "/")
	// Output:
	// 200 Hello.
	// 429 Rate limit exceeded. Please try again later.
}

func ExampleNewRedisStore() {
	server, err := miniredis.Run() // stands in for Redis
	if err != nil {
		log.Fatal(err)
	}
	defer server.Close()

	store := ratelimit.NewRedisStore(redis.NewClient(&redis.Options{Addr: server.Addr()}))
	once, _ := ratelimit.NewFixedWindow(store, "action", ratelimit.Per(1, 10*time.Second))
	for range 3 {
		res, _ := once.Allow(context.Background(), "alice")
		fmt.Println(res.Allowed, res.RetryAfter)
		server.FastForward(6 * time.Second)
	}
	// Output:
	// true 0s
	// false 4s
	// true 0s
}

func ExampleNewMemoryStore() {
	store := ratelimit.NewMemoryStore(ratelimit.WithMaxMemory(16 << 20))
	api, _ := ratelimit.NewFixedWindow(store, "api", ratelimit.Per(100, time.Minute))
	res, _ := api.Allow(context.Background(), "203.0.113.7")
	fmt.Println(res.KeyID, res.Allowed, res.Remaining)
	// Output: 203.0.113.7 true 99
}

func ExampleNewFixedWindow() {
	api, _ := ratelimit.NewFixedWindow(ratelimit.NewMemoryStore(), "api", ratelimit.Per(10, time.Minute), ratelimit.Per(1000, 24*time.Hour))
	ctx := context.Background()
	res, _ := api.AllowN(ctx, "alice", 4)
	usage, _ := api.Peek(ctx, "alice")
	for _, u := range usage {
		fmt.Println(u.Rate, u.Remaining)
	}
	fmt.Println(api.Reset(ctx, res.KeyID))
	// Output:
	// 10/1m 6
	// 1000/24h 996
	// true <nil>
}

func ExampleNewSlidingWindow() {
	search, _ := ratelimit.NewSlidingWindow(ratelimit.NewMemoryStore(), "search", ratelimit.Per(2, 10*time.Second))
	for range 3 {
		res, _ := search.Allow(context.Background(), "alice")
		fmt.Println(res.Allowed, res.Remaining)
	}
	// Output:
	// true 1
	// true 0
	// false 0
}

func ExampleNewTokenBucket() {
	api, _ := ratelimit.NewTokenBucket(ratelimit.NewMemoryStore(), "api", ratelimit.Per(60, time.Hour))
	res, _ := api.AllowN(context.Background(), "alice", 60)
	fmt.Println(res.Remaining, "left; one more in", res.ResetAfter)
	// Output: 0 left; one more in 1m0s
}

func ExampleResult_Refund() {
	sms, _ := ratelimit.NewFixedWindow(ratelimit.NewMemoryStore(), "sms", ratelimit.Per(1, time.Minute))
	ctx := context.Background()
	res, _ := sms.Allow(ctx, "+15550100")
	fmt.Println(res.Refund(ctx)) // the message could not be sent
	res, _ = sms.Allow(ctx, "+15550100")
	fmt.Println(res.Allowed)
	// Output:
	// <nil>
	// true
}

func ExampleParseRate() {
	fmt.Println(ratelimit.ParseRate("100 per minute"))
	_, err := ratelimit.ParseRate("5/10")
	fmt.Println(err)
	// Output:
	// 100/1m <nil>
	// ratelimit: rate "5/10": the window "10" has no unit; write one like "5/10s" or "100 per minute"
}

func ExampleByIP() {
	key := ratelimit.ByIP(ratelimit.TrustProxies(netip.MustParsePrefix("10.0.0.0/8")))
	r := httptest.NewRequest(http.MethodGet, "/", nil)
	r.RemoteAddr = "10.0.0.1:4000"
	r.Header.Set("X-Forwarded-For", "198.51.100.1, 203.0.113.7") // the client made up the first
	fmt.Println(key(r))
	// Output: 203.0.113.7 <nil>
}

func ExampleByQuery() {
	store := ratelimit.NewMemoryStore()
	perIP, _ := ratelimit.NewFixedWindow(store, "ip", ratelimit.Per(100, time.Minute))
	perValue, _ := ratelimit.NewFixedWindow(store, "p", ratelimit.Per(1, 10*time.Second))
	h := ratelimit.Middleware(perValue, ratelimit.ByQuery("p"))(hello)
	h = ratelimit.Middleware(perIP, ratelimit.ByIP())(h) // or a client could just vary p
	show(h, "/?p=a", "/?p=b", "/?p=a", "/")
	// Output:
	// 200 Hello.
	// 200 Hello.
	// 429 Rate limit exceeded. Please try again later.
	// 400 Missing query parameter "p".
}

func ExampleByHeader() {
	store := ratelimit.NewMemoryStore()
	perIP, _ := ratelimit.NewFixedWindow(store, "ip", ratelimit.Per(1000, time.Minute))
	perKey, _ := ratelimit.NewFixedWindow(store, "key", ratelimit.Per(100, time.Minute))
	h := ratelimit.Middleware(perKey, ratelimit.ByHeader("X-API-Key"))(hello)
	show(ratelimit.Middleware(perIP, ratelimit.ByIP())(h), "/")
	// Output: 400 Missing header "X-API-Key".
}

func ExampleJoin() {
	once, _ := ratelimit.NewFixedWindow(ratelimit.NewMemoryStore(), "route", ratelimit.Per(1, 10*time.Second))
	route := func(r *http.Request) (string, error) { return r.Pattern, nil }
	limit := ratelimit.Middleware(once, ratelimit.Join(ratelimit.ByIP(), route))
	mux := http.NewServeMux()
	mux.Handle("/users/{id}", limit(hello))
	mux.Handle("/orders", limit(hello))
	show(mux, "/users/1", "/orders", "/users/2")
	// Output:
	// 200 Hello.
	// 200 Hello.
	// 429 Rate limit exceeded. Please try again later.
}

func ExampleFirstOf() {
	type userKey struct{} // set by your authentication
	user := func(r *http.Request) (string, error) {
		name, _ := r.Context().Value(userKey{}).(string)
		return name, nil
	}
	once, _ := ratelimit.NewFixedWindow(ratelimit.NewMemoryStore(), "api", ratelimit.Per(1, 10*time.Second))
	show(ratelimit.Middleware(once, ratelimit.FirstOf(user, ratelimit.ByIP()))(hello), "/", "/")
	// Output:
	// 200 Hello.
	// 429 Rate limit exceeded. Please try again later.
}

func ExampleWithCountIf() {
	login, _ := ratelimit.NewSlidingWindow(ratelimit.NewMemoryStore(), "login", ratelimit.Per(1, time.Hour))
	failures := ratelimit.WithCountIf(func(status int) bool { return status == http.StatusUnauthorized })
	show(ratelimit.Middleware(login, ratelimit.ByIP(), failures)(hello), "/", "/")
	// Output:
	// 200 Hello.
	// 200 Hello.
}

func ExampleWithDryRun() {
	trial, _ := ratelimit.NewFixedWindow(ratelimit.NewMemoryStore(), "api", ratelimit.Per(1, time.Minute))
	observer := ratelimit.WithObserver(func(_ *http.Request, res ratelimit.Result, err error) {
		if err == nil && !res.Allowed {
			fmt.Println("would refuse", res.KeyID)
		}
	})
	show(ratelimit.Middleware(trial, ratelimit.ByIP(), ratelimit.WithDryRun(), observer)(hello), "/", "/")
	// Output:
	// 200 Hello.
	// would refuse 192.0.2.1
	// 200 Hello.
}

func ExampleReject() {
	exports, _ := ratelimit.NewTokenBucket(ratelimit.NewMemoryStore(), "export", ratelimit.Per(1000, time.Hour))
	show(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		const rows = 600
		if res, err := exports.AllowN(r.Context(), "alice", rows); ratelimit.Reject(w, r, res, err) {
			return
		}
		fmt.Fprint(w, rows, " rows.")
	}), "/", "/")
	// Output:
	// 200 600 rows.
	// 429 Rate limit exceeded. Please try again later.
}

func ExampleRequestError() {
	api, _ := ratelimit.NewFixedWindow(ratelimit.NewMemoryStore(), "api", ratelimit.Per(100, time.Minute))
	user := func(*http.Request) (string, error) {
		return "", ratelimit.RequestError{Status: http.StatusUnauthorized, Message: "Sign in first."}
	}
	show(ratelimit.Middleware(api, user)(hello), "/")
	// Output: 401 Sign in first.
}
