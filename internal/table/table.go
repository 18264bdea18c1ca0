// Package table is a concurrent map of expiring values, bounded in bytes.
//
// Lapsed entries go first, then those that have been idle longest. All work is
// done by the calls that add entries, so a table runs no goroutine.
package table

import (
	"hash/maphash"
	"reflect"
	"strings"
	"sync"
	"sync/atomic"
)

const (
	maxShards = 64

	// A small table has few shards, because idleness is compared within one.
	minShardBytes = 1 << 20

	// indexBytes is an entry's share of the map and of both heaps, at their emptiest.
	indexBytes = 128
)

var seed = maphash.MakeSeed()

// A Scope tells apart the entries of one ID.
type Scope struct {
	name string
	hash uint64
}

// NewScope returns the scope of that name.
func NewScope(name string) Scope { return Scope{name, maphash.String(seed, name)} }

// An Entry holds a value until it expires. Times are in the caller's own unit.
type Entry[V any] struct {
	Value V

	expires   int64
	id, scope string
	touched   int64
	hash      uint64
	bytes     int
	ranks     [2]rank // in the shard's two heaps
}

// ID returns the table's own copy of the entry's ID.
func (e *Entry[V]) ID() string { return e.id }

// A Table is safe for concurrent use.
type Table[V any] struct {
	shards     []shard[V]
	maxBytes   int64
	entryBytes int
	_          [64]byte // keeps writes to bytes off the cache line that every call reads
	bytes      atomic.Int64
}

type shard[V any] struct {
	mu       sync.Mutex
	clock    int64 // counts touches
	entries  map[uint64]*Entry[V]
	bytes    int64
	byExpiry lazyHeap[V]
	byTouch  lazyHeap[V]
	_        [32]byte // fills two cache lines
}

// New returns a table that holds about maxBytes.
func New[V any](maxBytes int) *Table[V] {
	shards := 1
	for shards < maxShards && 2*shards*minShardBytes <= maxBytes {
		shards *= 2
	}
	t := &Table[V]{
		shards:     make([]shard[V], shards),
		maxBytes:   int64(maxBytes),
		entryBytes: int(reflect.TypeFor[Entry[V]]().Size()) + indexBytes,
	}
	for i := range t.shards {
		t.shards[i].entries = make(map[uint64]*Entry[V])
		t.shards[i].byTouch.order = byTouch
	}
	return t
}

// Empty reports whether the table has no entries, without taking a lock.
func (t *Table[V]) Empty() bool { return t.bytes.Load() == 0 }

// A Row is all the entries of one ID, locked together. Its methods take the ID
// again, so that an ID on the caller's stack can stay there.
type Row[V any] struct {
	table *Table[V]
	shard *shard[V]
	hash  uint64
}

// Lock locks the row of id.
func (t *Table[V]) Lock(id string) Row[V] {
	hash := maphash.String(seed, id)
	s := &t.shards[hash&uint64(len(t.shards)-1)]
	s.mu.Lock()
	return Row[V]{t, s, hash}
}

// Unlock unlocks the row and brings the table back within its bound.
func (r Row[V]) Unlock(now int64) {
	r.shard.mu.Unlock()
	if r.table.bytes.Load() > r.table.maxBytes {
		r.table.shrink(r.hash, now)
	}
}

// Get returns the live entry of id in scope, or nil, and counts it as in use.
func (r Row[V]) Get(id string, scope Scope, now int64) *Entry[V] {
	e := r.shard.entries[r.hash^scope.hash]
	if e == nil || e.expires <= now || e.id != id || e.scope != scope.name {
		return nil
	}
	r.shard.clock++
	e.touched = r.shard.clock
	return e
}

// Add returns a live entry of id in scope that holds the zero value.
func (r Row[V]) Add(id string, scope Scope, now, expires int64) *Entry[V] {
	s, hash := r.shard, r.hash^scope.hash
	s.clock++
	if e := s.entries[hash]; e != nil {
		if e.id == id && e.scope == scope.name {
			var zero V
			e.Value, e.touched = zero, s.clock
			r.Update(e, expires, 0)
			return e
		}
		r.Delete(e)
	}
	// Dropping two for each one added lets a table shrink after a flood.
	for range 2 {
		if lapsed := s.lapsed(now); lapsed != nil {
			r.Delete(lapsed)
		}
	}
	e := &Entry[V]{expires: expires, id: strings.Clone(id), scope: scope.name, touched: s.clock, hash: hash}
	s.entries[hash] = e
	s.byExpiry.add(e)
	s.byTouch.add(e)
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
	r.resize(e, r.table.entryBytes+len(e.id)+len(e.scope)+valueBytes)
}

// Delete removes e.
func (r Row[V]) Delete(e *Entry[V]) {
	delete(r.shard.entries, e.hash)
	r.shard.byExpiry.remove(e)
	r.shard.byTouch.remove(e)
	r.resize(e, 0)
}

func (r Row[V]) resize(e *Entry[V], bytes int) {
	if growth := int64(bytes - e.bytes); growth != 0 {
		e.bytes = bytes
		r.shard.bytes += growth
		r.table.bytes.Add(growth)
	}
}

func (s *shard[V]) lapsed(now int64) *Entry[V] {
	if len(s.entries) > 0 {
		if e := s.byExpiry.first(); e.expires <= now {
			return e
		}
	}
	return nil
}

// shrink evicts from the shards that hold more than their share, starting with
// that of hash. A shard keeps its last entry even if that alone is too large:
// forgetting it would leave its key unlimited.
func (t *Table[V]) shrink(hash uint64, now int64) {
	count := uint64(len(t.shards))
	share := t.maxBytes / int64(count)
	for i := uint64(0); i < count && t.bytes.Load() > t.maxBytes; i++ {
		s := &t.shards[(hash+i)&(count-1)]
		s.mu.Lock()
		for s.bytes > share && len(s.entries) > 1 && t.bytes.Load() > t.maxBytes {
			victim := s.lapsed(now)
			if victim == nil {
				victim = s.byTouch.first()
			}
			Row[V]{table: t, shard: s}.Delete(victim)
		}
		s.mu.Unlock()
	}
}
