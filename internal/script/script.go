// Package script runs Lua scripts on Redis in batches, each call at most once
// and within a timeout, whatever the client's own settings.
package script

import (
	"context"
	"crypto/sha1" //nolint:gosec // Redis names a script by its SHA-1.
	"encoding/hex"
	"errors"
	"math/rand/v2"
	"slices"
	"sync/atomic"

	"github.com/redis/go-redis/v9"
)

// A Script serves any number of calls in one run. KEYS holds the keys of each
// call in turn. ARGV[1] is the first of as many fresh serial numbers as the calls
// weigh. After it, each series of calls with equal arguments has its length and
// then those arguments. The reply is a flat list with the same number of integers
// for each key.
type Script struct {
	source, sha any // strings, boxed once
	replyWidth  int
}

// New returns a script that replies with replyWidth integers for each key.
func New(source string, replyWidth int) *Script {
	sum := sha1.Sum([]byte(source)) //nolint:gosec // See the import.
	return &Script{source, hex.EncodeToString(sum[:]), replyWidth}
}

// A Call is one atomic use of a script.
type Call struct {
	Script *Script
	Keys   []string // at least one, all with the same {hash tag}
	Args   []any    // of comparable types
	Weight int      // how many elements it may write; at least one for each key

	reply []int64
	err   error
}

// Serial numbers count up, so that a process does not soon repeat even their last
// digits, from a random start, so that processes differ.
var (
	firstSerial  = rand.Int64N(1e12) //nolint:gosec // It is no secret.
	serialsTaken atomic.Int64
)

var errShortReply = errors.New("the script's reply is too short")

// A command is one run of a script.
type command struct {
	*redis.IntSliceCmd
	calls []*Call
}

// NoRetry stops go-redis from sending the command again after a lost reply.
func (*command) NoRetry() bool { return true }

// newCommand runs calls, which all have the same script, together.
func newCommand(ctx context.Context, calls []*Call, withSource bool) *command {
	const header = 3
	first := calls[0]
	args := make([]any, header, header+len(calls)*len(first.Keys)+2+len(first.Args))
	var weight int64
	for _, call := range calls {
		weight += int64(call.Weight)
		for _, key := range call.Keys {
			args = append(args, key)
		}
	}
	args[0], args[1], args[2] = "evalsha", first.Script.sha, len(args)-header
	if withSource {
		args[0], args[1] = "eval", first.Script.source
	}

	args = append(args, firstSerial+serialsTaken.Add(weight)-weight)
	for rest := calls; len(rest) > 0; {
		n := 1
		for n < len(rest) && slices.Equal(rest[n].Args, rest[0].Args) {
			n++
		}
		args = append(append(args, n), rest[0].Args...)
		rest = rest[n:]
	}

	cmd := redis.NewIntSliceCmd(ctx, args...)
	cmd.SetFirstKeyPos(header)
	return &command{cmd, calls}
}

// deliver hands each call its part of the reply, or the command's error.
func (c *command) deliver() {
	reply, err := c.Result()
	for _, call := range c.calls {
		width := len(call.Keys) * call.Script.replyWidth
		if call.err = err; err == nil && len(reply) < width {
			call.err = errShortReply
		} else if err == nil {
			call.reply, reply = reply[:width], reply[width:]
		}
	}
}
