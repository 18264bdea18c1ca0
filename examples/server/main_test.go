package main

import (
	"bufio"
	"context"
	"io"
	"net/http"
	"regexp"
	"testing"

	"github.com/alicebob/miniredis/v2"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

// start runs a server until the test ends, and returns the URL that it printed.
func start(t *testing.T, redisURL string) string {
	printed, out := io.Pipe()
	stopped := make(chan error, 1)
	go func() {
		stopped <- run(t.Context(), "127.0.0.1:0", redisURL, out)
		_ = out.Close()
	}()
	t.Cleanup(func() { assert.NoError(t, <-stopped) })
	line, err := bufio.NewReader(printed).ReadString('\n')
	require.NoError(t, err)
	return regexp.MustCompile(`http://[\d.]+:\d+`).FindString(line)
}

func statuses(t *testing.T, urls ...string) (codes []int) {
	for _, url := range urls {
		resp, err := http.Get(url)
		require.NoError(t, err)
		require.NoError(t, resp.Body.Close())
		codes = append(codes, resp.StatusCode)
	}
	return codes
}

func TestRoutes(t *testing.T) {
	base := start(t, "")
	once, query, sliding := base+"/once", base+"/query?p=", base+"/sliding"
	assert.Equal(t, []int{200, 429}, statuses(t, once, once))
	assert.Equal(t, []int{200, 200, 429, 400}, statuses(t, query+"a", query+"b", query+"a", query))
	assert.Equal(t, []int{200, 200, 200, 200, 200, 429}, statuses(t, sliding, sliding, sliding, sliding, sliding, sliding))
}

func TestTwoServersShareARedis(t *testing.T) {
	url := "redis://" + miniredis.RunT(t).Addr()
	assert.Equal(t, []int{200, 429}, statuses(t, start(t, url)+"/once", start(t, url)+"/once"))
}

func TestABadRedisURLKeepsItsPassword(t *testing.T) {
	err := run(context.Background(), "127.0.0.1:0", "redis://user:s3cret@host:port", io.Discard)
	require.ErrorContains(t, err, "redis://127.0.0.1:6379")
	assert.NotContains(t, err.Error(), "s3cret")
}
