package ratelimit

import (
	"context"
	"errors"
	"fmt"
	"reflect"
	"slices"
	"strings"
	"sync/atomic"
	"time"

	"github.com/ratelimit/ratelimit/internal/table"
)

// A Limiter decides whether a key may spend n. [FixedWindow], [SlidingWindow] and
// [TokenBucket] are Limiters, and [Middleware] takes any other too. It must be
// safe for concurrent use.
type Limiter interface {
	AllowN(ctx context.Context, key string, n int) (Result, error)
}

var (
	// ErrNegativeCost is in the error for a cost below zero.
	ErrNegativeCost = errors.New("ratelimit: negative cost")

	// ErrCostExceedsLimit is in the error for a cost that no wait would make fit.
	ErrCostExceedsLimit = errors.New("ratelimit: cost exceeds the limit")
)

const maxNameLength = 128

// A limiter is all of a FixedWindow, SlidingWindow or TokenBucket but its algorithm.
type limiter struct {
	store   *Store
	program *program
	name    string
	rates   []Rate // as given
	rules   []rule // one for each rate
	maxCost int

	spentScope table.Scope
	unitArgs   []any // the script's arguments for a cost of 1
	dryTwin    atomic.Pointer[limiter]
}

// A rule is one rate, ready for use.
type rule struct {
	rate   Rate   // with its window rounded up
	unit   claim  // for a cost of 1
	window string // as keys and policy names spell it
	suffix string // follows the ID in a Redis key
	scope  table.Scope
}

func (l *limiter) init(s *Store, p *program, name string, rates []Rate) error {
	l.store, l.program, l.name, l.rates = s, p, name, slices.Clone(rates)
	if err := l.prepare(""); err != nil {
		return fmt.Errorf("ratelimit: limiter %.*q: %w", maxNameLength, name, err)
	}
	return nil
}

// prepare checks the limiter and derives its rules, with mark at the end of its keys.
func (l *limiter) prepare(mark string) error {
	switch {
	case l.store == nil || l.store.local == nil:
		return errors.New("the store is nil or zero; make one with NewRedisStore or NewMemoryStore")
	case l.store.err != nil:
		return l.store.err
	case strings.TrimSpace(l.name) == "" || len(l.name) > maxNameLength || strings.ContainsFunc(l.name, unprintable):
		return fmt.Errorf("the name must be 1 to %d printable ASCII characters, and not blank", maxNameLength)
	case len(l.rates) == 0:
		return errors.New("it needs at least one rate, such as Per(5, 10*time.Second)")
	}

	stem := ":" + l.name + ":" + l.program.code + ":"
	l.spentScope = table.NewScope(stem + mark)
	l.maxCost = l.rates[0].Limit
	l.rules = make([]rule, 0, len(l.rates))
	for _, rate := range l.rates {
		if err := l.addRule(rate, stem, mark); err != nil {
			return fmt.Errorf("rate %q: %w", rate, err)
		}
	}
	if l.store.redis != nil {
		var buf outcomeBuffer
		l.unitArgs = decideArgs(l.outcomes(&buf, 1), true)
	}
	return nil
}

func (l *limiter) addRule(rate Rate, stem, mark string) error {
	if err := rate.check(); err != nil {
		return err
	}
	rate.Window = (rate.Window + time.Millisecond - 1).Truncate(time.Millisecond)
	if slices.ContainsFunc(l.rules, func(r rule) bool { return r.rate.Window == rate.Window }) {
		return errors.New("another rate has the same window; each needs its own")
	}
	unit, err := l.program.claim(rate, 1)
	if err != nil {
		return err
	}
	window := formatWindow(rate.Window)
	suffix := stem + window + mark
	l.rules = append(l.rules, rule{rate, unit, window, suffix, table.NewScope(suffix)})
	l.maxCost = min(l.maxCost, rate.Limit)
	return nil
}

func unprintable(r rune) bool { return r < ' ' || r > '~' }

// isNil also sees a nil pointer inside an interface.
func isNil(v any) bool {
	value := reflect.ValueOf(v)
	return v == nil || value.Kind() == reflect.Pointer && value.IsNil()
}

// Allow is AllowN with a cost of 1.
func (l *limiter) Allow(ctx context.Context, key string) (Result, error) {
	return l.AllowN(ctx, key, 1)
}

// AllowN charges n to key if every rate has room for it. A refusal is not an
// error, and charges nothing. A cost of 0 is always allowed.
//
// The errors are [ErrNoKey] for an empty key, [ErrNegativeCost],
// [ErrCostExceedsLimit], that of ctx, and under [FailClosed] [ErrUnavailable].
func (l *limiter) AllowN(ctx context.Context, key string, n int) (res Result, err error) {
	switch {
	case n < 0:
		return Result{}, fmt.Errorf("%w: %d", ErrNegativeCost, n)
	case n > l.maxCost:
		return Result{}, fmt.Errorf("%w: %d is more than the %d that %q allows", ErrCostExceedsLimit, n, l.maxCost, l.name)
	}
	if err := checkCall(ctx, key); err != nil {
		return Result{}, err
	}
	if ctx.Value(dryRunKey{}) != nil {
		l = l.dry()
	}
	id := key
	if !isReadable(key) {
		sum := digest(key)
		id = string(sum[:]) // stays on the stack
	}

	var buf outcomeBuffer
	outcomes := l.outcomes(&buf, n)
	from, err := l.decide(ctx, id, n, outcomes)
	if err != nil {
		return Result{}, err
	}
	res.fill(l, from, n, outcomes)
	return res, nil
}

// Peek returns how each rate stands for key, in the order given, and charges
// nothing. Allowed and RetryAfter are for a cost of 1. It takes a [Result.KeyID]
// in place of the key too. If Redis fails it returns [ErrUnavailable], in every
// fail mode.
func (l *limiter) Peek(ctx context.Context, key string) ([]Result, error) {
	if err := checkCall(ctx, key); err != nil {
		return nil, err
	}
	id := idOf(key)
	var buf outcomeBuffer
	outcomes := l.outcomes(&buf, 1)
	if l.store.redis == nil {
		l.decideInMemory(id, outcomes, false)
	} else if _, err := l.decideInRedis(ctx, id, 0, outcomes); err != nil {
		return nil, err
	}
	results := make([]Result, len(outcomes))
	for i := range outcomes {
		results[i].describe(l, id, i, outcomes[i].quota)
	}
	return results, nil
}

// Reset gives key its whole quota back, and reports whether it had used any. It
// takes a [Result.KeyID] in place of the key too. If Redis fails it returns
// [ErrUnavailable], in every fail mode.
func (l *limiter) Reset(ctx context.Context, key string) (found bool, err error) {
	if err := checkCall(ctx, key); err != nil {
		return false, err
	}
	id := idOf(key)
	if l.store.redis != nil {
		if found, err = l.resetInRedis(ctx, id); err != nil {
			return false, err
		}
		l.forgetSpent(id)
	}
	return l.resetInMemory(id) || found, nil
}

func checkCall(ctx context.Context, key string) error {
	if key == "" {
		return ErrNoKey
	}
	return ctx.Err()
}

// dryRunKey marks the context of a dry run. A context passes through a Limiter
// that wraps ours, and unlike a key it can't be forged by a client.
type dryRunKey struct{}

// dry returns the same limiter with counts of its own.
func (l *limiter) dry() *limiter {
	twin := l.dryTwin.Load()
	if twin == nil {
		twin = &limiter{store: l.store, program: l.program, name: l.name, rates: l.rates}
		_ = twin.prepare(":dry") // it passed for l
		l.dryTwin.Store(twin)
	}
	return twin
}
