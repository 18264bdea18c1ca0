//go:build linux

// Only Linux has more than one loopback address to send from.

package recipes

import (
	"fmt"
	"net"
	"net/http"
	"net/http/httptest"
	"os"
	"os/exec"
	"path/filepath"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/ratelimit/ratelimit"
	"github.com/ratelimit/ratelimit/internal/redistest"
)

const nginxConfig = `daemon off; master_process off; pid nginx.pid; error_log stderr;
events {}
http {
  access_log off;
  client_body_temp_path .; proxy_temp_path .; fastcgi_temp_path .; uwsgi_temp_path .; scgi_temp_path .;
  server {
    listen %s;
    location / {
      proxy_pass %s;
      proxy_set_header X-Forwarded-For $proxy_add_x_forwarded_for;
    }
  }
}`

func startNginx(t *testing.T, upstream string) (url string) {
	program, dir, addr := redistest.Program(t, "nginx"), t.TempDir(), "127.0.0.1:"+redistest.FreePort()
	require.NoError(t, os.WriteFile(filepath.Join(dir, "nginx.conf"), fmt.Appendf(nil, nginxConfig, addr, upstream), 0o600))
	cmd := exec.CommandContext(t.Context(), program, "-p", dir, "-c", "nginx.conf", "-e", "stderr")
	cmd.Stderr = t.Output()
	require.NoError(t, cmd.Start())
	t.Cleanup(func() { _ = cmd.Wait() })
	redistest.Await(t, "nginx", func() bool { // it writes its pid once it listens
		_, err := os.Stat(filepath.Join(dir, "nginx.pid"))
		return err == nil
	})
	return "http://" + addr
}

func TestAForgedHeaderGainsNothingBehindNginx(t *testing.T) {
	app := httptest.NewServer(behindNginx(must(ratelimit.NewFixedWindow(newStore(t), "api", ratelimit.Per(1, time.Hour))), ok))
	defer app.Close()
	url := startNginx(t, app.URL)
	get := func(url, source string, forged ...string) int {
		dialer := &net.Dialer{LocalAddr: &net.TCPAddr{IP: net.ParseIP(source)}}
		client := &http.Client{Transport: &http.Transport{DialContext: dialer.DialContext, DisableKeepAlives: true}}
		r := must(http.NewRequest(http.MethodGet, url, nil))
		r.Header["X-Forwarded-For"] = forged
		resp, err := client.Do(r)
		require.NoError(t, err)
		require.NoError(t, resp.Body.Close())
		return resp.StatusCode
	}

	assert.Equal(t, 200, get(url, "127.0.0.2", "127.0.0.3"))
	for _, forged := range [][]string{nil, {"198.51.100.1"}, {"198.51.100.2, 127.0.0.1"}, {"unknown"}, {"198.51.100.3", "198.51.100.4"}} {
		assert.Equal(t, 429, get(url, "127.0.0.2", forged...), forged)
		assert.Equal(t, 429, get(app.URL, "127.0.0.2", forged...), "nor does going around nginx")
	}
	assert.Equal(t, 200, get(url, "127.0.0.3"), "the client that was named has lost nothing")
}
