package script

import (
	"context"
	"crypto/rand"
	"time"

	"github.com/redis/go-redis/v9"
)

const (
	sharingCheckKeys  = 32
	sharingCheckEvery = time.Minute
)

// sharing is the outcome of the last check on whether unrelated keys may share
// one run of a script.
type sharing struct {
	safe    bool
	checked time.Time
}

const writeAll = `for _, key in ipairs(KEYS) do redis.call('SET', key, '1', 'EX', '10') end return 1`

// canShare reports whether one server holds every key. A plain client may face
// a sharded service, which refuses a script with unrelated keys or, worse, runs
// it on the shard of the first. So keys are written together and read back apart.
func (n *node) canShare(ctx context.Context, heard func()) bool {
	if n.cluster != nil || n.ring != nil {
		return false
	}
	if last := n.sharing.Load(); last != nil && time.Since(last.checked) < sharingCheckEvery {
		return last.safe
	}

	keys := make([]string, sharingCheckKeys)
	for i := range keys {
		keys[i] = n.Prefix + "{" + rand.Text() + "}"
	}
	safe := false
	if n.Client.Eval(ctx, writeAll, keys).Err() == nil {
		heard()
		_, err := n.Client.Pipelined(ctx, func(pipe redis.Pipeliner) error {
			for _, key := range keys {
				pipe.Get(ctx, key)
			}
			return nil
		})
		if safe = err == nil; safe || isReply(err) {
			heard()
			if n.Client.Del(ctx, keys...).Err() == nil {
				heard()
			}
		}
	}
	// A check that was given up says nothing about the server.
	return ctx.Err() == nil && n.recordSharing(safe)
}

func (n *node) recordSharing(safe bool) bool {
	n.sharing.Store(&sharing{safe, time.Now()})
	return safe
}
