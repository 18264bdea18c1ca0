// Package clientip reads client addresses as peers and proxies write them.
package clientip

import (
	"net/netip"
	"slices"
	"strings"
)

// An Addr is an address without a zone, and never IPv4-mapped.
type Addr struct {
	netip.Addr
	text string // as it was written
}

// Parse reads an address with or without a port, brackets or a zone. The result
// is invalid if text is no address.
func Parse(text string) Addr {
	host := text
	if inner, bracketed := strings.CutPrefix(text, "["); bracketed {
		before, port, closed := strings.Cut(inner, "]")
		if host = before; !closed || port != "" && port[0] != ':' {
			return Addr{}
		}
	} else if before, after, _ := strings.Cut(text, ":"); !strings.Contains(after, ":") {
		host = before
	}
	// A zone is cut before parsing, because netip would intern it.
	host, _, _ = strings.Cut(host, "%")
	addr, _ := netip.ParseAddr(host)
	return Addr{addr.Unmap(), host}
}

var sharedSpace = netip.MustParsePrefix("100.64.0.0/10") // RFC 6598; clouds use it inside

// IsInternal reports whether a can't be a client on the internet.
func (a Addr) IsInternal() bool {
	return a.IsPrivate() || a.IsLoopback() || a.IsLinkLocalUnicast() || sharedSpace.Contains(a.Addr)
}

// Proxies is the networks whose word is taken on who their client is.
type Proxies []netip.Prefix

// Add returns p with prefix added, in the form that Parse gives addresses.
func (p Proxies) Add(prefix netip.Prefix) Proxies {
	const mappedBits = 96
	if prefix.Addr().Is4In6() && prefix.Bits() >= mappedBits {
		prefix = netip.PrefixFrom(prefix.Addr().Unmap(), prefix.Bits()-mappedBits)
	}
	return append(p, prefix)
}

// Contains reports whether addr is one of the proxies.
func (p Proxies) Contains(addr Addr) bool {
	return slices.ContainsFunc(p, func(prefix netip.Prefix) bool { return prefix.Contains(addr.Addr) })
}

// Walk reads the lines of an X-Forwarded-For header that a trusted peer sent,
// from the right, and returns the first address that is not a proxy. Nothing to
// the left of an unreadable entry is believed: there, as at the end of the list,
// the last proxy stands for the client.
func (p Proxies) Walk(peer Addr, lines []string) Addr {
	for _, line := range slices.Backward(lines) {
		for line != "" {
			comma := strings.LastIndexByte(line, ',')
			entry := strings.Trim(line[comma+1:], " \t")
			line = line[:max(comma, 0)]
			if entry == "" {
				continue
			}
			addr := Parse(entry)
			if !addr.IsValid() {
				return peer
			}
			if peer = addr; !p.Contains(addr) {
				return addr
			}
		}
	}
	return peer
}

// Group returns the name under which a is counted: an IPv4 address, or the IPv6
// network of the given prefix length.
func (a Addr) Group(ipv6Bits int) string {
	if !strings.Contains(a.text, ":") {
		return a.text // netip reads only one spelling of an IPv4 address
	}
	var buf [len("ffff:ffff:ffff:ffff:ffff:ffff:ffff:ffff/128")]byte
	addr := carriedIPv4(a.Addr)
	// What is left of localNAT64 has one address for each IPv4 client.
	if addr.Is4() || ipv6Bits == addr.BitLen() || localNAT64.Contains(addr) {
		return string(addr.AppendTo(buf[:0]))
	}
	return string(netip.PrefixFrom(addr, ipv6Bits).Masked().AppendTo(buf[:0]))
}

var (
	nat64      = netip.MustParsePrefix("64:ff9b::/96")    // RFC 6052
	localNAT64 = netip.MustParsePrefix("64:ff9b:1::/48")  // RFC 8215
	translated = netip.MustParsePrefix("::ffff:0:0:0/96") // RFC 2765
	compatible = netip.MustParsePrefix("::/96")           // RFC 4291
	sixToFour  = netip.MustParsePrefix("2002::/16")       // RFC 3056
	teredo     = netip.MustParsePrefix("2001::/32")       // RFC 4380
)

// carriedIPv4 returns the IPv4 client that addr stands for, or else addr.
// Grouped by network, such clients would share one quota or own thousands.
func carriedIPv4(addr netip.Addr) netip.Addr {
	b := addr.As16()
	switch {
	case addr.Is4():
		return addr
	case nat64.Contains(addr), translated.Contains(addr),
		compatible.Contains(addr) && b[12] != 0, // not :: or ::1
		// Under a prefix shorter than /96 the address sits elsewhere, and zeros follow it.
		localNAT64.Contains(addr) && b[13]|b[14]|b[15] != 0:
		return netip.AddrFrom4([4]byte(b[12:]))
	case sixToFour.Contains(addr):
		return netip.AddrFrom4([4]byte(b[2:6]))
	case teredo.Contains(addr):
		return netip.AddrFrom4([4]byte{^b[12], ^b[13], ^b[14], ^b[15]})
	}
	return addr
}
