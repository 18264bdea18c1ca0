package ratelimit

import (
	"context"
	"fmt"
	"slices"

	"github.com/ratelimit/ratelimit/internal/script"
)

// redisKeys returns the key of each rate. The ID is the hash tag, so that a
// client's keys share a cluster slot and different clients spread. It comes before
// the name, which may hold braces of its own.
func (l *limiter) redisKeys(id string) []string {
	keys := make([]string, len(l.rules))
	for i := range keys {
		keys[i] = l.store.prefix + "{" + id + "}" + l.rules[i].suffix
	}
	return keys
}

// run makes one atomic call. Its error is that of ctx, or holds ErrUnavailable.
func (l *limiter) run(ctx context.Context, s *script.Script, keys []string, args []any, cost int) ([]int64, error) {
	call := &script.Call{Script: s, Keys: keys, Args: args, Weight: len(keys)}
	if l.program.storesEachUnit {
		call.Weight *= max(cost, 1)
	}
	reply, err := l.store.redis.Run(ctx, call)
	if err != nil {
		if ctx.Err() != nil {
			return nil, ctx.Err()
		}
		return nil, fmt.Errorf("%w: %w", ErrUnavailable, err)
	}
	return reply, nil
}

// decideInRedis charges n, or for 0 only looks. It names the key even if it fails.
func (l *limiter) decideInRedis(ctx context.Context, id string, n int, outcomes []outcome) (source, error) {
	keys := l.redisKeys(id)
	from := source{id: keys[0][len(l.store.prefix+"{"):][:len(id)]}
	args := l.unitArgs
	if n != 1 {
		args = decideArgs(outcomes, n > 0)
	}
	reply, err := l.run(ctx, l.program.decideLua, keys, args, n)
	if err != nil {
		return from, err
	}

	width := l.program.replyWidth
	for i := range outcomes {
		var f [5]int64
		copy(f[:], reply[i*width:][:width])
		if f[0] < 0 {
			err := fmt.Errorf("the key %q holds something other than a count", keys[i])
			l.store.redis.Warn(err)
			return from, fmt.Errorf("%w: %w", ErrUnavailable, err)
		}
		outcomes[i].seen, outcomes[i].stamp = reading{used: f[0], left: f[1], extra: f[4]}, stamp{tag: f[2], at: f[3]}
	}
	if l.judge(outcomes, n > 0) {
		from.charged = inRedis
	}
	return from, nil
}

func decideArgs(outcomes []outcome, charging bool) []any {
	args := append(make([]any, 0, 2+4*len(outcomes)), len(outcomes), charging)
	for _, o := range outcomes {
		args = o.claim.appendTo(args)
	}
	return args
}

func (c claim) appendTo(args []any) []any { return append(args, c.limit, c.window, c.cost, c.part) }

func (l *limiter) refundInRedis(ctx context.Context, id string, cost int, outcomes []outcome) (returned bool, err error) {
	args := append(make([]any, 0, 1+9*len(outcomes)), len(outcomes))
	for _, o := range outcomes {
		args = append(o.claim.appendTo(args), o.seen.used, o.seen.left, o.stamp.tag, o.stamp.at, o.seen.extra)
	}
	reply, err := l.run(ctx, l.program.refundLua, l.redisKeys(id), args, cost)
	return slices.Contains(reply, 1), err
}

var resetLua = script.New(`
local reply = {}
for i, key in ipairs(KEYS) do reply[i] = redis.call('UNLINK', key) end
return reply`, 1)

func (l *limiter) resetInRedis(ctx context.Context, id string) (found bool, err error) {
	reply, err := l.run(ctx, resetLua, l.redisKeys(id), nil, 1)
	return slices.Contains(reply, 1), err
}
