package main

import (
	"fmt"
	"io"
	"log"
	"net/http"
	"net/http/httptest"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"time"

	"github.com/ratelimit/ratelimit/internal/redistest"
)

// wrkScript sends each request for the next client, as a proxy would.
const wrkScript = `
local requests, n = {}, 0
function init(args)
  for key in io.lines(args[1]) do
    requests[#requests + 1] = wrk.format('GET', '/', {['X-Forwarded-For'] = key})
  end
end
function request()
  n = n % #requests + 1
  return requests[n]
end
function done(summary, latency)
  local e = summary.errors
  print('RESULT', summary.requests, summary.duration, latency:percentile(50), latency:percentile(99),
    e.connect + e.read + e.write + e.status + e.timeout)
end
`

func runWrk(s setup, handler http.Handler, connections int, duration time.Duration) (result sample, calls float64) {
	server := httptest.NewUnstartedServer(handler)
	server.Config.ErrorLog = log.New(io.Discard, "", 0) // ulule panics for each call that wrk leaves behind
	server.Start()
	defer server.Close()
	dir := s.TempDir()
	script, keys := filepath.Join(dir, "script.lua"), filepath.Join(dir, "keys")
	check(os.WriteFile(script, []byte(wrkScript), 0o600))
	check(os.WriteFile(keys, []byte(strings.Join(s.keys, "\n")), 0o600))

	seconds := max(int(duration.Seconds()), 1)
	out := must(exec.Command(redistest.Program(s, "wrk"), "-t1", fmt.Sprint("-c", connections), fmt.Sprint("-d", seconds),
		"-s", script, server.URL, "--", keys).Output())
	_, figures, _ := strings.Cut(string(out), "RESULT")
	var micros, failures float64
	must(fmt.Sscan(figures, &calls, &micros, &result.p50, &result.p99, &failures))
	if failures > 0 {
		s.Fatalf("%v requests were not admitted:\n%s", failures, out)
	}
	result.perSecond = calls / micros * 1e6
	return result, calls
}
