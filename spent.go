package ratelimit

import (
	"math"
	"slices"

	"github.com/ratelimit/ratelimit/internal/table"
)

// A spentKey is Redis's last word on a key that it refused or that has nothing
// left. FailLocal goes on refusing such a key, and the refusal cache answers for
// it. Times are on the store's clock.
type spentKey struct {
	rates  []Rate  // nil after a reset or a refund
	quotas []quota // one for each rate
	cost   int     // that was refused, or MaxInt after an admission

	asked   int64 // the quotas count from here, so that they never end late
	heard   int64 // a call that began before this has no newer word
	recheck int64 // when the cache lets one caller through
}

// spentBytes is the size of a spentKey, or a little over that of one rate's part.
const spentBytes = 80

// keepsSpent reports whether anything would read a spentKey.
func (s *Store) keepsSpent() bool { return s.failMode == FailLocal || s.refusalMaxAge > 0 }

// noteSpent records Redis's answer to a call of cost n that began at asked.
func (l *limiter) noteSpent(id string, n int, outcomes []outcome, asked int64) {
	s := l.store
	if n == 0 || !s.keepsSpent() {
		return
	}
	cost, lasts := math.MaxInt, int64(0)
	for i := range outcomes {
		if q := outcomes[i].quota; q.wait > 0 {
			cost, lasts = n, max(lasts, q.wait)
		} else if q.remaining <= 0 {
			lasts = max(lasts, q.reset)
		}
	}
	if lasts == 0 && s.local.Empty() {
		return
	}

	row := s.local.Lock(id)
	now := row.Now()
	defer row.Unlock()
	e := row.Get(l.spentScope)
	switch {
	case e != nil && asked < e.Value.spent.heard && (lasts == 0 || e.Value.spent.rates == nil):
		// Answers to calls that overlap can arrive in any order.
	case lasts > 0:
		quotas := make([]quota, len(outcomes))
		for i := range outcomes {
			quotas[i] = outcomes[i].quota
		}
		l.putSpent(row, id, asked+lasts, &spentKey{l.rates, quotas, cost, asked, now, asked + s.refusalMaxAge.Microseconds()})
	case e != nil && slices.Equal(e.Value.spent.rates, l.rates):
		row.Delete(e)
	}
}

func (l *limiter) putSpent(row table.Row[record], id string, expires int64, spent *spentKey) {
	e := row.Put(id, l.spentScope, expires)
	e.Value.spent = spent
	row.Update(e, expires, spentBytes*(1+len(spent.quotas)))
}

// forgetSpent leaves a blank in place of what was known, so that a refusal that
// is still on its way can't bring it back.
func (l *limiter) forgetSpent(id string) {
	s := l.store
	if !s.keepsSpent() {
		return
	}
	row := s.local.Lock(id)
	defer row.Unlock()
	l.putSpent(row, id, row.Now()+2*s.timeout.Microseconds(), &spentKey{heard: row.Now()})
}

// cachedRefusal answers a call that Redis would refuse again.
func (l *limiter) cachedRefusal(id string, n int, outcomes []outcome) (from source, refused bool) {
	s := l.store
	if s.local.Empty() {
		return source{}, false
	}
	row := s.local.Lock(id)
	defer row.Unlock()
	e := row.Get(l.spentScope)
	if e == nil {
		return source{}, false
	}
	spent, now := e.Value.spent, row.Now()
	if n < spent.cost || !spent.refuses(l.rates, n, outcomes, now) {
		return source{}, false
	}
	if now >= spent.recheck {
		spent.recheck = now + s.refusalMaxAge.Microseconds()
		return source{}, false
	}
	return source{id: e.ID()}, true
}

// stillSpent answers, in an outage, a call that Redis is known to have no room for.
func (l *limiter) stillSpent(id string, n int, outcomes []outcome) bool {
	row := l.store.local.Lock(id)
	defer row.Unlock()
	e := row.Get(l.spentScope)
	return n > 0 && e != nil && e.Value.spent.refuses(l.rates, n, outcomes, row.Now())
}

// refuses reports whether a cost of n still does not fit, and ages the quotas
// into outcomes. For a cost other than the one refused, a wait is the least that
// it can be.
func (k *spentKey) refuses(rates []Rate, n int, outcomes []outcome, now int64) (refused bool) {
	if !slices.Equal(k.rates, rates) {
		return false
	}
	age := max(now-k.asked, 0)
	for i, known := range k.quotas {
		q := quota{remaining: known.remaining, reset: max(known.reset-age, 0)}
		if int64(n) > q.remaining {
			q.wait = q.reset
		}
		if n >= k.cost {
			q.wait = max(q.wait, known.wait-age)
		}
		outcomes[i].quota = q
		refused = refused || q.wait > 0
	}
	return refused
}
