package table

import (
	"container/heap"
	"slices"
)

// An order is a field of Entry that a heap sorts by.
type order int

const (
	byExpiry order = iota
	byTouch
)

// A rank is an entry in a heap, with the value that put it there.
type rank[V any] struct {
	value int64
	entry *Entry[V]
}

// A lazyHeap finds the entry with the least value of one field. That field may
// grow without the heap being told, which keeps heap work off the path of a
// lookup: a stale entry is moved when it comes to the top.
type lazyHeap[V any] struct {
	order order
	ranks []rank[V]
}

func (h *lazyHeap[V]) value(e *Entry[V]) int64 {
	if h.order == byTouch {
		return e.touched
	}
	return e.expires
}

func (h *lazyHeap[V]) first() *Entry[V] {
	for h.ranks[0].value != h.value(h.ranks[0].entry) {
		h.fix(h.ranks[0].entry)
	}
	return h.ranks[0].entry
}

func (h *lazyHeap[V]) add(e *Entry[V])    { heap.Push(h, e) }
func (h *lazyHeap[V]) remove(e *Entry[V]) { heap.Remove(h, int(e.places[h.order])) }

func (h *lazyHeap[V]) fix(e *Entry[V]) {
	place := int(e.places[h.order])
	h.ranks[place].value = h.value(e)
	heap.Fix(h, place)
}

func (h *lazyHeap[V]) set(place int, r rank[V]) {
	h.ranks[place], r.entry.places[h.order] = r, int32(place) //nolint:gosec // 2^31 entries would take 30 TB.
}

// The rest is heap.Interface.

func (h *lazyHeap[V]) Len() int           { return len(h.ranks) }
func (h *lazyHeap[V]) Less(i, j int) bool { return h.ranks[i].value < h.ranks[j].value }

func (h *lazyHeap[V]) Swap(i, j int) {
	a, b := h.ranks[i], h.ranks[j]
	h.set(i, b)
	h.set(j, a)
}

func (h *lazyHeap[V]) Push(entry any) {
	e := entry.(*Entry[V])
	h.ranks = append(h.ranks, rank[V]{})
	h.set(len(h.ranks)-1, rank[V]{h.value(e), e})
}

func (h *lazyHeap[V]) Pop() any {
	last := len(h.ranks) - 1
	h.ranks[last] = rank[V]{}
	if h.ranks = h.ranks[:last]; cap(h.ranks) > 2*last+64 {
		h.ranks = slices.Clone(h.ranks)
	}
	return nil
}
