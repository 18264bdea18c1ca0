// Package breaker keeps calls away from a server that is down, and finds out
// when it is back.
//
// Calls start the probes, so a breaker that nobody uses does nothing.
package breaker

import (
	"context"
	"sync"
	"sync/atomic"
	"time"
)

const (
	probeEvery = 250 * time.Millisecond

	// After a quiet spell nothing is known of the server, so calls wait for a probe.
	quietSpell = 1500 * time.Millisecond

	// A probe that is too late to count may still finish a handshake that lets
	// the next one be in time.
	probeGrace = 5 * time.Second
)

// A Breaker tracks whether one server is down. Set its fields before the first
// call. It is safe for concurrent use.
type Breaker struct {
	// Timeout is how long a probe may take.
	Timeout time.Duration

	// Changed is told of each change in order: the cause when the server goes
	// down, and nil when it is back.
	Changed func(cause error)

	down    atomic.Bool
	telling sync.Mutex // keeps Changed in order, without holding up Check

	mu        sync.Mutex
	cause     error
	lastCall  time.Time
	lastProbe time.Time
	trial     context.Context // ends with the probe that follows a quiet spell
}

// Down reports whether the server is thought to be down.
func (b *Breaker) Down() bool { return b.down.Load() }

// Trip records that the server is down.
func (b *Breaker) Trip(cause error) { b.set(cause) }

func (b *Breaker) set(cause error) {
	b.telling.Lock()
	defer b.telling.Unlock()
	b.mu.Lock()
	b.cause, b.lastCall = cause, time.Now()
	changed := b.down.Swap(cause != nil) != (cause != nil)
	b.mu.Unlock()
	if changed {
		b.Changed(cause)
	}
}

// Check returns why the server is down, or nil if it is not. It may start
// probe in the background, and waits for it only after a quiet spell.
func (b *Breaker) Check(ctx context.Context, probe func(context.Context) error) error {
	trial, cause := b.visit(probe)
	if trial == nil {
		return cause
	}
	if deadline, ok := ctx.Deadline(); ok { // leave the caller time to do without the server
		var cancel context.CancelFunc
		ctx, cancel = context.WithTimeout(ctx, time.Until(deadline)/2)
		defer cancel()
	}
	select {
	case <-ctx.Done():
	case <-trial.Done():
	}
	b.mu.Lock()
	defer b.mu.Unlock()
	b.lastCall = time.Now()
	return b.cause
}

// visit starts a probe if one is due, and returns the trial to wait for, if any.
func (b *Breaker) visit(probe func(context.Context) error) (trial context.Context, cause error) {
	b.mu.Lock()
	defer b.mu.Unlock()
	if b.cause == nil {
		return nil, nil
	}
	now := time.Now()
	if now.Sub(b.lastProbe) >= probeEvery {
		b.lastProbe = now
		if done := b.Probe(probe); now.Sub(b.lastCall) >= quietSpell {
			b.trial = done
		}
	}
	b.lastCall = now
	if b.trial != nil && b.trial.Err() != nil {
		b.trial = nil
	}
	return b.trial, b.cause
}

// Probe runs probe in the background, and returns a context that ends when it has
// finished or is too late. Earlier probes are not waited for: they may be stuck on
// dead connections.
func (b *Breaker) Probe(probe func(context.Context) error) context.Context {
	inTime, finished := context.WithTimeout(context.Background(), b.Timeout)
	go func() {
		defer finished()
		ctx, cancel := context.WithTimeout(context.Background(), b.Timeout+probeGrace)
		defer cancel()
		if probe(ctx) == nil && inTime.Err() == nil {
			b.set(nil)
		}
	}()
	return inTime
}
