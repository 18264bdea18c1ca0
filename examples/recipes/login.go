package recipes

import (
	"errors"
	"net/http"
	"strings"
	"time"

	"github.com/ratelimit/ratelimit"
)

func limitLogin(store *ratelimit.Store, login http.Handler) (http.Handler, error) {
	perIP, err1 := ratelimit.NewSlidingWindow(store, "login-ip", ratelimit.Per(30, 15*time.Minute))
	perAccount, err2 := ratelimit.NewSlidingWindow(store, "login-account", ratelimit.Per(5, 15*time.Minute))

	// Read and fold the name exactly as the login handler does.
	account := func(r *http.Request) (string, error) {
		return strings.ToLower(strings.TrimSpace(r.PostFormValue("user"))), nil
	}
	opts := []ratelimit.Option{
		ratelimit.WithCountIf(func(status int) bool { return status == http.StatusUnauthorized }),
		ratelimit.WithHeaders(ratelimit.NoHeaders),
	}
	h := ratelimit.Middleware(perAccount, account, opts...)(login)
	return ratelimit.Middleware(perIP, ratelimit.ByIP(), opts...)(h), errors.Join(err1, err2)
}
