package ratelimit

import (
	"errors"
	"fmt"
	"log/slog"
	"net/http"
	"slices"
	"strconv"
	"strings"
)

// A KeyFunc says whose quota a request spends. A key may be secret, and of any
// length. A KeyFunc must be safe for concurrent use.
//
// It returns [ErrNoKey] or an empty key if the request has none, and may return
// a [RequestError] to choose the answer. Those of this package, if misconfigured,
// log why at once and return that error for every request.
type KeyFunc func(*http.Request) (string, error)

// ErrNoKey means that a request has no key. The middleware answers it with 400.
var ErrNoKey = errors.New("ratelimit: the request has no key")

// missing is an ErrNoKey that names what the client should have sent.
type missing string

func (m missing) Error() string { return "ratelimit: missing " + string(m) }
func (missing) Unwrap() error   { return ErrNoKey }

// call returns ErrNoKey for an empty key.
func (f KeyFunc) call(r *http.Request) (string, error) {
	key, err := f(r)
	if key == "" && err == nil {
		err = ErrNoKey
	}
	return key, err
}

func misconfigured(format string, args ...any) KeyFunc {
	err := fmt.Errorf("ratelimit: "+format, args...)
	slog.Error(err.Error())
	return func(*http.Request) (string, error) { return "", err }
}

// ByQuery keys a request by r.URL.Query().Get(name).
//
// The client chooses this key, so alone it limits only honest clients.
// Authenticate first, or put a [ByIP] limit of another name outside.
func ByQuery(name string) KeyFunc {
	if name == "" {
		return misconfigured(`ByQuery(""): the parameter needs a name`)
	}
	return required(fmt.Sprintf("query parameter %q", name), func(r *http.Request) string { return r.URL.Query().Get(name) })
}

// ByHeader keys a request by r.Header.Get(name), or for "Host" by r.Host.
//
// The client chooses this key, so alone it limits only honest clients.
// Authenticate first, or put a [ByIP] limit of another name outside.
func ByHeader(name string) KeyFunc {
	if !isHeaderName(name) {
		return misconfigured(`ByHeader(%q): %s`, name, headerNameRule)
	}
	canonical := http.CanonicalHeaderKey(name)
	return required(fmt.Sprintf("header %q", name), func(r *http.Request) string {
		if canonical == "Host" { // net/http moves it out of the headers
			return r.Host
		}
		return r.Header.Get(canonical)
	})
}

const headerNameRule = `a header name has no spaces, colons or other separators, like "X-API-Key"`

func isHeaderName(name string) bool {
	return name != "" && !strings.ContainsFunc(name, unprintable) && !strings.ContainsAny(name, ` "(),/:;<=>?@[\]{}`)
}

func required(what string, get func(*http.Request) string) KeyFunc {
	var err error = missing(what)
	return func(r *http.Request) (string, error) {
		if key := get(r); key != "" {
			return key, nil
		}
		return "", err
	}
}

// Join gives one quota to each combination of keys, such as a user and a route.
// A request needs all of them.
func Join(keys ...KeyFunc) KeyFunc {
	if keys = slices.Clone(keys); !usable(keys) {
		return misconfigured("Join needs at least one KeyFunc, and none may be nil")
	}
	return func(r *http.Request) (string, error) {
		joined := make([]byte, 0, 128)
		for _, f := range keys {
			key, err := f.call(r)
			if err != nil {
				return "", err
			}
			// With its length in front, no part can pass for two.
			joined = append(append(strconv.AppendInt(joined, int64(len(key)), 10), '='), key...)
		}
		return string(joined), nil
	}
}

// FirstOf uses the first key that a request has, such as the signed-in user or
// else the address. It moves on only at [ErrNoKey] or an empty key. Each KeyFunc
// has quotas of its own, so a user name can't pass for an address.
func FirstOf(keys ...KeyFunc) KeyFunc {
	if keys = slices.Clone(keys); !usable(keys) {
		return misconfigured("FirstOf needs at least one KeyFunc, and none may be nil")
	}
	return func(r *http.Request) (string, error) {
		var wanted []string
		for i, f := range keys {
			key, err := f.call(r)
			if err == nil {
				return strconv.Itoa(i) + "#" + key, nil
			}
			if !errors.Is(err, ErrNoKey) {
				return "", err
			}
			if what, named := errors.AsType[missing](err); named {
				wanted = append(wanted, string(what))
			}
		}
		if wanted == nil {
			return "", ErrNoKey
		}
		return "", missing(strings.Join(wanted, " or "))
	}
}

func usable(keys []KeyFunc) bool {
	return len(keys) > 0 && !slices.ContainsFunc(keys, func(f KeyFunc) bool { return f == nil })
}
