package ratelimit

import (
	"context"
	"errors"
	"slices"
)

// An outcome is one rate's part in a decision.
type outcome struct {
	claim claim
	seen  reading
	stamp stamp
	quota
}

// A source says where a decision came from.
type source struct {
	id       string // the key's ID, on the heap
	charged  place
	degraded bool
}

type place uint8

const (
	nowhere place = iota
	inMemory
	inRedis
)

// decide fills in outcomes: from Redis if it can, else as the fail mode says.
func (l *limiter) decide(ctx context.Context, id string, n int, outcomes []outcome) (source, error) {
	s := l.store
	if s.redis == nil {
		return l.decideInMemory(id, outcomes, n > 0), nil
	}

	if s.refusalMaxAge > 0 {
		if from, refused := l.cachedRefusal(id, n, outcomes); refused {
			return from, nil
		}
	}
	asked := s.now()
	from, err := l.decideInRedis(ctx, id, n, outcomes)
	if err == nil {
		l.noteSpent(id, n, outcomes, asked)
		return from, nil
	}
	if !errors.Is(err, ErrUnavailable) {
		return from, err
	}

	if s.failMode == FailLocal {
		if !l.stillSpent(id, n, outcomes) {
			from = l.decideInMemory(id, outcomes, n > 0)
		}
	} else {
		l.forgetSpent(id) // or the cache would go on refusing
		if s.failMode == FailClosed {
			return from, err
		}
		for i := range outcomes {
			outcomes[i].quota = quota{remaining: outcomes[i].claim.limit}
		}
	}
	from.degraded = true
	return from, nil
}

// An outcomeBuffer keeps the outcomes of most limiters on the stack.
type outcomeBuffer [3]outcome

// outcomes returns one outcome for each rate, holding its claim for a cost of n.
func (l *limiter) outcomes(buf *outcomeBuffer, n int) []outcome {
	outcomes := slices.Grow(buf[:0], len(l.rules))[:len(l.rules)]
	for i := range outcomes {
		if outcomes[i].claim = l.rules[i].unit; n != 1 {
			outcomes[i].claim, _ = l.program.claim(l.rules[i].rate, n) // addRule has seen any error
		}
	}
	return outcomes
}

// judge turns readings into quotas, and reports whether the call is charged:
// to all rates, or to none.
func (l *limiter) judge(outcomes []outcome, charging bool) (charged bool) {
	fits := true
	for i := range outcomes {
		o := &outcomes[i]
		o.quota = l.program.judge(o.claim, o.seen, charging)
		fits = fits && o.wait == 0
	}
	if charging && !fits && len(outcomes) > 1 {
		return l.judge(outcomes, false)
	}
	return charging && fits
}
