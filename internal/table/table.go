// Package table is a concurrent map of expiring values, bounded in bytes.
//
// Lapsed entries go first, then those that have been idle longest. All work is
// done by the calls that add entries, so a table runs no goroutine.
//
// An entry is known by a 64-bit hash under a seed that is secret to the process.
// A new key meets one of a million others less than once in 10^13 times.
package table

import (
	"hash/maphash"
	"math"
	"reflect"
	"strings"
	"sync"
	"sync/atomic"
)

const (
	maxShards = 64

	minShardBytes = 1 << 20

	// overheadBytes covers an entry's places in the index and both heaps, at their
	// emptiest, and the rounding of its allocations.
	overheadBytes = 128
)

var seed = maphash.MakeSeed()

// A Scope tells apart the entries of one ID.
type Scope uint64

// NewScope returns the scope of that name.
func NewScope(name string) Scope { return Scope(maphash.String(seed, name)) }

// An Entry holds a value until it expires. Times are in the caller's own unit.
type Entry[V any] struct {
	// What each use writes comes first, to share a cache line with the start of Value.
	hash    uint64
	next    *Entry[V] // in the same chain
	expires int64
	touched int64

	Value V

	id     string
	bytes  int
	places [2]int32 // in the shard's two heaps
}

// ID returns the table's own copy of the entry's ID.
func (e *Entry[V]) ID() string { return e.id }

// Expires returns when the entry lapses.
func (e *Entry[V]) Expires() int64 { return e.expires }

// A Table is safe for concurrent use.
type Table[V any] struct {
	shards     []shard[V]
	now        func() int64
	maxBytes   int64
	entryBytes int
	_          [64]byte // keeps writes to bytes off the cache line that every call reads
	bytes      atomic.Int64
	shrinking  sync.Mutex
}

// A shard keeps what each call writes, which moves between cores, in other cache
// lines than what a lookup only reads.
type shard[V any] struct {
	mu    sync.Mutex
	now   int64 // when it was last locked
	clock int64 // of the last touch
	_     [104]byte

	index    index[V]
	byExpiry lazyHeap[V]
	byTouch  lazyHeap[V]
	_        [40]byte
}

// New returns a table that holds about maxBytes, on the clock now.
func New[V any](maxBytes int, now func() int64) *Table[V] {
	shards := 1
	for shards < maxShards && 2*shards*minShardBytes <= maxBytes {
		shards *= 2
	}
	t := &Table[V]{
		shards:     make([]shard[V], shards),
		now:        now,
		maxBytes:   int64(maxBytes - maxBytes/32), // the rest is for the shards themselves
		entryBytes: int(reflect.TypeFor[Entry[V]]().Size()) + overheadBytes,
	}
	for i := range t.shards {
		t.shards[i].index = make(index[V], 1)
		t.shards[i].clock = math.MinInt64
		t.shards[i].byTouch.order = byTouch
	}
	return t
}

// Empty reports whether the table has no entries, without taking a lock.
func (t *Table[V]) Empty() bool { return t.bytes.Load() == 0 }

// A Row is all the entries of one ID, locked together.
type Row[V any] struct {
	table *Table[V]
	shard *shard[V]
	hash  uint64
	since int64 // the shard's clock when the row was locked
}

// Lock locks the row of id.
func (t *Table[V]) Lock(id string) Row[V] {
	now := t.now() // under the lock, this would wait for each cache miss in turn
	hash := maphash.String(seed, id)
	s := &t.shards[int(hash%maxShards)&(len(t.shards)-1)]
	s.mu.Lock()
	if now < s.now { // overtaken, and a row's time must not run backwards
		now = t.now()
	}
	s.now = now
	return Row[V]{t, s, hash, s.clock}
}

// Now returns when the row was locked.
func (r Row[V]) Now() int64 { return r.shard.now }

// Unlock unlocks the row and brings the table back within its bound.
func (r Row[V]) Unlock() {
	now := r.Now()
	r.shard.mu.Unlock()
	if r.table.bytes.Load() > r.table.maxBytes {
		r.shrink(now)
	}
}

// Get returns the row's live entry in scope, or nil, and counts it as in use.
func (r Row[V]) Get(scope Scope) *Entry[V] {
	e := *r.shard.index.link(r.hash ^ uint64(scope))
	if e == nil || e.expires <= r.Now() {
		return nil
	}
	e.touched = r.shard.tick()
	return e
}

// Put returns the row's entry in scope, holding the zero value. It takes the
// row's ID again, so that an ID on the caller's stack can stay there.
func (r Row[V]) Put(id string, scope Scope, expires int64) *Entry[V] {
	s, hash := r.shard, r.hash^uint64(scope)
	s.tick()
	e := *s.index.link(hash)
	if e != nil {
		var zero V
		e.Value, e.touched = zero, s.clock
	} else {
		// Dropping two for each one added lets a table shrink after a flood.
		for range 2 {
			if lapsed := s.lapsed(s.now); lapsed != nil {
				r.Delete(lapsed)
			}
		}
		e = &Entry[V]{hash: hash, expires: expires, touched: s.clock, id: strings.Clone(id)}
		s.index.fit(s.len())
		*s.index.link(hash) = e
		s.byExpiry.add(e)
		s.byTouch.add(e)
	}
	r.Update(e, expires, 0)
	return e
}

// Update sets when e expires, and how many bytes its value points to.
func (r Row[V]) Update(e *Entry[V], expires int64, valueBytes int) {
	sooner := expires < e.expires
	e.expires = expires
	if sooner {
		r.shard.byExpiry.fix(e)
	}
	r.resize(e, r.table.entryBytes+len(e.id)+valueBytes)
}

// Delete removes e.
func (r Row[V]) Delete(e *Entry[V]) {
	*r.shard.index.link(e.hash) = e.next
	r.shard.byExpiry.remove(e)
	r.shard.byTouch.remove(e)
	r.shard.index.fit(r.shard.len())
	r.resize(e, 0)
}

func (r Row[V]) resize(e *Entry[V], bytes int) {
	if growth := int64(bytes - e.bytes); growth != 0 {
		e.bytes = bytes
		r.table.bytes.Add(growth)
	}
}

// tick orders the touches of a shard strictly, and those of different shards by time.
func (s *shard[V]) tick() int64 {
	s.clock = max(s.clock+1, s.now<<8)
	return s.clock
}

func (s *shard[V]) len() int { return s.byTouch.Len() }

func (s *shard[V]) lapsed(now int64) *Entry[V] {
	if s.len() > 0 {
		if e := s.byExpiry.first(); e.expires <= now {
			return e
		}
	}
	return nil
}
