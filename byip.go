package ratelimit

import (
	"errors"
	"fmt"
	"log/slog"
	"net/http"
	"net/netip"
	"strings"
	"sync"

	"github.com/ratelimit/ratelimit/internal/clientip"
)

const forwardedFor = "X-Forwarded-For"

// ByIP keys a request by its client's IP address. By default that is the
// connection's peer, and no header is believed; behind a proxy, pass
// [TrustProxies]. IPv6 clients are grouped by /64, and an IPv6 address that only
// carries an IPv4 client counts as that client.
func ByIP(opts ...IPOption) KeyFunc {
	c := &ipConfig{ipv6Bits: 64}
	for _, opt := range opts {
		opt(c)
	}
	if c.header != "" && len(c.proxies) == 0 && !c.unixSocket {
		c.err = fmt.Errorf("TrustHeader(%q) needs TrustProxies or TrustUnixSocket, or any client could send it", c.header)
	}
	if c.err != nil {
		return misconfigured("ByIP: %w", c.err)
	}
	return c.key
}

type ipConfig struct {
	proxies    clientip.Proxies
	unixSocket bool
	header     string // holds a single address; empty for X-Forwarded-For
	ipv6Bits   int
	err        error
	warning    sync.Once
}

// isUnixSocket reports whether peer is an unnamed or abstract socket, or a path.
func isUnixSocket(peer string) bool {
	return peer == "" || strings.HasPrefix(peer, "@") || strings.Contains(peer, "/")
}

func (c *ipConfig) key(r *http.Request) (string, error) {
	client := clientip.Parse(r.RemoteAddr)
	switch {
	case client.IsValid() && c.proxies.Contains(client):
		client = c.forwarded(client, r.Header)
	case client.IsValid():
		if len(r.Header[forwardedFor]) > 0 && client.IsInternal() {
			c.warning.Do(func() {
				slog.Warn("ratelimit: a private peer sends X-Forwarded-For, so all its clients share one quota; "+
					"if it is your proxy, pass its network to ByIP(TrustProxies(...))", "peer", client.String())
			})
		}
	case !isUnixSocket(r.RemoteAddr):
		return "", fmt.Errorf("ratelimit: ByIP: the request's RemoteAddr %.64q is not an IP address", r.RemoteAddr)
	case !c.unixSocket:
		return "", fmt.Errorf("ratelimit: ByIP: the peer %.64q has no IP address; for a proxy on a Unix socket, pass TrustUnixSocket()", r.RemoteAddr)
	default:
		if client = c.forwarded(client, r.Header); !client.IsValid() {
			return "", errors.New("ratelimit: ByIP: the proxy on the Unix socket sent no readable client address")
		}
	}
	return client.Group(c.ipv6Bits), nil
}

// forwarded returns the client that a trusted peer names, or else that peer.
func (c *ipConfig) forwarded(peer clientip.Addr, h http.Header) clientip.Addr {
	if c.header == "" {
		return c.proxies.Walk(peer, h[forwardedFor])
	}
	// If the proxy adds to what the client sent, its own word comes last.
	return clientip.Proxies(nil).Walk(peer, h[c.header])
}

// An IPOption configures [ByIP].
type IPOption func(*ipConfig)

// TrustProxies names the networks of your own proxies. When the peer is in one,
// the client is the last address in X-Forwarded-For that is not. By default no
// peer is trusted.
func TrustProxies(prefixes ...netip.Prefix) IPOption {
	return func(c *ipConfig) {
		for i, prefix := range prefixes {
			if !prefix.IsValid() {
				c.err = fmt.Errorf(`TrustProxies: network %d is %q; make one like netip.MustParsePrefix("10.0.0.0/8")`, i+1, prefix)
			}
			c.proxies = c.proxies.Add(prefix)
		}
	}
}

// TrustUnixSocket trusts a peer on a Unix socket as a proxy. By default such a
// peer, which has no address, is an error.
func TrustUnixSocket() IPOption { return func(c *ipConfig) { c.unixSocket = true } }

// TrustHeader names a header in which your proxies put the client's address
// alone, such as "CF-Connecting-IP". It is believed only from a trusted peer. By
// default X-Forwarded-For is read.
func TrustHeader(name string) IPOption {
	return func(c *ipConfig) {
		switch c.header = http.CanonicalHeaderKey(name); {
		case !isHeaderName(name):
			c.err = fmt.Errorf("TrustHeader(%q): %s", name, headerNameRule)
		case c.header == "Forwarded":
			c.err = fmt.Errorf("TrustHeader(%q): the header must hold a bare address, like X-Real-IP", name)
		case c.header == forwardedFor:
			c.header = ""
		}
	}
}

// IPv6Prefix sets the length, from 1 to 128, of the IPv6 networks that share a
// quota. The default is 64, the least that one subscriber gets.
func IPv6Prefix(bits int) IPOption {
	return func(c *ipConfig) {
		if c.ipv6Bits = bits; bits < 1 || bits > 128 {
			c.err = fmt.Errorf("IPv6Prefix(%d): the length must be from 1 to 128", bits)
		}
	}
}
