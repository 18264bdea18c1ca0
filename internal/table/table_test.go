package table

import (
	"math/rand/v2"
	"strconv"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

var scope = NewScope("test")

func newTable(maxBytes int) *Table[int] { return New[int](maxBytes, nil) }

func lockAt(t *Table[int], id string, now int64) Row[int] {
	t.now = func() int64 { return now }
	return t.Lock(id)
}

func put(t *Table[int], id string, now, expires int64, valueBytes int) {
	row := lockAt(t, id, now)
	defer row.Unlock()
	row.Update(row.Put(id, scope, expires), expires, valueBytes)
}

func has(t *Table[int], id string, now int64) bool {
	row := lockAt(t, id, now)
	defer row.Unlock()
	return row.Get(scope) != nil
}

func TestAFloodEvictsIdleEntriesAndKeepsBusyOnes(t *testing.T) {
	for _, maxBytes := range []int{64 << 10, 8 << 20} {
		table := newTable(maxBytes)
		put(table, "busy", 0, 1, 0)
		put(table, "idle", 0, 1, 0)
		for i := range 100_000 {
			put(table, strconv.Itoa(i), 0, 1, 0)
			require.True(t, has(table, strconv.Itoa(i), 0))
			require.LessOrEqual(t, table.bytes.Load(), int64(maxBytes))
			if i%200 == 0 {
				require.True(t, has(table, "busy", 0))
			}
		}
		assert.False(t, has(table, "idle", 0))
	}
}

func TestLapsedEntriesGoBeforeIdleOnes(t *testing.T) {
	table := newTable(64 << 10)
	put(table, "idle", 0, 1<<40, 0)
	for now := range int64(10_000) {
		id := strconv.FormatInt(now, 10)
		put(table, id, now, 1<<50, 0)
		put(table, id, now, now+200, 0)
	}
	assert.True(t, has(table, "idle", 10_000))
}

func TestLargeValuesCountAndAreKept(t *testing.T) {
	table := newTable(4 << 20)
	for i := range 50 {
		put(table, strconv.Itoa(i), 0, 1, 100<<10)
	}
	assert.InDelta(t, 4<<20-150<<10, table.bytes.Load(), 150<<10)
	put(table, "huge", 0, 1, 5<<20)
	assert.True(t, has(table, "huge", 0))
}

func TestABusyEntryLargerThanItsShardsShareOutlivesIdleOnes(t *testing.T) {
	table := newTable(8 << 20)
	for now := range int64(100_000) {
		put(table, strconv.FormatInt(now, 10), now, 1<<40, 0)
		if now == 50_000 {
			put(table, "large", now, 1<<40, 3<<20)
		} else if now > 50_000 && now%5000 == 0 {
			require.True(t, has(table, "large", now))
		}
	}
}

func TestACallerThatIsOvertakenReadsTheClockAgain(t *testing.T) {
	readings := []int64{5, 3, 6, 8}
	table := New[int](64<<10, func() (now int64) {
		now, readings = readings[0], readings[1:]
		return now
	})
	for _, want := range []int64{5, 6, 8} {
		row := table.Lock("a")
		assert.Equal(t, want, row.Now())
		row.Unlock()
	}
}

func TestAgreesWithAMap(t *testing.T) {
	random, table, model := rand.New(rand.NewPCG(1, 1)), newTable(2<<20), map[string]int64{}
	for now := range int64(50_000) {
		id := strconv.Itoa(random.IntN(1000))
		row := lockAt(table, id, now)
		e := row.Get(scope)
		require.Equal(t, model[id] > now, e != nil)
		require.Nil(t, row.Get(NewScope("other")))
		if e != nil && random.IntN(4) == 0 {
			row.Delete(e)
			delete(model, id)
		} else {
			model[id] = now + random.Int64N(3000)
			require.Equal(t, id, row.Put(id, scope, model[id]).ID())
		}
		row.Unlock()
	}
}
