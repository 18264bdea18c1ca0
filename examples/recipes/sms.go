package recipes

import (
	"bytes"
	"encoding/json"
	"errors"
	"io"
	"net/http"
	"regexp"
	"time"

	"github.com/redis/go-redis/v9"

	"github.com/ratelimit/ratelimit"
)

func limitSMS(rdb redis.UniversalClient, send http.Handler) (http.Handler, error) {
	store := ratelimit.NewRedisStore(rdb, ratelimit.WithFailMode(ratelimit.FailClosed))
	perIP, err1 := ratelimit.NewSlidingWindow(store, "sms-ip", ratelimit.Per(5, time.Hour))
	perPhone, err2 := ratelimit.NewFixedWindow(store, "sms-phone", ratelimit.Per(1, 10*time.Second))

	unlessRefused := ratelimit.WithCountIf(func(status int) bool { return status != http.StatusTooManyRequests })
	h := ratelimit.Middleware(perPhone, byPhone)(send)
	return ratelimit.Middleware(perIP, ratelimit.ByIP(), unlessRefused)(h), errors.Join(err1, err2)
}

// One spelling for each number, or each spelling would get a quota.
var e164 = regexp.MustCompile(`^\+[1-9]\d{6,14}$`)

func byPhone(r *http.Request) (string, error) {
	body, err := io.ReadAll(http.MaxBytesReader(nil, r.Body, 4096))
	r.Body = io.NopCloser(bytes.NewReader(body)) // for the handler
	var form struct{ Phone string }
	if err != nil || json.Unmarshal(body, &form) != nil || !e164.MatchString(form.Phone) {
		return "", ratelimit.RequestError{Status: http.StatusBadRequest, Message: `Send {"phone": "+15550100123"}.`}
	}
	return form.Phone, nil
}
