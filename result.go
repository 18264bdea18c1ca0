package ratelimit

import (
	"cmp"
	"context"
	"sync"
	"sync/atomic"
	"time"
)

// A Result is a limiter's answer. It may be copied, and used from any goroutine.
type Result struct {
	// Allowed reports whether the request may go ahead.
	Allowed bool

	// Name is the limiter's.
	Name string

	// KeyID is the key as stored: an IP address or network, or a number of up to
	// five digits, as it is, and a digest of anything else. It is safe to log, and
	// Peek and Reset take it in place of the key.
	KeyID string

	// Rate is the one that binds, which the next fields describe. Of several, it
	// is the one with the longest wait if refused, else the one with least left.
	Rate Rate

	// Remaining is how much more the key could spend now.
	Remaining int

	// RetryAfter is how long until the same cost would be allowed, or 0 if it was.
	RetryAfter time.Duration

	// ResetAfter is how long until more quota is available, or 0 if none is used.
	ResetAfter time.Duration

	// Degraded reports that Redis failed, so that the [FailMode] decided.
	Degraded bool

	receipt receipt
	extra   *extra
}

// A receipt is what a refund needs. It sits inside the Result, so that an
// admission allocates nothing.
type receipt struct {
	limiter  *limiter
	id       string
	cost     int
	seen     reading // of the first rate
	stamp    stamp   // of the first rate
	charged  place
	refunded *atomic.Bool // shared by copies; nil if there is nothing to refund
}

// extra is what only some results have.
type extra struct {
	outcomes []outcome                   // where there are several rates
	refund   func(context.Context) error // from WithRefund
}

// fill sets r to the decision that outcomes hold.
func (r *Result) fill(l *limiter, from source, cost int, outcomes []outcome) {
	binding := 0
	for i := range outcomes {
		if cost == 0 {
			outcomes[i].wait = 0 // even for a key over a limit that has been lowered
		}
		if outcomes[i].tighter(outcomes[binding].quota) {
			binding = i
		}
	}
	r.describe(l, from.id, binding, outcomes[binding].quota)
	r.Degraded = from.degraded
	r.receipt.limiter = l
	if from.charged != nowhere {
		paid := &r.receipt
		paid.id, paid.cost, paid.charged = from.id, cost, from.charged
		paid.seen, paid.stamp, paid.refunded = outcomes[0].seen, outcomes[0].stamp, newFlag()
	}
	if len(outcomes) > 1 {
		r.extra = &extra{outcomes: append([]outcome(nil), outcomes...)}
	}
}

func (q quota) tighter(than quota) bool {
	if q.wait != than.wait {
		return q.wait > than.wait
	}
	if left, otherLeft := max(q.remaining, 0), max(than.remaining, 0); left != otherLeft {
		return left < otherLeft
	}
	return q.reset > than.reset
}

// describe sets the exported fields of r to the quota of one of l's rates.
func (r *Result) describe(l *limiter, id string, rate int, q quota) {
	r.Allowed, r.Name, r.KeyID, r.Rate = q.wait == 0, l.name, id, l.rates[rate]
	r.Remaining = int(max(q.remaining, 0))
	r.RetryAfter = time.Duration(q.wait) * time.Microsecond
	if r.Remaining < r.Rate.Limit {
		r.ResetAfter = time.Duration(q.reset) * time.Microsecond
	}
}

// A policy is one rate as clients are told of it.
type policy struct {
	name      string
	rate      Rate
	remaining int
	reset     time.Duration
	violated  bool
}

// appendPolicies appends a policy for each rate. Several are told apart by their window.
func (r *Result) appendPolicies(policies []policy) []policy {
	name := cmp.Or(r.Name, "default")
	if r.extra == nil || r.extra.outcomes == nil {
		return append(policies, policy{name, r.Rate, r.Remaining, r.ResetAfter, !r.Allowed})
	}
	l := r.receipt.limiter
	for i, o := range r.extra.outcomes {
		var one Result
		one.describe(l, "", i, o.quota)
		policies = append(policies, policy{name + "-" + l.rules[i].window, one.Rate, one.Remaining, one.ResetAfter, !one.Allowed})
	}
	return policies
}

// Refund gives back what this admission was charged. It is tried only once among
// all copies of the Result, not counting calls whose ctx had already ended. It does
// nothing for a refusal, or once the admission has lapsed, refilled or been reset.
// If Redis fails it returns [ErrUnavailable].
func (r Result) Refund(ctx context.Context) error {
	paid := r.receipt
	if paid.refunded == nil {
		return nil
	}
	if err := ctx.Err(); err != nil || paid.refunded.Swap(true) {
		return err
	}
	if r.extra != nil && r.extra.refund != nil {
		return r.extra.refund(ctx)
	}

	l := paid.limiter
	var buf outcomeBuffer
	outcomes := l.outcomes(&buf, paid.cost)
	if outcomes[0].seen, outcomes[0].stamp = paid.seen, paid.stamp; r.extra != nil {
		outcomes = r.extra.outcomes
	}
	if paid.charged == inMemory {
		l.refundInMemory(paid.id, outcomes)
		return nil
	}
	returned, err := l.refundInRedis(ctx, paid.id, paid.cost, outcomes)
	if returned {
		l.forgetSpent(paid.id)
	}
	return err
}

// WithRefund returns a copy of r whose Refund calls refund, at most once. With it
// a [Limiter] of your own supports [WithCountIf].
func (r Result) WithRefund(refund func(context.Context) error) Result {
	own := extra{refund: refund}
	if r.extra != nil {
		own.outcomes = r.extra.outcomes
	}
	if r.extra, r.receipt.refunded = &own, nil; refund != nil {
		r.receipt.refunded = newFlag()
	}
	return r
}

// A flagBlock hands out each of its flags once. It is collected with the last
// Result that points into it.
type flagBlock struct {
	flags [1023]atomic.Bool
	taken int32
}

var flagBlocks = sync.Pool{New: func() any { return new(flagBlock) }}

func newFlag() *atomic.Bool {
	block := flagBlocks.Get().(*flagBlock)
	flag := &block.flags[block.taken]
	if block.taken++; int(block.taken) < len(block.flags) {
		flagBlocks.Put(block)
	}
	return flag
}
