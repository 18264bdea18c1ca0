package recipes

import (
	"fmt"
	"log/slog"
	"net/http"
	"strings"

	"github.com/ratelimit/ratelimit"
)

func logRefusals(log *slog.Logger) ratelimit.Option {
	return ratelimit.WithObserver(func(r *http.Request, res ratelimit.Result, err error) {
		if err == nil && !res.Allowed {
			log.InfoContext(r.Context(), "refused", "limiter", res.Name, "key_id", res.KeyID)
		}
	})
}

// Serve this behind your staff's authentication.
func unblock(l *ratelimit.SlidingWindow) http.HandlerFunc {
	return func(w http.ResponseWriter, r *http.Request) {
		found, err := l.Reset(r.Context(), strings.Trim(r.PostFormValue("key_id"), "\" \t\r\n"))
		switch {
		case err != nil:
			ratelimit.Reject(w, r, ratelimit.Result{}, err)
		case found:
			fmt.Fprintln(w, "Unblocked.")
		default:
			http.Error(w, "Nothing is counted under that ID.", http.StatusNotFound)
		}
	}
}
