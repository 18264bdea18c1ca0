package ratelimit

import (
	"math"
	"strings"

	"github.com/ratelimit/ratelimit/internal/table"
)

// A record is a value in the store's table: a counter, or what is known of a
// spent key, depending on its scope.
type record struct {
	counter
	spent *spentKey
}

// unused is the counter of every key that has none. It is only read.
var unused = counter{end: math.MinInt64 / 2}

// decideInMemory is the memory store, and a Redis store's fallback.
func (l *limiter) decideInMemory(id string, outcomes []outcome, charging bool) (from source) {
	s := l.store
	row := s.local.Lock(id)
	now := s.now() // under the lock, so that a key's clock never runs backwards

	var buf [len(outcomeBuffer{})]*table.Entry[record]
	entries := buf[:0]
	for i := range outcomes {
		c := &unused
		e := row.Get(l.rules[i].scope, now)
		if e != nil {
			c, from.id = &e.Value.counter, e.ID()
		}
		entries = append(entries, e)
		outcomes[i].seen = l.program.read(c, outcomes[i].claim, now)
	}

	if l.judge(outcomes, charging) {
		from.charged = inMemory
		for i, e := range entries {
			o := &outcomes[i]
			if e == nil {
				e = row.Put(id, l.rules[i].scope, now, now+o.claim.window)
				e.Value.tag = s.lastTag.Add(1)
				o.seen.tag, from.id = e.Value.tag, e.ID()
			}
			l.program.charge(&e.Value.counter, o.claim, o.seen)
			save(row, e)
		}
	}
	row.Unlock(now)

	if from.id == "" {
		from.id = strings.Clone(id)
	}
	return from
}

func save(row table.Row[record], e *table.Entry[record]) {
	const bytesPerEntry = 8
	row.Update(e, e.Value.end, bytesPerEntry*cap(e.Value.log))
}

func (l *limiter) refundInMemory(id string, outcomes []outcome) {
	row := l.store.local.Lock(id)
	now := l.store.now()
	defer row.Unlock(now)
	for i, o := range outcomes {
		if e := row.Get(l.rules[i].scope, now); e != nil && e.Value.tag == o.seen.tag {
			l.program.refund(&e.Value.counter, o.claim, o.seen, now)
			save(row, e)
		}
	}
}

func (l *limiter) resetInMemory(id string) (found bool) {
	row := l.store.local.Lock(id)
	now := l.store.now()
	defer row.Unlock(now)
	for _, r := range l.rules {
		if e := row.Get(r.scope, now); e != nil {
			row.Delete(e)
			found = true
		}
	}
	return found
}
