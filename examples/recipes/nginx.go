package recipes

import (
	"net/http"
	"net/netip"

	"github.com/ratelimit/ratelimit"
)

func behindNginx(l ratelimit.Limiter, app http.Handler) http.Handler {
	nginx := netip.MustParsePrefix("127.0.0.1/32") // where it connects from, and no wider
	return ratelimit.Middleware(l, ratelimit.ByIP(ratelimit.TrustProxies(nginx)))(app)
}
