package ratelimit_test

import (
	"fmt"
	"net/http"
	"net/netip"
	"net/url"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/ratelimit/ratelimit"
)

var trustTen = ratelimit.TrustProxies(netip.MustParsePrefix("10.0.0.0/8"))

func from(peer string, forwardedFor ...string) *http.Request {
	return &http.Request{RemoteAddr: peer, URL: new(url.URL), Header: http.Header{"X-Forwarded-For": forwardedFor}}
}

func withQuery(query string) *http.Request {
	r := from("203.0.113.7:1")
	r.URL.RawQuery = query
	return r
}

var clients = []struct{ name, peer, forwarded, want string }{
	{"untrusted peer", "203.0.113.7:5001", "198.51.100.1", "203.0.113.7"},
	{"forged first entry", "10.0.0.1:80", "198.51.100.1, 203.0.113.7", "203.0.113.7"},
	{"entry with a port", "10.0.0.1:80", "203.0.113.7:5001", "203.0.113.7"},
	{"two lines", "10.0.0.1:80", "198.51.100.1\n203.0.113.7, 10.0.0.2", "203.0.113.7"},
	{"empty elements", "10.0.0.1:80", ",203.0.113.7,\t, 10.0.0.2,\n", "203.0.113.7"},
	{"IPv6 with a port", "10.0.0.1:80", "[2001:db8::1]:443", "2001:db8::/64"},
	{"IPv6 in brackets", "10.0.0.1:80", "[2001:DB8::1]", "2001:db8::/64"},
	{"no header", "10.0.0.1:80", "", "10.0.0.1"},
	{"only proxies", "10.0.0.1:80", "10.0.0.9, 10.0.0.2", "10.0.0.9"},
	{"unreadable entry", "10.0.0.1:80", "198.51.100.1, unknown", "10.0.0.1"},
	{"unreadable behind a proxy", "10.0.0.1:80", "198.51.100.1, 01.2.3.4, 10.0.0.2", "10.0.0.2"},
	{"mapped proxy", "[::ffff:10.0.0.1]:80", "203.0.113.7, ::ffff:10.0.0.2", "203.0.113.7"},
	{"6to4 is no proxy", "[2002:a00:1::1]:80", "203.0.113.7", "10.0.0.1"},
	{"mapped", "[::ffff:203.0.113.7]:1", "", "203.0.113.7"},
	{"NAT64", "[64:ff9b::cb00:7107]:1", "", "203.0.113.7"},
	{"local NAT64", "[64:ff9b:1::cb00:7107]:1", "", "203.0.113.7"},
	{"local NAT64 under a /64", "[64:ff9b:1:0:cb:71:700:0]:1", "", "64:ff9b:1:0:cb:71:700:0"},
	{"translated", "[::ffff:0:cb00:7107]:1", "", "203.0.113.7"},
	{"compatible", "[::203.0.113.7]:1", "", "203.0.113.7"},
	{"6to4", "[2002:cb00:7107:abcd::1]:1", "", "203.0.113.7"},
	{"Teredo", "[2001:0:4136:e378:8000:63bf:34ff:8ef8]:1", "", "203.0.113.7"},
	{"loopback", "[::1]:1", "", "::/64"},
	{"no port", "203.0.113.7", "", "203.0.113.7"},
	{"IPv6 with no port", "2001:db8::1", "", "2001:db8::/64"},
	{"zone", "[fe80::1%eth0]:1", "", "fe80::/64"},
}

func TestByIP(t *testing.T) {
	key := ratelimit.ByIP(trustTen)
	for _, c := range clients {
		assert.Equal(t, c.want, must(key(from(c.peer, strings.Split(c.forwarded, "\n")...))), c.name)
	}
	assert.Equal(t, "203.0.113.7", must(key(from("10.0.0.1:80", "203.0.113.7"+strings.Repeat(",10.0.0.2", 100_000)))))

	_, err := key(from("@", "203.0.113.7"))
	require.ErrorContains(t, err, "TrustUnixSocket")
	_, err = key(from("pipe"))
	require.ErrorContains(t, err, `"pipe" is not an IP address`)
}

func TestByIPOptions(t *testing.T) {
	assert.Equal(t, "2001:db8:1::/48", must(ratelimit.ByIP(ratelimit.IPv6Prefix(48))(from("[2001:db8:1:2::3]:1"))))
	assert.Equal(t, "2001:db8::3", must(ratelimit.ByIP(ratelimit.IPv6Prefix(128))(from("[2001:db8::3]:1"))))

	mapped := ratelimit.ByIP(ratelimit.TrustProxies(netip.MustParsePrefix("::ffff:10.0.0.0/104")))
	assert.Equal(t, "203.0.113.7", must(mapped(from("10.0.0.1:80", "203.0.113.7"))))

	unix := ratelimit.ByIP(ratelimit.TrustUnixSocket())
	assert.Equal(t, "203.0.113.7", must(unix(from("@", "198.51.100.1, 203.0.113.7"))))
	assert.Equal(t, "192.0.2.1", must(unix(from("192.0.2.1:1", "203.0.113.7"))))
	_, err := unix(from("@"))
	require.ErrorContains(t, err, "no readable client address")

	cloudflare := ratelimit.ByIP(trustTen, ratelimit.TrustHeader("cf-connecting-ip"))
	for peer, want := range map[string]string{"10.0.0.1:80": "203.0.113.7", "192.0.2.1:1": "192.0.2.1"} {
		r := from(peer, "198.51.100.1")
		assert.NotEqual(t, "198.51.100.1", must(cloudflare(r)))
		r.Header.Add("Cf-Connecting-Ip", "198.51.100.2")
		r.Header.Add("Cf-Connecting-Ip", "203.0.113.7")
		assert.Equal(t, want, must(cloudflare(r)))
	}
}

func TestByIPWarnsOnceOfAnUntrustedProxy(t *testing.T) {
	log, key := captureLog(t), ratelimit.ByIP()
	must(key(from("203.0.113.7:1", "198.51.100.1")))
	must(key(from("10.0.0.1:80")))
	assert.Empty(t, log.String())
	for range 3 {
		assert.Equal(t, "10.0.0.1", must(key(from("10.0.0.1:80", "198.51.100.1"))))
	}
	assert.Equal(t, 1, strings.Count(log.String(), "TrustProxies"))

	must(ratelimit.ByIP(trustTen)(from("172.17.0.1:80", "198.51.100.1")))
	assert.Contains(t, log.String(), "peer=172.17.0.1", "the wrong network is trusted")
}

func TestMisconfiguredKeyFuncsSayWhy(t *testing.T) {
	log := captureLog(t)
	for want, key := range map[string]ratelimit.KeyFunc{
		`ByQuery("")`:                         ratelimit.ByQuery(""),
		`ByHeader("X-Key:")`:                  ratelimit.ByHeader("X-Key:"),
		"Join needs":                          ratelimit.Join(),
		"FirstOf needs":                       ratelimit.FirstOf(ratelimit.ByIP(), nil),
		"IPv6Prefix(129)":                     ratelimit.ByIP(ratelimit.IPv6Prefix(129)),
		`network 1 is "invalid Prefix"`:       ratelimit.ByIP(ratelimit.TrustProxies(netip.Prefix{})),
		`("X-Real-Ip") needs TrustProxies`:    ratelimit.ByIP(ratelimit.TrustHeader("X-Real-IP")),
		`TrustHeader("")`:                     ratelimit.ByIP(trustTen, ratelimit.TrustHeader("")),
		`"Forwarded"): the header must hold `: ratelimit.ByIP(trustTen, ratelimit.TrustHeader("Forwarded")),
	} {
		_, err := key(withQuery("p=1"))
		require.ErrorContains(t, err, want)
		require.NotErrorIs(t, err, ratelimit.ErrNoKey)
	}
	assert.Equal(t, 9, strings.Count(log.String(), "level=ERROR"))
}

func TestByHeader(t *testing.T) {
	r := &http.Request{Host: "example.com", Header: http.Header{"X-Api-Key": {"first", "second"}}}
	assert.Equal(t, "first", must(ratelimit.ByHeader("x-api-key")(r)))
	assert.Equal(t, "example.com", must(ratelimit.ByHeader("host")(r)))
	_, err := ratelimit.ByHeader("Authorization")(r)
	require.ErrorIs(t, err, ratelimit.ErrNoKey)
}

func TestJoinKeepsPartsApart(t *testing.T) {
	key, seen := ratelimit.Join(ratelimit.ByQuery("a"), ratelimit.ByQuery("b")), map[string]bool{}
	for _, query := range []string{"a=a:b&b=c", "a=a&b=b:c", "a=a1=b&b=c", "a=a&b=b1=c", "a=ab&b=c", "a=a&b=bc"} {
		seen[must(key(withQuery(query)))] = true
	}
	assert.Len(t, seen, 6)
	_, err := key(withQuery("a=1"))
	require.ErrorIs(t, err, ratelimit.ErrNoKey)
}

func TestFirstOf(t *testing.T) {
	key := ratelimit.FirstOf(ratelimit.ByQuery("p"), ratelimit.ByIP())
	byAddress := must(key(withQuery("")))
	assert.Equal(t, byAddress, must(key(withQuery("p="))))
	for _, forged := range []string{"203.0.113.7", byAddress} {
		assert.NotContains(t, []string{byAddress, "203.0.113.7"}, must(key(withQuery("p="+url.QueryEscape(forged)))))
	}

	returning := func(err error) ratelimit.KeyFunc { return func(*http.Request) (string, error) { return "", err } }
	for _, none := range []error{nil, fmt.Errorf("signed out: %w", ratelimit.ErrNoKey)} {
		assert.Equal(t, byAddress, must(ratelimit.FirstOf(returning(none), ratelimit.ByIP())(withQuery(""))))
	}
	_, err := ratelimit.FirstOf(returning(assert.AnError), ratelimit.ByIP())(withQuery(""))
	require.ErrorIs(t, err, assert.AnError)
}

func FuzzByQuery(f *testing.F) {
	for _, query := range []string{"p=1", "p=&p=2", "%70=a+b", "p=%zz&p=2", "a=1;p=2", "P=1", "p", "p=%00%ff"} {
		f.Add(query)
	}
	key := ratelimit.ByQuery("p")
	f.Fuzz(func(t *testing.T, query string) {
		r := withQuery(query)
		got, err := key(r)
		require.Equal(t, r.URL.Query().Get("p"), got)
		if got == "" {
			require.ErrorIs(t, err, ratelimit.ErrNoKey)
		} else {
			require.NoError(t, err)
		}
	})
}

func FuzzByIP(f *testing.F) {
	for _, c := range clients {
		f.Add(c.peer, c.forwarded)
	}
	key := ratelimit.ByIP(trustTen)
	f.Fuzz(func(t *testing.T, peer, forged string) {
		require.Equal(t, "203.0.113.7", must(key(from("203.0.113.7:1", forged))))
		require.Equal(t, "203.0.113.7", must(key(from("10.0.0.1:80", forged, forged+", 203.0.113.7"))))

		// Any key is the one spelling of an IPv4 address or of a /64.
		got, err := key(from(peer, forged))
		if err != nil {
			require.Empty(t, got)
		} else if addr, err := netip.ParseAddr(got); err == nil {
			require.True(t, addr.Is4() || strings.HasPrefix(got, "64:ff9b:1:"))
			require.Equal(t, addr.String(), got)
		} else {
			require.Equal(t, netip.PrefixFrom(netip.MustParsePrefix(got).Addr(), 64).Masked().String(), got)
		}
	})
}
