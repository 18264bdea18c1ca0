package table

import (
	"math"
	"slices"
)

// shrink evicts entries, the most dispensable of all shards first. It frees a
// little more than it must, so that the look at every shard is seldom needed.
func (r Row[V]) shrink(now int64) {
	t := r.table
	t.shrinking.Lock()
	defer t.shrinking.Unlock()
	if t.bytes.Load() <= t.maxBytes {
		return
	}

	worth := make([]int64, len(t.shards), maxShards)
	for i := range worth {
		worth[i] = r.evict(&t.shards[i], math.MinInt64, now)
	}
	for t.bytes.Load() > t.maxBytes-t.maxBytes/1024 {
		least := slices.Min(worth)
		if least == math.MaxInt64 {
			return
		}
		i := slices.Index(worth, least)
		worth[i] = r.evict(&t.shards[i], least, now)
	}
}

// evict removes the shard's most dispensable entry if it is worth no more than
// limit, and returns the worth of the one that is most dispensable then.
func (r Row[V]) evict(s *shard[V], limit, now int64) int64 {
	s.mu.Lock()
	defer s.mu.Unlock()
	e, worth := r.victim(s, now)
	if worth <= limit {
		Row[V]{table: r.table, shard: s}.Delete(e)
		_, worth = r.victim(s, now)
	}
	return worth
}

// victim never picks what r has just used, even if that alone is too large:
// forgetting it would leave its key unlimited.
func (r Row[V]) victim(s *shard[V], now int64) (e *Entry[V], worth int64) {
	if e := s.lapsed(now); e != nil {
		return e, math.MinInt64
	}
	if s.len() > 0 {
		if e := s.byTouch.first(); s != r.shard || e.touched <= r.since {
			return e, e.touched
		}
	}
	return nil, math.MaxInt64
}
