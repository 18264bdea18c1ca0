package table

// An index finds entries by hash, in a power-of-two number of chains. A lookup
// misses the cache less often than in a Go map, and endless churn can't grow it.
type index[V any] []*Entry[V]

// link returns the pointer to the entry with that hash, or the nil one that ends its chain.
func (x index[V]) link(hash uint64) **Entry[V] {
	link := &x[int(hash>>33)&(len(x)-1)] // the low bits have picked the shard
	for *link != nil && (*link).hash != hash {
		link = &(*link).next
	}
	return link
}

// fit resizes the index, if it must, to have 2 to 8 chains for each of count entries.
func (x *index[V]) fit(count int) {
	old := *x
	switch {
	case 2*count > len(old):
		*x = make(index[V], 2*len(old))
	case 8*count < len(old) && len(old) > 64:
		*x = make(index[V], len(old)/2)
	default:
		return
	}
	for _, moved := range old {
		for moved != nil {
			*x.link(moved.hash) = moved
			moved.next, moved = nil, moved.next
		}
	}
}
