// Package batch sends concurrent calls to one server together, and gives up on
// them when that server falls silent.
//
// A call that finds the line free leaves at once. Calls that arrive while it is
// busy leave together as soon as it is free. No timer holds a call back.
package batch

import (
	"context"
	"fmt"
	"runtime"
	"slices"
	"sync"
	"time"
)

const (
	// A batch is capped so that it holds a single-threaded server only briefly.
	// The cap starts low and doubles while the server takes full batches in its
	// stride, so that a slow one at work is not taken for a silent one.
	minItems  = 32
	maxItems  = 128
	maxWeight = 4096

	// Two batches in flight keep both ends working. A distant server gets up to one
	// for each spacing of its round trip, so that a call seldom queues for longer.
	// They are added one by one, and only while they do not queue at the server.
	minFlights = 2
	maxFlights = 16
	spacing    = 100 * time.Microsecond
)

// A Server is what the lines to one server share. Set its fields before the first call.
type Server struct {
	// Timeout is how long the server may stay silent.
	Timeout time.Duration

	// Down is told that the server is down, before any caller is.
	Down func(cause error)

	mu        sync.Mutex // guards the lines too
	lastHeard time.Time
	flights   int           // how many batches a line may have in flight, or 0 at first
	roundTrip time.Duration // close to the shortest of late
	slowest   time.Duration // close to the longest of late
}

// A Line is a queue of calls that may travel together. Set its fields before the
// first call. It is safe for concurrent use, and runs no goroutine while idle.
type Line[T any] struct {
	*Server

	// Send delivers a batch and records each outcome in its item. If it takes
	// several round trips, it calls heard after each. An error means that the
	// server is down. ctx ends when nobody is waiting for the batch any more.
	Send func(ctx context.Context, items []*T, heard func()) error

	queued   []*batch[T] // oldest first
	flying   []*batch[T] // in the order sent
	starting int         // senders that have yet to take a batch
	maxItems int         // the cap so far, or 0 at first
	watching bool        // the watchdog timer is set
}

type batch[T any] struct {
	items  []*T // nil where the caller gave up before the batch left
	weight int

	sent    time.Time // zero while queued
	silence time.Time // when the server last showed progress towards this batch
	cancel  context.CancelFunc

	err  error
	done chan struct{}
}

// Do sends item and waits for it. After an error, Send may still be using the
// item, so the caller must leave it alone.
func (l *Line[T]) Do(ctx context.Context, item *T, weight int) error {
	l.mu.Lock()
	b := l.batchWithRoom(weight)
	position := len(b.items)
	b.items = append(b.items, item)
	b.weight += weight
	l.startSenders()
	l.mu.Unlock()

	if ctx.Done() == nil {
		<-b.done
		return b.err
	}
	select {
	case <-b.done:
		return b.err
	case <-ctx.Done():
		l.mu.Lock()
		defer l.mu.Unlock()
		if b.sent.IsZero() {
			b.items[position] = nil
		}
		return ctx.Err()
	}
}

func (l *Line[T]) batchWithRoom(weight int) *batch[T] {
	if n := len(l.queued); n > 0 {
		if b := l.queued[n-1]; len(b.items) < max(l.maxItems, minItems) && b.weight+weight <= maxWeight {
			return b
		}
	}
	b := &batch[T]{done: make(chan struct{})}
	l.queued = append(l.queued, b)
	return b
}

// startSenders starts a sender for each batch that may leave and has none.
func (l *Line[T]) startSenders() {
	room := max(l.flights, minFlights)
	for l.starting < len(l.queued) && l.starting+len(l.flying) < room {
		l.starting++
		go l.fly(len(l.flying) > 0)
	}
}

// fly sends the oldest batch.
func (l *Line[T]) fly(busy bool) {
	growStack(0)
	if busy {
		runtime.Gosched() // callers that are ready to run join this batch
	}
	if ctx, b := l.launch(); b != nil {
		l.land(b, l.Send(ctx, b.items, func() {
			l.mu.Lock()
			defer l.mu.Unlock()
			l.heard(b)
		}))
	}
}

// growStack gives a new sender its whole stack at once. Left to grow deep inside a
// client, it would be copied several times, for a tenth of a lone call's work.
//
//go:noinline
func growStack(i int) byte {
	var frame [8 << 10]byte
	return frame[i]
}

func (l *Line[T]) launch() (context.Context, *batch[T]) {
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.starting--; len(l.queued) == 0 {
		return nil, nil
	}
	b := l.queued[0]
	l.queued = slices.Delete(l.queued, 0, 1)
	if b.items = slices.DeleteFunc(b.items, func(item *T) bool { return item == nil }); len(b.items) == 0 {
		l.startSenders()
		return nil, nil
	}
	l.flying = append(l.flying, b)

	var ctx context.Context
	ctx, b.cancel = context.WithCancel(context.Background()) //nolint:gosec // finish calls it.
	b.sent = time.Now()
	b.silence = b.sent
	if !l.watching {
		l.watching = true
		time.AfterFunc(l.Timeout, l.watch)
	}
	return ctx, b
}

// heard restarts the timeout of b and of the batches that have been waiting
// behind it. It returns b's position, or -1 if b has been given up.
func (l *Line[T]) heard(b *batch[T]) int {
	position := slices.Index(l.flying, b)
	if position >= 0 {
		l.lastHeard = time.Now()
		for _, later := range l.flying[position:] {
			later.silence = l.lastHeard
		}
	}
	return position
}

// land answers the callers of b.
func (l *Line[T]) land(b *batch[T], err error) {
	l.mu.Lock()
	position := l.heard(b)
	if position < 0 {
		l.mu.Unlock()
		return
	}
	l.flying = slices.Delete(l.flying, position, position+1)
	var stranded []*batch[T]
	if err != nil {
		stranded, l.queued = l.queued, nil
	} else {
		l.learn(len(b.items), l.lastHeard.Sub(b.sent))
	}
	l.startSenders()
	l.mu.Unlock()

	if err != nil {
		l.Down(err)
	}
	finish(err, stranded...)
	finish(nil, b)
}

// learn adjusts the number and the size of batches to how long one took.
func (l *Line[T]) learn(items int, took time.Duration) {
	if l.roundTrip == 0 || took < l.roundTrip {
		l.roundTrip = took
	}
	l.slowest = max(took, l.slowest-l.slowest/8)
	excess := took - l.roundTrip
	if excess < l.Timeout/32 {
		l.maxItems = min(max(l.maxItems, 2*items), maxItems)
	}
	step := -1
	if excess < max(l.Timeout/32, l.roundTrip/2) {
		step = 1
	}
	l.flights = min(max(l.flights, minFlights)+step, int(l.roundTrip/spacing), maxFlights)
	// Creep up slowly: a long trip is more often a full batch than a far server.
	l.roundTrip += min(excess, l.roundTrip) / 1024
}

// watch is the line's one watchdog, which is cheaper than a timer for each batch.
func (l *Line[T]) watch() {
	// In a process short of CPU a reply may lie unread, which is not the server's
	// silence. A sender needs a few turns, so see how long one takes to come.
	fired := time.Now()
	runtime.Gosched()
	l.mu.Lock()
	now := time.Now()
	patience := l.Timeout + 3*now.Sub(fired)
	var lost []*batch[T]
	down := false
	for l.watching = false; len(l.flying) > 0 && !l.watching; {
		waited := now.Sub(l.flying[0].silence)
		untilDown := patience - min(waited, now.Sub(l.lastHeard))
		// If other batches get through, and much faster, only this connection is stuck.
		untilStuck := patience + 4*l.slowest - waited
		switch {
		case untilDown <= 0:
			down, lost = true, slices.Concat(lost, l.flying, l.queued)
			l.flying, l.queued = nil, nil
		case untilStuck <= 0:
			lost = append(lost, l.flying[0])
			l.flying = slices.Delete(l.flying, 0, 1)
		default:
			l.watching = true
			time.AfterFunc(min(untilDown, untilStuck), l.watch)
		}
	}
	l.startSenders()
	l.mu.Unlock()

	err := fmt.Errorf("no answer within %v", l.Timeout)
	if down {
		l.Down(err)
	}
	finish(err, lost...)
}

func finish[T any](err error, batches ...*batch[T]) {
	for _, b := range batches {
		b.err = err
		close(b.done)
		if b.cancel != nil {
			b.cancel()
		}
	}
}
