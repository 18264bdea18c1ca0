package script

import (
	"context"
	"errors"
	"net"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/redis/go-redis/v9"

	"github.com/ratelimit/ratelimit/internal/batch"
	"github.com/ratelimit/ratelimit/internal/breaker"
)

const (
	maxRounds     = 4
	migrationWait = 10 * time.Millisecond
)

// A node is one Redis server. Its calls still go through the user's client,
// which follows redirections and failovers and runs the user's hooks.
type node struct {
	*Runner
	addr      string // empty for Runner.whole
	breaker   breaker.Breaker
	server    batch.Server
	lines     sync.Map // *Script to *batch.Line[Call]
	sharing   atomic.Pointer[sharing]
	failedKey atomic.Pointer[string] // the last one tried while the node was down
	connLost  atomic.Bool            // the last batch lost its connection
}

func (r *Runner) newNode(addr string) *node {
	n := &node{Runner: r, addr: addr}
	n.breaker.Timeout, n.breaker.Changed = r.Timeout, n.changed
	n.server.Timeout, n.server.Down = r.Timeout, n.breaker.Trip
	return n
}

func (n *node) newLine(send func(context.Context, []*Call, func()) error) *batch.Line[Call] {
	return &batch.Line[Call]{Server: &n.server, Send: send}
}

func (n *node) lineFor(s *Script) *batch.Line[Call] {
	line, known := n.lines.Load(s)
	if !known {
		line, _ = n.lines.LoadOrStore(s, n.newLine(n.send))
	}
	return line.(*batch.Line[Call])
}

func (n *node) run(ctx context.Context, line *batch.Line[Call], call *Call) ([]int64, error) {
	if n.breaker.Down() {
		n.failedKey.Store(&call.Keys[0])
		if err := n.breaker.Check(ctx, n.probe(call.Keys[0])); err != nil {
			return nil, err
		}
	}
	if err := line.Do(ctx, call, call.Weight); err != nil {
		if ctx.Err() == nil && !n.breaker.Down() { // one connection is stuck
			n.Warn(err)
		}
		return nil, err
	}
	return call.reply, call.err
}

// send delivers a batch, and returns an error if the node is down.
func (n *node) send(ctx context.Context, calls []*Call, heard func()) error {
	n.deliver(ctx, calls, len(calls) > 1 && n.canShare(ctx, heard), heard)

	var failure, lost error
	for _, call := range calls {
		switch err := call.err; {
		case err == nil:
		case isLimited(err):
			failure = err
		case isReply(err) || isDial(err):
			return err
		default:
			failure, lost = err, err
		}
	}
	// One lost connection is no outage: a proxy may just have closed it.
	if n.connLost.Swap(lost != nil) && lost != nil {
		return lost
	}
	if failure != nil && ctx.Err() == nil {
		n.Warn(failure)
	}
	return nil
}

// deliver runs calls, and repeats only those that Redis says it did not run.
func (n *node) deliver(ctx context.Context, calls []*Call, share bool, heard func()) {
	withSource := false
	for range maxRounds {
		var again []*Call
		migrating := false
		for _, cmd := range n.exec(ctx, calls, share, withSource) {
			cmd.deliver()
			switch err := cmd.Err(); {
			case err == nil:
				continue
			case redis.HasErrorPrefix(err, "NOSCRIPT"):
				withSource = true
			case redis.HasErrorPrefix(err, "CROSSSLOT") && share:
				share = n.recordSharing(false)
			case redis.IsTryAgainError(err):
				migrating = true
			default:
				continue
			}
			again = append(again, cmd.calls...)
		}
		if calls = again; len(calls) == 0 {
			return
		}
		heard()
		if migrating {
			time.Sleep(migrationWait)
		}
	}
}

// exec makes one round trip: one command if calls may share it, else one each.
func (n *node) exec(ctx context.Context, calls []*Call, share, withSource bool) []*command {
	if share || len(calls) == 1 {
		cmd := newCommand(ctx, calls, withSource)
		cmd.SetErr(n.Client.Process(ctx, cmd))
		return []*command{cmd}
	}
	cmds := make([]*command, len(calls))
	pipe := n.Client.Pipeline()
	for i := range calls {
		cmds[i] = newCommand(ctx, calls[i:i+1], withSource)
		_ = pipe.Process(ctx, cmds[i]) // only queues it
	}
	_, _ = pipe.Exec(ctx) // each command holds its own error
	return cmds
}

// The probe writes, because a server that is full or demoted still answers PING.
var probeScript = New(`
redis.call('SET', KEYS[1], redis.call('TIME')[1], 'EX', '10')
return {redis.call('DEL', KEYS[1])}`, 1)

// probe returns a test of whichever server holds key by then.
func (n *node) probe(key string) func(context.Context) error {
	return func(ctx context.Context) error {
		n.reloadSlots()
		call := &Call{Script: probeScript, Keys: []string{key + ":probe"}}
		n.exec(ctx, []*Call{call}, false, true)[0].deliver()
		return call.err
	}
}

// reloadSlots makes a cluster client look for a failover in the background,
// which it does not do by itself when a node falls silent.
func (n *node) reloadSlots() {
	if n.cluster != nil {
		n.cluster.ReloadState(context.Background())
	}
}

func (n *node) changed(cause error) {
	logger := n.Logger()
	if n.addr != "" {
		logger = logger.With("node", n.addr)
	}
	if cause != nil {
		logger.Error("ratelimit: Redis is down", "cause", cause)
		return
	}
	n.sharing.Store(nil) // another server may be answering now
	n.connLost.Store(false)
	logger.Info("ratelimit: Redis is back")
}

// isLimited reports whether err spares other calls: it concerns where one call's
// keys are, or a command that the ACL denies to one script.
func isLimited(err error) bool {
	return slices.ContainsFunc([]string{
		"TRYAGAIN", "MOVED", "ASK", "CROSSSLOT",
		"The user executing the script", "ACL failure in script", // before and since Redis 7.2
	}, func(prefix string) bool { return redis.HasErrorPrefix(err, prefix) })
}

// isReply reports whether err came from the server.
func isReply(err error) bool {
	_, ok := errors.AsType[redis.Error](err)
	return ok
}

func isDial(err error) bool {
	op, ok := errors.AsType[*net.OpError](err)
	return ok && op.Op == "dial"
}
