package ratelimit

import (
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
var unused counter

// decideInMemory is the memory store, and a Redis store's fallback.
func (l *limiter) decideInMemory(id string, outcomes []outcome, charging bool) (from source) {
	s := l.store
	row := s.local.Lock(id)
	now := row.Now()

	var buf [len(outcomeBuffer{})]*table.Entry[record]
	entries := buf[:0]
	for i := range outcomes {
		c, ttl := &unused, int64(0)
		e := row.Get(l.rules[i].scope)
		if e != nil {
			c, ttl, from.id = &e.Value.counter, e.Expires()-now, e.ID()
		}
		entries = append(entries, e)
		outcomes[i].seen = l.program.read(c, ttl, outcomes[i].claim, now)
	}

	if l.judge(outcomes, charging) {
		from.charged = inMemory
		for i, e := range entries {
			o := &outcomes[i]
			if e == nil {
				e = row.Put(id, l.rules[i].scope, now+o.claim.window)
				e.Value.tag = s.lastTag.Add(1)
				from.id = e.ID()
			}
			o.stamp = stamp{e.Value.tag, now}
			save(row, e, l.program.charge(&e.Value.counter, o.claim, o.seen, now))
		}
	}
	row.Unlock()

	if from.id == "" {
		from.id = strings.Clone(id)
	}
	return from
}

func save(row table.Row[record], e *table.Entry[record], ttl int64) {
	const bytesPerEntry = 8
	row.Update(e, row.Now()+ttl, bytesPerEntry*cap(e.Value.log))
}

func (l *limiter) refundInMemory(id string, outcomes []outcome) {
	row := l.store.local.Lock(id)
	now := row.Now()
	defer row.Unlock()
	for i, o := range outcomes {
		if e := row.Get(l.rules[i].scope); e != nil && e.Value.tag == o.stamp.tag {
			save(row, e, l.program.refund(&e.Value.counter, e.Expires()-now, o.claim, o.seen, o.stamp.at, now))
		}
	}
}

func (l *limiter) resetInMemory(id string) (found bool) {
	row := l.store.local.Lock(id)
	defer row.Unlock()
	for _, r := range l.rules {
		if e := row.Get(r.scope); e != nil {
			row.Delete(e)
			found = true
		}
	}
	return found
}
