package ratelimit

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"net/http"

	"github.com/ratelimit/ratelimit/internal/status"
)

// Middleware returns a wrapper that charges each request to its key, and runs the
// handler only if l allows it. Otherwise it answers as [Reject] does.
//
// The wrapped handler is safe for concurrent use if the callbacks are. They run in
// this order: skip, limiter, key, cost, observer. A misconfigured middleware logs
// why at once, and answers every request with 500.
func Middleware(l Limiter, key KeyFunc, opts ...Option) func(http.Handler) http.Handler {
	m := newMiddleware(opts)
	m.limiter, m.key = l, key
	switch {
	case key == nil:
		m.err = errors.New("ratelimit: Middleware: the KeyFunc is nil; pass one such as ByIP()")
	case l == nil && m.limiterFor == nil:
		m.err = errors.New("ratelimit: Middleware: the Limiter is nil; pass one, or WithLimiterFor")
	}
	if m.err != nil {
		slog.Error(m.err.Error())
	}
	return func(next http.Handler) http.Handler {
		return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) { m.serve(w, r, next) })
	}
}

type middleware struct {
	limiter Limiter
	key     KeyFunc
	err     error // in the configuration; every request gets it

	skip       func(*http.Request) bool
	limiterFor func(*http.Request) (Limiter, error)
	cost       func(*http.Request) (int, error)
	countIf    func(status int) bool
	observer   func(*http.Request, Result, error)
	onLimit    func(http.ResponseWriter, *http.Request, Result)
	onError    func(http.ResponseWriter, *http.Request, error)
	headers    Headers
	dryRun     bool
}

func newMiddleware(opts []Option) *middleware {
	m := new(middleware)
	for _, opt := range opts {
		opt(m)
	}
	return m
}

func (m *middleware) serve(w http.ResponseWriter, r *http.Request, next http.Handler) {
	if m.skip != nil && m.skip(r) {
		next.ServeHTTP(w, r)
		return
	}
	l, err := m.choose(r)
	if l == nil && err == nil {
		next.ServeHTTP(w, r)
		return
	}
	var res Result
	if err == nil {
		err = m.decide(r, l, &res)
	}
	if m.respond(w, r, l, &res, err) {
		return
	}
	if m.countIf != nil && err == nil && res.Allowed {
		m.serveAndSettle(w, r, next, l, res)
		return
	}
	next.ServeHTTP(w, r)
}

// serveAndSettle refunds a request whose status turns out not to count. Charging
// first is what stops a hundred guesses sent at once.
func (m *middleware) serveAndSettle(w http.ResponseWriter, r *http.Request, next http.Handler, l Limiter, res Result) {
	recorder := &status.Recorder{ResponseWriter: w}
	next.ServeHTTP(recorder, r)
	recorder.Report(func(status int) {
		if m.countIf(status) {
			return
		}
		if err := res.Refund(context.WithoutCancel(r.Context())); err != nil {
			if m.observer != nil {
				m.observer(r, res, err)
			}
			logError(l, r, err)
		}
	})
}

// choose returns the request's limiter, or nil if it has no limit.
func (m *middleware) choose(r *http.Request) (Limiter, error) {
	l := m.limiter
	if m.err != nil {
		return nil, m.err
	}
	if m.limiterFor != nil {
		own, err := m.limiterFor(r)
		if err != nil {
			return nil, err
		}
		if own != nil {
			l = own
		}
	}
	// A nil pointer comes from a mistake, not from a wish for no limit.
	if l != nil && isNil(l) {
		return nil, fmt.Errorf("ratelimit: the Limiter is a nil %T; for no limit, WithLimiterFor returns a plain nil", l)
	}
	return l, nil
}

// decide fills in res, which is too large to pass about.
func (m *middleware) decide(r *http.Request, l Limiter, res *Result) error {
	key, err := m.key.call(r)
	if err != nil {
		return err
	}
	cost := 1
	if m.cost != nil {
		if cost, err = m.cost(r); err != nil {
			return err
		}
	}
	ctx := r.Context()
	if m.dryRun {
		ctx = context.WithValue(ctx, dryRunKey{}, true)
		if _, ours := l.(builtIn); !ours { // it may not know the context's mark
			key = "dry-run:" + key
		}
	}
	*res, err = l.AllowN(ctx, key, cost)
	return err
}

// builtIn is a Limiter of this package, or one that embeds it. It knows a dry run
// by the context, and has its store's logger.
type builtIn interface{ logger() *slog.Logger }

func (l *limiter) logger() *slog.Logger { return l.store.logger() }

// An Option configures [Middleware] or [Reject]. Its callback, if it has one, runs
// on each request's goroutine, and so must be safe for concurrent use.
type Option func(*middleware)

// WithSkip lets the requests for which skip is true pass uncounted, with no
// headers. By default all are counted.
func WithSkip(skip func(*http.Request) bool) Option { return func(m *middleware) { m.skip = skip } }

// WithLimiterFor picks the limiter for each request, such as that of a tenant's
// plan. If it returns nil, the middleware's own limiter applies; if that is nil
// too, the request has no limit, so return an error for a plan that is unknown.
// By default the middleware's own limiter applies to all.
func WithLimiterFor(pick func(*http.Request) (Limiter, error)) Option {
	return func(m *middleware) { m.limiterFor = pick }
}

// WithCost sets what each request costs. The default is 1. Like a [KeyFunc], cost
// may read r.Body if it puts a fresh one back.
func WithCost(cost func(*http.Request) (int, error)) Option {
	return func(m *middleware) { m.cost = cost }
}

// WithCountIf counts only the responses for whose status count is true. Every
// request is charged before the handler runs, and refunded afterwards if it does
// not count; a panic keeps the charge. By default all responses count.
//
// Whatever writes the status, such as a middleware that renders errors, belongs
// inside this one. This option alone wraps the ResponseWriter; flushing and
// hijacking still work.
func WithCountIf(count func(status int) bool) Option {
	return func(m *middleware) { m.countIf = count }
}

// WithDryRun tries a limit without enforcing it: the handler always runs, no
// header is sent, and only the observer learns the verdict. It counts apart from
// a live limit of the same name; for that, a [Limiter] of your own gets keys that
// start with "dry-run:". By default a limit is live.
func WithDryRun() Option { return func(m *middleware) { m.dryRun = true } }

// WithObserver calls observe with every decision and every error, before the
// response. A refund that fails is a second call. By default there is no observer.
func WithObserver(observe func(*http.Request, Result, error)) Option {
	return func(m *middleware) { m.observer = observe }
}

// WithLimitHandler replaces the default answer to a refusal. The rate-limit headers, Retry-After
// and Cache-Control are already set; handle writes the status and the body.
func WithLimitHandler(handle func(http.ResponseWriter, *http.Request, Result)) Option {
	return func(m *middleware) { m.onLimit = handle }
}

// WithErrorHandler replaces the default answer to every error, and its logging.
// The wrapped handler does not run. To leave an error to the default, call
// [Reject] with it.
func WithErrorHandler(handle func(http.ResponseWriter, *http.Request, error)) Option {
	return func(m *middleware) { m.onError = handle }
}

// WithHeaders picks the headers that describe the quota. The default is
// [AllHeaders]. A refusal carries Retry-After in any case.
func WithHeaders(headers Headers) Option {
	return func(m *middleware) {
		if m.headers = headers; headers < AllHeaders || headers > NoHeaders {
			m.err = fmt.Errorf("ratelimit: WithHeaders(%d): pass AllHeaders, IETFHeaders, XRateLimitHeaders or NoHeaders", headers)
		}
	}
}
