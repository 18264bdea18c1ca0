package crosscheck

import (
	"context"
	"fmt"
	"math/rand/v2"
	"slices"
	"sync"
	"testing"
	"time"

	"github.com/anishathalye/porcupine"
	"github.com/stretchr/testify/require"

	"github.com/ratelimit/ratelimit"
	"github.com/ratelimit/ratelimit/internal/redistest"
)

// Nothing lapses or refills in so short a part of a year, so every algorithm is a counter.
const (
	limit = 12
	year  = 365 * 24 * time.Hour
)

type limiter interface {
	ratelimit.Limiter
	Peek(ctx context.Context, key string) ([]ratelimit.Result, error)
	Reset(ctx context.Context, key string) (bool, error)
}

type kind int

const (
	spend kind = iota
	refund
	peek
	reset
)

type input struct {
	kind     kind
	id, cost int // of the admission to make or to refund
}

type output struct {
	allowed   bool
	remaining int
}

// The model's state is the admissions that still count, sorted by id.
var model = porcupine.Model{
	Init:  func() any { return []input(nil) },
	Equal: func(a, b any) bool { return slices.Equal(a.([]input), b.([]input)) },
	Step: func(state, in, out any) (bool, any) {
		held, op, left := slices.Clone(state.([]input)), in.(input), limit
		for _, admission := range held {
			left -= admission.cost
		}
		switch {
		case op.kind == reset:
			return true, []input(nil)
		case op.kind == refund:
			return true, slices.DeleteFunc(held, func(admission input) bool { return admission.id == op.id })
		case op.kind == peek || op.cost > left:
			return out == output{false, left}, held
		}
		held = append(held, op)
		slices.SortFunc(held, func(a, b input) int { return a.id - b.id })
		return out == output{true, left - op.cost}, held
	},
}

// record makes one client's random calls, and returns their history.
func record(t *testing.T, l limiter, key string, client int, origin time.Time) (history []porcupine.Operation) {
	ctx, random := t.Context(), rand.New(rand.NewPCG(uint64(client), 1))
	var paid ratelimit.Result
	var paidID int
	for i := range 40 {
		var in input
		var out output
		var err error
		call := time.Since(origin)
		switch roll := random.IntN(20); {
		case roll < 2:
			in.kind = reset
			_, err = l.Reset(ctx, key)
		case roll < 5:
			in.kind = peek
			out.remaining = must(l.Peek(ctx, key))[0].Remaining
		case roll < 10:
			in, err = input{kind: refund, id: paidID}, paid.Refund(ctx)
		default:
			in = input{spend, client*1000 + i + 1, 1 + random.IntN(3)}
			paid, err = l.AllowN(ctx, key, in.cost)
			paidID, out = in.id, output{paid.Allowed, paid.Remaining}
		}
		if err != nil {
			t.Error(err)
		}
		history = append(history, porcupine.Operation{ClientId: client, Input: in, Output: out, Call: int64(call), Return: int64(time.Since(origin))})
	}
	return history
}

func TestHistoriesFromSeveralStoresAreLinearizable(t *testing.T) {
	server, rate := redistest.Start(t), per(limit, year)
	stores := []*ratelimit.Store{patientStore(server), patientStore(server)}
	for name, build := range map[string]func(*ratelimit.Store) limiter{
		"fixed":   func(s *ratelimit.Store) limiter { return must(ratelimit.NewFixedWindow(s, "api", rate)) },
		"sliding": func(s *ratelimit.Store) limiter { return must(ratelimit.NewSlidingWindow(s, "api", rate)) },
		"bucket":  func(s *ratelimit.Store) limiter { return must(ratelimit.NewTokenBucket(s, "api", rate)) },
	} {
		t.Run(name, func(t *testing.T) {
			// Several keys at once fill the batches, and keep each history small enough to check.
			const keys, clients = 8, 6
			var histories [keys][clients][]porcupine.Operation
			var wg sync.WaitGroup
			origin := time.Now()
			for key := range keys {
				for client := range clients {
					wg.Go(func() {
						histories[key][client] = record(t, build(stores[client%len(stores)]), fmt.Sprint(key), client, origin)
					})
				}
			}
			wg.Wait()
			for _, parts := range histories {
				history := slices.Concat(parts[:]...)
				require.Equal(t, porcupine.Ok, porcupine.CheckOperationsTimeout(model, history, time.Minute))

				// The checker must be able to fail.
				wrong := slices.IndexFunc(history, func(op porcupine.Operation) bool { return op.Output.(output).allowed })
				history[wrong].Output = output{true, limit}
				require.False(t, porcupine.CheckOperations(model, history))
			}
		})
	}
}
