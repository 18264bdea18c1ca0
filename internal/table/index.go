package table

// An index finds entries by hash, in a power-of-two number of chains. A lookup
// misses the cache less often than in a Go map, and endless churn can't grow it.
type index[V any] []*Entry[V]

// link returns the pointer to the entry with that hash, or the nil one that ends its chain.
func (x index[V]) link(hash uint64) **Entry[V] {
	link := &x[hash>>32&uint64(len(x)-1)] // the low bits have picked the shard
	for *link != nil && (*link).hash != hash {
		link = &(*link).next
	}
	return link
}

// add adds e to an index that holds count other entries.
func (x *index[V]) add(e *Entry[V], count int) {
	if old := *x; 2*count > len(old) {
		*x = make(index[V], 2*len(old))
		for _, moved := range old {
			for moved != nil {
				*x.link(moved.hash) = moved
				moved.next, moved = nil, moved.next
			}
		}
	}
	*x.link(e.hash) = e
}
