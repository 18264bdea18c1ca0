// Package ratelimit limits how often clients may call net/http handlers. Its
// counts live in Redis, so a limit is exact across any number of instances, and
// it goes on limiting in process when Redis fails.
//
// This lets each IP address call a handler once in 10 seconds:
//
//	store := ratelimit.NewRedisStore(rdb) // or NewMemoryStore(), for one process
//	once, err := ratelimit.NewFixedWindow(store, "action", ratelimit.Per(1, 10*time.Second))
//	if err != nil {
//		log.Fatal(err)
//	}
//	mux.Handle("/action", ratelimit.Middleware(once, ratelimit.ByIP())(handler))
//
// # Which algorithm
//
//   - [NewFixedWindow] for "once in 10 s", for daily quotas, and when in doubt. It is
//     the fastest.
//   - [NewSlidingWindow] when no span of one window may ever hold more than the
//     limit, as for logins.
//   - [NewTokenBucket] for an API whose clients may burst, and then should keep an
//     even pace.
//
// Each takes one rate or several, and has the methods Allow, AllowN, Peek and Reset
// for use outside HTTP.
//
// # Who the client is
//
// [ByIP], [ByQuery], [ByHeader] or any [KeyFunc] of yours names the client; [Join]
// and [FirstOf] combine them. Behind a load balancer, pass [TrustProxies] to ByIP.
//
// # Testing
//
// A Redis store works on miniredis, whose FastForward moves every algorithm. A
// memory store follows the clock of [testing/synctest].
package ratelimit
