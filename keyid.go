package ratelimit

import (
	"crypto/sha256"
	"encoding/base64"
	"net/netip"
	"strings"
)

// A key's ID is how it is stored and logged. An address or a small number is its
// own ID. Any other key may be secret, huge or full of braces, and gets a digest.
const (
	digestMark   = "h_"
	digestBytes  = 15
	digestLength = len(digestMark) + digestBytes/3*4

	maxReadableNumber  = len("99999")
	maxReadableAddress = len("ffff:ffff:ffff:ffff:ffff:ffff:255.255.255.255/128")
)

// The kinds of character in a key, as bits. They are looked up, because branching on
// each character of an address is slower than parsing it.
const (
	digit = 1 << iota
	hexLetter
	separator
	slash
)

var kinds = func() (table [256]uint8) {
	for kind, chars := range map[uint8]string{digit: "0123456789", hexLetter: "abcdefABCDEF", separator: ".:", slash: "/"} {
		for _, c := range []byte(chars) {
			table[c] = kind
		}
	}
	return table
}()

func isReadable(key string) bool {
	if len(key) > maxReadableAddress {
		return false
	}
	// Most other keys are told by their characters, which spares netip an error.
	var seen uint8
	for _, c := range []byte(key) {
		if kinds[c] == 0 {
			return false
		}
		seen |= kinds[c]
	}
	if seen&separator == 0 {
		return seen == digit && len(key) <= maxReadableNumber
	}
	var err error
	if seen&slash != 0 {
		_, err = netip.ParsePrefix(key)
	} else {
		_, err = netip.ParseAddr(key)
	}
	return err == nil
}

func digest(key string) (id [digestLength]byte) {
	var buf [256]byte // spares most keys a copy on the heap
	sum := sha256.Sum256(append(buf[:0], key...))
	base64.RawURLEncoding.Encode(id[copy(id[:], digestMark):], sum[:digestBytes])
	return id
}

// idOf returns the ID for what is either a key or an ID already. AllowN must not
// use it: a client could then spend a quota by naming its ID.
func idOf(keyOrID string) string {
	if encoded, marked := strings.CutPrefix(keyOrID, digestMark); marked && len(keyOrID) == digestLength {
		if sum, _ := base64.RawURLEncoding.DecodeString(encoded); len(sum) == digestBytes {
			return keyOrID
		}
	}
	if isReadable(keyOrID) {
		return keyOrID
	}
	sum := digest(keyOrID)
	return string(sum[:])
}
