package crosscheck

import (
	"net/http"
	"net/http/httptest"
	"testing"
	"time"

	"github.com/dunglas/httpsfv"
	"github.com/hashicorp/go-retryablehttp"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"go.yaml.in/yaml/v3"

	"github.com/ratelimit/ratelimit"
	"github.com/ratelimit/ratelimit/internal/redistest"
)

var (
	per = ratelimit.Per
	ok  = http.HandlerFunc(func(http.ResponseWriter, *http.Request) {})
)

func must[V any](v V, err error) V {
	if err != nil {
		panic(err)
	}
	return v
}

// patientStore does not take a busy test machine for an outage.
func patientStore(s *redistest.Server) *ratelimit.Store {
	return ratelimit.NewRedisStore(s.Client(), ratelimit.WithTimeout(time.Minute), ratelimit.WithFailMode(ratelimit.FailClosed))
}

func TestHeadersAreStructuredFields(t *testing.T) {
	const odd, largest = `a "b", \c;d=1`, 999_999_999_999_999
	store := ratelimit.NewMemoryStore()
	outer := ratelimit.Middleware(must(ratelimit.NewFixedWindow(store, odd, per(largest, time.Hour))), ratelimit.ByIP())
	inner := ratelimit.Middleware(must(ratelimit.NewTokenBucket(store, "api", per(1, 1500*time.Millisecond), per(24, 24*time.Hour))), ratelimit.ByIP())
	w := httptest.NewRecorder()
	outer(inner(ok)).ServeHTTP(w, httptest.NewRequest(http.MethodGet, "/", nil))

	parse := func(header string) (members [][]any) {
		for _, member := range must(httpsfv.UnmarshalList(w.Header().Values(header))) {
			item := member.(httpsfv.Item)
			fields := []any{item.Value}
			for _, name := range item.Params.Names() {
				value, _ := item.Params.Get(name)
				fields = append(fields, name, int(value.(int64)))
			}
			members = append(members, fields)
		}
		return members
	}
	assert.Equal(t, [][]any{{odd, "q", largest, "w", 3600}, {"api-1.5s", "q", 1, "w", 2}, {"api-24h", "q", 24, "w", 86400}}, parse("RateLimit-Policy"))
	assert.Equal(t, [][]any{{odd, "r", largest - 1, "t", 3600}, {"api-1.5s", "r", 0, "t", 2}, {"api-24h", "r", 23, "t", 3600}}, parse("RateLimit"))
}

func TestRetryableHTTPGetsThroughOnItsFirstRetry(t *testing.T) {
	store, rate := patientStore(redistest.Start(t)), per(1, 2*time.Second)
	for name, l := range map[string]ratelimit.Limiter{
		"fixed":   must(ratelimit.NewFixedWindow(store, "api", rate)),
		"sliding": must(ratelimit.NewSlidingWindow(store, "api", rate)),
		"bucket":  must(ratelimit.NewTokenBucket(store, "api", rate)),
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			server := httptest.NewServer(ratelimit.Middleware(l, ratelimit.ByIP())(ok))
			defer server.Close()
			var codes []int
			client := retryablehttp.NewClient()
			client.RetryMax, client.RetryWaitMin, client.Logger = 1, time.Millisecond, nil
			client.ResponseLogHook = func(_ retryablehttp.Logger, resp *http.Response) { codes = append(codes, resp.StatusCode) }
			for range 2 {
				resp, err := client.Get(server.URL)
				require.NoError(t, err)
				require.NoError(t, resp.Body.Close())
			}
			assert.Equal(t, []int{200, 429, 200}, codes)
		})
	}
}

func TestRatesInYAML(t *testing.T) {
	var rates []ratelimit.Rate
	require.NoError(t, yaml.Unmarshal([]byte("- 10/s\r\n- '5 per 10 seconds'\r\n- 1000 / Day # paid\r\n"), &rates))
	assert.Equal(t, "- 10/1s\n- 5/10s\n- 1000/24h\n", string(must(yaml.Marshal(rates))))
	require.ErrorContains(t, yaml.Unmarshal([]byte("- 5"), &rates), "no window")
}
