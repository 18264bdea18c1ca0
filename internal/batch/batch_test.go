package batch

import (
	"context"
	"slices"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

const timeout = time.Second

// A server takes as long for a batch as its first item says.
type server struct {
	Line[time.Duration]
	mu    sync.Mutex
	sizes []int
	downs int
}

func onServer(t *testing.T, test func(*testing.T, *server)) {
	synctest.Test(t, func(t *testing.T) {
		s := new(server)
		s.Server = &Server{Timeout: timeout, Down: func(error) { s.downs++ }}
		s.Send = func(_ context.Context, items []*time.Duration, _ func()) error {
			s.mu.Lock()
			s.sizes = append(s.sizes, len(items))
			s.mu.Unlock()
			time.Sleep(*items[0])
			return nil
		}
		test(t, s)
		time.Sleep(time.Hour)
	})
}

type outcome struct {
	waited time.Duration
	failed bool
}

// call returns once the call has been queued or sent.
func (s *server) call(takes time.Duration, weight int) <-chan outcome {
	done, start := make(chan outcome, 1), time.Now()
	go func() {
		err := s.Do(context.Background(), &takes, weight)
		done <- outcome{time.Since(start), err != nil}
	}()
	synctest.Wait()
	return done
}

func TestCallsThatWaitLeaveTogetherWithinTheCaps(t *testing.T) {
	onServer(t, func(t *testing.T, s *server) {
		assert.Equal(t, outcome{time.Microsecond, false}, <-s.call(time.Microsecond, 1), "nothing holds a lone call back")
		for range minFlights + minItems + 10 {
			s.call(time.Microsecond, 1)
		}
		s.call(time.Microsecond, 10*maxWeight)
		<-s.call(time.Microsecond, 1)
		assert.ElementsMatch(t, []int{1, 1, 1, minItems, 10, 1, 1}, s.sizes)
	})
}

func TestBatchesGrowOnlyForAServerThatTakesThemQuickly(t *testing.T) {
	for takes, largest := range map[time.Duration]int{time.Microsecond: maxItems, timeout / 10: minItems} {
		onServer(t, func(t *testing.T, s *server) {
			<-s.call(time.Microsecond, 1)
			for range 4 {
				for range 300 {
					s.call(takes, 1)
				}
				time.Sleep(time.Minute)
			}
			s.mu.Lock()
			defer s.mu.Unlock()
			assert.Equal(t, largest, slices.Max(s.sizes))
		})
	}
}

func TestADistantServerGetsMoreBatchesAtOnce(t *testing.T) {
	onServer(t, func(t *testing.T, s *server) {
		for range 8 {
			<-s.call(time.Millisecond, 1)
		}

		// A batch that all its callers left says nothing of the distance.
		for range maxFlights {
			s.call(time.Millisecond, maxWeight)
		}
		ctx, cancel := context.WithCancel(t.Context())
		cancel()
		require.ErrorIs(t, s.Do(ctx, new(time.Duration), 1), context.Canceled)
		time.Sleep(timeout)

		var last <-chan outcome
		for range 8 {
			last = s.call(time.Millisecond, 1)
		}
		assert.Equal(t, outcome{time.Millisecond, false}, <-last)
	})
}

func TestASlowServerIsNotTakenForADistantOne(t *testing.T) {
	onServer(t, func(t *testing.T, s *server) {
		thread, inFlight, most := make(chan struct{}, 1), 0, 0
		s.Send = func(context.Context, []*time.Duration, func()) error {
			s.mu.Lock()
			inFlight++
			most = max(most, inFlight)
			s.mu.Unlock()
			thread <- struct{}{}
			time.Sleep(timeout / 10)
			<-thread
			s.mu.Lock()
			defer s.mu.Unlock()
			inFlight--
			return nil
		}
		var last <-chan outcome
		for range 50 {
			last = s.call(0, maxWeight)
		}
		assert.False(t, (<-last).failed)
		assert.LessOrEqual(t, most, minFlights+1)
	})
}

func TestSilenceFailsTheWholeLineOnce(t *testing.T) {
	onServer(t, func(t *testing.T, s *server) {
		first := s.call(time.Minute, 1)
		time.Sleep(timeout / 2)
		second, queued := s.call(time.Minute, 1), s.call(0, 1)
		assert.Equal(t, outcome{timeout, true}, <-first)
		assert.Equal(t, outcome{timeout / 2, true}, <-second)
		assert.Equal(t, outcome{timeout / 2, true}, <-queued)
		time.Sleep(2 * time.Minute)
		assert.Equal(t, 1, s.downs)
		assert.Len(t, s.sizes, 2, "the queued call was never sent")
	})
}

func TestOneStuckConnectionFailsOnlyItsBatch(t *testing.T) {
	onServer(t, func(t *testing.T, s *server) {
		stuck := s.call(time.Minute, 1)
		other := Line[time.Duration]{Server: s.Server, Send: s.Send}
		for range 5 {
			require.NoError(t, other.Do(t.Context(), new(time.Millisecond), 1))
			time.Sleep(timeout / 3)
		}
		assert.Equal(t, outcome{timeout + 4*time.Millisecond, true}, <-stuck)
		assert.Zero(t, s.downs)
	})
}

func TestABatchOvertakenOnABusyServerIsNotStuck(t *testing.T) {
	onServer(t, func(t *testing.T, s *server) {
		overtaken := s.call(2*timeout, 1)
		for range 4 {
			require.False(t, (<-s.call(timeout/2, 1)).failed)
		}
		assert.False(t, (<-overtaken).failed)
	})
}

func TestWaitingBehindAnAnsweredBatchIsNotSilence(t *testing.T) {
	onServer(t, func(t *testing.T, s *server) {
		s.call(timeout*3/4, 1)
		assert.Equal(t, outcome{timeout * 3 / 2, false}, <-s.call(timeout*3/2, 1))
	})
}
