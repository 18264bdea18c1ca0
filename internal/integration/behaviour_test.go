package integration

import (
	"fmt"
	"math/rand/v2"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/ratelimit/ratelimit"
)

func TestFixedWindowOpensAtTheFirstRequest(t *testing.T) {
	everywhere.run(t, func(t *testing.T, b *backend) {
		c := fixed.on(t, b.store, per(2, 60*minute))
		b.advance(7 * minute)
		b.near(60*minute, c.admitted(1, 1).ResetAfter)
		b.advance(20 * minute)
		b.near(40*minute, c.admitted(1, 0).ResetAfter)
		b.near(40*minute, c.refused(1).RetryAfter)
		b.advance(40 * minute)
		c.admitted(2, 0)
	})
}

func TestSlidingWindowFreesEachAdmissionInTurn(t *testing.T) {
	everywhere.run(t, func(t *testing.T, b *backend) {
		c := sliding.on(t, b.store, per(5, 10*minute))
		c.admitted(2, 3)
		b.advance(4 * minute)
		b.near(6*minute, c.admitted(3, 0).ResetAfter)
		b.near(6*minute, c.refused(2).RetryAfter)
		b.near(10*minute, c.refused(3).RetryAfter)
		b.advance(6 * minute)
		c.admitted(2, 0)
		b.near(4*minute, c.refused(1).RetryAfter)
	})
}

func TestTokenBucketRefillsEvenly(t *testing.T) {
	everywhere.run(t, func(t *testing.T, b *backend) {
		c := bucket.on(t, b.store, per(6, hour))
		b.near(10*minute, c.admitted(6, 0).ResetAfter)
		b.near(30*minute, c.refused(3).RetryAfter)
		b.advance(25 * minute)
		c.admitted(2, 0)
		b.near(5*minute, c.refused(1).RetryAfter)
		b.advance(3 * hour)
		c.admitted(6, 0)
	})
}

func TestTokenBucketLosesNothingToRounding(t *testing.T) {
	exactOnes.run(t, func(t *testing.T, b *backend) {
		for _, limit := range []int{3, 6, 7} {
			c := bucket.on(t, b.store, per(limit, time.Second))
			assert.Equal(t, limit, race(t, 2*limit, c))
			b.advance(time.Second)
		}
		for _, limit := range []int{1500, 2000} {
			c := bucket.on(t, b.store, per(limit, time.Second))
			c.admitted(limit, 0)
			admitted := 0
			for range 20 {
				b.advance(5 * time.Millisecond)
				admitted += race(t, 12, c)
			}
			assert.Equal(t, limit/10, admitted)
			b.advance(time.Second)
		}
	})
}

func TestExactlyTheLimitGetsThroughAtOnce(t *testing.T) {
	everywhere.runEach(t, func(t *testing.T, b *backend, a algorithm) {
		assert.Equal(t, 5, race(t, 256, a.named(t, b.store, "few", per(5, day))))
		assert.Equal(t, 50, race(t, 60, a.named(t, b.store, "many", per(50, day))))
	})
}

func TestWindowsThatAreNotWholeSeconds(t *testing.T) {
	const ms = time.Millisecond
	exactOnes.runEach(t, func(t *testing.T, b *backend, a algorithm) {
		for window, length := range map[time.Duration]time.Duration{500 * ms: 500 * ms, 1500 * ms: 1500 * ms, time.Second / 3: 334 * ms} {
			c := a.on(t, b.store, per(1, window))
			assert.Equal(t, per(1, window), c.admitted(1, 0).Rate)
			b.advance(length - ms)
			b.near(ms, c.refused(1).RetryAfter)
			b.advance(ms)
			c.admitted(1, 0)
		}
	})
}

func TestRefusalsNeitherCountNorExtend(t *testing.T) {
	everywhere.runEach(t, func(t *testing.T, b *backend, a algorithm) {
		c := a.on(t, b.store, per(1, 10*minute))
		c.admitted(1, 0)
		for waited := range time.Duration(10) {
			b.near((10-waited)*minute, c.refused(1).RetryAfter)
			b.advance(minute)
		}
		c.admitted(1, 0)
	})
}

func TestCosts(t *testing.T) {
	everywhere.runEach(t, func(t *testing.T, b *backend, a algorithm) {
		c := a.on(t, b.store, per(5, day))
		c.admitted(0, 5)
		assert.False(t, c.reset(), "a cost of 0 stores nothing")
		c.admitted(3, 2)
		assert.Equal(t, 2, c.refused(3).Remaining)
		c.admitted(2, 0)
		c.admitted(0, 0)

		_, err := c.AllowN(t.Context(), "bob", -1)
		require.ErrorIs(t, err, ratelimit.ErrNegativeCost)
		_, err = c.AllowN(t.Context(), "bob", 6)
		require.ErrorIs(t, err, ratelimit.ErrCostExceedsLimit)
		c.as("bob").admitted(5, 0)
	})
}

func TestLargestLimits(t *testing.T) {
	const largest, century = 999_999_999_999_999, 36500 * day
	exactOnes.run(t, func(t *testing.T, b *backend) {
		c := bucket.on(t, b.store, per(largest, century))
		c.admitted(largest-1, 1)
		c.admitted(1, 0)
		c.refused(1)
	})
	everywhere.run(t, func(t *testing.T, b *backend) {
		c := fixed.on(t, b.store, per(largest, century))
		c.admitted(100_000_000, largest-100_000_000)
		c.refund(c.admitted(largest-100_000_001, 1))
		c.admitted(largest-100_000_000, 0)
		b.near(century, c.refused(1).RetryAfter)
	})
}

// In a batch a fixed window is charged another way, through a 64-bit integer.
func TestFixedWindowsInABatchAtEveryMagnitude(t *testing.T) {
	redisOnes.run(t, func(t *testing.T, b *backend) {
		for _, used := range []int{1, 8_990, 5_000_000, 8_999_980, 9_223_350, 1e12} {
			c := fixed.named(t, b.store, fmt.Sprint(used), per(used+40, day))
			c.admitted(used, 40)
			results := make([]ratelimit.Result, 60)
			var wg sync.WaitGroup
			for i := range results {
				wg.Go(func() { results[i], _ = c.Allow(t.Context(), c.key) })
			}
			wg.Wait()
			var left, want []int
			for i, res := range results {
				if res.Allowed {
					left = append(left, res.Remaining)
				}
				if i < 40 {
					want = append(want, i)
				}
				c.refund(res)
			}
			assert.ElementsMatch(t, want, left)
			assert.Equal(t, []int{40}, c.remaining())
		}
	})
}

func TestTensOfThousandsInASlidingWindow(t *testing.T) {
	everywhere.run(t, func(t *testing.T, b *backend) {
		c := sliding.on(t, b.store, per(30_000, hour))
		c.admitted(10_000, 20_000)
		b.advance(10 * minute)
		second := c.admitted(20_000, 0)
		b.near(hour, c.refused(10_001).RetryAfter)
		c.refund(second)
		assert.Equal(t, []int{20_000}, c.remaining())
	})
}

// Redis reads a short window in one piece and a longer one by its ends.
func TestSlidingWindowsOfEveryShortLength(t *testing.T) {
	everywhere.run(t, func(t *testing.T, b *backend) {
		c := sliding.on(t, b.store, per(8, hour))
		for i := range 8 {
			b.near(hour-time.Duration(i)*minute, c.admitted(1, 7-i).ResetAfter)
			b.advance(minute)
		}
		b.near(52*minute, c.refused(1).RetryAfter)
	})
}

// The keys that one batch opens get the same value, tag and all.
func TestKeysOpenedInOneBatchAreRefundedApart(t *testing.T) {
	redisOnes.runEach(t, func(t *testing.T, b *backend, a algorithm) {
		const keys, callsEach = 30, 4
		c := a.on(t, b.store, per(10, 100*day))
		results := make([]ratelimit.Result, keys*callsEach)
		var wg sync.WaitGroup
		for i := range results {
			wg.Go(func() { results[i], _ = c.AllowN(t.Context(), fmt.Sprint(i/callsEach), 1+i%2) })
		}
		wg.Wait()
		for key := range keys {
			own := c.as(fmt.Sprint(key))
			assert.Equal(t, []int{4}, own.remaining())
			for i, res := range results[key*callsEach:][:callsEach] {
				own.refund(res)
				assert.Equal(t, []int{[]int{5, 7, 8, 10}[i]}, own.remaining())
			}
		}
	})
}

func TestNamesAndKeysCountApart(t *testing.T) {
	everywhere.runEach(t, func(t *testing.T, b *backend, a algorithm) {
		for _, name := range []string{"a", "a:f:1m", "GET /users/{id}"} {
			c := a.named(t, b.store, name, per(1, hour))
			id := c.admitted(1, 0).KeyID
			for _, key := range []string{id, "::1", "::1}", "1", "01"} {
				c.as(key).admitted(1, 0)
			}
			c.refused(1)
		}
	})
}

func TestADeployChangesTheRule(t *testing.T) {
	everywhere.runEach(t, func(t *testing.T, b *backend, a algorithm) {
		a.on(t, b.store, per(10, hour)).admitted(8, 2)

		lower, higher := a.on(t, b.store, per(4, hour)), a.on(t, b.store, per(20, hour))
		res := lower.refused(1)
		assert.Zero(t, res.Remaining)
		lower.admitted(0, 0)
		if a == bucket { // it keeps the used fraction
			b.near(3*minute, res.RetryAfter)
			higher.admitted(1, 3)
		} else {
			b.near(hour, res.RetryAfter)
			higher.admitted(1, 11)
		}

		a.on(t, b.store, per(10, 2*hour)).admitted(1, 9)
		for _, other := range algorithms {
			if other != a {
				other.on(t, b.store, per(10, hour)).admitted(1, 9)
			}
		}
	})
}

func TestBucketKeepsAFractionThatIsNotWholeMicroseconds(t *testing.T) {
	exactOnes.run(t, func(t *testing.T, b *backend) {
		bucket.on(t, b.store, per(6, time.Second)).admitted(2, 4)
		bucket.on(t, b.store, per(3, time.Second)).admitted(2, 0)
	})
}

func TestSeveralRatesAreChargedAllOrNone(t *testing.T) {
	everywhere.runEach(t, func(t *testing.T, b *backend, a algorithm) {
		burst, daily := per(2, 10*minute), per(5, day)
		c := a.on(t, b.store, burst, daily)
		assert.Equal(t, burst, c.admitted(2, 0).Rate)
		assert.Equal(t, burst, c.refused(1).Rate)
		assert.Equal(t, []int{0, 3}, c.remaining())

		admitted := 2
		for range 6 {
			b.advance(10 * minute)
			admitted += race(t, 10, c)
		}
		assert.Equal(t, 5, admitted)
		assert.Equal(t, daily, c.refused(1).Rate)
		assert.Equal(t, []int{2, 0}, c.remaining())
	})
}

// In a batch, a fixed window is charged before the later rates have had their say.
func TestARateThatRefusesInABatchLeavesTheOthersUncharged(t *testing.T) {
	redisOnes.runEach(t, func(t *testing.T, b *backend, a algorithm) {
		c := a.on(t, b.store, per(500, 300*day), per(3, 100*day), per(400, 200*day))
		c.admitted(1, 2)
		assert.Equal(t, 2, race(t, 200, c))
		assert.Equal(t, []int{497, 0, 397}, c.remaining())
	})
}

func TestPeekAndReset(t *testing.T) {
	everywhere.runEach(t, func(t *testing.T, b *backend, a algorithm) {
		for _, key := range []string{"alice", "2001:db8::/64", "42"} {
			c := a.on(t, b.store, per(1, hour), per(3, day)).as(key)
			assert.Equal(t, []int{1, 3}, c.remaining())
			assert.False(t, c.reset())

			byID := c.as(c.admitted(1, 0).KeyID)
			results, err := byID.Peek(t.Context(), byID.key)
			require.NoError(t, err)
			assert.False(t, results[0].Allowed)
			b.near(hour, results[0].RetryAfter)
			assert.True(t, results[1].Allowed)
			assert.Equal(t, per(3, day), results[1].Rate)

			assert.True(t, byID.reset())
			assert.Equal(t, []int{1, 3}, c.remaining())
		}
	})
}

func TestARefundReturnsOnlyItsOwnAdmissionOnce(t *testing.T) {
	everywhere.runEach(t, func(t *testing.T, b *backend, a algorithm) {
		c := a.on(t, b.store, per(5, hour), per(50, 365*day))
		c.admitted(1, 4)
		res := c.admitted(3, 1)
		c.refund(c.refused(2))
		assert.Equal(t, []int{1, 46}, c.remaining())
		copied := res
		c.refund(res)
		c.refund(copied)
		assert.Equal(t, []int{4, 49}, c.remaining())

		lapsed := c.admitted(2, 2)
		b.advance(hour)
		beforeReset := c.admitted(5, 0)
		c.refund(lapsed)
		assert.Equal(t, []int{0, 44}, c.remaining())

		c.reset()
		c.admitted(5, 0)
		c.refund(beforeReset)
		assert.Equal(t, []int{0, 45}, c.remaining())
	})
}

func TestARefundGivesNothingForTokensThatHaveRefilled(t *testing.T) {
	everywhere.run(t, func(t *testing.T, b *backend) {
		c := bucket.on(t, b.store, per(6, hour))
		first, second := c.admitted(2, 4), c.admitted(3, 1)
		c.admitted(1, 0)
		b.advance(35 * minute)
		c.admitted(3, 0)
		c.refund(first)
		assert.Equal(t, []int{0}, c.remaining())
		b.advance(minute)
		c.refund(second) // 14 minutes of its 30 are left
		b.near(10*minute, c.refused(3).RetryAfter)
	})
}

func TestRefundsOutOfOrderDoNotEnlargeABurst(t *testing.T) {
	everywhere.run(t, func(t *testing.T, b *backend) {
		for _, cost := range []int{5, 1} {
			c := bucket.named(t, b.store, fmt.Sprint(cost), per(10, 100*minute))
			first, second := c.admitted(10-cost, cost), c.admitted(cost, 0)
			c.refund(first) // so second refills that much sooner
			b.advance(time.Duration(10*cost-1) * minute)
			c.admitted(9, 0)
			b.advance(2 * minute)
			c.refund(second)
			assert.Equal(t, []int{1}, c.remaining())
		}
	})
}

func TestPromptRefundsInAnyOrderReturnEverything(t *testing.T) {
	everywhere.runEach(t, func(t *testing.T, b *backend, a algorithm) {
		c := a.on(t, b.store, per(53, day))
		c.admitted(2, 51)
		var paid []ratelimit.Result
		for i := range 50 {
			paid = append(paid, c.admitted(1, 50-i))
		}
		b.advance(minute)
		for _, i := range rand.New(rand.NewPCG(1, 1)).Perm(len(paid)) {
			c.refund(paid[i])
		}
		assert.Equal(t, []int{51}, c.remaining())
	})
}

func TestAKeyThatLostItsTTLLocksNobodyOut(t *testing.T) {
	damages := map[string][]any{"lost": {"persist"}, "far too long": {"expire", 100_000_000}}
	redisOnes.runEach(t, func(t *testing.T, b *backend, a algorithm) {
		for name, damage := range damages {
			c := a.on(t, b.store, per(1, hour)).as(name)
			key := b.rdb.Keys(t.Context(), "*"+c.admitted(1, 0).KeyID+"*").Val()[0]
			require.NoError(t, b.rdb.Do(t.Context(), append([]any{damage[0], key}, damage[1:]...)...).Err())
			b.near(hour, c.refused(1).RetryAfter)
			b.advance(hour)
			c.admitted(1, 0)
		}
	})
}

func TestAForeignValueFailsOnlyItsOwnKey(t *testing.T) {
	foreign := [][]any{
		{"set", "text"}, {"set", "7"}, {"set", "id-123456789012"},
		{"set", "1234567890123.5"}, {"set", "-100000000000"},
		{"lpush", "x"}, {"zadd", 1, "x"},
	}
	redisOnes.runEach(t, func(t *testing.T, b *backend, a algorithm) {
		var log logbook
		c := a.on(t, ratelimit.NewRedisStore(b.rdb, patient, log.option()), per(1000, 365*day))
		paid := c.admitted(1, 999)
		key := b.rdb.Keys(t.Context(), "*").Val()[0]
		for _, write := range foreign {
			b.rdb.Del(t.Context(), key)
			require.NoError(t, b.rdb.Do(t.Context(), append([]any{write[0], key}, write[1:]...)...).Err())
			done := make(chan int)
			go func() { done <- race(t, 100, c.as("bob")) }()
			for range 5 {
				assert.True(t, c.spend(1).Degraded, write)
			}
			assert.Equal(t, 100, <-done)
		}
		c.refund(paid)
		assert.Equal(t, 1, log.count("holds something other than a count"))
		assert.Zero(t, log.count("Redis is down"))
	})
}
