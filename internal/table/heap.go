package table

import "container/heap"

// An order is a field of Entry that a heap sorts by.
type order int

const (
	byExpiry order = iota
	byTouch
)

// A rank is an entry's place in a heap, and the value that put it there.
type rank struct {
	value int64
	index int
}

// A lazyHeap finds the entry with the least value of one field. That field may
// grow without the heap being told, which keeps heap work off the path of a
// lookup: a stale entry is moved when it comes to the top.
type lazyHeap[V any] struct {
	order   order
	entries []*Entry[V]
}

func (h *lazyHeap[V]) value(e *Entry[V]) int64 {
	if h.order == byTouch {
		return e.touched
	}
	return e.expires
}

func (h *lazyHeap[V]) first() *Entry[V] {
	for {
		e := h.entries[0]
		if e.ranks[h.order].value == h.value(e) {
			return e
		}
		h.fix(e)
	}
}

func (h *lazyHeap[V]) add(e *Entry[V]) {
	e.ranks[h.order] = rank{h.value(e), len(h.entries)}
	heap.Push(h, e)
}

func (h *lazyHeap[V]) fix(e *Entry[V]) {
	e.ranks[h.order].value = h.value(e)
	heap.Fix(h, e.ranks[h.order].index)
}

func (h *lazyHeap[V]) remove(e *Entry[V]) { heap.Remove(h, e.ranks[h.order].index) }

// The rest is heap.Interface.

func (h *lazyHeap[V]) Len() int { return len(h.entries) }

func (h *lazyHeap[V]) Less(i, j int) bool {
	return h.entries[i].ranks[h.order].value < h.entries[j].ranks[h.order].value
}

func (h *lazyHeap[V]) Swap(i, j int) {
	h.entries[i], h.entries[j] = h.entries[j], h.entries[i]
	h.entries[i].ranks[h.order].index, h.entries[j].ranks[h.order].index = i, j
}

func (h *lazyHeap[V]) Push(e any) { h.entries = append(h.entries, e.(*Entry[V])) }

func (h *lazyHeap[V]) Pop() any {
	last := len(h.entries) - 1
	h.entries[last] = nil
	h.entries = h.entries[:last]
	return nil
}
