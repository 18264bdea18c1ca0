package script

import (
	"context"
	"errors"
	"log/slog"
	"sync"
	"sync/atomic"
	"time"

	"github.com/redis/go-redis/v9"

	"github.com/ratelimit/ratelimit/internal/batch"
)

// These are matched by their methods, so that a type that embeds one counts too.
type (
	clusterClient interface {
		MasterForKey(ctx context.Context, key string) (*redis.Client, error)
		ReloadState(ctx context.Context)
	}
	ringClient interface {
		GetShardClientForKey(key string) (*redis.Client, error)
	}
)

// Config is what a Runner works with.
type Config struct {
	Client  redis.UniversalClient
	Prefix  string        // of the keys that the runner writes for its own checks
	Timeout time.Duration // how long a node may stay silent
	Logger  func() *slog.Logger
}

// A Runner sends each call to the node that holds its keys. It is safe for
// concurrent use, and runs no goroutine while idle.
type Runner struct {
	Config
	cluster clusterClient // nil unless Client is one
	ring    ringClient    // nil unless Client is one

	// whole stands for all of Redis: always behind a plain client, and behind a
	// cluster client until that has learnt its slots.
	whole      *node
	slotLine   *batch.Line[Call]
	slotsKnown atomic.Bool
	nodes      sync.Map // address to *node

	warningsResume atomic.Int64 // Unix nanoseconds
}

// NewRunner returns a Runner. It does no I/O.
func NewRunner(config Config) *Runner {
	r := &Runner{Config: config}
	r.cluster, _ = config.Client.(clusterClient)
	r.ring, _ = config.Client.(ringClient)
	r.whole = r.newNode("")
	r.slotLine = r.whole.newLine(r.loadSlots)
	return r
}

// Run runs call and returns its part of the reply. After an error the call may
// have run or not, and must not be used again.
func (r *Runner) Run(ctx context.Context, call *Call) ([]int64, error) {
	n, err := r.nodeFor(ctx, call.Keys[0])
	if err != nil {
		return nil, err
	}
	return n.run(ctx, n.lineFor(call.Script), call)
}

func (r *Runner) nodeFor(ctx context.Context, key string) (*node, error) {
	var owner *redis.Client
	var err error
	switch {
	case r.cluster != nil:
		if !r.slotsKnown.Load() {
			if _, err := r.whole.run(ctx, r.slotLine, &Call{Keys: []string{key}}); err != nil {
				return nil, err
			}
		}
		owner, err = r.cluster.MasterForKey(ctx, key)
	case r.ring != nil:
		owner, err = r.ring.GetShardClientForKey(key)
	default:
		return r.whole, nil
	}
	if err != nil {
		r.Warn(err)
		return nil, err
	}
	addr := owner.Options().Addr
	n, known := r.nodes.Load(addr)
	if !known {
		if n, known = r.nodes.LoadOrStore(addr, r.newNode(addr)); !known {
			r.nodes.Range(probeIfReplaced)
		}
	}
	return n.(*node), nil
}

// probeIfReplaced ends the outage of a node whose keys a new one has taken over,
// since no call will come to do so.
func probeIfReplaced(_, value any) bool {
	n := value.(*node)
	if key := n.failedKey.Load(); key != nil && n.breaker.Down() {
		n.breaker.Probe(n.probe(*key))
	}
	return true
}

// loadSlots makes a cluster client learn its slots. It runs on a line because
// the first MasterForKey can block past any deadline.
func (r *Runner) loadSlots(ctx context.Context, calls []*Call, _ func()) error {
	_, err := r.cluster.MasterForKey(ctx, calls[0].Keys[0])
	if err == nil || errors.Is(err, redis.ErrClusterTopologyUnhealthy) {
		r.slotsKnown.Store(true)
		return nil
	}
	for _, call := range calls {
		call.err = err
	}
	return err
}

// Warn logs a failure that is not a whole node's, at most once in ten seconds.
func (r *Runner) Warn(cause error) {
	now, resume := time.Now(), r.warningsResume.Load()
	if now.UnixNano() >= resume && r.warningsResume.CompareAndSwap(resume, now.Add(10*time.Second).UnixNano()) {
		r.Logger().Warn("ratelimit: a call to Redis failed", "cause", cause)
	}
}
